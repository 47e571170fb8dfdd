"""Gathers whole rows by copying them. Next to a kernel, XLA would move one number at a time."""

import jax
import jax.numpy as jnp

from jaxreg._cpu import library
from jaxreg._jax import regions
from jaxreg._jax.gathers import take_p


@library.kernel_for(take_p)
def _kernel(
    x: jax.Array, index: jax.Array, inverse: jax.Array, *, of_layers: bool
) -> jax.Array | None:
    if of_layers or x.dtype != jnp.float32 or x.size < regions.MIN_SIZE:
        return None
    result = jax.ShapeDtypeStruct((len(index), *x.shape[1:]), x.dtype)
    return library.call("take_rows", result, x, index.astype(jnp.int32))
