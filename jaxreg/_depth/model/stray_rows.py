"""Finds state that may hold entries of single examples, in places that are not known.

A gate for each row must leave a dropped example's entries as they were, so it needs a leaf's batch
axis. A leaf that has none must be a total, such as a running mean. The graph alone seldom proves
that, since a segment sum is a total too, and may have a row for each example. So a leaf that has
room for rows is compared with the same leaf on twice the batch.
"""

from collections.abc import Callable, Hashable

from jaxreg._depth.model.batch import Batch
from jaxreg._depth.model.graph import HAND_ON, Node, Program, Value
from jaxreg._depth.model.owners import Plan, Unit
from jaxreg._depth.model.tracing import Leaf, Trace
from jaxreg._jax import jaxpr as ops

_ARITHMETIC = ops.ELEMENTWISE | ops.KEEPS_NUMBERS | ops.JOINS | {ops.TILE}
_ENTRY_BY_ENTRY = {HAND_ON, ops.PAD, *ops.ELEMENTWISE, *ops.REARRANGES}


def stray_state(
    trace: Trace, batch: Batch, plan: Plan, unit: Unit, on_more_rows: Callable[[], Trace | None]
) -> Node | None:
    """Where the unit makes such state. `on_more_rows()` is None if the model fails there."""
    for value, piece in plan.leaves.pieces.gated.items():
        if piece.sums.isdisjoint(unit.sums):
            continue
        is_stray = batch.has_stray_rows(value) or _may_count_rows(trace, batch, unit, value)
        if not is_stray and batch.has_room_for_rows(value):
            larger = on_more_rows()
            is_stray = (
                _follows_batch(trace, batch, value, larger)
                if larger
                else not batch.reduces_examples(value)
            )
        if is_stray:
            return trace.program.maker[value]
    return None


def _may_count_rows(trace: Trace, batch: Batch, unit: Unit, value: Value) -> bool:
    """Whether it has no layout, but may be a count for each example of state that has one."""
    if value in trace.from_x or batch.by_example(value) or batch.rows == 1:
        return False
    has_room = any(length % batch.rows == 0 for length in trace.program.shape(value))
    return has_room and any(map(batch.by_example, unit.writes))


def _follows_batch(trace: Trace, batch: Batch, value: Value, larger: Trace) -> bool:
    reached, others = trace.program.downstream([value]), {own.path: own for own in larger.leaves}
    leaves = (own for own in trace.leaves if own.new in reached and not batch.by_example(own.new))
    return any(
        leaf.path not in others or _sizes(trace, leaf) != _sizes(larger, others[leaf.path])
        for leaf in leaves
    )


def _sizes(trace: Trace, leaf: Leaf) -> Hashable:
    """Its shapes, and what says where its entries are written: windows, and counts for indices."""
    program, windows, indices = trace.program, set(), []
    for value in program.upstream([leaf.new], stop=trace.main) - trace.main:
        if node := program.made_by(value, *ops.SCATTERS):
            windows.add(ops.window_of(node.params, program.shape(node.ins[2])))
            indices.append(node.ins[1])
        elif node := program.made_by(value, ops.MATMUL):  # Perhaps with a one-hot.
            indices += set(node.ins) - trace.from_x
    counts = set(map(program.shape, _counts_behind(program, indices)))
    return _stored_shapes(trace, leaf), frozenset(windows), frozenset(counts)


def _stored_shapes(trace: Trace, leaf: Leaf) -> Hashable:
    """That of the leaf, and of all from `x` whose entries go into it one by one."""
    program, found, waiting = trace.program, {leaf.new}, [leaf.new]
    while waiting:
        value = waiting.pop()
        node, sources = program.maker.get(value), program.sources[value]
        if node and node.bodies:
            sources = [own for own in sources if own not in node.ins]
        elif node and node.name not in _ENTRY_BY_ENTRY:
            sources = node.ins[:1] if node.name in ops.SCATTERS else []
        data = trace.from_x.intersection(sources) - found
        new = {own for own in data if not program.made_by(own, ops.SORT)}  # As for a median.
        found |= new
        waiting += new
    return program.shape(leaf.new), frozenset(map(program.shape, found))


def _counts_behind(program: Program, indices: list[Value]) -> set[Value]:
    """The ranges and constants from which the indices are made by plain arithmetic."""
    found, waiting = set(indices), list(indices)
    while waiting:
        node = program.made_by(waiting.pop(), *_ARITHMETIC)
        new = set(node.ins if node else ()) - found
        found |= new
        waiting += new
    return {value for value in found if value in program.known or program.made_by(value, ops.IOTA)}
