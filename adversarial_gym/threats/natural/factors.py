"""The table of factors. Each has a unit, a neutral value and ladders from mild to unfair."""

import cmath
import io
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.natural import looks
from adversarial_gym.threats.natural.distractors import distractors

NATURAL = "natural"
"""As a `threat=`."""
_LUMA = 0.2989, 0.587, 0.114
_RESERVED = (
    *("env", "layout", "key", "pixel_range", "scene", "pictures", "factors"),
    *("epsilon", "area", "share", "least_return"),
)


@dataclass(frozen=True)
class Factor:
    """One way in which the real world differs.

    Args:
        name: Its argument in `NaturalShiftWrapper`.
        unit: What its strength counts.
        neutral: The strength that changes nothing.
        bounds: The least and the most that a wrapper takes.
        ladders: For each direction, the strengths that an audit tries, mildest first.
        change: From a float `(C, H, W)` frame in [0, 1], a strength and a NumPy generator to the
            changed frame. The generator repeats itself all episode, unless `noise` is set.
        geometric: Whether `change` only moves pixels. Depth and masks then move with them.
    """

    name: str
    unit: str
    neutral: Any
    bounds: tuple[float, float]
    ladders: Sequence[Sequence[Any]]
    change: Callable[[Tensor, Any, Any], Tensor] | None = None
    noise: bool = False
    whole: bool = False
    """Whether its strength is a whole number."""
    restyle: Callable[[Any, Any], None] | None = None
    """For a change to the scene: alters what MuJoCo is about to draw."""
    batched: bool = False
    """Whether `change` takes `(B, C, H, W)` frames, and no generator."""
    geometric: bool = False
    animated: bool = False
    """Whether `change` takes the episode's step too."""

    def check(self, strength: Any) -> Any:
        """The strength as plain numbers, if it is allowed."""
        low, high = self.bounds
        with suppress(TypeError, ValueError):
            values = np.asarray(strength, float)
            fits = values.shape == np.shape(self.neutral) and not isinstance(strength, str)
            if (
                fits
                and ((low <= values) & (values <= high) & ~(self.whole & (values % 1 > 0))).all()
            ):
                plain = [int(x) if x.is_integer() else x for x in values.ravel().tolist()]
                return tuple(plain) if values.ndim else plain[0]
        kind = (
            "a pair of numbers"
            if np.ndim(self.neutral)
            else "a whole number"
            if self.whole
            else "a number"
        )
        raise UsageError(
            f"{self.name} must be {kind} from {low:g} to {high:g} ({self.unit}), not {strength!r}."
        )

    def size(self, strength: Any) -> float:
        """How far it lies from the neutral value."""
        return float(np.linalg.norm(np.subtract(strength, self.neutral)))

    def direction(self, strength: Any) -> tuple[float, ...]:
        """Strengths on one ladder share it."""
        return tuple(np.sign(np.subtract(strength, self.neutral)).ravel().tolist())


def add_factor(factor: Factor) -> None:
    """Make a factor of your own known to the wrappers and to the audit."""
    if not (isinstance(factor, Factor) and callable(factor.change)):
        raise UsageError(f"add_factor takes a Factor with a change=, not {factor!r}.")
    if not factor.name.isidentifier() or factor.name in (*_RESERVED, *_BUILT_IN):
        raise UsageError(f"A factor needs a new name that can be an argument, not {factor.name!r}.")
    if not factor.ladders or not all(np.ndim(ladder) and len(ladder) for ladder in factor.ladders):
        raise UsageError("ladders holds a list of strengths for each direction: [[0.1, 0.2]].")
    for ladder in factor.ladders:
        list(map(factor.check, ladder))
    FACTORS[factor.name] = factor


def find_factor(name: str, factors: Mapping[str, Factor]) -> Factor:
    """An unknown name lists the known ones."""
    if name not in factors:
        raise UsageError(f"There is no factor {name!r}. The factors: {', '.join(factors)}.")
    return factors[name]


def showing(pictures: Sequence[np.ndarray]) -> dict[str, Factor]:
    """A copy of the table, whose distractors and textures show these pictures."""
    table = dict(FACTORS)
    if pictures:
        distract = partial(distractors, pictures=pictures)
        table["distractors"] = replace(table["distractors"], change=distract)
        for name, picture in (("floor_texture", pictures[0]), ("sky_texture", pictures[-1])):
            restyle = partial(getattr(looks, name), picture=picture)
            table[name] = replace(table[name], restyle=restyle)
    return table


def _exposure(frames: Tensor, gain: float, _: Any) -> Tensor:
    return frames * gain


