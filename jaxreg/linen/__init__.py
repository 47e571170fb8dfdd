"""Flax Linen modules. The norms and `Dropout` are drop-in subclasses of Flax's."""

from jaxreg.linen._gates import DropPath, LayerDrop, Residual
from jaxreg.linen._in_place import find_residuals, gate_residuals, layer_drop, residual
from jaxreg.linen._norm import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from jaxreg.linen._regularisers import DropBlock, Dropout, DropTokens, LayerScale
from jaxreg.linen._stack import LayerStack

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
]
