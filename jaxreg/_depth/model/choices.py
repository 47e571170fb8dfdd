"""Says which values are random choices of the model's own, and what can be proved of each.

A *choice* is any value that comes from random bits through a comparison, a rounding, a clip, a sort
or the like. Its facts are `bounds` on its value, and the axes along which it may vary.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from jaxreg._depth.model.bounds import Bounds, bounds_of, range_of
from jaxreg._depth.model.graph import HAND_ON, Node, Program, Value
from jaxreg._depth.model.paths import source_of
from jaxreg._depth.model.steps import constant
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

Case = TypeVar("Case")
_SMALL = 2**16  # Entries. A larger table is not read.
# The entry with which one operand settles the result.
_DECISIVE = {ops.MUL: 0, ops.DIV: 0, ops.AND: 0, ops.MIN: 0, ops.OR: 1, ops.MAX: 1}
_KEEPS_TWO_VALUES = {
    *(HAND_ON, ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.NEGATE, ops.SELECT, ops.SIGN),
    *(ops.KEEPS_NUMBERS | ops.PICKS),
}
_CHOOSES = {*ops.COMPARISONS, *ops.RANKINGS, *ops.ROUNDINGS, ops.AND}


def _makes_features(program: Program, node: Node) -> bool:
    """Whether it does real work, or looks up rows of an embedding. One column may be a mask."""
    is_embedding = node.name == ops.GATHER and math.prod(program.shape(node.ins[0])[1:]) > 1
    return program.does_work(node) or (is_embedding and program.is_inexact(node.ins[0]))


def _is_from_one_run(node: Node, value: Value) -> bool:
    """Whether each part of that result is what one run of a body gives, as a carry may not be."""
    is_stacked = node.name == ops.SCAN and node.outs.index(value) >= node.scan.carried
    return is_stacked or node.name in ops.CALLS


def _made_from(program: Program, value: Value) -> Sequence[Value]:
    """A function with a custom derivative, such as a ReLU, gives what its body gives."""
    node = program.made_by(value, *ops.CUSTOM)
    return [node.bodies[0].outputs[node.outs.index(value)]] if node else program.sources[value]


class Choices:
    """What is `drawn` from random bits, and which of those values are choices, its `values`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        program = self._program = trace.program
        self.bits = {value for value, node in program.maker.items() if node.name in ops.RANDOM}
        self.examples = max((own[0] for own in map(program.shape, trace.x) if own), default=1)
        self.drawn: set[Value] = set(self.bits)
        self.values = {value for value in self.bits if program.made_by(value, ops.POISSON)}
        self._switches: set[Value] = set()  # The choices that are made from yes or no alone.
        self._noisy: set[Value] = set()  # Data plus noise, such as logits with Gumbel's.
        found, values = 0, sorted(program.downstream(self.bits) - self.bits)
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
        is_one_bit = name == ops.SHIFT_RIGHT and self.facts(value)[0] == (0, 1)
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
        low, high = self.facts(choice)[0]
        return high - low <= 1

    def _is_clipped(self, value: Value) -> bool:
        """Whether it is a smooth gate whose values below zero become 0, and no noisy activation."""
        program, node = self._program, self._program.made_by(value, ops.MAX, ops.CLAMP)
        if node is None or (value in self._trace.from_x and program.size(value) > self.examples):
            return False
        bounds = [self.facts(own)[0] for own in node.ins[:2]]
        return (0, 0) in bounds and min(bounds)[0] < 0

    def _may_hold_masks(self, table: Value) -> bool:
        """Real numbers with no zero, or all different, are a schedule such as of noise levels."""
        if table in self.values or not self._program.is_inexact(table):
            return True
        entries = constant(self._program, table) if self._program.size(table) <= _SMALL else None
        if entries is None:
            return self._program.size(table) <= 2
        return not entries.all() and (entries.size <= 2 or len(np.unique(entries)) < entries.size)

    def has_two_values(self, choice: Value) -> bool:
        """Whether it is always at one of its bounds, as a random sign is."""
        program, node = self._program, self._program.maker.get(choice)
        low, high = self.facts(choice)[0]
        if not program.is_inexact(choice) and high - low <= 1:
            return True
        varying = [own for own in program.sources[choice] if len(set(self.facts(own)[0])) > 1]
        if len(varying) != 1 or (node and node.name not in _KEEPS_TWO_VALUES):
            return False
        is_sign_of_noise = node is not None and node.name == ops.SIGN
        return (is_sign_of_noise and varying[0] not in self.values) or self.has_two_values(*varying)

    def switched(self, switch: Value, cases: Sequence[Case]) -> Sequence[Case]:
        """The cases that a flag such as `training` may pick. None if it is no single number."""
        (low, high), axes = self.facts(switch)
        return () if axes else cases[max(int(low), 0) : max(int(high), 0) + 1]

    def facts(self, choice: Value) -> tuple[Bounds, frozenset[int]]:
        """Its bounds, and the axes along which it may vary. Each value is visited once."""
        program, facts = self._program, dict[Value, _Facts]()
        stop = self.bits | (self._trace.from_x - self.drawn)
        for value in sorted(program.upstream([choice], stop)):
            node, sources = program.maker.get(value), program.sources[value]
            axes = frozenset(a for a, size in enumerate(program.shape(value)) if size > 1)
            is_opaque = node and node.bodies and not _is_from_one_run(node, value)
            if value in stop or not facts.keys() >= set(sources) or is_opaque:
                facts[value] = _Facts(range_of(program, value), axes)
            elif node and node.bodies:
                facts[value] = self._of_any_body(node, value, facts)
            elif node is None:  # A constant, or what a scan hands to its body.
                is_handed = len(sources) == 1
                bounds = facts[sources[0]].bounds if is_handed else range_of(program, value)
                if is_handed:
                    lost = len(program.shape(sources[0])) - len(program.shape(value))
                    axes &= {axis - lost for axis in facts[sources[0]].axes}
                facts[value] = _Facts(bounds, axes if bounds[0] < bounds[1] else frozenset())
            else:
                bounds = bounds_of(program, node, value, [facts[v].bounds for v in sources])
                facts[value] = _Facts(bounds, axes - self._constant_axes(node, facts))
        return facts[choice].bounds, facts[choice].axes

    def _of_any_body(self, node: Node, value: Value, facts: dict[Value, "_Facts"]) -> "_Facts":
        results = [body.outputs[node.outs.index(value)] for body in node.bodies]
        cases = [facts[result] for result in results]
        ends = [end for case in cases for end in case.bounds]
        # A scan stacks its steps on a new axis, and a shard_map joins its shards on an old one.
        outer, inner = self._program.shape(value), self._program.shape(results[0])
        new = len(outer) - len(inner)
        joined = (axis for axis, size in enumerate((1,) * new + inner) if size != outer[axis])
        axes = frozenset([*joined, *(axis + new for case in cases for axis in case.axes)])
        is_drawn = node.name == ops.COND and node.ins[0] in self.values
        may_vanish = is_drawn and any(case.bounds == (0, 0) for case in cases)
        return _Facts((min(ends), max(ends)), frozenset() if may_vanish else axes)

    def _spreads_examples(self, node: Node) -> bool:
        """Whether it hands each example's choice to its parts, as `keep[graph_of_node]` does."""
        if node.name != ops.GATHER or node.ins[0] not in self.values or node.ins[1] in self.drawn:
            return False
        return self._program.size(node.ins[0]) == self.examples < self._program.size(node.outs[0])

    def _repeats_one_value(self, node: Node, facts: dict[Value, "_Facts"]) -> set[int]:
        """The axis along which it joins copies of one value, if it does."""
        if node.name not in ops.JOINS:
            return set()
        axis = ops.joined_axis(node.name, node.params)
        sources = {source_of(self._program, value, ops.KEEPS_NUMBERS) for value in node.ins}
        varies = node.name != ops.STACK and any(axis in facts[value].axes for value in node.ins)
        return {axis} if len(sources) == 1 and not varies else set()

    def _constant_axes(self, node: Node, facts: dict[Value, "_Facts"]) -> set[int]:
        rank = len(self._program.shape(node.outs[0]))
        if self._spreads_examples(node):  # Whatever its layout, it drops whole examples.
            return set(range(rank))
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
        return self._repeats_one_value(node, facts) | {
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
