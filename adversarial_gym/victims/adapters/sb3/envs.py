"""A `VecEnv` as one Gymnasium env, and a bare env wrapped as a saved model expects."""

import copy
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.atari_wrappers import AtariWrapper, ClipRewardEnv, EpisodicLifeEnv

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import MASKS, action_codec
from adversarial_gym.spaces.batches import map_arrays, stack, take
from adversarial_gym.spaces.whole_games import Scoreboard, layers
from adversarial_gym.victims.adapters.sb3.normalisation import Normalisation
from adversarial_gym.victims.adapters.sb3.policies import TrainingEnv

_BOOKKEEPING = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)


class FirstOfVecEnv(gym.Env):
    """The first env, with raw pixels and rewards. Any others only copy its actions."""

    def __init__(self, venv: Any) -> None:
        self._venv, self.normalisation = _without_normalising(venv)
        self.leaves_raw = self._venv is not venv and self.normalisation is None
        """Whether it has a `VecNormalize` that is only for rewards."""
        self.observation_space = self._venv.observation_space
        self.action_space = self._venv.action_space
        base = self._venv.unwrapped
        self.inner = base.envs[0] if hasattr(base, "envs") else None
        self.spec = None if self.inner is None else self.inner.spec
        self._scoreboard = None if self.inner is None else Scoreboard.of(self.inner, monitored=True)
        if self.inner is None and any(
            base.env_is_wrapped(kind, 0)[0] for kind in (ClipRewardEnv, EpisodicLifeEnv)
        ):
            raise UsageError(
                "Whole games cannot be scored in another process. Build the env with DummyVecEnv, "
                "which is make_atari_env's default."
            )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._venv.seed(seed)
        if self._scoreboard is not None:
            self._scoreboard.new_game()
        return _first(self._venv.reset()), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        batch, rewards, dones, (info, *_) = self._venv.step(stack([action] * self._venv.num_envs))
        reward, done = float(rewards[0]), bool(dones[0])
        if self._scoreboard is not None:
            reward, done = self._scoreboard.take(done)
        truncated = done and bool(info.get("TimeLimit.truncated"))
        observation = info.get("terminal_observation") if done else None
        observation = _first(batch) if observation is None else observation
        return observation, reward, done and not truncated, truncated, {}

    def action_masks(self) -> Any:
        """For a maskable policy."""
        return self._venv.env_method("action_masks", indices=0)[0]

    def close(self) -> None:
        self._venv.close()


class MasksInObservation(gym.ObservationWrapper):
    """There they reach a maskable policy in every probe, batch and replay."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space, size = env.observation_space, action_codec(env.action_space).size
        entries = dict(space) if isinstance(space, spaces.Dict) else {"observation": space}
        self.observation_space = spaces.Dict({**entries, MASKS: spaces.MultiBinary(size)})

    def observation(self, observation: Any) -> Any:
        masks = np.ravel(self.env.get_wrapper_attr("action_masks")()).astype(np.int8)
        entries = observation if isinstance(observation, dict) else {"observation": observation}
        return {**entries, MASKS: masks}


def as_in_training(env: gym.Env, training: TrainingEnv) -> Any:
    """Add what a model was evidently trained behind: RL Zoo's wrappers, Atari's, a frame stack."""
    trained, recipe, _, trusted = training
    if isinstance(env.unwrapped, FirstOfVecEnv) or (
        stacked_frames(env, trained) == 1 and not recipe
    ):
        return env
    for kind, options in _wrappers(recipe.get("env_wrapper"), trusted):
        if not any(type(layer) is kind for layer in layers(env)):
            env = kind(env, **options)
    if hasattr(env.unwrapped, "ale") and not stacked_frames(env, trained):
        env = AtariWrapper(env)
    frames, above = stacked_frames(env, trained), _wrappers(recipe.get("vec_env_wrapper"), trusted)
    if frames <= 1 and not above:
        return env
    venv: Any = vec_env.DummyVecEnv([lambda: env])
    for kind, options in above:
        venv = kind(venv, **options)
    return vec_env.VecFrameStack(venv, frames) if frames > 1 else venv


def stacked_frames(env: gym.Env, trained: Any) -> int:
    """How many of the env's observations make one of the model's, or 0 if none do."""
    space = env.observation_space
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
    return (
        trained[-1] // shape[-1]
        if shape[:-1] == trained[:-1] and not trained[-1] % shape[-1]
        else 0
    )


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


def _first(batch: Any) -> Any:
    return map_arrays(np.array, take(batch, 0))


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
