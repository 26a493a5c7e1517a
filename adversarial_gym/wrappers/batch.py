"""Changing the observations of many envs at once, for the vector, SB3 and torchrl wrappers."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from adversarial_gym.attacks.loading import AttackLike
from adversarial_gym.playing.attacker import ONE_STATE
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import take
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.linf import History
from adversarial_gym.wrappers.shared import AttackControls, attack_info

Envs = Sequence[int] | np.ndarray | None
Report = dict[str, Any]


class BatchChange(ABC):
    """What changes many envs' observations, each in an episode of its own."""

    layout: ImageLayout

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Its own random stream."""

    @abstractmethod
    def __call__(self, batch: Any, steps: np.ndarray, envs: Envs = None) -> tuple[Any, Report]:
        """Change the observations of all envs, or of `envs`, given each one's step."""

    def blank_report(self, size: int) -> Report:
        """For envs that were left alone."""
        return {}

    def of_rows(self, batch: Any, steps: np.ndarray, rows: np.ndarray) -> tuple[Any, Report]:
        """Likewise for the envs in a mask. The others' observations are left as they are."""
        envs, pixels = np.flatnonzero(rows), self.layout.pixels(batch).copy()
        report = self.blank_report(len(steps))
        if len(envs):
            attacked, own = self(take(batch, envs), steps[envs], envs)
            pixels[envs] = self.layout.pixels(attacked)
            for name, values in own.items():
                report[name][envs] = values
        return self.layout.replace(batch, pixels), report


class BatchAttack(AttackControls, BatchChange):
    """Takes one env's observation and action spaces, and the wrapper's arguments."""

    def __init__(self, attack: AttackLike, *spaces: gym.Space, **arguments: Any) -> None:
        self._bind(attack, *spaces, **arguments)
        self.layout, victim = self._attacker.layout, self._attacker.victim
        self._histories: defaultdict[int, History] = defaultdict(History)
        if self._attacker.attack.needs and victim and victim.recurrent:
            raise UsageError(ONE_STATE)

    def share_controls(self, wrapper: AttackControls) -> None:
        """Let the wrapper's `epsilon` and `probability` reach this attack."""
        wrapper._attacker, wrapper._selector = self._attacker, self._selector

    def seed(self, seed: int) -> None:
        """Both what the attack draws, and which steps it is applied to."""
        self._seed_attack(seed)

    def blank_report(self, size: int) -> Report:
        return attack_info(*np.zeros((3, size)))

    def warn_if_idle(self, calls: int) -> None:
        """As `Attacker.warn_if_idle`."""
        self._attacker.warn_if_idle(calls)

    def __call__(
        self, batch: Any, steps: np.ndarray, envs: Envs = None
    ) -> tuple[Any, dict[str, Any]]:
        envs = range(len(steps)) if envs is None else envs
        self._histories |= {
            env: History() for env, step in zip(envs, steps, strict=True) if not step
        }
        applied = np.array([self._selector(take(batch, n), int(t)) for n, t in enumerate(steps)])
        delivery = self._attacker.perturb(batch, [self._histories[env] for env in envs], applied)
        queries = applied * (delivery.queries // max(1, applied.sum()))
        queries[applied.argmax()] += delivery.queries - queries.sum()
        report = attack_info(applied, delivery.linf, queries)
        return self.layout.replace(batch, delivery.pixels), report
