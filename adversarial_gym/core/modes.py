"""Running a victim's torch module without leaving a trace in it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def evaluating(owner: object) -> Iterator[None]:
    """Eval mode for a module, or a method's module: batch norm would learn from each probe."""
    module = getattr(owner, "__self__", owner)
    parts = module.modules() if isinstance(module, nn.Module) else ()
    training = [part for part in parts if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True
