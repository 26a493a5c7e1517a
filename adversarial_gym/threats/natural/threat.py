"""Natural changes as a threat. Each frame is changed once, as it enters a stack."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.spaces.planes import ImageEntry
from adversarial_gym.threats.natural import ladders
from adversarial_gym.threats.natural.factors import find_factor, showing
from adversarial_gym.threats.natural.feed import Feed
from adversarial_gym.threats.natural.frames import Steps, alter_frames
from adversarial_gym.threats.natural.pictures import Pictures, read_pictures
from adversarial_gym.threats.natural.restyling import Restyling
from adversarial_gym.threats.natural.scene import Scene
from adversarial_gym.threats.threat import Ladder, Region, Threat

Change = tuple[tuple[str, Any], ...]
"""Factors and their strengths, without the neutral ones, in the order that light meets them."""


class Natural(Threat):
    """Nobody chooses the pixels, so a region holds one image. A strength is a `Change`."""

    summary = "each frame of {images} changes once, at the camera"
    chosen = False

    def __init__(self, layout: ImageLayout, scene: Any = None, pictures: Pictures = None) -> None:
        super().__init__(layout)
        self.scene = scene
        """The user's `scene=`."""
        self.factors = showing(read_pictures(pictures))
        """A copy, which takes a user's own factors along to other processes."""

    def check(self, strength: Any) -> Change:
        given = {k: find_factor(k, self.factors).check(x) for k, x in dict(strength).items()}
        return tuple(
            (name, given[name])
            for name, factor in self.factors.items()
            if given.get(name, factor.neutral) != factor.neutral
        )

    def ladders(self, stated: Any = None) -> list[Ladder]:
        return ladders.choose_ladders(stated, self.factors, self.layout)

    def restyles(self, change: Change) -> list[str]:
        """Its factors that change the scene."""
        return [name for name, _ in change if self.factors[name].restyle]

    def has_scene(self, env: Any) -> bool:
        """Whether the scene factors apply to an env. `None` has none."""
        return Scene.of(env, self.scene) is not None

    def require_scene(self, change: Change, env: Any) -> None:
        """Refuse a change to the scene of an env that has none."""
        self.restyling(change, env)

    def restyling(self, change: Change, env: Any) -> Restyling | None:
        """Its part that changes the env's scene, if it has one."""
        if not (names := self.restyles(change)):
            return None
        if (scene := Scene.of(env, self.scene)) is None:
            advice = (
                "Pass scene=, or wrap each env if they run in other processes."
                if env is not None
                else "Use single Gymnasium envs, or wrap each in NaturalShiftWrapper."
            )
            raise UsageError(
                f"{names[0]} changes the scene, and no MuJoCo model was found in the env. {advice}"
            )
        return Restyling(scene, {k: (self.factors[k].restyle, dict(change)[k]) for k in names})

    def prepare(self, env: gym.Env, strength: Change) -> Callable[[], None] | None:
        if (restyling := self.restyling(strength, env)) is None:
            return None
        restyling.unseen = []  # a mild rung may show nothing, so each factor is judged beforehand
        return restyling.attach(env)

    def region(self, clean: Tensor, strengths: Sequence[Change], rows: Sequence[History]) -> Region:
        layout, shown = self.layout, clean.clone()
        images = zip(layout.images, layout.split(clean), layout.split(shown), strict=True)
        for index, (image, now, target) in enumerate(images):
            delivered = (history.delivered for history in rows)
            before = [None if x is None else layout.split(x)[index] for x in delivered]
            self._advance(image, now, before, target, strengths, rows)
        return Region(shown, shown)

    def accompany(
        self, batch: Any, at: Sequence[int], strengths: Sequence[Change], rows: Sequence[History]
    ) -> Any:
        if not any(map(self.moves, strengths)):
            return batch
        kept = [history.notes.setdefault("companions", {}) for history in rows]
        for image in self.layout.companions:
            planes = image.read_bits(batch)
            now = planes[list(at)]
            shown, before = now.clone(), [each.get(image.path) for each in kept]
            self._advance(image, now, before, shown, strengths, rows)
            for each, own in zip(kept, shown, strict=True):
                each[image.path] = own
            planes[list(at)] = shown
            batch = image.write_bits(batch, planes)
        return batch

    def as_last_shown(self, batch: Any, rows: Mapping[int, History]) -> Any:
        """The batch, with the companions of some rows as `accompany` last left them."""
        for image in self.layout.companions:
            planes = image.read_bits(batch)
            for row, history in rows.items():
                planes[row] = history.notes.get("companions", {}).get(image.path, planes[row])
            batch = image.write_bits(batch, planes)
        return batch

    def moves(self, change: Change) -> bool:
        """Whether it moves frames in space or in time, and so depth and masks with them."""
        factors = (self.factors[name] for name, _ in change)
        return any(each.geometric or not (each.change or each.restyle) for each in factors)

    def steps(self, change: Change) -> Steps:
        """Its factors that need nothing but the frame."""
        return [(self.factors[name], x) for name, x in change if self.factors[name].change]

    @staticmethod
    def describe(strength: Any) -> str:
        return ladders.describe(dict(strength))

    def _advance(
        self,
        image: ImageEntry,
        now: Tensor,
        before: Sequence[Tensor | None],
        target: Tensor,
        strengths: Sequence[Change],
        rows: Sequence[History],
    ) -> None:
        """Write what each row is shown of one image into `target`, which begins as `now`."""
        images, exposures = list[ImageEntry](self.layout.images), defaultdict(list)
        camera = images.index(image.camera) if image.camera in images else 0
        for row, (change, history) in enumerate(zip(strengths, rows, strict=True)):
            feeds = history.notes.setdefault("feeds", {})
            if image.path not in feeds:
                feeds[image.path] = Feed(image, dict(change), history.key("camera"))
            feed = feeds[image.path]
            for frame in feed.advance(now[row], before[row], target[row]):
                draws = feed.seed, camera, history.step
                exposures[change, len(frame), feed.has_fourth].append((frame, draws))
        for (change, _, fourth), found in exposures.items():
            if steps := self.steps(change):
                frames, draws = zip(*found, strict=True)
                changed = alter_frames(image, torch.stack(frames).cpu(), steps, draws, fourth)
                for frame, values in zip(frames, changed, strict=True):
                    frame.copy_(values)
