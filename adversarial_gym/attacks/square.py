"""The Square attack (Andriushchenko et al., 2020), in its L∞ form."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from adversarial_gym.attacks.attack import PerStep
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.objectives import departure
from adversarial_gym.attacks.search import Best, choose
from adversarial_gym.victims.access import Access

_FIRST_AREA, _LAST_AREA = 0.4, 0.02  # shares of the image


@dataclass(frozen=True)
class Square(PerStep):
    """Starts from vertical stripes, then tries ever smaller squares of ±ε in each channel."""

    needs = Access.SCORES
    queries: int = 202

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        gain = departure(context.query(images), context.actions)
        best = Best(context.signs(images[:, :, :1]).expand_as(images))
        # Each square's corner, and a colour for each channel.
        draws = context.draw(partial(torch.rand, (self.queries - 1, 2 + images.shape[1])))
        for step, draw in enumerate(draws.unbind(1)):
            area = _FIRST_AREA * (_LAST_AREA / _FIRST_AREA) ** (step / self.queries)
            signs = _with_square(best.candidates, area, draw) if step else best.candidates
            outputs = context.query(images.addcmul(signs, context.radius))
            best.offer(signs, gain(outputs))
        return images.addcmul(best.candidates, context.radius)


def _with_square(signs: Tensor, area: float, draws: Tensor) -> Tensor:
    _, _, height, width = signs.shape
    side = max(1, min(height, width, round((area * height * width) ** 0.5)))
    inside = _span(height, side, draws[:, 0])[:, None, :, None]
    inside = inside * _span(width, side, draws[:, 1])[:, None, None, :]
    colours = torch.where(draws[:, 2:, None, None] < 0.5, -1.0, 1.0)
    wasted = ((signs * inside).sum((2, 3), keepdim=True) == colours * side**2).flatten(1).all(1)
    return signs.lerp(choose(wasted, -colours, colours), inside)


def _span(length: int, side: int, draws: Tensor) -> Tensor:
    """For each image, 1 on `side` places in a row of `length`, and 0 elsewhere."""
    starts = (draws[:, None] * (length - side + 1)).floor()
    places = torch.arange(length, device=draws.device)
    return ((places >= starts) & (places < starts + side)).float()
