"""Decides whether a scan can run over its kept steps alone.

It can if its step is one unit, and a dropped step has nothing left to do: it hands on its carry
unchanged, and stacks only old state, zeros, or values that cost no work to make afterwards. A part
of the carry that does not depend on `x`, such as a counter or a key, is no obstacle. It is scanned
over all the steps beforehand.
"""

import dataclasses
import enum
from collections.abc import Sequence

import numpy as np

from jaxreg._depth.model.graph import HAND_ON, Node, Program, Value
from jaxreg._depth.model.owners import Plan, Unit
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops


class Obstacle(enum.Enum):
    """Why a group is skipped by a conditional at fixed depth."""

    UNROLLED = "it is in no scan. Scan the layers"
    GATES = "a step of its scan is not one group. Pass group=lambda found: found.steps"
    PARTED = (
        "something changes or reads the stream between the sums of a step, as a norm after the sum "
        "or a returned router loss does. Put what is returned in state=, or sow it"
    )
    CARRY = "a dropped step would still change its carry, as by a norm or a scale after the sum"
    STATE = (
        "a dropped step would still work on state that it shares with other steps. Give each layer "
        "an entry of its own, and merge the entries after the call"
    )
    NEEDED = (
        "a dropped step would still have work or an effect, such as a value that is returned from "
        "inside its branch. Put that value in state=, or sow it"
    )


@dataclasses.dataclass(frozen=True)
class KeptSteps:
    """How such a scan divides. The numbers are places among the results of its body.

    Attributes:
      stream: The carry that the unit adds to.
      written: The carries and the stacked results that are the unit's state.
      free: The carries that do not depend on `x`.
      afterwards: The stacked results to make from the stream of every step.
    """

    unit: Unit
    stream: int
    written: Sequence[int]
    free: Sequence[int]
    afterwards: Sequence[int]


def kept_steps(trace: Trace, scan: Node, plan: Plan, is_one_group: bool) -> KeptSteps | Obstacle:
    """`plan` is that of the scan's body."""
    if not is_one_group or plan.inner:
        return Obstacle.GATES
    if len(plan.units) > 1:
        return Obstacle.PARTED
    program, body, (unit,) = trace.program, plan.graph, plan.units
    _, carry, _ = scan.scan.operands(body.inputs)
    trunk = [step for step in plan.order if isinstance(step, Node)]
    if plan.holds or any(old in program.maker for old in unit.writes.values()):
        return Obstacle.STATE
    if any(node.has_effects for node in trunk):
        return Obstacle.NEEDED

    def behind(place: int) -> set[Value]:
        """All that must be at hand to run the nodes that make that result."""
        needed, given = {body.outputs[place]}, set(unit.outs)
        for node in reversed(body.nodes):
            if not needed.isdisjoint(set(node.outs) - given):
                needed.update(node.ins)
        return needed

    def is_cheap(place: int) -> bool:
        needed = behind(place)
        return not any(program.does_work(node) for node in trunk if needed.intersection(node.outs))

    streams = [
        i for i, first in enumerate(carry) if _is_handed_on(program, unit, first, body.outputs[i])
    ]
    if len(streams) != 1:
        return Obstacle.CARRY
    written = [i for i, out in enumerate(body.outputs) if out in unit.writes]
    changing = {*unit.writes, *(carry[i] for i in written if i < len(carry))}
    free = [i for i in range(len(carry)) if i not in (*streams, *written)]
    afterwards = [i for i in range(len(carry), len(body.outputs)) if i not in written]
    if any(behind(i) & {*changing, *unit.outs, carry[streams[0]]} for i in free):
        return Obstacle.CARRY
    if any(behind(i) & changing for i in afterwards) or not all(map(is_cheap, free + afterwards)):
        return Obstacle.NEEDED
    # Afterwards the sum is made from the carry, which must then hold all of its digits.
    is_rounded = program.types[unit.outs[0]].dtype != program.types[carry[streams[0]]].dtype
    if is_rounded and any(unit.outs[0] in behind(i) for i in afterwards):
        return Obstacle.NEEDED
    return KeptSteps(unit, streams[0], written, free, afterwards)


def _is_handed_on(program: Program, unit: Unit, first: Value, last: Value) -> bool:
    """Whether `last` equals `first` in every bit when the unit is dropped."""
    if not program.is_inexact(first):
        return False
    shortcuts = {found.total: found.shortcut for found in unit.sums if not found.is_handed_on}
    value, dtype, passed = last, program.types[first].dtype, 0
    while value != first:
        node, holder = program.maker.get(value), shortcuts.get(value, program.holder(value))
        if node is None or holder is None:
            return False
        is_plain = (
            value in shortcuts
            or node.name in (HAND_ON, ops.CONVERT)
            or (node.name not in ops.CASTS and ops.keeps_order(node.name, node.params))
        )
        if not is_plain or not np.can_cast(dtype, program.types[value].dtype):
            return False
        value, passed = holder, passed + (value in shortcuts)
    return passed == len(unit.sums)
