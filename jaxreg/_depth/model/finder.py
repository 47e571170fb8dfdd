"""Finds the residual sums of a graph, and the part of the graph that is the branch of each.

Sets of values and of branches are the bits of Python integers, so each pass is one sweep.
"""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxreg._depth.model.graph import Graph, Node
from jaxreg._jax.marks import read_marks

# These change how a value is stored, named or laid out, and not what it holds.
_SAME = {
    *("convert_element_type", "reduce_precision", "copy", "name", "pvary"),
    *("sharding_constraint", "reshard", "device_put", "layout_constraint"),
    *("reshape", "squeeze", "transpose", "broadcast_in_dim"),
}
_SCALINGS = _SAME | {"mul", "div", "select_n"}
_LINEAR = _SCALINGS | {"add", "dot_general", "conv_general_dilated"}
_THRESHOLDS = {"lt", "le", "gt", "ge", "floor"}
_BITWISE = {"shift_right_logical", "or", "bitcast_convert_type", "eq"}
_SCALAR_RULES: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "gt", "ge")},
    **dict.fromkeys(_SAME, np.asarray),
    **{"div": np.divide, "max": np.maximum, "floor": np.floor},
}
_OUTSIDE = 1  # Among the readers of a value: anything that is not in a branch.


@dataclasses.dataclass(eq=False)
class Branch:
    """`sum` adds `out` to `shortcut`. `out` is computed from `origin`, which the shortcut holds."""

    sum: Node
    shortcut: int
    out: int
    origin: int
    shape: tuple[int, ...]
    bit: int
    nodes: list[Node] = dataclasses.field(default_factory=list)
    inputs: list[int] = dataclasses.field(default_factory=list)
    writes: list[int] = dataclasses.field(default_factory=list)  # Positions of state outputs.
    work: float = 0
    mask: Node | None = None  # Where the model drops the branch by itself.
    escape: Node | None = None  # What makes a value that is needed outside.

    @property
    def problem(self) -> str:
        """Why it cannot be gated, if so."""
        if read_marks(self.sum.path):
            return "it is behind a gate of jaxreg's already. Use only one of the two"
        if self.mask:
            return (
                f"its branch already has a random mask for each example, at {self.mask.source}. "
                "Set the model's own stochastic depth rate to 0"
            )
        if self.escape:
            return (
                f"a value from {self.escape.source} escapes its branch, and would be missing when "
                "the branch is dropped. Do not return that value, or put it in a leaf of state= "
                "that only this branch writes"
            )
        return ""


