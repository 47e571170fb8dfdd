"""Says what changes from one step of a scan to the next, and so whether it is over time.

A scan that reads slices of `x` may be over time, or over layers that each have an input. It is time
if its weights change by no more than noise or a single number, such as `dt`. It is over layers if
each step provably has matrices of its own. Anything between is neither: `repeats` marks its sums,
and the caller must choose.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxreg._depth.model.graph import HAND_ON, Graph, Node, Program, Value
from jaxreg._depth.model.paths import ends_along, source_of
from jaxreg._depth.model.tracing import Trace
from jaxreg._depth.model.weights import arrays_of, is_noise, names_of, weights_of
from jaxreg._jax import jaxpr as ops


def scans_over_time(trace: Trace) -> set[Node]:
    scans = {node for node in trace.program.maker.values() if node.name == ops.SCAN}
    return {node for node in scans if _is_time(trace, node)}


def _is_time(trace: Trace, scan: Node) -> bool:
    if not reads_slices_of_x(trace, scan):
        return False
    program, (body,) = trace.program, scan.bodies
    carry, pieces = scan.scan.operands(body.inputs)[1], _pieces(trace, scan)
    inputs = _changing_inputs(program, scan) - trace.from_x
    changing = {own for own, place in pieces if _differs_by_arrays(trace, scan, own, place)}
    stacks = {own for own in inputs.intersection(carry) if len(program.shape(own)) > 2}
    arrays = changing | stacks
    counts = made_from(body, {own for own in inputs if program.has_dtype(own, np.integer)})
    switches = [node for node in body.nodes if _is_switch(trace, node, counts)]
    arrays |= {value for node in switches for value in (*node.outs, *weights_of(trace, [node]))}
    arrays -= trace.from_x
    factors = arrays_of(trace, (node for node in body.nodes if node.name != ops.ADD))
    matrices = {value for value in factors & changing if len(_lengths(program, value)) > 1}
    applied = weights_of(trace, body.nodes) or factors  # What is only added is an input.
    is_alike = program.downstream(arrays, stop=scan.outs).isdisjoint(applied | matrices)
    return is_alike and not any(_multiplies_by(trace, node, changing) for node in body.nodes)


def _is_switch(trace: Trace, node: Node, counts: set[Value]) -> bool:
    """Whether the number of the step chooses among arrays there, as by `where` or a one-hot."""
    program = trace.program
    if node.name not in (ops.COND, ops.SELECT, ops.CONVERT) or node.ins[0] not in counts:
        return False
    is_flag = node.name != ops.CONVERT or program.has_dtype(node.ins[0], np.bool_)
    is_drawn = node.ins[0] in trace.from_draws or node.ins[0] in trace.from_x
    has_arrays = any(program.is_inexact(out) and program.size(out) > 1 for out in node.outs)
    return is_flag and has_arrays and not is_drawn


def _multiplies_by(trace: Trace, node: Node, changing: set[Value]) -> bool:
    """Whether `x` only picks among each step's own matrices, as it may for a task."""
    sources = (source_of(trace.program, value, ops.KEEPS_NUMBERS) for value in node.ins)
    is_product = node.name == ops.MATMUL and trace.from_x.issuperset(node.ins)
    return is_product and not changing.isdisjoint(sources)


def reads_slices_of_x(trace: Trace, scan: Node) -> bool:
    """Whether it scans a part of `x`, shifts one, or looks one up by a counter in any body."""
    program, (body,) = trace.program, scan.bodies
    inputs = _changing_inputs(program, scan)
    changing = program.downstream(inputs, stop=body.outputs)
    counts = {value for value in inputs if not program.is_inexact(value)}
    counters = (changing - trace.from_x) | program.downstream(counts, stop=body.outputs)
    lookups = (user for own in counters for user in program.users[own] if user.name in ops.LOOKUPS)
    # A rollout carries a buffer that starts as `x`, and writes to it.
    given = (own for own in inputs if program.sources[own][0] in trace.from_x)
    buffers = {own for own in given if any(u.name in ops.UPDATES for u in program.users[own])}
    carried = program.downstream(inputs & trace.from_x, stop=body.outputs)
    picked = {node.ins[0] for node in lookups} | _picked_by_mask(trace, scan, counts)
    picked -= carried - buffers
    slices = *scan.scan.operands(body.inputs)[2], *picked, *_shifted(trace, scan)
    return not trace.from_x.isdisjoint(slices)


