"""`jaxreg explain`."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console

import jaxreg
from jaxreg import Scaling, Schedule, StackMode
from jaxreg._core import checks
from jaxreg._depth.gate import rows as row_skipping
from jaxreg._depth.gate.draws import mean_depth
from jaxreg._depth.stack.scans import rows_computed
from jaxreg.analysis import depth_distribution, enumerate_gates
from jaxreg.analysis._skip_report import short_stack, too_few_rows
from jaxreg.cli._console import UsageError, make_console, parse, print_table, save_plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SCALINGS: tuple[Scaling, ...] = ("original", "inverted")
_MAX_BRANCHES, _MAX_BRANCHES_AT_FIXED_DEPTH = 12, 8
_SHOWN_PATTERNS = 32
_SHOWN_PROBABILITY = 5e-4


@dataclasses.dataclass(frozen=True)
class Flags:
    """Show what a schedule of drop rates does.

    For a worked example, try: --rates 0.2 0.5 --start 10 --branches 2 4 --threshold 14
    """

    depth: int | None = None
    """The number of gated blocks. If None, one for each branch, or else ResNet-110's 54."""
    rate: float | None = None
    """The drop probability that the schedule rises towards. If None, 0.5."""
    schedule: Schedule | None = None
    """If None, huang."""
    rates: tuple[float, ...] = ()
    """The drop rate of each block, in place of the three flags above."""
    mode: StackMode = "batch"
    """In every mode but fixed-depth, the gates that one example meets are independent."""
    batch_size: int | None = None
    """The examples in a step, or in a micro-batch. With it, the work of each mode is forecast."""
    devices: int = 1
    """The number of devices that split that batch."""
    branches: tuple[float, ...] = ()
    """A constant for each block to add, for up to 12 blocks, or 8 at fixed depth. Every output is
    then enumerated."""
    start: float = 0.0
    """The input of that chain."""
    threshold: float | None = None
    """Also read the output y through max(0, y - threshold)."""
    plot: Path | None = None
    """Write a figure to this file."""


def main(argv: Sequence[str]) -> None:
    flags, console = parse(Flags, "explain", argv), make_console()
    rates = _rates(flags)
    rows = _rows_on_a_shard(flags)
    distribution = depth_distribution(rates, mode=flags.mode)
    blocks = ((i + 1, f"{rate:.3f}", f"{1 - rate:.3f}") for i, rate in enumerate(rates))
    print_table(console, ("block", "drop rate", "survival"), blocks)
    likely = ((n, f"{p:.4f}") for n, p in enumerate(distribution) if p >= _SHOWN_PROBABILITY)
    print_table(console, ("active blocks", "probability"), likely)
    console.print(
        f"Expected active blocks: {(1 - rates).sum():.6g} of {len(rates)}. "
        + _saving(rates, flags.mode, rows)
    )
    if rows:
        _print_forecast(console, rates, rows, flags.devices)
    chain = _enumerate(flags, rates) if flags.branches else None
    if chain:
        _print_chain(console, chain)
    if flags.plot:
        draw = functools.partial(_draw, rates, distribution, chain)
        panels = 2 + bool(flags.branches) + (flags.threshold is not None)
        save_plot(console, flags.plot, panels, draw)


def _saving(rates: np.ndarray, mode: StackMode, rows: int | None) -> str:
    if mode == "row":
        return "Row gates are masked by default, which saves no work."
    if mode != "fixed-depth":
        saving = rates.mean()
        if mode == "subset" and rows:
            saving = 1 - rows_computed(rates.tolist(), rows).mean() / rows
        return f"Expected saving: {saving:.1%} of the branches' work, if they cost the same."
    steps = math.ceil(mean := mean_depth(rates))
    spare = f" In {steps - mean:.1%} of draws the last is masked." if steps > mean else ""
    return (
        f"The scan always runs {steps}, which saves {1 - steps / len(rates):.1%} of the blocks' "
        f"work and activations.{spare}"
    )


