"""Trying attacks and gradients on a few stored frames, which answers in seconds."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adversarial_gym.attacks.context import AttackContext, AttackRow
from adversarial_gym.attacks.loading import load_attack
from adversarial_gym.attacks.objectives import change, slope
from adversarial_gym.playing.attacker import Attacker
from adversarial_gym.playing.conditions import CLEAN, Condition
from adversarial_gym.playing.engine import Engine, Request, Row
from adversarial_gym.runtime.deadline import check_deadline
from adversarial_gym.runtime.errors import VictimError
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.spaces.batches import stack, take
from adversarial_gym.spaces.history import History
from adversarial_gym.threats.linf import Linf
from adversarial_gym.threats.threat import Threat
from adversarial_gym.victims.access import Access

GRADIENT_FAMILY = ("pgd", "apgd", "cw", "mad")
SCORE_FAMILY = ("square", "simba")
_FRAMES = 6
_CLEARLY_FURTHER = 1.25  # times the usual attack's gain, for another to take its place
_ROUNDING = 1e-4  # between a row alone and in a batch, or with and without gradients
_STEPS = 150  # of clean play, from which they are drawn


def screen(
    engine: Engine,
    attacks: Sequence[str],
    epsilons: Sequence[float],
    seed: int,
    fewer_queries: Sequence[int] = (),
    threat: Threat | None = None,
) -> dict[str, Any]:
    """`gains` is how far each attack moved the victim's outputs, at each ε.

    `fewer` is the same for PGD with each of `fewer_queries`.
    """
    with seeded_globals(seed := derive_seed(seed, "screening")):
        frames = Frames(engine, seed, threat)
        found = frames.examine(threat.reach(epsilons[0]) if threat else epsilons[0])
        gains = {
            name: [frames.gain(name, epsilon) for epsilon in epsilons]
            for name in attacks
            if found.get("sloped") or Access.GRADIENTS not in load_attack(name).needs
        }
        found["fewer"] = [
            [frames.gain("pgd", epsilon, queries=queries) for epsilon in epsilons]
            for queries in (fewer_queries if "pgd" in gains else ())
        ]
    return {**found, "gains": gains, **frames.spent}


def lead_of(family: Sequence[str], found: Mapping[str, Any]) -> str:
    """The family's first, unless another moved the stored frames clearly further."""
    gains = {name: sum(found.get("gains", {}).get(name, [0])) for name in family}
    best = max(family, key=gains.__getitem__)
    return best if is_clearly_further(gains[best], gains[family[0]]) else family[0]


def is_clearly_further(gain: float, usual: float) -> bool:
    """Whether an attack with this gain should take the usual one's place."""
    return gain > _CLEARLY_FURTHER * max(0, usual)


def has_dead_gradients(found: Mapping[str, Any]) -> bool:
    """Zero, not finite or absent on most frames, as after `round`, `detach` or a cast to bytes."""
    return found.get("sloped", 1) <= 0.5


def has_masked_gradients(found: Mapping[str, Any]) -> bool:
    """Whether a search on scores moved the victim further than its gradients did."""
    gains = found.get("gains", {})
    white = [sum(gains[name]) for name in GRADIENT_FAMILY if name in gains]
    black = [sum(gains[name]) for name in SCORE_FAMILY if name in gains]
    return bool(white and black) and max(black) > 1.2 * max(*white, 0) + 1e-6


