"""An ONNX graph as a victim. onnxruntime plays it, and a checked torch copy gives gradients."""

import copy
import io
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path

from adversarial_gym.runtime.arguments import require_choice, require_extra
from adversarial_gym.runtime.errors import AttackWarning, UsageError
from adversarial_gym.runtime.seeding import seeded_globals
from adversarial_gym.spaces.actions import MASKS
from adversarial_gym.spaces.batches import to_numpy
from adversarial_gym.spaces.image_search import leaves
from adversarial_gym.victims.adapters.module import NO_STATE, OUTPUTS, ModuleAdapter
from adversarial_gym.victims.adapters.sb3.policies import TrainingEnv
from adversarial_gym.victims.victim import Victim

_Feeds = Mapping[str, Tensor]
"""A tensor for each input, with its rows first."""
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
# What all but silences each draw. With no width at all, onnxruntime aborts the process.
_NOISE = {"RandomNormal": {"scale": 1e-9}, "RandomUniform": {"low": 0.5, "high": 0.5000001}}
_FLOATS = (1, 10, 11)  # ONNX's codes for float32, float16 and float64
_VALUE_NAME = re.compile(r"v|vf|(state_)?values?|(value|critic)_.*", re.IGNORECASE)
_SB3_WEIGHTS = re.compile(r"\b(action_net|latent_pi|actor\.mu\.\d+)\.")
_UNITY_ACTIONS = ("continuous_actions", "discrete_actions")
_PROBE_SIDE = 64  # for an axis whose length the graph leaves open
_PROBE_RANGES = ((0, 1), (0, 255), (-1, 1))  # a row for each, since the wrong one may saturate
_TOLERANCE = 1e-3  # of the outputs' size. Sums in float32 differ by a hundredth of that
_HALF_TOLERANCE = 3e-2  # likewise for float16
_MASKED = 1e6  # a larger score stands for a mask, and says nothing of the others' size


def victim_from_onnx(
    model: Any,
    outputs: str | None = None,
    *,
    preprocess: Any = None,
    output_names: Sequence[str] | None = None,
    state: Mapping[str, str] | None = None,
    chunk: int | None = None,
    frames: int | None = None,
) -> Victim:
    """An `.onnx` file, an `InferenceSession` or a `ModelProto`. Passing one as a victim calls this.

    Args:
        outputs: `"logits"`, `"q-values"` or `"actions"`. By default, what the env's actions need.
        preprocess: Differentiable, in torch, from a float batch in the env's own layout and range
            to the graph's input, or to a dict of its inputs by name.
        output_names: The outputs that hold the scores or the actions. By default, the first.
        state: For each recurrent input, the output that gives its next value. By default they
            are paired by name or by shape. A state starts as zeros.
        chunk: The actions that run before it looks again, if it gives `(B, T, ...)`.
        frames: The observations that it reads at once, as `Victim` stacks them.
    """
    require_extra("onnx", "An ONNX model", "onnx", "onnxruntime", "onnx2pytorch")
    require_choice((None, *OUTPUTS), outputs=outputs)
    session = model if hasattr(model, "get_providers") else None
    source = session._model_path or io.BytesIO(session._model_bytes) if session else model
    name = Path(source).name if isinstance(source, str | os.PathLike) else "the ONNX model"
    reading = _Reading(_load(source), output_names, state)
    if session and not reading.is_run_by(session):
        raise UsageError(f"{name} has changed since the session read it. Open a new session.")
    graph = reading.fastest(session.get_providers() if session else ())
    adapter = _Adapter(graph, reading, outputs or reading.kind, preprocess)
    victim: Any = adapter.as_victim(name, {} if reading.state else NO_STATE, chunk, frames)
    victim.inspected = True  # a graph remembers nothing but its state
    victim.bind_observations = adapter.bind_observations
    if reason := reading.opaque or graph.fault(graph.probe()):
        victim.network = victim.critic = None
        victim.no_gradients = f"{name} gives no gradients: {reason}"
        warnings.warn(victim.no_gradients, AttackWarning, stacklevel=2)
    first, *others = graph.inputs.values()
    is_picture = not others and len(first.row_shape) == 3 and None not in first.row_shape
    if reading.from_sb3 and is_picture and preprocess is None and find_spec("stable_baselines3"):
        victim.training_env = TrainingEnv(spaces.Box(0, 255, first.row_shape), {}, masked=False)
    return victim


