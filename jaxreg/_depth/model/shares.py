"""Divides a graph's work among residuals that may enclose one another, so that none counts twice.

A node belongs to the innermost sum that alone needs it. A node that is shared, such as a block's
returned keys, belongs to the first sum on whose path it lies. So to return a value from a block
does not change the block's share. A scan has the shares of the sums in it.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from jaxreg._depth.model.graph import Graph, Node
from jaxreg._depth.model.paths import needed_alone
from jaxreg._depth.model.sums import Item, Sum
from jaxreg._depth.model.tracing import Trace


class Shares:
    """`chosen` has the items of a scan's body, by the time that the scan's share is needed."""

    def __init__(self, trace: Trace, chosen: Mapping[Graph, Sequence[Item]]) -> None:
        self.trace, self.program, self._chosen = trace, trace.program, chosen
        self._claims: dict[Sum, tuple[list[Node], list[Node]]] = {}

    def among(self, graph: Graph, items: Sequence[Item]) -> Callable[[Iterable[Item]], float]:
        """A function that totals the shares of some of `items`, which are in order of execution."""
        shares = functools.cache(lambda: self._divided(graph, items))  # Most sums have no rival.
        return lambda some: sum(shares()[item] for item in set(some))

    def _divided(self, graph: Graph, items: Sequence[Item]) -> dict[Item, float]:
        sums = [item for item in items if isinstance(item, Sum)]
        claims = {found: self._claims_of(graph, found) for found in reversed(sums)}
        owners = {node: found for found, (_, on_path) in claims.items() for node in on_path}
        owners |= {node: found for found, (alone, _) in claims.items() for node in alone}
        shares = dict.fromkeys(items, 0.0)
        for node, found in owners.items():
            shares[found] += self.program.flops([node])
        for scan in (item for item in items if isinstance(item, Node)):
            (body,) = scan.bodies
            shares[scan] = scan.scan.length * sum(self._divided(body, self._chosen[body]).values())
            if scan in owners:
                shares[owners[scan]] -= shares[scan]
        return shares

    def _claims_of(self, graph: Graph, found: Sum) -> tuple[list[Node], list[Node]]:
        """The work that it alone needs, and the work on its path."""
        if found not in self._claims:
            does_work = self.program.does_work
            alone = needed_alone(self.trace, graph, found.node, found.position)
            self._claims[found] = [*filter(does_work, alone)], [*filter(does_work, found.path)]
        return self._claims[found]
