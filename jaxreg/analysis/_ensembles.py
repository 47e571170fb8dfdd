"""The ensemble that gates train: exactly, over all their patterns, or by sampling."""

import itertools
from collections.abc import Callable
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from jaxreg._core import checks
from jaxreg._core.checks import StackMode
from jaxreg._core.types import Host, PyTree, X
from jaxreg._depth.gate.draws import mean_depth
from jaxreg._jax.tracing import holds_tracer

MAX_DEPTH = 20
# Fixed depth is averaged over every order of the layers.
MAX_FIXED_DEPTH = 8


def _checked(rates: ArrayLike, mode: StackMode) -> np.ndarray:
    checks.choice("mode", mode, StackMode)
    if holds_tracer(rates):
        raise TypeError("rates is traced, but must be concrete. Close over it, or make it static.")
    rates = np.asarray(rates, np.float64)
    if rates.ndim != 1 or not ((rates >= 0) & (rates <= 1)).all():
        raise ValueError(f"rates={rates} is not valid. Pass one value from 0 to 1 for each block.")
    return rates


def enumerate_gates(
    rates: ArrayLike, *, mode: StackMode = "batch"
) -> tuple[np.ndarray, np.ndarray]:
    """Every pattern of kept and dropped blocks, with its probability.

    With independent gates, a pattern's probability is the product of `1 - rate` over its kept
    blocks and `rate` over its dropped ones. It takes up to 20 blocks, or 8 at fixed depth.

    Args:
      rates: The drop rate of each of the `L` blocks. They must be concrete.
      mode: `"fixed-depth"` for the gates of `sample_layers`. In any other mode, the gates that an
        example meets are independent.

    Returns:
      Booleans of shape `(2**L, L)`, counting up in binary from all dropped to all kept, and
      float64 probabilities of shape `(2**L,)`.

    Example:
      >>> from jaxreg.analysis import enumerate_gates
      >>> gates, probabilities = enumerate_gates([0.2, 0.5])
      >>> gates.astype(int).tolist(), probabilities.tolist()
      ([[0, 0], [0, 1], [1, 0], [1, 1]], [0.1, 0.1, 0.4, 0.4])
    """
    rates = _checked(rates, mode)
    if len(rates) > (limit := MAX_FIXED_DEPTH if mode == "fixed-depth" else MAX_DEPTH):
        raise ValueError(
            f"rates has {len(rates)} blocks, which is 2**{len(rates)} patterns. Enumeration stops "
            f"at {limit} blocks. Sample with monte_carlo instead."
        )
    numbers = np.arange(2 ** len(rates))
    gates, probabilities = np.empty((len(numbers), len(rates)), bool), np.ones(len(numbers))
    for block, rate in enumerate(rates):
        gates[:, block] = numbers >> (len(rates) - 1 - block) & 1
        probabilities *= np.where(gates[:, block], 1 - rate, rate)
    return gates, _fixed_depth_probabilities(rates) if mode == "fixed-depth" else probabilities


def _fixed_depth_probabilities(rates: np.ndarray) -> np.ndarray:
    """In each order of the layers, the pattern changes only where `u + cumsum(rates)` is whole."""
    orders = np.array(list(itertools.permutations(range(len(rates)))), int)
    sums = np.pad(rates[orders].cumsum(1), ((0, 0), (1, 0)))
    edges = np.sort(-sums % 1, axis=1)
    widths = np.diff(edges, append=1)
    kept = np.diff(np.floor((edges + widths / 2)[:, :, None] + sums[:, None])) == 0
    numbers = (kept * 2 ** (len(rates) - 1 - orders[:, None])).sum(-1)
    # A sliver between two edges is only the rounding of their sums.
    widths = np.where(widths > len(rates) * 2.0**-24, widths, 0)
    return np.bincount(numbers.ravel(), widths.ravel(), 2 ** len(rates)) / widths.sum()


