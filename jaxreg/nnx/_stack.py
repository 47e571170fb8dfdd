"""A scanned stack of gated NNX layers."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxreg._core import checks
from jaxreg._core.checks import AxisName, Execution, Scaling, StackMode
from jaxreg._core.types import HasAux, Host, PyTree, Stream, X
from jaxreg._depth.gate.options import GatesLike
from jaxreg._depth.gate.rates import RatesLike, checked_rates
from jaxreg._depth.stack.layers import Stack, stacked_depth
from jaxreg._flax.signatures import blocks_of, call_block, check_named_axes, named_by, takes_scale
from jaxreg._jax.remat import Remat
from jaxreg.nnx._arguments import Rngs, next_key
from jaxreg.nnx._gated import Skipping
from jaxreg.nnx._write_back import changed


class LayerStack(Skipping, Generic[HasAux]):
    """`x = layer_i(x, scale_i) if gate_i else x`, for each layer `i` of a scanned stack.

    It is `jaxreg.scan_layers` as a module, and treats flags and keys as `Residual` does. A layer
    returns `x + scale * f(x)`. A dropped one keeps its batch statistics, RNG counters and cache,
    and sows zeros.

    Args:
      blocks: The layers, in a list or as one module whose variables are stacked on axis 0, as
        `nnx.vmap` makes it. That module is kept in `self.blocks`, and their number in
        `self.length`. Each is called as `layer(x, scale, *args, **kwargs)`. With `scaling="none"`
        its signature may leave out `scale`.
      pattern: The names of a layer's submodules or methods, to run in turn in place of the layer
        itself. Each is then a block with a gate of its own.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> class Layer(nnx.Module):
      ...     def __init__(self, shift):
      ...         self.shift = nnx.Param(jnp.array(shift))
      ...     def __call__(self, x, scale):
      ...         return x + scale * self.shift[...]
      >>> stack = jaxreg.nnx.LayerStack([Layer(2.0), Layer(4.0)], rates=0.5, mode="fixed-depth")
      >>> float(stack(10.0, gates=[False, True]))
      18.0
      >>> float(stack(10.0, deterministic=True, layers=[1]))
      14.0
    """

    _rate_name = "rates"
    _modes = StackMode

    def __init__(
        self,
        blocks: nnx.Module | Iterable[nnx.Module],
        *,
        rates: RatesLike,
        mode: StackMode,
        pattern: Sequence[str] | None = None,
        scaling: Scaling = "inverted",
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
        self._configure(mode, scaling, execution, has_aux, in_axes, aux_axes, axis_name, remat)
        self.blocks, length = _stacked(blocks)
        parts = blocks_of(self.blocks, pattern)
        for part in parts:
            takes_scale(part, scaling)
        check_named_axes(parts, in_axes)
        self.pattern = None if pattern is None else tuple(pattern)
        self.length = length or len(checked_rates(rates))
        checked = checked_rates(rates, self.length, self.length * len(parts))
        self.rates = (
            tuple(checked.tolist()) if isinstance(checked, np.ndarray) else nnx.data(checked)
        )
        super().__init__(deterministic, rng_collection, rngs)

    # fmt: off
    @overload
    def __call__(
        self: "LayerStack[Literal[False]]", x: X | Host, *args: object,
        deterministic: bool | None = ..., rates: RatesLike | None = ...,
        gates: GatesLike | None = ..., layers: Sequence[int] | None = ...,
        per_layer: Mapping[str, PyTree] | None = ..., rngs: Rngs = ...,
        return_gates: Literal[False] = ..., return_streams: Literal[False] = ..., **kwargs: object,
    ) -> X: ...
    @overload
    def __call__(
        self: "LayerStack[Literal[True]]", x: X | Host, *args: object,
        deterministic: bool | None = ..., rates: RatesLike | None = ...,
        gates: GatesLike | None = ..., layers: Sequence[int] | None = ...,
        per_layer: Mapping[str, PyTree] | None = ..., rngs: Rngs = ...,
        return_gates: Literal[False] = ..., return_streams: Literal[False] = ..., **kwargs: object,
    ) -> tuple[X, PyTree]: ...
    @overload
    def __call__(
        self, x: X | Host, *args: object,
        deterministic: bool | None = ..., rates: RatesLike | None = ...,
        gates: GatesLike | None = ..., layers: Sequence[int] | None = ...,
        per_layer: Mapping[str, PyTree] | None = ..., rngs: Rngs = ...,
        return_gates: bool = ..., return_streams: bool = ..., **kwargs: object,
    ) -> PyTree: ...
    # fmt: on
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
        rngs: Rngs = None,
        **kwargs: object,
    ) -> PyTree:
        """Runs the stack. Keywords that are not described here are those of `jaxreg.scan_layers`.

        Args:
          deterministic: Overrides the module's flag. It also reaches a layer whose signature names
            it.
          rngs: As in `Residual.__call__`. A layer that names it gets streams of its own.
          rates: Overrides the module's rates.
          **kwargs: Further keywords, the same for every layer. In a pattern, each goes to the
            blocks that take it.

        Returns:
          The output, or a tuple of it and the `aux`, gates and streams that were asked for.
        """
        options, parts = self._gate_options(deterministic), blocks_of(self.blocks, self.pattern)
        rates = self._current_rates() if rates is None else rates
        stack = Stack(
            options=options,
            rates=rates,
            depth=self.length,
            gates=gates,
            layers=layers,
            per_layer=per_layer,
            return_gates=return_gates,
            return_streams=return_streams,
        )
        takes_rngs = any(named_by(part, 0, rngs=rngs) for part in parts)
        for_gates, for_layers = self._shared_out(rngs, inner_takes_it=takes_rngs)
        key = next_key(self, for_gates) if stack.needs_key else None
        keys = _stream_keys(for_layers, (self.length, len(parts))) if takes_rngs else {}
        graphdef, state = nnx.split(self.blocks)

        def block(index: int, own: PyTree, x: Stream, /, *args: object, **kwargs: object) -> PyTree:
            layer = nnx.merge(graphdef, own["blocks"], copy=True)
            parts = blocks_of(layer, self.pattern)
            args = args if takes_scale(parts[index], self.scaling) else args[1:]
            streams = {name: keys[index] for name, keys in own["keys"].items()}
            offered = {
                "deterministic": options.deterministic,
                "rngs": nnx.Rngs(**streams) if streams else None,
            }
            y = call_block(parts, index, x, args, kwargs, **offered)
            return y, own | {"blocks": nnx.state(layer)}

        blocks = [functools.partial(block, index) for index in range(len(parts))]
        out, after = stack(key, blocks, {"blocks": state, "keys": keys}, x, args, kwargs)
        nnx.update(self.blocks, changed(state, after["blocks"]))
        return out

    def _gated_blocks(self) -> dict[tuple[str | int, ...], bool]:
        return {("blocks",): True} | {("blocks", name): True for name in self.pattern or ()}


def _stacked(blocks: PyTree) -> tuple[PyTree, int | None]:
    """One module that holds every layer, and their number if its variables show it."""
    if isinstance(blocks, nnx.Module) and not isinstance(blocks, nnx.List):
        return blocks, stacked_depth({"blocks": nnx.state(blocks)})
    blocks = list(blocks) if isinstance(blocks, Iterable) else [blocks]
    if not blocks or not all(isinstance(block, nnx.Module) for block in blocks):
        raise TypeError(
            f"blocks={blocks!r} is not a list of NNX modules. Pass [Layer(...) for _ in range(n)], "
            "or one module made by nnx.vmap."
        )
    graphdefs, states = zip(*map(nnx.split, blocks), strict=True)
    _check_alike_and_apart(blocks, graphdefs, states)
    state = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
    for _, variable in nnx.to_flat_state(state):
        if isinstance(variable, nnx.Variable) and (spec := getattr(variable, "out_sharding", None)):
            variable.set_metadata(out_sharding=(None, *spec))
    return nnx.merge(graphdefs[0], state), len(blocks)


def _check_alike_and_apart(
    blocks: Sequence[nnx.Module], graphdefs: Sequence[object], states: Sequence[nnx.State]
) -> None:
    shapes = [list(map(jnp.shape, jax.tree.leaves(state))) for state in states]
    owners: dict[int, int] = {}
    for index, block in enumerate(blocks):
        if graphdefs[index] != graphdefs[0] or shapes[index] != shapes[0]:
            raise ValueError(
                f"blocks[{index}] differs from blocks[0] in its class, shapes or attributes, but "
                "one scan runs them all. Pass what varies through per_layer=, define stored "
                "functions once outside the constructor, or put unlike blocks into one layer and "
                "name them in pattern=."
            )
        for path, node in nnx.iter_graph(block):
            if isinstance(node, nnx.Variable) and owners.setdefault(id(node), index) != index:
                raise ValueError(
                    f"blocks[{index}] shares {'.'.join(map(str, path))} with an earlier layer, but "
                    "stacking gives each a copy. Build each layer anew, store rngs.fork() in place "
                    "of rngs, and pass shared weights as an argument of the call."
                )


def _stream_keys(rngs: Rngs, shape: tuple[int, int]) -> dict[str, jax.Array]:
    """For each stream of a call's `rngs`, a key for each block of each layer."""
    if isinstance(rngs, nnx.Rngs):
        return {name: jax.random.split(source(), shape) for name, source in rngs.items()}
    key = rngs() if isinstance(rngs, nnx.RngStream) else checks.key(rngs)
    return {"default": jax.random.split(key, shape)}
