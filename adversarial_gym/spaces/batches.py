"""Batches of observations or actions: arrays or tensors, or nested dicts and tuples of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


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
    return torch.stack(list(observations)) if isinstance(first, Tensor) else np.stack(observations)


def join(batches: Sequence[Any]) -> Any:
    """Batches as one, one after another."""
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, Mapping):
        return {key: join([each[key] for each in batches]) for key in first}
    if isinstance(first, tuple):
        return tuple(join(column) for column in zip(*batches, strict=True))
    return torch.cat(list(batches)) if isinstance(first, Tensor) else np.concatenate(batches)


def take(batch: Any, rows: Any) -> Any:
    """Index each array of a batch."""
    if isinstance(batch, tuple) and all(isinstance(each, str) for each in batch):
        batch = np.array(batch)  # how vector envs batch text
    if isinstance(batch, Mapping):
        return {key: take(value, rows) for key, value in batch.items()}
    return tuple(take(each, rows) for each in batch) if isinstance(batch, tuple) else batch[rows]


def to_numpy(array: Any) -> np.ndarray:
    """From a tensor on any device too."""
    if not isinstance(array, Tensor):
        return np.asarray(array)
    return (array.float() if array.dtype == torch.bfloat16 else array).detach().cpu().numpy()


def to_tensors(batch: Any, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """Each array of numbers as a tensor, through `convert`. Text stays as it is."""

    def to_tensor(array: Any) -> Any:
        if isinstance(array, Tensor):
            return convert(array)
        # The copy removes negative strides, and keeps a module from writing into the env's array.
        copied = np.array(array)
        return convert(torch.from_numpy(copied)) if copied.dtype.kind in "biuf" else array

    return map_arrays(to_tensor, batch)
