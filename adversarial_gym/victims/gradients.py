"""Gradients through a network that cuts them off."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

LEAK = 0.05
"""The slope that an action keeps at its bounds, or past them."""
SHALLOW = 4
"""The depth in a bound up to which it keeps all of that."""
UNSATURATING = ContextVar("unsaturating", default=False)
"""True within `unsaturate`, for a framework whose graph torch cannot see."""
# Each squashing function of torch, and the node that it leaves in a graph.
_SQUASHES = {
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "hardtanh": "Hardtanh",
    "relu": "Relu",
    "clamp": "Clamp",
    "clip": "Clamp",
    "clamp_min": "ClampMin",
    "clamp_max": "ClampMax",
    "maximum": "Maximum",
    "max": "Maximum",
    "minimum": "Minimum",
    "min": "Minimum",
}
_SQUASHING = re.compile(f"({'|'.join(_SQUASHES.values())})Backward")
_ARRANGING = re.compile(
    "(Add|Sub|Rsub|Mul|Div|Neg|Where|ToCopy|Clone|Alias|(Unsafe)?View|ReshapeAlias|Squeeze|"
    "Unsqueeze|Expand|Permute|Transpose|Cat|Stack|Split(WithSizes)?|Unbind|Slice|Select|Index)Back"
)


def unsaturate(network: Callable[[], Tensor]) -> Tensor:
    """Its actions, with gradients that pass the tanh or the clip after its last layer.

    A trained actor may sit so deep in its tanh that the slope rounds to zero. No value changes.
    """
    token = UNSATURATING.set(True)
    try:
        with _Squashes() as noted:
            actions = network()
    finally:
        UNSATURATING.reset(token)
    nodes, seen = [actions.grad_fn], set[Any]()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        if squashes := _SQUASHING.match(node.name()):
            node.register_hook(partial(_leak, noted.slope(node)))
        if squashes or _ARRANGING.match(node.name()):
            nodes += [earlier for earlier, _ in node.next_functions]
    return actions


class _Squashes(TorchFunctionMode):
    """It notes what goes into each, which autograd does not keep."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[Any, tuple[Tensor, list[Tensor]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or getattr(func, "__name__", "") not in _SQUASHES:
            return result
        if isinstance(result, Tensor) and result.requires_grad and result.ndim < 4:  # no image
            inputs = [x.detach() for x in args if isinstance(x, Tensor) and x.requires_grad]
            self._calls[result.grad_fn] = result.detach(), inputs
        return result

    @torch.no_grad()
    def slope(self, node: Any) -> Any:
        """It falls with the depth, or a steep output far out of reach would drown the others."""
        if node not in self._calls:  # such as a scripted module's
            return LEAK
        result, inputs = self._calls[node]
        depth = sum(((x - result).abs() for x in inputs), torch.zeros_like(result))
        return LEAK / (depth / SHALLOW).clamp(min=1)


def _leak(slope: Any, passed: tuple[Any, ...], arrived: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if arrived[0] is None:
        return None
    least = slope * arrived[0]
    return tuple(
        x if x is None or x.shape != least.shape else x.where(x.abs() > least.abs(), least.to(x))
        for x in passed
    )


class KeepingGradients(TorchFunctionMode):
    """Within it, `no_grad` does nothing, and nor does `detach` if it is `thorough`."""

    def __init__(self, thorough: bool = False) -> None:
        super().__init__()
        self._thorough = thorough

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._thorough and func in (torch.detach, torch.Tensor.detach):
            return args[0]
        return None if func is torch._C._set_grad_enabled else func(*args, **(kwargs or {}))
