"""`jaxreg compare`."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tyro
from rich.console import Console

from jaxreg._functional import checks
from jaxreg.cli._console import UsageError, make_console, print_table
from jaxreg.cli._plots import save_plot
from jaxreg.cli._train import execute, parse_with_recipe
from jaxreg.runs import _description, _folder
from jaxreg.runs._comparison import compare, stored_result
from jaxreg.runs._hosts import Interrupted, StopRequest
from jaxreg.runs._run import Run
from jaxreg.runs._settings import Settings, flag


@dataclasses.dataclass(frozen=True)
class Flags:
    """Train variants over paired seeds, choose on validation data, and report test results.

    The first variant is the baseline. With no --vary or --variants: constant against stochastic
    depth. Other flags are train's, and apply to every variant.
    """

    settings: tyro.conf.OmitArgPrefixes[Settings] = dataclasses.field(default_factory=Settings)
    vary: tuple[str, ...] = ()
    """Flags and their values, crossed with each other: norm=batch,none learning-rate=0.1,1"""
    variants: tuple[str, ...] = ()
    """Or each variant by itself: "rate=0" "rate=0.5 scaling=original" "rate=0 dropout=0.2" """
    seeds: int = 3
    """The number of seeds, counting up from --seed."""
    out: Path | None = None
    """A folder for the runs and the results. Repeating the command resumes the comparison."""


def main(argv: Sequence[str]) -> None:
    flags, console = parse_with_recipe(Flags, "compare", argv), make_console()
    checks.count("--seeds", flags.seeds, minimum=2)
    variants = {name: _variant(name, argv) for name in _names(flags)}
    load = functools.cache(Settings.load_data)
    data = {name: load(settings.for_data()) for name, settings in variants.items()}
    for name, settings in variants.items():
        Run(settings, data[name])  # Refuses a bad variant before any other has trained.
    seeds = range(flags.settings.seed, flags.settings.seed + flags.seeds)
    with contextlib.ExitStack() as stack:
        if flags.out:
            stack.enter_context(_folder.locked(flags.out, "variants.json"))
            _folder.write_json(
                flags.out / "variants.json", {name: _slug(name) for name in variants}
            )
        results = {
            name: [
                _result(
                    console, name, dataclasses.replace(settings, seed=seed), data[name], flags.out
                )
                for seed in seeds
            ]
            for name, settings in variants.items()
        }
        report = {"format": _folder.FORMAT, "seeds": list(seeds), **compare(results)}
        _print(console, report)
        if flags.out:
            _folder.write_json(flags.out / "comparison.json", report)
            save_plot(console, flags.out / "comparison.png", 2, functools.partial(_draw, report))


def _names(flags: Flags) -> list[str]:
    if flags.vary and flags.variants:
        raise UsageError("Give --vary or --variants, not both.")
    axes = []
    for item in flags.vary or (f"rate=0,{flags.settings.rate}",):
        name, _, values = item.partition("=")
        axes.append([f"{name}={value}" for value in values.split(",")])
    names = list(flags.variants) or [" ".join(cell) for cell in itertools.product(*axes)]
    if len(names) < 2 or len(set(names)) < len(names):
        raise UsageError(f"A comparison needs two or more different variants, not {names}.")
    return names


def _variant(name: str, argv: Sequence[str]) -> Settings:
    """The settings of the whole command, with this variant's flags added at the end."""
    known = {flag(field.name) for field in dataclasses.fields(Settings)} - {"--seed"}
    extra = []
    for item in re.split(r"\s+(?=[\w-]+=)", name.strip()):
        key, _, value = item.partition("=")
        if flag(key) not in known or not value:
            raise UsageError(
                f"{item!r} is not FLAG=VALUE for a flag of jaxreg train other than seed."
            )
        extra += [flag(key), *(value.split() if flag(key) == "--image-shape" else [value])]
    return parse_with_recipe(Flags, "compare", [*argv, *extra]).settings


def _slug(name: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", name).strip("-.")[:60]
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _result(console: Console, name: str, settings: Settings, data: Any, out: Path | None) -> Any:
    folder = out and out / _slug(name) / f"seed-{settings.seed}"
    run, stop = Run(settings, data, folder), StopRequest()
    if folder and (result := stored_result(folder)):
        _description.claim(folder, run.description)
    else:
        try:
            result = execute(run, console, stop, None, lambda line: None)
        except FloatingPointError as error:
            result = {"diverged": str(error)}
            if folder:
                _folder.write_json(folder / "diverged.json", result)
    outcome = result.get("diverged") or f"validation accuracy {result['val_accuracy']:.2%}"
    console.print(f"{name}, seed {settings.seed}: {outcome}")
    if stop.agree():  # The run diverged before it could act on the signal.
        raise Interrupted(f"Stopped after {name}, seed {settings.seed}.", stop.agreed)
    return result


def _percent(value: dict[str, float] | None, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{100 * value['mean']:{sign}.2f} ±{100 * (value['high'] - value['mean']):.2f}"


def _print(console: Console, report: dict[str, Any]) -> None:
    rows = [
        (
            name,
            f"{100 * entry['val_accuracy']['mean']:.2f}" if "gap" in entry else "",
            _percent(entry.get("test_accuracy")),
            _percent(entry.get("difference"), "+"),
            f"{100 * entry['gap']['mean']:+.1f}" if "gap" in entry else "",
            f"{entry['seconds']['mean']:.0f}" if "gap" in entry else "",
            entry["verdict"],
        )
        for name, entry in report["variants"].items()
    ]
    print_table(console, ("variant", "val %", "test %", "change", "gap", "time s", "verdict"), rows)
    console.print(
        f"Intervals are 95%, over {len(report['seeds'])} paired seeds. Those of the changes in "
        "test accuracy are widened for the number of comparisons."
    )
    chosen, baseline = report["chosen"], report["variants"][report["baseline"]]
    if chosen is None:
        console.print("Every variant diverged. Try a lower --learning-rate.")
        return
    entry = report["variants"][chosen]
    against = f" Against the baseline, that is {entry['verdict']}." if "difference" in entry else ""
    console.print(
        f"Chosen on validation data: {chosen}, "
        f"with test accuracy {_percent(entry['test_accuracy'])}%.{against}"
    )
    if "gap" in baseline:
        verdict = (
            "The baseline overfits, so dropping is worth trying"
            if report["baseline_overfits"]
            else "The baseline does not clearly overfit, so expect little from dropping"
        )
        console.print(
            f"{verdict}: training less validation accuracy is {_percent(baseline['gap'], '+')}."
        )


def _draw(report: dict[str, Any], accuracy: Any, gap: Any) -> None:
    variants = report["variants"]
    for axes, measure, label in (
        (accuracy, "test_accuracy", "test accuracy (%), with 95% interval"),
        (gap, "gap", "training less validation accuracy (points)"),
    ):
        for row, entry in enumerate(variants.values()):
            if entry["diverged"]:
                axes.text(
                    0.5, row, entry["verdict"], ha="center", transform=axes.get_yaxis_transform()
                )
                continue
            value, runs = entry[measure], entry["runs"]
            half = value["high"] - value["mean"]
            axes.errorbar(100 * value["mean"], row, xerr=100 * half, fmt="o", color="C0", capsize=3)
            axes.plot([100 * run[measure] for run in runs], [row] * len(runs), "|", color="C1")
        axes.set(xlabel=label, ylim=(len(variants) - 0.5, -0.5), yticks=[])
    accuracy.set_yticks(range(len(variants)), list(variants))
