"""Sets aside the sums that only total the values of a plain network.

In `a + b + c`, with `b = f(a)` and `c = g(b)`, both sums have the form of a residual on `a`. But
`g` reads the term before it, where a layer would read the total. So this is a tally beside the
network, such as of a flow's log-determinants or of a graph network's hidden layers.
"""

from jaxreg._depth.model.graph import Graph
from jaxreg._depth.model.paths import root
from jaxreg._depth.model.sums import Item, Sum, Sums
from jaxreg._depth.model.tracing import Trace

_TALLY = "it totals values that are computed one from another, and no layer reads that total"


def without_tallies(trace: Trace, sums: Sums) -> Sums:
    chosen: dict[Graph, list[Item]] = {}
    passed_over = list(sums.passed_over)
    for graph, items in sums.items.items():
        by_total = {item.total: item for item in items if isinstance(item, Sum)}
        tallies = set[Sum]()
        for later in by_total.values():
            earlier = by_total.get(root(trace, later.shortcut))
            if earlier and _reads_term(trace, earlier, later):
                tallies |= {earlier, later}
        chosen[graph] = [item for item in items if item not in tallies]
        passed_over += ((found.line, _TALLY) for found in by_total.values() if found in tallies)
    return Sums(chosen, passed_over)


def _reads_term(trace: Trace, earlier: Sum, later: Sum) -> bool:
    """Whether the later branch is computed from the earlier one, and not from their total."""
    if later.origin != earlier.origin:
        return False
    return trace.program.maker.get(root(trace, earlier.branch)) in later.path
