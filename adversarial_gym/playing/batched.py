"""Simulators that step all their rows at once: vector envs, and ManiSkill's or Isaac's kind.

They play in generations. Every row is reset, and one whose episode has ended idles until the last
one ends. So the autoreset mode does not matter, and short episodes are not favoured.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor
from torch.utils._pytree import tree_leaves

from adversarial_gym.playing.conditions import Condition
from adversarial_gym.playing.envs import (
    Envs,
    Transition,
    first_observation,
    five_values,
    random_policy,
)
from adversarial_gym.playing.outcomes import numbers_by_row
from adversarial_gym.runtime.seeding import derive_seed
from adversarial_gym.spaces.actions import MASKS
from adversarial_gym.spaces.batches import stack, take, to_numpy, to_tensors
from adversarial_gym.spaces.whole_games import View, layers

FINAL = ("final_obs", "final_observation")
"""Where `info` holds the last observation of a row that has been reset."""


def is_batched(env: Any) -> bool:
    """A wrapper may turn a batch of one back into a single env."""
    if isinstance(env, gym.vector.VectorEnv):
        return True
    if not isinstance(env, gym.Env) or not isinstance(count := _find(env, "num_envs"), int):
        return False
    return count > 1 or _find(env, "single_observation_space") not in (None, env.observation_space)


def as_vector_env(env: Any) -> Any:
    """A batched env as a Gymnasium vector env."""
    return env if isinstance(env, gym.vector.VectorEnv) else _Simulator(env)


class _Simulator(gym.vector.VectorEnv, View):
    """A `gym.Env` with `num_envs`. A row whose episode ends begins its next in the same step."""

    def __init__(self, env: gym.Env) -> None:
        self.viewed, self.spec, self.num_envs = env, env.spec, _find(env, "num_envs")
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, **env.metadata}
        for name in ("observation_space", "action_space"):
            whole, single = getattr(env, name), _find(env, f"single_{name}")
            setattr(self, name, whole)
            owner = next((x for x in layers(env) if hasattr(x, f"single_{name}")), env)
            if single is None or getattr(owner, name) != whole:  # a wrapper has changed it
                single = _of_one_row(whole, self.num_envs)
            setattr(self, f"single_{name}", single)

    @property
    def unwrapped(self) -> Any:
        return self.viewed.unwrapped

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self.viewed.reset(seed=seed, **({} if options is None else {"options": options}))

    def step(self, actions: Any) -> Any:
        return self.viewed.step(actions)

    def render(self) -> Any:
        return self.viewed.render()

    def close_extras(self, **options: Any) -> None:
        self.viewed.close()


class TimeLimited(gym.vector.VectorWrapper):
    """For rows that play in generations, so one clock serves all. Closing it calls `close`."""

    def __init__(self, env: gym.vector.VectorEnv, steps: int, close: Callable[[], None]) -> None:
        super().__init__(env)
        self._limit, self._steps, self._close = steps, 0, close

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if options is None:  # with a mask, only ended rows are reset
            self._steps = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        *outcome, truncated, info = self.env.step(actions)
        self._steps += 1
        return *outcome, truncated | (self._steps >= self._limit), info

    def close(self, **options: Any) -> None:
        self._close()


class BatchedEnvs(Envs):
    def __init__(self, env: Any, limit: int | None = None) -> None:
        super().__init__()
        self.env = env = as_vector_env(env)
        self.count = env.num_envs
        self.limit = min(self.count, limit or self.count)
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.seed_form: Callable[[list[int]], Any] | None = None
        """What turns a seed for each row into `reset`'s argument, if it takes such a one."""
        self.takes_turns = False
        """Whether generations move on through the rows, each of which may be a task of its own."""
        mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._resets_itself = AutoresetMode(mode) is not AutoresetMode.DISABLED
        self._guess = random_policy(self.action_space, 0)
        self._idle_action = self._guess(None)
        self._batch: Any = None
        self._first_row = 0

    def vacancies(self, busy: Collection[int], wanted: int) -> list[int]:
        if busy:
            return []
        first, count = self._first_row, min(wanted, self.limit)
        if self.takes_turns:
            self._first_row += count
        return [(first + row) % self.count for row in range(count)]

    def single(self, row: int = 0) -> Any:
        found = (vars(layer).get("envs") for layer in layers(self.env))
        envs = next((each for each in found if isinstance(each, list)), None)
        return envs[row] if envs and isinstance(envs[row], gym.Env) else None

    def reset(
        self, rows: Sequence[int], seeds: Sequence[int | None], conditions: Sequence[Condition]
    ) -> list[Any]:
        for row, condition in zip(rows, conditions, strict=True):
            self._prepare(row, condition)
        self.resets += 1
        self._batch = first_observation(self.env.reset(seed=self._seed(rows, seeds)))
        return [take(self._batch, row) for row in rows]

    def step(self, rows: Sequence[int], actions: Sequence[Any]) -> list[Transition]:
        chosen = dict(zip(rows, actions, strict=True))
        every = stack(
            [chosen[row] if row in chosen else self._idle(row) for row in range(self.count)]
        )
        self._batch, *outcome, info = five_values(self.env.step(_as_env_takes(every, self._batch)))
        rewards, terminated, truncated = (
            np.broadcast_to(to_numpy(each).ravel(), self.count) for each in outcome
        )
        done = np.logical_or(terminated, truncated)
        final = next((info[name] for name in FINAL if name in info), self._batch)
        numbers = numbers_by_row(info, done)
        found = [
            Transition(
                copy.deepcopy(take(final, row)) if done[row] else take(self._batch, row),
                float(rewards[row]),
                bool(terminated[row]),
                bool(truncated[row]),
                numbers[row],
            )
            for row in rows
        ]
        if done.any() and not self._resets_itself:
            self.env.reset(options={"reset_mask": done})
        return found

    def _seed(self, rows: Sequence[int], seeds: Sequence[Any]) -> Any:
        if seeds[0] is None:
            return None
        if self.seed_form is not None:
            by_row = dict(zip(rows, seeds, strict=True))
            return self.seed_form([int(by_row.get(row, seeds[0])) for row in range(self.count)])
        # Gymnasium seeds row i with seed + i. Other requests get starts that none has had.
        in_order = all(seed - row == seeds[0] for row, seed in zip(rows, seeds, strict=True))
        return int(seeds[0]) if in_order else derive_seed(0, "generation", *seeds)

    def _idle(self, row: int) -> Any:
        masked = isinstance(self._batch, dict) and MASKS in self._batch
        return self._guess(take(self._batch, row)) if masked else self._idle_action


def _as_env_takes(actions: Any, observations: Any) -> Any:
    """An env that observes tensors takes tensors, on the same device."""
    like = next((each for each in tree_leaves(observations) if isinstance(each, Tensor)), None)
    return actions if like is None else to_tensors(actions, lambda each: each.to(like.device))


def _find(env: Any, name: str) -> Any:
    return next((getattr(each, name) for each in layers(env) if hasattr(each, name)), None)


def _of_one_row(space: Any, count: int) -> gym.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _of_one_row(each, count) for key, each in space.items()})
    if isinstance(space, spaces.Box) and space.shape[:1] == (count,) and len(space.shape) > 1:
        return spaces.Box(space.low[0], space.high[0], dtype=space.dtype.type)
    return space[0] if isinstance(space, spaces.MultiDiscrete) and len(space) == count else space
