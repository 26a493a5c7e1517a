"""The discriminator of Eq. 3, which judges each patch of an image."""

import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.attacks.generator import PATCH, pad_to_patches


class Discriminator(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(channels, 32, PATCH, stride=PATCH)
        self.judge = nn.Sequential(nn.Conv2d(32, 32, 1), nn.LeakyReLU(0.2), nn.Conv2d(32, 1, 1))

    def forward(self, centred: Tensor) -> Tensor:
        # A perturbation has either sign and is faint beside an edge, hence log magnitudes.
        energy = (self.patches(pad_to_patches(centred)).abs() + 0.02).log()
        return self.judge(energy + 2)  # (B, 1, H/4, W/4) logits of "clean"


def realism_loss(logits: Tensor) -> Tensor:
    """-log D."""
    return F.softplus(-logits).mean()
