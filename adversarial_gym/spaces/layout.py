"""The one image convention: any env's observation to `(B, C, H, W)` and back.

*Planes* are `(B, C, H, W)` in the env's own dtype and range, oldest frame first. *Images* are
the same as float32 in [0, 1], and are all that an attack sees.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import to_numpy
from adversarial_gym.spaces.cameras import (
    chosen_paths,
    find_companions,
    measurements,
    names_a_fourth_channel,
)
from adversarial_gym.spaces.image_search import (
    MOST_CODES,
    SMALLEST_SIDE,
    ImageKey,
    Path,
    PixelRange,
    check_axes,
    grid_error,
    holds_symbols,
    image_space,
    infer_axes,
    leaves,
    path_name,
    unbounded_error,
)
from adversarial_gym.spaces.planes import ImageEntry, replace_entry

_DIM_FRAMES = 8  # so many in [0, 1], before any brighter one, are more than a dark start
_LARGEST_GRID = 48  # cells to a side


class ImageLayout(ImageEntry):
    """One image of an observation."""

    space: spaces.Box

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
        self.companions: Sequence[ImageEntry] = []
        """The other images that move with these cameras, such as their depth and masks."""
        self.by_default = False
        """Whether `find_layout` chose the images, for want of a `key`."""
        self.unbounded: Sequence[Path] = []
        """The depth images among them that have no range."""
        path, *others = chosen_paths(space, key)
        if others:
            names = [path_name(each) for each in (path, *others)]
            raise UsageError(f"The observation holds several images, {names}. Choose with key=.")
        box = image_space(space, path, pixel_range)
        self.colour = path not in measurements(space)
        """Whether it holds colours or greys, rather than depth or labels."""
        may_be_grid = self.colour and layout is None and pixel_range is None
        if may_be_grid and holds_symbols(box):
            raise grid_error(path, box)
        super().__init__(path, box, infer_axes(box) if layout is None else check_axes(layout, box))
        self.dtype = torch.from_numpy(box.low).dtype
        self.channels = box.shape[self.axes.index("C")] if "C" in self.axes else 1
        self._in_fours = self.colour and self.channels % 4 == 0
        self._measured = self._measured_planes()
        self.space = self._within_bounds(box)
        self.low, self.high = self._bound(self.space.low), self._bound(self.space.high)
        self.span = torch.where(self.high > self.low, self.high - self.low, 1)
        self._starts_at_zero = not self.low.any()
        self._may_be_infinite = self.dtype.is_floating_point and bool(self._measured.any())
        self.full_bytes = (
            self.dtype == torch.uint8 and self.span.ndim == 0 and bool(self.span == 255)
        )
        """The usual space, for which sums on bytes replace slower ones on floats."""
        self.whole = torch.tensor(not self.dtype.is_floating_point)
        """Which planes hold whole numbers."""
        doubtful = pixel_range is None and not self.whole and self.high.min() > 16
        self._dim_frames = 0 if doubtful and self.colour else None
        small = max(self.shape[1:]) <= _LARGEST_GRID
        self._coded_frames = 0 if may_be_grid and small and self.whole else None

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
        if self._dim_frames is not None:
            self._check_for_fractions(planes)
        if self._coded_frames is not None:
            self._check_for_codes(planes)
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

    def has_fourth(self, planes: Tensor) -> Tensor:
        """For each row, whether every fourth plane is known to be alpha or depth, and no frame.

        The space says so, or else those planes are opaque, and the others are not.
        """
        if self._measured.any() or not self._in_fours:
            return planes.new_full((len(planes),), self._in_fours, dtype=torch.bool)
        values = planes if self.full_bytes else self.exact(planes)
        opaque = values.amin((2, 3)) >= self.high.max().item()
        return (opaque[:, 3::4].all(1) & ~opaque.all(1)).to(planes.device)

    def spared(self, planes: Tensor) -> Tensor | None:
        """What no attack changes: alpha or depth among colours, and depth beyond its range."""
        if all(image.colour and not image._in_fours for image in self.images):
            return None
        one_on_cpu = self.images == [self] and planes.is_cpu
        if one_on_cpu and self.colour and not self.has_fourth(planes).any():
            return None  # the usual stack of four grey frames
        mask = torch.zeros_like(planes, dtype=torch.bool)
        for image, own, part in zip(self.images, *map(self.split, (planes, mask)), strict=True):
            if image.colour:
                part[:, 3::4] = image.has_fourth(own)[:, None, None, None]
            else:
                part.copy_(~image._within_range(own))
        return mask

    def to_images(self, planes: Tensor) -> Tensor:
        """Always a new tensor."""
        values = self.exact(planes, copy=True)
        if not self._starts_at_zero:
            values -= self.low.to(values.device)
        images = values.div_(self.span.to(values.device)).float().to(planes.device)
        return images.nan_to_num(0, 1, 0) if self._may_be_infinite else images

    def exact(self, values: Tensor, copy: bool = False) -> Tensor:
        """In a precision that holds every pixel, on the CPU if the GPU may lack it."""
        wide = self.low.dtype == torch.float64 and not values.is_cuda
        return (values.cpu() if wide else values).to(self.low.dtype, copy=copy)

    def to_units(self, images: Tensor) -> Tensor:
        """Images in the env's own range, still floating point and differentiable."""
        values = images * self.span.to(images.dtype).to(images.device)
        if self._starts_at_zero:
            return values
        return values + self.low.to(images.dtype).to(images.device)

    def quantise(self, images: Tensor) -> Tensor:
        """The nearest planes that the space holds."""
        if self.full_bytes:
            levels = self.exact(images).clamp(0, 1).mul_(255).round_()
            return levels.short().byte()  # a CPU converts floats straight to bytes one at a time
        values = self.to_units(self.exact(images).clamp(0, 1))
        values = values.round().where(self.whole.to(values.device), values)
        return values.to(self.dtype).to(images.device)

    def largest_change(self, before: Tensor, after: Tensor) -> Tensor:
        """The L∞ distance between each pair of planes, as a fraction of the range."""
        if self.full_bytes:
            return (after.maximum(before) - after.minimum(before)).flatten(1).amax(1) / 255
        change = self.exact(after).sub(self.exact(before)).abs_()
        change /= self.span.to(change.device)
        return change.nan_to_num_(0).flatten(1).amax(1).float()  # infinite depth stays so

    def newest_frame(self, observation: Any) -> np.ndarray:
        """The observation's last frame as RGB uint8 `(H, W, 3)`."""
        image = self.to_images(planes := self.read(observation))[0]
        if self.has_fourth(planes):
            frame = image[-4:-1]
        else:
            frame = image[-3:] if self.channels % 3 == 0 else image[-1:].expand(3, -1, -1)
        frame = (frame / frame.max().clamp(min=1)).clamp(min=0)  # depth may pass its range
        return (frame * 255).round().to(torch.uint8).permute(1, 2, 0).contiguous().cpu().numpy()

    def _measured_planes(self) -> Tensor:
        """`(C, 1, 1)`: the planes that the space shows to hold something other than colour."""
        fourth = torch.arange(self.shape[0])[:, None, None] % 4 == 3
        if not self._in_fours:
            return torch.full_like(fourth, not self.colour)
        high = self._bound(self.space.high).expand(1, *self.shape)[0, :4, 0, 0]
        own_range = bool(high[0] == high[1] == high[2] != high[3])
        return fourth & (own_range or names_a_fourth_channel(self.path))

    def _within_bounds(self, box: spaces.Box) -> spaces.Box:
        """Depth needs no bounds until it is attacked, so 0 and 1 stand in for missing ones."""
        if box.is_bounded():
            return box
        bounded = box.bounded_below & box.bounded_above
        if not (self.to_planes(torch.from_numpy(bounded)[None]) | self._measured).all():
            raise unbounded_error(self.path, box)
        low, high = np.where(bounded, box.low, 0), np.where(bounded, box.high, 1)
        return spaces.Box(low, high, dtype=box.dtype.type)

    def _within_range(self, planes: Tensor) -> Tensor:
        values = self.exact(planes)
        return (values >= self.low.to(values.device)) & (values <= self.high.to(values.device))

    def _check_for_codes(self, planes: Tensor) -> None:
        """A grid's space often claims bytes, so only its values give it away."""
        for frame in to_numpy(planes):
            if self._coded_frames is None or frame.max() >= MOST_CODES:
                self._coded_frames = None
                return
            filled = (frame > 0).mean((1, 2)) > 1 / 4  # a dark scene with one dim dot is not
            self._coded_frames += bool((filled & (np.ptp(frame, (1, 2)) > 0)).any())
            if self._coded_frames >= (1 if max(self.shape[1:]) < SMALLEST_SIDE else _DIM_FRAMES):
                raise grid_error(self.path, self.space)

    def _check_range(self, planes: Tensor) -> None:
        within = self._within_range(planes)
        if not (within | self._measured.to(within.device)).all():
            values = self.exact(planes)
            raise UsageError(
                f"The env returned pixels from {values.min():g} to {values.max():g}, outside its "
                f"observation space {self.space}. Correct the space, or pass "
                "pixel_range=(low, high): epsilon is a fraction of the range."
            )

    def _check_for_fractions(self, planes: Tensor) -> None:
        """Floats that were scaled to [0, 1] often keep the space that they had as bytes."""
        for frame in to_numpy(planes):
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
        super().__init__(spaces.Box(low, high, dtype=self._dtype.type), "CHW")
        self.observation_space, self.images = images[0].observation_space, images
        whole = [not each.dtype.is_floating_point for each in images for _ in range(each.shape[0])]
        self.whole = torch.tensor(whole)[:, None, None]
        self._may_be_infinite = any(image._may_be_infinite for image in images)

    def replace(self, observation: Any, pixels: Any) -> Any:
        planes, batched = torch.as_tensor(pixels).reshape(-1, *self.shape), pixels.ndim == 4
        for image, piece in zip(self.images, self.split(planes), strict=True):
            own: Any = image.from_planes(piece)
            if not isinstance(pixels, Tensor):
                own = own.numpy().astype(image.space.dtype)
            observation = replace_entry(observation, image.path, own if batched else own[0])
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
    """Of the colour images in the space, or of those that `key` names."""
    paths, entries, measured = chosen_paths(space, key), leaves(space), measurements(space)
    # Beside colours, a range is meant for the depth that lacks one.
    rangeless = [path for path in paths if path in measured and _is_unbounded(entries[path])]
    ranges = dict.fromkeys(rangeless or paths, pixel_range)
    images = [ImageLayout(space, layout, path, ranges.get(path)) for path in paths]
    found = JoinedLayout(images) if len(images) > 1 else images[0]
    found.by_default = key is None
    found.companions = find_companions(space, images, layout, every=found.by_default)
    found.unbounded = rangeless if pixel_range is None else []
    return found


def _is_unbounded(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and not space.is_bounded()
