"""Decides whether a gradient can flow back along a path of the graph, through real work.

It flows through whatever gives floating-point numbers, but for a `stop_gradient` or a rounding.
Loops and conditionals are opened, since one of those may stand inside.
"""

import dataclasses
from collections.abc import Sequence

from jaxreg._depth.model.graph import Graph, Node, Program, Value
from jaxreg._jax import jaxpr as ops

_OPENED = ops.SCAN, ops.WHILE, ops.COND, ops.SHARD_MAP


def passes_gradient(program: Program, origin: Value, path: Sequence[Node], end: Value) -> bool:
    flow = _Flow(program, {origin}, set())
    flow.through(path)
    return end in flow.worked


@dataclasses.dataclass
class _Flow:
    """A gradient can flow back from those that are `flowing`, and by real work if `worked`."""

    program: Program
    flowing: set[Value]
    worked: set[Value]

    def through(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.name in (ops.STOP_GRADIENT, *ops.ROUNDINGS):
                continue
            if self.flowing.isdisjoint(node.ins):
                continue
            # A custom derivative has a rule of its own, and a Ref may carry one in any way.
            if node.name in _OPENED and not node.has_effects:
                for body in node.bodies[-1:] if node.name == ops.WHILE else node.bodies:
                    self._through_body(node, body)
                continue
            outs = list(filter(self.program.is_inexact, node.outs))
            self.flowing.update(outs)
            if self.program.does_work(node) or not self.worked.isdisjoint(node.ins):
                self.worked.update(outs)

    def _through_body(self, node: Node, body: Graph) -> None:
        """Until nothing changes, since a scan's step also reads what the last one handed on."""
        found = -1
        while found < len(self.flowing) + len(self.worked):
            found = len(self.flowing) + len(self.worked)
            for value in body.inputs:
                self._hand(self.program.sources[value], value)
            self.through(body.nodes)
        for own, out in zip(body.outputs, node.outs, strict=True):
            self._hand([own], out)

    def _hand(self, sources: Sequence[Value], value: Value) -> None:
        for values in (self.flowing, self.worked):
            if not values.isdisjoint(sources):
                values.add(value)
