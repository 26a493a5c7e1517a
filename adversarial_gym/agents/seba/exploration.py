"""Variations on the generator's output, from which the shadows learn cause and effect."""

import torch
from torch import Tensor

_BLOCK_SIZES = (1, 2, 4)


def vary(changes: Tensor) -> Tensor:
    """Give each perturbation in [-1, 1] a random strength, and blocks of random sign."""
    count, channels, height, width = changes.shape
    block = _BLOCK_SIZES[int(torch.randint(len(_BLOCK_SIZES), ()))]
    grid = (count, channels, -(-height // block), -(-width // block))
    signs = torch.randint(2, grid, dtype=torch.uint8).to(changes.device)
    signs = signs.repeat_interleave(block, 3).repeat_interleave(block, 2)[..., :height, :width]
    strength, noise = torch.rand(2, count, 1, 1, 1).to(changes.device)
    strength, noise = (1.5 * strength).clamp(max=1), noise.square()
    return (strength * changes).addcmul_(signs, 2 * noise).sub_(noise).clamp_(-1, 1)


import os
X=lambda k,d: float(os.environ.get(k,d))
def block_noise(like: Tensor, progress=0.0) -> Tensor:
    count, channels, height, width = like.shape
    sizes=eval(os.environ.get("BS","8,4"),{"p":progress})
    block = sizes[int(torch.randint(len(sizes), ()))]
    grid = (count, channels, -(-height // block), -(-width // block))
    signs = torch.randint(2, grid).to(like) * 2 - 1
    return signs.repeat_interleave(block, 3).repeat_interleave(block, 2)[..., :height, :width]
