"""Finds the sums that update a layer's memory, and so are no residuals though they have that form.

A delta rule writes `memory + k.T @ (v - k @ memory)`. If each layer has a leaf of its own, that
shortcut does not depend on `x`, and only the state needs the sum. If all layers share one array,
the graph cannot tell its entries apart. Each memory then seems to come from `x`, by the writes of
earlier layers, and each update seems needed for the result, by the reads of later ones.

So a sum is taken for an update if its shortcut is picked from such an array and it is put back
there. So is one that reads the array, and that reaches the result only by being written to it.
A leaf of one layer's own is told in the first way too, since a decay from `x` may scale it.
"""

import functools
from collections.abc import Iterable, Sequence

from jaxreg._depth.model.graph import HAND_ON, Node, Value, walk
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

_TAKES_ENTRIES = {HAND_ON, ops.SELECT, *ops.REARRANGES, *ops.UPDATES}


class Memory:
    """One leaf of the state, from its `old` value to its `new` one."""

    def __init__(self, trace: Trace, old: Value, new: Value) -> None:
        self.trace, self.program = trace, trace.program
        self._entries = self._holders([old])
        stored = walk([new], lambda own: self._entries.intersection(self.program.sources[own]))
        self._arrays = {own for own in stored if self.program.size(own) == self.program.size(new)}
        self._is_read_again = any(own in trace.main and own in trace.from_x for own in self._arrays)
        self._old_entries, self._new = self._entries - trace.from_x, new

    def is_updated_by(
        self, node: Node, shortcut: Value, origin: Value, path: Sequence[Node]
    ) -> bool:
        """`path` leads from the origin to the branch of the sum at `node`."""
        is_old = not self._factors(shortcut).isdisjoint(self._old_entries)
        if is_old and self._new in self._holders(node.outs):
            return True
        if not self._is_read_again:
            return False
        is_read = any(not self._entries.isdisjoint(own.ins) for own in path)
        return (is_read and node.outs[0] not in self._needed) or self._is_put_back(node, origin)

    def _is_put_back(self, node: Node, origin: Value) -> bool:
        program, size = self.program, self.program.size(origin)
        if node.name in ops.SCATTERS and program.size(node.ins[-1]) < size:
            return origin in self._arrays
        if self._factors(origin).isdisjoint(self._arrays):
            return False
        holders = self._holders(node.outs) & self._arrays
        return any(program.size(value) > size for value in holders)

    def _factors(self, value: Value) -> set[Value]:
        def earlier(own: Value) -> Iterable[Value]:
            maker = self.program.made_by(own, ops.MUL, ops.SELECT, *ops.KEEPS_NUMBERS, *ops.PICKS)
            return maker.ins if maker else ()

        return walk([value], earlier)

    @functools.cached_property
    def _needed(self) -> set[Value]:
        """What the result needs by some way that does not lead through the array."""
        results = self.trace.main.intersection(self.trace.graph.outputs)
        return self.program.upstream(results, stop=self._arrays)

    def _holders(self, values: Iterable[Value]) -> set[Value]:
        """The values, and all that takes over some of their entries."""
        program = self.program

        def takers(value: Value) -> Iterable[Value]:
            for sink in program.sinks[value]:
                maker = program.maker.get(sink)
                is_carried = maker and maker.name == ops.SCAN and value not in maker.ins
                if maker is None or is_carried or maker.name in _TAKES_ENTRIES:
                    yield sink

        return walk(values, takers)


def memories_of(trace: Trace) -> list[Memory]:
    return [Memory(trace, leaf.old, leaf.new) for leaf in trace.leaves if leaf.old is not None]
