"""The threats, by the names that `threat=` takes."""

from adversarial_gym.runtime.arguments import require_choice
from adversarial_gym.threats.camera import Camera
from adversarial_gym.threats.linf import Linf
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.threats.threat import Threat

THREATS: dict[str, type[Threat]] = {
    "observation": Linf,
    "camera": Camera,
    "natural": Natural,
}


def threat_class(name: str, chosen: bool = False) -> type[Threat]:
    """With `chosen`, only a threat under which an attack chooses the pixels will do."""
    require_choice([each for each in THREATS if THREATS[each].chosen or not chosen], threat=name)
    return THREATS[name]
