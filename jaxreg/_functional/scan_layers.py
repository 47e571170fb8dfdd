"""Stochastic depth for a scanned stack of layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxreg._functional.arms import pair
from jaxreg._functional.checks import AxisName, Execution, Scaling
from jaxreg._functional.stack import Stack
from jaxreg._functional.stack_checks import StackMode
from jaxreg._xla.remat import Remat


def scan_layers(
    key: jax.Array | None,
    layer: Callable[..., Any],
    params: Any,
    x: Any,
    *args: Any,
    rates: ArrayLike | Sequence[float],
    mode: StackMode,
    deterministic: bool,
    scaling: Scaling = "inverted",
    execution: Execution = "auto",
    remat: Remat = "auto",
    state: Any = None,
    has_aux: bool = False,
    per_layer: Mapping[str, Any] | None = None,
    gates: ArrayLike | Sequence[bool] | None = None,
    layers: Sequence[int] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    in_axes: Any = None,
    aux_axes: Any = None,
    axis_name: AxisName = None,
) -> Any:
    """`x = layer(params[i], x, scale[i], *args) if gate[i] else x`, for each layer `i` in turn.

    `scale[i]` is the factor that `scaling` puts on a kept branch, as in `residual`. It is a weakly
    typed scalar, so `x + scale * f(x)` keeps the dtype of `x`.

    Args:
      key: A PRNG key. It may be None with `deterministic` or `gates`. Independent gates are drawn
        from `split(key, L)`, and you may pass those `L` keys instead.
      layer: `layer(params_i, x, scale, *args) -> x`. It adds its own residual connections.
      params: A pytree of arrays, stacked on axis 0.
      x: The input: an array or a pytree of arrays.
      *args: Further arguments, the same for every layer.
      rates: The drop probability of each layer, or one for all.
      mode: `"fixed-depth"` draws `sample_layers(key, rates)` and scans over only
        `ceil(sum(1 - rates))` layers, with no conditional. It needs concrete rates. `"batch"`,
        `"row"` and `"subset"` gate each layer independently, as in `residual`.
      deterministic: True at inference. It must be static.
      scaling: `"inverted"`, `"original"` or `"none"`.
      execution: As in `residual`. Where fixed depth keeps one layer fewer than the scan has steps,
        the spare step is masked, or with `"skip"` it is skipped.
      remat: What the backward pass keeps of each layer, as in `residual`.
      state: A pytree stacked like `params`. The layer then takes a keyword `state` and returns
        `(x, state)`. A dropped layer keeps its state.
      has_aux: Whether the layer returns `(x, aux)`. A dropped layer's `aux` is zeros.
      per_layer: Keyword arguments of the layer, each stacked on axis 0, such as
        `{"key": jax.random.split(dropout_key, L)}`.
      gates: Booleans of shape `(L,)` or `(L, batch)`. They apply as in training, in place of the
        draw. At fixed depth, traced gates that keep more layers than fit in the scan give NaN.
      layers: At inference, the increasing indices of the only layers to run.
      kwargs: Keyword arguments, the same for every layer.
      in_axes: The batch axis of arguments that a layer gets after `scale`, as in `residual`.
      aux_axes: The batch axis of one layer's `aux`, as in `residual`.
      axis_name: The mesh axis that splits the batch, as in `residual`.

    Returns:
      What the layer returns: `x`, `(x, aux)`, `(x, state)` or `((x, aux), state)`, with `aux` and
      `state` stacked like `params`.

    Example:
      >>> y = scan_layers(jax.random.key(0), lambda p, x, scale: x + scale * p, jax.numpy.ones(4),
      ...                 10.0, rates=0.25, mode="fixed-depth", deterministic=False)
      >>> round(float(y), 4)  # Three of the four layers, each scaled by 4/3.
      14.0
    """
    if not callable(layer):
        raise TypeError(
            f"layer is a {type(layer).__name__}, but must be a function of (params, x, scale)."
        )

    def call(own: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        params = jax.tree.map(lambda leaf: leaf, own["params"])  # Only state comes back changed.
        if state is None:
            return layer(params, *args, **kwargs), own
        out = layer(params, *args, state=own["state"], **kwargs)
        out, new = pair(out, "With state= the layer", "(x, state)")
        structures: Any = jax.tree.structure(new), jax.tree.structure(state)
        if structures[0] != structures[1]:
            raise ValueError(
                f"The layer returns state {structures[0]}, but was given {structures[1]}. "
                "Return the same structure."
            )
        return out, own | {"state": new}

    stack = Stack(
        rates=rates,
        mode=mode,
        deterministic=deterministic,
        scaling=scaling,
        execution=execution,
        has_aux=has_aux,
        in_axes=in_axes,
        aux_axes=aux_axes,
        axis_name=axis_name,
        remat=remat,
        gates=gates,
        layers=layers,
        per_layer=per_layer,
    )
    out, after = stack(key, call, {"params": params, "state": state}, x, args, kwargs or {})
    return out if state is None else (out, after["state"])
