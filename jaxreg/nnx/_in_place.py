"""Gates for an NNX module that already exists, with its state carried through them."""

from collections.abc import Sequence
from types import UnionType
from typing import Literal, Unpack, overload

import jax
from flax import nnx
from jax.typing import ArrayLike

from jaxreg._core.checks import AxisName, Execution, Mode, Scaling, Schedule, StackMode
from jaxreg._core.key_order import KeyOrder
from jaxreg._core.types import (
    Args,
    Aux,
    Fn,
    FnWithAux,
    Host,
    Key,
    Kwargs,
    PyTree,
    Shortcut,
    Stream,
    X,
)
from jaxreg._depth.gate.arms import Block, Inputs
from jaxreg._depth.gate.options import GateOptions, GatesLike, LayerDropKeywords, ResidualKeywords
from jaxreg._depth.gate.rates import RateLike, RatesLike
from jaxreg._depth.gate.residual import gated
from jaxreg._depth.model.gate_residuals import ModelGates
from jaxreg._depth.model.model import Model
from jaxreg._depth.model.table import FoundResidual, Group, Table, Where, check_choice
from jaxreg._depth.model.tracing import Call
from jaxreg._jax.remat import Remat
from jaxreg.nnx._write_back import (
    Copy,
    has_graph_nodes,
    is_graph_node,
    unchanged_containers,
    unchanged_modules,
)


# fmt: off
@overload
def residual(
    key: Key, fn: Fn, module: object, x: X | Host, *args: object,
    has_aux: Literal[False] = ..., **options: Unpack[ResidualKeywords],
) -> X: ...
@overload
def residual(
    key: Key, fn: FnWithAux[Aux], module: object, x: X | Host, *args: object,
    has_aux: Literal[True], **options: Unpack[ResidualKeywords],
) -> tuple[X, Aux]: ...
@overload
def residual(
    key: Key, fn: Fn, module: object, x: X | Host, *args: object,
    has_aux: bool, **options: Unpack[ResidualKeywords],
) -> PyTree: ...
# fmt: on
def residual(
    key: Key,
    fn: Fn,
    module: object,
    x: Stream,
    *args: object,
    rate: RateLike,
    mode: Mode,
    deterministic: bool,
    scaling: Scaling = "inverted",
    shortcut: Shortcut = None,
    execution: Execution = "auto",
    has_aux: bool = False,
    in_axes: PyTree = None,
    aux_axes: PyTree = None,
    axis_name: AxisName = None,
    remat: Remat = "auto",
    gate: ArrayLike | None = None,
    kwargs: Kwargs | None = None,
) -> PyTree:
    """`shortcut(x) + gate * fn(module, x, *args)`, with a random gate that can skip the branch.

    It is `jaxreg.residual` for part of a model that already exists, and no parameter path changes.
    `fn` must use only the module that it receives. Whatever it changes there, such as batch
    statistics, changes in `module` only if the branch is kept.

    Args:
      fn: The branch, `fn(module, x, *args) -> y`.
      module: An NNX module, or a pytree of modules and variables.

    Returns:
      The sum, with the shapes and dtypes of the ungated one, or `(that, aux)` with `has_aux`.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> dense = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
      >>> jaxreg.nnx.residual(None, lambda m, x: m(x), dense, jnp.ones(2), gate=False,
      ...     rate=0.2, mode="batch", deterministic=False).tolist()
      [1.0, 1.0]
    """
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
    return run(key, fn, module, x, args, kwargs or {}, options, rate, gate, shortcut=shortcut)


