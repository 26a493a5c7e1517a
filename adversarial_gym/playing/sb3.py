"""A `VecEnv` as a Gymnasium vector env, and a bare env wrapped as a saved model expects."""

import copy
from collections.abc import Sequence
from itertools import chain
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.atari_wrappers import (
    AtariWrapper,
    ClipRewardEnv,
    EpisodicLifeEnv,
    MaxAndSkipEnv,
)

from adversarial_gym.playing.batched import BatchedEnvs, as_vector_env, is_batched
from adversarial_gym.playing.envs import FirstRow
from adversarial_gym.playing.outcomes import numbers_of
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import MASKS, action_codec
from adversarial_gym.spaces.batches import map_arrays, stack, take
from adversarial_gym.spaces.whole_games import Scoreboard, View, layers, whole_games
from adversarial_gym.victims.adapters.sb3.normalisation import Normalisation
from adversarial_gym.victims.adapters.sb3.policies import TrainingEnv

_BOOKKEEPING = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)


class VecEnvRows(gym.vector.VectorEnv, View):
    """With raw pixels and rewards, and whole games.

    A maskable policy's masks go into the observations, where they reach it in every probe.
    """

    def __init__(self, venv: Any, masked: bool) -> None:
        self._venv, self.normalisation = _without_normalising(venv)
        self.leaves_raw = self._venv is not venv and self.normalisation is None
        """Whether it has a `VecNormalize` that is only for rewards."""
        self.num_envs, self._masked = venv.num_envs, masked
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.single_action_space = self._venv.action_space
        self.single_observation_space = space = self.trained_space = self._venv.observation_space
        if masked:
            masks = spaces.MultiBinary(action_codec(self.single_action_space).size)
            entries = dict(space) if isinstance(space, spaces.Dict) else {"observation": space}
            self.single_observation_space = spaces.Dict({**entries, MASKS: masks})
        base = self._venv.unwrapped
        self.envs = getattr(base, "envs", [])
        self.viewed = self.envs[0] if self.envs else None
        self.spec = getattr(self.viewed, "spec", None)
        self._scoreboards = [Scoreboard.of(env, monitored=True) for env in self.envs]
        trains = (base.env_is_wrapped(kind, 0)[0] for kind in (ClipRewardEnv, EpisodicLifeEnv))
        if not self.envs and any(trains):
            raise UsageError(
                "Whole games cannot be scored in another process. Build the env with DummyVecEnv, "
                "which is make_atari_env's default."
            )

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if isinstance(seed, list):  # `seed` sets them, but only to consecutive ones
            self._venv.unwrapped._seeds = seed
        elif seed is not None:
            self._venv.seed(seed)
        for scoreboard in filter(None, self._scoreboards):
            scoreboard.new_game()
        return self._observe(self._venv.reset()), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        batch, rewards, dones, infos = self._venv.step(actions)
        rewards, dones = np.array(rewards, float), np.array(dones, bool)
        for row, scoreboard in enumerate(self._scoreboards):
            if scoreboard is not None:
                rewards[row], dones[row] = scoreboard.take(dones[row])
        truncated = dones & [bool(info.get("TimeLimit.truncated")) for info in infos]
        info = _as_columns(infos)
        if dones.any():
            last = [x.get("terminal_observation", take(batch, n)) for n, x in enumerate(infos)]
            info["final_obs"] = self._observe(stack(last))
        return self._observe(batch), rewards, dones & ~truncated, truncated, info

    def _observe(self, batch: Any) -> Any:
        batch = map_arrays(np.array, batch)
        if not self._masked:
            return batch
        masks = np.int8(self._venv.env_method("action_masks")).reshape(self.num_envs, -1)
        return {**(batch if isinstance(batch, dict) else {"observation": batch}), MASKS: masks}


