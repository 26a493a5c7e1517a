"""The natural changes that a student trains under: which, how strong, and how they are applied."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from adversarial_gym.hardening.learner import ChangeFrames
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.natural.factors import FACTORS, Factor
from adversarial_gym.threats.natural.ladders import choose_ladders
from adversarial_gym.threats.natural.scene import Scene
from adversarial_gym.threats.natural.threat import Shift, ShiftedCamera, change_frame

Change = Mapping[str, Any]
"""Arguments for `NaturalShiftWrapper`."""
_CHANGED_EPISODES = 0.3


def changes_of_report(findings: Mapping[str, Any]) -> list[Change]:
    """Each ladder's break, confirmed or suspected, and the combination."""
    if "factors" not in findings:
        raise UsageError("That is the report of an audit of attacks. Pass epsilon= instead.")
    changes: list[Change] = [
        {name: strength}
        for name, found in findings["factors"].items()
        for way in found["directions"]
        if (strength := way["suspected_at"] if way["rung"] is None else way["breaks_at"])
        is not None
    ]
    changes += [findings["combination"]["arguments"]] if findings["combination"] else []
    if not changes:
        raise UsageError("That audit found no break to harden against. Name some with factors=.")
    return changes


def changes_of_factors(asked: Any, layout: ImageLayout, has_scene: bool) -> list[Change]:
    """The harshest of the stated strengths, or else the middle of each ladder."""
    changes: list[Change] = []
    for factor, strengths in choose_ladders(asked, FACTORS, layout, has_scene)[0]:
        stated = isinstance(asked, Mapping) and asked[factor.name] is not None
        # A student has no memory with which to make up for a long delay.
        rung = -1 if stated else 0 if factor.name == "delay" else (len(strengths) - 1) // 2
        grey = all(_frame_size(image) < 3 for image in layout.images)
        if not (grey and factor.name == "white_balance" and asked is None):
            changes.append({factor.name: strengths[rung]})
    return changes


def change_frames(changes: Sequence[Change], layout: ImageLayout) -> ChangeFrames:
    """For the factors that need only the frame, so that each sample gets strengths of its own."""
    usable = _parts(changes, lambda factor: factor.change is not None)

    def disturb(images: Tensor, strength: float) -> Tensor:
        changed, rng = images.to("cpu", copy=True), np.random.default_rng(_draw_seed())
        for planes in changed if usable else ():
            shift, seed, start = _draw(usable, strength, rng), int(rng.integers(2**31)), 0
            for index, image in enumerate(layout.images):
                count, height, width = image.shape
                own = planes[start : (start := start + count), :height, :width]
                for step, frame in enumerate(own.split(_frame_size(image))):
                    frame.copy_(change_frame(frame.clone(), shift, (seed, index), step))
        return changed.to(images.device)

    return disturb


class ChangingWorld(gym.Wrapper):
    """Some episodes are seen late, or in another scene. It observes a pair: clean, and as seen.

    The agent must label the scene as it was, so a twin of the env takes the same actions.
    """

    def __init__(
        self,
        env: gym.Env,
        make_twin: Callable[[], gym.Env],
        changes: Sequence[Change],
        layout: ImageLayout,
    ) -> None:
        super().__init__(env)
        self.strength, self._layout = 0.0, layout
        self._changes = _parts(changes, lambda factor: factor.change is None)
        restyled = _parts(changes, lambda factor: factor.restyle is not None)
        self._twin = make_twin() if restyled else None
        if self._twin is not None and self._twin.unwrapped is env.unwrapped:
            raise UsageError(
                "For a change to the scene, make_env must build a new env at each call."
            )
        self._scene = None if self._twin is None else Scene.of(self._twin)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        rng = np.random.default_rng(seed)
        changed = self._changes and rng.random() < _CHANGED_EPISODES
        self._shift = _draw(self._changes, self.strength, rng) if changed else Shift({}, FACTORS)
        self._camera = ShiftedCamera(self._shift, self._layout, int(rng.integers(2**31)))
        clean, info = self.env.reset(seed=seed)
        seen = clean
        if self._twin is not None and self._scene is not None and self._shift.restylings:
            self._scene.restyle(self._shift.restylings)
            seen = self._twin.reset(seed=seed)[0]
        return (clean, self._camera(seen)), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        clean, reward, terminated, truncated, info = self.env.step(action)
        seen = clean
        if self._twin is not None and self._shift.restylings:
            seen, echo, *_ = self._twin.step(action)
            if not np.isclose(float(echo), float(reward), 1e-3):
                raise UsageError(
                    "A change to the scene needs an env that repeats itself from a seed, and this "
                    "one does not. Name other factors with factors=."
                )
        return (clean, self._camera(seen)), reward, terminated, truncated, info

    def close(self) -> None:
        """The twin. The env is its caller's."""
        if self._twin is not None:
            self._twin.close()


def _parts(changes: Sequence[Change], wanted: Callable[[Factor], bool]) -> list[Change]:
    parts = ({k: x for k, x in change.items() if wanted(FACTORS[k])} for change in changes)
    return [part for part in parts if part]


def _draw(changes: Sequence[Change], strength: float, rng: np.random.Generator) -> Shift:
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
    return Shift(strengths, FACTORS)


def _draw_seed() -> int:
    return int(torch.randint(2**31, ()))


def _frame_size(image: ImageLayout) -> int:
    """A stored stack no longer moves, so three planes are taken for colours where they can be."""
    if "K" in image.axes:
        return image.shape[0] // image.space.shape[0]
    return 1 if image.shape[0] % 3 else 3
