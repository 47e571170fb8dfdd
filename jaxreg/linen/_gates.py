"""Modules that hold a gate."""

from dataclasses import KW_ONLY
from typing import ClassVar, Generic, Literal, overload

import flax.linen as nn
from jax.typing import ArrayLike

from jaxreg._core.checks import AxisName, Execution, Mode, Scaling
from jaxreg._core.types import Fn, HasAux, Host, Key, PyTree, Shortcut, Stream, X
from jaxreg._depth.gate.rates import RateLike
from jaxreg._depth.gate.residual import drop_path
from jaxreg._depth.gate.rows import by_name
from jaxreg._flax.signatures import check_named_axes, named_by
from jaxreg._jax.remat import Remat
from jaxreg.linen._arguments import gate_options, key_for, offered_flag, resolve_flag
from jaxreg.linen._in_place import run


class _Wrapper(nn.Module, Generic[HasAux]):
    _inner: ClassVar[str]  # The field that holds what is gated.
    _: KW_ONLY
    rate: RateLike
    mode: Mode
    execution: Execution = "auto"
    has_aux: HasAux = False  # type: ignore[assignment]
    in_axes: PyTree = None
    aux_axes: PyTree = None
    axis_name: AxisName = None
    remat: Remat = "auto"
    deterministic: bool | None = None
    rng_collection: str = "dropout"

    def __post_init__(self) -> None:
        self.in_axes = by_name(self.in_axes)  # Linen flattens its fields as pytrees.
        super().__post_init__()

    # fmt: off
    @overload
    def __call__(
        self: "_Wrapper[Literal[False]]", x: X | Host, *args: object,
        deterministic: bool | None = ..., rate: RateLike | None = ...,
        gate: ArrayLike | None = ..., gate_key: Key = ..., **kwargs: object,
    ) -> X: ...
    @overload
    def __call__(
        self: "_Wrapper[Literal[True]]", x: X | Host, *args: object,
        deterministic: bool | None = ..., rate: RateLike | None = ...,
        gate: ArrayLike | None = ..., gate_key: Key = ..., **kwargs: object,
    ) -> tuple[X, PyTree]: ...
    @overload
    def __call__(
        self: "_Wrapper[bool]", x: X | Host, *args: object,
        deterministic: bool | None = ..., rate: RateLike | None = ...,
        gate: ArrayLike | None = ..., gate_key: Key = ..., **kwargs: object,
    ) -> PyTree: ...
    # fmt: on
    @nn.compact
    def __call__(
        self,
        x: Stream,
        *args: object,
        deterministic: bool | None = None,
        rate: RateLike | None = None,
        gate: ArrayLike | None = None,
        gate_key: Key = None,
        **kwargs: object,
    ) -> PyTree:
        """Runs the block.

        Args:
          x: An array, or a pytree of arrays that share the gate. Row gates need the batch on the
            first axis of each.
          *args: Further arguments for the module that it gates.
          deterministic: True at inference, if the module was not given it. It also reaches an inner
            module whose signature names it.
          rate: Overrides the module's rate. It may be traced or staged.
          gate: Booleans to apply as in training, in place of the draw: one, or one for each row.
          gate_key: The key of the draw, in place of one from `rng_collection`.
          **kwargs: Further keywords for the module that it gates.

        Returns:
          The output, or `(output, aux)` with `has_aux`.
        """
        options, inner = gate_options(self, deterministic), getattr(self, self._inner)
        check_named_axes([inner], self.in_axes)
        kwargs |= named_by(inner, len(args), deterministic=offered_flag(inner, options))
        key = key_for(self, gate_key, draws=gate is None and not options.deterministic)

        def call(own: nn.Module, /, *args: object, **kwargs: object) -> PyTree:
            return getattr(own, self._inner)(*args, **kwargs)

        rate = self.rate if rate is None else rate
        shortcut, whole = getattr(self, "shortcut", None), self._inner == "layer"
        return run(
            key, call, self, x, args, kwargs, options, rate, gate, shortcut=shortcut, whole=whole
        )


class Residual(_Wrapper[HasAux]):
    """`shortcut(x) + gate * branch(x)`, with a random gate that can skip the branch.

    It is `jaxreg.residual` as a module, with the same keywords. A dropped branch keeps its batch
    statistics. During `init` it always runs.

    Args:
      branch: A module or a function, called as `branch(x, *args, **kwargs)`.
      shortcut: A module or a function of `x`. The default is `x` itself.
      deterministic: True at inference. Give it here or to the call, and not to both.
      rng_collection: The RNG stream that gates are drawn from.

    Example:
      >>> import flax.linen as nn, jax, jaxreg.linen
      >>> block = jaxreg.linen.Residual(nn.Dense(2), rate=0.1, mode="batch", deterministic=False)
      >>> x = jax.numpy.ones((1, 2))
      >>> variables = block.init(jax.random.key(0), x)
      >>> block.apply(variables, x, gate=False).tolist()
      [[1.0, 1.0]]
    """

    branch: Fn
    _: KW_ONLY
    scaling: Scaling = "inverted"
    shortcut: Shortcut = None
    _inner = "branch"


class LayerDrop(_Wrapper[HasAux]):
    """`layer(x)` with probability `q = 1 - rate`, and otherwise `x`.

    It is `jaxreg.layer_drop` as a module. It treats state, flags and keys as `Residual` does.

    Args:
      layer: A module or a function with its own residual connections.

    Example:
      >>> import flax.linen as nn, jax, jaxreg.linen
      >>> block = jaxreg.linen.LayerDrop(nn.Dense(2), rate=0.1, mode="batch", deterministic=False)
      >>> x = jax.numpy.ones((1, 2))
      >>> variables = block.init(jax.random.key(0), x)
      >>> block.apply(variables, x, gate=False).tolist()
      [[1.0, 1.0]]
    """

    layer: Fn
    _: KW_ONLY
    scaling: Scaling = "none"
    _inner = "layer"


class DropPath(nn.Module):
    """`gate * y` for a branch output `y`, as in timm and torchvision.

    It is `jaxreg.drop_path` as a module, and treats flags and keys as `Residual` does. Unlike that,
    it saves no work, since `y` is already computed.

    Example:
      >>> import jax.numpy as jnp, jaxreg.linen
      >>> layer = jaxreg.linen.DropPath(0.25, mode="row", deterministic=False)
      >>> layer.apply({}, jnp.full(2, 3.0), gate=jnp.array([True, False])).tolist()
      [4.0, 0.0]
    """

    rate: RateLike
    _: KW_ONLY
    mode: Mode
    scaling: Scaling = "inverted"
    axis_name: AxisName = None
    deterministic: bool | None = None
    rng_collection: str = "dropout"

    def __call__(
        self,
        x: X | Host,
        deterministic: bool | None = None,
        *,
        rate: RateLike | None = None,
        gate: ArrayLike | None = None,
        gate_key: Key = None,
    ) -> X:
        """Gates a branch output `x`. The keywords are those of `Residual.__call__`.

        Returns:
          `x`, scaled where it is kept and zero where it is dropped.
        """
        deterministic = resolve_flag(self, "deterministic", deterministic)
        return drop_path(
            key_for(self, gate_key, draws=gate is None and not deterministic),
            x,
            rate=self.rate if rate is None else rate,
            mode=self.mode,
            deterministic=deterministic,
            scaling=self.scaling,
            axis_name=() if self.is_initializing() else self.axis_name,  # It may be off the mesh.
            gate=gate,
        )
