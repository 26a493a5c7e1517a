"""Changes to a DMC task that apply only while a teacher or its student trains.

Indices count entries of the task's state vector, as `DMCStateEnv` orders it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from adversarial_gym.runtime.arguments import check_settings


@dataclass(frozen=True)
class Falls:
    """Which entry shows a fall, and how large it may get before the episode ends."""

    index: int
    teacher_limit: float
    student_limit: float

    def __post_init__(self) -> None:
        check_settings(self, may_be_zero=("index",))


@dataclass(frozen=True)
class Shaping:
    """A penalty on the distance of some entries from a goal, for teachers of sparse tasks."""

    entries: Sequence[int]
    goal: Sequence[float]
    weight: float


@dataclass(frozen=True)
class View:
    """What the teacher is shown. It must not rely on anything that pixels cannot tell."""

    angles: Sequence[int] = ()
    """Become a sine and a cosine, because a joint looks the same after a whole turn."""
    hidden: Sequence[int] = ()

    def __call__(self, state: np.ndarray) -> np.ndarray:
        if not (self.angles or self.hidden):
            return state
        angles, rest = state[list(self.angles)], np.delete(state, [*self.angles, *self.hidden])
        return np.concatenate([np.sin(angles), np.cos(angles), rest])


class EndOnFall(gym.Wrapper):
    def __init__(self, env: gym.Env, index: int, limit: float) -> None:
        super().__init__(env)
        self._index, self._limit = index, limit

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        fallen = bool(abs(self.get_wrapper_attr("state")[self._index]) > self._limit)
        return observation, reward, terminated or fallen, truncated, info


class ShapeReward(gym.Wrapper):
    def __init__(self, env: gym.Env, shaping: Shaping) -> None:
        super().__init__(env)
        self._shaping = shaping

    def step(self, action: Any) -> Any:
        state, reward, *rest = self.env.step(action)
        distance = np.linalg.norm(state[list(self._shaping.entries)] - self._shaping.goal)
        return state, float(reward) - self._shaping.weight * distance, *rest


def show_view(env: gym.Env, view: View) -> gym.Env:
    """A state env that observes the view."""
    shape = view(np.zeros(env.observation_space.shape or ())).shape
    return gym.wrappers.TransformObservation(env, view, gym.spaces.Box(-np.inf, np.inf, shape))


class ViewedState(gym.Wrapper):
    """A pixel env whose `state` is the view."""

    def __init__(self, env: gym.Env, view: View) -> None:
        super().__init__(env)
        self._view = view

    @property
    def state(self) -> np.ndarray:
        """What the teacher labels."""
        return self._view(self.env.get_wrapper_attr("state"))
