"""Regularisation and normalisation for JAX, with stochastic depth that really skips.

This module holds the pure functions and does not import Flax. See also `jaxreg.nnx`,
`jaxreg.linen`, `jaxreg.training`, `jaxreg.analysis` and `jaxreg.models`.
"""

from jaxreg._flax import closures as _closures  # noqa: F401  It guards branches if Flax is loaded.
from jaxreg._functional.checks import Execution, Mode, Scaling, Schedule
from jaxreg._functional.drop_block import drop_block
from jaxreg._functional.drop_path import drop_path
from jaxreg._functional.drop_tokens import drop_tokens
from jaxreg._functional.dropout import dropout
from jaxreg._functional.gated_residual import gated_residual
from jaxreg._functional.gates import sample_gate
from jaxreg._functional.layer_drop import layer_drop
from jaxreg._functional.mixing import cutmix, mixup
from jaxreg._functional.norm import (
    BatchStats,
    batch_norm,
    group_norm,
    init_batch_stats,
    layer_norm,
    rms_norm,
)
from jaxreg._functional.residual import residual
from jaxreg._functional.residual_with_state import residual_with_state
from jaxreg._functional.scan_layers import scan_layers
from jaxreg._functional.schedules import drop_rates
from jaxreg._functional.stack_checks import StackMode
from jaxreg._functional.stack_gates import sample_layers
from jaxreg._kernels.library import cpu_path

__version__ = "0.2.0"

__all__ = [
    "BatchStats",
    "Execution",
    "Mode",
    "Scaling",
    "Schedule",
    "StackMode",
    "batch_norm",
    "cpu_path",
    "cutmix",
    "drop_block",
    "drop_path",
    "drop_rates",
    "drop_tokens",
    "dropout",
    "gated_residual",
    "group_norm",
    "init_batch_stats",
    "layer_drop",
    "layer_norm",
    "mixup",
    "residual",
    "residual_with_state",
    "rms_norm",
    "sample_gate",
    "sample_layers",
    "scan_layers",
]
