"""A small convolutional encoder, for the networks that an attacker learns."""

import math

import torch
from torch import Tensor, nn

from adversarial_gym.attacks.generator import PATCH, pad_to_patches
from adversarial_gym.core.networks import mlp

FEATURES, _HIDDEN = 64, 128


class Encoder(nn.Module):
    """Centred images, and the rest of a `Dict` observation, to one vector."""

    def __init__(self, image_shape: tuple[int, int, int], extras: int, width: int) -> None:
        super().__init__()
        channels, *size = image_shape
        self.patches = nn.Conv2d(channels, width, PATCH, stride=PATCH)
        self.convolutions = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Flatten(),
        )
        cells = math.prod(math.ceil(side / (2 * PATCH)) for side in size)
        self.projection = nn.Linear(width * cells + extras, FEATURES)
        self.norm = nn.LayerNorm(FEATURES)

    def forward(self, centred: Tensor, extras: Tensor | None = None) -> Tensor:
        patches = self.patches(pad_to_patches(centred))
        maps = self.convolutions(patches.contiguous(memory_format=torch.channels_last))
        if extras is not None:  # squashed, because their scale is unknown
            maps = torch.cat([maps, extras.float().nan_to_num().asinh().to(maps.dtype)], 1)
        return self.norm(self.projection(maps))


def head(inputs: int, outputs: int) -> nn.Sequential:
    return mlp(inputs, _HIDDEN, outputs, nn.SiLU)
