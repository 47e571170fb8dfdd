"""Decides which layers of a scan hand on `(stream, branch)`, for the next step to add.

Gating the branch as it is handed on equals gating that sum, if every use of it is such a sum. So
the branch is followed into the next step, out of the scan, and into any later scan. On the way it
may be scaled or go through dropout, since a factor before those equals a factor after them.
"""

import collections
from collections.abc import Collection, Iterable

from jaxreg._depth.model.graph import HAND_ON, Node, Program, Value
from jaxreg._depth.model.paths import is_plain_zero, root, unscaled
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops


class Carries:
    """The nodes that hand a value on to a scan's carry, each with those that stand beside it."""

    def __init__(self, trace: Trace, time: Collection[Node]) -> None:
        self.trace, self.program, self._time = trace, trace.program, time
        self._siblings: dict[object, list[Node]] = collections.defaultdict(list)
        for node in trace.program.maker.values():
            if node.name == HAND_ON and self._is_carry(node):
                self._siblings[id(node.eqn), id(node.place)].append(node)

    def _is_carry(self, node: Node) -> bool:
        """A first carry is a scan's operand. A later one goes to the next step, and to the end."""
        (value,) = node.outs
        return bool(self.program.users[value]) or len(self.program.sinks[value]) == 2

    def _others(self, node: Node) -> list[Node]:
        siblings = self._siblings.get((id(node.eqn), id(node.place)), [])
        return [other for other in siblings if other is not node] if node in siblings else []

    def partner(self, node: Node) -> tuple[Value, list[Node]] | None:
        """The stream that this carry is later added to, and the nodes that scale and add it.

        Among those is a scan whose last step hands it on to nothing.
        """
        for other in self._others(node):
            uses: list[Node] = []
            if self._follow(other, node, uses, set()) and additions_among(uses):
                return other.ins[0], uses
        return None

    def _follow(self, stream: Node, branch: Node, uses: list[Node], seen: set[Node]) -> bool:
        if branch in seen:
            return True
        seen.add(branch)
        if any(user in self._time for user in self.program.users[branch.outs[0]]):
            return False  # No sum in a scan over time is gated, not even the first.
        streams, branches = (self.program.sinks[node.outs[0]] for node in (stream, branch))
        pairs = zip(streams, branches, strict=True)
        return all(self._only_added(one, other, uses, seen) for one, other in pairs)

    def _only_added(self, stream: Value, branch: Value, uses: list[Node], seen: set[Node]) -> bool:
        trace = self.trace
        maker, is_read = self.program.maker.get(branch), bool(self.program.users[branch])
        if branch in trace.graph.outputs or not (maker or is_read):
            return False
        if maker and not is_read:
            uses.append(maker)
        for user in self.program.users[branch]:  # The state must not read it gated either.
            if user.name == HAND_ON:
                beside = [n for n in self._others(user) if root(trace, n.ins[0]) == stream]
                is_added = bool(beside) and self._follow(beside[0], user, uses, seen)
            elif self._scales(user, branch):
                is_added = self._only_added(stream, user.outs[0], uses, seen)
                uses.append(user)
            else:
                shortcuts = {ops.ADD: user.ins, ops.SUB: user.ins[:1]}.get(user.name, [])
                is_added = stream in (root(trace, value) for value in shortcuts)
                uses.append(user)
            if not is_added:
                return False
        return True

    def _scales(self, node: Node, value: Value) -> bool:
        """Whether its first result holds each entry of the value, times some factor."""
        if node.name == ops.DROPOUT:
            return self.trace.from_x.intersection(node.ins) == {value}
        if node.name in ops.CASTS and _is_coarse(self.program, node):
            return False
        cases = set(node.ins[1:]) - {value} if node.name == ops.SELECT else ()
        has_no_offset = all(is_plain_zero(self.program, case) for case in cases)
        return bool(node.outs) and unscaled(self.trace, node.outs[0]) == value and has_no_offset


def additions_among(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.name in (ops.ADD, ops.SUB)]


def _is_coarse(program: Program, cast: Node) -> bool:
    """Whether it quantises, so that a factor before it would change more than the rounding."""
    return cast.name != ops.CONVERT or program.types[cast.outs[0]].dtype.itemsize < 2
