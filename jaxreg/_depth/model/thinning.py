"""Decides which part of each array a graph needs, and runs it on those parts alone.

A need is passed from the results back to the inputs. Along one axis, such as that of the layers in
a stack, it stays a need for some entries through two kinds of operation: one that works entry by
entry along that axis (a *link*), and one that only cuts and joins arrays along it (*picks*). Any
other needs the whole axis. All is needed of whatever lies on the way from `x` to the model's
result, which therefore runs as it was traced.

What `x` changes of the state is followed forwards by the same two rules.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp

from jaxreg._depth.model.entries import WHOLE, Part, assemble, joined, narrowed, part_of, shrunk
from jaxreg._depth.model.graph import HAND_ON, Node, Value
from jaxreg._depth.model.steps import Frame, Step, run
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

Parts = Mapping[Value, Part]  # Nothing is needed, or held, of a value that is not listed.


def needs(trace: Trace, wanted: Sequence[Part | None]) -> Parts:
    """What is needed of each value, to give those parts of the graph's outputs."""
    needed: dict[Value, Part] = {}

    def add(values: Sequence[Value], parts: Iterable[Part | None]) -> None:
        for value, part in zip(values, parts, strict=True):
            both = joined(trace.program.shape(value), needed.get(value), part)
            if both is not None:
                needed[value] = WHOLE if _is_activation(trace, value) else both

    add(trace.graph.outputs, wanted)
    for node in reversed(trace.graph.nodes):
        if _runs(node, needed):
            add(node.ins, _Axes(trace, node).backwards(needed))
    return needed


def changes(trace: Trace) -> Parts:
    """The part of each value that depends on `x`."""
    changed = dict.fromkeys(trace.from_x, WHOLE)
    for node in filter(trace.reads_x, trace.graph.nodes):
        if not any(_is_activation(trace, value) for value in node.outs):
            for value, part in _Axes(trace, node).forwards(changed).items():
                if part is None:
                    changed.pop(value, None)
                else:
                    changed[value] = part
    return changed


def run_thinned(
    trace: Trace,
    needed: Parts,
    given: Mapping[Value, tuple[jax.Array, Part]],
    wanted: Sequence[Part | None],
) -> list[jax.Array | None]:
    """The `wanted` parts of the outputs. Each `given` input holds at least what is `needed`."""
    known, steps = trace.program.known, []
    held = dict.fromkeys(known, WHOLE) | {value: part for value, (_, part) in given.items()}
    for node in trace.graph.nodes:
        if not _runs(node, needed):
            continue
        if node.name != ops.ASSEMBLE and all(held.get(value) == WHOLE for value in node.ins):
            steps.append(Step.of(node))
            held |= dict.fromkeys(node.outs, WHOLE)
        else:
            axes = _Axes(trace, node)
            results = axes.results(needed)
            compute = functools.partial(axes.compute, results, held)
            steps.append(Step(node.ins, list(results), compute, node.place.checkpoints))
            held |= results
    outputs = list(zip(trace.graph.outputs, wanted, strict=True))
    frame = Frame(known).holding(given, (array for array, _ in given.values()))
    run(steps, frame, [value for value, part in outputs if part is not None])
    return [
        None if part is None else narrowed(jnp.asarray(frame[value]), held[value], part)
        for value, part in outputs
    ]


def _runs(node: Node, needed: Parts) -> bool:
    return node.has_effects or any(value in needed for value in node.outs)


def _is_activation(trace: Trace, value: Value) -> bool:
    return value in trace.main and value in trace.from_x


