"""A time limit on a long call. The loops beneath it ask whether it has passed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_DEADLINE: ContextVar[float | None] = ContextVar("deadline", default=None)


class OutOfTime(BaseException):
    """Like Ctrl-C, it passes every handler that would blame an agent or an attack."""


@contextmanager
def deadline(moment: float | None) -> Iterator[None]:
    """`moment` is on the clock of `time.monotonic`."""
    token = _DEADLINE.set(moment)
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def seconds_left() -> float | None:
    """`None` if there is no limit."""
    moment = _DEADLINE.get()
    return None if moment is None else max(0.0, moment - time.monotonic())


def check_deadline() -> None:
    """Raise `OutOfTime` if it has passed."""
    if seconds_left() == 0:
        raise OutOfTime
