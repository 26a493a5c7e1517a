"""Where and how torch modules run: the device, the precision and eval mode."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from adversarial_gym.runtime.errors import UsageError


def resolve_device(device: str | torch.device) -> torch.device:
    """A user's `device=`, refused at once if torch cannot use it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"device={device!r} cannot be used here: {cause}") from error


def mixed_precision(device: torch.device) -> AbstractContextManager[Any]:
    """bfloat16 for training where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16) if native else nullcontext()


def to_working_precision(pixels: torch.Tensor) -> torch.Tensor:
    """Bytes as [0, 1], straight in the precision in force: float32 on the way costs a layer."""
    kind = pixels.device.type
    autocast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return pixels.to(torch.bfloat16 if autocast else torch.float32).div_(255)


@contextmanager
def evaluating(owner: object) -> Iterator[None]:
    """Eval mode for a module, or a method's module: batch norm would learn from each probe."""
    module = getattr(owner, "__self__", owner)
    parts = module.modules() if isinstance(module, nn.Module) else ()
    training = [part for part in parts if getattr(part, "training", False)]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Apple's GPUs have no float64, so only a CPU or CUDA is sent it."""
    narrow = tensor.dtype == torch.float64 and device.type not in ("cpu", "cuda")
    return (tensor.float() if narrow else tensor).to(device)


def accelerate(model: Any, device: torch.device) -> Any:
    """A float32 model of our own loading. On an AMD CPU, each change saves a third of the time."""
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is nn.Linear:
                layer.forward = partial(_through_onednn, layer)  # type: ignore[method-assign]
    return model.to(device, memory_format=torch.channels_last)


def _through_onednn(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(inputs.to_mkldnn(), layer.weight, layer.bias).to_dense()
