"""The threats, by the names that `threat=` takes."""

from adversarial_gym.runtime.arguments import require_choice
from adversarial_gym.threats.camera import Camera
from adversarial_gym.threats.linf import Linf
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.threats.patch import Patch
from adversarial_gym.threats.threat import Threat
from adversarial_gym.threats.timed import Timed

THREATS: dict[str, type[Threat]] = {
    "observation": Linf,
    "camera": Camera,
    "patch": Patch,
    "timed": Timed,
    "natural": Natural,
}
ALL = "all"
ALL_THREATS = ("observation", "patch", "natural", "timed")
"""What an audit of `ALL` goes through, in this order."""


def threat_class(name: str, chosen: bool = False) -> type[Threat]:
    """With `chosen`, only a threat under which an attack chooses the pixels will do."""
    require_choice([each for each in THREATS if THREATS[each].chosen or not chosen], threat=name)
    return THREATS[name]


def threat_with(argument: str) -> str:
    """The one of `ALL_THREATS` that has a strength of this name."""
    named = (x for x in ALL_THREATS if THREATS[x].chosen and THREATS[x].argument == argument)
    return next(named, "natural")
