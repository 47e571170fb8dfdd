"""Do gates help a deep, narrow ResNet that overfits 1,000 Fashion-MNIST images?

    python -m examples.study_images fashion-mnist --out runs/images  # Tunes on validation data.
    python -m examples.study_images fashion-mnist --out runs/images --test

The data may also be a folder with its four files. Repeat a command to resume it. `main` is the
protocol.
"""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import tyro

import jaxreg
import jaxreg.data
from examples._study import Net, Study, Trial

WIDTH, BATCH, TRAIN_SIZE, CLASSES = 16, 32, 1000, 10
cross_entropy = optax.softmax_cross_entropy_with_integer_labels
conv = functools.partial(
    jax.lax.conv_general_dilated,
    window_strides=(1, 1),
    padding="SAME",
    dimension_numbers=("NHWC", "HWIO", "NHWC"),
)


def init(net: Net, rng: np.random.Generator) -> tuple[Any, Any]:
    """The weights and the batch statistics. Each branch's last scale starts at zero."""
    zeros = functools.partial(np.zeros, dtype=np.float32)
    stem, each = rng.standard_normal((16, WIDTH), np.float32) / 4, zeros((net.depth, WIDTH))
    kernels = (
        rng.standard_normal((2, net.depth, 3, 3, WIDTH, WIDTH), np.float32) / (9 * WIDTH) ** 0.5
    )
    params = {
        "stem": stem,
        "positions": zeros((8, 8, WIDTH)),
        "blocks": [(kernels[0], each + 1, each.copy()), (kernels[1], each.copy(), each.copy())],
        "head": zeros((16 * WIDTH, CLASSES)),
    }
    return params, [jaxreg.BatchStats(each.copy(), each + 1) for _ in kernels]


def forward(params: Any, state: Any, key: Any, images: jax.Array, net: Net) -> tuple[Any, Any]:
    """The logits and the new statistics. With no key, the model is in inference mode."""
    inference = key is None

    def conv_norm(p: Any, x: jax.Array, stats: Any) -> tuple[jax.Array, Any]:
        kernel, scale, bias = p
        options = {"scale": scale, "bias": bias, "momentum": 0.9, "use_running_average": inference}
        return jaxreg.batch_norm(conv(x, kernel), stats, **options)

    def block(p: Any, x: jax.Array, scale: jax.Array, state: Any, key: Any = None) -> Any:
        y, first = conv_norm(p[0], x, state[0])
        y = jaxreg.dropout(key, jax.nn.relu(y), rate=net.dropout, deterministic=inference)
        y, second = conv_norm(p[1], y, state[1])
        return x + scale * y, [first, second]

    gate_key, dropout_key = (None, None) if inference else jax.random.split(key)
    patches = images.reshape(-1, 8, 4, 8, 4).swapaxes(2, 3).reshape(-1, 8, 8, 16)
    x, state = jaxreg.scan_layers(
        gate_key,
        block,
        params["blocks"],
        patches @ params["stem"] + params["positions"],
        rates=net.rate,
        mode=net.mode,
        deterministic=inference,
        state=state,
        per_layer=None if inference else {"key": jax.random.split(dropout_key, net.depth)},
    )
    pooled = jax.nn.relu(x).reshape(-1, 4, 2, 4, 2, WIDTH).mean((2, 4))
    return jaxreg.layer_norm(pooled.reshape(len(x), -1)) @ params["head"], state


def loss(params: Any, state: Any, key: Any, batch: Any, net: Net) -> tuple[jax.Array, Any]:
    logits, state = forward(params, state, key, batch[0], net)
    return cross_entropy(logits, batch[1]).mean(), state


def make_study(source: str, out: Path) -> Study:
    data = jaxreg.data.load(source)
    if data.input_shape != (28, 28, 1):
        raise SystemExit(f"{source} has inputs of shape {data.input_shape}, not (28, 28, 1).")
    splits = {"train": data.train.sample(TRAIN_SIZE), "val": data.val, "test": data.test}
    evaluate = jax.jit(forward, static_argnames="net")

    def take(split: str, rows: Any, margin: int = 0) -> tuple[np.ndarray, np.ndarray]:
        images, labels = splits[split].take(rows)
        padded = np.pad(images[..., 0], [(0, 0), *[(2 + margin,) * 2] * 2])
        return padded / np.float32(128) - 0.5, labels

    def batches(rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each image is moved by up to one pixel, and half are mirrored."""
        images, labels = take("train", slice(None), margin=1)
        crops = np.lib.stride_tricks.sliding_window_view(images, (32, 32), axis=(1, 2))
        while True:
            rows = rng.integers(len(labels), size=BATCH)
            x = crops[rows, *rng.integers(3, size=(2, BATCH))]
            yield np.where(rng.random((BATCH, 1, 1)) < 0.5, x[..., ::-1], x), labels[rows]

    def score(params: Any, state: Any, net: Net, split: str) -> dict[str, float]:
        images, labels = take(split, slice(None))
        parts = np.split(images, range(100, len(images), 100))
        logits = np.concatenate(
            [evaluate(params, state, None, x, Net(net.depth))[0] for x in parts]
        )
        accuracy = np.mean(logits.argmax(1) == labels)
        return {"accuracy": accuracy, "loss": float(cross_entropy(logits, labels).mean())}

    scoring = {"metric": "accuracy", "higher_is_better": True, "percent": True}
    return Study(init, loss, batches, score, scoring | {"measures": {"train_accuracy": ".1%"}}, out)


def main(data: str, /, out: Path, test: bool = False, seeds: int = 5) -> None:
    """The baseline and the gates get 12 trials each. Only --test scores the test images."""
    study, dense, small = make_study(data, out), Net(12), Net(6)
    modes = "batch", "row", "subset", "fixed-depth"
    gated = [Net(12, mode, rate) for mode in modes for rate in (0.25, 0.5)]
    dropped = [Net(12, dropout=rate) for rate in (0.1, 0.3)]
    study.time_steps([dense, small, *gated, *dropped])
    tune = functools.partial(study.tune, seeds=(100,))

    grid = itertools.product((700, 1100, 1600, 2400), (0.005, 0.01, 0.02))
    baseline = tune("no gates", [Trial(dense, steps, rate) for steps, rate in grid])

    variants = {"no gates": baseline}
    for mode in modes:
        settings = (0.5, 0.75), (0.5, 1.5), (0.25, 1.5)  # A rate, and a share of the time.
        trials = [study.like(baseline, Net(12, mode, rate), share) for rate, share in settings]
        variants[mode] = tune(f"{mode} gates", trials)
    trials = [study.like(baseline, Net(12, mode, 0.5), 0.75) for mode in modes]
    variants["gates, less time"] = tune("gates in 0.75 of the time", trials)
    trials = [study.like(baseline, net, share) for net in dropped for share in (0.75, 1.5)]
    variants["dropout"] = tune("dropout", trials)
    half = study.like(baseline, small, 0.75)
    trials = [half._replace(learning_rate=factor * half.learning_rate) for factor in (0.5, 1, 2)]
    variants["half depth"] = tune("half the depth, in 0.75 of the time", trials)
    if test:
        study.test(variants, seeds)


if __name__ == "__main__":
    tyro.cli(main)