class Plan:
    """The residuals of one graph. Each `scan` or `checkpoint` that holds some has a plan too.

    Args:
      graph: The graph.
      x: The inputs that depend on `x`.
      results: The positions of the outputs that the model returns.
      state: The positions of the outputs that are state, each with the input that it replaces,
        if the graph has that input. Other outputs are not needed.
    """

    def __init__(
        self,
        graph: Graph,
        x: Iterable[int],
        results: Collection[int],
        state: Mapping[int, int | None],
    ) -> None:
        self.graph, self.results, self.state = graph, results, state
        self.branches: dict[Node, Branch] = {}
        self.inner: dict[Node, Plan] = {}
        self.passed_over: list[tuple[Node, str]] = []
        self.from_x = set(x)
        for node in graph.nodes:
            if not self.from_x.isdisjoint(node.ins):
                self.from_x.update(node.outs)
        self._returned = {graph.outputs[i]: _OUTSIDE for i in results}
        self._main = self._readers(self._returned)
        self._users: dict[int, list[Node]] = collections.defaultdict(list)
        for node in graph.nodes:
            for value in node.ins:
                self._users[value].append(node)
        self._find_sums()
        self._divide()

    def __iter__(self) -> Iterator[tuple[Branch, tuple[int, ...]]]:
        """Each gate in the order of execution, with its step in each scan around it."""
        for node in self.steps:
            if node in self.branches:
                yield self.branches[node], ()
            elif node in self.inner:
                scanned = node.name == "scan"
                gates = list(self.inner[node])
                for step in range(node.eqn.params["length"] if scanned else 1):
                    yield from ((gate, (step,) * scanned + steps) for gate, steps in gates)

    @functools.cached_property
    def count(self) -> int:
        return sum(1 for _ in self)

    @property
    def work(self) -> float:
        """Of all that the outputs need."""
        return self.graph.work(self._owner)

    # Which sums are residual.

    def _find_sums(self) -> None:
        graph = self.graph
        nodes = [node for node in graph.nodes if any(v in self._main for v in node.outs)]
        addends = (v for node in nodes if node.name == "add" for v in node.ins if v in self.from_x)
        self._bit = {v: 1 << i for i, v in enumerate(dict.fromkeys(map(self._root, addends)))}
        # For each value, the addends that lead to it: at all, by real work, through a residual.
        self._reach = collections.defaultdict(int, self._bit)
        self._worked: dict[int, int] = collections.defaultdict(int)
        self._enclosed: dict[int, int] = collections.defaultdict(int)
        self._last_work: dict[int, int] = collections.defaultdict(int)
        for node in nodes:
            if self.from_x.isdisjoint(node.ins):
                continue
            reach, worked, enclosed = (
                _union(sets[v] for v in node.ins)
                for sets in (self._reach, self._worked, self._enclosed)
            )
            if works := graph.work([node]):
                worked = reach
                self._look_inside(node)
                enclosed |= reach if node in self.inner else 0
            elif node.name == "add" and (branch := self._examine(node)):
                self.branches[node] = branch
                worked = self._worked[branch.shortcut]
                enclosed |= self._reach[branch.origin]
            for v in node.outs:
                self._last_work[v] = v if works else max(self._last_work[u] for u in node.ins)
                self._reach[v] |= reach
                self._worked[v], self._enclosed[v] = worked, enclosed

    def _examine(self, node: Node) -> Branch | None:
        graph, (total,) = self.graph, node.outs
        if not (self.from_x.issuperset(node.ins) and _is_inexact(graph, total)):
            return None
        related = (
            (shortcut, out, origin)
            for shortcut, out in (node.ins, node.ins[::-1])
            for origin in self._origins(shortcut)
            if self._reach[out] & self._bit[origin] and graph.size(shortcut) == graph.size(total)
        )
        shortcut, out, origin = next(related, (0, 0, None))
        if origin is None and len({self._last_work[v] for v in node.ins}) == 1:
            return None  # Such as a sum within a norm. Nobody takes it for a residual.
        if origin is None:
            reason = "neither side is computed from the other, as with a projected shortcut"
        elif self._enclosed[out] & self._bit[origin]:
            reason = "a long skip that encloses other residuals"
        elif not self._worked[out] & self._bit[origin]:
            reason = "no matmul, convolution or pooling in the branch"
        elif self._is_low_rank(out, origin):
            reason = "a low-rank adapter"
        else:
            shape, bit = graph.types[total].shape, 2 << len(self.branches)
            branch = Branch(node, shortcut, out, origin, shape, bit)
            branch.mask = self._own_mask(branch)
            return branch
        self.passed_over.append((node, reason))
        return None

    def _root(self, value: int) -> int:
        """The earliest value that holds the same numbers."""
        graph = self.graph
        while node := graph.maker.get(value):
            if node.name == "select_n" and (same := self._guarded(node)) is not None:
                value = same
                continue
            sources = [v for v in node.ins if v in self.from_x]
            if len(sources) != 1 or node.name not in _SCALINGS:
                break
            (source,) = sources
            if graph.size(source) != graph.size(value) or not _is_inexact(graph, source):
                break
            if node.name not in _SAME and not self._is_switched_off(node, source):
                break
            value = source
        return value

    def _guarded(self, select: Node) -> int | None:
        """`v`, if it chooses between `v` and `stop_gradient(v)`, as a `cond` under `vmap` does."""
        cases = select.ins[1:]
        stopped = [self.graph.maker[v].ins[0] for v in cases if self._makes(v, "stop_gradient")]
        return stopped[0] if len(cases) == 2 and stopped and stopped[0] in cases else None

    def _is_switched_off(self, node: Node, source: int) -> bool:
        """Whether a product or a selection hands on `source`, as a DropPath at rate 0 does."""
        place = node.ins.index(source)
        other, wanted = (0, place - 1) if node.name == "select_n" else (1 - place, 1)
        ends = None if node.name == "div" and place else self._ends(node.ins[other])
        return ends is not None and bool((ends == wanted).all())

    def _origins(self, shortcut: int) -> Iterator[int]:
        """The shortcut, and then `x` if it is only the first part of `x + f(x) + g(x)`."""
        while True:
            yield (root := self._root(shortcut))
            node = self.graph.maker.get(root)
            if not node or node.name != "add" or len(self._users[root]) > 1:
                return
            terms = [v for v in node.ins if v in self.from_x]
            if node not in self.branches and len(terms) != 1:
                return
            shortcut = self.branches[node].shortcut if node in self.branches else terms[0]

    def _chain(self, value: int, origin: int, names: set[str]) -> Iterator[tuple[Node, int]]:
        """Walks back towards `origin` through such nodes, while there is only one way to go."""
        while value != origin and (node := self.graph.maker[value]).name in names:
            # A random choice hands on no data, even if its key has been tied to `x`.
            is_random = node.name == "select_n" and self._is_mask(node.ins[0], node)
            ways = [v for v in node.ins[is_random:] if self._reach[v] & self._bit[origin]]
            if len(ways) != 1:
                return
            yield node, (value := ways[0])

    def _is_low_rank(self, out: int, origin: int) -> bool:
        chain = list(self._chain(out, origin, _LINEAR))
        sizes = [self.graph.size(node.outs[0]) for node, _ in chain if self.graph.work([node])]
        is_linear = bool(chain) and chain[-1][1] == origin
        return is_linear and any(size < self.graph.size(out) for size in sizes[1:])

    def _own_mask(self, branch: Branch) -> Node | None:
        """The node that multiplies the branch, or selects the sum, by one draw for each example."""
        ending = [node for node, _ in self._chain(branch.out, branch.origin, _SCALINGS)]
        for node in self._users[branch.sum.outs[0]]:
            if node.name == "select_n" and branch.origin in map(self._root, node.ins):
                ending.append(node)
        for node in ending:
            factors = [v for v in node.ins if not self._reach[v] & self._bit[branch.origin]]
            for v in node.ins[:1] if node.name == "select_n" else factors:
                if self._is_mask(v, node):
                    ends = self._ends(v)
                    if ends is None or ends[0] != ends[1]:
                        return node
        return None

    def _is_mask(self, value: int, user: Node) -> bool:
        """Whether it comes from a threshold on random numbers that lie along the first axis."""
        graph, wanted, seen = self.graph, [(value, False)], set()
        while wanted:
            seen.add(item := wanted.pop())
            value, is_cut = item
            node = graph.maker.get(value)
            is_column = graph.size(value) == next(iter(graph.types[value].shape), 1)
            if node is None or (is_cut and not is_column):
                continue
            if node.name == "random_bits" and is_cut:
                return graph.size(value) < graph.size(user.outs[0])
            if node.name == "broadcast_in_dim" and graph.size(node.ins[0]) > 1:
                is_simple = node.eqn.params["broadcast_dimensions"][0] == 0
            else:
                is_simple = node.name in _SCALAR_RULES or node.name in _BITWISE
            is_cut |= node.name in _THRESHOLDS and is_column
            wanted += {(v, is_cut) for v in node.ins if is_simple} - seen
        return False

    def _ends(self, value: int, depth: int = 24) -> np.ndarray | None:
        """`value` at the least and the greatest uniform draw, if it depends on nothing else."""
        known, node = self.graph.known.get(value), self.graph.maker.get(value)
        if known is not None and not isinstance(known, jax.core.Tracer):
            is_number = self.graph.size(value) == 1 and not _is_opaque(self.graph, value)
            return np.full(2, np.asarray(known).item()) if is_number else None
        if node and node.name == "bitcast_convert_type" and self._makes(node.ins[0], "or"):
            return np.array([1, 2 - 2.0**-23])  # JAX makes a uniform number as this, less one.
        if not (node and depth) or node.name not in _SCALAR_RULES:
            return None
        operands = []
        for v in node.ins:
            if (ends := self._ends(v, depth - 1)) is None:
                return None
            operands.append(ends + 0.0)
        with np.errstate(all="ignore"):
            return _SCALAR_RULES[node.name](*operands)

    def _makes(self, value: int, name: str) -> bool:
        return value in self.graph.maker and self.graph.maker[value].name == name

    def _look_inside(self, node: Node) -> None:
        is_open = node.name == "remat2" or (node.name == "scan" and not self._scans_data(node))
        if is_open:
            plan = self._inner_plan(node)
            self.passed_over += plan.passed_over
            if plan.count:
                self.inner[node] = plan
            return
        what = "a scan over the data" if node.name == "scan" else node.name.removesuffix("_call")
        for body in node.bodies:
            plan = Plan(body, body.inputs, range(len(body.outputs)), {})
            sums = dict.fromkeys(branch.sum for branch, _ in plan)
            self.passed_over += [(inner, f"inside {what}, which is not opened") for inner in sums]

    def _scans_data(self, node: Node) -> bool:
        """A recurrence over time takes slices of `x`, where a stack takes slices of weights."""
        sliced = node.ins[node.scan_parts()[1] :]
        weights = [v for v in sliced if v not in self.from_x and _is_inexact(self.graph, v)]
        return not weights and not self.from_x.isdisjoint(sliced)

    def _inner_plan(self, node: Node) -> "Plan":
        (body,) = node.bodies
        start, end = node.scan_parts() if node.name == "scan" else (0, 0)
        inside = dict(zip(node.ins, body.inputs, strict=True))
        pairs = zip(node.ins, body.inputs, strict=True)
        x = [*(inner for outer, inner in pairs if outer in self.from_x), *body.inputs[start:end]]
        results: list[int] = []
        state: dict[int, int | None] = {}
        for i, out in enumerate(node.outs):
            leaf, is_carried = self.leaf(out), i < end - start
            old = None if leaf is None else self.state[leaf]
            if leaf is not None and is_carried:
                state[i] = body.inputs[start + i]
            elif leaf is not None and (old is None or set(self._users[old]) <= {node}):
                state[i] = None if old is None else inside.get(old)
            elif is_carried or out in self._needed:
                results.append(i)
        return Plan(body, x, results, state)

    def leaf(self, value: int) -> int | None:
        """The position of `value` among the outputs, if it is state and nothing else."""
        is_only_state = value not in self._main and not self._users[value]
        return self._leaves.get(value) if is_only_state else None

    @functools.cached_property
    def _leaves(self) -> dict[int, int]:
        return {self.graph.outputs[i]: i for i in self.state}

    @functools.cached_property
    def _needed(self) -> set[int]:
        return set(self._readers(self._returned | dict.fromkeys(self._leaves, _OUTSIDE)))

    # What belongs to each branch.

    def _readers(
        self, wanted: Mapping[int, int], effects: Mapping[Node, int] | None = None
    ) -> dict[int, int]:
        """The branches that need each value, given those that need the `wanted` ones."""
        readers = collections.defaultdict(int, wanted)
        self._owner: dict[Node, int] = {}
        for node in reversed(self.graph.nodes):
            owner = _union(readers.get(v, 0) for v in node.outs) | (effects or {}).get(node, 0)
            if not owner:
                continue
            branch = self.branches.get(node)
            if branch or node in self.inner or _touches_refs(self.graph, node):
                owner = _OUTSIDE
            self._owner[node] = owner
            for v in node.ins:
                readers[v] |= branch.bit if branch and v == branch.out else owner
        return dict(readers)

    def _divide(self) -> None:
        """A branch is all that only it needs, with the state and the effects that come from it."""
        graph, by_bit = self.graph, {branch.bit: branch for branch in self.branches.values()}
        leaves, effects = self._written(by_bit)
        wanted = collections.defaultdict(int, self._returned)
        for i in self.state:
            wanted[graph.outputs[i]] |= leaves.get(i, _OUTSIDE)
            if i in leaves:
                by_bit[leaves[i]].writes.append(i)
        self._readers(wanted, effects)
        self.steps = [node for node in graph.nodes if self._owner.get(node, 0) not in (0, *by_bit)]
        for node, owner in self._owner.items():
            if owner in by_bit:
                by_bit[owner].nodes.append(node)
        order = {node: i for i, node in enumerate(graph.nodes)}
        counting = self._counting()
        siblings: dict[int, int] = collections.defaultdict(int)
        for branch in by_bit.values():
            siblings[branch.origin] |= branch.bit
        for branch in by_bit.values():
            branch.work = graph.work(branch.nodes)
            self._connect(branch, order, counting)
            for v in branch.inputs:
                # Parallel branches may share work, which then runs whatever their gates say.
                is_shared = (
                    v in graph.maker and self._owner[graph.maker[v]] & ~siblings[branch.origin]
                )
                if is_shared and self._worked[v] & self._bit[branch.origin]:
                    branch.escape = graph.maker[v]

    def _written(self, by_bit: dict[int, Branch]) -> tuple[dict[int, int], dict[Node, int]]:
        """The branch that writes each leaf of the state, if one does, and that has each effect."""
        graph = self.graph
        readers = self._readers(self._returned)
        # The branches that each value comes from, and the last activation that it needs.
        source = collections.defaultdict(int, {v: r for v, r in readers.items() if r in by_bit})
        latest: dict[int, int] = collections.defaultdict(int)
        effects: dict[Node, int] = {}
        starts: dict[Branch, int] = {}
        for node in graph.nodes:
            if node in self._owner:
                owner = self._owner[node] if self._owner[node] in by_bit else 0
                last = node.outs[0] if not owner and node.outs[0] in self.from_x else 0
            else:
                owner = _union(source[v] for v in node.ins)
                last = max((latest[v] for v in node.ins), default=0)
            for v in node.outs:
                source[v], latest[v] = owner, last
            if owner in by_bit and node in self._owner and node.outs[0] in self.from_x:
                starts.setdefault(by_bit[owner], node.outs[0])
            if _has_effects(node):
                is_inside = owner in by_bit and last < by_bit[owner].sum.outs[0]
                effects[node] = owner if is_inside else _OUTSIDE

        changed = {i: v for i, old in self.state.items() if (v := graph.outputs[i]) != old}
        leaves = {
            i: source[v]
            for i, v in changed.items()
            if source[v] in by_bit and latest[v] < by_bit[source[v]].sum.outs[0]
        }
        readers = self._readers({changed[i]: bit for i, bit in leaves.items()} | self._returned)
        for i, new in changed.items():
            old = self.state[i]
            reader = 0 if old is None else readers.get(old, 0) or self._around(new, starts)
            if reader in by_bit and not latest[new]:
                leaves.setdefault(i, reader)  # Such as the count behind a running mean.
            elif i in leaves and reader & ~leaves[i]:
                del leaves[i]  # Such as a random stream that other layers draw from too.
        return leaves, effects

    def _around(self, value: int, starts: dict[Branch, int]) -> int:
        """The branch in the midst of which `value` is made, such as a count that nothing reads."""
        if value in self.from_x or value not in self.graph.maker:
            return 0
        return next((b.bit for b, start in starts.items() if start < value < b.sum.outs[0]), 0)

    def _counting(self) -> set[Node]:
        """Integers made from nothing, such as `arange(batch)`. Gathered, they would misnumber."""
        nodes: set[Node] = set()
        for node in self.graph.nodes:
            made = (self.graph.maker.get(v) for v in node.ins if v not in self.graph.known)
            is_whole = all(_is_integer(self.graph, v) for v in node.outs)
            if is_whole and nodes.issuperset(made) and not node.eqn.effects:
                nodes.add(node)
        return nodes

    def _connect(self, branch: Branch, order: dict[Node, int], counting: set[Node]) -> None:
        """Lists the inputs. The branch repeats what counts, and what is traced after its sum."""
        graph, nodes, inputs = self.graph, set(branch.nodes), set()
        wanted = [branch.out, *(graph.outputs[i] for i in branch.writes)]
        wanted += [v for node in nodes for v in node.ins]
        while wanted:
            value = wanted.pop()
            node = graph.maker.get(value)
            if value in graph.known or node in nodes:
                continue
            if node and (node in counting or order[node] > order[branch.sum]):
                nodes.add(node)
                wanted += node.ins
            else:
                inputs.add(value)
        branch.nodes, branch.inputs = sorted(nodes, key=order.__getitem__), sorted(inputs)


