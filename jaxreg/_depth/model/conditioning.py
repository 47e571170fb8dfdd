"""Finds the sums whose shortcut may be a conditioning vector, and no stream.

In `c + f(g(x) + c)`, `c` may be the stream of a residual. It may as well be a time or a class that
each layer of a plain network adds, and a gate would then cut off `x`. The graph cannot tell, so the
caller must choose. Two forms raise the doubt: the origin reaches the branch only by being added to
other work, or it is added three times in a row with nothing but plain work in between. If the first
of the three is no residual, layers may come after it. Otherwise, layers beside the plain work clear
only the first: the others may be long skips as in RCAN, or add the first features as in GCNII.

A condition stays the same from layer to layer, and a stream does not. So a sum of the first form
counts as a residual if it stands on one stream with another, as in DiffWave's `h + f(h + g(time))`.
"""

from collections.abc import Container, Mapping, Sequence

from jaxreg._depth.model.gradients import passes_gradient
from jaxreg._depth.model.graph import Graph, Node, Value
from jaxreg._depth.model.paths import between, needed_alone, onwards, root
from jaxreg._depth.model.shortcuts import shares_stream
from jaxreg._depth.model.sums import Item, Sum, Sums, node_of
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops


def conditioned_sums(trace: Trace, sums: Sums) -> set[Sum]:
    doubtful: set[Sum] = set()
    for graph, items in sums.items.items():
        layers = {node_of(item): item for item in items}
        own = [item for item in items if isinstance(item, Sum)]
        added = [s for s in own if s.is_only_added or _is_added_to_work(trace, graph, s)]
        origins = {
            found.origin
            for found in own
            if (found in added and not shares_stream(trace, graph, found, added, layers))
            or _is_one_of_three(trace, found, layers)
        }
        doubtful.update(
            found
            for found in own
            if found.origin in origins or _is_one_of_three(trace, found, layers, past_layers=True)
        )
    return doubtful


def _is_added_to_work(trace: Trace, graph: Graph, found: Sum) -> bool:
    """Whether the branch reads the origin only in sums with the results of work or a lookup."""
    program, additions = trace.program, _additions(trace, found.origin)
    terms: dict[Node, Value] = {}
    for node in filter(additions.__contains__, found.path):
        if not _reads(trace, graph, node, additions[node], found.origin, terms):
            terms[node] = additions[node]
    scans = [node for node in found.path if _only_adds(trace, node, found.origin)]
    read = onwards(found.origin, [n for n in found.path if n not in terms and n not in scans])
    if not (terms or scans) or passes_gradient(program, found.origin, read, found.branch):
        return False
    behind = program.upstream(terms.values()) & trace.from_x
    return bool(scans) or any(v in trace.worked or program.made_by(v, ops.GATHER) for v in behind)


def _reads(
    trace: Trace, graph: Graph, addition: Node, term: Value, origin: Value, earlier: Container[Node]
) -> bool:
    """Whether the term is made from the origin, other than by shared work or an `earlier` sum."""
    path = [node for node in between(trace, origin, term) if node not in earlier]
    alone = set(needed_alone(trace, graph, addition, addition.ins.index(term))) if path else ()
    own = [node for node in path if node in alone or not trace.program.does_work(node)]
    return any(term in node.outs for node in onwards(origin, own))


def _only_adds(trace: Trace, scan: Node, origin: Value) -> bool:
    """Whether it is a scan whose steps share the origin, and do nothing with it but add it."""
    if scan.name != ops.SCAN:
        return False
    pairs = list(zip(scan.ins, scan.bodies[0].inputs, strict=True))[: scan.scan.shared]
    inputs = [inner for outer, inner in pairs if root(trace, outer) == origin]
    users = trace.program.users
    return bool(inputs) and all(_additions(trace, v).keys() >= set(users[v]) for v in inputs)


def _is_one_of_three(
    trace: Trace, found: Sum, layers: Mapping[Node, Item], *, past_layers: bool = False
) -> bool:
    """Whether it is a later one of three additions. Plain work may lead `past_layers` too."""
    additions = _additions(trace, found.origin)

    def feeds(earlier: Node, later: Node) -> bool:
        way = between(trace, earlier.outs[0], additions[later])
        passed = [layers[node] for node in way if node in layers]
        if passed and (later is found.node or earlier in layers):
            theirs = {node for layer in passed for node in _nodes_of(layer)}
            way = [node for node in way if past_layers and node not in theirs]
        return any(map(trace.program.does_work, way))

    if len(additions) < 3 or found.node not in additions:
        return False
    before = [node for node in additions if feeds(node, found.node)]
    has_after = any(feeds(found.node, node) for node in additions)
    return any(has_after or any(feeds(first, node) for first in additions) for node in before)


def _nodes_of(layer: Item) -> Sequence[Node]:
    return layer.path if isinstance(layer, Sum) else [layer]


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
