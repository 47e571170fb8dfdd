"""Stochastic depth (Huang et al., 2016) and LayerDrop (Fan et al., 2019)."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxreg._functional.arms import Branch, pair
from jaxreg._functional.block import Block
from jaxreg._functional.checks import AxisName, Execution, Mode, Scaling
from jaxreg._functional.streams import Stream
from jaxreg._xla.remat import Remat

Shortcut = Callable[[Stream], Stream] | Stream | None


def residual(
    key: jax.Array | None,
    branch: Callable[..., Any],
    x: Stream,
    *args: Any,
    rate: ArrayLike,
    mode: Mode,
    deterministic: bool,
    scaling: Scaling = "inverted",
    shortcut: Shortcut = None,
    execution: Execution = "auto",
    has_aux: bool = False,
    in_axes: Any = None,
    axis_name: AxisName = None,
    remat: Remat = "auto",
    aux_axes: Any = None,
    gate: ArrayLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """`shortcut(x) + gate * branch(x, *args)`, with a random gate that can skip the branch.

    With `b ~ Bernoulli(q)` and `q = 1 - rate`, the gate is `b/q` in training and 1 at inference
    under inverted scaling, `b` and `q` under original scaling, and `b` and 1 under none.

    Args:
      key: A PRNG key. It may be None when `deterministic`.
      branch: `branch(x, *args) -> y`. It may close over parameters. `y` has the structure of the
        shortcut, with None for any part that it leaves alone.
      x: An array, or a pytree of arrays that share the gate. Row gates need the batch on the
        first axis of each. The integer and Boolean leaves of a pytree are replaced, not summed.
      *args: Further arguments for the branch.
      rate: The drop probability: a number or a traced scalar.
      mode: `"batch"` for one gate, `"row"` for an independent gate per example, or `"subset"` for
        a gate per example with `ceil(B*q)` rows computed.
      deterministic: True at inference. It must be static.
      scaling: `"inverted"`, `"original"` or `"none"`.
      shortcut: A function of `x`, or its result. The default is `x` itself.
      execution: `"skip"` does not run dropped work, and `"mask"` runs and discards it. `"auto"`
        masks in row mode, where skipping changes what a BatchNorm sees, and otherwise skips.
      has_aux: Whether the branch returns `(y, aux)`. A dropped branch's `aux` is zeros.
      in_axes: As in `vmap`, the batch axis of each of `args`, or None; or a dict of axes by
        keyword and position, as in `{"mask": 0}`. Skipping gathers these along with `x`.
      axis_name: The mesh axis that splits the batch, under `shard_map` or an Auto mesh.
      remat: What the backward pass keeps: everything (False), only the inputs (True), matmul and
        convolution outputs (`"dots"`), or by a `jax.checkpoint` policy. `"auto"` suits the mode.
      aux_axes: The batch axis of `aux`, or of each of its parts, or None. Under row gates, these
        come back at full size with zeros in dropped rows.
      gate: Booleans to apply as in training, in place of the draw: one, or one for each row.
      kwargs: Keyword arguments for the branch.

    Returns:
      The sum, with the shapes and dtypes of the ungated one, or `(that, aux)` with `has_aux`.

    Example:
      >>> y = residual(None, lambda x: 2.0, 10.0, rate=0.25, mode="batch", deterministic=True,
      ...              scaling="original")
      >>> float(y)
      11.5
    """
    block = Block(
        rate,
        mode,
        deterministic,
        scaling,
        shortcut,
        execution,
        has_aux,
        in_axes,
        axis_name,
        remat,
        aux_axes=aux_axes,
    )
    return block(key, _stateless(branch), None, x, args, gate, kwargs)[0]


def residual_with_state(
    key: jax.Array | None,
    branch: Callable[..., Any],
    state: Any,
    x: Stream,
    *args: Any,
    rate: ArrayLike,
    mode: Mode,
    deterministic: bool,
    gate: ArrayLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """`residual` for `branch(state, x, *args) -> (y, state)`. A dropped branch keeps its state.

    It takes every keyword of `residual`.

    Returns:
      `(output, state)`. With `has_aux` the branch returns `((y, aux), state)`, and the result is
      `((output, aux), state)`.
    """

    def call(x: Stream, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        # Fresh containers, so that a branch which updates a dict in place cannot escape the gate.
        own = jax.tree.map(lambda leaf: leaf, state)
        y, new = pair(branch(own, x, *args, **kwargs), "The branch", "(y, state)")
        structures: Any = jax.tree.structure(new), jax.tree.structure(state)
        if structures[0] != structures[1]:
            raise ValueError(
                f"The branch returns state {structures[0]}, but was given {structures[1]}. "
                "Return the same structure."
            )
        return y, new

    return Block(rate, mode, deterministic, **options)(key, call, state, x, args, gate, kwargs)


def gated_residual(
    gate: ArrayLike,
    branch: Callable[..., Any],
    x: Stream,
    *args: Any,
    rate: ArrayLike,
    scaling: Scaling = "inverted",
    shortcut: Shortcut = None,
    execution: Execution = "auto",
    mode: Mode = "row",
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """`residual` in training, for a gate that the caller supplies.

    `gate` is one boolean, as in batch mode, or one for each row, as in row mode. True means kept.
    `rate` sets the scale factor. For a gate drawn in subset mode pass `mode="subset"`, and only the
    subset is computed. The other keywords are those of `residual`.

    Example:
      >>> float(gated_residual(True, lambda x: 2.0, 10.0, rate=0.2))
      12.5
    """
    if gate is None:
        raise TypeError("gate=None is not a gate. Pass booleans, or let residual draw them.")
    block = Block(rate, mode, False, scaling, shortcut, execution, **options)
    return block(None, _stateless(branch), None, x, args, gate, kwargs)[0]


def layer_drop(
    key: jax.Array | None,
    layer: Callable[..., Any],
    x: Stream,
    *args: Any,
    rate: ArrayLike,
    mode: Mode,
    deterministic: bool,
    gate: ArrayLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """`layer(x, *args)` if kept and `x` if dropped, with no scaling and no addition.

    It is for a whole layer that has its own residual connections. It takes the keywords of
    `residual`, except `scaling` and `shortcut`.
    """
    block = Block(rate, mode, deterministic, scaling="none", shortcut=None, replace=True, **options)
    return block(key, _stateless(layer), None, x, args, gate, kwargs)[0]


def _stateless(branch: Callable[..., Any]) -> Branch:
    if not callable(branch):
        raise TypeError(
            f"branch is a {type(branch).__name__}, but must be a function of x, so that it can "
            "be skipped. To gate an array that is already computed, use drop_path."
        )
    return lambda x, /, *args, **kwargs: (branch(x, *args, **kwargs), None)
