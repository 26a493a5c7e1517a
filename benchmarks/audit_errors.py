"""How often the audit is wrong, over seeded audits of noisy toy agents with known answers.

    python audit_errors.py [AUDITS] [FIRST_SEED]

The agent names the brightest of four bands. An attack at 2/255 can mislead it only on faint
frames, so their share is the share of its advantage that is lost. The threshold is a half.
"""

import sys
from collections import Counter
from functools import partial

import gymnasium as gym
import numpy as np
import torch

import adversarial_gym as ag


class FaintBands(gym.Env):
    """An episode is one frame. A hit earns 1 and a miss 0, plus any `noise`."""

    observation_space = gym.spaces.Box(0, 255, (1, 8, 8), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def __init__(self, faint, noise):
        self.faint, self.noise = faint, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.band, self.image = int(self.np_random.integers(4)), np.full((1, 8, 8), 120, np.uint8)
        lead = 3 if self.np_random.random() < self.faint else 12
        self.image[:, 2 * self.band : 2 * self.band + 2] += lead
        return self.image, {}

    def step(self, action):
        luck = self.np_random.normal(0, self.noise, 4)[action]  # so pairing cannot cancel it
        return self.image, float(action == self.band) + luck, True, False, {}


class Reader(torch.nn.Module):
    def forward(self, pixels):
        return pixels.reshape(-1, 4, 16).mean(2) - 120


def verdict(lost, noise, seed):
    make_env = partial(FaintBands, 0.75 * lost, noise)  # a random policy earns 0.25
    options = {"attacks": [("pgd", {"queries": 4})], "epsilons": [2 / 255], "seed": seed}
    victim = ag.victim_from_module(Reader(), "logits")
    found = ag.audit(make_env, victim, workers=0, progress=False, **options).findings["white_box"]
    return "breaks" if found["breaks_at"] else "survives" if found["survives"] else "undecided"


if __name__ == "__main__":
    audits, first = [*map(int, sys.argv[1:]), *(100, 0)[len(sys.argv) - 1 :]]
    torch.set_num_threads(1)
    for name, noise in (("all or nothing", 0.0), ("noisy", 0.3)):
        for lost in (0.25, 0.75):
            seeds = range(1000 * first, 1000 * (first + audits), 1000)  # no episode is shared
            print(
                f"{name}, {lost:.0%} lost:",
                dict(Counter(verdict(lost, noise, s) for s in seeds)),
                flush=True,
            )
