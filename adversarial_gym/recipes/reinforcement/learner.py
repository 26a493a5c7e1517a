"""What the off-policy loop needs from an algorithm, and the n-step transitions that it gives it."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, ClassVar

import gymnasium as gym
import torch
from torch import Tensor, nn

from adversarial_gym.learning.replay import Batch, Replay, stack_rows
from adversarial_gym.playing.rollout import Step, finite_reward, roll_out
from adversarial_gym.runtime.arguments import check_settings
from adversarial_gym.runtime.devices import to_working_precision
from adversarial_gym.spaces.batches import stack
from adversarial_gym.spaces.descriptions import EnvSpaces


@dataclass(frozen=True)
class OffPolicyConfig:
    env_steps: int = 100_000
    envs: int = 1
    round_steps: int = 250
    """Steps of each env between two saves. The updates for them follow in one go."""
    random_steps: int = 1_000
    """Learning starts after these."""
    updates_per_step: float = 1.0
    batch_size: int = 128
    learning_rate: float = 5e-4
    replay_steps: int = 100_000
    discount: float = 0.99
    return_steps: int = 1
    """Rewards summed before bootstrapping."""
    clip_rewards: bool = False
    evaluations: int = 10
    """Points on the learning curve. The network of the best one is kept."""
    evaluation_episodes: int = 3

    def __post_init__(self) -> None:
        check_settings(self)


class Learner(nn.Module, ABC):
    """A module, so that one state dict holds all of its networks."""

    Config: ClassVar[type[OffPolicyConfig]]
    discrete: ClassVar[bool]
    prioritised: ClassVar[bool] = False
    optimiser: torch.optim.Optimizer

    def __init__(self, spaces: EnvSpaces, config: Any, device: torch.device) -> None:
        super().__init__()
        self.spaces, self.config, self.device = spaces, config, device

    def images(self, planes: Tensor) -> Tensor:
        """Planes in [0, 1], on the learner's device."""
        planes, layout = planes.to(self.device), self.spaces.layout
        return to_working_precision(planes) if layout.full_bytes else layout.to_images(planes)

    def calibrate(self, planes: Tensor) -> None:
        """See the first frames."""

    @abstractmethod
    def explore(self, planes: Tensor) -> Tensor:
        """Actions or scores, as `ActionCodec.decode` takes them."""

    @abstractmethod
    def update(self, replay: Replay, progress: float) -> Batch:
        """One gradient step, with its metrics left on the device. `progress` runs from 0 to 1."""

    @abstractmethod
    def export(self) -> Any:
        """A deterministic copy on the CPU, with weights that float16 holds exactly."""


class Transitions:
    """Envs that play on from round to round, and their steps whose returns are not complete yet."""

    def __init__(
        self,
        envs: Sequence[gym.Env],
        seeds: Sequence[int],
        spaces: EnvSpaces,
        config: OffPolicyConfig,
    ) -> None:
        self._spaces, self._config, self._totals = spaces, config, [0.0] * len(envs)
        self._pending: list[deque[Any]] = [deque() for _ in envs]
        self._steps = roll_out(envs, [chain([seed], repeat(None)) for seed in seeds], self._choose)
        self.returns: dict[int, float] = {}
        """Of each env's latest episode."""

    def play(self, policy: Callable[[Tensor], Tensor], steps: int) -> Batch:
        """The transitions that `steps` more steps of each env complete."""
        self._policy, taken = policy, islice(self._steps, steps * len(self._pending))
        return stack_rows([row for step in taken for row in self._complete(step)])

    def _choose(self, observations: dict[int, Any]) -> Iterator[tuple[Any, Any]]:
        planes = self._spaces.layout.read(stack([*observations.values()]), batched=True)
        for image, output in zip(planes, self._policy(planes).cpu(), strict=True):
            yield self._spaces.codec.decode(output), (image, output)

    def _complete(self, step: Step) -> Iterator[dict[str, Any]]:
        config, pending, reward = self._config, self._pending[step.row], finite_reward(step.reward)
        self._totals[step.row] += reward
        if step.done:
            self.returns[step.row], self._totals[step.row] = self._totals[step.row], 0.0
        pending.append(
            (*step.choice, max(-1.0, min(1.0, reward)) if config.clip_rewards else reward)
        )
        # As in the Atari papers, a lost life ends the return but not the game.
        lost = step.terminated or step.next_info.get("lives", 0) < step.info.get("lives", 0)
        after = self._spaces.layout.read(step.next_observation)[0]
        while len(pending) >= (1 if lost or step.truncated else config.return_steps):
            total = sum(config.discount**age * each[2] for age, each in enumerate(pending))
            outcome = {
                "reward": total,
                "discount": 0.0 if lost else config.discount ** len(pending),
            }
            image, action, _ = pending.popleft()
            yield {"image": image, "action": action, **outcome, "next": after}
