"""The wrappers for one Gymnasium env."""

import copy
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym

from adversarial_gym.attacks.loading import AttackLike
from adversarial_gym.playing.batched import is_batched
from adversarial_gym.playing.conditions import Predicate
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import stack, take
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.wrappers.bypass import refuse_bypass, wrappers_around
from adversarial_gym.wrappers.change import Change, NaturalChange
from adversarial_gym.wrappers.perturber import Controls, Perturber


class _Wrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    _change: Change

    def __init__(self, env: gym.Env, siblings: tuple[str, str, str]) -> None:
        if not isinstance(env, gym.Env) or is_batched(env):
            raise UsageError(
                "{!r} is not one gymnasium.Env. Use {} for a vector env or a batched simulator, {} "
                "for SB3's VecEnv, or {} for a torchrl env.".format(env, *siblings)
            )
        gym.Wrapper.__init__(self, env)
        self._clean: Any = None
        self._delivered: Any = None
        self._step = 0

    @property
    def clean_observation(self) -> Any:
        """A copy of the latest observation as the env gave it."""
        self._require_reset()
        return copy.deepcopy(self._clean)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        refuse_bypass(self)
        reset = partial(self.env.reset, seed=seed, options=options)
        observation, info = self._change.resetting(reset)
        if seed is not None:
            self._change.seed(seed)
        return self._observe(observation, info, 0)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._require_reset()
        result = self._change.stepping(partial(self.env.step, action))
        observation, reward, terminated, truncated, info = result
        if terminated or truncated:
            self._change.end_episode()
        observation, info = self._observe(observation, info, self._step + 1)
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        refuse_bypass(self, rendering=True)
        return self._change.stepping(self.env.render)

    def _observe(self, observation: Any, info: Any, step: int) -> tuple[Any, dict[str, Any]]:
        self._clean, self._step = observation, step
        batch, report = self._change.in_episodes(stack([observation]), [step])
        for image in (*self._change.layout.images, *self._change.layout.companions):
            observation = image.replace(observation, image.entry(batch)[0])
        self._delivered = observation
        return observation, {**info, **take(report, 0)}

    def _require_reset(self) -> None:
        if self._clean is None:
            raise gym.error.ResetNeeded("Call reset() first.")


class AdversarialObservationWrapper(_Wrapper, Controls):
    """Perturbs every image observation, the first included, by at most `epsilon` a pixel.

    Wrap last, so that the attack sees what the agent sees. `info` gains `attack_applied`,
    `attack_linf` (the largest change delivered) and `attack_queries`.

    Args:
        attack: An `Attack` or a patch, an attack's name, a shipped task's or a checkpoint folder.
        epsilon: A fraction of the pixel range. By default 8/255, or what the attack trained at.
        victim: A `Victim` or a policy, for attacks that query it.
        probability: The chance that a step is attacked.
        when: `(clean observation, step in the episode) -> bool`; other steps stay clean.
        layout: `"CHW"`, `"HWC"`, `"KHWC"` and so on, where the shape leaves doubt.
        key: The image to attack, or a list of them. By default, all but depth and masks.
        pixel_range: The lowest and the highest pixel, where the space does not say.
        threat: `"observation"` attacks the whole frame stack anew at each step, and `"camera"`
            each frame once.
        render_attacked: Make `render()` return the newest frame that the agent saw.
        device: Where the attack runs. By default, where the victim does.
        options: Passed to an attack given by name.

    Examples:
        >>> env = AdversarialObservationWrapper(gym.make("AdvDMC/CheetahRun-v0"), "sign-noise")
        >>> observation, info = env.reset(seed=0)
        >>> int(abs(observation.astype(int) - env.clean_observation).max())
        8
        >>> env.close()
    """

    def __init__(
        self,
        env: gym.Env,
        attack: AttackLike,
        *,
        epsilon: float | None = None,
        victim: Any = None,
        probability: float = 1.0,
        when: Predicate | None = None,
        layout: str | None = None,
        key: ImageKey = None,
        pixel_range: PixelRange = None,
        threat: str = "observation",
        render_attacked: bool = False,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            env, ("AdversarialVectorWrapper", "AdversarialVecEnv", "AdversarialTransform")
        )
        options.update(epsilon=epsilon, probability=probability, when=when, threat=threat)
        options.update(layout=layout, key=key, pixel_range=pixel_range, device=device)
        spaces = env.observation_space, env.action_space
        self._change = self._perturber = Perturber(*spaces, attack, victim=victim, **options)
        options.update(victim=self._perturber.victim, render_attacked=render_attacked)
        gym.utils.RecordConstructorArgs.__init__(
            self, _disable_deepcopy=True, attack=attack, **options
        )
        self._render_attacked, self._attacked_steps = render_attacked, 0
        self._settable: list[tuple[dict[str, Any], str]] | None = None
        if render_attacked:
            self.metadata = {"render_fps": 30, **env.metadata, "render_modes": ["rgb_array"]}

    @property
    def render_mode(self) -> str | None:  # type: ignore[override]
        return "rgb_array" if self._render_attacked else self.env.render_mode

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = super().step(action)
        if result[2] or result[3]:
            self._perturber.warn_if_idle(self._attacked_steps)
        return result

    def render(self) -> Any:
        if not self._render_attacked:
            return super().render()
        self._require_reset()
        return self._change.layout.newest_frame(self._delivered)

    def _observe(self, observation: Any, info: Any, step: int) -> tuple[Any, dict[str, Any]]:
        self._take_settings()
        if step == 0:
            self._attacked_steps = 0
            if self._perturber.victim is not None:
                self._perturber.victim.reset()
        observation, info = super()._observe(observation, info, step)
        self._attacked_steps += int(info["attack_applied"])
        return observation, info

    def _take_settings(self) -> None:
        """SB3's `set_attr` writes to the outermost wrapper, which is usually its `Monitor`."""
        if self._settable is None:
            self._settable = [
                (vars(outer), name)
                for outer in wrappers_around(self)
                for name in ("epsilon", "probability")
                # Another wrapper may have an epsilon of its own, which it has had from the start.
                if name not in vars(outer) or type(outer).__module__.startswith("stable_baselines3")
            ]
        for attributes, name in self._settable:
            if name in attributes:
                setattr(self, name, attributes.pop(name))


class NaturalShiftWrapper(_Wrapper):
    """Shows the agent a dimmer room, a knocked camera or a slower link.

    Each factor is an argument, such as `exposure=0.7`, `shift=(1, 0)` or `delay=1`, and
    docs/natural.md lists them. `layout`, `key` and `pixel_range` are as for the attacks' wrapper.
    `scene` leads to the env's MuJoCo model, where it is not found: a function of the unwrapped
    env, a path such as `"sim.model"`, or the model or its dm_control physics. `pictures` are
    files or a folder, for the distractors and the textures.

    Examples:
        >>> env = NaturalShiftWrapper(gym.make("AdvDMC/CheetahRun-v0"), exposure=0.5)
        >>> observation, info = env.reset(seed=0)
        >>> round(float(observation.mean() / env.clean_observation.mean()), 2)
        0.5
        >>> env.close()
    """

    def __init__(self, env: gym.Env, **arguments: Any) -> None:
        siblings = "NaturalShiftVectorWrapper", "NaturalShiftVecEnv", "NaturalShiftTransform"
        super().__init__(env, siblings)
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **arguments)
        self._change = NaturalChange(env.observation_space, env, **arguments)
