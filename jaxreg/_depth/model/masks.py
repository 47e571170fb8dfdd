"""Finds the branches that the model already keeps or drops whole, by a random draw of its own.

A gate on such a branch would drop its rows twice. How the draw is made does not matter. A *choice*
is any value that comes from random bits through a comparison, a rounding, a sort or the like. It
drops a branch whole if it scales or selects all that passes from the origin to the sum, and varies
along no axis but the batch. It is harmless only if bounds on its value show that it always keeps,
as those of a DropPath at rate 0 do.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np

from jaxreg._depth.model.graph import HAND_ON, Graph, Node, Program, Value
from jaxreg._depth.model.paths import root
from jaxreg._depth.model.sums import Sum, Sums, find_sums
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops
from jaxreg._jax.marks import read_marks
from jaxreg._jax.tracing import is_traced

Bounds = tuple[float, float]
BatchAxis = Callable[[Value], int | None]  # None where the examples were lost track of.
Case = TypeVar("Case")
_UNBOUNDED: Bounds = -math.inf, math.inf
_PRODUCTS = ops.MUL, ops.MATMUL, ops.CONVOLUTION
_SCALES = ops.MUL, ops.DIV, ops.AND
_CHOOSES = {*ops.COMPARISONS, *ops.RANKINGS, *ops.ROUNDINGS, ops.REMAINDER, ops.AND}


def own_masks(trace: Trace, sums: Sums, batch_axis: BatchAxis) -> dict[Sum, Node]:
    """For each sum whose branch the model drops by itself, the node that does so."""
    draws = _Draws(trace, batch_axis)
    masks: dict[Sum, Node] = {}
    for graph, items in sums.items.items() if draws.choices else ():
        # A mask on a whole layer, as in LayerDrop, drops every branch in it.
        layers = dict(_masked_layers(trace, graph, draws))
        for item in items:
            if isinstance(item, Sum):
                mask = layers.get(item.node) or _mask_in_branch(trace, item, draws)
            else:
                mask = layers.get(item)
            if mask:
                masks |= dict.fromkeys(sums.within(item), mask)
    return masks


def masked_sums(jaxpr: ops.Jaxpr) -> list[str]:
    """The lines of the residual sums whose branches a program computes and then masks."""
    program = Program(jaxpr)
    inputs, everything = program.graph.inputs, frozenset(range(len(program.types)))
    trace = Trace(program, inputs, frozenset(program.downstream(inputs)), everything)
    masked = own_masks(trace, find_sums(trace, ()), lambda _: 0)
    # A weight plus its update has that form too, but by way of the backward pass.
    forward = (found for found in masked if not any("transpose(" in n.path for n in found.path))
    # The engine's own masks are gates already, and `skip_report` has other advice for them.
    lines = (found.line for found in forward if not read_marks(found.line.path))
    return list(dict.fromkeys(line.source for line in lines))


def _mask_in_branch(trace: Trace, found: Sum, draws: "_Draws") -> Node | None:
    if found.node.name in ops.SCATTERS and draws.picks_examples(found.node):
        return found.node
    return _masks_along(trace, found.path, [found.origin], draws).get(found.branch)


def _masks_along(
    trace: Trace, nodes: Sequence[Node], starts: Iterable[Value], draws: "_Draws"
) -> dict[Value, Node]:
    """A value is masked if every way to it is, or if a switch may pick a way that is."""
    reached, masks = set(starts), dict[Value, Node]()
    for node in nodes:
        ways = [value for value in node.ins if value in reached and value not in draws.drawn]
        if not ways:
            continue
        reached.update(node.outs)
        if len(set(ways)) == 1 and draws.drops(node):
            masks |= dict.fromkeys(node.outs, node)
        elif all(value in masks for value in ways):
            masks |= dict.fromkeys(node.outs, masks[ways[0]])
        elif node.name == ops.MUL:
            factors = (masks.get(value) or draws.mask_on_factor(value) for value in node.ins)
            if mask := next(filter(None, factors), None):
                masks[node.outs[0]] = mask
        elif node.name == ops.SELECT and not masks.keys().isdisjoint(ways):
            cases = draws.switched(node.ins[0], node.ins[1:])
            if mask := next(filter(None, map(masks.get, cases)), None):
                masks[node.outs[0]] = mask
        elif node.name == ops.SUB and node.ins[1] in masks:  # As in y - y * is_dropped.
            if node.ins[0] in masks[node.ins[1]].ins:
                masks[node.outs[0]] = masks[node.ins[1]]
        elif node.name in ops.CALLS or draws.maps_examples(node):
            is_cond = node.name == ops.COND
            for body in draws.switched(node.ins[0], node.bodies) if is_cond else node.bodies:
                handed = (v for v in body.inputs if trace.program.sources[v][0] in ways)
                inner = _masks_along(trace, body.nodes, handed, draws)
                pairs = zip(node.outs, body.outputs, strict=True)
                masks |= {out: inner[own] for out, own in pairs if own in inner}
    return masks


def _masked_layers(trace: Trace, graph: Graph, draws: "_Draws") -> Iterator[tuple[Node, Node]]:
    """The nodes of `layer` in `where(keep, layer(h), h)` or `h + keep * (layer(h) - h)`.

    They lie between a value that both alternatives come from, and only one of the two.
    """
    program = trace.program
    for node in graph.nodes:
        is_written = node.name in ops.SCATTERS and draws.picks_examples(node)
        if not (is_written or draws.drops(node)):
            continue
        data = [v for v in node.ins if v in trace.from_x and v not in draws.drawn]
        for value in data:
            others = [] if node.name in _PRODUCTS else [v for v in data if v != value]
            others += (v for v in _added_to(trace, node.outs[0]) if v in trace.from_x)
            for other in others:
                common = program.upstream([other], stop=graph.inputs) & trace.from_x - draws.drawn
                own = program.upstream([value], stop={*common, *graph.inputs})
                layer = program.downstream(own & common, stop=graph.outputs) & own - common
                yield from ((program.maker[v], node) for v in layer if v in program.maker)


def _added_to(trace: Trace, value: Value) -> Iterator[Value]:
    for user in trace.program.users[value]:
        if user.name == ops.ADD:
            yield from (other for other in user.ins if other != value)
        elif user.outs and root(trace, user.outs[0]) == root(trace, value):
            yield from _added_to(trace, user.outs[0])


def _makes_features(program: Program, node: Node) -> bool:
    """Whether it does real work, or looks up rows of an embedding."""
    is_embedding = node.name == ops.GATHER and len(program.shape(node.ins[0])) > 1
    return program.does_work(node) or (is_embedding and program.is_inexact(node.ins[0]))


class _Draws:
    """What is `drawn` from random bits, and which of those values are `choices`."""

    def __init__(self, trace: Trace, batch_axis: BatchAxis) -> None:
        self._trace, self._batch_axis = trace, batch_axis
        program = self._program = trace.program
        self._bits = {value for value, node in program.maker.items() if node.name in ops.RANDOM}
        self.drawn: set[Value] = set(self._bits)
        self.choices: set[Value] = set()
        self._noisy: set[Value] = set()  # Data plus noise, such as logits with Gumbel's.
        for value in sorted(program.downstream(self._bits) - self._bits):
            self._classify(value)

    def _classify(self, value: Value) -> None:
        program, node = self._program, self._program.maker.get(value)
        sources, name = program.sources[value], node.name if node else HAND_ON
        if node and value in self._trace.from_x and _makes_features(program, node):
            return  # The input may be random too, as tokens that are masked at random are.
        drawn, noisy = self.drawn.intersection(sources), self._noisy.intersection(sources)
        read = self._trace.from_x.intersection(sources) - drawn
        data = {own for own in read if program.size(own) > 1 and program.is_inexact(own)}
        is_term, is_all_noisy = name in (ops.ADD, ops.SUB), data <= noisy
        is_picked = name in ops.COMPARISONS or (noisy and not program.is_inexact(value))
        # A straight-through gate is a hard choice plus terms that only carry a gradient.
        is_hard = is_term and is_all_noisy and not self.choices.isdisjoint(drawn)
        if (drawn and not data) or ((drawn or noisy) and is_picked) or is_hard:
            self.drawn.add(value)
            if self._is_choice(value, name):
                self.choices.add(value)
        elif (drawn and is_term) or (noisy and is_all_noisy):
            self._noisy.add(value)

    def _is_choice(self, value: Value, name: str) -> bool:
        program, sources = self._program, self._program.sources[value]
        drawn = [source for source in sources if source in self.drawn]
        is_whole = program.has_dtype(value, np.integer) or program.has_dtype(value, np.bool_)
        is_rounded = is_whole and name != ops.BITCAST and any(map(program.is_inexact, drawn))
        is_chosen = [source in self.choices for source in drawn]
        if name == ops.SELECT and sources[0] in self.choices:  # One fixed case is enough.
            is_chosen = [case in self.choices or case not in self.drawn for case in sources[1:]]
        combine = any if name in (ops.ADD, ops.SUB, ops.MUL, ops.SELECT) else all
        return name in _CHOOSES or is_rounded or combine(is_chosen)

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
        if node.name in ops.SCATTERS:  # As in y.at[some_examples].set(0).
            others = len(self._program.shape(node.outs[0])) - 1
            is_whole = len(self._program.links(node)) == others
            return is_whole and node.ins[2] not in self._trace.from_x and self.picks_examples(node)
        is_product = node.name in _PRODUCTS
        if not (is_product or node.name in (ops.SELECT, ops.COND)):
            return False
        if not node.outs or node.outs[0] in self.drawn:
            return False
        for place, choice in enumerate(node.ins if is_product else node.ins[:1]):
            if choice not in self.choices:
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
            if may_drop and is_whole and math.prod(shape[a] for a in axes) < math.prod(shape):
                return True
        return False

    def _axes_of_examples(self, node: Node) -> set[int]:
        """That of the batch, and those that `vmap` puts before it, for an ensemble's members."""
        axis, mapped = self._batch_axis(node.outs[0]), ops.vmaps_around(node.path)
        return set(range(mapped + 1)) if axis is None else {axis, *range(min(axis, mapped))}

    def maps_examples(self, node: Node) -> bool:
        """Whether it is a `lax.map` over the batch."""
        is_map = node.name == ops.SCAN and bool(node.outs) and not node.scan.carried
        return is_map and not self._batch_axis(node.outs[0])

    def picks_examples(self, scatter: Node) -> bool:
        """Whether it adds to a random subset of the batch, as DINOv2's blocks do."""
        linked = {link.outs[0] for link in self._program.links(scatter)}
        return (
            scatter.ins[1] in self.drawn and (self._batch_axis(scatter.outs[0]) or 0) not in linked
        )

    def _facts(self, choice: Value) -> tuple[Bounds, frozenset[int]]:
        """Its bounds, and the axes along which it may vary. Each value is visited once."""
        program, facts = self._program, dict[Value, _Facts]()
        stop = self._bits | (self._trace.from_x - self.drawn)
        for value in sorted(program.upstream([choice], stop)):
            node, sources = program.maker.get(value), program.sources[value]
            axes = frozenset(a for a, size in enumerate(program.shape(value)) if size > 1)
            if value in stop or not facts.keys() >= set(sources) or (node and node.bodies):
                facts[value] = _Facts(_range_of(program, value), axes)
            elif node is None:  # A constant, or what a scan hands to its body.
                is_handed = len(sources) == 1
                bounds = facts[sources[0]].bounds if is_handed else _range_of(program, value)
                if is_handed:
                    lost = len(program.shape(sources[0])) - len(program.shape(value))
                    axes &= {axis - lost for axis in facts[sources[0]].axes}
                facts[value] = _Facts(bounds, axes)
            else:
                bounds = _bounds(program, node, value, [facts[v].bounds for v in sources])
                facts[value] = _Facts(bounds, axes - self._constant_axes(node, facts))
        return facts[choice].bounds, facts[choice].axes

    def _constant_axes(self, node: Node, facts: dict[Value, "_Facts"]) -> set[int]:
        rank = len(self._program.shape(node.outs[0]))
        if len(node.ins) == 1 and (node.name in ops.RELABELS or node.name in (HAND_ON, ops.TILE)):
            return set(range(rank)) - facts[node.ins[0]].axes
        if node.name == ops.RESHAPE and ops.keeps_order(node.name, node.params):
            return self._constant_after_reshapes(node, facts)
        # A scale for each channel does not stop a mask from dropping whole examples.
        is_scaled = node.name in _SCALES and not self.choices.isdisjoint(node.ins)
        counted = [v in self.choices or not is_scaled for v in node.ins]
        if node.name == ops.SELECT and node.ins[0] in self.choices:
            has_zero = any(facts[case].bounds == (0, 0) for case in node.ins[1:])
            counted = [v in self.choices or not has_zero for v in node.ins]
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


