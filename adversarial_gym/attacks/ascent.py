"""Projected sign ascent, which PGD, Critic-Based and MAD run on different objectives."""

from collections.abc import Callable

from torch import Tensor

from adversarial_gym.attacks.best import Best, choose
from adversarial_gym.attacks.objectives import slope
from adversarial_gym.core.attack import AttackContext


class SignSearch:
    """Sign steps within the budget, from a random start: a distance has no gradient at zero.

    Steps start large and shrink, so that no step size has to be tuned to the victim.
    """

    def __init__(self, images: Tensor, context: AttackContext, steps: int) -> None:
        self._context, self._steps, epsilon = context, steps, context.epsilon
        self._bounds = (images - epsilon).clamp_(min=0), (images + epsilon).clamp_(max=1)
        self.current = images.add(context.uniform(images), alpha=epsilon).clamp_(*self._bounds)

    def delivered(self) -> Tensor:
        """Judge this: at a budget of one level, rounding undoes half of a small step."""
        return self._context.project(self.current).requires_grad_()

    def climb(self, gradient: Tensor, step: int, longest: Tensor | None = None) -> None:
        size = self._context.epsilon * (0.75 - 0.6 * step / self._steps) * max(1, 8 / self._steps)
        signs = gradient.sign()
        if longest is not None:
            signs *= (longest / size).clamp(max=1)[:, None, None, None]
        self.current = self.current.add(signs, alpha=size).clamp_(*self._bounds)


def sign_ascent(
    images: Tensor,
    context: AttackContext,
    objective: Callable[[Tensor], Tensor],
    steps: int,
    direction: Callable[[Tensor, Tensor, int], Tensor] | None = None,
) -> Tensor:
    """One query a step.

    `direction` replaces the objective's gradient, given the outputs, their images and the step.
    """
    search = SignSearch(images, context, steps)
    best = Best(search.current)
    for step in range(steps):
        delivered = search.delivered()
        outputs = context.network(delivered)
        scores = objective(outputs)
        improving = best.offer(delivered, scores)
        gradient = direction(outputs, delivered, step) if direction else slope(scores, delivered)
        search.climb(gradient, step)
    return choose(improving, search.current, best.candidates)
