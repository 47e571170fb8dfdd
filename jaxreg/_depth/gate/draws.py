"""The `Gate`, which carries a draw, and the distributions that it is drawn from."""

import dataclasses
import math
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxreg._core import checks
from jaxreg._core.checks import Mode, StackMode
from jaxreg._depth.gate.rates import (
    Index,
    RateLike,
    RatesLike,
    checked_rate,
    checked_rates,
    value_of,
)
from jaxreg._jax import threefry

Array = np.ndarray | jax.Array  # What NumPy holds is known at compile time.
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gate:
    """What is kept, the factor on it, and what is known of it at compile time.

    A stack of gates has them on axis 0. Index it for one gate, or slice it for fewer.

    Attributes:
      kept: One Boolean, or one for each row. None at inference.
      factor: What a kept branch is multiplied by. The gates of a stack may share a scalar.
      floors: A static lower bound on each gate's rate, which sets the capacity: how many rows or
        layers are computed. In a scan, one gate has those of all the steps. None for a traced rate.
      mode: The mode of the call.
      drawn: Whether `kept` follows the rates. A caller's gate may keep anything.
      exact: Whether it was drawn at the floors themselves.
      shards: The number of equal parts of the batch, in each of which a subset was drawn.
    """

    kept: Array | None
    factor: float | Array = 1.0
    floors: tuple[float, ...] | None = dataclasses.field(default=None, metadata=_STATIC)
    mode: StackMode = dataclasses.field(default="batch", metadata=_STATIC)
    drawn: bool = dataclasses.field(default=False, metadata=_STATIC)
    exact: bool = dataclasses.field(default=False, metadata=_STATIC)
    shards: int = dataclasses.field(default=1, metadata=_STATIC)

    def __getitem__(self, index: Index) -> "Gate":
        factor = self.factor
        if not isinstance(factor, float) and factor.ndim:
            factor = shared_if_equal(factor[index])
        return dataclasses.replace(
            self,
            kept=None if self.kept is None else self.kept[index],
            factor=factor,
            floors=self.floors and tuple(np.ravel(np.asarray(self.floors)[index]).tolist()),
        )

    @property
    def settled(self) -> bool | None:
        """True if the rates keep everything, False if they keep nothing, and otherwise None."""
        rates = set(self.floors or ()) if self.exact else set()
        return True if rates == {0} else False if rates == {1} else None

    @property
    def odds(self) -> tuple[float, float] | None:
        """The mean chances of being dropped and of being kept, if the floors tell them."""
        if not (self.drawn and self.floors):
            return None
        return float(np.mean(self.floors)), 1 - float(np.mean(self.floors))


def shared_if_equal(factors: Array) -> float | Array:
    """A concrete factor that all layers share stays static, so that a factor of 1 costs nothing."""
    is_shared = not isinstance(factors, jax.Array) and len(np.unique(factors)) == 1
    return float(factors.ravel()[0]) if is_shared else factors


def sample_gate(key: jax.Array, batch_size: int, *, rate: RateLike, mode: Mode) -> jax.Array:
    """Draws the gate that `residual` draws from the same key. True means kept.

    Args:
      key: A PRNG key.
      batch_size: The number of examples. Batch mode ignores it.
      rate: The drop probability. Every example survives with probability `q = 1 - rate`.
      mode: `"batch"` is one gate for all, and `"row"` an independent gate for each. `"subset"`
        keeps `floor(B*q)` random rows, and one more with the leftover probability.

    Returns:
      Booleans, of shape `()` in batch mode and `(batch_size,)` otherwise.

    Example:
      >>> import jax, jaxreg
      >>> int(jaxreg.sample_gate(jax.random.key(0), 10, rate=0.7, mode="subset").sum())
      3

    References:
      Huang et al., 2016. Deep Networks with Stochastic Depth. https://arxiv.org/abs/1603.09382
    """
    checks.choice("mode", mode, Mode)
    # Always float32, so that a gate is the same whether its rate is a number or in an array.
    key, value = checks.key(key), value_of(checked_rate(rate))
    value = _library(value).asarray(value, np.float32)
    if mode == "batch":
        return jax.random.bernoulli(key, 1 - value)
    batch_size = checks.count("batch_size", batch_size, minimum=0)
    if mode == "row":
        return jax.random.bernoulli(key, 1 - value, (batch_size,))
    order_key, last_key = jax.random.split(key)
    rank = jax.random.permutation(order_key, batch_size).astype(jnp.float32)
    # Ranks below floor(B*q) always pass, and the next one passes with the leftover probability.
    return jax.random.uniform(last_key, dtype=jnp.float32) < mean_kept(batch_size, value) - rank


