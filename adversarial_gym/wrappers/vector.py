"""The wrappers for Gymnasium's vector envs."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from adversarial_gym.attacks.loading import AttackLike
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import stack, take
from adversarial_gym.wrappers.batch import BatchAttack, BatchChange
from adversarial_gym.wrappers.natural import BatchShift
from adversarial_gym.wrappers.shared import AttackControls


class _VectorWrapper(gym.vector.VectorWrapper):
    """It works in every autoreset mode, and changes `info["final_obs"]` too."""

    _change: BatchChange

    def __init__(self, env: gym.vector.VectorEnv, siblings: str) -> None:
        if not isinstance(env, gym.vector.VectorEnv):
            raise UsageError(f"{env!r} is not a Gymnasium vector env. Use {siblings}.")
        super().__init__(env)
        mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resets_on_next_step = mode is AutoresetMode.NEXT_STEP
        self._resets_on_same_step = mode is AutoresetMode.SAME_STEP
        self._steps = np.zeros(env.num_envs, np.int64)
        self._clean: Any = None
        self._delivered: Any = None

    @property
    def clean_observation(self) -> Any:
        """A copy of the latest batch as the envs gave it."""
        return copy.deepcopy(self._clean)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask")  # read first: the env removes it
        batch, info = self.env.reset(seed=seed, options=options)
        if seeds := [each for each in np.ravel(seed) if each is not None]:
            self._change.seed(int(seeds[0]))
        if self._delivered is None:
            mask = None
        self._steps[slice(None) if mask is None else mask] = 0
        return self._observe(batch, info, mask)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        batch, rewards, terminated, truncated, info = self.env.step(actions)
        done = np.logical_or(terminated, truncated)
        self._steps += 1
        if "final_obs" in info and done.any():
            info = {**info, "final_obs": self._change_final(info["final_obs"], done)}
        if self._resets_on_same_step:
            self._steps[done] = 0
        batch, info = self._observe(batch, info)
        if self._resets_on_next_step:
            self._steps[done] = -1
        return batch, rewards, terminated, truncated, info

    def _observe(
        self, batch: Any, info: dict[str, Any], rows: np.ndarray | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._clean, layout = batch, self._change.layout
        if rows is None:
            batch, report = self._change(batch, self._steps)
        else:  # the other envs have not moved, so they show what they showed
            batch, report = self._change.of_rows(batch, self._steps, rows)
            pixels = layout.pixels(batch).copy()
            pixels[~rows] = self._delivered[~rows]
            batch = layout.replace(batch, pixels)
        self._delivered = layout.pixels(batch)
        present = np.ones(self.num_envs, bool) if rows is None else rows
        return batch, {**info, **report, **{f"_{key}": present.copy() for key in report}}

    def _change_final(self, final: Any, done: np.ndarray) -> Any:
        rows = np.flatnonzero(done)
        attacked, _ = self._change(stack([final[row] for row in rows]), self._steps[rows], rows)
        final = final.copy()
        for index, row in enumerate(rows):
            final[row] = take(attacked, index)
        return final


class AdversarialVectorWrapper(_VectorWrapper, AttackControls):
    """`AdversarialObservationWrapper` for a vector env, with its arguments and its info keys.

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
        spaces = env.single_observation_space, env.single_action_space
        self._change = batch = BatchAttack(attack, *spaces, **arguments)
        batch.share_controls(self)


class NaturalShiftVectorWrapper(_VectorWrapper):
    """`NaturalShiftWrapper` for a vector env."""

    def __init__(self, env: gym.vector.VectorEnv, **arguments: Any) -> None:
        super().__init__(
            env, "NaturalShiftWrapper for one env, or NaturalShiftVecEnv for SB3's VecEnv"
        )
        self._change = BatchShift(env.single_observation_space, **arguments)
