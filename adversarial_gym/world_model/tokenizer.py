"""Eqs. 4 and 6: a frame to discrete tokens, and back.

Tokens are digits that were rounded from continuous values (finite scalar quantisation), so
near digits give near frames. That lets a small Transformer learn motion from little play.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.learning.networks import PaddedConv, initialise_for_relu
from adversarial_gym.world_model.config import DIGITS, WorldModelConfig

_PATCH, _COARSE_SIDE, _HIDDEN = 4, 11, 128
_CONTRAST = 4.0
_JITTER = 0.006  # the decoder must bear the Transformer's small errors


class Tokenizer(nn.Module):
    """The first `keypoints` tokens each follow a place in the frame. The rest describe it whole."""

    background: Tensor
    is_place: Tensor

    def __init__(self, frame_shape: tuple[int, int, int], config: WorldModelConfig) -> None:
        super().__init__()
        self.keypoints, self.levels = config.keypoints, config.levels
        colours, *size = frame_shape
        self._grid = [math.ceil(side / _PATCH) for side in size]
        self._coarse = [min(_COARSE_SIDE, math.ceil(side / 2)) for side in self._grid]
        width, cells = config.channels, math.prod(self._coarse)
        self.register_buffer("background", torch.zeros(frame_shape))
        is_place = torch.zeros(config.tokens, DIGITS, dtype=torch.bool)
        is_place[: self.keypoints, :2] = True
        self.register_buffer("is_place", is_place.flatten(), persistent=False)
        self.features = nn.Sequential(
            nn.Conv2d(colours, width, _PATCH, _PATCH),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
        )
        self.reduce = nn.Sequential(PaddedConv(width, width // 2, stride=2), nn.ReLU())
        self.summarise = nn.Sequential(nn.Linear(width // 2 * cells, _HIDDEN), nn.SiLU())
        self.to_digits = nn.Linear(_HIDDEN, DIGITS * config.tokens)
        self.locate = nn.Conv2d(width, 3 * max(1, self.keypoints), 1)
        self.expand = nn.Sequential(
            nn.Linear(DIGITS * config.tokens, _HIDDEN),
            nn.SiLU(),
            nn.Linear(_HIDDEN, _HIDDEN),
            nn.SiLU(),
            nn.Linear(_HIDDEN, width * cells),
        )
        self.paint = nn.Sequential(
            nn.Conv2d(width // 4 + self.keypoints, 3 * width // 2, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(3 * width // 2, 2 * width, 1),
            nn.ReLU(),
            nn.Conv2d(2 * width, colours * _PATCH**2, 1),
        )
        initialise_for_relu(nn.ModuleList([self.features, self.reduce, self.paint[:-1]]))
        self.to(memory_format=torch.channels_last)

    def encode(self, frames: Tensor) -> Tensor:
        """uint8 `(B, c, H, W)` to `(B, tokens · DIGITS)` digits."""
        return self.to_tokens(self._latents(self.foreground(frames))[0])

    def decode(self, digits: Tensor) -> Tensor:
        """Digits to uint8 frames."""
        image = self._draw(self.to_values(digits)).float().div_(_CONTRAST).add_(self.background)
        return image.mul_(255).round_().clamp_(0, 255).byte().contiguous()

    def reconstruct(self, foreground: Tensor, dropout: float) -> tuple[Tensor, Tensor, Tensor]:
        """For training: the foreground again, its unrounded values, and how keypoints stray.

        `dropout` hides all but the keypoints' places, which would otherwise lie idle.
        """
        values, straying = self._latents(foreground)
        rounding = (torch.rand_like(values) - 0.5) * (2 / (self.levels - 1))
        noisy = values + rounding + _JITTER * torch.randn_like(values)
        shown = self.is_place | (torch.rand_like(values[:, :1]) >= dropout * bool(self.keypoints))
        return self._draw(noisy * shown).float(), values, straying

    def foreground(self, frames: Tensor) -> Tensor:
        """uint8 frames as their enlarged difference from the median one."""
        return frames.float().div_(255).sub_(self.background).mul_(_CONTRAST)

    def to_values(self, digits: Tensor) -> Tensor:
        """Digits scaled to [-1, 1]."""
        return digits * (2 / (self.levels - 1)) - 1

    def to_tokens(self, values: Tensor) -> Tensor:
        """Values rounded to digits."""
        return ((values.clamp(-1, 1) + 1) * ((self.levels - 1) / 2)).round().long()

    def _latents(self, foreground: Tensor) -> tuple[Tensor, Tensor]:
        height, width = foreground.shape[2:]
        padded = F.pad(foreground, (0, -width % _PATCH, 0, -height % _PATCH))
        maps = self.features(padded.contiguous(memory_format=torch.channels_last))
        coarse = _resize(self.reduce(maps), self._coarse).flatten(1)
        summary = F.layer_norm(self.summarise(coarse).float(), (_HIDDEN,))
        with torch.autocast(foreground.device.type, enabled=False):  # bfloat16 has too few digits
            values = (0.5 * self.to_digits(summary)).tanh().unflatten(1, (-1, DIGITS))
        if not self.keypoints:
            return values.flatten(1), values.new_zeros(())
        places, straying = self._places(maps, padded)
        points = torch.cat([places, values[:, : self.keypoints, 2:]], 2)
        return torch.cat([points, values[:, self.keypoints :]], 1).flatten(1), straying

    def _places(self, maps: Tensor, foreground: Tensor) -> tuple[Tensor, Tensor]:
        """`(B, keypoints, 2)`: the expected cell, mostly of the foreground, plus an offset in it.

        Keypoints stray if one attends to distant cells, or if foreground lies far from all.
        """
        heat, *offsets = self.locate(maps).contiguous().float().flatten(2).chunk(3, 1)
        presence = F.avg_pool2d(foreground.square().mean(1, keepdim=True), _PATCH).flatten(2)
        weights = (heat + (presence + 1e-4).log()).softmax(2)  # (B, keypoints, cells)
        cells = torch.cartesian_prod(*self._centres(maps.device)).T.flip(0)
        sides = zip(cells, offsets, reversed(self._grid), strict=True)
        x, y = ((weights * (at + offset / count)).sum(2) for at, offset, count in sides)
        distance = ((x[..., None] - cells[0]) ** 2 + (y[..., None] - cells[1]) ** 2 + 0.01).sqrt()
        uncovered = (presence[:, 0] * distance.amin(1)).sum(1) / (presence.sum((1, 2)) + 1e-4)
        straying = (weights * distance).sum(2).mean() + 4 * uncovered.mean()
        return torch.stack([x, y], 2).clamp(-1, 1), straying

    def _draw(self, values: Tensor) -> Tensor:
        coarse = self.expand(values * ~self.is_place).unflatten(1, (-1, *self._coarse))
        fine = F.pixel_shuffle(coarse, 2)
        cropped = [
            min(2 * side, cells) for side, cells in zip(self._coarse, self._grid, strict=True)
        ]
        scene = _resize(fine[..., : cropped[0], : cropped[1]], self._grid)
        x, y, strength = values.unflatten(1, (-1, DIGITS))[:, : self.keypoints, :, None].unbind(2)
        rows, columns = self._centres(values.device)
        across = (-0.25 * ((columns - x) * self._grid[1]) ** 2).clamp(min=-20).exp()
        down = (-0.25 * ((rows - y) * self._grid[0]) ** 2).clamp(min=-20).exp() * (2 + 2 * strength)
        spots = (down[..., None] * across[..., None, :]).to(scene.dtype)
        maps = torch.cat([scene, spots], 1).contiguous(memory_format=torch.channels_last)
        height, width = self.background.shape[1:]
        return F.pixel_shuffle(self.paint(maps), _PATCH)[..., :height, :width]

    def _centres(self, device: torch.device) -> list[Tensor]:
        return [(2 * torch.arange(cells, device=device) + 1) / cells - 1 for cells in self._grid]


def _resize(maps: Tensor, size: list[int]) -> Tensor:
    return maps if list(maps.shape[2:]) == size else F.interpolate(maps, size, mode="area")
