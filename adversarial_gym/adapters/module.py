"""A torch module as a victim."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from adversarial_gym.core.batches import map_arrays
from adversarial_gym.core.victim import Victim
from adversarial_gym.runtime.arguments import require_choice
from adversarial_gym.runtime.devices import evaluating
from adversarial_gym.runtime.errors import UsageError

_OUTPUTS = ("logits", "q-values", "actions")


def victim_from_module(
    module: nn.Module,
    outputs: str,
    *,
    preprocess: Callable[[Any], Any] | None = None,
    critic: Callable[..., Tensor] | None = None,
    sample: bool = False,
) -> Victim:
    """A module that maps a batch of float observations to `"logits"`, `"q-values"` or `"actions"`.

    Args:
        preprocess: Differentiable, from the env's own layout and range: `lambda x: x / 255`.
        critic: From preprocessed observations and actions to values or, if actions are
            discrete, from the observations to Q-values. A Q-network is its own critic.
        sample: Draw from the logits instead of taking the largest.

    >>> q_network = nn.Sequential(nn.Flatten(), nn.Linear(4 * 84 * 84, 6))
    >>> victim = victim_from_module(q_network, "q-values", preprocess=lambda x: x / 255)
    >>> victim(np.zeros((4, 84, 84), np.uint8)) in range(6)
    True
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"module must be a torch.nn.Module, not {module!r}.")
    require_choice(_OUTPUTS, outputs=outputs)
    if sample and outputs != "logits":
        raise UsageError(f"sample=True needs logits, not {outputs}.")

    def inputs(batch: Any) -> Any:
        tensors = float_tensors(batch, module)
        return tensors if preprocess is None else preprocess(tensors)

    def network(batch: Any) -> Tensor:
        with evaluating(module):
            return module(inputs(batch))

    def value(batch: Any, *actions: Tensor) -> Tensor:
        assert critic is not None
        with evaluating(critic):
            return critic(inputs(batch), *float_tensors(actions, module))

    @torch.no_grad()
    def scores(batch: Any) -> np.ndarray:
        return network(batch).float().cpu().numpy()

    def policy(batch: Any) -> np.ndarray:
        result = scores(batch)
        if outputs == "actions" or np.isnan(result).any():
            # argmax would pass NaN off as action 0.
            return result if outputs == "actions" else np.full(len(result), np.nan)
        if sample:
            return torch.from_numpy(result).softmax(1).multinomial(1)[:, 0].numpy()
        return result.argmax(1)

    return Victim(
        policy,
        batched=True,
        scores=None if outputs == "actions" else scores,
        network=network,
        critic=value if critic is not None else network if outputs == "q-values" else None,
        name=type(module).__name__,
    )


def float_tensors(batch: Any, module: nn.Module) -> Any:
    """Arrays or tensors, nested or not, on the module's device and in its precision."""
    like = next(module.parameters(), torch.empty(0))

    def convert(array: Any) -> Tensor:
        # The copy removes negative strides, and keeps a module from writing into the env's array.
        tensor = array if isinstance(array, Tensor) else torch.from_numpy(np.array(array))
        return tensor.to(like, copy=True)

    return map_arrays(convert, batch)
