"""What every wrapper lets a user read and change while it runs."""

from typing import Any

import numpy as np

from adversarial_gym.core.attacker import Attacker
from adversarial_gym.core.epsilon import EpsilonBox
from adversarial_gym.wrappers.selection import StepSelector


class AttackControls:
    _attacker: Attacker
    _selector: StepSelector

    @property
    def epsilon(self) -> float:
        """Assign to it to change the budget from the next observation on."""
        return self._attacker.box.epsilon

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self._attacker.box = EpsilonBox(self._attacker.layout, value)

    @property
    def probability(self) -> float:
        return self._selector.probability

    @probability.setter
    def probability(self, value: float) -> None:
        self._selector.probability = StepSelector(value, None).probability

    @property
    def victim_queries(self) -> int:
        """Spent by the attack since this wrapper was built."""
        return self._attacker.queries.spent


def attack_info(applied: Any, linf: Any, queries: Any) -> dict[str, Any]:
    # NumPy values, present on every step: torchrl's info reader crashes on Python numbers.
    return {
        "attack_applied": np.bool_(applied),
        "attack_linf": np.float32(linf),
        "attack_queries": np.int64(queries),
    }