# fmt: off
@overload
def layer_drop(
    key: Key, fn: Fn, module: object, x: X | Host, *args: object,
    has_aux: Literal[False] = ..., **options: Unpack[LayerDropKeywords],
) -> X: ...
@overload
def layer_drop(
    key: Key, fn: FnWithAux[Aux], module: object, x: X | Host, *args: object,
    has_aux: Literal[True], **options: Unpack[LayerDropKeywords],
) -> tuple[X, Aux]: ...
@overload
def layer_drop(
    key: Key, fn: Fn, module: object, x: X | Host, *args: object,
    has_aux: bool, **options: Unpack[LayerDropKeywords],
) -> PyTree: ...
# fmt: on
def layer_drop(
    key: Key,
    fn: Fn,
    module: object,
    x: Stream,
    *args: object,
    rate: RateLike,
    mode: Mode,
    deterministic: bool,
    scaling: Scaling = "none",
    execution: Execution = "auto",
    has_aux: bool = False,
    in_axes: PyTree = None,
    aux_axes: PyTree = None,
    axis_name: AxisName = None,
    remat: Remat = "auto",
    gate: ArrayLike | None = None,
    kwargs: Kwargs | None = None,
) -> PyTree:
    """`fn(module, x, *args)` with probability `q = 1 - rate`, and otherwise `x`.

    It is `jaxreg.layer_drop` for part of a model that already exists. `module` passes through the
    gate as it does in `residual`.

    Args:
      fn: The layer, `fn(module, x, *args) -> x`, which has its own residual connections.
      module: An NNX module, or a pytree of modules and variables.

    Returns:
      The layer's output where it is kept and `x` where it is dropped, or `(that, aux)` with
      `has_aux`.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> dense = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
      >>> jaxreg.nnx.layer_drop(None, lambda m, x: x + m(x), dense, jnp.ones(2), gate=False,
      ...     rate=0.2, mode="batch", deterministic=False).tolist()
      [1.0, 1.0]
    """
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
    return run(key, fn, module, x, args, kwargs or {}, options, rate, gate, whole=True)


def gate_residuals(
    key: Key,
    fn: Fn,
    module: object,
    x: Stream,
    *args: object,
    rate: RatesLike,
    mode: StackMode,
    deterministic: bool,
    schedule: Schedule = "timm",
    scaling: Scaling = "inverted",
    execution: Execution = "auto",
    where: Where = None,
    group: Group = None,
    gates: GatesLike | None = None,
    return_gates: bool = False,
    axis_name: AxisName = None,
    remat: Remat = "auto",
) -> PyTree:
    """`fn(module, x, *args)`, with each `h + branch(h)` inside it run as `h + gate * branch(h)`.

    It is `jaxreg.gate_residuals` with the module's variables as the state. What a branch changes,
    such as batch statistics, changes in `module` only if that branch is kept.

    Args:
      fn: The forward pass. It must use only the module that it receives.
      module: An NNX module, or a pytree of modules and variables.
      *args: Further arguments for `fn`, which all examples share. NNX objects among them may
        have state, as `Rngs` do.

    Returns:
      What `fn` returns, or `(that, gates)` with `return_gates`.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> dense = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
      >>> jaxreg.nnx.gate_residuals(None, lambda m, x: x + m(x), dense, jnp.ones(2), gates=[False],
      ...     rate=0.2, mode="batch", deterministic=False).tolist()
      [1.0, 1.0]
    """
    model_gates = ModelGates(
        key,
        GateOptions(
            mode=mode,
            deterministic=deterministic,
            scaling=scaling,
            execution=execution,
            axis_name=axis_name,
            remat=remat,
        ),
        rate=rate,
        schedule=schedule,
        where=where,
        group=group,
        gates=gates,
        return_gates=return_gates,
    )
    if model_gates.changes_nothing:
        return fn(module, x, *args)
    lifted, call = _lifted_model(fn, module, args)
    y, after = model_gates(call, x, lifted.state)
    lifted.write_back(after)
    return y


