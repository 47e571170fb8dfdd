"""Flax's dropout, with a faster mask."""

from dataclasses import field
from typing import Any

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from jaxreg._functional import checks
from jaxreg._functional.checks import AxisName, Scaling
from jaxreg._functional.dropout import dropout, is_identity, needs_key
from jaxreg.linen._arguments import resolve_flag


class Dropout(nn.Dropout):
    """`flax.linen.Dropout` with its masks, plus `scaling`, `axis_name` and a call-time `rate`."""

    scaling: Scaling = field(default="inverted", kw_only=True)
    axis_name: AxisName = field(default=None, kw_only=True)

    @nn.compact
    def __call__(
        self,
        inputs: Any,
        deterministic: bool | None = None,
        rng: jax.Array | None = None,
        *,
        rate: ArrayLike | None = None,
    ) -> jax.Array:
        deterministic = resolve_flag(self, "deterministic", deterministic)
        rate = self.rate if rate is None else rate
        checked = checks.fraction("rate", rate)
        if not hasattr(inputs, "dtype") and is_identity(checked, self.scaling, deterministic):
            return inputs
        if rng is None and needs_key(checked, deterministic):
            rng = self.make_rng(self.rng_collection)
        return dropout(
            rng,
            inputs,
            rate=rate,
            deterministic=deterministic,
            scaling=self.scaling,
            broadcast_dims=self.broadcast_dims,
            axis_name=None if self.is_initializing() else self.axis_name,
        )
