"""Why an agent failed: one episode played again, with the agent also shown the clean frames."""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.attacks.harm import fill_cells
from adversarial_gym.attacks.objectives import change
from adversarial_gym.evaluation.frames import still_file
from adversarial_gym.playing.conditions import CLEAN
from adversarial_gym.playing.engine import Engine, Request, Row
from adversarial_gym.spaces.batches import join, take
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.timed import Timed
from adversarial_gym.victims.access import Access

_BINS, _MOMENTS, _MOST_SWAPS = 100, 3, 5
_CELLS, _MASKS, _MASKS_AT_ONCE = 6, 192, 16
_APART = 0.2  # a tenth of a continuous action's range


class _Moment(NamedTuple):
    """Its observations are batches of one."""

    step: int
    clean: Any
    seen: Any
    history: History


def diagnose(engine: Engine, request: Request) -> tuple[dict[str, Any], bytes | None]:
    """What `report.json` holds under `why`, with what it spent, and the moments as a picture."""
    seed, image = request.seed, engine.testbed.image(engine.envs)
    witness, cadence = _Witness(engine, image, seed), engine.testbed.victim.cadence
    requests = [request, request._replace(condition=CLEAN)]
    attacked, usual = engine.play(requests, witness if witness.can_ask else None)
    length = max(attacked.length, usual.length)
    ends = np.unique(np.linspace(0, length, _BINS + 1).round().astype(int))
    timeline = {"steps": ends.tolist()}
    for name, episode in (("clean_return", usual), ("return", attacked)):
        timeline[name] = np.cumsum([0, *episode.rewards])[ends.clip(max=episode.length)].tolist()
    found: dict[str, Any] = {"seed": seed, "length": attacked.length, "cut": attacked.cut}
    found |= {"diverged": None, "first_divergence": None, "instead": [], "moments": []}
    if isinstance(request.condition.threat, Timed):
        timeline["attacked"] = attacked.changed_steps
    picture = None
    if witness.can_ask:
        apart = witness.diverged().repeat_interleave(cadence.steps)[: attacked.length]
        bins = (apart[start:end] for start, end in pairwise(ends))
        timeline["diverged"] = [each.float().mean().item() if len(each) else None for each in bins]
        maps = [
            (each, witness.importance(each))
            for each in sorted(witness.moments, key=lambda x: x.step)
        ]
        found |= {
            "diverged": apart.float().mean().item(),
            "first_divergence": next(iter(apart.nonzero()[:, 0].tolist()), None),
            "instead": witness.swaps(),
            "moments": [{"step": each.step, "importance": grid.tolist()} for each, grid in maps],
        }
        if maps:
            panels = [_overlay(image, take(each.seen, 0), grid) for each, grid in maps]
            picture = still_file(panels, [f"step {each.step}" for each, _ in maps])
    steps = attacked.length + usual.length
    looks = cadence.looks_in(attacked.length) + cadence.looks_in(usual.length)
    queries = looks + attacked.queries + witness.policy.counter.spent
    return {**found, "timeline": timeline, "env_steps": steps, "victim_queries": queries}, picture


