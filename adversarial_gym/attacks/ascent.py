"""Projected sign ascent, which PGD, Critic-Based and MAD run on different objectives."""

from collections.abc import Callable

from torch import Tensor

from adversarial_gym.attacks.best import Best, choose
from adversarial_gym.attacks.objectives import slope
from adversarial_gym.core.attack import AttackContext


def sign_ascent(
    images: Tensor,
    context: AttackContext,
    objective: Callable[[Tensor], Tensor],
    steps: int,
    direction: Callable[[Tensor, Tensor, int], Tensor] | None = None,
) -> Tensor:
    """One query a step, from a random start: a distance has no gradient at the clean image.

    Steps start large and shrink, so that no step size has to be tuned to the victim.
    `direction` replaces the objective's gradient, given the outputs, their images and the step.
    """
    low, high = (images - context.epsilon).clamp_(min=0), (images + context.epsilon).clamp_(max=1)
    current = images.add(context.uniform(images), alpha=context.epsilon).clamp_(low, high)
    best = Best(current)
    for step in range(steps):
        # Judged as delivered: at a budget of one level, rounding undoes half of a small step.
        delivered = context.project(current).requires_grad_()
        outputs = context.network(delivered)
        scores = objective(outputs)
        improving = best.offer(delivered, scores)
        gradient = direction(outputs, delivered, step) if direction else slope(scores, delivered)
        size = context.epsilon * (0.75 - 0.6 * step / steps) * max(1, 8 / steps)
        current = current.add(gradient.sign(), alpha=size).clamp_(low, high)
    return choose(improving, current, best.candidates)
