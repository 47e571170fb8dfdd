"""Between the leaves of a state and the plain named arrays that a checkpoint stores."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def named(tree: Any) -> dict[str, Any]:
    """Leaves by path, with keys as their raw data. These names are part of the stored format."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name in arrays:
            raise ValueError(f"Two leaves of the state have the path {name}. Rename one.")
        leaf = leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf)
        arrays[name] = _key_data(leaf) if _is_key(leaf) else leaf
    return arrays


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _key_data(key: Any) -> Any:
    if isinstance(key, jax.ShapeDtypeStruct):
        return jax.eval_shape(jax.random.key_data, key).update(sharding=key.sharding)
    return jax.random.key_data(key)


def storable(array: Any) -> Any:
    """Orbax refuses an array that only this process has. Of a NumPy array it saves process 0's."""
    is_local = jax.process_count() > 1 and getattr(array, "is_fully_addressable", True)
    return np.asarray(array) if is_local or isinstance(array, np.generic) else array


def rebuilt(like: Any, arrays: dict[str, Any]) -> Any:
    """`arrays` with the structure, dtypes and placement of `like`."""
    leaves, tree = jax.tree.flatten(like)
    restored = []
    for leaf, (name, wanted) in zip(leaves, named(like).items(), strict=True):
        array = _placed(_cast(name, arrays[name], wanted.dtype), wanted)
        if _is_key(leaf):
            impl = jax.random.key_impl(jnp.zeros((), leaf.dtype))
            array = jax.random.wrap_key_data(array, impl=impl)
        restored.append(array)
    return jax.tree.unflatten(tree, restored)


def _cast(name: str, array: Any, dtype: Any) -> Any:
    """Floats may round, but no value may overflow, wrap or lose a part."""
    if array.dtype == dtype:
        return array
    xp = array.__array_namespace__()
    if not jnp.iscomplexobj(array) or jnp.issubdtype(dtype, jnp.complexfloating):
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
        is_float = jnp.issubdtype(dtype, jnp.inexact)
        if (xp.isfinite(cast) == xp.isfinite(array) if is_float else cast == array).all():
            return cast
    raise ValueError(
        f"{name} was saved as {array.dtype}, with values that {dtype} cannot hold. "
        f"Restore it as {array.dtype}."
    )


def _placed(array: Any, like: Any) -> jax.Array:
    sharding = getattr(like, "sharding", None)
    if sharding is None:
        return jnp.asarray(array)
    if getattr(like, "committed", True):
        return jax.device_put(array, sharding)
    # An array that is free to move to a mesh stays free.
    with jax.default_device(next(iter(sharding.device_set))):
        return jnp.asarray(array)
