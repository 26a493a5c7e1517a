"""Errors that a user can act on. The command line prints them as one line."""

import importlib.util
from numbers import Integral


class AdversarialGymError(Exception):
    """Base of every error that this package raises on purpose."""


class UsageError(AdversarialGymError, ValueError):
    """An argument, space or name that cannot be used as given."""


class CheckpointError(AdversarialGymError, ValueError):
    """A checkpoint or run folder that is missing, damaged or of another kind."""


class VictimError(AdversarialGymError, RuntimeError):
    """The victim raised, or returned something that is not an action."""


class BudgetExceededError(AdversarialGymError, RuntimeError):
    """A call was refused because it would have gone past its budget."""


class MissingDependencyError(AdversarialGymError, ImportError):
    """An optional package or a system library is not installed."""


class AttackWarning(UserWarning):
    """The attack ran, but its result may understate how fragile the agent is."""


def require_at_least(minimum: int, **counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or int(count) < minimum:
            raise UsageError(f"{name} must be a whole number of at least {minimum}, not {count!r}.")


def require_extra(extra: str, feature: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise MissingDependencyError(
            f'{feature} needs the "{extra}" extra. In a clone of adversarial-gym, run: '
            f'pip install ".[{extra}]"'
        )
