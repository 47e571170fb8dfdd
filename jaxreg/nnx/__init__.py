"""Flax NNX modules. The norms and `Dropout` are drop-in subclasses of Flax's."""

from jaxreg.nnx._gated import with_rate
from jaxreg.nnx._gates import DropPath, LayerDrop, Residual
from jaxreg.nnx._in_place import find_residuals, gate_residuals, layer_drop, residual
from jaxreg.nnx._norm import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from jaxreg.nnx._regularisers import DropBlock, Dropout, DropTokens, LayerScale
from jaxreg.nnx._stack import LayerStack

__all__ = [
    "BatchNorm",
    "DropBlock",
    "DropPath",
    "DropTokens",
    "Dropout",
    "GroupNorm",
    "LayerDrop",
    "LayerNorm",
    "LayerScale",
    "LayerStack",
    "RMSNorm",
    "Residual",
    "find_residuals",
    "gate_residuals",
    "layer_drop",
    "residual",
    "with_rate",
]
