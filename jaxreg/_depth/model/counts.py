"""Decides which leaves stay only for the sake of others, as the count behind a running mean does.

Such a leaf reaches nothing but leaves that are computed from activations. It may stay only when all
that it serves stays, so it is taken apart until each piece serves one gate. A piece that serves
several, or anything with no gate, is needed whenever one of those moves. So it moves on.
"""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterable, Mapping

from jaxreg._depth.model.graph import Graph, Value, walk
from jaxreg._depth.model.paths import source_of
from jaxreg._depth.model.pieces import NO_SUMS, Piece, Pieces, Splitter
from jaxreg._depth.model.sums import Sum, Sums
from jaxreg._depth.model.tracing import Leaf, Trace
from jaxreg._jax import jaxpr as ops


@dataclasses.dataclass(frozen=True)
class Service:
    """Says what a leaf serves, among the `pieces` of the leaves that are `staying`."""

    trace: Trace
    sums: Sums
    staying: Collection[Value]
    pieces: Pieces

    def serving(self) -> list[Leaf]:
        """The leaves that only serve, perhaps by way of others that serve no more than they do.

        The result may read one by way of a running mean, but of no mere record.
        """
        trace, reach = self.trace, self._reach
        results = trace.main.intersection(trace.graph.outputs)
        serving = [leaf for leaf in reach if reach[leaf].isdisjoint(results)]
        serving = [leaf for leaf in serving if not reach[leaf].isdisjoint(self.staying)]

        def serves_too(other: Leaf, leaf: Leaf) -> bool:
            return other in serving and reach[other].intersection(self.staying) <= reach[leaf]

        def has_other_use(leaf: Leaf) -> bool:
            others = (own for own in trace.leaves if own.new in reach[leaf])
            return not all(own.new in self.staying or serves_too(own, leaf) for own in others)

        while moving := list(filter(has_other_use, serving)):
            serving = [leaf for leaf in serving if leaf not in moving]
        return serving

    def parting(self, serving: Collection[Leaf]) -> set[Value]:
        """The other leaves that a running mean is computed from, in this call or in later ones.

        They move on, and it may stay.
        """
        feeding = walk(
            self._running,
            lambda value: (leaf.new for leaf, own in self._reach.items() if value in own),
        )
        return {leaf.new for leaf in self._reach if leaf not in serving} & feeding

    @functools.cached_property
    def _reach(self) -> Mapping[Leaf, set[Value]]:
        """Of each leaf that is not from activations. A random stream always moves on."""
        others = (
            leaf for leaf in self.trace.leaves if self.staying and leaf.new not in self.staying
        )
        reach = {leaf: self._reached([leaf.old]) for leaf in others if leaf.old is not None}
        return {leaf: own for leaf, own in reach.items() if own.isdisjoint(self.trace.draws)}

    def split(self, leaf: Leaf, like: Splitter, gate_of: Mapping[Sum, Hashable]) -> Pieces:
        """The pieces of a leaf that only serves. Those that serve several gates get none."""
        splitter = _ServingSplitter(
            like.trace, like.sums, like.together, like.sources, self, leaf, gate_of
        )
        own = splitter.pieces(self.trace.graph, leaf.new, leaf.old)
        if leaf.new not in own.gated and self._is_also_read_whole(leaf, own):
            return Pieces(shared={leaf.new})
        gated = {value: piece for value, piece in own.gated.items() if not splitter.is_mixed(piece)}
        has_steps = any(piece.brings is not None for piece in own.ungated.values())
        all_stays = bool(gated) and gated == own.gated and not has_steps
        return dataclasses.replace(own, gated=gated, shared=set() if all_stays else {leaf.new})

    def _is_also_read_whole(self, leaf: Leaf, own: Pieces) -> bool:
        """Whether it serves past its `own` pieces, as when all layers read the first count."""
        assert leaf.old is not None
        program, pieces = self.trace.program, (own.gated | own.ungated).values()
        stop = {v for piece in pieces for v in program.upstream([piece.value], piece.graph.inputs)}
        stop |= {piece.old for piece in pieces if isinstance(piece.old, Value)}
        reached = program.downstream([leaf.old], stop=(stop | self._running) - {leaf.old})
        return not self._by_value.keys().isdisjoint(self._with_copies(reached))

    def served(self, leaf: Leaf, graph: Graph, value: Value) -> list[Piece]:
        """The pieces within a graph that read what `value` is made from, or else the old leaf."""
        assert leaf.old is not None
        whole = self._reached([leaf.old])
        behind = self.trace.program.upstream([value], stop=graph.inputs) & whole - {leaf.old}
        inside = {found for item in self.sums.items[graph] for found in self.sums.within(item)}
        for reached in (self._reached(behind), whole):
            pieces = (self._by_value[own] for own in reached if own in self._by_value)
            if served := [piece for piece in pieces if piece.sums <= inside]:
                return served
        return []

    def _reached(self, values: Iterable[Value]) -> set[Value]:
        """What is computed from the values, as far as the first running leaves."""
        return self._with_copies(self.trace.program.downstream(values, stop=self._running))

    def _with_copies(self, reached: set[Value]) -> set[Value]:
        """The values, and all that they are copied to on their way into a leaf."""
        stored, sinks = self._stored, self.trace.program.sinks
        return reached | walk(reached & stored, lambda value: stored.intersection(sinks[value]))

    @functools.cached_property
    def _by_value(self) -> Mapping[Value, Piece]:
        """The pieces with gates, and those from `x` that always move."""
        ungated = self.pieces.ungated.items()
        return {v: piece for v, piece in ungated if v in self.trace.from_x} | self.pieces.gated

    @functools.cached_property
    def _stored(self) -> set[Value]:
        return {copy for leaf in self.staying for copy in _copies(self.trace, leaf)}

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

    service: Service
    leaf: Leaf
    gate_of: Mapping[Sum, Hashable]

    def sums_of(self, graph: Graph, value: Value) -> frozenset[Sum]:
        return NO_SUMS.union(*(own.sums for own in self.service.served(self.leaf, graph, value)))

    def is_written(self, graph: Graph, value: Value) -> bool:
        return bool(self.service.served(self.leaf, graph, value))

    def is_mixed(self, whole: Piece) -> bool:
        served = self.service.served(self.leaf, whole.graph, whole.value)
        gates = {frozenset(map(self.gate_of.get, own.sums)) for own in served}
        if len(gates) > 1 or any(own.graph is not whole.graph for own in served):
            return True
        # A carried count goes on to later steps, which is sound only if what it serves does too.
        return self._is_carry(whole.old) and not all(map(self._goes_on, served))

    def _is_carry(self, old: Hashable | None) -> bool:
        """A carry comes from its start and from the last step, and a slice only from its stack."""
        if not isinstance(old, Value) or old in self.program.maker:
            return False
        return len(self.program.sources[old]) == 2

    def _goes_on(self, piece: Piece) -> bool:
        return not self.program.downstream([piece.value]).isdisjoint(piece.graph.inputs)


def _copies(trace: Trace, leaf: Value) -> set[Value]:
    """The leaf, and the values that are only moved, stacked or clipped on their way into it."""
    program = trace.program

    def copied_from(value: Value) -> list[Value]:
        node, sources = program.maker.get(value), program.sources[value]
        if node is None:
            return []
        arrays = [own for own in sources if source_of(program, own, ops.CASTS) not in program.known]
        is_moved = program.holder(value) is not None or node.name == ops.SCAN
        is_last_touch = node.name in ops.ELEMENTWISE and len(arrays) == 1
        is_stored = value not in trace.main and (is_last_touch or node.name in ops.JOINS)
        return arrays if is_moved or is_stored else []

    return walk([leaf], copied_from)
