"""Decides whether a branch that mixes the examples also depends on the whole batch.

Its twin from `retracing` stands for it only if it finds the examples by its own means. Otherwise it
is masked, which is always right, so every doubt counts against the twin. The code of both traces
must show all of this:

- No integer from outside reaches a node that mixes, since it may be an index into the batch.
- Each example has the same shape on both batches. A one-hot of such an index has not, nor has a
  reshape with a fixed batch size.
- No array from outside is read by the place of a row, which `places` checks.
- Nothing that it is handed holds row numbers, or a total over the batch such as a count of tokens.
"""

import collections
import functools
from collections.abc import Hashable, Mapping

import numpy as np

from jaxreg._depth.model.fingerprints import fingerprints
from jaxreg._depth.model.graph import HAND_ON, Node, Program, Value, with_bodies
from jaxreg._depth.model.owners import Plan
from jaxreg._depth.model.paths import ends_along, source_of
from jaxreg._depth.model.places import read_by_place
from jaxreg._depth.model.retracing import Code, Twin, input_layout
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

Made = tuple[str | None, ops.Shape]
# An integer passes through these as a number, as a count does, and is no index yet.
_ARITHMETIC = {HAND_ON, *ops.ELEMENTWISE, *ops.KEEPS_NUMBERS, *ops.JOINS} - ops.COMPARISONS


def dependence(code: Code, twin: Twin) -> str:
    """How the two traces show that the code depends on the whole batch, or an empty string."""
    if twin.code.batch.rows > 1:  # JAX leaves out much of the code for a single row.
        if node := _changes_shape(code, twin.code):
            return (
                f"it mixes the examples, and the shape of each depends on the size of the batch at "
                f"{node.source}, as with a fixed batch size or a one-hot of indices into the batch"
            )
        if node := read_by_place(code, twin):
            return (
                f"it mixes the examples, and may treat a row by its place in the batch, at "
                f"{node.source}. If that reads an array from outside, put the array in x"
            )
    given = [_Handed(code, twin, other) for other in twin.inputs]
    given = [own for own in given if not own.is_state()]
    if any(own.holds_total() for own in given):
        return "it mixes the examples, and is handed a total over the whole batch from outside"
    if any(own.holds_places() for own in given):
        return "it mixes the examples, and is handed a value that is made from row numbers"
    return ""


def handed_indices(code: Code) -> str:
    """Where it may pair the examples as a value from outside tells it to, or an empty string."""
    program, batch, nodes = code.trace.program, code.batch, list(with_bodies(code.nodes))
    own = code.reached(code.streams | (code.trace.worked & code.values))
    outside = _from_outside(code, own)
    mixing = {node for node in nodes if node in batch.mixing or node in code.unproved}
    unplaced = (out for node in mixing for out in node.outs if out not in batch.strides)
    mixed = code.reached(unplaced, lambda _, sink: sink not in batch.strides)
    bodies = (body for node in mixing for body in node.bodies)
    inside = {node for body in bodies for node in with_bodies(body.nodes)}
    for node in nodes:
        if not (node in mixing or node in inside or not mixed.isdisjoint(node.ins)):
            continue
        given = outside.intersection(node.ins[1:] if node.name in ops.UPDATES else node.ins)
        is_index = node.name not in _ARITHMETIC and any(_may_be_index(program, v) for v in given)
        is_paired = node in mixing and node.name in ops.PAIRINGS and not own.isdisjoint(node.ins)
        if is_index or (is_paired and (given - own) & batch.strides.keys()):
            return (
                f"it mixes the examples at {node.source}, with values from outside the branch "
                "that may be indices into the batch"
            )
    return ""


def _from_outside(code: Code, own: set[Value]) -> set[Value]:
    """The inputs and arrays other than its streams, and what may still hold their numbers.

    `own` is what the branch computes from its streams, or by work. A ranking of that is no index
    from outside, though a mask or a bias went into it.
    """
    program, from_streams = code.trace.program, code.reached(code.streams)

    def holds(source: Value, sink: Value) -> bool:
        node = program.maker.get(sink)
        if node is None or node.bodies:  # The way leads through the body.
            return not (node and source in node.ins and node.name != ops.WHILE)
        if sink in code.trace.draws:
            return False
        if _may_be_index(program, source) and not program.is_inexact(sink):
            return True
        is_number = program.is_inexact(sink) or node.name == ops.CONVERT
        if sink not in from_streams:
            return is_number or sink not in own
        is_plain = node.name in _ARITHMETIC or node.name in ops.PICKS
        return is_plain and is_number and program.is_inexact(source)

    arrays = filter(program.is_array, code.values)
    return code.reached({*code.inputs, *arrays} - code.streams, holds)


def _may_be_index(program: Program, value: Value) -> bool:
    """A mask that is cast to integers is none."""
    source = source_of(program, value, ops.KEEPS_NUMBERS)
    return program.has_dtype(value, np.integer) and not program.has_dtype(source, np.bool_)


