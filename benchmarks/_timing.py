"""Interleaved timing, and reports of it."""

import argparse
import dataclasses
import importlib.util
import json
import os
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax
import jax
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import jaxreg

console = Console(markup=False, highlight=False, width=140)
# PyTorch's threads spin for a while after its last call, and would slow the next contender.
_SETTLE_SECONDS = 0.01


@dataclasses.dataclass
class Contender:
    run: Callable[[], Any]
    compile_seconds: float | None = None
    temp_mb: float | None = None


def compiled(jitted: Any, *args: Any) -> tuple[Any, dict[str, Any]]:
    """The executable, and its costs as keywords for `Contender`. Tracing counts as compiling."""
    start = time.perf_counter()
    executable = jitted.lower(*args).compile()
    seconds, memory = time.perf_counter() - start, executable.memory_analysis()
    return executable, {"compile_seconds": seconds, "temp_mb": memory.temp_size_in_bytes / 1e6}


def has_kernels() -> bool:
    return jax.default_backend() == "cpu" and jaxreg.cpu_path() not in ("xla", "off")


def called(fn: Callable[..., Any], *args: Any) -> Contender:
    executable, costs = compiled(jax.jit(fn), *args)
    return Contender(lambda: executable(*args), **costs)


def stepping(step: Any, state: Any, batch: Any) -> Contender:
    """Successive steps of `step(state, batch) -> (state, metrics)`, which may donate the state."""
    executable, costs = compiled(step, state, batch)

    def run() -> Any:
        nonlocal state
        state, metrics = executable(state, batch)
        return state, metrics

    return Contender(run, **costs)


def race(contenders: dict[str, Contender], rounds: int, repeats: int = 1) -> dict[str, np.ndarray]:
    """Seconds for each call in each round. Every round has its own order.

    A contender's turn begins with a call that is not timed, since a training loop never waits for
    others. Meanwhile a virtual machine's host takes back freed memory, which is then slow to touch.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    shuffle = random.Random(0)
    for _ in range(rounds):
        for name in shuffle.sample(list(contenders), len(contenders)):
            time.sleep(_SETTLE_SECONDS)
            jax.block_until_ready(contenders[name].run())
            start = time.perf_counter()
            for _ in range(repeats):
                jax.block_until_ready(contenders[name].run())
            times[name].append((time.perf_counter() - start) / repeats)
    return {name: np.array(values) for name, values in times.items()}


def quartiles(values: Any) -> dict[str, float]:
    return dict(
        zip(("low", "median", "high"), np.percentile(values, (25, 50, 75)).tolist(), strict=True)
    )


def spread(ratio: dict[str, float]) -> str:
    return "{median:.2f} ({low:.2f}-{high:.2f})".format(**ratio)


def print_table(title: str, columns: Sequence[str], rows: Any) -> None:
    table = Table(
        *columns, title=title, title_justify="left", box=box.MARKDOWN, min_width=len(title)
    )
    for row in rows:
        table.add_row(*map(str, row))
    console.print(table)


def measure(
    title: str,
    contenders: dict[str, Contender],
    baseline: str,
    rounds: int,
    repeats: int = 1,
    also: Sequence[str] = (),
) -> dict[str, Any]:
    """Races, and reports ratios to the fastest contender whose name starts with `baseline`.

    Each contender named in `also` that is in the race gets a column of ratios too.
    """
    times = race(contenders, rounds, repeats)
    best = min((n for n in times if n.startswith(baseline)), key=lambda n: np.median(times[n]))
    others = [name for name in also if name in times]
    rows = {
        name: {
            "ms": 1e3 * float(np.median(values)),
            "ratio": quartiles(values / times[best]),
            "also": {other: quartiles(values / times[other]) for other in others},
            "compile_seconds": contenders[name].compile_seconds,
            "temp_mb": contenders[name].temp_mb,
        }
        for name, values in times.items()
    }

    def cells(row: dict[str, Any]) -> list[str]:
        costs = ("" if row[k] is None else f"{row[k]:.1f}" for k in ("compile_seconds", "temp_mb"))
        return [f"{row['ms']:.4g}", *map(spread, (row["ratio"], *row["also"].values())), *costs]

    print_table(
        f"{title}; against {best}",
        (
            "contender",
            "ms",
            "ratio (quartiles)",
            *(f"to {n}" for n in others),
            "compile s",
            "temp MB",
        ),
        ((name, *cells(row)) for name, row in rows.items()),
    )
    return {"baseline": best, "rounds": rounds, "contenders": rows}


def against(times: dict[str, np.ndarray], ours: str) -> dict[str, Any]:
    """Our time, and its ratio to each other's. PyTorch counts once, in its fastest form."""
    ratios = {}
    for name in sorted(times, key=lambda name: np.median(times[name])):
        label = "PyTorch" if name.startswith("PyTorch") else name
        if name != ours and label not in ratios:
            ratios[label] = quartiles(times[ours] / times[name])
    return {"ms": 1e3 * float(np.median(times[ours])), "ratios": dict(sorted(ratios.items()))}


def print_ratios(title: str, rows: list[dict[str, Any]]) -> None:
    """Prints results of `against`, each with its `case`, and their geometric means."""
    names = list(rows[0]["ratios"])
    medians = [[row["ratios"][name]["median"] for name in names] for row in rows]
    cells = [(r["case"], f"{r['ms']:.3g}", *map(spread, r["ratios"].values())) for r in rows]
    cells.append(("geometric mean", "", *(f"{m:.2f}" for m in np.exp(np.log(medians).mean(0)))))
    print_table(f"{title}: jaxreg's time against each other's", ("", "ms", *names), cells)


def check_agreement(results: dict[str, Any], tolerance: float) -> None:
    """Stops the benchmark unless every contender's arrays equal the first's."""
    first, *others = results
    for name in others:
        for got, want in zip(results[name], results[first], strict=True):
            error = (
                np.abs(np.asarray(got) - np.asarray(want)).max() / np.abs(np.asarray(want)).max()
            )
            if not error <= tolerance:
                raise SystemExit(f"{name} differs from {first} by {error:.2g}.")
    console.print(f"{len(results)} contenders agree within {tolerance:g}.")


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def main(name: str, sections: dict[str, Callable[[Any], Any]]) -> tuple[dict[str, Any], Path]:
    """Runs the sections that the command line names, and writes their results as JSON."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default all")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--quick", action="store_true", help="tiny models, to see that it runs")
    parser.add_argument("--torch-compile", action="store_true", help="race torch.compile too")
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"unknown section {unknown.pop()}")
    machine = (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} host cores, "
        f"JAX {jax.__version__}, Flax {flax.__version__}, CPU path {jaxreg.cpu_path()}"
    )
    console.print(machine)
    options.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"machine": machine, "quick": options.quick}
    for section in options.sections or sections:
        results[section] = sections[section](options)
        (options.out / f"{name}.json").write_text(json.dumps(results, indent=2) + "\n")
    console.print(f"Wrote {options.out / name}.json")
    return results, options.out
