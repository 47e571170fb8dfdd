"""Takes a leaf of the state apart, so that each layer's piece follows that layer's gate.

A value that has one gate, and holds nothing else from `x`, follows that gate whole, unless it
collects sown values. Any other is split where it was put together, by one of these operations:

- a move, a stack or a concatenation. A dropped piece gets the entries that were in its place.
- an addition or an update on top of the old state. A dropped one hands on what it was given.
- a sum whose old value is zero, as that of a sown value or of a term is. A dropped term is zero.
- a scan. A dropped step keeps its own slice, and hands on the carry that it was given.

Each split leaves the kept layers with what they would have written alone. A piece that has several
gates and cannot be split is *merged*. It stays unless all of them are kept. One that cannot be told
apart from what an earlier layer wrote gets no gate, since that write must stand.

A gate replaces the value of its piece, so nothing else may read that value, unless it is one of the
leaf's `versions`.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxreg._depth.model.graph import HAND_ON, Graph, Node, Program, Value, walk
from jaxreg._depth.model.paths import is_plain_zero
from jaxreg._depth.model.sums import Sum, Sums
from jaxreg._depth.model.tracing import Trace
from jaxreg._depth.model.versions import Versions, ingredients
from jaxreg._jax import jaxpr as ops

NO_SUMS: frozenset[Sum] = frozenset()
_COPIES = {HAND_ON, ops.STACK, ops.CONCATENATE, *ops.KEEPS_NUMBERS, *ops.PICKS}


class Old(NamedTuple):
    """Where a frame holds the piece of the old state that `value` replaces."""

    value: Value


class Piece(NamedTuple):
    """The value stands if all the `sums` ran. Otherwise `old` does, or zeros if that is None.

    One addition or update is not split any further, and has the operands that it `brings`.
    """

    graph: Graph
    value: Value
    old: Hashable | None
    sums: frozenset[Sum]
    brings: Sequence[Value] | None = None


@dataclasses.dataclass(frozen=True)
class Pieces:
    """The pieces, and the way to each `Old` among their old values.

    Attributes:
      gated: Those that have gates, by their values.
      ungated: The others.
      shared: The values that would stay with a gate, if other layers did not need them to move.
      undone: Nodes that only rearrange, each with the old value of its result. Run backwards, they
        give the `Old` of each operand.
      sliced: Results of scans, each with its old value. A step gets its slice as an `Old`.
    """

    gated: dict[Value, Piece] = dataclasses.field(default_factory=dict)
    ungated: dict[Value, Piece] = dataclasses.field(default_factory=dict)
    shared: set[Value] = dataclasses.field(default_factory=set)
    undone: dict[Node, Hashable] = dataclasses.field(default_factory=dict)
    sliced: dict[Value, Hashable] = dataclasses.field(default_factory=dict)

    def add(self, other: "Pieces") -> None:
        self.gated.update(other.gated)
        self.ungated.update(other.ungated)
        self.shared.update(other.shared)
        self.undone.update(other.undone)
        self.sliced.update(other.sliced)


@dataclasses.dataclass
class Splitter:
    """Takes one leaf apart, or one carry of a scan.

    Attributes:
      together: The sets of sums that run behind one gate.
      sources: The sums from whose activations each value is computed.
    """

    trace: Trace
    sums: Sums
    together: Sequence[frozenset[Sum]]
    sources: Mapping[Value, frozenset[Sum]]
    _versions: Versions = dataclasses.field(init=False)
    _is_sown: bool = dataclasses.field(init=False)

    @property
    def program(self) -> Program:
        return self.trace.program

    def pieces(self, graph: Graph, new: Value, old: Value | None) -> Pieces:
        found, waiting = Pieces(), [self._piece(graph, new, old)]
        self._versions = Versions(self.trace, [] if old is None else [old])
        self._is_sown = old is None
        while waiting:
            whole = waiting.pop()
            is_mixed = self.is_mixed(whole)
            pieces = self._split(whole) if is_mixed else []
            if not is_mixed and self._holds_earlier_write(whole):
                found.shared.add(whole.value)
                whole = whole._replace(sums=NO_SUMS)
            if not whole.sums:
                found.ungated[whole.value] = whole
            elif not pieces and whole.value in self.program.maker:
                found.gated[whole.value] = whole
            if any(piece.old == Old(piece.value) for piece in pieces):
                node = self.program.maker[whole.value]
                if node.name == ops.SCAN:
                    found.sliced[whole.value] = whole.old
                else:
                    found.undone[node] = whole.old
            waiting += pieces
        return found

    def sums_of(self, graph: Graph, value: Value) -> frozenset[Sum]:
        """Those that a value of the leaf must follow."""
        return self.sources.get(value, NO_SUMS)

    def is_written(self, graph: Graph, value: Value) -> bool:
        """Whether a layer writes it, with a gate or without."""
        return bool(self.sums_of(graph, value)) or self._versions.has_data([value])

    def _piece(self, graph: Graph, value: Value, old: Hashable | None) -> Piece:
        return Piece(graph, value, old, self.sums_of(graph, value))

    def is_mixed(self, whole: Piece) -> bool:
        """Whether it has several gates, or would come apart into something from `x` with none."""
        if not whole.sums:
            return False
        is_here = not whole.sums.isdisjoint(self.sums.items[whole.graph])  # Not one for each step.
        if not (is_here and any(whole.sums <= run for run in self.together)):
            return True
        if self._is_sown and self._is_collected(whole.value):
            return True
        waiting = [whole]
        while waiting:
            piece = waiting.pop()
            if piece.sums:
                waiting += self._split(piece)
            elif self._versions.has_data(piece.brings or [piece.value]):
                return True
        return False

    def _is_collected(self, value: Value) -> bool:
        """Whether it adds values to zero, or joins them to nothing, as a `reduce_fn` does."""
        program = self.program

        def parts(own: Value) -> Sequence[Value]:
            node = program.made_by(own, ops.ADD, ops.CONCATENATE, ops.CONVERT, HAND_ON)
            return node.ins if node and own not in self.trace.main else ()

        return any(is_plain_zero(program, v) or not program.size(v) for v in walk([value], parts))

    # The splits. Each returns the pieces, or none if it does not apply.

    def _split(self, whole: Piece) -> list[Piece]:
        node = self.program.maker.get(whole.value)
        if node is None or whole.brings is not None:
            return []
        if node.name == ops.SCAN:
            is_carry = node.outs.index(whole.value) < node.scan.carried
            return self._carry(whole, node) if is_carry else self._slices(whole, node)
        if steps := self._steps(whole):
            return steps
        if node.name in ops.JOINS:
            pieces = self._joined(whole, node)
        elif node.name in (ops.ADD, ops.REDUCE_SUM) and whole.old is None:
            pieces = [self._piece(whole.graph, term, None) for term in node.ins]
        else:
            pieces = self._moved(whole, node)
        is_free = all(self._versions.may_replace(piece.value) for piece in pieces if piece.sums)
        return pieces if is_free else []

    def _moved(self, whole: Piece, node: Node) -> list[Piece]:
        program, operand = self.program, self.program.holder(whole.value)
        if node.name == ops.STOP_GRADIENT:
            return [self._piece(whole.graph, node.ins[0], whole.old)]
        if operand is None or len(node.ins) > 1:
            return []
        if node.name == HAND_ON or node.name in ops.RELABELS:
            return [self._piece(whole.graph, operand, whole.old)]
        if node.name in ops.CASTS and whole.old is not None:
            before, after = (program.types[value].dtype for value in (operand, whole.value))
            if node.name != ops.CONVERT or not np.can_cast(after, before):
                return []  # The old entries would be rounded on their way through.
        is_plain = node.name == ops.TRANSPOSE or ops.keeps_order(node.name, node.params)
        return [self._in_place_of(whole, whole.graph, operand)] if is_plain else []

    def _joined(self, whole: Piece, node: Node) -> list[Piece]:
        """A queue is joined too, but its old entries move to other places, so it is not split."""
        pieces = [self._in_place_of(whole, whole.graph, value) for value in node.ins]
        are_alike = len(set(map(self.program.shape, node.ins))) == 1
        # Among equal pieces, each layer may keep a queue of its own.
        is_queue = any(self._repeats_old(piece, in_part=not are_alike) for piece in pieces)
        return [] if is_queue else pieces

    def _in_place_of(self, whole: Piece, graph: Graph, value: Value) -> Piece:
        return self._piece(graph, value, None if whole.old is None else Old(value))

    def _steps(self, whole: Piece) -> list[Piece]:
        """Each addition or update from the last to the first, and then what the first was given."""
        steps, value = [], whole.value
        while (step := self._step(whole, value)) is not None:
            assert isinstance(step.old, Value)
            if self._may_be_any_layers(step):
                return []
            steps.append(self._as_term(step) or step)
            value = step.old
        return [*steps, self._piece(whole.graph, value, whole.old)] if steps else []

    def _may_be_any_layers(self, step: Piece) -> bool:
        """Whether it is an update with nothing from `x`, such as a shift before the real write."""
        is_update = self.program.made_by(step.value, *ops.UPDATES) is not None
        return is_update and not (step.sums or self._versions.has_data(step.brings or ()))

    def _step(self, whole: Piece, value: Value) -> Piece | None:
        node, main = self.program.maker.get(value), self.trace.main
        if node is None or value in main:
            return None
        if node.name == HAND_ON and node.ins[0] in main:
            return self._step_in_branch(whole.graph, node)
        base = self._versions.base_of(node)
        if base is None and node.name in ops.UPDATES and whole.old is None:
            base = node.ins[0] if self._versions.may_replace(node.ins[0]) else None
        if base is None:
            return None
        brings = list(node.ins)
        brings.remove(base)
        # Those have gates of their own, so what is computed from them owes the gates nothing.
        earlier = self._versions.up_to(base)
        fresh = ingredients(self.trace, brings, stop=earlier) - earlier
        sums = NO_SUMS.union(*(self.sources.get(own, NO_SUMS) for own in fresh))
        return Piece(whole.graph, value, self._versions.unwrapped(base), sums, brings)

    def _step_in_branch(self, graph: Graph, handed: Node) -> Piece | None:
        """Updates that a branch reads itself, as it does a cache. They go back to before it."""
        base: Value | None = handed.ins[0]
        sums = self.sources.get(handed.ins[0], NO_SUMS)
        while base is not None and self.sources.get(base):
            base = self._versions.base_of(self.program.maker[base])
        return Piece(graph, handed.outs[0], base, sums, ()) if sums and base is not None else None

    def _as_term(self, step: Piece) -> Piece | None:
        """What an addition brings, if that comes apart in its turn."""
        if not (step.brings and self.program.made_by(step.value, ops.ADD)):
            return None
        term = self._piece(step.graph, step.brings[0], None)
        is_free = self._versions.may_replace(term.value) and not self._versions.are_read_by(
            term.value
        )
        return term if is_free and self.is_mixed(term) and self._split(term) else None

    def _slices(self, whole: Piece, scan: Node) -> list[Piece]:
        (body,), (_, _, stacks) = scan.bodies, scan.scan.operands(scan.ins)
        if body not in self.sums.items or self._gated_before(scan, whole.value):
            return []
        inner = body.outputs[scan.outs.index(whole.value)]
        if isinstance(whole.old, Value) and whole.old in stacks:
            slices = scan.scan.operands(body.inputs)[2]
            return [self._piece(body, inner, slices[stacks.index(whole.old)])]
        return [self._in_place_of(whole, body, inner)]

    def _carry(self, whole: Piece, scan: Node) -> list[Piece]:
        """The step, and the start. Layers with no gates may go on from what gated ones began."""
        (body,), place = scan.bodies, scan.outs.index(whole.value)
        first = self._piece(whole.graph, scan.ins[scan.scan.shared + place], whole.old)
        given, last = body.inputs[scan.scan.shared + place], body.outputs[place]
        is_in_branch = any(self.sources[out] for out in scan.outs if out in self.trace.main)
        if is_in_branch or self._gated_before(scan, whole.value) - {first.value}:
            return []
        versions = Versions(self.trace, [given])
        if not self._versions.are_read_by(first.value):
            is_filled = any(self.program.made_by(own, *ops.UPDATES) for own in versions.values)
            if is_filled and whole.old is not None:
                return []  # A dropped step would leave the new buffer's entry, and not the old one.
            if last in versions:  # A total that begins anew must not take up the last call's.
                first = first._replace(old=None)
            elif first.sums or given not in ingredients(self.trace, [last]):
                return []
        self._versions.values |= versions.values
        sums = self.sums_of(body, last) if body in self.sums.items else NO_SUMS
        return [first, Piece(body, last, given, sums)]

    def _holds_earlier_write(self, piece: Piece) -> bool:
        if not self.sources.get(piece.value) or piece.old is None or piece.brings is not None:
            return False
        own = {found.origin for found in piece.sums}
        origins = {item.origin for item in self.sums.items[piece.graph] if isinstance(item, Sum)}
        writes = self._versions.writes_before(piece.graph, piece.value, own, origins)
        return any(not self.sources.get(value) for value in writes)

    def _gated_before(self, scan: Node, out: Value) -> set[Value]:
        return set(filter(self.sources.get, self.program.operands_behind(scan, out)))

    def _repeats_old(self, piece: Piece, in_part: bool) -> bool:
        """Whether its entries are made from the old state alone."""
        values = [piece.value]
        while values:
            value = values.pop()
            if not self.is_written(piece.graph, value) and self._versions.are_read_by(value):
                return True
            node = self.program.maker.get(value)
            if in_part and node and node.name in _COPIES and value not in self.trace.main:
                values += node.ins
        return False
