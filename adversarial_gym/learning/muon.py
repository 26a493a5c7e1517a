"""Muon: momentum whose singular values are equalised before each step.

Training here is limited by samples per second on a CPU, and Muon needs far fewer of them than
Adam. torch's own version takes only 2-D weights and computes in bfloat16, which CPUs emulate.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_RIDGE = 1e-6  # a weaker direction of the momentum is rounding error, and is not enlarged
_ITERATIONS = 25  # each multiplies a small eigenvalue by 2.25, so these lift the ridge to 1


class Muon(torch.optim.Optimizer):
    """`lr` is a step's size relative to a freshly initialised layer. Vectors take Adam steps."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    def set_rate(self, lr: float) -> None:
        """For every parameter group."""
        for group in self.param_groups:
            group["lr"] = lr

    def step(self, closure: Any = None, share: Callable[..., Iterable[Any]] = map) -> None:  # type: ignore[override]
        """`share` is a `map`, which may use threads: each parameter moves on its own."""
        for group in self.param_groups:
            moved = [each for each in group["params"] if each.grad is not None]
            list(share(partial(self._move, group["lr"]), moved))

    @torch.no_grad()
    def _move(self, lr: float, parameter: Any) -> None:
        parameter.sub_(self._direction(parameter, parameter.grad), alpha=lr)

    def _direction(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        state = self.state[parameter]
        if not state:
            state["mean"] = torch.zeros_like(parameter)
        state["mean"].lerp_(gradient, 1 - _MOMENTUM)
        if parameter.ndim < 2:
            square = state.setdefault("square", gradient.square()).lerp_(gradient.square(), 0.01)
            return 0.1 * state["mean"] / (square.sqrt() + 1e-12)
        matrix = gradient.lerp(state["mean"], _MOMENTUM).flatten(1)
        rows, columns = matrix.shape
        if rows > columns:
            return (_whiten(matrix.T).T * (rows / columns) ** 0.5).reshape(parameter.shape)
        return _whiten(matrix).reshape(parameter.shape)


def _whiten(wide: Tensor) -> Tensor:
    wide = wide / (wide.norm() + 1e-20)
    gram = wide @ wide.T
    gram = (gram if gram.is_cuda else gram.cpu()).double()
    gram.diagonal().add_(_RIDGE)
    return _inverse_root(gram).to(wide.dtype).to(wide.device) @ wide


def _inverse_root(gram: Tensor) -> Tensor:
    """Still frames give many equal eigenvalues, on which `eigh` may fail, loudly or with NaN."""
    with suppress(torch.linalg.LinAlgError):
        values, vectors = torch.linalg.eigh(gram)
        root = (vectors * values.clamp(min=_RIDGE).rsqrt()) @ vectors.T
        if root.isfinite().all():
            return root
    # The coupled Newton-Schulz iteration is slower, and cannot fail.
    identity = torch.eye(len(gram)).to(gram)
    root = identity
    for _ in range(_ITERATIONS):
        step = (3 * identity - root @ gram) / 2
        gram, root = gram @ step, step @ root
    return root
