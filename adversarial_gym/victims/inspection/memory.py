"""Finding the memory of an agent that did not declare it, before a probe can corrupt it."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count, repeat
from typing import Any

import numpy as np
import scipy
import torch

from adversarial_gym.runtime.errors import AttackWarning, BudgetExceededError, VictimError
from adversarial_gym.runtime.seeding import seeded_globals
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.victims.counting import Counter
from adversarial_gym.victims.inspection.identity import rewritten_names
from adversarial_gym.victims.inspection.watch import (
    FIRST_FRAMES,
    Memory,
    SlotPath,
    Watch,
    agree,
    distances,
)
from adversarial_gym.victims.victim import Victim

_FRAMES = 32  # enough for an answer to depend on what answering changes
_TURNS = 8  # an answer that has changed so often, and does so again backwards, follows its frame


class _UndecidedError(Exception):
    """The victim gave too few answers to tell whether it remembers."""


def declare_memory(
    victim: Victim,
    layout: ImageLayout,
    example: Any,
    observe: Callable[[], Sequence[Any]] = tuple,
    *,
    resets: bool = True,
    thorough: bool = False,
) -> Victim:
    """The victim, or one that can save and restore what its answers depend on.

    It is asked about variations of `example`, and left as it was found. Only if that changes it
    does `observe` give real observations. `thorough` also looks for memory outside Python's sight.
    """
    if victim.inspected or victim.get_state is not None:
        return victim
    declared, frames, memory = copy.copy(victim), variations(example, layout), None
    declared.inspected, allowance = True, Counter("queries", victim.spare_queries)
    with seeded_globals(0):
        watch = Watch(victim, allowance)
        try:
            answered = all(map(len, watch.answers(frames[:FIRST_FRAMES])))
            if watch.changed() or not answered:
                watch.restore()
                real = observe()
                watch = Watch(victim, allowance)  # it may reach the env, which has now moved
                frames = [*real, *(variations(real[-1], layout) if real else frames)]
                if not any(map(len, watch.answers(frames[:FIRST_FRAMES]))) and real:
                    raise _UndecidedError  # a server that is down would be asked a hundred times
            doubtful = watch.changed() or not answered or thorough or watch.blind
            counts = watch.only_counts() and not victim.recurrent
            if victim.recurrent or (doubtful and not _follows_its_frame(watch, frames, counts)):
                memory = _find_memory(victim, watch, frames, counts)
            declared.may_remember = watch.could_change(rewritten_names(victim))
        except (BudgetExceededError, _UndecidedError):
            declared.may_remember = True
            memory = watch.memory() if watch.remembered else None
        if memory is not None and victim.chunk is None:
            with suppress(BudgetExceededError):
                _name_a_queue(victim, watch, frames)
        watch.restore()
    if memory is not None:
        declared.get_state, declared.set_state = memory.get, memory.set
        declared.on_reset = victim.on_reset or (memory.reset if resets else None)
    return declared


def _follows_its_frame(watch: Watch, frames: Sequence[Any], counts: bool) -> bool:
    """Whether it answers in order as it does backwards and afresh. That clears most agents.

    What is seen to change may count only once a queue is full, so it then gets all the frames.
    """
    turns, most = None if watch.changed() else _TURNS, int(min(len(frames), watch.affordable / 2))
    watch.restore()
    states = _later(watch.memory().get()) if counts else None
    forwards = watch.answers(frames[:most], states, turns=turns)
    backwards = watch.answers(frames[: len(forwards)][::-1], everything=True)
    if not agree(forwards, backwards[::-1]).all():
        watch.remembered = any(watch.memory().get())
        return False
    if len(forwards) == most < len(frames):
        raise _UndecidedError
    return True


def _later(counts: dict[SlotPath, int]) -> Iterator[dict[SlotPath, int]]:
    return ({path: x + n * n + n + 1 for path, x in counts.items()} for n in count())


def _find_memory(
    victim: Victim, watch: Watch, frames: Sequence[Any], counts: bool
) -> Memory | None:
    """What changes is memory only if answers depend on it. A count or a log is the user's own."""
    if counts:  # a few calls can then reach far into time
        watch.restore()
        first = watch.memory().get()
        at_once, in_time = (watch.answers(frames, x) for x in (repeat(first), _later(first)))
        if agree(at_once, watch.answers(frames[::-1], repeat(first))[::-1]).all():
            if not agree(at_once, in_time).all():
                return watch.memory()
            if watch.changed() == list(first):
                return None
    watch.restore()
    in_order = watch.answers(frames)
    watch.restore()
    repeats = agree(in_order, watch.answers(frames)).all()
    # With all that can be put back put back, the order of the frames should not matter.
    forwards, backwards = (watch.answers(each, everything=True) for each in (frames, frames[::-1]))
    if not (repeats and agree(forwards, backwards[::-1]).all()):
        if not victim.recurrent:
            _refuse_hidden_memory(victim, watch, frames)
        return None
    watch.restore()
    forgetful = watch.answers(frames, repeat(watch.memory().get()))
    return watch.memory() if victim.recurrent or not agree(in_order, forgetful).all() else None


