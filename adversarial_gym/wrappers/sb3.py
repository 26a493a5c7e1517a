"""The wrappers for Stable-Baselines3's `VecEnv`."""

import copy
from typing import Any

import numpy as np

from adversarial_gym.attacks.loading import AttackLike
from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import stack, take
from adversarial_gym.wrappers.change import Change, NaturalChange
from adversarial_gym.wrappers.perturber import Controls, Perturber

require_extra("sb3", "AdversarialVecEnv", "stable_baselines3")
from stable_baselines3.common import vec_env  # noqa: E402

_CONTROLS = ("epsilon", "probability", "victim_queries")


class _VecEnvWrapper(vec_env.VecEnvWrapper):
    """It changes `info["terminal_observation"]` too, and `seed()` reseeds the change."""

    _change: Change

    def __init__(self, venv: vec_env.VecEnv) -> None:
        if not isinstance(venv, vec_env.VecEnv):
            raise UsageError(f"{venv!r} is not a Stable-Baselines3 VecEnv.")
        if _rescales_images(vec_env.unwrap_vec_normalize(venv)):
            raise UsageError(
                f"VecNormalize has rescaled the pixels. Put {type(self).__name__} beneath it."
            )
        super().__init__(venv)
        self._steps = np.zeros(venv.num_envs, np.int64)
        self._clean: Any = None

    @property
    def clean_observation(self) -> Any:
        """A copy of the latest batch as the envs gave it."""
        return copy.deepcopy(self._clean)

    def reset(self) -> Any:
        # A seed waits in the innermost env until this reset, even if it was set before wrapping.
        if (seed := self.unwrapped._seeds[0]) is not None:
            self._change.seed(seed)
        self._steps[:] = 0
        self._clean = self._change.resetting(self.venv.reset)
        return self._change.in_episodes(self._clean, self._steps)[0]

    def step_wait(self) -> Any:
        self._clean, rewards, dones, infos = self._change.stepping(self.venv.step_wait)
        if dones.any():
            self._change.end_episode()
        infos = [dict(info) for info in infos]
        self._steps += 1
        if rows := [row for row, info in enumerate(infos) if "terminal_observation" in info]:
            last = stack([infos[row]["terminal_observation"] for row in rows])
            last, _ = self._change.in_episodes(last, self._steps[rows], rows)
            for index, row in enumerate(rows):
                infos[row]["terminal_observation"] = take(last, index)
        self._steps[dones] = 0
        batch, report = self._change.in_episodes(self._clean, self._steps)
        for row, info in enumerate(infos):
            info.update(take(report, row))
        return batch, rewards, dones, infos


class AdversarialVecEnv(_VecEnvWrapper, Controls):
    """`AdversarialObservationWrapper` for a `VecEnv`. Put it outside `VecFrameStack`."""

    def __init__(self, venv: vec_env.VecEnv, attack: AttackLike, **arguments: Any) -> None:
        super().__init__(venv)
        spaces = venv.observation_space, venv.action_space
        self._change = perturber = Perturber(*spaces, attack, **arguments)
        perturber.refuse_shared_state()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if attr_name not in _CONTROLS:
            return super().get_attr(attr_name, indices)
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        if attr_name not in _CONTROLS:
            return super().set_attr(attr_name, value, indices)
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise UsageError(f"{attr_name} is the same for all envs, so set it without indices.")
        return setattr(self, attr_name, value)


class NaturalShiftVecEnv(_VecEnvWrapper):
    """`NaturalShiftWrapper` for a `VecEnv`. Put it beneath any `VecNormalize`."""

    def __init__(self, venv: vec_env.VecEnv, **arguments: Any) -> None:
        super().__init__(venv)
        self._change = NaturalChange(venv.observation_space, venv.unwrapped, **arguments)


def _rescales_images(normaliser: Any) -> bool:
    if normaliser is None or not normaliser.norm_obs:
        return False
    moments = normaliser.obs_rms
    entries = moments.values() if isinstance(moments, dict) else [moments]
    return any(each.mean.ndim > 1 for each in entries)