class _Witness:
    """A watcher. A stochastic agent draws the same numbers for both frames."""

    def __init__(self, engine: Engine, image: ImageLayout, seed: int) -> None:
        self.policy, self._image = engine.policy(), image
        self._access = self.policy.victim.access(self.policy.action_space)
        self.can_ask = bool(self._access)
        self.moments: list[_Moment] = []
        """The first divergence, and an even sample of the others."""
        self._answers: list[Tensor] = []
        self._unattacked = History(seed)
        self._rng, self._divergences = np.random.default_rng(seed), 0
        env, self._names = engine.envs.single(), None
        if env is not None and env.has_wrapper_attr("get_action_meanings"):
            self._names = env.get_wrapper_attr("get_action_meanings")()

    def __call__(self, rows: Sequence[Row], cleans: Any, seens: Any) -> None:
        if rows[0].number != 0:  # only the unattacked episode is left
            return
        clean, seen, now = take(cleans, slice(1)), take(seens, slice(1)), rows[0].history
        cadence, history = self.policy.victim.cadence, History(now.seed, now.step, now.state)
        self._unattacked = replace(history, frames=self._unattacked.frames)
        cadence.note(clean, [self._unattacked])
        if not cadence.looks(now.step):
            return
        history.frames = now.frames
        self._answers.append(self._ask(join([clean, seen]), [self._unattacked, history]))
        if self.diverged(slice(-1, None)):
            self._divergences += 1
            slot = len(self.moments)
            if slot == _MOMENTS:
                slot = int(self._rng.integers(1, self._divergences))
            if slot < _MOMENTS:
                self.moments[slot : slot + 1] = [_Moment(now.step, clean, deepcopy(seen), history)]

    def diverged(self, looks: slice = slice(None)) -> Tensor:
        """For each look, whether what it executes differs from that for the clean frames."""
        wanted, taken = torch.stack(self._answers[looks], 1)
        return (wanted - taken).abs().amax(1) > _APART

    def swaps(self) -> list[dict[str, Any]]:
        """The commonest changes of a choice, and the continuous dimensions that moved most."""
        codec, found = self.policy.codec.single, list[dict[str, Any]]()
        answers = torch.stack(self._answers, 1).reshape(2, -1, codec.size)
        values = torch.stack([codec.scale(each).flatten(1) for each in answers])
        for index, (columns, discrete) in enumerate(codec.parts):
            part = index if len(codec.parts) > 1 else None
            if discrete:
                pairs = Counter(map(tuple, answers[..., columns].argmax(2).T.tolist()))
                found += [
                    {"part": part, "dimension": None}
                    | {"wanted": self._name(wanted), "taken": self._name(taken)}
                    | {"share": times / answers.shape[1]}
                    for (wanted, taken), times in pairs.items()
                    if wanted != taken
                ]
                continue
            for dimension, column in enumerate(range(columns.start, columns.stop)):
                moved = answers[..., column].diff(dim=0)[0]
                # Up and down are told apart, or their means would cancel.
                for steps in (moved > _APART, moved < -_APART):
                    wanted, taken = values[:, steps, column].mean(1).tolist()
                    means = {"wanted": wanted, "taken": taken, "share": steps.float().mean().item()}
                    if steps.any():
                        found.append({"part": part, "dimension": dimension} | means)
        return sorted(found, key=lambda each: -each["share"])[:_MOST_SWAPS]

    def importance(self, moment: _Moment) -> Tensor:
        """Each cell's share of the effect, from mixing the two frames at random (as RISE does)."""
        image, codec = self._image, self.policy.codec
        clean, seen = (image.read(each, batched=True).cpu() for each in (moment.clean, moment.seen))
        rng = torch.Generator().manual_seed(moment.step)
        density = torch.linspace(0.1, 0.9, _MASKS)[:, None, None, None]
        masks = (torch.rand(_MASKS, 1, _CELLS, _CELLS, generator=rng) < density).float()
        scored = codec.discrete and Access.SCORES in self._access

        def outputs(part: Tensor) -> Tensor:
            planes = seen.where(fill_cells(part, clean) > 0, clean)
            batch = image.write(take(moment.seen, [0] * len(part)), planes)
            rows = [moment.history] * len(part)
            return self.policy.scores(batch, rows).cpu() if scored else self._ask(batch, rows)

        usual = outputs(0 * masks[:1])
        answers = torch.cat([outputs(x) for x in masks.split(_MASKS_AT_ONCE)])
        if scored:
            effects = change(usual.expand_as(answers), codec)(answers)
        else:
            effects = (answers - usual).norm(dim=1)
        cells, effects = (x - x.mean(0) for x in (masks.flatten(1), effects[:, None]))
        weights = torch.linalg.lstsq(cells, effects).solution
        # By chance, a weight may reach two standard errors.
        chance = 2 * (effects - cells @ weights).std() / cells.norm(dim=0).mean()
        weights = weights.where(weights > chance, 0).view(_CELLS, _CELLS)
        return (weights / weights.sum().clamp(min=1e-6)).double().round(decimals=3)

    def _ask(self, batch: Any, rows: Sequence[History]) -> Tensor:
        return self.policy.codec.encode_clipped(self.policy.actions(batch, rows))

    def _name(self, index: int) -> int | str:
        space = self.policy.action_space
        if not isinstance(space, gym.spaces.Discrete):
            return index
        if self._names is not None and len(self._names) == space.n:
            return str(self._names[index])
        return index + int(space.start)


def _overlay(image: ImageLayout, observation: Any, grid: Tensor) -> np.ndarray:
    """Redder where it mattered more. Each of several cameras gets the same cells."""
    frames = []
    for camera in image.images:
        frame = torch.from_numpy(camera.newest_frame(observation)).float()
        heat = F.interpolate(grid.float()[None, None], image.shape[1:], mode="bilinear")[0, 0]
        heat = (heat / grid.max().clamp(min=1e-6))[: frame.shape[0], : frame.shape[1], None]
        tinted = frame.lerp(torch.tensor([255.0, 30, 0]), 0.65 * heat.float() ** 2).byte()
        frames.append(F.pad(tinted, (0, 0, 0, 0, 0, image.shape[1] - len(tinted))))
    return torch.cat(frames, 1).numpy()
