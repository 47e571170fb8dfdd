"""What the backward pass of a gated branch keeps.

Under `grad`, every arm of a conditional writes zeros for all that the other arms save
(jax-ml/jax#8239). Checkpointing inside the arm leaves little to write.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxreg._jax import effects
from jaxreg._jax.regions import as_region, suits_region
from jaxreg._jax.tracing import Traced

Remat = bool | Literal["auto", "dots"] | Callable[..., Any]


def checkpointed(arm: Traced, remat: Remat, *, prevent_cse: bool) -> Callable[..., Any]:
    """`arm`, saving everything (False), its inputs (True), its matmuls ("dots") or by a policy."""
    if remat is False or not effects.is_repeatable(arm.jaxpr):
        return arm
    policy = _real_dots if remat == "dots" else remat if callable(remat) else None

    def call(*args: Any) -> Any:
        return jax.checkpoint(lambda: arm(*args), policy=policy, prevent_cse=prevent_cse)()

    return (lambda *args: as_region(lambda: call(*args))) if suits_region(arm) else call


def _real_dots(primitive: Any, *avals: Any, **params: Any) -> bool:
    # JAX rounds each saved value with reduce_precision, which has no complex form.
    return jax.checkpoint_policies.dots_saveable(primitive, *avals, **params) and not any(
        jnp.issubdtype(aval.dtype, jnp.complexfloating) for aval in avals
    )
