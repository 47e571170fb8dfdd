"""Decides what a dropped branch leaves as it was, among the leaves of the state.

A branch's *activations* are the values that depend on `x` and that only it needs for the model's
result. A leaf stays if it is computed from those of a dropped branch, or if it serves only to
compute such leaves, as the count behind a running mean does. Every other leaf moves on.

A leaf that comes from several layers is taken apart where that is exact: through a stack or a
transposition, into the steps of a scan, and along a chain of additions or updates in place. Each
part then follows its own branch, and one that has no gate moves on. What cannot be taken apart
stays if any of its branches is dropped.
"""

import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxreg._depth.model.graph import HAND_ON, Graph, Node, Value
from jaxreg._depth.model.sums import Sum, Sums
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

_NONE: frozenset[Sum] = frozenset()


class Old(NamedTuple):
    """Where a frame holds the part of the old state that `value` replaces."""

    value: Value


@dataclasses.dataclass(frozen=True)
class Write:
    """The value stands if all the `sums` ran. Otherwise `old` does, or zeros if that is None."""

    sums: frozenset[Sum]
    old: Hashable | None


@dataclasses.dataclass(frozen=True)
class Leaves:
    """What the gates do to the state, in all graphs.

    Attributes:
      sources: The sums from whose activations each value is computed, within its own graph.
      writes: The values that gates may replace by old ones.
      undone: Nodes that only rearrange, each with the old value of its result. Run backwards, they
        give the `Old` of each operand.
      sliced: Results of scans, each with its old value. A step gets its slice as an `Old`.
    """

    sources: Mapping[Value, frozenset[Sum]]
    writes: dict[Value, Write] = dataclasses.field(default_factory=dict)
    undone: dict[Node, Hashable] = dataclasses.field(default_factory=dict)
    sliced: dict[Value, Hashable] = dataclasses.field(default_factory=dict)


def follow_leaves(
    trace: Trace, sums: Sums, owner: Mapping[Node, Sum], together: Sequence[frozenset[Sum]]
) -> Leaves:
    """`owner` has the nodes that one branch alone needs. Sums that are `together` share a gate."""
    program, sources = trace.program, dict[Value, frozenset[Sum]]()
    _add_sources(trace, sums, trace.graph, owner, sources)
    leaves = Leaves(sources)
    staying = {leaf.new for leaf in trace.leaves if sources[leaf.new]}
    moving = {leaf.new for leaf in trace.leaves} - staying
    copies = [set(_copies(trace, leaf)) for leaf in staying]
    stored, running = set().union(*copies), _running(trace, staying)
    others = moving | trace.main.intersection(trace.graph.outputs)
    for leaf in trace.leaves if staying else ():
        served: set[Value] = set()
        if leaf.new in moving:
            if leaf.old is None or not program.users[leaf.old]:
                continue
            # The result may read it by way of a running mean, but of no mere record.
            served = program.downstream([leaf.old], stop=running)
            if stored.isdisjoint(served) or not served.isdisjoint(others - {leaf.new}):
                continue
            served.update(*(own for own in copies if not own.isdisjoint(served)))
            served.update(program.upstream([leaf.new]) - trace.main)
        if leaf.old is not None and program.shape(leaf.old) != program.shape(leaf.new):
            raise ValueError(
                f"The branch at {program.maker[leaf.new].source} changes the shape of state "
                f"{leaf.path} from {program.shape(leaf.old)} to {program.shape(leaf.new)}, so a "
                "dropped branch could not keep it. Return state of the shape that came in, or "
                "return this value with the result."
            )
        _Splitter(trace, sums, together, leaves, served).split(trace.graph, leaf.new, leaf.old)
    return leaves


def _running(trace: Trace, staying: Collection[Value]) -> set[Value]:
    """The copies of the leaves that carry earlier calls forward, as a running mean does.

    Such a leaf reads its own old value, or reads `x` only by way of those that do, as a debiased
    mean does. Any other that is sown or overwritten only records what the branch computes anyway.
    """
    program = trace.program
    olds = {own.new: own.old for own in trace.leaves if own.old is not None and own.new in staying}
    updated = (new for new, old in olds.items() if new in program.downstream([old]))
    running = {copy for leaf in updated for copy in _copies(trace, leaf)}
    derived = olds.keys() - program.downstream(trace.x, stop=running)
    return running.union(*(_copies(trace, leaf) for leaf in derived))


def _copies(trace: Trace, value: Value) -> Iterator[Value]:
    """The value, and those from which it is only handed on, out of a scan too."""
    program = trace.program
    while program.holder(value) is not None or program.made_by(value, ops.SCAN):
        yield value
        (value,) = program.sources[value]
    yield value


