"""Stochastic depth: a residual connection whose branch can be skipped."""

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
    Host,
    Key,
    PyTree,
    ResidualKeywords,
    Shortcut,
    X,
)
from jaxreg._xla.remat import Remat


# fmt: off
@overload
def residual(
    key: Key, branch: Fn, x: X | Host, *args: object,
    has_aux: Literal[False] = ..., **options: Unpack[ResidualKeywords],
) -> X: ...
@overload
def residual(
    key: Key, branch: FnWithAux[Aux], x: X | Host, *args: object,
    has_aux: Literal[True], **options: Unpack[ResidualKeywords],
) -> tuple[X, Aux]: ...
@overload
def residual(
    key: Key, branch: Fn, x: X | Host, *args: object,
    has_aux: bool, **options: Unpack[ResidualKeywords],
) -> PyTree: ...
# fmt: on
def residual(
    key: Key,
    branch: Fn,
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
    """`shortcut(x) + gate * branch(x, *args)`, with a random gate that can skip the branch.

    With `b ~ Bernoulli(q)` and `q = 1 - rate`, the gate is `b/q` in training and 1 at inference.
    `scaling` gives other conventions. The branch may be traced several times, so it must have no
    Python side effects.

    Args:
      key: A PRNG key. It may be None with `deterministic` or `gate`.
      branch: `branch(x, *args) -> y`. It may close over parameters. `y` has the structure of the
        shortcut, with None for any part that it leaves alone.
      x: An array, or a pytree of arrays that share the gate. Row gates need the batch on the first
        axis of each. The integer and Boolean leaves of a pytree are replaced, not summed.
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
      has_aux: Whether the branch returns `(y, aux)`. A dropped branch's `aux` is zeros.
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
      The sum, with the shapes and dtypes of the ungated one, or `(that, aux)` with `has_aux`.

    Example:
      >>> import jax, jaxreg
      >>> def block(key, deterministic):
      ...     return jaxreg.residual(key, lambda x: 2.0, 10.0, rate=0.2, mode="batch",
      ...                            deterministic=deterministic)
      >>> sorted({float(block(key, False)) for key in jax.random.split(jax.random.key(0), 50)})
      [10.0, 12.5]
      >>> float(block(None, True))
      12.0

    References:
      Huang et al., 2016. Deep Networks with Stochastic Depth. https://arxiv.org/abs/1603.09382
    """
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
    return block(key, stateless(branch), None, x, args, gate, kwargs)[0]
