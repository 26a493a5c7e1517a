"""What a training shows the victim: the generator's output in play, and noise for probes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.attacks.seba import Generator

_BLOCKS_PER_SIDE = (12, 12, 21, 42)  # coarse blocks move a victim most, and are fewest to learn


def block_noise(like: Tensor) -> Tensor:
    """Random signs in square blocks, of one random size for the batch."""
    count, channels, height, width = like.shape
    blocks = _BLOCKS_PER_SIDE[int(torch.randint(len(_BLOCKS_PER_SIDE), ()))]
    side = max(2, round(max(height, width) / blocks))
    grid = (count, channels, -(-height // side), -(-width // side))
    signs = (torch.randint(2, grid).to(like) * 2 - 1).permute(0, 2, 3, 1)  # channels last
    pixels = signs.repeat_interleave(side, 2).repeat_interleave(side, 1)
    return pixels[:, :height, :width].permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Explorer:
    """What a generator delivers in play. It holds so little that it can be sent to a collector."""

    generator: Generator | None

    @torch.no_grad()
    def __call__(self, problem: AttackProblem, clean: Tensor) -> Tensor:
        if self.generator is None:
            return clean
        changes = self.generator(problem.layout.to_images(clean.to(self.generator.pattern.device)))
        return problem.deliver(clean, changes)
