"""Decides what a dropped branch leaves as it was, among the leaves of the state.

A branch's *activations* are the values that depend on `x` and that only it needs for the model's
result, but for mere casts or moves of its input. A leaf stays if it is computed from those of a
dropped branch. If it comes from several layers, `pieces` takes it apart first. What a scan carries
only for the state is treated like a leaf, so no step ever reads the activations of a dropped one.

A leaf also stays if it serves only to compute leaves that do, which `counts` decides. Every other
leaf moves on, and so do `shared_writes`.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence

from jaxreg._depth.model.counts import Service
from jaxreg._depth.model.graph import Graph, Node, Value
from jaxreg._depth.model.paths import source_of
from jaxreg._depth.model.pieces import NO_SUMS, Pieces, Splitter
from jaxreg._depth.model.sums import Sum, Sums
from jaxreg._depth.model.tracing import Leaf, Trace
from jaxreg._jax import jaxpr as ops

Sources = Mapping[Value, frozenset[Sum]]


@dataclasses.dataclass(frozen=True)
class Leaves:
    """What the gates do to the state, in all graphs.

    Attributes:
      sources: The sums from whose activations each value is computed, within its own graph.
      pieces: The values that gates may replace by old ones.
      leaf_of: The leaf of each piece, if the leaf is computed from activations.
    """

    sources: Sources
    pieces: Pieces = dataclasses.field(default_factory=Pieces)
    leaf_of: dict[Value, Leaf] = dataclasses.field(default_factory=dict)


def follow_leaves(
    trace: Trace,
    sums: Sums,
    owner: Mapping[Node, Sum],
    gate_of: Mapping[Sum, Hashable],
    together: Sequence[frozenset[Sum]],
) -> Leaves:
    """`owner` has the nodes that one branch alone needs. Sums that are `together` run as one."""
    sources: dict[Value, frozenset[Sum]] = {}
    _add_sources(trace, sums, trace.graph, owner, sources)
    leaves = Leaves(sources)
    splitter = Splitter(trace, sums, together, sources)
    for body, last, given in _carries(sums):
        leaves.pieces.add(splitter.pieces(body, last, given))
    staying = [leaf for leaf in trace.leaves if sources[leaf.new]]
    for leaf in staying:
        _check_shape(trace, leaf)
        own = splitter.pieces(trace.graph, leaf.new, leaf.old)
        leaves.pieces.add(own)
        leaves.leaf_of.update(dict.fromkeys([*own.gated, *own.ungated], leaf))

    service = Service(trace, sums, {leaf.new for leaf in staying}, leaves.pieces)
    serving = service.serving()
    leaves.pieces.shared.update(service.parting(serving))
    for leaf in serving:
        _check_shape(trace, leaf)
    for own in [service.split(leaf, splitter, gate_of) for leaf in serving]:
        leaves.pieces.add(own)
    return leaves


def _add_sources(
    trace: Trace,
    sums: Sums,
    graph: Graph,
    owner: Mapping[Node, Sum],
    sources: dict[Value, frozenset[Sum]],
) -> None:
    scans = {item for item in sums.items.get(graph, ()) if isinstance(item, Node)}
    for node in graph.nodes:
        if node in scans:
            _add_sources(trace, sums, node.bodies[0], owner, sources)
        branch = frozenset([owner[node]]) if node in owner else NO_SUMS
        for place, out in enumerate(node.outs):
            # A loop or a call may also count, and a count is no activation.
            if out not in trace.from_x or _is_made_without_x(trace, node, place):
                sources[out] = NO_SUMS
            elif out in trace.main:
                holder = trace.program.holder(out) if branch else None
                sources[out] = branch if holder is None else sources.get(holder, NO_SUMS)
            else:
                reads = [*trace.program.operands_behind(node, out)]
                reads += [node.bodies[0].outputs[place]] if node in scans else []
                sources[out] = branch.union(*(sources.get(value, NO_SUMS) for value in reads))


def _is_made_without_x(trace: Trace, call: Node, place: int) -> bool:
    """The graph ties each result of such a call to all its operands, as a gradient may.

    What it only hands through is left out, since that would keep the call running for nothing.
    """
    if call.name not in (*ops.CUSTOM, ops.SHARD_MAP):
        return False
    (body,), program = call.bodies, trace.program
    made = body.outputs[place]
    return made not in trace.from_x and source_of(program, made, ops.RELABELS) not in body.inputs


def _carries(sums: Sums) -> Iterator[tuple[Graph, Value, Value]]:
    """For each carry of a scan with gates: the body, what it hands on, and what it was given."""
    for scan in (item for items in sums.items.values() for item in items if isinstance(item, Node)):
        (body,) = scan.bodies
        last, given = scan.scan.results(body.outputs)[0], scan.scan.operands(body.inputs)[1]
        yield from ((body, *pair) for pair in zip(last, given, strict=True))


def _check_shape(trace: Trace, leaf: Leaf) -> None:
    program = trace.program
    if leaf.old is not None and program.shape(leaf.old) != program.shape(leaf.new):
        raise ValueError(
            f"The branch at {program.maker[leaf.new].source} changes the shape of "
            f"{leaf} from {program.shape(leaf.old)} to {program.shape(leaf.new)}, so a "
            "dropped branch could not keep it. Return state of the shape that came in, or "
            "return this value with the result."
        )