def _print_forecast(console: Console, rates: np.ndarray, rows: int, devices: int) -> None:
    """What `skip_report` would find for a training step of a stack of equal layers."""
    rate, depth, steps = rates.mean(), len(rates), math.ceil(mean_depth(rates))
    subset = rows_computed(rates.tolist(), rows).mean()
    sizes = np.array(row_skipping.capacities(rows, rates.tolist(), recomputed=True))
    odds = row_skipping.fit_odds(sizes.tolist(), rates.tolist(), devices)[1:]
    skipping = odds @ np.where(sizes < rows, sizes * row_skipping.RECOMPUTED, sizes)
    work = {
        "batch": 1 - rate,
        "row": 1,
        "row, execution skip": skipping / rows,
        "subset": subset / rows,
        "fixed-depth": steps / depth,
    }
    lines = ((mode, f"{w:.3f}", "no saving" if w >= 0.995 else "") for mode, w in work.items())
    print_table(console, ("mode", "expected work", ""), lines)
    console.print(
        f"That is a training step's work in the gated layers, against the same layers with nothing "
        f"dropped, at {rows} rows on each device."
    )
    if devices > 1:
        console.print(
            "With FSDP, fixed depth cuts the bytes gathered by as much as the work, and batch "
            "gates can. Row and subset gates gather every layer."
        )
    for reason in (*too_few_rows(rate, rows, subset), *short_stack(rate, depth, steps)):
        console.print(reason)


def _rows_on_a_shard(flags: Flags) -> int | None:
    if flags.batch_size is None:
        if flags.devices != 1 or flags.mode == "subset":
            raise UsageError("--devices and --mode subset depend on the batch. Give --batch-size.")
        return None
    devices = checks.count("--devices", flags.devices)
    rows, left = divmod(checks.count("--batch-size", flags.batch_size), devices)
    if left:
        raise UsageError(f"--devices {devices} does not divide --batch-size {flags.batch_size}.")
    return rows


def _rates(flags: Flags) -> np.ndarray:
    if not flags.rates:
        depth = (len(flags.branches) or 54) if flags.depth is None else flags.depth
        rate = checks.fraction("--rate", 0.5 if flags.rate is None else flags.rate)
        schedule = flags.schedule or "huang"
        rates = jaxreg.drop_rates(checks.count("--depth", depth), rate, schedule=schedule)
    elif (flags.depth, flags.rate, flags.schedule) == (None, None, None):
        rates = np.array([checks.fraction("--rates", rate) for rate in flags.rates])
    else:
        raise UsageError("--rates replaces --depth, --rate and --schedule. Give one or the other.")
    most = _MAX_BRANCHES_AT_FIXED_DEPTH if flags.mode == "fixed-depth" else _MAX_BRANCHES
    if flags.branches and not len(flags.branches) == len(rates) <= most:
        raise UsageError(
            f"--branches has {len(flags.branches)} values for {len(rates)} blocks. "
            f"Give one for each, for up to {most} blocks."
        )
    if not flags.branches and (flags.start or flags.threshold is not None):
        raise UsageError("--start and --threshold describe a chain. Give --branches too.")
    if not all(map(math.isfinite, (*flags.branches, flags.start, flags.threshold or 0))):
        raise UsageError("--branches, --start and --threshold must be finite.")
    return np.asarray(rates)


@dataclasses.dataclass(frozen=True)
class _Chain:
    gates: np.ndarray
    probabilities: np.ndarray
    # For each scaling, the output of every pattern and then that of inference.
    outputs: dict[str, np.ndarray]
    threshold: float | None

    @property
    def readouts(self) -> dict[str, np.ndarray]:
        if self.threshold is None:
            return {}
        return {name: np.maximum(0, y - self.threshold) for name, y in self.outputs.items()}


