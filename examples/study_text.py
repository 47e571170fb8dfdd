"""Do gates help a character-level decoder that has little text, when it is tested on later text?

    bible -f gen1:1-rev22:21 | cut -d' ' -f2- > kjv.txt    # Debian's bible-kjv
    python -m examples.study_text kjv.txt --out runs/text  # Tunes on validation data.
    python -m examples.study_text kjv.txt --out runs/text --test

Repeat a command to resume it. `main` is the protocol.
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
from examples._study import Net, Study, Trial

WIDTH, HEADS, CONTEXT, BATCH, VOCABULARY = 64, 4, 32, 16, 128
SPLITS = {"train": slice(30_000), "val": slice(30_000, 50_000), "test": slice(50_000, 90_000)}
# Attention fades with distance, at a rate for each head, so no positions are learnt.
DISTANCE = np.subtract.outer(np.arange(CONTEXT), np.arange(CONTEXT))
BIAS = np.float32([np.where(DISTANCE >= 0, -DISTANCE / 4**head, -1e9) for head in range(HEADS)])


def init(net: Net, rng: np.random.Generator) -> tuple[Any, None]:
    """Each branch starts at zero."""
    embed = 0.5 * rng.standard_normal((VOCABULARY, WIDTH), np.float32)
    layers = {
        "qkv": rng.standard_normal((net.depth, WIDTH, 3 * WIDTH), np.float32) / WIDTH**0.5,
        "out": np.zeros((net.depth, WIDTH, WIDTH), np.float32),
        "up": rng.standard_normal((net.depth, WIDTH, 4 * WIDTH), np.float32) / WIDTH**0.5,
        "down": np.zeros((net.depth, 4 * WIDTH, WIDTH), np.float32),
    }
    return {"embed": embed, "layers": layers, "head": np.zeros_like(embed.T)}, None


def loss(params: Any, state: None, key: Any, windows: jax.Array, net: Net) -> tuple[Any, None]:
    """Cross-entropy of the next character, in nats. With no key, the model is in inference mode."""
    drop = functools.partial(jaxreg.dropout, rate=net.dropout, deterministic=key is None)

    def layer(p: Any, x: jax.Array, scale: jax.Array, keys: Any = (None, None)) -> jax.Array:
        qkv = (jaxreg.layer_norm(x) @ p["qkv"]).reshape(len(x), CONTEXT, 3, HEADS, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        mixed = jax.nn.softmax(q @ k.swapaxes(2, 3) / q.shape[-1] ** 0.5 + BIAS) @ v
        x = x + scale * drop(keys[0], mixed.swapaxes(1, 2).reshape(x.shape) @ p["out"])
        return x + scale * drop(keys[1], jax.nn.relu(jaxreg.layer_norm(x) @ p["up"]) @ p["down"])

    gate_key, dropout_key = (None, None) if key is None else jax.random.split(key)
    x = jaxreg.scan_layers(
        gate_key,
        layer,
        params["layers"],
        params["embed"][windows[:, :-1]],
        rates=jaxreg.drop_rates(net.depth, net.rate, schedule="timm"),
        mode=net.mode,
        scaling="original",
        deterministic=key is None,
        per_layer=None if key is None else {"keys": jax.random.split(dropout_key, (net.depth, 2))},
    )
    logits = jaxreg.layer_norm(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean(), state


def make_study(path: Path, out: Path) -> Study:
    text = np.frombuffer(path.read_text("utf-8-sig").encode("ascii", "replace"), np.uint8)
    if len(text) < SPLITS["test"].stop:
        raise SystemExit(f"{path} has {len(text)} characters, and needs {SPLITS['test'].stop}.")
    windows = {
        name: np.lib.stride_tricks.sliding_window_view(text[part].astype(np.int32), CONTEXT + 1)
        for name, part in SPLITS.items()
    }
    evaluate = jax.jit(loss, static_argnames="net")

    def batches(rng: np.random.Generator) -> Iterator[np.ndarray]:
        while True:
            yield windows["train"][rng.integers(len(windows["train"]), size=BATCH)]

    def score(params: Any, state: None, net: Net, split: str) -> dict[str, float]:
        net = Net(net.depth, rate=net.rate)  # Inference depends on no more than this.
        return {"loss": float(evaluate(params, state, None, windows[split][::CONTEXT], net)[0])}

    scoring = {"metric": "loss", "higher_is_better": False, "measures": {"train_loss": ".2f"}}
    return Study(init, loss, batches, score, scoring, out)


def main(text: Path, /, out: Path, test: bool = False, seeds: int = 5) -> None:
    """The baseline and the gates get 12 trials each. Only --test reads the test text."""
    study, dense, small = make_study(text, out), Net(8), Net(4)
    gated = [Net(8, mode, rate) for mode in ("subset", "fixed-depth") for rate in (0.5, 0.75)]
    dropped = [Net(8, dropout=rate) for rate in (0.1, 0.2, 0.4)]
    study.time_steps([dense, small, *gated, *dropped])
    tune = functools.partial(study.tune, seeds=(100,))

    grid = itertools.product((600, 900, 1350), (0.0025, 0.005, 0.01, 0.02))
    baseline = tune("no gates", [Trial(dense, steps, rate) for steps, rate in grid])

    def trials(nets: list[Net], shares: tuple[float, ...] = (0.75, 1.25, 2)) -> list[Trial]:
        return [study.like(baseline, net, share) for net in nets for share in shares]

    variants = {
        "no gates": baseline,
        "gates": tune("gates", trials(gated)),
        "gates, less time": tune("gates in 0.75 of the time", trials(gated, (0.75,))),
        "dropout": tune("dropout", trials(dropped)),
        "half depth": tune(
            "half the depth, in at most 0.75 of the time",
            [
                trial._replace(learning_rate=factor * trial.learning_rate)
                for trial in trials([small], (0.5, 0.75))
                for factor in (0.5, 1, 2)
            ],
        ),
    }
    if test:
        study.test(variants, seeds)


if __name__ == "__main__":
    tyro.cli(main)
