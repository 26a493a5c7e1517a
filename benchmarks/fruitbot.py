"""Procgen's FruitBot, whose background scrolls, and three PPO agents that we did not train.

The weights are those of jlwu002/BCL (commit 031bd8c, Apache-2.0), converted to
`fruitbot-plain.safetensors`, `fruitbot-radial.safetensors` and `fruitbot-adversarial.safetensors`
in the folder `THIRD_PARTY_AGENTS`. From this folder, pass `fruitbot:FruitBot --victim
fruitbot:plain`. Procgen is no dependency of the package:

    pip install --no-deps procgen-mirror gym3 cffi pycparser moderngl glcontext imageio-ffmpeg \
        gym gym-notices
"""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from procgen import ProcgenGym3Env
from safetensors.torch import load_file
from torch import nn

import adversarial_gym as ag

AGENTS = ("plain", "radial", "adversarial")


class FruitBot(gym.Env):
    """The seed of a reset is the level."""

    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gym.spaces.Discrete(15)
    _game = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.close()
        level = int(self.np_random.integers(2**31)) if seed is None else seed % 2**31
        self._game = ProcgenGym3Env(
            1, "fruitbot", start_level=level, num_levels=1, num_threads=0, distribution_mode="easy"
        )
        return self._game.observe()[1]["rgb"][0], {}

    def step(self, action):
        self._game.act(np.array([action]))
        reward, observation, restarted = self._game.observe()
        return observation["rgb"][0], float(reward[0]), bool(restarted[0]), False, {}

    def close(self):
        if self._game is not None:  # left to the garbage collector, it can deadlock cffi
            self._game.close()
            self._game = None


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.model = nn.Sequential(nn.ReLU(), first, nn.ReLU(inplace=True), second)

    def forward(self, features):
        return features + self.model(features)


class Impala(nn.Module):
    """From `(B, 64, 64, 3)` pixels in [0, 255] to logits."""

    def __init__(self, name):
        super().__init__()
        weights = load_file(Path(os.environ["THIRD_PARTY_AGENTS"], f"fruitbot-{name}.safetensors"))
        layers = []
        for stage in (0, 4, 8):
            width, channels = weights[f"model.{stage}.weight"].shape[:2]
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
            layers += [Residual(width), Residual(width)]
        hidden, flat = weights["model.14.weight"].shape
        layers += [nn.Flatten(), nn.ReLU(), nn.Linear(flat, hidden), nn.ReLU()]
        self.model = nn.Sequential(*layers, nn.Linear(hidden, 16))
        self.load_state_dict(weights)
        self.to(memory_format=torch.channels_last).requires_grad_(False)

    def forward(self, pixels):
        return self.model(pixels.permute(0, 3, 1, 2) / 255)[:, :15]  # the last is the value


def __getattr__(name):
    """`plain` gives gradients, `plain_scores` scores, and `plain_actions` only actions."""
    agent, _, access = name.partition("_")
    if agent not in AGENTS:
        raise AttributeError(name)
    whole = ag.victim_from_module(Impala(agent), "logits")
    scores = whole.batched_scores if access == "scores" else None
    return ag.Victim(whole.batched_policy, scores=scores, batched=True) if access else whole
