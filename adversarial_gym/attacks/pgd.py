"""Projected gradient descent (Madry et al., 2018)."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from adversarial_gym.attacks.aims import Direction, aimed_objective, mislead, pursue
from adversarial_gym.attacks.attack import PerStep
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.harm import OBJECTIVES, make_objective
from adversarial_gym.attacks.objectives import change, slope
from adversarial_gym.attacks.search import reach_target, sign_ascent
from adversarial_gym.runtime.arguments import require_choice
from adversarial_gym.spaces.target import Target
from adversarial_gym.victims.access import Access
from adversarial_gym.victims.smoothing import smoothing


@dataclass(frozen=True)
class PGD(PerStep):
    """One of the `queries` finds the clean action, and each of the others is a gradient step."""

    needs = Access.GRADIENTS
    queries: int = 20
    target: Target | None = None
    objective: str = "change"
    up: int | tuple[int, ...] = ()
    down: int | tuple[int, ...] = ()
    spare: tuple[tuple[int, int], ...] = ()
    """With any of these three, it aims as `aimed_objective` says."""
    outwards: bool = False
    memory: Direction | None = None
    """With one, the objective is about a recurrent victim's state."""
    smooth: bool = False
    """Whether its gradients also pass through ReLUs that are off."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice(OBJECTIVES, objective=self.objective)

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        with smoothing() if self.smooth else nullcontext():
            return self._search(images, context)

    def _search(self, images: Tensor, context: AttackContext) -> Tensor:
        if self.target is not None:
            return reach_target(images, context, self.target, self.queries)
        if self.memory is not None:
            return mislead(images, context, self.memory, self.objective, self.queries - 1)
        clean = context.network(images).detach()
        up, down = (np.ravel(each).tolist() for each in (self.up, self.down))
        if up or down or self.spare:
            aimed = aimed_objective(up, down, self.spare, self.outwards, clean, context.actions)
            return pursue(images, context, aimed, self.queries - 1)
        objective = make_objective(self.objective, images, clean, context)
        if self.objective != "change":
            return sign_ascent(images, context, objective, self.queries - 1)
        # Cross-entropy can be high with the action unchanged, so the margin picks the winner.
        return sign_ascent(
            images,
            context,
            change(clean, context.actions),
            self.queries - 1,
            lambda outputs, delivered, _: slope(objective(outputs), delivered),
        )
