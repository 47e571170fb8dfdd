"""Tracing a closure once, and reading the types of what it returns."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.typing import ArrayLike

TreeDef = Any  # JAX's PyTreeDef comes from an extension, and type checkers cannot use it.


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function of no arguments as a jaxpr. All that it closed over is in `jaxpr.consts`."""

    jaxpr: core.ClosedJaxpr
    tree: TreeDef

    @property
    def types(self) -> Any:
        """The abstract values of the result."""
        return self.tree.unflatten(self.jaxpr.out_avals)

    def __call__(self, each_input: Callable[[jax.Array], jax.Array] = lambda x: x) -> Any:
        inputs = [each_input(value) for value in self.jaxpr.consts]
        return self.tree.unflatten(jax.core.eval_jaxpr(self.jaxpr.jaxpr, inputs))


# A tracer that leaks from a branch fails only later, where this name is all that JAX reports.
_BRANCH = (
    "jaxreg's gated branch (pass a custom derivative the arrays that it closes over as "
    "arguments, and for state see docs/frameworks.md)"
)


def trace(fn: Callable[[], object], name: str = _BRANCH) -> Traced:
    """Runs the Python of `fn` exactly once, and none of its array operations."""

    # A fresh function defeats JAX's trace cache, which cannot see that a closure has changed.
    def fresh() -> object:
        return fn()

    fresh.__name__ = name
    jaxpr, shapes = jax.make_jaxpr(fresh, return_shape=True)()
    return Traced(jaxpr, jax.tree.structure(shapes))


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def holds_tracer(tree: object) -> bool:
    return any(map(is_traced, jax.tree.leaves(tree)))


def is_key(value: object) -> bool:
    dtype = getattr(value, "dtype", None)
    return dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def equations(jaxpr: core.Jaxpr, seen: set[int] | None = None) -> Iterator[core.JaxprEqn]:
    """Those of `jaxpr`, and once each those of the jaxprs inside it."""
    seen = set() if seen is None else seen
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            if id(inner) not in seen:
                seen.add(id(inner))
                yield from equations(inner, seen)


def is_staging() -> bool:
    """Whether operations are being recorded for the compiler, as under `jit` or `scan`."""
    return is_traced(lax.neg(0))


def varying_axes(value: ArrayLike) -> frozenset[str]:
    """The `shard_map` axes along which `value` can differ between devices."""
    return jax.typeof(value).manual_axis_type.varying


def varying_alike(*values: jax.Array) -> list[jax.Array]:
    """Each value, marked as varying along every axis that one of them does."""
    axes = frozenset().union(*map(varying_axes, values))
    return [_varying_along(axes, value) for value in values]


def _varying_along(axes: frozenset[str], value: jax.Array) -> jax.Array:
    missing = axes - varying_axes(value)
    return lax.pcast(value, tuple(missing), to="varying") if missing else value


def cast_like(value: ArrayLike, aval: jax.core.ShapedArray) -> jax.Array:
    """Gives `value` the dtype, varying axes and explicit sharding of `aval`.

    The arms of a conditional must agree in all three.
    """
    array = jnp.asarray(value)
    if array.dtype != aval.dtype:
        array = array.astype(aval.dtype)
    array = _varying_along(aval.manual_axis_type.varying, array)
    if aval.sharding.mesh.explicit_axes and jax.typeof(array).sharding != aval.sharding:
        array = jax.reshard(array, aval.sharding)
    return array
