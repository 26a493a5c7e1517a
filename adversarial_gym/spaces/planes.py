"""Where an image lies in an observation, and the order of its axes."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adversarial_gym.spaces.batches import to_tensors
from adversarial_gym.spaces.image_search import Path

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ImageEntry:
    """One image, whatever its values mean. Its *planes* are `(B, C, H, W)`, oldest frame first."""

    def __init__(self, path: Path, space: Any, axes: str) -> None:
        self.path, self.space, self.axes = path, space, axes
        order = sorted(range(len(axes)), key=lambda axis: "KCHW".index(axes[axis]))
        self._order = (0, *(axis + 1 for axis in order))
        self._inverse = tuple(np.argsort(self._order).tolist())
        self._sorted_shape = tuple(self.space.shape[axis] for axis in order)
        *channels, height, width = self._sorted_shape
        self.shape = (int(np.prod(channels)), height, width)
        self.camera: ImageEntry = self
        """The colour image that shows the same view, or else this one."""

    def entry(self, observation: Any) -> Any:
        """The image inside an observation or a batch, as the array or the tensor that it is."""
        return reduce(getitem, self.path, observation)

    def replace(self, observation: Any, pixels: Any) -> Any:
        """A shallow copy of `observation` with another image in it."""
        return replace_entry(observation, self.path, pixels)

    def read_bits(self, batch: Any) -> Tensor:
        """A copy of a batch's planes, to be moved but not computed with."""
        pixels = to_tensors(self.entry(batch), lambda tensor: tensor.detach().clone())
        return self.to_planes(as_bits(pixels))

    def write_bits(self, batch: Any, planes: Tensor) -> Any:
        """The inverse of `read_bits`, into a shallow copy of the batch."""
        entry, pixels = self.entry(batch), self.from_planes(planes)
        own = pixels if isinstance(entry, Tensor) else pixels.numpy()
        return self.replace(batch, own.view(entry.dtype))

    def to_planes(self, pixels: Tensor) -> Tensor:
        """A batch in the env's layout to `(B, C, H, W)`."""
        return pixels.permute(self._order).reshape(-1, *self.shape).contiguous()

    def from_planes(self, planes: Tensor) -> Tensor:
        """The inverse of `to_planes`."""
        return planes.reshape(len(planes), *self._sorted_shape).permute(self._inverse).contiguous()


def as_bits(values: Tensor) -> Tensor:
    """As integers, since NaN equals nothing, and torch cannot index its wider unsigned types."""
    return values.view(_BITS[values.element_size()])


def replace_entry(node: Any, path: Path, value: Any) -> Any:
    """A shallow copy. An array that takes a tensor's place becomes one."""
    if not path:
        keeps_kind = isinstance(node, Tensor) and isinstance(value, np.ndarray)
        return torch.from_numpy(value).to(node.device) if keeps_kind else value
    name: Any = path[0]
    entry = replace_entry(node[name], path[1:], value)
    if isinstance(node, Mapping):
        return {**node, name: entry}
    return (*node[:name], entry, *node[name + 1 :])
