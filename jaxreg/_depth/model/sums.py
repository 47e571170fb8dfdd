"""Decides which sums of a graph have the form of a residual.

A residual is `shortcut + branch` or `shortcut - branch`. The shortcut holds an earlier value, its
*origin*, which depends on `x`. From the origin, a path leads through real work to the branch's
result, and a gradient can flow back along it.

A value that is used again and again, such as an attention bias, also leads to much that it is later
added to. It gets there only by way of the layers in between. So the path may not cross another
residual, nor another addition of the origin, unless this branch alone needs that sum.

All of this is read from the graph's structure, and never from the value of an array.
"""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from jaxreg._depth.model.gradients import is_entrywise, passes_gradient
from jaxreg._depth.model.graph import HAND_ON, Graph, Node, Program, Value
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

_UNRELATED = "neither side is computed from the other, as with a projected shortcut"
_CONSTANT = (
    "the shortcut does not depend on x, as with learned queries or an input that is not in x"
)
_THROUGH_REF = "one side passes through a Ref"
_FROM_OUTSIDE = "one side is computed before the step or the call that adds it"
_STACKED = "the terms are stacked and then summed, and not added with +"
_IN_KERNEL = "a kernel takes both a value and its branch, and may add them"
_ACROSS = "one side comes from the other only through other layers, as with a shared bias"
_NO_GRADIENT = "the branch passes no gradient, as in a straight-through estimator"
_BACKWARDS = "the shortcut is subtracted from the branch"
_PRODUCT = "it is written as h * (1 + f(h)), and not as h + h * f(h)"
_OF_GRADIENTS = "it adds two parts of a derivative that fn takes"
_OTHER_WORK = "the branch's work does not read the shortcut, as with a scale from a condition"
NO_WORK = "no matmul, convolution or pooling in the branch"
UNWEIGHED = f"{NO_WORK}, which mixes entries in another way, such as by an FFT"


@dataclasses.dataclass(frozen=True, eq=False)
class Sum:
    """A residual. Its gate goes on the operand of `node` at `position`, which is the branch.

    Attributes:
      node: The addition. If that stands in the next step of a scan, the node that hands on to it.
      line: The addition in either case, for messages.
      path: The nodes that lead from the origin to the branch's result, in order.
      alone: The nodes that nothing but this branch needs for the model's result.
      is_only_added: Whether the origin reaches the branch only by being added to other work. Then
        it may as well be a conditioning vector, which each layer of a plain network adds.
    """

    node: Node
    position: int
    shortcut: Value
    origin: Value
    line: Node
    path: Sequence[Node]
    alone: frozenset[Node]
    is_only_added: bool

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
    return Sums(search.items, search.passed_over)


def root(trace: Trace, value: Value) -> Value:
    """The earliest value that `value` holds, perhaps times a factor that does not depend on `x`."""
    while (earlier := _unscaled(trace, value)) is not None:
        value = earlier
    return value


def _unscaled(trace: Trace, value: Value) -> Value | None:
    program = trace.program
    if (holder := program.holder(value)) is not None:
        return holder
    node = program.made_by(value, ops.MUL, ops.DIV, ops.SELECT, ops.NEGATE)
    if node is None:
        return None
    if node.name == ops.SELECT:  # Under vmap, a cond chooses between v and stop_gradient(v).
        for case in node.ins[1:]:
            stop = program.made_by(case, ops.STOP_GRADIENT)
            if stop and set(node.ins[1:]) == {case, *stop.ins}:
                return stop.ins[0]
    varying = [i for i, operand in enumerate(node.ins) if operand in trace.from_x]
    if len(varying) != 1 or (node.name, varying[0]) in ((ops.DIV, 1), (ops.SELECT, 0)):
        return None
    source = node.ins[varying[0]]
    return source if program.size(source) == program.size(value) else None


def needed_alone(trace: Trace, graph: Graph, node: Node, position: int) -> Iterator[Node]:
    """The nodes whose every way to the model's result is through that operand, the last first."""
    program, inside = trace.program, {node}
    others = {value for i, value in enumerate(node.ins) if i != position}
    waiting, seen = [-node.ins[position]], set()
    while waiting:  # In falling order, so that every user of a value is settled before it.
        maker = program.maker.get(-heapq.heappop(waiting))
        if maker is None or maker in seen:
            continue
        seen.add(maker)
        outs = [value for value in maker.outs if value in trace.main]
        users = (user for value in outs for user in program.users[value] if trace.is_main(user))
        is_shared = any(value in others or value in graph.outputs for value in outs)
        if not is_shared and inside.issuperset(users):
            inside.add(maker)
            yield maker
            for value in maker.ins:
                heapq.heappush(waiting, -value)


