"""Says whose example a value holds, where each device has a single row.

One row shows no axis of examples. But all that a device computes by itself is its own example's, so
only the operations that reach across devices matter. Along each named axis, a value is one of:

- *own*, if some way to it from the example does not cross devices.
- *foreign*, if it is not, and a gather or an exchange leads to it with no total after that. It may
  hold other devices' examples, in places that are not known.
- *pooled* otherwise. It is a total that the devices along that axis share.
"""

import collections
from collections.abc import Sequence

from jaxreg._depth.model.graph import Program, Value
from jaxreg._jax import jaxpr as ops


class Devices:
    def __init__(self, program: Program, examples: Sequence[Value]) -> None:
        self.program, self._from_examples = program, program.downstream(examples)
        crossing: dict[str, set[Value]] = collections.defaultdict(set)
        for value, node in program.maker.items():
            for axis in ops.device_axes(node.name, node.params):
                crossing[axis].add(value)
        self._own, self._foreign = dict[str, set[Value]](), dict[str, set[Value]]()
        for axis, values in sorted(crossing.items()):
            totals = {value for value in values if program.made_by(value, *ops.DEVICE_TOTALS)}
            self._own[axis] = program.downstream(examples, stop=values) - values
            moved = (values - totals) & self._from_examples
            self._foreign[axis] = program.downstream(moved, totals) - totals - self._own[axis]

    def foreign_over(self, value: Value) -> set[str]:
        return {axis for axis, foreign in self._foreign.items() if value in foreign}

    def pooled_over(self, leaf: Value) -> tuple[str, ...] | None:
        """The axes along which it is not a device's own. None if it holds no examples.

        A count with room for a row is judged by the values that it goes into.
        """
        program, from_examples = self.program, self._from_examples
        values = {leaf} & from_examples
        if not values and 1 in program.shape(leaf):
            olds = program.upstream([leaf]).intersection(program.graph.inputs)
            values = program.downstream(olds, stop=from_examples) & from_examples
        pooled = (axis for axis, own in self._own.items() if not own >= values)
        return tuple(pooled) if values else None
