"""Handing observations to a torch module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from adversarial_gym.core.batches import map_arrays


def float_tensors(batch: Any, module: nn.Module) -> Any:
    """Arrays or tensors, nested or not, on the module's device and in its precision."""
    like = next(module.parameters(), torch.empty(0))

    def convert(array: Any) -> Tensor:
        # The copy removes negative strides, and keeps a module from writing into the env's array.
        tensor = array if isinstance(array, Tensor) else torch.from_numpy(np.array(array))
        return tensor.to(like, copy=True)

    return map_arrays(convert, batch)