def find_residuals(
    fn: Fn, module: object, x: Stream, *args: object, where: Where = None, group: Group = None
) -> Sequence[FoundResidual]:
    """Finds the sums that `jaxreg.nnx.gate_residuals` would gate. The module does not change.

    It is `jaxreg.analysis.find_residuals` with the module's variables as the state. So the table
    also says what the gates do to batch statistics and the like, and how much work those leave.

    Args:
      fn: The forward pass, `fn(module, x, *args)`. It must use only the module that it receives.
      module: An NNX module, or a pytree of modules and variables.

    Returns:
      A `FoundResidual` for each sum. Printed, the sequence is a table.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> dense = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
      >>> len(jaxreg.nnx.find_residuals(lambda m, x: x + m(x), dense, jnp.ones(2)))
      1
    """
    check_choice(where, group)
    lifted, call = _lifted_model(fn, module, args)
    return Table(Model(call, x, lifted.state)).chosen(where, group)


def run(
    key: Key,
    fn: Fn,
    module: object,
    x: Stream,
    args: Args,
    kwargs: Kwargs,
    options: GateOptions,
    rate: RateLike,
    gate: ArrayLike | None,
    *,
    shortcut: Shortcut = None,
    whole: bool = False,
) -> PyTree:
    """Gates `fn(module, x, *args, **kwargs)`."""
    # The shortcut may share state with the branch, so it runs before that state is read.
    shortcut = shortcut(x) if callable(shortcut) else shortcut
    lifted = _Lifted(fn, module, args, kwargs)
    block = Block.of(lifted.pure, Inputs(lifted.state, args, kwargs), shortcut, whole=whole)
    out, after = gated(key, block, x, options, rate, gate)
    lifted.write_back(after)
    return out


class _Lifted:
    """`fn` as a function of the `state`, which includes that of the `carried` arguments."""

    def __init__(
        self,
        fn: Fn,
        module: object,
        args: Args,
        kwargs: Kwargs,
        carried: type | UnionType = nnx.Pytree,
    ) -> None:
        named = {f"arg{i}": arg for i, arg in enumerate(args)}
        named |= {f"={name}": value for name, value in kwargs.items()}
        self._nodes: dict[str, object]
        self._nodes = {name: value for name, value in named.items() if isinstance(value, carried)}
        if has_graph_nodes(module):
            self._nodes["module"] = module
        self._fn, self._module, self._copies = fn, module, list[Copy]()
        self._graphdef, self.state = nnx.split(self._nodes)

    def pure(self, state: nnx.State, x: Stream, /, *args: object, **kwargs: object) -> PyTree:
        def call(own: dict[str, object]) -> PyTree:
            with unchanged_modules(x), unchanged_containers(own):
                return self._fn(
                    own.get("module", self._module),
                    x,
                    *(own.get(f"arg{i}", arg) for i, arg in enumerate(args)),
                    **{name: own.get(f"={name}", value) for name, value in kwargs.items()},
                )

        copy = Copy(self._nodes, self._graphdef, state)
        self._copies.append(copy)
        y = call(copy.nodes)
        copy.refuse_single_writes(state, call)
        return y, copy.state()

    def write_back(self, state: nnx.State) -> None:
        for copy in self._copies[:1]:  # Later traces may be of other batch sizes.
            copy.write_back(state)


def _lifted_model(fn: Fn, module: object, args: Args) -> tuple[_Lifted, Call]:
    """All examples share the arguments, so the state of whatever is in them can be carried."""
    holders = {place: arg for place, arg in enumerate(args) if has_graph_nodes(arg)}
    parts, tree = jax.tree.flatten(holders, is_leaf=is_graph_node)
    order = KeyOrder(holders, is_graph_node)

    def with_parts(module: Host, x: Stream, *parts: object) -> PyTree:
        copies = order.restore(jax.tree.unflatten(tree, parts))
        with unchanged_containers(copies):
            return fn(module, x, *(copies.get(place, arg) for place, arg in enumerate(args)))

    lifted = _Lifted(with_parts, module, tuple(parts), {}, nnx.Pytree | nnx.Variable)
    return lifted, lambda x, state: lifted.pure(state, x, *parts)
