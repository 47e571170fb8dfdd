"""What a comparison found: its paired statistics, its table and its figure."""

import dataclasses
import math
import os
import statistics
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# JSON objects whose keys the user's metric and measures name: one run's, and one variant's.
Result = dict[str, Any]
Entry = dict[str, Any]
Entries = Mapping[str, Entry]
Interval = Mapping[str, float]

_LEVEL = 0.95
_WIDTH = 80
_NAME_WIDTH = 18


def interval(values: Sequence[float], comparisons: int = 1) -> Interval:
    """The mean and its Student-t interval, widened by Bonferroni's rule for several comparisons."""
    from scipy.special import stdtrit  # Student's quantile. SciPy is slow to import.

    mean = statistics.fmean(values)
    if len(values) == 1:
        return {"mean": mean}
    quantile = stdtrit(len(values) - 1, 1 - (1 - _LEVEL) / (2 * comparisons))
    half = float(quantile * statistics.stdev(values) / math.sqrt(len(values)))
    return {"mean": mean, "low": mean - half, "high": mean + half}


@dataclasses.dataclass(frozen=True)
class Scoring:
    """What is measured, and how it is judged. The fields are arguments of `compare`."""

    metric: str
    higher_is_better: bool
    percent: bool
    resolution: float
    measures: Mapping[str, str]

    def __post_init__(self) -> None:
        if not self.resolution >= 0:
            raise ValueError(f"resolution={self.resolution!r} is negative. Use 0 or more.")
        try:
            for spec in self.measures.values():
                format(1.0, spec)
        except (AttributeError, TypeError, ValueError):
            raise ValueError(
                f"measures={self.measures!r} must give each name the format of a float, "
                "as in {'gap': '.3f'}."
            ) from None

    @property
    def val(self) -> str:
        return f"val_{self.metric}"

    @property
    def test(self) -> str:
        return f"test_{self.metric}"

    def complete(self, result: Result, source: str) -> Result:
        """Refuses a result that lacks a number which the comparison needs."""
        if "diverged" not in result:
            optional = [self.test] if self.test in result else []
            _check_numbers(result, [self.val, *optional, "seconds", *self.measures], source)
        return result

    def reference(self, name: str, result: Result) -> Result:
        _check_numbers(result, [self.val, self.test], f"references[{name!r}]")
        return result

    def summarise(self, results: Mapping[str, list[Result]]) -> dict[str, Entry]:
        """`results` has each variant's runs in seed order, with the baseline first."""
        variants = {name: self._means(runs) for name, runs in results.items()}
        baseline = next(iter(variants.values()))
        for entry in variants.values():
            if entry["diverged"]:
                entry["verdict"] = f"diverged in {entry['diverged']} of {len(entry['runs'])}"
            elif entry is baseline:
                entry["verdict"] = "baseline"
            elif self.test not in entry:
                entry["verdict"] = "not tested"
            elif self.test not in baseline:
                entry["verdict"] = "no baseline"
            else:
                against = [run[self.test] for run in baseline["runs"]]
                entry |= self.change(entry["runs"], against, len(variants) - 1)
        return variants

    def choose(self, variants: Entries) -> str | None:
        means = {
            name: each[self.val]["mean"] for name, each in variants.items() if self.val in each
        }
        return (max if self.higher_is_better else min)(means, key=means.__getitem__, default=None)

    def change(
        self, runs: list[Result], against: Sequence[float] | float, comparisons: int
    ) -> Entry:
        """The `difference` from other test scores, or from a single one, and its `verdict`."""
        changes = np.subtract([run[self.test] for run in runs], against)
        change = interval(changes.tolist(), comparisons)
        if len(runs) == 1:
            verdict = "one seed"
        elif change["low"] <= 0 <= change["high"] or abs(change["mean"]) <= self.resolution:
            verdict = "within noise"
        else:
            verdict = "better" if (change["mean"] > 0) == self.higher_is_better else "worse"
        return {"difference": change, "verdict": verdict}

    def _means(self, runs: list[Result]) -> Entry:
        entry: Entry = {"diverged": sum("diverged" in run for run in runs), "runs": runs}
        # A mean over the seeds that happened to survive would flatter the variant.
        if not entry["diverged"]:
            for name in (self.val, self.test, *self.measures, "seconds"):
                if all(name in run for run in runs):
                    entry[name] = interval([run[name] for run in runs])
        return entry


