"""Changes that imitate a camera. They take `(B, C, H, W)` `frames`, or one `frame`, in [0, 1]."""

import cmath
import io
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

_LUMA = 0.2989, 0.587, 0.114


def exposure(frames: Tensor, gain: float, _: Any) -> Tensor:
    """Every colour times the gain."""
    return frames * gain


def contrast(frames: Tensor, gain: float, _: Any) -> Tensor:
    """About the mean brightness, as torchvision's, which takes seconds to import."""
    means = frames.mean((2, 3), keepdim=True)
    if frames.shape[1] == 3:
        means = (means * means.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)
    return (gain * frames + (1 - gain) * means).clamp_(0, 1)


def white_balance(frames: Tensor, stops: float, _: Any) -> Tensor:
    """Red goes up by half of the stops, and blue down. Grey frames stay."""
    if frames.shape[1] != 3:
        return frames
    return frames * 2 ** (stops * torch.tensor([0.5, 0, -0.5]))[:, None, None]


def blur(frames: Tensor, sigma: float, _: Any) -> Tensor:
    """A Gaussian one, reflected at the edges."""
    height, width = frames.shape[2:]
    radius = min(math.ceil(3 * sigma), height - 1, width - 1)
    return _gaussian(height, sigma, radius) @ frames @ _gaussian(width, sigma, radius).T


@lru_cache(16)
def _gaussian(side: int, sigma: float, radius: int) -> Tensor:
    """The blur of one axis, reflected at its ends, as a matrix. It is faster than a convolution."""
    kernel = (torch.arange(-radius, radius + 1) / sigma).square_().div_(-2).softmax(0)
    padded = F.pad(torch.eye(side)[:, None], [radius] * 2, "reflect")
    return F.conv1d(padded, kernel[None, None])[:, 0].T


def sensor_noise(frame: Tensor, sigma: float, rng: np.random.Generator) -> Tensor:
    """Gaussian, and drawn for each value."""
    return frame + sigma * torch.from_numpy(rng.standard_normal(frame.shape, np.float32))


def jpeg(frame: Tensor, quality: int, _: Any) -> Tensor:
    """Compress it and read it back. Planes that are not RGB go one by one."""
    pixels, decoded = (255 * frame).round().byte().permute(1, 2, 0).numpy(), []
    for picture in [pixels] if len(frame) == 3 else pixels.transpose(2, 0, 1):
        Image.fromarray(picture).save(file := io.BytesIO(), "jpeg", quality=quality)
        file.seek(0)
        decoded.append(np.atleast_3d(np.asarray(JpegImageFile(file))))
    return torch.from_numpy(np.concatenate(decoded, 2)).permute(2, 0, 1) / 255


def shift(frames: Tensor, pixels: Sequence[float], _: Any) -> Tensor:
    """Whole pixels are copied, and fractions are interpolated."""
    if any(each % 1 for each in pixels):
        return _warp(frames, shift=tuple(pixels))
    columns, rows = (
        (torch.arange(side) - int(by)).clamp(0, side - 1)
        for side, by in zip(frames.shape[:1:-1], pixels, strict=True)
    )
    return frames[:, :, rows[:, None], columns]


def rotation(frames: Tensor, degrees: float, _: Any) -> Tensor:
    """About the frame's centre."""
    return _warp(frames, degrees=degrees)


def zoom(frames: Tensor, scale: float, _: Any) -> Tensor:
    """About the frame's centre."""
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


def occlusion(frame: Tensor, share: float, rng: np.random.Generator) -> Tensor:
    """One black box with the frame's proportions, at a random place."""
    height, width = (max(1, round(side * math.sqrt(share))) for side in frame.shape[1:])
    top, left = rng.integers([frame.shape[1] - height + 1, frame.shape[2] - width + 1]).tolist()
    covered = frame.clone()
    covered[:, top : top + height, left : left + width] = 0
    return covered
