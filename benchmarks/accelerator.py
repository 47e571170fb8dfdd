"""A training step of ViT-B and of GPT-2 in each mode, against masked Flax, on a GPU or TPU.

With no such device, the steps are compiled for an H100 and not run.
"""

import argparse
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxreg
from benchmarks import _h100, _timing
from benchmarks._accelerator_models import MODELS, Model
from benchmarks._flax_peers import REMAT, checkpointed
from jaxreg.analysis._flops import heavy_operations

RATE = 0.25
# jaxreg saves the matmuls by default too, so memory is compared with this one.
SAME_REMAT = "masked, remat dots"
MODES = {
    "batch": {"mode": "batch"},
    "row": {"mode": "row"},
    "row, skip": {"mode": "row", "execution": "skip"},
    "subset": {"mode": "subset"},
    "fixed-depth": {"mode": "fixed-depth"},
}

Stack = Callable[..., jax.Array]  # stack(key, layer, weights, x)


def masked(key: Any, layer: Any, weights: Any, x: Any, *, policy: Any, unroll: bool) -> jax.Array:
    """Every layer runs. The gates are those of fixed depth, so the two losses must agree."""
    depth = len(jax.tree.leaves(weights)[0])
    scales = (jaxreg.sample_layers(key, np.full(depth, RATE)) / (1 - RATE)).astype(x.dtype)
    layer = checkpointed(layer, policy, prevent_cse=unroll)
    if not unroll:
        return lax.scan(lambda x, own: (layer(own[0], x, own[1]), None), x, (weights, scales))[0]
    for i in range(depth):
        x = layer(jax.tree.map(lambda leaf, i=i: leaf[i], weights), x, scales[i])
    return x


def stacks(*, unrolled: bool) -> dict[str, Stack]:
    ways = {
        f"masked{', unrolled' * unroll}{suffix}": functools.partial(
            masked, policy=policy, unroll=unroll
        )
        for unroll in sorted({False, unrolled})
        for suffix, policy in REMAT.items()
    }
    gated = functools.partial(jaxreg.scan_layers, rates=RATE, deterministic=False)
    return ways | {name: functools.partial(gated, **options) for name, options in MODES.items()}


def sgd_step(model: Model, stack: Stack) -> Any:
    def step(state: Any, data: Any) -> Any:
        weights, count = state
        own = functools.partial(stack, jax.random.fold_in(jax.random.key(0), count))
        loss, grads = jax.value_and_grad(model.loss)(weights, data, own)
        return (jax.tree.map(lambda w, g: w - 1e-4 * g, weights, grads), count + 1), loss

    return jax.jit(step, donate_argnums=0)


def _inputs(model: Model) -> Any:
    return (model.weights(), jnp.int32(0)), model.data()


def compile_steps(model: Model, ways: dict[str, Stack], device: Any) -> dict[str, Any]:
    """Each way's executable and costs. One that a TPU's compiler cannot fit is left out."""
    sharding = NamedSharding(Mesh([device], "one"), PartitionSpec())
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding),
        jax.eval_shape(functools.partial(_inputs, model)),
    )
    steps = {}
    for name, stack in ways.items():
        try:
            steps[name] = _timing.compiled(sgd_step(model, stack), *shapes)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            _timing.console.print(f"{name} does not fit in memory. Try a smaller --batch.")
    return steps


def report_programs(title: str, steps: dict[str, Any]) -> dict[str, Any]:
    rows = {}
    for name, (executable, costs) in steps.items():
        text = executable.as_text()
        operations = heavy_operations(text)
        rows[name] = {
            "conditionals": text.count(" conditional("),
            "flops": sum(op.flops for op in operations),
            "skippable_flops": sum(op.flops for op in operations if op.is_conditional),
            "uncounted": sorted({op.uncounted for op in operations} - {""}),
            "temp_mb": costs["temp_mb"],
        }
    base = rows.get(SAME_REMAT, {"flops": np.nan, "temp_mb": np.nan})
    _timing.print_table(
        f"{title}; ratios to {SAME_REMAT}",
        ("contender", "conditionals", "TFLOP", "ratio", "skippable", "temp MB", "ratio"),
        (
            (
                name,
                row["conditionals"],
                f"{row['flops'] / 1e12:.3g}",
                f"{row['flops'] / base['flops']:.2f}",
                f"{row['skippable_flops'] / row['flops']:.0%}",
                f"{row['temp_mb']:,.0f}",
                f"{row['temp_mb'] / base['temp_mb']:.3f}",
            )
            for name, row in rows.items()
        ),
    )
    if uncounted := sorted({name for row in rows.values() for name in row["uncounted"]}):
        _timing.console.print(f"The work of {', '.join(uncounted)} is not counted.")
    return rows


def time_steps(title: str, model: Model, steps: dict[str, Any], rounds: int) -> dict[str, Any]:
    """All contenders train one set of weights in turn, so the device holds a single copy."""
    device = jax.local_devices()[0]
    state, data = jax.device_put(jax.jit(functools.partial(_inputs, model))(), device)
    losses = {}
    for name, (executable, _) in steps.items():
        try:
            losses[name] = [float(executable(jax.tree.map(jnp.copy, state), data)[1])]
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            _timing.console.print(f"{name} does not fit in memory. Try a smaller --batch.")
    if not any(name.startswith("masked") for name in losses):
        raise SystemExit("No masked step fits on this device. Pass a smaller --batch.")
    same_gates = ("masked", "fixed-depth")
    _timing.check_agreement({k: v for k, v in losses.items() if k.startswith(same_gates)}, 1e-2)

    def run(executable: Any) -> Any:
        nonlocal state
        state, loss = executable(state, data)
        return state, loss

    contenders = {
        name: _timing.Contender(functools.partial(run, steps[name][0]), **steps[name][1])
        for name in losses
    }
    # Independent gates keep more layers in some steps than in others, so a round has several.
    return _timing.measure(title, contenders, "masked", rounds, repeats=8)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; default all")
    parser.add_argument("--batch", type=int, help="examples in a step; default 128 and 16")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--quick", action="store_true", help="tiny models, timed even on a CPU")
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args(argv)
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()}; use {' or '.join(MODELS)}")
    if options.rounds < 1 or (options.batch is not None and options.batch < 1):
        parser.error("--batch and --rounds must be at least 1")
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = _parse(argv)
    _h100.allow_missing_driver()
    can_run = options.quick or jax.default_backend() != "cpu"
    device = jax.local_devices()[0] if can_run else _h100.absent_device()
    label = f"run on {device.device_kind}" if can_run else f"compiled for {_h100.NAME}, not run"
    versions = f"JAX {jax.__version__}, Flax {flax.__version__}"
    _timing.console.print(f"{versions}; {label}")
    results: dict[str, Any] = {"device": label, "versions": versions, "quick": options.quick}
    options.out.mkdir(parents=True, exist_ok=True)
    for key in options.models or MODELS:
        model = MODELS[key].tiny() if options.quick else MODELS[key]
        model = dataclasses.replace(model, batch=options.batch or model.batch)
        title = f"{model.name}, batch {model.batch}, rate {RATE}; {label}"
        # Unrolled stacks compile slowly, and matter only as rivals in time.
        steps = compile_steps(model, stacks(unrolled=can_run), device)
        results[key] = {"batch": model.batch, "programs": report_programs(title, steps)}
        if can_run:
            results[key]["times"] = time_steps(title, model, steps, options.rounds)
        (options.out / "accelerator.json").write_text(json.dumps(results, indent=2) + "\n")
    _timing.console.print(f"Wrote {options.out / 'accelerator.json'}")


if __name__ == "__main__":
    main()
