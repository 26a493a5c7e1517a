"""Loading other people's models."""

from collections.abc import Iterator
from contextlib import contextmanager

from adversarial_gym.core.errors import UsageError


@contextmanager
def blame_model(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, KeyError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"Cannot load the model {name!r}: {cause}") from error
