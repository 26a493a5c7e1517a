"""The Gymnasium wrapper for natural changes, and what its vector forms share."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from adversarial_gym.playing.rollout import Testbed, build_env
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.seeding import derive_seed
from adversarial_gym.spaces.batches import stack, take
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.spaces.layout import find_layout
from adversarial_gym.threats.natural.factors import FACTORS, Factor
from adversarial_gym.threats.natural.scene import Scene
from adversarial_gym.threats.natural.threat import Shift, ShiftedCamera
from adversarial_gym.wrappers.batch import BatchChange, Envs, Report
from adversarial_gym.wrappers.bypass import refuse_bypass


class BatchShift(BatchChange):
    """A camera for each env. It takes one env's observation space, and the wrapper's arguments."""

    def __init__(
        self,
        space: gym.Space,
        scene: Scene | None = None,
        /,
        *,
        layout: str | None = None,
        key: ImageKey = None,
        pixel_range: PixelRange = None,
        factors: Mapping[str, Factor] | None = None,
        **strengths: Any,
    ) -> None:
        self.shift = Shift(strengths, factors or FACTORS)
        if scene is None and (
            names := [each.name for each, _ in self.shift.active if each.restyle]
        ):
            raise UsageError(
                f"{names[0]} changes the scene, so it needs NaturalShiftWrapper around one "
                "dm_control or Gymnasium MuJoCo env."
            )
        self.layout = find_layout(space, layout, key, pixel_range)
        self._rng, self._cameras = np.random.default_rng(), dict[int, ShiftedCamera]()

    def seed(self, seed: int) -> None:
        self._rng = np.random.default_rng(derive_seed(seed, "shift"))

    def one(self, observation: Any, step: int, env: int = 0) -> Any:
        """One env's observation."""
        if not step or env not in self._cameras:
            self._cameras[env] = ShiftedCamera(
                self.shift, self.layout, int(self._rng.integers(2**31))
            )
        return self._cameras[env](observation)

    def __call__(self, batch: Any, steps: np.ndarray, envs: Envs = None) -> tuple[Any, Report]:
        envs = range(len(steps)) if envs is None else envs
        seen = [self.one(take(batch, row), steps[row], env) for row, env in enumerate(envs)]
        return self.layout.replace(batch, stack([self.layout.pixels(each) for each in seen])), {}


class NaturalShiftWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Shows the agent a dimmer room, a knocked camera or a slower link.

    Each factor is an argument, such as `exposure=0.7`, `shift=(1, 0)` or `delay=1`, and
    docs/natural.md lists them. `layout`, `key` and `pixel_range` are as for the attacks' wrapper.

    >>> env = NaturalShiftWrapper(gym.make("AdvDMC/CheetahRun-v0"), exposure=0.5)
    >>> observation, info = env.reset(seed=0)
    >>> round(float(observation.mean() / env.clean_observation.mean()), 2)
    0.5
    >>> env.close()
    """

    def __init__(self, env: gym.Env, **arguments: Any) -> None:
        if not isinstance(env, gym.Env):
            raise UsageError(
                f"{env!r} is not a gymnasium.Env. Use NaturalShiftVectorWrapper for a vector env, "
                "NaturalShiftVecEnv for SB3's VecEnv, or NaturalShiftTransform for a torchrl env."
            )
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **arguments)
        gym.Wrapper.__init__(self, env)
        self._scene = Scene.of(env)
        self._change = BatchShift(env.observation_space, self._scene, **arguments)
        self._clean: Any = None

    @property
    def clean_observation(self) -> Any:
        """A copy of the latest observation as the env gave it, with any change to the scene."""
        return copy.deepcopy(self._clean)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        refuse_bypass(self)
        if self._scene is not None and self._change.shift.restylings:
            self._scene.restyle(self._change.shift.restylings)
        if seed is not None:
            self._change.seed(seed)
        self._clean, info = self.env.reset(seed=seed, options=options)
        return self._change.one(self._clean, 0), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._clean, *outcome = self.env.step(action)
        return self._change.one(self._clean, 1), *outcome  # type: ignore[return-value]

    def render(self) -> Any:
        refuse_bypass(self, rendering=True)
        return self.env.render()


def shifted(
    testbed: Testbed, strengths: Mapping[str, Any], factors: Mapping[str, Factor] | None = None
) -> Testbed:
    """The same agent, in envs that are wrapped with these strengths."""
    where = {name: getattr(testbed, name) for name in ("layout", "key", "pixel_range")}

    def make_env() -> gym.Env:
        env = build_env(testbed.make_env)
        return NaturalShiftWrapper(env, factors=factors, **where, **strengths)

    return replace(testbed, make_env=make_env)
