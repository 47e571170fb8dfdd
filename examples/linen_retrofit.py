"""Adds stochastic depth to a scanned, rematerialised bfloat16 Linen transformer.

The model is trained with Flax alone and saved. One line changes for each branch; the checkpoint
then loads as it is, and training goes on in less time for each step.

python examples/linen_retrofit.py
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import tyro

from jaxreg.linen import residual
from jaxreg.training import from_linen, init_state, make_train_step

VOCABULARY, DTYPE = 32, jnp.bfloat16


class Layer(nn.Module):
    width: int
    deterministic: bool

    def setup(self) -> None:
        self.norms = [nn.LayerNorm(dtype=DTYPE) for _ in range(2)]
        self.attention = nn.MultiHeadDotProductAttention(4, dtype=DTYPE)
        self.up, self.down = (
            nn.Dense(4 * self.width, dtype=DTYPE),
            nn.Dense(self.width, dtype=DTYPE),
        )

    def attend(self, x: jax.Array) -> jax.Array:
        return self.attention(self.norms[0](x))

    def feed_forward(self, x: jax.Array) -> jax.Array:
        return self.down(nn.gelu(self.up(self.norms[1](x))))

    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        x = x + self.attend(x)
        x = x + self.feed_forward(x)
        return x, None


class GatedLayer(Layer):
    """The same layer, with each of its two additions changed."""

    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        gate = dict(rate=0.3, mode="row", execution="skip", deterministic=self.deterministic)
        x = residual(self.make_rng("dropout"), Layer.attend, self, x, **gate)
        x = residual(self.make_rng("dropout"), Layer.feed_forward, self, x, **gate)
        return x, None


class Transformer(nn.Module):
    layer: type[Layer]
    depth: int
    width: int
    deterministic: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        positions = self.param(
            "positions", nn.initializers.normal(0.3), (tokens.shape[1], self.width)
        )
        x = (nn.Embed(VOCABULARY, self.width)(tokens) + positions).astype(DTYPE)
        stack = nn.scan(
            nn.remat(self.layer, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True, "dropout": True},
            length=self.depth,
        )
        x, _ = stack(self.width, self.deterministic, name="layers")(x, None)
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


def objective(model: Any, tokens: jax.Array) -> jax.Array:
    """The task is to sort the tokens."""
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens), jnp.sort(tokens)).mean()


def main(
    depth: int = 6, width: int = 128, batch_size: int = 64, length: int = 32, steps: int = 40
) -> None:
    key, optimizer = jax.random.key(0), optax.adam(1e-3)
    batches = np.random.default_rng(0).integers(VOCABULARY, size=(2, steps, batch_size, length))
    plain, gated = (Transformer(layer, depth, width) for layer in (Layer, GatedLayer))

    loss_fn, params, _ = from_linen(plain, jax.jit(plain.init)(key, batches[0, 0]), objective)
    plain_step, state = make_train_step(loss_fn, optimizer), init_state(key, params, optimizer, {})
    for batch in batches[0]:
        state, _ = plain_step(state, batch)

    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder) / "plain", {"params": state.params})
        checkpointer.wait_until_finished()
        expected = jax.eval_shape(gated.init, key, batches[0, 0])
        variables = checkpointer.restore(Path(folder) / "plain", expected)

    def inference(model: Transformer) -> float:
        bound = model.clone(deterministic=True).bind(variables, rngs={"dropout": key})
        return float(jax.jit(lambda tokens: objective(bound, tokens))(batches[1, 0]))

    print(f"Loss after loading: {inference(plain):.3f} in Flax, {inference(gated):.3f} with jaxreg")

    # The two go on side by side, so that their times can be compared.
    loss_fn, params, _ = from_linen(gated, variables, objective)
    step_fns = (plain_step, make_train_step(loss_fn, optimizer))
    states = [state, init_state(key, params, optimizer, {})]
    seconds, losses = np.zeros((2, steps, 2))
    for number, batch in enumerate(batches[1]):
        for index, step in enumerate(step_fns):
            start = time.perf_counter()
            states[index], metrics = jax.block_until_ready(step(states[index], batch))
            seconds[number, index], losses[number, index] = (
                time.perf_counter() - start,
                metrics["loss"],
            )
    low, median, high = np.percentile(seconds[1:, 1] / seconds[1:, 0], (25, 50, 75))
    print(f"Training loss with stochastic depth: {losses[0, 1]:.3f}, then {losses[-1, 1]:.3f}")
    print(f"Time for a step, against Flax alone: {median:.2f} (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    tyro.cli(main)
