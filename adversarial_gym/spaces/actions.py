"""One convention for every action space: flat vectors, made of parts.

A discrete part is one-hot, or has a score for each choice. A continuous part lies in [-1, 1].
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import map_arrays, take

MASKS = "action_masks"
"""The entry of an observation that says which actions are allowed."""
_LOWEST_SCORE = -1e9  # masks are also spelt -inf, which no objective could subtract


class Part(NamedTuple):
    columns: slice
    discrete: bool


class ActionCodec(ABC):
    """Batches of actions are as the env has them, with a leading axis on each array."""

    def __init__(self, space: spaces.Space, parts: list[tuple[int, bool]]) -> None:
        """`parts` has each one's size, and whether it is discrete."""
        self.space: Any = space
        ends = list(accumulate(size for size, _ in parts))
        self.parts = [
            Part(slice(end - size, end), discrete)
            for end, (size, discrete) in zip(ends, parts, strict=True)
        ]
        self.size = ends[-1]
        self.discrete = all(part.discrete for part in self.parts)
        self.continuous = not any(part.discrete for part in self.parts)
        self.network_size = self.size
        """The numbers that a victim's network gives for one observation."""
        self.steps = 1
        """The actions that lie side by side in a vector: more than one in a chunk."""
        self.single = self
        """The codec of one of them. Column `c` of a vector is its column `c % single.size`."""

    @abstractmethod
    def encode(self, actions: Any) -> Tensor:
        """A batch of actions as `(B, size)` floats."""

    @abstractmethod
    def outputs(self, raw: Tensor) -> Tensor:
        """A network's `(B, network_size)` scores or actions as `(B, size)`. Gradients pass."""

    @abstractmethod
    def choose(self, vectors: Tensor) -> Any:
        """Vectors or scores as a batch of actions, in tensors."""

    def actions(self, vectors: Tensor) -> Any:
        """Likewise in arrays."""
        return map_arrays(Tensor.numpy, self.choose(vectors.cpu()))

    def encode_clipped(self, actions: Any) -> Tensor:
        """As `encode`, but within the space's bounds, as an env would take them."""
        return self.encode(self.actions(self.encode(actions)))

    def raw(self, outputs: Tensor) -> Tensor:
        """The inverse of `outputs`."""
        return self.scale(outputs).reshape(-1, self.size)

    def decode(self, vector: Tensor) -> Any:
        """One vector, or one row of scores, as an action of the env."""
        return take(self.actions(vector.detach().cpu()[None]), 0)

    def scale(self, vectors: Tensor) -> Tensor:
        """Continuous parts in the env's own units. Gradients pass."""
        return vectors

    def flatten(self, answer: Any) -> Any:
        """A network may give a tensor for each head, as a list or by the space's keys."""
        if isinstance(answer, list | tuple) and all(isinstance(x, Tensor) for x in answer):
            return torch.cat([head.reshape(len(head), -1) for head in answer], 1)
        return answer

    def join(
        self,
        discrete: Callable[..., Tensor],
        continuous: Callable[..., Tensor],
        *vectors: Tensor,
    ) -> Tensor:
        """Each part of the vectors through the function for its kind, side by side."""
        results = [
            (discrete if part.discrete else continuous)(
                *(each[:, part.columns] for each in vectors)
            )
            for part in self.parts
        ]
        return torch.cat(results, 1) if len(results) > 1 else results[0]

    def total(
        self,
        discrete: Callable[..., Tensor],
        continuous: Callable[..., Tensor],
        *vectors: Tensor,
    ) -> Tensor:
        """Likewise for functions that give `(B,)`, which are summed."""
        return self.join(
            lambda *part: discrete(*part)[:, None],
            lambda *part: continuous(*part)[:, None],
            *vectors,
        ).sum(1)

    def executed(self, outputs: Tensor) -> Tensor:
        """The vectors of the actions that these outputs stand for."""
        return self.join(_one_hot_of_best, lambda part: part.clamp(-1, 1), outputs)

    def soften(self, outputs: Tensor) -> Tensor:
        """Scores as probabilities."""
        return self.join(lambda part: part.softmax(1), lambda part: part, outputs)


