"""Attacking the observations of many envs at once, for the vector, SB3 and torchrl wrappers."""

from typing import Any

import gymnasium as gym
import numpy as np

from adversarial_gym.core.batches import take
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.wrappers.resolve import AttackLike
from adversarial_gym.wrappers.shared import AttackControls, attack_info


class BatchAttack(AttackControls):
    """Takes one env's observation and action spaces, and the wrapper's arguments."""

    def __init__(self, attack: AttackLike, *spaces: gym.Space, **arguments: Any) -> None:
        self._bind(attack, *spaces, **arguments)
        self.layout, victim = self._attacker.layout, self._attacker.victim
        if self._attacker.attack.needs and victim and victim.recurrent:
            raise UsageError(
                "A recurrent victim has one state, and these envs are in different episodes. "
                "Wrap each env in AdversarialObservationWrapper, with a Victim of its own."
            )

    def share_controls(self, wrapper: AttackControls) -> None:
        """Let the wrapper's `epsilon` and `probability` reach this attack."""
        wrapper._attacker, wrapper._selector = self._attacker, self._selector

    def seed(self, seed: int) -> None:
        """Both what the attack draws, and which steps it is applied to."""
        self._seed_attack(seed)

    def warn_if_idle(self, calls: int) -> None:
        """As `Attacker.warn_if_idle`."""
        self._attacker.warn_if_idle(calls)

    def __call__(
        self, batch: Any, steps: np.ndarray, rows: np.ndarray | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Attack the batch, or the `rows` of it, given each one's step in its episode."""
        applied = np.ones(len(steps), bool) if rows is None else rows.copy()
        for row in np.flatnonzero(applied):
            applied[row] = self._selector(take(batch, row), int(steps[row]))
        linf, queries = np.zeros(len(steps), np.float32), np.zeros(len(steps), np.int64)
        if applied.any():
            delivery = self._attacker.perturb(batch if applied.all() else take(batch, applied))
            pixels = delivery.pixels
            if not applied.all():
                pixels = self.layout.pixels(batch).copy()
                pixels[applied] = delivery.pixels
            batch = self.layout.replace(batch, pixels)
            linf[applied], queries[applied] = delivery.linf, delivery.queries // applied.sum()
        return batch, attack_info(applied, linf, queries)
