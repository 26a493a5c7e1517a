"""Auto-PGD (Croce and Hein, 2020) with targeted restarts, for defended and stochastic agents."""

from dataclasses import dataclass

import torch
from torch import Tensor

from adversarial_gym.attacks.attack import PerStep
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.harm import OBJECTIVES, make_objective
from adversarial_gym.attacks.objectives import Objective, change, slope, towards_worst
from adversarial_gym.attacks.search import Best, choose
from adversarial_gym.runtime.arguments import require_choice, require_count
from adversarial_gym.victims.access import Access

_MOMENTUM = 0.75
_SUCCESS_RATE = 0.75  # the share of steps that must rise, or the step is halved
_CHECKPOINTS = (0.22, 0.41, 0.57, 0.70, 0.80, 0.87, 0.93)  # shares of a run
_SHORTEST_RESTART = 10  # steps. Shorter ones find less than the first run would with them


@dataclass(frozen=True)
class APGD(PerStep):
    """Half of the `queries` go to one run. While a discrete action stands, each of `restarts` then
    aims at one runner-up. If two passes of the network differ, each gradient averages `samples`.
    """

    needs = Access.GRADIENTS
    queries: int = 50
    restarts: int = 2
    samples: int = 4
    objective: str = "change"

    def __post_init__(self) -> None:
        require_count(0, restarts=self.restarts)
        require_count(1, samples=self.samples)
        super().__post_init__()
        require_choice(OBJECTIVES, objective=self.objective)

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        with torch.no_grad():
            passes = [context.network(images) for _ in range(min(2, self.queries - 1))]
            samples = 1 if torch.allclose(passes[0], passes[-1], atol=1e-7) else self.samples
            passes += [context.network(images) for _ in range(samples - 2)]
        clean, steps = torch.stack(passes).mean(0), max(1, self.queries - 2)
        objective = make_objective(self.objective, images, clean, context)
        restarts = min(self.restarts, steps // 2 // _SHORTEST_RESTART)
        if self.objective != "change" or not (context.discrete and restarts):
            return _run(images, context, objective, objective, steps, samples).candidates
        changed = change(clean, context.actions)
        best = _run(images, context, objective, changed, steps // 2, samples)
        for rank in range(1, restarts + 1):
            if not (rows := (best.scores <= 0).nonzero()[:, 0].tolist()):
                break
            own, usual = context.of_rows(rows), clean[rows]
            aim, changed = towards_worst(usual, own.actions, rank), change(usual, own.actions)
            found = _run(images[rows], own, aim, changed, steps // 2 // restarts, samples)
            better = found.scores >= best.scores[rows]
            best.candidates[rows] = choose(better, found.candidates, best.candidates[rows])
            best.scores[rows] = found.scores.maximum(best.scores[rows])
        return best.candidates


def _run(
    images: Tensor,
    context: AttackContext,
    objective: Objective,
    success: Objective,
    steps: int,
    samples: int,
) -> Best:
    """Climbs `objective`, and keeps the iterate with the most `success`."""
    low, high, size = context.low, context.high, 2 * context.radius
    current = previous = context.random_start(images)
    best, peak, peak_gradient = Best(current), Best(current), torch.zeros_like(images)
    checkpoints, rises, last = {round(share * steps) for share in _CHECKPOINTS}, [], peak.scores
    for step in range(steps):
        delivered = context.project(current).requires_grad_()
        outputs = torch.stack([context.network(delivered) for _ in range(samples)]).mean(0)
        gain = objective(outputs)
        gradient = slope(gain, delivered)
        best.offer(delivered, success(outputs))
        peak_gradient = choose(peak.offer(current, gain), gradient, peak_gradient)
        rises.append((gain > last).float())
        last = gain.detach()
        if step in checkpoints:  # where it oscillates, halve the step and go back to the peak
            stalled, rises = torch.stack(rises).mean(0) < _SUCCESS_RATE, []
            size = choose(stalled, size / 2, size)
            current, previous = (choose(stalled, peak.candidates, x) for x in (current, previous))
            gradient = choose(stalled, peak_gradient, gradient)
        stepped = (current + size * gradient.sign()).clamp(low, high)
        carried = torch.lerp(2 * current - previous, stepped, _MOMENTUM if step else 1.0)
        previous, current = current, carried.clamp(low, high)
    return best
