"""The results of a comparison: means over seeds, and paired differences from the baseline."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from jaxreg.runs._folder import read_json
from jaxreg.training._steps import Damaged, set_aside

_LEVEL = 0.95
_MEASURES = ("val_accuracy", "test_accuracy", "gap", "seconds")
# A smaller lead of training over validation accuracy leaves a regulariser little to win.
_OVERFIT_GAP = 0.01


def stored_result(folder: Path) -> dict[str, Any] | None:
    """What a finished run has left. A damaged result is set aside, and the run writes it again."""
    for path in filter(Path.exists, (folder / "summary.json", folder / "diverged.json")):
        try:
            match result := read_json(path):
                case {"diverged": str()}:
                    return result
                case {"examples": {"test": int()}} if all(
                    isinstance(result.get(name), float) for name in _MEASURES
                ):
                    return result
            raise Damaged(f"{path} is damaged: it lacks the run's results.")
        except Damaged as error:
            set_aside(path)
            warnings.warn(f"{error} It is kept, and the run is resumed.", stacklevel=1)
    return None


def interval(values: Sequence[float], comparisons: int = 1) -> dict[str, float]:
    """The mean and its Student-t interval, widened by Bonferroni's rule for several comparisons."""
    quantile = stats.t.ppf(1 - (1 - _LEVEL) / (2 * comparisons), len(values) - 1)
    mean, half = float(np.mean(values)), float(quantile * stats.sem(values))
    return {"mean": mean, "low": mean - half, "high": mean + half}


def compare(results: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """`results` has each variant's summaries in seed order, with the baseline first."""
    baseline = next(iter(results))
    variants: dict[str, dict[str, Any]] = {}
    for name, runs in results.items():
        variants[name] = entry = {"diverged": sum("diverged" in run for run in runs), "runs": runs}
        # A mean over the seeds that happened to survive would flatter the variant.
        if entry["diverged"]:
            entry["verdict"] = f"diverged in {entry['diverged']} of {len(runs)}"
            continue
        entry |= {measure: interval([run[measure] for run in runs]) for measure in _MEASURES}
        if name == baseline or variants[baseline]["diverged"]:
            entry["verdict"] = "baseline" if name == baseline else "no baseline"
            continue
        pairs = zip(runs, results[baseline], strict=True)
        changes = [run["test_accuracy"] - base["test_accuracy"] for run, base in pairs]
        entry["difference"] = change = interval(changes, len(results) - 1)
        # Accuracy moves in steps of one example, so equal seeds can make the interval too narrow.
        step = 1.001 / runs[0]["examples"]["test"]
        is_noise = change["low"] <= 0 <= change["high"] or abs(change["mean"]) <= step
        entry["verdict"] = (
            "within noise" if is_noise else "better" if change["mean"] > 0 else "worse"
        )
    finished = [name for name, entry in variants.items() if not entry["diverged"]]
    gap = variants[baseline].get("gap")
    return {
        "baseline": baseline,
        "chosen": max(finished, key=lambda n: variants[n]["val_accuracy"]["mean"], default=None),
        "baseline_overfits": gap and gap["mean"] > _OVERFIT_GAP and gap["low"] > 0,
        "variants": variants,
    }
