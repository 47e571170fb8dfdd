"""A scanned stack of gated NNX layers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxreg._functional import stack_checks
from jaxreg._functional.checks import AxisName, Execution, Scaling
from jaxreg._functional.signatures import check_named_axes, named_by
from jaxreg._functional.stack import Stack
from jaxreg._functional.stack_checks import StackMode
from jaxreg._functional.stack_gates import checked_rates, layer_keys
from jaxreg._functional.stack_signatures import takes_scale
from jaxreg._xla.remat import Remat
from jaxreg._xla.tracing import is_traced
from jaxreg.nnx._arguments import Rngs, next_key, plain_axes, resolve_flag, static_axes, stream
from jaxreg.nnx._in_place import _changed
from jaxreg.nnx._rates import Gated


class LayerStack(Gated):
    """`x = layer_i(x, scale_i) if gate_i else x`, scanned as in `jaxreg.scan_layers`.

    A dropped layer keeps its batch statistics, RNG counters and cache, and sows zeros.

    Args:
      blocks: The layers, in a list or as one module whose variables are stacked on axis 0, as
        `nnx.vmap` makes it. That module is kept in `self.blocks`, and their number in
        `self.length`. Each is called as `layer(x, scale, *args, **kwargs)`. With `scaling="none"`
        its signature may leave out `scale`.
      rates: The drop probability of each layer, or one for all.
      mode: `"fixed-depth"`, `"batch"`, `"row"` or `"subset"`. This and the keywords up to `remat`
        are those of `jaxreg.scan_layers`.
      deterministic: True for inference. `train()`, `eval()` and `nnx.view` set it.
      rng_collection: The stream of `rngs` that the gates are drawn from.
      rngs: The source of keys, unless the call gives one.

    Example:
      >>> class Layer(nnx.Module):
      ...     def __init__(self, shift):
      ...         self.shift = nnx.Param(jnp.array(shift))
      ...     def __call__(self, x, scale):
      ...         return x + scale * self.shift[...]
      >>> stack = LayerStack([Layer(2.0), Layer(4.0)], rates=0.5, mode="fixed-depth")
      >>> float(stack(10.0, gates=[False, True]))
      18.0
      >>> float(stack(10.0, deterministic=True, layers=[1]))
      14.0
    """

    _rate_name = "rates"

    def __init__(
        self,
        blocks: nnx.Module | Iterable[nnx.Module],
        *,
        rates: ArrayLike | Sequence[float],
        mode: StackMode,
        scaling: Scaling = "inverted",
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
        stack_checks.options(mode=mode, scaling=scaling, execution=execution, remat=remat)
        self.blocks, length = _stacked(blocks)
        takes_scale(self.blocks, scaling)
        check_named_axes(self.blocks, in_axes)
        checked = checked_rates(rates, length)
        self.length = len(checked)
        self.rates = nnx.data(checked) if is_traced(checked) else tuple(checked.tolist())
        self.mode = mode
        self.scaling = scaling
        self.execution = execution
        self.has_aux = has_aux
        self.in_axes = static_axes(tuple(in_axes) if isinstance(in_axes, list) else in_axes)
        self.aux_axes = static_axes(aux_axes)
        self.axis_name = axis_name
        self.remat = remat
        self.deterministic = deterministic
        self.rng_collection = rng_collection
        self.rngs = nnx.data(None if rngs is None else stream(rngs, rng_collection).fork())

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch the gates.

        Args:
          deterministic: True for inference.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def __call__(
        self,
        x: Any,
        *args: Any,
        deterministic: bool | None = None,
        rates: ArrayLike | Sequence[float] | None = None,
        gates: ArrayLike | Sequence[bool] | None = None,
        layers: Sequence[int] | None = None,
        per_layer: Mapping[str, Any] | None = None,
        rngs: Rngs = None,
        **kwargs: Any,
    ) -> Any:
        """Runs the stack. `gates`, `layers` and `per_layer` are as in `jaxreg.scan_layers`.

        `rates` overrides the module's. `deterministic` and `rngs` also reach a layer whose
        signature names them, and each layer then gets streams of its own.
        """
        stack = Stack(
            rates=checked_rates(self._current_rates() if rates is None else rates, self.length),
            mode=self.mode,
            deterministic=resolve_flag(self, "deterministic", deterministic),
            scaling=self.scaling,
            execution=self.execution,
            has_aux=self.has_aux,
            in_axes=plain_axes(self.in_axes),
            aux_axes=plain_axes(self.aux_axes),
            axis_name=self.axis_name,
            remat=self.remat,
            gates=gates,
            layers=layers,
            per_layer=per_layer,
        )
        key = next_key(self, rngs) if stack.needs_key else None
        has_scale = takes_scale(self.blocks, self.scaling)
        graphdef, state = nnx.split(self.blocks)
        named = named_by(
            self.blocks, len(args) + has_scale, deterministic=stack.deterministic, rngs=rngs
        )
        keys = None if named.pop("rngs", None) is None else _stream_keys(rngs, self.length)

        def layer(own: Any, x: Any, scale: jax.Array, /, *args: Any, **kwargs: Any) -> Any:
            block = nnx.merge(graphdef, own["blocks"], copy=True)
            if keys is not None:
                kwargs["rngs"] = nnx.Rngs(**own["keys"])
            y = block(x, *[scale][:has_scale], *args, **kwargs)
            return y, {"blocks": nnx.state(block)}

        out, after = stack(key, layer, {"blocks": state, "keys": keys}, x, args, kwargs | named)
        nnx.update(self.blocks, _changed(state, after["blocks"]))
        return out

    def _gated_blocks(self) -> dict[tuple[str | int, ...], bool]:
        return {("blocks",): True}


def _stacked(blocks: Any) -> tuple[Any, int | None]:
    """One module that holds every layer, and their number if its variables show it."""
    if isinstance(blocks, nnx.Module) and not isinstance(blocks, nnx.List):
        return blocks, stack_checks.depth({"blocks": nnx.state(blocks)})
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


def _check_alike_and_apart(blocks: Any, graphdefs: Any, states: Any) -> None:
    shapes = [list(map(jnp.shape, jax.tree.leaves(state))) for state in states]
    owners: dict[int, int] = {}
    for index, block in enumerate(blocks):
        if graphdefs[index] != graphdefs[0] or shapes[index] != shapes[0]:
            raise ValueError(
                f"blocks[{index}] differs from blocks[0] in its class, shapes or attributes, but "
                "one scan runs them all. Pass what varies through per_layer=, define stored "
                "functions once outside the constructor, or use a stack for each kind."
            )
        for path, node in nnx.iter_graph(block):
            if isinstance(node, nnx.Variable) and owners.setdefault(id(node), index) != index:
                raise ValueError(
                    f"blocks[{index}] shares {'.'.join(map(str, path))} with an earlier layer, but "
                    "stacking gives each a copy. Build each layer anew, store rngs.fork() in place "
                    "of rngs, and pass shared weights as an argument of the call."
                )


def _stream_keys(rngs: Any, length: int) -> dict[str, jax.Array]:
    """For each stream of a call's `rngs`, a key for each layer."""
    if isinstance(rngs, nnx.Rngs):
        return {name: jax.random.split(source(), length) for name, source in rngs.items()}
    keys = layer_keys(rngs if isinstance(rngs, jax.Array) else rngs(), length)
    return {"default": jax.vmap(lambda key: jax.random.fold_in(key, 1))(keys)}  # Not the gates'.
