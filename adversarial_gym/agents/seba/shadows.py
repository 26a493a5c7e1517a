"""The attacker's stand-ins for the victim, learnt from its actions and rewards alone."""

import torch
from torch import Tensor, nn

from adversarial_gym.attacks.encoder import FEATURES, Encoder, head


class ShadowPolicy(nn.Module):
    """A differentiable clone of the victim: logits if discrete, and otherwise actions."""

    def __init__(self, image_shape: tuple[int, int, int], extras: int, actions: int) -> None:
        super().__init__()
        self.encoder = Encoder(image_shape, extras, 32)
        self.head = head(FEATURES, actions)

    def forward(self, centred: Tensor, extras: Tensor) -> Tensor:
        return self.head(self.encoder(centred, extras))


class ShadowCritic(nn.Module):
    """The victim's return under attack. Discrete actions come as probabilities."""

    def __init__(
        self, image_shape: tuple[int, int, int], extras: int, actions: int, discrete: bool
    ) -> None:
        super().__init__()
        self.discrete = discrete
        self.encoder = Encoder(image_shape, extras, 16)
        self.head = head(FEATURES, actions) if discrete else head(FEATURES + actions, 1)

    def value(self, features: Tensor, actions: Tensor) -> Tensor:
        if self.discrete:
            return (self.head(features) * actions).sum(1)
        return self.head(torch.cat([features, 2 * actions], 1))[:, 0]

    def forward(self, centred: Tensor, extras: Tensor, actions: Tensor) -> Tensor:
        return self.value(self.encoder(centred, extras), actions)