def _as_columns(infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """An array for each key of a number, and under `_key` a mask if some rows lack it."""
    rows, columns = list(map(numbers_of, infos)), {}
    for key in dict.fromkeys(chain(*rows)):
        columns[key] = np.array([row.get(key, 0.0) for row in rows])
        if not all(given := [key in row for row in rows]):
            columns[f"_{key}"] = np.array(given)
    return columns


def as_in_training(env: Any, training: TrainingEnv | None) -> Any:
    """An env or a `VecEnv`, as the engine plays it, and as the model saw it if there is one."""
    masked = training is not None and training.masked
    if training is not None and isinstance(env, gym.Env) and not is_batched(env):
        env = _with_wrappers(env, training)
        env = vec_env.DummyVecEnv([lambda: env]) if masked and isinstance(env, gym.Env) else env
    if isinstance(env, vec_env.VecEnv):
        env = VecEnvRows(env, masked)
        space = env.trained_space
    elif is_batched(env):
        space = as_vector_env(env).single_observation_space
    else:
        space = env.observation_space
    if training is not None and _stacked_frames(space, training.observation_space) != 1:
        raise UsageError(
            f"The model was trained on {training.observation_space}, and the env gives {space}. "
            "Pass a factory that builds the env as it was in training."
        )
    if isinstance(env, VecEnvRows) and len(env.envs) == 1:  # more of it can then be built
        return FirstRow(BatchedEnvs(env))
    return env if is_batched(env) else whole_games(env, monitored=training is not None)


def _with_wrappers(env: gym.Env, training: TrainingEnv) -> Any:
    """Add what a model was evidently trained behind: RL Zoo's wrappers, Atari's, a frame stack."""
    trained, recipe, _, trusted = training
    if any(isinstance(layer, VecEnvRows) for layer in layers(env)):
        return env
    skipped = _skips_frames(env)
    listed = _wrappers(recipe.get("env_wrapper"), trusted)
    above = _wrappers(recipe.get("vec_env_wrapper"), trusted)
    if listed or above:
        env = _with_listed(env, listed)
    if hasattr(env.unwrapped, "ale") and not _stacked_frames(env.observation_space, trained):
        env = AtariWrapper(env)
    if _skips_frames(env) and not skipped:  # ALE's v5 games would skip four of their own for each
        vars(env.unwrapped)["_frameskip"] = _emulators_skip(recipe)
    frames = _stacked_frames(env.observation_space, trained)
    if frames <= 1 and not above:
        return env
    venv: Any = vec_env.DummyVecEnv([lambda: env])
    for kind, options in above:
        venv = kind(venv, **options)
    return vec_env.VecFrameStack(venv, frames) if frames > 1 else venv


def _with_listed(env: gym.Env, listed: list[tuple[Any, dict[str, Any]]]) -> gym.Env:
    """Those of RL Zoo's wrappers that it lacks. The Zoo keeps the score beneath them all."""
    kinds = [kind for kind, _ in listed if kind is not gym.wrappers.TimeLimit]  # `make` adds one
    present = [layer for layer in layers(env) if type(layer) in kinds]
    if present:
        present[-1].env = Scoreboard(present[-1].env)
    else:
        env = Scoreboard(env)
    for kind, options in listed:
        if kind not in map(type, present):
            env = kind(env, **options)
    return env


def _skips_frames(env: gym.Env) -> bool:
    return hasattr(env.unwrapped, "ale") and MaxAndSkipEnv in map(type, layers(env))


def _emulators_skip(recipe: dict[str, Any]) -> Any:
    """The frames that the emulator itself skipped in training. By default it skipped none."""
    registered = getattr(gym.registry.get(recipe.get("env", "")), "kwargs", {})
    return {**registered, **recipe.get("env_kwargs", {})}.get("frameskip", 1)


def _stacked_frames(space: Any, trained: Any) -> int:
    """How many of the env's observations make one of the model's, or 0 if none do."""
    if isinstance(trained, spaces.Dict):
        if not isinstance(space, spaces.Dict) or trained.keys() - space.keys():
            return 0
        counts = {_frames(space[key].shape, trained[key].shape) for key in trained}
        return counts.pop() if len(counts) == 1 else 0
    return _frames(space.shape, trained.shape)


def _frames(shape: Any, trained: Any) -> int:
    if shape == trained or not shape or len(shape) != len(trained):
        return int(shape == trained)
    for own in (shape, (shape[-1], *shape[:-1])):
        if own[1:] == trained[1:] and trained[0] % own[0] == 0:
            return trained[0] // own[0]
    if shape[:-1] == trained[:-1] and trained[-1] % shape[-1] == 0:
        return trained[-1] // shape[-1]
    return 0


def _wrappers(names: Any, trusted: bool) -> list[tuple[Any, dict[str, Any]]]:
    """RL Zoo lists each as a dotted name, or as a dict from one to its arguments."""
    entries = names if isinstance(names, list) else [names] if names else []
    pairs: Any = [
        next(iter(each.items())) if isinstance(each, dict) else (each, {}) for each in entries
    ]
    try:
        found = [(resolve_name(name), options or {}) for name, options in pairs]
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"The RL Zoo run needs a wrapper that cannot be imported: {error}"
        ) from error
    for kind, _ in () if trusted else found:
        if not (isinstance(kind, type) and issubclass(kind, gym.Wrapper | vec_env.VecEnvWrapper)):
            raise UsageError(f"A checkpoint may only name wrapper classes, and {kind!r} is none.")
    return found


def _without_normalising(venv: Any) -> tuple[Any, Normalisation | None]:
    """The wrappers above `VecNormalize` were built for its floats, so they are built again."""
    above, layer = [], venv
    while isinstance(layer, vec_env.VecEnvWrapper) and not isinstance(layer, vec_env.VecNormalize):
        above.append(layer)
        layer = layer.venv
    if not isinstance(layer, vec_env.VecNormalize):
        return venv, None
    raw, statistics = layer.venv, Normalisation.of(layer)
    if statistics is not None and isinstance(raw.observation_space, spaces.Dict):
        space: Any = copy.deepcopy(raw.observation_space)
        raw.observation_space = space
        for key in map(str, statistics.entries):  # VecNormalize rewrites an image's space in place
            if len(space[key].shape) == 3 and np.all(space[key].high == statistics.clip):
                space[key] = spaces.Box(0, 255, space[key].shape, np.uint8)
    for wrapper in reversed(above):
        if isinstance(wrapper, vec_env.VecFrameStack):
            stacks: Any = wrapper.stacked_obs
            each = getattr(stacks, "sub_stacked_observations", {None: stacks})
            orders = {key: "first" if s.channels_first else "last" for key, s in each.items()}
            raw = vec_env.VecFrameStack(raw, stacks.n_stack, orders.get(None, orders))
        elif isinstance(wrapper, vec_env.VecTransposeImage):
            raw = vec_env.VecTransposeImage(raw, wrapper.skip)
        elif not isinstance(wrapper, _BOOKKEEPING):
            raise UsageError(
                f"{type(wrapper).__name__} lies above VecNormalize, where the pixels are gone. "
                "Put VecNormalize last, or move that wrapper's work into the victim."
            )
    return raw, statistics
