"""Says which nodes may zero or replace whole examples, by a random draw of the model's own.

A *choice* is any value that comes from random bits through a comparison, a rounding, a clip, a sort
or the like. A node drops examples if a choice scales or selects its other operand, and varies along
no axis but the batch. It is harmless only if `bounds` on its value show that it always keeps, as
those of a DropPath at rate 0 do.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from jaxreg._depth.model.bounds import Bounds, bounds_of, range_of
from jaxreg._depth.model.graph import HAND_ON, Node, Program, Value
from jaxreg._depth.model.paths import source_of
from jaxreg._depth.model.steps import constant
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

BatchAxis = Callable[[Value], int | None]  # None where the examples were lost track of.
Case = TypeVar("Case")
_SMALL = 2**16  # Entries. A larger table is not read.
# The entry with which one operand settles the result.
_DECISIVE = {ops.MUL: 0, ops.DIV: 0, ops.AND: 0, ops.MIN: 0, ops.OR: 1, ops.MAX: 1}
_CHOOSES = {*ops.COMPARISONS, *ops.RANKINGS, *ops.ROUNDINGS, ops.AND}


def _makes_features(program: Program, node: Node) -> bool:
    """Whether it does real work, or looks up rows of an embedding."""
    is_embedding = node.name == ops.GATHER and len(program.shape(node.ins[0])) > 1
    return program.does_work(node) or (is_embedding and program.is_inexact(node.ins[0]))


def _made_from(program: Program, value: Value) -> Sequence[Value]:
    """A function with a custom derivative, such as a ReLU, gives what its body gives."""
    node = program.made_by(value, *ops.CUSTOM)
    return [node.bodies[0].outputs[node.outs.index(value)]] if node else program.sources[value]


def _stacked_parts(program: Program, value: Value) -> tuple[int, list[Value]]:
    """The axis along which it is a stack, and its parts. What a scan stacks counts as one part."""
    value = source_of(program, value, ops.RELABELS | ops.CASTS)
    node = program.made_by(value, *ops.JOINS, ops.SCAN)
    if node is None or node.name == ops.SCAN:
        return 0, [value] if node and node.outs.index(value) >= node.scan.carried else []
    axis, parts = ops.joined_axis(node.name, node.params), []
    for part in node.ins:
        if node.name == ops.STACK or program.shape(part)[axis] == 1:
            parts.append(part)
        elif (inner := _stacked_parts(program, part))[0] == axis and inner[1]:
            parts += inner[1]
        else:
            return axis, []
    return axis, parts


class Choices:
    """What is `drawn` from random bits, and which of those values are choices, its `values`."""

    def __init__(self, trace: Trace, batch_axis: BatchAxis) -> None:
        self._trace, self._batch_axis = trace, batch_axis
        program = self._program = trace.program
        self._bits = {value for value, node in program.maker.items() if node.name in ops.RANDOM}
        self._is_batched = any(len(program.shape(value)) > 1 for value in trace.x)
        self._examples = max((own[0] for own in map(program.shape, trace.x) if own), default=1)
        self.drawn: set[Value] = set(self._bits)
        self.values = {value for value in self._bits if program.made_by(value, ops.POISSON)}
        self._switches: set[Value] = set()  # The choices that are made from yes or no alone.
        self._noisy: set[Value] = set()  # Data plus noise, such as logits with Gumbel's.
        found, values = 0, sorted(program.downstream(self._bits) - self._bits)
        while found < len(self.drawn):  # A step of a scan may read what the last one drew.
            found = len(self.drawn)
            for value in values:
                self._classify(value)

    def _classify(self, value: Value) -> None:
        program, node = self._program, self._program.maker.get(value)
        sources, name = _made_from(program, value), node.name if node else HAND_ON
        if node and value in self._trace.from_x and _makes_features(program, node):
            return  # The input may be random too, as tokens that are masked at random are.
        drawn, noisy = self.drawn.intersection(sources), self._noisy.intersection(sources)
        read = self._trace.from_x.intersection(sources) - drawn
        data = {own for own in read if program.size(own) > 1 and program.is_inexact(own)}
        is_term, is_all_noisy = name in (ops.ADD, ops.SUB), data <= noisy
        is_rounded = name in ops.ROUNDS or not program.is_inexact(value)
        is_picked = name in ops.COMPARISONS or (noisy and (is_rounded or self._is_clipped(value)))
        is_scaled = name == ops.DIV and sources[0] in self.values  # By a rate that `x` sets.
        # A straight-through gate is a hard choice plus terms that only carry a gradient.
        hard = self.values.intersection(drawn) if is_term else set()
        # One that is drawn at a rate from `x` has that rate among its terms.
        sizes = [program.size(own) for own in hard & self._trace.from_x]
        is_hard = hard and (is_all_noisy or program.size(value) in sizes)
        if (drawn and not data) or ((drawn or noisy) and is_picked) or is_hard or is_scaled:
            self.drawn.add(value)
            if self._is_choice(value, name):
                self.values.add(value)
                if self._is_switch(value):
                    self._switches.add(value)
        elif (drawn and is_term) or (noisy and is_all_noisy):
            self._noisy.add(value)

    def _is_choice(self, value: Value, name: str) -> bool:
        program, sources = self._program, _made_from(self._program, value)
        if name in ops.CURVES:
            return not self._switches.isdisjoint(sources)
        if name in ops.LOOKUPS and not self._may_hold_masks(sources[0]):
            return False
        drawn = [source for source in sources if source in self.drawn]
        is_whole = program.has_dtype(value, np.integer) or program.has_dtype(value, np.bool_)
        is_counted = name == ops.WHILE or any(map(program.is_inexact, drawn))
        is_rounded = is_whole and name != ops.BITCAST and is_counted
        is_chosen = [source in self.values for source in drawn]
        if name == ops.SELECT and sources[0] in self.values:  # One fixed case is enough.
            is_chosen = [case in self.values or case not in self.drawn for case in sources[1:]]
        combine = any if name in (ops.ADD, ops.SUB, ops.MUL, ops.SELECT) else all
        is_one_bit = name == ops.SHIFT_RIGHT and self._facts(value)[0] == (0, 1)
        is_digit = is_one_bit or (name == ops.REMAINDER and is_whole)
        is_cut = name in _CHOOSES or is_rounded or is_digit or self._is_clipped(value)
        return is_cut or combine(is_chosen)

    def _is_switch(self, choice: Value) -> bool:
        program, node = self._program, self._program.maker.get(choice)
        chosen = self.values.intersection(_made_from(program, choice))
        if program.has_dtype(choice, np.bool_) or (chosen and chosen <= self._switches):
            return True
        if node is None or node.name not in (*ops.ROUNDINGS, ops.REMAINDER):
            return False
        low, high = self._facts(choice)[0]
        return high - low <= 1

    def _is_clipped(self, value: Value) -> bool:
        """Whether it is a smooth gate for each example, all of whose values below zero become 0."""
        program, node = self._program, self._program.made_by(value, ops.MAX, ops.CLAMP)
        if node is None or program.size(value) > self._examples:
            return False
        bounds = [self._facts(own)[0] for own in node.ins[:2]]
        return (0, 0) in bounds and min(bounds)[0] < 0

    def _may_hold_masks(self, table: Value) -> bool:
        """Real numbers with no zero, or all different, are a schedule such as of noise levels."""
        if table in self.values or not self._program.is_inexact(table):
            return True
        entries = constant(self._program, table) if self._program.size(table) <= _SMALL else None
        if entries is None:
            return self._program.size(table) <= 2
        return not entries.all() and (entries.size <= 2 or len(np.unique(entries)) < entries.size)

    def switched(self, switch: Value, cases: Sequence[Case]) -> Sequence[Case]:
        """The cases that a flag such as `training` may pick. None if it is no single number."""
        (low, high), axes = self._facts(switch)
        return () if axes else cases[max(int(low), 0) : max(int(high), 0) + 1]

    def mask_on_factor(self, value: Value, depth: int = 8) -> Node | None:
        """The node that drops a factor of the branch, as in `keep * scale(condition) * f(h)`."""
        node = self._program.made_by(value, ops.MUL, ops.DIV, ops.SELECT, *ops.KEEPS_NUMBERS)
        if node is None or not depth or self.drops(node):
            return node if depth else None
        factors = {ops.MUL: node.ins, ops.SELECT: []}.get(node.name, node.ins[:1])
        return next(filter(None, (self.mask_on_factor(v, depth - 1) for v in factors)), None)

    def drops(self, node: Node) -> bool:
        """Whether the node may zero or replace whole examples of its other operand."""
        if node.name in ops.UPDATES:  # As in y.at[some_examples].set(0).
            others = len(self._program.shape(node.outs[0])) - 1
            is_whole = len(self._program.links(node)) == others
            base, _, rows = ops.update_operands(node.name, node.ins)
            # Or as in zeros.at[some_examples].set(y).
            is_some = self._program.size(rows) < self._program.size(base)
            is_fixed = rows not in self._trace.from_x or (
                is_some and base not in self._trace.from_x
            )
            return is_whole and is_fixed and self.picks_examples(node)
        if not self._trace.from_x.issuperset(self.picks_among(node)):
            return True  # As in stack([zeros, y])[index].
        is_product = node.name in ops.PRODUCTS
        if not (is_product or node.name in (ops.SELECT, ops.COND)):
            return False
        if not node.outs or node.outs[0] in self.drawn:
            return False
        fixed = [case for case in node.ins[1:] if case not in self._trace.from_x]
        if node.name == ops.SELECT and any(self._facts(case)[0] != (0, 0) for case in fixed):
            return False  # It puts in a null embedding, or masks attention scores.
        if node.name == ops.COND and all(
            self._program.flops(filter(self._trace.reads_x, arm.nodes)) for arm in node.bodies
        ):
            return False  # It picks one of several branches, and drops none.
        for place, choice in enumerate(node.ins if is_product else node.ins[:1]):
            if choice not in self.values:
                continue
            (low, high), own = self._facts(choice)
            axes = {link.outs[0] for link in self._program.links(node) if link.ins[place] in own}
            if is_product and len(axes) < len(own):
                continue  # It varies along an axis that is summed over.
            if is_product:
                is_sign = (low, high) == (-1, 1)
                may_drop = low <= 0 <= high and not is_sign
            else:
                may_drop = low != high
            shape = self._program.shape(node.outs[0])
            is_whole = axes <= self._axes_of_examples(node)
            # If `x` is one vector, a mask with as many entries is dropout.
            is_larger = self._is_batched or math.prod(shape[a] for a in axes) < math.prod(shape)
            if may_drop and is_whole and is_larger:
                return True
        return False

    def _axes_of_examples(self, node: Node) -> set[int]:
        """That of the batch, and those that `vmap` puts before it, for an ensemble's members."""
        axis, mapped = self._batch_axis(node.outs[0]), ops.vmaps_around(node.path)
        return set(range(mapped + 1)) if axis is None else {axis, *range(min(axis, mapped))}

    def is_map_of_masks(self, node: Node) -> bool:
        """Whether it is a `lax.map` over the batch, or one over chunks that share their masks."""
        if node.name != ops.SCAN or not node.outs or node.scan.carried:
            return False
        slices = node.scan.operands(node.bodies[0].inputs)[2]
        varying = self._program.downstream(set(slices) - self._trace.from_x, stop=node.outs)
        is_shared = self._bits.isdisjoint(varying) and self.drawn.isdisjoint(slices)
        return is_shared or not self._batch_axis(node.outs[0])

    def picks_examples(self, update: Node) -> bool:
        """Whether it writes to a random subset of the batch, as DINOv2's blocks do."""
        base, indices, _ = ops.update_operands(update.name, update.ins)
        linked = {link.outs[0] for link in self._program.links(update)}
        is_random = not self.drawn.isdisjoint(indices) or self.is_shuffled(base)
        return is_random and (self._batch_axis(update.outs[0]) or 0) not in linked

    def is_shuffled(self, value: Value) -> bool:
        """Whether it holds some or all of the examples, in a random order."""
        program = self._program
        while node := program.made_by(value, *ops.KEEPS_NUMBERS, *ops.PICKS):
            value = node.ins[0]
            is_lookup = node.name in ops.LOOKUPS and value in self._trace.from_x
            if is_lookup and self._chosen_axes(node, 0) == {self._batch_axis(value) or 0}:
                return True
        return False

    def picks_layers(self, node: Node) -> bool:
        """Whether it looks up some parts of a stack of weights at random, and not all of them."""
        if node.name not in ops.LOOKUPS or node.outs[0] in self._trace.from_x:
            return False
        program, stack = self._program, node.ins[0]
        is_sliced = stack not in program.maker and any(
            program.shape(whole) != program.shape(stack) for whole in program.sources[stack]
        )
        is_some = len(program.shape(stack)) > 2 and program.size(node.outs[0]) < program.size(stack)
        return is_some and not is_sliced and self._chosen_axes(node, 0) == {0}

    def picks_among(self, node: Node) -> list[Value]:
        """The parts of a stack, if a choice picks one of them for each example or for all."""
        if node.name not in (*ops.LOOKUPS, *ops.PRODUCTS) or self.values.isdisjoint(node.ins):
            return []
        for place, stack in enumerate(node.ins):
            axis, parts = _stacked_parts(self._program, stack)
            if len(parts) and stack in self._trace.from_x - self.drawn:
                chosen = self._chosen_axes(node, place)
                if chosen - {self._batch_axis(stack)} == {axis}:
                    return parts
        return []

    def _chosen_axes(self, node: Node, place: int) -> set[int]:
        """The axes of that operand along which the node looks up a choice, or meets its changes."""
        program, chosen = self._program, set[int | None]()
        links = [link.ins for link in program.links(node)]
        for i, choice in enumerate(node.ins):
            if i != place and choice in self.values:
                pairs = (*links, *ops.summed_axes(node.name, node.params))
                chosen |= {own[place] for own in pairs if own[i] in self._facts(choice)[1]}
                if node.name in ops.LOOKUPS:
                    rank = len(program.shape(node.ins[place]))
                    chosen |= set(range(rank)) - {own[place] for own in links}
        return {axis for axis in chosen if axis is not None}

    def _facts(self, choice: Value) -> tuple[Bounds, frozenset[int]]:
        """Its bounds, and the axes along which it may vary. Each value is visited once."""
        program, facts = self._program, dict[Value, _Facts]()
        stop = self._bits | (self._trace.from_x - self.drawn)
        for value in sorted(program.upstream([choice], stop)):
            node, sources = program.maker.get(value), program.sources[value]
            axes = frozenset(a for a, size in enumerate(program.shape(value)) if size > 1)
            if value in stop or not facts.keys() >= set(sources) or (node and node.bodies):
                facts[value] = _Facts(range_of(program, value), axes)
            elif node is None:  # A constant, or what a scan hands to its body.
                is_handed = len(sources) == 1
                bounds = facts[sources[0]].bounds if is_handed else range_of(program, value)
                if is_handed:
                    lost = len(program.shape(sources[0])) - len(program.shape(value))
                    axes &= {axis - lost for axis in facts[sources[0]].axes}
                facts[value] = _Facts(bounds, axes)
            else:
                bounds = bounds_of(program, node, value, [facts[v].bounds for v in sources])
                facts[value] = _Facts(bounds, axes - self._constant_axes(node, facts))
        return facts[choice].bounds, facts[choice].axes

    def _constant_axes(self, node: Node, facts: dict[Value, "_Facts"]) -> set[int]:
        rank = len(self._program.shape(node.outs[0]))
        if len(node.ins) == 1 and (node.name in ops.RELABELS or node.name in (HAND_ON, ops.TILE)):
            return set(range(rank)) - facts[node.ins[0]].axes
        if node.name == ops.RESHAPE and ops.keeps_order(node.name, node.params):
            return self._constant_after_reshapes(node, facts)
        # A scale or a finer mask beside it does not stop a mask from dropping whole examples.
        counted, decisive = [True] * len(node.ins), _DECISIVE.get(node.name)
        if node.name == ops.MATMUL:  # An outer product is a plain one.
            summed = ops.summed_axes(node.name, node.params)
            is_outer = all(self._program.shape(node.ins[0])[axis] == 1 for axis, _ in summed)
            decisive = 0 if is_outer else None
        factors = node.ins[:1] if node.name == ops.DIV else node.ins
        bounds = {v: facts[v].bounds for v in factors if v in self.values and decisive is not None}
        if masks := [v for v, (low, high) in bounds.items() if low <= (decisive or 0) <= high]:
            coarsest = min(masks, key=lambda mask: max(facts[mask].axes, default=-1))
            counted = [value == coarsest for value in node.ins]
        if node.name == ops.SELECT and node.ins[0] in self.values:
            has_zero = any(facts[case].bounds == (0, 0) for case in node.ins[1:])
            counted = [v in self.values or not has_zero for v in node.ins]
        return {
            link.outs[0]
            for link in self._program.links(node)
            if not any(
                counts and axis in facts[value].axes
                for value, axis, counts in zip(node.ins, link.ins, counted, strict=True)
            )
        }

    def _constant_after_reshapes(self, node: Node, facts: dict[Value, "_Facts"]) -> set[int]:
        """The axes whose steps through the flat array never move an index that the value reads."""
        program, source = self._program, node.ins[0]
        while (earlier := program.made_by(source, ops.RESHAPE)) and earlier.ins[0] in facts:
            if not ops.keeps_order(earlier.name, earlier.params):
                break
            source = earlier.ins[0]
        before, after = program.shape(source), program.shape(node.outs[0])

        def is_apart(old: int, new: int) -> bool:
            is_inside = math.prod(before[old + 1 :]) % math.prod(after[new:]) == 0
            return is_inside or math.prod(after[new + 1 :]) % math.prod(before[old:]) == 0

        varying = facts[source].axes if program.size(source) else ()
        return {new for new in range(len(after)) if all(is_apart(old, new) for old in varying)}


@dataclasses.dataclass(frozen=True)
class _Facts:
    bounds: Bounds
    axes: frozenset[int]
