"""A comparison as text that fits a terminal."""

import math
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxreg.analysis._paired import Scoring

_WIDTH = 80
_GAP = "  "
Entries = Mapping[str, Mapping[str, Any]]
Interval = Mapping[str, float]


def describe(variants: Entries, references: Entries, chosen: str | None, scoring: Scoring) -> str:
    scores = scoring.val, scoring.test
    fixed = [
        {name: {"mean": each[name]} for name in scores} | {"verdict": "reference"}
        for each in references.values()
    ]
    rows = [*variants.values(), *fixed]
    show = _formatter(
        [row[name]["mean"] for row in rows for name in scores if name in row], scoring
    )

    def column(name: str, cell: Callable[[Any], str]) -> list[str]:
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
    table = _table(
        [*variants, *references], [[head, *cells] for head, cells in columns if any(cells)]
    )
    notes = _notes(variants, references, chosen, scoring, show)
    return "\n".join([*table, *(textwrap.fill(note, _WIDTH) for note in notes)])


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


def _table(names: list[str], columns: list[list[str]]) -> Iterator[str]:
    """A long name gets lines of its own, and columns that do not fit go to a further table."""
    names = ["variant", *names]
    while columns:
        room = _WIDTH
        shown: list[list[str]] = []
        while columns and (not shown or _width(columns[0]) <= room - len(names[0])):
            room -= _width(columns[0])
            shown.append(columns.pop(0))
        first = max((len(name) for name in names if len(name) <= room), default=0)
        for index, name in enumerate(names):
            if len(name) > first:
                yield from textwrap.wrap(name, _WIDTH)
            cells = "".join(column[index].rjust(_width(column)) for column in shown)
            yield ((name if len(name) <= first else "").ljust(first) + cells).rstrip()
            if index == 0:
                yield "-" * (first + len(cells))
        yield ""


def _width(column: list[str]) -> int:
    return len(_GAP) + max(map(len, column))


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