@torch.inference_mode(False)  # its bounds join the graphs of gradient attacks
def action_codec(space: spaces.Space, chunk: int | None = None) -> ActionCodec:
    """The codec for this kind of space, or for chunks of so many of its actions."""
    if chunk is not None:
        return _Chunks(action_codec(space), chunk)
    for kinds, codec in _CODECS:
        if isinstance(space, kinds):
            return codec(space)
    raise UsageError(
        f"This needs Discrete, Box, MultiDiscrete or MultiBinary actions, or a Dict or Tuple of "
        f"them, not {space}. Convert it, for instance with gymnasium.wrappers.TransformAction."
    )


class _Choices(ActionCodec):
    """`Discrete` and `MultiDiscrete`."""

    def __init__(self, space: Any) -> None:
        counts = np.broadcast_to(space.nvec if hasattr(space, "nvec") else space.n, space.shape)
        super().__init__(space, [(int(count), True) for count in counts.flat])
        self._starts = torch.tensor(np.ravel(space.start)).long()

    def encode(self, actions: Any) -> Tensor:
        chosen = torch.as_tensor(actions).reshape(len(actions), -1).long()
        chosen = chosen - self._starts.to(chosen.device)
        sizes = (part.columns.stop - part.columns.start for part in self.parts)
        return torch.cat(list(map(F.one_hot, chosen.unbind(1), sizes)), 1).float()

    def outputs(self, raw: Tensor) -> Tensor:
        return self.join(_as_logits, _as_logits, raw)

    def choose(self, vectors: Tensor) -> Any:
        chosen = torch.stack([vectors[:, part.columns].argmax(1) for part in self.parts], 1)
        shaped = (chosen + self._starts.to(chosen.device)).reshape(-1, *self.space.shape)
        return shaped.to(_dtype(self.space))

    def decode(self, vector: Tensor) -> Any:
        action = super().decode(vector)
        return action if self.space.shape else int(action)


class _Buttons(ActionCodec):
    """`MultiBinary`: a network gives one logit for each button, which becomes a pair of scores."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, [(2, True)] * spaces.flatdim(space))
        self.network_size = len(self.parts)

    def encode(self, actions: Any) -> Tensor:
        return F.one_hot(torch.as_tensor(actions).long(), 2).flatten(1).float()

    def outputs(self, raw: Tensor) -> Tensor:
        half = raw.clamp(_LOWEST_SCORE, -_LOWEST_SCORE) / 2
        return torch.stack([-half, half], 2).flatten(1)

    def raw(self, outputs: Tensor) -> Tensor:
        return outputs[:, 1::2] - outputs[:, ::2]

    def choose(self, vectors: Tensor) -> Any:
        return vectors.reshape(-1, *self.space.shape, 2).argmax(-1).to(_dtype(self.space))


class _Continuous(ActionCodec):
    def __init__(self, space: Any) -> None:
        super().__init__(space, [(spaces.flatdim(space), False)])
        bounded = (space.bounded_below & space.bounded_above) & (space.high > space.low)
        low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
        self._centre = torch.tensor((high + low) / 2, dtype=torch.float32).flatten()
        self._radius = torch.tensor((high - low) / 2, dtype=torch.float32).flatten()
        self._bounds = torch.tensor(space.low), torch.tensor(space.high)

    def encode(self, actions: Any) -> Tensor:
        return self.outputs(torch.as_tensor(actions).reshape(len(actions), self.size).float())

    def outputs(self, raw: Tensor) -> Tensor:
        return (raw - self._centre.to(raw.device)) / self._radius.to(raw.device)

    def scale(self, vectors: Tensor) -> Tensor:
        flat = vectors * self._radius.to(vectors.device) + self._centre.to(vectors.device)
        return flat.reshape(-1, *self.space.shape)

    def choose(self, vectors: Tensor) -> Any:
        low, high = (bound.to(vectors.device) for bound in self._bounds)
        return self.scale(vectors).maximum(low).minimum(high).to(low.dtype)


class _Composite(ActionCodec):
    """`Dict` and `Tuple`: the parts of each entry, in the space's order."""

    def __init__(self, space: Any) -> None:
        keys = list(space.keys()) if isinstance(space, spaces.Dict) else range(len(space))
        self._entries = {key: action_codec(space[key]) for key in keys}
        parts = (part for entry in self._entries.values() for part in entry.parts)
        super().__init__(space, [(at.stop - at.start, discrete) for at, discrete in parts])
        self.network_size = sum(entry.network_size for entry in self._entries.values())

    def encode(self, actions: Any) -> Tensor:
        return torch.cat([entry.encode(actions[key]) for key, entry in self._entries.items()], 1)

    def outputs(self, raw: Tensor) -> Tensor:
        pieces = self._split(raw, "network_size")
        return torch.cat([entry.outputs(piece) for entry, piece in pieces], 1)

    def scale(self, vectors: Tensor) -> Tensor:
        pieces = self._split(vectors, "size")
        return torch.cat([entry.scale(piece).reshape(-1, entry.size) for entry, piece in pieces], 1)

    def raw(self, outputs: Tensor) -> Tensor:
        return torch.cat([entry.raw(piece) for entry, piece in self._split(outputs, "size")], 1)

    def choose(self, vectors: Tensor) -> Any:
        actions = [entry.choose(piece) for entry, piece in self._split(vectors, "size")]
        if isinstance(self.space, spaces.Dict):
            return dict(zip(self._entries, actions, strict=True))
        return tuple(actions)

    def flatten(self, answer: Any) -> Any:
        if isinstance(answer, Mapping | list | tuple):
            answer = [entry.flatten(answer[key]) for key, entry in self._entries.items()]
        return super().flatten(answer)

    def _split(self, vectors: Tensor, size: str) -> list[tuple[ActionCodec, Tensor]]:
        entries = self._entries.values()
        pieces = vectors.split([getattr(entry, size) for entry in entries], 1)
        return list(zip(entries, pieces, strict=True))


