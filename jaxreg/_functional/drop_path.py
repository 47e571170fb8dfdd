"""Gating a branch that is already computed."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg._functional import checks, streams
from jaxreg._functional.checks import AxisName, Mode, Scaling
from jaxreg._functional.gates import checked_gate, draw_gate, where_kept
from jaxreg._functional.hints import Host, Key, X
from jaxreg._functional.scaling import rescaled, scale_factor


def drop_path(
    key: Key,
    y: X | Host,
    *,
    rate: ArrayLike,
    mode: Mode,
    deterministic: bool,
    scaling: Scaling = "inverted",
    axis_name: AxisName = None,
    gate: ArrayLike | None = None,
) -> X:
    """`gate * y` for a branch output `y`, as in timm and torchvision.

    With `b ~ Bernoulli(q)` and `q = 1 - rate`, the gate is `b/q` in training and 1 at inference.
    `scaling` gives other conventions. It draws the gate that `residual` draws, but saves no work,
    since `y` is already computed.

    Args:
      key: A PRNG key. It may be None with `deterministic` or `gate`.
      y: An array, or a pytree of arrays that share the gate. Row gates need the batch on the first
        axis of each. The integer and Boolean leaves of a pytree are left alone.
      rate: The drop probability: a number or a traced scalar.
      mode: `"batch"` for one gate, `"row"` for an independent gate for each example, or `"subset"`
        to keep the floor or the ceiling of `B*q` of the `B` rows.
      deterministic: True at inference. It must be static.
      scaling: `"inverted"` divides a kept branch by `q = 1 - rate` in training, `"original"`
        multiplies it by `q` at inference, and `"none"` does neither.
      axis_name: The mesh axis that splits the batch, under `shard_map` or an Auto mesh.
      gate: Booleans to apply as in training, in place of the draw: one, or one for each row.

    Returns:
      `y`, scaled where it is kept and zero where it is dropped.

    Example:
      >>> import jax, jaxreg
      >>> y = jaxreg.drop_path(jax.random.key(0), jax.numpy.full(4, 3.0), rate=0.25, mode="subset",
      ...                      deterministic=False)
      >>> sorted(y.tolist())
      [0.0, 4.0, 4.0, 4.0]

    References:
      Huang et al., 2016. Deep Networks with Stochastic Depth. https://arxiv.org/abs/1603.09382
    """
    checks.options(mode=mode, scaling=scaling)
    stream, rate = streams.checked("y", y), checks.fraction("rate", rate)
    training = not checks.flag("deterministic", deterministic) or gate is not None
    factor = scale_factor(rate, scaling, not training)
    if training:
        gate = (
            draw_gate(key, stream, rate, mode, axis_name)
            if gate is None
            else checked_gate(gate, stream)
        )

    def gated(leaf: jax.Array) -> jax.Array:
        if streams.is_discrete(leaf, stream):
            return leaf
        if not training:
            return rescaled(leaf, factor)
        with jax.named_scope("jaxreg_drop_path"):
            leaf = rescaled(leaf, factor)
            return where_kept(gate, leaf, jnp.zeros((), leaf.dtype))

    return jax.tree.map(gated, stream)
