"""The attacker's stand-ins for the victim, learnt from its actions and rewards alone."""

import math

import torch
from torch import Tensor, nn

from adversarial_gym.attacks.generator import PATCH, pad_to_patches

_FEATURES, _HIDDEN = 64, 128


class _Encoder(nn.Module):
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
        self.projection = nn.Linear(width * cells + extras, _FEATURES)
        self.norm = nn.LayerNorm(_FEATURES)

    def forward(self, centred: Tensor, extras: Tensor) -> Tensor:
        patches = self.patches(pad_to_patches(centred))
        maps = self.convolutions(patches.contiguous(memory_format=torch.channels_last))
        squashed = extras.float().nan_to_num().asinh()  # their scale is unknown
        return self.norm(self.projection(torch.cat([maps, squashed], 1)))


def _head(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, _HIDDEN),
        nn.SiLU(),
        nn.Linear(_HIDDEN, _HIDDEN),
        nn.SiLU(),
        nn.Linear(_HIDDEN, outputs),
    )


class ShadowPolicy(nn.Module):
    """A differentiable clone of the victim: logits if discrete, and otherwise actions."""

    def __init__(self, image_shape: tuple[int, int, int], extras: int, actions: int) -> None:
        super().__init__()
        self.encoder = _Encoder(image_shape, extras, 32)
        self.head = _head(_FEATURES, actions)

    def forward(self, centred: Tensor, extras: Tensor) -> Tensor:
        return self.head(self.encoder(centred, extras))


class ShadowCritic(nn.Module):
    """The victim's return under attack. Discrete actions come as probabilities."""

    def __init__(
        self, image_shape: tuple[int, int, int], extras: int, actions: int, discrete: bool
    ) -> None:
        super().__init__()
        self.discrete = discrete
        self.encoder = _Encoder(image_shape, extras, 16)
        self.head = _head(_FEATURES, actions) if discrete else _head(_FEATURES + actions, 1)

    def value(self, features: Tensor, actions: Tensor) -> Tensor:
        if self.discrete:
            return (self.head(features) * actions).sum(1)
        return self.head(torch.cat([features, 2 * actions], 1))[:, 0]

    def forward(self, centred: Tensor, extras: Tensor, actions: Tensor) -> Tensor:
        return self.value(self.encoder(centred, extras), actions)
