"""Chooses between residuals that enclose one another.

A branch encloses a sum that it alone needs, on a stream that starts inside the branch. Of the two
levels, the one with most of the work is gated: a block and not the adapter in it, a U-Net's blocks
and not its long skip. If the inner level wins with repeated steps alone, it may be a solver inside
a block. Then both stay, and the caller must choose.
"""

from collections.abc import Collection

from jaxreg._depth.model.graph import Graph, Node, Value
from jaxreg._depth.model.sums import Item, Sum, Sums
from jaxreg._depth.model.tracing import Trace

_OUTER = "a long skip, whose inner residuals have most of its work"
_INNER = "inside a larger branch, which has most of the work"


def one_level(trace: Trace, sums: Sums, repeated: Collection[Sum]) -> Sums:
    """`sums`, without the levels that lose."""
    chosen: dict[Graph, list[Item]] = {}
    result, passed_over = Sums(chosen, ()), list(sums.passed_over)

    def work(item: Item) -> float:
        if isinstance(item, Sum):
            return trace.program.flops(item.alone)
        return item.scan.length * sum(map(work, chosen[item.bodies[0]]))

    # A body comes before the graph around it, and an inner sum before the outer one.
    for graph, items in sums.items.items():
        totals = {item.total: item for item in items if isinstance(item, Sum)}
        standing: list[Item] = []
        for outer in items:
            if isinstance(outer, Node):
                standing.append(outer)
                continue
            needed = [item for item in standing if _node(item) in outer.alone]
            reached = {outer.origin, *(value for node in outer.path for value in node.outs)}
            inner = [item for item in needed if not reached.isdisjoint(_starts(item, totals))]
            inner_sums = [found for item in inner for found in result.within(item)]
            if not inner or work(outer) - sum(map(work, needed)) > sum(map(work, inner)):
                standing = [*(item for item in standing if item not in inner), outer]
                passed_over += [(found.line, _INNER) for found in inner_sums]
            elif all(found in repeated for found in inner_sums):
                standing.append(outer)
            else:
                passed_over.append((outer.line, _OUTER))
        chosen[graph] = standing
    return Sums(chosen, passed_over)


def _node(item: Item) -> Node:
    return item.node if isinstance(item, Sum) else item


def _starts(item: Item, totals: dict[Value, Sum]) -> list[Value]:
    """Where the stream begins that the item adds to."""
    if isinstance(item, Node):
        return item.scan.operands(item.ins)[1]
    while item.origin in totals:
        item = totals[item.origin]
    return [item.origin]
