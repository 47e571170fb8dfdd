"""Finds the branches that the model already keeps or drops whole, by a random draw of its own.

A gate on such a branch would drop its rows twice. How the draw is made does not matter. `drops`
says which nodes may zero or replace whole examples. A branch is dropped by one if all that passes
from its origin to its sum goes through such a node, or if the node chooses between the layer and
what came before it.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

from jaxreg._depth.model.drops import BatchAxis, Drops
from jaxreg._depth.model.graph import Graph, Node, Program, Value
from jaxreg._depth.model.paths import between, is_times_zero, root
from jaxreg._depth.model.sums import Sum, Sums, find_sums
from jaxreg._depth.model.tracing import Trace
from jaxreg._depth.model.weights import weights_of
from jaxreg._jax import jaxpr as ops
from jaxreg._jax.marks import GATES, read_marks


def own_masks(trace: Trace, sums: Sums, batch_axis: BatchAxis) -> dict[Sum, Node]:
    """For each sum whose branch the model drops by itself, the node that does so."""
    drops = Drops(trace, sums, batch_axis)
    if not drops.choices.values:
        return {}
    masks = dict(_drawn_layers(trace, sums, drops))
    # A mask on a whole layer, as in LayerDrop, drops every branch in it.
    layers = dict(pair for graph in sums.items for pair in _masked_layers(trace, graph, drops))
    for item in itertools.chain.from_iterable(sums.items.values()):
        if isinstance(item, Sum):
            later = (layers.get(own) or drops.mask_on_factor(own.outs[0]) for own in item.later)
            mask = layers.get(item.node) or _mask_in_branch(trace, item, drops)
            mask = mask or next(filter(None, later), None)
        else:
            mask = layers.get(item)
        if mask:
            masks |= dict.fromkeys(sums.within(item), mask)
    return masks


def _drawn_layers(trace: Trace, sums: Sums, drops: Drops) -> Iterator[tuple[Sum, Node]]:
    """The sums that run a random subset of one stack of layers, as on `weights[drawn]`.

    A sum that picks from a stack of its own only chooses an expert, and drops nothing.
    """
    program, runs = trace.program, collections.defaultdict(list)
    lookups = {v: node for v, node in program.maker.items() if drops.picks_layers(node)}
    for found, _ in sums.in_order(trace.graph) if lookups else ():
        for value in program.upstream(weights_of(trace, found.path)).intersection(lookups):
            runs[lookups[value].ins[0]].append((found, lookups[value]))
    yield from (pair for pairs in runs.values() if len(pairs) > 1 for pair in pairs)


def masked_sums(jaxpr: ops.Jaxpr) -> list[str]:
    """The lines of the residual sums whose branches a program computes and then masks."""
    program = Program(jaxpr)
    inputs, everything = program.graph.inputs, frozenset(range(len(program.types)))
    trace = Trace(program, inputs, frozenset(program.downstream(inputs)), everything)
    masked = own_masks(trace, find_sums(trace, ()), lambda _: 0)
    # A weight plus its update has that form too, but by way of the backward pass.
    forward = (found for found in masked if not any("transpose(" in n.path for n in found.path))
    # The engine's own masks are gates already, and `skip_report` has other advice for them.
    own = (found for found in forward if not read_marks(found.line.path))
    return list(dict.fromkeys(found.line.source for found in own if not _is_gate(masked[found])))


def _is_gate(mask: Node) -> bool:
    """Whether it is the engine's. A shared sum stands before the gate that encloses it."""
    return any(mark.kind in GATES for mark in read_marks(mask.path))


def _mask_in_branch(trace: Trace, found: Sum, drops: Drops) -> Node | None:
    if found.node.name in ops.SCATTERS and drops.picks_examples(found.node):
        return found.node
    by_place = filter(drops.masks_by_place, found.path if drops.is_shuffled(found.origin) else ())
    if mask := next(by_place, None):
        return mask
    # A choice on the branch's result drops it, whatever is put in its place.
    last = between(trace, root(trace, found.branch), found.branch)
    if mask := next((n for n in last if n.name == ops.SELECT and drops.chooses_examples(n)), None):
        return mask
    if mask := _bypass(trace, found, drops):
        return mask
    # A mask that the shortcut has too, as on a condition that is dropped, drops no branch.
    held = {node.outs[0] for node in between(trace, found.origin, found.shortcut)}
    starts = {value for value in held if root(trace, value) == found.origin} | {found.origin}
    nodes = [node for node in found.path if not starts.issuperset(node.outs)]
    return _masks_along(trace, nodes, starts, drops).get(found.branch)


def _bypass(trace: Trace, found: Sum, drops: Drops) -> Node | None:
    """The choice that ends the branch, if a case does no work, as in `where(keep, f(h), h)`."""
    node = trace.program.maker.get(root(trace, found.branch))
    if node is None:
        return None
    is_chosen = node.name == ops.SELECT and drops.chooses_examples(node)
    cases = node.ins[1:] if is_chosen else drops.picks_among(node)
    paths = (between(trace, found.origin, case) for case in cases)
    return None if all(any(map(trace.program.does_work, path)) for path in paths) else node


