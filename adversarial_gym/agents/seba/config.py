"""SEBA's settings, apart from the budgets."""

from dataclasses import dataclass

from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.settings import check_settings

OBJECTIVES = ("shadow-policy", "paper")


@dataclass(frozen=True, kw_only=True)
class SEBAConfig:
    """Rarely needed: `train_seba`'s defaults are these. docs/seba.md explains each."""

    rounds: int = 20
    batch_size: int = 32
    learning_rate: float = 0.01
    discount: float = 0.9
    critic_samples_per_step: float = 4.0
    discriminator: bool = True
    perturb_stage_one: bool = True
    realism_weight: float = 2.0
    deviation_weight: float = 0.7
    value_weight: float = 1.0
    generator_width: int = 32
    replay_gigabytes: float = 2.5
    weakest: float = 1.0
    world_model: bool = False
    horizon: int = 4
    world_model_preset: str = "default"
    world_model_updates: int = 1_000

    def __post_init__(self) -> None:
        check_settings(self, may_be_zero=("realism_weight", "deviation_weight", "value_weight"))
        if self.weakest > 1:
            raise UsageError(f"weakest is a share of epsilon, so at most 1, not {self.weakest!r}.")
