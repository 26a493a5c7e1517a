"""DrQ's networks and augmentation, with one trunk for the actor and the twin critics."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.networks import mlp

FEATURES = 50
_SMALLEST_SIDE = 15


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
        self.critics = nn.ModuleList(
            mlp(FEATURES + action_size, hidden, 1, nn.ReLU) for _ in range(2)
        )

    def convolve(self, images: Tensor) -> Tensor:
        maps = self.convolutions((images - 0.5).contiguous(memory_format=torch.channels_last))
        return maps.permute(0, 2, 3, 1).flatten(1)  # (B, H·W·32), without a copy

    def trunk(self, maps: Tensor) -> Tensor:
        return self.norm(self.projection(maps)).tanh()  # (B, 50)

    def features(self, images: Tensor) -> Tensor:
        return self.trunk(self.convolve(images))

    def act(self, features: Tensor) -> Tensor:
        return self.actor(features).tanh()

    def values(self, features: Tensor, actions: Tensor) -> Tensor:
        joint = torch.cat([features, actions], -1)
        return torch.cat([critic(joint) for critic in self.critics], -1)  # (B, 2)

    def forward(self, images: Tensor) -> Tensor:
        return self.act(self.features(images))


def random_shift(images: Tensor, pixels: int = 4) -> Tensor:
    """Move each image by up to `pixels` in both directions, repeating its edges."""
    height, width = images.shape[-2:]
    padded = F.pad(images, (pixels,) * 4, mode="replicate")
    corners = torch.randint(2 * pixels + 1, (len(images), 2)).tolist()
    shifted = torch.empty_like(images, memory_format=torch.channels_last)
    for out, image, (top, left) in zip(shifted, padded, corners, strict=True):
        out.copy_(image[:, top : top + height, left : left + width])
    return shifted
