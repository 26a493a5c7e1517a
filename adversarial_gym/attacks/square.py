"""The Square attack (Andriushchenko et al., 2020), in its L∞ form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from adversarial_gym.attacks.attack import Attack, AttackContext
from adversarial_gym.attacks.objectives import departure
from adversarial_gym.attacks.search import Best
from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.victims.access import Access

_FIRST_AREA, _LAST_AREA = 0.4, 0.02  # shares of the image


@dataclass(frozen=True)
class Square(Attack):
    """Starts from vertical stripes, then tries ever smaller squares of ±ε in each channel."""

    needs = Access.SCORES
    queries: int = 202

    def __post_init__(self) -> None:
        require_count(2, queries=self.queries)

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        gain = departure(context.query(images), context.actions)
        best = Best(context.signs(images[:, :, :1]).expand_as(images))
        for step in range(self.queries - 1):
            area = _FIRST_AREA * (_LAST_AREA / _FIRST_AREA) ** (step / self.queries)
            signs = _with_square(best.candidates, area, context) if step else best.candidates
            outputs = context.query(images.add(signs, alpha=context.epsilon))
            best.offer(signs, gain(outputs))
        return images.add(best.candidates, alpha=context.epsilon)


def _with_square(signs: Tensor, area: float, context: AttackContext) -> Tensor:
    count, _, height, width = signs.shape
    side = max(1, min(height, width, round((area * height * width) ** 0.5)))
    tops, lefts = (
        torch.randint(size - side + 1, (count,), generator=context.rng).tolist()
        for size in (height, width)
    )
    changed, colours = signs.clone(), context.signs(signs[:, :, :1, :1])
    for image, colour, top, left in zip(changed, colours, tops, lefts, strict=True):
        window = image[:, top : top + side, left : left + side]
        window.copy_(-colour if (window == colour).all() else colour)  # never waste a query
    return changed
