"""Dropout, token dropping, DropBlock and LayerScale."""

from dataclasses import KW_ONLY, field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxreg._core import checks
from jaxreg._core.checks import AxisName, Scaling
from jaxreg._core.types import Key
from jaxreg._regularisers.dropout import Bits, dropout, is_identity, needs_key, rounded_rate
from jaxreg._regularisers.structured import (
    checked_init_value,
    drop_block,
    drop_tokens,
    drops,
    layer_scale,
)
from jaxreg.linen._arguments import key_for, resolve_flag


class Dropout(nn.Dropout):
    """`keep * x / q`, where each element of `keep` is 1 with probability `q = 1 - rate`.

    It is a drop-in subclass of `flax.linen.Dropout`, and by default draws the same masks. A call
    can also take a `rate`, which may be traced.

    Args:
      rate: The drop probability.
      broadcast_dims: Axes along which the mask is shared.
      deterministic: True at inference. Give it here or to the call, and not to both.
      rng_collection: The RNG stream that masks are drawn from.
      scaling, axis_name, bits: As in `jaxreg.dropout`.

    Example:
      >>> import jax, jax.numpy as jnp, jaxreg.linen
      >>> layer = jaxreg.linen.Dropout(0.75, deterministic=False)
      >>> jnp.unique(layer.apply({}, jnp.full(100, 8.0), rng=jax.random.key(0))).tolist()
      [0.0, 32.0]

    References:
      Srivastava et al., 2014. Dropout: A Simple Way to Prevent Neural Networks from Overfitting.
      https://jmlr.org/papers/v15/srivastava14a.html
    """

    scaling: Scaling = field(default="inverted", kw_only=True)
    axis_name: AxisName = field(default=None, kw_only=True)
    bits: Bits = field(default=32, kw_only=True)

    @nn.compact
    def __call__(
        self,
        inputs: ArrayLike,
        deterministic: bool | None = None,
        rng: jax.Array | None = None,
        *,
        rate: ArrayLike | None = None,
    ) -> jax.Array:
        """Drops elements.

        Args:
          inputs: An array.
          deterministic: True at inference, if the module was not given it.
          rng: The key of the draw, in place of one from `rng_collection`.
          rate: Overrides the module's rate. It may be traced.

        Returns:
          `inputs`, scaled where it is kept and zero where it is dropped.
        """
        deterministic = resolve_flag(self, "deterministic", deterministic)
        rate = self.rate if rate is None else rate
        checked = rounded_rate(rate, self.bits)
        if not hasattr(inputs, "dtype") and is_identity(checked, self.scaling, deterministic):
            return inputs  # type: ignore[return-value]  # As in Flax, it need not be an array.
        return dropout(
            key_for(self, rng, draws=needs_key(checked, deterministic)),
            inputs,
            rate=rate,
            deterministic=deterministic,
            scaling=self.scaling,
            broadcast_dims=self.broadcast_dims,
            axis_name=() if self.is_initializing() else self.axis_name,
            bits=self.bits,
        )


def _draw(
    module: "DropTokens | DropBlock", deterministic: bool | None, rate: ArrayLike | None, key: Key
) -> tuple[Key, dict[str, Any]]:
    """This call's key, and the keywords that both functions take."""
    deterministic = resolve_flag(module, "deterministic", deterministic)
    rate = checks.fraction("rate", module.rate if rate is None else rate)
    key = key_for(module, key, draws=drops(rate, deterministic))
    # `init` usually runs outside the shard_map that binds the axis.
    axis_name = () if module.is_initializing() else module.axis_name
    return key, {"rate": rate, "deterministic": deterministic, "axis_name": axis_name}


