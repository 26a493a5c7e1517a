"""Real experience: the victim acting under attack, gathered by a torchrl collector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper

from adversarial_gym.agents.replay import Batch
from adversarial_gym.agents.seba.task import Task
from adversarial_gym.core.errors import UsageError

Perturb = Callable[[Tensor, int], Tensor]
"""Clean planes and the step's number to a perturbation in [-1, 1]."""


@dataclass(frozen=True)
class Rollout:
    rows: Batch
    """Consecutive steps: clean, attacked, extras, action, reward, terminated and done."""
    victim_states: list[Any]
    """A recurrent victim's state before each decision."""

    def mean_return(self, steps: int) -> float:
        """Over the episodes that end in the first `steps`; if none does, the reward so far."""
        ends = self.rows["done"][:steps].nonzero()
        last = int(ends[-1]) + 1 if len(ends) else steps
        return self.rows["reward"][:last].sum().item() / max(len(ends), 1)


class _AttackerEnv(gym.Env):
    """Gives torchrl one fixed kind of spaces, whatever the user's env has."""

    def __init__(self, env: gym.Env, task: Task, seed: int) -> None:
        self._env, self._task, self._seed = env, task, seed
        image, shape = task.layout.space, task.layout.shape
        planes = gym.spaces.Box(image.low.min(), image.high.max(), shape, image.dtype.type)
        extras = gym.spaces.Box(-np.inf, np.inf, (task.extras_size,), np.float64)
        self.observation_space = gym.spaces.Dict(clean=planes, extras=extras)
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (task.codec.size,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, _ = self._env.reset(seed=self._seed)
        self._seed += 1
        self._task.probe.victim.reset()
        return self._split(observation), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        decoded = self._task.codec.decode(torch.as_tensor(action))
        observation, reward, terminated, truncated, _ = self._env.step(decoded)
        if not np.isfinite(float(reward)):
            raise UsageError(f"The env returned a reward of {reward}, which cannot be learnt from.")
        return self._split(observation), float(reward), bool(terminated), bool(truncated), {}

    def _split(self, observation: Any) -> dict[str, np.ndarray]:
        clean = self._task.layout.read(observation)[0].numpy()
        return {"clean": clean, "extras": self._task.extras(observation)}


def collect(env: gym.Env, task: Task, perturb: Perturb, steps: int, seed: int) -> Rollout:
    """Exactly `steps` env steps and as many victim queries, starting from a reset."""
    states: list[Any] = []

    def policy(step: TensorDictBase) -> TensorDictBase:
        clean = step["clean"][None]
        step["attacked"] = task.deliver(clean, perturb(clean, len(states)).cpu())[0]
        states.append(task.probe.snapshot())
        step["action"] = task.decide(step["attacked"], step["extras"])
        return step

    collector = Collector(
        GymWrapper(_AttackerEnv(env, task, seed)),
        policy,
        frames_per_batch=steps,
        total_frames=steps,
        trust_policy=True,  # or torchrl would call it once to see what it returns: a query
        use_buffers=False,
        auto_register_policy_transforms=False,
    )
    try:
        (data,) = collector
    finally:
        collector.shutdown()
    rows = {key: data[key] for key in ("clean", "attacked", "extras", "action")}
    rows |= {key: data["next", key][:, 0] for key in ("reward", "terminated", "done")}
    return Rollout(rows, states)
