"""Removes blocks from a published ResNet, saves the smaller model, and heals it.

git clone https://github.com/EliSchwartz/imagenet-sample-images
python examples/prune_resnet.py imagenet-sample-images

It needs huggingface_hub, safetensors and pillow.
"""

import functools
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from jax import lax

import jaxreg
from jaxreg.analysis import rank_residuals

Weights = dict[str, Any]  # timm's state dict.
Batch = tuple[np.ndarray, np.ndarray]
BATCH = 16


def resnet(weights: Weights, x: jax.Array) -> jax.Array:
    """It runs the blocks that it has weights for, with fixed batch statistics."""

    def unit(x: jax.Array, conv: str, norm: str, stride: int = 1) -> jax.Array:
        kernel = weights[f"{conv}.weight"]
        padding, axes = [(kernel.shape[-1] // 2,) * 2] * 2, ("NHWC", "OIHW", "NHWC")
        x = lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=axes)
        mean, var = (lax.stop_gradient(weights[f"{norm}.running_{own}"]) for own in ("mean", "var"))
        scale = weights[f"{norm}.weight"] * lax.rsqrt(var + 1e-5)
        return (x - mean) * scale + weights[f"{norm}.bias"]

    x, padding = jax.nn.relu(unit(x, "conv1", "bn1", 2)), ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for block in sorted(key.split(".conv1")[0] for key in weights if ".conv1." in key):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        h = jax.nn.relu(unit(x, f"{block}.conv1", f"{block}.bn1", stride))
        if stride == 2:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = jax.nn.relu(x + unit(h, f"{block}.conv2", f"{block}.bn2"))
    return x.mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]


def loss(weights: Weights, batch: Batch) -> jax.Array:
    logits = resnet(weights, batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def without_blocks(weights: Weights, images: np.ndarray, keep: np.ndarray) -> Weights:
    _, small = jaxreg.prune_residuals(resnet, weights, images, keep=keep)
    return {name: array for name, array in small.items() if array is not None}


def tuned(weights: Weights, batches: list[Batch], rate: float) -> Weights:
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, len(batches)))

    @jax.jit
    def step(weights: Weights, state: Any, batch: Batch) -> tuple[Weights, Any]:
        updates, state = optimizer.update(jax.grad(loss)(weights, batch), state)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for batch in batches:
        weights, state = step(weights, state, batch)
    return weights


def read(folder: Path, count: int) -> list[Batch]:
    """That many batches of images, drawn at random."""
    from PIL import Image, ImageOps

    files = sorted(folder.glob("n*.JPEG"))
    if len(files) != 1000 or count * BATCH > len(files):
        raise SystemExit(
            f"{folder} must hold one image for each class of ImageNet, named as in "
            f"n01440764_tench.JPEG. Those are enough for {1000 // BATCH} batches."
        )

    def pixels(label: int) -> np.ndarray:
        with Image.open(files[label]) as image:
            square = ImageOps.fit(image.convert("RGB"), (224, 224))
        return (np.asarray(square) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)

    labels = np.random.default_rng(0).permutation(1000)[: count * BATCH].reshape(count, BATCH)
    return [(np.array(list(map(pixels, own)), np.float32), own) for own in labels]


def main(
    images: tyro.conf.Positional[Path],
    out: Path = Path("resnet-pruned.safetensors"),
    remove: int = 2,
    tests: int = 12,
    steps: int = 10,
    learning_rate: float = 1e-4,
) -> None:
    """Ranks on two batches of 16 images, tests on `tests` others, and tunes on `steps` more."""
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file, save_file

    if out.exists():
        raise SystemExit(f"{out} exists. Pass another file as --out.")
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights = {name: array for name, array in stored.items() if "num_batches" not in name}
    batches = read(images, 2 + tests + steps)
    choosing, held_out, training = batches[:2], batches[2 : 2 + tests], batches[2 + tests :]
    example = jnp.asarray(choosing[0][0])

    ranking = rank_residuals(functools.partial(loss, weights), choosing, remove=remove)
    print(ranking)
    save_file(without_blocks(weights, example, ranking.keep(remove)), out)
    smaller, forward = load_file(out), jax.jit(resnet)

    def report(label: str, weights: Weights) -> None:
        right = np.mean([forward(weights, x).argmax(1) == y for x, y in held_out])
        size = sum(array.size for array in weights.values())
        print(f"{label}: {right:.1%} right, with {size / 1e6:.1f} million weights.", flush=True)

    def seconds(weights: Weights) -> float:
        start = time.perf_counter()
        forward(weights, example).block_until_ready()
        return time.perf_counter() - start

    depth = len(ranking.alone)
    spaced = depth * np.arange(1, remove + 1) // (remove + 1)
    report("Whole", weights)
    evenly = without_blocks(weights, example, ~np.isin(range(depth), spaced))
    report(f"Without evenly spaced blocks {spaced.tolist()}", evenly)
    report(f"Without the ranked blocks {sorted(ranking.order)}", smaller)
    ratios = [seconds(smaller) / seconds(weights) for _ in range(7)]
    low, median, high = np.percentile(ratios, (25, 50, 75))
    print(f"A batch takes {median:.2f} of the time (quartiles {low:.2f}-{high:.2f}).")
    report("Ranked, and tuned", tuned(smaller, training, learning_rate))
    report("Whole, and tuned", tuned(weights, training, learning_rate))


if __name__ == "__main__":
    tyro.cli(main)
