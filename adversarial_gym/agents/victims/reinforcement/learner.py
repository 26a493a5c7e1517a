"""What the off-policy loop needs from an algorithm."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from adversarial_gym.agents.replay import Replay
from adversarial_gym.core.devices import to_working_precision
from adversarial_gym.core.interface import Interface
from adversarial_gym.core.settings import check_settings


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

    def __init__(self, interface: Interface, config: Any, device: torch.device) -> None:
        super().__init__()
        self.interface, self.config, self.device = interface, config, device

    def images(self, planes: Tensor) -> Tensor:
        planes, layout = planes.to(self.device), self.interface.layout
        return to_working_precision(planes) if layout.full_bytes else layout.to_images(planes)

    def calibrate(self, planes: Tensor) -> None:
        """See the first frames."""

    @abstractmethod
    def explore(self, planes: Tensor) -> Tensor:
        """Actions or scores, as `ActionCodec.decode` takes them."""

    @abstractmethod
    def update(self, replay: Replay, progress: float) -> dict[str, float]:
        """One gradient step. `progress` runs from 0 to 1."""

    @abstractmethod
    def export(self) -> Any:
        """A deterministic copy on the CPU, with weights that float16 holds exactly."""
