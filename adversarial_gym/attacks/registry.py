"""The attacks by name, loaded lazily, and which of them a victim's access allows."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.victims.access import Access

if TYPE_CHECKING:
    from adversarial_gym.victims.victim import Victim

CONTROLS = ("uniform-noise", "sign-noise", "block-pattern", "brightness", "darkness")

_ENTRY_POINTS = {
    "uniform-noise": "controls:UniformNoise",
    "sign-noise": "controls:SignNoise",
    "block-pattern": "controls:BlockPattern",
    "brightness": "controls:Brightness",
    "darkness": "controls:Darkness",
    "pgd": "pgd:PGD",
    "apgd": "apgd:APGD",
    "cw": "carlini_wagner:CarliniWagner",
    "critic": "critic:CriticBased",
    "mad": "mad:MAD",
    "simba": "simba:SimBA",
    "square": "square:Square",
    "steer": "steer:Steer",
    "optimal": "optimal:OptimalAttack",
    "pa-ad": "pa_ad:PAADAttack",
    "seba": "seba:SEBAAttack",
    "clone": "clone:CloneAttack",
}
ATTACK_NAMES = tuple(_ENTRY_POINTS)
TRAINED = ("optimal", "pa-ad", "seba", "clone")
"""Attacks that are loaded from a checkpoint, whose kind is the attack's name."""
AIMED = ("pgd", "critic")
"""Per-step attacks that take `target=`."""

_REMEDIES = {
    Access.ACTIONS: "victim=policy",
    Access.SCORES: "Victim(policy, scores=...) as the victim",
    Access.GRADIENTS: "Victim(policy, network=...) or victim_from_module(...) as the victim",
    Access.CRITIC: "a victim that was given network= and critic=",
}


def attack_class(name: str) -> Any:
    """Imported on first use."""
    return resolve_name(f"adversarial_gym.attacks.{_ENTRY_POINTS[name]}")


def require_access(attack: str, needs: Access, victim: "Victim | None", actions: Any) -> None:
    """Refuse an attack that the victim cannot serve, and say what to pass or to run instead."""
    if not needs:
        return
    has = Access.NONE if victim is None else victim.access(actions)
    missing = [kind for kind in _REMEDIES if kind in needs and kind not in has]
    if not missing:
        return
    allowed = [name for name in ATTACK_NAMES if attack_class(name).needs in has]
    applying = f"As it is, these attacks apply: {', '.join(allowed)}."
    if Access.GRADIENTS in missing and (reason := getattr(victim, "no_gradients", None)):
        raise UsageError(f"{attack} needs gradients, and {reason} {applying}")
    kinds = " and ".join(str(kind.name).lower() for kind in missing)
    remedy = _REMEDIES[missing[-1]]
    if victim is None:
        remedy = f"victim=, for instance {remedy.removeprefix('victim=')}"
    elif not has:
        remedy = "get_state= and set_state= to Victim, so that a probe can be undone"
    raise UsageError(f"{attack} needs the victim's {kinds}: pass {remedy}. {applying}")
