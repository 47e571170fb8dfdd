"""Divides a graph into units, each behind one gate, and a trunk that always runs.

A node belongs to a unit only if nothing else needs it: not the model's result by another way, not
another unit, and no state that moves on. So leaving it out changes nothing but the unit's own sums.
Whatever is shared stays in the trunk, where it runs for every row as in the masked model.

Neighbouring sums that share a gate make one unit, if the stream passes from one to the next
unchanged and nothing else reads it there. Otherwise each is a unit, and they share the draw.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from jaxreg._depth.model.graph import Checkpoint, Graph, Node, Value
from jaxreg._depth.model.leaves import Leaves, follow_leaves
from jaxreg._depth.model.pieces import Piece
from jaxreg._depth.model.shared_writes import without_others_writes
from jaxreg._depth.model.sums import Item, Sum, Sums
from jaxreg._depth.model.tracing import Trace

Each = TypeVar("Each")
Run = tuple[Sum, ...]  # Sums behind one gate. The empty run stands for the trunk.
_TRUNK: Run = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Unit:
    """What one gate skips.

    Attributes:
      nodes: All that it computes, its sums included.
      stream: Those of them that lead from the first shortcut to the last sum, when it is dropped.
      writes: The values of the state that it computes, each with where its old value is.
      ins: What it reads from outside.
      checkpoints: The model's checkpoints that enclose all of it.
    """

    sums: Run
    nodes: Sequence[Node]
    stream: Sequence[Node]
    writes: Mapping[Value, Hashable | None]
    ins: Sequence[Hashable]
    checkpoints: tuple[Checkpoint, ...]

    @property
    def outs(self) -> list[Value]:
        return [self.sums[-1].total, *self.writes]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """How one graph runs.

    Attributes:
      order: The trunk's nodes and the units, in an order in which they can run.
      inner: The plan for the body of each scan that has gates.
      holds: Values of the state that no unit can compute. The trunk does, and then chooses.
      gates: The sum of each gate that one run of the graph takes, scans' steps counted singly.
    """

    graph: Graph
    order: Sequence[Node | Unit]
    inner: Mapping[Node, "Plan"]
    holds: Mapping[Value, Piece]
    gates: Sequence[Sum]
    leaves: Leaves

    @property
    def units(self) -> list[Unit]:
        return [step for step in self.order if isinstance(step, Unit)]

    def by_step(self, scan: Node, each: Sequence[Each]) -> list[Sequence[Each]]:
        """The entries for each step of a scan, of a list that has one for each of `gates`."""
        inner = self.inner[scan].gates
        first, width = self.gates.index(inner[0]), len(inner)
        return [each[first + i * width :][:width] for i in range(scan.scan.length)]

    def all_units(self) -> list[Unit]:
        """With those of its scans, each once."""
        return [*self.units, *(unit for plan in self.inner.values() for unit in plan.all_units())]


def divide(trace: Trace, all_sums: Sums, gate_of: Mapping[Sum, Hashable]) -> Plan:
    """`gate_of` has the sums to gate. Those with an equal entry have one gate in every step."""
    sums = _only(all_sums, trace.graph, gate_of)
    # What each branch alone needs for the result settles the state, and the state then the units.
    owner: dict[Node, Sum] = {}
    for graph, items in sums.items.items():
        alone = [(item,) for item in items if isinstance(item, Sum)]
        needs = {value: _TRUNK for value in graph.outputs if value in trace.main}
        owners = _sweep(trace, sums, graph, alone, needs, {}, {}, for_result=True)
        for node, run in owners.items():
            if run and node is not run[0].node:
                owner[node] = run[0]
    runs = (run for items in sums.items.values() for run in _joined(trace, items, gate_of))
    owner = without_others_writes(trace, all_sums, owner)
    leaves = follow_leaves(trace, sums, owner, gate_of, list(map(frozenset, runs)))
    return _plan(trace, sums, trace.graph, gate_of, leaves)


def _only(sums: Sums, top: Graph, chosen: Mapping[Sum, object]) -> Sums:
    """The chosen sums, in the graphs that lead to them."""
    items: dict[Graph, list[Item]] = {}
    waiting = [top]
    while waiting:
        graph = waiting.pop()
        own = sums.items.get(graph, ())
        items[graph] = [item for item in own if any(found in chosen for found in sums.within(item))]
        waiting += [item.bodies[0] for item in items[graph] if isinstance(item, Node)]
    return Sums(items, ())


def _plan(
    trace: Trace, sums: Sums, graph: Graph, gate_of: Mapping[Sum, Hashable], leaves: Leaves
) -> Plan:
    items = sums.items.get(graph, ())
    runs = _joined(trace, items, gate_of)
    made = {value for node in graph.nodes for value in node.outs}
    writes = {value: own for value, own in leaves.pieces.gated.items() if own.graph is graph}
    latest = _latest(trace, graph, leaves)
    olds = [write.old for write in writes.values() if write.old in made]
    needs = dict.fromkeys([*graph.outputs, *olds], _TRUNK)
    effectful = [node for node in graph.nodes if node.has_effects and not trace.is_main(node)]
    held: set[Value] = set()
    while True:  # Parting a run moves nodes to the trunk, which may need an earlier sum too.
        run_of = {found: run for run in runs for found in run}
        homes = {v: _home(write.sums, latest[v], run_of) for v, write in writes.items()}
        homes |= dict.fromkeys(held, _TRUNK)
        effects = {
            node: _home(_sources(node, leaves), _last_of(node, latest), run_of)
            for node in effectful
        }
        owners = _sweep(trace, sums, graph, runs, needs, effects, homes)
        parted = [part for run in runs for part in _parted(run, owners)]
        circular = {v for v, run in homes.items() if _comes_back(trace, graph, v, run, owners)}
        if parted == runs and not circular:
            break
        runs, held = parted, held | circular
    members: dict[Run, list[Node]] = {run: [] for run in (_TRUNK, *runs)}
    for node in filter(owners.__contains__, graph.nodes):
        members[owners[node]].append(node)
    units = {}  # Each takes the place of its last sum.
    for run in runs:
        own = {value: write.old for value, write in writes.items() if homes[value] == run}
        units[run[-1].node] = _unit(trace, run, members[run], own)
    trunk = set(members[_TRUNK])
    steps = [units.get(node, node) for node in graph.nodes if node in trunk or node in units]
    scans = [item for item in items if isinstance(item, Node)]
    return Plan(
        graph,
        order=_scheduled(steps),
        inner={scan: _plan(trace, sums, scan.bodies[0], gate_of, leaves) for scan in scans},
        holds={value: write for value, write in writes.items() if not homes[value]},
        gates=[found for found, _ in sums.in_order(graph)],
        leaves=leaves,
    )


def _comes_back(
    trace: Trace, graph: Graph, value: Value, run: Run, owners: Mapping[Node, Run]
) -> bool:
    """Whether a unit would need, by way of a node outside it, the state that it writes."""
    users = trace.program.users
    outside = [out for user in users[value] if owners.get(user) != run for out in user.outs]
    reached = trace.program.downstream(outside, stop=graph.outputs) if run and outside else ()
    return any(owners.get(user) == run for own in reached for user in users[own])


def _last_of(node: Node, latest: Mapping[Value, Value]) -> Value:
    return max((latest.get(value, 0) for value in node.ins), default=0)


def _sources(node: Node, leaves: Leaves) -> set[Sum]:
    return {found for value in node.ins for found in leaves.sources.get(value, ())}


def _sweep(
    trace: Trace,
    sums: Sums,
    graph: Graph,
    runs: Sequence[Run],
    outputs: Mapping[Value, Run],
    effects: Mapping[Node, Run],
    writes: Mapping[Value, Run],
    for_result: bool = False,
) -> dict[Node, Run]:
    """The owner of each node that is needed. From last to first, each hands its own on.

    `for_result` leaves out what a loop or a call takes only for the state, such as a total.
    """
    program, scans = trace.program, set(sums.items.get(graph, ()))
    firsts, lasts = {run[0].node: run[0] for run in runs}, {run[-1].node: run for run in runs}
    needs, owners = dict(outputs), dict[Node, Run]()
    for node in reversed(graph.nodes):
        askers = {writes.get(value, needs[value]) for value in node.outs if value in needs}
        askers |= {effects[node]} if node in effects else set()
        if not askers:
            continue
        # The order of reads and writes to a Ref matters, so they stay where they are.
        is_fixed = node in scans or any(map(program.is_ref, (*node.ins, *node.outs)))
        owner = askers.pop() if len(askers) == 1 and not is_fixed else _TRUNK
        owners[node] = owner = lasts.get(node, owner)
        for value in node.ins:
            if for_result and value not in trace.main:
                continue
            is_shortcut = node in firsts and value == firsts[node].shortcut
            asker = _TRUNK if is_shortcut else owner
            needs[value] = asker if needs.get(value, asker) == asker else _TRUNK
    return owners


def _joined(trace: Trace, items: Sequence[Item], gate_of: Mapping[Sum, Hashable]) -> list[Run]:
    runs: list[Run] = []
    for later in (item for item in items if isinstance(item, Sum)):
        earlier = runs[-1][-1] if runs else None
        shares_gate = earlier and gate_of[earlier] == gate_of[later]
        if earlier and shares_gate and _passage(trace, earlier, later) is not None:
            runs[-1] += (later,)
        else:
            runs.append((later,))
    return runs


def _passage(trace: Trace, earlier: Sum, later: Sum) -> list[Node] | None:
    """The casts and moves that make one sum the shortcut of the next, if nothing else does."""
    nodes, value = [], later.shortcut
    while value != earlier.total:
        holder = trace.program.holder(value)
        if holder is None or len(trace.program.maker[value].ins) > 1:
            return None
        nodes.append(trace.program.maker[value])
        value = holder
    return None if earlier.is_handed_on or later.is_handed_on else nodes[::-1]


def _parted(run: Run, owners: Mapping[Node, Run]) -> Iterable[Run]:
    """The run, cut after the last sum that something else needs."""
    cuts = [i + 1 for i, found in enumerate(run) if owners[found.node] != run]
    return (run[: cuts[-1]], run[cuts[-1] :]) if cuts else (run,)


def _latest(trace: Trace, graph: Graph, leaves: Leaves) -> dict[Value, Value]:
    """For each value, the last one that it must wait for, apart from a branch's activations."""
    latest: dict[Value, Value] = {}
    for node in graph.nodes:
        # Gated state is there only once its unit has run, whatever it is computed from.
        pieces = filter(None, map(leaves.pieces.gated.get, node.ins))
        written = (found.total - 1 for piece in pieces for found in piece.sums)
        last = max([_last_of(node, latest), *written])
        for value in node.outs:
            is_activation = bool(leaves.sources.get(value))
            is_fixed = node.has_effects or (trace.is_main(node) and value in trace.from_x)
            latest[value] = value if is_fixed and not is_activation else last
    return latest