class _Input(NamedTuple):
    row_shape: tuple[Any, ...]
    """Without the batch's axis. A length that is left open is `None`."""
    axis: int
    dtype: np.dtype


class _Output(NamedTuple):
    name: str
    rows: int = 0
    """The batch's axis."""
    choices: int = -1
    """The axis of the argmax that reads it."""


class _Adapter(ModuleAdapter):
    """Hands each input its part of an observation, and finishes what an export leaves undone."""

    def __init__(
        self, graph: "_Graph", reading: "_Reading", outputs: str | None, preprocess: Any
    ) -> None:
        super().__init__(nn.Module(), outputs or "", preprocess, None, reading.samples)
        self._graph, self._state_names, self._guessed = graph, list(reading.state), reading.guessed
        self._follows_env, self._whole = outputs is None, bool(reading.opaque)
        self._clips, self._stretches = reading.from_sb3, reading.from_sb3 and reading.squashes
        self._hybrid, self._scales = reading.hybrid, reading.takes_fractions and preprocess is None
        self._entries: Mapping[Any, Any] = {}
        self._has_bytes = False
        self._checked: list[str | None] = []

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
        if sloped:  # real frames may reach what the probe did not
            self._checked = self._checked or [self._graph.fault(feeds)]
            if self._checked[0]:
                raise UsageError(f"It gives no gradients: {self._checked[0]}")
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
        guessed = self._state_names * self._guessed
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


