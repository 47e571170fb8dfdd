"""Tells a stack of layers from one step that is repeated.

Layers have weights of their own. A recurrence or a solver applies the same weights again to its
own result, and dropping one of its steps is not stochastic depth. Unless `scans` has proved it to
be time, a repetition may also be a stack of tied layers. So it is only marked here, and the caller
must choose.

A step may have no weights, as in a Newton-Schulz iteration. It is repeated if no layer comes
between its runs, which tells it from a pooling that each layer has beside its weights.

What all steps share, such as an attention matrix, may be made from the first one's input. So only
the weights that a sum alone needs count as its own.
"""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

from jaxreg._depth.model.graph import Graph, Node, Value
from jaxreg._depth.model.paths import between
from jaxreg._depth.model.scans import made_from, own_to_each_step, reads_slices_of_x
from jaxreg._depth.model.sums import Item, Sum, Sums, node_of
from jaxreg._depth.model.tracing import Trace
from jaxreg._depth.model.weights import arrays_of, names_of, weights_of
from jaxreg._jax import jaxpr as ops


def repeated_sums(trace: Trace, sums: Sums) -> set[Sum]:
    """The sums that apply the same weights again to their own result."""
    repeated: list[Item] = []
    for graph, items in sums.items.items():
        weights = {item: weights_of(trace, _nodes(item)) for item in items}
        unshared = {item: weights_of(trace, _unshared(item)) for item in items}
        repeated += _applied_again(trace, graph, {i: unshared[i] or weights[i] for i in items})
        repeated += _first_and_last_steps(trace, weights, set(repeated))
        weightless = [item for item in items if isinstance(item, Sum) and not unshared[item]]
        repeated += _repeated_without_weights(trace, itertools.pairwise(weightless))
        # What each step projects from the start lies on the path of the first step alone.
        pairs = itertools.pairwise(item for item in items if isinstance(item, Sum))
        firsts = (pair for pair in pairs if unshared[pair[0]] and not unshared[pair[1]])
        repeated += _repeated_without_weights(trace, firsts)
        for scan in items:
            if isinstance(scan, Node) and scan.scan.length > 1:
                repeated += _repeated_by(trace, sums, scan)
    return {found for item in repeated for found in sums.within(item)}


def may_be_over_time(trace: Trace, sums: Sums) -> set[Sum]:
    """The sums in a scan that reads slices of `x`."""
    scans = (item for items in sums.items.values() for item in items if isinstance(item, Node))
    return {
        found for scan in scans if reads_slices_of_x(trace, scan) for found in sums.within(scan)
    }


def _applied_again(
    trace: Trace, graph: Graph, weights: Mapping[Item, set[Value]]
) -> Iterator[Item]:
    """Those all of whose weights also work on their result, or have worked on their stream.

    The other use need be no residual: a Runge-Kutta step applies its weights inside its branch.
    """
    program = trace.program
    applied = {node: weights_of(trace, [node]) for node in graph.nodes if trace.is_main(node)}
    # The first step from a learned start does not read `x` yet.
    early = (node for node in applied if program.does_work(node) and not trace.reads_x(node))
    applied |= {node: set(node.ins) for node in early}
    names = names_of(trace, set().union(*applied.values(), *weights.values()))
    users = collections.defaultdict(list)
    for node, own in applied.items():
        for value in own:
            users[names[value]].append(node)
    for item, own in weights.items():
        uses = [users[names[value]] for value in own]
        if not uses or min(map(len, uses)) < 2:
            continue
        stream = [item.origin] if isinstance(item, Sum) else item.ins
        after = program.downstream(node_of(item).outs, stop=graph.outputs) - set(node_of(item).outs)
        before = program.upstream(stream, stop=graph.inputs)
        for side in (after, before):
            if all(any(side.intersection(node.outs) for node in nodes) for nodes in uses):
                yield item


def _first_and_last_steps(
    trace: Trace, weights: Mapping[Item, set[Value]], repeated: Collection[Item]
) -> Iterator[Sum]:
    """Those with all the weights of a repeated step that goes on from them, or that they enclose.

    The first step of `z += f(z, g(x))` from `x` also has the weights of `g`. The last step of
    `z = x + f(z)` holds all the earlier ones in its branch, and has no other weights.
    """
    steps = [item for item in weights if item in repeated and isinstance(item, Sum)]
    names = names_of(trace, set().union(*weights.values())) if steps else {}
    for found in (item for item in weights if isinstance(item, Sum) and item not in repeated):
        own = set(map(names.get, weights[found]))
        for step in (step for step in steps if own.issuperset(map(names.get, weights[step]))):
            is_alike = own.issubset(map(names.get, weights[step]))
            is_enclosed = is_alike and step.origin == found.origin and step.node in found.alone
            way = between(trace, found.total, step.origin)
            is_next = step.origin == found.total or (way and not weights_of(trace, way))
            if is_enclosed or is_next:
                yield found


def _repeated_without_weights(trace: Trace, pairs: Iterable[tuple[Sum, Sum]]) -> Iterable[Sum]:
    for earlier, later in pairs:
        way = between(trace, earlier.total, later.total)
        if way and not weights_of(trace, way) and not _have_own_heads(trace, earlier, later):
            has_weights = weights_of(trace, _nodes(earlier))
            first = arrays_of(trace, earlier.alone if has_weights else _all_nodes(earlier))
            second = arrays_of(trace, _all_nodes(later))
            names = names_of(trace, first | second)
            if set(map(names.get, first)) == set(map(names.get, second)):
                yield from (earlier, later)


def _have_own_heads(trace: Trace, *sums: Sum) -> bool:
    """Whether each has other weights off its path, from which a hypernetwork makes its matrices."""
    first, second = (weights_of(trace, found.alone) for found in sums)
    names = names_of(trace, first | second)
    return bool(first and second) and set(map(names.get, first)) != set(map(names.get, second))


def _repeated_by(trace: Trace, sums: Sums, scan: Node) -> Iterable[Item]:
    (body,) = scan.bodies
    own, (carry, _) = own_to_each_step(trace, scan), scan.scan.results(body.outputs)
    may_be_time = reads_slices_of_x(trace, scan)
    for item in sums.items[body]:
        weights = weights_of(trace, _nodes(item))
        applied = weights or weights_of(trace, body.nodes) | arrays_of(trace, _all_nodes(item))
        is_carried = not made_from(body, set(node_of(item).outs)).isdisjoint(carry)
        # Beside weights that all steps share, what changes may be an input, such as noise.
        if is_carried and (applied.isdisjoint(own) or (may_be_time and weights - own)):
            yield item


def _nodes(item: Item) -> list[Node]:
    """Those of a path that are not behind a `stop_gradient`, as the search of a codebook is."""
    if not isinstance(item, Sum):
        return [item]
    nodes, needed = [], {item.branch}
    for node in reversed(item.path):
        if node.name != ops.STOP_GRADIENT and not needed.isdisjoint(node.outs):
            nodes.append(node)
            needed.update(node.ins)
    return nodes[::-1]


def _unshared(item: Item) -> list[Node]:
    """Those of its `_nodes` that it alone needs."""
    return [node for node in _nodes(item) if isinstance(item, Node) or node in item.alone]


def _all_nodes(item: Item) -> list[Node]:
    return [*item.path, *item.alone] if isinstance(item, Sum) else [item]
