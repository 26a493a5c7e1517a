"""The one image convention: any env's observation to `(B, C, H, W)` and back.

*Planes* are `(B, C, H, W)` in the env's own dtype and range, oldest frame first. *Images* are
the same as float32 in [0, 1], and are all that an attack sees.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import to_numpy
from adversarial_gym.spaces.image_search import (
    ImageKey,
    Path,
    PixelRange,
    check_axes,
    image_paths,
    image_space,
    infer_axes,
    path_name,
)

_DIM_FRAMES = 8  # so many in [0, 1], before any brighter one, are more than a dark start


class ImageLayout:
    """One image of an observation."""

    @torch.inference_mode(False)  # its bounds join the graphs of gradient attacks
    def __init__(
        self,
        space: spaces.Space,
        layout: str | None = None,
        key: ImageKey = None,
        pixel_range: PixelRange = None,
    ) -> None:
        self.observation_space = space
        self.images: Sequence[ImageLayout] = [self]
        self.path, *others = image_paths(space, key)
        if others:
            names = [path_name(path) for path in (self.path, *others)]
            raise UsageError(f"The observation holds several images, {names}. Choose with key=.")
        self.space = image_space(space, self.path, pixel_range)
        self.axes = infer_axes(self.space) if layout is None else check_axes(layout, self.space)
        self.dtype = torch.from_numpy(self.space.low).dtype
        order = sorted(range(len(self.axes)), key=lambda axis: "KCHW".index(self.axes[axis]))
        self._order = (0, *(axis + 1 for axis in order))
        self._inverse = tuple(np.argsort(self._order).tolist())
        self._sorted_shape = tuple(self.space.shape[axis] for axis in order)
        *channels, height, width = self._sorted_shape
        self.shape = (int(np.prod(channels)), height, width)
        self.low, self.high = self._bound(self.space.low), self._bound(self.space.high)
        self.span = torch.where(self.high > self.low, self.high - self.low, 1)
        self._starts_at_zero = not self.low.any()
        self.full_bytes = (
            self.dtype == torch.uint8 and self.span.ndim == 0 and bool(self.span == 255)
        )
        """The usual space, for which sums on bytes replace slower ones on floats."""
        self.whole = torch.tensor(not self.dtype.is_floating_point)
        """Which planes hold whole numbers."""
        doubtful = pixel_range is None and not self.whole and self.high.min() > 16
        self._dim_frames = 0 if doubtful else None

    def entry(self, observation: Any) -> Any:
        """The image inside an observation or a batch, as the array or the tensor that it is."""
        return reduce(getitem, self.path, observation)

    def replace(self, observation: Any, pixels: Any) -> Any:
        """A shallow copy of `observation` with another image in it."""
        return replace_entry(observation, self.path, pixels)

    def read(self, observation: Any, batched: bool = False) -> Tensor:
        """Copy an observation's image into planes, refusing one that its space does not hold.

        A tensor stays on its device.
        """
        entry = self.entry(observation)
        # The copy also removes a renderer's negative strides, which torch refuses.
        pixels = entry.detach() if isinstance(entry, Tensor) else torch.from_numpy(np.array(entry))
        pixels = pixels if batched else pixels[None]
        if pixels.shape[1:] != self.space.shape:
            raise UsageError(
                f"The env returned an image of shape {tuple(pixels.shape[1:])}, but its "
                f"observation space says {self.space.shape}. Correct the space."
            )
        if pixels.is_floating_point() and not self.dtype.is_floating_point:
            raise UsageError(
                f"The env returned {str(pixels.dtype).removeprefix('torch.')} pixels, but its "
                f"observation space says {self.space.dtype}. Correct the space: epsilon is a "
                "fraction of its range."
            )
        planes = self.to_planes(pixels.to(self.dtype) if pixels.is_floating_point() else pixels)
        if not (self.full_bytes and planes.dtype == torch.uint8):
            self._check_range(planes)
        return planes.to(self.dtype, copy=isinstance(entry, Tensor))

    def write(self, batch: Any, planes: Tensor) -> Any:
        """A shallow copy of a batch with a copy of these planes, as arrays or tensors like it."""
        for image, own in zip(self.images, self.split(planes), strict=True):
            entry, pixels = image.entry(batch), image.from_planes(own)
            device = entry.device if isinstance(entry, Tensor) else "cpu"
            pixels = pixels.to(device, image.dtype, copy=True)
            batch = image.replace(batch, pixels if isinstance(entry, Tensor) else pixels.numpy())
        return batch

    def split(self, planes: Tensor) -> list[Tensor]:
        """Views of each image's own planes, without any padding."""
        if len(self.images) == 1:
            return [planes]
        pieces = planes.split([image.shape[0] for image in self.images], -3)
        return [
            piece[..., : image.shape[1], : image.shape[2]]
            for image, piece in zip(self.images, pieces, strict=True)
        ]

    def to_planes(self, pixels: Tensor) -> Tensor:
        """A batch in the env's layout to `(B, C, H, W)`."""
        return pixels.permute(self._order).reshape(-1, *self.shape).contiguous()

    def from_planes(self, planes: Tensor) -> Tensor:
        """The inverse of `to_planes`."""
        return planes.reshape(len(planes), *self._sorted_shape).permute(self._inverse).contiguous()

    def to_images(self, planes: Tensor) -> Tensor:
        """Always a new tensor."""
        values = self.exact(planes, copy=True)
        if not self._starts_at_zero:
            values -= self.low.to(values.device)
        return values.div_(self.span.to(values.device)).float().to(planes.device)

    def exact(self, values: Tensor, copy: bool = False) -> Tensor:
        """In a precision that holds every pixel, on the CPU if the GPU may lack it."""
        wide = self.low.dtype == torch.float64 and not values.is_cuda
        return (values.cpu() if wide else values).to(self.low.dtype, copy=copy)

    def to_units(self, images: Tensor) -> Tensor:
        """Images in the env's own range, still floating point and differentiable."""
        values = images * self.span.to(images.dtype).to(images.device)
        return (
            values if self._starts_at_zero else values + self.low.to(images.dtype).to(images.device)
        )

    def quantise(self, images: Tensor) -> Tensor:
        """The nearest planes that the space holds."""
        if self.full_bytes:
            levels = self.exact(images).clamp(0, 1).mul_(255).round_()
            return levels.short().byte()  # a CPU converts floats straight to bytes one at a time
        values = self.to_units(self.exact(images).clamp(0, 1))
        return (
            values.round()
            .where(self.whole.to(values.device), values)
            .to(self.dtype)
            .to(images.device)
        )

    def largest_change(self, before: Tensor, after: Tensor) -> Tensor:
        """The L∞ distance between each pair of planes, as a fraction of the range."""
        if self.full_bytes:
            return (after.maximum(before) - after.minimum(before)).flatten(1).amax(1) / 255
        change = self.exact(after).sub(self.exact(before)).abs_()
        change /= self.span.to(change.device)
        return change.flatten(1).amax(1).float()

    def newest_frame(self, observation: Any) -> np.ndarray:
        """The observation's last frame as RGB uint8 `(H, W, 3)`."""
        image = self.to_images(self.read(observation))[0]
        channels = self.space.shape[self.axes.index("C")] if "C" in self.axes else 1
        frame = image[-3:] if channels % 3 == 0 else image[-1:].expand(3, -1, -1)
        return (frame * 255).round().to(torch.uint8).permute(1, 2, 0).contiguous().cpu().numpy()

    def _check_range(self, planes: Tensor) -> None:
        values = self.exact(planes)
        low, high = self.low.to(values.device), self.high.to(values.device)
        if not ((values >= low) & (values <= high)).all():
            raise UsageError(
                f"The env returned pixels from {values.min():g} to {values.max():g}, outside its "
                f"observation space {self.space}. Correct the space, or pass "
                "pixel_range=(low, high): epsilon is a fraction of the range."
            )
        for frame in to_numpy(planes) if self._dim_frames is not None else ():
            if self._dim_frames is None or np.abs(frame).max() > 1:
                self._dim_frames = None
                return
            self._dim_frames += bool(np.ptp(frame) or (frame % 1).any())
            if self._dim_frames >= _DIM_FRAMES:
                raise UsageError(
                    f"The env's pixels have not passed 1 in {_DIM_FRAMES} frames, but its "
                    f"observation space goes up to {self.space.high.max():g}, so epsilon would "
                    "be that many times too large. Correct the space, or pass pixel_range=(0, 1). "
                    f"If the scene is just dark, pass pixel_range=(0, {self.space.high.max():g})."
                )

    def _bound(self, bound: np.ndarray) -> Tensor:
        exact = np.float32 if self.dtype == torch.uint8 else np.float64
        planes = self.to_planes(torch.from_numpy(bound.astype(exact))[None])
        first = planes.flatten()[0]
        return first.clone() if (planes == first).all() else planes  # scalars are faster


