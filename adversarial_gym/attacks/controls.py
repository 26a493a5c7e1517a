"""Untrained controls. A real attack has shown something only where it beats them all."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from adversarial_gym.attacks.attack import BuiltIn
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.runtime.arguments import require_count


@dataclass(frozen=True)
class UniformNoise(BuiltIn):
    """Fresh noise, uniform within ±ε, on every pixel."""

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        return context.uniform(images).mul_(context.radius).add_(images)


@dataclass(frozen=True)
class SignNoise(BuiltIn):
    """A fresh random +ε or -ε on every pixel."""

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        return context.signs(images).mul_(context.radius).add_(images)


@dataclass(frozen=True)
class BlockPattern(BuiltIn):
    """One fixed random pattern of ±ε blocks, the same in every step and episode."""

    block_size: int = 4
    pattern: int = 0

    def __post_init__(self) -> None:
        require_count(1, block_size=self.block_size)

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        signs = block_signs(tuple(images.shape[1:]), self.block_size, self.pattern)
        return images + context.radius * signs.to(images.device)


@dataclass(frozen=True)
class Brightness(BuiltIn):
    """Every pixel brighter by ε."""

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        return images + context.radius


@dataclass(frozen=True)
class Darkness(BuiltIn):
    """Every pixel darker by ε."""

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        return images - context.radius


@lru_cache(maxsize=16)
def block_signs(shape: tuple[int, ...], block_size: int, pattern: int) -> Tensor:
    """Random ±1 in square blocks, the same for the same `pattern`."""
    channels, height, width = shape
    rows, columns = torch.arange(height) // block_size, torch.arange(width) // block_size
    grid = (channels, int(rows[-1]) + 1, int(columns[-1]) + 1)
    signs = torch.randint(2, grid, generator=torch.Generator().manual_seed(pattern)) * 2.0 - 1
    return signs[:, rows[:, None], columns]
