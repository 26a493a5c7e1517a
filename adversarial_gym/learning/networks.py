"""Pieces that several networks share."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PATCH, FEATURES, _HIDDEN = 4, 64, 128
CONTRAST = 8.0
"""Networks see an image's difference from the mean image, this much enlarged."""


def mlp(
    inputs: int, hidden: int, outputs: int, activation: Callable[[], nn.Module]
) -> nn.Sequential:
    """Two hidden layers."""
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


def pad_to_patches(images: Tensor) -> Tensor:
    """Zeros below and to the right, up to a multiple of `PATCH`."""
    height, width = images.shape[-2:]
    if height % PATCH == width % PATCH == 0:
        return images
    return F.pad(images, (0, -width % PATCH, 0, -height % PATCH))


def interleaved(images: Tensor) -> Tensor:
    """Channels last, as a CPU convolves fastest. Sums of images that differ in this are slow."""
    return images.reshape(-1, *images.shape[-3:]).contiguous(memory_format=torch.channels_last)


class PaddedConv(nn.Conv2d):
    """A 3 x 3 one. In bfloat16, a CPU's gives stray gradients on maps narrower than its stride."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__(inputs, outputs, 3, stride, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        if maps.shape[3] >= self.stride[1]:
            return super().forward(maps)
        return F.conv2d(F.pad(maps, [1] * 4), self.weight, self.bias, self.stride)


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
            PaddedConv(width, width, stride=2),
            nn.ReLU(inplace=True),
            nn.Flatten(),
        )
        cells = math.prod(math.ceil(side / (2 * PATCH)) for side in size)
        self.projection = nn.Linear(width * cells + extras, FEATURES)
        self.norm = nn.LayerNorm(FEATURES)

    def forward(self, centred: Tensor, extras: Tensor | None = None) -> Tensor:
        maps = self.convolutions(self.patches(interleaved(pad_to_patches(centred))))
        if extras is not None:  # squashed, because their scale is unknown
            maps = torch.cat([maps, extras.float().nan_to_num().asinh().to(maps.dtype)], 1)
        return self.norm(self.projection(maps))


def head(inputs: int, outputs: int) -> nn.Sequential:
    """The MLP that follows an `Encoder`."""
    return mlp(inputs, _HIDDEN, outputs, nn.SiLU)
