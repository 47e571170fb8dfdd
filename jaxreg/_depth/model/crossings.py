"""Chooses between two sums that cross, so that each starts inside the other's branch or ends there.

In `h = g(c); h + f(h + c)`, both sums have the form of a residual. The inner one adds `c` to work
on `c`, and the outer one adds `h` to work on `h`. But at most one is a layer. The inner sum may add
a position to a stream, as in a decoder whose queries start from that position. Or the outer one may
be a total of two branches, as of a WaveNet's skips.

The sum that has other layers on its stream is the layer. If both have, or neither has, the caller
must choose. If something else needs the inner sum too, as a returned attention map does, the outer
one may not have been found. The caller must then choose, unless only the inner has other layers.
"""

from collections.abc import Iterator, Mapping, Sequence

from jaxreg._depth.model.graph import Graph, Node, Value
from jaxreg._depth.model.paths import between, onwards, root
from jaxreg._depth.model.reasons import ACROSS
from jaxreg._depth.model.shortcuts import origins_of, shares_stream, stream_of
from jaxreg._depth.model.sums import Item, Sum, Sums, node_of
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops


def uncrossed(trace: Trace, sums: Sums) -> tuple[Sums, set[Sum]]:
    """`sums` without those that lose, and the sums that stay in doubt."""
    chosen: dict[Graph, list[Item]] = {}
    passed_over, doubtful = list(sums.passed_over), set[Sum]()
    for graph, items in sums.items.items():
        layers, losers = {node_of(item): item for item in items}, set[Sum]()
        for inner, outer in _crossing(items, layers):
            is_inner_layer = shares_stream(trace, graph, inner, items, layers)
            if is_inner_layer == shares_stream(trace, graph, outer, items, layers):
                doubtful.add(inner)
            else:
                losers.add(outer if is_inner_layer else inner)
        for inner in (item for item in items if isinstance(item, Sum) and item not in losers):
            totals = _totals_past(trace, inner, {found.node for found in losers})
            origins = (value for item in items if item is not inner for value in origins_of(item))
            if totals and (
                not shares_stream(trace, graph, inner, items, layers)
                or totals & stream_of(trace, origins, layers)
            ):
                doubtful.add(inner)
        chosen[graph] = [item for item in items if item not in losers]
        passed_over += ((found.line, ACROSS) for found in sorted(losers, key=items.index))
    return Sums(chosen, passed_over), doubtful


def _crossing(items: Sequence[Item], layers: Mapping[Node, Item]) -> Iterator[tuple[Sum, Sum]]:
    """The outer branch alone needs the inner sum, all of whose branch is from the outer origin."""
    for outer in (item for item in items if isinstance(item, Sum)):
        for inner in map(layers.get, outer.alone.intersection(outer.path)):
            if isinstance(inner, Sum) and any(outer.origin in node.outs for node in inner.path):
                around = [node for node in inner.path if outer.origin not in node.outs]
                if not any(inner.branch in node.outs for node in onwards(inner.origin, around)):
                    yield inner, outer


def _totals_past(trace: Trace, inner: Sum, settled: set[Node]) -> set[Value]:
    """The later sums of its branch and of work on its total."""
    program, held = trace.program, {inner.branch, root(trace, inner.branch)}
    users = {user for value in held for user in program.users[value] if trace.is_main(user)}

    def adds_work(addition: Node) -> bool:
        paths = (between(trace, inner.total, value) for value in set(addition.ins) - held)
        return any(program.does_work(node) for path in paths for node in path)

    additions = (user for user in users - settled - {inner.node} if user.name == ops.ADD)
    return {node.outs[0] for node in additions if adds_work(node)}