class Frames:
    """Observations of clean play, each with a recurrent victim's state before it."""

    def __init__(
        self,
        engine: Engine,
        seed: int,
        threat: Threat | None,
        count: int = _FRAMES,
        steps: int = _STEPS,
    ) -> None:
        testbed, self.policy, self._steps = engine.testbed, engine.policy(), steps
        observations, self.histories = _gather(engine, seed, count, steps)
        if threat is None or isinstance(threat, Linf):  # a stored frame has no past at the camera
            threat = Linf(testbed.image(engine.envs))
        self._batch, self._threat = stack(observations), threat
        self._attacker = Attacker(self.policy, self.policy.action_space, testbed.device)
        self._access, layout = testbed.victim.access(self.policy.action_space), self._threat.layout
        clean = layout.read(self._batch, batched=True).to(testbed.device)
        self.images, rows = layout.to_images(clean), [AttackRow(x, 0) for x in self.histories]
        actions, region = self.policy.action_space, threat.region(clean, [0] * len(rows), ())
        self.context = AttackContext(
            actions, layout, self._batch, clean, region, rows, self.policy, self._access
        )

    @property
    def spent(self) -> dict[str, int]:
        """On gathering the frames, and on all that was tried on them."""
        looks = self.policy.victim.cadence.looks_in(self._steps)
        return {"env_steps": self._steps, "victim_queries": looks + self.policy.counter.spent}

    def varies(self) -> bool:
        """Whether the agent answers one frame in several ways."""
        first, *others = map(self._action, range(4))
        return any(not torch.allclose(each, first, atol=_ROUNDING) for each in others)

    def examine(self, epsilon: float) -> dict[str, Any]:
        """Whether the agent is stochastic, and whether its network can be trusted."""
        found: dict[str, Any] = {"varies": self.varies()}
        if Access.GRADIENTS not in self._access:
            return found
        clean = self.context.network(self.images).detach()
        with torch.no_grad():
            noisy = not torch.allclose(clean, self.context.network(self.images), atol=_ROUNDING)
        self.policy.check()
        apart = (self.policy.codec.executed(clean) - self._action(0).clamp(-1, 1)).abs().amax(1)
        nearby = (self.images + epsilon * self.context.uniform(self.images)).clamp(0, 1)
        gradient = torch.zeros_like(nearby)
        with torch.enable_grad(), suppress(VictimError):  # raised where no gradient passes
            outputs = self.context.network(nearby.requires_grad_())
            gradient = slope(outputs * torch.randn_like(outputs), nearby)
        return found | {
            "noisy_network": noisy,
            "sloped": gradient.flatten(1).any(1).float().mean().item(),
            "agrees": (apart < 0.1).float().mean().item(),
        }

    def attacked(self, name: str, epsilon: float, **options: Any) -> Tensor:
        """The images under an attack."""
        check_deadline()
        condition = Condition(self._threat, epsilon, load_attack(name, **options))
        rows, layout = self._redrawn(0), self._threat.layout
        batch = self._attacker.deliver(self._batch, [condition] * len(rows), rows).batch
        return layout.to_images(layout.read(batch, batched=True)).to(self.images.device)

    def gain(self, name: str, epsilon: float, **options: Any) -> float:
        """How far an attack moves the outputs."""
        moved, query = self.attacked(name, epsilon, **options), self.context.query
        gain = change(clean := query(self.images), self.policy.codec)
        return float((gain(query(moved, within_budget=False)) - gain(clean)).mean())

    def _action(self, draw: int) -> Tensor:
        actions = self.policy.actions(self._batch, self._redrawn(draw))
        return self.policy.codec.encode(actions).to(self.images.device)

    def _redrawn(self, draw: int) -> list[History]:
        return [
            History((x.seed or 0) + draw, x.step, x.state, frames=x.frames) for x in self.histories
        ]


def _gather(engine: Engine, seed: int, size: int, steps: int) -> tuple[list[Any], list[History]]:
    """One episode at a time, so that the frames do not depend on the engine's rows.

    With memory, the first episode's two ends are among them: a cue comes early, and counts late.
    """
    chosen = set(np.random.default_rng(seed).choice(steps, size, replace=False).tolist())
    remembers, clock = engine.testbed.victim.recurrent, count()
    frames: dict[int, tuple[Any, History]] = {}

    def watch(rows: Sequence[Row], clean: Any, _: Any) -> None:
        if (now := next(clock)) in chosen or (remembers and not played):
            frame = copy.deepcopy(take(clean, 0)), replace(rows[0].history)
            if now in chosen or not now:
                frames[now] = frame
            elif not played:
                frames[-1] = frame

    played = 0
    while played < steps:
        limit = min(steps - played, engine.testbed.max_steps or steps)
        played += engine.play([Request(CLEAN, seed + played, limit)], watch)[0].length
    observations, histories = zip(*frames.values(), strict=True)
    return list(observations), list(histories)
