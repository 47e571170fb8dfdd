"""Gathers whose gradients are cheap.

JAX transposes a gather into a scatter-add, which XLA:CPU runs on one thread and fuses with
nothing. When no row is taken twice, gathering by the inverse index gives the same result.

In a loop, the gradient of `stack[i]` is as large as the whole stack, and is added up in every
step. That of a gather before the loop is cheap, but the gather copies the stack. `with_tangent_of`
takes the cheap half of each. A `custom_jvp` cannot do this: JAX 0.10 drops its rule when it
differentiates a checkpointed scan, and second derivatives then come out wrong.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxreg._jax import backend
from jaxreg._jax.tracing import varying_alike

take_p = core.Primitive("jaxreg_take_rows")
_twin_p = core.Primitive("jaxreg_with_tangent_of")


def take_rows(
    x: jax.Array, index: jax.Array, inverse: jax.Array, *, of_layers: bool = False
) -> jax.Array:
    """`x[index]`, with zeros where the index is past the end.

    `inverse[i]` is the position of `i` in `index`, or past the end if row `i` is not taken. A
    gather `of_layers` gets no kernel, whose result would be one more copy of the weights.
    """
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return _gather(x, index, inverse)
    return take_p.bind(varying_alike(x, index)[0], index, inverse, of_layers=of_layers)


def _gather(x: jax.Array, index: jax.Array, inverse: jax.Array, **_: bool) -> jax.Array:
    rows = jnp.asarray(x).at[index].get(mode="clip", wrap_negative_indices=False)
    if len(index) <= len(x):
        return rows
    inside = lax.expand_dims(index < len(x), range(1, x.ndim))
    return jnp.where(inside, rows, jnp.zeros_like(rows))


def _cpu_gather(x: jax.Array, index: jax.Array, inverse: jax.Array, **_: bool) -> jax.Array:
    # Fused into a gather, the work that produces x would run without vector instructions.
    return _gather(lax.optimization_barrier(x), index, inverse)


def _transpose(cotangent: Any, x: Any, index: jax.Array, inverse: jax.Array, **params: bool) -> Any:
    if isinstance(cotangent, ad.Zero):
        return None, None, None
    return take_p.bind(cotangent, inverse, index, **params), None, None


def _batch(args: Any, axes: Any, **_: bool) -> tuple[jax.Array, int]:
    return jax.vmap(_gather, in_axes=tuple(axes))(*args), 0


backend.define(take_p, _gather, _cpu_gather)
take_p.def_abstract_eval(
    lambda x, index, inverse, **_: x.update(shape=(*index.shape, *x.shape[1:]))
)
ad.defjvp(
    take_p, lambda tangent, x, *rest, **params: take_p.bind(tangent, *rest, **params), None, None
)
ad.primitive_transposes[take_p] = _transpose
batching.primitive_batchers[take_p] = _batch


def with_tangent_of(value: jax.Array, twin: jax.Array) -> jax.Array:
    """`value`, with the derivative of `twin`, which equals it but need never be computed."""
    return _twin_p.bind(value, twin)


def _first(value: Any, twin: Any) -> Any:
    return value


def _batch_twins(args: Any, axes: Any) -> tuple[jax.Array, int]:
    return with_tangent_of(*jax.vmap(lambda *both: both, in_axes=tuple(axes))(*args)), 0


_twin_p.def_impl(_first)
_twin_p.def_abstract_eval(_first)
ad.primitive_jvps[_twin_p] = lambda primals, tangents: (with_tangent_of(*primals), tangents[1])
batching.primitive_batchers[_twin_p] = _batch_twins
mlir.register_lowering(_twin_p, mlir.lower_fun(_first, multiple_results=False))
