"""What an episode is played under."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.loading import AttackLike, load_attack
from adversarial_gym.attacks.registry import require_access
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.history import History
from adversarial_gym.threats.threat import Threat
from adversarial_gym.victims.victim import Victim

Predicate = Callable[[Any, int], bool]


@dataclass(frozen=True)
class Schedule:
    """Which steps are attacked."""

    probability: float = 1.0
    when: Predicate | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.probability, Real) and 0 <= self.probability <= 1):
            raise UsageError(f"probability must be between 0 and 1, not {self.probability!r}.")
        if self.when is not None and not callable(self.when):
            raise UsageError(
                f"when must be a callable (observation, step) -> bool, not {self.when!r}."
            )

    def applies(self, observe: Callable[[], Any], history: History) -> bool:
        """Whether this step is one of them."""
        if self.probability < 1 and history.key("schedule") >= self.probability * 2**32:
            return False
        return self.when is None or bool(self.when(observe(), history.step))


@dataclass(frozen=True, eq=False)
class Habits:
    """A sample of an agent's actions."""

    actions: Sequence[Any] = ()


class Condition(NamedTuple):
    """By default, the agent plays and nothing is changed."""

    threat: Threat | None = None
    strength: Any = None
    attack: Attack | None = None
    schedule: Schedule = Schedule()
    at_random: bool = False
    """Whether a random policy plays in the agent's place."""
    habits: Habits = Habits()
    """What that policy draws from, if not from all actions."""


CLEAN, AT_RANDOM = Condition(), Condition(at_random=True)


def attacked_by(
    source: AttackLike,
    threat: Threat,
    victim: Victim | None,
    action_space: Any,
    /,
    *,
    epsilon: float | None = None,
    probability: float = 1.0,
    when: Predicate | None = None,
    **options: Any,
) -> Condition:
    """From a user's arguments, each of which is checked."""
    attack = load_attack(source, **options)
    threat = attack.confine(threat)
    if threat.refusal and epsilon not in (None, 0, attack.epsilon):
        raise UsageError(f"This attack has its own {threat.argument}, and takes no epsilon.")
    strength = threat.check(attack.epsilon if epsilon is None else epsilon)
    require_access(type(attack).__name__, attack.needs, victim, action_space)
    attack.check(threat.layout.shape)
    return Condition(threat, strength, attack, Schedule(probability, when))
