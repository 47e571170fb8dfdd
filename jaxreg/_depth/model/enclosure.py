"""Says which nodes are part of a branch, though something else reads their results.

To return a block's keys or its attention map must not change which sums are residuals. But a value
that many layers add, such as an attention bias, also has a path of shared values to each later sum.
That path runs along a *stream*: one of its values passes the sum by, as the shortcut of a later
layer. So the nodes behind a stream are other layers, and the rest of the path is the branch's own.
"""

import functools
from collections.abc import Collection, Iterator, Sequence

from jaxreg._depth.model.graph import HAND_ON, Graph, Node, Value, walk
from jaxreg._depth.model.paths import between, needed_alone, needed_only_for, root
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops


class Enclosure:
    """`layers` are the nodes of the residuals that have been found so far."""

    def __init__(self, trace: Trace, layers: Collection[Node]) -> None:
        self.trace, self.program, self._layers = trace, trace.program, layers

    def own_nodes(self, graph: Graph, node: Node, branch: Value, path: Sequence[Node]) -> set[Node]:
        """Those of the `path` to the `branch` of the sum at `node`."""
        own: set[Node] = set()
        inside, needed, behind_streams = {node, *path}, {branch}, set[Value]()
        for earlier in reversed(path):
            values = needed.intersection(earlier.outs)
            needed.update(earlier.ins)
            is_behind = not behind_streams.isdisjoint(values)
            is_behind |= earlier in self._layers and self._is_continued(node, earlier.outs[0])
            if is_behind or any(self._is_stream(graph, value, inside) for value in values):
                behind_streams.update(earlier.ins)
            else:
                own.add(earlier)
        # A result that is added to a second stream too is no stream itself, if no layer made it.
        for_result = set(needed_only_for(self.trace, graph, root(self.trace, branch)))
        return own | for_result if for_result.isdisjoint(self._layers) else own

    def _is_stream(self, graph: Graph, value: Value, inside: Collection[Node]) -> bool:
        """Whether, with no work on it, it goes on to another step or meets a later branch."""
        program = self.program

        def users(held: Value) -> Iterator[Node]:
            return (
                own for own in filter(self.trace.is_main, program.users[held]) if own not in inside
            )

        def carried_to(held: Value) -> Iterator[Value]:
            outs = (out for user in users(held) if not program.does_work(user) for out in user.outs)
            return (out for out in outs if program.size(out) == program.size(value))

        carried = walk([value], carried_to)
        return any(self._goes_on(graph, user, carried) for held in carried for user in users(held))

    def _is_continued(self, node: Node, stream: Value) -> bool:
        """Whether the sum is only the first part of `c + stream + f(stream)`."""
        users = list(filter(self.trace.is_main, self.program.users[node.outs[0]]))
        if len(users) != 1 or users[0].name not in (ops.ADD, ops.SUB):
            return False
        terms = (value for value in users[0].ins if value != node.outs[0])
        paths = (between(self.trace, stream, term) for term in terms)
        is_worked = any(self.program.does_work(own) for path in paths for own in path)
        return is_worked or self._is_continued(users[0], stream)

    def _goes_on(self, graph: Graph, node: Node, carried: set[Value]) -> bool:
        is_worked_on = not self._before_work.isdisjoint(node.outs)
        if node.name != ops.ADD:
            return node.name == HAND_ON and is_worked_on
        for position, other in enumerate(node.ins):
            if other in self.trace.from_x and other not in carried:
                alone = needed_alone(self.trace, graph, node, position)
                return is_worked_on or any(map(self.program.does_work, alone))
        return False

    @functools.cached_property
    def _before_work(self) -> set[Value]:
        return self.program.upstream(self.trace.worked & self.trace.main)
