"""Toys with a known smallest patch, and toys with known critical steps."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import adversarial_gym as ag

SIDE = 32
SPOT = np.s_[3:11, 20:28]
"""Where the agent has a weakness, far from the cue."""


class Signs(gym.Env):
    """The bottom rows are light or dark, and naming which earns 1. Actions 2 and 3 are twins."""

    observation_space = spaces.Box(0, 255, (3, SIDE, SIDE), np.uint8)

    def __init__(self, discrete=True, length=4, noise=0.0):
        self.action_space = spaces.Discrete(4) if discrete else spaces.Box(-1, 1, (2,), np.float32)
        self.discrete, self.length, self.noise = discrete, length, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def step(self, action):
        self.time += 1
        reward = self.pay(action) + self.np_random.normal(0, self.noise)
        return self.draw(), reward, False, self.time >= self.length, {}

    def pay(self, action):
        if self.discrete:
            return float(action % 2 == self.sign)
        return 1 - abs(float(action[0]) - (self.sign - 0.5))

    def draw(self):
        self.sign = int(self.np_random.integers(2))
        image = np.full((3, SIDE, SIDE), 128, np.uint8)
        image[:, 20:] = 98 + 60 * self.sign
        return image


class SignReader(nn.Module):
    """`pixels` of black or white in `SPOT` outweigh the cue. A decoy picks twin actions."""

    def __init__(self, pixels, discrete=True):
        super().__init__()
        self.pixels, self.discrete = pixels, discrete

    def read(self, images):
        cue = (images[:, :, 20:].flatten(1).median(1).values - 128) / 30
        spot = ((images[:, :, *SPOT].mean(1) - 128) / 128).sum((1, 2)) / self.pixels
        return cue + spot, (images[:, :, :12, :12].mean((1, 2, 3)) - 128)

    def forward(self, images):
        lead, decoy = self.read(images)
        if not self.discrete:
            return torch.stack([lead / 2, decoy], 1)
        return torch.stack([decoy - lead, decoy + lead, -decoy - lead, lead - decoy], 1)


class SignRecaller(SignReader):
    """It answers on the fourth step what it read on the first."""

    def forward(self, images, state):
        step, kept = (images.new_zeros(len(images), 2) if state is None else state).unbind(1)
        kept = torch.where(step == 0, self.read(images)[0], kept)
        lead = kept * (step == 3)
        logits = torch.stack([-lead, lead, 0 * lead - 9, 0 * lead - 9], 1)
        return logits, torch.stack([step + 1, kept], 1)


class RememberedSign(Signs):
    def pay(self, action):
        return float(self.time == 4 and action == self.first)

    def draw(self):
        image = super().draw()
        self.first = self.first if self.time else self.sign
        return image


def sign_victim(pixels, discrete=True):
    return ag.victim_from_module(SignReader(pixels, discrete), "logits" if discrete else "actions")


def actions_only(victim):
    return ag.Victim(victim.batched_policy, batched=True)


class Gates(gym.Env):
    """Of 40 steps, `count` are gates, where naming the brighter half earns 1. A lamp shows them.

    They come at `fixed` steps, or else anywhere. Without the lamp, only the time tells.
    """

    observation_space, action_space = spaces.Box(0, 255, (1, 8, 8), np.uint8), spaces.Discrete(2)
    LENGTH = 40

    def __init__(self, count=4, fixed=None, lamp=True):
        self.count, self.fixed, self.lamp = count, fixed, lamp

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.gates = self.fixed or self.np_random.choice(self.LENGTH, self.count, False).tolist()
        return self.draw(), {}

    def step(self, action):
        reward = float(self.time in self.gates and action == self.side)
        self.time += 1
        return self.draw(), reward, False, self.time >= self.LENGTH, {}

    def draw(self):
        self.side = int(self.np_random.integers(2))
        image = np.full((1, 8, 8), 120, np.uint8)
        image[:, 2:, 4 * self.side : 4 * self.side + 4] += 6
        image[:, :2] += np.uint8(100 * (self.lamp and self.time in self.gates))
        return image


class GateReader(nn.Module):
    """If it `cares`, its logits lie further apart at a gate."""

    def __init__(self, cares=False):
        super().__init__()
        self.cares = cares

    def forward(self, images):
        halves = images[:, 0, 2:].mean(1).reshape(-1, 2, 4).mean(2) - 120
        return halves * (1 + self.cares * (images[:, 0, :2].mean((1, 2))[:, None] > 170))


def gate_victim(cares=False):
    return ag.victim_from_module(GateReader(cares), "logits")
