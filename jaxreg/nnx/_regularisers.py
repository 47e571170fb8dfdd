"""Dropout, token dropping, DropBlock and LayerScale."""

from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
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
from jaxreg.nnx._arguments import Rngs, Stochastic, next_key, resolve_flag


class Dropout(nnx.Dropout):
    """`keep * x / q`, where each element of `keep` is 1 with probability `q = 1 - rate`.

    It is a drop-in subclass of `flax.nnx.Dropout`, and by default draws the same masks. A call
    can also take a `rate`, which may be traced.

    Args:
      rate: The drop probability.
      broadcast_dims: Axes along which the mask is shared.
      deterministic: True at inference. `train()`, `eval()` and `nnx.view` set it.
      rng_collection: The RNG stream that masks are drawn from.
      rngs: The source of keys, unless each call brings one.
      scaling, axis_name, bits: As in `jaxreg.dropout`.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> jnp.unique(jaxreg.nnx.Dropout(0.75, rngs=nnx.Rngs(0))(jnp.full(100, 8.0))).tolist()
      [0.0, 32.0]

    References:
      Srivastava et al., 2014. Dropout: A Simple Way to Prevent Neural Networks from Overfitting.
      https://jmlr.org/papers/v15/srivastava14a.html
    """

    def __init__(
        self,
        rate: ArrayLike,
        *,
        broadcast_dims: Sequence[int] = (),
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        scaling: Scaling = "inverted",
        axis_name: AxisName = None,
        bits: Bits = 32,
    ) -> None:
        super().__init__(
            cast(float, rate),  # Flax only stores it.
            broadcast_dims=broadcast_dims,
            deterministic=deterministic,
            rng_collection=rng_collection,
            rngs=rngs,
        )
        rounded_rate(self.rate, bits)
        checks.options(scaling=scaling)
        self.scaling = scaling
        self.axis_name = axis_name
        self.bits = bits

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        deterministic: bool | None = None,
        rngs: Rngs = None,
        rate: ArrayLike | None = None,
    ) -> jax.Array:
        """Drops elements.

        Args:
          inputs: An array.
          deterministic: Overrides the module's flag.
          rngs: A key or a source of keys, in place of the module's own.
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
            next_key(self, rngs) if needs_key(checked, deterministic) else None,
            inputs,
            rate=rate,
            deterministic=deterministic,
            scaling=self.scaling,
            broadcast_dims=self.broadcast_dims,
            axis_name=self.axis_name,
            bits=self.bits,
        )


class _Dropping(Stochastic):
    def __init__(
        self,
        rate: ArrayLike,
        axis_name: AxisName,
        deterministic: bool | None,
        rng_collection: str,
        rngs: Rngs,
    ) -> None:
        rate = checks.fraction("rate", rate)
        # Under nnx.vmap each block of a stack has a rate of its own.
        self.rate = rate if isinstance(rate, float) else nnx.data(rate)
        self.axis_name = axis_name
        super().__init__(deterministic, rng_collection, rngs)

    def _draw(
        self, deterministic: bool | None, rate: ArrayLike | None, rngs: Rngs
    ) -> tuple[Key, dict[str, Any]]:
        """This call's key, and the keywords that both functions take."""
        deterministic = resolve_flag(self, "deterministic", deterministic)
        rate = checks.fraction("rate", self.rate if rate is None else rate)
        key = next_key(self, rngs) if drops(rate, deterministic) else None
        return key, {"rate": rate, "deterministic": deterministic, "axis_name": self.axis_name}


