"""A camera under natural changes. It changes each frame once, as the frame enters a stack."""

import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.camera import stacks
from adversarial_gym.threats.linf import History
from adversarial_gym.threats.natural.factors import Factor, find_factor


class Shift:
    """Checked strengths, without the neutral ones, in the table's order."""

    def __init__(self, strengths: Mapping[str, Any], factors: Mapping[str, Factor]) -> None:
        checked = {name: find_factor(name, factors).check(each) for name, each in strengths.items()}
        self.active = [
            (factor, checked[name])
            for name, factor in factors.items()
            if checked.get(name, factor.neutral) != factor.neutral
        ]
        self.delay, self.drop_chance = checked.get("delay", 0), checked.get("dropped_frames", 0)
        self.restylings = [(each.restyle, value) for each, value in self.active if each.restyle]


class ShiftedCamera:
    """For one episode of one env."""

    def __init__(self, shift: Shift, layout: ImageLayout, seed: int) -> None:
        self._shift, self._layout, self._seed, self._step = shift, layout, seed, 0
        self._histories = [History() for _ in layout.images]
        self._recent: deque[list[Tensor]] = deque(maxlen=shift.delay + 1)
        self._drops = np.random.default_rng(seed)

    def __call__(self, observation: Any) -> Any:
        """The next observation, as the agent gets it."""
        if len(self._shift.active) == len(self._shift.restylings):
            return observation
        self._recent.append([image.read(observation)[0] for image in self._layout.images])
        dropped = self._drops.random() < self._shift.drop_chance
        for index, image in enumerate(self._layout.images):
            history, now, late = (
                self._histories[index],
                self._recent[-1][index],
                self._recent[0][index],
            )
            ((_, size),) = stacks(image, now, history, colour=True)
            if (before := history.delivered) is None:
                *older, newest = now.split(size)
                # A stack that is padded with zeros has seen nothing there.
                frames = [self._expose(x, index) if x.any() else x for x in older]
                frames.append(self._expose(newest, index))
            else:
                frames = [
                    before[size:],
                    before[-size:] if dropped else self._expose(late[-size:], index),
                ]
            history.clean, history.delivered = now, torch.cat(frames)
            pixels = image.from_planes(history.delivered[None])[0].numpy().copy()
            observation = image.replace(observation, pixels)
        self._step += 1
        return observation

    def _expose(self, planes: Tensor, index: int) -> Tensor:
        if not any(factor.change for factor, _ in self._shift.active):
            return planes
        image = self._layout.images[index]
        low, span = (x if x.ndim == 0 else x[0, -len(planes) :] for x in (image.low, image.span))
        frame = ((planes - low) / span).float()
        frame = change_frame(frame, self._shift, (self._seed, index), self._step)
        values = frame.to(span.dtype) * span + low
        return (values.round() if image.whole else values).to(image.dtype)


def change_frame(frame: Tensor, shift: Shift, camera: tuple[int, int], step: int) -> Tensor:
    """A `(C, H, W)` frame in [0, 1]. The numbers in `camera` seed what holds for an episode."""
    for factor, strength in shift.active:
        if factor.change is None:
            continue
        rng = np.random.default_rng(
            [*camera, zlib.crc32(factor.name.encode()), factor.noise * step]
        )
        changed = torch.as_tensor(factor.change(frame, strength, rng))
        if changed.shape != frame.shape or changed.sum().isnan():
            raise UsageError(f"{factor.name} must return a {tuple(frame.shape)} frame without NaN.")
        frame = changed.clamp(0, 1)
    return frame