def between(trace: Trace, origin: Value, end: Value) -> list[Node]:
    """The nodes on any path from one value to another of the same graph, in order."""
    behind, waiting = set(), [end]
    while waiting:
        value = waiting.pop()
        maker = trace.program.maker.get(value)
        if value > origin and maker and maker not in behind:
            behind.add(maker)
            waiting += maker.ins
    return _onwards(origin, sorted(behind, key=lambda node: node.outs[0]))


def _onwards(origin: Value, nodes: Sequence[Node]) -> list[Node]:
    """Those of `nodes` that can be reached from `origin` without leaving them."""
    reached, path = {origin}, []
    for node in nodes:
        if not reached.isdisjoint(node.ins):
            reached.update(node.outs)
            path.append(node)
    return path


class _Search:
    """One sweep over each graph, from first node to last."""

    def __init__(self, trace: Trace, time: Collection[Node]) -> None:
        self.trace, self.program, self.time = trace, trace.program, time
        self.items: dict[Graph, list[Item]] = {}
        self.passed_over: list[tuple[Node, str]] = []
        self._layers: dict[Node, Item] = {}
        self._carries = _Carries(trace)
        self._handed: dict[Value, tuple[Graph, Node, int]] = {}  # Who gives a body an input.

    def graph(self, graph: Graph) -> list[Item]:
        items: list[Item] = []
        for node in graph.nodes:
            if not self.trace.is_main(node):
                continue
            item = self._opened(graph, node) if node.bodies else self._sum(graph, node)
            if item:
                items.append(item)
                self._layers[node] = item
        if items:
            self.items[graph] = items
        return items

    def _opened(self, graph: Graph, node: Node) -> Node | None:
        self._note_givers(graph, node)
        items = [item for body in node.bodies for item in self.graph(body)]
        if node.name == ops.SCAN and node not in self.time:
            return node if items and node.scan.length else None
        what = "a scan over time" if node in self.time else node.name.removesuffix("_call")
        for found in (found for item in items for found in Sums(self.items, ()).within(item)):
            self.passed_over.append((found.line, f"inside {what}, which is not opened"))
        return None

    def _note_givers(self, graph: Graph, node: Node) -> None:
        """A call's operand, or the last step's carry. One with a partner is read as a sum there."""
        program = self.program
        if node.name in ops.CALLS:
            for value in (value for body in node.bodies for value in body.inputs):
                self._handed[value] = graph, node, node.ins.index(program.sources[value][0])
        elif node.name == ops.SCAN:
            (body,) = node.bodies
            carry, last = node.scan.operands(body.inputs)[1], node.scan.results(body.outputs)[0]
            for value, giver in zip(carry, map(program.maker.__getitem__, last), strict=True):
                if not self._carries.partner(giver):
                    self._handed[value] = body, giver, 0

    def _sum(self, graph: Graph, node: Node) -> Sum | None:
        if not self.program.is_inexact(node.outs[0]):
            return None
        if node.name == HAND_ON:
            partner, line = self._carries.partner(node) or (None, node)
            readings = [] if partner is None else [(partner, 0)]
        elif node.name == ops.ADD:
            line, readings = node, [(node.ins[0], 1), (node.ins[1], 0)]
        elif node.name in (ops.SUB, ops.SCATTER_ADD, ops.SCATTER_SUB):
            line, readings = node, [(node.ins[0], len(node.ins) - 1)]
        else:
            if reason := self._disguised(graph, node):
                self.passed_over.append((node, reason))
            return None
        reasons = []
        for shortcut, position in readings:
            verdict = self._reading(graph, node, position, shortcut, line)
            if isinstance(verdict, Sum):
                return verdict
            reasons.append(verdict)
        if node.name != HAND_ON:
            reasons.append(self._unrelated(graph, node))
        if reason := next(filter(None, reasons), None):
            self.passed_over.append((line, reason))
        return None

    def _reading(
        self, graph: Graph, node: Node, position: int, shortcut: Value, line: Node
    ) -> Sum | str | None:
        """The residual, or why it is none. None if that side does not come from the shortcut."""
        trace, program, branch = self.trace, self.program, node.ins[position]
        if program.size(shortcut) != program.size(node.outs[0]):
            return _CONSTANT if self._is_shared_start(shortcut, branch) else None
        if shortcut not in trace.from_x:
            path = between(trace, self._source(shortcut), branch)
            return _CONSTANT if any(map(program.does_work, path)) else None
        if branch not in trace.from_x:
            return None
        reason = None
        for origin in self._origins(shortcut):
            path = between(trace, origin, branch)
            if not any(map(program.does_work, path)):
                if path and node.name == ops.ADD:
                    reason = reason or self._workless(graph, node, position, path)
                continue
            alone = frozenset(needed_alone(trace, graph, node, position))
            direct = _onwards(origin, [n for n in path if n in alone or not self._bars(n, origin)])
            if passes_gradient(self.program, origin, direct, branch):
                read = _onwards(
                    origin, [n for n in direct if not self._conditions(graph, n, origin)]
                )
                is_only_added = not passes_gradient(self.program, origin, read, branch)
                return Sum(node, position, shortcut, origin, line, direct, alone, is_only_added)
            if reason in (None, NO_WORK, UNWEIGHED, _OTHER_WORK):
                reason = (
                    _ACROSS if passes_gradient(self.program, origin, path, branch) else _NO_GRADIENT
                )
        return reason

    def _workless(self, graph: Graph, node: Node, position: int, path: Sequence[Node]) -> str:
        """Why a sum is none if its branch reads the shortcut, but by a path with no real work."""
        alone = needed_alone(self.trace, graph, node, position)
        if any(self.program.does_work(own) and self.trace.reads_x(own) for own in alone):
            return _OTHER_WORK
        return NO_WORK if all(map(is_entrywise, path)) else UNWEIGHED

    def _source(self, value: Value, by: Collection[str] = ops.KEEPS_NUMBERS | ops.PICKS) -> Value:
        while node := self.program.made_by(value, *by):
            value = node.ins[0]
        return value

    def _is_shared_start(self, shortcut: Value, branch: Value) -> bool:
        """Whether all examples share the shortcut, as they do learned queries under `vmap`.

        A bias or a mask that is used again also leads to the branch, but only by being added.
        """
        trace, program = self.trace, self.program
        if shortcut in trace.from_x or branch not in trace.from_x or not program.shape(shortcut):
            return False
        source = self._source(shortcut, ops.KEEPS_NUMBERS)
        if len(program.users[source]) < 2:
            return False

        def adds_it(node: Node) -> bool:
            is_added = node.name == ops.ADD and trace.reads_x(node)
            return is_added and source in (self._source(v, ops.KEEPS_NUMBERS) for v in node.ins)

        path = [node for node in between(trace, source, branch) if not adds_it(node)]
        return passes_gradient(self.program, source, path, branch)

    def _origins(self, shortcut: Value) -> Iterator[Value]:
        """What the shortcut holds, and then `h` if it is the first part of `h + f(h) + g(h)`."""
        while True:
            origin = root(self.trace, shortcut)
            yield origin
            node = self.program.made_by(origin, ops.ADD, ops.SUB)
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

    def _unrelated(self, graph: Graph, node: Node) -> str | None:
        """Why a sum is listed all the same, if one side has work of its own."""
        sides = 0, len(node.ins) - 1
        if not all(node.ins[side] in self.trace.from_x for side in sides):
            return None
        for side in sides:
            for own in needed_alone(self.trace, graph, node, side):
                if own.name == ops.READ_REF:
                    return _THROUGH_REF
                if self.program.does_work(own):
                    is_backwards = node.name == ops.SUB and between(
                        self.trace, root(self.trace, node.ins[1]), node.ins[0]
                    )
                    return _BACKWARDS if is_backwards else _UNRELATED
        if any(self._has_work(graph, node, side) for side in sides):
            return _FROM_OUTSIDE
        is_stream = node.name == ops.ADD and self.program.shape(node.outs[0])
        return _UNRELATED if is_stream and self._differ_by_work(*node.ins) else None

    def _differ_by_work(self, one: Value, other: Value) -> bool:
        """Whether real work leads to only one of the two, whatever else may need that work."""
        leads_to = {one: {one}, other: {other}}
        while one != other and any(len(ends) == 1 for ends in leads_to.values()):
            value = max(leads_to)  # All that reads it has been seen.
            ends, maker = leads_to.pop(value), self.program.maker.get(value)
            if maker and len(ends) == 1 and self.program.does_work(maker):
                return True
            for operand in self.trace.from_x.intersection(maker.ins if maker else ()):
                leads_to[operand] = leads_to.get(operand, set()) | ends
        return False

    def _has_work(self, graph: Graph, node: Node, position: int, depth: int = 4) -> bool:
        """Whether that operand alone needs real work, or is handed some from before its body."""
        alone = set(needed_alone(self.trace, graph, node, position))
        if any(map(self.program.does_work, alone)):
            return True
        read = {node.ins[position], *(value for own in alone for value in own.ins)}
        others = {value for i, value in enumerate(node.ins) if i != position}
        return depth > 0 and any(
            self._has_work(*self._handed[value], depth - 1)
            for value in (read - others) & self._handed.keys() & self.trace.from_x
            # What both sides come from is neither's own, as in a softmax's `s - max(s)`.
            if not any(between(self.trace, value, other) for other in others)
        )

    def _disguised(self, graph: Graph, node: Node) -> str | None:
        """Why a node that is no addition is listed, if it may stand for a residual sum."""
        program = self.program
        if node.name in ops.UNCOUNTED:
            pairs = itertools.permutations(enumerate(node.ins), 2)
            readings = (self._reading(graph, node, i, other, node) for (i, _), (_, other) in pairs)
            return _IN_KERNEL if any(isinstance(own, Sum) for own in readings) else None
        if node.name == ops.ADD_GRADIENTS:
            return _OF_GRADIENTS if self._unrelated(graph, node) else None
        if node.name == ops.MUL:
            return _PRODUCT if self._grows(*node.ins) or self._grows(*node.ins[::-1]) else None
        if node.name not in (ops.STACK, ops.CONCATENATE):
            return None
        axis = ops.joined_axis(node.name, node.params)
        terms = [i for i, value in enumerate(node.ins) if value in self.trace.from_x]
        is_stack = program.shape(node.outs[0])[axis] == len(node.ins)
        if is_stack and len(terms) > 1 and _is_summed(program, node.outs[0], axis):
            return _STACKED if any(self._has_work(graph, node, i) for i in terms) else None
        return None

    def _grows(self, stream: Value, factor: Value) -> bool:
        """Whether the factor is a number plus a branch of the stream."""
        added = self.program.made_by(factor, ops.ADD, ops.SUB)
        if (
            added is None
            or stream not in self.trace.from_x
            or all(map(self.program.shape, added.ins))
        ):
            return False
        origin = root(self.trace, stream)
        return passes_gradient(self.program, origin, between(self.trace, origin, factor), factor)


