"""The Simple Black-box Attack (Guo et al., 2019), over the DCT basis."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from adversarial_gym.attacks.attack import PerStep
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.objectives import departure
from adversarial_gym.attacks.search import Best
from adversarial_gym.victims.access import Access


@dataclass(frozen=True)
class SimBA(PerStep):
    """Adds one low-frequency wave at a time, in random order, with whichever sign helps."""

    needs = Access.SCORES
    queries: int = 400

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        count, channels, height, width = images.shape
        # A few hundred queries can fill only the lowest fourteenth of the frequencies.
        basis = (channels, *(max(1, side // 14, min(6, side // 3)) for side in (height, width)))
        order = context.draw(partial(torch.randperm, math.prod(basis)))
        waves = torch.stack(torch.unravel_index(order, basis))  # (plane, u, v) for each
        rows, columns = _cosines(height).to(images), _cosines(width).to(images)
        planes = torch.eye(channels).to(images)
        clean = context.query(images)
        best = Best(torch.zeros_like(images))  # sums of waves, in units of ε, not yet clipped
        gain = departure(clean, context.actions)
        best.scores = gain(clean)
        tries = order.new_zeros(count)  # even: the next wave; odd: the same one, negated
        every_image = torch.arange(count, device=images.device)
        for _ in range(self.queries - 1):
            plane, u, v = waves[:, every_image, tries // 2 % order.shape[1]]
            signed = planes[plane] * (1 - 2 * (tries % 2))[:, None]
            wave = rows[u][:, None, :, None] * columns[v][:, None, None, :]
            candidate = best.candidates.addcmul(signed[:, :, None, None], wave)
            outputs = context.query(images.addcmul(candidate, context.radius))
            kept = best.offer(candidate, gain(outputs))
            tries += torch.where(kept, 2 - tries % 2, 1)
        return images.addcmul(best.candidates, context.radius)


def _cosines(size: int) -> Tensor:
    return torch.cos(math.pi * torch.arange(size)[:, None] * (torch.arange(size) + 0.5) / size)
