"""Writes the instructions that cpp/loop.h runs, in one pass over arrays of rows and columns."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import add_jaxvals_p

from jaxreg._cpu import library
from jaxreg._jax.flat import Step


class Op(enum.IntEnum):
    """In the order of cpp/kernels.h. A Boolean is the float 0 or 1."""

    ADD = 0
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    MAXIMUM = enum.auto()
    NEGATE = enum.auto()
    SQRT = enum.auto()
    EXP = enum.auto()
    TANH = enum.auto()
    EQUAL = enum.auto()
    LESS = enum.auto()
    AT_MOST = enum.auto()
    SELECT = enum.auto()  # c if a else b
    SPREAD = enum.auto()  # Repeats each row's number along the row.
    ROW_SUM = enum.auto()
    ROW_MAX = enum.auto()


class Kind(enum.IntEnum):
    """What a slot holds, in the order of cpp/kernels.h."""

    FULL = 0
    PER_ROW = enum.auto()
    PER_COLUMN = enum.auto()
    SCALAR = enum.auto()
    COLUMN_SUM = enum.auto()
    REGISTER = enum.auto()


@dataclasses.dataclass(eq=False)
class Slot:
    """An operand, or what an instruction computes."""

    kind: Kind


@dataclasses.dataclass(frozen=True)
class _Instruction:
    op: Op
    to: Slot
    operands: Sequence[Slot]


# emit(operation, *operands) -> its result
Emit = Callable[..., Slot]


def _power(emit: Emit, x: Slot, y: int) -> Slot:
    result = x
    for _ in range(abs(y) - 1):
        result = emit(Op.MULTIPLY, result, x)
    return result if y > 0 else emit(Op.DIVIDE, 1.0, result)


def _minimum(emit: Emit, x: Slot, y: Slot) -> Slot:
    return emit(Op.NEGATE, emit(Op.MAXIMUM, emit(Op.NEGATE, x), emit(Op.NEGATE, y)))


def _logistic(emit: Emit, x: Slot) -> Slot:
    return emit(Op.DIVIDE, 1.0, emit(Op.ADD, 1.0, emit(Op.EXP, emit(Op.NEGATE, x))))


def _one_minus_square(emit: Emit, x: Slot) -> Slot:
    return emit(Op.MULTIPLY, emit(Op.ADD, 1.0, x), emit(Op.SUBTRACT, 1.0, x))


def _plain(op: Op) -> Callable[..., Slot]:
    return lambda emit, *operands: emit(op, *operands)


# Each elementwise primitive, in the operations that JAX lowers it to.
_RULES: dict[core.Primitive | None, Callable[..., Slot]] = {
    lax.add_p: _plain(Op.ADD),
    add_jaxvals_p: _plain(Op.ADD),
    lax.sub_p: _plain(Op.SUBTRACT),
    lax.mul_p: _plain(Op.MULTIPLY),
    lax.div_p: _plain(Op.DIVIDE),
    lax.neg_p: _plain(Op.NEGATE),
    lax.max_p: _plain(Op.MAXIMUM),
    lax.min_p: _minimum,
    lax.abs_p: lambda emit, x: emit(Op.MAXIMUM, x, emit(Op.NEGATE, x)),
    lax.square_p: lambda emit, x: emit(Op.MULTIPLY, x, x),
    lax.integer_pow_p: _power,
    lax.sqrt_p: _plain(Op.SQRT),
    lax.rsqrt_p: lambda emit, x: emit(Op.DIVIDE, 1.0, emit(Op.SQRT, x)),
    lax.exp_p: _plain(Op.EXP),
    lax.tanh_p: _plain(Op.TANH),
    lax.logistic_p: _logistic,
    lax.eq_p: _plain(Op.EQUAL),
    lax.ne_p: lambda emit, x, y: emit(Op.SUBTRACT, 1.0, emit(Op.EQUAL, x, y)),
    lax.lt_p: _plain(Op.LESS),
    lax.le_p: _plain(Op.AT_MOST),
    lax.gt_p: lambda emit, x, y: emit(Op.LESS, y, x),
    lax.ge_p: lambda emit, x, y: emit(Op.AT_MOST, y, x),
    lax.and_p: _plain(Op.MULTIPLY),
    lax.or_p: _plain(Op.MAXIMUM),
    lax.not_p: lambda emit, x: emit(Op.SUBTRACT, 1.0, x),
    lax.select_n_p: _plain(Op.SELECT),
    lax.convert_element_type_p: lambda emit, x: emit(Op.MULTIPLY, x, 1.0),
}
if hasattr(lax, "one_minus_square_p"):  # The derivative of tanh, in newer versions of JAX.
    _RULES[lax.one_minus_square_p] = _one_minus_square


def is_elementwise(step: Step) -> bool:
    """Whether `Loop.apply` computes it."""
    if step.primitive not in _RULES or step.eqn.params.get("accuracy") is not None:
        return False
    if not all(value.aval.dtype in (jnp.float32, jnp.bool) for value in (*step.ins, *step.outs)):
        return False
    if step.primitive is lax.integer_pow_p:
        return step.eqn.params["y"] in (-3, -2, -1, 2, 3)
    if step.primitive is lax.convert_element_type_p:
        return step.outs[0].aval.dtype == jnp.float32
    return step.primitive is not lax.select_n_p or len(step.ins) == 3


class Loop:
    """Collects instructions, and then runs them."""

    def __init__(self, rows: int, columns: int) -> None:
        self._rows, self._columns = rows, columns
        self._operands: dict[Slot, jax.Array] = {}
        self._code: list[_Instruction] = []
        self._spread: dict[Slot, Slot] = {}

    def operand(self, kind: Kind, array: jax.Array) -> Slot:
        slot = Slot(kind)
        self._operands[slot] = array.astype(jnp.float32)
        return slot

    def apply(self, step: Step, operands: Sequence[Slot], kind: Kind) -> Slot:
        """An elementwise step, on each element (`FULL`) or once for each row (`PER_ROW`)."""

        def emit(op: Op, *operands: Slot | float) -> Slot:
            slots = [self._constant(x) if isinstance(x, float) else x for x in operands]
            return self._emit(op, kind, list(map(self._across, slots)) if is_full else slots)

        is_full = kind == Kind.FULL
        exponent = [step.eqn.params["y"]] if step.primitive is lax.integer_pow_p else []
        return _RULES[step.primitive](emit, *operands, *exponent)

    def along_rows(self, op: Op, x: Slot) -> Slot:
        if x.kind == Kind.SCALAR:  # A reduction reads each element from memory.
            x = self._emit(Op.MULTIPLY, Kind.FULL, [x, self._constant(1.0)])
        return self._emit(op, Kind.PER_ROW, [self._across(x)])

    def column_sum(self, x: Slot) -> Slot:
        total = Slot(Kind.COLUMN_SUM)
        self._code.append(_Instruction(Op.ADD, total, [total, self._across(x)]))
        return total

    def run(self, results: Mapping[Slot, Sequence[int]]) -> list[jax.Array]:
        """The array of each result, in the given shape. They must include every column sum."""
        slots = [*self._operands, *results]
        numbers = {slot: number for number, slot in enumerate(slots)}
        kinds = [slot.kind for slot in slots]
        last_reader = {slot: each for each in self._code for slot in each.operands}
        free: list[int] = []  # Registers are used again, so that all fit in the cache.
        code = []
        for each in self._code:
            if each.to not in numbers:
                if not free:
                    free.append(len(kinds))
                    kinds.append(Kind.REGISTER)
                numbers[each.to] = free.pop()
            operands = [numbers[slot] for slot in each.operands]
            unused = [operands[0]] * (3 - len(operands))
            code += [each.op, each.to.kind == Kind.PER_ROW, numbers[each.to], *operands, *unused]
            for slot in dict.fromkeys(each.operands):
                if last_reader[slot] is each and kinds[numbers[slot]] == Kind.REGISTER:
                    free.append(numbers[slot])

        return library.call(
            "loop",
            [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in results.values()],
            *self._operands.values(),
            rows=np.int64(self._rows),
            columns=np.int64(self._columns),
            kinds=np.array(kinds, np.int64),
            code=np.array(code, np.int64),
        )

    def _emit(self, op: Op, kind: Kind, operands: Sequence[Slot]) -> Slot:
        self._code.append(_Instruction(op, Slot(kind), operands))
        return self._code[-1].to

    def _constant(self, number: float) -> Slot:
        return self.operand(Kind.SCALAR, jnp.float32(number))

    def _across(self, x: Slot) -> Slot:
        """`x` in a form that an instruction on every element can read."""
        if x.kind != Kind.PER_ROW:
            return x
        if x not in self._spread:
            self._spread[x] = self._emit(Op.SPREAD, Kind.FULL, [x])
        return self._spread[x]
