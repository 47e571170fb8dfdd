"""The stream that passes through a gate: one array, or a pytree of arrays that share the gate."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxreg._core import checks
from jaxreg._core.key_order import ordered_like
from jaxreg._core.scaling import Factor, scaled
from jaxreg._core.types import Stream
from jaxreg._jax.tracing import TreeDef, is_key, varying_axes

_Join = Callable[[jax.Array, jax.Array], jax.Array]


def checked(name: str, value: object) -> Stream:
    """`value` with each leaf as a JAX array."""
    stream = _arrays(name, value)
    if not jax.tree.leaves(stream):
        raise TypeError(f"{name}={value!r} holds no array. Pass an array, or a pytree of arrays.")
    return ordered_like(value, stream)


def _arrays(name: str, value: object) -> Stream:
    return jax.tree.map_with_path(
        lambda path, leaf: checks.array(name + jax.tree_util.keystr(path), leaf),
        value,
        # An NNX variable is a pytree too, but stands for its array.
        is_leaf=lambda node: hasattr(node, "dtype") and hasattr(node, "__jax_array__"),
    )


def batch_size(x: Stream, name: str = "x") -> int:
    """The length of the first axis, which every leaf must share."""
    sizes = {
        (leaf_name := name + jax.tree_util.keystr(path)): checks.batch_size(leaf, leaf_name)
        for path, leaf in jax.tree.leaves_with_path(x)
    }
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"Row gates need the batch on the first axis of every leaf, but the lengths are "
            f"{sizes}. Pass what all rows share as an argument after x, or use mode='batch'."
        )
    return next(iter(sizes.values()))


def leader(x: Stream) -> jax.Array:
    """The leaf that shows how the batch is split between devices. Others may be replicated."""
    return max(
        jax.tree.leaves(x),
        key=lambda leaf: (len(varying_axes(leaf)), any(tuple(jax.typeof(leaf).sharding.spec)[:1])),
    )


def branch_output(y: Stream, base: Stream, rows: int | None = None) -> Stream:
    """Checks `y` against the shortcut, or against that many of its rows. None stands for a part
    that the branch leaves alone."""
    y = _arrays("The branch's output", y)
    structure: TreeDef = jax.tree.structure(y, is_leaf=_is_none)
    try:
        parts = structure.flatten_up_to(base)
    except ValueError as error:
        raise _other_structure(y, base) from error
    for (path, new), old in zip(jax.tree.leaves_with_path(y, _is_none), parts, strict=True):
        if new is None and path:
            continue
        if new is None or not isinstance(old, jax.Array):
            raise _other_structure(y, base)
        expected = old.shape if rows is None else (rows, *old.shape[1:])
        if new.shape != expected:
            place = f" at {jax.tree_util.keystr(path)}" if path else ""
            raise ValueError(
                f"The branch returns shape {new.shape}{place}, but the shortcut has shape "
                f"{expected}. Make them equal, or pass a shortcut that changes shape as the "
                "branch does."
            )
    return y


def _other_structure(y: Stream, base: Stream) -> TypeError:
    return TypeError(
        f"The branch returns {jax.tree.structure(y)}, but the shortcut is "
        f"{jax.tree.structure(base)}. Return the same structure, or for a pair (y, aux) pass "
        "has_aux=True."
    )


def _is_none(node: object) -> bool:
    return node is None


def is_discrete(leaf: jax.Array, stream: Stream) -> bool:
    """Whether `leaf` holds indices, a mask or keys, which cannot be scaled or summed.

    A stream of one bare integer array counts as numbers.
    """
    return not isinstance(stream, jax.Array) and not jnp.issubdtype(leaf.dtype, jnp.inexact)


def fresh(x: Stream) -> Stream:
    """New containers, so that code which updates a dict in place cannot escape the gate."""
    return ordered_like(x, jax.tree.map(lambda leaf: leaf, x))


def added(base: Stream, y: Stream, factor: Factor) -> Stream:
    """`base + factor * y` for each leaf, computed in at least float32."""
    return _combined(_widened(lambda old, new: old + scaled(new, factor)), base, y)


def replaced(base: Stream, y: Stream, factor: Factor) -> Stream:
    """`y`, with its change from `base` multiplied by `factor`."""
    if isinstance(factor, float) and factor == 1:
        return _combined(_promoted, base, y)
    return _combined(_widened(lambda old, new: old + scaled(new - old, factor)), base, y)


def _widened(join: _Join) -> _Join:
    def widened(old: jax.Array, new: jax.Array) -> jax.Array:
        dtype = jnp.result_type(old, new)
        wide = checks.at_least_float32(dtype)
        return join(old.astype(wide), new.astype(wide)).astype(checks.inexact(dtype))

    return widened


def _promoted(old: jax.Array, new: jax.Array) -> jax.Array:
    return new if is_key(new) else new.astype(jnp.result_type(old, new))  # Keys have no astype.


def _combined(fn: _Join, base: Stream, y: Stream) -> Stream:
    """In the dtype of the plain sum. Discrete leaves are replaced, and None leaves one alone."""

    def combine(new: jax.Array | None, old: Stream) -> Stream:
        if new is None:
            return old
        is_replaced = is_discrete(old, base) and is_discrete(new, base)
        return (_promoted if is_replaced else fn)(old, new)

    return jax.tree.map(combine, y, base, is_leaf=_is_none)


def same(y: Stream, x: Stream) -> Stream:
    """A layer's output `y`, with the dtypes of its input, as the next layer needs."""
    structures = [jax.tree.structure(stream) for stream in (y, x)]
    if len(set(structures)) > 1:
        raise TypeError(
            f"The layer returns {structures[0]}, but x is {structures[1]}. Return the same "
            "structure. For a pair of x and other outputs, pass has_aux=True."
        )

    def cast(leaf: object, old: jax.Array) -> jax.Array:
        new = checks.array("The layer's output", leaf)
        fits = new.dtype == old.dtype or jnp.result_type(new, old) == old.dtype
        if new.shape != old.shape or not fits:
            raise ValueError(
                f"The layer turns {old.dtype}{list(old.shape)} into {new.dtype}{list(new.shape)}, "
                "but a dropped layer passes x on unchanged. Return the shape and dtype that came "
                "in: cast x or the result, and keep a layer that resizes outside the stack."
            )
        return new if new.dtype == old.dtype else new.astype(old.dtype)  # Keys have no astype.

    return jax.tree.map(cast, y, x)
