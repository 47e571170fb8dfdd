"""Finds state that may hold entries of single examples, in places that are not known.

A gate for each row must leave a dropped example's entries as they were, so it needs a leaf's batch
axis. A leaf that has none must be a total, such as a running mean. The graph alone seldom proves
that, since a segment sum is a total too, and may have a row for each example. So a leaf that has
room for rows is compared with the same leaf on twice the batch.
"""

import collections
from collections.abc import Callable

import numpy as np

from jaxreg._depth.model.batch import Batch
from jaxreg._depth.model.graph import HAND_ON, Node, Program, Value, walk
from jaxreg._depth.model.owners import Plan, Unit
from jaxreg._depth.model.tracing import Leaf, Trace
from jaxreg._jax import jaxpr as ops

_ARITHMETIC = ops.ELEMENTWISE | ops.KEEPS_NUMBERS | ops.JOINS
_ENTRY_BY_ENTRY = {HAND_ON, ops.PAD, *ops.ELEMENTWISE, *ops.REARRANGES}


def stray_state(
    trace: Trace, batch: Batch, plan: Plan, unit: Unit, on_more_rows: Callable[[], Trace | None]
) -> Node | None:
    """Where the unit makes such state. `on_more_rows()` is None if the model fails there."""
    for value, piece in plan.leaves.pieces.gated.items():
        if piece.sums.isdisjoint(unit.sums):
            continue
        is_stray = _has_no_total(trace, batch, value) or _may_count_rows(trace, batch, unit, value)
        if not is_stray and trace.program.shape(value) and _is_reached(batch, value):
            larger = on_more_rows()
            is_stray = (
                _follows_batch(trace, batch, value, larger)
                if larger
                else not _reduces_examples(trace, batch, value)
            )
        if is_stray:
            return trace.program.maker[value]
    return None


def _is_reached(batch: Batch, leaf: Value, stops: Callable[[Node], bool] = lambda _: False) -> bool:
    """Whether a leaf with no layout has a way from the examples on which no node `stops`."""

    def earlier(value: Value) -> list[Value]:
        node = batch.program.maker.get(value)
        is_end = value in batch.strides or (node and stops(node))
        return [] if is_end else _through_bodies(batch.program, value)

    return not batch.by_example(leaf) and not batch.strides.keys().isdisjoint(walk([leaf], earlier))


def _has_no_total(trace: Trace, batch: Batch, leaf: Value) -> bool:
    """Whether some way from the examples to it takes no total, as a running mean does."""
    return _is_reached(
        batch, leaf, lambda node: _takes_total(trace, batch, node) or _shrinks(batch, node)
    )


def _reduces_examples(trace: Trace, batch: Batch, leaf: Value) -> bool:
    """Whether every way from the examples to it takes a plain total over them.

    A small result may be that of a few examples, so it counts only if the leaf cannot hold all.
    """
    may_hold_all = any(length % batch.rows == 0 for length in trace.program.shape(leaf))

    def is_total(node: Node) -> bool:
        is_plain = node.name not in (ops.MATMUL, ops.SORT, *ops.SCATTERS)
        is_across = node in batch.mixing and any(batch.layouts(node.ins))
        is_small = _shrinks(batch, node) and not may_hold_all
        return is_small or (is_plain and is_across and _takes_total(trace, batch, node))

    return not _is_reached(batch, leaf, is_total)


def _takes_total(trace: Trace, batch: Batch, node: Node) -> bool:
    if node.name == ops.MATMUL and node not in batch.mixing:  # Not one with a weight.
        return trace.from_x.issuperset(node.ins)
    is_quantile = node.name == ops.SORT and node not in batch.wants
    return node.name in ops.TOTALS or node.name in ops.formulas or is_quantile


def _shrinks(batch: Batch, node: Node) -> bool:
    """Whether it computes fewer numbers than there are examples, and not by picking."""
    is_plain = node.name in ops.REARRANGES | ops.ELEMENTWISE or node.name == HAND_ON
    is_small = all(batch.program.size(out) < batch.rows for out in node.outs)
    return is_small and not (is_plain or node.bodies)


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


def _sizes(trace: Trace, leaf: Leaf) -> object:
    """Its shapes, and all that may say where its entries are written.

    That is the windows, the counts behind the indices, and how often the code picks or writes, as
    it does once for each example in a loop.
    """
    program, windows, indices = trace.program, set(), []
    repeats: collections.Counter[str] = collections.Counter()
    for value in program.upstream([leaf.new], stop=trace.main) - trace.main:
        if node := program.made_by(value, *ops.SCATTERS):
            windows.add(ops.window_of(node.params, program.shape(node.ins[2])))
            indices.append(node.ins[1])
        elif node := program.made_by(value, ops.MATMUL):  # Perhaps with a one-hot.
            indices += set(node.ins) - trace.from_x
        if node := program.made_by(value, *ops.PICKS, *ops.UPDATES):
            repeats[node.name] += 1
        elif (node := program.made_by(value, ops.SCAN)) and _counts_steps(trace, node):
            repeats[node.name] += node.scan.length
    counts = set(map(program.shape, _counts_behind(program, indices)))
    return _stored_shapes(trace, leaf), windows, counts, repeats


def _counts_steps(trace: Trace, scan: Node) -> bool:
    changing = set(scan.bodies[0].inputs[scan.scan.shared :]) - trace.from_x
    return any(trace.program.has_dtype(value, np.integer) for value in changing)


def _stored_shapes(trace: Trace, leaf: Leaf) -> object:
    """That of the leaf, and of all from `x` whose entries go into it one by one."""
    program = trace.program

    def entries_from(value: Value) -> set[Value]:
        node, sources = program.maker.get(value), _through_bodies(program, value)
        if node and not node.bodies and node.name not in _ENTRY_BY_ENTRY:
            sources = node.ins[:1] if node.name in ops.SCATTERS else []
        data = trace.from_x.intersection(sources)
        return {own for own in data if not program.made_by(own, ops.SORT)}  # As for a median.

    return program.shape(leaf.new), set(map(program.shape, walk([leaf.new], entries_from)))


def _counts_behind(program: Program, indices: list[Value]) -> set[Value]:
    """The ranges and constants that the indices come from, by plain arithmetic or by lookups."""

    def numbers_from(value: Value) -> list[Value]:
        node = program.made_by(value, *_ARITHMETIC, *ops.PICKS)
        return [] if node is None else node.ins[:1] if node.name in ops.PICKS else node.ins

    found = walk(indices, numbers_from)
    return {value for value in found if value in program.known or program.made_by(value, ops.IOTA)}


def _through_bodies(program: Program, value: Value) -> list[Value]:
    """Its sources. For the result of a loop or a call, those are in the body alone."""
    node = program.maker.get(value)
    around = node.ins if node and node.bodies else ()
    return [source for source in program.sources[value] if source not in around]
