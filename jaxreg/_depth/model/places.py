"""Finds where a branch that mixes the examples may read an outside array by the place of a row.

An example has another place in a smaller batch, so `array[:len(h)]` would give it another's entry.
No list of such forms is needed. A value that does not come from the examples is *fixed* if the
other trace computes the very same, and *sized* if it does not. Then all this must hold:

- A sized value that holds an array is provably the same in every row, where it meets the examples.
  So is an array into which a total over the examples has been folded.
- A number that may be a row's place meets no fixed array. That is any count along the batch, and
  any integer that is computed across the examples, such as an `argsort`.
- A count along the batch meets activations only to pick a row, or to sort or move the rows.
- No array differs between the groups, or the places in a group, into which the batch is reshaped.
- No activations are padded or cut to a size that ignores the batch.
- Both traces cut the batch into as many parts. In a Python loop over the examples, what is read by
  place would be gone from the trace.
"""

import collections
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from jaxreg._depth.model.batch import Layout
from jaxreg._depth.model.fingerprints import fingerprints
from jaxreg._depth.model.graph import HAND_ON, Node, Program, Value, with_bodies
from jaxreg._depth.model.paths import ends_along, source_of
from jaxreg._depth.model.retracing import Code, Twin
from jaxreg._jax import jaxpr as ops
from jaxreg._jax.tracing import is_traced

# From integers that are no places, these make none.
_MAKE_NO_PLACES = {HAND_ON, ops.SORT, *ops.ELEMENTWISE, *ops.REARRANGES}


def read_by_place(code: Code, twin: Twin) -> Node | None:
    """The first node that may do so, in either trace."""
    whole = {other: own for other, (own, layout) in twin.inputs.items() if layout is None}
    sides = _Side(code, {own: own for own in whole.values()}), _Side(twin.code, whole)
    picks = [side.picks_of_examples() for side in sides]
    if len(picks[0]) != len(picks[1]):
        return max(picks, key=len)[0]
    placed, other_placed = (side.placings() for side in sides)
    for result in placed.keys() & other_placed.keys():
        if placed[result].keys().isdisjoint(other_placed[result]):
            return next(iter(placed[result].values()))
    for side, other in (sides, sides[::-1]):
        sized = side.sized(set(other.fingerprints.values()))
        arrays = side.holding_arrays(sized)
        nodes = (
            *side.varying_by_row(arrays & sized),
            *side.varying_behind_total(arrays),
            *side.weighed_by_place(sized),
            *side.weighed_by_group(arrays),
            *side.looked_up_by_place((arrays | side.holding_numbers()) - sized, sized),
        )
        if nodes:
            return nodes[0]
    return None


