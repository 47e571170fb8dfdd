"""Runs a branch that mixes the examples as the model's own code does on a smaller batch.

BatchNorm divides by the batch size, and an expert's capacity may be any function of it, so the
sizes of such a branch cannot be edited. The model is traced again at the smaller size, and the same
unit is taken from that trace, with all that it computes without `x`. Only a random draw that it
shares is not made again, since its rows would then differ from those that the others read. Its
inputs are matched to the first trace by how they are computed, and must be whole or gathered rows
of the same type.

That is sound only if the branch finds its examples by its own means, which `whole_batch` checks. A
branch whose smaller trace fails or does not fit is masked.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence

import jax
import numpy as np

from jaxreg._depth.model.batch import Batch, Layout
from jaxreg._depth.model.carries import additions_among
from jaxreg._depth.model.graph import Graph, Node, Value, walk, with_bodies
from jaxreg._depth.model.owners import Plan, Unit
from jaxreg._depth.model.sums import Sum
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops


@dataclasses.dataclass(frozen=True)
class Code:
    """A unit of one trace, with the nodes that make its inputs without `x`.

    Attributes:
      nodes: Those and the unit's own, in order.
      inputs: What they still read, other than constants.
      unproved: Custom derivatives whose value treats the examples apart, but whose rule may not.
    """

    trace: Trace
    batch: Batch
    plan: Plan
    unit: Unit
    nodes: Sequence[Node]
    inputs: Sequence[Value]
    unproved: Collection[Node]

    @classmethod
    def of(
        cls, trace: Trace, batch: Batch, plan: Plan, unit: Unit, unproved: Collection[Node] = ()
    ) -> "Code":
        program, nodes, inputs = trace.program, set(unit.nodes), set()
        waiting = [*(value for node in unit.nodes for value in node.ins), *unit.writes]
        while waiting:
            value = waiting.pop()
            maker = program.maker.get(value)
            if value in program.known or maker in nodes:
                continue
            is_fixed = not maker or trace.reads_x(maker) or maker.has_effects
            if is_fixed or value in trace.from_draws:
                inputs.add(value)
            elif maker:
                nodes.add(maker)
                waiting += maker.ins
        # A node with no result has only an effect, and can wait until the end.
        in_order = sorted(nodes, key=lambda node: min(node.outs, default=np.inf))
        return cls(trace, batch, plan, unit, in_order, sorted(inputs), unproved)

    @functools.cached_property
    def streams(self) -> set[Value]:
        """The inputs that its branches are functions of, such as a norm that two of them share."""
        own = {value for found in self.unit.sums for value in (found.origin, found.shortcut)}
        made = (value for found in self.unit.sums for node in found.path for value in node.outs)
        return own.union(filter(self.trace.program.is_inexact, made)).intersection(self.inputs)

    @functools.cached_property
    def values(self) -> set[Value]:
        """All that it reads or computes, in its bodies too."""
        nodes = list(with_bodies(self.nodes))
        ends = (v for node in nodes for body in node.bodies for v in (*body.inputs, *body.outputs))
        return {*ends, *(value for node in nodes for value in (*node.ins, *node.outs))}

    def reached(
        self, starts: Iterable[Value], passes: Callable[[Value, Value], bool] = lambda *_: True
    ) -> set[Value]:
        """What the code makes of `starts`, by the steps for which `passes(operand, result)`."""
        own, sinks = self.values.difference(self.inputs), self.trace.program.sinks
        return walk(
            starts, lambda v: (sink for sink in sinks[v] if sink in own and passes(v, sink))
        )


@dataclasses.dataclass(frozen=True)
class Twin:
    """The code of the smaller trace. Its `inputs` are values of the first, perhaps gathered."""

    code: Code
    inputs: Mapping[Value, tuple[Value, Layout | None]]


def labels(trace: Trace, plan: Plan) -> dict[Value, Hashable]:
    """A name for each value, which another trace of the same code gives to the same value.

    It is a hash of the operations that lead to it, with no sizes. A unit's result is named by its
    place alone, so that what differs inside one branch does not reach the next.
    """
    program, units = trace.program, plan.all_units()
    places = {value: (i, j) for i, unit in enumerate(units) for j, value in enumerate(unit.outs)}
    found: dict[Value, Hashable] = {value: i for i, value in enumerate(trace.graph.inputs)}
    found |= {v: id(array) for v, array in program.known.items() if _is_shared(array)}
    seen: collections.Counter[Hashable] = collections.Counter()

    def name(values: Sequence[Value], *description: Hashable) -> None:
        seen[label := hash(description)] += 1
        for i, value in enumerate(values):
            found[value] = hash(places.get(value) or (label, seen[label], i))

    def visit(graph: Graph, plan: Plan) -> None:
        for node in graph.nodes:
            if node not in plan.inner:
                name(node.outs, node.name, *map(found.get, node.ins))
                continue
            (body,) = node.bodies
            for inner, outer in zip(body.inputs, node.ins, strict=True):
                name([inner], "body", found.get(outer))
            visit(body, plan.inner[node])
            for outer, inner in zip(node.outs, body.outputs, strict=True):
                name([outer], "scan", found[inner])

    visit(trace.graph, plan)
    return found


def _is_shared(array: jax.Array) -> bool:
    """Whether it is an array from outside, which both traces close over."""
    return isinstance(array, jax.Array) and array.ndim > 0


def match(
    code: Code, smaller: Code, by_label: Mapping[Hashable, Value], labels: Mapping[Value, Hashable]
) -> Twin | None:
    """`smaller` as a stand-in for `code`, if all that goes in and out fits.

    `by_label` finds the values of the first trace, and `labels` names those of the smaller one.
    """
    batch, unit, twin = code.batch, code.unit, smaller.unit
    programs = code.trace.program, smaller.trace.program

    def fits(value: Value, other: Value, layout: Layout | None) -> bool:
        shape = programs[0].shape(value)
        expected = layout.shrunk(shape, batch.rows, smaller.batch.rows) if layout else shape
        types = programs[0].types[value], programs[1].types[other]
        one, two = (getattr(own, "dtype", None) for own in types)
        return programs[1].shape(other) == expected and one == two

    if len(unit.sums) != len(twin.sums) or len(unit.outs) != len(twin.outs):
        return None
    if not all(map(fits, unit.outs, twin.outs, layouts_of(batch, unit))):
        return None
    first, other = unit.sums[0], twin.sums[0]
    by_role = {other.shortcut: first.shortcut, other.origin: first.origin}
    inputs = {}
    for value in smaller.inputs:
        options = by_label.get(labels.get(value)), by_role.get(value)
        own = next((option for option in options if option in code.inputs), None)
        if own is None:
            return None
        layout = None if fits(own, value, None) else input_layout(code.trace, batch, own)
        if not fits(own, value, layout):
            return None
        inputs[value] = own, layout
    return Twin(smaller, inputs)


def input_layout(trace: Trace, batch: Batch, value: Value) -> Layout | None:
    """An old leaf of the state has its examples where the new one has."""
    written = (batch.by_example(leaf.new) for leaf in trace.leaves if leaf.old == value)
    return next(written, None) or batch.wanted(value)


def layouts_of(batch: Batch, unit: Unit) -> list[Layout | None]:
    """Of the unit's results."""
    return [total_layout(batch, unit.sums[-1]), *map(batch.by_example, unit.writes)]


def total_layout(batch: Batch, found: Sum) -> Layout | None:
    """A mixing branch that is handed on has that of its later sums, if it reaches them unmoved."""
    own = batch.layout(found.total)
    if own or any(node.name in ops.MOVES for node in found.later):
        return own
    added = {batch.layout(node.outs[0]) for node in additions_among(found.later)}
    return added.pop() if len(added) == 1 else None
