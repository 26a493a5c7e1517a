"""Natural changes as a threat. Each frame is changed once, as it enters a stack."""

import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.spaces.stacks import FrameStack
from adversarial_gym.threats.natural import ladders
from adversarial_gym.threats.natural.factors import FACTORS, Factor, find_factor
from adversarial_gym.threats.natural.scene import Scene
from adversarial_gym.threats.threat import Ladder, Region, Threat

Change = tuple[tuple[str, Any], ...]
"""Factors and their strengths, without the neutral ones, in the order that light meets them."""

Draws = tuple[int, int, int]
"""What keys a frame's random draws: its episode, its camera and its step."""


class Natural(Threat):
    """Nobody chooses the pixels, so a region holds one image. A strength is a `Change`."""

    summary = "each frame of {images} changes once, at the camera"
    chosen = False

    def __init__(self, layout: ImageLayout) -> None:
        super().__init__(layout)
        self.factors = dict(FACTORS)
        """A copy, which takes a user's own factors along to other processes."""

    def check(self, strength: Any) -> Change:
        given = {k: find_factor(k, self.factors).check(x) for k, x in dict(strength).items()}
        return tuple(
            (name, given[name])
            for name, factor in self.factors.items()
            if given.get(name, factor.neutral) != factor.neutral
        )

    def ladders(self, stated: Any = None) -> list[Ladder]:
        return ladders.choose_ladders(stated, self.factors, self.layout)

    def restyles(self, change: Change) -> list[str]:
        """Its factors that change the scene."""
        return [name for name, _ in change if self.factors[name].restyle]

    def require_scene(self, change: Change, env: gym.Env | None) -> None:
        """Refuse a change to the scene of an env that has none."""
        if (names := self.restyles(change)) and (env is None or Scene.of(env) is None):
            raise UsageError(
                f"{names[0]} changes the scene, so it needs one dm_control or Gymnasium MuJoCo "
                "env at a time, and no vector env."
            )

    def prepare(self, env: gym.Env, strength: Change) -> Callable[[], None] | None:
        if not (names := self.restyles(strength)):
            return None
        self.require_scene(strength, env)
        scene: Any = Scene.of(env)
        scene.restyle([(self.factors[name].restyle, dict(strength)[name]) for name in names])
        return scene.restore

    def region(self, clean: Tensor, strengths: Sequence[Change], rows: Sequence[History]) -> Region:
        layout, shown = self.layout, clean.clone()
        images = zip(layout.images, layout.split(clean), layout.split(shown), strict=True)
        for index, (image, now, target) in enumerate(images):
            exposures = defaultdict(list)
            for row, (change, history) in enumerate(zip(strengths, rows, strict=True)):
                feed = _feed(history, index, image, change)
                before = history.delivered
                before = None if before is None else layout.split(before)[index]
                for frame in feed.advance(now[row], before, target[row]):
                    exposures[change, len(frame)].append((frame, (feed.seed, index, history.step)))
            for (change, _), found in exposures.items():
                self._expose(image, change, *zip(*found, strict=True))
        return Region(shown, shown)

    def change_frames(self, frames: Tensor, change: Change, draws: Sequence[Draws]) -> Tensor:
        """`(B, C, H, W)` frames in [0, 1], under the factors that need nothing but the frame."""
        for name, strength in change:
            if (factor := self.factors[name]).change is not None:
                frames = _apply(factor, frames, strength, draws).clamp(0, 1)
        return frames

    @staticmethod
    def describe(strength: Any) -> str:
        return ladders.describe(dict(strength))

    def _expose(
        self, image: ImageLayout, change: Change, frames: Sequence[Tensor], draws: Sequence[Draws]
    ) -> None:
        """Change the planes of each frame in place."""
        if not any(self.factors[name].change for name, _ in change):
            return
        size = len(frames[0])
        low, span = (x if x.ndim == 0 else x[0, -size:] for x in (image.low, image.span))
        scaled = ((torch.stack(list(frames)).cpu() - low) / span).float()
        values = self.change_frames(scaled, change, draws).to(span.dtype) * span + low
        values = (values.round() if image.whole else values).to(image.dtype)
        for frame, value in zip(frames, values, strict=True):
            frame.copy_(value)


class _Feed:
    """One camera's frames during one episode, which may come late or not at all."""

    def __init__(self, image: ImageLayout, change: Mapping[str, Any], seed: int) -> None:
        self.seed, self._stack = seed, FrameStack(image, colour=True)
        self._recent: deque[Tensor] = deque(maxlen=change.get("delay", 0) + 1)
        self._drop_chance = change.get("dropped_frames", 0)
        self._drops = np.random.default_rng(seed)

    def advance(self, now: Tensor, before: Tensor | None, target: Tensor) -> list[Tensor]:
        """Write the stack into `target`, and return the views of its frames that are new."""
        size = self._stack.frame_size(now)
        self._recent.append(now)
        if before is None:
            *older, newest = target.split(size)
            return [*(frame for frame in older if frame.any()), newest]  # zeros are padding
        dropped = self._drop_chance > 0 and self._drops.random() < self._drop_chance
        target[:-size] = before[size:]
        target[-size:] = (before if dropped else self._recent[0])[-size:]
        return [] if dropped else [target[-size:]]


def _feed(history: History, index: int, image: ImageLayout, change: Change) -> _Feed:
    feeds = history.notes.setdefault("feeds", {})
    if index not in feeds:
        feeds[index] = _Feed(image, dict(change), history.key("camera"))
    return feeds[index]


def _apply(factor: Factor, frames: Tensor, strength: Any, draws: Sequence[Draws]) -> Tensor:
    assert factor.change is not None
    if factor.batched:
        return factor.change(frames, strength, None)
    name, results = zlib.crc32(factor.name.encode()), []
    for frame, (seed, camera, step) in zip(frames, draws, strict=True):
        rng = np.random.default_rng([seed, camera, name, factor.noise * step])
        results.append(torch.as_tensor(factor.change(frame, strength, rng)))
        if results[-1].shape != frame.shape or results[-1].sum().isnan():
            raise UsageError(f"{factor.name} must return a {tuple(frame.shape)} frame without NaN.")
    return torch.stack(results)
