"""Finding out how an env's episodes start, and whether several of it can play side by side."""

import time
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from torch.utils._pytree import tree_leaves

from adversarial_gym.playing.batched import BatchedEnvs
from adversarial_gym.playing.conditions import CLEAN
from adversarial_gym.playing.envs import Envs, SingleEnvs, random_policy
from adversarial_gym.runtime.seeding import derive_seed, global_state, seeded_globals
from adversarial_gym.spaces.batches import to_numpy
from adversarial_gym.victims.inspection.object_graph import digest

_STEPS = 8  # of an opening
_SEEDS = derive_seed(0, "opening", 0), derive_seed(0, "opening", 1)
_LEAST_REPEATS = 24  # so many starts do not repeat in order by chance
_MOST_RESETS = 256
_MOST_SECONDS = 5
_SLOW_STEP = 3e-4  # seconds


class Opening(NamedTuple):
    """The first steps of an episode under fixed actions."""

    observations: list[Any]
    pixels: str
    rewards: str
    """Digests of each."""
    seconds: float
    """For each step."""


class Starts(NamedTuple):
    """What is known of the states that episodes start from."""

    paired: bool = False
    """Whether a seed gives the same start in any row, under any condition."""
    period: int | None = None
    """The resets after which each row of an env that ignores its seed is back where it began."""
    distinct: int | None = None
    """How many starts such an env has in all."""
    opening: Opening | None = None
    look_alike: bool = True
    """Whether two envs show the same pixels. Gymnasium's MuJoCo envs each aim their own camera."""

    def signature(self, opening: Opening | None = None) -> str | None:
        """What every true copy of the env has in common, for this opening or else its own."""
        if not self.paired or (opening := opening or self.opening) is None:
            return None
        return opening.rewards + opening.pixels * self.look_alike

    @property
    def doubts(self) -> list[str]:
        """What a report should say of it."""
        if self.paired:
            return []
        if self.distinct:
            return [
                f"The env ignores its seed, and goes through {self.distinct} starts in turn. Its "
                "episodes are not paired, and one that only repeats another is not counted."
            ]
        return [
            "A seed does not give this env, or one row of it, the same start again. So each "
            "episode is a fresh draw, and is not paired with an unattacked one from the same "
            "start. With seeds that do, an audit decides sooner, and can use more envs."
        ]

    @property
    def slow(self) -> bool:
        """Whether a step takes longer than sending it to another process would."""
        return self.opening is not None and self.opening.seconds > _SLOW_STEP


def examine(envs: Envs) -> Starts:
    """It lowers `envs.limit` to one row, where more would replay or disturb one another."""
    try:
        with seeded_globals(0):
            return _of_batch(envs) if isinstance(envs, BatchedEnvs) else _of_singles(envs)
    except Exception:  # an env may refuse random actions, and real play names any other fault
        envs.limit = 1
        return Starts()


def _of_singles(envs: Any) -> Starts:
    assert isinstance(envs, SingleEnvs)
    (seed, other), before = _SEEDS, global_state()
    (first,) = _open(envs, [seed])
    if before != global_state():
        envs.draws_globally = True
        (first,) = _open(envs, [seed])

    def repeats(*seeds: int) -> bool:
        return _digests(_open(envs, seeds))[0] == _digests([first])[0]

    if repeats(seed):
        if envs.is_alone():
            return Starts(True, opening=first)
        second = _open(envs, [other, seed])[1]
        if second.rewards == first.rewards and repeats(seed, other):
            return Starts(True, opening=first, look_alike=second.pixels == first.pixels)
        envs.limit = 1  # they share a simulator, or are different tasks
        if repeats(seed):
            return Starts(True, opening=first)
    envs.limit = 1
    period = _period(envs)
    return Starts(False, period, period, first)


def _of_batch(envs: BatchedEnvs) -> Starts:
    seeds = [_SEEDS[0] + row for row in range(envs.count)]
    first, again = (_open(envs, seeds) for _ in range(2))
    digests = _digests(first)
    distinct, repeats = len(set(digests)), digests == _digests(again)
    if not repeats:
        if distinct == 1:  # every row walks the same list
            envs.limit = 1
        period = _period(envs)
        return Starts(
            False, period, period and period * (envs.count if distinct > 1 else 1), first[0]
        )
    for envs.seed_form in (list, np.array):
        with suppress(Exception):  # it takes no seeds in this form
            forwards, backwards = _open(envs, seeds), _open(envs, seeds[::-1])
            if _digests(forwards) == _digests(backwards[::-1]):
                return Starts(True, opening=forwards[0])
    envs.seed_form = None
    others = _open(envs, [_SEEDS[1] + row for row in range(envs.count)])
    if digests == _digests(others):  # each row has a start of its own, for ever
        return Starts(False, 1, envs.count, first[0])
    return Starts(False, opening=first[0])


def _open(envs: Envs, seeds: Sequence[int]) -> list[Opening]:
    rows = list(range(len(seeds)))
    seen = [[deepcopy(each)] for each in envs.reset(rows, seeds, [CLEAN] * len(rows))]
    guesses = [random_policy(envs.action_space, 0) for _ in rows]
    rewards: list[list[float]] = [[] for _ in rows]
    start = time.perf_counter()
    for _ in range(_STEPS):
        steps = envs.step(rows, [guesses[row](seen[row][-1]) for row in rows]) if rows else []
        for row, step in zip(rows, steps, strict=True):
            seen[row].append(deepcopy(step.observation))
            rewards[row].append(step.reward)
        rows = [
            row for row, x in zip(rows, steps, strict=True) if not (x.terminated or x.truncated)
        ]
    seconds = (time.perf_counter() - start) / sum(map(len, rewards))
    return [Opening(x, _pixels(x), digest(y), seconds) for x, y in zip(seen, rewards, strict=True)]


def _digests(openings: Sequence[Opening]) -> list[str]:
    return [each.pixels + each.rewards for each in openings]


def _pixels(observations: Any) -> str:
    """A lone number or a text beside the images may be a clock or an id."""
    arrays = [to_numpy(each) for each in tree_leaves(observations)]
    return digest([each for each in arrays if each.ndim > 1] or arrays)


def _period(envs: Envs) -> int | None:
    """That of an env that walks a list of starts, which is then left at the list's beginning."""
    firsts, end = list[str](), time.perf_counter() + _MOST_SECONDS
    while len(firsts) < _MOST_RESETS and time.perf_counter() < end:
        firsts.append(_pixels(envs.reset([0], _SEEDS[:1], [CLEAN])))
        periods = range(1, min(len(firsts) // 2, len(firsts) - _LEAST_REPEATS) + 1)
        period = next((n for n in periods if firsts[n:] == firsts[:-n]), 1)
        if period > 1:
            for _ in range(-envs.resets % period):
                envs.reset([0], _SEEDS[:1], [CLEAN])
            return period
    return None
