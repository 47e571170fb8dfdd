"""Tells a stack of layers from one step that is repeated.

Layers have weights of their own. A recurrence or a solver applies the same weights again to its
own result, and dropping one of its steps is not stochastic depth. A scan that does so while it
reads slices of `x` can only be over time. Any other repetition may also be a stack of tied layers,
so it is only marked here, and the caller must choose.

A step may have no weights, as in a Newton-Schulz iteration. It is repeated if no layer comes
between its runs, which tells it from a pooling that each layer has beside its weights.
"""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

from jaxreg._depth.model.graph import Graph, Node, Program, Value
from jaxreg._depth.model.paths import between, ends_along, source_of
from jaxreg._depth.model.sums import Item, Sum, Sums, node_of
from jaxreg._depth.model.tracing import Trace
from jaxreg._depth.model.weights import arrays_of, is_noise, names_of, weights_of
from jaxreg._jax import jaxpr as ops


def scans_over_time(trace: Trace) -> set[Node]:
    scans = {node for node in trace.program.maker.values() if node.name == ops.SCAN}
    return {node for node in scans if _is_time(trace, node)}


def _is_time(trace: Trace, scan: Node) -> bool:
    if not _reads_slices_of_x(trace, scan):
        return False
    nodes = scan.bodies[0].nodes
    factors = (node for node in nodes if node.name != ops.ADD)  # What is only added is an input.
    applied = weights_of(trace, nodes) or arrays_of(trace, factors)
    return applied.isdisjoint(_own_to_each_step(trace, scan, may_recur=True))


def _reads_slices_of_x(trace: Trace, scan: Node) -> bool:
    """Whether it scans a part of `x`, or looks one up by a counter, in whichever inner body."""
    program, (body,) = trace.program, scan.bodies
    inputs = _changing_inputs(program, scan)
    changing = program.downstream(inputs, stop=body.outputs)
    counts = {value for value in inputs - trace.from_x if not program.is_inexact(value)}
    counters = (changing - trace.from_x) | program.downstream(counts, stop=body.outputs)
    lookups = (user for own in counters for user in program.users[own] if user.name in ops.LOOKUPS)
    # A rollout carries a buffer that starts as `x`, and writes to it.
    given = (own for own in inputs if program.sources[own][0] in trace.from_x)
    buffers = {own for own in given if any(u.name in ops.UPDATES for u in program.users[own])}
    picked = {node.ins[0] for node in lookups} - (changing - buffers)
    slices = (
        own for own in scan.scan.operands(body.inputs)[2] if not _is_adapted(trace, scan, own)
    )
    return not trace.from_x.isdisjoint([*slices, *picked])


def _is_adapted(trace: Trace, scan: Node, piece: Value) -> bool:
    """Whether `x` only picks or mixes matrices that each step has of its own, as for a task."""
    is_matrix = sum(length > 1 for length in trace.program.shape(piece)) > 1
    ends = _own_ends(trace, scan, piece) if is_matrix else {}
    return bool(ends) and trace.from_x.isdisjoint(ends)


def _own_to_each_step(trace: Trace, scan: Node, may_recur: bool = False) -> set[Value]:
    """The body's values that hold parameters of one step.

    Those come from a stack of matrices. A stack of vectors counts too, unless they only modify a
    matrix that all steps share, as a changing `dt` does. A carry has only what such stacks put in.
    """
    program, (body,) = trace.program, scan.bodies
    changing = _made_from(body, _changing_inputs(program, scan))
    slices = scan.scan.operands(body.inputs)[2]
    picked = {own for own in slices if _holds_parameters(trace, scan, own, may_recur)}
    for node in (node for node in body.nodes if node.name in ops.LOOKUPS):
        stack, (piece,) = node.ins[0], node.outs
        is_enough = program.size(stack) >= scan.scan.length * program.size(piece)
        picked |= {piece} if piece in changing and (is_enough or stack in changing) else set()
    picked -= trace.from_x
    picked |= {own for own in trace.from_x.intersection(slices) if _is_adapted(trace, scan, own)}
    parameters = {v for v in changing if source_of(program, v, [ops.RESHAPE]) in picked}
    given = {value for node in body.nodes for value in node.ins if value not in program.maker}
    shared = _made_from(body, {v for v in given - changing if len(program.shape(v)) > 1})
    matrices = {value for value in parameters if len(program.shape(value)) > 1}
    vectors = {value for value in parameters if program.shape(value)}
    return program.downstream(matrices, stop=scan.outs) | (_made_from(body, vectors) - shared)


def _holds_parameters(trace: Trace, scan: Node, piece: Value, may_recur: bool) -> bool:
    """Whether that slice is new in each step, by more than noise or a factor such as `dt`.

    If it `may_recur`, it need only differ between some steps.
    """
    length = scan.scan.length
    needed = 2 if may_recur else length
    ends = _own_ends(trace, scan, piece).items()
    return length == 1 or any(_count_parts(trace, end, parts) >= needed for end, parts in ends)


def _own_ends(trace: Trace, scan: Node, piece: Value) -> dict[Value, int]:
    """The arrays by which that slice changes: by more than a number, or a matrix than a vector."""
    program, (stack,) = trace.program, trace.program.sources[piece]
    lengths = [length for length in program.shape(piece) if length > 1]
    above = max(lengths) if len(lengths) > 1 else 1
    ends = ends_along(program, stack, 0, scan.scan.length, above=above)
    return {end: parts for end, parts in ends.items() if not is_noise(trace, end)}


