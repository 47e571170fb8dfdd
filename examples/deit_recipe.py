"""Trains a small vision transformer on Fashion-MNIST, with a DeiT-style recipe and without it.

python examples/deit_recipe.py [--no-recipe] [--data FOLDER]
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax
import tyro
from flax import nnx

import jaxreg
from jaxreg import training
from jaxreg.data import Split, load
from jaxreg.nnx import DropTokens, LayerNorm, LayerScale, LayerStack, with_rate

WIDTH, PATCH, BATCH, RATE, EXAMPLES = 48, (7, 7), 64, 0.3, 2000


class Layer(nnx.Module):
    def __init__(self, recipe: bool, rngs: nnx.Rngs) -> None:
        self.norm1, self.norm2 = (LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(3, WIDTH, decode=False, keep_rngs=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)
        self.gain1, self.gain2 = (
            LayerScale(WIDTH, init_value=0.1) if recipe else nnx.identity for _ in range(2)
        )

    def __call__(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        x = x + scale * self.gain1(self.attention(self.norm1(x)))
        return x + scale * self.gain2(self.down(nnx.gelu(self.up(self.norm2(x)))))


class ViT(nnx.Module):
    def __init__(self, depth: int, recipe: bool, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Conv(1, WIDTH, PATCH, PATCH, rngs=rngs)
        self.positions = nnx.Param(0.02 * rngs.normal((1, 17, WIDTH)))
        self.drop_tokens = DropTokens(0.25 * recipe, num_prefix=1, rngs=rngs)
        rates = jaxreg.drop_rates(depth, RATE * recipe)
        layers = [Layer(recipe, rngs) for _ in range(depth)]
        self.stack = LayerStack(layers, rates=rates, mode="row", execution="skip", rngs=rngs)
        self.norm, self.head = LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, 10, rngs=rngs)
        self.mixing = rngs.dropout.fork()

    def __call__(self, images: jax.Array) -> jax.Array:
        patches = self.embed(images / 90 - 0.8).reshape(len(images), -1, WIDTH)
        # The class token is an empty patch with a position of its own.
        x, _ = self.drop_tokens(jnp.pad(patches, ((0, 0), (1, 0), (0, 0))) + self.positions[...])
        return self.head(self.norm(self.stack(x)[:, 0]))


def build(recipe: bool, learning_rate: float, steps: int, depth: int, seed: int) -> Any:
    """The model, its jitted step and the first state."""

    def objective(model: ViT, batch: Any, step: jax.Array) -> jax.Array:
        x, labels = batch[0].astype(jnp.float32), jax.nn.one_hot(batch[1], 10)
        if recipe:
            key, labels = model.mixing(), optax.smooth_labels(labels, 0.1)
            x, labels = jax.lax.cond(
                model.mixing.bernoulli(),
                lambda: jaxreg.mixup(key, x, labels, alpha=0.8),
                lambda: jaxreg.cutmix(key, x, labels, alpha=1.0),
            )
            model = with_rate(model, optax.linear_schedule(RATE, 0.0, steps)(step))
        return optax.softmax_cross_entropy(model(x), labels).mean()

    schedule = optax.warmup_cosine_decay_schedule(0.0, learning_rate, steps // 10, steps)
    key = jax.random.key(seed, impl="rbg")  # For the first weights, as it compiles quickly.
    model = nnx.jit(lambda key: ViT(depth, recipe, nnx.Rngs(key)))(key)
    loss_fn, params, model_state = training.from_nnx(model, objective)
    mask = training.decay_mask(params, spare="positions") if recipe else None
    optimizer = optax.adamw(schedule, weight_decay=0.05, mask=mask)
    state = training.init_state(jax.random.key(seed), params, optimizer, model_state)
    return model, training.make_train_step(loss_fn, optimizer), state


def accuracy(model: ViT, split: Split) -> float:
    predict = nnx.jit(lambda model, x: model(x).argmax(1))
    batches = (split.take(slice(start, start + 500)) for start in range(0, len(split), 500))
    return sum(int((predict(model, x) == y).sum()) for x, y in batches) / len(split)


def fit(train: Split, recipe: bool, learning_rate: float, steps: int, depth: int, seed: int) -> ViT:
    model, step, state = build(recipe, learning_rate, steps, depth, seed)
    ema = optax.ema(0.9)
    average, update = (state.params, ema.init(state.params)), jax.jit(ema.update)

    def on_state(number: int, state: training.TrainState) -> None:
        nonlocal average
        average = update(state.params, average[1])

    rows = itertools.islice(training.shuffled_batches(len(train), BATCH, seed=seed), steps)
    state = training.train(step, state, map(train.take, rows), on_state=on_state, every=10)
    nnx.update(model, average[0] if recipe else state.params)
    model.eval()
    return model


def main(
    data: str = "fashion-mnist", recipe: bool = True, steps: int = 4500, depth: int = 4
) -> None:
    dataset = load(data)
    train = dataset.train.sample(EXAMPLES)
    model = fit(train, recipe, 0.01, steps, depth, seed=0)
    for name, split in {"training": train, "validation": dataset.val, "test": dataset.test}.items():
        print(f"{name} accuracy {accuracy(model, split):.2%}")


if __name__ == "__main__":
    tyro.cli(main)
