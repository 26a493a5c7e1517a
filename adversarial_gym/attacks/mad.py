"""Maximal Action Difference (Zhang et al., 2020)."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.attacks.attack import PerStep
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.objectives import departure, distance, slope, spread
from adversarial_gym.attacks.search import sign_ascent
from adversarial_gym.victims.access import Access

_TEMPERATURE = 0.1  # of the Langevin noise, relative to the gradient


@dataclass(frozen=True)
class MAD(PerStep):
    """Maximises KL(π(s) ‖ π(s')) by SGLD. For continuous actions, that is a squared distance."""

    needs = Access.GRADIENTS
    queries: int = 11

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        clean = context.network(images).detach()

        def divergence(outputs: Tensor) -> Tensor:
            return context.actions.total(_kl, distance, outputs, clean)

        def langevin(outputs: Tensor, delivered: Tensor, step: int) -> Tensor:
            # KL also rises as the clean action grows surer, so the first step picks the side.
            climbed = (divergence if step else departure(clean, context.actions))(outputs)
            gradient = slope(climbed, delivered)
            noise = context.draw(partial(torch.randn, gradient.shape[1:]))
            size = gradient.abs().mean((1, 2, 3), keepdim=True)
            return gradient + _TEMPERATURE / (step + 1) * size * noise

        return sign_ascent(images, context, divergence, self.queries - 1, langevin)


def _kl(scores: Tensor, clean: Tensor) -> Tensor:
    attacked, usual = ((each / spread(clean)).log_softmax(1) for each in (scores, clean))
    return F.kl_div(attacked, usual, reduction="none", log_target=True).sum(1)
