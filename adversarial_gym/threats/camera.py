"""The attacker at the camera, who changes each frame once, before it is stacked."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.stacks import FrameStack
from adversarial_gym.threats.linf import Linf
from adversarial_gym.threats.threat import Region


class Camera(Linf):
    """Only the newest frame of a stack may change. The others stay as they were delivered."""

    summary = "each pixel of {images} may change by up to ε, once, before frames are stacked"

    def region(self, clean: Tensor, strengths: Sequence[float], rows: Sequence[History]) -> Region:
        low, high, _ = super().region(clean, strengths, rows)
        sources = torch.arange(clean.shape[1], device=clean.device).repeat(len(clean), 1)
        for row, history in enumerate(rows):
            for older, newest in self._frames(clean[row], history):
                if history.delivered is not None:
                    later = slice(older.stop, 2 * older.stop - older.start)
                    low[row, older] = high[row, older] = history.delivered[later]
                # An episode's first stack repeats its one frame, or pads it with zeros.
                elif torch.equal(clean[row, older], clean[row, newest]):
                    sources[row, older] = sources[row, newest]
                else:
                    low[row, older] = high[row, older] = clean[row, older]
        starting = any(history.delivered is None for history in rows)
        return Region(low, high, sources if starting else None)

    def newest_planes(self, history: History) -> Tensor:
        """For each plane, the one of the newest frame that it once was."""
        indices, end = [], 0
        for image, stack in zip(self.layout.images, history.notes["stacks"], strict=True):
            size, end = stack.size, end + image.shape[0]
            indices.append(torch.arange(end - size, end).repeat(image.shape[0] // size))
        return torch.cat(indices)

    def _frames(self, planes: Tensor, history: History) -> Iterator[tuple[slice, slice]]:
        """The planes of each older frame, beside those of its stack's newest."""
        images, end = self.layout.images, 0
        if "stacks" not in history.notes:
            history.notes["stacks"] = list(map(FrameStack, images))
        for image, stack in zip(images, history.notes["stacks"], strict=True):
            start, end = end, end + image.shape[0]
            size = stack.frame_size(planes[start:end])
            for first in range(start, end - size, size):
                yield slice(first, first + size), slice(end - size, end)
