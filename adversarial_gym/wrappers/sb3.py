"""The wrappers for Stable-Baselines3's `VecEnv`."""

import copy
from typing import Any

import numpy as np

from adversarial_gym.attacks.loading import AttackLike
from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import stack, take
from adversarial_gym.wrappers.batch import BatchAttack, BatchChange
from adversarial_gym.wrappers.natural import BatchShift
from adversarial_gym.wrappers.shared import AttackControls

require_extra("sb3", "AdversarialVecEnv", "stable_baselines3")
from stable_baselines3.common import vec_env  # noqa: E402


class _VecEnvWrapper(vec_env.VecEnvWrapper):
    """It changes `info["terminal_observation"]` too, and `seed()` reseeds the change."""

    _change: BatchChange

    def __init__(self, venv: vec_env.VecEnv) -> None:
        if not isinstance(venv, vec_env.VecEnv):
            raise UsageError(f"{venv!r} is not a Stable-Baselines3 VecEnv.")
        beneath = vec_env.unwrap_vec_normalize(venv)
        shapes = [each.mean.shape for each in _moments(beneath)]
        if any(len(shape) > 1 for shape in shapes):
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
        self._clean = self.venv.reset()
        return self._change(self._clean, self._steps)[0]

    def step_wait(self) -> Any:
        self._clean, rewards, dones, infos = self.venv.step_wait()
        infos = [dict(info) for info in infos]
        self._steps += 1
        if rows := [row for row, info in enumerate(infos) if "terminal_observation" in info]:
            last = stack([infos[row]["terminal_observation"] for row in rows])
            last, _ = self._change(last, self._steps[rows], rows)
            for index, row in enumerate(rows):
                infos[row]["terminal_observation"] = take(last, index)
        self._steps[dones] = 0
        batch, report = self._change(self._clean, self._steps)
        for row, info in enumerate(infos):
            info.update(take(report, row))
        return batch, rewards, dones, infos


class AdversarialVecEnv(_VecEnvWrapper, AttackControls):
    """`AdversarialObservationWrapper` for a `VecEnv`. Put it outside `VecFrameStack`."""

    def __init__(self, venv: vec_env.VecEnv, attack: AttackLike, **arguments: Any) -> None:
        super().__init__(venv)
        spaces = venv.observation_space, venv.action_space
        self._change = batch = BatchAttack(attack, *spaces, **arguments)
        batch.share_controls(self)


class NaturalShiftVecEnv(_VecEnvWrapper):
    """`NaturalShiftWrapper` for a `VecEnv`. Put it beneath any `VecNormalize`."""

    def __init__(self, venv: vec_env.VecEnv, **arguments: Any) -> None:
        super().__init__(venv)
        self._change = BatchShift(venv.observation_space, **arguments)


def _moments(normaliser: Any) -> list[Any]:
    if normaliser is None or not normaliser.norm_obs:
        return []
    moments = normaliser.obs_rms
    return list(moments.values()) if isinstance(moments, dict) else [moments]
