"""Calling a layer that is a module, for the `LayerStack` of both Flax APIs."""

import inspect
from typing import Any

from jaxreg._functional.checks import Scaling


def takes_scale(layer: Any, scaling: Scaling) -> bool:
    """Whether `layer` is called as `layer(x, scale, ...)`. Only an unscaled one need not be."""
    names = list(inspect.signature(layer.__call__).parameters)
    if names[1:2] != ["scale"] and (scaling != "none" or "scale" in names):
        raise TypeError(
            f"{type(layer).__name__} is called with ({', '.join(names)}), but a stack passes "
            "(x, scale, ...). Add scale after x and return x + scale * branch(x), or leave it out "
            "and pass scaling='none' to drop layers without scaling, as LayerDrop does."
        )
    return "scale" in names
