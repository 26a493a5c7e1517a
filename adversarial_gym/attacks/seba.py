"""SEBA's generator, which maps a clean image to a perturbation and makes no victim queries."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.harm import fill_cells
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.learning.networks import (
    CONTRAST,
    PATCH,
    PaddedConv,
    interleaved,
    pad_to_patches,
)


class Generator(nn.Module):
    """Local features, a learned position map and a summary of the whole scene, to (-1, 1).

    It ends in tanh where the paper clips, because a clip passes no gradient once saturated.
    """

    mean_image: Tensor
    pattern: Tensor

    def __init__(self, image_shape: tuple[int, int, int], width: int = 32) -> None:
        super().__init__()
        self.arguments: dict[str, Any] = {"image_shape": image_shape, "width": width}
        channels, *size = image_shape
        grid = [math.ceil(side / PATCH) for side in size]
        self.register_buffer("mean_image", torch.full(tuple(image_shape), 0.5))
        self.register_buffer("pattern", torch.zeros(tuple(image_shape)))
        self.patches = nn.Conv2d(channels, width, PATCH, stride=PATCH)
        self.position = nn.Parameter(0.3 * torch.randn(width, *grid))
        self.summary = nn.Sequential(
            PaddedConv(width, 16, stride=3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * math.prod(math.ceil(side / 3) for side in grid), 2 * width),
        )
        self.mix = nn.Conv2d(width, width, 3, padding=1)
        self.output = nn.Conv2d(width, channels * PATCH**2, 1, bias=False)
        nn.init.normal_(self.output.weight, std=0.02)

    def forward(self, images: Tensor, strength: Tensor | float = 1) -> Tensor:
        # It is strength * tanh, in a form that is faster on CPUs.
        return self.unbounded(images, 2).sigmoid_().mul(2 * strength).sub_(strength)

    def unbounded(self, images: Tensor, scale: float = 1) -> Tensor:
        """The output before the tanh, times `scale`."""
        height, width = images.shape[2:]
        centred = pad_to_patches(
            (interleaved(images) - interleaved(self.mean_image)).mul_(CONTRAST)
        )
        local = (self.patches(centred) + interleaved(self.position)).relu_()  # (B, width, H/4, W/4)
        gain, shift = self.summary(local)[..., None, None].chunk(2, 1)
        hidden = torch.addcmul(shift, self.mix(local), 1 + gain).relu_()
        # Unit-sized inputs keep the tanh out of saturation however the layers above drift.
        hidden = hidden * (hidden.square().mean((1, 2, 3), keepdim=True) + 1e-6).rsqrt()
        # A 1x1 convolution and a pixel shuffle, in a form that CPUs run twice as fast.
        weight = scale * self.output.weight.view(-1, PATCH**2, hidden.shape[1]).transpose(0, 1)
        cells = F.linear(hidden.permute(0, 2, 3, 1), weight.flatten(0, 1))
        pixels = cells.unflatten(3, (PATCH, PATCH, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        changes = pixels.permute(0, 3, 1, 2)[..., :height, :width]
        return changes.add(interleaved(self.pattern).to(changes.dtype), alpha=scale)


class SEBAAttack(TrainedAttack):
    kind = "seba"
    _network_class = Generator

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        changes = fill_cells(self._outputs(images).contiguous(), images)
        return changes.mul_(context.radius).add_(images)
