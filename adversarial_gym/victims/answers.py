"""From whatever a victim returns to checked arrays. A list holds one answer for each row."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.spaces.actions import ActionCodec
from adversarial_gym.spaces.batches import stack, take, to_numpy, to_tensors

_CHUNKS = " If that is a chunk of actions, say how many are executed: Victim(..., chunk=8)."


class WrongAnswerError(Exception):
    """It says what was returned. The caller adds by whom."""


def as_actions(found: Any, size: int, space: Any) -> Any:
    """A batch of actions of this space."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = list(space.keys()) if isinstance(space, spaces.Dict) else range(len(space))
        try:
            by_row = isinstance(found, list)
            entries = {key: [row[key] for row in found] if by_row else found[key] for key in keys}
        except (LookupError, TypeError) as error:
            raise WrongAnswerError(f"returned no action of {space}.") from error
        checked = {key: as_actions(entry, size, space[key]) for key, entry in entries.items()}
        return checked if isinstance(space, spaces.Dict) else tuple(checked.values())
    if space.shape is None:  # text and the like are the env's to check
        return np.fromiter(found, object)
    actions = _as_array(found, (size, *space.shape), space)
    if not np.isfinite(actions).all():
        raise WrongAnswerError("returned NaN or infinity.")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        index = actions - getattr(space, "start", 0)
        counts = getattr(space, "nvec", space.n if isinstance(space, spaces.Discrete) else 2)
        wrong = (index % 1 != 0) | (index < 0) | (index >= counts)
        if wrong.any():
            first = actions[wrong.reshape(size, -1).any(1)][0]
            raise WrongAnswerError(f"returned {first}, not one of {space}.")
    return actions.astype(space.dtype)


def as_chunks(check: Callable[[Any, int], Any], found: Any, size: int, chunk: int) -> Any:
    """The first `chunk` entries of each row, through `as_actions` or `as_scores`."""
    try:
        rows = found if isinstance(found, list) else [take(found, row) for row in range(size)]
        chunks = stack([check(take(row, slice(chunk)), chunk) for row in rows])
    except (LookupError, TypeError, WrongAnswerError) as error:
        cause = str(error).removesuffix(_CHUNKS)
        raise WrongAnswerError(f"returned no chunk of at least {chunk}: {cause}") from error
    if len(rows) != size:
        raise WrongAnswerError(f"returned {len(rows)} chunks for {size} observations.")
    return chunks


def as_scores(found: Any, size: int, codec: ActionCodec) -> Tensor:
    """`(size, codec.network_size)` floats."""
    if isinstance(found, list) and isinstance(found[0], Mapping):
        found = stack(found)
    if isinstance(found, Mapping):
        found = codec.flatten(to_tensors(found, Tensor.float))
    return torch.from_numpy(_as_array(found, (size, codec.network_size), codec.space)).float()


def as_tensor(found: Any, size: int, width: int) -> Tensor:
    """`(size, width)` floats, through which gradients pass."""
    if not isinstance(found, Tensor) or found.numel() != size * width:
        kind = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
        hint = _CHUNKS if isinstance(found, Tensor) and found.ndim == 3 else ""
        raise WrongAnswerError(f"returned {kind}, not a tensor of shape {(size, width)}.{hint}")
    return found.reshape(size, width).float()


def _as_array(found: Any, shape: tuple[int, ...], space: spaces.Space) -> np.ndarray:
    try:
        whole = isinstance(found, np.ndarray | Tensor)
        array = np.array(to_numpy(found) if whole else list(map(to_numpy, found)), np.float64)
    except (TypeError, ValueError) as error:
        raise WrongAnswerError(
            "returned something other than numbers. If it returns a pair such as "
            "(action, state), pass a callable that returns only the action."
        ) from error
    if _squeezed(array.shape) != _squeezed(shape):
        hint = _CHUNKS if array.ndim == len(shape) + 1 else ""
        raise WrongAnswerError(
            f"returned {len(np.atleast_1d(array))} of shape {array.shape[1:]} where the action "
            f"space {space} needs {shape[0]} of shape {shape[1:]}.{hint}"
        )
    return array.reshape(shape)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
