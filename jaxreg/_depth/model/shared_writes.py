"""Finds the state that one layer writes and another needs, which no gate may hold back.

A value that the result needs belongs to the one branch that needs it. If state is handed from layer
to layer in one array, that may be a later branch which only reads the array. Its gate must not undo
what an earlier layer wrote, so such a write counts as shared, and is always made.
"""

import collections
from collections.abc import Iterable, Mapping

from jaxreg._depth.model.graph import HAND_ON, Graph, Node, Program, Value
from jaxreg._depth.model.leaves import Leaves
from jaxreg._depth.model.paths import onwards, root
from jaxreg._depth.model.sums import Sum, Sums
from jaxreg._depth.model.tracing import Leaf, Trace
from jaxreg._depth.model.versions import Versions


def without_others_writes(trace: Trace, sums: Sums, owner: Mapping[Node, Sum]) -> dict[Node, Sum]:
    """`owner`, without the nodes that may be an earlier layer's write. `sums` are all there are."""
    others: set[Node] = set()
    olds = [leaf.old for leaf in trace.leaves if leaf.old is not None]
    versions = Versions(trace, olds)
    for graph, items in sums.items.items() if trace.leaves else ():
        own = [item for item in items if isinstance(item, Sum)]
        others |= _others_writes(trace.program, graph, own, owner, versions)
    return {node: found for node, found in owner.items() if node not in others}


def _others_writes(
    program: Program,
    graph: Graph,
    sums: Iterable[Sum],
    owner: Mapping[Node, Sum],
    versions: Versions,
) -> set[Node]:
    """Such a node owes nothing to its owner's work on its origin.

    It also reads a value from inside another branch, or makes a version that is updated again.
    """
    inputs = {found: _before_work(program, found) for found in sums}
    inside: dict[Value, set[Sum]] = collections.defaultdict(set)
    for found, own in inputs.items():
        for value in {value for node in found.path for value in node.outs} - own:
            inside[value].add(found)
    worked, others = set[Value](), set[Node]()
    for node in filter(owner.__contains__, graph.nodes):
        found = owner[node]
        reads_origin = not inputs[found].isdisjoint(node.ins)
        if not worked.isdisjoint(node.ins) or (reads_origin and program.does_work(node)):
            worked.update(node.outs)
            continue
        if reads_origin:
            inputs[found].update(node.outs)
        makers = {value: program.maker.get(value) for value in node.ins}
        is_foreign = any(
            maker in others or (maker not in owner and inside[value] - {found})
            for value, maker in makers.items()
        )
        if is_foreign or _is_updated_again(program, node, versions):
            others.add(node)
    return others


def _before_work(program: Program, found: Sum) -> set[Value]:
    """The origin, and what the branch makes of it before any real work, such as a norm."""
    light = [node for node in found.path if not program.does_work(node)]
    return {found.origin, *(value for node in onwards(found.origin, light) for value in node.outs)}


def _is_updated_again(program: Program, node: Node, versions: Versions) -> bool:
    if versions.base_of(node) is None:
        return False
    handed = (user.outs[0] for user in program.users[node.outs[0]] if user.name == HAND_ON)
    users = (user for value in (*node.outs, *handed) for user in program.users[value])
    return any(versions.base_of(user) is not None for user in users)


def written_when_dropped(
    trace: Trace, sums: Sums, leaves: Leaves, gated: Iterable[Sum]
) -> list[Leaf]:
    """The leaves that take a shared value from inside a `gated` branch."""
    program, sources = trace.program, leaves.sources
    totals = {found.total for found, _ in sums.in_order(trace.graph)}
    inside = ((found, value) for found in gated for node in found.path for value in node.outs)
    shared = {v for found, v in inside if not sources.get(v) and root(trace, v) != found.origin}
    stop = totals.union(filter(sources.get, sources))
    reached = (program.downstream(shared, stop) - stop) | leaves.pieces.shared
    moving = {leaves.leaf_of[value] for value in reached if value in leaves.leaf_of}
    return [leaf for leaf in trace.leaves if leaf.new in reached or leaf in moving]
