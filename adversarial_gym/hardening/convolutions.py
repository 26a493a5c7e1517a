"""The student's two kinds of convolutions, and which of them a scene needs."""

import math
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

from adversarial_gym.learning.networks import PaddedConv, initialise_for_relu
from adversarial_gym.playing.envs import random_policy
from adversarial_gym.playing.rollout import roll_out
from adversarial_gym.runtime.seeding import derive_seed
from adversarial_gym.spaces.layout import ImageLayout

_COARSEST_GRID = 6  # cells to a side
_OPENINGS, _OPENING_STEPS = 4, 24
_VISIBLE, _MOST_MOVING = 8 / 255, 0.2  # a change; the share of a still scene's pixels


def _shallow(grid: list[int], width: int) -> tuple[nn.Sequential, int]:
    """Strides down to a coarse grid, and the number of their outputs."""
    layers, wide = [nn.ReLU(), _convolution(width, width)], 2 * width
    while max(grid) > _COARSEST_GRID:
        layers += [nn.ReLU(), _convolution(width, wide, stride=2)]
        grid, width = _halved(grid), wide
    return nn.Sequential(*layers, nn.ReLU()), width * math.prod(grid)


def _deep(grid: list[int], width: int) -> tuple[nn.Sequential, int]:
    """Stages like IMPALA's. Pooling finds a small thing at any offset, and on any background."""
    layers, wide, after = list[nn.Module](), 2 * width, width
    while not layers or max(grid) > _COARSEST_GRID:
        layers += [nn.ReLU(), _convolution(width, after), nn.MaxPool2d(3, 2, 1), _Residual(after)]
        grid, width, after = _halved(grid), after, wide
    return nn.Sequential(*layers, nn.ReLU()), width * math.prod(grid)


NETWORKS = {"shallow": _shallow, "deep": _deep}


def network_for(env: gym.Env, image: ImageLayout, seed: int) -> str:
    """By how much of the image varies over a few openings of random play."""
    first = derive_seed(seed, "scene")
    guess = random_policy(env.action_space, first)

    def choose(observations: dict[int, Any]) -> list[tuple[Any, None]]:
        return [(guess(observations[0]), None)]

    steps = roll_out([env], [range(first, first + _OPENINGS)], choose, _OPENING_STEPS)
    planes = [image.read(step.next_observation) for step in steps]
    images = image.to_images(torch.cat(planes))
    moving = ((images - images.median(0).values).abs() > _VISIBLE).float().mean()
    return "deep" if moving > _MOST_MOVING else "shallow"


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = _convolution(width, width), _convolution(width, width)
        nn.init.zeros_(self.second.weight)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.second(self.first(maps.relu()).relu())


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    initialise_for_relu(layer := PaddedConv(inputs, outputs, stride))
    return layer


def _halved(grid: list[int]) -> list[int]:
    return [math.ceil(side / 2) for side in grid]
