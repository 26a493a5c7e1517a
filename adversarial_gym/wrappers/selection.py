"""Which steps are attacked."""

from collections.abc import Callable
from typing import Any

import numpy as np

from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.seeding import derive_seed

Predicate = Callable[[Any, int], bool]


class StepSelector:
    def __init__(self, probability: float, when: Predicate | None) -> None:
        if not isinstance(probability, int | float | np.number) or not 0 <= probability <= 1:
            raise UsageError(f"probability must be between 0 and 1, not {probability!r}.")
        if when is not None and not callable(when):
            raise UsageError(f"when must be a callable (observation, step) -> bool, not {when!r}.")
        self.probability, self.when = probability, when
        self.rng = np.random.default_rng()

    def seed(self, seed: int) -> None:
        self.rng = np.random.default_rng(derive_seed(seed, "steps"))

    def __call__(self, observation: Any, step: int) -> bool:
        drawn = self.rng.random() < self.probability
        return bool(drawn and (self.when is None or self.when(observation, step)))
