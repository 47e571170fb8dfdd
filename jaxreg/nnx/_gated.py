"""What the NNX modules with gates share, and one setting for the rate of them all."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxreg._core import checks
from jaxreg._core.checks import AxisName, Execution, Mode, Scaling, StackMode
from jaxreg._core.types import PyTree
from jaxreg._depth.gate.options import GateOptions
from jaxreg._depth.gate.rates import Rate, RateLike, checked_rate, value_of
from jaxreg._jax.remat import Remat
from jaxreg._jax.tracing import is_traced
from jaxreg.nnx._arguments import Rngs, Stochastic, resolve_flag

Model = TypeVar("Model", bound=nnx.Module)
_Stored = Any  # A gate's one rate or a stack's several, concrete, traced or staged.


class Gated(Stochastic):
    """A module with gates. Its attribute called `_rate_name` holds their rates."""

    _rate_name = "rate"
    # Traced rates wait in this closure. As an attribute they would be state with no layer axis,
    # which a stack around the module could not scan.
    _rescale: Callable[[_Stored], _Stored] | None = None

    def _current_rates(self) -> _Stored:
        own = getattr(self, self._rate_name)
        return own if self._rescale is None else self._rescale(own)

    def _set_rates(self, rate: Rate, highest: float | jax.Array) -> None:
        own = getattr(self, self._rate_name)
        rescale = functools.partial(_rescaled, rate=rate, highest=highest)
        if not isinstance(rate, float) or is_traced(highest):
            self._rescale = rescale
        else:
            self._rescale, new = None, rescale(own)
            if isinstance(own, tuple | float):
                new = tuple(new.tolist()) if new.ndim else float(new)
            setattr(self, self._rate_name, jnp.asarray(new) if hasattr(new, "dtype") else new)


@dataclasses.dataclass(frozen=True)
class _StaticAxes:
    """`in_axes` or `aux_axes` as an attribute. A dict would make a GraphDef unhashable."""

    axes: PyTree = dataclasses.field(hash=False)


class Skipping(Gated):
    """A module that runs others behind its gates."""

    _modes: object = Mode

    def _configure(
        self,
        mode: StackMode,
        scaling: Scaling,
        execution: Execution,
        has_aux: bool,
        in_axes: PyTree,
        aux_axes: PyTree,
        axis_name: AxisName,
        remat: Remat,
    ) -> None:
        checks.options(
            mode=mode, scaling=scaling, execution=execution, remat=remat, modes=self._modes
        )
        self.mode = mode
        self.scaling = scaling
        self.execution = execution
        self.has_aux = has_aux
        self.in_axes = _static(tuple(in_axes) if isinstance(in_axes, list) else in_axes)
        self.aux_axes = _static(aux_axes)
        self.axis_name = axis_name
        self.remat = remat

    def _gate_options(self, deterministic: bool | None) -> GateOptions:
        return GateOptions(
            mode=self.mode,
            scaling=self.scaling,
            execution=self.execution,
            has_aux=self.has_aux,
            axis_name=self.axis_name,
            remat=self.remat,
            deterministic=resolve_flag(self, "deterministic", deterministic),
            in_axes=getattr(self.in_axes, "axes", self.in_axes),
            aux_axes=getattr(self.aux_axes, "axes", self.aux_axes),
        )

    def _shared_out(self, rngs: Rngs, *, inner_takes_it: bool) -> tuple[Rngs, Rngs]:
        """A call's `rngs` for the gate, where None is its own stream, and for the inner module."""
        if not (inner_takes_it and isinstance(rngs, jax.Array)):
            return rngs, rngs
        # Models hand one key to all their layers, whose gates must still differ.
        return (rngs, jax.random.fold_in(rngs, 1)) if self.rngs is None else (None, rngs)

    def _gated_blocks(self) -> dict[tuple[str | int, ...], bool]:
        """The path of each part that is dropped as one, and whether it has a layer axis."""
        raise NotImplementedError


def _static(axes: PyTree) -> PyTree:
    try:
        hash(axes)
    except TypeError:
        return _StaticAxes(axes)
    return axes


def with_rate(model: Model, rate: RateLike) -> Model:
    """A view of `model` whose gates have the rates `rate * own / highest`.

    `own` is a gate's rate in `model`, and `highest` the largest of those. So a schedule over depth
    keeps its shape, and a gate at 0 stays there. If all are at 0, all get `rate`. The gates are
    `Residual`, `LayerDrop`, `DropPath` and `LayerStack`; dropout of any kind keeps its rate. A
    network of `jaxreg.models` takes `rate` as its constructor does.

    Args:
      model: Any NNX module. Its rates do not change.
      rate: The new highest drop probability. It may be staged, and except at fixed depth traced.

    Returns:
      A model that shares its variables with `model`, as the result of `nnx.view` does.

    Example:
      >>> from flax import nnx
      >>> from jaxreg.nnx import DropPath, with_rate
      >>> model = nnx.Sequential(DropPath(0.1, mode="row"), DropPath(0.2, mode="row"))
      >>> [gate.rate for gate in with_rate(model, 0.5).layers]
      [0.25, 0.5]

    References:
      Liu et al., Dropout Reduces Underfitting (2023), https://arxiv.org/abs/2303.01500
    """
    checked, view = checked_rate(rate), nnx.clone(model, variables=False)
    modules = [module for _, module in nnx.iter_graph(view)]
    gates = [module for module in modules if isinstance(module, Gated)]
    if not gates:
        raise ValueError(
            f"model is a {type(model).__name__} with no gate module. Build it with Residual, "
            "LayerDrop, DropPath or LayerStack, or pass the rate to jaxreg.nnx.residual yourself."
        )
    rates = [value_of(getattr(gate, gate._rate_name)) for gate in gates]
    xp = jnp if any(map(is_traced, rates)) else np
    highest = xp.concatenate([xp.asarray(own).ravel() for own in rates]).max()
    for gate in gates:
        gate._set_rates(checked, highest)
    for network in modules:
        if hasattr(network, "_follow_rate"):  # A network that has a schedule of its own.
            network._follow_rate(checked)
    return view


def _rescaled(own: _Stored, *, rate: Rate, highest: float | jax.Array) -> _Stored:
    own = value_of(own)
    xp = jnp if is_traced(own) or is_traced(highest) else np
    share = xp.where(highest > 0, xp.asarray(own) / xp.where(highest > 0, highest, 1), 1.0)
    if xp is jnp:
        return value_of(rate) * share
    # A rate that stays 0 also stays static, and so needs no conditional.
    return rate * share if share.any() else share
