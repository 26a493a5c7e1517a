"""Gradients through a network that cuts them off."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class KeepingGradients(TorchFunctionMode):
    """Within it, `no_grad` does nothing, and nor does `detach` if it is `thorough`."""

    def __init__(self, thorough: bool = False) -> None:
        super().__init__()
        self._thorough = thorough

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._thorough and func in (torch.detach, torch.Tensor.detach):
            return args[0]
        return None if func is torch._C._set_grad_enabled else func(*args, **(kwargs or {}))
