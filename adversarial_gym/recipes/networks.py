"""The networks of the victims trained here: DrQ's, and data-efficient Rainbow's."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.learning.critics import TwinCritics
from adversarial_gym.learning.networks import mlp
from adversarial_gym.runtime.errors import UsageError

FEATURES = 50
_SMALLEST_SIDE = 15
ATOMS, LARGEST_VALUE = 51, 10.0
_STRIDE = 5


class DrQNetwork(nn.Module):
    """Images in [0, 1] to actions in [-1, 1]."""

    def __init__(self, image_shape: tuple[int, ...], action_size: int, hidden: int = 256) -> None:
        super().__init__()
        self.arguments: dict[str, Any] = {
            "image_shape": image_shape,
            "action_size": action_size,
            "hidden": hidden,
        }
        channels, height, width = image_shape
        if min(height, width) < _SMALLEST_SIDE:
            raise UsageError(f"DrQ needs images of at least {_SMALLEST_SIDE} pixels a side.")
        layers: list[nn.Module] = [nn.Conv2d(channels, 32, 3, stride=2), nn.ReLU(inplace=True)]
        for _ in range(3):
            layers += [nn.Conv2d(32, 32, 3), nn.ReLU(inplace=True)]
        self.convolutions = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.projection = nn.Linear(32 * ((height - 1) // 2 - 6) * ((width - 1) // 2 - 6), FEATURES)
        self.norm = nn.LayerNorm(FEATURES)
        self.actor = mlp(FEATURES, hidden, action_size, nn.ReLU)
        self.critics = TwinCritics(FEATURES + action_size, hidden)

    def convolve(self, images: Tensor) -> Tensor:
        """Images to flat feature maps."""
        maps = self.convolutions((images - 0.5).contiguous(memory_format=torch.channels_last))
        return maps.permute(0, 2, 3, 1).flatten(1)  # (B, H·W·32), without a copy

    def trunk(self, maps: Tensor) -> Tensor:
        """Feature maps to features."""
        return self.norm(self.projection(maps)).tanh()  # (B, 50)

    def features(self, images: Tensor) -> Tensor:
        """Images to features."""
        return self.trunk(self.convolve(images))

    def act(self, features: Tensor) -> Tensor:
        """Features to the mean action."""
        return self.actor(features).tanh()

    def forward(self, images: Tensor) -> Tensor:
        return self.act(self.features(images))


def random_shift(images: Tensor, pixels: int = 4) -> Tensor:
    """Move each image by up to `pixels` in both directions, repeating its edges."""
    height, width = images.shape[-2:]
    corners = torch.randint(2 * pixels + 1, (len(images), 2), device=images.device)
    if not images.is_cpu:
        return gather_shifted(images, corners - pixels)
    padded = F.pad(images, (pixels,) * 4, mode="replicate")
    shifted = torch.empty_like(images, memory_format=torch.channels_last)
    for out, image, (top, left) in zip(shifted, padded, corners.tolist(), strict=True):
        out.copy_(image[:, top : top + height, left : left + width])
    return shifted


def gather_shifted(images: Tensor, moves: Tensor) -> Tensor:
    """For `(B, 2)` moves, by one lookup. That is fastest on a GPU, and copies are on a CPU."""
    index, _, rows, columns = (torch.arange(size, device=images.device) for size in images.shape)
    rows = (rows + moves[:, :1]).clamp(0, len(rows) - 1)
    columns = (columns + moves[:, 1:]).clamp(0, len(columns) - 1)
    pixels = images.permute(0, 2, 3, 1)[index[:, None, None], rows[:, :, None], columns[:, None]]
    return pixels.permute(0, 3, 1, 2)


class RainbowNetwork(nn.Module):
    """Images in [0, 1] to Q-values. While it trains, `linear` is a noisy layer."""

    centre: Tensor
    support: Tensor

    def __init__(
        self,
        image_shape: tuple[int, ...],
        action_size: int,
        hidden: int = 256,
        linear: Callable[[int, int], nn.Module] = nn.Linear,
    ) -> None:
        super().__init__()
        self.arguments: dict[str, Any] = {
            "image_shape": image_shape,
            "action_size": action_size,
            "hidden": hidden,
        }
        channels, *size = image_shape
        # Unpadded, as published, it would miss an 84-pixel frame's last 9 rows and columns.
        padding = (-size[0] % _STRIDE, -size[1] % _STRIDE)
        self.fine = nn.Conv2d(channels, 32, _STRIDE, _STRIDE, padding)
        # The second convolution. Its windows do not overlap, so a matrix product is faster.
        self.coarse = nn.Linear(32 * _STRIDE**2, 64)
        features = 64 * math.prod(math.ceil(side / _STRIDE**2) for side in size)
        self.value, self.advantage = (
            nn.Sequential(linear(features, hidden), nn.ReLU(), linear(hidden, outputs * ATOMS))
            for outputs in (1, action_size)
        )
        # A typical frame. Without it the constant background drowns what moves.
        self.register_buffer("centre", torch.zeros(image_shape))
        support = torch.linspace(-LARGEST_VALUE, LARGEST_VALUE, ATOMS)
        self.register_buffer("support", support, persistent=False)

    def logits(self, images: Tensor) -> Tensor:
        """Of each action's distribution of returns."""
        maps = self.fine(images - self.centre.to(images.dtype)).relu_().permute(0, 2, 3, 1)
        maps = F.pad(maps, (0, 0, 0, -maps.shape[2] % _STRIDE, 0, -maps.shape[1] % _STRIDE))
        windows = maps.unflatten(2, (-1, _STRIDE)).unflatten(1, (-1, _STRIDE)).transpose(2, 3)
        features = self.coarse(windows.flatten(3)).relu().flatten(1)
        advantage = self.advantage(features).float().unflatten(1, (-1, ATOMS))
        value = self.value(features).float()[:, None]
        return value + advantage - advantage.mean(1, keepdim=True)  # (B, actions, atoms)

    def expectation(self, logits: Tensor) -> Tensor:
        """Those logits as Q-values."""
        return (logits.softmax(-1) * self.support).sum(-1)

    def forward(self, images: Tensor) -> Tensor:
        return self.expectation(self.logits(images))
