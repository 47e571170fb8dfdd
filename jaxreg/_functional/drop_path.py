"""Gating a branch that is already computed."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg._functional import checks
from jaxreg._functional.checks import AxisName, Mode, Scaling
from jaxreg._functional.gates import checked_gate, draw_gate, where_kept
from jaxreg._functional.scaling import rescaled, scale_factor


def drop_path(
    key: jax.Array | None,
    y: ArrayLike,
    *,
    rate: ArrayLike,
    mode: Mode,
    deterministic: bool,
    scaling: Scaling = "inverted",
    axis_name: AxisName = None,
    gate: ArrayLike | None = None,
) -> jax.Array:
    """`gate * y` for a branch output `y`, as in timm and torchvision.

    It draws the gate that `residual` draws, but saves no work, since `y` is already computed.
    A given `gate` applies as in training, in place of the draw. The other arguments are as in
    `residual`.
    """
    checks.options(mode=mode, scaling=scaling)
    y, rate = checks.array("y", y), checks.fraction("rate", rate)
    if checks.flag("deterministic", deterministic) and gate is None:
        return rescaled(y, scale_factor(rate, scaling, True))
    gate = draw_gate(key, y, rate, mode, axis_name) if gate is None else checked_gate(gate, y)
    with jax.named_scope("jaxreg_drop_path"):
        y = rescaled(y, scale_factor(rate, scaling, False))
        return where_kept(gate, y, jnp.zeros((), y.dtype))
