"""SEBA's settings, apart from the budgets."""

from dataclasses import dataclass, fields

from adversarial_gym.core.errors import UsageError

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
    realism_weight: float = 0.3
    deviation_weight: float = 0.0
    value_weight: float = 1.0
    generator_width: int = 32
    replay_gigabytes: float = 2.5

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            kinds = (int, float) if field.type is float else field.type
            if not isinstance(value, kinds):  # type: ignore[arg-type]
                raise UsageError(f"{field.name} must be {field.type.__name__}, not {value!r}.")  # type: ignore[union-attr]
            may_be_zero = field.type is bool or field.name.endswith("_weight")
            if not (value > 0 or (may_be_zero and value == 0)):
                raise UsageError(f"{field.name} must be positive, not {value!r}.")
        if self.discount >= 1:
            raise UsageError(f"discount must be below 1, not {self.discount!r}.")
