"""A JAX function as a victim. `jax.vjp` serves as the backward pass of a torch module."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import to_numpy
from adversarial_gym.victims.adapters.module import NO_STATE, victim_from_module
from adversarial_gym.victims.victim import Victim

_KEY_NAMES = ("key", "rng")


def victim_from_jax(
    apply: Callable[..., Any],
    outputs: str,
    *,
    preprocess: Callable[[Any], Any] | None = None,
    critic: Callable[..., Any] | None = None,
    sample: bool = False,
    initial_state: Any = NO_STATE,
    chunk: int | None = None,
    frames: int | None = None,
) -> Victim:
    """A function from a batch of float observations to `"logits"`, `"q-values"` or `"actions"`.

    The arguments are those of `victim_from_module`, with every function written in JAX. Bind the
    weights first, as in `partial(network.apply, params)`. If `apply` requires an argument called
    `key` or `rng`, it gets a random key that follows the episode's seed.

    Args:
        initial_state: Arrays in any pytree, for a batch of one. `apply(x, state)` must then
            return its next state last.
    """
    require_extra("jax", "A JAX function", "jax")
    import jax

    if not callable(apply):
        raise UsageError(f"apply must be a function of a batch of observations, not {apply!r}.")
    required, recurrent = _required_arguments(apply), initial_state is not NO_STATE
    key = next((name for name in required[1:] if name in _KEY_NAMES), None)
    if len(required) > 1 + recurrent + bool(key):
        raise UsageError(
            f"apply takes {', '.join(required)}, and is only given the observations. Bind its "
            "weights with functools.partial(apply, params), and pass initial_state= for a state."
        )
    victim = victim_from_module(
        _Function(apply, preprocess, key, recurrent),
        outputs,
        critic=None if critic is None else _Function(critic, preprocess),
        sample=sample,
        initial_state=jax.tree.map(_to_torch, initial_state) if recurrent else NO_STATE,
        chunk=chunk,
        frames=frames,
    )
    victim.name = getattr(apply, "__qualname__", "a JAX function")
    return victim


class _Function(nn.Module):
    """Takes and gives tensors. The function is not compiled, which would freeze its weights."""

    def __init__(
        self, function: Any, preprocess: Any, key: str | None = None, recurrent: bool = False
    ) -> None:
        super().__init__()
        self.function, self.preprocess = function, preprocess
        self.key, self.recurrent = key, recurrent

    def forward(self, *arguments: Any) -> Any:
        import jax

        if self.recurrent:  # the axis of a state's rows is not known here
            return self._bridged(arguments)
        # JAX compiles again for each batch size, so only powers of two reach it.
        size = len(jax.tree.leaves(arguments)[0])
        rows = np.arange(1 << (size - 1).bit_length()) % size
        results = self._bridged(jax.tree.map(lambda x: x[rows], arguments))
        return jax.tree.map(lambda x: x[:size] if np.ndim(x) else x, results)

    def _bridged(self, arguments: tuple[Any, ...]) -> Any:
        import jax

        from adversarial_gym.victims.adapters.jax_gradients import with_slopes

        leaves, structure = jax.tree.flatten(arguments)
        moving = {n: x for n, x in enumerate(leaves) if getattr(x, "requires_grad", False)}
        key = {self.key: jax.random.key(int(torch.randint(2**31, ())))} if self.key else {}

        def call(*arrays: Any) -> Any:
            traced = dict(zip(moving, arrays, strict=True))
            every = [traced[n] if n in traced else _to_jax(x) for n, x in enumerate(leaves)]
            return self._call(key, *jax.tree.unflatten(structure, every))

        arrays = list(map(_to_jax, moving.values()))
        if not (moving and torch.is_grad_enabled()):
            return jax.tree.map(_to_torch, call(*arrays))
        sloped = with_slopes(call, arrays, self.recurrent)

        def floats_and_all(*arrays: Any) -> tuple[list[Any], Any]:
            results = sloped(*arrays)
            return list(filter(_is_float, jax.tree.leaves(results))), results

        floats, pull_back, results = jax.vjp(floats_and_all, *arrays, has_aux=True)
        tensors = iter(_PullBack.apply(floats, pull_back, *moving.values()))
        return jax.tree.map(lambda x: next(tensors) if _is_float(x) else _to_torch(x), results)

    def _call(self, key: dict[str, Any], observations: Any, *more: Any) -> Any:
        import jax

        inputs = observations if self.preprocess is None else self.preprocess(observations)
        results = self.function(inputs, *more, **key)
        if self.recurrent and not (isinstance(results, tuple | list) and len(results) > 1):
            raise UsageError("With initial_state=, apply must return (outputs, next_state).")
        return jax.tree.map(_parameters, results, is_leaf=_is_distribution)


class _PullBack(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: list[Any], pull_back: Any, *inputs: Tensor) -> Any:
        context.pull_back = pull_back
        return tuple(map(_to_torch, results))

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> Any:
        return None, None, *map(_to_torch, context.pull_back(list(map(_to_jax, slopes))))


def _required_arguments(function: Any) -> list[str]:
    with suppress(TypeError, ValueError):  # not every callable shows its signature
        parameters = inspect.signature(function).parameters.values()
        named = (x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
        return [each.name for each in named if each.default is each.empty]
    return []


def _is_distribution(value: Any) -> bool:
    return hasattr(value, "log_prob") and hasattr(value, "sample")


def _parameters(result: Any) -> Any:
    """Of a distribution such as distrax's, the logits or else the likeliest action."""
    if not _is_distribution(result):
        return result
    return result.logits if hasattr(result, "logits") else result.mode()


def _is_float(value: Any) -> bool:
    import jax.numpy as jnp

    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)


def _to_torch(value: Any) -> Any:
    """Floats become tensors, and whole numbers NumPy's. A random key stays as it is."""
    if not _is_float(value):
        return np.array(value) if isinstance(getattr(value, "dtype", None), np.dtype) else value
    if value.dtype.name == "bfloat16":  # which torch cannot read from NumPy
        return torch.from_numpy(np.array(value, np.float32)).bfloat16()
    return torch.from_numpy(np.array(value))


def _to_jax(value: Any) -> Any:
    import jax.numpy as jnp

    if isinstance(value, Tensor):
        return jnp.array(to_numpy(value), jnp.bfloat16 if value.dtype == torch.bfloat16 else None)
    return (
        jnp.array(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biu" else value
    )
