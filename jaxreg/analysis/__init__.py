"""What gates do to a model, whether they help, and whether a compiled program really skips."""

from jaxreg._depth.model.table import FoundResidual, find_residuals
from jaxreg.analysis._compare import compare
from jaxreg.analysis._comparison import Comparison
from jaxreg.analysis._ensembles import (
    Estimate,
    depth_distribution,
    enumerate_gates,
    expectation,
    monte_carlo,
)
from jaxreg.analysis._ranking import Ranking, rank_residuals
from jaxreg.analysis._skip_report import SkipReport, skip_report

__all__ = [
    "Comparison",
    "Estimate",
    "FoundResidual",
    "Ranking",
    "SkipReport",
    "compare",
    "depth_distribution",
    "enumerate_gates",
    "expectation",
    "find_residuals",
    "monte_carlo",
    "rank_residuals",
    "skip_report",
]