def _count_parts(trace: Trace, stack: Value, parts: int) -> int:
    """How many of its parts may differ. In `stack([w] * n)` or `table[arange(n) % 2]`, few do."""
    program, node = trace.program, trace.program.maker.get(stack)
    if node and node.name == ops.GATHER:
        table, index = map(program.size, node.ins)
        has_codes = index > parts * program.shape(node.ins[1])[-1]  # As for a codebook.
        return parts if has_codes else min(parts, parts * table // program.size(stack))
    if node is None or node.name not in ops.JOINS:
        return parts
    pieces = _joined(program, stack, ops.joined_axis(node.name, node.params))
    sources = {own: source_of(program, own, {*ops.KEEPS_NUMBERS, ops.REVERSE}) for own in pieces}
    names = names_of(trace, set(sources.values()))
    distinct = {names[own]: program.size(own) for own in sources.values() if program.size(own) > 1}
    padding = (program.size(own) for own in pieces if program.size(sources[own]) == 1)
    return parts * sum([*distinct.values(), *padding]) // program.size(stack)


def _joined(program: Program, value: Value, axis: int) -> list[Value]:
    """All that is joined along that axis. JAX joins a long list in several steps."""
    node = program.made_by(value, *ops.JOINS)
    if node is None or ops.joined_axis(node.name, node.params) != axis:
        return [value]
    if node.name == ops.STACK:
        return node.ins
    return [part for own in node.ins for part in _joined(program, own, axis)]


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
        repeated += _first_and_last_steps(trace, weights, set(repeated))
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
    names = names_of(trace, set().union(*applied.values(), *weights.values()))
    users = collections.defaultdict(list)
    for node, own in applied.items():
        for value in own:
            users[names[value]].append(node)
    for item, own in weights.items():
        uses = [users[names[value]] for value in own]
        if not uses or min(map(len, uses)) < 2:
            continue
        stream = [item.origin] if isinstance(item, Sum) else item.ins
        after = program.downstream(node_of(item).outs, stop=graph.outputs) - set(node_of(item).outs)
        before = program.upstream(stream, stop=graph.inputs)
        for side in (after, before):
            if all(any(side.intersection(node.outs) for node in nodes) for nodes in uses):
                yield item


def _first_and_last_steps(
    trace: Trace, weights: Mapping[Item, set[Value]], repeated: Collection[Item]
) -> Iterator[Sum]:
    """Those with all the weights of a repeated step that goes on from them, or that they enclose.

    The first step of `z += f(z, g(x))` from `x` also has the weights of `g`. The last step of
    `z = x + f(z)` holds all the earlier ones in its branch.
    """
    steps = [item for item in weights if item in repeated and isinstance(item, Sum)]
    names = names_of(trace, set().union(*weights.values())) if steps else {}
    for found in (item for item in weights if isinstance(item, Sum) and item not in repeated):
        own = set(map(names.get, weights[found]))
        for step in (step for step in steps if own.issuperset(map(names.get, weights[step]))):
            is_enclosed = step.origin == found.origin and step.node in found.alone
            way = between(trace, found.total, step.origin)
            is_next = step.origin == found.total or (way and not weights_of(trace, way))
            if is_enclosed or is_next:
                yield found


def _repeated_without_weights(trace: Trace, sums: Iterable[Sum]) -> Iterable[Sum]:
    for earlier, later in itertools.pairwise(sums):
        way = between(trace, earlier.total, later.total)
        if way and not weights_of(trace, way) and not _have_own_heads(trace, earlier, later):
            first, second = (arrays_of(trace, _all_nodes(own)) for own in (earlier, later))
            names = names_of(trace, first | second)
            if set(map(names.get, first)) == set(map(names.get, second)):
                yield from (earlier, later)


def _have_own_heads(trace: Trace, *sums: Sum) -> bool:
    """Whether each has other weights off its path, from which a hypernetwork makes its matrices."""
    first, second = (weights_of(trace, found.alone) for found in sums)
    names = names_of(trace, first | second)
    return bool(first and second) and set(map(names.get, first)) != set(map(names.get, second))


def _repeated_by(trace: Trace, sums: Sums, scan: Node) -> Iterable[Item]:
    (body,) = scan.bodies
    own, (carry, _) = _own_to_each_step(trace, scan), scan.scan.results(body.outputs)
    may_be_time = _reads_slices_of_x(trace, scan)
    adapted = _made_from(body, own.intersection(trace.from_x, scan.scan.operands(body.inputs)[2]))
    for item in sums.items[body]:
        weights = weights_of(trace, _nodes(item))
        applied = weights or weights_of(trace, body.nodes) | arrays_of(trace, _all_nodes(item))
        applied = applied | adapted.intersection(v for node in _nodes(item) for v in node.ins)
        is_carried = not _made_from(body, set(node_of(item).outs)).isdisjoint(carry)
        # Beside weights that all steps share, what changes may be an input, such as noise.
        if is_carried and (applied.isdisjoint(own) or (may_be_time and weights - own)):
            yield item


def _nodes(item: Item) -> list[Node]:
    return list(item.path) if isinstance(item, Sum) else [item]


def _all_nodes(item: Item) -> list[Node]:
    return [*item.path, *item.alone] if isinstance(item, Sum) else [item]
