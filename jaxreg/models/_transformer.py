"""A pre-norm transformer encoder, with one gate on attention and one on the feed-forward part."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxreg import AxisName, Execution, Remat, Scaling, Schedule, StackMode
from jaxreg.models._mlp import FeedForward
from jaxreg.models._network import (
    DType,
    GatedNetwork,
    Norm,
    add,
    check_sizes,
    make_last_linear,
    make_norm,
)
from jaxreg.nnx import Dropout


class _Attention(nnx.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        norm: Norm,
        dropout: float,
        zero: bool,
        dtype: DType,
        rngs: nnx.Rngs,
    ) -> None:
        self.norm = make_norm(norm, width, dtype, rngs)
        self.qkv = nnx.Linear(width, 3 * width, dtype=dtype, rngs=rngs)
        self.out = make_last_linear(width, width, zero, dtype, rngs)
        self.dropout = Dropout(dropout, rngs=rngs)
        self.heads = heads

    def __call__(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        q, k, v = (
            part.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)
            for part in jnp.split(self.qkv(self.norm(x)), 3, axis=-1)
        )
        scores = (q @ k.swapaxes(2, 3)).astype(jnp.float32) / math.sqrt(q.shape[-1])
        mixed = nnx.softmax(scores).astype(v.dtype) @ v
        return add(x, scale, self.dropout(self.out(mixed.swapaxes(1, 2).reshape(x.shape))))


class _Layer(nnx.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        norm: Norm,
        dropout: float,
        zero: bool,
        dtype: DType,
        rngs: nnx.Rngs,
    ) -> None:
        self.attention = _Attention(width, heads, norm, dropout, zero, dtype, rngs)
        self.feed_forward = FeedForward(width, norm, dropout, zero, dtype, rngs)


class Transformer(GatedNetwork):
    """An encoder whose layers add `gate * attention(norm(x))` and then `gate * mlp(norm(x))`.

    The tokens are averaged for the output, and the defaults are ViT-Tiny's sizes. Both gates of a
    layer have the same rate, as in timm, and at fixed depth they are one gate.

    Args:
      input_shape: `(height, width, channels)` for images, or `(time, features)` for sequences.
      num_classes: The number of outputs.
      depth: The number of layers.
      width: The size of a token.
      heads: The number of attention heads, which must divide `width`.
      patch: The side of the square of pixels, or the number of time steps, that makes a token.
      norm: The kind of norm: `"batch"`, `"layer"` or `"none"`.
      dropout: The rate of dropout inside each branch.
      zero_init: Whether each branch starts at zero, through its last dense layer.
      dtype: The dtype to compute in, such as `jnp.bfloat16`. The parameters stay float32.
      rate, schedule, mode, scaling, execution, axis_name, remat, rngs: As in `GatedNetwork`.

    Example:
      >>> from flax import nnx
      >>> from jaxreg.models import Transformer
      >>> build = lambda: Transformer((32, 32, 3), 10, depth=2, rngs=nnx.Rngs(0))
      >>> nnx.eval_shape(build).rates  # The model, without making its weights.
      (0.25, 0.25, 0.5, 0.5)

    References:
      Dosovitskiy et al., 2021. An Image is Worth 16x16 Words: Transformers for Image Recognition
      at Scale. https://arxiv.org/abs/2010.11929
    """

    _pattern = ("attention", "feed_forward")

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        depth: int = 12,
        width: int = 192,
        heads: int = 3,
        patch: int = 4,
        norm: Norm = "layer",
        dropout: float = 0.0,
        zero_init: bool = True,
        dtype: DType = None,
        rate: float = 0.5,
        schedule: Schedule = "huang",
        mode: StackMode = "batch",
        scaling: Scaling = "inverted",
        execution: Execution = "auto",
        axis_name: AxisName = None,
        remat: Remat = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        check_sizes(width=width, heads=heads, patch=patch)
        if width % heads:
            raise ValueError(f"width={width} does not split into {heads} heads. Use a multiple.")
        super().__init__(
            depth,
            rngs=rngs,
            rate=rate,
            schedule=schedule,
            mode=mode,
            scaling=scaling,
            execution=execution,
            axis_name=axis_name,
            remat=remat,
        )
        *extent, features = input_shape
        window = (patch,) * len(extent)
        self.embed = nnx.Conv(features, width, window, window, dtype=dtype, rngs=rngs)
        tokens = math.prod(math.ceil(size / patch) for size in extent)
        self.positions = nnx.Param(0.02 * jax.random.normal(rngs.params(), (1, tokens, width)))
        layer = functools.partial(_Layer, width, heads, norm, dropout, zero_init, dtype)
        self.stack = self._stack(layer, range(depth), rngs)
        self.norm = make_norm(norm, width, dtype, rngs)
        self.head = nnx.Linear(width, num_classes, rngs=rngs)

    def _embed(self, x: jax.Array) -> jax.Array:
        x = self.embed(x)
        return x.reshape(len(x), -1, x.shape[-1]) + self.positions[...].astype(x.dtype)

    def _parts(self) -> list[nnx.Module]:
        return [self.stack]

    def _logits(self, x: jax.Array) -> jax.Array:
        return self.head(self.norm(x).mean(1))
