"""Removes residual branches for good, with the weights and the state that only they need.

The model's own code is written for all of its weights. So at each call it is traced on abstract
stand-ins of their full size. `closing` takes the removed branches out of that trace, and `thinning`
runs the rest on the arrays that are left.

An entry of a weight is removed if the whole model reads it and the pruned one does not. An entry of
the state is removed likewise, unless the pruned model writes something there that depends on `x`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core.key_order import KeyOrder, ordered_like
from jaxreg._core.types import BranchState, Fn, PyTree, Stream, WithState
from jaxreg._depth.gate.options import GatesLike
from jaxreg._depth.model import thinning
from jaxreg._depth.model.closing import run_closed
from jaxreg._depth.model.cuts import Cut, is_abstract, is_array
from jaxreg._depth.model.entries import WHOLE, Part, joined, part_of
from jaxreg._depth.model.model import Model
from jaxreg._depth.model.table import Group, Table, Where, check_choice
from jaxreg._depth.model.tracing import Call, Trace, with_state
from jaxreg._jax.jaxpr import Shape
from jaxreg._jax.tracing import holds_tracer


def prune_residuals(
    fn: Fn,
    params: PyTree,
    x: Stream,
    *,
    keep: GatesLike,
    where: Where = None,
    group: Group = None,
    state: BranchState = None,
) -> tuple[Any, ...]:
    """The model without some of its residual branches, and without the weights that only they use.

    `pruned(small, x)` equals `fn(params, x)` with each removed `h + branch(h)` replaced by `h`.
    Nothing is scaled. It takes `x` and the state at any shape, has no conditional, and can be
    differentiated. It traces `fn` at each call, so put it under `jax.jit`.
    `jaxreg.analysis.rank_residuals` finds the branches that a model can best do without.

    Args:
      fn: The model, `fn(params, x) -> y`. It must have no Python side effects.
      params: A pytree of the weights. They are not changed, and the result shares no array with
        them. With a `jax.ShapeDtypeStruct` for each, the result has those too.
      x: An example of the input: an array, or a pytree of arrays. Only its types are read.
      keep: One Boolean for each group, in the order of execution. False removes it.
      where, group: As in `gate_residuals`. The residuals that are not chosen stay.
      state: A pytree of arrays, such as batch statistics or a key-value cache. `fn` then takes a
        keyword `state` and returns `(y, state)`, and so does `pruned`.

    Returns:
      `(pruned, small)`, and with `state` the pruned state as a third. `small` has the structure of
      `params`. A leaf that nothing reads any more is None, and a stacked leaf has lost the removed
      entries along its axis of layers.

    Example:
      >>> import jax.numpy as jnp, jaxreg
      >>> def model(weights, x):
      ...     for weight in weights:
      ...         x = x + x @ weight
      ...     return x
      >>> weights, x = [jnp.ones((1, 1)), jnp.full((1, 1), 2.0)], jnp.ones(1)
      >>> pruned, small = jaxreg.prune_residuals(model, weights, x, keep=[False, True])
      >>> small[0], pruned(small, x).tolist()
      (None, [3.0])

    References:
      Fan et al., 2020. Reducing Transformer Depth on Demand with Structured Dropout.
      https://arxiv.org/abs/1909.11556
    """
    check_choice(where, group)
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}, but must be a function of params and x.")
    x, state = _with_arrays(x), _with_arrays(state)
    choice = _Choice.of(fn, params, x, state, keep, where, group)
    order = KeyOrder((params, state))
    uncut = _Pruned(fn, choice, Cut.whole("params", params), Cut.whole("state", state), order)
    whole, closed = (uncut.trace(call, params, x, state) for call in (_whole, choice.closed))
    parts, count = _parts_to_hold(whole, closed, len(uncut.state.parts)), len(uncut.weights.parts)
    weights = dataclasses.replace(uncut.weights, parts=parts[:count])
    held = dataclasses.replace(uncut.state, parts=parts[count:])
    pruned, small = _Pruned(fn, choice, weights, held, order), weights.cut(params)
    return (pruned, small) if state is None else (pruned, small, held.cut(state))


def _whole(fn: Fn, params: PyTree, x: Stream, state: BranchState) -> WithState:
    return _call(fn, params, state)(x, state)


def _call(fn: Fn, params: PyTree, state: BranchState) -> Call:
    return with_state(functools.partial(fn, params), (), state)


@dataclasses.dataclass(frozen=True)
class _Choice:
    """What is removed. It is settled once, since `where` may answer otherwise at another shape."""

    steps: Sequence[tuple[int, ...]]  # Those of each residual, in the scans around it.
    groups: Sequence[int | None]
    keep: Sequence[bool]

    @classmethod
    def of(
        cls,
        fn: Fn,
        params: PyTree,
        x: Stream,
        state: BranchState,
        keep: GatesLike,
        where: Where,
        group: Group,
    ) -> "_Choice":
        found = []

        def look(stand_ins: Sequence[jax.Array]) -> None:
            waiting = iter(stand_ins)
            own = jax.tree.map(lambda leaf: next(waiting) if is_abstract(leaf) else leaf, params)
            model = Model(_call(fn, ordered_like(params, own), state), x, state)
            groups = Table(model, holders=[own, fn]).checked_division(where, group).groups
            kept = _checked_keep(keep, len(set(groups) - {None}))
            found.append(cls([steps for _, steps in model.residuals], groups, kept))

        jax.eval_shape(look, list(filter(is_abstract, jax.tree.leaves(params))))
        return found[0]

    def closed(self, fn: Fn, params: PyTree, x: Stream, state: BranchState) -> WithState:
        model = Model(_call(fn, params, state), x, state)
        if [steps for _, steps in model.residuals] != self.steps:
            raise ValueError(
                f"fn has {len(model.residuals)} residuals on this input, which are not the "
                f"{len(self.steps)} that it had when it was pruned. Call prune_residuals with an "
                "x and a state like these."
            )
        outputs = run_closed(model, self.groups, self.keep, jax.tree.leaves((x, state)))
        return model.trace.result(outputs)


def _checked_keep(keep: GatesLike, count: int) -> list[bool]:
    if holds_tracer(keep):
        raise TypeError("keep is traced, but must be static. Close over it, as a NumPy array.")
    kept = np.asarray(keep)
    if kept.shape != (count,):
        raise ValueError(
            f"keep has shape {kept.shape}, but the model has {count} groups of residuals. Pass one "
            "Boolean for each, and the same where= and group= as for the ranking. "
            "analysis.find_residuals lists them."
        )
    if kept.dtype != bool:
        raise TypeError(
            f"keep has dtype {kept.dtype}, but must be Boolean, with True for kept. From the "
            f"numbers of the kept groups, make it with np.isin(range({count}), numbers)."
        )
    return kept.tolist()


def _parts_to_hold(whole: Trace, closed: Trace, states: int) -> list[Part | None]:
    """What is kept of each array of the weights, and then of the `states` arrays of the state."""
    used, _ = _in_use(whole, states, lambda index, shape, part: part)

    def with_unused(index: int, shape: Shape, part: Part | None) -> Part | None:
        """What even the whole model leaves alone here may serve another input, or another fn."""
        before = used[index]
        if before is None or part is None:
            return WHOLE if before is None else None
        unused = {axis: set(range(shape[axis])) - set(own) for axis, own in before.items()}
        return part_of(shape, {axis: {*own, *unused.get(axis, ())} for axis, own in part.items()})

    return _in_use(closed, states, with_unused)[0]


def _in_use(
    trace: Trace, states: int, widened: Callable[[int, Shape, Part | None], Part | None]
) -> tuple[list[Part | None], thinning.Parts]:
    """The part of each input after `x` that is read or changed, and the needs that follow.

    What is held of the state must be returned too, and computing that may read more of it.
    """
    program, graph = trace.program, trace.graph
    inputs, results = graph.inputs[len(trace.x) :], len(graph.outputs) - states
    weights, shapes = len(inputs) - states, list(map(program.shape, inputs))
    news = dict(enumerate(graph.outputs[results:], weights))
    # The entries of a leaf that grows cannot be matched with those that it had.
    growing = {i for i, new in news.items() if program.shape(new) != shapes[i]}
    parts = [*[None] * weights, *map(thinning.changes(trace).get, news.values())]
    while True:
        needed = thinning.needs(trace, [*[WHOLE] * results, *parts[weights:]])
        wider = [
            WHOLE if i in growing else widened(i, shape, joined(shape, part, needed.get(value)))
            for i, (value, shape, part) in enumerate(zip(inputs, shapes, parts, strict=True))
        ]
        if wider[weights:] == parts[weights:]:
            return wider, needed
        parts = wider


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Pruned:
    """`fn` without the removed branches, as a function of the smaller weights."""

    fn: Fn
    choice: _Choice
    weights: Cut
    state: Cut
    order: KeyOrder  # Of the weights and the state, as they were given.

    def __call__(self, params: PyTree, x: Stream, *, state: BranchState = None) -> PyTree:
        x, state = _with_arrays(x), _with_arrays(state)
        old = self.state.arrays(state)
        arrays, held = (
            [*self.weights.arrays(params), *old],
            [*self.weights.parts, *self.state.parts],
        )
        trace = self.trace(self.choice.closed, params, x, state)
        used, needed = _in_use(trace, len(old), lambda i, shape, part: joined(shape, part, held[i]))
        for name, part, own in zip(
            (*self.weights.names, *self.state.names), used, held, strict=True
        ):
            if part != own:
                raise ValueError(
                    f"On this input, fn uses some of {name} that it had no use for when it was "
                    "pruned. Call prune_residuals with an x and a state like these."
                )
        inputs = [*((leaf, WHOLE) for leaf in jax.tree.leaves(x)), *zip(arrays, held, strict=True)]
        given = {
            value: (jnp.asarray(array), part)
            for value, (array, part) in zip(trace.graph.inputs, inputs, strict=True)
            if part is not None
        }
        wanted = [*[WHOLE] * (len(trace.graph.outputs) - len(old)), *self.state.parts]
        y, (_, new) = trace.result(thinning.run_thinned(trace, needed, given, wanted))
        if self.state.tree == jax.tree.structure(None):  # One that was removed is None too.
            return y
        return y, self.state.rebuilt(
            state, [a if b is None else b for a, b in zip(old, new, strict=True)]
        )

    def trace(
        self, call: Callable[..., WithState], params: PyTree, x: Stream, state: BranchState
    ) -> Trace:
        """Of `call` at full size. Its inputs are the arrays of `x`, the weights and the state."""

        def flat(own_x: Stream, arrays: PyTree) -> WithState:
            full = self.weights.rebuilt(params, arrays[0]), self.state.rebuilt(state, arrays[1])
            weights, old = self.order.restore(full)
            y, new = call(self.fn, weights, ordered_like(x, own_x), old)
            return y, ((), jax.tree.leaves(new))

        types = self.weights.full_types(params), self.state.full_types(state)
        try:
            return Trace.of(flat, x, types)
        except (TypeError, ValueError) as error:
            if None in self.state.parts:
                error.add_note(
                    "The pruned model is traced with stand-ins for the state that was removed, "
                    "shaped like the state that is left. If that shape is wrong, put an array of "
                    "the right one in the place of each None."
                )
            raise


def _with_arrays(tree: PyTree) -> PyTree:
    """With an array for each Python number."""
    arrays = jax.tree.map(lambda leaf: leaf if is_array(leaf) else jnp.asarray(leaf), tree)
    return ordered_like(tree, arrays)
