"""Stochastic depth for a branch that has state, such as batch statistics."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack, overload

from jax.typing import ArrayLike

from jaxreg._functional.arms import pair
from jaxreg._functional.block import Block
from jaxreg._functional.checks import AxisName, Execution, Mode, Scaling
from jaxreg._functional.hints import (
    Aux,
    Fn,
    Host,
    Key,
    PyTree,
    ResidualKeywords,
    Shortcut,
    State,
    StatefulWithAux,
    X,
)
from jaxreg._functional.state import same_structure
from jaxreg._functional.streams import fresh
from jaxreg._xla.remat import Remat


# fmt: off
@overload
def residual_with_state(
    key: Key, branch: Fn, state: State, x: X | Host, *args: object,
    has_aux: Literal[False] = ..., **options: Unpack[ResidualKeywords],
) -> tuple[X, State]: ...
@overload
def residual_with_state(
    key: Key, branch: StatefulWithAux[Aux], state: State, x: X | Host, *args: object,
    has_aux: Literal[True], **options: Unpack[ResidualKeywords],
) -> tuple[tuple[X, Aux], State]: ...
@overload
def residual_with_state(
    key: Key, branch: Fn, state: State, x: X | Host, *args: object,
    has_aux: bool, **options: Unpack[ResidualKeywords],
) -> PyTree: ...
# fmt: on
def residual_with_state(
    key: Key,
    branch: Fn,
    state: PyTree,
    x: PyTree,
    *args: object,
    rate: ArrayLike,
    mode: Mode,
    deterministic: bool,
    scaling: Scaling = "inverted",
    shortcut: Shortcut = None,
    execution: Execution = "auto",
    has_aux: bool = False,
    in_axes: PyTree = None,
    aux_axes: PyTree = None,
    axis_name: AxisName = None,
    remat: Remat = "auto",
    gate: ArrayLike | None = None,
    kwargs: Mapping[str, object] | None = None,
) -> PyTree:
    """`shortcut(x) + gate * y`, where `y, state = branch(state, x, *args)`.

    With `b ~ Bernoulli(q)` and `q = 1 - rate`, the gate is `b/q` in training and 1 at inference.
    `scaling` gives other conventions. A dropped branch keeps its state. The branch may be traced
    several times, so it must have no Python side effects.

    Args:
      key: A PRNG key. It may be None with `deterministic` or `gate`.
      branch: `branch(state, x, *args) -> (y, state)`. It may close over parameters.
      state: A pytree of arrays. The branch returns one of the same structure and shapes.
      x: An array, or a pytree of arrays that share the gate. Row gates need the batch on the first
        axis of each.
      *args: Further arguments for the branch.
      rate: The drop probability: a number or a traced scalar.
      mode: `"batch"` for one gate, `"row"` for an independent gate for each example, or `"subset"`
        for a gate for each example with `ceil(B*q)` of the `B` rows computed.
      deterministic: True at inference. It must be static.
      scaling: `"inverted"` divides a kept branch by `q = 1 - rate` in training, `"original"`
        multiplies it by `q` at inference, and `"none"` does neither.
      shortcut: A function of `x`, or its result. The default is `x` itself.
      execution: `"skip"` does not run dropped work, and `"mask"` runs and discards it. `"auto"`
        masks in row mode, where skipping changes what a BatchNorm sees, and otherwise skips.
      has_aux: Whether the branch returns `((y, aux), state)`. A dropped branch's `aux` is zeros.
      in_axes: As in `vmap`, the batch axis of each of `args`, or None; or a dict of axes by keyword
        and position, as in `{"mask": 0}`. Skipping gathers these along with `x`.
      aux_axes: The batch axis of `aux`, or of each of its parts, or None. Under row gates, these
        come back at full size with zeros in dropped rows.
      axis_name: The mesh axis that splits the batch, under `shard_map` or an Auto mesh.
      remat: What the backward pass keeps: everything (False), only the inputs (True), matmul and
        convolution outputs (`"dots"`), or by a `jax.checkpoint` policy. `"auto"` suits the mode.
      gate: Booleans to apply as in training, in place of the draw: one, or one for each row.
      kwargs: Keyword arguments for the branch.

    Returns:
      `(sum, state)`, or `((sum, aux), state)` with `has_aux`.

    Example:
      >>> import jaxreg
      >>> y, calls = jaxreg.residual_with_state(
      ...     None, lambda calls, x: (2.0, calls + 1), 0, 10.0,
      ...     rate=0.2, mode="batch", deterministic=False, gate=False)
      >>> float(y), int(calls)
      (10.0, 0)

    References:
      Huang et al., 2016. Deep Networks with Stochastic Depth. https://arxiv.org/abs/1603.09382
    """

    def call(x: PyTree, /, *args: Any, **kwargs: Any) -> tuple[PyTree, PyTree]:
        y, new = pair(branch(fresh(state), x, *args, **kwargs), "The branch", "(y, state)")
        return y, same_structure(new, state, "The branch")

    block = Block(
        rate=rate,
        mode=mode,
        deterministic=deterministic,
        scaling=scaling,
        shortcut=shortcut,
        execution=execution,
        has_aux=has_aux,
        in_axes=in_axes,
        aux_axes=aux_axes,
        axis_name=axis_name,
        remat=remat,
    )
    return block(key, call, state, x, args, gate, kwargs)
