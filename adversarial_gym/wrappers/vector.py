"""The wrappers for Gymnasium's vector envs."""

import copy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from adversarial_gym.attacks.loading import AttackLike
from adversarial_gym.playing.batched import FINAL, as_vector_env, is_batched
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import stack, take, to_numpy
from adversarial_gym.wrappers.change import Change, NaturalChange
from adversarial_gym.wrappers.perturber import Controls, Perturber


class _VectorWrapper(gym.vector.VectorWrapper):
    """It works in every autoreset mode, and changes `info["final_obs"]` too."""

    _change: Change

    def __init__(self, env: Any, siblings: str) -> None:
        if not is_batched(env):
            raise UsageError(f"{env!r} is not a Gymnasium vector env. Use {siblings}.")
        super().__init__(env := as_vector_env(env))
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._steps = np.zeros(env.num_envs, np.int64)
        self._clean: Any = None

    @property
    def clean_observation(self) -> Any:
        """A copy of the latest batch as the envs gave it."""
        return copy.deepcopy(self._clean)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask")  # read first: the env removes it
        batch, info = self._change.resetting(partial(self.env.reset, seed=seed, options=options))
        if seeds := [each for each in np.ravel(seed) if each is not None]:
            self._change.seed(int(seeds[0]))
        if self._clean is None:
            mask = None
        self._steps[slice(None) if mask is None else mask] = 0
        return self._observe(batch, info, mask)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        result = self._change.stepping(partial(self.env.step, actions))
        batch, rewards, terminated, truncated, info = result
        done = np.logical_or(to_numpy(terminated), to_numpy(truncated))
        if done.any():
            self._change.end_episode()
        self._steps += 1
        for name in FINAL if done.any() else ():
            if name in info:
                info = {**info, name: self._change_final(info[name], done)}
        if self._mode is AutoresetMode.SAME_STEP:
            self._steps[done] = 0
        batch, info = self._observe(batch, info)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._steps[done] = -1
        return batch, rewards, terminated, truncated, info

    def render(self) -> Any:
        return self._change.stepping(self.env.render)

    def _observe(
        self, batch: Any, info: dict[str, Any], rows: np.ndarray | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if isinstance(info, list):
            raise UsageError(f"Put DictInfoToList outside {type(self).__name__}.")
        self._clean = batch
        present = np.ones(self.num_envs, bool) if rows is None else rows
        batch, report = self._change.of_rows(batch, self._steps, present)
        return batch, {**info, **report, **{f"_{key}": present.copy() for key in report}}

    def _change_final(self, final: Any, done: np.ndarray) -> Any:
        """Gymnasium keeps an object for each env, and ManiSkill a batch."""
        rows, every = np.flatnonzero(done), [take(final, row) for row in range(self.num_envs)]
        last = stack([every[row] for row in rows])
        changed, _ = self._change.in_episodes(last, self._steps[rows], rows)
        for index, row in enumerate(rows):
            every[row] = take(changed, index)
        return np.fromiter(every, object) if getattr(final, "dtype", None) == "O" else stack(every)


class AdversarialVectorWrapper(_VectorWrapper, Controls):
    """`AdversarialObservationWrapper` for a vector env, with its arguments and its info keys.

    Examples:
        >>> envs = AdversarialVectorWrapper(gym.make_vec("AdvDMC/CheetahRun-v0", 2), "brightness")
        >>> envs.reset(seed=0)[1]["attack_applied"]
        array([ True,  True])
        >>> envs.close()
    """

    def __init__(self, env: gym.vector.VectorEnv, attack: AttackLike, **arguments: Any) -> None:
        siblings = (
            "AdversarialObservationWrapper for one env, or AdversarialVecEnv for SB3's VecEnv"
        )
        super().__init__(env, siblings)
        spaces = self.single_observation_space, self.single_action_space
        self._change = perturber = Perturber(*spaces, attack, **arguments)
        perturber.refuse_shared_state()


class NaturalShiftVectorWrapper(_VectorWrapper):
    """`NaturalShiftWrapper` for a vector env."""

    def __init__(self, env: gym.vector.VectorEnv, **arguments: Any) -> None:
        super().__init__(
            env, "NaturalShiftWrapper for one env, or NaturalShiftVecEnv for SB3's VecEnv"
        )
        self._change = NaturalChange(self.single_observation_space, self.env, **arguments)
