"""Modules that hold a gate."""

from operator import call
from typing import Generic, Literal, overload

from flax import nnx
from jax.typing import ArrayLike

from jaxreg._core import checks
from jaxreg._core.checks import AxisName, Execution, Mode, Scaling
from jaxreg._core.types import Fn, HasAux, Host, PyTree, Shortcut, Stream, X
from jaxreg._depth.gate.rates import RateLike, checked_rate
from jaxreg._depth.gate.residual import drop_path
from jaxreg._flax.signatures import check_named_axes, named_by
from jaxreg._jax.remat import Remat
from jaxreg.nnx._arguments import Rngs, next_key, resolve_flag
from jaxreg.nnx._gated import Gated, Skipping
from jaxreg.nnx._hidden import refuse_hidden_variables
from jaxreg.nnx._in_place import run


def _stored(rate: RateLike) -> RateLike:
    # Under nnx.vmap each block of a stack has a rate of its own.
    checked = checked_rate(rate)
    return checked if isinstance(checked, float) else nnx.data(checked)


class _Wrapper(Skipping, Generic[HasAux]):
    _inner: str  # The attribute that holds what is gated.
    shortcut: Shortcut = None

    def _gated_blocks(self) -> dict[tuple[str | int, ...], bool]:
        return {(self._inner,): False}

    def _check_functions(self) -> None:
        for name in (self._inner, "shortcut"):
            refuse_hidden_variables(name, getattr(self, name))

    # fmt: off
    @overload
    def __call__(
        self: "_Wrapper[Literal[False]]", x: X | Host, *args: object,
        deterministic: bool | None = ..., rate: RateLike | None = ...,
        gate: ArrayLike | None = ..., rngs: Rngs = ..., **kwargs: object,
    ) -> X: ...
    @overload
    def __call__(
        self: "_Wrapper[Literal[True]]", x: X | Host, *args: object,
        deterministic: bool | None = ..., rate: RateLike | None = ...,
        gate: ArrayLike | None = ..., rngs: Rngs = ..., **kwargs: object,
    ) -> tuple[X, PyTree]: ...
    @overload
    def __call__(
        self: "_Wrapper[bool]", x: X | Host, *args: object,
        deterministic: bool | None = ..., rate: RateLike | None = ...,
        gate: ArrayLike | None = ..., rngs: Rngs = ..., **kwargs: object,
    ) -> PyTree: ...
    # fmt: on
    def __call__(
        self,
        x: Stream,
        *args: object,
        deterministic: bool | None = None,
        rate: RateLike | None = None,
        gate: ArrayLike | None = None,
        rngs: Rngs = None,
        **kwargs: object,
    ) -> PyTree:
        """Runs the block.

        Args:
          x: An array, or a pytree of arrays that share the gate. Row gates need the batch on the
            first axis of each.
          *args: Further arguments for the module that it gates.
          deterministic: Overrides the module's flag. It also reaches an inner module whose
            signature names it.
          rate: Overrides the module's rate. It may be traced or staged.
          gate: Booleans to apply as in training, in place of the draw: one, or one for each row.
          rngs: A key or a source of keys, in place of the module's own. It too reaches an inner
            module that names it. A bare key is then that module's alone, if the gate has a stream.
          **kwargs: Further keywords for the module that it gates.

        Returns:
          The output, or `(output, aux)` with `has_aux`.
        """
        self._check_functions()  # Again, since a global or a closure may have been filled since.
        options, inner = self._gate_options(deterministic), getattr(self, self._inner)
        check_named_axes([inner], options.in_axes)
        named = named_by(inner, len(args), deterministic=options.deterministic, rngs=rngs)
        for_gate, for_inner = self._shared_out(rngs, inner_takes_it="rngs" in named)
        kwargs |= named | ({"rngs": for_inner} if "rngs" in named else {})
        rate = checked_rate(self._current_rates() if rate is None else rate)
        key = None if options.deterministic or gate is not None else next_key(self, for_gate)
        shortcut, whole = self.shortcut, self._inner == "layer"
        return run(
            key, call, inner, x, args, kwargs, options, rate, gate, shortcut=shortcut, whole=whole
        )


