"""Finds the sums whose shortcut may be a conditioning vector, and no stream.

In `c + f(g(x) + c)`, `c` may be the stream of a residual. It may as well be a time or a class that
each layer of a plain network adds, and a gate would then cut off `x`. The graph cannot tell, so the
caller must choose. Two forms raise the doubt: the origin reaches the branch only by being added to
other work, or it is added three times in a row with nothing but plain work in between.

The other work may be shared, as the `c` of `h + f(h + c)` is. Then the sum counts as a residual if
it stands on one stream with another.
"""

from collections.abc import Mapping

from jaxreg._depth.model.gradients import passes_gradient
from jaxreg._depth.model.graph import Graph, Node, Value
from jaxreg._depth.model.levels import origins_of, stream_of
from jaxreg._depth.model.paths import between, onwards, root
from jaxreg._depth.model.sums import Item, Sum, Sums, node_of
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops


def conditioned_sums(trace: Trace, sums: Sums) -> set[Sum]:
    doubtful: set[Sum] = set()
    for graph, items in sums.items.items():
        layers = {node_of(item): item for item in items}
        for found in (item for item in items if isinstance(item, Sum)):
            is_lone = _is_added_to_work(trace, found) and _stands_alone(trace, graph, found, layers)
            if found.is_only_added or is_lone or _is_one_of_three(trace, found, set(layers)):
                doubtful.add(found)
    return doubtful


def _is_added_to_work(trace: Trace, found: Sum) -> bool:
    """Whether the branch reads the origin only in sums with the results of other work."""
    program, additions = trace.program, _additions(trace, found.origin)
    inside = {node: additions[node] for node in found.path if node in additions}
    terms = {node: own for node, own in inside.items() if not between(trace, found.origin, own)}
    read = onwards(found.origin, [node for node in found.path if node not in terms])
    if not terms or passes_gradient(program, found.origin, read, found.branch):
        return False
    return not trace.worked.isdisjoint(program.upstream(terms.values()))


def _stands_alone(trace: Trace, graph: Graph, found: Sum, layers: Mapping[Node, Item]) -> bool:
    """Whether no other sum, and no other step of its scan, is on its stream."""
    others = {node: item for node, item in layers.items() if item is not found}
    later = {value for item in others.values() for value in origins_of(item)}
    later.update(() if graph is trace.graph else graph.outputs)
    earlier = map(trace.program.maker.get, stream_of(trace, [found.origin], layers))
    return others.keys().isdisjoint(earlier) and found.total not in stream_of(trace, later, layers)


def _is_one_of_three(trace: Trace, found: Sum, layers: set[Node]) -> bool:
    additions = _additions(trace, found.origin)

    def feeds(earlier: Node, later: Node) -> bool:
        way = between(trace, earlier.outs[0], additions[later])
        return layers.isdisjoint(way) and any(map(trace.program.does_work, way))

    if len(additions) < 3 or found.node not in additions:
        return False
    before = [node for node in additions if feeds(node, found.node)]
    has_after = any(feeds(found.node, node) for node in additions)
    return any(has_after or any(feeds(first, node) for first in additions) for node in before)


def _additions(trace: Trace, origin: Value) -> dict[Node, Value]:
    """The nodes that add the origin to something else from `x`, each with that other term."""
    additions, holders = {}, [origin]
    while holders:
        value = holders.pop()
        for user in filter(trace.is_main, trace.program.users[value]):
            others = [own for own in user.ins if own != value and own in trace.from_x]
            is_apart = user.name == ops.SUB and others and not between(trace, origin, others[0])
            if (user.name == ops.ADD and others) or is_apart:  # A norm subtracts its own mean.
                additions[user] = others[0]
            elif root(trace, user.outs[0]) == origin:
                holders.append(user.outs[0])
    return additions
