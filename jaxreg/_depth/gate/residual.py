"""Stochastic depth: a residual connection whose branch can be skipped."""

from typing import Literal, NotRequired, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg._core.checks import AxisName, Execution, Mode, Scaling
from jaxreg._core.key_order import ordered_like
from jaxreg._core.scaling import rescaled
from jaxreg._core.types import (
    Aux,
    BranchState,
    Fn,
    FnWithAux,
    Host,
    Key,
    Kwargs,
    PyTree,
    Shortcut,
    State,
    StatefulWithAux,
    Stream,
    WithState,
    X,
)
from jaxreg._depth.gate import engine, streams
from jaxreg._depth.gate.arms import Block, Branch, Inputs, pair
from jaxreg._depth.gate.draws import where_kept
from jaxreg._depth.gate.options import GateOptions, Keywords, LayerDropKeywords, ResidualKeywords
from jaxreg._depth.gate.rates import RateLike
from jaxreg._depth.gate.state import same_structure
from jaxreg._jax.marks import mark
from jaxreg._jax.remat import Remat


class _GivenKeywords(Keywords):
    rate: RateLike
    mode: NotRequired[Mode]
    shortcut: NotRequired[Shortcut]


def gated(
    key: Key, block: Block, x: Stream, options: GateOptions, rate: RateLike, gate: ArrayLike | None
) -> WithState:
    """Draws or accepts a gate, and runs `block` behind it. Returns its output and its state."""
    x = streams.checked("x", x)
    y, aux, changes = engine.run(options.gate(key, x, rate, gate), block, x, options)
    before = block.read().state
    return ((y, aux) if options.has_aux else y), ordered_like(before, changes.applied_to(before))


def _stateless(branch: Fn) -> Branch:
    if not callable(branch):
        raise TypeError(
            f"branch is a {type(branch).__name__}, but must be a function of x, so that it can "
            "be skipped. To gate an array that is already computed, use drop_path."
        )
    return lambda state, x, /, *args, **kwargs: (branch(x, *args, **kwargs), None)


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
    x: Stream,
    *args: object,
    rate: RateLike,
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
    kwargs: Kwargs | None = None,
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
      rate: The drop probability: a number, a traced scalar, or the result of `staged`.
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
      remat: What the backward pass keeps: everything (False), only the inputs (True), the
        outputs of matmuls, convolutions and kernels (`"dots"`), or by a `jax.checkpoint` policy.
        `"auto"` suits the mode.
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
    options = GateOptions(
        mode=mode,
        deterministic=deterministic,
        scaling=scaling,
        execution=execution,
        has_aux=has_aux,
        in_axes=in_axes,
        aux_axes=aux_axes,
        axis_name=axis_name,
        remat=remat,
    )
    block = Block.of(_stateless(branch), Inputs(None, args, kwargs or {}), shortcut)
    return gated(key, block, x, options, rate, gate)[0]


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
    state: BranchState,
    x: Stream,
    *args: object,
    rate: RateLike,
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
    kwargs: Kwargs | None = None,
) -> PyTree:
    """`shortcut(x) + gate * y`, where `y, state = branch(state, x, *args)`.

    It is `residual` for a branch that has state, and takes the same keywords. A dropped branch
    keeps its state.

    Args:
      branch: `branch(state, x, *args) -> (y, state)`, or `((y, aux), state)` with `has_aux`.
      state: A pytree of arrays. The branch returns one of the same structure and shapes.

    Returns:
      `(sum, state)`, or `((sum, aux), state)` with `has_aux`.

    Example:
      >>> import jaxreg
      >>> y, calls = jaxreg.residual_with_state(
      ...     None, lambda calls, x: (2.0, calls + 1), 0, 10.0,
      ...     rate=0.2, mode="batch", deterministic=False, gate=False)
      >>> float(y), int(calls)
      (10.0, 0)
    """

    def checked(*args: object, **kwargs: object) -> WithState:
        y, new = pair(branch(*args, **kwargs), "The branch", "(y, state)")
        return y, same_structure(new, state, "The branch")

    options = GateOptions(
        mode=mode,
        deterministic=deterministic,
        scaling=scaling,
        execution=execution,
        has_aux=has_aux,
        in_axes=in_axes,
        aux_axes=aux_axes,
        axis_name=axis_name,
        remat=remat,
    )
    block = Block.of(checked, Inputs(state, args, kwargs or {}), shortcut)
    return gated(key, block, x, options, rate, gate)


