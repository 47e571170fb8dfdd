"""LayerDrop: skipping a layer that has its own residual connections."""

from collections.abc import Mapping
from typing import Literal, Unpack, overload

from jax.typing import ArrayLike

from jaxreg._functional.arms import stateless
from jaxreg._functional.block import Block
from jaxreg._functional.checks import AxisName, Execution, Mode
from jaxreg._functional.hints import Aux, Fn, FnWithAux, Host, Key, LayerDropKeywords, PyTree, X
from jaxreg._xla.remat import Remat


# fmt: off
@overload
def layer_drop(
    key: Key, layer: Fn, x: X | Host, *args: object,
    has_aux: Literal[False] = ..., **options: Unpack[LayerDropKeywords],
) -> X: ...
@overload
def layer_drop(
    key: Key, layer: FnWithAux[Aux], x: X | Host, *args: object,
    has_aux: Literal[True], **options: Unpack[LayerDropKeywords],
) -> tuple[X, Aux]: ...
@overload
def layer_drop(
    key: Key, layer: Fn, x: X | Host, *args: object,
    has_aux: bool, **options: Unpack[LayerDropKeywords],
) -> PyTree: ...
# fmt: on
def layer_drop(
    key: Key,
    layer: Fn,
    x: PyTree,
    *args: object,
    rate: ArrayLike,
    mode: Mode,
    deterministic: bool,
    execution: Execution = "auto",
    has_aux: bool = False,
    in_axes: PyTree = None,
    aux_axes: PyTree = None,
    axis_name: AxisName = None,
    remat: Remat = "auto",
    gate: ArrayLike | None = None,
    kwargs: Mapping[str, object] | None = None,
) -> PyTree:
    """`layer(x, *args)` with probability `q = 1 - rate`, and otherwise `x`.

    It is for a whole layer that has its own residual connections, so nothing is added or scaled. At
    inference the layer always runs. The layer may be traced several times, so it must have no
    Python side effects.

    Args:
      key: A PRNG key. It may be None with `deterministic` or `gate`.
      layer: `layer(x, *args) -> x`. It may close over parameters.
      x: An array, or a pytree of arrays that share the gate. Row gates need the batch on the first
        axis of each.
      *args: Further arguments for the layer.
      rate: The drop probability: a number or a traced scalar.
      mode: `"batch"` for one gate, `"row"` for an independent gate for each example, or `"subset"`
        for a gate for each example with `ceil(B*q)` of the `B` rows computed.
      deterministic: True at inference. It must be static.
      execution: `"skip"` does not run dropped work, and `"mask"` runs and discards it. `"auto"`
        masks in row mode, where skipping changes what a BatchNorm sees, and otherwise skips.
      has_aux: Whether the layer returns `(y, aux)`. A dropped layer's `aux` is zeros.
      in_axes: As in `vmap`, the batch axis of each of `args`, or None; or a dict of axes by keyword
        and position, as in `{"mask": 0}`. Skipping gathers these along with `x`.
      aux_axes: The batch axis of `aux`, or of each of its parts, or None. Under row gates, these
        come back at full size with zeros in dropped rows.
      axis_name: The mesh axis that splits the batch, under `shard_map` or an Auto mesh.
      remat: What the backward pass keeps: everything (False), only the inputs (True), matmul and
        convolution outputs (`"dots"`), or by a `jax.checkpoint` policy. `"auto"` suits the mode.
      gate: Booleans to apply as in training, in place of the draw: one, or one for each row.
      kwargs: Keyword arguments for the layer.

    Returns:
      The layer's output where it is kept and `x` where it is dropped, or `(that, aux)` with
      `has_aux`.

    Example:
      >>> import jax, jaxreg
      >>> def run(key):
      ...     return jaxreg.layer_drop(key, lambda x: x + 2, 10.0, rate=0.2, mode="batch",
      ...                              deterministic=False)
      >>> sorted({float(run(key)) for key in jax.random.split(jax.random.key(0), 50)})
      [10.0, 12.0]

    References:
      Fan, Grave and Joulin, 2019. Reducing Transformer Depth on Demand with Structured Dropout.
      https://arxiv.org/abs/1909.11556
    """
    block = Block(
        rate=rate,
        mode=mode,
        deterministic=deterministic,
        execution=execution,
        has_aux=has_aux,
        in_axes=in_axes,
        aux_axes=aux_axes,
        axis_name=axis_name,
        remat=remat,
        scaling="none",
        replace=True,
    )
    return block(key, stateless(layer), None, x, args, gate, kwargs)[0]
