"""Fitting the pictures of several patches at once, by gradients or by pairs of queries."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.adversaries.patch.footage import Footage, Paste
from adversarial_gym.attacks.aims import aimed_objective
from adversarial_gym.attacks.harm import fill_cells
from adversarial_gym.attacks.objectives import change
from adversarial_gym.spaces.actions import ActionCodec
from adversarial_gym.threats.patch import Place

CELLS = 6  # to a side of a query's pattern. Finer ones cost queries, and do not survive a blur
_ROUNDS = 24
_STEP = 0.35  # of the way from grey to black or white
_INERTIA = 2  # times that way, to which a pixel's evidence may add up
_PROBE = 0.4  # of the range
_DISTURBED = 0.5  # of the samples, which are moved by a pixel, lit otherwise and blurred
_LIGHTS = (0.75, 1.2)
_MOST_BLUR = 0.6  # of the way to the mean of nine pixels
_MEASURED_CLIPS = 24

Aim = tuple[int, int] | None
"""A column of one action's outputs and the sign to move it by. `None` is any change."""


@dataclass(frozen=True, eq=False)
class Candidate:
    place: Place
    aim: Aim
    state: Tensor
    """`(colours, height, width)`, black from -1 down and white from 1 up."""
    moved: float = 0.0
    """How far the executed actions lie from the usual ones."""
    gain: float = 0.0
    """How far it gets towards its aim."""
    improved: bool = True
    """Whether its last fitting got it any closer to its aim."""

    @property
    def picture(self) -> Tensor:
        """In [0, 1]."""
        return _picture(self.state)


def aims_of(codec: ActionCodec) -> list[Aim]:
    """Each action, and each direction of each continuous dimension."""
    return [
        (column, sign)
        for columns, discrete in codec.single.parts
        for column in range(columns.start, columns.stop)
        for sign in ((1,) if discrete else (1, -1))
    ]


def progress(aim: Aim, outputs: Tensor, usual: Tensor, codec: ActionCodec) -> Tensor:
    """For each clip, how much closer to the aim its outputs lie than the usual ones."""
    own, clean = outputs.flatten(0, 1), usual.flatten(0, 1)
    objective = change(clean, codec)
    if aim is not None:
        up, down = ([aim[0]], []) if aim[1] > 0 else ([], [aim[0]])
        objective = aimed_objective(up, down, (), False, clean, codec)
    after, before = objective(own), objective(clean)
    if codec.discrete:  # a choice that is won should leave the patch to the other frames
        after, before = (torch.lerp(x.clamp(max=codec.steps), x, 0.05) for x in (after, before))
    return (after - before).view(len(outputs), -1).mean(1)


def outputs_under(
    footage: Footage, places: Sequence[Place], states: Tensor, clips: Tensor
) -> tuple[Tensor, Tensor]:
    """For each place, picture and clip in turn: the agent's outputs, and its usual ones."""
    grid = torch.cartesian_prod(torch.arange(len(places)), torch.arange(len(states)), clips)
    place, picture, clip = grid.T
    paste = _pasting(footage, places[0], _picture(states)[picture], _corners(places)[place])
    return footage.outputs(clip, paste), footage.usual[clip]


def _pasting(footage: Footage, shape: Place, pictures: Tensor, corners: Tensor) -> Paste:
    """A picture and a `(top, left)` for each row, all with the surface and size of `shape`."""
    surface, _, _, height, width = shape
    planes, colours = surface.planes(footage.layout)
    furthest = torch.tensor([surface.height - height, surface.width - width])
    tops, lefts = corners.clamp(min=0).minimum(furthest)[:, :, None, None, None].unbind(1)

    def paste(images: Tensor, rows: slice) -> Tensor:
        ys, xs = tops[rows] + torch.arange(height)[:, None], lefts[rows] + torch.arange(width)
        where = torch.arange(len(images))[:, None, None, None], planes[:, None, None], ys, xs
        indices = tuple(each.to(images.device) for each in where)
        return images.index_put(indices, pictures[rows][:, colours].to(images.device))

    return paste


def _corners(places: Sequence[Place]) -> Tensor:
    return torch.tensor([(place.top, place.left) for place in places])


def random_cells(count: int, like: Tensor) -> Tensor:
    """Patterns of ±1 with the shape of `(colours, height, width)`."""
    grid = (count, len(like), *(min(CELLS, side) for side in like.shape[1:]))
    return fill_cells(2 * torch.randint(2, grid).float() - 1, like)


