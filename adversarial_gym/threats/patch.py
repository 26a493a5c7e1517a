"""A sticker: one box of the image may show anything, and every other pixel stays."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.image_search import path_name
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.threat import Ladder, Region, Threat, check_share, percent

_ROUNDING = 1e-6  # so that an area of exactly nine pixels has nine


class Surface(NamedTuple):
    """The cameras that see a patch."""

    cameras: tuple[str, ...]
    height: int
    width: int
    """Of the smallest."""
    period: int
    """The planes to a frame: 1 for grey, 3 for colours, and 4 with alpha or depth."""

    @property
    def colours(self) -> int:
        """Those of a patch on it."""
        return min(self.period, 3)

    def sides(self, area: float) -> tuple[int, int]:
        """Of the largest box within a share of it that is about square."""
        pixels = int(area * self.height * self.width + _ROUNDING)
        height = min(self.height, max(math.isqrt(pixels), -(-pixels // self.width)))
        return height, min(self.width, pixels // max(height, 1))

    def planes(self, layout: ImageLayout) -> tuple[Tensor, Tensor]:
        """The layout's planes that show the patch, and the colour that each one shows."""
        planes, colours = list[int](), list[int]()
        for image in self._images(layout):
            start = sum(each.shape[0] for each in layout.images[: layout.images.index(image)])
            own = [each for each in range(image.shape[0]) if each % self.period < self.colours]
            planes += [start + each for each in own]
            colours += [each % self.period for each in own]
        return torch.tensor(planes), torch.tensor(colours)

    def _images(self, layout: ImageLayout) -> Sequence[ImageLayout]:
        named = {path_name(image.path): image for image in layout.images}
        if len(named) == len(self.cameras) == 1:  # each library has its own name for one image
            images = layout.images
        elif missing := [name for name in self.cameras if name not in named]:
            raise UsageError(f"This patch goes on {missing[0]!r}, and the env has {list(named)}.")
        else:
            images = [named[name] for name in self.cameras]
        size = tuple(min(image.shape[axis] for image in images) for axis in (1, 2))
        if size != (self.height, self.width) or any(x.shape[0] % self.period for x in images):
            raise UsageError(
                f"This patch is for {self.height}x{self.width} frames of {self.period} channels, "
                f"and the env's images are {images[0].shape}. Train a patch for this env."
            )
        return images


class Place(NamedTuple):
    """A box on a surface, in pixels."""

    surface: Surface
    top: int
    left: int
    height: int
    width: int

    @property
    def box(self) -> tuple[slice, slice]:
        """Its rows and its columns."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class Patch(Threat):
    """A strength is a share of one camera's image. Each patch brings its own `place`."""

    summary = "one still picture may cover a part of {images}, the same in every frame"
    argument = symbol = "area"
    phrase = "a patch over {strength} of the image"
    column = ("Area (%)", 100)
    ceiling = 1
    usual = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08)
    refusal = 'threat="patch" is for a patch, which train_patch makes.'
    shared_break = "That is an occlusion: the patch hides something that the agent needs."
    shared_as = "an occlusion"

    def __init__(self, layout: ImageLayout, place: Place | None = None) -> None:
        super().__init__(layout)
        if not all(image.colour for image in layout.images):
            raise UsageError("A patch goes on a colour or grey image, and not on depth or a mask.")
        self.place = place
        self._planes = place and place.surface.planes(layout)[0]

    def check(self, strength: Any) -> float:
        area = check_share("area", strength, below_one=True)
        if area and not self._fits(area):
            raise UsageError(
                f"An area of {percent(area)} is less than one pixel of an image of {self._pixels}."
            )
        return area

    def ladders(self, stated: Any = None) -> list[Ladder]:
        return super().ladders(stated or list(filter(self._fits, self.usual)) or self.usual)

    def region(self, clean: Tensor, strengths: Sequence[float], rows: Sequence[History]) -> Region:
        if self.place is None or self._planes is None:
            raise UsageError(self.refusal)
        layout, (ys, xs), planes = self.layout, self.place.box, self._planes.to(clean.device)
        free = torch.zeros_like(clean, dtype=torch.bool)
        for row, (area, history) in enumerate(zip(strengths, rows, strict=True)):
            if area:
                free[row, self._shown(clean[row], planes, history.step), ys, xs] = True
        ends = (layout.quantise(torch.full((1, *layout.shape), x)) for x in (0.0, 1.0))
        low, high = (each.to(clean.device).where(free, clean) for each in ends)
        return Region(low, high)

    @staticmethod
    def describe(strength: float) -> str:
        return percent(strength)

    @property
    def _pixels(self) -> int:
        return min(image.shape[1] * image.shape[2] for image in self.layout.images)

    def _fits(self, area: float) -> bool:
        return area * self._pixels + _ROUNDING >= 1

    def _shown(self, clean: Tensor, planes: Tensor, step: int) -> Tensor:
        """Not the zeros with which some stacks begin, as no camera took those."""
        assert self.place is not None
        frames = planes.view(-1, self.place.surface.colours)
        if (older := len(frames) - 1 - step) <= 0 or len(self.place.surface.cameras) > 1:
            return planes
        taken = clean[frames[:older]].flatten(1).any(1).bool()
        return torch.cat([frames[:older][taken], frames[older:]]).flatten()
