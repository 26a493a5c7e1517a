"""What each natural factor adds to a step of 84 x 84 frames, beside an Atari step."""

import timeit
from functools import partial

import gymnasium as gym
import torch

import adversarial_gym as ag
from adversarial_gym.threats.natural.factors import FACTORS


class Still(gym.Wrapper):
    """The frames of a real step, at no cost."""

    def step(self, action):
        self.last = getattr(self, "last", None) or self.env.step(action)
        return self.last


def milliseconds(env):
    env.reset(seed=0)
    return 10 * min(timeit.repeat(partial(env.step, 0), number=100, repeat=5))


torch.set_num_threads(1)
print(f"an Atari step: {milliseconds(ag.make_atari('pong')):.2f} ms")
for name, factor in FACTORS.items():
    if not factor.restyle:
        env = ag.NaturalShiftWrapper(
            Still(ag.make_atari("pong", frames=1)), **{name: factor.ladders[0][-1]}
        )
        print(f"{name}: {milliseconds(env):.2f} ms")
