"""OPTIMAL (Zhang et al., 2021): an RL adversary whose action is the perturbation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.harm import fill_cells
from adversarial_gym.attacks.seba import Generator
from adversarial_gym.attacks.trained import TrainedAttack

_GRID = 12  # one action per pixel would be far more than a policy gradient can learn


class BlockActor(Generator):
    """SEBA's generator, pooled to the log-odds of +ε against -ε in each block."""

    def forward(self, images: Tensor, strength: Tensor | float = 1) -> Tensor:
        grid = [min(_GRID, max(1, side // 4)) for side in images.shape[2:]]
        return 4 * F.adaptive_avg_pool2d(self.unbounded(images), (grid[0], grid[1])) * strength


class OptimalAttack(TrainedAttack):
    kind = "optimal"
    _network_class = BlockActor

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        return apply_blocks(images, self._outputs(images), context)


def apply_blocks(images: Tensor, choices: Tensor, context: AttackContext) -> Tensor:
    """+ε on the blocks whose choice is above zero, and -ε on the others."""
    signs = torch.where(choices > 0, 1.0, -1.0)
    return images.addcmul(fill_cells(signs, images), context.radius)
