"""Sign descent towards a target action, for targeted PGD and Critic-Based."""

from collections.abc import Callable

import torch
from torch import Tensor

from adversarial_gym.attacks.ascent import SignSearch
from adversarial_gym.attacks.best import Best, choose
from adversarial_gym.attacks.objectives import slope
from adversarial_gym.core.attack import AttackContext
from adversarial_gym.core.target import Aim, Target


def steer(
    images: Tensor,
    context: AttackContext,
    target: Target,
    steps: int,
    preference: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """One query a step. Among outputs that hit the target, the higher `preference` wins."""
    aim, search = Aim(target, context.action_space), SignSearch(images, context, steps)
    hitting, nearest = Best(search.current), Best(search.current)
    for step in range(steps):
        delivered = search.delivered()
        outputs = context.network(delivered)
        hits, error = aim.hits(outputs), aim.error(outputs)
        closeness = -error if aim.discrete else -error.abs()
        wanted = closeness if preference is None else preference(outputs)
        nearest.offer(delivered, closeness)
        hitting.offer(delivered, wanted.masked_fill(~hits, -torch.inf))
        gradient = slope(torch.where(hits, wanted, closeness), delivered)
        # A full step would jump over a narrow interval. This one reaches its middle.
        enough = error.detach().abs() / (gradient.abs().flatten(1).sum(1) + 1e-20)
        if preference is not None:
            enough.masked_fill_(hits, torch.inf)
        search.climb(gradient, step, None if aim.discrete else enough)
    return choose(hitting.scores.isfinite(), hitting.candidates, nearest.candidates)
