"""Decides what a dropped branch leaves as it was, among the leaves of the state.

A branch's *activations* are the values that depend on `x` and that only it needs for the model's
result. A leaf stays if it is computed from those of a dropped branch. If it comes from several
layers, `pieces` takes it apart first. What a scan carries only for the state is treated like a
leaf, so no step ever reads the activations of a dropped one.

A leaf also stays if it serves only to compute leaves that do, as the count behind a running mean
does. If the pieces that it serves have different gates, it is needed whenever one of them moves, so
it moves on. So does every other leaf.
"""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence

from jaxreg._depth.model.graph import Graph, Node, Value
from jaxreg._depth.model.pieces import (
    NO_SUMS,
    Piece,
    Pieces,
    Splitter,
    operands_behind,
)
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

    moving = {v: piece for v, piece in leaves.pieces.ungated.items() if v in trace.from_x}
    service = _Service(trace, sums, {leaf.new for leaf in staying}, moving | leaves.pieces.gated)
    for leaf in filter(service.only_serves, trace.leaves if staying else ()):
        _check_shape(trace, leaf)
        splitter = _ServingSplitter(trace, sums, together, sources, service, leaf, gate_of)
        own = splitter.pieces(trace.graph, leaf.new, leaf.old)
        gated = {value: piece for value, piece in own.gated.items() if not splitter.is_mixed(piece)}
        if leaf.new in gated or not service.is_also_read_whole(leaf, own):
            leaves.pieces.add(dataclasses.replace(own, gated=gated))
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
            if out not in trace.from_x:  # A loop may also count, and a count is no activation.
                sources[out] = NO_SUMS
            elif out in trace.main:
                sources[out] = branch
            else:
                reads = [*operands_behind(trace.program, node, out)]
                reads += [node.bodies[0].outputs[place]] if node in scans else []
                sources[out] = branch.union(*(sources.get(value, NO_SUMS) for value in reads))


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
            f"The branch at {program.maker[leaf.new].source} changes the shape of state "
            f"{leaf.path} from {program.shape(leaf.old)} to {program.shape(leaf.new)}, so a "
            "dropped branch could not keep it. Return state of the shape that came in, or "
            "return this value with the result."
        )


@dataclasses.dataclass(frozen=True)
class _Service:
    """Says what a leaf serves, among the `pieces` of the leaves that are `staying`."""

    trace: Trace
    sums: Sums
    staying: Collection[Value]
    pieces: Mapping[Value, Piece]

    def only_serves(self, leaf: Leaf) -> bool:
        """The result may read it by way of a running mean, but of no mere record."""
        if leaf.new in self.staying or leaf.old is None:
            return False
        reached = self._reached([leaf.old])
        others = self.trace.main.intersection(self.trace.graph.outputs)
        others |= {own.new for own in self.trace.leaves if own is not leaf}.difference(self.staying)
        return not reached.isdisjoint(self.staying) and reached.isdisjoint(others)

    def is_also_read_whole(self, leaf: Leaf, own: Pieces) -> bool:
        """Whether it serves past its `own` pieces, as when all layers read the first count."""
        assert leaf.old is not None
        program, pieces = self.trace.program, own.gated.values()
        stop = {v for piece in pieces for v in program.upstream([piece.value], piece.graph.inputs)}
        stop |= {piece.old for piece in pieces if isinstance(piece.old, Value)}
        reached = program.downstream([leaf.old], stop=(stop | self._running) - {leaf.old})
        return not self.pieces.keys().isdisjoint(self._with_copies(reached))

    def served(self, leaf: Leaf, graph: Graph, value: Value) -> list[Piece]:
        """The pieces within a graph that read what `value` is made from, or else the old leaf."""
        assert leaf.old is not None
        whole = self._reached([leaf.old])
        behind = self.trace.program.upstream([value], stop=graph.inputs) & whole - {leaf.old}
        inside = {found for item in self.sums.items[graph] for found in self.sums.within(item)}
        for reached in (self._reached(behind), whole):
            pieces = (self.pieces[own] for own in reached if own in self.pieces)
            if served := [piece for piece in pieces if piece.sums <= inside]:
                return served
        return []

    def _reached(self, values: Iterable[Value]) -> set[Value]:
        """What is computed from the values, as far as the first running leaves."""
        return self._with_copies(self.trace.program.downstream(values, stop=self._running))

    def _with_copies(self, reached: set[Value]) -> set[Value]:
        return reached.union(*(own for own in self._stored if not own.isdisjoint(reached)))

    @functools.cached_property
    def _stored(self) -> list[set[Value]]:
        return [set(_copies(self.trace, leaf)) for leaf in self.staying]

    @functools.cached_property
    def _running(self) -> set[Value]:
        """The copies of the leaves that carry earlier calls forward, as a running mean does.

        Such a leaf reads its own old value, or reads `x` only by way of those that do, as a
        debiased mean does. Any other only records what the branch computes anyway.
        """
        trace = self.trace
        own = [leaf for leaf in trace.leaves if leaf.old is not None and leaf.new in self.staying]
        updated = (leaf.new for leaf in own if trace.reads_old(leaf))
        running = {copy for new in updated for copy in _copies(trace, new)}
        derived = {leaf.new for leaf in own} - trace.program.downstream(trace.x, stop=running)
        return running.union(*(_copies(trace, new) for new in derived))


@dataclasses.dataclass
class _ServingSplitter(Splitter):
    """Takes apart a leaf that serves others, until all that a piece serves stays when it does."""

    service: _Service
    leaf: Leaf
    gate_of: Mapping[Sum, Hashable]

    def sums_of(self, graph: Graph, value: Value) -> frozenset[Sum]:
        return NO_SUMS.union(*(own.sums for own in self.service.served(self.leaf, graph, value)))

    def is_mixed(self, whole: Piece) -> bool:
        served = self.service.served(self.leaf, whole.graph, whole.value)
        gates = {frozenset(map(self.gate_of.get, own.sums)) for own in served}
        return len(gates) > 1 or any(own.graph is not whole.graph for own in served)


def _copies(trace: Trace, value: Value) -> Iterator[Value]:
    """The value, and those from which it is only handed on, out of a scan too."""
    program = trace.program
    while program.holder(value) is not None or program.made_by(value, ops.SCAN):
        yield value
        (value,) = program.sources[value]
    yield value