def _picked_by_mask(trace: Trace, scan: Node, counts: set[Value]) -> set[Value]:
    """What a step masks by its number, or totals with its row of a square matrix such as `eye`."""
    program, (body,) = trace.program, scan.bodies
    numbers = made_from(body, counts) - trace.from_x
    slices = set(scan.scan.operands(body.inputs)[2]) - trace.from_x

    def picks(node: Node, operand: Value) -> bool:
        mask = source_of(program, operand, ops.KEEPS_NUMBERS)
        if mask in slices and _lengths(program, mask) == [scan.scan.length]:
            readers = {user.name for user in program.users[node.outs[0]]}
            return node.name == ops.MATMUL or readers == {ops.REDUCE_SUM}
        is_test = mask in numbers and program.made_by(mask, *ops.COMPARISONS)
        return bool(is_test) and program.size(mask) > 1

    nodes = (node for node in body.nodes if node.name in {ops.SELECT, *ops.PRODUCTS})
    return {value for node in nodes if any(picks(node, v) for v in node.ins) for value in node.ins}


def _shifted(trace: Trace, scan: Node) -> Iterator[Value]:
    """The carries whose entries each step only moves along, as in a queue of inputs."""
    program, (body,) = trace.program, scan.bodies
    carry, last = scan.scan.operands(body.inputs)[1], scan.scan.results(body.outputs)[0]
    for old, new in zip(carry, last, strict=True):
        behind = (program.upstream([new], stop=body.inputs) & trace.from_x) - {old}
        names = {program.maker[value].name if value in program.maker else None for value in behind}
        if names & ops.PICKS and names <= {HAND_ON, ops.PAD, *ops.REARRANGES}:
            yield old


def left_over(trace: Trace, scan: Node) -> set[Node]:
    """The nodes that make what is joined to its slices, as for the remainder of a `lax.map`."""
    program = trace.program

    def readers(values: Iterable[Value], name: str) -> Iterator[Node]:
        return (user for value in values for user in program.users[value] if user.name == name)

    flat = (node.outs[0] for node in readers(scan.outs, ops.RESHAPE))
    tails = [join.ins[-1] for join in readers(flat, ops.CONCATENATE)]
    if not tails:
        return set()
    own = program.upstream(tails, stop=scan.outs) - program.upstream(scan.ins)
    return {program.maker[value] for value in own if value in program.maker}


def own_to_each_step(trace: Trace, scan: Node) -> set[Value]:
    """The body's values that hold parameters of one step.

    Those come from a stack of matrices. A stack of vectors counts too, unless they only modify a
    matrix that all steps share, as a changing `dt` does. A carry has only what such stacks put in.
    """
    program, (body,) = trace.program, scan.bodies
    changing = made_from(body, _changing_inputs(program, scan))
    pieces = (pair for pair in _pieces(trace, scan) if pair[0] not in trace.from_x)
    picked = {own for own, place in pieces if _is_new_in_each_step(trace, scan, own, place)}
    parameters = {v for v in changing if source_of(program, v, [ops.RESHAPE]) in picked}
    given = {value for node in body.nodes for value in node.ins if value not in program.maker}
    shared = made_from(body, {v for v in given - changing if len(program.shape(v)) > 1})
    matrices = {value for value in parameters if len(program.shape(value)) > 1}
    vectors = {value for value in parameters if program.shape(value)}
    return program.downstream(matrices, stop=scan.outs) | (made_from(body, vectors) - shared)