class Residual(_Wrapper[HasAux]):
    """`shortcut(x) + gate * branch(x)`, with a random gate that can skip the branch.

    It is `jaxreg.residual` as a module, with the same keywords. A dropped branch keeps its batch
    statistics and RNG counters.

    Args:
      branch: A module or a function, called as `branch(x, *args, **kwargs)`. A function may not
        reach NNX variables by itself, since they would get no gradient.
      shortcut: A module or a function of `x`. The default is `x` itself.
      deterministic: True at inference. `train()`, `eval()` and `nnx.view` set it.
      rng_collection: The RNG stream that gates are drawn from.
      rngs: The source of keys, unless each call brings one.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> rngs = nnx.Rngs(0)
      >>> dense = nnx.Linear(2, 2, rngs=rngs)
      >>> block = jaxreg.nnx.Residual(dense, rate=0.1, mode="batch", rngs=rngs)
      >>> block(jnp.ones((1, 2)), gate=False).tolist()
      [[1.0, 1.0]]
    """

    _inner = "branch"

    def __init__(
        self,
        branch: Fn,
        *,
        rate: RateLike,
        mode: Mode,
        scaling: Scaling = "inverted",
        shortcut: Shortcut = None,
        execution: Execution = "auto",
        has_aux: HasAux = False,  # type: ignore[assignment]
        in_axes: PyTree = None,
        aux_axes: PyTree = None,
        axis_name: AxisName = None,
        remat: Remat = "auto",
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: Rngs = None,
    ) -> None:
        super().__init__(deterministic, rng_collection, rngs)
        self._configure(mode, scaling, execution, has_aux, in_axes, aux_axes, axis_name, remat)
        self.rate = _stored(rate)
        self.branch = branch
        self.shortcut = shortcut
        self._check_functions()


class LayerDrop(_Wrapper[HasAux]):
    """`layer(x)` with probability `q = 1 - rate`, and otherwise `x`.

    It is `jaxreg.layer_drop` as a module. It treats state, flags and keys as `Residual` does.

    Args:
      layer: A module or a function with its own residual connections.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> rngs = nnx.Rngs(0)
      >>> dense = nnx.Linear(2, 2, rngs=rngs)
      >>> block = jaxreg.nnx.LayerDrop(dense, rate=0.1, mode="batch", rngs=rngs)
      >>> block(jnp.ones((1, 2)), gate=False).tolist()
      [[1.0, 1.0]]
    """

    _inner = "layer"

    def __init__(
        self,
        layer: Fn,
        *,
        rate: RateLike,
        mode: Mode,
        scaling: Scaling = "none",
        execution: Execution = "auto",
        has_aux: HasAux = False,  # type: ignore[assignment]
        in_axes: PyTree = None,
        aux_axes: PyTree = None,
        axis_name: AxisName = None,
        remat: Remat = "auto",
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: Rngs = None,
    ) -> None:
        super().__init__(deterministic, rng_collection, rngs)
        self._configure(mode, scaling, execution, has_aux, in_axes, aux_axes, axis_name, remat)
        self.rate = _stored(rate)
        self.layer = layer
        self._check_functions()


class DropPath(Gated):
    """`gate * y` for a branch output `y`, as in timm and torchvision.

    It is `jaxreg.drop_path` as a module, and treats flags and keys as `Residual` does. Unlike that,
    it saves no work, since `y` is already computed.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> layer = jaxreg.nnx.DropPath(0.25, mode="row")
      >>> layer(jnp.full(2, 3.0), gate=jnp.array([True, False])).tolist()
      [4.0, 0.0]
    """

    def __init__(
        self,
        rate: RateLike,
        *,
        mode: Mode,
        scaling: Scaling = "inverted",
        axis_name: AxisName = None,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: Rngs = None,
    ) -> None:
        checks.options(mode=mode, scaling=scaling)
        super().__init__(deterministic, rng_collection, rngs)
        self.rate = _stored(rate)
        self.mode = mode
        self.scaling = scaling
        self.axis_name = axis_name

    def __call__(
        self,
        x: X | Host,
        *,
        deterministic: bool | None = None,
        rate: RateLike | None = None,
        gate: ArrayLike | None = None,
        rngs: Rngs = None,
    ) -> X:
        """Gates a branch output `x`. The keywords are those of `Residual.__call__`.

        Returns:
          `x`, scaled where it is kept and zero where it is dropped.
        """
        deterministic = resolve_flag(self, "deterministic", deterministic)
        return drop_path(
            None if deterministic or gate is not None else next_key(self, rngs),
            x,
            rate=self._current_rates() if rate is None else rate,
            mode=self.mode,
            deterministic=deterministic,
            scaling=self.scaling,
            axis_name=self.axis_name,
            gate=gate,
        )
