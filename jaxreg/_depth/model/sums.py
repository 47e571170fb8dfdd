"""Decides which sums of a graph have the form of a residual.

A residual is `shortcut + branch` or `shortcut - branch`. The shortcut holds an earlier value, its
*origin*, which depends on `x`. From the origin, a path leads through real work to the branch's
result, and a gradient can flow back along it.

A value that is used again and again, such as an attention bias, also leads to much that it is later
added to. It gets there only by way of the layers in between. So the path may not cross another
residual, nor another addition of the origin, unless that sum is part of this branch. It is
if the branch alone needs it, or else if `enclosure` says so.

All of this is read from the graph's structure, and never from the value of an array.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

from jaxreg._depth.model.carries import Carries, additions_among
from jaxreg._depth.model.enclosure import Enclosure
from jaxreg._depth.model.gradients import passes_gradient
from jaxreg._depth.model.graph import HAND_ON, Graph, Node, Value, with_bodies
from jaxreg._depth.model.memories import memories_of
from jaxreg._depth.model.paths import between, needed_alone, onwards, root
from jaxreg._depth.model.readers import other_use
from jaxreg._depth.model.reasons import (
    ACROSS,
    CONSTANT,
    FOR_STATE,
    FROM_OUTSIDE,
    INTEGERS,
    LAST_UNADDED,
    MEMORY,
    NO_GRADIENT,
    NO_WORK,
    OTHER_WORK,
    REMAINDER,
    SHARED_WORK,
    SMALLER,
    THROUGH_REF,
    UNRELATED,
    UNWEIGHED,
    Reasons,
)
from jaxreg._depth.model.scans import left_over
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops


@dataclasses.dataclass(frozen=True, eq=False)
class Sum:
    """A residual. Its gate goes on the operand of `node` at `position`, which is the branch.

    Attributes:
      node: The addition. If that stands in the next step of a scan, the node that hands on to it.
      line: The addition in either case, for messages.
      path: The nodes that lead from the origin to the branch's result, in order.
      alone: The nodes that nothing but this branch needs for the model's result. If all its paths
        cross a sum that it shares, those that it would need alone if it shared nothing.
      is_only_added: Whether the origin reaches the branch only by being added to other work. Then
        it may as well be a conditioning vector, which each layer of a plain network adds.
      later: The nodes that scale, add or lose a branch after it is handed on.
    """

    node: Node
    position: int
    shortcut: Value
    origin: Value
    line: Node
    path: Sequence[Node]
    alone: frozenset[Node]
    is_only_added: bool
    later: Sequence[Node] = ()

    @property
    def branch(self) -> Value:
        return self.node.ins[self.position]

    @property
    def total(self) -> Value:
        return self.node.outs[0]

    @property
    def is_handed_on(self) -> bool:
        return self.node.name == HAND_ON


# What a graph holds, in the order of execution: its sums, and the scans that have some inside.
Item = Sum | Node


def node_of(item: Item) -> Node:
    return item.node if isinstance(item, Sum) else item


@dataclasses.dataclass(frozen=True)
class Sums:
    """The items of each graph that has any, and the other sums with the reason against each."""

    items: Mapping[Graph, Sequence[Item]]
    passed_over: Sequence[tuple[Node, str]]

    def within(self, item: Item) -> list[Sum]:
        """Each sum once, however many steps a scan has."""
        if isinstance(item, Sum):
            return [item]
        return [found for inner in self.items[item.bodies[0]] for found in self.within(inner)]

    def in_order(self, graph: Graph) -> Iterator[tuple[Sum, tuple[int, ...]]]:
        """Each run of a sum, with its step in each scan around it."""
        for item in self.items.get(graph, ()):
            if isinstance(item, Sum):
                yield item, ()
                continue
            inner = list(self.in_order(item.bodies[0]))
            for step in range(item.scan.length):
                yield from ((found, (step, *steps)) for found, steps in inner)


def find_sums(trace: Trace, time: Collection[Node]) -> Sums:
    """Scans are opened, unless they are over `time`. Sums in any other body are only listed."""
    search = _Search(trace, time)
    search.graph(trace.graph)
    return Sums(search.items, search.listed())


class _Search:
    """One sweep over each graph, from first node to last."""

    def __init__(self, trace: Trace, time: Collection[Node]) -> None:
        self.trace, self.program, self.time = trace, trace.program, time
        self.items: dict[Graph, list[Item]] = {}
        self.passed_over: list[tuple[Node, str]] = []
        # Additions whose branch has its gate as it is handed on, with the graphs that do that.
        self._gated_earlier: dict[Node, set[Graph]] = collections.defaultdict(set)
        self._ungated_carries: dict[Graph, dict[Node, str]] = collections.defaultdict(dict)
        self._layers: dict[Node, Item] = {}
        # The nodes that may work on what a map has left over, with the lines of that map's sums.
        self._left_over: dict[Node, set[str]] = {}
        self._enclosure = Enclosure(trace, self._layers)
        self._carries = Carries(trace, time)
        self._memories = memories_of(trace)
        self._reasons = Reasons(trace)

    def graph(self, graph: Graph) -> list[Item]:
        items: list[Item] = []
        for node in graph.nodes:
            if self._reasons.adds_work_to_ref(node):
                self.passed_over.append((node, THROUGH_REF))
                continue
            if not self.trace.is_main(node):
                hidden = filter(self._reasons.has_residual_form, with_bodies([node]))
                self.passed_over += ((own, FOR_STATE) for own in hidden)
                continue
            item = self._opened(graph, node) if node.bodies else self._sum(graph, node)
            if item and node in self._left_over and self._lines([item]) <= self._left_over[node]:
                self._pass_over([item], REMAINDER)
            elif item:
                items.append(item)
                self._layers[node] = item
        # Each of two carries was tried as the branch. The one that is the stream gives no reason.
        for addition, reason in self._ungated_carries[graph].items():
            if graph not in self._gated_earlier.get(addition, ()):
                self.passed_over.append((addition, reason))
        if items:
            self.items[graph] = items
        return items

    def listed(self) -> list[tuple[Node, str]]:
        """A sum is met before its carries, which may give it a gate or a better reason."""
        settled = {
            node for node, reason in self.passed_over if reason not in (FROM_OUTSIDE, NO_WORK)
        }
        settled.update(self._gated_earlier)
        return [own for own in self.passed_over if own[1] != FROM_OUTSIDE or own[0] not in settled]

    def _opened(self, graph: Graph, node: Node) -> Node | None:
        self._reasons.note_givers(graph, node)
        items = [item for body in node.bodies for item in self.graph(body)]
        if node.name == ops.SCAN and node.scan.length > 1:
            (body,) = node.bodies
            inside = {own for inner in with_bodies([node]) for own in inner.bodies}
            additions = filter(self._gated_earlier.__contains__, body.nodes)
            first_only = (own for own in additions if inside.isdisjoint(self._gated_earlier[own]))
            self.passed_over += ((addition, LAST_UNADDED) for addition in first_only)
        if node.name == ops.SCAN and node not in self.time:
            return node if items and node.scan.length else None
        what = node.name.removesuffix("_call")
        if node in self.time:
            what = "a scan over time" if node.scan.carried else "a map over slices of x"
            self._left_over |= dict.fromkeys(left_over(self.trace, node), self._lines(items))
        self._pass_over(items, f"inside {what}, which is not opened")
        return None

    def _within(self, items: Sequence[Item]) -> list[Sum]:
        return [found for item in items for found in Sums(self.items, ()).within(item)]

    def _lines(self, items: Sequence[Item]) -> set[str]:
        return {found.line.source for found in self._within(items)}

    def _pass_over(self, items: Sequence[Item], reason: str) -> None:
        self.passed_over += ((found.line, reason) for found in self._within(items))

    def _sum(self, graph: Graph, node: Node) -> Sum | None:
        if node in self._gated_earlier:
            return None
        if not self.program.is_inexact(node.outs[0]):
            if self._reasons.adds_integer_work(graph, node):
                self.passed_over.append((node, INTEGERS))
            return None
        if node.name == HAND_ON:
            return self._handed_on(graph, node)
        if node.name == ops.ADD:
            readings = [(node.ins[0], 1), (node.ins[1], 0)]
        elif node.name in (ops.SUB, ops.SCATTER_ADD, ops.SCATTER_SUB):
            readings = [(node.ins[0], len(node.ins) - 1)]
        else:
            if reason := self._reasons.disguised(graph, node):
                self.passed_over.append((node, reason))
            return None
        reasons = []
        for shortcut, position in readings:
            verdict = self._reading(graph, node, position, shortcut, node)
            if isinstance(verdict, Sum):
                return verdict
            reasons.append(verdict)
        if reason := next(filter(None, reasons), None) or self._reasons.unrelated(graph, node):
            self.passed_over.append((node, reason))
        return None

    def _handed_on(self, graph: Graph, node: Node) -> Sum | None:
        """The residual whose branch this carry is, if a later step adds it to another carry."""
        if (partner := self._carries.partner(node)) is None:
            return None
        stream, later = partner
        additions = additions_among(later)
        verdict = self._reading(graph, node, 0, stream, additions[0])
        if isinstance(verdict, Sum):
            for addition in additions:
                self._gated_earlier[addition].add(graph)
            return dataclasses.replace(verdict, later=later)
        has_work = stream in self.trace.from_x and self._reasons.hands_on_work(graph, node)
        if verdict or has_work:
            self._ungated_carries[graph].setdefault(additions[0], verdict or UNRELATED)
        return None

    def _reading(
        self, graph: Graph, node: Node, position: int, shortcut: Value, line: Node
    ) -> Sum | str | None:
        """The residual, or why it is none. None if that side does not come from the shortcut."""
        trace, program, branch = self.trace, self.program, node.ins[position]
        if program.size(shortcut) != program.size(node.outs[0]):
            if shortcut not in trace.from_x:
                return CONSTANT if self._reasons.is_shared_start(shortcut, branch) else None
            path = between(trace, root(trace, shortcut), branch)
            return SMALLER if self._reasons.has_own_work(graph, node, position, path) else None
        if shortcut not in trace.from_x:
            return CONSTANT if self._reasons.is_worked_on(shortcut, branch) else None
        if branch not in trace.from_x:
            return None
        reason = None
        for origin in self._origins_and_terms(shortcut):
            path = between(trace, origin, branch)
            if not any(map(program.does_work, path)):
                if path:
                    reason = reason or self._reasons.workless(graph, node, position, origin, path)
                continue
            alone = frozenset(needed_alone(trace, graph, node, position))
            direct = self._direct(origin, path, alone)
            is_cut = not passes_gradient(self.program, origin, direct, branch)
            if is_cut and origin in self._origins(shortcut):
                own = self._enclosure.own_nodes(graph, node, branch, path)
                alone |= self._without_layers(origin, path, own)
                direct = self._direct(origin, path, alone)
            if passes_gradient(self.program, origin, direct, branch):
                if use := other_use(trace, node.outs[0], origin, shortcut, branch):
                    return use
                if any(m.is_updated_by(node, shortcut, origin, direct) for m in self._memories):
                    return MEMORY
                read = onwards(
                    origin, [n for n in direct if not self._conditions(graph, n, origin)]
                )
                is_only_added = not passes_gradient(self.program, origin, read, branch)
                return Sum(node, position, shortcut, origin, line, direct, alone, is_only_added)
            if reason in (None, NO_WORK, UNWEIGHED, OTHER_WORK, SHARED_WORK):
                reason = (
                    ACROSS if passes_gradient(self.program, origin, path, branch) else NO_GRADIENT
                )
        return reason

    def _direct(self, origin: Value, path: Sequence[Node], own: Collection[Node]) -> list[Node]:
        """The part of the path that crosses no other layer. The branch's `own` sums are none."""
        return onwards(origin, [n for n in path if n in own or not self._bars(n, origin)])

    def _without_layers(self, origin: Value, path: Sequence[Node], own: set[Node]) -> set[Node]:
        """Those of `own` that the origin reaches, if some are work outside the path's layers.

        A layer is among them only if its stream begins on the way, as an adapter's does.
        """
        found, begun, theirs = set[Node](), set[Value](), set[Node]()
        for node in path:
            layer = self._layers.get(node)
            theirs.update(layer.path if isinstance(layer, Sum) else ())
            is_reached = origin in node.ins or not begun.isdisjoint(node.ins)
            is_inner = isinstance(layer, Sum) and layer.origin in begun
            if node in own and is_reached and (is_inner or not layer):
                found.add(node)
                begun.update(node.outs)
        return found if any(map(self.program.does_work, found - theirs)) else set()

    def _origins(self, shortcut: Value) -> Iterator[Value]:
        """What the shortcut holds, and then `h` if it is the first part of `h + f(h) + g(h)`."""
        while True:
            origin = root(self.trace, shortcut)
            yield origin
            node = self.program.made_by(origin, ops.ADD, ops.SUB)
            update = self.program.made_by(origin, ops.SCATTER_ADD, ops.SCATTER_SUB)
            node = update if update in self._layers else node
            if node is None or sum(map(self.trace.is_main, self.program.users[origin])) > 1:
                return
            earlier = self._layers.get(node)
            terms = [value for value in node.ins if value in self.trace.from_x]
            if isinstance(earlier, Sum):
                shortcut = earlier.shortcut
            elif len(terms) == 1:  # It only adds a bias.
                shortcut = terms[0]
            else:
                return

    def _origins_and_terms(self, shortcut: Value) -> Iterator[Value]:
        """Those, and then `h` if the last is the first part of `h + c - d + f(h)`."""
        origins = list(self._origins(shortcut))
        yield from origins
        node = self.program.made_by(origins[-1], ops.ADD, ops.SUB)
        if node and sum(map(self.trace.is_main, self.program.users[origins[-1]])) == 1:
            # `z - stop_gradient(z)` is zero, and starts a straight-through estimator.
            is_stopped = self.program.made_by(node.ins[1], ops.STOP_GRADIENT)
            is_zero = is_stopped or node.ins[0] == node.ins[1]
            added = node.ins if node.name == ops.ADD else [] if is_zero else node.ins[:1]
            terms = (v for v in added if self.program.size(v) == self.program.size(shortcut))
            for term in sorted(self.trace.from_x.intersection(terms), reverse=True):
                yield from self._origins_and_terms(term)

    def _bars(self, node: Node, origin: Value) -> bool:
        """Whether it is another layer, or adds the origin to something else."""
        if node in self._layers:
            return True
        is_sum = node.name == ops.ADD and self.trace.from_x.issuperset(node.ins)
        holds = [origin in self._origins(value) for value in node.ins] if is_sum else []
        if holds.count(True) != 1:
            return False
        return not between(self.trace, origin, node.ins[holds.index(False)])

    def _conditions(self, graph: Graph, node: Node, origin: Value) -> bool:
        """Whether it adds the origin to the result of other work, as `h @ w + c` does with `c`."""
        if earlier := self._layers.get(node):
            return isinstance(earlier, Sum) and earlier.is_only_added and earlier.origin == origin
        if not self._bars(node, origin):
            return False
        other = [origin in self._origins(value) for value in node.ins].index(False)
        return any(map(self.program.does_work, needed_alone(self.trace, graph, node, other)))
