"""Fresh random state for a model."""

from typing import Any

import jax
import jax.numpy as jnp


def reseeded(rng_state: Any, key: jax.Array) -> Any:
    """A tree like `rng_state`, with independent keys from `key` and with its counters at zero."""
    leaves, tree = jax.tree.flatten(rng_state)
    fresh = (
        jax.random.split(jax.random.fold_in(key, i), leaf.shape)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        else jnp.zeros(leaf.shape, leaf.dtype)
        for i, leaf in enumerate(leaves)
    )
    return jax.tree.unflatten(tree, fresh)
