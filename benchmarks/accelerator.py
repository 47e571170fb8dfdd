"""A training step of ViT-B and of GPT-2 in each mode, against masked Flax, on a GPU or TPU.

With no such device, the steps are compiled for H100s and not run. The cases are one rate for all
layers, the timm schedule, that schedule as its rate falls over a run, and FSDP. Two more put the
whole model, unedited, through `gate_residuals`: on one device, and with FSDP.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

import jaxreg
from benchmarks import _h100, _timing
from benchmarks._accelerator_models import MODELS, Model
from benchmarks._flax_peers import REMAT, checkpointed
from jaxreg.analysis._hlo import heavy_operations
from jaxreg.analysis._skip_report import expected_bytes, expected_flops

RATE, TOP_RATE = 0.25, 0.4
RUN_STEPS = 1000
FALLING = optax.linear_schedule(0.8, 0.0, RUN_STEPS - 1)
# jaxreg saves the matmuls by default too, so memory is compared with this one.
SAME_REMAT = "masked, remat dots"
MODES = {
    "batch": {"mode": "batch"},
    "row": {"mode": "row"},
    "row, skip": {"mode": "row", "execution": "skip"},
    "subset": {"mode": "subset"},
    "fixed-depth": {"mode": "fixed-depth"},
}
TITLES = {
    "uniform": f"rate {RATE}",
    "timm": f"the timm schedule to {TOP_RATE}",
    "falling": "the timm schedule to a rate that falls from 0.8 to 0",
    "fsdp": f"FSDP, rate {RATE} or the timm schedule to {TOP_RATE}",
    "unedited": f"gate_residuals with group=2, rate {RATE}",
    "unedited-fsdp": f"gate_residuals with group=2 and FSDP, rate {RATE}",
}
UNEDITED, NO_LAYERS, FOUND = "unedited, remat dots", "no layers", "gate_residuals, "
_TOO_LARGE = "{} does not fit in memory. Try a smaller --batch."

Row = dict[str, Any]


class Way(NamedTuple):
    """`stack(key, layer, weights, x, rates=...)` runs the layers.

    A way that is one stage of a falling rate takes its `staged` rate as an argument of the step,
    and is used for a `share` of the run. With a `mode`, the stack has no gates, and the whole model
    goes through `gate_residuals`.
    """

    stack: Callable[..., jax.Array]
    rates: np.ndarray
    staged: Any = None
    share: float = 1
    mode: str | None = None


def masked(
    key: jax.Array, layer: Any, weights: Any, x: Any, *, rates: Any, policy: Any, unroll: bool
) -> jax.Array:
    """Every layer runs. The gates are those of fixed depth, so the two losses must agree."""
    scales = (jaxreg.sample_layers(key, rates) / (1 - rates)).astype(x.dtype)
    layer = checkpointed(layer, policy, prevent_cse=unroll)
    if not unroll:
        return lax.scan(lambda x, own: (layer(own[0], x, own[1]), None), x, (weights, scales))[0]
    for i in range(len(rates)):
        x = layer(jax.tree.map(lambda leaf, i=i: leaf[i], weights), x, scales[i])
    return x


def plain(key: jax.Array, layer: Any, weights: Any, x: Any, *, rates: Any) -> jax.Array:
    """A scan that knows nothing of gates."""
    layer = checkpointed(layer, REMAT[", remat dots"], prevent_cse=False)
    return lax.scan(lambda x, own: (layer(own, x, None), None), x, weights)[0]


STACKS: dict[str, Callable[..., jax.Array]] = {
    f"masked{', unrolled' * unroll}{suffix}": functools.partial(
        masked, policy=policy, unroll=unroll
    )
    for unroll in (False, True)
    for suffix, policy in REMAT.items()
} | {
    name: functools.partial(jaxreg.scan_layers, deterministic=False, **options)
    for name, options in MODES.items()
}


def ways_of(case: str, depth: int, *, is_timed: bool) -> dict[str, Way]:
    uniform, timm = np.full(depth, RATE), jaxreg.drop_rates(depth, TOP_RATE, schedule="timm")

    def at(rates: np.ndarray, *names: str, suffix: str = "") -> dict[str, Way]:
        return {name + suffix: Way(STACKS[name], rates) for name in names}

    # The other masked stacks matter as rivals in time, and the unrolled ones compile slowly.
    rivals = [name for name in STACKS if name.startswith("masked")] if is_timed else [SAME_REMAT]
    unconditional = "subset", "fixed-depth"
    if case.startswith("unedited"):
        modes = ("fixed-depth",) if case.endswith("fsdp") else (*unconditional, "batch")
        return {
            UNEDITED: Way(plain, 0 * uniform),
            NO_LAYERS: Way(lambda key, layer, weights, x, rates: x, np.ones(depth)),
            **at(uniform, *modes),
            **{FOUND + mode: Way(plain, uniform, mode=mode) for mode in modes},
        }
    if case == "uniform":
        return at(uniform, "masked", "masked, remat", *rivals, *MODES)
    if case == "timm":
        return at(timm, *rivals, *MODES)
    if case == "falling":
        return at(timm, *rivals) | _stages("subset", depth) | _stages("fixed-depth", depth)
    return at(uniform, *rivals, "batch", *unconditional) | at(timm, *unconditional, suffix=", timm")


def _stages(mode: str, depth: int) -> dict[str, Way]:
    """A way for each program that `jit` compiles over the run, with its mean rates."""
    traces: list[list[float]] = []
    # As a training step would be, it is traced only for a rate that needs another program.
    stage_of = jax.jit(lambda rate: traces.append([]) or len(traces) - 1)
    for value in np.asarray(FALLING(np.arange(RUN_STEPS))).tolist():
        stage = int(stage_of(jaxreg.staged(value)))
        traces[stage].append(value)
    return {
        f"{mode}, down to {values[-1]:.1f}": Way(
            STACKS[mode],
            jaxreg.drop_rates(depth, float(np.mean(values)), schedule="timm"),
            jaxreg.staged(values[0]),
            len(values) / RUN_STEPS,
        )
        for values in traces
    }


def sgd_step(model: Model, way: Way, shardings: Any) -> Any:
    def step(state: Any, data: Any, rate: Any) -> Any:
        weights, count = state
        key = jax.random.fold_in(jax.random.key(0), count)
        rates = way.rates if rate is None else jaxreg.drop_rates(model.depth, rate, schedule="timm")
        stack = functools.partial(way.stack, key, rates=rates)

        def loss_of(weights: Any) -> jax.Array:
            whole = functools.partial(model.loss, weights, stack=stack)
            if way.mode is None:
                return whole(data)
            options = {"rate": rates, "mode": way.mode, "group": 2, "deterministic": False}
            return jaxreg.gate_residuals(key, whole, data, **options)

        loss, grads = jax.value_and_grad(loss_of)(weights)
        return (jax.tree.map(lambda w, g: w - 1e-4 * g, weights, grads), count + 1), loss

    return jax.jit(step, donate_argnums=0, out_shardings=(shardings, None))


def _inputs(model: Model) -> Any:
    return (model.weights(), jnp.int32(0)), model.data()


def _shardings(model: Model, devices: Sequence[jax.Device]) -> Any:
    """The examples are split between the devices, and so is the last axis of every matrix."""
    state, data = jax.eval_shape(functools.partial(_inputs, model))
    if len(devices) == 1:  # With no mesh, as a user of one device has.
        return jax.tree.map(lambda _: make_single_device_sharding(devices[0]), (state, data))
    mesh = Mesh(devices, "data")

    def place(path: Any, leaf: Any) -> NamedSharding:
        is_matrix = leaf.ndim - ("layers" in jax.tree_util.keystr(path)) == 2
        axes = [*[None] * (leaf.ndim - 1), "data"] if is_matrix else []
        return NamedSharding(mesh, PartitionSpec(*axes))

    rows = NamedSharding(mesh, PartitionSpec("data"))
    return jax.tree.map_with_path(place, state), jax.tree.map(lambda _: rows, data)


def compile_steps(
    model: Model, ways: dict[str, Way], shardings: Any, *, flops_only: bool = False, jobs: int = 1
) -> dict[str, Any]:
    """Each way's executable and costs. One that a TPU's compiler cannot fit is left out."""
    shapes = jax.tree.map(
        lambda a, sharding: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding),
        jax.eval_shape(functools.partial(_inputs, model)),
        shardings,
    )

    def compile_one(name: str) -> Any:
        way = ways[name]
        start, step = time.process_time(), sgd_step(model, way, shardings[0])
        if flops_only:
            # Nearly all of the compiler's time goes to making kernels, which this stops short of.
            early_exit = {"xla_early_exit_with_layouts": True}
            return step.lower(*shapes, way.staged).compile(early_exit), {}, None
        try:
            executable, costs = _timing.compiled(step, *shapes, way.staged)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            _timing.console.print(_TOO_LARGE.format(name))
            return None
        if jobs > 1:  # Side by side, no step has a compile time of its own.
            return executable, costs | {"compile_seconds": None}, None
        return executable, costs, time.process_time() - start

    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        steps = zip(ways, pool.map(compile_one, ways), strict=True)
        return {name: step for name, step in steps if step}


def count(ways: dict[str, Way], steps: dict[str, Any]) -> dict[str, Row]:
    rows = {}
    for name, (executable, costs, cpu_seconds) in steps.items():
        text = executable.as_text()
        operations = heavy_operations(text)
        collectives = expected_bytes(operations)
        rows[name] = {
            "kept": 1 - float(ways[name].rates.mean()),
            "conditionals": text.count(" conditional("),
            "flops": expected_flops(operations),
            "temp_mb": costs.get("temp_mb"),
            "compile_cpu_seconds": cpu_seconds,
            "gathered_mb": collectives.get("all-gather", 0) / 1e6,
            "collective_mb": sum(collectives.values()) / 1e6,
            "uncounted": sorted({op.uncounted for op in operations} - {""}),
        }
    return rows


def report_programs(title: str, rows: dict[str, Row]) -> None:
    baseline = UNEDITED if UNEDITED in rows else SAME_REMAT
    base = rows.get(baseline, {})
    columns = {"flops": "FLOPs"}
    if base.get("temp_mb"):
        columns |= {"temp_mb": "temp memory"}
    if base.get("compile_cpu_seconds"):
        columns |= {"compile_cpu_seconds": "compile"}
    if base.get("gathered_mb"):
        columns |= {"gathered_mb": "gathered", "collective_mb": "collectives"}

    def cells(row: Row) -> list[str]:
        ratios = (f"{row[key] / (base.get(key) or np.nan):.3f}" for key in columns)
        return [f"{row['kept']:.3f}", str(row["conditionals"]), *ratios]

    _timing.print_table(
        f"{title}; ratios to {baseline}",
        ("contender", "kept", "conditionals", *columns.values()),
        ((name, *cells(row)) for name, row in rows.items()),
    )
    if uncounted := sorted({name for row in rows.values() for name in row["uncounted"]}):
        _timing.console.print(f"The work of {', '.join(uncounted)} is not counted.")


def report_run(ways: dict[str, Way], rows: dict[str, Row], times: Row | None) -> dict[str, Row]:
    """The means over all the steps of a run whose rate falls."""
    runs = {}
    for mode in ("subset", "fixed-depth"):
        shares = {name: way.share for name, way in ways.items() if name.startswith(mode)}
        if not shares or not {SAME_REMAT, *shares} <= set(times["contenders"] if times else rows):
            continue
        runs[mode] = run = {
            "compilations": len(shares),
            "kept": sum(share * rows[name]["kept"] for name, share in shares.items()),
            "flops": sum(share * rows[name]["flops"] for name, share in shares.items())
            / rows[SAME_REMAT]["flops"],
        }
        if times:
            ms = {name: row["ms"] for name, row in times["contenders"].items()}
            run["time"] = sum(s * ms[name] for name, s in shares.items()) / ms[times["baseline"]]
        figures = ", ".join(f"{name} {value:.3g}" for name, value in run.items())
        _timing.console.print(f"Over the run, {mode}: {figures}")
    return runs


def report_layers(rows: dict[str, Row], times: Row | None) -> dict[str, Row]:
    """The layers' part alone: a figure less that of the model with no layers, to the unedited's."""
    figures = {
        key: {name: row[key] for name, row in rows.items()} for key in ("flops", "gathered_mb")
    }
    if times:
        figures["time"] = {name: row["ms"] for name, row in times["contenders"].items()}
    shares: dict[str, Row] = {name: {} for name in rows if name not in (UNEDITED, NO_LAYERS)}
    for key, own in figures.items():
        if {NO_LAYERS, UNEDITED} <= own.keys() and own[UNEDITED] > own[NO_LAYERS]:
            for name in shares.keys() & own.keys():
                shares[name][key] = (own[name] - own[NO_LAYERS]) / (own[UNEDITED] - own[NO_LAYERS])
    for name, share in shares.items():
        listed = ", ".join(f"{key} {value:.3f}" for key, value in share.items())
        _timing.console.print(f"The layers alone, {name}: {listed}")
    return shares


def time_steps(
    title: str, ways: dict[str, Way], steps: dict[str, Any], inputs: Any, rounds: int
) -> Row:
    """All contenders train one set of weights in turn, so the devices hold a single copy."""
    state, data = inputs
    losses = {}
    for name, (executable, *_) in steps.items():
        try:
            _, loss = executable(jax.tree.map(jnp.copy, state), data, ways[name].staged)
            losses[name] = [float(loss)]
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            _timing.console.print(_TOO_LARGE.format(name))
    baseline = UNEDITED if UNEDITED in ways else "masked"
    if not any(name.startswith(baseline) for name in losses):
        raise SystemExit("No ungated step fits on this device. Pass a smaller --batch.")
    fixed = "fixed-depth", FOUND + "fixed-depth"
    same_gates = [name for name in losses if name.startswith("masked") or name in fixed]
    if same_gates:
        _timing.check_agreement({name: losses[name] for name in same_gates}, 1e-2)

    def run(name: str) -> Any:
        nonlocal state
        state, loss = steps[name][0](state, data, ways[name].staged)
        return state, loss

    contenders = {
        name: _timing.Contender(functools.partial(run, name), **steps[name][1]) for name in losses
    }
    # Independent gates keep more layers in some steps than in others, so a round has several.
    repeats = 8 if any("batch" in name or "row" in name for name in losses) else 2
    return _timing.measure(title, contenders, baseline, rounds, repeats)


def measure(
    case: str, model: Model, devices: Sequence[jax.Device], options: argparse.Namespace, label: str
) -> Row:
    """With no `options.rounds`, nothing is run."""
    title = f"{model.name}, {len(devices)} x {model.batch} examples, {TITLES[case]}; {label}"
    model = dataclasses.replace(model, batch=model.batch * len(devices))
    left_out = [mode for mode in MODES if mode not in options.modes]
    unused = [STACKS[mode] for mode in left_out]
    ways = ways_of(case, model.depth, is_timed=options.rounds > 0)
    ways = {
        name: way
        for name, way in ways.items()
        if way.stack not in unused and way.mode not in left_out
    }
    shardings = _shardings(model, devices)
    steps = compile_steps(model, ways, shardings, flops_only=options.flops_only, jobs=options.jobs)
    result: Row = {"batch": model.batch, "devices": len(devices), "programs": count(ways, steps)}
    report_programs(title, result["programs"])
    if options.rounds:
        inputs = jax.jit(functools.partial(_inputs, model), out_shardings=shardings)()
        result["times"] = time_steps(title, ways, steps, inputs, options.rounds)
    if case.startswith("unedited"):
        result["layers"] = report_layers(result["programs"], result.get("times"))
    if case == "falling":
        result["run"] = report_run(ways, result["programs"], result.get("times"))
    return result


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; default all")
    parser.add_argument("--cases", nargs="+", choices=list(TITLES), default=list(TITLES))
    parser.add_argument("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    parser.add_argument("--batch", type=int, help="examples on a device; default 128 and 16")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--jobs", type=int, default=1, help="steps to compile side by side")
    parser.add_argument("--cudnn", action="store_true", help="fused attention, on an NVIDIA GPU")
    parser.add_argument("--small", action="store_true", help="float32 models, to time on a CPU")
    parser.add_argument("--quick", action="store_true", help="tiny models, timed even on a CPU")
    parser.add_argument(
        "--flops-only", action="store_true", help="count for an H100, without making its kernels"
    )
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args(argv)
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()}; use {' or '.join(MODELS)}")
    if min(options.rounds, options.jobs) < 1 or (options.batch is not None and options.batch < 1):
        parser.error("--batch, --jobs and --rounds must be at least 1")
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = _parse(argv)
    _h100.allow_missing_driver()
    can_run = not options.flops_only and (
        options.quick or options.small or jax.default_backend() != "cpu"
    )
    options.rounds *= can_run
    devices = jax.local_devices() if can_run else _h100.absent_devices()
    label = f"run on {devices[0].device_kind}" if can_run else f"compiled for {_h100.NAME}, not run"
    versions = f"JAX {jax.__version__}, Flax {flax.__version__}"
    _timing.console.print(f"{versions}; {label}")
    results: Row = {"device": label, "versions": versions, "quick": options.quick}
    options.out.mkdir(parents=True, exist_ok=True)
    if not (options.quick or options.flops_only or options.jobs > 1):
        # The compiler's own start would otherwise count towards the baseline's compile time.
        tiny = MODELS["vit"].tiny()
        way = Way(STACKS[SAME_REMAT], np.full(tiny.depth, RATE))
        compile_steps(tiny, {SAME_REMAT: way}, _shardings(tiny, devices[:1]))
    for key in options.models or MODELS:
        model = MODELS[key].tiny() if options.quick else MODELS[key]
        model = model.small() if options.small else model
        model = dataclasses.replace(model, batch=options.batch or model.batch, cudnn=options.cudnn)
        for case in options.cases:
            if case.endswith("fsdp") and (len(devices) == 1 or model.width % len(devices)):
                _timing.console.print(f"FSDP needs several devices that divide {model.width}.")
                continue
            used = devices if case.endswith("fsdp") else devices[:1]
            result = measure(case, model, used, options, label)
            results.setdefault(key, {})[case] = result
            (options.out / "accelerator.json").write_text(json.dumps(results, indent=2) + "\n")
            _timing.console.print(f"Wrote {options.out / 'accelerator.json'}")


if __name__ == "__main__":
    main()
