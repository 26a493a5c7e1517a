"""The one image convention: any env's observation to `(B, C, H, W)` and back.

*Planes* are `(B, C, H, W)` in the env's own dtype and range, oldest frame first. *Images* are
the same as float32 in [0, 1], and are all that an attack sees.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError

LAYOUTS = ("HW", "CHW", "HWC", "KHW", "KHWC", "KCHW")
_USUAL_CHANNELS = (1, 3, 4, 6, 9, 12)
_SMALLEST_SIDE = 8  # below this, a 2-D observation is more likely a stack of state vectors
_NEEDS_PIXELS = (
    "Attacks need images: observe the rendered frame, for instance with "
    "gymnasium.wrappers.AddRenderObservation."
)


class ImageLayout:
    def __init__(
        self, space: spaces.Space, layout: str | None = None, key: str | Sequence[str] | None = None
    ) -> None:
        self.observation_space = space
        self.path, self.space = _find_image(space, key)
        self.axes = _infer_axes(self.space) if layout is None else _check_axes(layout, self.space)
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
        self.full_bytes = self.dtype == torch.uint8 and bool((self.span == 255).all())
        """The usual space, for which sums on bytes replace slower ones on floats."""

    def pixels(self, observation: Any) -> np.ndarray:
        """The image inside an observation, or inside a batch of them."""
        for name in self.path:
            observation = observation[name]
        return np.asarray(observation)

    def replace(self, observation: Any, pixels: Any) -> Any:
        """A shallow copy of `observation` with another image in it."""
        return _replace(observation, self.path, pixels)

    def read(self, observation: Any, batched: bool = False) -> Tensor:
        """Copy an observation's image into planes, refusing one that its space does not hold."""
        pixels = self.pixels(observation) if batched else self.pixels(observation)[None]
        if pixels.shape[1:] != self.space.shape:
            raise UsageError(
                f"The env returned an image of shape {pixels.shape[1:]}, but its observation "
                f"space says {self.space.shape}. Correct the space."
            )
        if pixels.dtype.kind == "f" and not self.dtype.is_floating_point:
            raise UsageError(
                f"The env returned {pixels.dtype} pixels, but its observation space says "
                f"{self.space.dtype}. Correct the space: epsilon is a fraction of its range."
            )
        if self.dtype.is_floating_point:
            pixels = pixels.astype(self.space.dtype, copy=False)
        in_range = self.full_bytes and pixels.dtype == np.uint8
        if not (in_range or ((pixels >= self.space.low) & (pixels <= self.space.high)).all()):
            raise UsageError(
                f"The env returned pixels from {pixels.min():g} to {pixels.max():g}, outside its "
                f"observation space {self.space}. Correct the space: epsilon is a fraction of "
                "its range."
            )
        return self.to_planes(torch.from_numpy(pixels.astype(self.space.dtype, order="C")))

    def to_planes(self, pixels: Tensor) -> Tensor:
        """A batch in the env's layout to `(B, C, H, W)`."""
        return pixels.permute(self._order).reshape(len(pixels), *self.shape).contiguous()

    def from_planes(self, planes: Tensor) -> Tensor:
        """The inverse of `to_planes`."""
        return planes.reshape(len(planes), *self._sorted_shape).permute(self._inverse).contiguous()

    def to_images(self, planes: Tensor) -> Tensor:
        """Always a new tensor."""
        values = planes.to(self.low.dtype, copy=True)
        if not self._starts_at_zero:
            values -= self.low.to(planes.device)
        return values.div_(self.span.to(planes.device)).float()

    def to_units(self, images: Tensor) -> Tensor:
        """Images in the env's own range, still floating point and differentiable."""
        values = images * self.span.to(images)
        return values if self._starts_at_zero else values + self.low.to(images)

    def quantise(self, images: Tensor) -> Tensor:
        """The nearest planes that the space holds."""
        values = self.to_units(images.to(self.low.dtype).clamp(0, 1))
        return (values if self.dtype.is_floating_point else values.round_()).to(self.dtype)

    def largest_change(self, before: Tensor, after: Tensor) -> Tensor:
        """The L∞ distance between each pair of planes, as a fraction of the range."""
        if self.full_bytes:
            return (after.maximum(before) - after.minimum(before)).flatten(1).amax(1) / 255
        change = after.to(self.low.dtype).sub(before).abs_().div_(self.span.to(before.device))
        return change.flatten(1).amax(1).float()

    def newest_frame(self, observation: Any) -> np.ndarray:
        """The observation's last frame as RGB uint8 `(H, W, 3)`."""
        image = self.to_images(self.read(observation))[0]
        channels = self.space.shape[self.axes.index("C")] if "C" in self.axes else 1
        frame = image[-3:] if channels % 3 == 0 else image[-1:].expand(3, -1, -1)
        return (frame * 255).round().to(torch.uint8).permute(1, 2, 0).contiguous().numpy()

    def _bound(self, bound: np.ndarray) -> Tensor:
        exact = np.float32 if self.dtype == torch.uint8 else np.float64
        planes = self.to_planes(torch.from_numpy(bound.astype(exact))[None])
        first = planes.flatten()[0]
        return first.clone() if (planes == first).all() else planes  # scalars are faster


