"""Building a user's envs, and closing those that are ours."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym
import psutil

from adversarial_gym.playing.batched import BatchedEnvs, TimeLimited, is_batched
from adversarial_gym.playing.envs import Envs, SingleEnvs, mujoco_viewer
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.whole_games import as_found, whole_games
from adversarial_gym.victims.inspection import object_graph

_SB3 = "adversarial_gym.playing.sb3"  # imported only for those who use it
_BUILDING_SECONDS = 10  # more rows would not win that back
_SPARE_MEMORY = 0.25  # of the machine's


class Factory:
    """Each env that it builds lives until it is closed. One that the user holds outlives that."""

    def __init__(self, make_env: Callable[[], Any], training: Any = None) -> None:
        """`training` is what an SB3 model tells of its env, which a bare one is completed to.

        Another kind of agent gives a function that completes it.
        """
        if not callable(make_env):
            raise UsageError(
                f"make_env must be a function that builds the env, such as lambda: gym.make(...), "
                f"not {make_env!r}."
            )
        self.make_env, self._training = make_env, training
        self._built: list[Any] = []
        self._restoring, self._seconds = ExitStack(), 0.0
        self.handed_over = False
        """Whether the first env is the user's own, and not one that was built for us."""
        self.taken_apart: Any = None
        """The vector env whose envs are played one by one."""

    @property
    def bare_space(self) -> gym.Space:
        """The observations of one env as the user's factory built it."""
        first = self._built[0]
        return getattr(first, "single_observation_space", first.observation_space)

    def open(self, rows: int, most: int | None = None) -> Envs:
        """Up to `rows` single envs, or the rows of a batched one, and never more than `most`."""
        held = _reachable(self.make_env, in_lists=True)
        self._built.append(env := self._call())
        held |= _reachable(self.make_env, in_lists=False)  # a list may only be a log
        self.handed_over = id(env.unwrapped) in held or hasattr(self.make_env, "cache_info")
        if type(env) is gym.vector.SyncVectorEnv:  # its rows can be reset one at a time
            self.taken_apart, envs = env, [self._complete(each) for each in env.envs]
            return SingleEnvs(envs, lambda: None, min(len(envs), most or len(envs)))
        if is_batched(env := self._complete(env)):
            return BatchedEnvs(env, most)
        return SingleEnvs([env], self._another, most or rows)

    def is_read_by(self, agent: Any) -> bool:
        """Whether the agent can reach the first env, and so could not serve another."""
        return id(self._built[0].unwrapped) in _reachable(agent, in_lists=True)

    def close(self) -> None:
        """It leaves the user's own env as it was found."""
        self._restoring.close()
        for env in self._built[self.handed_over :]:
            for each in _members(env):
                _free_renderer(each)
            env.close()
        self._built = []

    def _call(self) -> Any:
        try:
            env = self.make_env()
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise  # from inside the user's function, whose traceback they will want
            raise UsageError(f"make_env is called with no arguments: {error}") from error
        if not (isinstance(env, gym.Env | gym.vector.VectorEnv) or _is_vec_env(env)):
            raise UsageError(
                "make_env must return a gymnasium.Env, a Gymnasium vector env or an SB3 VecEnv, "
                f"not {env!r}."
            )
        return env

    def _another(self) -> gym.Env | None:
        memory, start = psutil.virtual_memory(), time.perf_counter()
        if self._seconds > _BUILDING_SECONDS or memory.available < _SPARE_MEMORY * memory.total:
            return None
        try:
            env = self._call()
        except Exception:  # a simulator that allows only one
            return None
        self._seconds += time.perf_counter() - start
        if any(env.unwrapped is each.unwrapped for each in self._built):
            self.handed_over |= env.unwrapped is self._built[0].unwrapped
            return None
        self._built.append(env)
        self.handed_over = False
        return self._complete(env)

    def _complete(self, env: Any) -> Any:
        for each in _members(env):
            self._restoring.enter_context(as_found(each))
        if callable(self._training):
            env = self._training(env)
        elif self._training is not None or _is_vec_env(env):
            return resolve_name(f"{_SB3}:as_in_training")(env, self._training)
        return env if is_batched(env) else whole_games(env)

    def __reduce__(self) -> tuple[Any, ...]:
        return Factory, (self.make_env, self._training)


class _Closing(gym.Wrapper):
    def __init__(self, env: gym.Env, close: Callable[[], None]) -> None:
        super().__init__(env)
        self._close = close

    def close(self) -> None:
        self._close()


@contextmanager
def open_envs(make_env: Callable[[], Any], count: int) -> Iterator[list[gym.Env]]:
    """Several single envs to play in step, which are closed afterwards."""
    with closing(Factory(make_env)) as factory:
        envs = factory.open(count)
        if not isinstance(envs, SingleEnvs) or len(envs.vacancies((), count)) < count:
            raise UsageError("For a batch, make_env must build a new env at each call.")
        yield list(map(envs.single, range(count)))


def cut_short(
    make_env: Callable[[], Any], max_steps: int | None, training: Any = None
) -> Callable[[], Any]:
    """The same factory under a time limit, if there is one.

    `training` is as for `Factory`. The limit lies above its wrappers, which may skip frames.
    """
    return make_env if max_steps is None else partial(_time_limited, make_env, max_steps, training)


def _time_limited(make_env: Callable[[], Any], max_steps: int, training: Any) -> Any:
    envs = (factory := Factory(make_env, training)).open(1)
    if isinstance(envs, BatchedEnvs):
        return TimeLimited(envs.env, max_steps, factory.close)
    return gym.wrappers.TimeLimit(_Closing(envs.env, factory.close), max_steps)


def _is_vec_env(env: Any) -> bool:
    return any(base.__name__ == "VecEnv" for base in type(env).__mro__)


def _members(env: Any) -> list[Any]:
    """The single envs in it that live in this process."""
    return [env] if isinstance(env, gym.Env) else list(vars(env.unwrapped).get("envs", ()))


def _reachable(root: Any, in_lists: bool) -> set[int]:
    found = {path: slot for path, slot in object_graph.walk([root]).items() if len(path) > 1}
    logs = {path for path, slot in found.items() if isinstance(slot.holder, list) and not in_lists}
    return {
        id(slot.get())
        for path, slot in found.items()
        if not any(path[:depth] in logs for depth in range(2, len(path) + 1))
    }


def _free_renderer(env: Any) -> None:
    """Left to the garbage collector, it would free another env's buffers, and black it out."""
    if (viewer := mujoco_viewer(env)) is not None:
        viewer.make_context_current()
        viewer.con.free()