class DropTokens(_Dropping):
    """Patch dropout: keeps `max(floor(n * (1 - rate)), 1)` of the `n` tokens after the prefix.

    Args:
      rate, num_prefix, axis_name: As in `jaxreg.drop_tokens`.
      deterministic: True at inference, as `model.eval()` sets it.
      rng_collection: The stream of `rngs` to draw from.
      rngs: The source of keys, unless each call brings one.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> layer = jaxreg.nnx.DropTokens(0.5, num_prefix=1, rngs=nnx.Rngs(0))
      >>> y, positions = layer(jnp.ones((2, 197, 8)))
      >>> y.shape
      (2, 99, 8)
    """

    def __init__(
        self,
        rate: ArrayLike,
        *,
        num_prefix: int = 0,
        axis_name: AxisName = None,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: Rngs = None,
    ) -> None:
        super().__init__(rate, axis_name, deterministic, rng_collection, rngs)
        self.num_prefix = checks.count("num_prefix", num_prefix, minimum=0)

    def __call__(
        self,
        x: ArrayLike,
        *,
        deterministic: bool | None = None,
        rate: ArrayLike | None = None,
        rngs: Rngs = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Drops tokens.

        Args:
          x: The tokens, of shape `(batch, tokens, features...)`.
          deterministic: Overrides the module's flag.
          rate: Overrides the module's rate. It cannot be traced.
          rngs: A key or a source of keys, in place of the module's own.

        Returns:
          The kept tokens, and their positions in `x`, of shape `(batch, kept)`.
        """
        key, common = self._draw(deterministic, rate, rngs)
        return drop_tokens(key, x, num_prefix=self.num_prefix, **common)


class DropBlock(_Dropping):
    """DropBlock: `x * keep / mean(keep)`, where `keep` is zero on random squares of each channel.

    Args:
      rate, block_size, share_channels, axis_name: As in `jaxreg.drop_block`.
      deterministic, rng_collection, rngs: As in `DropTokens`.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> layer = jaxreg.nnx.DropBlock(0.1, block_size=3, rngs=nnx.Rngs(0))
      >>> round(float((layer(jnp.ones((8, 14, 14, 64))) == 0).mean()), 1)
      0.1
    """

    def __init__(
        self,
        rate: ArrayLike,
        *,
        block_size: int,
        share_channels: bool = False,
        axis_name: AxisName = None,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: Rngs = None,
    ) -> None:
        super().__init__(rate, axis_name, deterministic, rng_collection, rngs)
        self.block_size = checks.count("block_size", block_size)
        self.share_channels = share_channels

    def __call__(
        self,
        x: ArrayLike,
        *,
        deterministic: bool | None = None,
        rate: ArrayLike | None = None,
        rngs: Rngs = None,
    ) -> jax.Array:
        """Drops blocks, with the arguments of `DropTokens.__call__`. The rate may be traced.

        Returns:
          `x`, rescaled where it is kept and zero where it is dropped.
        """
        key, common = self._draw(deterministic, rate, rngs)
        return drop_block(
            key, x, block_size=self.block_size, share_channels=self.share_channels, **common
        )


class LayerScale(nnx.Module):
    """`scale * x`, with a learned `scale` for each channel that starts small.

    At the end of a residual branch, it makes the block start near the identity.

    Args:
      num_features: The number of channels, which are on the last axis.
      init_value: What every entry of `scale` starts at.
      dtype: The dtype of the output. The default is that of `x`.
      param_dtype: The dtype of `scale`.
      rngs: Not used. It lets the layer be built like any other.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> jaxreg.nnx.LayerScale(2, init_value=0.25)(jnp.array([4.0, 8.0])).tolist()
      [1.0, 2.0]

    References:
      Touvron et al., 2021. Going deeper with Image Transformers. https://arxiv.org/abs/2103.17239
    """

    def __init__(
        self,
        num_features: int,
        *,
        init_value: ArrayLike = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: Rngs = None,
    ) -> None:
        self.num_features = checks.count("num_features", num_features)
        self.scale = nnx.Param(jnp.full(num_features, checked_init_value(init_value), param_dtype))
        self.dtype = dtype

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Scales each channel.

        Args:
          x: An array with the channels last.

        Returns:
          `scale * x`.
        """
        return layer_scale(x, self.scale[...], self.dtype)
