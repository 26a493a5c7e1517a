"""The lazy entry points of attacks, and of adapters for other libraries' agents."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adversarial_gym.core.victim import Access

CONTROLS = ("uniform-noise", "sign-noise", "block-pattern", "brightness")

_ENTRY_POINTS = {
    "uniform-noise": "controls:UniformNoise",
    "sign-noise": "controls:SignNoise",
    "block-pattern": "controls:BlockPattern",
    "brightness": "controls:Brightness",
    "pgd": "pgd:PGD",
    "cw": "carlini_wagner:CarliniWagner",
    "critic": "critic:CriticBased",
    "mad": "mad:MAD",
    "simba": "simba:SimBA",
    "square": "square:Square",
    "optimal": "optimal:OptimalAttack",
    "pa-ad": "pa_ad:PAADAttack",
    "seba": "seba:SEBAAttack",
}
ATTACK_NAMES = tuple(_ENTRY_POINTS)
TRAINED = ("optimal", "pa-ad", "seba")
"""Attacks that are loaded from a checkpoint, whose kind is the attack's name."""
AIMED = ("pgd", "critic")
"""Per-step attacks that take `target=`."""

_ADAPTERS = {
    ("stable_baselines3", "BaseAlgorithm"): "sb3:victim_from_sb3",
    ("stable_baselines3", "BasePolicy"): "sb3:victim_from_sb3",
    ("tensordict", "TensorDictModuleBase"): "torchrl:victim_from_torchrl",
}


def adapter_for(policy: object) -> Any:
    """Bases are matched by name, so that no library is imported just to ask."""
    for base in type(policy).__mro__:
        if entry_point := _ADAPTERS.get((base.__module__.partition(".")[0], base.__name__)):
            return resolve_name(f"adversarial_gym.agents.victims.adapters.{entry_point}")
    return None


def attack_class(name: str) -> Any:
    return resolve_name(f"adversarial_gym.attacks.{_ENTRY_POINTS[name]}")


def attacks_allowed_by(access: "Access") -> list[str]:
    return [name for name in ATTACK_NAMES if attack_class(name).needs in access]
