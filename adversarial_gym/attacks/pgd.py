"""Projected gradient descent (Madry et al., 2018)."""

from dataclasses import dataclass

from torch import Tensor

from adversarial_gym.attacks.objectives import departure, margin, slope
from adversarial_gym.attacks.search import sign_ascent, steer
from adversarial_gym.core.attack import Attack, AttackContext
from adversarial_gym.core.target import Target
from adversarial_gym.core.victim import Access
from adversarial_gym.runtime.arguments import require_count


@dataclass(frozen=True)
class PGD(Attack):
    """One of the `queries` finds the clean action, and each of the others is a gradient step."""

    needs = Access.GRADIENTS
    queries: int = 20
    target: Target | None = None

    def __post_init__(self) -> None:
        require_count(2, queries=self.queries)

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        if self.target is not None:
            return steer(images, context, self.target, self.queries)
        clean = context.network(images).detach()

        def success(outputs: Tensor) -> Tensor:
            # Cross-entropy can be high with the action unchanged, so the margin picks the winner.
            if context.discrete:
                return margin(outputs, clean.argmax(1))
            return departure(outputs, clean, discrete=False)

        def uphill(outputs: Tensor, delivered: Tensor, step: int) -> Tensor:
            return slope(departure(outputs, clean, context.discrete), delivered)

        return sign_ascent(images, context, success, self.queries - 1, uphill)
