"""Telling how frames are stacked, by the way that planes move from one observation to the next."""

import torch
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.layout import ImageLayout

_COLOURS = 3


class FrameStack:
    """Follows one image through one episode.

    Where frames and colours share an axis, only their movement can tell them apart. Until they
    move, `colour` takes three equal planes for a grey scene in colour.
    """

    def __init__(self, image: ImageLayout, colour: bool = False) -> None:
        planes, self._colour = image.shape[0], colour
        self._shares_an_axis = "K" not in image.axes
        self._before: Tensor | None = None
        self.sizes = [planes // image.space.shape[0], planes] if "K" in image.axes else []
        """The planes to a frame that are still possible. The last means no stack at all."""
        self.sizes = self.sizes or [size for size in range(1, planes + 1) if planes % size == 0]

    def frame_size(self, now: Tensor) -> int:
        """How many of the next observation's `(C, H, W)` planes make its newest frame."""
        before, self._before = self._before, now
        if before is None:
            padded = [size for size in self.sizes if _is_padded(now, size)]
            in_colour = self._colour and self._shares_an_axis and _COLOURS in padded
            return _COLOURS if in_colour else padded[0]
        candidates = self.sizes
        self.sizes = [size for size in candidates if torch.equal(now[:-size], before[size:])]
        if len(self.sizes) == 1 and _is_reversed(now, before, candidates[:-1]):
            raise UsageError(
                "These frames are stacked newest first, so one cannot be changed just once. Wrap "
                "the env beneath its frame stack, or stack the oldest first."
            )
        # Where nothing has moved, any size fits, and colour frames are the likelier.
        possible = self.sizes if self._colour else self.sizes[:-1]
        if self._shares_an_axis and _COLOURS in possible[1:] and torch.equal(now, before):
            return _COLOURS
        return self.sizes[0]


def _is_padded(planes: Tensor, size: int) -> bool:
    """An episode's first stack repeats its one frame, or pads it with zeros."""
    *older, newest = planes.split(size)
    return all(not frame.any() or torch.equal(frame, newest) for frame in older)


def _is_reversed(now: Tensor, before: Tensor, sizes: list[int]) -> bool:
    moved_back = any(torch.equal(now[size:], before[:-size]) for size in sizes)
    return moved_back and bool(now.any() and before.any())