def _enumerate(flags: Flags, rates: np.ndarray) -> _Chain:
    gates, probabilities = enumerate_gates(rates, mode=flags.mode)
    if flags.mode == "fixed-depth":
        gates, probabilities = gates[probabilities > 0], probabilities[probabilities > 0]
    outputs = {}
    with jax.enable_x64():
        for scaling in _SCALINGS:
            # Each pattern is one row of a batch.
            patterns, inference = jnp.full(len(gates), flags.start), jnp.full(1, flags.start)
            for gate, rate, value in zip(gates.T, rates, flags.branches, strict=True):
                branch = functools.partial(jnp.full_like, fill_value=value)
                patterns = jaxreg.gated_residual(gate, branch, patterns, rate=rate, scaling=scaling)
                inference = jaxreg.residual(
                    None,
                    branch,
                    inference,
                    rate=rate,
                    mode="batch",
                    deterministic=True,
                    scaling=scaling,
                )
            outputs[str(scaling)] = np.concatenate([patterns, inference])
    return _Chain(gates, probabilities, outputs, flags.threshold)


def _print_chain(console: Console, chain: _Chain) -> None:
    columns = chain.outputs | {f"readout, {name}": y for name, y in chain.readouts.items()}
    values, weights = np.array(list(columns.values())).T, chain.probabilities
    shown = np.sort(np.argsort(-weights, kind="stable")[:_SHOWN_PATTERNS])
    rows = [
        (" ".join(str(int(g)) for g in chain.gates[i]), f"{weights[i]:.4g}", values[i])
        for i in shown
    ]
    rows += [("mean", "", weights @ values[:-1]), ("inference", "", values[-1])]
    formatted = ((name, p, *(f"{round(v, 10):.6g}" for v in row)) for name, p, row in rows)
    print_table(console, ("gates", "probability", *columns), formatted)
    if len(shown) < len(weights):
        console.print(
            f"These are the likeliest {len(shown)} patterns; the mean covers all {len(weights)}."
        )
    if chain.readouts:
        console.print(
            f"The readout is max(0, y - {chain.threshold:g}). Matching the mean is not ensembling."
        )


def _draw(
    rates: np.ndarray, distribution: np.ndarray, chain: _Chain | None, *panels: "Axes"
) -> None:
    panels[0].bar(np.arange(len(rates)) + 1, 1 - rates)
    panels[0].set(xlabel="block", ylabel="survival probability", ylim=(0, 1))
    panels[1].bar(np.arange(len(distribution)), distribution)
    panels[1].set(xlabel="active blocks", ylabel="probability")
    for axes in panels[:2]:
        axes.locator_params(axis="x", integer=True)
    if chain:
        for (name, y), colour in zip(chain.outputs.items(), ("C0", "C1"), strict=True):
            distinct, which = np.unique(y[:-1].round(10), return_inverse=True)
            mass = np.bincount(which, chain.probabilities)
            panels[2].vlines(distinct, 0, mass, colour, alpha=0.6)
            panels[2].plot(distinct, mass, "o", color=colour, alpha=0.6, label=name)
            panels[2].axvline(y[-1], color=colour, linestyle=":", label=f"inference, {y[-1]:.4g}")
        panels[2].set(
            xlabel="output", ylabel="probability", ylim=(0, 1.45 * panels[2].get_ylim()[1])
        )
        panels[2].legend(ncols=2, fontsize="small", loc="upper center")
    if chain and chain.readouts:
        _draw_readouts(chain, panels[3])


def _draw_readouts(chain: _Chain, axes: "Axes") -> None:
    values, places = np.array(list(chain.readouts.values())), np.arange(len(chain.readouts))
    means = values[:, :-1] @ chain.probabilities
    for bars in (
        axes.bar(places - 0.2, means, 0.4, color="C2", label="mean over gates"),
        axes.bar(places + 0.2, values[:, -1], 0.4, color="C7", label="inference"),
    ):
        axes.bar_label(bars, fmt="%.4g")
    axes.set_xticks(places, list(chain.readouts))
    axes.set(xlabel="scaling", ylabel=f"max(0, output - {chain.threshold:g})")
    axes.margins(y=0.15)
    axes.legend(fontsize="small")
