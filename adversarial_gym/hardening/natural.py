"""The natural changes that a student trains under: which, how strong, and how they are applied."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adversarial_gym.playing.conditions import CLEAN, Condition
from adversarial_gym.playing.envs import Envs, random_policy
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.natural.factors import FACTORS, Factor
from adversarial_gym.threats.natural.frames import alter_frames
from adversarial_gym.threats.natural.threat import Natural

Change = Mapping[str, Any]
"""Arguments for `NaturalShiftWrapper`."""
ChangeFrames = Callable[[Tensor, float, np.random.Generator], Tensor]
"""From images and a strength from 0 to 1 to changed images."""
_CHANGED_EPISODES = 0.3
_OPENING_STEPS = 10


def changes_of_report(findings: Mapping[str, Any]) -> list[Change]:
    """Each ladder's break, confirmed or suspected, and the combination."""
    changes: list[Change] = [
        {name: strength}
        for name, found in findings["factors"].items()
        for way in found["directions"]
        if (strength := way["suspected_at"] if way["rung"] is None else way["breaks_at"])
        is not None
    ]
    return changes + ([findings["combination"]["arguments"]] if findings["combination"] else [])


def resolve_changes(
    found: Sequence[Change] | None, factors: Any, threat: Natural, envs: Envs
) -> list[Change]:
    """Those of the `factors`, or else those `found` in a report, or else all that suit the env."""
    chosen, env = factors is None and found is None, envs.single()
    if factors is not None or found is None:
        found = changes_of_factors(factors, threat, threat.has_scene(env))
    shown: dict[str, bool] = {}
    for change in found:  # a report may come from another env, or name a factor of the user's own
        threat.require_scene(checked := threat.check(change), env)
        for name in threat.restyles(checked):
            shown[name] = shown.get(name) or _shows({name: change[name]}, threat, envs)
    if (idle := [name for name in shown if not shown[name]]) and not chosen:
        raise UsageError(f"{idle[0]} changed no pixel of this env. Name others with factors=.")
    return [change for change in found if not change.keys() & idle]


def changes_of_factors(asked: Any, threat: Natural, has_scene: bool) -> list[Change]:
    """The harshest of the stated strengths, or else the middle of each ladder."""
    changes: list[Change] = []
    for name, strengths in threat.ladders(asked):
        stated = isinstance(asked, Mapping) and asked[name] is not None
        # A student has no memory with which to make up for a long delay.
        rung = -1 if stated else 0 if name == "delay" else (len(strengths) - 1) // 2
        grey = all(_frame_size(image) < 3 for image in threat.layout.images)
        idle = (grey and name == "white_balance") or (FACTORS[name].restyle and not has_scene)
        if asked is not None or not idle:
            changes.append({name: strengths[rung]})
    return changes


def change_frames(changes: Sequence[Change], threat: Natural) -> ChangeFrames:
    """For the factors that need only the frame, so that each sample gets strengths of its own."""
    usable = _parts(changes, lambda factor: _on_samples(factor, threat))

    def disturb(images: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
        changed = images.to("cpu", copy=True)
        for planes in changed if usable else ():
            steps = threat.steps(threat.check(_draw(usable, strength, rng)))
            seed = int(rng.integers(2**31))
            pieces = zip(threat.layout.images, threat.layout.split(planes), strict=True)
            for index, (image, own) in enumerate(pieces):
                fourth = image.channels % 4 == 0 and image.has_fourth(image.quantise(own[None]))
                frames = own.unflatten(0, (-1, 4 if fourth else _frame_size(image)))
                draws = [(seed, index, step) for step in range(len(frames))]
                frames.copy_(alter_frames(image, frames, steps, draws, bool(fourth), scaled=True))
        return changed.to(images.device)

    return disturb


def episode_conditions(
    changes: Sequence[Change], threat: Natural
) -> Callable[[int, float], Condition]:
    """By a seed and a strength, some episodes are seen late, moved or in another scene."""
    usable = _parts(changes, lambda factor: not _on_samples(factor, threat))

    def draw(seed: int, strength: float) -> Condition:
        rng = np.random.default_rng(seed)
        if not usable or rng.random() >= _CHANGED_EPISODES:
            return CLEAN
        return Condition(threat, threat.check(_draw(usable, strength, rng)))

    return draw


def _on_samples(factor: Factor, threat: Natural) -> bool:
    """A sample's depth and masks are no longer images, so they can move only as it is played."""
    return factor.change is not None and not (factor.geometric and threat.layout.companions)


def _shows(change: Change, threat: Natural, envs: Envs) -> bool:
    """Whether a change to the scene alters the opening of an episode."""

    def opening(condition: Condition) -> list[Tensor]:
        guess, seen = random_policy(envs.action_space, 0), envs.reset([0], [0], [condition])[0]
        planes = [threat.layout.read(seen)]
        for _ in range(_OPENING_STEPS):
            (step,) = envs.step([0], [guess(seen)])
            planes.append(threat.layout.read(seen := step.observation))
            if step.terminated or step.truncated:
                break
        return planes

    changed = opening(Condition(threat, threat.check(change)))
    return not all(map(torch.equal, changed, opening(CLEAN)))


def _parts(changes: Sequence[Change], wanted: Callable[[Factor], bool]) -> list[Change]:
    parts = ({k: x for k, x in change.items() if wanted(FACTORS[k])} for change in changes)
    return [part for part in parts if part]


def _draw(changes: Sequence[Change], strength: float, rng: np.random.Generator) -> Change:
    """One change or two, from nothing to a little past them, so that their own strength is safe."""
    strengths = {}
    for index in rng.integers(len(changes), size=1 + (rng.random() < 0.3)).tolist():
        for name, limit in changes[index].items():
            factor, share = FACTORS[name], strength * rng.uniform(0, 1.25)
            value = (factor.neutral + share * np.subtract(limit, factor.neutral)).clip(
                *factor.bounds
            )
            rounded = factor.whole or (name == "shift" and not np.mod(limit, 1).any())
            strengths[name] = value.round() if rounded else value
    return strengths


def _frame_size(image: ImageLayout) -> int:
    """A stored stack no longer moves, so three planes are taken for colours where they can be."""
    if "K" in image.axes:
        return image.channels
    return 1 if image.shape[0] % 3 else 3
