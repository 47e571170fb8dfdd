"""Stochastic depth for a scanned stack of layers."""

from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, Unpack, overload

from jaxreg._core.checks import AxisName, Execution, Scaling, StackMode
from jaxreg._core.types import (
    Aux,
    BranchState,
    Fn,
    FnWithAux,
    Host,
    Key,
    Kwargs,
    PyTree,
    State,
    StatefulWithAux,
    Stream,
    WithState,
    X,
)
from jaxreg._depth.gate.arms import Branch, pair
from jaxreg._depth.gate.options import GateOptions, GatesLike, Keywords
from jaxreg._depth.gate.rates import RatesLike
from jaxreg._depth.gate.state import same_structure
from jaxreg._depth.gate.streams import fresh
from jaxreg._depth.stack.layers import Stack
from jaxreg._jax.remat import Remat


class _Keywords(Keywords):
    rates: RatesLike
    mode: StackMode
    deterministic: bool
    per_layer: NotRequired[Mapping[str, PyTree] | None]
    gates: NotRequired[GatesLike | None]
    layers: NotRequired[Sequence[int] | None]


# fmt: off
@overload
def scan_layers(
    key: Key, layer: Fn | Sequence[Fn], params: PyTree, x: X | Host, *args: object,
    state: None = ..., has_aux: Literal[False] = ..., **options: Unpack[_Keywords],
) -> X: ...
@overload
def scan_layers(
    key: Key, layer: FnWithAux[Aux], params: PyTree, x: X | Host, *args: object,
    state: None = ..., has_aux: Literal[True], **options: Unpack[_Keywords],
) -> tuple[X, Aux]: ...
@overload
def scan_layers(
    key: Key, layer: Fn | Sequence[Fn], params: PyTree, x: X | Host, *args: object,
    state: State, has_aux: Literal[False] = ..., **options: Unpack[_Keywords],
) -> tuple[X, State]: ...
@overload
def scan_layers(
    key: Key, layer: StatefulWithAux[Aux], params: PyTree, x: X | Host, *args: object,
    state: State, has_aux: Literal[True], **options: Unpack[_Keywords],
) -> tuple[tuple[X, Aux], State]: ...
@overload
def scan_layers(
    key: Key, layer: Fn | Sequence[Fn], params: PyTree, x: X | Host, *args: object,
    state: BranchState = ..., has_aux: bool = ..., return_gates: bool = ...,
    return_streams: bool = ..., **options: Unpack[_Keywords],
) -> PyTree: ...
# fmt: on
def scan_layers(
    key: Key,
    layer: Fn | Sequence[Fn],
    params: PyTree,
    x: Stream,
    *args: object,
    rates: RatesLike,
    mode: StackMode,
    deterministic: bool,
    scaling: Scaling = "inverted",
    execution: Execution = "auto",
    remat: Remat = "auto",
    state: BranchState = None,
    has_aux: bool = False,
    per_layer: Mapping[str, PyTree] | None = None,
    gates: GatesLike | None = None,
    layers: Sequence[int] | None = None,
    return_gates: bool = False,
    return_streams: bool = False,
    kwargs: Kwargs | None = None,
    in_axes: PyTree = None,
    aux_axes: PyTree = None,
    axis_name: AxisName = None,
) -> PyTree:
    """`x = layer(params[i], x, scale[i], *args) if gate[i] else x`, for each layer `i` in turn.

    `scale[i]` is the factor that `scaling` puts on a kept branch. It is a weakly typed scalar, so
    `x + scale * f(x)` keeps the dtype of `x`. The layer may be traced several times, so it must
    have no Python side effects. Keywords that are not described here are those of `residual`.

    Args:
      key: A PRNG key. It may be None with `deterministic` or `gates`. `N` independent gates are
        drawn from `split(key, N)`, and you may pass those keys instead.
      layer: `layer(params_i, x, scale, *args) -> x`, which adds its own residual connections. Or a
        list of such functions, a *pattern*: each layer then runs these blocks in turn, each behind
        a gate of its own. They all get the layer's `params`, state and arguments.
      params: A pytree of arrays, stacked on axis 0.
      x: The input: an array or a pytree of arrays.
      *args: Further arguments, the same for every layer.
      rates: The drop probability of each layer, or of each block in the order of execution, or one
        for all. It may be traced or staged.
      mode: `"fixed-depth"` draws `sample_layers(key, rates)` and scans over only
        `ceil(sum(1 - rates))` layers, with no conditional. The blocks of a layer then share its
        gate, and the rates must be concrete or staged. The other modes are those of `residual`.
      execution: As in `residual`. Where fixed depth keeps fewer layers than the scan has steps, the
        spare steps are masked unless this is `"skip"`.
      state: A pytree stacked like `params`. The layer then takes a keyword `state` and returns
        `(x, state)`. A dropped layer keeps its state.
      has_aux: Whether the layer returns `(x, aux)`. A dropped layer's `aux` is zeros. A pattern
        gives a tuple, with the `aux` of each block.
      per_layer: Keyword arguments of the layer, each stacked on axis 0, such as
        `{"key": jax.random.split(dropout_key, L)}`.
      gates: A Boolean for each block, or for each block and example. They apply as in training, in
        place of the draw.
      layers: At inference, the increasing indices of the only layers to run.
      return_gates: Whether to return the gates too, in the form that `gates` takes.
      return_streams: Whether to return `x` after each layer too. A dropped layer repeats its input.

    Returns:
      What the layer returns: `x`, `(x, aux)`, `(x, state)` or `((x, aux), state)`, with `aux` and
      `state` stacked like `params`. The gates and then the streams, if asked for, follow `x` and
      `aux` in one tuple, as in `((x, aux, gates, streams), state)`.

    Example:
      >>> import jax, jaxreg
      >>> y = jaxreg.scan_layers(
      ...     jax.random.key(0), lambda p, x, scale: x + scale * p, jax.numpy.ones(4), 10.0,
      ...     rates=0.25, mode="fixed-depth", deterministic=False)
      >>> round(float(y), 4)  # Three of the four layers, each scaled by 4/3.
      14.0

    References:
      Huang et al., 2016. Deep Networks with Stochastic Depth. https://arxiv.org/abs/1603.09382

      Fan, Grave and Joulin, 2019. Reducing Transformer Depth on Demand with Structured Dropout.
      https://arxiv.org/abs/1909.11556
    """
    pattern = layer if isinstance(layer, Sequence) else [layer]
    if not pattern or not all(map(callable, pattern)):
        raise TypeError(
            f"layer is a {type(layer).__name__}, but must be a function of (params, x, scale), or "
            "a list of such functions."
        )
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
    stack = Stack(
        options=options,
        rates=rates,
        gates=gates,
        layers=layers,
        per_layer=per_layer,
        return_gates=return_gates,
        return_streams=return_streams,
    )
    blocks = [_block(fn) for fn in pattern]
    out, after = stack(key, blocks, {"params": params, "state": state}, x, args, kwargs or {})
    return out if state is None else (out, after["state"])


def _block(fn: Fn) -> Branch:
    def block(own: dict[str, PyTree], /, *args: object, **kwargs: object) -> WithState:
        params, state = fresh((own["params"], own["state"]))  # Only state comes back changed.
        if state is None:
            return fn(params, *args, **kwargs), own
        out = fn(params, *args, state=state, **kwargs)
        out, new = pair(out, "With state= the layer", "(x, state)")
        return out, own | {"state": same_structure(new, own["state"], "The layer")}

    return block
