"""From an env's observations to a graph's inputs, and from its outputs to the env's actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import MASKS
from adversarial_gym.spaces.batches import to_numpy
from adversarial_gym.spaces.image_search import leaves
from adversarial_gym.victims.adapters.module import ModuleAdapter
from adversarial_gym.victims.adapters.onnx.graph import Graph
from adversarial_gym.victims.adapters.onnx.reading import Reading


class OnnxAdapter(ModuleAdapter):
    """Hands each input its part of an observation, and finishes what an export leaves undone."""

    def __init__(
        self, graph: Graph, reading: Reading, outputs: str | None, preprocess: Any
    ) -> None:
        super().__init__(nn.Module(), outputs or "", preprocess, None, reading.samples)
        self._graph = graph
        self._state_names, self._guessed = list(reading.state), reading.guessed
        self._follows_env, self._whole = outputs is None, bool(reading.opaque)
        self._clips, self._stretches = reading.from_sb3, reading.from_sb3 and reading.squashes
        self._hybrid, self._scales = reading.hybrid, reading.takes_fractions and preprocess is None
        self._entries: Mapping[Any, Any] = {}
        self._has_bytes = False
        self._checked = False
        self._fault: str | None = None

    def bind(self, action_space: spaces.Space) -> None:
        super().bind(action_space)
        if self._follows_env:
            self._outputs = "actions" if self._codec and self._codec.continuous else "logits"

    def bind_observations(self, space: spaces.Space) -> None:
        """A network's floats do not show whether the env's pixels reach 1 or 255."""
        self._entries = leaves(space)
        boxes = (each for each in self._entries.values() if isinstance(each, spaces.Box))
        self._has_bytes = any(len(box.shape) > 1 and np.all(box.high == 255) for box in boxes)

    def act(self, batch: Any) -> Any:
        if not self._outputs:
            raise UsageError('Without an env, pass outputs="logits" or outputs="actions".')
        if not self._entries:
            self._has_bytes = any(to_numpy(x).dtype == np.uint8 for x in _by_path(batch).values())
        actions = super().act(batch)
        return actions.astype(np.int64) if self._whole else actions

    def _run(self, inputs: Any) -> Tensor:
        feeds = self._feeds(inputs)
        sloped = torch.is_grad_enabled() and any(each.requires_grad for each in feeds.values())
        if sloped and not self._checked:  # real frames may reach what the probe did not
            self._fault, self._checked = self._graph.fault(feeds), True
        if sloped and self._fault:
            raise UsageError(f"It gives no gradients: {self._fault}")
        results = self._graph.run(feeds, converted=sloped)
        count = len(results) - len(self._state_names)
        heads, codec = results[:count], self._codec
        if self.state:
            self.state = [dict(zip(self._state_names, results[count:], strict=True))]
        if self._hybrid and codec and codec.parts[0].discrete:
            heads = [*heads[1:], heads[0]]
        raw = self._side_by_side(heads).float()
        if self._chunked or not (self._clips and codec and isinstance(codec.space, spaces.Box)):
            return raw
        # SB3 does both in `predict`, outside the graph. Gradients pass the clip, as for its models.
        actions = codec.scale(raw) if self._stretches else raw.reshape(-1, *codec.space.shape)
        if sloped:
            return actions
        return actions.clamp(torch.tensor(codec.space.low), torch.tensor(codec.space.high))

    def _feeds(self, observations: Any) -> dict[str, Tensor]:
        """An input takes the entry that it is named after, or else the first of its shape."""
        found, inputs = _by_path(observations), self._graph.inputs
        paths = [*(x for x in self._entries if x in found), *found]
        free = {path: found[path] for path in paths if isinstance(found[path], Tensor)}
        given, feeds = list(free.values()), dict[str, Any]()
        observed = [name for name in inputs if name not in self._state_names]
        guessed = self._state_names if self._guessed else []
        for matches, names in ((_is_name, observed + guessed), (_ends_name, observed)):
            for name in (each for each in names if each not in feeds):
                if named := [path for path in free if matches(path, name)]:
                    feeds[name] = _fitted(free.pop(named[0]), inputs[name].row_shape)
        for name in (each for each in observed + guessed if each not in (*feeds, MASKS)):
            shape = inputs[name].row_shape
            if fitting := [path for path in free if _fitted(free[path], shape) is not None]:
                numbered = [path for path in fitting if path and name == f"obs_{path[0]}"]
                feeds[name] = _fitted(free.pop((numbered or fitting)[0]), shape)
        for name, (shape, _, _) in inputs.items():
            if name not in feeds and name in (MASKS, *self._state_names):
                start = torch.full((len(given[0]), *(x or 1 for x in shape)), float(name == MASKS))
                feeds[name] = self.state[0].get(name, start) if self.state else start
            elif feeds.get(name) is None:
                shapes = ", ".join(str(tuple(each.shape[1:])) for each in given)
                raise UsageError(
                    f"Its input {name!r} takes {shape}, and the observation holds {shapes}. Build "
                    "the env as it was in training, or pass victim_from_onnx(..., preprocess=)."
                )
            elif self._scales and self._has_bytes and len(shape) == 3:
                feeds[name] = feeds[name] / 255
        return feeds


def _by_path(observations: Any) -> dict[tuple[Any, ...], Any]:
    entries, _ = tree_flatten_with_path(observations)
    return {tuple(getattr(x, "key", getattr(x, "idx", x)) for x in at): y for at, y in entries}


def _is_name(path: tuple[Any, ...], name: str) -> bool:
    """A `Tuple`'s entries have no names."""
    return list(path) in ([name], name.split("."), name.split("/"))


def _ends_name(path: tuple[Any, ...], name: str) -> bool:
    """torch names the entries of a dict after it, as in `observation_eye`."""
    keys = all(isinstance(key, str) for key in path)
    return keys and bool(path) and name.partition("_")[2] == "_".join(path)


def _fitted(batch: Tensor, shape: tuple[Any, ...]) -> Any:
    """In that shape, if axes of length one or the place of the channels are all that differ."""
    images = [batch.movedim(-1, -3), batch.movedim(-3, -1)] if batch.ndim > 3 else []
    for each in (batch, *images):
        own = each.shape[1:]
        if len(own) == len(shape) and all(b in (a, None) for a, b in zip(own, shape, strict=True)):
            return each
    if [x for x in batch.shape[1:] if x != 1] == [x for x in shape if x != 1]:
        return batch.reshape(len(batch), *shape)
    return None
