"""A scanned stack of gated Linen layers."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Generic, Literal, overload

import flax.linen as nn
import jax
import numpy as np

from jaxreg._core import checks
from jaxreg._core.checks import AxisName, Execution, Scaling, StackMode
from jaxreg._core.types import BranchState, HasAux, Host, PyTree, Stream, WithState, X
from jaxreg._depth.gate.options import GatesLike
from jaxreg._depth.gate.rates import RatesLike, checked_rates
from jaxreg._depth.gate.rows import by_name
from jaxreg._depth.stack.layers import Stack
from jaxreg._flax.closures import refuse_captured_state
from jaxreg._flax.lift import Pure, lifted
from jaxreg._flax.signatures import blocks_of, call_block, check_named_axes, takes_scale
from jaxreg._jax.remat import Remat
from jaxreg.linen._arguments import gate_options, offered_flag

_HOW_TO_SHARE = (
    "To share its weights, make them with self.param outside the stack, and pass them as an "
    "argument of the call."
)
_CHANGES_OUTSIDE = (
    "The layer creates or changes the variables of a module outside the stack, such as one that "
    f"it gets as an argument. For a copy in each layer, build it inside the layer. {_HOW_TO_SHARE}"
)


class LayerStack(nn.Module, Generic[HasAux]):
    """`x = layer_i(x, scale_i) if gate_i else x`, for each layer `i` of a scanned stack.

    It is `jaxreg.scan_layers` as a module, and treats flags and keys as `Residual` does. A layer
    returns `x + scale * f(x)`. Its variables are stacked on axis 0 and every RNG stream is split,
    as under `nn.scan`. A dropped layer keeps its batch statistics and cache, and sows zeros.
    During `init` every layer runs.

    Args:
      layer: A module, called as `layer(x, scale, *args, **kwargs)`. With `scaling="none"` its
        signature may leave out `scale`.
      length: The number of layers. If None, `len(rates)`.
      pattern: The names of a layer's submodules or methods, to run in turn in place of the layer
        itself. Each is then a block with a gate of its own.
      partition_name: The name of the layer axis in `nn.Partitioned` variables.

    Example:
      >>> import flax.linen as nn, jax, jaxreg.linen, numpy as np
      >>> stack = jaxreg.linen.LayerStack(
      ...     nn.Dense(4), 3, rates=0.2, mode="fixed-depth", scaling="none")
      >>> variables = stack.init(jax.random.key(0), np.ones((1, 4)), deterministic=True)
      >>> variables["params"]["layer"]["kernel"].shape
      (3, 4, 4)
    """

    layer: nn.Module
    length: int | None = None
    _: KW_ONLY
    rates: RatesLike
    mode: StackMode
    pattern: Sequence[str] | None = None
    scaling: Scaling = "inverted"
    execution: Execution = "auto"
    has_aux: HasAux = False  # type: ignore[assignment]
    in_axes: PyTree = None
    aux_axes: PyTree = None
    axis_name: AxisName = None
    remat: Remat = "auto"
    deterministic: bool | None = None
    rng_collection: str = "dropout"
    partition_name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.layer, nn.Module):
            raise TypeError(f"layer={self.layer!r} is not a Linen module. Pass Layer(...), built.")
        if isinstance(self.rates, np.ndarray) and self.rates.ndim == 1:
            self.rates = tuple(self.rates.tolist())  # A module must be hashable to be static.
        self.in_axes = by_name(self.in_axes)  # Linen flattens its fields as pytrees.
        super().__post_init__()

    # fmt: off
    @overload
    def __call__(
        self: "LayerStack[Literal[False]]", x: X | Host, *args: object,
        deterministic: bool | None = ..., rates: RatesLike | None = ...,
        gates: GatesLike | None = ..., layers: Sequence[int] | None = ...,
        per_layer: Mapping[str, PyTree] | None = ...,
        return_gates: Literal[False] = ..., return_streams: Literal[False] = ..., **kwargs: object,
    ) -> X: ...
    @overload
    def __call__(
        self: "LayerStack[Literal[True]]", x: X | Host, *args: object,
        deterministic: bool | None = ..., rates: RatesLike | None = ...,
        gates: GatesLike | None = ..., layers: Sequence[int] | None = ...,
        per_layer: Mapping[str, PyTree] | None = ...,
        return_gates: Literal[False] = ..., return_streams: Literal[False] = ..., **kwargs: object,
    ) -> tuple[X, PyTree]: ...
    @overload
    def __call__(
        self, x: X | Host, *args: object,
        deterministic: bool | None = ..., rates: RatesLike | None = ...,
        gates: GatesLike | None = ..., layers: Sequence[int] | None = ...,
        per_layer: Mapping[str, PyTree] | None = ...,
        return_gates: bool = ..., return_streams: bool = ..., **kwargs: object,
    ) -> PyTree: ...
    # fmt: on
    @nn.compact
    def __call__(
        self,
        x: Stream,
        *args: object,
        deterministic: bool | None = None,
        rates: RatesLike | None = None,
        gates: GatesLike | None = None,
        layers: Sequence[int] | None = None,
        per_layer: Mapping[str, PyTree] | None = None,
        return_gates: bool = False,
        return_streams: bool = False,
        **kwargs: object,
    ) -> PyTree:
        """Runs the stack. Keywords that are not described here are those of `jaxreg.scan_layers`.

        Args:
          deterministic: True at inference, if the module was not given it. It also reaches a layer
            whose signature names it.
          rates: Overrides the module's rates.
          **kwargs: Further keywords, the same for every layer. In a pattern, each goes to the
            blocks that take it.

        Returns:
          The output, or a tuple of it and the `aux`, gates and streams that were asked for.
        """
        options, length = gate_options(self, deterministic), self._length()
        rates = self.rates if rates is None else rates
        stack = Stack(
            options=options,
            rates=rates,
            depth=length,
            gates=gates,
            layers=layers,
            per_layer=per_layer,
            return_gates=return_gates,
            return_streams=return_streams,
        )
        if self.is_initializing():
            # Parameters made behind a gate would come back as zeros wherever it is off.
            inference = dataclasses.replace(options, deterministic=True)
            stack = dataclasses.replace(stack, options=inference, gates=None, layers=None)
        key = self.make_rng(self.rng_collection) if stack.needs_key else None
        axis = {nn.PARTITION_NAME: self.partition_name}

        def carry(pure: Pure, variables: BranchState, rngs: PyTree) -> WithState:
            def block(
                index: int, own: PyTree, x: Stream, /, *args: object, **kwargs: object
            ) -> PyTree:
                def call(stack: "LayerStack[bool]") -> PyTree:
                    parts = blocks_of(stack.layer, self.pattern)
                    check_named_axes(parts, self.in_axes)
                    own = args if takes_scale(parts[index], self.scaling) else args[1:]
                    flag = offered_flag(parts[index], options)
                    return call_block(parts, index, x, own, kwargs, deterministic=flag)

                # Linen's counters start again for each block, so its keys must differ.
                keys = jax.tree.map(lambda key: jax.random.fold_in(key, index), own["rngs"])
                with refuse_captured_state(_CHANGES_OUTSIDE):
                    y, after = pure(own["variables"], keys if index else own["rngs"], call)
                return y, own | {"variables": after}

            state = {
                "variables": nn.meta.remove_axis(variables, 0, axis),
                "rngs": jax.tree.map(lambda key: jax.random.split(key, length), rngs),
            }
            blocks = [functools.partial(block, i) for i in range(len(self.pattern or [None]))]
            out, after = stack(key, blocks, state, x, args, kwargs)
            return out, nn.meta.add_axis(after["variables"], 0, axis)

        _refuse_sharing(self.layer)
        out = lifted(carry, self)
        _refuse_sharing(self.layer)  # During init, its parameters exist only now.
        return out

    @nn.nowrap
    def _length(self) -> int:
        if self.length is not None:
            return checks.count("length", self.length)
        if not isinstance(self.rates, Sequence) and np.ndim(*jax.tree.leaves(self.rates)) == 0:
            raise ValueError(
                "length=None, and one rate does not say how many layers there are. "
                "Pass length=, or a rate for each layer."
            )
        return len(checked_rates(self.rates))


def _refuse_sharing(layer: nn.Module) -> None:
    for module in _held_by(layer):
        is_outside = module.scope is not None and module.path[: len(layer.path)] != layer.path
        if is_outside and jax.tree.leaves(module.variables):
            raise ValueError(
                f"The layer holds {'/'.join(module.path)}, which was built outside it, so all "
                "layers would seem to share it while each had a copy. For a copy in each layer, "
                f"build it inside the layer, or with parent=None. {_HOW_TO_SHARE}"
            )


def _held_by(module: nn.Module) -> Iterator[nn.Module]:
    """The modules in its fields, and in theirs."""
    names = [field.name for field in dataclasses.fields(module) if field.name != "parent"]
    for leaf in jax.tree.leaves([getattr(module, name) for name in names]):
        if isinstance(leaf, nn.Module):
            yield leaf
            yield from _held_by(leaf)
