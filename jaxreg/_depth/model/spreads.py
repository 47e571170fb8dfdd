"""Says how far a random value can range, and along which of its axes it may vary.

A mask drops whole examples if it varies along no axis but the batch. Both facts are worked out for
each value behind it, from first to last. Random bits and data may be anything. An operation gets
its `bounds` from those of its operands, and varies along the axes that are linked to theirs.

The one exception is a mask that zeroes the result whatever the other operands hold. Only its own
axes count then, since a scale or a finer mask beside it does not stop it from dropping examples.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Set
from typing import NamedTuple

from jaxreg._depth.model.bounds import Bounds, bounds_of, range_of
from jaxreg._depth.model.graph import HAND_ON, Node, Value
from jaxreg._depth.model.paths import source_of
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

# The entry with which one operand settles the result.
_DECISIVE = {ops.MUL: 0, ops.DIV: 0, ops.AND: 0, ops.MIN: 0, ops.OR: 1, ops.MAX: 1}


class Spread(NamedTuple):
    bounds: Bounds
    axes: frozenset[int]


Known = Mapping[Value, Spread]


class Spreads:
    """It reads what is `drawn` and the `choices` anew at each call, so they may still grow."""

    def __init__(
        self, trace: Trace, bits: Set[Value], drawn: Set[Value], choices: Set[Value], examples: int
    ) -> None:
        self._trace, self._program, self._examples = trace, trace.program, examples
        self._bits, self._drawn, self._choices = bits, drawn, choices

    def of(self, choice: Value) -> Spread:
        program, known = self._program, dict[Value, Spread]()
        stop = self._bits | (self._trace.from_x - self._drawn)
        for value in sorted(program.upstream([choice], stop)):
            node, sources = program.maker.get(value), program.sources[value]
            axes = frozenset(a for a, size in enumerate(program.shape(value)) if size > 1)
            is_opaque = node and node.bodies and not _is_from_one_run(node, value)
            if value in stop or not known.keys() >= set(sources) or is_opaque:
                known[value] = Spread(range_of(program, value), axes)
            elif node is None:
                known[value] = self._of_input(value, axes, known)
            elif node.bodies:
                known[value] = self._of_any_body(node, value, known)
            else:
                bounds = bounds_of(program, node, value, [known[v].bounds for v in sources])
                known[value] = Spread(bounds, axes - self._constant_axes(node, known))
        return known[choice]

    def _of_input(self, value: Value, axes: frozenset[int], known: Known) -> Spread:
        """Of a constant, or of what a body is handed."""
        program = self._program
        if len(program.sources[value]) == 1:
            (given,) = program.sources[value]
            lost = len(program.shape(given)) - len(program.shape(value))
            bounds, axes = known[given].bounds, axes & {axis - lost for axis in known[given].axes}
        else:
            bounds = range_of(program, value)
        return Spread(bounds, axes if bounds[0] < bounds[1] else frozenset())

    def _of_any_body(self, node: Node, value: Value, known: Known) -> Spread:
        results = [body.outputs[node.outs.index(value)] for body in node.bodies]
        cases = [known[result] for result in results]
        ends = [end for case in cases for end in case.bounds]
        # A scan stacks its steps on a new axis, and a shard_map joins its shards on an old one.
        outer, inner = self._program.shape(value), self._program.shape(results[0])
        new = len(outer) - len(inner)
        joined = (axis for axis, size in enumerate((1,) * new + inner) if size != outer[axis])
        axes = frozenset([*joined, *(axis + new for case in cases for axis in case.axes)])
        may_vanish = node.name == ops.COND and self._may_pick_zero(node.ins[0], cases)
        return Spread((min(ends), max(ends)), frozenset() if may_vanish else axes)

    def _may_pick_zero(self, switch: Value, cases: Iterable[Spread]) -> bool:
        return switch in self._choices and any(case.bounds == (0, 0) for case in cases)

    def _constant_axes(self, node: Node, known: Known) -> set[int]:
        rank = len(self._program.shape(node.outs[0]))
        if self._hands_to_parts(node):  # Whatever its layout, it drops whole examples.
            return set(range(rank))
        if len(node.ins) == 1 and (node.name in ops.RELABELS or node.name in (HAND_ON, ops.TILE)):
            return set(range(rank)) - known[node.ins[0]].axes
        if node.name == ops.RESHAPE and ops.keeps_order(node.name, node.params):
            return self._constant_after_reshapes(node, known)
        counted = self._deciding(node, known)
        return self._joins_copies(node, known) | {
            link.outs[0]
            for link in self._program.links(node)
            if not any(
                value in counted and axis in known[value].axes
                for value, axis in zip(node.ins, link.ins, strict=True)
            )
        }

    def _deciding(self, node: Node, known: Known) -> Collection[Value]:
        """The coarsest mask that may settle the result alone. With none, all of the operands."""
        decisive = 0 if self._is_outer_product(node) else _DECISIVE.get(node.name)
        masks, factors = [], node.ins[:1] if node.name == ops.DIV else node.ins
        if node.name == ops.SELECT:
            switch, *factors = node.ins
            if self._may_pick_zero(switch, (known[case] for case in factors)):
                masks, decisive = [switch], 0
        if decisive is None:
            return node.ins
        bounds = {value: known[value].bounds for value in factors if value in self._choices}
        masks += [value for value, (low, high) in bounds.items() if low <= decisive <= high]
        return sorted(masks, key=lambda mask: max(known[mask].axes, default=-1))[:1] or node.ins

    def _is_outer_product(self, node: Node) -> bool:
        if node.name != ops.MATMUL:
            return False
        shape = self._program.shape(node.ins[0])
        return all(shape[axis] == 1 for axis, _ in ops.summed_axes(node.name, node.params))

    def _hands_to_parts(self, node: Node) -> bool:
        """Whether it hands each example's choice to its parts, as `keep[graph_of_node]` does."""
        if node.name != ops.GATHER or node.ins[0] not in self._choices:
            return False
        table, result = map(self._program.size, (node.ins[0], node.outs[0]))
        return node.ins[1] not in self._drawn and table == self._examples < result

    def _joins_copies(self, node: Node, known: Known) -> set[int]:
        """The axis along which it joins copies of one value, if it does."""
        if node.name not in ops.JOINS:
            return set()
        axis = ops.joined_axis(node.name, node.params)
        sources = {source_of(self._program, value, ops.KEEPS_NUMBERS) for value in node.ins}
        varies = node.name != ops.STACK and any(axis in known[value].axes for value in node.ins)
        return {axis} if len(sources) == 1 and not varies else set()

    def _constant_after_reshapes(self, node: Node, known: Known) -> set[int]:
        """The axes whose steps through the flat array never move an index that the value reads."""
        program, source = self._program, node.ins[0]
        while (earlier := program.made_by(source, ops.RESHAPE)) and earlier.ins[0] in known:
            if not ops.keeps_order(earlier.name, earlier.params):
                break
            source = earlier.ins[0]
        before, after = program.shape(source), program.shape(node.outs[0])

        def is_apart(old: int, new: int) -> bool:
            is_inside = math.prod(before[old + 1 :]) % math.prod(after[new:]) == 0
            return is_inside or math.prod(after[new + 1 :]) % math.prod(before[old:]) == 0

        varying = known[source].axes if program.size(source) else ()
        return {new for new in range(len(after)) if all(is_apart(old, new) for old in varying)}


def _is_from_one_run(node: Node, value: Value) -> bool:
    """Whether each part of that result is what one run of a body gives, as a carry may not be."""
    is_stacked = node.name == ops.SCAN and node.outs.index(value) >= node.scan.carried
    return is_stacked or node.name in ops.CALLS
