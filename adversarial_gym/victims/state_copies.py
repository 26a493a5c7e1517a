"""Copies of an agent's state, of whatever type, which a probe may then write into."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch

_IMMUTABLE = (type(None), bool, int, float, str, bytes, object)  # a bare object is a sentinel
_KEEPS_GRAPH = ContextVar("keeps_graph", default=False)


@contextmanager
def differentiable_states() -> Iterator[None]:
    """Within it, gradients pass through `copy_state`."""
    token = _KEEPS_GRAPH.set(True)
    try:
        yield
    finally:
        _KEEPS_GRAPH.reset(token)


def copy_state(value: Any) -> Any:
    """A deep copy, also of tensors that are part of a graph."""
    kind = type(value)
    if kind in _IMMUTABLE or callable(value):
        return value
    if isinstance(value, torch.Tensor):
        return (value if _KEEPS_GRAPH.get() else value.detach()).clone()
    if kind is deque:
        return deque(map(copy_state, value), value.maxlen)
    if kind in (list, tuple):
        return kind(map(copy_state, value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind(*map(copy_state, value))
    if kind in (dict, OrderedDict, defaultdict):
        copied = value.copy()
        copied.update((key, copy_state(each)) for key, each in value.items())
        return copied
    with suppress(Exception):  # what cannot be copied shows as memory that is out of reach
        return copy.deepcopy(value)
    return value
