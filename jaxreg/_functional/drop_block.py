"""Zeroing square regions of feature maps."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxreg._functional import checks
from jaxreg._functional.checks import AxisName
from jaxreg._functional.example_keys import example_keys
from jaxreg._functional.scaling import rescaled
from jaxreg._functional.shards import mapped_axes


def drop_block(
    key: jax.Array | None,
    x: ArrayLike,
    *,
    rate: ArrayLike,
    block_size: int,
    deterministic: bool,
    share_channels: bool = False,
    axis_name: AxisName = None,
) -> jax.Array:
    """DropBlock: zeroes random squares in each channel, and scales up what is left.

    In an `H` by `W` map, each place where a block of side `s` fits starts one with probability

        gamma = rate * H * W / (s² * (H - s + 1) * (W - s + 1))

    The result is `x * keep / mean(keep)`, with the mean over the whole batch. Blocks can overlap,
    so somewhat less than `rate` is dropped. At inference the result is `x`.

    Args:
      key: A PRNG key. It may be None when `deterministic`.
      x: Feature maps of shape `(batch, positions..., channels)`. Blocks are runs with one axis of
        positions, squares with two and cubes with three.
      rate: The share that would be dropped if no blocks overlapped: a number or a traced scalar.
      block_size: The side of a block. It shrinks to the shortest side of a smaller map.
      deterministic: True at inference. It must be static.
      share_channels: True for one mask for all the channels of an example.
      axis_name: Under `shard_map`, the axes that split the batch.

    Returns:
      An array with the shape and dtype of `x`.

    Example:
      >>> import jax, jaxreg
      >>> key, x = jax.random.key(0), jax.numpy.ones((8, 14, 14, 64))
      >>> y = jaxreg.drop_block(key, x, rate=0.1, block_size=3, deterministic=False)
      >>> round(float((y == 0).mean()), 1), round(float(y.mean()), 2)
      (0.1, 1.0)

    References:
      Ghiasi, Lin and Le, 2018. DropBlock: A regularization method for convolutional networks.
      https://arxiv.org/abs/1810.12890
    """
    x, rate = checks.batch_of("x", x, "positions"), checks.fraction("rate", rate)
    _, *sides, channels = x.shape
    channels = 1 if checks.flag("share_channels", share_channels) else channels
    size = min(checks.count("block_size", block_size), *sides)
    if not drops(rate, checks.flag("deterministic", deterministic)) or x.size == 0:
        return x
    places = [side - size + 1 for side in sides]
    gamma = rate * (math.prod(sides) / (size ** len(sides) * math.prod(places)))

    def kept(key: jax.Array) -> jax.Array:
        covered = jax.random.bernoulli(key, gamma, (*places, channels)).astype(jnp.uint8)
        for axis in range(len(sides)):
            covered = _stretched(covered, axis, size)
        return covered == 0

    with jax.named_scope("jaxreg_drop_block"):
        keep = jax.vmap(kept)(example_keys(key, x, axis_name))
        share = lax.pmean(keep.mean(dtype=jnp.float32), mapped_axes(x, axis_name))
        y = rescaled(x, 1 / jnp.where(share > 0, share, 1))
        return jnp.where(keep, y, jnp.zeros((), y.dtype))


def drops(rate: checks.Rate, deterministic: bool) -> bool:
    """Whether anything can be dropped, so that a key is needed."""
    return not (deterministic or (isinstance(rate, float) and rate == 0))


def _stretched(starts: jax.Array, axis: int, size: int) -> jax.Array:
    """Turns each 1 into a run of `size` along `axis`, which grows by `size - 1`."""
    window = [size if a == axis else 1 for a in range(starts.ndim)]
    padding = [(width - 1, width - 1) for width in window]
    return lax.reduce_window(starts, np.uint8(0), lax.max, window, (1,) * starts.ndim, padding)
