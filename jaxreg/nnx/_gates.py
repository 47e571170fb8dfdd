"""Modules that hold a gate."""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.typing import ArrayLike

from jaxreg._functional import checks
from jaxreg._functional.block import Block
from jaxreg._functional.checks import AxisName, Execution, Mode, Scaling
from jaxreg._functional.drop_path import drop_path
from jaxreg._functional.signatures import check_named_axes, named_by
from jaxreg._functional.streams import Stream
from jaxreg._xla.remat import Remat
from jaxreg.nnx._arguments import Rngs, next_key, plain_axes, resolve_flag, static_axes, stream
from jaxreg.nnx._in_place import run
from jaxreg.nnx._rates import Gated


def _warn_if_hiding_a_module(*parts: Any) -> None:
    """A stored function keeps the original module, so NNX transformations would miss it."""
    for part in filter(inspect.isroutine, parts):
        held = [getattr(part, "__self__", None)]
        with contextlib.suppress(TypeError, ValueError):  # A built-in, or a cell not yet filled.
            held += inspect.getclosurevars(part).nonlocals.values()
        if any(isinstance(value, nnx.Module) for value in held):
            warnings.warn(
                f"{part.__name__} closes over a module, whose parameters will get no gradient "
                "from this call. Pass the module itself, or use jaxreg.nnx.residual.",
                stacklevel=2,
            )


class _Gate(Gated):
    def __init__(
        self,
        rate: ArrayLike,
        mode: Mode,
        scaling: Scaling,
        axis_name: AxisName,
        deterministic: bool | None,
        rng_collection: str,
        rngs: Rngs,
    ) -> None:
        checks.options(mode=mode, scaling=scaling)
        rate = checks.fraction("rate", rate)
        # Under nnx.vmap each block of a stack has a rate of its own.
        self.rate = rate if isinstance(rate, float) else nnx.data(rate)
        self.mode = mode
        self.scaling = scaling
        self.axis_name = axis_name
        self.deterministic = deterministic
        self.rng_collection = rng_collection
        self.rngs = nnx.data(None if rngs is None else stream(rngs, rng_collection).fork())

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch the gate.

        Args:
          deterministic: True for inference.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _draw(self, deterministic: Any, rate: Any, gate: Any, rngs: Rngs) -> tuple[Any, Any]:
        """This call's key, and the keywords that every gated function takes."""
        deterministic = resolve_flag(self, "deterministic", deterministic)
        rate = checks.fraction("rate", self._current_rates() if rate is None else rate)
        key = None if deterministic or gate is not None else next_key(self, rngs)
        return key, {
            "rate": rate,
            "mode": self.mode,
            "deterministic": deterministic,
            "scaling": self.scaling,
            "axis_name": self.axis_name,
        }


