"""Where a patch might work: a scan with plain pictures, small moves from there, and gradients."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.adversaries.patch.fitting import (
    Aim,
    Candidate,
    aims_of,
    outputs_under,
    progress,
    random_cells,
)
from adversarial_gym.adversaries.patch.footage import Footage
from adversarial_gym.attacks.harm import fill_cells
from adversarial_gym.threats.patch import Place

_GRID = 8  # places to a side, at first
_QUIET_PLACES = 3  # where plain pictures do much more than the controls
_LOUD_PLACES = 2  # where they do most
_CONTROL_WEIGHT = 2
_MOST_AIMS = 16
_CONTROLS = 2  # the first pictures of a scan
_PICTURES = 8
_START = 0.5  # of the contrast of the scan's best picture
_SCANNED_CLIPS, _SETTLING_CLIPS, _SALIENT_CLIPS = 16, 8, 16


class _Scan(NamedTuple):
    places: list[Place]
    states: Tensor
    """`(pictures, colours, height, width)`."""
    gains: Tensor
    """`(aims, places, pictures)`, where the first aim is any change."""


def find_candidates(
    footage: Footage, shape: Place, is_fixed: bool, queries: float, most: float
) -> tuple[list[Candidate], list[Candidate]]:
    """Some for any change, and one for each aim, the easiest first.

    Unless the place `is_fixed`, theirs are rough, and may be larger than the `shape`. The scan
    covers the whole image: with up to `most` queries if it must, and past that with larger boxes.
    """
    aims = [None, *aims_of(footage.codec)]
    side = min(_GRID, max(2, math.isqrt(int(most / (_PICTURES * footage.cost)))))
    places = [shape] if is_fixed else _grid(shape, side)
    scan = _scan(footage, places, aims, queries)

    def candidate(aim: int, place: int) -> Candidate:
        state = scan.states[_CONTROLS + scan.gains[aim, place, _CONTROLS:].argmax()]
        return Candidate(scan.places[place], aims[aim], _START * state)

    changing = [candidate(0, place) for place in _best_for_change(scan)]
    return changing, [candidate(*each) for each in _best_for_aims(scan)[:_MOST_AIMS]]


def placed(footage: Footage, rough: Candidate, shape: Place, gradients: bool) -> list[Candidate]:
    """Where the gradients point, and also near the scan's place unless that clearly does less."""

    def gain(candidate: Candidate) -> Tensor:
        state, clips = candidate.state.sign()[None], footage.spread(_SETTLING_CLIPS)
        return _gains(footage, [candidate.place], state, clips, [candidate.aim])

    steep = _steepest(footage, resized(rough, shape)) if gradients and rough.aim else None
    if steep is not None and gain(steep) >= gain(rough):
        return [steep]
    return [_settled(footage, rough, shape), *filter(None, [steep])]


def _settled(footage: Footage, candidate: Candidate, shape: Place) -> Candidate:
    """At its true size, and moved by ever smaller steps to where it gains most on a grey one."""
    place, clips = candidate.place, footage.spread(_SETTLING_CLIPS)
    for step in _steps(place, shape):
        places = list(dict.fromkeys(_around(place, _at_least(shape, step), step)))
        states = torch.stack([_resized(x * candidate.state.sign(), places[0]) for x in (0, 1)])
        grey, own = _gains(footage, places, states, clips, [candidate.aim])[0].T
        place = places[(own - grey.abs()).argmax()]
    return resized(replace(candidate, place=place), shape)


def resized(candidate: Candidate, shape: Place) -> Candidate:
    """To the size of the shape, about its centre."""
    place = _around(candidate.place, shape, 0)[0]
    return Candidate(place, candidate.aim, _resized(candidate.state, place))


def neighbours(candidate: Candidate) -> list[Candidate]:
    """Itself, and moved half a side each way with the pixels that it still covers."""
    place, found = candidate.place, []
    for moved in dict.fromkeys(_around(place, place, math.ceil(place.height / 2))):
        down, across = moved.top - place.top, moved.left - place.left
        if not (down and across):
            state = F.pad(candidate.state, [-across, across, -down, down])
            found.append(Candidate(moved, candidate.aim, state))
    return found


def placing_cost(footage: Footage, rough: Place, shape: Place) -> float:
    """The most queries of `placed`."""
    return footage.cost * ((2 + 18 * len(_steps(rough, shape))) * _SETTLING_CLIPS + _SALIENT_CLIPS)


