"""Finds the state that one layer writes and another needs, which no gate may hold back.

A value that the result needs belongs to the one branch that needs it. If state is handed from layer
to layer in one array, that may be a later branch which only reads the array. Its gate must not undo
what an earlier layer wrote, so such a write counts as shared, and is always made. It is told by
owing nothing to the branch's own work. It also brings a value from inside another branch into the
old state, or is updated again.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping

from jaxreg._depth.model.graph import HAND_ON, Graph, Node, Program, Value, walk
from jaxreg._depth.model.leaves import Leaves
from jaxreg._depth.model.paths import onwards, root, source_of
from jaxreg._depth.model.sums import Sum, Sums
from jaxreg._depth.model.tracing import Leaf, Trace
from jaxreg._depth.model.versions import Versions


def without_others_writes(trace: Trace, sums: Sums, owner: Mapping[Node, Sum]) -> dict[Node, Sum]:
    """`owner`, without the nodes that may be an earlier layer's write. `sums` are all there are."""
    others: set[Node] = set()
    versions = Versions(trace, (leaf.old for leaf in trace.leaves if leaf.old is not None))
    updated_again = _updated_again(trace, versions)
    for graph, items in sums.items.items() if trace.leaves else ():
        own = [item for item in items if isinstance(item, Sum)]
        apart = dict(_apart_from_own_work(trace.program, graph, own, owner))
        holding_old = set(versions.values)
        for node, is_foreign in apart.items():
            holds_old = not holding_old.isdisjoint(node.ins)
            holding_old.update(node.outs if holds_old else ())
            if (holds_old and is_foreign) or not updated_again.isdisjoint(node.outs):
                others.add(node)
        for node in reversed(apart):  # What such a write brings along.
            users = (user for value in node.outs for user in trace.program.users[value])
            if apart[node] and not others.isdisjoint(users):
                others.add(node)
    return {node: found for node, found in owner.items() if node not in others}


def _apart_from_own_work(
    program: Program, graph: Graph, sums: Iterable[Sum], owner: Mapping[Node, Sum]
) -> Iterator[tuple[Node, bool]]:
    """The nodes that owe nothing to their owner's work on its origin.

    Each comes with whether it is computed from a value inside another branch.
    """
    inputs = {found: _before_work(program, found) for found in sums}
    inside: dict[Value, set[Sum]] = collections.defaultdict(set)
    for found, own in inputs.items():
        for value in {value for node in found.path for value in node.outs} - own:
            inside[value].add(found)
    worked, foreign = set[Value](), set[Value]()
    for node in filter(owner.__contains__, graph.nodes):
        found = owner[node]
        reads_origin = not inputs[found].isdisjoint(node.ins)
        if not worked.isdisjoint(node.ins) or (reads_origin and program.does_work(node)):
            worked.update(node.outs)
            continue
        if reads_origin:
            inputs[found].update(node.outs)
        shared = (value for value in node.ins if program.maker.get(value) not in owner)
        is_foreign = not foreign.isdisjoint(node.ins) or any(inside[v] - {found} for v in shared)
        foreign.update(node.outs if is_foreign else ())
        yield node, is_foreign


def _before_work(program: Program, found: Sum) -> set[Value]:
    """The origin, and what the branch makes of it before any real work, such as a norm."""
    light = [node for node in found.path if not program.does_work(node)]
    return {found.origin, *(value for node in onwards(found.origin, light) for value in node.outs)}


def _updated_again(trace: Trace, versions: Versions) -> set[Value]:
    """The results of updates that get another before they are stored."""
    program, bases = trace.program, dict[Value, Value]()
    stored = program.upstream((leaf.new for leaf in trace.leaves), stop=trace.main)
    own = versions.values
    for value in walk(stored & own, lambda value: own.intersection(program.sources[value])):
        node = program.maker.get(value)
        if node and (base := versions.base_of(node)) is not None:
            bases[value] = source_of(program, base, [HAND_ON])
    return bases.keys() & bases.values()


def written_when_dropped(
    trace: Trace, sums: Sums, leaves: Leaves, gated: Iterable[Sum]
) -> list[Leaf]:
    """The leaves that take a shared value from inside a `gated` branch."""
    program, sources = trace.program, leaves.sources
    totals = {found.total for found, _ in sums.in_order(trace.graph)}
    inside = ((found, value) for found in gated for node in found.path for value in node.outs)
    shared = {v for found, v in inside if not sources.get(v) and root(trace, v) != found.origin}
    shared &= trace.from_x  # A flag or a count that a conditional hands on is no activation.
    # A slice of it may belong to a later branch, and still go into a write that is always made.
    stop = totals.union(value for value in sources if sources[value] and value not in trace.main)
    reached = {value for value in program.downstream(shared, stop) - stop if not sources.get(value)}
    reached |= leaves.pieces.shared
    moving = {leaves.leaf_of[value] for value in reached if value in leaves.leaf_of}
    return [leaf for leaf in trace.leaves if leaf.new in reached or leaf in moving]
