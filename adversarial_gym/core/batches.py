"""Batches of observations, which are arrays or nested dicts and tuples of arrays. No torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np


def map_arrays(function: Callable[[Any], Any], node: Any) -> Any:
    """The same structure, with the function applied to each array."""
    if isinstance(node, Mapping):
        return {key: map_arrays(function, value) for key, value in node.items()}
    if isinstance(node, tuple):
        return tuple(map_arrays(function, value) for value in node)
    return function(node)


def stack(observations: Sequence[Any]) -> Any:
    """Single observations as a batch."""
    first = observations[0]
    if isinstance(first, Mapping):
        return {key: stack([each[key] for each in observations]) for key in first}
    if isinstance(first, tuple):
        return tuple(stack(column) for column in zip(*observations, strict=True))
    return np.stack(observations)


def take(batch: Any, rows: Any) -> Any:
    """Index each array of a batch."""
    return map_arrays(lambda array: array[rows], batch)
