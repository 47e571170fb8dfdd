"""`jaxreg compare`."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
import shlex
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import tyro
from rich.console import Console

from jaxreg._core import checks
from jaxreg._core.files import read_object
from jaxreg.analysis import Comparison, compare
from jaxreg.analysis._compare import ResultFolder, slug
from jaxreg.analysis._comparison import Interval, Result
from jaxreg.cli._console import UsageError, make_console
from jaxreg.cli._train import describe_data, execute, parse_with_recipe
from jaxreg.data._reading import flag
from jaxreg.runs import _folder
from jaxreg.runs._predictors import ACCURACY, Metric
from jaxreg.runs._run import Interrupted, Run, StopRequest
from jaxreg.runs._settings import Settings

_TAKE_SEVERAL = ("--image-shape", "--features", "--ignore", "--categorical")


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
    # The seeds that an older comparison still lacks must be trained as its others were.
    begun = list(flags.out.glob("*/seed-*")) if flags.out else []
    variants = {name: _folder.as_begun(_variant(name, argv), begun) for name in _names(flags)}
    load = functools.cache(Settings.load_data)
    data = {name: load(settings.for_data()) for name, settings in variants.items()}
    # This refuses a bad variant before any other has trained.
    baseline, *others = (Run(settings, data[name]) for name, settings in variants.items())
    metric = baseline.metric
    if any(other.metric != metric for other in others):
        raise UsageError("Some variants are classification and some regression. Give one --task.")
    seeds = range(flags.settings.seed, flags.settings.seed + flags.seeds)

    def make_run(name: str, seed: int) -> Run:
        folder = flags.out and _run_folder(flags.out, name, seed)
        return Run(dataclasses.replace(variants[name], seed=seed), data[name], folder)

    # A comparison of jaxreg 0.2.0 has variants.json, and no scores yet.
    lock = flags.out and _folder.locked(flags.out, "scores", "variants.json")
    with lock or contextlib.nullcontext():
        if flags.out:
            _open(flags.out, itertools.product(variants, seeds), make_run)
        console.print(describe_data(baseline))
        comparison = compare(
            lambda name, seed: _result(console, name, make_run(name, seed)),
            list(variants),
            seeds=seeds,
            higher_is_better=metric.higher_is_better,
            metric=metric.name,
            percent=metric == ACCURACY,
            # Accuracy moves in steps of one example, so equal seeds can narrow the interval.
            resolution=1.001 / min(len(each.test) for each in data.values()) * (metric == ACCURACY),
            measures={"gap": "+.1%"},
            references=baseline.references,
            out=flags.out,
        )
    console.print(f"\n{comparison}")
    console.print(_advice(comparison, metric, _linear_gap(baseline)), soft_wrap=False)
    if flags.out:
        console.print(f"Wrote {', '.join(map(str, sorted(flags.out.glob('comparison.*'))))}")
    if flags.out and comparison.chosen:
        folder = _run_folder(flags.out, comparison.chosen, seeds[0])
        console.print(f"The chosen variant's first run, for evaluate or predict: {folder}")


def _run_folder(out: Path, name: str, seed: int) -> Path:
    return out / slug(name) / f"seed-{seed}"


def _open(out: Path, runs: Iterable[tuple[str, int]], make_run: Callable[[str, int], Run]) -> None:
    """A stored score counts only beside a run folder that has today's settings and data."""
    (out / "scores").mkdir(exist_ok=True)
    store = ResultFolder(out)
    for name, seed in runs:
        folder = _run_folder(out, name, seed)
        if (folder / "run.json").exists():
            _folder.claim(folder, make_run(name, seed).description)
        else:
            store.forget(name, seed)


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
        extra += [flag(key), *(shlex.split(value) if flag(key) in _TAKE_SEVERAL else [value])]
    return parse_with_recipe(Flags, "compare", [*argv, *extra]).settings


def _result(console: Console, name: str, run: Run) -> Result:
    stop, settings = StopRequest(), run.settings
    try:
        result = _finished(run) or execute(run, console, stop, None, lambda line: None)
    except FloatingPointError as error:
        result = {"diverged": str(error)}
    score = result.get(f"val_{run.metric.name}", math.nan)
    outcome = result.get("diverged") or f"validation {run.metric.label} {run.metric.show(score)}"
    console.print(f"{name}, seed {settings.seed}: {outcome}")
    if stop.agree():  # The run diverged before it could act on the signal.
        raise Interrupted(f"Stopped after {name}, seed {settings.seed}.", stop.agreed)
    return result


def _finished(run: Run) -> Result | None:
    """The result of a run that ended with no score stored, as all did in jaxreg 0.2.0."""
    numbers = f"val_{run.metric.name}", f"test_{run.metric.name}", "gap", "seconds"
    files = [run.folder / "summary.json", run.folder / "diverged.json"] if run.folder else []
    for path in filter(Path.exists, files):
        result = read_object(path) or {}
        if "diverged" in result or all(isinstance(result.get(name), float) for name in numbers):
            return result
        warnings.warn(f"{path} is damaged. Its run is resumed.", stacklevel=1)
    return None


def overfits(gap: Interval, metric: Metric = ACCURACY, floor: float = 0.0) -> bool:
    """Whether this interval of the gap is clearly above `floor`."""
    return gap["mean"] > floor + metric.overfit_gap and gap["low"] > floor


def _linear_gap(run: Run) -> float:
    """The linear fit's gap, or 0. Later data may simply be harder, which is not overfitting."""
    if (linear := run.references.get("linear fit")) is None:
        return 0.0
    return run.metric.gap(linear[f"train_{run.metric.name}"], linear[f"val_{run.metric.name}"])


def _advice(comparison: Comparison, metric: Metric, floor: float) -> str:
    gap = comparison.variants[comparison.baseline].get("gap")
    if gap is None:
        start = "The baseline diverged. " if comparison.chosen else ""
        return f"{start}Try a lower --learning-rate."
    verdict = (
        "The baseline overfits, so dropping is worth trying"
        if overfits(gap, metric, floor)
        else "The baseline does not clearly overfit, so expect little from dropping"
    )
    size = f"{100 * gap['mean']:+.2f} ±{100 * (gap['high'] - gap['mean']):.2f}"
    linear = f" The linear fit's is {100 * floor:+.2f}." if floor else ""
    if metric == ACCURACY:
        return f"{verdict}: its gap, training less validation accuracy, is {size} points.{linear}"
    return f"{verdict}: its gap, validation less training error, is {size}% of the larger.{linear}"