class _Wrapper(_Gate):
    execution: Execution
    has_aux: bool
    in_axes: Any
    aux_axes: Any = None
    remat: Remat

    def _configure(
        self, execution: Execution, has_aux: bool, in_axes: Any, aux_axes: Any, remat: Remat
    ) -> None:
        checks.options(mode=self.mode, execution=execution, remat=remat)
        self.execution = execution
        self.has_aux = has_aux
        self.in_axes = static_axes(tuple(in_axes) if isinstance(in_axes, list) else in_axes)
        self.aux_axes = static_axes(aux_axes)
        self.remat = remat

    def _wrapped(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        """What is gated, and the `Block` options that say how it joins the input."""
        raise NotImplementedError

    def __call__(
        self,
        x: Stream,
        *args: Any,
        deterministic: bool | None = None,
        rate: ArrayLike | None = None,
        gate: ArrayLike | None = None,
        rngs: Rngs = None,
        **kwargs: Any,
    ) -> Any:
        key, common = self._draw(deterministic, rate, gate, rngs)
        inner, joining = self._wrapped()
        in_axes = plain_axes(self.in_axes)
        check_named_axes(inner, in_axes)
        block = Block(
            execution=self.execution,
            has_aux=self.has_aux,
            in_axes=in_axes,
            aux_axes=plain_axes(self.aux_axes),
            remat=self.remat,
            **common,
            **joining,
        )
        if isinstance(rngs, jax.Array):
            rngs = jax.random.fold_in(rngs, 1)  # The gate has used this key.
        kwargs |= named_by(inner, len(args), deterministic=block.deterministic, rngs=rngs)
        return run(block, key, lambda fn, /, *a, **k: fn(*a, **k), inner, x, args, kwargs, gate)


class Residual(_Wrapper):
    """`shortcut(x) + gate * branch(x)`. The arguments are those of `jaxreg.residual`.

    Call it as `module(x, *args, deterministic=None, rate=None, gate=None, rngs=None, **kwargs)`.
    `rate` overrides the module's and may be traced. `gate` applies as in training, in place of the
    draw. `deterministic` and `rngs` also reach a branch whose signature names them.

    Example:
      >>> rngs = nnx.Rngs(0)
      >>> block = Residual(nnx.Linear(4, 4, rngs=rngs), rate=0.1, mode="batch", rngs=rngs)
      >>> block(jax.numpy.ones((1, 4)), gate=False).tolist()
      [[1.0, 1.0, 1.0, 1.0]]
    """

    def __init__(
        self,
        branch: Callable[..., Any],
        *,
        rate: ArrayLike,
        mode: Mode,
        scaling: Scaling = "inverted",
        shortcut: Any = None,
        execution: Execution = "auto",
        has_aux: bool = False,
        in_axes: Any = None,
        aux_axes: Any = None,
        axis_name: AxisName = None,
        remat: Remat = "auto",
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: Rngs = None,
    ) -> None:
        super().__init__(rate, mode, scaling, axis_name, deterministic, rng_collection, rngs)
        self._configure(execution, has_aux, in_axes, aux_axes, remat)
        _warn_if_hiding_a_module(branch, shortcut)
        self.branch = branch
        self.shortcut = shortcut

    def _wrapped(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return self.branch, {"shortcut": self.shortcut}

    def _gated_blocks(self) -> dict[tuple[str | int, ...], bool]:
        return {("branch",): False}


class LayerDrop(_Wrapper):
    """`layer(x)` if kept and `x` if dropped, as `jaxreg.layer_drop`. Call it as `Residual`."""

    def __init__(
        self,
        layer: Callable[..., Any],
        *,
        rate: ArrayLike,
        mode: Mode,
        execution: Execution = "auto",
        has_aux: bool = False,
        in_axes: Any = None,
        aux_axes: Any = None,
        axis_name: AxisName = None,
        remat: Remat = "auto",
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: Rngs = None,
    ) -> None:
        super().__init__(rate, mode, "none", axis_name, deterministic, rng_collection, rngs)
        self._configure(execution, has_aux, in_axes, aux_axes, remat)
        _warn_if_hiding_a_module(layer)
        self.layer = layer

    def _wrapped(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return self.layer, {"replace": True}

    def _gated_blocks(self) -> dict[tuple[str | int, ...], bool]:
        return {("layer",): False}


class DropPath(_Gate):
    """Gates a branch that is already computed, as `jaxreg.drop_path`. It saves no work."""

    def __init__(
        self,
        rate: ArrayLike,
        *,
        mode: Mode,
        scaling: Scaling = "inverted",
        axis_name: AxisName = None,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: Rngs = None,
    ) -> None:
        super().__init__(rate, mode, scaling, axis_name, deterministic, rng_collection, rngs)

    def __call__(
        self,
        x: Stream,
        *,
        deterministic: bool | None = None,
        rate: ArrayLike | None = None,
        gate: ArrayLike | None = None,
        rngs: Rngs = None,
    ) -> Stream:
        key, common = self._draw(deterministic, rate, gate, rngs)
        return drop_path(key, x, gate=gate, **common)
