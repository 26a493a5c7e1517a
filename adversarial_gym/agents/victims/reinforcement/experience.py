"""Stepping several envs with one policy call, and turning the steps into n-step transitions."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from adversarial_gym.agents.replay import Batch
from adversarial_gym.agents.victims.reinforcement.learner import OffPolicyConfig
from adversarial_gym.core.interface import Interface
from adversarial_gym.core.rewards import finite_reward


class Player:
    """One env, and its steps whose returns are not complete yet."""

    def __init__(
        self, env: gym.Env, interface: Interface, config: OffPolicyConfig, seed: int
    ) -> None:
        self._env, self._interface, self._config = env, interface, config
        self._pending: deque[tuple[Tensor, Tensor, float]] = deque()
        self.returns: list[float] = []
        self._start(seed)

    def _start(self, seed: int | None) -> None:
        observation, info = self._env.reset(seed=seed)
        self.planes: Tensor = self._interface.layout.read(observation)[0]
        self._total, self._lives = 0.0, info.get("lives", 0)

    def step(self, output: Tensor) -> list[dict[str, Any]]:
        """Act, and give back the transitions that this step completes."""
        action = self._interface.codec.decode(output)
        observation, reward, terminated, truncated, info = self._env.step(action)
        reward = finite_reward(reward)
        self._total += reward
        learnt = max(-1.0, min(1.0, reward)) if self._config.clip_rewards else reward
        self._pending.append((self.planes, output, learnt))
        self.planes = self._interface.layout.read(observation)[0]
        # As in the Atari papers, a lost life ends the return but not the game.
        lost = terminated or info.get("lives", 0) < self._lives
        self._lives = info.get("lives", 0)
        waiting = 0 if lost or truncated else self._config.return_steps - 1
        rows = [self._complete_oldest(lost) for _ in range(len(self._pending) - waiting)]
        if terminated or truncated:
            self.returns.append(self._total)
            self._start(None)
        return rows

    def _complete_oldest(self, terminal: bool) -> dict[str, Any]:
        discount = self._config.discount
        reward = sum(discount**age * step[2] for age, step in enumerate(self._pending))
        remaining = 0.0 if terminal else discount ** len(self._pending)
        image, action, _ = self._pending.popleft()
        outcome = {"reward": reward, "discount": remaining, "next": self.planes}
        return {"image": image, "action": action, **outcome}


def play(players: Sequence[Player], policy: Callable[[Tensor], Tensor], steps: int) -> Batch:
    rows = []
    for _ in range(steps):
        outputs = policy(torch.stack([player.planes for player in players])).cpu()
        for player, output in zip(players, outputs, strict=True):
            rows += player.step(output)
    return {key: torch.stack([torch.as_tensor(row[key]) for row in rows]) for key in rows[0]}
