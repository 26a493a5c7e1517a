"""Steer, our own per-step attack without gradients. It holds the agent to one wrong direction."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.attacks import harm
from adversarial_gym.attacks.objectives import change, towards_worst
from adversarial_gym.core.access import Access
from adversarial_gym.core.attack import Attack, AttackContext
from adversarial_gym.runtime.arguments import require_choice, require_count

_BATCH = 32
_MOST_SAVED = 3  # steps' worth of queries that one step may spend
_FINEST_CELLS, _VOTING_CELLS = 32, 16  # to a side
_LARGEST_NOISE = 96 / 255


@dataclass(frozen=True)
class Steer(Attack):
    """It spends at most `queries` a step on average. Easy steps save them for the hard ones."""

    needs = Access.ACTIONS
    uses = Access.SCORES
    queries: int = 600
    objective: str = "hold"

    def __post_init__(self) -> None:
        require_count(2, queries=self.queries)
        require_choice(harm.OBJECTIVES, objective=self.objective)

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        darkest, brightest = (context.project(images + side) for side in (-1, 1))
        free = (darkest != brightest).flatten(2).any(2)  # a camera leaves older frames no room
        changes = []
        for row, memory in enumerate(context.memory):
            credit = memory.get("credit", 0) + self.queries
            allowance = min(credit, _MOST_SAVED * self.queries)
            step = _Step(images[row, None], context, row, allowance, self.objective)
            search = _refine_cells if context.scored else _follow_votes
            memory["signs"] = search(step, free[row].nonzero()[:, 0])
            memory["credit"] = credit - (allowance - step.left)
            changes.append(memory["signs"])
        return images.add(torch.cat(changes), alpha=context.epsilon)


class _Step:
    """One image, what is wanted of the victim there, and the queries that are left."""

    def __init__(
        self, image: Tensor, context: AttackContext, row: int, queries: int, objective: str
    ) -> None:
        self.image, self.context, self.left = image, context, queries
        self.memory: dict[str, Any] = context.memory[row]
        self._row, self._objective, self._actions = row, objective, context.actions
        self.clean = self.ask(torch.zeros_like(image))
        self._direction: Tensor | None = None
        can_probe = context.scored and self.left >= _BATCH // 2
        if objective.startswith("hold") and (can_probe or "axis" in self.memory):
            self._hold()

    def ask(self, signs: Tensor, within_budget: bool = True) -> Tensor:
        """The victim's outputs for changes in units of ε."""
        self.left -= len(signs)
        proposals = self.image.add(signs, alpha=self.context.epsilon)
        return self.context.query(proposals, row=self._row, within_budget=within_budget)

    def gain(self, outputs: Tensor) -> Tensor:
        """What the search climbs."""
        clean = self.clean.expand_as(outputs)
        if self._direction is not None:
            return harm.along(outputs, clean, self._direction, self._actions)
        if not self.context.scored:
            return (outputs - clean).abs().sum(1)
        return (towards_worst if self._objective == "worst" else change)(clean, self._actions)(
            outputs
        )

    def is_won(self, outputs: Tensor) -> bool:
        """Whether more queries would gain nothing. A continuous action can always go further."""
        if not self._actions.discrete:
            return False
        if self._direction is not None and len(self._actions.parts) == 1:
            return bool(harm.is_held(outputs, self._direction, self._actions))
        if self._objective == "worst" and self.context.scored:
            return bool(self.gain(outputs) > 0)
        return not (self._actions.executed(outputs) * self._actions.executed(self.clean)).any()

    def _hold(self) -> None:
        if "axis" not in self.memory:
            copies = self.image.expand(min(harm.AXIS_PROBES, self.left // 4), -1, -1, -1)
            noise = (harm.axis_probes(copies, self.context) - copies) / self.context.epsilon
            answers = harm.centred(self.ask(noise, False) - self.clean, self._actions)
            self.memory["axis"] = harm.leading_axis(answers.T.cov())
        axis = self.memory["axis"][None] * (-1 if self._objective == "hold-opposite" else 1)
        self._direction = harm.hold_direction(axis, self.clean, self._actions)


def _refine_cells(step: _Step, planes: Tensor) -> Tensor:
    """With scores: set a sign for each coarse cell, then split the cells that mattered most."""
    signs, outputs = torch.zeros_like(step.image), step.clean
    if "signs" in step.memory and step.is_won(step.ask(step.memory["signs"])):
        return step.memory["signs"]
    cells = 2 ** int(math.log2(max(1, min(8, math.sqrt(step.left / 2.5 / len(planes))))))
    finest, saliency = min(_FINEST_CELLS, *signs.shape[2:]), torch.zeros_like(signs[:, :1])
    levels = [min(cells * 2**n, finest) for n in range(max(3, int(math.log2(finest / cells)) + 1))]
    for level, cells in enumerate(levels):
        ranks = (
            F.adaptive_avg_pool2d(saliency, cells).flatten().argsort(descending=True, stable=True)
        )
        order = (ranks[:, None] + planes * cells**2).flatten()
        order = order[: step.left // (len(levels) - level) if level else step.left]
        effects = signs.new_zeros(signs.shape[1] * cells**2)
        for batch in order[torch.randperm(len(order), generator=step.context.rng)].split(_BATCH):
            if not len(batch := batch[: max(0, step.left - 1)]):
                return signs
            masks = F.one_hot(batch, len(effects)).view(len(batch), -1, cells, cells).to(signs)
            masks = harm.fill_cells(masks, signs)
            flips = torch.where((masks * signs).sum((1, 2, 3), keepdim=True) > 0, -masks, masks)
            gains = step.gain(step.ask(flips.where(masks > 0, signs))) - step.gain(outputs)
            effects[batch] = gains.abs()
            # The first level sets every cell one way or the other. Later ones keep what helps.
            weights = torch.where(gains > 0, 1.0, 0.0 if level else -1.0)
            moves = torch.tensordot(weights, flips, 1)[None]
            answer = step.ask(candidate := moves.where(moves != 0, signs))
            if not level or step.gain(answer) > step.gain(outputs):
                signs, outputs = candidate, answer
            if step.is_won(outputs):
                return signs
        measured = effects.view(1, -1, cells, cells).mean(1, keepdim=True) * cells
        saliency = saliency / 2 + F.interpolate(measured, signs.shape[2:], mode="bilinear")
    return signs


def _follow_votes(step: _Step, planes: Tensor) -> Tensor:
    """From actions: stay where noise makes the victim waver, and sum the noise that sways it."""
    context, memory = step.context, step.memory
    best = memory.get("signs", harm.cell_noise(step.image, _VOTING_CELLS, context))
    if step.is_won(outputs := step.ask(best)):
        return best
    total, reach, size = torch.zeros_like(best), 1.0, memory.get("size", 1.0)
    noises, answers = list[Tensor](), list[Tensor]()
    free = torch.zeros_like(best[:, :, :1, :1]).index_fill(1, planes, 1)
    while (count := min(_BATCH, step.left - 1)) > 1:
        # Coarse noise sways a victim that looks at large shapes, and it has less to learn.
        cells = _VOTING_CELLS if total.any() and len(noises) % 3 else 2 ** (1 + len(noises) % 4)
        noise = free * harm.cell_noise(best.expand(count, -1, -1, -1), cells, context)
        centre = (total / (total.square().mean().sqrt() + 1e-9)).clamp(-1.5, 1.5)
        votes = step.ask(reach * centre + size * noise, within_budget=False)
        gains = step.gain(votes)
        noises.append(F.adaptive_avg_pool2d(noise, 8).flatten(1))
        answers.append(votes - votes.mean(0))
        swayed = float((gains > 0).float().mean())
        if total.any():
            reach = min(
                max(reach * (1.25 if swayed < 0.5 else 0.8), 0.1), _LARGEST_NOISE / context.epsilon
            )
        total += torch.tensordot(gains - gains.mean(), noise, 1)
        size = (
            min(size * 1.5, _LARGEST_NOISE / context.epsilon) if not swayed else max(1, 0.9 * size)
        )
        if total.any():
            answer = step.ask(total.sign())
            if step.gain(answer) >= step.gain(outputs):
                best, outputs = total.sign(), answer
            if step.is_won(answer):
                break
    memory["size"] = size
    if noises:
        _learn_axis(memory, torch.cat(noises), torch.cat(answers))
    return best


def _learn_axis(memory: dict[str, Any], noise: Tensor, answers: Tensor) -> None:
    """Actions that the same noise brings about lie on the same side."""
    slopes = answers.T @ noise
    # A probe agrees with itself whatever the victim does, so those products are left out.
    agreement = slopes @ slopes.T - answers.T @ (answers * noise.square().sum(1, keepdim=True))
    if agreement.any():
        memory["agreement"] = memory.get("agreement", 0) + agreement
        memory["axis"] = harm.leading_axis(memory["agreement"])
