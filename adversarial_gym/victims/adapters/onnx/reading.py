"""What the nodes and the names of an ONNX model tell about it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from adversarial_gym.runtime.arguments import require_choice
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import MASKS
from adversarial_gym.victims.adapters.onnx.graph import Graph, Input, Output, agree
from adversarial_gym.victims.adapters.onnx.rewriting import (
    NOISE,
    for_any_batch,
    pruned,
    values_read,
)

_REARRANGING = (
    "Cast",
    "Concat",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
_FLOATS = (1, 10, 11)  # ONNX's codes for float32, float16 and float64
_VALUE_NAME = re.compile(r"v|vf|(state_)?values?|(value|critic)_.*", re.IGNORECASE)
_SB3_WEIGHTS = re.compile(r"\b(action_net|latent_pi|actor\.mu\.\d+)\.")
_UNITY_ACTIONS = ("continuous_actions", "discrete_actions")


class Reading:
    """Where a model's scores and its state are, and who wrote it."""

    def __init__(
        self, model: Any, names: Sequence[str] | None, state: Mapping[str, str] | None
    ) -> None:
        self._model, graph = model, model.graph
        self._sources = {name: node for node in graph.node for name in node.output}
        weights = {each.name for each in graph.initializer}
        read = {name for node in graph.node for name in values_read(node)} - weights
        inputs = {each.name: each for each in graph.input if each.name in read}
        outputs = {each.name: each for each in graph.output}
        if not inputs or not all(x.type.tensor_type.shape.dim for x in inputs.values()):
            raise UsageError("Each input of the ONNX model must be a tensor with a batch axis.")
        names = [names] if isinstance(names, str) else list(names or _action_names(outputs))
        for name in (*names, *(state or {}).values()):
            require_choice(outputs, output=name)
        for name in state or ():
            require_choice(inputs, state=name)
        spare = {name: each for name, each in outputs.items() if name not in names}
        named = _pair_by_name(inputs, spare) if state is None else state
        self.guessed = not named and state is None
        """Whether only their shapes suggest that some inputs are a state."""
        self.state = _pair_by_shape(inputs, spare) if self.guessed else dict(named)
        self._rows = _shape(next(iter(inputs.values())))[0]
        self._inputs = {name: self._describe(each) for name, each in inputs.items()}

        self.samples = False
        behind = {name: self._scores_behind(name) for name in names}
        self._outputs = [x for name in names for x in behind[name] or [Output(name)]]
        self._outputs += [Output(x, self._inputs[name].axis) for name, x in self.state.items()]
        whole = [x for x in names if outputs[x].type.tensor_type.elem_type not in _FLOATS]
        self.opaque = None if all(map(behind.get, whole)) else "no argmax leads to its actions."

        from_unity = any(name.endswith(_UNITY_ACTIONS) for name in outputs)
        self.from_sb3 = any(map(_SB3_WEIGHTS.search, weights))
        self.squashes = self._source(names[0], _REARRANGING).op_type == "Tanh"
        self.hybrid = from_unity and [x.endswith(_UNITY_ACTIONS[0]) for x in names] == [True, False]
        self.takes_fractions = from_unity and not self._divides_bytes()
        self.kind = "actions" if self.opaque else "logits" if any(behind.values()) else None

    def fastest(self, providers: Sequence[str]) -> Graph:
        """The graph up to its scores. It takes whole batches if they answer as their rows do."""

        def graph(model: Any, rows: int | None) -> Graph:
            return Graph(model.SerializeToString(), self._inputs, self._outputs, providers, rows)

        model = pruned(self._model, self._inputs, [each.name for each in self._outputs])
        exact = graph(model, self._rows or 1)
        try:
            exact.session  # noqa: B018
        except Exception as error:  # onnxruntime's errors share no base
            raise UsageError(f"onnxruntime cannot run the model: {error}") from error
        try:
            expected = exact.noiseless().run(probe := exact.probe())
        except Exception:  # the probe is of the wrong size, so the graph is taken at its word
            return graph(model, self._rows)
        axes = {name: each.axis for name, each in self._inputs.items()}
        for each in (model, for_any_batch(model, axes, self._rows or 1)):
            with suppress(Exception):
                if agree((batched := graph(each, None)).noiseless().run(probe), expected):
                    return batched
        return exact

    def is_run_by(self, session: Any) -> bool:
        """A session does not show its graph, which is read from its file and may be another."""
        outputs = [Output(each.name) for each in self._model.graph.output]
        model, providers = self._model.SerializeToString(), session.get_providers()
        ours, theirs = (Graph(model, self._inputs, outputs, providers, None) for _ in range(2))
        theirs.session = session
        draws = (*NOISE, "Multinomial")
        if any(node.op_type.startswith(draws) for node in self._model.graph.node):
            return True
        feeds = {k: x[[0] * (self._rows or 1)] for k, x in ours.probe().items()}
        with suppress(Exception):  # the probe is of the wrong size
            return agree(ours.run(feeds), theirs.run(feeds))
        return True

    def _describe(self, value: Any) -> Input:
        """A state may have its rows on another axis than the first."""
        shape = _shape(value)
        axis = shape.index(self._rows) if value.name in self.state and self._rows in shape else 0
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        return Input((*shape[:axis], *shape[axis + 1 :]), axis, dtype)

    def _source(self, name: str, passing: Sequence[str] = ()) -> Any:
        """The node that computes a value, or the nearest before it that is not one of `passing`."""
        node = self._sources.get(name, onnx.NodeProto())
        return self._source(node.input[0], passing) if node.op_type in passing else node

    def _scores_behind(self, name: str) -> list[Output]:
        """The scores from which an output is chosen, if it is no more than such choices."""
        node = self._source(name)
        if node.op_type in _REARRANGING:
            parts = node.input if node.op_type == "Concat" else node.input[:1]
            found = list(map(self._scores_behind, parts))
            return [each for part in found for each in part] if all(found) else []
        if node.op_type == "Round" and self._source(node.input[0]).op_type == "Sigmoid":
            return [Output(self._source(node.input[0]).input[0])]  # a logit for each button
        if node.op_type not in ("ArgMax", "Multinomial"):
            return []
        self.samples |= node.op_type == "Multinomial"
        default = 0 if node.op_type == "ArgMax" else -1
        axis = next((each.i for each in node.attribute if each.name == "axis"), default)
        before = self._source(node.input[0], ("Log",))  # probabilities saturate, and logits do not
        logits = before.input[0] if before.op_type == "Softmax" else node.input[0]
        return [Output(logits, choices=axis)]

    def _divides_bytes(self) -> bool:
        """Whether it takes bytes, or holds the constant that scales them."""
        weights = self._model.graph.initializer
        scalars = [x for x in weights if x.data_type in _FLOATS and np.prod(x.dims) == 1]
        numbers = np.array([onnx.numpy_helper.to_array(each).item() for each in scalars])
        takes_bytes = any(each.dtype == np.uint8 for each in self._inputs.values())
        return takes_bytes or bool(np.isclose(numbers[:, None], (255, 1 / 255), 1e-3).any())


