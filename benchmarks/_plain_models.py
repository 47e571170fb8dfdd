"""A ResNet and a vision transformer as anyone writes them in Flax, with nothing of jaxreg's.

Each takes `factors`, one for each branch or one for each branch and example. That is the usual
DropPath, which computes a branch and multiplies it. Without them the model has no gates.
"""

import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

CLASSES = 10


def _masked(y: jax.Array, factors: jax.Array | None, index: int) -> jax.Array:
    if factors is None:
        return y
    factor = factors[index].astype(y.dtype)
    return y * factor.reshape(factor.shape + (1,) * (y.ndim - factor.ndim))


class ResNet(nn.Module):
    """The CIFAR ResNet of He et al., with three stages of `blocks` blocks.

    The two blocks that halve the image have no identity shortcut, and no gate.
    """

    blocks: int
    width: int
    size: int = 32
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, factors: jax.Array | None = None) -> jax.Array:
        def conv_norm(x: jax.Array, width: int, stride: int = 1) -> jax.Array:
            x = nn.Conv(width, (3, 3), stride, padding=1, use_bias=False, dtype=self.dtype)(x)
            return nn.BatchNorm(use_running_average=False, momentum=0.9, dtype=self.dtype)(x)

        x = nn.relu(conv_norm(x, self.width))
        gates = itertools.count()
        for index in range(3 * self.blocks):
            width = self.width * 2 ** (index // self.blocks)
            stride = width // x.shape[-1]
            y = conv_norm(nn.relu(conv_norm(x, width, stride)), width)
            if stride == 1:
                y = _masked(y, factors, next(gates))
            else:
                x = nn.avg_pool(x, (2, 2), (2, 2))
                x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, x.shape[-1])))
            x = nn.relu(x + y)
        return nn.Dense(CLASSES, dtype=self.dtype)(x.mean((1, 2)))

    def flops(self, kept: np.ndarray) -> float:
        """Of the blocks' forward pass for one example, when each gate keeps that share."""
        # From stage to stage, the pixels fall as the square of the width grows.
        convolution = 2 * 9 * (self.size * self.width) ** 2
        return convolution * (2 * float(kept.sum()) + 2 * 1.5)


class _Layer(nn.Module):
    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, factors: jax.Array | None) -> tuple[jax.Array, None]:
        width = x.shape[-1]
        y = nn.LayerNorm(dtype=self.dtype)(x)
        y = nn.MultiHeadDotProductAttention(self.heads, dtype=self.dtype, name="attention")(y)
        x = x + _masked(y, factors, 0)
        y = nn.LayerNorm(dtype=self.dtype)(x)
        y = nn.gelu(nn.Dense(4 * width, dtype=self.dtype)(y))
        y = nn.Dense(width, dtype=self.dtype)(y)
        return x + _masked(y, factors, 1), None


class Transformer(nn.Module):
    """A ViT that pools its tokens, with heads of 64 features."""

    depth: int
    width: int
    size: int = 32
    patch: int = 4
    is_scanned: bool = False
    dtype: Any = jnp.float32

    @property
    def heads(self) -> int:
        return max(self.width // 64, 1)

    @nn.compact
    def __call__(self, x: jax.Array, factors: jax.Array | None = None) -> jax.Array:
        window = (self.patch, self.patch)
        x = nn.Conv(self.width, window, window, dtype=self.dtype)(x)
        x = x.reshape(len(x), -1, self.width)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:]).astype(x.dtype)
        pairs = None if factors is None else factors.reshape(self.depth, 2, *factors.shape[1:])
        if self.is_scanned:
            layers = nn.scan(
                _Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.depth
            )
            x, _ = layers(self.heads, self.dtype, name="layers")(x, pairs)
        else:
            for index in range(self.depth):
                layer = _Layer(self.heads, self.dtype, name=f"layer_{index}")
                x, _ = layer(x, None if pairs is None else pairs[index])
        return nn.Dense(CLASSES, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x).mean(1))

    def flops(self, kept: np.ndarray) -> float:
        """Of the layers' forward pass for one example, when each gate keeps that share."""
        tokens = (self.size // self.patch) ** 2
        square = 2 * tokens * self.width**2
        attention, feed_forward = 4 * square + 4 * tokens**2 * self.width, 8 * square
        return float(attention * kept[::2].sum() + feed_forward * kept[1::2].sum())
