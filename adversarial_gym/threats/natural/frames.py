"""The factors that need only a frame. Colours get all of them, and other planes only move."""

import zlib
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.spaces.planes import ImageEntry, as_bits
from adversarial_gym.threats.natural.factors import Factor

Draws = tuple[int, int, int]
"""What keys a frame's random draws: its episode, its camera and its step."""

Steps = Sequence[tuple[Factor, object]]
"""Factors that have a `change`, with their strengths."""

_TIE = 1e-3  # of a pixel, so that float error does not decide which way half a pixel rounds
_PACKED = 1000  # apart in the draws' keys, so that cameras in one image each have their own noise


def alter_frames(
    image: ImageEntry,
    frames: Tensor,
    steps: Steps,
    draws: Sequence[Draws],
    fourth: bool,
    scaled: bool = False,
) -> Tensor:
    """`(B, C, H, W)` frames of an image, each of which may hold several cameras.

    With `fourth`, each fourth plane is alpha or depth. `scaled` frames lie in [0, 1].
    """
    if not (isinstance(image, ImageLayout) and image.colour):
        return _move(image, frames, steps, draws)
    size, changed = frames.shape[1], torch.empty_like(frames)
    channels = image.channels if "K" in image.axes else size
    width = 4 if fourth else 3 if channels % 3 == 0 else channels
    for first in range(0, size, width):
        offset = _PACKED * (first % channels // width)
        own = [(seed, camera + offset, step) for seed, camera, step in draws]
        colours = slice(first, first + width - fourth)
        if scaled:
            changed[:, colours] = _apply_all(frames[:, colours], steps, own)
        else:
            low, span = (x[0, -size:][colours] if x.ndim else x for x in (image.low, image.span))
            values = _apply_all(((frames[:, colours] - low) / span).float(), steps, own)
            values = values.to(span.dtype) * span + low
            changed[:, colours] = (values.round() if image.whole else values).to(image.dtype)
        if fourth:
            rest = slice(colours.stop, first + width)
            changed[:, rest] = _move(image, frames[:, rest], steps, own)
    return changed


def _move(image: ImageEntry, frames: Tensor, steps: Steps, draws: Sequence[Draws]) -> Tensor:
    """Each pixel takes the value nearest to where its camera's colours came from.

    That place is found by changing a picture of coordinates as the colours are changed.
    """
    if not (motion := [(factor, strength) for factor, strength in steps if factor.geometric]):
        return frames
    if all(factor.batched for factor, _ in motion):
        draws = draws[:1]  # every row moves alike
    (height, width), places = frames.shape[2:], _places(*image.camera.shape[1:])
    moved = _apply_all(places.repeat(len(draws), 1, 1, 1), motion, draws) - places
    sources = _places(height, width) + F.interpolate(moved, (height, width), mode="bilinear")
    x, y = (
        (sources[:, axis] * side + _TIE).long().clamp(0, side - 1)
        for axis, side in enumerate((width, height))
    )
    taken = as_bits(frames).flatten(2).take_along_dim((y * width + x).flatten(1)[:, None], 2)
    return taken.view(frames.dtype).view_as(frames)


def _places(height: int, width: int) -> Tensor:
    """A picture in which red is each pixel's x, and green its y, from 0 to 1."""
    x, y = ((torch.arange(side) + 0.5) / side for side in (width, height))
    return torch.stack(torch.broadcast_tensors(x, y[:, None], torch.zeros(())))


def _apply_all(frames: Tensor, steps: Steps, draws: Sequence[Draws]) -> Tensor:
    for factor, strength in steps:
        frames = _apply(factor, frames, strength, draws).clamp(0, 1)
    return frames


def _apply(factor: Factor, frames: Tensor, strength: object, draws: Sequence[Draws]) -> Tensor:
    assert factor.change is not None
    if factor.batched:
        return factor.change(frames, strength, None)
    name, results = zlib.crc32(factor.name.encode()), []
    for frame, (seed, camera, step) in zip(frames, draws, strict=True):
        rng = np.random.default_rng([seed, camera, name, factor.noise * step])
        change = partial(factor.change, step=step) if factor.animated else factor.change  # type: ignore[call-arg]
        results.append(torch.as_tensor(change(frame, strength, rng)))
        if results[-1].shape != frame.shape or results[-1].sum().isnan():
            raise UsageError(f"{factor.name} must return a {tuple(frame.shape)} frame without NaN.")
    return torch.stack(results)