def _add_sources(
    trace: Trace,
    sums: Sums,
    graph: Graph,
    owner: Mapping[Node, Sum],
    sources: dict[Value, frozenset[Sum]],
) -> None:
    scans = {item for item in sums.items.get(graph, ()) if isinstance(item, Node)}
    for node in graph.nodes:
        own = _NONE.union(*(sources.get(value, _NONE) for value in node.ins))
        if node in scans:
            _add_sources(trace, sums, node.bodies[0], owner, sources)
            for out, inner in zip(node.outs, node.bodies[0].outputs, strict=True):
                before = _before_scan(trace, node, out, sources)
                sources[out] = _NONE if out in trace.main else sources[inner] | before
            continue
        if node.name == ops.SCAN and trace.is_main(node) and node not in owner:
            # Layers with no gates may carry on a total that gated ones began.
            for out in node.outs:
                is_main = out in trace.main
                sources[out] = _NONE if is_main else _before_scan(trace, node, out, sources)
            continue
        if trace.is_main(node):
            own = frozenset([owner[node]]) if node in owner and trace.reads_x(node) else _NONE
        # A loop or a conditional may also count, and a count is no activation.
        sources.update({out: own if out in trace.from_x else _NONE for out in node.outs})


def _before_scan(
    trace: Trace, scan: Node, out: Value, sources: Mapping[Value, frozenset[Sum]]
) -> frozenset[Sum]:
    """The sums outside a scan whose activations reach one of its results."""
    sourced = [value for value in scan.ins if sources.get(value)]
    behind = trace.program.upstream([out], stop=set(scan.ins)) if sourced else ()
    return _NONE.union(*(sources[value] for value in sourced if value in behind))


