"""Finds the sums whose shortcut may be a conditioning vector, and no stream.

In `c + f(g(x) + c)`, `c` may be the stream of a residual. It may as well be a time or a class that
each layer of a plain network adds, and a gate would then cut off `x`. The graph cannot tell, so the
caller must choose. Two forms raise the doubt: the origin reaches the branch only by being added to
other work, or it is added three times in a row with nothing but plain work in between.
"""

from jaxreg._depth.model.graph import Node, Value
from jaxreg._depth.model.paths import between, root
from jaxreg._depth.model.sums import Sum, Sums, node_of
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops


def conditioned_sums(trace: Trace, sums: Sums) -> set[Sum]:
    doubtful: set[Sum] = set()
    for items in sums.items.values():
        layers = set(map(node_of, items))
        for found in (item for item in items if isinstance(item, Sum)):
            if found.is_only_added or _is_one_of_three(trace, found, layers):
                doubtful.add(found)
    return doubtful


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
            if user.name == ops.ADD and others:
                additions[user] = others[0]
            elif root(trace, user.outs[0]) == origin:
                holders.append(user.outs[0])
    return additions