def _name_a_queue(victim: Victim, watch: Watch, frames: Sequence[Any]) -> None:
    """A queue of actions is memory of a kind under which most frames change no answer."""

    def first_change(order: Sequence[int]) -> int | None:
        watch.restore()
        same = agree(usual[: len(order)], watch.answers([frames[n] for n in order]))
        return None if same.all() else int(same.argmin())

    watch.restore()
    usual, steps = watch.answers(frames), range(len(frames))
    if first_change([0, -1]) or not any(first_change([n]) == 0 for n in steps[:0:-1]):
        return  # it reads its second frame, or not even its first
    changes = (first_change([0, *np.roll(steps[1:], shift)]) for shift in (1, 2, len(steps) // 2))
    chunk = min(filter(None, changes), default=len(steps))
    if chunk > 1 and first_change([-n if n % chunk == 1 else n for n in steps]) is None:
        warnings.warn(
            f"The victim ({victim.name}) seems to play actions from a queue, so attacks are spent "
            "on frames that it never reads. Pass Victim(function, network=..., chunk="
            f"{chunk if chunk < len(steps) else '...'}), where both give the whole chunk of "
            "actions for an observation, or use victim_from_lerobot.",
            AttackWarning,
            stacklevel=2,
        )


def _refuse_hidden_memory(victim: Victim, watch: Watch, frames: Sequence[Any]) -> None:
    """Its answers vary, from nothing that can be put back. Chance does not care about order."""
    shuffled, votes = np.random.default_rng(0), []
    for _ in range(4):
        order = shuffled.permutation(len(frames))
        reordered = watch.answers([frames[n] for n in order])
        other = [reordered[n] for n in order.argsort()]
        watch.answers(frames)
        first, again = watch.answers(frames), watch.answers(frames)
        votes.append(np.sign(distances(first, other) - distances(first, again)))
        further, nearer = (int((np.concatenate(votes) == sign).sum()) for sign in (1, -1))
        if further <= nearer:
            return
    if scipy.stats.binomtest(further, further + nearer, alternative="greater").pvalue < 1e-3:
        raise VictimError(
            f"The victim ({victim.name}) answers by what it saw before, and that memory cannot be "
            "copied, so probes would corrupt it. Pass Victim(policy, reset=..., get_state=..., "
            "set_state=...). With reset= alone, it gets the attacks that make no probes."
        )


def variations(observation: Any, layout: ImageLayout) -> list[Any]:
    """The observation with other images: its negative, noise, and lighter and darker ones."""
    image, rng = layout.to_images(layout.read(observation)), torch.Generator().manual_seed(0)
    noise = torch.rand(image.shape, generator=rng)
    images = [image, 1 - image, noise, image / 2 + 0.5]
    for _ in range(_FRAMES - len(images)):
        light, tint = torch.rand(2, generator=rng)
        shades = torch.rand(1, 1, 4, 4, generator=rng) - 0.5
        shades = torch.nn.functional.interpolate(shades, image.shape[2:])
        images.append(image + 0.6 * (light - 0.5) + 0.5 * tint * shades)
    pixels = layout.from_planes(layout.quantise(torch.cat(images))).numpy()
    return [layout.replace(observation, each) for each in pixels]