class _Graph:
    """A model that runs on any number of rows, and can be sent to another process."""

    def __init__(
        self,
        model: bytes,
        inputs: Mapping[str, _Input],
        outputs: Sequence[_Output],
        providers: Sequence[str],
        rows: int | None,
    ) -> None:
        """`rows` is the batch size that it is fixed to, if any."""
        self.model, self.inputs, self.outputs = model, inputs, outputs
        self._providers, self._rows = providers, rows

    def run(self, feeds: _Feeds, converted: bool = False) -> list[Tensor]:
        """Each output, with its rows first."""
        size = len(next(iter(feeds.values())))
        step, pieces = self._rows or size, []
        for first in range(0, size, step):
            rows = torch.arange(first, first + step) % size  # a fixed batch is filled up
            own = {k: x if step == size else x[rows] for k, x in feeds.items()}
            own = {k: x.movedim(0, self.inputs[k].axis) for k, x in own.items()}
            results = self._in_torch(own) if converted else self._in_runtime(own)
            pairs = zip(map(torch.atleast_1d, results), self.outputs, strict=True)
            pieces.append([_rows_first(x, output, step) for x, output in pairs])
        return [torch.cat(column)[:size] for column in zip(*pieces, strict=True)]

    def probe(self) -> dict[str, Tensor]:
        """Random feeds. Whole numbers other than pixels may be indices, so they are zero."""
        generator, feeds = torch.Generator().manual_seed(0), {}
        for name, (shape, _, dtype) in self.inputs.items():
            shape = tuple(x or _PROBE_SIDE for x in shape)
            ranges = _PROBE_RANGES if dtype.kind == "f" else [(0, 255 * (dtype == np.uint8))] * 3
            rows = [torch.empty(shape).uniform_(*each, generator=generator) for each in ranges]
            feeds[name] = torch.ones(len(rows), *shape) if name == MASKS else torch.stack(rows)
        return feeds

    @torch.inference_mode(False)
    def fault(self, feeds: _Feeds) -> str | None:
        """Why the converted copy cannot be trusted on these feeds, if it cannot."""
        graph = self.noiseless()
        feeds = {name: self._rounded(name, x.detach()).clone() for name, x in feeds.items()}
        try:
            expected = graph.run(feeds)
        except Exception:  # a probe of the wrong size. Real frames are checked too
            expected = None
        try:
            graph.converted  # noqa: B018
            if expected is None:
                return None
            with torch.enable_grad(), seeded_globals(0):
                found = graph.run({k: x.requires_grad_() for k, x in feeds.items()}, converted=True)
                if not _agree(found, expected):
                    return "its copy in torch answers otherwise than onnxruntime does."
                total = torch.stack([each.float().sum() for each in found]).sum()
                torch.autograd.grad(total, list(feeds.values()), allow_unused=True)
        except Exception as error:  # the converter raises whatever it runs into
            cause = str(error).strip().partition("\n")[0]
            return f"it cannot be differentiated in torch ({type(error).__name__}: {cause})."
        return None

    def noiseless(self) -> "_Graph":
        """With each random draw at its mean, so that two runs can be compared."""
        import onnx

        model = onnx.load_from_string(self.model)
        draws = [node for node in model.graph.node if node.op_type.removesuffix("Like") in _NOISE]
        for node in draws:
            fixed = _NOISE[node.op_type.removesuffix("Like")]
            kept = [each for each in node.attribute if each.name not in fixed]
            _replace(
                node.attribute, [*kept, *map(onnx.helper.make_attribute, fixed, fixed.values())]
            )
        if not draws:
            return self
        return _Graph(model.SerializeToString(), self.inputs, self.outputs, (), self._rows)

    @cached_property
    def session(self) -> Any:
        runtime = _runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch runs next
        options.log_severity_level = 4  # its errors are raised as well
        usable = [each for each in self._providers if each in runtime.get_available_providers()]
        return runtime.InferenceSession(self.model, options, usable or ["CPUExecutionProvider"])

    @cached_property
    def converted(self) -> nn.Module:
        import onnx
        from onnx2pytorch import ConvertModel

        # New layers draw first weights, before they are given their own.
        with warnings.catch_warnings(action="ignore"), seeded_globals(0):
            return ConvertModel(onnx.load_from_string(self.model)).eval().requires_grad_(False)

    def _rounded(self, name: str, feed: Tensor) -> Tensor:
        return feed if self.inputs[name].dtype.kind == "f" else feed.round()

    def _in_runtime(self, feeds: _Feeds) -> list[Tensor]:
        arrays = {
            k: to_numpy(self._rounded(k, x)).astype(self.inputs[k].dtype) for k, x in feeds.items()
        }
        return list(map(torch.from_numpy, self.session.run(None, arrays)))

    def _in_torch(self, feeds: _Feeds) -> list[Tensor]:
        # Pixels stay floats, or no gradient would reach them.
        kinds = {
            k: "float32" if x.dtype == np.uint8 else x.dtype.name for k, x in self.inputs.items()
        }
        feeds = {name: each.to(getattr(torch, kinds[name])) for name, each in feeds.items()}
        with warnings.catch_warnings(action="ignore"):  # of the converter's own ways
            results = self.converted(**feeds)
        return [results] if isinstance(results, Tensor) else results

    def __getstate__(self) -> dict[str, Any]:
        return {k: x for k, x in vars(self).items() if k not in ("session", "converted")}


