"""Calling a user's `make_env`."""

from collections.abc import Callable

import gymnasium as gym

from adversarial_gym.core.errors import UsageError


def build_env(make_env: Callable[[], gym.Env]) -> gym.Env:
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
    if not isinstance(env, gym.Env):
        raise UsageError(f"make_env must return a single gymnasium.Env, not {env!r}.")
    return env


def cut_short(make_env: Callable[[], gym.Env], max_steps: int | None) -> Callable[[], gym.Env]:
    if max_steps is None:
        return make_env
    return lambda: gym.wrappers.TimeLimit(build_env(make_env), max_steps)
