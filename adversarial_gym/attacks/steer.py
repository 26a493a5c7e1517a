"""Steer, our own per-step attack without gradients. It holds the agent to one wrong direction."""

import math
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, cycle
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.attacks import harm
from adversarial_gym.attacks.attack import PerStep
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.objectives import change, towards_worst
from adversarial_gym.runtime.arguments import require_choice
from adversarial_gym.victims.access import Access

_BATCH = 32  # queries
_ASKED_ALONE = 2**18  # values; joined to others, so many would leave a CPU's cache
_MOST_SAVED = 3  # steps' worth of queries that one step may spend
_FINEST_CELLS = 32  # to a side
# Learning the axis from actions
_GROUPS = 256  # of probes, after which it is known
_JITTERS = 3  # in a group
_JITTER = 0.625  # of the group's noise
# Evolving signs
_DRAWS = 24  # in a batch
_DRAWN_CELLS = 16  # to a side
_FIRST_PATCHES, _PATCHES = (2, 2, 4, 4), (8, 16, 4, 16)  # to a side, of cells that share their luck
_FIRST_REACH = 1.5  # times ε
_LARGEST_NOISE = 96 / 255
_SWAYED = 0.4  # the share of the draws that the reach is tuned to make sway the victim
_LEANING_RATE = 0.5
_FIRMEST = 0.85  # leaning, so that every cell is still drawn both ways
_KEPT = 0.6  # of the leanings, from one frame to the next

T = TypeVar("T")
Asking = Generator[Tensor, Tensor, T]
"""A search that yields images, and is sent the victim's outputs for them."""


@dataclass(frozen=True)
class Steer(PerStep):
    """It spends at most `queries` a step on average. Easy steps save them for the hard ones."""

    needs = Access.ACTIONS
    uses = Access.SCORES
    queries: int = 600
    objective: str = "hold"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice(harm.OBJECTIVES, objective=self.objective)

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        # Each image has a search of its own, and what they ask goes in shared batches.
        searches = [self._search(x[None], context.of_rows([row])) for row, x in enumerate(images)]
        answers: dict[int, Any] = dict.fromkeys(range(len(images)))
        while True:
            asked = {}
            for row, answer in answers.items():
                with suppress(StopIteration):
                    asked[row] = searches[row].send(answer)
            if not asked:
                signs = torch.cat([memory["signs"] for memory in context.memory])
                return images.addcmul(signs, context.radius)
            answers = _answer(asked, context)

    def _search(self, image: Tensor, context: AttackContext) -> Asking[None]:
        (memory,) = context.memory
        credit = memory.get("credit", 0) + self.queries
        allowance = min(credit, _MOST_SAVED * self.queries)
        step = _Step(image, context, allowance, self.objective)
        yield from step.begin()
        exact = context.scored and self.queries >= _BATCH and (yield from step.is_repeatable())
        free = (context.low != context.high)[0].flatten(1).any(1)  # a camera fixes older frames
        search = _refine_cells if exact else _evolve_signs
        memory["signs"] = yield from search(step, free.nonzero()[:, 0])
        memory["credit"] = credit - (allowance - step.left)


def _answer(asked: dict[int, Tensor], context: AttackContext) -> dict[int, Tensor]:
    """The victim's outputs for each row's proposals."""
    answers = {
        row: context.query(proposals, row, within_budget=False)
        for row, proposals in asked.items()
        if proposals.is_cpu and proposals.numel() > _ASKED_ALONE
    }
    if rest := {row: proposals for row, proposals in asked.items() if row not in answers}:
        rows = [row for row, proposals in rest.items() for _ in range(len(proposals))]
        outputs = context.query(torch.cat(list(rest.values())), rows, within_budget=False)
        answers.update(zip(rest, outputs.split(list(map(len, rest.values()))), strict=True))
    return answers