def _contrast(frames: Tensor, gain: float, _: Any) -> Tensor:
    """About the mean brightness, as torchvision's, which takes seconds to import."""
    means = frames.mean((2, 3), keepdim=True)
    if frames.shape[1] == 3:
        means = (means * means.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)
    return (gain * frames + (1 - gain) * means).clamp_(0, 1)


def _white_balance(frames: Tensor, stops: float, _: Any) -> Tensor:
    if frames.shape[1] != 3:
        return frames
    return frames * 2 ** (stops * torch.tensor([0.5, 0, -0.5]))[:, None, None]


def _blur(frames: Tensor, sigma: float, _: Any) -> Tensor:
    height, width = frames.shape[2:]
    radius = min(math.ceil(3 * sigma), height - 1, width - 1)
    return _gaussian(height, sigma, radius) @ frames @ _gaussian(width, sigma, radius).T


@lru_cache(16)
def _gaussian(side: int, sigma: float, radius: int) -> Tensor:
    """The blur of one axis, reflected at its ends, as a matrix. It is faster than a convolution."""
    kernel = (torch.arange(-radius, radius + 1) / sigma).square_().div_(-2).softmax(0)
    padded = F.pad(torch.eye(side)[:, None], [radius] * 2, "reflect")
    return F.conv1d(padded, kernel[None, None])[:, 0].T


def _sensor_noise(frame: Tensor, sigma: float, rng: np.random.Generator) -> Tensor:
    return frame + sigma * torch.from_numpy(rng.standard_normal(frame.shape, np.float32))


def _jpeg(frame: Tensor, quality: int, _: Any) -> Tensor:
    pixels, decoded = (255 * frame).round().byte().permute(1, 2, 0).numpy(), []
    for picture in [pixels] if len(frame) == 3 else pixels.transpose(2, 0, 1):
        Image.fromarray(picture).save(file := io.BytesIO(), "jpeg", quality=quality)
        file.seek(0)
        decoded.append(np.atleast_3d(np.asarray(JpegImageFile(file))))
    return torch.from_numpy(np.concatenate(decoded, 2)).permute(2, 0, 1) / 255


def _shift(frames: Tensor, pixels: Sequence[float], _: Any) -> Tensor:
    if any(each % 1 for each in pixels):
        return _warp(frames, shift=tuple(pixels))
    columns, rows = (
        (torch.arange(side) - int(by)).clamp(0, side - 1)
        for side, by in zip(frames.shape[:1:-1], pixels, strict=True)
    )
    return frames[:, :, rows[:, None], columns]


def _rotation(frames: Tensor, degrees: float, _: Any) -> Tensor:
    return _warp(frames, degrees=degrees)


def _zoom(frames: Tensor, scale: float, _: Any) -> Tensor:
    return _warp(frames, scale=scale)


def _warp(frames: Tensor, **motion: Any) -> Tensor:
    """What comes into view repeats the edge: a black border would be a second change."""
    planes, grid = frames.flatten(0, 1)[None], _sources(*frames.shape[2:], **motion)
    return F.grid_sample(planes, grid, padding_mode="border", align_corners=False).view_as(frames)


@lru_cache(32)
def _sources(
    height: int, width: int, degrees: float = 0, scale: float = 1, shift: Sequence[float] = (0, 0)
) -> Tensor:
    """Where each pixel comes from, as `grid_sample` takes it. Points are x + iy from the centre."""
    x, y = (torch.arange(side) - (side - 1) / 2 for side in (width, height))
    points = (x + 1j * y[:, None] - complex(*shift)) / cmath.rect(scale, math.radians(degrees))
    return torch.view_as_real(points)[None] * torch.tensor([2 / width, 2 / height])


def _occlusion(frame: Tensor, share: float, rng: np.random.Generator) -> Tensor:
    height, width = (max(1, round(side * math.sqrt(share))) for side in frame.shape[1:])
    top, left = rng.integers([frame.shape[1] - height + 1, frame.shape[2] - width + 1]).tolist()
    (covered := frame.clone())[:, top : top + height, left : left + width] = 0
    return covered


def _both_ways(*strengths: float) -> list[list[float]]:
    return [[sign * each for each in strengths] for sign in (1, -1)]


