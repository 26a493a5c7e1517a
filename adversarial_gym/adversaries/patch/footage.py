"""Clips of unattacked play, which the agent can be shown again with a patch on them."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adversarial_gym.playing.engine import Engine, Row
from adversarial_gym.runtime.deadline import check_deadline
from adversarial_gym.runtime.devices import to_device
from adversarial_gym.spaces.batches import join, stack, take, to_tensors
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.image_search import path_name
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.spaces.stacks import frame_size_in
from adversarial_gym.threats.patch import Surface
from adversarial_gym.victims.access import Access

_STORED_VALUES = 2**25  # of all the clips' images
_FEWEST_CLIPS, _MOST_CLIPS = 8, 128
_REMEMBERED_STEPS = 32  # in a clip, for an agent with memory
_FOLLOWED_STEPS = 32  # that tell how frames are stacked
_VALUES_AT_ONCE = 2**20  # more leave a CPU's cache
_MOST_AT_ONCE = 1024
_BLENDS, _HALVINGS = 16, 6  # pairs of frames, and the distances from their boundary

Paste = Callable[[Tensor, slice], Tensor]
"""From the images of some of the rows that are asked about, to the same with their patches."""


class _Clip(NamedTuple):
    history: History
    observations: list[Any]


class Recorder:
    """A watcher of unattacked episodes. Which clips it keeps does not depend on the rows."""

    def __init__(self, engine: Engine, layout: ImageLayout) -> None:
        self.layout, self.victim = layout, engine.testbed.victim
        self.lead = (self.victim.cadence.frames or 1) - 1
        """The observations before a clip's first look, for an agent that reads several."""
        self.span = self.lead + (_REMEMBERED_STEPS if self.victim.recurrent else 1)
        steps = self.victim.cadence.steps
        self._every = steps * math.ceil((self.span - self.lead) / steps)
        fitting = _STORED_VALUES // (self.span * layout.space.low.size)
        self._capacity = min(_MOST_CLIPS, max(_FEWEST_CLIPS, fitting))
        self.clips: dict[float, _Clip] = {}
        self._followed: History | None = None
        self._opening: list[Tensor] = []

    def __call__(self, rows: Sequence[Row], clean: Any, _: Any) -> None:
        for index, row in enumerate(rows):
            now, seen = row.history, deepcopy(take(clean, index))
            for clip in row.history.memory.setdefault("clips", []):
                if len(clip.observations) < self.span:
                    clip.observations.append(seen)
            if now.step % self._every == 0:
                self._open_clip(now, seen)
            self._followed = self._followed or now
            if now is self._followed and len(self._opening) < _FOLLOWED_STEPS:
                planes = self.layout.read(seen)[0]
                if not now.step or not planes.equal(self._opening[-1]):
                    self._opening.append(planes)

    def surfaces(self) -> list[Surface]:
        """Each camera, or else all that the user named as one."""
        surfaces, example = [], next(iter(self.clips.values())).observations[0]
        by_image = zip(*map(self.layout.split, self._opening), strict=True)
        for image, opening in zip(self.layout.images, by_image, strict=True):
            colours = 1 if frame_size_in(image, opening) % 3 else 3
            period = 4 if image.has_fourth(image.read(example)) else colours
            surfaces.append(Surface((path_name(image.path),), *image.shape[1:], period))
        if self.layout.by_default:
            return surfaces
        cameras, heights, widths, periods = zip(*surfaces, strict=True)
        period = periods[0] if len(set(periods)) == 1 else 1
        return [Surface(sum(cameras, ()), min(heights), min(widths), period)]

    def _open_clip(self, now: History, seen: Any) -> None:
        # A cue that is remembered comes early.
        rank = now.key("clip") / (100 if self.victim.recurrent and not now.step else 1)
        if len(self.clips) == self._capacity and rank > max(self.clips):
            return
        steps = range(now.step - self.lead, now.step)
        earlier = [now.frames.get(max(step, 0), seen) for step in steps]
        self.clips[rank] = _Clip(History(now.seed, steps.start, now.state), [*earlier, seen])
        if self.victim.recurrent:
            now.memory["clips"].append(self.clips[rank])
        if len(self.clips) > self._capacity:
            del self.clips[max(self.clips)]


