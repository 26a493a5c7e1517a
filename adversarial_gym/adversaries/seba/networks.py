"""The networks that train the generator: the victim's shadows, and the discriminator of Eq. 3."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.learning.networks import FEATURES, PATCH, Encoder, head, pad_to_patches

_FILTERS, _SCALES = 16, 4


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
        """Q from the encoder's features, `(B,)`."""
        if self.discrete:
            return (self.head(features) * actions).sum(1)
        return self.head(torch.cat([features, 2 * actions], 1))[:, 0]

    def forward(self, centred: Tensor, extras: Tensor, actions: Tensor) -> Tensor:
        return self.value(self.encoder(centred, extras), actions)


class Discriminator(nn.Module):
    """A patch looks less clean the rougher it is, at several scales and under learnt filters.

    A free-form network is fooled by more noise, of the right kind. This one is only fooled by less,
    so long as the scales keep equal weights.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.filters = nn.Conv2d(2 * channels, _FILTERS, PATCH, stride=PATCH, bias=False)
        self.slope, self.offset = nn.Parameter(torch.zeros(())), nn.Parameter(torch.tensor(0.1))

    def forward(self, centred: Tensor) -> Tensor:
        steps = _steps(centred)
        energies = [self.filters(pad_to_patches(steps)).square().mean(1, keepdim=True)]
        grid = (energies[0].shape[2], energies[0].shape[3])
        for scale in range(_SCALES):
            if scale:
                steps = _steps(centred := F.avg_pool2d(centred, 2, ceil_mode=True))
            energies.append(F.adaptive_avg_pool2d((steps * steps).mean(1, keepdim=True), grid))
        roughness = (30 * torch.cat(energies, 1)).log1p()  # (B, scales, H/4, W/4)
        return 10 * self.offset - self.slope.exp() * roughness.mean(1)


def _steps(images: Tensor) -> Tensor:
    """The differences from each pixel to its lower and right neighbours."""
    below = images.diff(dim=2, append=images[:, :, -1:])
    return torch.cat([below, images.diff(dim=3, append=images[..., -1:])], 1)
