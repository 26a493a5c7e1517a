"""What per-step attacks maximise. Outputs are `(B, A)`, and each objective is `(B,)`."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.spaces.actions import ActionCodec
from adversarial_gym.victims.gradients import LEAK

Objective = Callable[[Tensor], Tensor]
_MASK_GAP, _MASK_RATIO = 50, 20  # a score this far, and this many times further, below the rest
BEYOND = 1.1
"""A distance is measured from this multiple of the clean action, or half of all searches would
climb to the nearer bound and stay there, a hair's breadth from where they began."""


def departure(clean: Tensor, actions: ActionCodec) -> Objective:
    """Cross-entropy against the clean action, or the squared distance from it."""

    def log_odds(usual: Tensor) -> Objective:
        # Cross-entropy is the softplus of this. Leaving that off keeps every gradient's sign, and
        # keeps the gradient of a confident policy from underflowing to zero.
        return partial(rival_odds, choices=usual.argmax(1), unit=spread(usual))

    return _over_parts(log_odds, distance, clean, actions)


def change(clean: Tensor, actions: ActionCodec) -> Objective:
    """As `departure`, but above zero just where a discrete action has changed."""

    def lead(usual: Tensor) -> Objective:
        choices, unit = usual.argmax(1), spread(usual)[:, 0]
        return lambda scores: margin(scores, choices) / unit

    return _over_parts(lead, distance, clean, actions)


def towards_worst(clean: Tensor, actions: ActionCodec, rank: int = 0) -> Objective:
    """The odds of the action that the victim scores lowest, or the way to the opposite bounds.

    With a `rank` above 0, it aims at that runner-up to the clean action.
    """

    def log_odds(usual: Tensor) -> Objective:
        last, unit = allowed(usual).sum(1, keepdim=True) - 1, spread(usual)
        aim = usual.argsort(1, descending=True).gather(1, last.clamp(max=rank) if rank else last)
        return lambda scores: -rival_odds(scores, aim[:, 0], unit)

    def opposition(action: Tensor, clean: Tensor) -> Tensor:
        return (as_executed(action) * torch.where(clean > 0, -1, 1)).sum(1)

    return _over_parts(log_odds, opposition, clean, actions)


def distance(action: Tensor, clean: Tensor) -> Tensor:
    """Squared, between continuous actions."""
    return (as_executed(action) - BEYOND * as_executed(clean)).square().sum(1)


def margin(scores: Tensor, choices: Tensor) -> Tensor:
    """By how much the best other action beats the given one."""
    rivals, own = _split(scores, choices)
    return rivals.amax(1) - own


def rival_odds(scores: Tensor, choices: Tensor, unit: Tensor) -> Tensor:
    """The log-odds against the given action."""
    rivals, own = _split(scores, choices)
    return (rivals / unit).logsumexp(1) - own / unit[:, 0]


def allowed(scores: Tensor) -> Tensor:
    """Which actions are not masked, however the victim spells its mask."""
    ranked = scores.detach().sort(1, descending=True).values
    gaps = ranked[:, :1] - ranked
    previous = F.pad(gaps[:, :-1], (1, 0))
    # Next to the best, only an enormous gap is a mask: a confident policy has a large one too.
    cliffs = (gaps > _MASK_GAP) & (gaps > _MASK_RATIO * previous.where(previous > 0, 1e5))
    lowest = ranked.gather(1, (cliffs.cumsum(1) == 0).sum(1, keepdim=True) - 1)
    return scores >= lowest


def spread(scores: Tensor) -> Tensor:
    """A `(B, 1)` unit for scores. Q-values can differ by 0.001, and logits by 100."""
    best = scores.detach().amax(1, keepdim=True)
    gap = best - scores.detach().amin(1, keepdim=True)
    if not gap.is_cpu or (gap > _MASK_GAP).any():  # on a GPU, asking costs more than doing
        gap = best - scores.detach().where(allowed(scores), best).amin(1, keepdim=True)
    return torch.where(gap > 0, gap / 4, 1)


def as_executed(actions: Tensor) -> Tensor:
    """Envs clip actions, so little is gained past the bounds. The leak leaves a way back."""
    return torch.lerp(actions.clamp(-1, 1), actions, LEAK)


def slope(objective: Tensor, images: Tensor) -> Tensor:
    """The gradient for the images alone, which leaves the victim's own `.grad` as it was."""
    return torch.autograd.grad(objective.sum(), images, materialize_grads=True)[0]


def _over_parts(
    discrete: Callable[[Tensor], Objective],
    continuous: Callable[..., Tensor],
    clean: Tensor,
    actions: ActionCodec,
) -> Objective:
    gains = [
        discrete(clean[:, columns]) if is_discrete else partial(continuous, clean=clean[:, columns])
        for columns, is_discrete in actions.parts
    ]

    def total(outputs: Tensor) -> Tensor:
        each = torch.stack(
            [gain(outputs[:, p.columns]) for gain, p in zip(gains, actions.parts, strict=True)]
        )
        # A part that is won should leave the budget to the others. And a choice with only one
        # action allowed lies so low that it would round them away.
        return torch.lerp(each.clamp(max=1), each, 0.05).clamp(min=-1e3).sum(0)

    return total if len(gains) > 1 else gains[0]


def _split(scores: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
    return scores.scatter(1, choices[:, None], -1e9), scores.gather(1, choices[:, None])[:, 0]
