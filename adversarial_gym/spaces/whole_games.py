"""Under wrappers for training, an episode is still a whole game, with the game's own rewards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, SupportsFloat

import gymnasium as gym

# By name, since CleanRL and others keep copies of Stable-Baselines3's classes.
_LIVES, _CLIPS = "EpisodicLifeEnv", "ClipRewardEnv"
_Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the env itself, also through a view of a vector env."""
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from layers(env.env)
    elif isinstance(env, View) and env.viewed is not None:
        yield from layers(env.viewed)


class View:
    """An env of ours that plays another, without being one of Gymnasium's wrappers."""

    viewed: Any = None


def whole_games(env: gym.Env, monitored: bool = False) -> gym.Env:
    """The agent sees what it saw in training, a reset after each life included."""
    done = any(isinstance(layer, _WholeGames) for layer in layers(env))
    scoreboard = None if done else Scoreboard.of(env, monitored)
    return env if scoreboard is None else _WholeGames(env, scoreboard)


@contextmanager
def as_found(env: gym.Env) -> Iterator[None]:
    """Afterwards, undo what playing it as in training did to the env and its wrappers."""
    found = [
        (layer, name, vars(layer)[name])
        for layer in layers(env)
        for name in ("env", "terminal_on_life_loss", "_frameskip")
        if name in vars(layer)
    ]
    yield
    for layer, name, value in found:
        setattr(layer, name, value)


class Scoreboard(gym.Wrapper):
    """Sits beneath the wrappers that end an episode with a life, or reshape its rewards."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._reward, self._over = 0.0, False
        self._lives: list[Any] = []

    @classmethod
    def of(cls, env: gym.Env, monitored: bool = False) -> "Scoreboard | None":
        """Inserted, if there are such wrappers. SB3 scores at its `Monitor`, if `monitored`."""
        chain, names = list(layers(env)), {_LIVES, _CLIPS}
        if hasattr(env.unwrapped, "ale"):
            names.add("ClipReward")
        if monitored:
            names.add("Monitor")
        for layer in chain:
            if isinstance(layer, gym.wrappers.AtariPreprocessing):
                layer.terminal_on_life_loss = False
        found = [each for each in chain if isinstance(each, cls) or type(each).__name__ in names]
        if not found:
            return None
        if not isinstance(scoreboard := found[-1], cls):
            scoreboard = found[-1].env = cls(found[-1].env)
        scoreboard._lives = [layer for layer in found if type(layer).__name__ == _LIVES]
        return scoreboard

    def new_game(self) -> None:
        """Call it before a reset, which would otherwise only go on to the next life."""
        self._reward, self._over = 0.0, False
        for layer in self._lives:
            layer.was_real_done = True

    def take(self, done: bool) -> tuple[float, bool]:
        """The reward since the last call, and whether an end that was reported is the game's."""
        reward, self._reward = self._reward, 0.0
        lost_a_life = any(not layer.was_real_done for layer in self._lives) and not self._over
        return reward, done and not lost_a_life

    def step(self, action: Any) -> _Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not self._over:  # a VecEnv has begun the next game by the time that it is asked
            self._reward += float(reward)
        self._over = self._over or terminated or truncated
        return observation, reward, terminated, truncated, info


class _WholeGames(gym.Wrapper):
    def __init__(self, env: gym.Env, scoreboard: Scoreboard) -> None:
        super().__init__(env)
        self._scoreboard = scoreboard

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._scoreboard.new_game()
        return self.env.reset(**options)

    def step(self, action: Any) -> _Step:
        observation, _, terminated, truncated, info = self.env.step(action)
        reward, over = self._scoreboard.take(terminated)
        if terminated and not (over or truncated):
            observation, _ = self.env.reset()
        return observation, reward, over, truncated, info
