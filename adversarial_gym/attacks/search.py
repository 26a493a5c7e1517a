"""What the per-step searches share: the best candidate so far, and projected sign steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.objectives import slope
from adversarial_gym.spaces.target import EncodedTarget, Target


class Best:
    def __init__(self, candidates: Tensor) -> None:
        self.candidates = candidates.detach()
        self.scores = candidates.new_full((len(candidates),), -torch.inf)

    def offer(self, candidates: Tensor, scores: Tensor) -> Tensor:
        """Returns which were kept. Ties go to the newcomer, so a search can cross a plateau."""
        kept = scores >= self.scores
        self.scores = torch.where(kept, scores.detach(), self.scores)
        self.candidates = choose(kept, candidates.detach(), self.candidates)
        return kept


def choose(rows: Tensor, if_true: Tensor, otherwise: Tensor) -> Tensor:
    """Each image from one batch or the other, by a `(B,)` mask."""
    if not rows.is_cpu:  # there, reading the mask would cost more than it saves
        return torch.where(rows[:, None, None, None], if_true, otherwise)
    if all(flags := rows.tolist()) or not any(flags):
        return if_true if all(flags) else otherwise
    return torch.stack([(if_true if flag else otherwise)[row] for row, flag in enumerate(flags)])


class SignSearch:
    """Sign steps within the budget, from a random start: a distance has no gradient at zero.

    Steps start large and shrink, so that no step size has to be tuned to the victim.
    """

    def __init__(self, images: Tensor, context: AttackContext, steps: int) -> None:
        self._context, self._steps = context, steps
        self.current = context.random_start(images)

    def delivered(self) -> Tensor:
        """Judge this: at a budget of one level, rounding undoes half of a small step."""
        return self._context.project(self.current).requires_grad_()

    def climb(self, gradient: Tensor, step: int, longest: Tensor | None = None) -> None:
        """One step along the gradient's signs, for each image no longer than `longest`."""
        context = self._context
        size = context.radius * (0.75 - 0.6 * step / self._steps) * max(1, 8 / self._steps)
        if longest is not None:
            size = size.minimum(longest[:, None, None, None])
        self.current = self.current.addcmul(gradient.sign(), size).clamp_(context.low, context.high)


def sign_ascent(
    images: Tensor,
    context: AttackContext,
    objective: Callable[[Tensor], Tensor],
    steps: int,
    direction: Callable[[Tensor, Tensor, int], Tensor] | None = None,
    ask: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """One query a step.

    `direction` replaces the objective's gradient, given the outputs, their images and the step.
    `ask` replaces the victim's network.
    """
    search = SignSearch(images, context, steps)
    best = Best(search.current)
    for step in range(steps):
        delivered = search.delivered()
        outputs = (ask or context.network)(delivered)
        scores = objective(outputs)
        improving = best.offer(delivered, scores)
        gradient = direction(outputs, delivered, step) if direction else slope(scores, delivered)
        search.climb(gradient, step)
    return choose(improving, search.current, best.candidates)


def reach_target(
    images: Tensor,
    context: AttackContext,
    target: Target,
    steps: int,
    preference: Callable[[Tensor], Tensor] | None = None,
    ask: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """One query a step. Among outputs that hit the target, the higher `preference` wins.

    `ask` replaces the victim's network.
    """
    encoded = EncodedTarget(target, context.action_space)
    search = SignSearch(images, context, steps)
    hitting, nearest = Best(search.current), Best(search.current)
    for step in range(steps):
        delivered = search.delivered()
        outputs = (ask or context.network)(delivered)
        hits, error = encoded.hits(outputs), encoded.error(outputs)
        closeness = -error if encoded.discrete else -error.abs()
        wanted = closeness if preference is None else preference(outputs)
        nearest.offer(delivered, closeness)
        hitting.offer(delivered, wanted.masked_fill(~hits, -torch.inf))
        gradient = slope(torch.where(hits, wanted, closeness), delivered)
        # A full step would jump over a narrow interval. This one reaches its middle.
        enough = error.detach().abs() / (gradient.abs().flatten(1).sum(1) + 1e-20)
        if preference is not None:
            enough.masked_fill_(hits, torch.inf)
        search.climb(gradient, step, None if encoded.discrete else enough)
    return choose(hitting.scores.isfinite(), hitting.candidates, nearest.candidates)
