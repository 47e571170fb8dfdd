"""Says which values are random choices of the model's own.

A *choice* is any value that comes from random bits through a comparison, a rounding, a clip, a sort
or the like. `spreads` says what can be proved of each.
"""

import math
from collections.abc import Sequence, Set
from typing import TypeVar

import numpy as np

from jaxreg._depth.model.graph import HAND_ON, Node, Program, Value
from jaxreg._depth.model.spreads import Spreads
from jaxreg._depth.model.steps import constant
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

Case = TypeVar("Case")
_SMALL = 2**16  # Entries. A larger table is not read.
_KEEPS_TWO_VALUES = {
    *(HAND_ON, ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.NEGATE, ops.SELECT, ops.SIGN),
    *(ops.KEEPS_NUMBERS | ops.PICKS),
}
_CHOOSES = {*ops.COMPARISONS, *ops.RANKINGS, *ops.ROUNDINGS, ops.AND}


def _makes_features(program: Program, node: Node) -> bool:
    """Whether it does real work, or looks up rows of an embedding. One column may be a mask."""
    is_embedding = node.name == ops.GATHER and math.prod(program.shape(node.ins[0])[1:]) > 1
    return program.does_work(node) or (is_embedding and program.is_inexact(node.ins[0]))


def _made_from(program: Program, value: Value) -> Sequence[Value]:
    """A call, such as of a ReLU with its custom derivative, gives what its body gives."""
    node = program.made_by(value, *ops.CUSTOM, ops.SHARD_MAP)
    return [node.bodies[0].outputs[node.outs.index(value)]] if node else program.sources[value]


class Choices:
    """What is `drawn` from random bits, and which of those values are choices, its `values`.

    The `streams` of residuals are data, even if they were sampled.
    """

    def __init__(self, trace: Trace, streams: Set[Value]) -> None:
        self._trace = trace
        program = self._program = trace.program
        self.bits = {value for value, node in program.maker.items() if node.name in ops.RANDOM}
        self.examples = max((own[0] for own in map(program.shape, trace.x) if own), default=1)
        self.drawn: set[Value] = set(self.bits)
        self.values = {value for value in self.bits if program.made_by(value, ops.POISSON)}
        self._switches: set[Value] = set()  # The choices that are made from yes or no alone.
        self._noisy: set[Value] = set()  # Data with noise, such as logits with Gumbel's.
        self.spread = Spreads(trace, self.bits, self.drawn, self.values, self.examples).of
        found, values = 0, sorted(program.downstream(self.bits) - self.bits - streams)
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
        is_scaled_noise = name in (ops.MUL, ops.DIV) and drawn - self.values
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
        elif ((drawn or noisy) and is_term) or (noisy and is_all_noisy) or is_scaled_noise:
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
        is_one_bit = name == ops.SHIFT_RIGHT and self.spread(value).bounds == (0, 1)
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
        low, high = self.spread(choice).bounds
        return high - low <= 1

    def _is_clipped(self, value: Value) -> bool:
        """Whether it is a smooth gate whose values below zero become 0, and no noisy activation."""
        program, node = self._program, self._program.made_by(value, ops.MAX, ops.CLAMP)
        if node is None or (value in self._trace.from_x and program.size(value) > self.examples):
            return False
        bounds = [self.spread(own).bounds for own in node.ins[:2]]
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
        low, high = self.spread(choice).bounds
        if not program.is_inexact(choice) and high - low <= 1:
            return True
        varying = [own for own in program.sources[choice] if len(set(self.spread(own).bounds)) > 1]
        if len(varying) != 1 or (node and node.name not in _KEEPS_TWO_VALUES):
            return False
        is_sign_of_noise = node is not None and node.name == ops.SIGN
        return (is_sign_of_noise and varying[0] not in self.values) or self.has_two_values(*varying)

    def switched(self, switch: Value, cases: Sequence[Case]) -> Sequence[Case]:
        """The cases that a flag such as `training` may pick. None if it is no single number."""
        (low, high), axes = self.spread(switch)
        return () if axes else cases[max(int(low), 0) : max(int(high), 0) + 1]