class _Reading:
    """What a model's nodes and names tell: where its scores and its state are, and who wrote it."""

    def __init__(
        self, model: Any, names: Sequence[str] | None, state: Mapping[str, str] | None
    ) -> None:
        import onnx

        self._model, graph = model, model.graph
        self._sources = {name: node for node in graph.node for name in node.output}
        weights = {each.name for each in graph.initializer}
        read = {name for node in graph.node for name in _reads(node)} - weights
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
        self._inputs = {}
        for name, each in inputs.items():
            shape = list(_shape(each))
            axis = shape.index(self._rows) if name in self.state and self._rows in shape else 0
            dtype = onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
            self._inputs[name] = _Input((*shape[:axis], *shape[axis + 1 :]), axis, dtype)

        self.samples = False
        behind = {name: self._scores_behind(name) for name in names}
        self._outputs = [x for name in names for x in behind[name] or [_Output(name)]]
        self._outputs += [_Output(x, self._inputs[name].axis) for name, x in self.state.items()]
        whole = [x for x in names if outputs[x].type.tensor_type.elem_type not in _FLOATS]
        self.opaque = None if all(map(behind.get, whole)) else "no argmax leads to its actions."

        from_unity = any(name.endswith(_UNITY_ACTIONS) for name in outputs)
        self.from_sb3 = any(map(_SB3_WEIGHTS.search, weights))
        self.squashes = self._source(names[0], _REARRANGING).op_type == "Tanh"
        self.hybrid = from_unity and [x.endswith(_UNITY_ACTIONS[0]) for x in names] == [True, False]
        self.takes_fractions = from_unity and not self._divides_bytes()
        self.kind = "actions" if self.opaque else "logits" if any(behind.values()) else None

    def fastest(self, providers: Sequence[str]) -> _Graph:
        """The graph up to its scores. It takes whole batches if they answer as their rows do."""

        def graph(model: Any, rows: int | None) -> _Graph:
            return _Graph(model.SerializeToString(), self._inputs, self._outputs, providers, rows)

        model = self._pruned()
        exact = graph(model, self._rows or 1)
        try:
            exact.session  # noqa: B018
        except Exception as error:  # onnxruntime's errors share no base
            raise UsageError(f"onnxruntime cannot run the model: {error}") from error
        try:
            expected = exact.noiseless().run(probe := exact.probe())
        except Exception:  # the probe is of the wrong size, so the graph is taken at its word
            return graph(model, self._rows)
        for each in (model, self._widened(model)):
            with suppress(Exception):
                if _agree((batched := graph(each, None)).noiseless().run(probe), expected):
                    return batched
        return exact

    def is_run_by(self, session: Any) -> bool:
        """A session does not show its graph, which is read from its file and may be another."""
        outputs = [_Output(each.name) for each in self._model.graph.output]
        model, providers = self._model.SerializeToString(), session.get_providers()
        ours, theirs = (_Graph(model, self._inputs, outputs, providers, None) for _ in range(2))
        theirs.session = session
        if any(
            node.op_type.startswith((*_NOISE, "Multinomial")) for node in self._model.graph.node
        ):
            return True
        feeds = {k: x[[0] * (self._rows or 1)] for k, x in ours.probe().items()}
        with suppress(Exception):  # the probe is of the wrong size
            return _agree(ours.run(feeds), theirs.run(feeds))
        return True

    def _source(self, name: str, passing: Sequence[str] = ()) -> Any:
        """The node that computes a value, or the nearest before it that is not one of `passing`."""
        import onnx

        node = self._sources.get(name, onnx.NodeProto())
        return self._source(node.input[0], passing) if node.op_type in passing else node

    def _scores_behind(self, name: str) -> list[_Output]:
        """The scores from which an output is chosen, if it is no more than such choices."""
        node = self._source(name)
        if node.op_type in _REARRANGING:
            parts = node.input if node.op_type == "Concat" else node.input[:1]
            found = list(map(self._scores_behind, parts))
            return [each for part in found for each in part] if all(found) else []
        if node.op_type == "Round" and self._source(node.input[0]).op_type == "Sigmoid":
            return [_Output(self._source(node.input[0]).input[0])]  # a logit for each button
        if node.op_type not in ("ArgMax", "Multinomial"):
            return []
        self.samples |= node.op_type == "Multinomial"
        default = 0 if node.op_type == "ArgMax" else -1
        axis = next((each.i for each in node.attribute if each.name == "axis"), default)
        before = self._source(node.input[0], ("Log",))  # probabilities saturate, and logits do not
        logits = before.input[0] if before.op_type == "Softmax" else node.input[0]
        return [_Output(logits, choices=axis)]

    def _divides_bytes(self) -> bool:
        """Whether it takes bytes, or holds the constant that scales them."""
        import onnx

        weights = self._model.graph.initializer
        scalars = [x for x in weights if x.data_type in _FLOATS and np.prod(x.dims) == 1]
        numbers = np.array([onnx.numpy_helper.to_array(each).item() for each in scalars])
        takes_bytes = any(each.dtype == np.uint8 for each in self._inputs.values())
        return takes_bytes or bool(np.isclose(numbers[:, None], (255, 1 / 255), 1e-3).any())

    def _pruned(self) -> Any:
        """Without values, log-probabilities and sampling, which are slow or do not convert."""
        import onnx

        model = copy.deepcopy(self._model)
        graph, needed, nodes = model.graph, {each.name for each in self._outputs}, []
        for node in reversed(graph.node):
            if needed.intersection(node.output):
                needed.update(_reads(node))
                nodes.append(node)
        _replace(graph.node, nodes[::-1])
        _replace(graph.initializer, [each for each in graph.initializer if each.name in needed])
        _replace(graph.input, [each for each in graph.input if each.name in self._inputs])
        _replace(graph.output, [onnx.ValueInfoProto(name=each.name) for each in self._outputs])
        _replace(graph.value_info, [])
        return model

    def _widened(self, model: Any) -> Any:
        """An export for one batch size holds that size in its inputs and in its reshapes."""
        import onnx

        graph = (model := copy.deepcopy(model)).graph
        for each in graph.input:
            each.type.tensor_type.shape.dim[self._inputs[each.name].axis].dim_param = "rows"
        constants = {each.name: each for each in graph.initializer}
        for node in graph.node:
            if node.op_type == "Reshape" and getattr(constants.get(node.input[-1]), "dims", None):
                first, *rest = onnx.numpy_helper.to_array(constants[node.input[1]])
                if first == (self._rows or 1):
                    node.input[1] = f"{node.output[0]}_rows"
                    shape = np.array([0, *rest])  # a zero keeps the axis as it is
                    graph.initializer.append(onnx.numpy_helper.from_array(shape, node.input[1]))
                    _replace(node.attribute, [])
        return model


