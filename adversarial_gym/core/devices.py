"""Turning a user's `device=` into one that torch can use."""

import torch

from adversarial_gym.core.errors import UsageError


def resolve_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"device={device!r} cannot be used here: {cause}") from error


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 for training where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


def to_working_precision(pixels: torch.Tensor) -> torch.Tensor:
    """Bytes as [0, 1], straight in the precision in force: float32 on the way costs a layer."""
    autocast = torch.is_autocast_enabled(pixels.device.type)
    return pixels.to(torch.bfloat16 if autocast else torch.float32).div_(255)
