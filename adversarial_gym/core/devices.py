"""Turning a user's `device=` into one that torch can use."""

import torch

from adversarial_gym.core.errors import UsageError


def resolve_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"device={device!r} cannot be used here: {cause}") from error