def _check_numbers(result: Result, names: Sequence[str], source: str) -> None:
    for name in names:
        if not isinstance(result.get(name), int | float):
            found = f"has {name}={result[name]!r}" if name in result else f"has only {list(result)}"
            raise ValueError(f"{source} {found}. Give one finite number as {name!r}.")


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. It prints as a table of at most 80 columns.

    Attributes:
      seeds: The seeds of each variant.
      baseline: The name of the first variant.
      chosen: The variant with the best mean validation score, or None if all diverged.
      variants: A dict for each name. It has the `"runs"` in seed order, the number that
        `"diverged"`, and a `"verdict"`, such as `"better"`, `"worse"` or `"within noise"`. Unless
        a run diverged, it also has an interval for each score, each measure, `"seconds"`, and the
        test score's `"difference"` from the baseline. An interval is a dict of `"mean"` and, with
        two seeds or more, `"low"` and `"high"`.
      references: The scores of each reference, with the chosen variant's `"difference"` from it
        and the `"verdict"` on that variant.

    Example:
      >>> from jaxreg.analysis import compare
      >>> result = compare(lambda width, seed: (width, width + seed), [1, 3], higher_is_better=True)
      >>> result.variants[result.chosen]["difference"]
      {'mean': 2.0, 'low': 2.0, 'high': 2.0}
    """

    seeds: list[int]
    baseline: str
    chosen: str | None
    variants: dict[str, Entry]
    references: dict[str, Entry]
    _scoring: Scoring

    def as_dict(self) -> Entry:
        """The attributes, `metric` and `higher_is_better`, ready for `json.dumps`."""
        fields = dataclasses.asdict(self)
        scoring = fields.pop("_scoring")
        return {name: scoring[name] for name in ("metric", "higher_is_better")} | fields

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves a figure of the scores, the times and the measures. It needs matplotlib.

        Args:
          path: The file to write, such as `"comparison.png"`.
        """
        _save_plot(path, self.variants, self.references, self._scoring)

    def __repr__(self) -> str:
        return _describe(self.variants, self.references, self.chosen, self._scoring)


def summarise(
    results: Mapping[str, list[Result]],
    references: Mapping[str, Result],
    seeds: list[int],
    scoring: Scoring,
) -> Comparison:
    variants = scoring.summarise(results)
    chosen, fixed = scoring.choose(variants), dict(references)
    if chosen is not None and scoring.test in variants[chosen]:
        for name, scores in references.items():
            fixed[name] = scores | scoring.change(results[chosen], scores[scoring.test], len(fixed))
    return Comparison(seeds, next(iter(variants)), chosen, variants, fixed, scoring)


def _describe(variants: Entries, references: Entries, chosen: str | None, scoring: Scoring) -> str:
    scores = scoring.val, scoring.test
    fixed = [
        {name: {"mean": each[name]} for name in scores} | {"verdict": "reference"}
        for each in references.values()
    ]
    rows = [*variants.values(), *fixed]
    show = _formatter(
        [row[name]["mean"] for row in rows for name in scores if name in row], scoring
    )

    def column(name: str, cell: Callable[[Interval], str]) -> list[str]:
        return [cell(row[name]) if name in row else "" for row in rows]

    def means(name: str, spec: str, suffix: str = "") -> list[str]:
        return column(name, lambda value: format(value["mean"], spec) + suffix)

    unit = " %" if scoring.percent else ""
    is_long = all(row["seconds"]["mean"] >= 10 for row in rows if "seconds" in row)
    columns = [
        (f"val{unit}", column(scoring.val, lambda value: show({"mean": value["mean"]}, ""))),
        (f"test{unit}", column(scoring.test, lambda value: show(value, ""))),
        ("change", column("difference", lambda value: show(value, "+"))),
        ("time", means("seconds", ".0f" if is_long else ".1f", "s")),
        ("verdict", column("verdict", str)),
        *((name, means(name, spec)) for name, spec in scoring.measures.items()),
    ]
    # Names are the user's text, so nothing in them is markup.
    console = Console(width=_WIDTH, markup=False, emoji=False, color_system=None)
    with console.capture() as captured:
        for table in _tables([*variants, *references], [each for each in columns if any(each[1])]):
            console.print(table, "")
        console.print(*_notes(variants, references, chosen, scoring, show), sep="\n")
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _tables(names: list[str], columns: list[tuple[str, list[str]]]) -> Iterator[Table]:
    """Names wrap and numbers do not, so a column that finds no room starts a further table."""
    groups: list[list[list[str]]] = [[]]
    for head, cells in columns:
        used = sum(2 + max(map(len, column)) for column in [*groups[-1], [head, *cells]])
        if groups[-1] and used > _WIDTH - _NAME_WIDTH:
            groups.append([])
        groups[-1].append([head, *cells])
    for group in groups:
        heads, *rows = zip(*group, strict=True)
        table = Table(
            Column("variant", overflow="fold"),
            *(Column(head, justify="right", no_wrap=True) for head in heads),
            box=box.SIMPLE_HEAD,
            show_edge=False,
            padding=(0, 0, 0, 1),
            pad_edge=False,
        )
        for name, row in zip(names, rows, strict=True):
            table.add_row(name, *row)
        yield table


