"""Gates for a Linen module that already exists, with its variables carried through them."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, Unpack, overload

import flax.linen as nn
from jax.typing import ArrayLike

from jaxreg._core.checks import AxisName, Execution, Mode, Scaling, Schedule, StackMode
from jaxreg._core.types import (
    Args,
    Aux,
    BranchState,
    Fn,
    FnWithAux,
    Host,
    Key,
    Kwargs,
    PyTree,
    Shortcut,
    Stream,
    WithState,
    X,
)
from jaxreg._depth.gate import streams
from jaxreg._depth.gate.arms import Block, BlockArms, Inputs
from jaxreg._depth.gate.options import GateOptions, GatesLike, LayerDropKeywords, ResidualKeywords
from jaxreg._depth.gate.rates import RateLike, RatesLike
from jaxreg._depth.gate.residual import gated
from jaxreg._depth.model.gate_residuals import ModelGates
from jaxreg._depth.model.model import Model
from jaxreg._depth.model.table import FoundResidual, Group, Table, Where, check_choice
from jaxreg._depth.model.tracing import Call
from jaxreg._flax.lift import Pure, lifted
from jaxreg._jax.remat import Remat


# fmt: off
@overload
def residual(
    key: Key, fn: Fn, module: nn.Module, x: X | Host, *args: object,
    has_aux: Literal[False] = ..., **options: Unpack[ResidualKeywords],
) -> X: ...
@overload
def residual(
    key: Key, fn: FnWithAux[Aux], module: nn.Module, x: X | Host, *args: object,
    has_aux: Literal[True], **options: Unpack[ResidualKeywords],
) -> tuple[X, Aux]: ...
@overload
def residual(
    key: Key, fn: Fn, module: nn.Module, x: X | Host, *args: object,
    has_aux: bool, **options: Unpack[ResidualKeywords],
) -> PyTree: ...
# fmt: on
def residual(
    key: Key,
    fn: Fn,
    module: nn.Module,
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
    statistics, changes in `module` only if the branch is kept. During `init` the branch always
    runs.

    Args:
      fn: The branch, `fn(module, x, *args) -> y`.
      module: A bound module: `self`, or one of its submodules.

    Returns:
      The sum, with the shapes and dtypes of the ungated one, or `(that, aux)` with `has_aux`.

    Example:
      >>> import flax.linen as nn, jax, jaxreg.linen
      >>> class Block(nn.Module):
      ...     @nn.compact
      ...     def __call__(self, x):
      ...         return jaxreg.linen.residual(
      ...             self.make_rng("dropout"), lambda m, x: m(x), nn.Dense(2), x,
      ...             rate=0.2, mode="batch", deterministic=False)
      >>> list(Block().init(jax.random.key(0), jax.numpy.ones(2))["params"])
      ['Dense_0']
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
    key: Key, fn: Fn, module: nn.Module, x: X | Host, *args: object,
    has_aux: Literal[False] = ..., **options: Unpack[LayerDropKeywords],
) -> X: ...
@overload
def layer_drop(
    key: Key, fn: FnWithAux[Aux], module: nn.Module, x: X | Host, *args: object,
    has_aux: Literal[True], **options: Unpack[LayerDropKeywords],
) -> tuple[X, Aux]: ...
@overload
def layer_drop(
    key: Key, fn: Fn, module: nn.Module, x: X | Host, *args: object,
    has_aux: bool, **options: Unpack[LayerDropKeywords],
) -> PyTree: ...
# fmt: on
def layer_drop(
    key: Key,
    fn: Fn,
    module: nn.Module,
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
      module: A bound module: `self`, or one of its submodules.

    Returns:
      The layer's output where it is kept and `x` where it is dropped, or `(that, aux)` with
      `has_aux`.

    Example:
      >>> import flax.linen as nn, jax, jaxreg.linen
      >>> class Block(nn.Module):
      ...     @nn.compact
      ...     def __call__(self, x):
      ...         return jaxreg.linen.layer_drop(
      ...             self.make_rng("dropout"), lambda m, x: x + m(x), nn.Dense(2), x,
      ...             rate=0.2, mode="batch", deterministic=False)
      >>> list(Block().init(jax.random.key(0), jax.numpy.ones(2))["params"])
      ['Dense_0']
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
    module: nn.Module,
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
    such as batch statistics, changes only if that branch is kept. Call it inside a module's method,
    or in a function that you pass to `apply` as its `method`. `init` runs the model ungated.

    Args:
      fn: The forward pass. It must use only the module that it receives.
      module: A bound Linen module.

    Returns:
      What `fn` returns, or `(that, gates)` with `return_gates`.

    Example:
      >>> import flax.linen as nn, jax, jaxreg.linen
      >>> def forward(dense, x):
      ...     return jaxreg.linen.gate_residuals(None, lambda m, x: x + m(x), dense, x,
      ...         gates=[False], rate=0.2, mode="batch", deterministic=False)
      >>> x = jax.numpy.ones(2)
      >>> nn.Dense(2).apply(nn.Dense(2).init(jax.random.key(0), x), x, method=forward).tolist()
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
    _check_bound(module)
    if model_gates.changes_nothing or (module.is_initializing() and not return_gates):
        return fn(module, x, *args)

    def carry(pure: Pure, variables: BranchState, rngs: PyTree) -> PyTree:
        call = _model_call(pure, rngs, fn, args)
        if module.is_initializing():  # The model runs as it is, and is traced to count its gates.
            all_kept = model_gates.all_kept(call, x, variables)
            y, after = call(x, variables)
            return (y, all_kept), after
        return model_gates(call, x, variables)

    return lifted(carry, module)


def find_residuals(
    fn: Fn, module: nn.Module, x: Stream, *args: object, where: Where = None, group: Group = None
) -> Sequence[FoundResidual]:
    """Finds the sums that `jaxreg.linen.gate_residuals` would gate. The module does not change.

    It is `jaxreg.analysis.find_residuals` with the module's variables as the state. So the table
    also says what the gates do to batch statistics and sown values, and how much work those leave.

    Args:
      fn: The forward pass, `fn(module, x, *args)`. It must use only the module that it receives.
      module: A bound Linen module. Give `bind` the `mutable` and `rngs` that you train with.

    Returns:
      A `FoundResidual` for each sum. Printed, the sequence is a table.

    Example:
      >>> import flax.linen as nn, jax, jaxreg.linen
      >>> x = jax.numpy.ones(2)
      >>> dense = nn.Dense(2).bind(nn.Dense(2).init(jax.random.key(0), x))
      >>> len(jaxreg.linen.find_residuals(lambda m, x: x + m(x), dense, x))
      1
    """
    check_choice(where, group)
    _check_bound(module)

    def search(pure: Pure, variables: BranchState, rngs: PyTree) -> PyTree:
        call = _model_call(pure, rngs, fn, args)
        table = Table(Model(call, x, variables)).chosen(where, group)
        for found in table:
            _ = found.rows  # It may trace again, which would move the module's streams if left.
        return table, variables

    return lifted(search, module, moves_rngs=False)


def _model_call(pure: Pure, rngs: PyTree, fn: Fn, args: Args) -> Call:
    return lambda x, variables: pure(variables, rngs, lambda own: fn(own, x, *args))


def _check_bound(module: nn.Module) -> None:
    if not isinstance(module, nn.Module) or module.scope is None:
        raise TypeError(
            f"module is a {type(module).__name__}, but must be a bound Linen module. "
            "Call this inside a module's method, and pass self or a submodule. Outside one, give "
            "the module's apply to the function of the same name in jaxreg."
        )


def run(
    key: Key,
    fn: Fn,
    module: nn.Module,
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
    """Gates `fn(module, x, *args, **kwargs)`, and carries the variables of `module`."""
    _check_bound(module)
    # The shortcut may create or change variables, so it runs before they are read.
    shortcut = shortcut(x) if callable(shortcut) else shortcut

    def carry(pure: Pure, variables: BranchState, rngs: PyTree) -> WithState:
        def branch(variables: BranchState, /, *args: object, **kwargs: object) -> WithState:
            return pure(variables, rngs, lambda own: fn(own, *args, **kwargs))

        block = Block.of(branch, Inputs(variables, args, kwargs), shortcut, whole=whole)
        if not module.is_initializing():
            return gated(key, block, x, options, rate, gate)
        # Parameters made behind a gate would come back as zeros whenever it is off.
        stream = streams.checked("x", x)
        factor = dataclasses.replace(options, deterministic=True).gate(None, stream, rate).factor
        y, aux, changes = BlockArms(block, stream, factor, options).kept()
        return ((y, aux) if options.has_aux else y), changes.applied_to(variables)

    return lifted(carry, module)
