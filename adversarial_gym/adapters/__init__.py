"""Users' agents as `Victim`s: torch modules, SB3 models, torchrl actors and DrQ's state dicts."""

from pkgutil import resolve_name
from typing import Any

from adversarial_gym.core.victim import Victim

_ADAPTERS = {
    ("stable_baselines3", "BaseAlgorithm"): "sb3:victim_from_sb3",
    ("stable_baselines3", "BasePolicy"): "sb3:victim_from_sb3",
    ("tensordict", "TensorDictModuleBase"): "torchrl:victim_from_torchrl",
}


def as_victim(policy: Any) -> Victim:
    """Whatever a user passed as an agent. Bases are matched by name, so no library is imported."""
    for base in type(policy).__mro__:
        if entry_point := _ADAPTERS.get((base.__module__.partition(".")[0], base.__name__)):
            return resolve_name(f"{__name__}.{entry_point}")(policy)
    return policy if isinstance(policy, Victim) else Victim(policy)
