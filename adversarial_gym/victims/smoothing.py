"""Gradients through ReLUs that are off, as in BPDA (Athalye, Carlini and Wagner, 2018).

A unit that is off has no slope, although a change within the budget may switch it on. Training
against PGD can leave nearly all units so, and PGD then fails where the network is not robust.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
SMOOTHING = ContextVar("smoothing", default=0.0)
"""The width within `smoothing`, for a framework whose graph torch cannot see."""
_WIDTH = 0.1
_RELUS = (aten.relu.default, aten.relu_.default)
# The backward pass of each relative of ReLU, and which of its arguments is the unit's input.
_RELATIVES = {
    aten.leaky_relu_backward.default: 1,
    aten.hardtanh_backward.default: 1,
    aten.gelu_backward.default: 1,
    aten.silu_backward.default: 1,
    aten.mish_backward.default: 1,
    aten.hardswish_backward.default: 1,
    aten.softplus_backward.default: 1,
    aten.elu_backward.default: 5,
    aten._prelu_kernel_backward.default: 1,
}
_FLOORS = ("clamp", "clip", "clamp_min", "maximum", "max")  # each is a ReLU, with a bound of zero


@contextmanager
def smoothing(width: float = _WIDTH) -> Iterator[None]:
    """It goes around a forward pass and its backward pass, and changes only the gradients.

    A unit that is off keeps a quarter of its slope at `width` times the size of its layer's inputs.
    """
    token = SMOOTHING.set(width)
    try:
        with torch.compiler.set_stance("force_eager"), _AsRelus(), _Slopes(width):
            yield
    finally:
        SMOOTHING.reset(token)


class _AsRelus(TorchFunctionMode):
    """A ReLU that is written in another way has no backward function to recognise it by."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _FLOORS and kwargs.keys() <= {"min", "other"}:
            match [*args, *kwargs.values()]:
                case [Tensor(requires_grad=True) as inputs, bound] if _is_zero(bound, func):
                    return inputs.relu() + bound  # for its shape and its dtype
                case [bound, Tensor(requires_grad=True) as inputs] if _is_zero(bound, func):
                    return inputs.relu() + bound
        return func(*args, **kwargs)


def _is_zero(bound: Any, func: Any) -> bool:
    if isinstance(bound, Tensor):
        return not (bound.requires_grad or bound.any())
    return bound == 0 and func.__name__ != "max"  # to which a number is an axis


class _Slopes(TorchDispatchMode):
    def __init__(self, width: float) -> None:
        super().__init__()
        self._width = width
        self._slopes: dict[int, Tensor] = {}
        """By the address of a ReLU's output, which is all that autograd keeps of it."""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RELUS and args[0].is_floating_point():
            slope = self._slope(args[0])  # before `relu_` overwrites it
            result = func(*args)
            self._slopes[result.data_ptr()] = slope
            return result
        if func is aten.threshold_backward.default:
            noted = self._slopes.pop(args[1].data_ptr(), None)
            if noted is not None and noted.shape == args[0].shape:
                return args[0] * noted
        result = func(*args, **(kwargs or {}))
        if func in _RELATIVES:
            inputs = args[_RELATIVES[func]]
            slope = result[0] if isinstance(result, tuple) else result  # PReLU's weights have one
            torch.where(inputs > 0, slope, args[0] * self._slope(inputs), out=slope)
        return result

    def _slope(self, inputs: Tensor) -> Tensor:
        """The derivative of a fast sigmoid (Zenke and Ganguli, 2018) below zero, and 1 above."""
        within_a_row, limits = tuple(range(1, inputs.ndim)), torch.finfo(inputs.dtype)
        finite = inputs.nan_to_num(0, 0, 0)  # a masked action's score may be -inf
        size = finite.square_().mean(within_a_row, keepdim=True).sqrt_()
        width = (self._width * size).clamp_(limits.tiny, limits.max)
        return inputs.clamp(max=0).div_(-width).add_(1).pow_(-2)