def _replace(node: Any, path: tuple[str, ...], pixels: Any) -> Any:
    if not path:
        return pixels
    return {**node, path[0]: _replace(node[path[0]], path[1:], pixels)}


def _leaves(space: spaces.Space, path: tuple[str, ...] = ()) -> Mapping[tuple[str, ...], Any]:
    if not isinstance(space, spaces.Dict):
        return {path: space}
    return {
        where: leaf
        for name, child in space.items()
        for where, leaf in _leaves(child, (*path, name)).items()
    }


def _find_image(
    space: spaces.Space, key: str | Sequence[str] | None
) -> tuple[tuple[str, ...], spaces.Box]:
    leaves = _leaves(space)
    if key is not None:
        path = (key,) if isinstance(key, str) else tuple(key)
        if path not in leaves:
            raise UsageError(f"key={key!r} is not an entry of the observation space {space}.")
    elif len(leaves) == 1:
        (path,) = leaves
    else:
        images = [path for path, leaf in leaves.items() if _looks_like_image(leaf)]
        if not images:
            raise UsageError(f"The observation space {space} holds no image. {_NEEDS_PIXELS}")
        if len(images) > 1:
            names = [path[0] if len(path) == 1 else path for path in images]
            raise UsageError(f"The observation holds several images, {names}. Choose with key=.")
        (path,) = images
    box = leaves[path]
    if not isinstance(box, spaces.Box) or box.dtype == np.bool_ or len(box.shape) > 4:
        raise UsageError(
            f"The observation space {box} is not a numeric Box of 2 to 4 dimensions, or a Dict "
            f"that holds one. {_NEEDS_PIXELS}"
        )
    if len(box.shape) < 2:
        raise UsageError(f"The env observes a state vector of shape {box.shape}. {_NEEDS_PIXELS}")
    if not box.is_bounded():
        raise UsageError(
            f"The observation space of shape {box.shape} is unbounded, and epsilon is a fraction "
            "of its range. If it is an image, give the space its true bounds, or attack before "
            f"normalising. If it is a stack of state vectors: {_NEEDS_PIXELS}"
        )
    return path, box


def _looks_like_image(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and sum(n >= _SMALLEST_SIDE for n in space.shape) >= 2


def _check_axes(layout: str, space: spaces.Box) -> str:
    fitting = [axes for axes in LAYOUTS if len(axes) == len(space.shape)]
    if str(layout).upper() not in fitting:
        raise UsageError(f"layout={layout!r} does not fit shape {space.shape}: use {fitting}.")
    return layout.upper()


def _infer_axes(space: spaces.Box) -> str:
    if len(space.shape) == 2:
        if not _looks_like_image(space):
            raise UsageError(
                f"Shape {space.shape} looks like a stack of state vectors. {_NEEDS_PIXELS} "
                "If it is a greyscale image, pass layout='HW'."
            )
        return "HW"
    stack = "K" * (len(space.shape) - 3)
    first, middle, last = space.shape[-3:]
    if _is_channel_axis(first, middle, last):
        return stack + "CHW"
    if _is_channel_axis(last, middle, first):
        return stack + "HWC"
    raise UsageError(
        f"Shape {space.shape} is ambiguous: its channels could come first or last. "
        f"Pass layout='{stack}CHW' or layout='{stack}HWC'."
    )


def _is_channel_axis(end: int, middle: int, other_end: int) -> bool:
    return end < min(middle, other_end) and (
        other_end == middle or other_end not in _USUAL_CHANNELS
    )
