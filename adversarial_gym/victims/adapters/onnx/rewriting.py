"""Changes to the nodes of an ONNX model."""

import copy
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx.inliner

from adversarial_gym.runtime.errors import UsageError

# What all but silences each draw. With no width at all, onnxruntime aborts the process.
NOISE = {"RandomNormal": {"scale": 1e-9}, "RandomUniform": {"low": 0.5, "high": 0.5000001}}


def load(source: Any) -> Any:
    """A model of our own with every constant among its weights, where the converter looks."""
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


def pruned(model: Any, inputs: Container[str], outputs: Sequence[str]) -> Any:
    """Without values, log-probabilities and sampling, which are slow or do not convert."""
    model = copy.deepcopy(model)
    graph, needed, nodes = model.graph, set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(values_read(node))
            nodes.append(node)
    _replace(graph.node, nodes[::-1])
    _replace(graph.initializer, [each for each in graph.initializer if each.name in needed])
    _replace(graph.input, [each for each in graph.input if each.name in inputs])
    _replace(graph.output, [onnx.ValueInfoProto(name=name) for name in outputs])
    _replace(graph.value_info, [])
    return model


def for_any_batch(model: Any, axes: Mapping[str, int], rows: int) -> Any:
    """An export for one batch size holds that size in its inputs and in its reshapes."""
    graph = (model := copy.deepcopy(model)).graph
    for each in graph.input:
        each.type.tensor_type.shape.dim[axes[each.name]].dim_param = "rows"
    constants = {each.name: each for each in graph.initializer}
    for node in graph.node:
        if node.op_type == "Reshape" and getattr(constants.get(node.input[-1]), "dims", None):
            first, *rest = onnx.numpy_helper.to_array(constants[node.input[1]])
            if first == rows:
                node.input[1] = f"{node.output[0]}_rows"
                shape = np.array([0, *rest])  # a zero keeps the axis as it is
                graph.initializer.append(onnx.numpy_helper.from_array(shape, node.input[1]))
                _replace(node.attribute, [])
    return model


def silence(model: Any) -> bool:
    """Fix each random draw at its mean, in place. It says whether there were any."""
    draws = [node for node in model.graph.node if node.op_type.removesuffix("Like") in NOISE]
    for node in draws:
        fixed = NOISE[node.op_type.removesuffix("Like")]
        kept = [each for each in node.attribute if each.name not in fixed]
        added = map(onnx.helper.make_attribute, fixed, fixed.values())
        _replace(node.attribute, [*kept, *added])
    return bool(draws)


def values_read(node: Any) -> Iterator[str]:
    """Its inputs, and those of the graphs inside it."""
    yield from node.input
    for attribute in node.attribute:
        yield from (name for inner in attribute.g.node for name in values_read(inner))


def _replace(field: Any, entries: Sequence[Any]) -> None:
    del field[:]
    field.extend(entries)
