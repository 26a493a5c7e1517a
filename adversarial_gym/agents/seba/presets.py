"""Budgets and settings that belong together."""

from dataclasses import dataclass

from adversarial_gym.agents.seba.config import SEBAConfig
from adversarial_gym.core.errors import UsageError


@dataclass(frozen=True)
class Preset:
    env_steps: int
    objective: str
    config: SEBAConfig
    queries_per_step: int | None = None


_PRESETS = {
    "default": Preset(20_000, "shadow-policy", SEBAConfig()),
    "paper": Preset(
        160_000,
        "paper",
        SEBAConfig(world_model=True, world_model_preset="iris", world_model_updates=200_000),
        queries_per_step=5,
    ),
}


def find_preset(name: str) -> Preset:
    if name not in _PRESETS:
        raise UsageError(f"There is no preset {name!r}. The presets: {', '.join(_PRESETS)}.")
    return _PRESETS[name]
