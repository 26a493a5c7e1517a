"""SEBA's generator, which maps a clean image to a perturbation and makes no victim queries."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.trained import TrainedAttack, stretch
from adversarial_gym.learning.networks import CONTRAST, PATCH, pad_to_patches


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
            nn.Conv2d(width, 16, 3, stride=3, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * math.prod(math.ceil(side / 3) for side in grid), 2 * width),
        )
        self.mix = nn.Conv2d(width, width, 3, padding=1)
        self.output = nn.Conv2d(width, channels * PATCH**2, 1, bias=False)
        nn.init.normal_(self.output.weight, std=0.02)

    def forward(self, images: Tensor) -> Tensor:
        return self.unbounded(images).mul_(2).sigmoid_().mul(2).sub_(1)  # tanh, faster on CPUs

    def unbounded(self, images: Tensor) -> Tensor:
        """The output before the tanh."""
        height, width = images.shape[2:]
        centred = pad_to_patches((images - self.mean_image).mul_(CONTRAST))
        local = (self.patches(centred) + self.position).relu_()  # (B, width, H/4, W/4)
        gain, shift = self.summary(local)[..., None, None].chunk(2, 1)
        hidden = torch.addcmul(shift, self.mix(local), 1 + gain).relu_()
        # Unit-sized inputs keep the tanh out of saturation however the layers above drift.
        hidden = hidden * (hidden.square().mean((1, 2, 3), keepdim=True) + 1e-6).rsqrt()
        # A 1x1 convolution and a pixel shuffle, in a form that CPUs run twice as fast.
        cells = F.linear(hidden.permute(0, 2, 3, 1), self.output.weight.flatten(1))
        changes = _shuffle(cells)[..., :height, :width]
        return changes.add_(self.pattern.to(changes.dtype))


def _shuffle(cells: Tensor) -> Tensor:
    """`(B, H/4, W/4, C·16)` to `(B, C, H, W)`."""
    rows = cells.unflatten(3, (-1, PATCH, PATCH))
    if rows.dtype == torch.float32 and rows.is_cpu and not rows.requires_grad:
        rows = rows.view(torch.complex128)  # moves a patch's row of four as one element
    planes = rows.permute(0, 3, 1, 4, 2, 5).contiguous().flatten(4).flatten(2, 3)
    return planes.view(torch.float32) if planes.is_complex() else planes


class SEBAAttack(TrainedAttack):
    kind = "seba"
    _network_class = Generator

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        return stretch(self._outputs(images), images).mul_(context.radius).add_(images)
