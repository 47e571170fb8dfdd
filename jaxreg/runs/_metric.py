"""The score that a run reports: accuracy for classes, and mean squared error for quantities."""

from collections.abc import Sequence
from typing import Any, NamedTuple

# The training examples that are scored in inference mode, for the train/validation gap.
GAP_EXAMPLES = 1000


class Metric(NamedTuple):
    name: str
    label: str
    higher_is_better: bool
    format: str
    # A smaller gap leaves a regulariser little to win.
    overfit_gap: float

    def gap(self, train: float, val: float) -> float:
        """The lead of training: in accuracy, or as a share of the larger error."""
        return train - val if self.higher_is_better else (val - train) / (max(val, train) or 1)

    def merit(self, score: float) -> float:
        return score if self.higher_is_better else -score

    def show(self, score: float) -> str:
        return format(score, self.format)


ACCURACY = Metric("accuracy", "accuracy", True, ".2%", 0.01)
MSE = Metric("mse", "mean squared error", False, ".5g", 0.1)


def metric_for(classes: Sequence[Any]) -> Metric:
    return ACCURACY if classes else MSE
