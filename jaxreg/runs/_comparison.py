"""What the runs of a comparison have left in their folders, and whether they overfit."""

import warnings
from pathlib import Path
from typing import Any

from jaxreg.runs._folder import read_json
from jaxreg.training._steps import Damaged, set_aside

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


def overfits(gap: dict[str, float] | None) -> bool | None:
    """Whether this interval of the gap is clearly large. A variant that diverged has none."""
    return None if gap is None else gap["mean"] > _OVERFIT_GAP and gap["low"] > 0
