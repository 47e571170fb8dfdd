"""The one place where a block runs behind a `Gate`: skipped or masked, as a batch or by rows."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._core.sharding import Shards, agreed_gate, mapped_axes
from jaxreg._core.types import PyTree, Stream
from jaxreg._cpu import rewritten
from jaxreg._depth.gate import rows, streams
from jaxreg._depth.gate.arms import Arms, Block, BlockArms, Outcome
from jaxreg._depth.gate.draws import Array, Gate, mean_kept, subset_size
from jaxreg._depth.gate.options import GateOptions
from jaxreg._depth.gate.state import by_path, paired
from jaxreg._flax.closures import refuse_captured_state
from jaxreg._jax import effects
from jaxreg._jax.marks import mark
from jaxreg._jax.remat import Remat, checkpointed
from jaxreg._jax.tracing import Traced, cast_like, is_staging, is_traced, trace


def run(gate: Gate, block: Block, x: Stream, options: GateOptions) -> Outcome:
    """The block's output, its `aux`, and what it changed of its state."""
    arms = BlockArms(block, x, gate.factor, options)
    return arms.in_order(choose(gate, arms))


def choose(gate: Gate, arms: Arms) -> Outcome:
    """Runs the arms that the gate calls for."""
    options = arms.options
    if gate.kept is None:
        remat = False if options.remat == "auto" else options.remat
        return _always(_traced(arms.kept), remat)() if is_staging() else arms.kept()
    if gate.settled:
        return _always(_traced(arms.kept), options.remat)()
    if gate.settled is False:
        return _by_batch(arms, gate, np.asarray(False))
    return (_by_rows if gate.kept.ndim else _by_batch)(arms, gate, gate.kept)


def _by_batch(arms: Arms, gate: Gate, kept: Array) -> Outcome:
    arm, remat, mapped = _traced(arms.kept), arms.options.remat, _mapped(arms)
    _refuse_state_in_gradients(arm)
    if arms.options.execution == "mask" and effects.writes_refs(arm.jaxpr):
        raise ValueError(
            "execution='mask' runs a dropped branch, whose writes to a Ref could not be undone. "
            "Use execution='skip', or return the state through residual_with_state."
        )
    if not is_traced(kept):
        # An eager conditional would compile at every call.
        return _always(arm, remat)() if kept else arms.dropped(arm)
    kept = agreed_gate(jnp.asarray(kept), mapped)
    if arms.options.execution != "mask":
        branch = checkpointed(arm, "dots" if remat == "auto" else remat, prevent_cse=False)
        with mark("skip_batch", arms=gate.odds):
            return lax.cond(kept, branch, lambda: arms.dropped(arm))
    with mark("spare_step" if gate.mode == "fixed-depth" else "mask_batch"):
        return _masked(arms, arm, kept)


def _by_rows(arms: Arms, gate: Gate, kept: Array) -> Outcome:
    options = arms.options
    arms.check_batch(len(kept))
    skips = options.execution == "skip" or (options.execution == "auto" and gate.mode == "subset")
    if not skips or len(kept) == 0:
        with mark("mask_rows"):
            return _unless_none_kept(arms, _traced(lambda: arms.kept_rows(kept)), kept)
    order = rows.Rows(kept, Shards.of(streams.leader(arms.x), options.axis_name), _mapped(arms))
    sizes = rows.capacities(order.length, gate.floors, recomputed=options.remat == "auto")
    if gate.mode != "subset" or not gate.floors:
        return _smallest_fit(arms, gate, kept, order, sizes)
    size = subset_size(order.length, min(gate.floors))
    if not gate.drawn or gate.shards != order.shards.count:
        # A caller's gate may keep more rows than a subset does, so larger capacities stand by.
        with mark("given_subset" if is_traced(kept) else "subset"):
            sizes = [size, *(larger for larger in sizes if larger > size)]
            return _smallest_fit(arms, gate, kept, order, sizes, likely=size)
    (arm,) = _sized(arms, kept, order, [arms.capacity(size, order)])
    with mark("subset", rows=order.length, size=size, rate=np.mean(gate.floors)):
        if gate.exact and mean_kept(order.length, max(gate.floors)) >= 1:
            return _always(arm, options.remat)()
        return _unless_none_kept(arms, arm, kept)