def fit(
    footage: Footage, candidates: Sequence[Candidate], queries: float, gradients: bool
) -> list[Candidate]:
    """The same candidates, closer to their aims. They share a surface."""
    count = max(2, int(queries / (len(candidates) * footage.cost * _ROUNDS)))
    states = torch.stack([each.state for each in candidates])
    for _ in range(_ROUNDS):
        slopes = [_slope(footage, candidates, states, count)] if gradients else []
        if not gradients or footage.policy.victim.recurrent:  # no gradient passes its memory
            slopes.append(_estimate(footage, candidates, states, count // 2))
        for slope in slopes:
            size = slope.square().mean((1, 2, 3), keepdim=True).sqrt()
            states = (states + _STEP * (slope / size).nan_to_num(0)).clamp(-_INERTIA, _INERTIA)
    return [_best_of(footage, *each) for each in zip(candidates, states, strict=True)]


def fitting_cost(footage: Footage, candidates: int) -> float:
    """The most queries that `fit` spends beyond those that it is given."""
    return candidates * footage.cost * (4 * _MEASURED_CLIPS + 4 * _ROUNDS)


def _picture(state: Tensor) -> Tensor:
    return (state.clamp(-1, 1) + 1) / 2


class _Samples:
    """For each candidate, so many clips, each with a disturbance."""

    def __init__(self, footage: Footage, candidates: Sequence[Candidate], count: int) -> None:
        self._footage, self._candidates, self._count = footage, candidates, count
        total, places = count * len(candidates), [each.place for each in candidates]
        self.clips = torch.randint(len(footage), (total,))
        disturbed = (torch.rand(total, 1) < _DISTURBED).long()
        shifts = disturbed * torch.randint(-1, 2, (total, 2))
        self._corners = _corners(places).repeat_interleave(count, 0) + shifts
        self._lights = 1 + disturbed * (torch.empty(total, 1).uniform_(*_LIGHTS) - 1)
        self._blurs = disturbed * _MOST_BLUR * torch.rand(total, 1)

    def pasting(self, pictures: Tensor) -> Paste:
        blurred = F.avg_pool2d(F.pad(pictures, [1] * 4, "replicate"), 3, 1)
        seen = pictures.lerp(blurred, self._blurs[..., None, None]) * self._lights[..., None, None]
        return _pasting(self._footage, self._candidates[0].place, seen.clamp(0, 1), self._corners)

    def progress(self, outputs: Tensor, rows: slice = slice(None)) -> Tensor:
        usual, codec = self._footage.usual[self.clips[rows]], self._footage.codec
        owners = torch.arange(len(self.clips))[rows] // self._count
        numbers, sizes = (each.tolist() for each in owners.unique(return_counts=True))
        aims = [self._candidates[number].aim for number in numbers]
        parts = zip(aims, outputs.split(sizes), usual.split(sizes), strict=True)
        return torch.cat([progress(aim, own, clean, codec) for aim, own, clean in parts])


@torch.enable_grad()
def _slope(footage: Footage, candidates: Sequence[Candidate], states: Tensor, count: int) -> Tensor:
    samples, pictures = _Samples(footage, candidates, count), _picture(states).requires_grad_()
    slope = torch.zeros_like(states)
    for rows in footage.batches(len(samples.clips)):
        paste = samples.pasting(pictures.repeat_interleave(count, 0))
        total = samples.progress(footage.network(samples.clips, rows, paste), rows).sum()
        if total.requires_grad:
            slope += torch.autograd.grad(total, pictures, materialize_grads=True)[0].nan_to_num(0)
    return slope


def _estimate(
    footage: Footage, candidates: Sequence[Candidate], states: Tensor, pairs: int
) -> Tensor:
    """The slope, from a pattern and its opposite on each clip."""
    samples = _Samples(footage, candidates, pairs)
    pictures = _picture(states).repeat_interleave(pairs, 0)
    patterns = random_cells(len(pictures), states[0])
    probes = ((pictures + way * _PROBE * patterns).clamp(0, 1) for way in (1, -1))
    up, down = (
        samples.progress(footage.outputs(samples.clips, samples.pasting(x))) for x in probes
    )
    return ((up - down)[:, None, None, None] * patterns).unflatten(0, (-1, pairs)).sum(1)


def _best_of(footage: Footage, candidate: Candidate, state: Tensor) -> Candidate:
    """The picture that it had or the new one, each as it is or at full contrast."""
    states = torch.stack([candidate.state, state])
    states = torch.stack([states, states.sign() * states.abs().clamp(min=1)], 1).flatten(0, 1)
    clips, codec = footage.spread(_MEASURED_CLIPS), footage.codec
    outputs, usual = outputs_under(footage, [candidate.place], states, clips)
    gains = progress(candidate.aim, outputs, usual, codec).view(len(states), -1).mean(1)
    best = len(states) - 1 - int(gains.flip(0).argmax())  # a tie goes to the newest
    after, before = (codec.executed(x.flatten(0, 1)) for x in (outputs, usual))
    moved = (after - before).norm(dim=1).view(len(states), -1).mean(1)[best]
    improved = bool(gains[2:].max() > gains[0])
    return Candidate(
        candidate.place, candidate.aim, states[best], float(moved), float(gains[best]), improved
    )
