"""Keeping some of the frames that an agent saw, each with its clean original."""

from typing import Any

import gymnasium as gym
import numpy as np

from adversarial_gym.core.layout import ImageLayout


class FrameRecorder:
    """A watcher for `evaluate`. Frames are the newest of each stack, as RGB uint8."""

    def __init__(self, layout: ImageLayout, opening: int, sample: int) -> None:
        self._layout, self._opening_size, self._sample_size = layout, opening, sample
        self.opening: list[np.ndarray] = []
        """The first steps, each `(2, H, W, 3)`: clean, then as seen."""
        self.sample: list[np.ndarray] = []
        """A uniform sample of all steps, likewise."""
        self._rng, self._seen = np.random.default_rng(0), 0
        self._first_env: gym.Env | None = None

    def pairs(self) -> np.ndarray:
        """The sample as `(2, N, H, W, 3)`."""
        return np.stack(self.sample, 1)

    def __call__(self, env: gym.Env, observation: Any) -> None:
        self._seen += 1
        filling = len(self.sample) < self._sample_size
        slot = len(self.sample) if filling else int(self._rng.integers(self._seen))
        if self._first_env is None:
            self._first_env = env  # in a batch, several envs take turns
        in_opening = env is self._first_env and len(self.opening) < self._opening_size
        in_sample = slot < self._sample_size
        if not (in_opening or in_sample):
            return
        clean = getattr(env, "clean_observation", observation)
        pair = np.stack([self._layout.newest_frame(each) for each in (clean, observation)])
        if in_opening:
            self.opening.append(pair)
        if in_sample:
            self.sample[slot : slot + 1] = [pair]
