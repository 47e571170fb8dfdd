"""Tells a stack of layers from one step that is repeated.

Layers have weights of their own. A recurrence or a solver applies the same weights again to its
own result, and dropping one of its steps is not stochastic depth. A scan that does so while it
reads slices of `x` can only be over time. Any other repetition may also be a stack of tied layers,
so it is only marked here, and the caller must choose.

A *weight* is an operand of real work that does not depend on `x`, where another operand does. Mere
noise is none. Two are the same if they are computed alike from the same arrays, but for a factor.
A step may have none, as in a Newton-Schulz iteration. It is repeated if no layer comes between its
runs, which tells it from a pooling that each layer has beside its weights.
"""

import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping

import jax
import numpy as np

from jaxreg._depth.model.graph import Graph, Node, Program, Value
from jaxreg._depth.model.paths import between
from jaxreg._depth.model.sums import Item, Sum, Sums
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

_SMALL = 2**16  # Entries. Larger arrays are not read.


def weights_of(trace: Trace, nodes: Iterable[Node]) -> set[Value]:
    program = trace.program
    working = (node for node in nodes if program.does_work(node) and trace.reads_x(node))
    operands = {value for node in working for value in _worked_on(trace, node)} - trace.from_x
    return {
        value for value in operands if _is_array(program, value) and not _is_noise(trace, value)
    }


def _is_array(program: Program, value: Value) -> bool:
    return bool(program.shape(value)) and program.is_inexact(value)


def _is_noise(trace: Trace, value: Value) -> bool:
    """Whether it is made from random bits, and from no array but their keys."""
    if value not in trace.from_draws:
        return False
    program = trace.program
    given = (own for own in program.upstream([value]) if not program.sources[own])
    return not any(len(program.shape(own)) > 1 and program.is_inexact(own) for own in given)


def _worked_on(trace: Trace, node: Node) -> set[Value]:
    """Its operands. Of a scan or a call, only those from which the weights inside are made."""
    operands = set(node.ins)
    if not node.bodies:
        return operands
    inside = weights_of(trace, (inner for body in node.bodies for inner in body.nodes))
    return operands & trace.program.upstream(inside, stop=operands)


def scans_over_time(trace: Trace) -> set[Node]:
    scans = {node for node in trace.program.maker.values() if node.name == ops.SCAN}
    return {node for node in scans if _is_time(trace, node)}


def _is_time(trace: Trace, scan: Node) -> bool:
    (body,) = scan.bodies
    _, _, slices = scan.scan.operands(body.inputs)
    inputs = _changing_inputs(trace.program, scan)
    changing = _made_from(body, inputs)
    counts = {value for value in inputs - trace.from_x if not trace.program.is_inexact(value)}
    counters = (changing - trace.from_x) | _made_from(body, counts)  # As is `length - 1 - t`.
    picked = [
        node.ins[0]
        for node in body.nodes
        if node.name in ops.LOOKUPS
        and node.ins[0] not in changing
        and not counters.isdisjoint(node.ins)
    ]
    reads_slices_of_x = not trace.from_x.isdisjoint([*slices, *picked])
    return reads_slices_of_x and weights_of(trace, body.nodes) <= _same_in_each_step(trace, scan)


def _same_in_each_step(trace: Trace, scan: Node) -> set[Value]:
    """The body's values that stay the same, or are one matrix times a changing `dt`."""
    program, (body,) = trace.program, scan.bodies
    inputs = _changing_inputs(program, scan)
    values = {value for node in body.nodes for value in node.ins}
    changing = _made_from(body, inputs)
    looked_up = {node.outs[0] for node in body.nodes if node.name in ops.LOOKUPS} & changing
    matrices = {value for value in (*values, *looked_up) if len(program.shape(value)) > 1}
    own = _made_from(body, matrices & (inputs | looked_up))
    shared = _made_from(body, {v for v in matrices - changing if v not in program.maker})
    return (values - changing) | (shared - own)


def _changing_inputs(program: Program, scan: Node) -> set[Value]:
    """The slices, and the carries but for those that a step only hands on, as it may weights."""
    (body,) = scan.bodies
    _, carry, slices = scan.scan.operands(body.inputs)
    changing = set(slices)
    for first, last in zip(carry, scan.scan.results(body.outputs)[0], strict=True):
        while (holder := program.holder(last)) is not None:
            last = holder
        if last != first:
            changing.add(first)
    return changing


def _made_from(graph: Graph, values: set[Value]) -> set[Value]:
    made = set(values)
    for node in graph.nodes:
        if not made.isdisjoint(node.ins):
            made.update(node.outs)
    return made


def repeated_sums(trace: Trace, sums: Sums) -> set[Sum]:
    """The sums that apply the same weights again to their own result."""
    repeated: list[Item] = []
    for graph, items in sums.items.items():
        weights = {item: weights_of(trace, _nodes(item)) for item in items}
        repeated += _applied_again(trace, graph, weights)
        weightless = [item for item in items if isinstance(item, Sum) and not weights[item]]
        repeated += _repeated_without_weights(trace, weightless)
        for scan in items:
            if isinstance(scan, Node) and scan.scan.length > 1:
                repeated += _repeated_by(trace, sums, scan)
    return {found for item in repeated for found in sums.within(item)}


