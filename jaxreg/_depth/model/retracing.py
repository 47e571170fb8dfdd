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
from collections.abc import Hashable, Mapping, Sequence

import jax
import numpy as np

from jaxreg._depth.model.batch import Batch, Layout
from jaxreg._depth.model.graph import Graph, Node, Value
from jaxreg._depth.model.owners import Plan, Unit
from jaxreg._depth.model.tracing import Trace


@dataclasses.dataclass(frozen=True)
class Twin:
    """A unit of the smaller trace. Its `inputs` are values of the first, perhaps gathered."""

    trace: Trace
    plan: Plan
    unit: Unit
    nodes: Sequence[Node]
    inputs: Mapping[Value, tuple[Value, Layout | None]]
    values: Mapping[Value | None, Value]  # Its own for each of the first trace's, where they match.

    def counterpart(self, node: Node) -> Node | None:
        """Its node for one of the first trace."""
        own = self.values.get(node.outs[0]) if node.outs else None
        return None if own is None else self.trace.program.maker.get(own)


def own_code(trace: Trace, unit: Unit) -> tuple[list[Node], list[Value]]:
    """The unit's nodes and those that make its inputs without `x`, and the inputs that remain."""
    program, nodes, inputs = trace.program, set(unit.nodes), set()
    waiting = [*(value for node in unit.nodes for value in node.ins), *unit.writes]
    while waiting:
        value = waiting.pop()
        maker = program.maker.get(value)
        if value in program.known or maker in nodes:
            continue
        if maker and not (trace.reads_x(maker) or maker.has_effects or value in trace.from_draws):
            nodes.add(maker)
            waiting += maker.ins
        else:
            inputs.add(value)
    # A node with no result has only an effect, and can wait until the end.
    return sorted(nodes, key=lambda node: min(node.outs, default=np.inf)), sorted(inputs)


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
    trace: Trace,
    batch: Batch,
    unit: Unit,
    by_label: Mapping[Hashable, Value],
    smaller: Trace,
    smaller_plan: Plan,
    twin: Unit,
    twin_labels: Mapping[Value, Hashable],
    rows: int,
) -> Twin | None:
    """`twin` as a stand-in for `unit` on that many `rows`, if all that goes in and out fits."""

    def fits(value: Value, other: Value, layout: Layout | None) -> bool:
        shape, types = trace.program.shape(value), (trace.program.types, smaller.program.types)
        expected = layout.shrunk(shape, batch.rows, rows) if layout else shape
        dtypes = [
            getattr(own[v], "dtype", None) for own, v in zip(types, (value, other), strict=True)
        ]
        return smaller.program.shape(other) == expected and dtypes[0] == dtypes[1]

    if len(unit.sums) != len(twin.sums) or len(unit.outs) != len(twin.outs):
        return None
    if not all(map(fits, unit.outs, twin.outs, layouts_of(batch, unit))):
        return None
    nodes, wanted = own_code(smaller, twin)
    available = set(own_code(trace, unit)[1])
    first, other = unit.sums[0], twin.sums[0]
    by_role = {other.shortcut: first.shortcut, other.origin: first.origin}
    inputs = {}
    for value in wanted:
        options = by_label.get(twin_labels.get(value)), by_role.get(value)
        own = next((option for option in options if option in available), None)
        if own is None:
            return None
        layout = None if fits(own, value, None) else batch.wanted(own)
        if not fits(own, value, layout):
            return None
        inputs[value] = own, layout
    values = {by_label.get(label): value for value, label in twin_labels.items()}
    return Twin(smaller, smaller_plan, twin, nodes, inputs, values)


def layouts_of(batch: Batch, unit: Unit) -> list[Layout | None]:
    """Of the unit's results. A branch that is handed on is laid out as the stream beside it."""
    last = unit.sums[-1]
    stream = batch.layout(last.shortcut if last.is_handed_on else last.total)
    return [stream, *map(batch.by_example, unit.writes)]
