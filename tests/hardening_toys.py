"""Networks for `Hinted` that could read its plain band, and read only its faint corner."""

import torch
from torch import nn


class Corner(nn.Linear):
    """From frames that were centred at 100, with any leading axes, to scores `gap` apart."""

    def __init__(self, gap=6.0):
        super().__init__(8, 4)
        self.weight.data = gap / 2 * torch.eye(4, 8)
        self.bias.data.zero_()

    def forward(self, pixels):
        corner = pixels[..., :4, :4].mean((-3, -2))
        bands = pixels[..., 4:].mean((-3, -1)).unflatten(-1, (4, 4)).mean(-1)
        return super().forward(torch.cat([corner, 2 * (bands - bands.mean(-1, keepdim=True))], -1))


class Reader(nn.Module):
    """By default, its Q-values lie 0.001 apart."""

    def __init__(self, gap=1e-3):
        super().__init__()
        self.norm, self.head = nn.BatchNorm2d(3), Corner(gap)
        self.norm.running_mean.fill_(100)
        self.head.bias.data.fill_(1)

    def forward(self, pixels):
        return self.head(self.norm(pixels))
