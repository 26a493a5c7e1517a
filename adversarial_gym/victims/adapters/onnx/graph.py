"""Running a graph, in onnxruntime or as a copy in torch, and checking that the two agree."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from adversarial_gym.runtime.seeding import seeded_globals
from adversarial_gym.spaces.actions import MASKS
from adversarial_gym.spaces.batches import to_numpy
from adversarial_gym.victims.adapters.onnx.rewriting import silence

Feeds = Mapping[str, Tensor]
"""A tensor for each input, with its rows first."""
_PROBE_SIDE = 64  # for an axis whose length the graph leaves open
_PROBE_RANGES = ((0, 1), (0, 255), (-1, 1))  # a row for each, since the wrong one may saturate
_TOLERANCE = 1e-3  # of the outputs' size. Sums in float32 differ by a hundredth of that
_HALF_TOLERANCE = 3e-2  # likewise for float16
_MASKED = 1e6  # a larger score stands for a mask, and says nothing of the others' size


class Input(NamedTuple):
    row_shape: tuple[Any, ...]
    """Without the batch's axis. A length that is left open is `None`."""
    axis: int
    dtype: np.dtype


class Output(NamedTuple):
    name: str
    rows: int = 0
    """The batch's axis."""
    choices: int = -1
    """The axis of the argmax that reads it."""


class Graph:
    """A model that runs on any number of rows, and can be sent to another process."""

    def __init__(
        self,
        model: bytes,
        inputs: Mapping[str, Input],
        outputs: Sequence[Output],
        providers: Sequence[str],
        rows: int | None,
    ) -> None:
        """`rows` is the batch size that it is fixed to, if any."""
        self.model, self.inputs, self.outputs = model, inputs, outputs
        self._providers, self._rows = providers, rows

    def run(self, feeds: Feeds, converted: bool = False) -> list[Tensor]:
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
    def fault(self, feeds: Feeds) -> str | None:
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
                if not agree(found, expected):
                    return "its copy in torch answers otherwise than onnxruntime does."
                total = torch.stack([each.float().sum() for each in found]).sum()
                torch.autograd.grad(total, list(feeds.values()), allow_unused=True)
        except Exception as error:  # the converter raises whatever it runs into
            cause = str(error).strip().partition("\n")[0]
            return f"it cannot be differentiated in torch ({type(error).__name__}: {cause})."
        return None

    def noiseless(self) -> "Graph":
        """With each random draw at its mean, so that two runs can be compared."""
        model = onnx.load_from_string(self.model)
        if not silence(model):
            return self
        return Graph(model.SerializeToString(), self.inputs, self.outputs, (), self._rows)

    @cached_property
    def session(self) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it would report models to its makers
        import onnxruntime as runtime

        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch runs next
        options.log_severity_level = 4  # its errors are raised as well
        usable = [each for each in self._providers if each in runtime.get_available_providers()]
        return runtime.InferenceSession(self.model, options, usable or ["CPUExecutionProvider"])

    @cached_property
    def converted(self) -> nn.Module:
        from onnx2pytorch import ConvertModel

        # New layers draw first weights, before they are given their own.
        with warnings.catch_warnings(action="ignore"), seeded_globals(0):
            return ConvertModel(onnx.load_from_string(self.model)).eval().requires_grad_(False)

    def _rounded(self, name: str, feed: Tensor) -> Tensor:
        return feed if self.inputs[name].dtype.kind == "f" else feed.round()

    def _in_runtime(self, feeds: Feeds) -> list[Tensor]:
        arrays = {
            k: to_numpy(self._rounded(k, x)).astype(self.inputs[k].dtype) for k, x in feeds.items()
        }
        return list(map(torch.from_numpy, self.session.run(None, arrays)))

    def _in_torch(self, feeds: Feeds) -> list[Tensor]:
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


def _rows_first(result: Tensor, output: Output, size: int) -> Tensor:
    result = result.movedim(output.choices, -1).movedim(output.rows, 0)
    return result if len(result) == size else result.reshape(size, -1)


def agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Whether two runs give the same outputs, up to rounding."""
    for ours, theirs in zip(found, expected, strict=True):
        share = _HALF_TOLERANCE if theirs.dtype == torch.float16 else _TOLERANCE
        if ours.shape != theirs.shape:
            return False
        for a, b in zip(ours.detach().double(), theirs.double(), strict=True):
            size = b.abs().where(b.abs() < _MASKED, 0).max().item()
            if not torch.allclose(a, b, share, share * size + 1e-6, equal_nan=True):
                return False
    return True