def _is_summed(program: Program, value: Value, axis: int, depth: int = 4) -> bool:
    """Whether that axis is summed over, at once or after a few steps such as a weighting."""
    for user in program.users[value] if depth else ():
        place = user.ins.index(value)
        if any(axes[place] == axis for axes in ops.summed_axes(user.name, user.params)):
            return True
        onwards = (link.outs[0] for link in program.links(user) if link.ins[place] == axis)
        if any(_is_summed(program, user.outs[0], own, depth - 1) for own in onwards):
            return True
    return False


class _Carries:
    """Finds the layers of a scan that hand on `(stream, branch)`, for the next step to add.

    Gating the branch as it is handed on equals gating that sum, if every use of it is such a sum.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace, self.program = trace, trace.program
        self._siblings: dict[object, list[Node]] = collections.defaultdict(list)
        for node in trace.program.maker.values():
            if node.name == HAND_ON and self._is_carry(node):
                self._siblings[id(node.eqn), id(node.place)].append(node)

    def _is_carry(self, node: Node) -> bool:
        """A first carry is a scan's operand. A later one goes to the next step, and to the end."""
        (value,) = node.outs
        return bool(self.program.users[value]) or len(self.program.sinks[value]) == 2

    def _others(self, node: Node) -> list[Node]:
        siblings = self._siblings.get((id(node.eqn), id(node.place)), [])
        return [other for other in siblings if other is not node] if node in siblings else []

    def partner(self, node: Node) -> tuple[Value, Node] | None:
        """The stream that this carry is later added to, and one such addition."""
        for other in self._others(node):
            additions: list[Node] = []
            if self._follow(other, node, additions, set()) and additions:
                return other.ins[0], additions[0]
        return None

    def _follow(self, stream: Node, branch: Node, additions: list[Node], seen: set[Node]) -> bool:
        if branch in seen:
            return True
        seen.add(branch)
        streams, branches = (self.program.sinks[node.outs[0]] for node in (stream, branch))
        pairs = zip(streams, branches, strict=True)
        return all(self._only_added(one, other, additions, seen) for one, other in pairs)

    def _only_added(
        self, stream: Value, branch: Value, additions: list[Node], seen: set[Node]
    ) -> bool:
        trace = self.trace
        if branch in trace.graph.outputs:
            return False
        for user in filter(trace.is_main, self.program.users[branch]):
            if user.name == HAND_ON:
                beside = [n for n in self._others(user) if root(trace, n.ins[0]) == stream]
                is_added = bool(beside) and self._follow(beside[0], user, additions, seen)
            elif self.program.holder(user.outs[0]) == branch:
                is_added = self._only_added(stream, user.outs[0], additions, seen)
            else:
                is_added = user.name == ops.ADD and stream in (root(trace, v) for v in user.ins)
                additions.append(user)
            if not is_added:
                return False
        return True
