"""A plain loop over single envs, for trainers whose own network plays and nothing is attacked."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, SupportsFloat

import gymnasium as gym

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.victims.victim import Victim


class Step(NamedTuple):
    """One step of the env `row`. `info` came with the observation that led to `choice`."""

    row: int
    info: dict[str, Any]
    choice: Any
    next_observation: Any
    reward: float
    terminated: bool
    truncated: bool
    next_info: dict[str, Any]

    @property
    def done(self) -> bool:
        """Whether it ends its episode."""
        return self.terminated or self.truncated


def roll_out(
    envs: Sequence[gym.Env],
    seeds: Sequence[Iterable[int | None]],
    choose: Callable[[dict[int, Any]], Iterable[tuple[Any, Any]]],
    max_steps: int | None = None,
    victim: Victim | None = None,
) -> Iterator[Step]:
    """Play envs in step, each for an episode from each of its `seeds`. Nothing runs ahead.

    `choose` maps the running envs' observations, by row, to a pair for each: the action, and
    whatever its step should carry as its `choice`. `victim` is reset as each episode starts.
    """
    starts, ended = [iter(each) for each in seeds], list(range(len(seeds)))
    running: dict[int, tuple[Any, dict[str, Any], int]] = {}
    while True:
        for row in ended:
            for seed in islice(starts[row], 1):
                running[row] = (*envs[row].reset(seed=seed), 0)
                if victim is not None:
                    victim.reset()
        if not running:
            return
        observations, ended = {row: running[row][0] for row in sorted(running)}, []
        for row, (action, choice) in zip(observations, choose(observations), strict=True):
            _, info, length = running.pop(row)
            observation, reward, terminated, truncated, next_info = envs[row].step(action)
            ends = bool(terminated), bool(truncated or length + 1 == max_steps)
            if any(ends):
                ended.append(row)
            else:
                running[row] = observation, next_info, length + 1
            yield Step(row, info, choice, observation, float(reward), *ends, next_info)


def finite_reward(reward: SupportsFloat) -> float:
    """Training cannot use any other."""
    if not math.isfinite(value := float(reward)):
        raise UsageError(f"The env returned a reward of {reward}, which cannot be learnt from.")
    return value
