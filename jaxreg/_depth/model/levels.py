"""Chooses between residuals that enclose one another.

A branch encloses a sum that it alone needs, on a stream that starts inside the branch. A stream
from elsewhere counts too, if the branch has no way from its origin but through such streams.

Of the two levels, the one with most of the work is gated: a block and not the adapter in it, a
U-Net's blocks and not its long skip. `shares` says whose the work is. If the inner level wins with
doubtful sums alone, it may be a solver or a conditioned network inside a block. Then both stay, and
the caller must choose. So they do if only the outer level is doubtful, and wins. The feedthrough
`D * u` of a state space model is no layer, so its work counts for the outer level. It is told by
standing alone on its stream, with a shortcut that an array scales.

A branch may have such a sum on another of its inputs, as cross attention may have an adapter on its
keys. That gets no gate if it has less of the work. If it has more, it is an encoder, and both stay.

A branch may also share what such a sum gives, as attention shares its rotated keys. No gate of the
branch's can skip that sum, but sharing it does not make it a layer either. So it gets no gate if
its stream starts and ends on the way to the branch's result, and it has less of the work.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from jaxreg._depth.model.graph import Graph, Node, Value, walk
from jaxreg._depth.model.paths import between, root, source_of
from jaxreg._depth.model.reasons import ACROSS
from jaxreg._depth.model.shares import Shares
from jaxreg._depth.model.shortcuts import origins_of, shares_stream, stream_of
from jaxreg._depth.model.sums import Item, Sum, Sums, node_of
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

_OUTER = "a long skip, whose inner residuals have most of its work"
_INNER = "inside a larger branch, which has most of the work"
_FEEDTHROUGH = "inside a larger branch, with a scaled shortcut such as a feedthrough D * u"
_SHARED = "part of a value that a larger branch computes and shares, such as its keys"


def one_level(trace: Trace, sums: Sums, doubtful: Collection[Sum]) -> Sums:
    """`sums`, without the levels that lose."""
    chosen: dict[Graph, list[Item]] = {}
    result, passed_over = Sums(chosen, ()), list(sums.passed_over)
    shares = Shares(trace, chosen)

    def sums_of(items: Sequence[Item]) -> list[Sum]:
        return [found for item in items for found in result.within(item)]

    def is_doubtful(item: Item) -> bool:
        return all(found in doubtful for found in result.within(item))

    def pass_over(graph: Graph, outer: Sum, losers: Sequence[Item], reason: str) -> None:
        losers = [item for item in losers if outer not in doubtful or is_doubtful(item)]
        chosen[graph] = [item for item in chosen[graph] if item not in losers]
        passed_over.extend((found.line, reason) for found in sums_of(losers))

    # A body comes before the graph around it, and an inner sum before the outer one.
    for graph, items in sums.items.items():
        layers, chosen[graph] = {node_of(item): item for item in items}, []
        for outer in items:
            if isinstance(outer, Node):
                chosen[graph].append(outer)
                continue
            begun, has_own_way = _begun_inside(trace, graph, outer, layers)
            needed = [item for item in chosen[graph] if node_of(item) in outer.alone]
            inner = [item for item in needed if begun & origins_of(item)]
            if not inner and _only_passes_layers(trace, outer, needed):
                passed_over.append((outer.line, ACROSS))
                continue
            if not has_own_way:
                inner = [item for item in needed if item in inner or node_of(item) in outer.path]
            work = shares.among(graph, [*chosen[graph], outer])
            fed = _feedthroughs(trace, inner, layers)
            rivals = [item for item in inner if item not in fed]
            made = [item for item in chosen[graph] if (begun - {outer.origin}) & origins_of(item)]
            # Blocks on the same stream are rivals too, though the model returns a value of each.
            stream = stream_of(trace, [v for item in rivals for v in origins_of(item)], layers)
            earlier = [own for own in made if stream.intersection(node_of(own).outs)]
            if not rivals or work([outer, *fed]) > work([*rivals, *earlier]):
                pass_over(graph, outer, fed, _FEEDTHROUGH)
                pass_over(graph, outer, rivals, _INNER)
                aside = _on_other_inputs(trace, outer, needed, layers)
                if aside and work([outer]) > work(aside):
                    pass_over(graph, outer, aside, _INNER)
                made = [item for item in made if item in chosen[graph]]
                shared = _ending_in(trace, sums, graph, outer, made, chosen[graph])
                if shared and work([outer]) > work(shared):
                    pass_over(graph, outer, shared, _SHARED)
            elif outer in doubtful or not all(map(is_doubtful, inner)):
                passed_over.append((outer.line, _OUTER))
                continue
            chosen[graph].append(outer)
    return Sums(chosen, passed_over)


def _feedthroughs(trace: Trace, inner: Sequence[Item], layers: Mapping[Node, Item]) -> list[Item]:
    """Those that are alone on their stream, with a shortcut that an array of its own scales."""
    program = trace.program
    branches = {node for item in inner if isinstance(item, Sum) for node in item.path}

    def is_scaled(found: Sum) -> bool:
        own = set(between(trace, found.origin, found.shortcut)) - branches
        factors = {v for node in own if node.name == ops.MUL for v in node.ins} - trace.from_x
        return any(program.size(source_of(program, v, ops.KEEPS_NUMBERS)) > 1 for v in factors)

    scaled = [item for item in inner if isinstance(item, Sum) and is_scaled(item)]
    chained = set[Item]()
    for later in inner if scaled else ():
        stream = stream_of(trace, origins_of(later), layers)
        if earlier := [item for item in inner if not stream.isdisjoint(node_of(item).outs)]:
            chained.update(earlier, [later])
    return [item for item in scaled if item not in chained]


def _only_passes_layers(trace: Trace, outer: Sum, needed: Sequence[Item]) -> bool:
    """Whether all its work on the origin is in other layers, as with a position that each adds."""
    theirs = {node for item in needed for node in (item.alone if isinstance(item, Sum) else [item])}
    return all(node in theirs for node in outer.path if trace.program.does_work(node))


def _begun_inside(
    trace: Trace, graph: Graph, outer: Sum, layers: Mapping[Node, Item]
) -> tuple[set[Value], bool]:
    """The origin, and the streams that begin with it or with work on it.

    A stream from elsewhere is not among them, though work on the origin may be added to it. Also
    whether some way leads from the origin to the branch's result through no such stream.
    """
    begun, reached = {outer.origin}, {outer.origin}
    for node in between(trace, outer.origin, outer.branch):
        if node in layers:
            is_begun = not begun.isdisjoint(origins_of(layers[node]))
        elif node.name == ops.ADD and not begun.issuperset(node.ins):
            is_begun = not (
                begun.isdisjoint(node.ins)
                or _joins_layers(trace, graph, node, begun, outer, layers)
            )
        else:
            is_begun = trace.program.does_work(node) or not begun.isdisjoint(node.ins)
        if is_begun:
            begun.update(node.outs)
        # A sum that takes the origin itself as its branch is for `crossings` to settle.
        is_crossed = node.name == ops.ADD and outer.origin in (root(trace, v) for v in node.ins)
        if is_crossed or (is_begun and not reached.isdisjoint(node.ins)):
            reached.update(node.outs)
    return begun, outer.branch in reached


def _joins_layers(
    trace: Trace,
    graph: Graph,
    addition: Node,
    begun: set[Value],
    outer: Sum,
    layers: Mapping[Node, Item],
) -> bool:
    """Whether it adds work on the origin to the stream of other layers.

    If `outer` has no layer beside it, the sum only gives a trunk its condition.
    """
    own, other = addition.ins if addition.ins[0] in begun else addition.ins[::-1]
    is_stream = any(trace.program.maker.get(v) in layers for v in stream_of(trace, [other], layers))
    is_joined = is_stream and outer.origin not in stream_of(trace, [own], layers)
    return is_joined and shares_stream(trace, graph, outer, layers.values(), layers)


def _on_other_inputs(
    trace: Trace, outer: Sum, needed: Sequence[Item], layers: Mapping[Node, Item]
) -> list[Item]:
    """Those of `needed` that owe nothing to the origin, and share nothing with other layers."""
    aside = [item for item in needed if node_of(item) not in outer.path]
    aside = [item for item in aside if isinstance(item, Node) or outer.alone.issuperset(item.path)]
    totals = {value for node in layers.keys() - set(map(node_of, aside)) for value in node.outs}
    return [item for item in aside if totals.isdisjoint(stream_of(trace, origins_of(item), layers))]


def _ending_in(
    trace: Trace,
    sums: Sums,
    graph: Graph,
    outer: Sum,
    begun: Sequence[Item],
    standing: Sequence[Item],
) -> list[Item]:
    """Those of `begun` that lead to the branch of `outer`, on a stream that no other layer has."""
    if not begun:
        return []
    on_the_way = set(between(trace, outer.origin, outer.branch))
    others = [item for item in sums.items[graph] if node_of(item) not in on_the_way]
    streams = {value for item in others for value in _added_to(trace, sums, item)}
    totals = {value for item in set(standing).intersection(others) for value in node_of(item).outs}

    def is_alone_on_stream(item: Item) -> bool:
        starts = origins_of(item)  # It comes back to these in the next step of a scan.
        goes_on = (streams | starts) & _carried_to(trace, graph, node_of(item), outer)
        return not goes_on and totals.isdisjoint(_terms(trace, starts, outer))

    return [item for item in begun if node_of(item) in on_the_way and is_alone_on_stream(item)]


def _carried_to(trace: Trace, graph: Graph, node: Node, outer: Sum) -> set[Value]:
    """What is made from the node's results with no real work, such as a norm of them."""
    program = trace.program

    def later(value: Value) -> Iterator[Value]:
        yield from set(program.sinks[value]).intersection(graph.inputs)  # A scan's next carry.
        for user in program.users[value]:
            if user is not outer.node and not program.does_work(user):
                yield from user.outs

    return walk(node.outs, later)


def _terms(trace: Trace, values: Collection[Value], outer: Sum) -> set[Value]:
    """All that was added up to make the values, apart from the stream of `outer`."""

    def roots(own: Iterable[Value]) -> set[Value]:
        return {root(trace, value) for value in own} - {outer.origin}

    def added(term: Value) -> set[Value]:
        node = trace.program.made_by(term, ops.ADD)
        return roots(node.ins if node else ())

    return walk(roots(values), added)


def _added_to(trace: Trace, sums: Sums, item: Item) -> set[Value]:
    """Its origins, without the carries that a scan's branches only read, such as shared keys."""
    if isinstance(item, Sum):
        return {item.origin}
    (body,) = item.bodies
    inner = sums.items[body]
    origins = [value for own in inner for value in _added_to(trace, sums, own)]
    streams = stream_of(trace, origins, {node_of(own): own for own in inner})
    pairs = zip(item.ins, body.inputs, strict=True)
    return origins_of(item).intersection(outside for outside, inside in pairs if inside in streams)
