"""Errors that a user can act on. The command line prints them as one line."""

from collections.abc import Iterator
from contextlib import contextmanager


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


class WorkerDiedError(AdversarialGymError, RuntimeError):
    """A process that played episodes, or stepped envs, ended without an answer."""


class MissingDependencyError(AdversarialGymError, ImportError):
    """An optional package or a system library is not installed."""


class AttackWarning(UserWarning):
    """The attack ran, but its result may understate how fragile the agent is."""


class HardeningWarning(UserWarning):
    """The student failed its proof."""


@contextmanager
def blame_model(name: str) -> Iterator[None]:
    """Name a hub model that fails to load."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, KeyError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"Cannot load the model {name!r}: {cause}") from error
