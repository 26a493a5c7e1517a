"""Building a user's env, and the loop that plays it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pkgutil import resolve_name
from typing import Any, NamedTuple, SupportsFloat

import gymnasium as gym

from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.spaces.layout import ImageLayout, find_layout
from adversarial_gym.spaces.whole_games import whole_games
from adversarial_gym.victims.victim import Victim

PLACEMENT = ("layout", "key", "pixel_range", "threat", "device")


@dataclass(frozen=True)
class Testbed:
    """A user's env and agent, the image that is attacked, and the device that attacks it."""

    make_env: Callable[[], gym.Env]
    victim: Victim
    layout: str | None = None
    key: ImageKey = None
    device: str = "cpu"
    max_steps: int | None = None
    pixel_range: PixelRange = None
    threat: str = "observation"

    def __post_init__(self) -> None:
        if self.max_steps is not None:
            require_count(1, max_steps=self.max_steps)

    @property
    def placement(self) -> dict[str, Any]:
        """As the wrappers and the trainers take it."""
        return {name: getattr(self, name) for name in PLACEMENT}

    def image(self, env: gym.Env) -> ImageLayout:
        """Where the attacked images are in this env's observations."""
        return find_layout(env.observation_space, self.layout, self.key, self.pixel_range)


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


def build_env(make_env: Callable[[], gym.Env]) -> gym.Env:
    """Call a user's factory, and name the usual mistakes in one."""
    if not callable(make_env):
        raise UsageError(
            f"make_env must be a function that builds the env, such as lambda: gym.make(...), "
            f"not {make_env!r}."
        )
    try:
        env = make_env()
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise  # from inside the user's function, whose traceback they will want
        raise UsageError(f"make_env is called with no arguments: {error}") from error
    if any(base.__name__ == "VecEnv" for base in type(env).__mro__):
        return resolve_name("adversarial_gym.victims.adapters.sb3.envs:FirstOfVecEnv")(env)
    if not isinstance(env, gym.Env):
        raise UsageError(
            f"make_env must return a single gymnasium.Env or an SB3 VecEnv, not {env!r}."
        )
    return whole_games(env)


@contextmanager
def open_envs(make_env: Callable[[], gym.Env], count: int) -> Iterator[list[gym.Env]]:
    """Several envs to play in step, which are closed afterwards."""
    with ExitStack() as opened:
        envs = [opened.enter_context(closing(build_env(make_env))) for _ in range(count)]
        if len({id(env.unwrapped) for env in envs}) < count:
            raise UsageError("For a batch, make_env must build a new env at each call.")
        yield envs


def cut_short(make_env: Callable[[], gym.Env], max_steps: int | None) -> Callable[[], gym.Env]:
    """The same factory under a time limit, if there is one."""
    if max_steps is None:
        return make_env
    return partial(_time_limited, make_env, max_steps)


def _time_limited(make_env: Callable[[], gym.Env], max_steps: int) -> gym.Env:
    return gym.wrappers.TimeLimit(build_env(make_env), max_steps)


def finite_reward(reward: SupportsFloat) -> float:
    """Training cannot use any other."""
    if not math.isfinite(value := float(reward)):
        raise UsageError(f"The env returned a reward of {reward}, which cannot be learnt from.")
    return value
