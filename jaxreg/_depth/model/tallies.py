"""Sets aside the sums that only total the values of a plain network.

In `a + b + c`, with `b = f(a)` and `c = g(b)`, both sums have the form of a residual on `a`. But
`g` reads the term before it, where a layer would read the total. So this is a tally beside the
network, such as of a flow's log-determinants or of a graph network's hidden layers.
"""

from jaxreg._depth.model.graph import Graph, Value
from jaxreg._depth.model.paths import between, onwards
from jaxreg._depth.model.sums import Item, Sum, Sums
from jaxreg._depth.model.tracing import Trace

_TALLY = "it totals values that are computed one from another, and no layer reads that total"


def without_tallies(trace: Trace, sums: Sums) -> Sums:
    chosen: dict[Graph, list[Item]] = {}
    passed_over = list(sums.passed_over)
    for graph, items in sums.items.items():
        last, tallies = dict[Value, Sum](), set[Sum]()
        own = [item for item in items if isinstance(item, Sum)]
        for later in own:
            if (earlier := last.get(later.origin)) and _reads_term(trace, earlier, later):
                tallies |= {earlier, later}
            last[later.origin] = later
        chosen[graph] = [item for item in items if item not in tallies]
        passed_over += ((found.line, _TALLY) for found in own if found in tallies)
    return Sums(chosen, passed_over)


def _reads_term(trace: Trace, earlier: Sum, later: Sum) -> bool:
    """Whether the later sum goes on from the earlier one, but works on its term.

    The term may be added after a norm or a gate, which the later branch does not read.
    """
    program = trace.program
    if later.shortcut != earlier.total and not between(trace, earlier.total, later.shortcut):
        return False
    reached = {earlier.branch}
    for node in reversed(earlier.path):
        if not program.does_work(node) and not reached.isdisjoint(node.outs):
            reached.update(node.ins)
    made = set[Value]()
    for node in earlier.path:
        if program.does_work(node) or not made.isdisjoint(node.ins):
            made.update(node.outs)
    terms = (v for v in reached & made if program.size(v) == program.size(earlier.branch))
    return any(program.does_work(node) for term in terms for node in onwards(term, later.path))
