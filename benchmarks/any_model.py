"""`gate_residuals` on Equimo's ViT, against the model's own DropPath and against gates by hand.

pip install equimo
python -m benchmarks.any_model finding time  # On whatever device JAX has.
python -m benchmarks.any_model h100          # Compiled, not run. It needs JAX's CUDA plugin.
"""

import argparse
import functools
import time
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxreg
from benchmarks import _h100, _timing
from jaxreg.analysis import find_residuals
from jaxreg.analysis._hlo import heavy_operations

RATE = 0.4
KEPT = 1 - RATE / 2
GATING = {"mode": "subset", "deterministic": False}
OWN, HAND, FOUND = "its own DropPath", "residual, by hand", "gate_residuals"
Forward = Callable[[eqx.Module, jax.Array, jax.Array], jax.Array]  # model, key, images


def vit(rate: float, *, size: int, patch: int, width: int, depth: int) -> eqx.Module:
    from equimo.vision import models  # It starts JAX, so the platform is chosen first.

    return models.VisionTransformer(
        size,
        3,
        width,
        patch,
        num_heads=max(width // 64, 1),
        depths=[depth],
        reg_tokens=0,
        drop_path_rate=rate,
        global_pool="token",
        key=jax.random.key(0),
    )


def unchanged(model: eqx.Module, key: jax.Array, images: jax.Array) -> jax.Array:
    keys = jax.random.split(key, len(images))
    return jax.vmap(lambda image, key: model(image, key=key, inference=False))(images, keys)


def found(model: eqx.Module, key: jax.Array, images: jax.Array) -> jax.Array:
    forward = functools.partial(unchanged, model, key)
    return jaxreg.gate_residuals(key, forward, images, rate=RATE, **GATING)


def by_hand(model: eqx.Module, key: jax.Array, images: jax.Array) -> jax.Array:
    """The forward pass written again, with the same gates as `found`."""

    def attention(block: eqx.Module, x: jax.Array) -> jax.Array:
        return block.attn(jax.vmap(block.prenorm)(x), key=key, inference=False)

    def mlp(block: eqx.Module, x: jax.Array) -> jax.Array:
        return block.mlp(jax.vmap(block.norm)(x), key=key, inference=False)

    embed = functools.partial(model._prepare_tokens, key=key, mask=None, inference=False)
    x = jax.vmap(lambda image: embed(image)[0])(images)
    parts = [(part, block) for block in model.blocks[0].blocks for part in (attention, mlp)]
    rates = jaxreg.drop_rates(len(parts), RATE, schedule="timm")
    for (part, block), own, rate in zip(
        parts, jax.random.split(key, len(parts)), rates, strict=True
    ):
        x = jaxreg.residual(own, jax.vmap(functools.partial(part, block)), x, rate=rate, **GATING)
    return jax.vmap(lambda x: model.head(jax.vmap(model.norm)(x)[0]))(x)


def sgd_step(forward: Forward, static: eqx.Module, dtype: jnp.dtype) -> Callable[..., object]:
    def loss(weights: eqx.Module, key: jax.Array, images: jax.Array) -> jax.Array:
        model = eqx.combine(jax.tree.map(lambda w: w.astype(dtype), weights), static)
        logits = forward(model, key, images.astype(dtype)).astype(jnp.float32)
        labels = jnp.arange(len(images))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(state: tuple[eqx.Module, jax.Array], images: jax.Array) -> object:
        weights, count = state
        key = jax.random.fold_in(jax.random.key(0), count)
        value, grads = jax.value_and_grad(loss)(weights, key, images)
        return (jax.tree.map(lambda w, g: w - 1e-4 * g, weights, grads), count + 1), value

    return jax.jit(step, donate_argnums=0)


def times(options: argparse.Namespace) -> dict[str, object]:
    """On a CPU a small ViT, and elsewhere ViT-B."""
    batch, shape, dtype = 128, {"size": 224, "patch": 16, "width": 768, "depth": 12}, jnp.bfloat16
    if jax.default_backend() == "cpu":
        batch, shape, dtype = 64, {"size": 32, "patch": 4, "width": 192, "depth": 6}, jnp.float32
    if options.quick:
        batch, shape = 4, {"size": 8, "patch": 4, "width": 8, "depth": 1}
    images = jax.random.normal(jax.random.key(1), (batch, 3, shape["size"], shape["size"]))

    def contender(forward: Forward, rate: float = 0.0) -> _timing.Contender:
        weights, static = eqx.partition(vit(rate, **shape), eqx.is_inexact_array)
        return _timing.stepping(sgd_step(forward, static, dtype), (weights, jnp.int32(0)), images)

    contenders = {
        OWN: contender(unchanged, RATE),
        HAND: contender(by_hand),
        FOUND: contender(found),
    }
    if jax.default_backend() == "cpu":
        with jaxreg.using_cpu_path("off"):  # What skipping alone saves.
            contenders[f"{FOUND}, no CPU rewrites"] = contender(found)
    losses = {name: [one.run()[1]] for name, one in contenders.items() if name != OWN}
    _timing.check_agreement(losses, 1e-4 if dtype == jnp.float32 else 1e-2)
    title = f"ViT {shape}, batch {batch}; targets {KEPT + 0.06:.2f}, and 1.02 to gates by hand"
    return _timing.measure(title, contenders, OWN, options.rounds, also=[HAND])


def h100(options: argparse.Namespace) -> dict[str, object]:
    sharding = NamedSharding(Mesh(_h100.absent_devices()[:1], "one"), PartitionSpec())
    shape = {"size": 224, "patch": 16, "width": 768, "depth": 2 if options.quick else 12}
    rows = {}
    for name, forward, rate in ((OWN, unchanged, RATE), (FOUND, found, 0.0)):
        model = eqx.filter_eval_shape(vit, rate, **shape)
        weights, static = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
        images = jax.ShapeDtypeStruct((128, 3, 224, 224), jnp.float32)
        inputs = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            ((weights, jnp.int32(0)), images),
        )
        executable, costs = _timing.compiled(sgd_step(forward, static, jnp.bfloat16), *inputs)
        text = executable.as_text()
        tflop = sum(op.flops for op in heavy_operations(text)) / 1e12
        rows[name] = {"tflop": tflop, "conditionals": text.count(" conditional("), **costs}
        rows[name]["ratio"] = tflop / rows[OWN]["tflop"]
    _timing.print_table(
        f"ViT-B, batch 128, compiled for {_h100.NAME}, not run; target {KEPT + 0.06:.2f}",
        ("contender", *rows[OWN]),
        ((name, *(f"{value:.4g}" for value in row.values())) for name, row in rows.items()),
    )
    return rows


def finding(options: argparse.Namespace) -> dict[str, object]:
    """The processor time of `find_residuals`, beyond the trace of an unrolled transformer."""
    rows = {}
    for depth in (1, 2) if options.quick else (12, 24, 48, 96):
        model = vit(0.0, size=8, patch=4, width=8, depth=depth)
        forward = functools.partial(unchanged, model, jax.random.key(0))
        forward, images, seconds = jax.jit(forward), jnp.ones((4, 3, 8, 8)), []
        jax.eval_shape(forward, images)  # From now on the trace is cached.
        for _ in range(5):
            start = time.process_time()
            assert len(find_residuals(forward, images)) == 2 * depth
            seconds.append(time.process_time() - start)
        rows[str(depth)] = float(np.median(seconds))
    cells = ((depth, f"{seconds:.2f}") for depth, seconds in rows.items())
    _timing.print_table("Finding; target 2 s at 48 layers", ("layers", "seconds"), cells)
    return rows


if __name__ == "__main__":
    _h100.allow_missing_driver()
    _timing.main("any_model", {"finding": finding, "time": times, "h100": h100})
