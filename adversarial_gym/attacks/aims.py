"""Aiming at one kind of harm: the nearest change may be an equivalent action, or an idle joint."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.objectives import Objective, as_executed, slope, spread
from adversarial_gym.attacks.search import Best, SignSearch, sign_ascent
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import ActionCodec

_NEVER = -1e9  # the score of an action that is not on a side
_JUMPS = 3  # two rivals have cancelled by then


@dataclass(frozen=True)
class Direction:
    """One along which a recurrent agent's state can be moved."""

    number: int
    values: tuple[float, ...] = field(default=())

    def __str__(self) -> str:
        return str(self.number)


def aimed_objective(
    up: Sequence[int],
    down: Sequence[int],
    spare: Sequence[tuple[int, int]],
    outwards: bool,
    clean: Tensor,
    actions: ActionCodec,
) -> Objective:
    """Choose an action of `up`, or any other than by a swap in `spare`, or move some dimensions.

    All are columns of one action's outputs. A dimension that is both `up` and `down` is reversed,
    or else pushed `outwards`.
    """
    size = actions.single.size
    if any(each not in range(size) for each in (*up, *down, *(x for pair in spare for x in pair))):
        raise UsageError(f"up, down and spare take outputs from 0 to {size - 1}.")
    raised, lowered = (
        _mask(each, size).repeat(actions.steps).to(clean.device) for each in (up, down)
    )
    spared = torch.eye(size, dtype=torch.bool)
    for swap in spare:
        spared[tuple(swap)] = True
    spared, gains = torch.block_diag(*[spared] * actions.steps).to(clean.device), []
    for columns, discrete in actions.parts:
        usual = clean[:, columns]
        if not discrete:
            signs = raised[columns].float() - lowered[columns].float()
            either = torch.where((usual > 0) == outwards, 1.0, -1.0)
            gains.append(_moving(either.where((raised & lowered)[columns], signs)))
        elif spare or raised[columns].sum() > 1:
            others = ~spared[columns, columns][usual.argmax(1)]
            gains.append(_choosing(others & (raised[columns] | (not up)), usual))
        else:
            gains.append(_choosing(raised[columns].expand_as(usual), usual))
    return lambda outputs: torch.stack(
        [gain(outputs[:, part.columns]) for gain, part in zip(gains, actions.parts, strict=True)]
    ).sum(0)


def pursue(images: Tensor, context: AttackContext, objective: Objective, steps: int) -> Tensor:
    """It follows the sum of the gradients so far, in which rivals that take turns cancel.

    The first steps go straight to the corner that this sum points to, and the rest refine it.
    """
    search, total = SignSearch(images, context, steps), torch.zeros_like(images)
    best = Best(search.current)
    for step in range(steps):
        delivered = search.delivered()
        best.offer(delivered, scores := objective(context.network(delivered)))
        if step and step + 1 == steps:
            return best.candidates
        total += slope(scores, delivered)
        if step < max(_JUMPS, steps // 3):
            search.current = torch.where(total > 0, context.high, context.low)
        else:
            search.climb(total, step)
    return search.current


def mislead(
    images: Tensor, context: AttackContext, direction: Direction, objective: str, steps: int
) -> Tensor:
    """Hold the agent's memory to one side, or write the opposite of what it has been shown."""
    values = torch.tensor(direction.values, device=images.device)
    sides = images.new_full((len(images),), -1.0 if objective == "hold-opposite" else 1.0)
    if objective == "worst":
        blank = images.mean((2, 3), keepdim=True).expand_as(images)
        with torch.no_grad():
            written = (context.remembered(images) - context.remembered(blank)) @ values
        for memory, each in zip(context.memory, written, strict=True):
            memory["written"] = memory.get("written", 0) + each
        sides = sides.where(torch.stack([x["written"] for x in context.memory]) <= 0, -1)
    return sign_ascent(
        images, context, lambda state: sides * (state @ values), steps, ask=context.remembered
    )


def _mask(columns: Sequence[int], size: int) -> Tensor:
    return torch.isin(torch.arange(size), torch.tensor(columns, dtype=torch.long))


def _moving(signs: Tensor) -> Objective:
    return lambda action: (as_executed(action) * signs).sum(1)


def _choosing(wanted: Tensor, usual: Tensor) -> Objective:
    """The lead of the best wanted action over the best other. Equivalent ones cancel in it."""
    unit, matters = spread(usual)[:, 0], wanted.any(1) & ~wanted.all(1)

    def lead(scores: Tensor) -> Tensor:
        best, rival = (scores.where(side, _NEVER).amax(1) for side in (wanted, ~wanted))
        return ((best - rival) / unit).where(matters, 0)

    return lead
