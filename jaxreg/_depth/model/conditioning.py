"""Finds the sums whose shortcut may be a conditioning vector, and no stream.

In `c + f(g(x) + c)`, `c` may be the stream of a residual. It may as well be a time or a class that
each layer of a plain network adds, and a gate would then cut off `x`. The graph cannot tell, so the
caller must choose. Two forms raise the doubt: the origin reaches the branch only by being added to
other work, or it is added three times in a row with nothing but plain work in between.
"""

import collections
import itertools

from jaxreg._depth.model.graph import Node, Value
from jaxreg._depth.model.paths import between, root
from jaxreg._depth.model.sums import Sum, Sums
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops


def conditioned_sums(trace: Trace, sums: Sums) -> set[Sum]:
    doubtful: set[Sum] = set()
    for items in sums.items.values():
        layers = {item.node if isinstance(item, Sum) else item for item in items}
        by_origin = collections.defaultdict(list)
        for found in (item for item in items if isinstance(item, Sum)):
            by_origin[found.origin].append(found)
            doubtful |= {found} if found.is_only_added else set()
        for same in by_origin.values():
            for earlier, later in itertools.pairwise(same):
                if _feeds(trace, earlier.total, later, layers) and _follows_one(
                    trace, earlier, layers
                ):
                    doubtful |= {earlier, later}
    return doubtful


def _follows_one(trace: Trace, found: Sum, layers: set[Node]) -> bool:
    """Whether its branch begins with an addition of its origin to something else from `x`."""
    return any(
        node.name == ops.ADD
        and trace.from_x.issuperset(node.ins)
        and [root(trace, value) for value in node.ins].count(found.origin) == 1
        and _feeds(trace, node.outs[0], found, layers)
        for node in found.path
    )


def _feeds(trace: Trace, value: Value, found: Sum, layers: set[Node]) -> bool:
    """Whether the value leads to its branch by real work, and through no layer."""
    way = between(trace, value, found.branch)
    return layers.isdisjoint(way) and any(map(trace.program.does_work, way))
