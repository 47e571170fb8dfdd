"""Proves that a backward rule gives no gradient where it is given none.

Under masking, a dropped example's cotangent is zero. A rule that gives it a gradient all the same,
as for an auxiliary loss, would differ on gathered rows. Only operations that are known to keep a
zero count. A loop's carry is taken for zero until some step shows that it is not.
"""

from collections.abc import Collection

from jaxreg._depth.model.bounds import range_of
from jaxreg._depth.model.graph import HAND_ON, Program, Value
from jaxreg._depth.model.paths import source_of
from jaxreg._jax import jaxpr as ops


def zero_values(program: Program, zero_inputs: Collection[Value]) -> set[Value]:
    """Those that are zero if these inputs are."""
    zeros = set(filter(program.is_inexact, range(len(program.types))))
    zeros -= set(program.graph.inputs).difference(zero_inputs)
    count = -1
    while count != len(zeros):
        count = len(zeros)
        for value in sorted(zeros.difference(zero_inputs)):
            if not _is_zero(program, value, zeros):
                zeros.remove(value)
    return zeros


def _is_zero(program: Program, value: Value, zeros: set[Value]) -> bool:
    if (source := source_of(program, value, ops.KEEPS_NUMBERS)) in program.known:
        return range_of(program, source) == (0, 0)
    node, sources = program.maker.get(value), program.sources[value]
    if node is None or node.name in (HAND_ON, ops.SCAN, ops.COND):
        return all(source in zeros for source in sources if program.is_inexact(source))
    if node.name in ops.CALLS:
        return all(body.outputs[node.outs.index(value)] in zeros for body in node.bodies)
    if node.name in ops.PRODUCTS:
        return not zeros.isdisjoint(node.ins)
    if node.name == ops.DIV:
        return node.ins[0] in zeros
    if node.name in (ops.MAX, ops.MIN):  # As where a gradient is clipped.
        others = (source_of(program, own, ops.KEEPS_NUMBERS) for own in set(node.ins) - zeros)
        limits = [range_of(program, own) for own in others]
        is_inside = (high <= 0 if node.name == ops.MAX else low >= 0 for low, high in limits)
        return not zeros.isdisjoint(node.ins) and all(is_inside)
    if node.name == ops.GATHER and ops.fills_with_number(node.params):
        return False
    numbers = list(filter(program.is_inexact, node.ins))
    return node.name in ops.KEEP_ZERO and bool(numbers) and zeros.issuperset(numbers)
