"""Regularisers of whole tokens, blocks of pixels and channels."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxreg._core import checks
from jaxreg._core.checks import AxisName, Rate
from jaxreg._core.scaling import rescaled, scaled
from jaxreg._core.sharding import beside, example_keys, mapped_axes
from jaxreg._depth.gate.draws import mean_kept


def drop_tokens(
    key: jax.Array | None,
    x: ArrayLike,
    *,
    rate: ArrayLike,
    deterministic: bool,
    num_prefix: int = 0,
    axis_name: AxisName = None,
) -> tuple[jax.Array, jax.Array]:
    """Patch dropout: each example keeps its own random subset of tokens, so later layers do less.

    Of the `n` tokens after the prefix, `max(floor(n * (1 - rate)), 1)` are kept, in their order and
    unscaled. Add absolute position embeddings before this call. At inference all tokens are kept.

    Args:
      key: A PRNG key. It may be None when `deterministic`.
      x: The tokens, of shape `(batch, tokens, features...)`.
      rate: The share to drop. It sets the length of the result, so it cannot be traced.
      deterministic: True at inference. It must be static.
      num_prefix: How many leading tokens are always kept, such as class and register tokens.
      axis_name: Under `shard_map`, the axes that split the batch.

    Returns:
      The kept tokens, and their positions in `x`: int32 of shape `(batch, kept)`, ascending and
      with the prefix. Index rotary tables and masks with them.

    Example:
      >>> import jax, jaxreg
      >>> key, x = jax.random.key(0), jax.numpy.ones((2, 197, 8))
      >>> y, positions = jaxreg.drop_tokens(key, x, rate=0.5, deterministic=False, num_prefix=1)
      >>> y.shape, positions[:, 0].tolist()
      ((2, 99, 8), [0, 0])

    References:
      Liu et al., 2023. PatchDropout: Economizing Vision Transformers Using Patch Dropout.
      https://arxiv.org/abs/2208.07220
    """
    x, rate = checks.batch_of("x", x, "tokens"), checks.fraction("rate", rate)
    batch, length = x.shape[:2]
    prefix = checks.count("num_prefix", num_prefix, minimum=0)
    if prefix > length:
        raise ValueError(
            f"num_prefix={prefix} is more than the {length} tokens of x, of shape {x.shape}. "
            "Put the tokens on axis 1, or pass a smaller number."
        )
    others = length - prefix
    kept = others if checks.flag("deterministic", deterministic) else _num_kept(others, rate)
    if kept >= others:
        return x, beside(lax.broadcasted_iota(jnp.int32, (batch, length), 1), x)

    def choose(key: jax.Array) -> jax.Array:
        chosen = jnp.argsort(jax.random.bits(key, (others,), jnp.uint32))[:kept].astype(jnp.int32)
        return jnp.concatenate([jnp.arange(prefix, dtype=jnp.int32), prefix + jnp.sort(chosen)])

    with jax.named_scope("jaxreg_drop_tokens"):
        positions = jax.vmap(choose)(example_keys(key, x, axis_name))
        index = lax.expand_dims(positions, range(2, x.ndim))
        return jnp.take_along_axis(_whole(x), index, axis=1, mode="promise_in_bounds"), positions


def _whole(x: jax.Array) -> jax.Array:
    """`x` with each sequence on one device. An Explicit mesh does not gather it unasked."""
    sharding = jax.typeof(x).sharding
    batch, tokens, *features = sharding.spec
    if tokens is None:
        return x
    return jax.reshard(x, NamedSharding(sharding.mesh, PartitionSpec(batch, None, *features)))


def _num_kept(count: int, rate: Rate) -> int:
    if not isinstance(rate, float):
        raise TypeError(
            f"rate is traced ({jax.typeof(rate)}), but it sets the number of tokens that are kept, "
            "and shapes must be static. Pass a Python float. To change it during training, make "
            "it a static argument of jit and give it a few values: each compiles once."
        )
    return max(int(mean_kept(count, rate)), 1)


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


def layer_scale(x: ArrayLike, scale: jax.Array, dtype: DTypeLike | None) -> jax.Array:
    """`scale * x` along the last axis. A float32 scale leaves a bfloat16 stream in bfloat16."""
    x = checks.array("x", x)
    if x.ndim == 0 or x.shape[-1:] != scale.shape:
        raise ValueError(
            f"x has shape {x.shape}, but LayerScale's scale has shape {scale.shape}. Put the "
            "channels last, and give their number as num_features."
        )
    y = scaled(x, lax.expand_dims(scale, range(x.ndim - 1)))
    return y.astype(checks.inexact(x.dtype) if dtype is None else dtype)


def checked_init_value(value: ArrayLike) -> Rate:
    checked = checks.scalar("init_value", value, "Pass a small value such as 1e-5.")
    if isinstance(checked, float) and not math.isfinite(checked):
        raise ValueError(f"init_value={value} is not finite. Pass a small value such as 1e-5.")
    return checked
