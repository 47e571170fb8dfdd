"""Chooses between two sums that cross, so that each starts inside the other's branch or ends there.

In `h = g(c); h + f(h + c)`, both sums have the form of a residual. The inner one adds `c` to work
on `c`, and the outer one adds `h` to work on `h`. But at most one is a layer. The inner sum may add
a position to a stream, as in a decoder whose queries start from that position. Or the outer one may
be a total of two branches, as of a WaveNet's skips.

The sum that has other layers on its stream is the layer. If both have, or neither has, the caller
must choose.
"""

from collections.abc import Iterator, Mapping, Sequence

from jaxreg._depth.model.graph import Graph, Node
from jaxreg._depth.model.paths import onwards
from jaxreg._depth.model.reasons import ACROSS
from jaxreg._depth.model.shortcuts import shares_stream
from jaxreg._depth.model.sums import Item, Sum, Sums, node_of
from jaxreg._depth.model.tracing import Trace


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
