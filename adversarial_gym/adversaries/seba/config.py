"""SEBA's settings and presets."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from adversarial_gym.runtime.arguments import check_settings
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.stored_files import PathLike, is_checkpoint, read_manifest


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
    realism_weight: float = 5.0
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


PRESETS: dict[str, dict[str, Any]] = {
    "default": {"env_steps": 20_000, "objective": "shadow-policy", "config": SEBAConfig()},
    "paper": {
        "env_steps": 160_000,
        "objective": "paper",
        "config": SEBAConfig(
            world_model=True, world_model_preset="iris", world_model_updates=200_000
        ),
        "queries_per_step": 5,
    },
}


def stored_config(settings: Mapping[str, Any]) -> SEBAConfig:
    """From a run folder's settings."""
    return SEBAConfig(**{each.name: settings[each.name] for each in fields(SEBAConfig)})


def as_begun(config: SEBAConfig, run_dir: PathLike | None) -> SEBAConfig:
    """A run of format 1 keeps the realism that was the default then."""
    stored = read_manifest(run_dir) if run_dir is not None and is_checkpoint(run_dir) else {}
    was_default = (
        stored.get("format_version") == 1 and stored["settings"].get("realism_weight") == 2
    )
    is_default = config.realism_weight == SEBAConfig.realism_weight
    return replace(config, realism_weight=2.0) if was_default and is_default else config
