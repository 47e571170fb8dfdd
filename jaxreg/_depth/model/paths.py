"""Says what a value holds, what lies between two values, and what one operand alone needs.

The passes that judge a sum all ask these questions of the graph.
"""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from jaxreg._depth.model.graph import HAND_ON, Graph, Node, Program, Value, walk
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops


def root(trace: Trace, value: Value) -> Value:
    """The earliest value that `value` holds, perhaps times a factor that does not depend on `x`."""
    while (earlier := unscaled(trace, value)) is not None:
        value = earlier
    return value


def unscaled(trace: Trace, value: Value) -> Value | None:
    """One step towards its `root`, if there is one."""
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
    if is_times_zero(program, node):  # As a total starts from `0 * x`.
        return None
    if len(varying) != 1 or (node.name, varying[0]) in ((ops.DIV, 1), (ops.SELECT, 0)):
        return None
    source = node.ins[varying[0]]
    return source if program.size(source) == program.size(value) else None


def sums_with(trace: Trace, value: Value, barred: Collection[Value]) -> set[Value]:
    """The value, and all that holds it as a term by a way that is not `barred`."""
    program = trace.program

    def holders(term: Value) -> Iterator[Value]:
        for sink in trace.main.intersection(program.sinks[term]).difference(barred):
            node = program.maker.get(sink)
            is_handed = node is None or (node.name == ops.SCAN and term not in node.ins)
            is_added = node is not None and node.name in (ops.ADD, ops.SUB)
            if is_handed or is_added or unscaled(trace, sink) == term:
                yield sink

    return walk([value], holders)


def is_times_zero(program: Program, node: Node) -> bool:
    """By a plain 0. A parameter does not count, whatever its value is now."""
    numbers = (v for v in node.ins if v in program.known and not program.is_array(v))
    return node.name == ops.MUL and any(not np.any(program.known[value]) for value in numbers)


def is_plain_zero(program: Program, value: Value) -> bool:
    """Whether it is filled with such a 0."""
    number = source_of(program, value, ops.KEEPS_NUMBERS)
    is_plain = number in program.known and not program.is_array(number)
    return is_plain and not np.any(program.known[number])


def source_of(
    program: Program, value: Value, by: Collection[str] = ops.KEEPS_NUMBERS | ops.PICKS
) -> Value:
    """The value from which this one is made `by` those operations alone."""
    while node := program.made_by(value, *by):
        value = node.operands_for(value)[0]
    return value


def needed_alone(trace: Trace, graph: Graph, node: Node, position: int) -> Iterator[Node]:
    """The nodes whose every way to the model's result is through that operand, the last first."""
    others = {value for i, value in enumerate(node.ins) if i != position}
    return _needed_only_by(trace, graph, node, [node.ins[position]], others)


def needed_only_for(trace: Trace, graph: Graph, value: Value) -> Iterator[Node]:
    """The nodes that serve only to make the value, however many others read that."""
    if node := trace.program.maker.get(value):
        yield node
        yield from _needed_only_by(trace, graph, node, node.ins, ())


def _needed_only_by(
    trace: Trace, graph: Graph, node: Node, operands: Sequence[Value], others: Collection[Value]
) -> Iterator[Node]:
    program, inside = trace.program, {node}
    waiting, seen = sorted(-value for value in operands), set()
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
    maker = trace.program.maker

    def earlier(value: Value) -> Sequence[Value]:
        return maker[value].operands_for(value) if value > origin and value in maker else ()

    behind = walk([end], earlier)
    nodes = {maker[value] for value in behind if value > origin and value in maker}
    return onwards(origin, sorted(nodes, key=lambda n: n.outs[0])) if origin in behind else []


def ends_along(
    program: Program, value: Value, axis: int, count: int, run: int = 1, above: int = 0
) -> dict[Value, int]:
    """Where the differences come from between the `count` parts of an axis, of `run` entries each.

    The axis is followed back as far as it can be, while a part holds more than `above` numbers.
    Each end comes with its own number of parts. There is no end if all the parts are equal.
    """
    ends, waiting, seen = dict[Value, int](), [(value, axis, run)], set()
    while waiting:
        value, axis, run = place = waiting.pop()
        node = program.maker.get(value)
        parts = program.shape(value)[axis] // run
        if place in seen or program.shape(value)[axis] == 1 or program.size(value) <= above * parts:
            continue
        seen.add(place)
        links = [link for link in program.links(node) if link.outs[0] == axis] if node else []
        if node and (node.name == HAND_ON or node.name in ops.RELABELS):
            waiting.append((node.ins[node.outs.index(value)], axis, run))
        elif node and node.name in (ops.TILE, ops.SLICE, ops.REVERSE):
            waiting.append((node.ins[0], axis, run))
        elif node and node.name == ops.RESHAPE and ops.keeps_order(node.name, node.params):
            stride = run * math.prod(program.shape(value)[axis + 1 :])
            shape = program.shape(node.ins[0])
            for own, length in enumerate(shape):
                step = math.prod(shape[own + 1 :])
                if stride < step * length and step < stride * count:
                    waiting.append((node.ins[0], own, max(stride // step, 1)))
        elif node and links and node.name == ops.GATHER and links[0].ins[0] is None:
            index_axis = links[0].ins[1]  # Other indices give whole other parts of the table.
            if index_axis is not None and ends_along(program, node.ins[1], index_axis, count, run):
                ends[value] = parts
        elif node and links:
            pairs = zip(node.ins, links[0].ins, strict=True)
            waiting += ((operand, own, run) for operand, own in pairs if own is not None)
        elif node and node.bodies and (mapped := _with_axis(program, node.ins, axis, count)):
            waiting += ((operand, axis, run) for operand in mapped)  # A call under vmap.
        elif not node and list(map(program.shape, program.sources[value])) == [
            program.shape(value)
        ]:
            waiting.append((program.sources[value][0], axis, run))  # A body is handed it.
        else:
            ends[value] = ends.get(value, 1) * parts
    return ends


def _with_axis(program: Program, values: Sequence[Value], axis: int, length: int) -> list[Value]:
    return [value for value in values if program.shape(value)[axis : axis + 1] == (length,)]


def onwards(origin: Value, nodes: Sequence[Node]) -> list[Node]:
    """Those of `nodes` that can be reached from `origin` without leaving them."""
    reached, path = {origin}, []
    for node in nodes:
        if not reached.isdisjoint(node.ins):
            reached.update(
                out for out in node.outs if not reached.isdisjoint(node.operands_for(out))
            )
            path.append(node)
    return path
