"""The Gymnasium wrapper that applies an attack to what an agent sees."""

import copy
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from adversarial_gym.attacks.loading import AttackLike
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import stack
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.threats.linf import History
from adversarial_gym.wrappers.bypass import refuse_bypass
from adversarial_gym.wrappers.shared import AttackControls, Predicate, attack_info


class AdversarialObservationWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs, AttackControls):
    """Perturbs every image observation, the first included, by at most `epsilon` a pixel.

    Wrap last, so that the attack sees what the agent sees. `info` gains `attack_applied`,
    `attack_linf` (the largest change delivered) and `attack_queries`.

    Args:
        attack: An `Attack`, an attack's name, a shipped task's name or a checkpoint folder.
        epsilon: A fraction of the pixel range. By default 8/255, or what the attack trained at.
        victim: A `Victim` or a policy, for attacks that query it.
        probability: The chance that a step is attacked.
        when: `(clean observation, step in the episode) -> bool`; other steps stay clean.
        layout: `"CHW"`, `"HWC"`, `"KHWC"` and so on, where the shape leaves doubt.
        key: The image to attack, or a list of them. By default, all that the observation holds.
        pixel_range: The lowest and the highest pixel, where the space does not say.
        threat: `"observation"` attacks the whole frame stack anew at each step, and `"camera"`
            each frame once.
        render_attacked: Make `render()` return the newest frame that the agent saw.
        options: Passed to an attack given by name.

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
        if not isinstance(env, gym.Env):
            raise UsageError(
                f"{env!r} is not a gymnasium.Env. Use AdversarialVectorWrapper for a vector env, "
                "AdversarialVecEnv for SB3's VecEnv, or AdversarialTransform for a torchrl env."
            )
        options |= {"epsilon": epsilon, "probability": probability, "when": when}
        options |= {"layout": layout, "key": key, "pixel_range": pixel_range}
        options |= {"threat": threat, "device": device}
        self._bind(attack, env.observation_space, env.action_space, victim=victim, **options)
        options |= {"victim": self._attacker.victim, "render_attacked": render_attacked}
        gym.utils.RecordConstructorArgs.__init__(
            self, _disable_deepcopy=True, attack=attack, **options
        )
        gym.Wrapper.__init__(self, env)
        self._render_attacked = render_attacked
        if render_attacked:
            self.metadata = {"render_fps": 30, **env.metadata, "render_modes": ["rgb_array"]}
        self._clean: Any = None
        self._delivered: Any = None
        self._step, self._attacked_steps, self._history = 0, 0, History()

    @property
    def clean_observation(self) -> Any:
        """A copy of the latest observation as the env gave it."""
        self._require_reset()
        return copy.deepcopy(self._clean)

    @property
    def render_mode(self) -> str | None:  # type: ignore[override]
        return "rgb_array" if self._render_attacked else self.env.render_mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        refuse_bypass(self)
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._seed_attack(seed)
        if self._attacker.victim is not None:
            self._attacker.victim.reset()
        self._step, self._attacked_steps, self._history = 0, 0, History()
        observation, report = self._observe(observation)
        return observation, {**info, **report}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._require_reset()
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._step += 1
        observation, report = self._observe(observation)
        if terminated or truncated:
            self._attacker.warn_if_idle(self._attacked_steps)
        return observation, reward, terminated, truncated, {**info, **report}

    def render(self) -> Any:
        if not self._render_attacked:
            refuse_bypass(self, rendering=True)
            return self.env.render()
        self._require_reset()
        return self._attacker.layout.newest_frame(self._delivered)

    def _observe(self, observation: Any) -> tuple[Any, dict[str, Any]]:
        self._clean, applied = observation, self._selector(observation, self._step)
        delivery = self._attacker.perturb(
            stack([observation]), [self._history], np.array([applied])
        )
        self._delivered = self._attacker.layout.replace(observation, delivery.pixels[0])
        self._attacked_steps += applied
        return self._delivered, attack_info(applied, delivery.linf[0], delivery.queries)

    def _require_reset(self) -> None:
        if self._clean is None:
            raise gym.error.ResetNeeded("Call reset() first.")
