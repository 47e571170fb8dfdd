"""ViT-B/16 and GPT-2 in plain Flax, with the way to run their stack of layers left open.

By default they compute in bfloat16 from float32 weights. `stack(layer, weights, x)` runs the
layers. On several devices they use FSDP: each holds a part of every weight, and gathers a layer's
as it comes to it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

_PATCH = 16


def _placed(array: jax.Array, *axes: str) -> jax.Array:
    mesh = jax.typeof(array).sharding.mesh
    if mesh.size <= 1:
        return array
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(*axes)))


def _gathered(weights: Any, dtype: Any) -> Any:
    """Matrices are cast first, which halves what is sent."""
    return jax.tree.map(lambda w: _placed(w.astype(dtype)) if w.ndim == 2 else w, weights)


class _Layer(nn.Module):
    heads: int
    is_causal: bool
    dtype: Any
    cudnn: bool

    @nn.compact
    def __call__(self, x: jax.Array, scale: Any) -> jax.Array:
        def scaled(branch: jax.Array) -> jax.Array:
            return branch if scale is None else scale * branch

        width = x.shape[-1]
        qkv = nn.Dense(3 * width, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1) for part in jnp.split(qkv, 3, -1))
        mixed = self._attention(q, k, v).reshape(x.shape)
        x += scaled(nn.Dense(width, dtype=self.dtype)(mixed))
        hidden = nn.gelu(nn.Dense(4 * width, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x)))
        return x + scaled(nn.Dense(width, dtype=self.dtype)(hidden))

    @nn.nowrap
    def _attention(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        if self.cudnn:
            options = {"is_causal": self.is_causal, "implementation": "cudnn"}
            return jax.nn.dot_product_attention(q, k, v, **options)
        mask = jnp.tri(q.shape[1], dtype=bool) if self.is_causal else None
        return nn.dot_product_attention(q, k, v, mask=mask)


@dataclasses.dataclass(frozen=True)
class Model:
    """An encoder of square images, or a decoder of `length` tokens with a tied embedding."""

    name: str
    is_decoder: bool
    batch: int
    length: int
    classes: int
    depth: int = 12
    width: int = 768
    heads: int = 12
    dtype: Any = jnp.bfloat16
    cudnn: bool = False  # Whether attention is one fused kernel.

    def small(self) -> "Model":
        """Of a size and a precision to time on a CPU."""
        sizes = {"batch": 8, "length": 128, "classes": 256, "width": 256, "heads": 4}
        return dataclasses.replace(self, name=f"A small {self.name}", dtype=jnp.float32, **sizes)

    def tiny(self) -> "Model":
        sizes = {"batch": 4, "length": 4, "classes": 8, "depth": 4, "width": 8, "heads": 2}
        return dataclasses.replace(self, name=f"A tiny {self.name}", **sizes)

    @property
    def _layer(self) -> _Layer:
        return _Layer(self.heads, self.is_decoder, self.dtype, self.cudnn)

    def weights(self) -> Any:
        keys = iter(jax.random.split(jax.random.key(0), 5))
        x = jnp.zeros((1, self.length, self.width), self.dtype)
        shapes = {"classes": self.classes, "positions": self.length}
        if not self.is_decoder:
            shapes |= {"positions": self.length + 1, "patches": 3 * _PATCH**2}
        layer_keys = jax.random.split(next(keys), self.depth)
        return {
            "layers": jax.vmap(lambda key: self._layer.init(key, x, 1.0))(layer_keys),
            "norm": nn.LayerNorm().init(next(keys), x),
        } | {k: 0.02 * jax.random.normal(next(keys), (n, self.width)) for k, n in shapes.items()}

    def data(self) -> tuple[jax.Array, jax.Array]:
        """Random inputs and labels. Images come already cut into patches."""
        key, shape = jax.random.key(1), (self.batch, self.length)
        labels = jax.random.randint(key, shape, 0, self.classes)
        if self.is_decoder:
            return jnp.roll(labels, 1, 1), labels
        return jax.random.normal(key, (*shape, 3 * _PATCH**2), self.dtype), labels[:, 0]

    def loss(self, weights: Any, data: Any, stack: Callable[..., jax.Array]) -> jax.Array:
        inputs, labels = data
        weights = _gathered(weights | {"layers": None}, self.dtype) | {"layers": weights["layers"]}
        classes = weights["classes"]

        def layer(own: Any, x: jax.Array, scale: Any) -> Any:
            return self._layer.apply(_gathered(own, self.dtype), _placed(x, "data"), scale)

        if self.is_decoder:
            x = classes[inputs]
        else:
            # The class token is the first position's embedding.
            x = jnp.pad(inputs @ weights["patches"], ((0, 0), (1, 0), (0, 0)))
        x = stack(layer, weights["layers"], _placed(x + weights["positions"], "data"))
        x = nn.LayerNorm(dtype=self.dtype).apply(weights["norm"], x if self.is_decoder else x[:, 0])
        logits = (x @ classes.T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


MODELS = {
    "vit": Model("ViT-B/16", False, batch=128, length=196, classes=1000),
    "gpt2": Model("GPT-2", True, batch=16, length=1024, classes=50257),
}
