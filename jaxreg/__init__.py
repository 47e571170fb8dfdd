"""Regularisation and normalisation for JAX, with stochastic depth that really skips.

This module holds the pure functions and does not import Flax. See also `jaxreg.nnx`,
`jaxreg.linen`, `jaxreg.training`, `jaxreg.analysis` and `jaxreg.models`.
"""

from jaxreg._core.checks import AxisName, Execution, Mode, Scaling, Schedule, StackMode
from jaxreg._cpu.library import cpu_path
from jaxreg._depth.gate.draws import sample_gate, sample_layers
from jaxreg._depth.gate.rates import StagedRate, drop_rates, staged
from jaxreg._depth.gate.residual import (
    drop_path,
    gated_residual,
    layer_drop,
    residual,
    residual_with_state,
)
from jaxreg._depth.model.gate_residuals import gate_residuals
from jaxreg._depth.model.pruning import prune_residuals
from jaxreg._depth.stack.scan_layers import scan_layers
from jaxreg._jax.backend import using_cpu_path
from jaxreg._jax.remat import Remat
from jaxreg._norm.norm import (
    BatchStats,
    batch_norm,
    group_norm,
    init_batch_stats,
    layer_norm,
    rms_norm,
)
from jaxreg._regularisers.dropout import dropout
from jaxreg._regularisers.mixing import cutmix, mixup
from jaxreg._regularisers.structured import drop_block, drop_tokens

__version__ = "0.4.0"

__all__ = [
    "AxisName",
    "BatchStats",
    "Execution",
    "Mode",
    "Remat",
    "Scaling",
    "Schedule",
    "StackMode",
    "StagedRate",
    "batch_norm",
    "cpu_path",
    "cutmix",
    "drop_block",
    "drop_path",
    "drop_rates",
    "drop_tokens",
    "dropout",
    "gate_residuals",
    "gated_residual",
    "group_norm",
    "init_batch_stats",
    "layer_drop",
    "layer_norm",
    "mixup",
    "prune_residuals",
    "residual",
    "residual_with_state",
    "rms_norm",
    "sample_gate",
    "sample_layers",
    "scan_layers",
    "staged",
    "using_cpu_path",
]