def masked_sums(jaxpr: core.ClosedJaxpr) -> list[str]:
    """The lines of the residual sums whose branches the program computes and then masks."""
    graph = Graph(jaxpr)
    plan = Plan(graph, graph.inputs, range(len(graph.outputs)), {})
    # The engine's own masks are gates already, and `skip_report` has other advice for them.
    masked = (b for b, _ in plan if b.mask and not read_marks(b.sum.path))
    return list(dict.fromkeys(branch.sum.source for branch in masked))


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _is_inexact(graph: Graph, value: int) -> bool:
    return not _is_opaque(graph, value) and jnp.issubdtype(graph.types[value].dtype, jnp.inexact)


def _is_integer(graph: Graph, value: int) -> bool:
    return not _is_opaque(graph, value) and graph.types[value].dtype.kind == "i"


def _is_opaque(graph: Graph, value: int) -> bool:
    """Keys and tokens are no numbers."""
    return not isinstance(getattr(graph.types[value], "dtype", None), np.dtype)


def _touches_refs(graph: Graph, node: Node) -> bool:
    """Such a node stays in its place, since the order of reads and writes matters."""
    return bool(node.eqn.effects) and any(
        isinstance(graph.types[v], jax.ref.AbstractRef) for v in (*node.ins, *node.outs)
    )


def _has_effects(node: Node) -> bool:
    # JAX marks collectives with an effect, but they may move like any other operation.
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in node.eqn.effects)
