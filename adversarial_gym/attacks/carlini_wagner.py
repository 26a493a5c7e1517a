"""Carlini and Wagner (2017), projected into the ε box that the original lacks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from adversarial_gym.attacks.attack import PerStep
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.objectives import distance, margin, slope, spread
from adversarial_gym.attacks.search import Best
from adversarial_gym.spaces.actions import ActionCodec
from adversarial_gym.victims.access import Access


@dataclass(frozen=True)
class CarliniWagner(PerStep):
    """Adam on a margin, or on the action's distance, less an L2 penalty.

    `penalty` weighs the mean squared change as a share of ε². A margin earns nothing beyond
    `confidence` times the range of the clean scores.
    """

    needs = Access.GRADIENTS
    queries: int = 20
    penalty: float = 0.1
    confidence: float = 1.0

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        clean = context.network(images).detach()
        change = 0.5 * context.uniform(images)  # in units of ε
        optimiser = torch.optim.Adam([change], lr=0.5, betas=(0.5, 0.99), eps=1e-20, maximize=True)
        best, unit = Best(images), None
        for _ in range(self.queries - 1):
            delivered = context.project(images + context.radius * change).requires_grad_()
            gain = self._gain(context.network(delivered), clean, context.actions)
            pull = context.radius * slope(gain, delivered)
            if unit is None:  # what the whole budget could gain, so the penalty fits any victim
                unit = pull.abs().sum((1, 2, 3), keepdim=True)
            weight = self.penalty * unit / images[0].numel()
            best.offer(delivered, gain - (weight * change.square()).sum((1, 2, 3)))
            change.grad = pull - 2 * weight * change
            optimiser.step()
            change.clamp_(-1, 1)
        return best.candidates

    def _gain(self, outputs: Tensor, clean: Tensor, actions: ActionCodec) -> Tensor:
        def lead(scores: Tensor, usual: Tensor) -> Tensor:
            share = margin(scores, usual.argmax(1)) / (4 * spread(usual)[:, 0])
            return share.clamp(-1e3, self.confidence)

        return actions.total(lead, distance, outputs, clean)
