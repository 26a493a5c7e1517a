"""Ending training episodes at a fall, after which the steps teach nothing."""

from typing import Any

import gymnasium as gym


class EndOnFall(gym.Wrapper):
    """Terminates when the magnitude of one entry of the env's `state` passes a limit."""

    def __init__(self, env: gym.Env, index: int, limit: float) -> None:
        super().__init__(env)
        self._index, self._limit = index, limit

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        fallen = bool(abs(self.get_wrapper_attr("state")[self._index]) > self._limit)
        return observation, reward, terminated or fallen, truncated, info
