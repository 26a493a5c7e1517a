"""Objects that drift across the background, and pass behind whatever stands out from it."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_SIZES = (0.12, 0.2)  # of the frame's shorter side
_SPEEDS = (0.005, 0.02)  # of the way across, for each step
_LEVELS = (8, 64)  # to a colour, for a coarse and a fine count of how common it is
_RARE = 6  # times rarer than the median pixel's, for a colour to be an object's
_FAR = 1.5  # times as far from the median colour as nine pixels in ten
_GREY = torch.tensor([0.299, 0.587, 0.114])[:, None, None]


def distractors(
    frame: Tensor,
    count: int,
    rng: np.random.Generator,
    step: int = 0,
    pictures: Sequence[np.ndarray] = (),
) -> Tensor:
    """Each keeps its look and its course all episode, and bounces off the frame's edges."""
    shown, size = frame.clone(), np.array(frame.shape[1:])
    for _ in range(count):
        side = max(1, round(rng.uniform(*_SIZES) * size.min()))
        start, speed = rng.uniform(0, 2, 2), rng.uniform(*_SPEEDS, 2)
        top, left = (np.abs((start + speed * step) % 2 - 1) * (size - side)).round().astype(int)
        sprite = _cut_out(pictures, side, rng) if pictures else _shape(side, rng)
        colours = sprite[:3] if len(frame) == 3 else (sprite[:3] * _GREY).sum(0)
        shown[:, top : top + side, left : left + side].lerp_(colours, sprite[3])
    return frame.where(stands_out(frame), shown)


def stands_out(frame: Tensor) -> Tensor:
    """The things that a task is about: pixels of a rare colour, and their neighbours.

    In a texture every colour is rare, so there it takes a far one.
    """
    smooth = F.avg_pool2d(F.pad(frame[None, :3], [1] * 4, "replicate"), 3, 1)[0].numpy()
    commonness = np.ones(smooth.shape[1:])
    for levels in _LEVELS:
        bins = np.ravel_multi_index(
            tuple((smooth * (levels - 1)).round().astype(int)), [levels] * len(smooth)
        )
        commonness *= np.bincount(bins.ravel())[bins]
    distance = np.linalg.norm(smooth - np.median(smooth, (1, 2), keepdims=True), axis=0)
    is_far = distance > _FAR * np.quantile(distance, 0.9)
    return torch.from_numpy(is_far | (commonness * _RARE < np.median(commonness)))


def _shape(side: int, rng: np.random.Generator) -> Tensor:
    """A plain diamond, disc or square, as RGBA."""
    colour = torch.from_numpy(rng.random((3, 1, 1), np.float32)).expand(3, side, side)
    return torch.cat([colour, _outline(side, rng.choice([1, 2, np.inf]))[None]])


def _cut_out(pictures: Sequence[np.ndarray], side: int, rng: np.random.Generator) -> Tensor:
    """What is opaque in a picture, or a disc from one that is opaque all over."""
    picture = pictures[int(rng.integers(len(pictures)))]
    sprite = F.adaptive_avg_pool2d(torch.from_numpy(picture).permute(2, 0, 1) / 255, side)
    if sprite[3].min() > 0.99:
        sprite[3] = _outline(side, 2)
    return sprite


def _outline(side: int, power: float) -> Tensor:
    axis = (2 * torch.arange(side) + 1) / side - 1
    return (torch.cartesian_prod(axis, axis).norm(power, dim=1) <= 1).view(side, side).float()
