"""Gating a branch that is already computed."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg._functional import checks, streams
from jaxreg._functional.checks import AxisName, Mode, Scaling
from jaxreg._functional.gates import checked_gate, draw_gate, where_kept
from jaxreg._functional.scaling import rescaled, scale_factor
from jaxreg._functional.streams import Stream


def drop_path(
    key: jax.Array | None,
    y: Stream,
    *,
    rate: ArrayLike,
    mode: Mode,
    deterministic: bool,
    scaling: Scaling = "inverted",
    axis_name: AxisName = None,
    gate: ArrayLike | None = None,
) -> Stream:
    """`gate * y` for a branch output `y`, as in timm and torchvision.

    It draws the gate that `residual` draws, but saves no work, since `y` is already computed.
    A given `gate` applies as in training, in place of the draw. The leaves of a pytree share
    the gate, and its integer and Boolean leaves are left alone. The other arguments are as in
    `residual`.
    """
    checks.options(mode=mode, scaling=scaling)
    y, rate = streams.checked("y", y), checks.fraction("rate", rate)
    training = not checks.flag("deterministic", deterministic) or gate is not None
    factor = scale_factor(rate, scaling, not training)
    if training:
        gate = draw_gate(key, y, rate, mode, axis_name) if gate is None else checked_gate(gate, y)

    def gated(leaf: jax.Array) -> jax.Array:
        if streams.is_discrete(leaf, y):
            return leaf
        if not training:
            return rescaled(leaf, factor)
        with jax.named_scope("jaxreg_drop_path"):
            leaf = rescaled(leaf, factor)
            return where_kept(gate, leaf, jnp.zeros((), leaf.dtype))

    return jax.tree.map(gated, y)