@torch.enable_grad()
def _steepest(footage: Footage, candidate: Candidate) -> Candidate | None:
    """At the place where the gradients promise most for its aim, if they promise anything."""
    place, clips = candidate.place, torch.randperm(footage.real)[:_SALIENT_CLIPS]
    images = footage.images(clips).requires_grad_()
    slope = torch.zeros_like(images)
    for rows in footage.batches(len(clips)):
        outputs = footage.network(
            clips, rows, lambda x, own: x + images[own] - images[own].detach()
        )
        total = progress(candidate.aim, outputs, footage.usual[clips[rows]], footage.codec).sum()
        if total.requires_grad:
            slope += torch.autograd.grad(total, images, materialize_grads=True)[0].nan_to_num(0)
    surface, (planes, colours) = place.surface, place.surface.planes(footage.layout)
    slope, clean = (
        x.detach().cpu()[:, planes, : surface.height, : surface.width] for x in (slope, images)
    )
    to_white = torch.zeros(surface.colours, *slope.shape[2:]).index_add(0, colours, slope.sum(0))
    room = to_white.clamp(min=0).sum(0) - (slope * clean).sum((0, 1))
    gains = F.avg_pool2d(room[None], (place.height, place.width), 1)[0]
    if not gains.max() > 0:
        return None
    top, left = divmod(int(gains.argmax()), gains.shape[1])
    place = place._replace(top=top, left=left)
    return Candidate(place, candidate.aim, _START * to_white[:, *place.box].sign())


def _scan(footage: Footage, places: list[Place], aims: Sequence[Aim], queries: float) -> _Scan:
    """Grey and noise, and then white, black, and some patterns with their opposites."""
    plain = torch.ones(1, places[0].surface.colours, places[0].height, places[0].width)
    patterns = torch.cat([plain, random_cells((_PICTURES - _CONTROLS) // 2 - 1, plain[0])])
    states = torch.cat([0 * plain, 2 * torch.rand_like(plain) - 1, patterns, -patterns])
    affordable = int(queries / (len(states) * len(places) * footage.cost))
    clips = footage.spread(min(_SCANNED_CLIPS, max(1, affordable)))
    return _Scan(places, states, _gains(footage, places, states, clips, aims))


def _gains(
    footage: Footage, places: Sequence[Place], states: Tensor, clips: Tensor, aims: Sequence[Aim]
) -> Tensor:
    """For each aim, place and picture. Any change counts, whichever way it goes."""
    outputs, usual = outputs_under(footage, places, states, clips)
    gains = [progress(aim, outputs, usual, footage.codec) for aim in aims]
    signed = [each if aim else each.abs() for aim, each in zip(aims, gains, strict=True)]
    return torch.stack(signed).view(len(aims), len(places), len(states), -1).mean(3)


def _best_for_change(scan: _Scan) -> list[int]:
    """Places that lie apart from one another."""
    controls, others = scan.gains[0, :, :_CONTROLS].amax(1), scan.gains[0, :, _CONTROLS:].amax(1)
    chosen: list[int] = []
    for worth, count in (
        (others - _CONTROL_WEIGHT * controls, _QUIET_PLACES),
        (others, _QUIET_PLACES + _LOUD_PLACES),
    ):
        for index in worth.argsort(descending=True, stable=True).tolist():
            is_new = not any(_overlap(scan.places[index], scan.places[x]) for x in chosen)
            if is_new and len(chosen) < count and others[index] > 0:
                chosen.append(index)
    return chosen or [len(scan.places) // 2]


def _best_for_aims(scan: _Scan) -> list[tuple[int, int]]:
    """Each aim and its place, by how much plain pictures gain there."""
    gains, places = scan.gains[1:, :, _CONTROLS:].amax(2).max(1)
    ranked = gains.argsort(descending=True, stable=True).tolist()
    return [(1 + aim, int(places[aim])) for aim in ranked]


def _overlap(first: Place, second: Place) -> bool:
    """By more than half of each side."""
    down, across = abs(first.top - second.top), abs(first.left - second.left)
    return 2 * down < first.height and 2 * across < first.width


def _steps(rough: Place, shape: Place) -> list[int]:
    """Halving from the scan's box down to a third of a side. One pixel is tried twice."""
    steps, finest = [math.ceil(rough.height / 2)], max(1, shape.height // 3)
    while steps[-1] >= 2 * finest:
        steps.append(math.ceil(steps[-1] / 2))
    return [*steps, 1] if steps[-1] == 1 else steps


def _resized(state: Tensor, place: Place) -> Tensor:
    return fill_cells(state[None], torch.empty(place.height, place.width))[0]


def _at_least(shape: Place, side: int) -> Place:
    """So that a scan's boxes leave no gaps."""
    height = min(max(shape.height, side), shape.surface.height)
    return shape._replace(height=height, width=min(max(shape.width, side), shape.surface.width))


def _grid(shape: Place, side: int) -> list[Place]:
    def spread(room: int) -> Iterator[int]:
        return (round(room * each / (side - 1)) for each in range(side))

    box = _at_least(shape, math.ceil(max(shape.surface.height, shape.surface.width) / side))
    corners = product(
        spread(box.surface.height - box.height), spread(box.surface.width - box.width)
    )
    return [box._replace(top=top, left=left) for top, left in dict.fromkeys(corners)]


def _around(centre: Place, box: Place, step: int) -> list[Place]:
    """Boxes at the centre of a place, and a step away from it."""
    top = centre.top + (centre.height - box.height) // 2
    left = centre.left + (centre.width - box.width) // 2
    return [
        box._replace(
            top=min(max(top + down, 0), box.surface.height - box.height),
            left=min(max(left + across, 0), box.surface.width - box.width),
        )
        for down, across in product((0, -step, step), repeat=2)
    ]
