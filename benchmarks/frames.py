"""Frames from a victim's own clean play, for the benchmarks that need no rollouts."""

import gymnasium as gym
import numpy as np
import third_party

import adversarial_gym as ag
from adversarial_gym.envs.registration import CLEAN_IDS


def load(task: str) -> ag.Victim:
    return ag.load_victim(task) if task == "cheetah-run" else getattr(third_party, task)


def sample(task: str, victim: ag.Victim, count: int, every: int) -> np.ndarray:
    frames: list[np.ndarray] = []
    ag.evaluate(
        lambda: gym.make(CLEAN_IDS[task]),
        victim,
        episodes=1,
        max_steps=count * every,
        watch=lambda env, observation: frames.append(observation),
    )
    return np.stack(frames[every - 1 :: every])


class Slideshow(gym.Env):
    """Shows stored frames, so that a step costs next to nothing."""

    def __init__(self, task: str, frames: np.ndarray) -> None:
        with gym.make(CLEAN_IDS[task]) as real:
            self.observation_space, self.action_space = real.observation_space, real.action_space
        self._frames, self._shown = frames, 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self._shown = 0
        return self._frames[0], {}

    def step(self, action: object) -> tuple:
        self._shown += 1
        return self._frames[self._shown % len(self._frames)], 0.0, False, False, {}


def attacked(task: str, frames: np.ndarray, attack: str, **arguments: object) -> np.ndarray:
    env = ag.AdversarialObservationWrapper(Slideshow(task, frames), attack, **arguments)
    return np.stack([env.reset(seed=0)[0], *(env.step(None)[0] for _ in frames[1:])])