class _Chunks(ActionCodec):
    """Actions that are executed one after another. Their arrays are `(B, steps, ...)`."""

    def __init__(self, single: ActionCodec, steps: int) -> None:
        parts = [(at.stop - at.start, discrete) for at, discrete in single.parts] * steps
        super().__init__(
            single.space, [(single.size * steps, False)] if single.continuous else parts
        )
        self.single, self.steps, self.network_size = single, steps, single.network_size * steps

    def encode(self, actions: Any) -> Tensor:
        each = map_arrays(lambda array: torch.as_tensor(array).flatten(0, 1), actions)
        return self.single.encode(each).reshape(-1, self.size)

    def outputs(self, raw: Tensor) -> Tensor:
        each = raw.reshape(-1, self.single.network_size)
        return self.single.outputs(each).reshape(-1, self.size)

    def scale(self, vectors: Tensor) -> Tensor:
        return self._by_row(self.single.scale(vectors.reshape(-1, self.single.size)))

    def raw(self, outputs: Tensor) -> Tensor:
        return self.single.raw(outputs.reshape(-1, self.single.size)).reshape(len(outputs), -1)

    def choose(self, vectors: Tensor) -> Any:
        return map_arrays(self._by_row, self.single.choose(vectors.reshape(-1, self.single.size)))

    def flatten(self, answer: Any) -> Any:
        """A network may predict more actions than are executed."""
        if not all(isinstance(x, Tensor) and x.ndim > 1 for x in tree_leaves(answer)):
            return answer
        return self.single.flatten(tree_map(lambda x: x[:, : self.steps].flatten(0, 1), answer))

    def _by_row(self, each: Tensor) -> Tensor:
        return each.unflatten(0, (-1, self.steps))


_CODECS: list[tuple[Any, Callable[[Any], ActionCodec]]] = [
    ((spaces.Discrete, spaces.MultiDiscrete), _Choices),
    (spaces.MultiBinary, _Buttons),
    (spaces.Box, _Continuous),
    ((spaces.Dict, spaces.Tuple), _Composite),
]


def _dtype(space: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, space.dtype)).dtype


def _one_hot_of_best(scores: Tensor) -> Tensor:
    return F.one_hot(scores.argmax(1), scores.shape[1]).to(scores)


def _as_logits(scores: Tensor) -> Tensor:
    """Probabilities flatten out near 0 and 1, where a search would find no slope."""
    sums_to_one = (scores.sum(1, keepdim=True) - 1).abs() < 1e-5
    are_probabilities = sums_to_one & (scores >= 0).all(1, keepdim=True)
    logarithms = (scores.clamp(min=0) + 1e-30).log()
    return logarithms.where(are_probabilities, scores.clamp(min=_LOWEST_SCORE))
