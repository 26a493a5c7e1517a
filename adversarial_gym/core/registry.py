"""Attack names and their lazy entry points."""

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
    "seba": "seba:SEBAAttack",
}
ATTACK_NAMES = tuple(_ENTRY_POINTS)
TRAINED = ("seba",)
"""Attacks that are loaded from a checkpoint, whose kind is the attack's name."""


def attack_class(name: str) -> Any:
    return resolve_name(f"adversarial_gym.attacks.{_ENTRY_POINTS[name]}")


def attacks_allowed_by(access: "Access") -> list[str]:
    return [name for name in ATTACK_NAMES if attack_class(name).needs in access]
