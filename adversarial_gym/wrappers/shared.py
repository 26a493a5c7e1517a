"""What every wrapper shares: which steps are attacked, and what a user may change as it runs."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from adversarial_gym.attacks.loading import AttackLike, load_attack
from adversarial_gym.attacks.registry import require_access
from adversarial_gym.playing.attacker import Attacker
from adversarial_gym.playing.testbed import taking_raw_pixels
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.seeding import derive_seed
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.spaces.layout import find_layout
from adversarial_gym.threats.camera import make_threat
from adversarial_gym.victims.adapters import as_victim
from adversarial_gym.victims.policy import CountedVictim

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
        """Its stream is neither the env's nor the attack's."""
        self.rng = np.random.default_rng(derive_seed(seed, "steps"))

    def __call__(self, observation: Any, step: int) -> bool:
        drawn = self.rng.random() < self.probability
        return bool(drawn and (self.when is None or self.when(observation, step)))


class AttackControls:
    """Holds a wrapper's attack, bound to the env's spaces."""

    def _bind(
        self,
        attack: AttackLike,
        observation_space: gym.Space,
        action_space: gym.Space,
        *,
        epsilon: float | None = None,
        victim: Any = None,
        probability: float = 1.0,
        when: Predicate | None = None,
        layout: str | None = None,
        key: ImageKey = None,
        pixel_range: PixelRange = None,
        threat: str = "observation",
        device: str | None = None,
        **options: Any,
    ) -> None:
        loaded = load_attack(attack, **options)
        image = find_layout(observation_space, layout, key, pixel_range)
        ball = make_threat(threat, image, loaded.epsilon if epsilon is None else epsilon)
        victim = None if victim is None else taking_raw_pixels(as_victim(victim), observation_space)
        require_access(type(loaded).__name__, loaded.needs, victim, action_space)
        counted = None if victim is None else CountedVictim(victim, action_space)
        device = device or ("cpu" if victim is None else victim.device)
        self._attacker = Attacker(loaded, ball, counted, action_space, device)
        self._selector = StepSelector(probability, when)

    def _seed_attack(self, seed: int) -> None:
        self._attacker.seed(seed)
        self._selector.seed(seed)

    @property
    def epsilon(self) -> float:
        """Assign to it to change the budget from the next observation on."""
        return self._attacker.threat.epsilon

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self._attacker.threat = type(self._attacker.threat)(self._attacker.layout, value)

    @property
    def probability(self) -> float:
        """The chance that a step is attacked. Assign to it to change that."""
        return self._selector.probability

    @probability.setter
    def probability(self, value: float) -> None:
        self._selector.probability = StepSelector(value, None).probability

    @property
    def victim_queries(self) -> int:
        """Spent by the attack since this wrapper was built."""
        return self._attacker.queries.spent


def attack_info(applied: Any, linf: Any, queries: Any) -> dict[str, Any]:
    """The keys that every wrapper adds to `info`."""
    # NumPy values, present on every step: torchrl's info reader crashes on Python numbers.
    return {
        "attack_applied": np.bool_(applied),
        "attack_linf": np.float32(linf),
        "attack_queries": np.int64(queries),
    }
