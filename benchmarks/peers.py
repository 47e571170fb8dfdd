"""Races jaxreg against Flax and, if it is installed, PyTorch."""

import functools
from typing import Any

import jax

from benchmarks import _timing
from benchmarks._break_even import break_even
from benchmarks._networks import LEARNING_RATE, Workload
from benchmarks._timing import Contender

_ROW_SKIP = {"mode": "row", "execution": "skip"}
_TRANSFORMER_GATES: dict[str, dict[str, Any]] = {
    "row mask 0.4": {"mode": "row", "rate": 0.4, "schedule": "uniform"},
    "row skip 0.4": {**_ROW_SKIP, "rate": 0.4, "schedule": "uniform"},
    "row skip, timm to 0.5": {**_ROW_SKIP, "schedule": "timm"},
    "subset 0.4": {"mode": "subset", "rate": 0.4, "schedule": "uniform"},
    "batch, huang to 0.5": {},
    **{
        f"{mode} auto 0.05": {"mode": mode, "rate": 0.05, "schedule": "uniform"}
        for mode in ("batch", "row", "subset")
    },
}


def _torch(workload: Workload, options: Any) -> dict[str, Contender]:
    """All of them have batch gates on the huang schedule to 0.5."""
    if not _timing.has_torch():
        _timing.console.print("PyTorch is not installed, and is left out.")
        return {}
    contenders = {
        f"PyTorch {style}": workload.torch(style).contender(LEARNING_RATE)
        for style in ("masked", "if")
    }
    if not options.quick:
        try:
            contenders["PyTorch compiled"] = workload.torch("compiled").contender(LEARNING_RATE)
        except RuntimeError as error:
            _timing.console.print(f"torch.compile failed, and is left out: {str(error)[:200]}")
    return contenders


def resnet(options: Any) -> dict[str, Any]:
    Workload("resnet", 14, 4).check(with_torch=_timing.has_torch())
    workload = Workload("resnet", *((8, 4) if options.quick else (110, 32)))
    contenders = workload.flax_variants() | {
        "jaxreg, mask": workload.jaxreg(execution="mask"),
        "jaxreg, huang to 0.5": workload.jaxreg(),
        # Below 1, so that the gates are drawn and not folded away.
        "jaxreg, all dropped": workload.jaxreg(rate=1 - 1e-6, schedule="uniform"),
    }
    title = f"ResNet-{workload.depth} step, batch {len(workload.batch[1])}"
    return _timing.measure(title, contenders | _torch(workload, options), "Flax", options.rounds)


def transformer(options: Any) -> dict[str, Any]:
    Workload("transformer", 2, 4).check(with_torch=_timing.has_torch())
    workload = Workload("transformer", *((2, 4) if options.quick else (12, 64)))
    contenders = workload.flax_variants(mode="row", rate=0.4, schedule="uniform")
    for name, gating in _TRANSFORMER_GATES.items():
        contenders[f"jaxreg {name}"] = workload.jaxreg(**gating)
    title = f"Transformer step, {workload.depth} layers, batch {len(workload.batch[1])}, 64 tokens"
    return _timing.measure(title, contenders | _torch(workload, options), "Flax", options.rounds)


def compile_time(options: Any) -> dict[str, Any]:
    """Row skip with a scanned rate, which compiles the most capacities, against a masked scan."""
    steps = {}
    for depth in (2,) if options.quick else (12, 120):
        workload = Workload("transformer", depth, 64)
        masked = workload.flax_step(scan=True, remat=", remat", mode="row")
        steps[f"{depth} layers, Flax masked"] = (*masked, workload.batch)
        skipping = workload.jaxreg_step(schedule="timm", **_ROW_SKIP)
        steps[f"{depth} layers, row skip"] = (*skipping, workload.batch)

    def afresh(*args: Any) -> None:
        jax.clear_caches()
        _timing.compiled(*args)

    contenders = {name: Contender(functools.partial(afresh, *args)) for name, args in steps.items()}
    return _timing.measure(
        "Tracing and compiling", contenders, next(iter(steps)), min(options.rounds, 3)
    )


if __name__ == "__main__":
    _timing.main(
        "peers",
        {
            "break-even": break_even,
            "transformer": transformer,
            "compile": compile_time,
            "resnet": resnet,
        },
    )