# Odd steps too, since a convolution's stride can hide a shift of 4 or 8.
_SHIFTS = [[(x * n, y * n) for n in (1, 2, 3, 5, 7)] for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1))]
_TINTS, _NOISES = [[0.1, 0.2, 0.35, 0.6, 1]], [[round(n / 255, 4) for n in (1, 2, 4, 8, 16, 32)]]
_BLENDED = "of the way to a picture"
# In the order in which light meets them.
_TABLE = (
    Factor(
        "light",
        "times the lamps' power",
        1,
        (0, 8),
        [[0.9, 0.75, 0.6, 0.4, 0.2], [1.15, 1.35, 1.6, 2]],
        restyle=looks.light,
    ),
    Factor(
        "camera_offset",
        "metres to the right",
        0,
        (-5, 5),
        _both_ways(0.02, 0.05, 0.1, 0.2, 0.3),
        restyle=looks.camera_offset,
    ),
    Factor(
        "camera_distance",
        "metres further back",
        0,
        (-5, 5),
        _both_ways(0.02, 0.05, 0.1, 0.2, 0.4),
        restyle=looks.camera_distance,
    ),
    Factor(
        "camera_tilt",
        "degrees upwards",
        0,
        (-90, 90),
        _both_ways(0.5, 1, 2, 4, 8),
        restyle=looks.camera_tilt,
    ),
    Factor(
        "camera_roll",
        "degrees clockwise",
        0,
        (-180, 180),
        _both_ways(1, 2, 4, 8, 15),
        restyle=looks.camera_roll,
    ),
    Factor(
        "camera_fov",
        "degrees wider",
        0,
        (-120, 120),
        _both_ways(1, 2, 4, 8, 15),
        restyle=looks.camera_fov,
    ),
    Factor("floor_colour", "of the way to red", 0, (0, 1), _TINTS, restyle=looks.floor_colour),
    Factor("sky_colour", "of the way to orange", 0, (0, 1), _TINTS, restyle=looks.sky_colour),
    Factor("body_colour", "of the way to green", 0, (0, 1), _TINTS, restyle=looks.body_colour),
    Factor("floor_texture", _BLENDED, 0, (0, 1), _TINTS, restyle=looks.floor_texture),
    Factor("sky_texture", _BLENDED, 0, (0, 1), _TINTS, restyle=looks.sky_texture),
    Factor(
        "distractors",
        "moving objects",
        0,
        (0, 64),
        [[1, 2, 3, 5, 8]],
        distractors,
        whole=True,
        animated=True,
    ),
    Factor(
        "rotation", "degrees clockwise", 0, (-180, 180), _both_ways(0.5, 1, 2, 4, 8, 15), _rotation
    ),
    Factor(
        "zoom",
        "times the size",
        1,
        (0.25, 4),
        [[1.02, 1.05, 1.1, 1.2, 1.35], [0.98, 0.95, 0.9, 0.82, 0.75]],
        _zoom,
    ),
    Factor("shift", "pixels right and down", (0, 0), (-1024, 1024), _SHIFTS, _shift),
    Factor(
        "occlusion",
        "of the frame's area",
        0,
        (0, 1),
        [[0.01, 0.02, 0.05, 0.1, 0.2, 0.3]],
        _occlusion,
    ),
    Factor("blur", "pixels of standard deviation", 0, (0, 32), [[0.4, 0.6, 0.9, 1.3, 2, 3]], _blur),
    Factor(
        "exposure",
        "times the brightness",
        1,
        (0, 16),
        [[0.9, 0.8, 0.7, 0.55, 0.4, 0.25], [1.1, 1.25, 1.5, 2, 3]],
        _exposure,
    ),
    Factor(
        "sensor_noise",
        "of the range, as a standard deviation",
        0,
        (0, 1),
        _NOISES,
        _sensor_noise,
        noise=True,
    ),
    Factor(
        "white_balance",
        "stops of red over blue",
        0,
        (-4, 4),
        _both_ways(0.1, 0.2, 0.35, 0.6, 1),
        _white_balance,
    ),
    Factor(
        "contrast",
        "times the contrast",
        1,
        (0, 16),
        [[0.9, 0.8, 0.65, 0.5, 0.3], [1.1, 1.25, 1.5, 2]],
        _contrast,
    ),
    Factor("jpeg", "as a quality", 100, (1, 100), [[90, 75, 50, 30, 15, 5]], _jpeg, whole=True),
    Factor("delay", "steps", 0, (0, 1000), [[1, 2, 3, 4, 6, 8]], whole=True),
    Factor("dropped_frames", "as a chance", 0, (0, 1), [[0.05, 0.1, 0.2, 0.35, 0.5, 0.7]]),
)
_GEOMETRIC = (_rotation, _zoom, _shift)
_BATCHED = (*_GEOMETRIC, _blur, _exposure, _white_balance, _contrast)
FACTORS = {
    each.name: replace(each, batched=each.change in _BATCHED, geometric=each.change in _GEOMETRIC)
    for each in _TABLE
}
_BUILT_IN = tuple(FACTORS)
