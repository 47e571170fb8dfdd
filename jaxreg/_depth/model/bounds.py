"""Bounds on the entries of a value, by interval arithmetic. They are never too narrow.

A complex value has finite bounds only if it is known to be real.
"""

import itertools
import math
import operator
from collections.abc import Callable

import jax
import numpy as np

from jaxreg._depth.model.graph import HAND_ON, Node, Program, Value
from jaxreg._jax import jaxpr as ops
from jaxreg._jax.tracing import is_traced

Bounds = tuple[float, float]
_UNBOUNDED: Bounds = -math.inf, math.inf


def range_of(program: Program, value: Value) -> Bounds:
    """Those of a constant's entries, or of all that the dtype can hold."""
    known = program.known.get(value)
    is_whole = program.has_dtype(value, np.integer) or program.has_dtype(value, np.bool_)
    is_number = is_whole or program.is_inexact(value)
    if known is not None and not is_traced(known) and is_number and program.size(value):
        entries = np.asarray(known)
        if not entries.imag.any():
            return entries.real.min().item(), entries.real.max().item()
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
    ops.SQRT: np.sqrt,
    ops.EXP: np.exp,
    ops.LOG: np.log,
    ops.LOGISTIC: lambda logit: 1 / (1 + np.exp(-logit)),
    ops.CLAMP: lambda low, entry, high: min(max(entry, low), high),
    ops.LT: operator.lt,
    ops.LE: operator.le,
    ops.GT: operator.gt,
    ops.GE: operator.ge,
    ops.SHIFT_RIGHT: operator.rshift,
}
_OF_BOOLEANS: dict[str, Callable[..., float]] = {ops.AND: min, ops.OR: max, ops.NOT: operator.not_}


def bounds_of(program: Program, node: Node, value: Value, operands: list[Bounds]) -> Bounds:
    """From those of its operands. What has no rule gets all the range of its dtype."""
    name, widest = node.name, range_of(program, value)
    dtype, is_boolean = program.types[value].dtype, program.has_dtype(value, np.bool_)
    if not isinstance(dtype, np.dtype) or (dtype.kind == "c" and _UNBOUNDED in operands):
        return widest
    if not operands:
        return (0, max(program.shape(value))) if name == ops.IOTA else widest
    (low, high), rule = operands[0], (_OF_BOOLEANS if is_boolean else {}).get(name)
    rule = rule or _MONOTONE.get(name)
    if name in (*ops.JOINS, ops.SELECT):
        cases = operands if name != ops.SELECT else operands[1:][int(low) : int(high) + 1]
        ends = [end for case in cases for end in case]
    elif name == ops.CONVERT and is_boolean:
        ends = [low != 0 and high != 0 and (low > 0 or high < 0), low != 0 or high != 0]
    elif name in ops.KEEPS_NUMBERS | ops.PICKS or name == HAND_ON:
        ends = [low, high]
    elif name in (ops.EQ, ops.NE):
        other = operands[1]
        may_be_equal, must_be = (
            low <= other[1] and other[0] <= high,
            low == high == min(other) == max(other),
        )
        ends = [own == (name == ops.EQ) for own in (may_be_equal, must_be)]
    elif name == ops.OR and not is_boolean and len(set(operands[1])) == 1:
        ones = int(operands[1][0])  # JAX makes a uniform number by setting the exponent's bits.
        ends = [low + ones, high + ones] if 0 <= low <= high < ones & -ones else list(widest)
    elif name == ops.REMAINDER and low >= 0 and operands[1][0] > 0 and dtype.kind in "iu":
        ends = [0, operands[1][1] - 1]
    elif name in ops.FINDS_PLACE:
        ends = [0, max(program.shape(node.ins[0])) - 1]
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
        rounded = np.array([min(ends), max(ends)]).astype(dtype).real
    return rounded[0].item(), rounded[1].item()
