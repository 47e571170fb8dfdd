"""Drawing gates."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxreg._functional import checks, streams
from jaxreg._functional.checks import AxisName, Mode, Rate
from jaxreg._functional.mapped_rows import check_unnamed_axes
from jaxreg._functional.shards import Shards, mapped_axes
from jaxreg._functional.streams import Stream


def sample_gate(key: jax.Array, batch_size: int, *, rate: ArrayLike, mode: Mode) -> jax.Array:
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
    key, rate = checks.key(key), checks.fraction("rate", rate)
    if mode == "batch":
        return jax.random.bernoulli(key, 1 - rate)
    batch_size = checks.count("batch_size", batch_size, minimum=0)
    if mode == "row":
        return jax.random.bernoulli(key, 1 - rate, (batch_size,))
    order_key, last_key = jax.random.split(key)
    rank = jax.random.permutation(order_key, batch_size).astype(jnp.float32)
    # Ranks below floor(B*q) always pass, and the next one passes with the leftover probability.
    return jax.random.uniform(last_key, dtype=jnp.float32) < mean_kept(batch_size, rate) - rank


def mean_kept(batch_size: int, rate: Rate) -> Any:
    """`B*q`, made whole where it misses only by the rounding of a float32 rate."""
    xp: Any = np if isinstance(rate, float) else jnp
    kept = batch_size * (1 - rate)
    whole = xp.round(kept)
    return xp.where(abs(kept - whole) <= batch_size * 2.0**-23, whole, kept).astype(np.float32)


def subset_size(batch_size: int, rate: float) -> int:
    """The number of rows that subset mode computes."""
    return math.ceil(mean_kept(batch_size, rate))


def draw_gate(key: Any, x: Stream, rate: Rate, mode: Mode, axis_name: AxisName) -> jax.Array:
    """`sample_gate` for a batch `x` that may be split between devices."""
    key = checks.key(key)
    if mode == "batch":
        return sample_gate(key, 1, rate=rate, mode=mode)
    rows, x = streams.batch_size(x), streams.leader(x)
    mapped = mapped_axes(x, axis_name)
    if axis_name is None:
        check_unnamed_axes(key, x)
    # Every device draws the gates of the whole batch, so the mesh does not change row gates.
    parts = lax.axis_size(mapped)
    shards = parts * (Shards.of(x, axis_name).count if mode == "subset" else 1)
    if mode == "row" or shards == 1:
        gate = sample_gate(key, rows * parts, rate=rate, mode=mode)
    else:
        size = rows * parts // shards
        keys = jax.random.split(key, shards)
        gate = jax.vmap(lambda key: sample_gate(key, size, rate=rate, mode=mode))(keys).ravel()
    return gate.reshape(parts, rows)[lax.axis_index(mapped)] if mapped else gate


def checked_gate(gate: Any, x: Stream) -> Any:
    """A caller's gate as booleans. A concrete one stays concrete under `jit`."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(gate))
    gate = jnp.asarray(gate) if traced else np.asarray(gate)
    if not (gate.dtype.kind in "biu" if traced else np.isin(gate, (0, 1)).all()):
        raise TypeError(
            f"gate has dtype {gate.dtype}, but must be boolean, with True for kept. "
            "Compare it first, as in gate > 0."
        )
    if gate.ndim and gate.shape != ((rows := streams.batch_size(x)),):
        raise ValueError(
            f"gate has shape {gate.shape}. For a batch of {rows}, pass a scalar or one gate for "
            f"each row, of shape {(rows,)}."
        )
    return gate.astype(bool)


def where_kept(gate: Any, kept: jax.Array, dropped: Any) -> jax.Array:
    """Selects by a scalar gate, or along the first axis by row gates."""
    gate = jnp.asarray(gate)
    gate = lax.expand_dims(gate, range(gate.ndim, kept.ndim))
    if gate.shape == kept.shape and (sharding := jax.typeof(kept).sharding).mesh.explicit_axes:
        gate = jax.reshard(gate, sharding)  # Only broadcasting would do this by itself.
    return jnp.where(gate, kept, dropped)