def _range_of(program: Program, value: Value) -> Bounds:
    """Those of a constant's entries, or of all that the dtype can hold."""
    known, is_real = program.known.get(value), program.has_dtype(value, jax.numpy.floating)
    is_whole = program.has_dtype(value, np.integer) or program.has_dtype(value, np.bool_)
    if known is not None and not is_traced(known) and (is_real or is_whole) and program.size(value):
        return np.asarray(known).min().item(), np.asarray(known).max().item()
    if program.has_dtype(value, np.integer):
        limits = jax.numpy.iinfo(program.types[value].dtype)
        return limits.min, limits.max
    return (0, 1) if is_whole else _UNBOUNDED


# Over a box of operands, each of these is least and greatest at a corner.
_MONOTONE: dict[str, Callable[..., float]] = {
    ops.ADD: operator.add,
    ops.SUB: operator.sub,
    ops.MUL: operator.mul,
    ops.DIV: np.divide,
    ops.NEGATE: operator.neg,
    ops.MAX: max,
    ops.MIN: min,
    ops.FLOOR: np.floor,
    ops.SIGN: np.sign,
    ops.LT: operator.lt,
    ops.LE: operator.le,
    ops.GT: operator.gt,
    ops.GE: operator.ge,
    ops.SHIFT_RIGHT: operator.rshift,
}
_OF_BOOLEANS: dict[str, Callable[..., float]] = {ops.AND: min, ops.OR: max, ops.NOT: operator.not_}


