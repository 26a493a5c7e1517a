"""A targeted attack's task, put so that lowering the return achieves it."""

from typing import Any

import gymnasium as gym

from adversarial_gym.core.target import Aim


class PayForMisses(gym.Wrapper):
    """The reward is 1 for an action off the target, and 0 for one on it."""

    def __init__(self, env: gym.Env, aim: Aim) -> None:
        super().__init__(env)
        self._aim = aim

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(not self._aim.hit_by(action)), terminated, truncated, info
