"""Follows a leaf of the state from its old value through the layers that write to it.

A *version* is the old leaf, or a move or a slice of it, with some layers' additions or updates.
Each layer goes on from the version that it is handed. So a gate may replace a version although
others read it: they then read the state as the kept layers have left it.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

from jaxreg._depth.model.graph import HAND_ON, Graph, Node, Program, Value, walk
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops


class Versions:
    """Those of some `olds`, in every graph."""

    def __init__(self, trace: Trace, olds: Iterable[Value]) -> None:
        self.trace, self.program = trace, trace.program
        self.values = walk(olds, self._next_versions)

    def _next_versions(self, value: Value) -> Iterator[Value]:
        for user in self.program.users[value]:
            yield from _goes_on_as(self.program, user, value)

    def __contains__(self, value: Value) -> bool:
        return value in self.values

    def base_of(self, node: Node) -> Value | None:
        """The version that the node adds to or updates."""
        operands = node.ins if node.name == ops.ADD else node.ins[: node.name in ops.UPDATES]
        alike = (v for v in operands if self.program.shape(v) == self.program.shape(node.outs[0]))
        return next((value for value in alike if value in self), None)

    def unwrapped(self, value: Value) -> Value:
        """The version of which it is only a copy, or itself."""
        while (earlier := self._copied(value)) is not None:
            value = earlier
        return value

    def _copied(self, value: Value) -> Value | None:
        """JAX converts a weakly typed array to its own dtype, before and after each update."""
        node, types = self.program.made_by(value, HAND_ON, ops.CONVERT), self.program.types
        if node is None or value not in self or node.ins[0] in self.trace.main:
            return None
        return node.ins[0] if types[node.ins[0]].dtype == types[value].dtype else None

    def up_to(self, version: Value) -> set[Value]:
        """It, and the versions that it was made from by additions, updates and copies."""

        def before(value: Value) -> list[Value]:
            node = self.program.maker.get(value)
            earlier = {self._copied(value), self.base_of(node) if node else None}
            return [own for own in earlier if own is not None and own not in self.trace.main]

        return walk([version], before)

    def may_replace(self, value: Value) -> bool:
        """Whether a gate may put an old value in its place."""
        is_own = len(self.program.users[value]) == 1
        return value not in self.trace.main and (is_own or value in self)

    def are_read_by(self, value: Value) -> bool:
        return not self.values.isdisjoint(ingredients(self.trace, [value]))

    def has_data(self, values: Sequence[Value]) -> bool:
        """Whether they bring something from `x`, other than the leaf that a step is handed."""
        data = ingredients(self.trace, values) & self.trace.from_x
        return any(value in self.program.maker or value not in self for value in data)

    def writes_before(
        self, graph: Graph, new: Value, own: Collection[Value], origins: set[Value]
    ) -> Iterator[Value]:
        """What earlier layers have made of the old entries in `new`, by any operations.

        Old entries pass through such a value with no work on them. It also holds results of the
        model, but none that come from the `own` origins. `origins` are those of all the layers.
        """
        trace, size = self.trace, self.program.size(new)
        ends = {*own, *graph.inputs}
        for value in self._entries_behind(new, size, ends) & trace.from_x - ends:
            if not self.values.isdisjoint(self._entries_behind(value, size, ends)):
                behind = self.program.upstream([value], stop=graph.inputs) & trace.from_x
                if behind.isdisjoint(own) and not behind.isdisjoint(origins | trace.worked):
                    yield value

    def _entries_behind(self, value: Value, size: int, ends: Collection[Value]) -> set[Value]:
        """What the value is made from with no work, and through nothing smaller than `size`."""

        def earlier(own: Value) -> list[Value]:
            if own in ends or own in self.trace.worked:
                return []
            return [v for v in self.program.sources[own] if self.program.size(v) >= size]

        return walk([value], earlier)


def ingredients(trace: Trace, values: Iterable[Value], stop: Collection[Value] = ()) -> set[Value]:
    """Where the ways back from the values end: at an input, or at what the result needs."""
    maker = trace.program.maker

    def is_end(value: Value) -> bool:
        return value not in maker or value in stop or trace.is_main(maker[value])

    return set(
        filter(is_end, walk(values, lambda value: () if is_end(value) else maker[value].ins))
    )


def _goes_on_as(program: Program, node: Node, value: Value) -> Sequence[Value]:
    place = node.ins.index(value)
    if node.name == ops.SCAN:
        is_carry = 0 <= place - node.scan.shared < node.scan.carried
        after = [node.outs[place - node.scan.shared]] if is_carry else []
        return [node.bodies[0].inputs[place], *after]
    if node.name == ops.ADD:
        return node.outs if program.shape(value) == program.shape(node.outs[0]) else []
    if node.name in ops.UPDATES or node.name in ops.PICKS:
        return [] if place else node.outs
    return [out for out in node.outs if program.holder(out) == value]
