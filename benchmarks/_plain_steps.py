"""Training steps of the plain Flax models, with and without `gate_residuals`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from benchmarks._plain_models import CLASSES, ResNet, Transformer

LEARNING_RATE, MOMENTUM = 1e-3, 0.9
OPTIMIZER = optax.sgd(LEARNING_RATE, MOMENTUM)
Model = ResNet | Transformer
# apply(images, factors=None, state=statistics) -> (logits, statistics)
Apply = Callable[..., tuple[jax.Array, Any]]
# forward(apply, images, statistics, key, gates) -> (logits, statistics)
Forward = Callable[[Apply, jax.Array, Any, jax.Array, Any], tuple[jax.Array, Any]]


def ungated(apply: Apply, images: jax.Array, stats: Any, key: jax.Array, gates: Any) -> Any:
    return apply(images, state=stats)


def masked(rates: np.ndarray) -> Forward:
    return lambda apply, images, stats, key, gates: apply(
        images, (gates.T / (1 - rates)).T, state=stats
    )


def gated(**gating: Any) -> Forward:
    """It draws its own gates, if the step is given None."""
    return lambda apply, images, stats, key, gates: jaxreg.gate_residuals(
        key, apply, images, gates=gates, state=stats, deterministic=False, **gating
    )


def train_step(model: Model, forward: Forward, flags: dict[str, Any] | None = None) -> Any:
    """`step(state, (images, labels), gates) -> (state, loss)`, which donates the state."""

    def loss(params: Any, stats: Any, key: jax.Array, batch: Any, gates: Any) -> Any:
        def apply(images: jax.Array, factors: Any = None, *, state: Any) -> Any:
            return model.apply({"params": params, **state}, images, factors, mutable=list(state))

        logits, stats = forward(apply, batch[0], stats, key, gates)
        logits = logits.astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), stats

    def step(state: dict[str, Any], batch: Any, gates: Any) -> tuple[dict[str, Any], jax.Array]:
        key, own = jax.random.split(state["key"])
        gradient = jax.value_and_grad(loss, has_aux=True)
        (value, stats), grads = gradient(state["params"], state["stats"], own, batch, gates)
        updates, momentum = OPTIMIZER.update(grads, state["momentum"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "stats": stats, "momentum": momentum, "key": key}, value

    return jax.jit(step, donate_argnums=0, compiler_options=flags)


def shapes(model: Model, batch_size: int) -> tuple[dict[str, Any], Any]:
    """Those of a step's state and its batch."""
    images = jax.ShapeDtypeStruct((batch_size, model.size, model.size, 3), model.dtype)

    def state(images: jax.Array) -> dict[str, Any]:
        key = jax.random.PRNGKey(0)
        stats = dict(model.init(key, images))
        params = stats.pop("params")
        return {"params": params, "stats": stats, "momentum": OPTIMIZER.init(params), "key": key}

    return jax.eval_shape(state, images), (images, jax.ShapeDtypeStruct((batch_size,), jnp.int32))


def arrays(model: Model, batch_size: int) -> tuple[dict[str, Any], Any]:
    """A first state and a batch, from NumPy, since Flax's initialisers take long to compile."""
    random = np.random.default_rng(0)
    state, (images, labels) = shapes(model, batch_size)

    def weight(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
        noise = 0.02 * random.standard_normal(like.shape, np.float32)
        return 1 + noise if path[-1].key == "scale" else noise

    state = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), state)
    state["params"] = jax.tree.map_with_path(weight, state["params"])
    pixels = random.standard_normal(images.shape, np.float32).astype(images.dtype)
    return state, (pixels, random.integers(CLASSES, size=labels.shape, dtype=np.int32))
