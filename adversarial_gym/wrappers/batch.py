"""Attacking the observations of many envs at once, for the vector, SB3 and torchrl wrappers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from adversarial_gym.core.attacker import Attacker
from adversarial_gym.core.batches import take
from adversarial_gym.core.errors import UsageError
from adversarial_gym.wrappers.resolve import AttackLike, load_attack
from adversarial_gym.wrappers.running import AttackControls, attack_info
from adversarial_gym.wrappers.selection import Predicate, StepSelector


class BatchAttack(AttackControls):
    def __init__(
        self,
        attack: AttackLike,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        epsilon: float | None = None,
        victim: Any = None,
        probability: float = 1.0,
        when: Predicate | None = None,
        layout: str | None = None,
        key: str | Sequence[str] | None = None,
        device: str = "cpu",
        **options: Any,
    ) -> None:
        self._attacker = Attacker(
            load_attack(attack, **options),
            observation_space,
            action_space,
            epsilon=epsilon,
            victim=victim,
            layout=layout,
            key=key,
            device=device,
        )
        self._selector = StepSelector(probability, when)
        self.layout = self._attacker.layout
        if (
            self._attacker.attack.needs
            and self._attacker.victim
            and self._attacker.victim.recurrent
        ):
            raise UsageError(
                "A recurrent victim has one state, and these envs are in different episodes. "
                "Wrap each env in AdversarialObservationWrapper, with a Victim of its own."
            )

    def share_controls(self, wrapper: AttackControls) -> None:
        wrapper._attacker, wrapper._selector = self._attacker, self._selector

    def seed(self, seed: int) -> None:
        self._attacker.seed(seed)
        self._selector.seed(seed)

    def warn_if_idle(self, calls: int) -> None:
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
