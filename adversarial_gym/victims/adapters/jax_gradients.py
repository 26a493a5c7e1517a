"""What `unsaturate` and `smoothing` do in torch's graph, done in the program that JAX traces."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from adversarial_gym.victims.gradients import LEAK, SHALLOW, UNSATURATING
from adversarial_gym.victims.smoothing import SMOOTHING

# Each set has names of primitives, and of functions in `jax.nn`.
_SQUASHING = {"tanh", "logistic", "clamp", "max", "min", "hard_tanh", "relu"}
_UNITS = {"max", "relu", "relu6", "leaky_relu", "elu", "silu", "mish", "hard_silu", "softplus"}
_ARRANGING = {
    *("add", "sub", "mul", "div", "neg", "select_n", "convert_element_type", "copy"),
    *("reshape", "squeeze", "broadcast_in_dim", "transpose", "concatenate", "stack"),
    *("split", "unstack", "slice", "dynamic_slice", "gather"),
}
_JITS = {"jit", "pjit"}
_KEPT_PROGRAMS = 256  # JAX would compile one anew each time that it was rewritten


def with_slopes(
    function: Callable[..., Any], arrays: Sequence[Any], recurrent: bool
) -> Callable[..., Any]:
    """The function, with the gradients of `unsaturate` and of `smoothing`, where it is in those."""
    if not (UNSATURATING.get() or SMOOTHING.get()):
        return function
    try:
        # Whatever does not depend on the arrays stays concrete, such as a key that the agent keeps.
        with jax.ensure_compile_time_eval():
            program, results = jax.make_jaxpr(function, return_shape=True)(*arrays)
    except Exception:  # it may branch on a value, which `jax.vjp` allows. A real error comes again
        return function
    if UNSATURATING.get():
        actions = jax.tree.leaves(results[:-1] if recurrent else results)
        program = _rewrite(program, range(len(actions)))[0]
    run = jaxpr_as_fun(_smooth(program, SMOOTHING.get()) if SMOOTHING.get() else program)
    return lambda *arrays: jax.tree.unflatten(jax.tree.structure(results), run(*arrays))


def _rewrite(program: Any, outputs: Sequence[int]) -> tuple[Any, list[int]]:
    """It with leaks between its last layer and these outputs, and the inputs that lie there too."""
    tail, equations = {id(program.jaxpr.outvars[n]) for n in outputs}, []
    for equation in reversed(program.jaxpr.eqns):
        if wanted := _floats_among(equation.outvars, tail):
            equation, inputs = _rewrite_equation(equation, wanted)
            tail.update(map(id, inputs))
        equations.append(equation)
    rewritten = program.replace(jaxpr=program.jaxpr.replace(eqns=equations[::-1]))
    return rewritten, _floats_among(program.jaxpr.invars, tail)


_rewrite_compiled = lru_cache(_KEPT_PROGRAMS)(_rewrite)


def _rewrite_equation(equation: Any, outputs: Sequence[int]) -> tuple[Any, Sequence[Any]]:
    """Likewise for one equation. A layer gives no inputs, so the search ends there."""
    if leaking := _by_rule(equation, _SQUASHING, _leak):
        return leaking, equation.invars
    if equation.primitive.name in _JITS:
        inner, inputs = _rewrite_compiled(equation.params["jaxpr"], tuple(outputs))
        rewritten = equation.replace(params=equation.params | {"jaxpr": inner})
        return rewritten, [equation.invars[n] for n in inputs]
    return equation, equation.invars if equation.primitive.name in _ARRANGING else ()


def _smooth(program: Any, width: float) -> Any:
    """It with slopes for its units that are off, also within its calls, loops and branches."""
    if isinstance(program, ClosedJaxpr):
        return program.replace(jaxpr=_smooth(program.jaxpr, width))

    def within(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(within, value))
        return _smooth_compiled(value, width) if isinstance(value, ClosedJaxpr | Jaxpr) else value

    equations = [
        _by_rule(each, _UNITS, _see_through, width)
        or each.replace(params={name: within(x) for name, x in each.params.items()})
        for each in program.eqns
    ]
    return program.replace(eqns=equations)


_smooth_compiled = lru_cache(_KEPT_PROGRAMS)(_smooth)


def _by_rule(equation: Any, names: set[str], *rule: Any) -> Any:
    """If it is one of the named, an equation with its values and the rule's slopes."""
    call, inner = equation, equation.params.get("call_jaxpr")
    if inner is not None and len(inner.eqns) == 1:
        (call,) = inner.eqns  # `relu` comes with a derivative of its own
    kinds = tuple(each.aval for each in equation.invars)
    if equation.primitive.name not in names:
        keeps_shape = list(kinds[:1]) == [each.aval for each in equation.outvars]
        takes_all = len(call.invars) == len(kinds) and not any(each.shape for each in kinds[1:])
        if not (keeps_shape and takes_all and call.params.get("name") in names):
            return None
    ruled = _ruled(call.primitive, tuple(call.params.items()), kinds, *rule)
    return equation.replace(primitive=ruled.primitive, params=ruled.params)


@lru_cache(_KEPT_PROGRAMS)
def _ruled(primitive: Any, options: Any, kinds: Any, rule: Any, *settings: Any) -> Any:
    def function(*inputs: Any) -> Any:
        result = primitive.bind(*inputs, **dict(options))
        return result[0] if primitive.multiple_results else result

    def value_and_change(inputs: Sequence[Any], changes: Sequence[Any]) -> Any:
        result, slopes = function(*inputs), {}
        for n in (n for n, each in enumerate(changes) if not isinstance(each, SymbolicZero)):
            only_this = [jnp.full_like(each, place == n) for place, each in enumerate(inputs)]
            slopes[n] = jax.jvp(function, list(inputs), only_this)[1]
        least = rule([inputs[n] for n in slopes], result, *settings)
        parts = (jnp.maximum(slope, least) * changes[n] for n, slope in slopes.items())
        return result, sum(parts, jnp.zeros_like(result))

    ruled = jax.custom_jvp(function)
    ruled.defjvp(value_and_change, symbolic_zeros=True)
    (equation,) = jax.make_jaxpr(jax.jit(ruled))(*kinds).eqns
    return equation


def _leak(moving: Sequence[Any], result: Any) -> Any:
    """The least slope of a squash, which never rounds to zero."""
    return LEAK / jnp.maximum(sum(abs(each - result) for each in moving) / SHALLOW, 1)


def _see_through(moving: Sequence[Any], _: Any, width: float) -> Any:
    """The least slope of a unit, as in `smoothing`. A maximum of two variables is no unit."""
    if len(moving) != 1:
        return 0
    (inputs,) = moving
    finite, limits = jnp.where(jnp.isfinite(inputs), inputs, 0), jnp.finfo(inputs.dtype)
    size = jnp.sqrt(jnp.square(finite).mean(range(1, inputs.ndim), keepdims=True))
    depth = -inputs / jnp.clip(width * size, limits.tiny, limits.max)
    return jnp.where(inputs > 0, 0, (1 + depth) ** -2)


def _floats_among(variables: Sequence[Any], ids: set[int]) -> list[int]:
    """The places of those that have one of the ids, and that gradients could reach."""
    places = (n for n, each in enumerate(variables) if id(each) in ids)
    return [n for n in places if jnp.issubdtype(variables[n].aval.dtype, jnp.floating)]