class JoinedLayout(ImageLayout):
    """Several images as one, with their planes one after another. Smaller ones are padded."""

    def __init__(self, images: Sequence[ImageLayout]) -> None:
        self._size = [max(image.shape[axis] for image in images) for axis in (1, 2)]
        self._dtype = np.result_type(*(image.space.dtype for image in images))
        low, high = self._bounds(images, "low"), self._bounds(images, "high")
        super().__init__(spaces.Box(low, high, dtype=self._dtype.type), "CHW", pixel_range=None)
        self.observation_space, self.images = images[0].observation_space, images
        whole = [not each.dtype.is_floating_point for each in images for _ in range(each.shape[0])]
        self.whole = torch.tensor(whole)[:, None, None]

    def replace(self, observation: Any, pixels: Any) -> Any:
        planes = torch.as_tensor(pixels).reshape(-1, *self.shape)
        for image, piece in zip(self.images, self.split(planes), strict=True):
            own: Any = image.from_planes(piece)
            if not isinstance(pixels, Tensor):
                own = own.numpy().astype(image.space.dtype)
            observation = image.replace(observation, own if pixels.ndim == 4 else own[0])
        return observation

    def read(self, observation: Any, batched: bool = False) -> Tensor:
        return self._pad([image.read(observation, batched) for image in self.images])

    def newest_frame(self, observation: Any) -> np.ndarray:
        frames = [image.newest_frame(observation) for image in self.images]
        return np.hstack([np.pad(f, ((0, self._size[0] - len(f)), (0, 0), (0, 0))) for f in frames])

    def _bounds(self, images: Sequence[ImageLayout], side: str) -> np.ndarray:
        bounds = (torch.tensor(getattr(image.space, side))[None] for image in images)
        return self._pad(list(map(ImageLayout.to_planes, images, bounds)))[0].numpy()

    def _pad(self, planes: Sequence[Tensor]) -> Tensor:
        (height, width), dtype = self._size, torch.from_numpy(np.empty(0, self._dtype)).dtype
        device = planes[0].device
        padded = (
            F.pad(each.to(device, dtype), (0, width - each.shape[3], 0, height - each.shape[2]))
            for each in planes
        )
        return torch.cat(list(padded), 1)


def find_layout(
    space: spaces.Space,
    layout: str | None = None,
    key: ImageKey = None,
    pixel_range: PixelRange = None,
) -> ImageLayout:
    """Of every image in the space, or of those that `key` names."""
    images = [ImageLayout(space, layout, path, pixel_range) for path in image_paths(space, key)]
    return JoinedLayout(images) if len(images) > 1 else images[0]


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
