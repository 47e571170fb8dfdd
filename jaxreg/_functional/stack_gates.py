"""Drawing the gates of a whole stack."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._functional import checks
from jaxreg._functional.hints import Rates
from jaxreg._xla import threefry
from jaxreg._xla.tracing import is_traced

# Rates are counted in whole units of 1/_ONE, so that their running sum is never rounded.
_ONE = 2**24


def sample_layers(key: jax.Array, rates: Rates) -> jax.Array:
    """Draws the gates that `scan_layers` draws in fixed-depth mode. True means kept.

    Layer `i` is kept with probability `1 - rates[i]`, and the number kept is the floor or the
    ceiling of `sum(1 - rates)`. This is systematic sampling: with the layers in a random order and
    `u ~ Uniform(0, 1)`, a layer is dropped where `floor(u + cumsum(rates))` steps up.

    Args:
      key: A PRNG key.
      rates: The drop probability of each layer. It may be traced.

    Returns:
      Booleans, with the shape of `rates`.

    Example:
      >>> import jax, jaxreg
      >>> int(jaxreg.sample_layers(jax.random.key(0), [0.25] * 12).sum())
      9

    References:
      Madow, 1949. On the Theory of Systematic Sampling, II. Annals of Mathematical Statistics 20.
    """
    key, units = checks.key(key), rate_units(checked_rates(rates))
    bits = threefry.bits(key, len(units) + 1)
    units, index = jnp.asarray(units, jnp.uint32), jnp.arange(len(units))
    # Without the shuffle, a uniform rate of 0.5 would have only two patterns. Comparing every pair
    # is cheap at any real depth, and compiles much faster than a sort.
    rank, own = bits[None, 1:], bits[1:, None]
    so_far = (rank < own) | ((rank == own) & (index[None] <= index[:, None]))
    cumsum = jnp.where(so_far, units[None], 0).sum(1, dtype=jnp.uint32)
    return (bits[0] + cumsum) % _ONE >= units


def layer_keys(key: Any, depth: int) -> jax.Array:
    """A key for each layer, from one key or from as many as there are layers."""
    legacy = getattr(key, "dtype", None) == np.uint32
    if np.ndim(key) == 1 + legacy and len(key) == depth:
        return key
    return jax.random.split(checks.key(key), depth)


def rate_units(rates: Any) -> Any:
    """The rates as integers, with a whole sum wherever it misses only by rounding."""
    xp: Any = jnp if is_traced(rates) else np
    units = xp.round(rates.astype(np.float32) * _ONE).astype(np.int32)
    uncertain = (units > 0) & (units < _ONE)
    # An overflow of the sum does not change its remainder.
    excess = (units.sum(dtype=np.int32) % _ONE + _ONE // 2) % _ONE - _ONE // 2
    nudged = uncertain & (xp.cumsum(uncertain) <= abs(excess)) & (abs(excess) <= uncertain.sum())
    return units - xp.where(nudged, xp.sign(excess), 0)


def mean_depth(rates: np.ndarray) -> float:
    """The mean number of layers that `sample_layers` keeps. A whole number comes out exact."""
    return len(rates) - int(rate_units(rates).sum(dtype=np.int64)) / _ONE


def checked_rates(rates: Any, depth: int | None = None) -> Any:
    """A float64 NumPy vector, or a traced one clipped to [0, 1]. With `depth`, a scalar will do."""
    traced = any(map(is_traced, jax.tree.leaves(rates)))
    array = jnp.asarray(rates) if traced else np.asarray(rates)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"rates={rates!r} is not numeric. Pass values from 0 to 1.")
    if array.ndim == 0 and depth is not None:
        array = jnp.full(depth, array) if traced else np.full(depth, array)
    if array.ndim != 1 or depth not in (None, len(array)):
        wanted = "layer" if depth is None else f"of the {depth} layers, or one for all"
        raise ValueError(f"rates has shape {array.shape}. Pass one rate for each {wanted}.")
    if traced:
        array = array.astype(checks.at_least_float32(array.dtype))
        return jnp.where(array < 0, 0, jnp.where(array > 1, 1, array))
    if not ((array >= 0) & (array <= 1)).all():
        raise ValueError(f"rates={array} is out of range. Pass values from 0 to 1.")
    return array.astype(np.float64)
