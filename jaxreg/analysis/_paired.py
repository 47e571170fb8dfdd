"""The statistics of a comparison: means over seeds, and paired differences from the baseline."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxreg.analysis._results import Result

_LEVEL = 0.95


def interval(values: Sequence[float], comparisons: int = 1) -> dict[str, float]:
    """The mean and its Student-t interval, widened by Bonferroni's rule for several comparisons."""
    from scipy import stats  # It takes a second to import.

    mean = float(np.mean(values))
    if len(values) == 1:
        return {"mean": mean}
    quantile = stats.t.ppf(1 - (1 - _LEVEL) / (2 * comparisons), len(values) - 1)
    half = float(quantile * np.std(values, ddof=1) / np.sqrt(len(values)))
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

    def summarise(self, results: Mapping[str, list[Result]]) -> dict[str, dict[str, Any]]:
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

    def choose(self, variants: Mapping[str, dict[str, Any]]) -> str | None:
        means = {
            name: each[self.val]["mean"] for name, each in variants.items() if self.val in each
        }
        return (max if self.higher_is_better else min)(means, key=means.__getitem__, default=None)

    def change(
        self, runs: list[Result], against: Sequence[float] | float, comparisons: int
    ) -> dict[str, Any]:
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

    def _means(self, runs: list[Result]) -> dict[str, Any]:
        entry: dict[str, Any] = {"diverged": sum("diverged" in run for run in runs), "runs": runs}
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