def _runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it would report each model to its makers
    return import_module("onnxruntime")


def _load(source: Any) -> Any:
    """A model of our own with every constant among its weights, where the converter looks."""
    import onnx.inliner

    try:
        model = copy.deepcopy(source) if isinstance(source, onnx.ModelProto) else onnx.load(source)
    except Exception as error:  # protobuf, the file system and onnx each have their own
        raise UsageError(f"Cannot read the ONNX model: {error}") from error
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    model.ir_version = max(model.ir_version, 4)  # before it, weights had to be inputs too
    graph, nodes = model.graph, []
    weights = {each.name: each for each in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constant = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in weights:  # torch stores twins once
            constant = weights[node.input[0]]
        else:
            nodes.append(node)
            continue
        (weight := graph.initializer.add()).CopyFrom(constant)
        weight.name, weights[node.output[0]] = node.output[0], weight
    _replace(graph.node, nodes)
    return model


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


def _reads(node: Any) -> Iterator[str]:
    """Its inputs, and those of the graphs inside it."""
    yield from node.input
    for attribute in node.attribute:
        yield from (name for inner in attribute.g.node for name in _reads(inner))


def _replace(field: Any, entries: Sequence[Any]) -> None:
    del field[:]
    field.extend(entries)


def _rows_first(result: Tensor, output: _Output, size: int) -> Tensor:
    result = result.movedim(output.choices, -1).movedim(output.rows, 0)
    return result if len(result) == size else result.reshape(size, -1)


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    for ours, theirs in zip(found, expected, strict=True):
        share = _HALF_TOLERANCE if theirs.dtype == torch.float16 else _TOLERANCE
        if ours.shape != theirs.shape:
            return False
        for a, b in zip(ours.detach().double(), theirs.double(), strict=True):
            size = b.abs().where(b.abs() < _MASKED, 0).max().item()
            if not torch.allclose(a, b, share, share * size + 1e-6, equal_nan=True):
                return False
    return True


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