def _smallest_fit(
    arms: Arms, gate: Gate, kept: Array, order: rows.Rows, sizes: list[int], likely: int = 0
) -> Outcome:
    """Runs nothing if no row is kept, and otherwise the first capacity that holds the kept rows."""
    likely = likely and arms.capacity(likely, order)
    # A subset that must be masked stays so, though the branch could run on some larger size.
    sizes = sorted({max(arms.capacity(size, order), likely) for size in sizes})
    sized, remat = _sized(arms, kept, order, sizes), arms.options.remat
    _refuse_state_in_gradients(sized[0])
    index = order.smallest_fit([0, *sizes])
    if not is_traced(index):
        return _always(sized[int(index) - 1], remat)() if index else arms.dropped(sized[-1])
    # Every arm zero-fills what the others save, so only these two save their matmuls.
    auto: list[Remat] = ["dots" if size in (likely, order.length) else True for size in sizes]
    branches = [
        checkpointed(arm, own if remat == "auto" else remat, prevent_cse=False)
        for arm, own in zip(sized, auto, strict=True)
    ]
    odds = None
    if gate.drawn and gate.floors and gate.mode == "row":
        odds = rows.fit_odds(sizes, gate.floors, order.shards.count * lax.axis_size(_mapped(arms)))
    with mark("skip_rows", arms=odds, sizes=sizes):
        return lax.switch(index, [lambda: arms.dropped(sized[-1]), *branches])


def _sized(arms: Arms, kept: Array, order: rows.Rows, sizes: Sequence[int]) -> list[Traced]:
    """The kept arm for each number of rows in a shard."""

    def at(size: int) -> Traced:
        gathered = order if size < order.length else None
        return _traced(functools.partial(arms.kept_rows, kept, gathered, size))

    sized = [at(size) for size in sizes]
    shapes = _new_shapes(arms, sized[0])
    if shapes and sizes[0] < order.length:
        whole = _new_shapes(arms, sized[-1] if sizes[-1] == order.length else at(order.length))
        if differing := [path for path in whole if shapes.get(path) != whole[path]]:
            raise ValueError(
                f"The shape of {differing[0]} (an auxiliary output or a sown value) depends on "
                "the number of rows, and a skipping branch sees only some. Return it with "
                "has_aux=True and give its batch axis in aux_axes, or use mode='row' with "
                "execution='mask'."
            )
    first, last = sized[0], sized[-1]
    if jax.tree.leaves(last.types) != jax.tree.leaves(first.types):
        # Gathering splits a replicated leaf between the shards, and the whole batch must follow.
        sized[-1] = trace(lambda: jax.tree.map(cast_like, last(), first.types))
    return sized


def _new_shapes(arms: Arms, arm: Traced) -> dict[str, tuple[int, ...]]:
    """The shapes of what the branch returns beside the stream and its old state."""
    _, aux, changes = arm.types
    old = paired(by_path(arms.state()), changes.paths) if changes.values else {}
    new = {f"aux{path}": leaf for path, leaf in by_path(aux).items()} | changes.values
    return {path: leaf.shape for path, leaf in new.items() if path not in old}


def _unless_none_kept(arms: Arms, arm: Traced, kept: Array) -> Outcome:
    """Runs an arm with row gates, where a branch that no row keeps counts as dropped."""
    is_kept = rows.most_anywhere(jnp.sum(kept), _mapped(arms)) > 0
    return _masked(arms, arm, is_kept, is_cut=not effects.returns_state_as_gradient(arm.jaxpr))


def _masked(arms: Arms, arm: Traced, kept: Array, is_cut: bool = True) -> Outcome:
    """Runs the arm. If the scalar gate is off, it discards the results, and cuts the gradients."""

    def guard(value: jax.Array) -> jax.Array:
        # A zero cotangent times a NaN is a NaN, so gradients are also cut at every input.
        differentiable = (
            is_traced(value)
            and not isinstance(jax.typeof(value), jax.ref.AbstractRef)
            and jnp.issubdtype(value.dtype, jnp.inexact)
        )
        return (
            jnp.where(kept, value, lax.stop_gradient(value)) if is_cut and differentiable else value
        )

    new = _always(arm, arms.options.remat)(guard)
    return jax.tree.map(lambda new, old: jnp.where(kept, new, old), new, arms.dropped(arm))


def _always(arm: Traced, remat: Remat) -> Callable[..., PyTree]:
    """The arm, to run outside any conditional."""
    if effects.has_scratch(arm.jaxpr) and is_staging():
        return effects.in_one_piece(arm)
    if remat == "auto":
        # In a scan this stacks far less for the backward pass. Outside one, XLA may undo it.
        return checkpointed(arm, "dots" if is_staging() else False, prevent_cse=False)
    return checkpointed(arm, remat, prevent_cse=True)


def _traced(arm: Callable[[], Outcome]) -> Traced:
    with refuse_captured_state():
        return rewritten(trace(arm))


def _mapped(arms: Arms) -> tuple[str, ...]:
    return mapped_axes(streams.leader(arms.x), arms.options.axis_name)


def _refuse_state_in_gradients(arm: Traced) -> None:
    if effects.returns_state_as_gradient(arm.jaxpr):
        raise ValueError(
            "The branch returns FP8 scales or the like as gradients, and those of a skipped branch "
            "are zeros, which would overwrite them. Use a mode in which the branch always runs: "
            "'row' with the default execution, or 'subset' with a concrete or staged rate."
        )
