"""Zeroing elements of an array that is already computed."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxreg._functional import checks
from jaxreg._functional.checks import AxisName, Rate, Scaling
from jaxreg._functional.scaling import rescaled, scale_factor, scaled
from jaxreg._functional.shards import mapped_axes
from jaxreg._xla.threefry import bernoulli


def dropout(
    key: jax.Array | None,
    x: ArrayLike,
    *,
    rate: ArrayLike,
    deterministic: bool,
    scaling: Scaling = "inverted",
    broadcast_dims: Sequence[int] = (),
    axis_name: AxisName = None,
) -> jax.Array:
    """Zeroes each element with probability `rate` (Srivastava et al., 2014).

    The mask for a key is the one that Flax's `Dropout` draws.

    Args:
      key: A PRNG key. It may be None when `deterministic`.
      x: The input.
      rate: The drop probability: a number or a traced scalar.
      deterministic: True at inference. It must be static.
      scaling: `"inverted"` divides survivors by `q = 1 - rate` in training, `"original"`
        multiplies by `q` at inference, and `"none"` does neither.
      broadcast_dims: Axes along which the mask is shared.
      axis_name: Under `shard_map`, the axes whose shards get masks of their own from one key.

    Returns:
      An array with the shape and dtype of `x`.

    Example:
      >>> y = dropout(jax.random.key(0), jnp.full(100, 8.0), rate=0.75, deterministic=False)
      >>> jnp.unique(y).tolist()
      [0.0, 32.0]
    """
    checks.options(scaling=scaling)
    x, rate = checks.array("x", x), checks.fraction("rate", rate)
    shared = checks.axes("broadcast_dims", broadcast_dims, x.ndim)
    if checks.flag("deterministic", deterministic):
        return rescaled(x, scale_factor(rate, scaling, True))
    if not needs_key(rate, False):
        return jnp.zeros_like(x) if rate else x
    key = checks.key(key)
    if mapped := mapped_axes(x, axis_name):
        key = jax.random.fold_in(key, lax.axis_index(mapped))
    with jax.named_scope("jaxreg_dropout"):
        shape = tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))
        keep = bernoulli(key, 1 - rate, shape, _mask_sharding(x, shared))
        if scaling == "inverted":
            # Dividing, as Flax does, makes float32 survivors equal to Flax's in every bit.
            wide = scaled(x, 1.0)
            divisor = 1 - rate if isinstance(rate, float) else jnp.where(rate < 1, 1 - rate, 1)
            x = (wide / jnp.asarray(divisor, wide.dtype)).astype(checks.inexact(x.dtype))
        return jnp.where(keep, x, jnp.zeros((), x.dtype))


def needs_key(rate: Rate, deterministic: bool) -> bool:
    """Flax's dropout draws no key at rates 0 and 1. Drawing one would shift every later mask."""
    return not (deterministic or (isinstance(rate, float) and rate in (0, 1)))


def _mask_sharding(x: jax.Array, shared: tuple[int, ...]) -> Any:
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return None
    spec = (None if axis in shared else name for axis, name in enumerate(sharding.spec))
    return NamedSharding(sharding.mesh, PartitionSpec(*spec))