@dataclasses.dataclass
class _Axes:
    """The axes along which one node passes on a part."""

    trace: Trace
    node: Node

    def _shape(self, value: Value) -> ops.Shape:
        return self.trace.program.shape(value)

    @functools.cached_property
    def _links(self) -> list[ops.Link]:
        node = self.node
        # Some generators give other numbers for a key, depending on the keys beside it.
        if node.has_effects or node.name in ops.RANDOM or not node.outs:
            return []
        if node.name in (HAND_ON, ops.ASSEMBLE, *ops.RELABELS) and len(node.outs) == 1:
            axes = range(1 if node.name == ops.ASSEMBLE else 0, len(self._shape(node.outs[0])))
            return [ops.Link((axis,) * len(node.ins), (axis,)) for axis in axes]
        if node.name == ops.RESHAPE and ops.keeps_order(node.name, node.params):
            # An axis stays whole if as many entries lie in front of it as before.
            before, after = (
                {(math.prod(shape[:axis]), length): axis for axis, length in enumerate(shape)}
                for shape in map(self._shape, (node.ins[0], node.outs[0]))
            )
            return [ops.Link((before[key],), (after[key],)) for key in before if key in after]
        return self.trace.program.links(node)

    @functools.cached_property
    def _picks(self) -> ops.Picks | None:
        node = self.node
        ins, outs = list(map(self._shape, node.ins)), list(map(self._shape, node.outs))
        is_plain = all(_is_activation(self.trace, value) for value in node.ins)
        if node.name != ops.ASSEMBLE and (is_plain or any(0 in own for own in (*ins, *outs))):
            return None
        return ops.picks(node.name, node.params, ins, outs)

    def _axis(self, value: Value) -> int | None:
        """The value's axis along which the node picks, if it has one."""
        picks = self._picks
        return picks.axis if picks and len(self._shape(value)) == picks.rank else None

    def _entries(self, value: Value, part: Part) -> Sequence[int]:
        """Those of a part along that axis."""
        axis = self._axis(value)
        return [0] if axis is None else part.get(axis, range(self._shape(value)[axis]))

    def _with_entries(self, value: Value, part: Part, entries: Sequence[int]) -> Part | None:
        axis = self._axis(value)
        if axis is None:
            return part if entries else None
        return part_of(self._shape(value), {**part, axis: entries})

    def _linked(self, needed: Parts) -> list[tuple[ops.Link, tuple[int, ...]]]:
        """The links along which only some entries are needed, each with those entries."""
        parts = {i: needed[value] for i, value in enumerate(self.node.outs) if value in needed}
        if not parts or WHOLE in parts.values():
            return []
        return [
            (link, tuple(sorted({own for i, part in parts.items() for own in part[link.outs[i]]})))
            for link in self._links
            if all(link.outs[i] in part for i, part in parts.items())
        ]

    def _sources(self, value: Value, part: Part) -> list[tuple[int, int]]:
        assert self._picks is not None
        sources = self._picks.sources[self.node.outs.index(value)]
        return [sources[entry] for entry in self._entries(value, part)]

    def _along_links(self, needed: Parts) -> list[Part]:
        """What is needed of each operand, leaving aside the axis of the picks."""
        linked = self._linked(needed)
        return [
            {axis: entries for link, entries in linked if (axis := link.ins[k]) is not None}
            for k in range(len(self.node.ins))
        ]

    def backwards(self, needed: Parts) -> Sequence[Part | None]:
        """What is needed of each operand."""
        node, parts = self.node, self._along_links(needed)
        if self._picks is None:
            pairs = zip(node.ins, parts, strict=True)
            return [part_of(self._shape(value), part) for value, part in pairs]
        read: list[list[int]] = [[] for _ in node.ins]
        for value in filter(needed.__contains__, node.outs):
            for k, entry in self._sources(value, needed[value]):
                read[k].append(entry)
        return list(map(self._with_entries, node.ins, parts, read))

    def forwards(self, changed: Parts) -> dict[Value, Part | None]:
        """The part that changes of each result that depends on `x`."""
        node = self.node
        parts = {k: changed[value] for k, value in enumerate(node.ins) if value in changed}
        linked = [
            (link, [own for k, part in parts.items() for own in part[link.ins[k] or 0]])
            for link in (self._links if parts and WHOLE not in parts.values() else ())
            if all(link.ins[k] in part for k, part in parts.items())
        ]
        results = {}
        for i, value in enumerate(node.outs):
            part = part_of(self._shape(value), {link.outs[i]: own for link, own in linked})
            if self._picks and part is not None:
                moved = {(k, own) for k in parts for own in self._entries(node.ins[k], parts[k])}
                entries = [j for j, source in enumerate(self._picks.sources[i]) if source in moved]
                part = self._with_entries(value, part, entries)
            results[value] = part if parts and value in self.trace.from_x else None
        return results

    def results(self, needed: Parts) -> dict[Value, Part]:
        """The parts that the node gives, if it is handed only what it needs."""
        linked, results = self._linked(needed), dict[Value, Part]()
        for i, value in enumerate(self.node.outs):
            part = {link.outs[i]: entries for link, entries in linked}
            axis = self._axis(value)
            if axis is not None and axis in needed.get(value, WHOLE):
                part[axis] = needed[value][axis]
            if value in needed or self._picks is None:
                results[value] = part
        return results

    def compute(self, results: Parts, held: Parts, frame: Frame) -> Sequence[jax.Array]:
        node, picks, parts = self.node, self._picks, self._along_links(results)

        def operand(k: int) -> jax.Array:
            return narrowed(frame[node.ins[k]], held[node.ins[k]], parts[k])

        if picks is None:
            shape, params = shrunk(self._shape(node.outs[0]), results[node.outs[0]]), node.params
            for link, _ in self._linked(results):
                params = ops.resized(node.name, params, link, shape)
            return node(*map(operand, range(len(node.ins))), params=params)
        sources = {value: self._sources(value, part) for value, part in results.items()}
        arrays, places = {}, dict[tuple[int, int], tuple[int, int]]()
        for k in sorted({k for own in sources.values() for k, _ in own}):
            value = node.ins[k]
            lacks_axis = self._axis(value) is None
            arrays[k] = jnp.expand_dims(operand(k), picks.axis) if lacks_axis else operand(k)
            places |= {(k, own): (k, i) for i, own in enumerate(self._entries(value, held[value]))}
        outs = []
        for value, own in sources.items():
            array = assemble(arrays, [places[source] for source in own], picks.axis)
            outs.append(jnp.squeeze(array, picks.axis) if self._axis(value) is None else array)
        return outs
