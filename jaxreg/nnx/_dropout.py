"""Flax's dropout, with a faster mask."""

from typing import Any

import jax
from flax import nnx
from jax.typing import ArrayLike

from jaxreg._functional import checks
from jaxreg._functional.checks import AxisName, Scaling
from jaxreg._functional.dropout import dropout, is_identity, needs_key
from jaxreg.nnx._arguments import Rngs, extends, next_key, resolve_flag


class Dropout(nnx.Dropout):
    """`flax.nnx.Dropout` with its masks, plus `scaling`, `axis_name` and a call-time `rate`."""

    @extends(nnx.Dropout)
    def __init__(
        self, *args: Any, scaling: Scaling = "inverted", axis_name: AxisName = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        checks.fraction("rate", self.rate)
        checks.options(scaling=scaling)
        self.scaling = scaling
        self.axis_name = axis_name

    def __call__(
        self,
        inputs: Any,
        *,
        deterministic: bool | None = None,
        rngs: Rngs = None,
        rate: ArrayLike | None = None,
    ) -> jax.Array:
        deterministic = resolve_flag(self, "deterministic", deterministic)
        rate = self.rate if rate is None else rate
        checked = checks.fraction("rate", rate)
        if not hasattr(inputs, "dtype") and is_identity(checked, self.scaling, deterministic):
            return inputs
        return dropout(
            next_key(self, rngs) if needs_key(checked, deterministic) else None,
            inputs,
            rate=rate,
            deterministic=deterministic,
            scaling=self.scaling,
            broadcast_dims=self.broadcast_dims,
            axis_name=self.axis_name,
        )
