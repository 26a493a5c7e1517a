"""Data-efficient Rainbow's network: duelling, distributional heads on two strided convolutions."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ATOMS, LARGEST_VALUE = 51, 10.0
_STRIDE = 5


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
        maps = self.fine(images - self.centre.to(images.dtype)).relu_().permute(0, 2, 3, 1)
        maps = F.pad(maps, (0, 0, 0, -maps.shape[2] % _STRIDE, 0, -maps.shape[1] % _STRIDE))
        windows = maps.unflatten(2, (-1, _STRIDE)).unflatten(1, (-1, _STRIDE)).transpose(2, 3)
        features = self.coarse(windows.flatten(3)).relu().flatten(1)
        advantage = self.advantage(features).float().unflatten(1, (-1, ATOMS))
        value = self.value(features).float()[:, None]
        return value + advantage - advantage.mean(1, keepdim=True)  # (B, actions, atoms)

    def expectation(self, logits: Tensor) -> Tensor:
        return (logits.softmax(-1) * self.support).sum(-1)

    def forward(self, images: Tensor) -> Tensor:
        return self.expectation(self.logits(images))
