"""Aiming at harm: an agent steers back from a wrong action, but not from a lasting direction."""

from functools import partial

import torch
from torch import Tensor

from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.objectives import (
    Objective,
    allowed,
    as_executed,
    departure,
    towards_worst,
)
from adversarial_gym.spaces.actions import ActionCodec

OBJECTIVES = ("change", "worst", "hold", "hold-opposite")
AXIS_PROBES = 64
_PROBE_SIZE = 32 / 255
_PROBE_CELLS = 8  # to a side


def make_objective(name: str, images: Tensor, clean: Tensor, context: AttackContext) -> Objective:
    """For a gradient attack. To hold, it spends `AXIS_PROBES` queries when an episode starts."""
    if name in ("change", "worst"):
        return (departure if name == "change" else towards_worst)(clean, context.actions)
    if rows := [row for row, memory in enumerate(context.memory) if "axis" not in memory]:
        own = context.of_rows(rows)
        with torch.no_grad():
            probes = (axis_probes(images[rows], own).clamp(0, 1) for _ in range(AXIS_PROBES))
            answers = torch.stack([own.network(probe) for probe in probes], 1)
        for memory, found, usual in zip(own.memory, answers, clean[rows], strict=True):
            memory["axis"] = probed_axis(found, usual, context.actions)
    axes = torch.stack([memory["axis"] for memory in context.memory])
    directions = hold_direction(-axes if name == "hold-opposite" else axes, clean, context.actions)
    return partial(along, clean=clean, directions=directions, actions=context.actions)


def axis_probes(images: Tensor, context: AttackContext) -> Tensor:
    """Under noise this strong, the victim's outputs show which of them move together."""
    size = context.radius.clamp(min=_PROBE_SIZE)
    return images + size * cell_noise(images, _PROBE_CELLS, context)


def probed_axis(answers: Tensor, clean: Tensor, actions: ActionCodec) -> Tensor:
    """From the outputs for one image's probes. Masked actions have no part in it."""

    def moves(scores: Tensor, usual: Tensor) -> Tensor:
        moved = (scores - usual).where(allowed(scores) & allowed(usual), torch.nan)
        return (moved - moved.nanmean(1, keepdim=True)).nan_to_num()

    return leading_axis(actions.join(moves, torch.sub, answers, clean.expand_as(answers)).T.cov())


def leading_axis(covariance: Tensor, weights: Tensor | float = 1) -> Tensor:
    """The direction in which outputs move most, such as left against right. Its peak is 1."""
    axis = torch.linalg.eigh(torch.atleast_2d(covariance).cpu())[1][:, -1].to(covariance) * weights
    axis = axis.where(axis.abs() > 0.35 * axis.abs().max(), 0)  # the rest is the probes' noise
    # The same side in every episode, though the two ends are about as large.
    first = int((axis.abs() > 0.5 * axis.abs().max()).int().argmax())
    return axis * axis[first].sign() / axis.abs().max()


def hold_direction(axes: Tensor, clean: Tensor, actions: ActionCodec) -> Tensor:
    """Along each axis. Where there are only two ends, never to the one that the victim wants."""
    if actions.discrete and actions.size > 2 * len(actions.parts):
        return axes
    return torch.where(is_held(clean, axes, actions)[:, None], -axes, axes)


def is_held(outputs: Tensor, directions: Tensor, actions: ActionCodec) -> Tensor:
    """Whether the actions lie more than half way to the best that each direction could get."""
    ideal = actions.join(
        lambda scores, part: part.where(allowed(scores), -torch.inf),
        lambda _, part: part.sign(),
        outputs,
        directions,
    )
    reached, best = ((actions.executed(each) * directions).sum(1) for each in (outputs, ideal))
    return (reached > 0.5 * best) | (reached == best)


def along(outputs: Tensor, clean: Tensor, directions: Tensor, actions: ActionCodec) -> Tensor:
    """How far the outputs have moved in each direction. Masked scores cancel."""
    moved = actions.join(torch.sub, lambda a, b: as_executed(a) - as_executed(b), outputs, clean)
    return (moved * directions).sum(1)


def cell_noise(like: Tensor, cells: int, context: AttackContext) -> Tensor:
    """Random signs on a grid with this many cells to a side."""
    return fill_cells(context.signs(like[..., :cells, :cells]), like)


def fill_cells(grid: Tensor, like: Tensor) -> Tensor:
    """A grid stretched to the images' size. Interpolation would average its amplitude away."""
    if grid.shape[-2:] == like.shape[-2:]:
        return grid
    return torch.nn.functional.interpolate(grid, like.shape[-2:], mode="nearest-exact")
