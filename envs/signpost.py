"""An env with a fragile cue and a sturdy one, for the examples of training under attack."""

import gymnasium as gym
import numpy as np


class Signpost(gym.Env):
    """Naming the side of a small bright sign earns 1. A faint tint gives the side away too.

    The tint covers far more pixels, so a plain agent leans on it, and ±8 levels reverse it.
    """

    observation_space = gym.spaces.Box(0, 255, (3, 16, 16), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._steps = 0
        return self._draw(), {}

    def step(self, action: int) -> tuple:
        self._steps += 1
        reward = float(action == self._side)
        return self._draw(), reward, False, self._steps == 20, {}

    def _draw(self) -> np.ndarray:
        self._side = int(self.np_random.integers(2))
        image = self.np_random.integers(98, 102, (3, 16, 16), np.uint8)
        image[:, :, 8 * self._side : 8 * self._side + 8] += 4
        image[:, 7:9, 3 + 8 * self._side : 5 + 8 * self._side] += 60
        return image
