"""Times a ViT's training step with dropped tokens against the same step on all of them."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jaxreg.nnx
from benchmarks import _timing
from benchmarks._branches import normal
from benchmarks._networks import OPTIMIZER, cross_entropy
from jaxreg.training import from_nnx, init_state, make_train_step

_PATCH, _WIDTH, _HEADS = 16, 192, 3


class Layer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List([jaxreg.nnx.LayerNorm(_WIDTH, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(_HEADS, _WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(_WIDTH, 4 * _WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * _WIDTH, _WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.norms[0](x))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


class ViT(nnx.Module):
    """ViT-Tiny, on images that are already cut into patches."""

    def __init__(self, patches: int, depth: int, rate: float, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(3 * _PATCH**2, _WIDTH, rngs=rngs)
        self.position = nnx.Param(0.02 * normal(1 + patches, _WIDTH))
        self.drop = jaxreg.nnx.DropTokens(rate, num_prefix=1, rngs=rngs)
        self.layers = nnx.Sequential(*(Layer(rngs) for _ in range(depth)))
        self.norm = jaxreg.nnx.LayerNorm(_WIDTH, rngs=rngs)
        self.head = nnx.Linear(_WIDTH, 10, rngs=rngs)

    def __call__(self, patches: jax.Array) -> jax.Array:
        # The class token is the first position's embedding.
        x = jnp.pad(self.embed(patches), ((0, 0), (1, 0), (0, 0))) + self.position[...]
        return self.head(self.norm(self.layers(self.drop(x)[0])[:, 0]))


def _step(rate: float, depth: int, batch: Any) -> Any:
    loss_fn, params, model_state = from_nnx(
        ViT(batch[0].shape[1], depth, rate, nnx.Rngs(0)),
        lambda model, batch: cross_entropy(model(batch[0]), batch[1]),
    )
    state = init_state(jax.random.key(0), params, OPTIMIZER, model_state)
    return _timing.stepping(make_train_step(loss_fn, OPTIMIZER), state, batch)


def vit(options: Any) -> dict[str, Any]:
    size, patches, depth = (2, 16, 1) if options.quick else (8, 196, 12)
    batch = normal(size, patches, 3 * _PATCH**2), jnp.arange(size) % 10
    contenders = {
        name: _step(rate, depth, batch) for name, rate in (("all tokens", 0.0), ("rate 0.5", 0.5))
    }
    title = f"ViT-Tiny of {depth} layers, {patches} patches, batch {size}"
    return _timing.measure(title, contenders, "all tokens", options.rounds)


if __name__ == "__main__":
    _timing.main("tokens", {"vit": vit})
