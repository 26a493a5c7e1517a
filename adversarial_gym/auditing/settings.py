"""What a user asks of an audit, and the attacks that they name."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from gymnasium import spaces

from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.loading import load_attack
from adversarial_gym.attacks.patch import PatchAttack
from adversarial_gym.attacks.registry import ATTACK_NAMES, CONTROLS, attack_class
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.learning.budget import MIN_ENV_STEPS
from adversarial_gym.playing.outcomes import BUILT_IN
from adversarial_gym.runtime.arguments import apply_preset, require_count
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.linf import EPSILONS
from adversarial_gym.threats.registry import threat_class
from adversarial_gym.victims.access import Access
from adversarial_gym.victims.victim import Victim

MAX_EPISODES, MAX_RUNGS, MAX_ATTACKS = 10_000, 64, 64
LADDERS = ("epsilons", "areas", "shares")
PRESETS: dict[str, dict[str, Any]] = {
    "quick": {"episodes": None, "env_steps": 6_000},
    "thorough": {"episodes": 10, "env_steps": 20_000},
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`audit`'s arguments, as JSON holds them. Where one is `None`, the audit chooses."""

    threat: str = "observation"
    preset: str = "quick"
    epsilons: Sequence[float] | None = None
    attacks: Sequence[str] | None = None
    areas: Sequence[float] | None = None
    place: Any = None
    shares: Sequence[float] | None = None
    factors: Any = None
    pictures: Sequence[str] | None = None
    metric: str | None = None
    threshold: float | None = None
    episodes: int | None = None
    env_steps: int = 0
    budget: float = 1.0
    max_steps: int | None = None
    fid: bool = False
    seed: int = 0
    layout: str | None = None
    key: Any = None
    pixel_range: Any = None
    given: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """What identifies each of the user's own attacks, by its label."""

    @classmethod
    def of(cls, **stated: Any) -> "Settings":
        """The preset fills in what is not stated."""
        stated = {key: value for key, value in stated.items() if value is not None}
        return cls(**apply_preset(PRESETS, stated.get("preset", "quick"), **stated))

    def __post_init__(self) -> None:
        if self.episodes is not None:
            require_count(2, MAX_EPISODES, episodes=self.episodes)
        require_count(MIN_ENV_STEPS, env_steps=self.env_steps)
        require_count(0, seed=self.seed)
        if not (isinstance(self.budget, Real) and 0 < self.budget < math.inf):
            raise UsageError(f"budget multiplies the work, so it is above 0, not {self.budget!r}.")
        if not (isinstance(self.threshold or 0, Real) and math.isfinite(self.threshold or 0)):
            raise UsageError(f"threshold must be a number, not {self.threshold!r}.")
        if self.metric == "success" and not 0 <= (self.threshold or 0) <= 1:
            raise UsageError(f"A success rate lies from 0 to 1, and {self.threshold} does not.")
        for name in LADDERS:
            if (ladder := getattr(self, name)) is not None and not 1 <= len(ladder) <= MAX_RUNGS:
                raise UsageError(f"An audit takes from 1 to {MAX_RUNGS} values of {name[:-1]}.")
            if name != "epsilons" and 0 in (ladder or ()):
                raise UsageError(f"{name} must be above 0: the attack would change nothing.")

    @property
    def thorough(self) -> bool:
        """Whether the whole grid is played."""
        return self.preset == "thorough"

    @property
    def ladder(self) -> list[float]:
        """The values of ε that the verdict is about."""
        return list(self.epsilons or threat_class(self.threat).usual)


def inheritable(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What an unfinished run folder's settings give to a call that leaves them unstated."""
    stored = dict(manifest.get("settings", {}))
    if manifest["format_version"] == 1:
        # It held what had been resolved, and not what was asked.
        stored["preset"] = "thorough" if stored.get("trains_at_each_epsilon") else "quick"
        real = set(stored["attacks"]) - set(CONTROLS)
        stored["attacks"] = sorted(real) if real and not {"seba", "optimal"} <= real else None
        if stored["epsilons"] == list(EPSILONS):
            del stored["epsilons"]
    if stored.pop("given", None) or stored.get("trained"):  # those cannot be built from a folder
        del stored["attacks"]
    if stored.get("metric") not in (None, *BUILT_IN):  # nor can a function
        del stored["metric"], stored["threshold"]
    names = {each.name for each in fields(Settings)}
    return {key: value for key, value in stored.items() if key in names and value is not None}


def sort_attacks(
    attacks: Sequence[Any] | None, trained: Sequence[Any] | None
) -> tuple[list[str] | None, dict[str, Attack]]:
    """Those that are only named, and those that come as objects, by their labels."""
    for name, entries in (("attacks", attacks), ("trained", trained)):
        if not isinstance(entries, list | tuple | None):
            raise UsageError(f"{name} must be a list, such as [{entries!r}].")
        if len(entries or ()) > MAX_ATTACKS:
            raise UsageError(f"An audit takes at most {MAX_ATTACKS} attacks.")
    named = [each for each in attacks or () if isinstance(each, str) and each in ATTACK_NAMES]
    own = [each for each in attacks or () if not (isinstance(each, str) and each in named)]
    trained = trained or ()
    given: dict[str, Attack] = {}
    for entry in (*own, *trained):
        source, options = _source_and_options(entry)
        attack = load_attack(source, **options)
        if isinstance(attack, PatchAttack):
            raise UsageError(
                'An audit with threat="patch" trains its own patches. Measure yours with evaluate.'
            )
        if any(entry is each for each in trained) and not isinstance(attack, TrainedAttack):
            raise UsageError(f"{source!r} is not a trained attack. Name it in attacks instead.")
        name = attack_name(attack)
        label = " ".join([name, *(f"{key}={value}" for key, value in options.items())])
        labels = (label, *(f"{label} ({number})" for number in range(2, 2 * MAX_ATTACKS + 2)))
        given[next(each for each in labels if each not in given and each not in named)] = attack
    return None if attacks is None else list(dict.fromkeys(named)), given


def attack_name(attack: Attack) -> str:
    """Its name in the registry, or else its class's."""
    names = (name for name in ATTACK_NAMES if type(attack) is attack_class(name))
    return next(names, type(attack).__name__)


def needs(name: str) -> Access:
    """To train it too, if it is trained."""
    return attack_class(name).needs | (Access.ACTIONS if name in ("seba", "clone") else Access.NONE)


def check_attacks(
    named: Sequence[str],
    given: Mapping[str, Attack],
    victim: Victim,
    actions: spaces.Space,
    image: ImageLayout,
) -> None:
    """Refuse, before any work, one that this victim or these images do not allow."""
    access = victim.access(actions)
    wanted = {name: needs(name) for name in named} | {k: a.needs for k, a in given.items()}
    if refused := [name for name, needed in wanted.items() if needed not in access]:
        allowed = [name for name in ATTACK_NAMES if needs(name) in access]
        raise UsageError(
            f"{refused[0]!r} is not among the attacks that this victim's access allows: "
            f"{', '.join(allowed)}."
        )
    for attack in given.values():
        attack.check(image.shape)


def _source_and_options(entry: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(entry, Attack | str | os.PathLike):
        return entry, {}
    if isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], Mapping):
        if "epsilon" in entry[1]:
            raise UsageError("An audit sets each attack's epsilon itself: pass epsilons=.")
        return entry[0], dict(entry[1])
    raise UsageError(
        "Each attack is a name, a folder, an Attack, or a name with its options such as "
        f'("pgd", {{"queries": 50}}), not {entry!r}.'
    )