def _action_names(outputs: Mapping[str, Any]) -> list[str]:
    """ML-Agents' deterministic ones, or else the first output that is not a critic's."""
    unity = [
        f"deterministic_{name}" if f"deterministic_{name}" in outputs else name
        for name in _UNITY_ACTIONS
    ]
    others = [name for name in outputs if not _VALUE_NAME.fullmatch(name)] or list(outputs)
    return [name for name in unity if name in outputs] or others[:1]


def _pair_by_name(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, str]:
    """Such as `recurrent_in` with `recurrent_out`, or `h` with `next_h`."""
    return {
        name: twin
        for name in inputs
        for twin in (re.sub(r"(?<![a-z])in(?![a-z])", "out", name), f"{name}_out", f"next_{name}")
        if twin in outputs
    }


def _pair_by_shape(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, str]:
    """Each input after the first with an output that is as wide, and no mere value."""

    def outline(value: Any) -> tuple[Any, ...]:
        return len(_shape(value)), *_shape(value)[-1:]

    pairs: dict[str, str] = {}
    for name, each in list(inputs.items())[1:]:
        free = (x for x in outputs if x not in pairs.values())
        match = next((x for x in free if outline(outputs[x]) == outline(each)), None)
        if match and name != MASKS and _shape(each)[-1] not in (None, 1):
            pairs[name] = match
    return pairs


def _shape(value: Any) -> tuple[int | None, ...]:
    return tuple(each.dim_value or None for each in value.type.tensor_type.shape.dim)