def _changes_shape(code: Code, other: Code) -> Node | None:
    """The first node whose examples have another shape in the `other` trace.

    What is made from a mixed value is exempt, since an expert's capacity follows the batch.
    """
    program, batch = code.trace.program, code.batch
    nodes, other_nodes = list(with_bodies(code.nodes)), list(with_bodies(other.nodes))
    shapes = collections.Counter(
        (node.name, other.trace.program.shape(out)) for node in other_nodes for out in node.outs
    )
    mixed = code.reached(out for node in nodes if node in batch.mixing for out in node.outs)
    for node in nodes:
        for out, layout in zip(node.outs, batch.layouts(node.outs), strict=True):
            is_exempt = node.name == ops.BROADCAST or (out in mixed and node.name != ops.RESHAPE)
            if layout and not is_exempt:
                expected = (
                    node.name,
                    layout.shrunk(program.shape(out), batch.rows, other.batch.rows),
                )
                if not shapes[expected]:
                    return node
                shapes[expected] -= 1
    # JAX leaves out a reshape to the same shape, so a fixed size may show in the other trace alone.
    if any(node.name == ops.RESHAPE and node in batch.mixing for node in nodes):
        return None
    return next((n for n in other_nodes if n.name == ops.RESHAPE and n in other.batch.mixing), None)


class _Handed:
    """An input of the twin, with all that it is made from since the streams, in both traces."""

    def __init__(self, code: Code, twin: Twin, other: Value) -> None:
        self.code, self.other_code, self.other = code, twin.code, other
        self.value, self.layout = twin.inputs[other]

    def is_state(self) -> bool:
        """As the gates have left it. The branch is a function of that, as it is of the streams."""
        gated = self.code.plan.leaves.pieces.gated
        own = {self.value, source_of(self.code.trace.program, self.value, ops.CASTS)}
        return any(not own.isdisjoint([value, piece.old]) for value, piece in gated.items())

    def holds_total(self) -> bool:
        """Whether it is a total over the batch, or rows that hold one, as `mask / mask.sum()`."""
        if _mixes(self.code, _behind(self.code, self.value)):
            return True
        sized, other_sized = self._sized
        if self.layout is None:
            return bool(sized or other_sized) or self.value in self.code.trace.from_x
        # Rows have another shape on another batch. What differs and keeps its shape is a total.
        return not sized.isdisjoint(other_sized) or any(name is None for name, _ in sized)

    def holds_places(self) -> bool:
        """Whether its rows differ by their place in the batch, and not only by their examples."""
        trace, batch, layout = self.code.trace, self.code.batch, self.layout
        if any(name in (ops.IOTA, *ops.CUMULATIVE) for name, _ in self._sized[0]):
            return True
        if layout is None or self.value in trace.from_x | trace.from_draws:
            return False
        behind = trace.program.upstream([self.value]).intersection(trace.graph.inputs)
        if any(input_layout(trace, batch, value) for value in behind):  # State for each example.
            return False
        return bool(ends_along(trace.program, self.value, layout.axis, batch.rows, layout.run))

    @functools.cached_property
    def _sized(self) -> tuple[set[Made], set[Made]]:
        sides = (self.code, self.value), (self.other_code, self.other)
        own, others = (_fingerprints(code.trace, _behind(code, value)) for code, value in sides)
        return _sized(self.code.trace, own, others), _sized(self.other_code.trace, others, own)


def _behind(code: Code, value: Value) -> set[Value]:
    streams = _streams(code.plan)
    return code.trace.program.upstream([value], stop=streams) - streams


def _fingerprints(trace: Trace, values: set[Value]) -> Mapping[Value, Hashable]:
    places = {value: place for place, value in enumerate(trace.graph.inputs)}
    return fingerprints(trace.program, values - trace.from_x, places)


def _sized(
    trace: Trace, own: Mapping[Value, Hashable], others: Mapping[Value, Hashable]
) -> set[Made]:
    """The operation and shape of each value that the other trace lacks. A constant has none."""
    program = trace.program
    surplus = collections.Counter(own.values()) - collections.Counter(others.values())
    sized = (value for value in own if own[value] in surplus)
    names = {v: program.maker[v].name if v in program.maker else None for v in sized}
    return {(name, program.shape(v)) for v, name in names.items() if name or v in program.known}


def _streams(plan: Plan) -> set[Value]:
    units = plan.all_units()
    origins = (found.origin for unit in units for found in unit.sums)
    return {*origins, *(value for unit in units for value in unit.outs)}


def _mixes(code: Code, values: set[Value]) -> bool:
    """Whether a mixing node makes any of the values. A scan of layers is judged by its body."""
    makers = code.batch.mixing.intersection(map(code.trace.program.maker.get, values))
    inside = (
        {v for body in node.bodies for own in body.nodes for v in own.outs} for node in makers
    )
    return any(map(_streams(code.plan).isdisjoint, inside))
