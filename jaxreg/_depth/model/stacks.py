"""Finds the terms that a node adds up along an axis, as `stack([h, f(h)]).sum(0)` does.

The array that is summed is followed back through moves and arithmetic, to the joins and updates
that put it together. An operand of those is a term if it is as large as one step along the axis.
"""

import math
from collections.abc import Iterable, Iterator

from jaxreg._depth.model.graph import HAND_ON, Node, Value, walk
from jaxreg._depth.model.paths import is_plain_zero, root, source_of
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

_PASSES_TERMS = {HAND_ON, *ops.ELEMENTWISE, *ops.REARRANGES, *ops.UPDATES}


def stacked_terms(trace: Trace, node: Node) -> list[tuple[Node, int]]:
    """Each term from `x`, as the join or update that takes it and its place among the operands."""
    program, terms = trace.program, []
    for array, size in _summed(trace, node):
        makers = filter(None, map(program.maker.get, sorted(_holders(trace, array, size))))
        for maker in (own for own in makers if own.name in ops.JOINS | ops.UPDATES):
            places = [i for i, value in enumerate(maker.ins) if value in trace.from_x]
            single = [i for i in places if program.size(maker.ins[i]) == size]
            # Beside a single term, a longer part of a join is several.
            terms += [
                (maker, i) for i in (places if single and maker.name in ops.JOINS else single)
            ]
    return terms


def _sliced_from(trace: Trace, term: Value) -> Value:
    """The array that it is a part of, perhaps scaled or added to the 0 that starts a `sum`."""
    program, term = trace.program, root(trace, term)
    node = program.made_by(term, ops.ADD)
    if node and is_plain_zero(program, node.ins[0]):
        term = root(trace, node.ins[1])
    return source_of(program, term)


def _summed(trace: Trace, node: Node) -> Iterator[tuple[Value, int]]:
    """Each operand whose entries it adds up, with the size of one term."""
    program = trace.program
    if node.name == ops.SCATTER_ADD:  # As in a segment_sum.
        yield node.ins[-1], program.size(node.outs[0])
    is_sum = node.name in (ops.ADD, ops.SUB)
    if is_sum and len(arrays := {_sliced_from(trace, v) for v in node.ins}) == 1:
        yield arrays.pop(), program.size(node.outs[0])  # As in both[0] + both[1].
    if node.name in ops.MAY_TOTAL:
        yield node.ins[0], program.size(node.outs[0])
    axes = [(node.params["axis"],)] if node.name == ops.CUMSUM else []
    for pair in axes or ops.summed_axes(node.name, node.params):
        for value, axis in zip(node.ins, pair, strict=True):
            shape = program.shape(value)
            yield value, math.prod(shape[:axis] + shape[axis + 1 :])


def _holders(trace: Trace, array: Value, size: int) -> set[Value]:
    """The array, and the earlier ones that hold several of its terms."""
    program = trace.program

    def holding_several(values: Iterable[Value]) -> set[Value]:
        return {value for value in trace.from_x.intersection(values) if program.size(value) > size}

    def earlier(value: Value) -> set[Value]:
        maker = program.maker.get(value)
        is_passed = maker is None or maker.name == ops.SCAN or maker.name in _PASSES_TERMS
        return holding_several(program.sources[value] if is_passed else ())

    return walk(holding_several([array]), earlier)
