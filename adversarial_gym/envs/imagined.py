"""A world model as a Gymnasium env, single or batched. No simulator runs."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from adversarial_gym import zoo
from adversarial_gym.runtime.arguments import require_choice, require_count
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.stored_files import PathLike
from adversarial_gym.spaces.batches import take
from adversarial_gym.world_model.experience import from_bytes
from adversarial_gym.world_model.model import KIND, Dream, WorldModel

_METADATA: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 25}


class _Episodes:
    """What the two envs share: imagined episodes, in the source env's own terms."""

    def __init__(
        self,
        model: WorldModel | PathLike,
        horizon: int,
        stochastic: bool,
        device: str,
        render_mode: str | None,
    ) -> None:
        require_count(1, horizon=horizon)
        require_choice((None, "rgb_array"), render_mode=render_mode)
        if not isinstance(model, WorldModel):
            model = WorldModel.load(zoo.locate(model, KIND))
        self._model, self._horizon = model.to(resolve_device(device)), horizon
        self.layout, self.codec = model.spaces.layout, model.spaces.codec
        self._sampler = torch.Generator() if stochastic else None
        self._dream: Dream | None = None

    @property
    def dream(self) -> Dream:
        if self._dream is None:
            raise gym.error.ResetNeeded("Call reset() first.")
        return self._dream

    def begin(self, generators: Sequence[np.random.Generator]) -> None:
        self._dream = Dream(self._model, self._draw_starts(generators))
        self._steps = np.zeros(len(generators), int)
        if self._sampler is not None:
            self._sampler.manual_seed(int(generators[0].integers(2**63)))

    def restart(self, rows: np.ndarray, generators: Sequence[np.random.Generator]) -> None:
        if rows.any():
            starts = self._draw_starts(list(compress(generators, rows)))
            self.dream.restart(torch.from_numpy(rows), starts)
            self._steps[rows] = 0

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rewards, ends = self.dream.step(self._encode(np.asarray(actions)), self._sampler)
        self._steps += 1
        return rewards.double().numpy(), ends.numpy(), self._steps >= self._horizon

    def observations(self) -> Any:
        planes = from_bytes(self.dream.images, self.layout)
        batch: Any = self.layout.from_planes(planes).numpy().copy()
        for name in reversed(self.layout.path):
            batch = {name: batch}
        return batch

    def frames(self) -> tuple[np.ndarray, ...]:
        batch = self.observations()
        return tuple(self.layout.newest_frame(take(batch, row)) for row in range(len(self._steps)))

    def _draw_starts(self, generators: Sequence[np.random.Generator]) -> torch.Tensor:
        starts = self._model.starts
        return starts[[int(generator.integers(len(starts))) for generator in generators]]

    def _encode(self, actions: np.ndarray) -> torch.Tensor:
        space = self.codec.space
        valid = actions.shape == (len(self._steps), *space.shape) and actions.dtype.kind in "iuf"
        if valid and self.codec.discrete:
            valid = bool(np.isin(actions, np.arange(space.start, space.start + space.n)).all())
        if not (valid and np.isfinite(actions).all()):
            raise UsageError(f"Expected an action of {space} for each episode, not {actions!r}.")
        bounded = actions if self.codec.discrete else actions.clip(space.low, space.high)
        return self.codec.encode(torch.tensor(bounded))


class WorldModelEnv(gym.Env):
    """Episodes that a world model imagines, each from one of its stored real observations.

    Args:
        model: From `train_world_model`, a checkpoint's folder, or a shipped name.
        horizon: Episodes are truncated after this many steps, since errors add up.
        stochastic: Sample each token, and the episode's end. By default the likeliest is taken.
    """

    metadata = _METADATA

    def __init__(
        self,
        model: WorldModel | PathLike,
        *,
        horizon: int = 50,
        stochastic: bool = False,
        device: str = "cpu",
        render_mode: str | None = None,
    ) -> None:
        self._episodes = _Episodes(model, horizon, stochastic, device, render_mode)
        self.observation_space = self._episodes.layout.observation_space
        self.action_space, self.render_mode = self._episodes.codec.space, render_mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._episodes.begin([self.np_random])
        return take(self._episodes.observations(), 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        (reward,), (terminated,), (truncated,) = self._episodes.step([action])
        observation = take(self._episodes.observations(), 0)
        return observation, float(reward), bool(terminated), bool(truncated), {}

    def render(self) -> Any:
        return self._episodes.frames()[0] if self.render_mode else None


class WorldModelVectorEnv(VectorEnv):
    """`num_envs` of `WorldModelEnv` in one batch. torchrl needs `autoreset_mode="SameStep"`."""

    def __init__(
        self,
        model: WorldModel | PathLike,
        num_envs: int = 1,
        *,
        horizon: int = 50,
        stochastic: bool = False,
        device: str = "cpu",
        render_mode: str | None = None,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
    ) -> None:
        require_count(1, num_envs=num_envs)
        self._episodes = _Episodes(model, horizon, stochastic, device, render_mode)
        self.num_envs, self.render_mode = num_envs, render_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {**_METADATA, "autoreset_mode": self.autoreset_mode}
        self.single_observation_space = self._episodes.layout.observation_space
        self.single_action_space = self._episodes.codec.space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._generators = [seeding.np_random()[0] for _ in range(num_envs)]
        self._ended = np.zeros(num_envs, bool)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed
        if seeds is not None and len(seeds) != self.num_envs:
            raise UsageError(f"Expected {self.num_envs} seeds, not {seed!r}.")
        mask = (options or {}).get("reset_mask")
        rows = np.ones(self.num_envs, bool) if mask is None else np.asarray(mask, bool)
        for row, own in enumerate(seeds or ()):
            if own is not None and rows[row]:
                self._generators[row] = seeding.np_random(own)[0]
        if rows.all():
            self._episodes.begin(self._generators)
        else:
            self._episodes.restart(rows, self._generators)
        self._ended[rows] = False
        return self._episodes.observations(), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        episodes, info = self._episodes, dict[str, Any]()
        rewards, terminated, truncated = episodes.step(actions)
        if self.autoreset_mode == AutoresetMode.NEXT_STEP:
            episodes.restart(self._ended, self._generators)
            for outcome in (rewards, terminated, truncated):
                outcome[self._ended] = 0
        self._ended = terminated | truncated
        if self.autoreset_mode == AutoresetMode.SAME_STEP and self._ended.any():
            last = episodes.observations()
            for row in self._ended.nonzero()[0]:
                info = self._add_info(info, {"final_obs": take(last, row), "final_info": {}}, row)
            episodes.restart(self._ended, self._generators)
        return episodes.observations(), rewards, terminated, truncated, info

    def render(self) -> Any:
        return self._episodes.frames() if self.render_mode else None
