"""What the runs of a comparison have left in their folders, and whether they overfit."""

import warnings
from pathlib import Path
from typing import Any

from jaxreg.runs._folder import read_json
from jaxreg.runs._metric import ACCURACY, Metric
from jaxreg.training._steps import Damaged, set_aside


def stored_result(folder: Path, metric: Metric = ACCURACY) -> dict[str, Any] | None:
    """What a finished run has left. A damaged result is set aside, and the run writes it again."""
    measures = f"val_{metric.name}", f"test_{metric.name}", "gap", "seconds"
    for path in filter(Path.exists, (folder / "summary.json", folder / "diverged.json")):
        try:
            match result := read_json(path):
                case {"diverged": str()}:
                    return result
                case {"examples": {"test": int()}} if all(
                    isinstance(result.get(name), float) for name in measures
                ):
                    return result
            raise Damaged(f"{path} is damaged: it lacks the run's results.")
        except Damaged as error:
            set_aside(path)
            warnings.warn(f"{error} It is kept, and the run is resumed.", stacklevel=1)
    return None


def overfits(
    gap: dict[str, float] | None, metric: Metric = ACCURACY, floor: float = 0.0
) -> bool | None:
    """Whether this interval of the gap is clearly above `floor`. A diverged variant has none."""
    return None if gap is None else gap["mean"] > floor + metric.overfit_gap and gap["low"] > floor


def linear_gap(references: dict[str, dict[str, float]], metric: Metric) -> float:
    """The linear fit's gap, or 0. Later data may simply be harder, which is not overfitting."""
    if (linear := references.get("linear fit")) is None:
        return 0.0
    return metric.gap(linear[f"train_{metric.name}"], linear[f"val_{metric.name}"])