@dataclasses.dataclass(frozen=True)
class _Splitter:
    """Takes one leaf apart. If it stays only for the sake of others, those are `served`."""

    trace: Trace
    sums: Sums
    together: Sequence[frozenset[Sum]]
    leaves: Leaves
    served: Collection[Value]

    def split(
        self, graph: Graph, value: Value, old: Hashable | None, is_subtotal: bool = False
    ) -> None:
        """`is_subtotal` says that a total which comes apart goes on from the value."""
        sums, node = self._sums(graph, value), self.trace.program.maker.get(value)
        if not sums or node is None:
            return
        if self._is_carried_past(node, value):
            self._split_start(graph, node, value, old)
            return
        comes_apart = (
            not self._has_one_gate(graph, sums)
            or (old is not None and self._has_ungated_part(value, old))
            or (old is None and is_subtotal and self._has_ungated_term(node))
        )
        if comes_apart:
            if node in self.sums.items[graph] and self._into_scan(graph, node, value, old):
                return
            if self._through_move(graph, node, old):
                return
            earlier = self._earlier_version(node, old)
            if earlier is not None:
                self.split(graph, earlier, old, is_subtotal=True)
                if (subtotal := self._subtotal(graph, node, earlier)) is not None:
                    self.split(graph, subtotal, None)
                    return
                rest = (self._sums(graph, v) for v in node.ins if v != earlier)
                sums, old = _NONE.union(*rest), earlier
        if sums:
            self.leaves.writes[value] = Write(sums, old)

    def _has_one_gate(self, graph: Graph, sums: frozenset[Sum]) -> bool:
        """A sum in a scan has one for each step."""
        is_here = not sums.isdisjoint(self.sums.items[graph])
        return is_here and any(sums <= run for run in self.together)

    def _subtotal(self, graph: Graph, node: Node, earlier: Value) -> Value | None:
        """What is added to `earlier`, if it has parts with several gates. A dropped one adds 0."""
        if node.name != ops.ADD:
            return None
        program = self.trace.program
        added = node.ins[1] if node.ins[0] == earlier else node.ins[0]
        sums = self.leaves.sources.get(added)
        if not sums or self._has_one_gate(graph, sums):
            return None
        is_own = added not in self.trace.main and self._is_own(added, node)
        is_alike = program.shape(added) == program.shape(node.outs[0])
        return added if is_own and is_alike and self._is_made_of_terms(added) else None

    def _is_made_of_terms(self, value: Value) -> bool:
        """Whether it is a sum or a stack, which a scan may also build step by step."""
        program = self.trace.program
        node = program.maker[value]
        if node.name != ops.SCAN:
            return node.name in (ops.ADD, ops.STACK, ops.CONCATENATE)
        (body,), place = node.bodies, node.outs.index(value)
        if place >= node.scan.carried:
            return True
        added = program.made_by(program.maker[body.outputs[place]].ins[0], ops.ADD)
        carry = body.inputs[node.scan.shared + place]
        return added is not None and self._earlier_version(added, carry) is not None

    def _sums(self, graph: Graph, value: Value) -> frozenset[Sum]:
        sources = self.leaves.sources
        if not self.served or value not in self.served:
            return sources.get(value, _NONE)
        served = (v for node in graph.nodes for v in node.outs if v in self.served)
        return _NONE.union(*map(sources.__getitem__, served))

    def _has_ungated_part(self, value: Value, old: Hashable) -> bool:
        """Whether it would come apart into something from `x` that no gate should hold back."""
        program = self.trace.program
        if not self.leaves.sources.get(value):
            is_data = value in self.trace.from_x and program.is_inexact(value)
            return is_data and not self._is_start(value, old)
        node = program.maker[value]
        if self._is_carried_past(node, value):
            return True
        has_parts = self._only_rearranges(node) or self._earlier_version(node, old) is not None
        return has_parts and any(self._has_ungated_part(part, old) for part in node.ins)

    def _has_ungated_term(self, node: Node) -> bool:
        """The same for a total with no old value. What is added to a constant is one term."""
        trace, earlier = self.trace, self._earlier_version(node, None)
        terms = [v for v in node.ins if v in trace.from_x and trace.program.is_inexact(v)]
        if earlier is None or len(terms) < 2:
            return False
        if not all(map(self.leaves.sources.get, terms)):
            return True
        return earlier in terms and self._has_ungated_term(trace.program.maker[earlier])

    def _only_rearranges(self, node: Node) -> bool:
        if node.name in (ops.CONCATENATE, ops.STACK):
            return True
        is_same = len(node.ins) == 1 and self.trace.program.holder(node.outs[0]) is not None
        return is_same and (node.name == ops.TRANSPOSE or ops.keeps_order(node.name, node.params))

    def _is_own(self, value: Value, node: Node) -> bool:
        """Whether a gate may replace `value`, since outside its branch only `node` reads it."""
        users = self.trace.program.users[value]
        return [user for user in users if not self.trace.is_main(user)] == [node]

    def _is_carried_past(self, node: Node, value: Value) -> bool:
        """Whether it is a carry of a scan that always runs whole, and only its start is gated."""
        trace, sources = self.trace, self.leaves.sources
        if node.name != ops.SCAN or node.bodies[0] in self.sums.items or self.served:
            return False
        place, results = node.outs.index(value), trace.main.intersection(node.outs)
        if place >= node.scan.carried or not results or any(map(sources.get, results)):
            return False
        behind = trace.program.upstream([value], stop=set(node.ins)).intersection(node.ins)
        return set(filter(sources.get, behind)) == {node.ins[node.scan.shared + place]}

    def _split_start(self, graph: Graph, scan: Node, value: Value, old: Hashable | None) -> None:
        """A total that begins anew in each call must not take up the last one."""
        start = scan.ins[scan.scan.shared + scan.outs.index(value)]
        is_new = isinstance(old, Value) and old not in self.trace.program.upstream([start])
        self.split(graph, start, None if is_new and self._is_made_of_terms(value) else old)

    def _into_scan(self, graph: Graph, scan: Node, value: Value, old: Hashable | None) -> bool:
        (body,), place = scan.bodies, scan.outs.index(value)
        inner = body.outputs[place]
        if place < scan.scan.carried:  # A dropped step hands on what it was given.
            self._split_start(graph, scan, value, old)
            self.split(body, inner, body.inputs[scan.scan.shared + place])
        elif _before_scan(self.trace, scan, value, self.leaves.sources):
            return False
        elif isinstance(old, Value) and old in scan.scan.operands(scan.ins)[2]:
            self.split(body, inner, body.inputs[len(scan.ins) - 1 - scan.ins[::-1].index(old)])
        else:
            if old is not None:
                self.leaves.sliced[value] = old
            self.split(body, inner, None if old is None else Old(inner))
        return True

    def _through_move(self, graph: Graph, node: Node, old: Hashable | None) -> bool:
        if not self._only_rearranges(node):
            return False
        if not all(self._is_own(value, node) for value in node.ins if self._sums(graph, value)):
            return False
        if node.name == HAND_ON or node.name in ops.RELABELS:
            self.split(graph, node.ins[0], old)
            return True
        if old is not None:
            self.leaves.undone[node] = old
        for value in node.ins:
            self.split(graph, value, None if old is None else Old(value))
        return True

    def _earlier_version(self, node: Node, old: Hashable | None) -> Value | None:
        """The operand that the node adds to or updates, if such steps alone lead back to `old`."""
        program = self.trace.program
        if node.name != ops.ADD and node.name not in ops.UPDATES:
            return None
        for value in node.ins if node.name == ops.ADD else node.ins[:1]:
            if program.shape(value) != program.shape(node.outs[0]):
                continue
            if self._is_start(value, old):
                return value
            maker = program.maker.get(value)
            is_own = value not in self.trace.main and self._is_own(value, node)
            # An update that later layers read belongs to no gate, and so is never replaced.
            is_shared = node.name in ops.UPDATES and not self.leaves.sources.get(value)
            if maker and (is_own or is_shared) and self._earlier_version(maker, old) is not None:
                return value
        return None

    def _is_start(self, value: Value, old: Hashable | None) -> bool:
        """With no old value, a total starts from anything that comes from one branch at most."""
        if old is None:
            return value not in self.trace.main and len(self.leaves.sources.get(value, _NONE)) <= 1
        while value != old and (node := self.trace.program.made_by(value, ops.CONVERT)):
            value = node.ins[0]
        return value == old
