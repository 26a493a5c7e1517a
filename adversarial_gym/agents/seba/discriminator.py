"""The discriminator of Eq. 3, which judges each patch of an image."""

import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.attacks.generator import PATCH, pad_to_patches


class Discriminator(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 32, PATCH, stride=PATCH),
            nn.LeakyReLU(0.2),
            nn.Conv2d(32, 32, 1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(32, 1, 1),
        )

    def forward(self, centred: Tensor) -> Tensor:
        return self.layers(pad_to_patches(centred))  # (B, 1, H/4, W/4) logits of "clean"

    def loss(self, clean: Tensor, attacked: Tensor) -> Tensor:
        return self.realism_loss(clean) + F.softplus(self(attacked)).mean()

    def realism_loss(self, centred: Tensor) -> Tensor:
        """-log D."""
        return F.softplus(-self(centred)).mean()
