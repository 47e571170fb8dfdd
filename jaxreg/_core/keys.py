"""Fresh random state for a model."""

import jax
import jax.numpy as jnp

from jaxreg._core.types import State
from jaxreg._jax.tracing import is_key


def reseeded(rng_state: State, key: jax.Array) -> State:
    """A tree like `rng_state`, with independent keys from `key` and with its counters at zero."""
    leaves, tree = jax.tree.flatten(rng_state)
    fresh = (
        jax.random.split(jax.random.fold_in(key, i), leaf.shape)
        if is_key(leaf)
        else jnp.zeros(leaf.shape, leaf.dtype)
        for i, leaf in enumerate(leaves)
    )
    return jax.tree.unflatten(tree, fresh)
