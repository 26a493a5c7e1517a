"""The attacker at the camera, who changes each frame once, before it is stacked."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from adversarial_gym.runtime.arguments import require_choice
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.linf import History, LinfBall, Threat

THREATS = ("observation", "camera")


class CameraBall(LinfBall):
    """Only the newest frame of a stack may change. The others stay as they were delivered."""

    def at_step(self, clean: Tensor, histories: Sequence[History]) -> Threat:
        return _CameraStep(self, clean, histories)


def make_threat(name: str, layout: ImageLayout, epsilon: float) -> LinfBall:
    """From a user's `threat=`."""
    require_choice(THREATS, threat=name)
    return (CameraBall if name == "camera" else LinfBall)(layout, epsilon)


class _CameraStep(Threat):
    def __init__(self, ball: LinfBall, clean: Tensor, histories: Sequence[History]) -> None:
        self._ball, self.layout = ball, ball.layout
        self.epsilon, self.reach = ball.epsilon, ball.reach
        self._kept = clean.clone()
        self._free = clean.new_ones(clean.shape[:2], dtype=torch.bool)
        self._sources = torch.arange(clean.shape[1], device=clean.device).repeat(len(clean), 1)
        """The plane of a proposal that each plane takes."""
        for row, history in enumerate(histories):
            for planes, size in stacks(self.layout, clean[row], history):
                older = slice(planes.start, planes.stop - size)
                self._free[row, older] = False
                if history.delivered is not None:
                    self._kept[row, older] = history.delivered[planes][size:]
                    continue
                # An episode's first stack repeats its one frame, or pads it with zeros.
                newest = slice(older.stop, planes.stop)
                for start in range(older.start, older.stop, size):
                    if torch.equal(clean[row, start : start + size], clean[row, newest]):
                        self._free[row, start : start + size] = True
                        self._sources[row, start : start + size] = self._sources[row, newest]

    def project(self, clean: Tensor, proposal: Tensor) -> Tensor:
        tied = proposal.take_along_dim(self._sources[..., None, None], 1)
        return self._ball.project(clean, tied).where(self._free[..., None, None], self._kept)

    def of_rows(self, rows: Any) -> Threat:
        part = copy.copy(self)
        part._kept, part._free = self._kept[rows], self._free[rows]
        part._sources = self._sources[rows]
        return part

    def unattacked(self, clean: Tensor) -> Tensor:
        return self._kept


def stacks(
    layout: ImageLayout, planes: Tensor, history: History, colour: bool = False
) -> Iterator[tuple[slice, int]]:
    """Each image's planes, and how many of them make a frame.

    Where frames and colours share an axis, only the way that planes move along it can tell. Until
    they do, `colour` takes three equal planes for a grey scene in colour.
    """
    history.frame_sizes = history.frame_sizes or [_frame_sizes(image) for image in layout.images]
    start = 0
    for image, sizes in zip(layout.images, history.frame_sizes, strict=True):
        own = slice(start, start := start + image.shape[0])
        now = planes[own]
        if history.clean is None:
            padded = [size for size in sizes if _is_padded(now, size)]
            yield own, 3 if colour and 3 in padded and "K" not in image.axes else padded[0]
            continue
        before = history.clean[own]
        reversed_ = any(torch.equal(now[size:], before[:-size]) for size in sizes[:-1])
        sizes[:] = [size for size in sizes if torch.equal(now[:-size], before[size:])]
        if reversed_ and len(sizes) == 1 and now.any() and before.any():
            raise UsageError(
                "These frames are stacked newest first, so one cannot be changed just once. Wrap "
                "the env beneath its frame stack, or stack the oldest first."
            )
        # Where nothing has moved, any size fits, and colour frames are the likelier.
        still = torch.equal(now, before)
        yield (
            own,
            3
            if still and 3 in (sizes if colour else sizes[:-1]) and "K" not in image.axes
            else sizes[0],
        )


def _frame_sizes(image: ImageLayout) -> list[int]:
    """The smallest first. The last means that nothing is stacked."""
    planes = image.shape[0]
    if "K" in image.axes:
        return [planes // image.space.shape[0], planes]
    return [size for size in range(1, planes + 1) if planes % size == 0]


def _is_padded(planes: Tensor, size: int) -> bool:
    *older, newest = planes.split(size)
    return all(not frame.any() or torch.equal(frame, newest) for frame in older)


def newest_planes(layout: ImageLayout, history: History) -> Tensor:
    """For each plane, the one of the newest frame that it once was."""
    indices, start = [], 0
    for image, (size, *_) in zip(layout.images, history.frame_sizes, strict=True):
        start += image.shape[0]
        indices.append(torch.arange(start - size, start).repeat(image.shape[0] // size))
    return torch.cat(indices)