def expectation(
    fn: Callable[[jax.Array], X | Host], rates: ArrayLike, *, mode: StackMode = "batch"
) -> X:
    """The exact mean over all patterns of gates: `sum(probability(gates) * fn(gates))`.

    It takes up to 20 blocks, or 8 at fixed depth. Patterns run one at a time, so memory does not
    grow with their number and dropped branches are skipped. Those of probability zero are not run.

    Args:
      fn: A jittable function from `L` Booleans, True for kept, to a pytree of arrays.
      rates, mode: As in `enumerate_gates`.

    Returns:
      The mean, with the structure of `fn`'s result, in at least float32.

    Example:
      >>> from jaxreg.analysis import expectation
      >>> round(float(expectation(lambda gates: gates.sum(), [0.2, 0.5])), 6)
      1.3

    References:
      Huang et al., 2016. Deep Networks with Stochastic Depth. https://arxiv.org/abs/1603.09382
    """
    gates, probabilities = enumerate_gates(rates, mode=mode)
    possible = probabilities > 0
    fn = jax.jit(fn)
    zeros = jax.tree.map(
        lambda out: jnp.zeros(out.shape, checks.at_least_float32(out.dtype)),
        jax.eval_shape(fn, gates[0]),
    )

    def add(carry: PyTree, pattern: PyTree) -> tuple[PyTree, None]:
        # Kahan summation: float32 would otherwise lose a million small terms.
        totals, errors = carry
        terms = jax.tree.map(
            lambda out, error: pattern[1].astype(error.dtype) * out.astype(error.dtype) - error,
            fn(pattern[0]),
            errors,
        )
        sums = jax.tree.map(jnp.add, totals, terms)
        errors = jax.tree.map(
            lambda new, old, term: jnp.where(jnp.isfinite(new), (new - old) - term, 0),
            sums,
            totals,
            terms,
        )
        return (sums, errors), None

    return lax.scan(add, (zeros, zeros), (gates[possible], probabilities[possible]))[0][0]


def depth_distribution(rates: ArrayLike, *, mode: StackMode = "batch") -> np.ndarray:
    """The distribution of the number of blocks that a training step keeps.

    With independent gates it is the convolution of `[rate, 1 - rate]` over the blocks. At fixed
    depth it lies on the two whole numbers around `sum(1 - rates)`.

    Args:
      rates, mode: As in `enumerate_gates`.

    Returns:
      The probabilities that exactly `0, 1, ..., L` blocks are kept, in float64.

    Example:
      >>> from jaxreg.analysis import depth_distribution
      >>> depth_distribution([0.2, 0.5]).tolist()
      [0.1, 0.5, 0.4]
    """
    rates, distribution = _checked(rates, mode), np.ones(1)
    if mode == "fixed-depth":
        return np.maximum(0, 1 - abs(np.arange(len(rates) + 1) - mean_depth(rates)))
    for rate in rates:
        distribution = np.convolve(distribution, [rate, 1 - rate])
    return distribution


class Estimate(NamedTuple, Generic[X]):
    """What `monte_carlo` returns. Each field has the structure of one sample.

    Attributes:
      mean: The mean of the `n` samples.
      std: The standard deviation of one sample, with `n - 1` in the denominator.
      stderr: The standard error of the mean, `std / sqrt(n)`.

    Example:
      >>> from jaxreg.analysis import Estimate
      >>> mean, std, stderr = Estimate(mean=8.0, std=10.0, stderr=0.5)
      >>> mean - 2 * stderr, mean + 2 * stderr  # Roughly a 95% interval for the mean.
      (7.0, 9.0)
    """

    mean: X
    std: X
    stderr: X


def monte_carlo(key: jax.Array, fn: Callable[[jax.Array], X], num_samples: int) -> Estimate[X]:
    """Estimates the mean and the spread of `fn(key)` from independent keys.

    Samples run one at a time, so memory does not grow with their number and dropped branches are
    skipped. For a model's output, `std` is the spread that the gates or dropout cause. It is not a
    calibrated prediction interval.

    Args:
      key: A PRNG key, from which each sample gets its own.
      fn: A jittable function from a key to a pytree of arrays.
      num_samples: How many samples to draw: 2 or more.

    Returns:
      An `Estimate`, in at least float32.

    Example:
      >>> import jax, jaxreg
      >>> from jaxreg.analysis import monte_carlo
      >>> sample = lambda key: jaxreg.dropout(key, 8.0, rate=0.75, deterministic=False)
      >>> estimate = monte_carlo(jax.random.key(0), sample, 400)
      >>> bool(abs(estimate.mean - 8) < 5 * estimate.stderr)
      True

    References:
      Gal and Ghahramani, 2016. Dropout as a Bayesian Approximation: Representing Model Uncertainty
      in Deep Learning. https://arxiv.org/abs/1506.02142
    """
    key, num_samples = checks.key(key), checks.count("num_samples", num_samples, minimum=2)
    fn = jax.jit(fn)

    def sample(index: jax.Array | int) -> PyTree:
        out = fn(jax.random.fold_in(key, index))
        return jax.tree.map(lambda leaf: leaf.astype(checks.at_least_float32(leaf.dtype)), out)

    def add(index: jax.Array, carry: PyTree) -> PyTree:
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