def mean_kept(batch_size: int, rate: float | Array) -> Array:
    """`B*q`, made whole where it misses only by the rounding of a float32 rate."""
    xp = _library(rate)
    kept = batch_size * (1 - xp.asarray(rate, np.float32))
    whole = xp.round(kept)
    return xp.where(abs(kept - whole) <= batch_size * 2.0**-23, whole, kept)


def subset_size(batch_size: int, rate: float) -> int:
    """The number of rows that subset mode computes."""
    return max(math.ceil(mean_kept(batch_size, rate)), 1)


def _library(value: float | Array) -> ModuleType:
    return jnp if isinstance(value, jax.Array) else np


def where_kept(gate: ArrayLike, kept: jax.Array, dropped: ArrayLike) -> jax.Array:
    """Selects by a scalar gate, or along the first axis by row gates."""
    gate = jnp.asarray(gate)
    gate = lax.expand_dims(gate, range(gate.ndim, kept.ndim))
    if gate.shape == kept.shape and (sharding := jax.typeof(kept).sharding).mesh.explicit_axes:
        gate = jax.reshard(gate, sharding)  # Only broadcasting would do this by itself.
    return jnp.where(gate, kept, dropped)


# Rates are counted in whole units of 1/_ONE, so that their running sum is never rounded.
_ONE = 2**24


def sample_layers(key: jax.Array, rates: RatesLike) -> jax.Array:
    """Draws the gates that `scan_layers` draws in fixed-depth mode. True means kept.

    Layer `i` is kept with probability `1 - rates[i]`, and the number kept is the floor or the
    ceiling of `sum(1 - rates)`. This is systematic sampling: with the layers in a random order and
    `u ~ Uniform(0, 1)`, a layer is dropped where `floor(u + cumsum(rates))` steps up.

    Args:
      key: A PRNG key.
      rates: The drop probability of each layer. It may be traced or staged.

    Returns:
      Booleans, with the shape of `rates`.

    Example:
      >>> import jax, jaxreg
      >>> int(jaxreg.sample_layers(jax.random.key(0), [0.25] * 12).sum())
      9

    References:
      Madow, 1949. On the Theory of Systematic Sampling, II. Annals of Mathematical Statistics 20.
    """
    key, units = checks.key(key), _rate_units(value_of(checked_rates(rates)))
    bits = threefry.bits(key, len(units) + 1)
    units, index = jnp.asarray(units, jnp.uint32), jnp.arange(len(units))
    # Without the shuffle, a uniform rate of 0.5 would have only two patterns. Comparing every pair
    # is cheap at any real depth, and compiles much faster than a sort.
    rank, own = bits[None, 1:], bits[1:, None]
    so_far = (rank < own) | ((rank == own) & (index[None] <= index[:, None]))
    cumsum = jnp.where(so_far, units[None], 0).sum(1, dtype=jnp.uint32)
    return (bits[0] + cumsum) % _ONE >= units


def _rate_units(rates: Array) -> Array:
    """The rates as integers, with a whole sum wherever it misses only by rounding."""
    xp = _library(rates)
    units = xp.round(rates.astype(np.float32) * _ONE).astype(np.int32)
    uncertain = (units > 0) & (units < _ONE)
    # An overflow of the sum does not change its remainder.
    excess = (units.sum(dtype=np.int32) % _ONE + _ONE // 2) % _ONE - _ONE // 2
    nudged = uncertain & (xp.cumsum(uncertain) <= abs(excess)) & (abs(excess) <= uncertain.sum())
    return units - xp.where(nudged, xp.sign(excess), 0)


def mean_depth(rates: np.ndarray) -> float:
    """The mean number of layers that `sample_layers` keeps. A whole number comes out exact."""
    return len(rates) - int(_rate_units(rates).sum(dtype=np.int64)) / _ONE
