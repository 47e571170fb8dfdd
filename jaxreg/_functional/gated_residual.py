"""Stochastic depth with a gate that the caller chooses."""

from collections.abc import Mapping
from typing import Literal, Unpack, overload

from jax.typing import ArrayLike

from jaxreg._functional.arms import stateless
from jaxreg._functional.block import Block
from jaxreg._functional.checks import AxisName, Execution, Mode, Scaling
from jaxreg._functional.hints import (
    Aux,
    Fn,
    FnWithAux,
    GatedResidualKeywords,
    Host,
    PyTree,
    Shortcut,
    X,
)
from jaxreg._xla.remat import Remat


# fmt: off
@overload
def gated_residual(
    gate: ArrayLike, branch: Fn, x: X | Host, *args: object,
    has_aux: Literal[False] = ..., **options: Unpack[GatedResidualKeywords],
) -> X: ...
@overload
def gated_residual(
    gate: ArrayLike, branch: FnWithAux[Aux], x: X | Host, *args: object,
    has_aux: Literal[True], **options: Unpack[GatedResidualKeywords],
) -> tuple[X, Aux]: ...
@overload
def gated_residual(
    gate: ArrayLike, branch: Fn, x: X | Host, *args: object,
    has_aux: bool, **options: Unpack[GatedResidualKeywords],
) -> PyTree: ...
# fmt: on
def gated_residual(
    gate: ArrayLike,
    branch: Fn,
    x: PyTree,
    *args: object,
    rate: ArrayLike,
    mode: Mode = "row",
    scaling: Scaling = "inverted",
    shortcut: Shortcut = None,
    execution: Execution = "auto",
    has_aux: bool = False,
    in_axes: PyTree = None,
    aux_axes: PyTree = None,
    axis_name: AxisName = None,
    remat: Remat = "auto",
    kwargs: Mapping[str, object] | None = None,
) -> PyTree:
    """`shortcut(x) + gate / q * branch(x, *args)`, for a gate that the caller supplies.

    It is `residual` in training with nothing drawn, and `q = 1 - rate`. Use it to share a gate
    between branches, or to run a chosen sub-network. The branch may be traced several times, so it
    must have no Python side effects.

    Args:
      gate: One boolean, as in batch mode, or one for each row. True means kept.
      branch: `branch(x, *args) -> y`, where `y` has the structure of the shortcut.
      x: An array, or a pytree of arrays that share the gate. Row gates need the batch on the first
        axis of each.
      *args: Further arguments for the branch.
      rate: The drop probability, which sets the scale factor: a number or a traced scalar.
      mode: Pass `"subset"` for a gate that was drawn in subset mode, and only the subset is
        computed. Otherwise the shape of the gate decides.
      scaling: `"inverted"` divides a kept branch by `q = 1 - rate` in training, `"original"`
        multiplies it by `q` at inference, and `"none"` does neither.
      shortcut: A function of `x`, or its result. The default is `x` itself.
      execution: `"skip"` does not run dropped work, and `"mask"` runs and discards it. `"auto"`
        masks in row mode, where skipping changes what a BatchNorm sees, and otherwise skips.
      has_aux: Whether the branch returns `(y, aux)`. A dropped branch's `aux` is zeros.
      in_axes: As in `vmap`, the batch axis of each of `args`, or None; or a dict of axes by keyword
        and position, as in `{"mask": 0}`. Skipping gathers these along with `x`.
      aux_axes: The batch axis of `aux`, or of each of its parts, or None. Under row gates, these
        come back at full size with zeros in dropped rows.
      axis_name: The mesh axis that splits the batch, under `shard_map` or an Auto mesh.
      remat: What the backward pass keeps: everything (False), only the inputs (True), matmul and
        convolution outputs (`"dots"`), or by a `jax.checkpoint` policy. `"auto"` suits the mode.
      kwargs: Keyword arguments for the branch.

    Returns:
      The sum, with the shapes and dtypes of the ungated one, or `(that, aux)` with `has_aux`.

    Example:
      >>> import jaxreg
      >>> [float(jaxreg.gated_residual(b, lambda x: 2.0, 10.0, rate=0.2)) for b in (False, True)]
      [10.0, 12.5]

    References:
      Huang et al., 2016. Deep Networks with Stochastic Depth. https://arxiv.org/abs/1603.09382
    """
    if gate is None:
        raise TypeError("gate=None is not a gate. Pass booleans, or let residual draw them.")
    block = Block(
        rate=rate,
        mode=mode,
        scaling=scaling,
        shortcut=shortcut,
        execution=execution,
        has_aux=has_aux,
        in_axes=in_axes,
        aux_axes=aux_axes,
        axis_name=axis_name,
        remat=remat,
        deterministic=False,
    )
    return block(None, stateless(branch), None, x, args, gate, kwargs)[0]
