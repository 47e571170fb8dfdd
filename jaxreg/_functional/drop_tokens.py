"""Shortening a sequence by dropping random tokens."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxreg._functional import checks
from jaxreg._functional.checks import AxisName, Rate
from jaxreg._functional.example_keys import beside, example_keys
from jaxreg._functional.gates import mean_kept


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
