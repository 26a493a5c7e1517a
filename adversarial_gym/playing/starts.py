"""Finding out how an env's episodes start, and whether several of it can play side by side."""

import time
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from operator import eq
from typing import Any, NamedTuple

import numpy as np
from torch.utils._pytree import tree_leaves

from adversarial_gym.playing.batched import BatchedEnvs
from adversarial_gym.playing.conditions import CLEAN
from adversarial_gym.playing.envs import Envs, SingleEnvs, mujoco_viewer, random_policy
from adversarial_gym.runtime.seeding import derive_seed, global_state, seeded_globals
from adversarial_gym.spaces.batches import to_numpy
from adversarial_gym.spaces.whole_games import layers
from adversarial_gym.victims.inspection.object_graph import digest
from adversarial_gym.victims.inspection.sharing import SharedState

_FEWEST_STEPS = 8  # of an opening
_MOST_STEPS = 300
_OPENING_SECONDS = 0.15
_SEEDS = derive_seed(0, "opening", 0), derive_seed(0, "opening", 1)
_OTHER_SEEDS = 4
_LEAST_REPEATS = 24  # so many starts do not repeat in order by chance
_MOST_RESETS = 256
_MOST_SECONDS = 5
_REPLAY_SECONDS = 0.5
_SLOW_STEP = 3e-4  # seconds


class Opening(NamedTuple):
    """An episode under fixed actions, as far as there was time for."""

    observations: list[Any]
    """The first few."""
    pixels: list[str]
    """A digest of each."""
    rewards: list[str]
    """Each with whether the episode ended there."""
    ended: bool
    seconds: float
    """For each step."""

    def matches(self, other: "Opening", pixels: bool = True) -> bool:
        """As far as both got."""
        same_rewards = all(map(eq, self.rewards, other.rewards))
        return same_rewards and (not pixels or all(map(eq, self.pixels, other.pixels)))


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
    copies: bool = False
    """Whether it is shown that two envs would not replay one another's episodes."""

    def signature(self) -> str | None:
        """What the env has in common with itself in any later run."""
        if not self.paired or self.opening is None:
            return None
        parts = self.opening.rewards, self.opening.pixels if self.look_alike else []
        return digest([each[:_FEWEST_STEPS] for each in parts])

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


def examine(envs: Envs, make_env: Any) -> Starts:
    """It lowers `envs.limit` to one row, where more would replay or disturb one another."""
    try:
        with seeded_globals(0):
            if isinstance(envs, BatchedEnvs):
                return _of_batch(envs)
            return _of_singles(envs, SharedState([make_env, *map(type, layers(envs.env))]))
    except Exception:  # an env may refuse random actions, and real play names any other fault
        envs.limit = 1
        return Starts()


def rows_are_alike(envs: Any) -> bool:
    """Whether the envs that a vector env was built from are one task."""
    envs.draws_globally = True
    with suppress(Exception), seeded_globals(0):
        first, *others = _open(envs, _SEEDS[:1] * envs.count)
        return all(first.matches(x, pixels=mujoco_viewer(envs.env) is None) for x in others)
    return True


def _of_singles(envs: Any, shared: SharedState) -> Starts:
    assert isinstance(envs, SingleEnvs)
    (seed, other), before = _SEEDS, global_state()
    (first,) = _open(envs, [seed])
    if before != global_state():
        envs.draws_globally = True
        (first,) = _open(envs, [seed])

    def play(*seeds: int) -> list[Opening]:
        shared.note()
        return _open(envs, seeds)

    shared.note()
    if not _repeats(envs, [seed], [first]):
        envs.limit = 1
        period = _period(envs)
        return Starts(False, period, period, first)
    look_alike = True
    if not envs.is_alone():
        second = play(other, seed)[1]
        look_alike = second.matches(first)
        if not (second.matches(first, pixels=False) and play(seed, other)[0].matches(first)):
            envs.limit = 1  # they share a simulator, or are different tasks
    # Unless another seed gives another episode, it may yet draw from a generator of its own.
    seeded = any(not play(other + n)[0].matches(first) for n in range(_OTHER_SEEDS))
    shared.note()
    if shared.is_written() or not (seeded or first.ended):
        envs.limit = 1
    return Starts(True, opening=first, look_alike=look_alike, copies=seeded or first.ended)


def _of_batch(envs: BatchedEnvs) -> Starts:
    seeds = [_SEEDS[0] + row for row in range(envs.count)]
    first = _open(envs, seeds)
    if repeats := _repeats(envs, seeds, first):
        for form in (list, np.array):
            envs.seed_form = form
            with suppress(Exception):  # it takes no seeds in this form
                forwards, backwards = _open(envs, seeds), _open(envs, seeds[::-1])
                if _match(forwards, backwards[::-1]):
                    return Starts(True, opening=forwards[0], copies=True)
                if _match(forwards, first):  # it took them, and its rows are different tasks
                    break
    envs.seed_form = None
    envs.takes_turns = not all(map(first[0].matches, first))
    rows = envs.count if envs.takes_turns else 1  # the others would only replay the first
    envs.limit = min(envs.limit, rows)
    if not repeats:
        period = _period(envs)
    else:  # a row may have one start for ever
        others = _open(envs, [_SEEDS[1] + row for row in range(envs.count)])
        period = 1 if _match(first, others) else None
    return Starts(False, period, period and period * rows, first[0])


def _repeats(envs: Envs, seeds: Sequence[int], first: Sequence[Opening]) -> bool:
    """An env with few starts may repeat one by chance, so its first step is replayed often."""
    if not _match(first, _open(envs, seeds)):
        return False
    end = time.perf_counter() + _REPLAY_SECONDS
    replays = (_open(envs, seeds, 1) for _ in range(_LEAST_REPEATS) if time.perf_counter() < end)
    return all(_match(first, each) for each in replays)


def _match(first: Sequence[Opening], second: Sequence[Opening]) -> bool:
    return all(map(Opening.matches, first, second))


def _open(envs: Envs, seeds: Sequence[int], most_steps: int = _MOST_STEPS) -> list[Opening]:
    rows = list(range(len(seeds)))
    latest = envs.reset(rows, seeds, [CLEAN] * len(rows))
    seen, pixels = [[deepcopy(each)] for each in latest], [[_pixels(each)] for each in latest]
    guesses = [random_policy(envs.action_space, 0) for _ in rows]
    rewards: list[list[str]] = [[] for _ in rows]
    start = time.perf_counter()
    for count in range(most_steps):
        late = count >= _FEWEST_STEPS and time.perf_counter() > start + _OPENING_SECONDS
        if late or not rows:
            break
        steps = envs.step(rows, [guesses[row](latest[row]) for row in rows])
        for row, step in zip(list(rows), steps, strict=True):
            latest[row] = step.observation
            if count < _FEWEST_STEPS:
                seen[row].append(deepcopy(step.observation))
            pixels[row].append(_pixels(step.observation))
            rewards[row].append(str(step[1:4]))
            if step.terminated or step.truncated:
                rows.remove(row)
    seconds = (time.perf_counter() - start) / sum(map(len, rewards))
    return [
        Opening(seen[row], pixels[row], rewards[row], row not in rows, seconds)
        for row in range(len(seeds))
    ]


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
