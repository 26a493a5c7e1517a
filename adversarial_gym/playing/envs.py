"""Envs as rows, each of which sits in an episode and a condition of its own."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from adversarial_gym.playing.conditions import CLEAN, Condition
from adversarial_gym.playing.outcomes import Info, numbers_of
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.seeding import (
    derive_seed,
    global_state,
    seed_globals,
    set_global_state,
)
from adversarial_gym.spaces.actions import MASKS
from adversarial_gym.spaces.batches import to_numpy
from adversarial_gym.spaces.whole_games import View, layers


class Transition(NamedTuple):
    """What one step of one row gave."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Info


class Envs(ABC):
    """The spaces are those of one row."""

    observation_space: gym.Space
    action_space: gym.Space
    env: Any
    """The first thing that was built, to read its spec and its code."""
    limit: int
    """The most rows that play at once."""

    def __init__(self) -> None:
        self.resets = 0
        """The calls of `reset`, by which an env that walks a list of starts is followed."""
        self._undo: dict[int, Callable[[], None] | None] = {}

    @abstractmethod
    def vacancies(self, busy: Collection[int], wanted: int) -> list[int]:
        """Up to `wanted` rows that can start an episode now. There is one if none is busy."""

    @abstractmethod
    def reset(
        self, rows: Sequence[int], seeds: Sequence[int | None], conditions: Sequence[Condition]
    ) -> list[Any]:
        """Each row's first observation."""

    @abstractmethod
    def step(self, rows: Sequence[int], actions: Sequence[Any]) -> list[Transition]:
        """An observation may be overwritten by the next call."""

    def single(self, row: int = 0) -> Any:
        """The row's own env, or `None` if it has none in this process."""
        return None

    def is_alone(self) -> bool:
        """Whether there can be no second row."""
        return self.limit == 1

    def restore(self) -> None:
        """Undo every change to a scene."""
        for row in list(self._undo):
            self._prepare(row, CLEAN)

    def _prepare(self, row: int, condition: Condition) -> None:
        if undo := self._undo.pop(row, None):
            undo()
        if condition.threat is not None and condition.strength:
            self._undo[row] = condition.threat.prepare(self.single(row), condition.strength)


class SingleEnvs(Envs):
    """An env for each row, in this process. Each is built when its row is first needed."""

    def __init__(self, envs: Sequence[gym.Env], build: Callable[[], Any], limit: int) -> None:
        """`build` gives `None` where there can be no more."""
        super().__init__()
        self.env, self.limit = envs[0], limit
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        self._envs, self._build = list(envs), build
        self.draws_globally = False
        """Whether the envs draw from the global generators, so that each row needs its own."""
        self._streams: dict[int, Any] = {}
        """Each row's state of those, or its seed until its first call."""

    def vacancies(self, busy: Collection[int], wanted: int) -> list[int]:
        while len(self._envs) < min(self.limit, len(busy) + wanted):
            if (env := self._build()) is None:
                self.limit = len(self._envs)
            else:
                self._envs.append(env)
        return [row for row in range(min(self.limit, len(self._envs))) if row not in busy][:wanted]

    @property
    def count(self) -> int:
        """The envs that exist."""
        return len(self._envs)

    def is_alone(self) -> bool:
        return len(self.vacancies((), 2)) < 2

    def single(self, row: int = 0) -> gym.Env:
        return self._envs[row]

    def reset(
        self, rows: Sequence[int], seeds: Sequence[int | None], conditions: Sequence[Condition]
    ) -> list[Any]:
        observations, self.resets = [], self.resets + 1
        for row, seed, condition in zip(rows, seeds, conditions, strict=True):
            self._prepare(row, condition)
            if self.draws_globally and seed is not None:
                self._streams[row] = seed
            observations.append(first_observation(self._call(row, "reset", seed=seed)))
        return observations

    def step(self, rows: Sequence[int], actions: Sequence[Any]) -> list[Transition]:
        results = (self._call(row, "step", x) for row, x in zip(rows, actions, strict=True))
        return [
            Transition(seen, float(reward), bool(terminated), bool(truncated), numbers_of(info))
            for seen, reward, terminated, truncated, info in map(five_values, results)
        ]

    def _call(self, row: int, method: str, *arguments: Any, **options: Any) -> Any:
        env = self._envs[row]
        # Gymnasium's MuJoCo envs draw into whichever OpenGL context was used last.
        if (viewer := mujoco_viewer(env)) is not None:
            viewer.make_context_current()
        if (stream := self._streams.get(row)) is None:
            return getattr(env, method)(*arguments, **options)
        outside = global_state()
        try:
            if isinstance(stream, tuple):
                set_global_state(stream)
            else:
                seed_globals(derive_seed(stream, "env"))
            return getattr(env, method)(*arguments, **options)
        finally:
            self._streams[row] = global_state()
            set_global_state(outside)


class FirstRow(gym.Env, View):
    """One row as an env, for what plays one episode at a time."""

    def __init__(self, envs: Envs) -> None:
        self._envs, self.viewed = envs, envs.env
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self.spec = getattr(envs.env, "spec", None)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._envs.reset([0], [seed], [CLEAN])[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        *outcome, info = self._envs.step([0], [action])[0]
        return *outcome, dict(info)  # type: ignore[return-value]


def random_policy(
    action_space: gym.Space, seed: int, habits: Sequence[Any] = ()
) -> Callable[[Any], Any]:
    """For one episode. With the env's own seed, it would draw the env's numbers, and know them.

    It draws from the `habits`, a sample of an agent's actions, if there are any that are allowed.
    """
    actions = copy.deepcopy(action_space)
    actions.seed(derive_seed(seed, "blind policy" if habits else "random policy"))

    def guess(observation: Any) -> Any:
        masks = observation.get(MASKS) if isinstance(observation, dict) else None
        options, usual = {}, habits
        if masks is not None and isinstance(actions, gym.spaces.Discrete):
            options["mask"] = mask = to_numpy(masks).astype(np.int8)
            usual = [each for each in habits if mask[each - actions.start]]
        if not usual:
            return actions.sample(**options)
        return copy.deepcopy(usual[int(actions.np_random.integers(len(usual)))])

    return guess


def mujoco_viewer(env: Any) -> Any:
    """That of a Gymnasium MuJoCo env, or of one that the env holds, once it has rendered."""
    *_, base = layers(env)
    held = (each.unwrapped for each in vars(base).values() if isinstance(each, gym.Env))
    renderers = (vars(each).get("mujoco_renderer") for each in (base, *held))
    return getattr(next(filter(None, renderers), None), "viewer", None)


def first_observation(result: Any) -> Any:
    """From what `reset` returned."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and (hasattr(result[1], "keys") or isinstance(result[1], list))):
        raise UsageError(
            "The env's reset must return (observation, info), as Gymnasium's does. For an env of "
            "the old Gym API, use shimmy.GymV21CompatibilityV0."
        )
    return result[0]


def five_values(result: Any) -> Any:
    """What `step` returned, if it is what Gymnasium's returns."""
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise UsageError(
            "The env's step must return (observation, reward, terminated, truncated, info), as "
            "Gymnasium's does. For an env of the old Gym API, use shimmy.GymV21CompatibilityV0."
        )
    return result
