"""Chooses between residuals that enclose one another.

A branch encloses a sum that it alone needs, on a stream that starts inside the branch. Of the two
levels, the one with most of the work is gated: a block and not the adapter in it, a U-Net's blocks
and not its long skip. If the inner level wins with repeated steps alone, it may be a solver inside
a block that is not repeated. Then both stay, and the caller must choose.

A branch may also share what such a sum gives, as attention shares its rotated keys. No gate of the
branch's can skip that sum, but sharing it does not make it a layer either. So it gets no gate if
its stream starts and ends on the way to the branch's result, and it has less of the work.
"""

from collections.abc import Collection, Sequence

from jaxreg._depth.model.graph import Graph, Node, Value
from jaxreg._depth.model.paths import between, root
from jaxreg._depth.model.sums import Item, Sum, Sums
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

_OUTER = "a long skip, whose inner residuals have most of its work"
_INNER = "inside a larger branch, which has most of the work"
_SHARED = "part of a value that a larger branch computes and shares, such as its keys"


def one_level(trace: Trace, sums: Sums, repeated: Collection[Sum]) -> Sums:
    """`sums`, without the levels that lose."""
    chosen: dict[Graph, list[Item]] = {}
    result, passed_over = Sums(chosen, ()), list(sums.passed_over)

    def work(item: Item) -> float:
        if isinstance(item, Sum):
            return trace.program.flops(item.alone)
        return item.scan.length * sum(map(work, chosen[item.bodies[0]]))

    def sums_of(items: Sequence[Item]) -> list[Sum]:
        return [found for item in items for found in result.within(item)]

    # A body comes before the graph around it, and an inner sum before the outer one.
    for graph, items in sums.items.items():
        totals = {item.total: item for item in items if isinstance(item, Sum)}
        starts = {item: _starts(item, totals) for item in items}
        standing: list[Item] = []
        for outer in items:
            if isinstance(outer, Node):
                standing.append(outer)
                continue
            needed = [item for item in standing if _node(item) in outer.alone]
            inside = {value for node in outer.path for value in node.outs}
            inner = [item for item in needed if {outer.origin, *inside} & starts[item]]
            own_work = work(outer) - sum(map(work, needed))
            if not inner or own_work > sum(map(work, inner)):
                standing = [item for item in standing if item not in inner]
                passed_over += [(found.line, _INNER) for found in sums_of(inner)]
                begun_inside = [item for item in standing if inside & starts[item]]
                shared = _ending_in(trace, graph, outer, begun_inside, items, standing)
                if own_work > sum(map(work, shared)):
                    standing = [item for item in standing if item not in shared]
                    passed_over += [(found.line, _SHARED) for found in sums_of(shared)]
                standing.append(outer)
            elif outer not in repeated and all(found in repeated for found in sums_of(inner)):
                standing.append(outer)
            else:
                passed_over.append((outer.line, _OUTER))
        chosen[graph] = standing
    return Sums(chosen, passed_over)


def _ending_in(
    trace: Trace,
    graph: Graph,
    outer: Sum,
    begun: Sequence[Item],
    items: Sequence[Item],
    standing: Sequence[Item],
) -> list[Item]:
    """Those of `begun` that lead to the branch of `outer`, on a stream that no other layer has."""
    if not begun:
        return []
    on_the_way = set(between(trace, outer.origin, outer.branch))
    others = [item for item in items if _node(item) not in on_the_way]
    streams = {value for item in others for value in _starts(item, {})}
    totals = {value for item in set(standing).intersection(others) for value in _node(item).outs}

    def is_alone_on_stream(item: Item) -> bool:
        starts = _starts(item, {})  # It comes back to these in the next step of a scan.
        goes_on = (streams | starts) & _carried_to(trace, graph, _node(item), outer)
        return not goes_on and totals.isdisjoint(_terms(trace, starts, outer))

    return [item for item in begun if _node(item) in on_the_way and is_alone_on_stream(item)]


def _carried_to(trace: Trace, graph: Graph, node: Node, outer: Sum) -> set[Value]:
    """What is made from the node's results with no real work, such as a norm of them."""
    program, made, waiting = trace.program, set(node.outs), list(node.outs)
    while waiting:
        value = waiting.pop()
        onwards = set(program.sinks[value]).intersection(graph.inputs)  # A scan's next carry.
        for user in program.users[value]:
            if user is not outer.node and not program.does_work(user):
                onwards.update(user.outs)
        waiting += onwards - made
        made |= onwards
    return made


def _terms(trace: Trace, values: Collection[Value], outer: Sum) -> set[Value]:
    """All that was added up to make the values, apart from the stream of `outer`."""
    terms, waiting = set[Value](), list(values)
    while waiting:
        term = root(trace, waiting.pop())
        if term != outer.origin and term not in terms:
            terms.add(term)
            if node := trace.program.made_by(term, ops.ADD):
                waiting += node.ins
    return terms


def _node(item: Item) -> Node:
    return item.node if isinstance(item, Sum) else item


def _starts(item: Item, totals: dict[Value, Sum]) -> set[Value]:
    """Where the stream begins that the item adds to."""
    if isinstance(item, Node):
        return set(item.scan.operands(item.ins)[1])
    while item.origin in totals:
        item = totals[item.origin]
    return {item.origin}
