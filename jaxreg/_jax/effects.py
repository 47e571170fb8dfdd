"""Which side effects a traced branch has.

JAX exports no effect classes, so they are told apart by name. tests/jax_/test_effects.py pins them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import custom_vjp_call_p
from jax.interpreters import partial_eval as pe

from jaxreg._jax.jaxpr import bind
from jaxreg._jax.tracing import Traced, equations, is_traced

_REF_WRITES = {"WriteEffect", "AccumEffect"}
# Any other effect, known or not, must happen once. That includes a branch's own scratch `Ref`,
# which `jax.checkpoint` accepts but cannot differentiate.
_REPEATABLE = {
    "DebugEffect",
    "OrderedDebugEffect",
    "ErrorEffect",
    "NamedAxisEffect",
    "ShapeAssertionEffect",
}


def _names(jaxpr: core.ClosedJaxpr) -> set[str]:
    return {type(effect).__name__ for effect in jaxpr.jaxpr.effects}


def writes_refs(jaxpr: core.ClosedJaxpr) -> bool:
    return bool(_names(jaxpr) & _REF_WRITES)


def is_repeatable(jaxpr: core.ClosedJaxpr) -> bool:
    """Whether the backward pass may run it again, which I/O and `Ref` access rule out."""
    return _names(jaxpr) <= _REPEATABLE


def has_scratch(jaxpr: core.ClosedJaxpr) -> bool:
    """Whether it makes a `Ref` of its own."""
    return "InternalMutableArrayEffect" in _names(jaxpr)


def in_one_piece(arm: Traced) -> Callable[..., Any]:
    """`arm`, in a conditional that JAX cannot see through.

    Under `grad`, a scan moves whatever is the same in every step out of the loop. It does so to a
    new `Ref` of zeros too, which all steps then share, and the values are wrong in silence. Nothing
    leaves a conditional whose predicate depends on the step. JAX 0.12.2 has mended this.
    """

    def run(*args: Any) -> Any:
        traced = filter(is_traced, arm.jaxpr.consts)
        inputs = [value for value in traced if isinstance(jax.typeof(value), jax.core.ShapedArray)]
        always, _ = lax.optimization_barrier((True, lax.stop_gradient(inputs)))
        return lax.cond(always, lambda: arm(*args), lambda: arm(*args))

    return run


def returns_state_as_gradient(jaxpr: core.ClosedJaxpr) -> bool:
    """Whether it quantises, and its backward pass returns new scales, as Flax's FP8 code does."""
    eqns = list(equations(jaxpr.jaxpr))
    rules = [eqn for eqn in eqns if eqn.primitive is custom_vjp_call_p]
    return bool(rules) and any(map(_quantises, eqns)) and any(map(_ignores_cotangent, rules))


def _quantises(eqn: core.JaxprEqn) -> bool:
    dtype = eqn.params.get("new_dtype")
    return dtype is not None and jnp.issubdtype(dtype, jnp.number) and dtype.itemsize == 1


def _ignores_cotangent(eqn: core.JaxprEqn) -> bool:
    """Whether a custom gradient is computed from the operands alone, and so is no gradient."""
    count, avals = eqn.params["num_consts"], [var.aval for var in eqn.invars]

    def backward(operands: list[jax.Array], cotangents: list[jax.Array]) -> list[jax.Array]:
        call = functools.partial(bind, eqn, *operands[:count])
        return jax.vjp(call, *operands[count:])[1](cotangents)

    with eqn.ctx.manager:
        cotangents = [var.aval.to_tangent_aval() for var in eqn.outvars]
        jaxpr = jax.make_jaxpr(backward)(avals, cotangents).jaxpr
    outputs = range(len(jaxpr.outvars))
    needs = (pe.dce_jaxpr(jaxpr, [i == j for j in outputs])[1] for i in outputs)
    return any(any(used[: len(avals)]) and not any(used[len(avals) :]) for used in needs)
