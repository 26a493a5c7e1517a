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
        self._batch = WorldModelVectorEnv(
            model,
            horizon=horizon,
            stochastic=stochastic,
            device=device,
            render_mode=render_mode,
            autoreset_mode=AutoresetMode.DISABLED,
        )
        self.observation_space = self._batch.single_observation_space
        self.action_space, self.render_mode = self._batch.single_action_space, render_mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._batch._generators = [self.np_random]
        observations, info = self._batch.reset()
        return take(observations, 0), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, (reward,), (terminated,), (truncated,), info = self._batch.step([action])
        return take(observations, 0), float(reward), bool(terminated), bool(truncated), info

    def render(self) -> Any:
        return self._batch.render()[0] if self.render_mode else None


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
        require_count(1, num_envs=num_envs, horizon=horizon)
        require_choice((None, "rgb_array"), render_mode=render_mode)
        if not isinstance(model, WorldModel):
            model = WorldModel.load(zoo.locate(model, KIND))
        self._model, self._horizon = model.to(resolve_device(device)), horizon
        self._layout, self._codec = model.spaces.layout, model.spaces.codec
        self.num_envs, self.render_mode = num_envs, render_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {**_METADATA, "autoreset_mode": self.autoreset_mode}
        self.single_observation_space = self._layout.observation_space
        self.single_action_space = self._codec.space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._generators = [seeding.np_random()[0] for _ in range(num_envs)]
        self._sampler = torch.Generator() if stochastic else None
        self._begun: Dream | None = None
        self._steps, self._ended = np.zeros(num_envs, int), np.zeros(num_envs, bool)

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
            self._begun = Dream(self._model, self._start(rows))
            if self._sampler is not None:
                self._sampler.manual_seed(int(self._generators[0].integers(2**63)))
        else:
            self._restart(rows)
        self._ended[rows] = False
        return self._observations(), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        paid, ends = self._dream.step(self._encode(np.asarray(actions)), self._sampler)
        self._steps += 1
        rewards, terminated = paid.double().numpy(), ends.numpy()
        truncated = self._steps >= self._horizon
        if self.autoreset_mode == AutoresetMode.NEXT_STEP:
            self._restart(self._ended)
            for outcome in (rewards, terminated, truncated):
                outcome[self._ended] = 0
        self._ended = terminated | truncated
        info: dict[str, Any] = {}
        if self.autoreset_mode == AutoresetMode.SAME_STEP and self._ended.any():
            last = self._observations()
            for row in self._ended.nonzero()[0]:
                info = self._add_info(info, {"final_obs": take(last, row), "final_info": {}}, row)
            self._restart(self._ended)
        return self._observations(), rewards, terminated, truncated, info

    def render(self) -> Any:
        if not self.render_mode:
            return None
        batch = self._observations()
        return tuple(self._layout.newest_frame(take(batch, row)) for row in range(self.num_envs))

    @property
    def _dream(self) -> Dream:
        if self._begun is None:
            raise gym.error.ResetNeeded("Call reset() first.")
        return self._begun

    def _start(self, rows: np.ndarray) -> torch.Tensor:
        """Count these rows' steps anew, and draw their first observations."""
        self._steps[rows] = 0
        starts, generators = self._model.starts, compress(self._generators, rows)
        return starts[[int(generator.integers(len(starts))) for generator in generators]]

    def _restart(self, rows: np.ndarray) -> None:
        if rows.any():
            self._dream.restart(torch.from_numpy(rows), self._start(rows))

    def _observations(self) -> Any:
        planes = from_bytes(self._dream.images, self._layout)
        batch: Any = self._layout.from_planes(planes).numpy().copy()
        for name in reversed(self._layout.path):
            batch = {name: batch}
        return batch

    def _encode(self, actions: np.ndarray) -> torch.Tensor:
        space = self._codec.space
        valid = actions.shape == (self.num_envs, *space.shape) and actions.dtype.kind in "iuf"
        if valid and self._codec.discrete:
            valid = bool(np.isin(actions, np.arange(space.start, space.start + space.n)).all())
        if not (valid and np.isfinite(actions).all()):
            raise UsageError(f"Expected an action of {space} for each episode, not {actions!r}.")
        bounded = actions if self._codec.discrete else actions.clip(space.low, space.high)
        return self._codec.encode(torch.tensor(bounded))
