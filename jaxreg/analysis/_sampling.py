"""Estimates by sampling."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg._functional import checks
from jaxreg._functional.hints import X


class Estimate(NamedTuple, Generic[X]):
    """The sample mean, the standard deviation of one sample, and the standard error of the mean."""

    mean: X
    std: X
    stderr: X


def monte_carlo(key: jax.Array, fn: Callable[[jax.Array], X], num_samples: int) -> Estimate[X]:
    """Statistics of `fn(key)` over `num_samples` independent keys.

    `fn` returns a pytree of arrays, and must be jittable. Samples run one at a time, so memory
    does not grow with their number and dropped branches are skipped. `std` is the spread that the
    gates or dropout cause. It is not a calibrated prediction interval.
    """
    key, num_samples = checks.key(key), checks.count("num_samples", num_samples, minimum=2)
    fn = jax.jit(fn)

    def sample(index: Any) -> Any:
        out = fn(jax.random.fold_in(key, index))
        return jax.tree.map(lambda leaf: leaf.astype(checks.at_least_float32(leaf.dtype)), out)

    def add(index: jax.Array, carry: Any) -> Any:
        # Welford's update, about the first sample, stays accurate when the mean dwarfs the spread.
        mean, squares = carry
        value = jax.tree.map(jnp.subtract, sample(index), first)
        new = jax.tree.map(lambda m, v: m + (v - m) / (index + 1).astype(m.dtype), mean, value)
        return new, jax.tree.map(
            lambda s, v, m, n: s + (v - m) * (v - n), squares, value, mean, new
        )

    first = sample(0)
    zeros = jax.tree.map(jnp.zeros_like, first)
    mean, squares = lax.fori_loop(1, num_samples, add, (zeros, zeros))
    std = jax.tree.map(lambda s: jnp.sqrt(s / (num_samples - 1)), squares)
    stderr = jax.tree.map(lambda s: s / num_samples**0.5, std)
    return Estimate(jax.tree.map(jnp.add, first, mean), std, stderr)