def _home(sums: Iterable[Sum], latest: Value, run_of: Mapping[Sum, Run]) -> Run:
    """The unit that can compute a value from those sums' activations, or else the trunk."""
    runs = {run_of.get(found, _TRUNK) for found in sums}
    run = runs.pop() if len(runs) == 1 else _TRUNK
    return run if run and latest < run[-1].total else _TRUNK


def _unit(
    trace: Trace, run: Run, nodes: Sequence[Node], writes: Mapping[Value, Hashable | None]
) -> Unit:
    stream = [run[0].node]
    for earlier, later in itertools.pairwise(run):
        stream += [*(_passage(trace, earlier, later) or ()), later.node]
    writes = dict(writes)
    for value in sorted(writes):  # A total that it adds to twice goes back to where it began.
        if isinstance(old := writes[value], Value) and old in writes:
            writes[value] = writes[old]
    made = {value for node in nodes for value in node.outs}
    read = [run[0].shortcut, *(value for node in nodes for value in node.ins), *writes]
    olds = [old for old in writes.values() if old is not None]
    ins = list(dict.fromkeys(key for key in (*read, *olds) if key not in made))
    around = [
        node.place.checkpoints for node in nodes if trace.is_main(node) and trace.reads_x(node)
    ]
    common = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*around, strict=False))
    return Unit(run, nodes, stream, writes, ins, tuple(level[0] for level in common))


def _scheduled(steps: Sequence[Node | Unit]) -> list[Node | Unit]:
    """In the model's order, except that what a unit's state needs is brought forward."""
    node_of: dict[Hashable, Node | Unit] = {}
    unit_of: dict[Hashable, Node | Unit] = {}  # A unit may replace what a node has made.
    for step in steps:
        (unit_of if isinstance(step, Unit) else node_of).update(dict.fromkeys(step.outs, step))
    done: dict[Node | Unit, None] = {}

    def needed_by(step: Node | Unit) -> Iterable[Node | Unit]:
        for key in step.ins:
            maker = unit_of[key] if unit_of.get(key, step) is not step else node_of.get(key)
            if maker and maker not in done:
                yield maker

    waiting = list(reversed(steps))
    while waiting:
        first = next(iter(needed_by(waiting[-1])), None)
        if first:
            waiting.append(first)
        else:
            done[waiting.pop()] = None
    return list(done)
