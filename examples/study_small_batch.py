"""Which norm should a convolutional network use at a batch of 2?

    python -m examples.study_small_batch fashion-mnist --out runs/small-batch  # Only tunes.
    python -m examples.study_small_batch fashion-mnist --out runs/small-batch --test

The data may also be a folder with its four files. Repeat a command to resume it. `main` is the
protocol.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import tyro

import jaxreg
import jaxreg.data
from jaxreg.analysis import compare

LAYERS = (4, 16), (3, 32), (3, 64)  # The side of each window, and its channels.
STRIDES = 4, 2, 2  # So the norms see maps of 7x7, 4x4 and 2x2.
GROUPS, CLASSES, TRAIN_SIZE = 4, 10, 20_000
LEARNING_RATES = 0.001, 0.003, 0.01, 0.03, 0.1, 0.3
CONTENDERS = {
    "batch norm": ("batch", 2),
    "renormalisation": ("renorm", 2),
    "group norm": ("group", 2),
    "batch norm, batch of 32": ("batch", 32),
}


class Trial(NamedTuple):
    norm: str
    batch_size: int
    learning_rate: float


def init(rng: np.random.Generator) -> tuple[Any, Any]:
    """The weights and the running statistics."""
    layers, inputs = [], 1
    for side, width in LAYERS:
        kernel = rng.standard_normal((side, side, inputs, width), np.float32)
        kernel *= (2 / (side * side * inputs)) ** 0.5
        layers.append((kernel, np.ones(width, np.float32), np.zeros(width, np.float32)))
        inputs = width
    params = {"layers": layers, "head": np.zeros((2 * 2 * inputs, CLASSES), np.float32)}
    return params, [jaxreg.init_batch_stats(width) for _, width in LAYERS]


def forward(params: Any, state: Any, x: jax.Array, norm: str, done: Any = None) -> tuple[Any, Any]:
    """The logits and the new statistics. `done` is the share of training, or None at inference."""
    limits = None
    if norm == "renorm" and done is not None:
        # Plain batch norm for the first twentieth, then limits that reach (3, 5) at three tenths.
        opened = ((done - 0.05) / 0.25).clip(0, 1)
        limits = 1 + 2 * opened, 5 * opened
    new_state = []
    for (kernel, scale, bias), stride, stats in zip(params["layers"], STRIDES, state, strict=True):
        x = jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        if norm == "group":
            x = jaxreg.group_norm(x, scale, bias, num_groups=GROUPS)
        else:
            x, stats = jaxreg.batch_norm(
                x, stats, scale, bias, use_running_average=done is None, renorm=limits
            )
        x = jax.nn.relu(x)
        new_state.append(stats)
    return x.reshape(len(x), -1) @ params["head"], new_state


@functools.partial(jax.jit, static_argnames="norm", donate_argnames="carry")
def step(carry: Any, x: Any, y: Any, learning_rate: float, done: float, norm: str) -> Any:
    """SGD with momentum, at a rate that falls linearly to zero."""
    params, state, velocity = carry

    def loss(params: Any) -> tuple[jax.Array, Any]:
        logits, new_state = forward(params, state, x, norm, done)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new_state

    grads, state = jax.grad(loss, has_aux=True)(params)
    updates, velocity = optax.sgd(learning_rate * (1 - done), 0.9).update(grads, velocity)
    return optax.apply_updates(params, updates), state, velocity


def fit(images: np.ndarray, labels: np.ndarray, trial: Trial, seed: int) -> tuple[Any, Any]:
    """One pass over the images, whatever the batch. A seed sets the weights and the order."""
    weights, order = np.random.default_rng(seed).spawn(2)
    params, state = jax.device_put(init(weights))
    carry = params, state, optax.sgd(0.0, 0.9).init(params)
    steps = len(labels) // trial.batch_size
    batches = order.permutation(len(labels))[: steps * trial.batch_size].reshape(steps, -1)
    for index, rows in enumerate(batches):
        batch = images[rows], labels[rows]
        carry = step(carry, *batch, trial.learning_rate, index / steps, trial.norm)
    return carry[:2]


def accuracy(model: tuple[Any, Any], norm: str, images: np.ndarray, labels: np.ndarray) -> float:
    logits, _ = jax.jit(forward, static_argnames="norm")(*model, images, norm)
    return float(np.mean(np.argmax(logits, 1) == labels))


def main(data: str, /, out: Path, test: bool = False, seeds: int = 5) -> None:
    """Each contender tries the same learning rates. Only --test scores the test images."""
    dataset = jaxreg.data.load(data)
    if dataset.input_shape != (28, 28, 1):
        raise SystemExit(f"{data} has inputs of shape {dataset.input_shape}, not (28, 28, 1).")
    splits = {"train": dataset.train.sample(TRAIN_SIZE), "val": dataset.val, "test": dataset.test}

    @functools.cache
    def arrays(split: str) -> tuple[np.ndarray, np.ndarray]:
        images, labels = splits[split].take(slice(None))
        return images / np.float32(128) - 0.5, labels

    def run(scored: list[str], trial: Trial, seed: int) -> dict[str, float]:
        model = fit(*arrays("train"), trial, seed)
        return {f"{name}_accuracy": accuracy(model, trial.norm, *arrays(name)) for name in scored}

    scoring = functools.partial(compare, metric="accuracy", higher_is_better=True, percent=True)
    chosen = {}
    for name, setting in CONTENDERS.items():
        trials = [Trial(*setting, rate) for rate in LEARNING_RATES]
        named = {f"{name} at {trial.learning_rate}": trial for trial in trials}
        result = scoring(functools.partial(run, ["val"]), named, seeds=[100], out=out / "tuning")
        print(f"\nTuning: {name}\n{result}", flush=True)
        chosen[name] = named[result.chosen]
    if test:
        print("", *(f"{name}: {trial}" for name, trial in chosen.items()), "", sep="\n")
        final = functools.partial(run, ["val", "test"])
        print(scoring(final, chosen, seeds=seeds, out=out / "test"))


if __name__ == "__main__":
    tyro.cli(main)
