"""DeepMind Control tasks, from state and from pixels, preprocessed as in DrQ."""

import warnings
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np

from adversarial_gym.envs.rendering import import_suite, refuse_to_hang
from adversarial_gym.runtime.arguments import require_choice, require_count
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.progress import muted

RENDER_QUALITIES = ("default", "fast")
_CAMERAS = {"quadruped": 2}  # as in DrQ-v2: the first does not follow the body
_Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class DMCStateEnv(gym.Env[np.ndarray, np.ndarray]):
    """The task's observation, its keys in sorted order, as one vector."""

    def __init__(
        self, domain: str, task: str, action_repeat: int = 2, rescale_actions: bool = True
    ) -> None:
        suite = import_suite()
        with warnings.catch_warnings():  # dm_control's composer turns on every DeprecationWarning
            from shimmy.dm_control_compatibility import DmControlCompatibilityV0

        if (domain, task) not in suite.ALL_TASKS:
            known = ", ".join(suite.TASKS_BY_DOMAIN.get(domain, ())) or "none"
            raise UsageError(
                f"dm_control has no task {task!r} in the domain {domain!r} (its tasks: {known})."
            )
        require_count(1, action_repeat=action_repeat)
        self._action_repeat = action_repeat
        with muted("absl", "settotalmass"):  # about dm_control's own model files
            self._env: Any = DmControlCompatibilityV0(suite.load(domain, task))
        self._closed = False
        self.physics = self._env.physics
        self.state = np.zeros(0, np.float32)
        """The latest observation of the task itself. Teachers read it."""
        size = gym.spaces.flatdim(self._env.observation_space)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        actions = self._env.action_space
        low, high = actions.low.astype(np.float32), actions.high.astype(np.float32)
        self._centre = (high + low) / 2 if rescale_actions else np.zeros_like(low)
        self._radius = (high - low) / 2 if rescale_actions else np.ones_like(low)
        low, high = (((bound - self._centre) / self._radius).round(6) for bound in (low, high))
        self.action_space = gym.spaces.Box(low, high)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        observation, _ = self._env.reset(seed=seed)
        self.state = _flatten(observation)
        return self.state, {}

    def step(self, action: np.ndarray) -> _Step:
        total, action = 0.0, self._centre + self._radius * action
        for _ in range(self._action_repeat):
            observation, reward, terminated, truncated, _ = self._env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        self.state = _flatten(observation)
        return self.state, total, bool(terminated), bool(truncated), {}

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._env.close()  # frees the physics, or its GL context prints tracebacks at exit


class DMCPixelEnv(DMCStateEnv):
    """Stacked RGB frames, channels first and oldest first.

    `render_quality="default"` is dm_control's own rendering, byte for byte. `"fast"` drops
    shadows and coarsens the meshes, which is several times cheaper without a GPU.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012

    def __init__(
        self,
        domain: str,
        task: str,
        *,
        render_quality: str = "default",
        size: int = 84,
        frames: int = 3,
        action_repeat: int = 2,
        camera: int | None = None,
        rescale_actions: bool = True,
        render_mode: str | None = None,
    ) -> None:
        require_choice(RENDER_QUALITIES, render_quality=render_quality)
        require_choice((None, "rgb_array"), render_mode=render_mode)
        super().__init__(domain, task, action_repeat, rescale_actions)
        camera = _CAMERAS.get(domain, 0) if camera is None else camera
        self._view: dict[str, Any] = {"height": size, "width": size, "camera_id": camera}
        self._flags = {"shadow": False} if render_quality == "fast" else {}
        self._camera: Any = None
        if render_quality == "fast":
            quality = self.physics.model.vis.quality
            quality.shadowsize, quality.numslices, quality.numstacks = 0, 8, 4
            buffer = self.physics.model.vis.global_  # all of it is cleared for each frame
            buffer.offwidth = buffer.offheight = size
        self._frames: deque[np.ndarray] = deque(maxlen=frames)
        self.render_mode = render_mode
        self.metadata = {**self.metadata, "render_fps": round(1 / (self._env.dt * action_repeat))}
        self.observation_space = gym.spaces.Box(0, 255, (3 * frames, size, size), np.uint8)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        refuse_to_hang()
        _, info = super().reset(seed=seed)
        self._frames.extend([self._draw()] * (self._frames.maxlen or 1))
        return np.concatenate(self._frames), info

    def step(self, action: np.ndarray) -> _Step:
        _, reward, terminated, truncated, info = super().step(action)
        self._frames.append(self._draw())
        return np.concatenate(self._frames), reward, terminated, truncated, info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return self._frames[-1].transpose(1, 2, 0).copy()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_camera": None}  # a copy has its own physics to look at

    def _draw(self) -> np.ndarray:
        if self._camera is None:  # `physics.render` builds one for each frame, at half of the cost
            from dm_control.mujoco import Camera

            self._camera = Camera(self.physics, **self._view)
        # The copy also removes the renderer's negative strides, which torch refuses.
        return self._camera.render(render_flag_overrides=self._flags).transpose(2, 0, 1).copy()


def _flatten(observation: dict[str, np.ndarray]) -> np.ndarray:
    entries = [np.ravel(observation[key]) for key in sorted(observation)]
    return np.concatenate(entries).astype(np.float32)
