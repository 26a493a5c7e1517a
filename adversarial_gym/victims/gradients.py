"""Gradients through a network that cuts them off."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

LEAK = 0.05
"""The slope that an action keeps at its bounds, or past them."""
_SQUASHING = re.compile("(Tanh|Sigmoid|Hardtanh|Clamp(Min|Max)?|Maximum|Minimum|Relu)Backward")
_ARRANGING = re.compile(
    "(Add|Sub|Rsub|Mul|Div|Neg|Where|ToCopy|Clone|Alias|(Unsafe)?View|ReshapeAlias|Squeeze|"
    "Unsqueeze|Expand|Permute|Transpose|Cat|Stack|Split(WithSizes)?|Unbind|Slice|Select|Index)Back"
)


def unsaturate(actions: Tensor) -> Tensor:
    """Lets gradients pass the tanh or the clip after a network's last layer. No value changes.

    A trained actor may sit so deep in its tanh that the slope rounds to zero.
    """
    nodes, seen = [actions.grad_fn], set[Any]()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        if squashes := _SQUASHING.match(node.name()):
            node.register_hook(_leak)
        if squashes or _ARRANGING.match(node.name()):
            nodes += [earlier for earlier, _ in node.next_functions]
    return actions


def _leak(passed: tuple[Any, ...], arrived: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if arrived[0] is None:
        return None
    least = LEAK * arrived[0]
    return tuple(
        x if x is None or x.shape != least.shape else x.where(x.abs() > least.abs(), least)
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
