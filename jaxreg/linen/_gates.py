"""Modules that hold a gate."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from jaxreg._functional.batch_axes import by_name
from jaxreg._functional.block import Block
from jaxreg._functional.checks import AxisName, Execution, Mode, Scaling
from jaxreg._functional.drop_path import drop_path
from jaxreg._functional.signatures import check_named_axes, named_by
from jaxreg._functional.streams import Stream
from jaxreg._xla.remat import Remat
from jaxreg.linen._arguments import resolve_flag, thawed
from jaxreg.linen._in_place import run


def _draw(
    module: Any, deterministic: Any, rate: Any, gate: Any, key: Any
) -> tuple[Any, dict[str, Any]]:
    """This call's key, and the keywords that every gated function takes."""
    deterministic = resolve_flag(module, "deterministic", deterministic)
    if key is None and gate is None and not deterministic:
        key = module.make_rng(module.rng_collection)
    return key, {
        "rate": module.rate if rate is None else rate,
        "mode": module.mode,
        "deterministic": deterministic,
        "axis_name": module.axis_name,
    }


class _Wrapper(nn.Module):
    _: KW_ONLY
    rate: ArrayLike
    mode: Mode
    execution: Execution = "auto"
    has_aux: bool = False
    in_axes: Any = None
    aux_axes: Any = None
    axis_name: AxisName = None
    remat: Remat = "auto"
    deterministic: bool | None = None
    rng_collection: str = "dropout"

    def __post_init__(self) -> None:
        self.in_axes = by_name(self.in_axes)  # Linen flattens its fields as pytrees.
        super().__post_init__()

    @nn.nowrap
    def _wrapped(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        """What is gated, and the `Block` options that say how it joins the input."""
        raise NotImplementedError

    @nn.compact
    def __call__(
        self,
        x: Stream,
        *args: Any,
        deterministic: bool | None = None,
        rate: ArrayLike | None = None,
        gate: ArrayLike | None = None,
        gate_key: jax.Array | None = None,
        **kwargs: Any,
    ) -> Any:
        key, common = _draw(self, deterministic, rate, gate, gate_key)
        inner, joining = self._wrapped()
        check_named_axes(inner, self.in_axes)
        block = Block(
            execution=self.execution,
            has_aux=self.has_aux,
            in_axes=thawed(self.in_axes),
            aux_axes=thawed(self.aux_axes),
            remat=self.remat,
            **common,
            **joining,
        )
        # Linen refuses a flag that a module has from both its constructor and its call.
        if getattr(inner, "deterministic", None) is None:
            kwargs |= named_by(inner, len(args), deterministic=block.deterministic)
        return run(
            block,
            key,
            lambda own, /, *a, **k: own._wrapped()[0](*a, **k),
            self,
            x,
            args,
            gate,
            kwargs,
        )


class Residual(_Wrapper):
    """`shortcut(x) + gate * branch(x)`. The fields are the arguments of `jaxreg.residual`.

    Call it as `module(x, *args, deterministic=None, rate=None, gate=None, gate_key=None,
    **kwargs)`. `rate` overrides the module's and may be traced. `gate` applies as in training, in
    place of the draw. `gate_key` is the key of the draw, in place of one from `rng_collection`.
    `deterministic` also reaches a branch whose signature names it.
    """

    branch: Callable[..., Any]
    _: KW_ONLY
    scaling: Scaling = "inverted"
    shortcut: Any = None

    @nn.nowrap
    def _wrapped(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return self.branch, {"scaling": self.scaling, "shortcut": self.shortcut}


class LayerDrop(_Wrapper):
    """`layer(x)` if kept and `x` if dropped, as `jaxreg.layer_drop`. Call it as `Residual`."""

    layer: Callable[..., Any]

    @nn.nowrap
    def _wrapped(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return self.layer, {"scaling": "none", "replace": True}


class DropPath(nn.Module):
    """Gates a branch that is already computed, as `jaxreg.drop_path`. It saves no work."""

    rate: ArrayLike
    _: KW_ONLY
    mode: Mode
    scaling: Scaling = "inverted"
    axis_name: AxisName = None
    deterministic: bool | None = None
    rng_collection: str = "dropout"

    def __call__(
        self,
        x: Stream,
        deterministic: bool | None = None,
        *,
        rate: ArrayLike | None = None,
        gate: ArrayLike | None = None,
        gate_key: jax.Array | None = None,
    ) -> Stream:
        key, common = _draw(self, deterministic, rate, gate, gate_key)
        if self.is_initializing() and self.axis_name is not None:
            common["axis_name"] = ()  # init may run outside the mesh.
        return drop_path(key, x, scaling=self.scaling, gate=gate, **common)