def _bounds(program: Program, node: Node, value: Value, operands: list[Bounds]) -> Bounds:
    """Interval arithmetic. What has no rule gets all the range of its dtype."""
    name, widest = node.name, _range_of(program, value)
    dtype, is_boolean = program.types[value].dtype, program.has_dtype(value, np.bool_)
    if not isinstance(dtype, np.dtype) or dtype.kind == "c":
        return widest
    if not operands:
        return (0, max(program.shape(value))) if name == ops.IOTA else widest
    (low, high), rule = operands[0], (_OF_BOOLEANS if is_boolean else {}).get(name)
    rule = rule or _MONOTONE.get(name)
    if name in (ops.CONCATENATE, ops.STACK, ops.SELECT):
        cases = operands if name != ops.SELECT else operands[1:][int(low) : int(high) + 1]
        ends = [end for case in cases for end in case]
    elif name == ops.CONVERT and is_boolean:
        ends = [low != 0 and high != 0 and (low > 0 or high < 0), low != 0 or high != 0]
    elif name in ops.KEEPS_NUMBERS | ops.PICKS or name == HAND_ON:
        ends = [low, high]
    elif name == ops.OR and not is_boolean and len(set(operands[1])) == 1:
        ones = int(operands[1][0])  # JAX makes a uniform number by setting the exponent's bits.
        ends = [low + ones, high + ones] if 0 <= low <= high < ones & -ones else list(widest)
    elif name == ops.BITCAST and program.is_inexact(value):
        source = program.types[node.ins[0]].dtype
        is_positive = source.kind == "u" and high < 2 ** (8 * dtype.itemsize - 1)
        is_plain = is_positive and source.itemsize == dtype.itemsize
        ends = np.array([low, high], source).view(dtype).tolist() if is_plain else list(widest)
    elif rule and not (name == ops.DIV and operands[1][0] <= 0 <= operands[1][1]):
        with np.errstate(all="ignore"):
            ends = [rule(*corner) for corner in itertools.product(*operands)]
    else:
        return widest
    if not ends or not all(widest[0] <= end <= widest[1] for end in ends):  # An overflow, or NaN.
        return widest
    with np.errstate(all="ignore"):
        rounded = np.array([min(ends), max(ends)]).astype(dtype)
    return rounded[0].item(), rounded[1].item()