# fmt: off
@overload
def gated_residual(
    gate: ArrayLike, branch: Fn, x: X | Host, *args: object,
    has_aux: Literal[False] = ..., **options: Unpack[_GivenKeywords],
) -> X: ...
@overload
def gated_residual(
    gate: ArrayLike, branch: FnWithAux[Aux], x: X | Host, *args: object,
    has_aux: Literal[True], **options: Unpack[_GivenKeywords],
) -> tuple[X, Aux]: ...
@overload
def gated_residual(
    gate: ArrayLike, branch: Fn, x: X | Host, *args: object,
    has_aux: bool, **options: Unpack[_GivenKeywords],
) -> PyTree: ...
# fmt: on
def gated_residual(
    gate: ArrayLike,
    branch: Fn,
    x: Stream,
    *args: object,
    rate: RateLike,
    mode: Mode = "row",
    scaling: Scaling = "inverted",
    shortcut: Shortcut = None,
    execution: Execution = "auto",
    has_aux: bool = False,
    in_axes: PyTree = None,
    aux_axes: PyTree = None,
    axis_name: AxisName = None,
    remat: Remat = "auto",
    kwargs: Kwargs | None = None,
) -> PyTree:
    """`shortcut(x) + gate / q * branch(x, *args)`, for a gate that the caller supplies.

    It is `residual` in training with nothing drawn, and takes the same keywords. Use it to share a
    gate between branches, or to run a chosen sub-network.

    Args:
      gate: One boolean, as in batch mode, or one for each row. True means kept.
      rate: The drop probability, which sets the scale factor: `q = 1 - rate`.
      mode: Pass `"subset"` for a gate that was drawn in subset mode, and only the subset is
        computed. Otherwise the shape of the gate decides.

    Returns:
      The sum, with the shapes and dtypes of the ungated one, or `(that, aux)` with `has_aux`.

    Example:
      >>> import jaxreg
      >>> [float(jaxreg.gated_residual(b, lambda x: 2.0, 10.0, rate=0.2)) for b in (False, True)]
      [10.0, 12.5]
    """
    if gate is None:
        raise TypeError("gate=None is not a gate. Pass booleans, or let residual draw them.")
    return residual(
        None,
        branch,
        x,
        *args,
        rate=rate,
        mode=mode,
        deterministic=False,
        scaling=scaling,
        shortcut=shortcut,
        execution=execution,
        has_aux=has_aux,
        in_axes=in_axes,
        aux_axes=aux_axes,
        axis_name=axis_name,
        remat=remat,
        gate=gate,
        kwargs=kwargs,
    )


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
    x: Stream,
    *args: object,
    rate: RateLike,
    mode: Mode,
    deterministic: bool,
    scaling: Scaling = "none",
    execution: Execution = "auto",
    has_aux: bool = False,
    in_axes: PyTree = None,
    aux_axes: PyTree = None,
    axis_name: AxisName = None,
    remat: Remat = "auto",
    gate: ArrayLike | None = None,
    kwargs: Kwargs | None = None,
) -> PyTree:
    """`layer(x, *args)` with probability `q = 1 - rate`, and otherwise `x`.

    It is for a whole layer that has its own residual connections, so nothing is added. The other
    keywords are those of `residual`.

    Args:
      layer: `layer(x, *args) -> x`. It may close over parameters.
      scaling: As in `residual`, for the layer's update `layer(x) - x`. With `"inverted"` the mean
        update in training is that of inference. The default scales nothing, as LayerDrop does.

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
    options = GateOptions(
        mode=mode,
        deterministic=deterministic,
        scaling=scaling,
        execution=execution,
        has_aux=has_aux,
        in_axes=in_axes,
        aux_axes=aux_axes,
        axis_name=axis_name,
        remat=remat,
    )
    block = Block.of(_stateless(layer), Inputs(None, args, kwargs or {}), whole=True)
    return gated(key, block, x, options, rate, gate)[0]


def drop_path(
    key: Key,
    y: X | Host,
    *,
    rate: RateLike,
    mode: Mode,
    deterministic: bool,
    scaling: Scaling = "inverted",
    axis_name: AxisName = None,
    gate: ArrayLike | None = None,
) -> X:
    """`gate * y` for a branch output `y`, as in timm and torchvision.

    It draws the gate that `residual` draws from the same keywords, but saves no work, since `y` is
    already computed.

    Args:
      y: An array, or a pytree of arrays that share the gate. Row gates need the batch on the first
        axis of each. The integer and Boolean leaves of a pytree are left alone.

    Returns:
      `y`, scaled where it is kept and zero where it is dropped.

    Example:
      >>> import jax, jaxreg
      >>> y = jaxreg.drop_path(jax.random.key(0), jax.numpy.full(4, 3.0), rate=0.25, mode="subset",
      ...                      deterministic=False)
      >>> sorted(y.tolist())
      [0.0, 4.0, 4.0, 4.0]
    """
    options = GateOptions(
        mode=mode, deterministic=deterministic, scaling=scaling, axis_name=axis_name
    )
    stream = streams.checked("y", y)
    drawn = options.gate(key, stream, rate, gate)

    def masked(leaf: jax.Array) -> jax.Array:
        if streams.is_discrete(leaf, stream):
            return leaf
        if drawn.kept is None:
            return rescaled(leaf, drawn.factor)
        with mark("drop_path"):
            leaf = rescaled(leaf, drawn.factor)
            return where_kept(drawn.kept, leaf, jnp.zeros((), leaf.dtype))

    return ordered_like(stream, jax.tree.map(masked, stream))
