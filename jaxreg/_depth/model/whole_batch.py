"""Finds where a branch that mixes the examples also depends on the whole batch.

Its twin from `retracing` would then not be the model's own code on the kept rows, so it is masked.
Masking is always right, so each test here errs towards it. There are three ways:

- An integer from outside reaches a mixing node, and may be an index into the whole batch.
- It picks rows of an outside array by their numbers, which are others on a smaller batch.
- It is handed a total over the whole batch, such as a count of tokens to divide its own sum by.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator

import jax
import numpy as np

from jaxreg._depth.model.batch import Batch
from jaxreg._depth.model.graph import HAND_ON, Node, Program, Value
from jaxreg._depth.model.owners import Plan, Unit
from jaxreg._depth.model.paths import ends_along, source_of
from jaxreg._depth.model.retracing import Twin, own_code
from jaxreg._depth.model.steps import constant
from jaxreg._depth.model.tracing import Trace
from jaxreg._depth.model.weights import identity
from jaxreg._jax import jaxpr as ops
from jaxreg._jax.tracing import is_traced


def handed_indices(trace: Trace, batch: Batch, unit: Unit) -> Node | None:
    """The first mixing node that an integer from outside the unit reaches as a possible index."""
    program, (nodes, inputs) = trace.program, own_code(trace, unit)
    arrays = (v for node in nodes for v in node.ins if v in program.known and program.shape(v))
    outside = {*inputs, *arrays}  # And all that only rearranges these, or does arithmetic on them.
    one_hot: set[Value] = set()
    mixed: set[Value] = set()
    for node in nodes:
        indices = [v for v in node.ins if v in outside and program.has_dtype(v, np.integer)]
        if node in batch.mixing or not mixed.isdisjoint(node.ins):
            is_arithmetic = node.name in {HAND_ON, *ops.ELEMENTWISE} - ops.COMPARISONS
            if indices and is_arithmetic and not any(map(program.shape, indices)):
                outside.update(node.outs)  # Such as a count. It is no index yet.
            elif indices or not one_hot.isdisjoint(node.ins):
                return node
            mixed.update(value for value in node.outs if value not in batch.strides)
        elif node.name == ops.CONVERT and program.has_dtype(node.ins[0], np.bool_):
            one_hot.update(node.outs if node.ins[0] in one_hot else ())  # A mask is no index.
        elif node.name in ops.SORTS:
            outside.update(out for v, out in zip(node.ins, node.outs, strict=False) if v in indices)
        elif program.does_work(node) or node.name in ops.RANKINGS:
            continue
        elif node.name in ops.COMPARISONS:
            if indices and any(_counts(program, value) for value in node.ins):
                one_hot.update(node.outs)
        elif not one_hot.isdisjoint(node.ins):
            one_hot.update(node.outs)
        elif not outside.isdisjoint(node.ins):
            outside.update(node.outs)
    return None


def ranks_pairs(trace: Trace, batch: Batch, unit: Unit) -> Node | None:
    """The first mixing node whose indices are made from an outside array of pairs of examples.

    Only one axis of an adjacency is gathered, so its `top_k` points into the whole batch.
    """
    program, (nodes, _) = trace.program, own_code(trace, unit)
    made = {value for node in unit.nodes for value in node.outs}
    stream = {value for found in unit.sums for value in (found.origin, found.shortcut)}
    read = {value for node in nodes for value in node.ins} - made - stream
    pairs = {value for value in read if program.shape(value).count(batch.rows) > 1}
    for node in nodes:
        is_indexed = node.name == ops.GATHER or node.name in ops.SCATTERS
        if is_indexed and node in batch.mixing and node.ins[1] in pairs:
            return node
        if not pairs.isdisjoint(node.ins) and not program.does_work(node):
            pairs.update(node.outs)
    return None


def _counts(program: Program, value: Value) -> bool:
    return program.made_by(source_of(program, value, ops.KEEPS_NUMBERS), ops.IOTA) is not None


def spreads_indices(trace: Trace, batch: Batch, unit: Unit, twin: Twin) -> Node | None:
    """The first node that spreads outside integers along the batch, as `eye(batch)[index]` does.

    Its result has an axis that follows the batch size, other than that of its own examples.
    """
    program, (nodes, inputs) = trace.program, own_code(trace, unit)
    given = (v for node in nodes for v in node.ins if v in program.known or v in inputs)
    made = {v for v in given if program.shape(v) and program.has_dtype(v, np.integer)}
    for node in nodes:
        others = trace.from_x.intersection(node.ins) - made
        if made.isdisjoint(node.ins) or any(map(program.is_inexact, others)):
            continue
        made.update(node.outs)
        other = twin.counterpart(node)
        for value, own in zip(node.outs, other.outs if other else (), strict=False):
            changed = _changed_axes(program.shape(value), twin.trace.program.shape(own))
            if len(changed) > bool(batch.wanted(value)):
                return node
    return None


def reads_rows_by_place(trace: Trace, batch: Batch, unit: Unit, twin: Twin, rows: int) -> bool:
    """Whether an array with a row for each example is not gathered, as in `array[:len(h)]`.

    The twin would read its first rows, which belong to other examples.
    """
    if any(batch.wanted(value) for value, layout in twin.inputs.values() if layout is None):
        return True
    program, (nodes, _) = trace.program, own_code(trace, unit)
    lookups = _counted_lengths(trace, nodes, batch.rows)
    if not lookups.isdisjoint(_counted_lengths(twin.trace, twin.nodes, rows)):
        return True
    for value in {value for node in nodes for value in node.ins if value in program.known}:
        if (layout := batch.wanted(value)) and _varies(program, value, layout.axis):
            return True
    for node in nodes:
        other = twin.counterpart(node)
        if other and _fits_to_batch(trace, twin.trace.program, node, other, batch.rows):
            return True
    reads, other_reads = _reads(trace, nodes), _reads(twin.trace, twin.nodes)
    if any(reads[shape] != other_reads[shape] for shape in reads.keys() & other_reads.keys()):
        return True
    return _shares_row_values(trace, batch, unit, twin)


def _reads(trace: Trace, nodes: Iterable[Node]) -> dict[ops.Shape, set[Hashable]]:
    """For each shape of an array that does not depend on `x`, the parts that are picked from it.

    Picks by an index from `x` are left out, since those follow the examples.
    """
    program, reads = trace.program, dict[ops.Shape, set[Hashable]]()
    for node, runs in _with_runs(nodes):
        for value in set(node.ins) - trace.from_x - trace.from_draws:
            picks = reads.setdefault(program.shape(value), set())
            is_picked = node.name in ops.PICKS - {ops.TILE} and value == node.ins[0]
            if is_picked and not trace.reads_x(node):
                places = (_place(program, index, runs) for index in node.ins[1:])
                # A gather's result follows its indices, which may be the same in every row.
                shapes = [] if node.name == ops.GATHER else map(program.shape, node.outs)
                picks.add((repr(node.params), *shapes, *places))
    return reads


def _place(program: Program, index: Value, runs: int) -> Hashable:
    """An index that is one fixed number, or else how many it may take."""
    number = None if program.shape(index) else constant(program, index)
    return ("any of", runs) if number is None else number.item()


def _with_runs(nodes: Iterable[Node], runs: int = 1) -> Iterator[tuple[Node, int]]:
    """The nodes and those in their bodies, each with how often it runs."""
    for node in nodes:
        yield node, runs
        for body in node.bodies:
            yield from _with_runs(body.nodes, runs * (ops.runs_of_body(node.eqn) or 1))


def _shares_row_values(trace: Trace, batch: Batch, unit: Unit, twin: Twin) -> bool:
    """Whether the twin would make anew what the rest of the model has for each example.

    A time for each row is such. Row numbers are not, since the twin needs its own.
    """
    program, other = trace.program, twin.trace.program
    remade = set(own_code(trace, unit)[0]).difference(unit.nodes)
    for value in {v for node in unit.nodes for v in node.ins if program.maker.get(v) in remade}:
        if value in twin.values and not _are_row_numbers(program, value):
            axes = _changed_axes(program.shape(value), other.shape(twin.values[value]))
            if _differs_by_row(program, value, axes, batch.rows):
                return True
    return False


def _differs_by_row(program: Program, value: Value, axes: Iterable[int], rows: int) -> bool:
    """Whether the rows differ by other means than an input, which the twin gets gathered."""
    runs = ((axis, program.shape(value)[axis] // rows or 1) for axis in axes)
    ends = (end for axis, run in runs for end in ends_along(program, value, axis, rows, run))
    return any(end in program.maker or end in program.known for end in ends)


def _are_row_numbers(program: Program, value: Value) -> bool:
    return program.has_dtype(value, np.integer) and _counts(program, value)


def _changed_axes(shape: ops.Shape, other: ops.Shape) -> list[int]:
    return [axis for axis, (one, two) in enumerate(zip(shape, other, strict=False)) if one != two]


def _fits_to_batch(
    trace: Trace, other_program: Program, node: Node, other: Node, rows: int
) -> bool:
    """Whether the node, which is `other` in the twin, fits an outside array to the batch."""
    program = trace.program

    def changed(one: Value, two: Value) -> list[int]:
        return _changed_axes(program.shape(one), other_program.shape(two))

    for one, two in zip(node.ins, other.ins, strict=False):  # NumPy may have cut it already.
        if one in program.known and any(_varies(program, one, a) for a in changed(one, two)):
            return True
    if node.name == ops.WHILE or node.name in ops.UNCOUNTED:
        # It cannot be seen to pair the rows of its operands, so it is taken to.
        pairs = zip(node.ins, other.ins, strict=False)
        shrinks = {bool(changed(*pair)) for pair in pairs if program.shape(pair[0])[:1] == (rows,)}
        return shrinks == {True, False}
    if not node.ins or trace.reads_x(node) or changed(node.ins[0], other.ins[0]):
        return False
    source, (out, *_) = program.shape(node.ins[0]), node.outs
    axes = changed(out, other.outs[0])
    if node.name == ops.BROADCAST:  # As in `repeat(array, batch // len(array))`.
        shape = program.shape(out)
        reshapes = (user for user in program.users[out] if user.name == ops.RESHAPE)
        is_merged = any(len(program.shape(user.outs[0])) < len(shape) for user in reshapes)
        is_array = program.size(source_of(program, out, ops.KEEPS_NUMBERS)) > 1
        return is_merged and is_array and any(shape[axis] % rows for axis in axes)
    if node.name == ops.GATHER:
        return _differs_by_row(program, node.ins[1], changed(node.ins[1], other.ins[1]), rows)
    if node.name == ops.TILE:
        return any(source[axis] > 1 for axis in axes)
    # A reshape to `(batch, -1)` deals the entries out among however many rows there are.
    return node.name == ops.RESHAPE and bool(axes)


def _varies(program: Program, known: Value, axis: int) -> bool:
    array = program.known[known]
    if is_traced(array) or not program.has_dtype(known, np.generic):
        return True
    each = np.moveaxis(np.asarray(array), axis, 0)
    return bool((each != each[:1]).any())


def _counted_lengths(trace: Trace, nodes: Iterable[Node], rows: int) -> set[ops.Shape]:
    """For each lookup in an outside array that counts to `rows`, the lengths of its axes."""
    program, lengths = trace.program, set[ops.Shape]()
    for node, _ in _with_runs(nodes):
        if node.name == ops.GATHER and node.ins[0] not in trace.from_x:
            numbers = _integers_behind(program, node.ins[1])
            counts = (v for v in numbers if v in program.known or program.made_by(v, ops.IOTA))
            if any(rows in program.shape(value) for value in counts):
                shape = program.shape(node.ins[0])
                lengths.add(tuple(shape[axis] for axis in ops.axes_looked_up(node.params)))
    return lengths


def _integers_behind(program: Program, index: Value) -> set[Value]:
    """What the index is computed from by arithmetic, and not by a sort or the like."""
    found, waiting = {index}, [index]
    while waiting:
        node = program.maker.get(waiting.pop())
        operands = node.ins if node and node.name not in ops.RANKINGS else ()
        new = {value for value in operands if program.has_dtype(value, np.integer)} - found
        found |= new
        waiting += new
    return found


def handed_total(trace: Trace, batch: Batch, plan: Plan, unit: Unit, twin: Twin) -> bool:
    """Whether the twin takes something that would differ on a smaller batch.

    That may be a total, or rows that hold one, as `mask / mask.sum()` does. The streams are exempt,
    since the branch is a function of those.
    """
    program, other_program = trace.program, twin.trace.program
    olds = (leaf.old for leaf in trace.leaves if leaf.old is not None)
    state = (program.downstream(olds) - trace.main) | set(unit.writes.values())
    streams, other_streams = _streams(plan), _streams(twin.plan)
    for other, (value, layout) in twin.inputs.items():
        if value in state:
            continue
        behind = program.upstream([value], stop=streams) - streams
        other_behind = other_program.upstream([other], stop=other_streams) - other_streams
        if layout:
            differs = _mixes(batch, behind, streams)
        elif value in trace.from_x:
            differs = True
        elif program.is_inexact(value) or program.has_dtype(value, np.integer):
            shapes = set(map(program.shape, behind)), set(map(other_program.shape, other_behind))
            differs = shapes[0] != shapes[1]
        else:
            continue
        mine, others = _constants(program, behind), _constants(other_program, other_behind)
        if differs or _contents(mine, others, not layout) != _contents(others, mine, not layout):
            return True
    return False


def _streams(plan: Plan) -> set[Value]:
    units = plan.all_units()
    origins = (found.origin for unit in units for found in unit.sums)
    return {*origins, *(value for unit in units for value in unit.outs)}


def _mixes(batch: Batch, values: set[Value], streams: set[Value]) -> bool:
    """Whether a mixing node makes any of the values. A scan of layers is judged by its body."""
    makers = batch.mixing.intersection(map(batch.program.maker.get, values))
    inside = (
        {v for body in node.bodies for own in body.nodes for v in own.outs} for node in makers
    )
    return any(map(streams.isdisjoint, inside))


def _constants(program: Program, values: Collection[Value]) -> dict[Hashable, jax.Array]:
    known = (v for v in values if v in program.known and program.has_dtype(v, np.generic))
    arrays = (program.known[value] for value in known if not is_traced(program.known[value]))
    return {identity(array): array for array in arrays}


def _contents(
    constants: dict[Hashable, jax.Array], others: Collection[Hashable], with_arrays: bool
) -> set[bytes]:
    """Those of the constants that the other trace does not share, so that no weight is read."""
    own = (np.asarray(array) for name, array in constants.items() if name not in others)
    return {array.tobytes() for array in own if with_arrays or not array.ndim}