def _formatter(scores: list[float], scoring: Scoring) -> Callable[[Interval, str], str]:
    """The best score gets four digits, and the others as many decimals."""
    scale = 100 if scoring.percent else 1
    best = (max if scoring.higher_is_better else min)(scores, default=0)
    power = math.floor(math.log10(abs(best) or 1))
    decimals = 2 if scoring.percent else max(3 - power, 0)

    def number(value: float, sign: str) -> str:
        is_plain = decimals <= 6 and abs(value) < 1e6
        return format(scale * value, f"{sign}.{decimals}f" if is_plain else f"{sign}.4g")

    def show(value: Interval, sign: str) -> str:
        half = f" ±{number(value['high'] - value['mean'], '')}" if "high" in value else ""
        return number(value["mean"], sign) + half

    return show


def _notes(
    variants: Entries,
    references: Entries,
    chosen: str | None,
    scoring: Scoring,
    show: Callable[[Interval, str], str],
) -> Iterator[str]:
    if chosen is None:
        yield "Every variant diverged."
        return
    entry, metric = variants[chosen], scoring.metric
    method = f"{'Higher' if scoring.higher_is_better else 'Lower'} {metric} is better."
    if scoring.test not in entry:
        yield f"{method} Chosen on validation data: {chosen}."
        return
    if len(entry["runs"]) == 1:
        yield f"{method} One seed gives no interval, and so no verdict."
    else:
        yield (
            f"{method} Intervals are 95%, over {len(entry['runs'])} paired seeds. Those of the "
            f"changes in test {metric} are widened for the number of comparisons."
        )
    score = show(entry[scoring.test], "") + ("%" if scoring.percent else "")
    yield f"Chosen on validation data: {chosen}, with test {metric} {score}."
    for name, other in [("the baseline", entry), *references.items()]:
        if "high" in other.get("difference", ()):
            yield f"Against {name}, that is {other['verdict']}: {show(other['difference'], '+')}."


def _save_plot(
    path: str | os.PathLike[str], variants: Entries, references: Entries, scoring: Scoring
) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    def has(name: str) -> bool:
        return any(name in entry for entry in variants.values())

    score, split = (scoring.test, "test") if has(scoring.test) else (scoring.val, "validation")
    scale, unit = (100, " (%)") if scoring.percent else (1, "")
    direction = "higher" if scoring.higher_is_better else "lower"
    panels = {score: (scale, f"{split} {scoring.metric}{unit}, {direction} is better")}
    if has("difference"):
        panels["difference"] = scale, "change from the baseline"
    panels["seconds"] = 1, "time (s)"
    for name, spec in scoring.measures.items():
        panels[name] = (100, f"{name} (%)") if spec.endswith("%") else (1, name)
    labels = [textwrap.fill(name, 28) for name in variants]
    lines = max(2, *(label.count("\n") + 1 for label in labels))
    size = 2 + 2.8 * len(panels), 1.3 + 0.2 * lines * len(labels)
    # A dollar sign in a variant's name is text, not a formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=size, layout="constrained")
        axes = dict(zip(panels, figure.subplots(1, len(panels), sharey=True), strict=True))
        for name, (factor, label) in panels.items():
            _draw(axes[name], variants, name, factor)
            axes[name].set_xlabel(label)
        for index, (name, scores) in enumerate(references.items()):
            axes[score].axvline(scale * scores[score], color=f"C{index + 2}", ls="--", label=name)
        if references:
            figure.legend(loc="outside upper right", ncols=len(references), frameon=False)
        if "difference" in axes:
            axes["difference"].axvline(0, color="0.5", linewidth=1)
        axes["seconds"].set_xlim(0, 1.05 * axes["seconds"].get_xlim()[1])
        axes[score].set_yticks(range(len(labels)), labels)
        axes[score].set_ylim(len(labels) - 0.5, -0.5)
        figure.supxlabel("Dots are means, bars are 95% intervals, and ticks are seeds.", size=9)
        figure.savefig(path, dpi=120)


def _draw(axes: "Axes", variants: Entries, name: str, scale: float) -> None:
    axes.grid(axis="y", color="0.92")
    axes.locator_params(axis="x", nbins=5)
    for row, entry in enumerate(variants.values()):
        if entry["diverged"]:
            axes.text(0.5, row, entry["verdict"], ha="center", transform=axes.get_yaxis_transform())
        elif value := entry.get(name):
            half = value.get("high", value["mean"]) - value["mean"]
            seeds = [scale * run[name] for run in entry["runs"] if name != "difference"]
            axes.plot(seeds, [row] * len(seeds), "|", color="C1")
            axes.errorbar(scale * value["mean"], row, xerr=scale * half, fmt="oC0", capsize=3)
