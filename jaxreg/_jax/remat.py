"""What the backward pass of a gated branch keeps.

Under `grad`, every arm of a conditional writes zeros for all that the other arms save
(jax-ml/jax#8239). Checkpointing inside the arm leaves little to write.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxreg._jax import effects
from jaxreg._jax import jaxpr as ops
from jaxreg._jax.regions import as_region, suits_region
from jaxreg._jax.tracing import Traced, equations

Remat = bool | Literal["auto", "dots"] | Callable[..., Any]
_WORK = {ops.MATMUL, ops.RAGGED_MATMUL, ops.CONVOLUTION, *ops.KERNELS}


def checkpointed(arm: Traced, remat: Remat, *, prevent_cse: bool) -> Callable[..., Any]:
    """`arm`, saving everything (False), its inputs (True), its matmuls ("dots") or by a policy."""
    if remat is False or not effects.is_repeatable(arm.jaxpr):
        return arm
    policy = _real_work if remat == "dots" else remat if callable(remat) else None

    def call(*args: Any) -> Any:
        return jax.checkpoint(lambda: arm(*args), policy=policy, prevent_cse=prevent_cse)()

    return (lambda *args: as_region(lambda: call(*args))) if suits_region(arm) else call


def _real_work(primitive: Any, *avals: Any, **params: Any) -> bool:
    """JAX's `dots_saveable` would run fused attention and a layer's experts a second time."""
    names = {primitive.name}
    if primitive.name in ops.CUSTOM:  # A forward rule often calls its own function.
        bodies = core.jaxprs_in_params(params)
        names = {ops.name_of(eqn) for body in bodies for eqn in equations(body)}
    if _WORK.isdisjoint(names):
        return False
    # JAX rounds each saved value with reduce_precision, which has no complex form.
    types = (*avals, *ops.declared_results(primitive.name, params))
    return not any(jnp.issubdtype(own.dtype, jnp.complexfloating) for own in types)