class Footage:
    """The agent's *outputs* for clips are `(clips, looks, A)`, as attacks have them."""

    def __init__(self, engine: Engine, recorder: Recorder) -> None:
        self.policy, self.layout, self._lead = engine.policy(), recorder.layout, recorder.lead
        self.codec, self._device = self.policy.codec, engine.testbed.device
        access = self.policy.victim.access(self.policy.action_space)
        self._is_scored = Access.SCORES in access and not self.codec.continuous
        clips = [clip for _, clip in sorted(recorder.clips.items())]
        self._histories = [clip.history for clip in clips]
        self._batches = [  # a clip that its episode cuts short stands still
            stack([clip.observations[min(step, len(clip.observations) - 1)] for clip in clips])
            for step in range(max(len(clip.observations) for clip in clips))
        ]
        self._planes = [self.layout.read(x, batched=True).to(self._device) for x in self._batches]
        self.usual = self.outputs(torch.arange(len(clips)))
        self.real = len(clips)
        """The clips that were played. Any after them are blends."""
        self.cost = self.policy.counter.spent / len(clips)
        """The queries of one clip."""
        if not (self._is_scored or self.codec.continuous or len(self._batches) > 1):
            self._add_close_calls()

    def __len__(self) -> int:
        return len(self._histories)

    def spread(self, count: int) -> Tensor:
        """Up to so many clips. If there are blends, most are those, at each distance."""
        first = max(0, self.real - _BLENDS) if len(self) > self.real else 0
        return torch.linspace(first, len(self) - 1, min(count, len(self) - first)).long()

    def outputs(self, clips: Tensor, paste: Paste | None = None) -> Tensor:
        """From actions, or from scores where the agent gives them."""
        parts = [self._replay(clips, rows, paste, self._ask) for rows in self.batches(len(clips))]
        return torch.cat(parts)

    def network(self, clips: Tensor, rows: slice, paste: Paste) -> Tensor:
        """Of some rows, with gradients to the newest images of each look."""
        return self._replay(clips, rows, paste, self._differentiate)

    def images(self, clips: Tensor) -> Tensor:
        """At their first look."""
        return self.layout.to_images(self._planes[self._lead][clips.tolist()])

    def batches(self, count: int) -> list[slice]:
        """The rows that are asked about together."""
        size = min(_MOST_AT_ONCE, max(1, _VALUES_AT_ONCE // self.layout.space.low.size))
        return [slice(first, first + size) for first in range(0, count, size)]

    def _replay(
        self, clips: Tensor, rows: slice, paste: Paste | None, ask: Callable[..., Tensor]
    ) -> Tensor:
        check_deadline()
        chosen, cadence, outputs = clips[rows].tolist(), self.policy.victim.cadence, []
        starts = [self._histories[clip] for clip in chosen]
        histories = [History(each.seed, each.step, each.state) for each in starts]
        for index, (batch, planes) in enumerate(zip(self._batches, self._planes, strict=True)):
            if cadence.reads(step := histories[0].step):
                images = self.layout.to_images(planes := planes[chosen])
                images = images if paste is None else paste(images, rows)
                shown = self.layout.write(take(batch, chosen), self._as_planes(images, planes))
                cadence.note(shown, histories)
                if index >= self._lead and cadence.looks(step):
                    outputs.append(ask(shown, images, histories).cpu())
            for history in histories:
                history.step += 1
        return torch.stack(outputs, 1)

    def _as_planes(self, images: Tensor, clean: Tensor) -> Tensor:
        planes = self.layout.quantise(images.detach())
        spared = self.layout.spared(clean) if clean.is_floating_point() else None
        return planes if spared is None else clean.where(spared, planes)

    def _ask(self, shown: Any, _: Tensor, histories: Sequence[History]) -> Tensor:
        if not self._is_scored:
            return self.codec.encode(self.policy.decide(shown, histories))
        return self._moving_on(self.policy.scores(shown, histories), shown, histories)

    def _differentiate(self, shown: Any, images: Tensor, histories: Sequence[History]) -> Tensor:
        layout, others = self.layout, to_tensors(shown, lambda x: to_device(x, images.device))
        batch = layout.replace(others, layout.from_planes(layout.to_units(images)))
        return self._moving_on(self.policy.network(batch, histories), shown, histories)

    def _moving_on(self, outputs: Tensor, shown: Any, histories: Sequence[History]) -> Tensor:
        if self.policy.victim.recurrent:
            self.policy.decide(shown, histories)
        return outputs

    def _add_close_calls(self) -> None:
        """A weak patch changes no clear choice, so blend frames towards where a choice flips."""
        usual = self.usual[:, 0]
        apart = (usual[:, None] != usual).any(2) * torch.rand(len(usual), len(usual))
        if not len(firsts := apart.any(1).nonzero()[:_BLENDS, 0]):
            return
        start, end = self.images(firsts), self.images(apart[firsts].argmax(1))
        reached = torch.zeros(len(firsts), 1, 1, 1, device=start.device)
        for halving in range(_HALVINGS):
            blends = start.lerp(end, reached + (step := 0.5 ** (halving + 1)))
            outputs = self.outputs(firsts, lambda _, rows, own=blends: own[rows])[:, 0]  # type: ignore[misc]
            stays = (outputs == usual[firsts]).all(1).to(start.device)
            reached = reached + step * stays[:, None, None, None]
        shares = (1 - 0.5 ** (halving + 1) for halving in range(_HALVINGS))
        blends = torch.cat([start.lerp(end, share * reached) for share in shares])
        copies = firsts.repeat(_HALVINGS).tolist()
        (planes,), (batch,) = self._planes, self._batches
        self._planes = [torch.cat([planes, self._as_planes(blends, planes[copies])])]
        self._batches = [join([batch, take(batch, copies)])]
        self._histories += [self._histories[each] for each in copies]
        self.usual = torch.cat([self.usual, self.usual[copies]])