def _applied_again(
    trace: Trace, graph: Graph, weights: Mapping[Item, set[Value]]
) -> Iterator[Item]:
    """Those all of whose weights also work on their result, or have worked on their stream.

    The other use need be no residual: a Runge-Kutta step applies its weights inside its branch.
    """
    program = trace.program
    applied = {node: weights_of(trace, [node]) for node in graph.nodes if trace.is_main(node)}
    names = _names(program, set().union(*applied.values(), *weights.values()))
    users = collections.defaultdict(list)
    for node, own in applied.items():
        for value in own:
            users[names[value]].append(node)
    for item, own in weights.items():
        uses = [users[names[value]] for value in own]
        if not uses or min(map(len, uses)) < 2:
            continue
        stream = [item.origin] if isinstance(item, Sum) else item.ins
        after = program.downstream(_last(item).outs, stop=graph.outputs) - set(_last(item).outs)
        before = program.upstream(stream, stop=graph.inputs)
        for side in (after, before):
            if all(any(side.intersection(node.outs) for node in nodes) for nodes in uses):
                yield item


def _repeated_without_weights(trace: Trace, sums: Iterable[Sum]) -> Iterable[Sum]:
    for earlier, later in itertools.pairwise(sums):
        way = between(trace, earlier.total, later.total)
        if way and not weights_of(trace, way) and not _have_own_heads(trace, earlier, later):
            first, second = _arrays(trace, earlier.path), _arrays(trace, later.path)
            names = _names(trace.program, first | second)
            if set(map(names.get, first)) == set(map(names.get, second)):
                yield from (earlier, later)


def _have_own_heads(trace: Trace, *sums: Sum) -> bool:
    """Whether each has other weights off its path, from which a hypernetwork makes its matrices."""
    first, second = (weights_of(trace, found.alone) for found in sums)
    names = _names(trace.program, first | second)
    return bool(first and second) and set(map(names.get, first)) != set(map(names.get, second))


def _arrays(trace: Trace, nodes: Iterable[Node]) -> set[Value]:
    """What may be parameters but no weights, such as integers or a matrix that `x` scales."""
    operands = {value for node in nodes if trace.reads_x(node) for value in node.ins}
    return set(filter(trace.program.shape, operands - trace.from_x - trace.from_draws))


def _repeated_by(trace: Trace, sums: Sums, scan: Node) -> Iterable[Item]:
    (body,) = scan.bodies
    same, (carry, _) = _same_in_each_step(trace, scan), scan.scan.results(body.outputs)
    for item in sums.items[body]:
        weights = weights_of(trace, _nodes(item))
        applied = weights or weights_of(trace, body.nodes) | _arrays(trace, _nodes(item))
        is_carried = not _made_from(body, set(_last(item).outs)).isdisjoint(carry)
        if applied <= same and is_carried:
            yield item


def _nodes(item: Item) -> list[Node]:
    return list(item.path) if isinstance(item, Sum) else [item]


def _last(item: Item) -> Node:
    return item.node if isinstance(item, Sum) else item


def _names(program: Program, values: set[Value]) -> dict[Value, int]:
    """A number for each value. Those that are computed alike from the same arrays share one."""
    numbers: dict[Hashable, int] = {}
    names: dict[Value, int] = {}
    for value in sorted(program.upstream(values)):
        node, sources = program.maker.get(value), program.sources[value]
        description: Hashable = value
        if (unscaled := _without_factor(program, value)) in names:
            names[value] = names[unscaled]
            continue
        if value in program.known:
            description = _content(program.known[value])
        elif node and not node.bodies and (node.name == ops.READ_REF or not node.has_effects):
            operands = tuple(map(names.get, node.ins))
            description = node.name, repr(node.params), operands, node.outs.index(value)
        elif node and node.name in ops.CALLS and not node.has_effects:  # Such as a softplus.
            description = node.name, tuple(map(names.get, sources)), node.outs.index(value)
        elif node is None and len(sources) == 1 and sources[0] in names:  # An input of a body.
            description = "handed", names[sources[0]]
        names[value] = numbers.setdefault(description, len(numbers))
    return names


def _without_factor(program: Program, value: Value) -> Value:
    """The array of which it is a multiple, as `dt * matrix` is."""
    node = program.made_by(value, ops.MUL, ops.DIV)
    is_array = [program.size(own) > 1 for own in node.ins] if node else []
    if node and (is_array == [True, False] or (is_array == [False, True] and node.name == ops.MUL)):
        return node.ins[is_array.index(True)]
    return value


def _content(array: jax.Array) -> Hashable:
    """A small constant that each step builds anew, such as a stencil, is the same each time."""
    if isinstance(array, jax.Array | jax.Ref) or np.size(array) > _SMALL:
        return identity(array)
    return np.shape(array), np.asarray(array).tobytes()


def identity(array: jax.Array) -> Hashable:
    """Equal for two uses of one array, or of one number."""
    if isinstance(array, jax.Array | jax.Ref):
        return "array", id(array)
    # JAX wraps a NumPy array anew at each use, but does not copy it.
    held = np.asarray(array)
    return (held.ctypes.data, held.shape, held.strides) if held.ndim else ("number", held.item())