class _Place(NamedTuple):
    """The steps take turns along that axis of a stack, with `run` entries each."""

    stack: Value
    axis: int
    run: int


def _pieces(trace: Trace, scan: Node) -> Iterator[tuple[Value, _Place]]:
    """What a step takes from a stack: its slices, and what it looks up by its number."""
    program, (body,) = trace.program, scan.bodies
    for piece in scan.scan.operands(body.inputs)[2]:
        yield piece, _Place(program.sources[piece][0], 0, 1)
    changing = made_from(body, _changing_inputs(program, scan))
    for node in (node for node in body.nodes if node.name in ops.LOOKUPS):
        stack, (piece,) = node.ins[0], node.outs
        if piece in changing - trace.from_x and program.size(piece):
            whole = {link.ins[0] for link in program.links(node)}
            for axis, length in enumerate(program.shape(stack)):
                run = program.size(piece) * length // program.size(stack)
                yield from [] if axis in whole else [(piece, _Place(stack, axis, run or 1))]


def _differs_by_arrays(trace: Trace, scan: Node, piece: Value, place: _Place) -> bool:
    """Whether it differs between some steps, and only by arrays that are not from `x`."""
    if trace.program.size(piece) < 2 or scan.scan.length == 1:
        return trace.program.size(piece) > 1 and piece not in trace.from_x
    parts = _distinct_parts(trace, scan, place, above=1)
    return trace.from_x.isdisjoint(parts) and any(count > 1 for count in parts.values())


def _is_new_in_each_step(trace: Trace, scan: Node, piece: Value, place: _Place) -> bool:
    """A matrix must be so by more than a vector, which may be a `dt` for each channel."""
    lengths = _lengths(trace.program, piece)
    parts = _distinct_parts(trace, scan, place, above=max(lengths) if len(lengths) > 1 else 1)
    return any(n >= scan.scan.length and _is_stored(trace, end, n) for end, n in parts.items())


def _lengths(program: Program, value: Value) -> list[int]:
    return [length for length in program.shape(value) if length > 1]


def _is_stored(trace: Trace, stack: Value, parts: int) -> bool:
    """Whether its parts come from stored arrays of their own, and are not only computed apart.

    `expm(dt * matrix)` is another array in each step, but holds no other parameters.
    """
    program = trace.program
    behind = program.upstream([stack])
    given = {value for value in behind if not program.sources[value]} - program.maker.keys()
    if any(program.size(value) * parts > program.size(stack) for value in given):
        return True
    whole = stack
    while whole not in program.maker and len(program.sources[whole]) == 1:  # From an outer scan.
        whole = source_of(program, program.sources[whole][0], ops.KEEPS_NUMBERS)
    joined = program.made_by(whole, *ops.JOINS)
    axis = ops.joined_axis(joined.name, joined.params) if joined else 0
    pieces = _joined(program, whole, axis) if joined else []
    if whole != stack:  # It may be a stack of stacks.
        pieces = [own for piece in pieces for own in _joined(program, piece, 0)]
        parts = parts * program.size(whole) // program.size(stack)
    stored = {
        v for v in behind if program.size(v) > 1 and source_of(program, v) not in program.maker
    }
    names = names_of(trace, stored)
    distinct = {frozenset(map(names.get, program.upstream([own]) & stored)) for own in pieces}
    return len(pieces) >= parts and len(distinct) >= (2 if whole == stack else parts)


def _distinct_parts(trace: Trace, scan: Node, place: _Place, above: int) -> dict[Value, int]:
    """The arrays by which the steps differ, in more than `above` numbers, and into how many."""
    ends = ends_along(trace.program, place.stack, place.axis, scan.scan.length, place.run, above)
    return {end: _count_parts(trace, end, n) for end, n in ends.items() if not is_noise(trace, end)}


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


def made_from(graph: Graph, values: set[Value]) -> set[Value]:
    made = set(values)
    for node in graph.nodes:
        if not made.isdisjoint(node.ins):
            made.update(node.outs)
    return made
