"""Follows a stream along the shortcuts of its layers, to say which layers stand on the same one."""

from collections.abc import Collection, Iterable, Mapping

from jaxreg._depth.model.graph import Graph, Node, Value, walk
from jaxreg._depth.model.sums import Item, Sum, node_of
from jaxreg._depth.model.tracing import Trace


def origins_of(item: Item) -> set[Value]:
    """The stream that it adds to. For a scan, that is any of its carries."""
    return {item.origin} if isinstance(item, Sum) else set(item.scan.operands(item.ins)[1])


def stream_of(trace: Trace, values: Iterable[Value], layers: Mapping[Node, Item]) -> set[Value]:
    """What their stream has been, back along its shortcuts as far as real work."""

    def earlier(value: Value) -> Iterable[Value]:
        node = trace.program.maker.get(value)
        if node is None:
            return ()
        if node in layers:
            return origins_of(layers[node])
        return () if trace.program.does_work(node) else trace.from_x.intersection(node.ins)

    return walk(trace.from_x.intersection(values), earlier)


def shares_stream(
    trace: Trace, graph: Graph, found: Sum, others: Collection[Item], layers: Mapping[Node, Item]
) -> bool:
    """Whether one of the `others` is on its stream, or another step of its scan is."""
    others = [item for item in others if item is not found]
    earlier = stream_of(trace, [found.origin], layers)
    if any(not earlier.isdisjoint(node_of(item).outs) for item in others):
        return True
    later = {value for item in others for value in origins_of(item)}
    for carry in earlier.intersection(graph.inputs):
        later.update(trace.program.sources[carry][1:])  # What the step hands on in its place.
    return found.total in stream_of(trace, later, layers)
