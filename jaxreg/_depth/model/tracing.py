"""Traces the user's model, and says which of its values depend on `x` and which make its result."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
from jax.interpreters import partial_eval as pe

from jaxreg._core.key_order import KeyOrder
from jaxreg._core.types import BranchState, Fn, Stream, WithState
from jaxreg._depth.gate.arms import pair
from jaxreg._depth.gate.state import by_path, paired, same_structure
from jaxreg._depth.gate.streams import fresh
from jaxreg._depth.model.graph import Graph, Node, Place, Program, Use, Value
from jaxreg._flax.closures import refuse_captured_state
from jaxreg._jax import jaxpr as ops
from jaxreg._jax.tracing import TreeDef

Call = Callable[[Stream, BranchState], WithState]  # call(x, state) -> (y, state)

_CAPTURED = (
    "fn changes a Flax module that it closes over (batch statistics, RNG counters, sown values or "
    "new parameters), which a gate cannot undo. Pass the module to gate_residuals(key, fn, module, "
    "x, ...) of jaxreg.nnx or jaxreg.linen, and use only the module that fn receives. For the "
    "table, use their find_residuals(fn, module, x)."
)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A leaf of the state that the model replaces. One that it sows has no `old` value."""

    path: str
    new: Value
    old: Value | None

    def __str__(self) -> str:
        return f"state {self.path}".strip()


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """A model as a program. Its inputs are the leaves of `x` and then those of the state.

    Attributes:
      x: The inputs that are leaves of `x`.
      from_x: The values that depend on them.
      main: The values that the result needs. The others serve only the state, or an effect.
      leaves: What changes of the state.
      tree: The structure of `(y, state)`, whose leaves are the graph's outputs.
      order: That of the keys of the dicts in it.
    """

    program: Program
    x: Sequence[Value]
    from_x: frozenset[Value]
    main: frozenset[Value]
    leaves: Sequence[Leaf] = ()
    tree: TreeDef = None
    order: KeyOrder = dataclasses.field(default_factory=lambda: KeyOrder(None))

    @classmethod
    def of(cls, call: Call, x: Stream, state: BranchState) -> "Trace":
        orders = []

        # A fresh function defeats JAX's trace cache, which cannot see that a closure has changed.
        def model(x: Stream, state: BranchState) -> WithState:
            result = call(x, state)
            orders.append(KeyOrder(result))
            return result

        with refuse_captured_state(_CAPTURED), ops.readable_programs():
            closed, (y, after) = jax.make_jaxpr(model, return_shape=True)(x, state)
        read = functools.partial(cls._read, x=x, state=state, y=y, after=after)
        live = _without_dead_code(closed)
        found = read(Program(live))
        # Which uses serve only the state is known once the graph stands.
        shared = found._shared_pieces()
        found = read(Program(live, shared)) if shared else found
        return dataclasses.replace(found, order=orders[0])

    @classmethod
    def _read(
        cls, program: Program, x: Stream, state: BranchState, y: Stream, after: BranchState
    ) -> "Trace":
        graph = program.graph
        count, results = len(jax.tree.leaves(x)), len(jax.tree.leaves(y))
        olds = dict(zip(by_path(state), graph.inputs[count:], strict=True))
        olds = paired(olds, by_path(after))
        leaves, inputs = [], set(graph.inputs)
        for i, path in enumerate(by_path(after), results):
            # It may also take another leaf's old value, as `previous = current` does.
            is_new = (
                graph.outputs[i] != olds[path] if path in olds else graph.outputs[i] not in inputs
            )
            if graph.nodes and is_new:
                maker = program.maker.get(graph.outputs[i], graph.nodes[0])  # A constant has none.
                place = Place(maker.place.calls)
                graph.outputs[i] = program.handed_on(graph, graph.outputs[i], maker.eqn, place)
                leaves.append(Leaf(path, graph.outputs[i], olds.get(path)))
        from_x = frozenset(program.downstream(graph.inputs[:count]))
        main = frozenset(program.upstream(graph.outputs[:results]))
        tree = jax.tree.structure((y, after))
        return cls(program, graph.inputs[:count], from_x, main, leaves, tree)

    def _shared_pieces(self) -> set[Use]:
        """Where the state is put together from a value that something else reads too."""
        program = self.program
        stored = program.upstream((leaf.new for leaf in self.leaves), stop=self.main) - self.main
        uses = set()
        for node in filter(
            None, (program.made_by(v, ops.ADD, *ops.JOINS, *ops.UPDATES) for v in stored)
        ):
            for i, piece in enumerate(node.ins[:1] if node.name in ops.UPDATES else node.ins):
                is_shared = piece in self.main or len(program.users[piece]) > 1
                # What is stacked may be a count, which follows a gate too.
                if is_shared and (piece in self.from_x or node.name in ops.JOINS):
                    uses.add((node.eqn, node.place.calls, i))
        return uses

    def result(self, outputs: Iterable[object]) -> WithState:
        """`(y, state)`, from the values of the graph's outputs."""
        return self.order.restore(self.tree.unflatten(outputs))

    @property
    def graph(self) -> Graph:
        return self.program.graph

    @functools.cached_property
    def draws(self) -> set[Value]:
        names = {*ops.RANDOM, ops.DROPOUT}
        return {value for value, node in self.program.maker.items() if node.name in names}

    @functools.cached_property
    def from_draws(self) -> set[Value]:
        return self.program.downstream(self.draws)

    @functools.cached_property
    def worked(self) -> set[Value]:
        """The results of matmuls and other real work, in whichever body that stands."""
        makers = self.program.maker.items()
        return {v for v, node in makers if not node.bodies and self.program.does_work(node)}

    def is_main(self, node: Node) -> bool:
        return not self.main.isdisjoint(node.outs)

    def reads_x(self, node: Node) -> bool:
        return not self.from_x.isdisjoint(node.ins)

    def reads_old(self, leaf: Leaf) -> bool:
        return leaf.old is not None and leaf.new in self.program.downstream([leaf.old])


def _without_dead_code(closed: ops.Jaxpr) -> ops.Jaxpr:
    """What the model computes and throws away, even inside a scan, must not tie branches down."""
    jaxpr, consts = ops.opened(closed)
    live, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return closed.replace(jaxpr=live) if consts else live


def with_state(fn: Fn, args: Sequence[object], state: BranchState) -> Call:
    """`fn` as `call(x, state) -> (y, state)`, whether it has state or not."""
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}, but must be a function of x.")
    if state is None:
        return lambda x, state: (fn(x, *args), None)

    def call(x: Stream, state: BranchState) -> WithState:
        y, new = pair(fn(x, *args, state=fresh(state)), "With state=, fn", "(y, state)")
        return y, same_structure(new, state, "fn")

    return call
