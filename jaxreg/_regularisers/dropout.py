"""Zeroing elements of an array that is already computed."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxreg._core import checks
from jaxreg._core.checks import AxisName, Rate, Scaling
from jaxreg._core.scaling import rescaled, scale_factor, scaled
from jaxreg._core.sharding import mapped_axes, refuse_shared_key
from jaxreg._cpu.dropout import Dropping, drop
from jaxreg._jax.tracing import is_traced

Bits = Literal[16, 32]


def dropout(
    key: jax.Array | None,
    x: ArrayLike,
    *,
    rate: ArrayLike,
    deterministic: bool,
    scaling: Scaling = "inverted",
    broadcast_dims: Sequence[int] = (),
    axis_name: AxisName = None,
    bits: Bits = 32,
) -> jax.Array:
    """`keep * x / q`, where each element of `keep` is 1 with probability `q = 1 - rate`.

    By default, the mask for a key is the one that Flax's `Dropout` draws.

    Args:
      key: A PRNG key. It may be None when `deterministic`.
      x: The input.
      rate: The drop probability: a number or a traced scalar.
      deterministic: True at inference. It must be static.
      scaling: `"inverted"` divides survivors by `q = 1 - rate` in training, `"original"`
        multiplies by `q` at inference, and `"none"` does neither.
      broadcast_dims: Axes along which the mask is shared.
      axis_name: Under `shard_map` or `pmap`, the axes whose shards get masks of their own from one
        key. `()` draws from the key as it is.
      bits: The random bits for each element. 16 needs a quarter of the hashes, and gives another
        mask than Flax's. It rounds `rate` to a multiple of 2**-16, for the scale too.

    Returns:
      An array with the shape and dtype of `x`.

    Example:
      >>> import jax, jax.numpy as jnp, jaxreg
      >>> y = jaxreg.dropout(jax.random.key(0), jnp.full(100, 8.0), rate=0.75, deterministic=False)
      >>> jnp.unique(y).tolist()
      [0.0, 32.0]

    References:
      Srivastava et al., 2014. Dropout: A Simple Way to Prevent Neural Networks from Overfitting.
      https://jmlr.org/papers/v15/srivastava14a.html
    """
    checks.options(scaling=scaling)
    x, checked = checks.array("x", x), rounded_rate(rate, bits)
    shared = checks.axes("broadcast_dims", broadcast_dims, x.ndim)
    if checks.flag("deterministic", deterministic):
        return rescaled(x, scale_factor(checked, scaling, True))
    if not needs_key(checked, False):
        return jnp.zeros_like(x) if checked else x
    key = checks.key(key)
    if axis_name is None:
        refuse_shared_key(key, x, "dropout mask", by_row=False)
    elif mapped := mapped_axes(x, axis_name):
        key = jax.random.fold_in(key, lax.axis_index(mapped))
    # The mask depends on the dtype of `q`, and Flax keeps that of a NumPy rate.
    is_numpy = hasattr(rate, "dtype") and not is_traced(rate) and bits == 32
    q = 1 - (np.asarray(rate) if is_numpy else checked)
    shape = tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))
    how = Dropping(_masked, shape, _mask_sharding(x, shared), bits, scaling == "inverted")
    with jax.named_scope("jaxreg_dropout"):
        return drop(key, x, q, how)


def rounded_rate(rate: ArrayLike, bits: Bits) -> Rate:
    """The checked rate. Only 1 rounds to 1, since nothing could then make up the mean."""
    checked, steps = checks.fraction("rate", rate), 2**16
    if checks.count("bits", bits) not in (16, 32):
        raise ValueError(f"bits={bits} is not known. Use 32 for Flax's mask, or 16 for speed.")
    if bits == 32:
        return checked
    if isinstance(checked, float):
        return min(round(checked * steps), steps - (checked < 1)) / steps
    fixed = lax.stop_gradient(checked)
    # The last term is zero, and has the rate's derivative.
    return jnp.minimum(jnp.round(fixed * steps), steps - (fixed < 1)) / steps + (checked - fixed)


def _masked(keep: jax.Array, x: jax.Array, q: Rate, divides: bool) -> jax.Array:
    if divides:
        # Dividing, as Flax does, makes float32 survivors equal to Flax's in every bit.
        wide = scaled(x, 1.0)
        divisor = jnp.where(q > 0, q, 1) if is_traced(q) else q
        x = (wide / jnp.asarray(divisor, wide.dtype)).astype(checks.inexact(x.dtype))
    return jnp.where(keep, x, jnp.zeros((), x.dtype))


def needs_key(rate: Rate, deterministic: bool) -> bool:
    """Flax's dropout draws no key at rates 0 and 1. Drawing one would shift every later mask."""
    return not (deterministic or (isinstance(rate, float) and rate in (0, 1)))


def is_identity(rate: Rate, scaling: Scaling, deterministic: bool) -> bool:
    """Where Flax returns its input unread, so that it need not be an array."""
    checks.options(scaling=scaling)
    return (isinstance(rate, float) and rate == 0) or (deterministic and scaling != "original")


def _mask_sharding(x: jax.Array, shared: tuple[int, ...]) -> NamedSharding | None:
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return None
    spec = (None if axis in shared else name for axis, name in enumerate(sharding.spec))
    return NamedSharding(sharding.mesh, PartitionSpec(*spec))
