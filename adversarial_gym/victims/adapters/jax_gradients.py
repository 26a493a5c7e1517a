"""What `gradients.unsaturate` does in torch's graph, done in the program that JAX traces."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun

from adversarial_gym.victims.gradients import LEAK, SHALLOW

_SQUASHING = {"tanh", "logistic", "clamp", "max", "min"}
_SQUASHING_FUNCTIONS = {"hard_tanh", "relu"}  # of `jax.nn`, which are no primitives
_ARRANGING = {
    *("add", "sub", "mul", "div", "neg", "select_n", "convert_element_type", "copy"),
    *("reshape", "squeeze", "broadcast_in_dim", "transpose", "concatenate", "stack"),
    *("split", "unstack", "slice", "dynamic_slice", "gather"),
}
_JITS = {"jit", "pjit"}
_KEPT_PROGRAMS = 256  # JAX would compile one anew each time that it was rewritten


def unsaturated(
    function: Callable[..., Any], arrays: Sequence[Any], recurrent: bool
) -> Callable[..., Any]:
    """The function, with gradients that pass the tanh or the clip after its last layer."""
    try:
        # Whatever does not depend on the arrays stays concrete, such as a key that the agent keeps.
        with jax.ensure_compile_time_eval():
            program, results = jax.make_jaxpr(function, return_shape=True)(*arrays)
    except Exception:  # it may branch on a value, which `jax.vjp` allows. A real error comes again
        return function
    actions = jax.tree.leaves(results[:-1] if recurrent else results)
    run = jaxpr_as_fun(_rewrite(program, range(len(actions)))[0])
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
    if squash := _squash_in(equation):
        kinds = tuple(each.aval for each in equation.invars)
        leaking = _leaking(squash.primitive, tuple(squash.params.items()), kinds)
        return equation.replace(primitive=leaking.primitive, params=leaking.params), equation.invars
    if equation.primitive.name in _JITS:
        inner, inputs = _rewrite_compiled(equation.params["jaxpr"], tuple(outputs))
        rewritten = equation.replace(params=equation.params | {"jaxpr": inner})
        return rewritten, [equation.invars[n] for n in inputs]
    return equation, equation.invars if equation.primitive.name in _ARRANGING else ()


def _squash_in(equation: Any) -> Any:
    """The equation if it squashes, or the one inside it that does, or else `None`."""
    if equation.primitive.name in _SQUASHING:
        return equation
    keeps_shape = [x.aval for x in equation.invars] == [x.aval for x in equation.outvars]
    call = equation
    if "call_jaxpr" in equation.params and len(equation.params["call_jaxpr"].eqns) == 1:
        (call,) = equation.params["call_jaxpr"].eqns  # `relu` comes with a derivative of its own
    return call if keeps_shape and call.params.get("name") in _SQUASHING_FUNCTIONS else None


@lru_cache(_KEPT_PROGRAMS)
def _leaking(primitive: Any, options: tuple[Any, ...], kinds: tuple[Any, ...]) -> Any:
    """An equation with the primitive's values, and a slope that never rounds to zero."""

    def squash(*inputs: Any) -> Any:
        result = primitive.bind(*inputs, **dict(options))
        return result[0] if primitive.multiple_results else result

    leaking = jax.custom_jvp(squash)
    leaking.defjvp(partial(_leak, squash), symbolic_zeros=True)
    (equation,) = jax.make_jaxpr(jax.jit(leaking))(*kinds).eqns
    return equation


def _leak(squash: Callable[..., Any], inputs: Sequence[Any], changes: Sequence[Any]) -> Any:
    result = squash(*inputs)
    moving = [n for n, each in enumerate(changes) if not isinstance(each, SymbolicZero)]
    depth = sum(abs(inputs[n] - result) for n in moving)
    least = LEAK / jnp.maximum(depth / SHALLOW, 1)
    change = jnp.zeros_like(result)
    for n in moving:
        only_this = [jnp.full_like(each, place == n) for place, each in enumerate(inputs)]
        _, slope = jax.jvp(squash, list(inputs), only_this)
        change += jnp.maximum(slope, least) * changes[n]
    return result, change


def _floats_among(variables: Sequence[Any], ids: set[int]) -> list[int]:
    """The places of those that have one of the ids, and that gradients could reach."""
    places = (n for n, each in enumerate(variables) if id(each) in ids)
    return [n for n in places if jnp.issubdtype(variables[n].aval.dtype, jnp.floating)]
