"""Telling how frames are stacked, by the way that planes move from one observation to the next."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.planes import ImageEntry

_COLOURS = 3


class FrameStack:
    """Follows one image through one episode.

    Where frames and colours share an axis, only their movement can tell them apart. A light that
    changes colour can mimic a stack, so three planes are colours until a thing moves through them.
    `colour` takes a first observation of three equal planes for colours too.
    """

    def __init__(self, image: ImageEntry, colour: bool = False) -> None:
        planes, self._colour = image.shape[0], colour or image.axes.endswith("C")
        self._may_be_colours = "K" not in image.axes
        self._before: Tensor | None = None
        self._sizes = _possible_sizes(image)
        """The planes to a frame that are still possible. The last means no stack at all."""
        self.size = planes
        """The latest answer."""

    def frame_size(self, now: Tensor) -> int:
        """How many of the next observation's `(C, H, W)` planes make its newest frame."""
        before, self._before = self._before, now
        sizes = self._at_first(now) if before is None else self._after(before, now)
        in_colour = self._may_be_colours and (self._colour or before is not None)
        self.size = _COLOURS if in_colour and _COLOURS in sizes else sizes[0]
        return self.size

    def _at_first(self, now: Tensor) -> list[int]:
        padded = [size for size in self._sizes if _is_padded(now, size)]
        if self._may_be_colours and len(now) == _COLOURS:
            self._sizes = padded
        return padded

    def _after(self, before: Tensor, now: Tensor) -> list[int]:
        candidates = self._sizes
        self._sizes = [size for size in candidates if _shifts(before, now, size)]
        just_colours = self._may_be_colours and len(now) == _COLOURS
        refusable = len(self._sizes) == 1 and not just_colours
        if refusable and _is_reversed(now, before, candidates[:-1]):
            raise UsageError(
                "These frames are stacked newest first, so one cannot be changed just once. Wrap "
                "the env beneath its frame stack, or stack the oldest first."
            )
        if self._may_be_colours and _COLOURS in self._sizes[1:]:
            # A thing that moves brightens some pixels and darkens others. A light does one of them.
            change = now[-1].cpu().double() - before[-1].cpu().double()
            self._may_be_colours = not change.min() < 0 < change.max()
        return self._sizes


def frame_size_in(image: ImageEntry, episode: Sequence[Tensor]) -> int:
    """The planes to a frame, going by an episode's observations, in either order of stacking."""
    sizes = _possible_sizes(image)
    if "K" in image.axes:
        return sizes[0]
    moves = [pair for pair in pairwise(episode) if not torch.equal(*pair)]
    for size in sizes if moves else ():
        oldest_first = all(_shifts(before, now, size) for before, now in moves)
        if oldest_first or all(_shifts(now, before, size) for before, now in moves):
            return size
    return sizes[-1]


def _possible_sizes(image: ImageEntry) -> list[int]:
    """The planes that a frame could have, fewest first."""
    planes = image.shape[0]
    if "K" in image.axes:
        return [planes // image.space.shape[image.axes.index("K")], planes]
    return [size for size in range(1, planes + 1) if planes % size == 0]


def _shifts(before: Tensor, now: Tensor, size: int) -> bool:
    """Whether so many planes left at the front, and the others moved up."""
    return torch.equal(now[:-size], before[size:])


def _is_padded(planes: Tensor, size: int) -> bool:
    """An episode's first stack repeats its one frame, or pads it with zeros."""
    *older, newest = planes.split(size)
    return all(not frame.any() or torch.equal(frame, newest) for frame in older)


def _is_reversed(now: Tensor, before: Tensor, sizes: list[int]) -> bool:
    moved_back = any(_shifts(now, before, size) for size in sizes)
    return moved_back and bool(now.any() and before.any())
