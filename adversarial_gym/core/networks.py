"""Pieces that several networks share."""

from collections.abc import Callable

import torch
from torch import nn


def mlp(
    inputs: int, hidden: int, outputs: int, activation: Callable[[], nn.Module]
) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        activation(),
        nn.Linear(hidden, hidden),
        activation(),
        nn.Linear(hidden, outputs),
    )


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, rate: float) -> None:
    """Move a target network's parameters part of the way to its source's."""
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.lerp_(fast, rate)


def initialise_for_relu(layers: nn.Module) -> None:
    """torch's own initialisation shrinks the signal in each layer."""
    for parameter in layers.parameters():
        (nn.init.kaiming_normal_ if parameter.ndim > 1 else nn.init.zeros_)(parameter)
