"""An ONNX graph as a victim. onnxruntime plays it, and a checked torch copy gives gradients."""

import io
import os
import warnings
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gymnasium import spaces

from adversarial_gym.runtime.arguments import require_choice, require_extra
from adversarial_gym.runtime.errors import AttackWarning, UsageError
from adversarial_gym.victims.adapters.module import NO_STATE, OUTPUTS
from adversarial_gym.victims.adapters.sb3.policies import TrainingEnv
from adversarial_gym.victims.victim import Victim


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
    from adversarial_gym.victims.adapters.onnx.adapter import OnnxAdapter
    from adversarial_gym.victims.adapters.onnx.reading import Reading
    from adversarial_gym.victims.adapters.onnx.rewriting import load

    require_choice((None, *OUTPUTS), outputs=outputs)
    session = model if hasattr(model, "get_providers") else None
    source = session._model_path or io.BytesIO(session._model_bytes) if session else model
    name = Path(source).name if isinstance(source, str | os.PathLike) else "the ONNX model"
    reading = Reading(load(source), output_names, state)
    if session and not reading.is_run_by(session):
        raise UsageError(f"{name} has changed since the session read it. Open a new session.")
    graph = reading.fastest(session.get_providers() if session else ())
    adapter = OnnxAdapter(graph, reading, outputs or reading.kind, preprocess)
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