class _Side:
    """One of the two traces. `whole` names the inputs that both get alike, and not by rows."""

    def __init__(self, code: Code, whole: Mapping[Value, Hashable]) -> None:
        self.code, self.program, self.whole = code, code.trace.program, whole
        self.nodes = list(with_bodies(code.nodes))
        self.from_rows = code.reached(set(code.inputs).difference(whole))
        floats = filter(self.program.is_inexact, set(code.inputs).difference(whole))
        self.activations = code.reached(floats, lambda _, sink: self.program.is_inexact(sink))
        # A `while` does not say how far it counts, so that is taken to differ.
        loops = (
            n for n in self.nodes if n.name == ops.WHILE and self.from_rows.intersection(n.ins)
        )
        counts = {value: id(self) for loop in loops for value in _changing_inputs(loop)}
        self.fingerprints = fingerprints(
            self.program, code.values - self.from_rows, {**counts, **whole}
        )

    def picks_of_examples(self) -> list[Node]:
        """The node for each part that it cuts out of the batch."""
        cuts = (n for n in self.nodes if n.name in ops.PICKS and n in self.code.batch.mixing)
        return [node for node in cuts for _ in node.outs]

    def placings(self) -> dict[Hashable, dict[Hashable, Node]]:
        """The nodes that put activations in fixed places, by result and then by operands."""
        program = self.program
        found: dict[Hashable, dict[Hashable, Node]] = collections.defaultdict(dict)
        for node in self.nodes:
            is_moved = node.name in (*ops.REARRANGES, *ops.UPDATES, ops.PAD)
            data = self.from_rows.intersection(node.ins)
            if is_moved and data and data <= self.activations:
                result = node.name, program.shape(node.outs[0])
                found[result][tuple(map(program.shape, node.ins))] = node
        return found

    def sized(self, others: set[Hashable]) -> set[Value]:
        new = (value for value, own in self.fingerprints.items() if own not in others)
        return self.code.reached(new) - self.from_rows

    def holding_arrays(self, sized: set[Value]) -> set[Value]:
        """What is not from the rows, and holds more than single numbers, counts and noise.

        A sized value that the branch shares counts too: the rest of the model has its rows.
        """
        program, code = self.program, self.code
        own = {value for node in code.unit.nodes for value in node.outs}
        shared = {value for node in code.unit.nodes for value in node.ins} & sized - own
        given = self.fingerprints.keys() & {*self.whole, *program.known}
        listed = (n for n in self.nodes if n.name in ops.JOINS)
        starts = {
            *(value for value in given if not (value in sized and _is_filled(program, value))),
            *(node.outs[0] for node in listed if sized.isdisjoint(node.outs)),
            *(value for value in shared if not _are_row_numbers(program, value)),
        }
        arrays = {v for v in starts if program.size(v) > 1 and program.has_dtype(v, np.generic)}
        arrays |= shared & code.reached(self.whole)  # Such as a count of the examples so far.
        return self._holding(arrays)

    def holding_numbers(self) -> set[Value]:
        """What holds a single number from outside, which may be a count of the valid rows."""
        program, given = self.program, self.code.values
        numbers = {*filter(program.is_array, given), *self.whole}
        starts = (v for v in numbers if program.size(v) == 1 and program.has_dtype(v, np.generic))
        return self._holding(starts)

    def _holding(self, values: Iterable[Value]) -> set[Value]:
        """A draw holds the parameters of its distribution, but not its key."""
        draws, is_number = self.code.trace.draws, self.program.is_inexact
        reached = self.code.reached(values, lambda own, sink: sink not in draws or is_number(own))
        return reached - self.from_rows

    def varying_by_row(self, arrays: set[Value]) -> Iterator[Node]:
        """The nodes at which one of these sized arrays meets the rows, and may differ by row."""
        program, batch = self.program, self.code.batch
        for node in self.nodes:
            if self.from_rows.isdisjoint(node.outs):
                continue
            # A body's nodes are checked in their turn, but it may also hand a value straight out.
            read = [value for body in node.bodies for value in body.outputs] or node.ins
            wants = [None] * len(read) if node.bodies else batch.wants.get(node, [None] * len(read))
            for value, want in zip(read, wants, strict=True):
                if value not in arrays or not program.has_dtype(value, np.generic):
                    continue
                if not self._is_alike_in_all_rows(value, want, arrays):
                    yield node

    def _is_alike_in_all_rows(self, value: Value, layout: Layout | None, sized: set[Value]) -> bool:
        """Apart from noise. Where the rows are not known, only a plain broadcast is."""
        if layout is None:
            return source_of(self.program, value, ops.SPREADS) not in sized
        ends = ends_along(self.program, value, layout.axis, self.code.batch.rows, layout.run)
        return ends.keys() <= self.code.trace.draws - sized

    def varying_behind_total(self, arrays: set[Value]) -> Iterator[Node]:
        """The nodes at which an array differs by row, as in `repeat(scales / h.std(0), n)`."""
        for node in self.nodes:
            wants = zip(node.ins, self.code.batch.wants.get(node, ()), strict=False)
            if any(want and self._is_folded(v, *want, arrays) for v, want in wants):
                yield node

    def _is_folded(self, value: Value, axis: int, run: int, arrays: set[Value]) -> bool:
        """Whether it holds a total and no examples, and differs along the axis by an array."""
        if value not in self.from_rows or value in self.code.batch.strides:
            return False
        shape = self.program.shape(value)
        ends = ends_along(self.program, value, axis, shape[axis] // run, run) if shape else {}
        return not arrays.isdisjoint(ends)

    def weighed_by_place(self, sized: set[Value]) -> Iterator[Node]:
        """The nodes at which a count along the batch meets activations, but for picking a row."""
        program, draws = self.program, self.code.trace.draws
        counts = self.code.reached(
            sized.intersection(self._places(sized)),
            lambda _, sink: sink not in self.from_rows and sink not in draws,
        )
        for node in self.nodes:
            if node.bodies or self.activations.isdisjoint(node.ins):
                continue
            if node.name == ops.GATHER:
                layout = self.code.batch.wanted(node.ins[0])
                joined = program.made_by(node.ins[1], ops.CONCATENATE)
                axes = ops.axes_looked_up(node.params)
                columns = (
                    joined.ins
                    if joined and len(joined.ins) == len(axes)
                    else node.ins[1:] * len(axes)
                )
                counted = {axis for axis, own in zip(axes, columns, strict=True) if own in counts}
                if counted - {layout and layout.axis}:
                    yield node
            elif node.name not in (ops.SORT, *ops.UPDATES, *ops.LOOKUPS) and not counts.isdisjoint(
                node.ins
            ):
                yield node

    def weighed_by_group(self, arrays: set[Value]) -> Iterator[Node]:
        """The nodes at which an array lies along an axis that a reshape has cut from the batch."""
        program = self.program
        groups: dict[Value, set[int]] = collections.defaultdict(set)
        for node in self.nodes:
            if node.name == ops.RESHAPE and node in self.code.batch.mixing:
                groups[node.outs[0]] = self._axes_of_batch(node.outs[0])
            for link in program.links(node):
                pairs = [(v, a) for v, a in zip(node.ins, link.ins, strict=True) if a is not None]
                if any(axis in groups[value] for value, axis in pairs):
                    for out, axis in zip(node.outs, link.outs, strict=True):
                        groups[out].add(axis)
                    given = ((v, axis) for v, axis in pairs if v in arrays)
                    differs = any(ends_along(program, v, a, program.shape(v)[a]) for v, a in given)
                    if differs or any(self._is_folded(v, a, 1, arrays) for v, a in pairs):
                        yield node
            for own in node.ins if node.bodies or node.name in ops.RELABELS else ():
                for value in (*program.sinks[own], *node.outs):
                    if program.shape(value) == program.shape(own):
                        groups[value] |= groups[own]

    def _axes_of_batch(self, value: Value) -> set[int]:
        """Those along which a step may lead to another example."""
        shape, stride = self.program.shape(value), self.code.batch.strides.get(value, 0)
        steps = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return {
            axis
            for axis, step in enumerate(steps)
            if stride < step * shape[axis] and step < stride * self.code.batch.rows
        }

    def looked_up_by_place(self, arrays: set[Value], sized: set[Value]) -> Iterator[Node]:
        """The nodes at which one of these fixed arrays meets a number that may be a place."""
        program, code, activations = self.program, self.code, self.activations

        def stays_a_place(source: Value, sink: Value) -> bool:
            node = program.maker.get(sink)
            if node and node.name in ops.LOOKUPS and node.ins[0] in self.from_rows:
                return source == node.ins[0]  # The rows' own entries come back.
            if node and node.name == ops.SORT:
                return source == node.ins[node.outs.index(sink)]
            return sink not in activations and sink not in code.trace.draws

        places = code.reached(self._places(sized), stays_a_place)
        for node in self.nodes:
            # To add a count of the examples to an array, as a histogram does, picks nothing.
            is_counted = node.name == ops.ADD and not self.from_rows.isdisjoint(node.ins)
            tables = [] if node.bodies or is_counted else arrays.intersection(node.ins)
            if tables and not places.isdisjoint(node.ins) and activations.isdisjoint(node.ins):
                yield node
            # What cannot be seen to pair the rows of its operands is taken to.
            unseen = arrays.intersection(self._unseen(node))
            has_rows = any(program.shape(own)[:1] == (code.batch.rows,) for own in unseen)
            if has_rows and not self.from_rows.isdisjoint(node.ins):
                yield node

    def _unseen(self, node: Node) -> Sequence[Value]:
        """The operands of a kernel, and those that only the rule of a custom derivative reads."""
        if node.name not in ops.CUSTOM:
            return node.ins if node.name in ops.UNCOUNTED else []
        pairs = zip(node.ins, node.bodies[0].inputs, strict=True)
        return [outer for outer, inner in pairs if not self.program.sinks[inner]]

    def _places(self, sized: set[Value]) -> Iterator[Value]:
        for node in self.nodes:
            yield from sized.intersection(_changing_inputs(node))
            if node.name in (ops.IOTA, *ops.CUMULATIVE) and not sized.isdisjoint(node.outs):
                yield from node.outs
            elif not (node.bodies or node in self.code.batch.wants or node.name in _MAKE_NO_PLACES):
                made = self.from_rows.intersection(node.outs)
                yield from (value for value in made if self.program.has_dtype(value, np.integer))


def _changing_inputs(node: Node) -> list[Value]:
    """The carries of a loop, and the slices that it takes."""
    if node.name == ops.SCAN:
        return node.bodies[0].inputs[node.scan.shared :]
    return node.bodies[-1].inputs[-len(node.outs) :] if node.name == ops.WHILE else []


def _is_filled(program: Program, value: Value) -> bool:
    """Whether it is a constant whose entries are all equal."""
    array = program.known.get(value)
    if array is None or is_traced(array) or not program.has_dtype(value, np.generic):
        return False
    return len(np.unique(array)) < 2


def _are_row_numbers(program: Program, value: Value) -> bool:
    counts = program.made_by(source_of(program, value, ops.KEEPS_NUMBERS), ops.IOTA)
    return counts is not None and program.has_dtype(value, np.integer)