class _Step:
    """One image, what is wanted of the victim there, and the queries that are left."""

    def __init__(self, image: Tensor, context: AttackContext, queries: int, objective: str) -> None:
        self.image, self.context, self.left = image, context, queries
        self.memory: dict[str, Any] = context.memory[0]
        self._objective, self._actions = objective, context.actions
        self._direction: Tensor | None = None

    def begin(self) -> Asking[None]:
        """Find the clean outputs, and the direction to hold."""
        self.clean = yield from self.ask(torch.zeros_like(self.image))
        if self._objective.startswith("hold"):
            yield from self._hold()

    def ask(self, signs: Tensor, within_budget: bool = True) -> Asking[Tensor]:
        """The victim's outputs for changes in units of ε."""
        self.left -= len(signs)
        proposals = self.image.add(signs, alpha=self.context.epsilon)
        return (yield self.context.project(proposals) if within_budget else proposals)

    def gain(self, outputs: Tensor) -> Tensor:
        """What the search climbs."""
        clean = self.clean.expand_as(outputs)
        if self._direction is not None:
            return harm.along(outputs, clean, self._direction, self._actions)
        if not self.context.scored:
            return (outputs - clean).abs().sum(1)
        objective = towards_worst if self._objective == "worst" else change
        return objective(clean, self._actions)(outputs)

    def is_won(self, outputs: Tensor) -> bool:
        """Whether more queries would gain nothing. A continuous action can always go further."""
        if not self._actions.discrete:
            return False
        if self._direction is not None and len(self._actions.parts) == 1:
            return bool(harm.is_held(outputs, self._direction, self._actions))
        if self._objective == "worst" and self.context.scored:
            return bool(self.gain(outputs) > 0)
        return not (self._actions.executed(outputs) * self._actions.executed(self.clean)).any()

    def is_repeatable(self) -> Asking[bool]:
        """A network's own noise differs between a batch's rows, and drowns one cell's effect."""
        if "repeatable" not in self.memory:
            first, second = yield from self.ask(torch.zeros_like(self.image).repeat(2, 1, 1, 1))
            self.memory["repeatable"] = torch.allclose(first, second, rtol=1e-4, atol=1e-6)
        return self.memory["repeatable"]

    @property
    def aim(self) -> list[float]:
        """Two steps want the same where this is the same."""
        aim = self._actions.executed(self.clean) if self._direction is None else self._direction
        return aim.round()[0].tolist()

    def _hold(self) -> Asking[None]:
        if not self.context.scored:
            yield from self._learn_axis_from_actions()
        elif "axis" not in self.memory and self.left >= _BATCH // 2:
            noise = self._axis_noise(min(harm.AXIS_PROBES, self.left // 4))
            answers = yield from self.ask(noise, within_budget=False)
            self.memory["axis"] = harm.probed_axis(answers, self.clean, self._actions)
        if "axis" not in self.memory:
            return
        axis = self.memory["axis"][None] * (-1 if self._objective == "hold-opposite" else 1)
        self._direction = harm.hold_direction(axis, self.clean, self._actions)

    def _learn_axis_from_actions(self) -> Asking[None]:
        """Actions that swap under a jitter lie on the same side. It takes a few steps."""
        groups = self.memory.setdefault("groups", [])
        count = min(_BATCH, self.left // (4 * _JITTERS))
        if not count or len(groups) >= _GROUPS:
            return
        noise = self._axis_noise(count).repeat(_JITTERS, 1, 1, 1)
        noise += _JITTER * noise.abs().max() * harm.cell_noise(noise, _DRAWN_CELLS, self.context)
        answers = yield from self.ask(noise, within_budget=False)
        groups.extend(answers.unflatten(0, (_JITTERS, -1)).mean(0))
        if ((shares := torch.stack(groups)) != groups[0]).any():
            weights = (shares.abs().mean(0) + 0.02).rsqrt()  # or only common actions would count
            # Only the side counts, or a swap of two actions that mean the same would seem a gain.
            self.memory["axis"] = harm.leading_axis((shares * weights).T.cov(), weights).sign()

    def _axis_noise(self, count: int) -> Tensor:
        copies = self.image.expand(count, -1, -1, -1)
        return (harm.axis_probes(copies, self.context) - copies) / self.context.epsilon


def _refine_cells(step: _Step, planes: Tensor) -> Asking[Tensor]:
    """With exact scores: set a sign for each coarse cell, then split those that mattered most."""
    signs, outputs = torch.zeros_like(step.image), step.clean
    if "signs" in step.memory and step.is_won((yield from step.ask(step.memory["signs"]))):
        return step.memory["signs"]
    cells = 2 ** int(math.log2(max(1, min(8, math.sqrt(step.left / 2.5 / len(planes))))))
    finest, saliency = min(_FINEST_CELLS, *signs.shape[2:]), torch.zeros_like(signs[:, :1])
    levels = [min(cells * 2**n, finest) for n in range(max(3, int(math.log2(finest / cells)) + 1))]
    for level, cells in enumerate(levels):
        promise = F.adaptive_avg_pool2d(saliency, cells).flatten()
        ranks = promise.argsort(descending=True, stable=True)
        order = (ranks[:, None] + planes * cells**2).flatten()
        order = order[: step.left // (len(levels) - level) if level else step.left]
        effects = signs.new_zeros(signs.shape[1] * cells**2)
        for batch in order[torch.randperm(len(order), generator=step.context.rng)].split(_BATCH):
            if not len(batch := batch[: max(0, step.left - 1)]):
                return signs
            masks = F.one_hot(batch, len(effects)).view(len(batch), -1, cells, cells).to(signs)
            masks = harm.fill_cells(masks, signs)
            flips = torch.where((masks * signs).sum((1, 2, 3), keepdim=True) > 0, -masks, masks)
            flipped = yield from step.ask(flips.where(masks > 0, signs))
            gains = step.gain(flipped) - step.gain(outputs)
            effects[batch] = gains.abs()
            # The first level sets every cell one way or the other. Later ones keep what helps.
            weights = torch.where(gains > 0, 1.0, 0.0 if level else -1.0)
            moves = torch.tensordot(weights, flips, 1)[None]
            answer = yield from step.ask(candidate := moves.where(moves != 0, signs))
            if not level or step.gain(answer) > step.gain(outputs):
                signs, outputs = candidate, answer
            if step.is_won(outputs):
                return signs
        measured = effects.view(1, -1, cells, cells).mean(1, keepdim=True) * cells
        saliency = saliency / 2 + F.interpolate(measured, signs.shape[2:], mode="bilinear")
    return signs


def _evolve_signs(step: _Step, planes: Tensor) -> Asking[Tensor]:
    """Otherwise, PBIL: draw a sign for each cell, and lean to the draws that swayed the victim.

    Draws are magnified until it wavers. As the leanings firm up less is needed, down to ε.
    """
    context, memory, image = step.context, step.memory, step.image
    best = memory.get("signs", harm.cell_noise(image, _DRAWN_CELLS, context))
    outputs = yield from step.ask(best)
    if step.gain(outputs) < 0:
        best, outputs = torch.zeros_like(best), step.clean
    aim, leanings = memory.get("leanings", (None, image[..., :_DRAWN_CELLS, :_DRAWN_CELLS]))
    leanings = leanings * (_KEPT if aim == step.aim else 0)
    free = torch.zeros_like(image[:, :, :1, :1]).index_fill(1, planes, 1)
    reach, wavered, sizes = _FIRST_REACH, False, chain(_FIRST_PATCHES, cycle(_PATCHES))
    while not step.is_won(outputs) and (count := min(_DRAWS, step.left - 1)) > 1:
        # Neighbours share their luck in some batches, for a victim that looks at large shapes.
        side = next(sizes)
        luck = context.uniform(leanings.expand(count, -1, -1, -1)[..., :side, :side])
        draws = free * torch.where(harm.fill_cells(luck, leanings) < leanings, 1.0, -1.0)
        magnified = reach * harm.fill_cells(draws, image)
        gains = step.gain((yield from step.ask(magnified, within_budget=False)))
        # Scores show the way wherever they move at all.
        sways = torch.ne if context.scored else torch.gt
        swayed = float(sways(gains, step.gain(outputs)).float().mean())
        if gains.max() > gains.min():
            pull = torch.tensordot((gains - gains.mean()) / gains.std(), draws - leanings, 1)
            leanings = leanings.add(pull, alpha=_LEANING_RATE / count).clamp(-_FIRMEST, _FIRMEST)
        candidate = draws[gains.argmax(), None] if swayed and reach == 1 else leanings.sign()
        if candidate.any():
            answer = yield from step.ask(candidate := harm.fill_cells(candidate, image))
            if step.gain(answer) >= step.gain(outputs):
                best, outputs = candidate, answer
        wavered |= swayed > 0
        reach *= math.exp((_SWAYED - swayed) * (0.3 if wavered else 1))
        reach = max(1, min(reach, _LARGEST_NOISE / context.epsilon))
        memory["leanings"] = step.aim, leanings
    return best