class DropTokens(nn.Module):
    """Patch dropout: keeps `max(floor(n * (1 - rate)), 1)` of the `n` tokens after the prefix.

    Args:
      rate, num_prefix, axis_name: As in `jaxreg.drop_tokens`.
      deterministic: True at inference. Give it here or to the call.
      rng_collection: The stream to draw keys from.

    Example:
      >>> import jax, jaxreg.linen
      >>> layer = jaxreg.linen.DropTokens(0.5, num_prefix=1, deterministic=False)
      >>> x, rngs = jax.numpy.ones((2, 197, 8)), {"dropout": jax.random.key(0)}
      >>> y, positions = layer.apply({}, x, rngs=rngs)
      >>> y.shape
      (2, 99, 8)
    """

    rate: ArrayLike
    _: KW_ONLY
    num_prefix: int = 0
    axis_name: AxisName = None
    deterministic: bool | None = None
    rng_collection: str = "dropout"

    def __call__(
        self,
        x: ArrayLike,
        deterministic: bool | None = None,
        rng: jax.Array | None = None,
        *,
        rate: ArrayLike | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Drops tokens.

        Args:
          x: The tokens, of shape `(batch, tokens, features...)`.
          deterministic: True at inference, if the module was not given it.
          rng: The key of the draw, in place of one from `rng_collection`.
          rate: Overrides the module's rate. It cannot be traced.

        Returns:
          The kept tokens, and their positions in `x`, of shape `(batch, kept)`.
        """
        key, common = _draw(self, deterministic, rate, rng)
        return drop_tokens(key, x, num_prefix=self.num_prefix, **common)


class DropBlock(nn.Module):
    """DropBlock: `x * keep / mean(keep)`, where `keep` is zero on random squares of each channel.

    Args:
      rate, block_size, share_channels, axis_name: As in `jaxreg.drop_block`.
      deterministic, rng_collection: As in `DropTokens`.

    Example:
      >>> import jax, jaxreg.linen
      >>> layer = jaxreg.linen.DropBlock(0.1, block_size=3, deterministic=False)
      >>> y = layer.apply({}, jax.numpy.ones((8, 14, 14, 64)), rngs={"dropout": jax.random.key(0)})
      >>> round(float((y == 0).mean()), 1)
      0.1
    """

    rate: ArrayLike
    _: KW_ONLY
    block_size: int
    share_channels: bool = False
    axis_name: AxisName = None
    deterministic: bool | None = None
    rng_collection: str = "dropout"

    def __call__(
        self,
        x: ArrayLike,
        deterministic: bool | None = None,
        rng: jax.Array | None = None,
        *,
        rate: ArrayLike | None = None,
    ) -> jax.Array:
        """Drops blocks, with the arguments of `DropTokens.__call__`. The rate may be traced.

        Returns:
          `x`, rescaled where it is kept and zero where it is dropped.
        """
        key, common = _draw(self, deterministic, rate, rng)
        return drop_block(
            key, x, block_size=self.block_size, share_channels=self.share_channels, **common
        )


class LayerScale(nn.Module):
    """`scale * x`, with a learned `scale` for each channel that starts small.

    At the end of a residual branch, it makes the block start near the identity. The channels are
    on the last axis, and their number comes from the input.

    Args:
      init_value: What every entry of `scale` starts at.
      dtype: The dtype of the output. The default is that of `x`.
      param_dtype: The dtype of `scale`.

    Example:
      >>> import jax, jaxreg.linen
      >>> layer, x = jaxreg.linen.LayerScale(init_value=0.25), jax.numpy.array([4.0, 8.0])
      >>> layer.apply(layer.init(jax.random.key(0), x), x).tolist()
      [1.0, 2.0]

    References:
      Touvron et al., 2021. Going deeper with Image Transformers. https://arxiv.org/abs/2103.17239
    """

    _: KW_ONLY
    init_value: ArrayLike = 1e-5
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        """Scales each channel.

        Args:
          x: An array with the channels last.

        Returns:
          `scale * x`.
        """
        init = nn.initializers.constant(checked_init_value(self.init_value))
        scale = self.param("scale", init, jnp.shape(x)[-1:], self.param_dtype)
        return layer_scale(x, scale, self.dtype)