def _masks_along(
    trace: Trace, nodes: Sequence[Node], starts: Iterable[Value], drops: Drops
) -> dict[Value, Node]:
    """A value is masked if every way to it is, or if a switch may pick a way that is."""
    reached, masks = set(starts), dict[Value, Node]()
    for node in nodes:
        ways = [
            value for value in node.ins if value in reached and value not in drops.choices.drawn
        ]
        if not ways or is_times_zero(trace.program, node):
            continue
        reached.update(node.outs)
        has_fixed_case = node.name == ops.SELECT and not trace.from_x.issuperset(node.ins[1:])
        if node.name in ops.RELABELS:  # A barrier may hand on the stream beside the branch.
            pairs = zip(node.outs, node.ins, strict=True)
            masks |= {out: masks[own] for out, own in pairs if own in masks}
        elif (len(set(ways)) == 1 or has_fixed_case) and drops.is_drop(node):
            masks |= dict.fromkeys(node.outs, node)
        elif all(value in masks for value in ways):
            masks |= dict.fromkeys(node.outs, masks[ways[0]])
        elif node.name == ops.MATMUL and not masks.keys().isdisjoint(ways):
            masks[node.outs[0]] = next(masks[value] for value in ways if value in masks)
        elif node.name == ops.MUL:
            factors = (masks.get(value) or drops.mask_on_factor(value) for value in node.ins)
            if mask := next(filter(None, factors), None):
                masks[node.outs[0]] = mask
        elif node.name == ops.DIV and node.ins[0] in masks:
            masks[node.outs[0]] = masks[node.ins[0]]
        elif node.name == ops.SELECT and not masks.keys().isdisjoint(ways):
            cases = drops.choices.switched(node.ins[0], node.ins[1:])
            if mask := next(filter(None, map(masks.get, cases)), None):
                masks[node.outs[0]] = mask
        elif node.name == ops.SUB and node.ins[1] in masks:  # As in y - y * is_dropped.
            if node.ins[0] in masks[node.ins[1]].ins:
                masks[node.outs[0]] = masks[node.ins[1]]
        else:
            for body in _opened(node, drops):
                handed = (v for v in body.inputs if trace.program.sources[v][0] in ways)
                inner = _masks_along(trace, body.nodes, handed, drops)
                pairs = zip(node.outs, body.outputs, strict=True)
                masks |= {out: inner[own] for out, own in pairs if own in inner}
    return masks


def _masked_layers(trace: Trace, graph: Graph, drops: Drops) -> Iterator[tuple[Node, Node]]:
    """The nodes of `layer` in `where(keep, layer(h), h)` or `h + keep * (layer(h) - h)`.

    They lie between the masked operand and a value that the other alternative holds. If that is a
    stream, the other may also be computed from it, as an early exit is.
    """
    program = trace.program
    for node in _with_calls(graph, drops):
        is_written = node.name in ops.UPDATES and drops.picks_examples(node)
        has_mask = node.name == ops.MUL and any(map(drops.mask_on_factor, node.ins))
        is_part = node.name == ops.CONCATENATE and any(map(drops.is_shuffled, node.ins))
        parts = trace.from_x.intersection(drops.picks_among(node))
        # To take the stream after a random step is to drop the later ones.
        scans = (program.made_by(part, ops.SCAN) for part in parts)
        yield from ((scan, node) for scan in scans if scan)
        pairs = list(itertools.permutations(parts, 2))
        if is_written or has_mask or is_part or drops.is_drop(node):
            pairs += _alternatives(trace, node, drops)
        for value, other in pairs:
            common = (
                program.upstream([other], stop=graph.inputs) & trace.from_x - drops.choices.drawn
            )
            own = program.upstream([value], stop={*common, *graph.inputs})
            held = own & common & (program.upstream([other], stop=trace.worked) | drops.streams)
            if other in graph.inputs and other in program.downstream(node.outs):
                held |= own & trace.from_x  # A carry that takes the stream of one random step.
            layer = program.downstream(held, stop=graph.outputs) & own - common
            yield from ((program.maker[v], node) for v in layer if v in program.maker)


def _alternatives(trace: Trace, node: Node, drops: Drops) -> Iterator[tuple[Value, Value]]:
    """Each value that the node may drop, with one that then stands in its place."""
    data = [v for v in node.ins if v in trace.from_x and v not in drops.choices.drawn]
    if node.name not in ops.PRODUCTS:
        yield from itertools.permutations(data, 2)
    for value in data:
        difference = trace.program.made_by(value, ops.SUB)
        for other in trace.from_x.intersection(_added_to(trace, node.outs[0])):
            yield value, other
            if difference and other in difference.ins:  # As in y + drop * (h - y).
                yield other, difference.ins[difference.ins[0] == other]


def _with_calls(graph: Graph, drops: Drops) -> Iterator[Node]:
    """Its nodes, and those of the calls, maps and conditionals in it."""
    for node in graph.nodes:
        yield node
        for body in _opened(node, drops):
            yield from _with_calls(body, drops)


def _opened(node: Node, drops: Drops) -> Sequence[Graph]:
    """The bodies in which a mask counts as one on the node's results."""
    if node.name == ops.COND:
        return drops.choices.switched(node.ins[0], node.bodies)
    return node.bodies if node.name in ops.CALLS or drops.is_map_of_masks(node) else ()


def _added_to(trace: Trace, value: Value) -> Iterator[Value]:
    for sink in trace.program.sinks[value]:
        user = trace.program.maker.get(sink)
        is_result = user and user.name in ops.CALLS and value not in user.ins  # Of its body.
        is_scaled = user and user.name == ops.MUL
        if user and user.name in (ops.ADD, ops.SUB):
            yield from (other for other in user.ins if other != value)
        elif is_result or is_scaled or root(trace, sink) == root(trace, value):
            yield from _added_to(trace, sink)
