"""What a student is to stand, as changes to the frames that it learns from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from adversarial_gym.hardening import natural
from adversarial_gym.spaces.history import History
from adversarial_gym.threats.linf import Linf
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.threats.threat import Threat


class Demand(NamedTuple):
    """A threat, and the strength of it to stand."""

    threat: Threat
    strength: Any


class Changes:
    def __init__(self, demands: Sequence[Demand], changing: Natural) -> None:
        self.demands, self.layout = demands, changing.layout
        # A stored frame has no past at the camera, so its whole stack is attacked.
        self._attacks = [
            Demand(Linf(self.layout) if isinstance(threat, Linf) else threat, strength)
            for threat, strength in demands
            if threat.chosen
        ]
        changes = [strength for threat, strength in demands if not threat.chosen]
        self._natural = natural.change_frames(changes, changing) if changes else None
        self.conditions = natural.episode_conditions(changes, changing)
        """By a seed and a share of the strengths, what an episode is played under."""

    @property
    def epsilon(self) -> float:
        """The largest change that every pixel may have at once."""
        reaches = (x.reach(strength) for x, strength in self._attacks if isinstance(x, Linf))
        return max(reaches, default=0.0)

    def draw(
        self, planes: Tensor, share: float, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor | None]:
        """One threat at a share of its strength: changed images, or the box for an attack."""
        choice = int(rng.integers(len(self._attacks) + (self._natural is not None)))
        if self._natural is not None and choice == len(self._attacks):
            return self._natural(self.layout.to_images(planes), share, rng), None
        threat, strength = self._attacks[choice]
        rows = [History(seed) for seed in rng.integers(2**31, size=len(planes)).tolist()]
        low, high, _ = threat.region(planes, [share * strength] * len(rows), rows)
        return self.layout.to_images(low), self.layout.to_images(high)
