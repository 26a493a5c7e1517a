"""Simulators that step all their rows at once."""

import gymnasium as gym
import numpy as np
import torch
from toys import SHAPE, Bands


class UnevenBands(Bands):
    """Episodes end at different steps, which their seeds decide."""

    def reset(self, *, seed=None, options=None):
        found = super().reset(seed=seed)
        self.length = int(self.np_random.integers(2, 7))
        return found


class TensorBands(gym.Env):
    """As ManiSkill has them: tensors in and out, rows that restart at once, and one seed."""

    single_observation_space, single_action_space = Bands.observation_space, Bands.action_space

    def __init__(self, num_envs=8, length=4):
        self.num_envs, self.length, self.closed = num_envs, length, False
        self.observation_space = gym.vector.utils.batch_space(Bands.observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(Bands.action_space, num_envs)
        self.rng = torch.Generator()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng.manual_seed(seed)
        self.time = torch.zeros(self.num_envs)
        return self.draw(), {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor)
        rewards, self.time = (actions == self.bands).float(), self.time + 1
        done = self.time >= self.length
        self.time[done] = 0
        return self.draw(), rewards, torch.zeros_like(done), done, {}

    def draw(self):
        self.bands = torch.randint(4, (self.num_envs,), generator=self.rng)
        lit = torch.arange(16) // 4 == self.bands[:, None]
        return (120 + 6 * lit[:, None, :, None]).expand(-1, *SHAPE).byte()

    def close(self):
        self.closed = True


def wrapped_vector(mode, count=3, kind=UnevenBands):
    """Under a wrapper, so that its rows cannot be played one at a time."""
    envs = gym.vector.SyncVectorEnv([kind] * count, autoreset_mode=mode)
    return gym.wrappers.vector.TransformReward(envs, np.asarray)
