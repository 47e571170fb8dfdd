"""A traced model as a graph of numbered values, which the other passes search and run in parts.

Every `jit` and every checkpoint is inlined, so no pass can be misled by where one begins or ends.
A node remembers the checkpoints around it, and `steps.run` puts them back. A scan stays one node,
whose body is a graph of its own. The values of all graphs share one numbering, in which an operand
comes before its result. Values are numbers and not objects, so that the graph has no cycle, and
lets go of the model's arrays as soon as it is dropped.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from jaxreg._jax import jaxpr as ops
from jaxreg._jax.rewriting import type_of

Value = int
# The name of a node that is no equation of the model's. It hands its operand on to a scan's carry,
# to an output or into the state, so that this one use of a value can be gated and no other.
HAND_ON = "hand on"
_FRAMEWORKS = ("jax", "flax", "equinox", "keras", "jaxreg._depth", "jaxreg._jax")


@dataclasses.dataclass(eq=False)
class Checkpoint:
    """One call of `jax.checkpoint`."""

    options: ops.Params


@dataclasses.dataclass(frozen=True)
class Place:
    """What stands around a node: all `calls`, of which the last `inlined` are in its own graph."""

    calls: tuple[core.JaxprEqn, ...] = ()
    inlined: int = 0
    checkpoints: tuple[Checkpoint, ...] = ()


@dataclasses.dataclass(eq=False)
class Node:
    """One equation, with the graphs of the programs that it holds."""

    name: str
    eqn: core.JaxprEqn
    ins: list[Value]
    outs: list[Value]
    place: Place
    bodies: Sequence["Graph"] = ()

    @property
    def params(self) -> ops.Params:
        return self.eqn.params

    @property
    def scan(self) -> ops.Scan:
        return ops.Scan.of(self.eqn)

    @property
    def has_effects(self) -> bool:
        return self.name != HAND_ON and ops.has_effects(self.eqn)

    def operands_for(self, out: Value) -> list[Value]:
        """All of them, but that a barrier or the like hands on each of several arrays apart."""
        return [self.ins[self.outs.index(out)]] if self.name in ops.RELABELS else self.ins

    @functools.cached_property
    def source(self) -> str:
        """The nearest line of the model's own code."""
        stacks: Any = (eqn.source_info.traceback for eqn in (self.eqn, *self.place.calls[::-1]))
        frames = (frame for stack in stacks if stack for frame in stack.frames)
        return own_line((f.file_name, f.line_num, f.function_name) for f in frames)

    @property
    def path(self) -> str:
        """The named scopes around it, which Linen, Haiku and Keras set for each module."""
        stacks = (str(eqn.source_info.name_stack) for eqn in (*self.place.calls, self.eqn))
        return "/".join(filter(None, stacks))

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """The scopes, the line and the XLA metadata under which the model made this call."""
        calls, names = self.place.calls, source_info_util.current_name_stack()
        for eqn in (*calls[len(calls) - self.place.inlined :], self.eqn):
            names += eqn.source_info.name_stack
        traceback = self.eqn.source_info.traceback
        with source_info_util.user_context(traceback, name_stack=names), self.eqn.ctx.manager:
            yield

    def __call__(self, *args: jax.Array, params: ops.Params | None = None) -> Sequence[jax.Array]:
        if self.name == HAND_ON:
            return args
        with self.context():
            args = tuple(map(_indexable, args)) if self.name in ops.CUSTOM else args
            return ops.bind(self.eqn if params is None else self.eqn.replace(params=params), *args)


@dataclasses.dataclass(eq=False)
class Graph:
    """The model, or the body of one of its nodes."""

    inputs: list[Value]
    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Literal:
    """It becomes a value anew at each use, so that a number never ties two branches together."""

    value: jax.Array
    aval: jax.core.AbstractValue


_Wire = Value | _Literal
Use = tuple[core.JaxprEqn, tuple[core.JaxprEqn, ...], int]  # An equation, its calls, an operand.


class Program:
    """A jaxpr's `graph`, and what is known of each value in it or in the bodies of its nodes.

    Args:
      jaxpr: The program.
      set_apart: Further uses that their value is handed on to.

    Attributes:
      types: The abstract value of each.
      known: The constants, and whatever else the function closed over.
      maker: The node that computes a value. Inputs and constants have none.
      users: The nodes that read it.
      sources: The values that it is computed from. These edges lead into and out of bodies.
      sinks: The same edges, in the other direction.
    """

    def __init__(self, jaxpr: ops.Jaxpr, set_apart: Collection[Use] = ()) -> None:
        self._set_apart = set_apart
        self.types: list[Any] = []
        self.known: dict[Value, jax.Array] = {}
        self.maker: dict[Value, Node] = {}
        self.users: dict[Value, list[Node]] = collections.defaultdict(list)
        self.sources: dict[Value, list[Value]] = collections.defaultdict(list)
        self.sinks: dict[Value, list[Value]] = collections.defaultdict(list)
        self._work: dict[Node, tuple[float, frozenset[str]]] = {}
        self.graph = self._graph(jaxpr, Place())

    def shape(self, value: Value) -> ops.Shape:
        return getattr(self.types[value], "shape", ())

    def size(self, value: Value) -> int:
        return math.prod(self.shape(value))

    def is_array(self, value: Value) -> bool:
        """Whether it is a constant that the model was given or built, and no plain number."""
        known = self.known.get(value)
        return known is not None and (isinstance(known, jax.Array) or bool(self.shape(value)))

    def is_ref(self, value: Value) -> bool:
        return isinstance(self.types[value], jax.ref.AbstractRef)

    def has_dtype(self, value: Value, kind: type) -> bool:
        dtype = getattr(self.types[value], "dtype", None)
        return isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, kind)

    def is_inexact(self, value: Value) -> bool:
        return self.has_dtype(value, jnp.inexact)

    def made_by(self, value: Value, *names: str) -> Node | None:
        node = self.maker.get(value)
        return node if node and node.name in names else None

    def holder(self, value: Value) -> Value | None:
        """The operand that holds the same numbers, if `value` is only a cast or a move of it."""
        node = self.maker.get(value)
        if node is None or not (node.name in ops.KEEPS_NUMBERS or node.name == HAND_ON):
            return None
        operand = node.ins[node.outs.index(value)]
        is_rounded = self.is_inexact(operand) != self.is_inexact(value)
        return None if is_rounded or self.size(operand) != self.size(value) else operand

    def links(self, node: Node) -> list[ops.Link]:
        if ops.draws_jointly(node.name, (self.types[value] for value in node.ins)):
            return []
        ins, outs = list(map(self.shape, node.ins)), list(map(self.shape, node.outs))
        return ops.links(node.name, node.params, ins, outs)

    def upstream(self, values: Iterable[Value], stop: Collection[Value] = ()) -> set[Value]:
        """`values` and all that they are computed from, but not what lies behind `stop`."""
        return walk(values, lambda value: () if value in stop else self.sources.get(value, ()))

    def downstream(self, values: Iterable[Value], stop: Collection[Value] = ()) -> set[Value]:
        return walk(values, lambda value: () if value in stop else self.sinks.get(value, ()))

    def operands_behind(self, node: Node, out: Value) -> set[Value]:
        """Those that one result of a node is computed from. For a loop, that may be few."""
        operands = set(node.ins)
        return operands & self.upstream([out], stop=operands)

    def flops(self, nodes: Iterable[Node]) -> float:
        """Of matmuls, convolutions and poolings."""
        return sum(self._measured(node)[0] for node in nodes)

    def uncounted(self, nodes: Iterable[Node]) -> set[str]:
        """The names of the operations whose work `flops` leaves out, wholly or in part."""
        return {name for node in nodes for name in self._measured(node)[1]}

    def does_work(self, node: Node) -> bool:
        return any(self._measured(node))

    def _measured(self, node: Node) -> tuple[float, frozenset[str]]:
        if node not in self._work:
            uncounted = {node.name} & ops.UNCOUNTED
            if node.bodies:
                runs = ops.runs_of_body(node.eqn)
                flops = max(self.flops(body.nodes) for body in node.bodies)
                uncounted |= self.uncounted(inner for body in node.bodies for inner in body.nodes)
                uncounted |= {node.name} if flops and runs is None else set()
                flops *= 1 if runs is None else runs
            else:
                ins, out = list(map(self.shape, node.ins)), node.outs and self.shape(node.outs[0])
                flops = ops.flops(node.name, node.params, ins, tuple(out))
            self._work[node] = flops, frozenset(uncounted)
        return self._work[node]

    # How it is built.

    def _graph(self, jaxpr: ops.Jaxpr, place: Place) -> Graph:
        inner, consts = ops.opened(jaxpr)
        variables = [*inner.constvars, *inner.invars][len(consts) :]
        graph = Graph([self._value(var.aval) for var in variables])
        graph.outputs = list(map(self._used, self._inline(graph, jaxpr, graph.inputs, place)))
        return graph

    def _value(self, aval: object) -> Value:
        self.types.append(aval)
        return len(self.types) - 1

    def _used(self, wire: _Wire) -> Value:
        if isinstance(wire, Value):
            return wire
        value = self._value(wire.aval)
        self.known[value] = wire.value
        return value

    def _inline(
        self, graph: Graph, jaxpr: ops.Jaxpr, args: Sequence[_Wire], place: Place
    ) -> list[_Wire]:
        inner, consts = ops.opened(jaxpr)
        given = [*(self._used(_Literal(const, jax.typeof(const))) for const in consts), *args]
        wires = dict(zip([*inner.constvars, *inner.invars], given, strict=True))

        def read(atom: core.Var | core.Literal) -> _Wire:
            return _Literal(atom.val, atom.aval) if isinstance(atom, core.Literal) else wires[atom]

        for eqn in inner.eqns:
            outs = self._equation(graph, eqn, list(map(read, eqn.invars)), place)
            wires.update(zip(eqn.outvars, outs, strict=True))
        return list(map(read, inner.outvars))

    def _equation(
        self, graph: Graph, eqn: core.JaxprEqn, ins: list[_Wire], place: Place
    ) -> Sequence[_Wire]:
        name, programs = ops.name_of(eqn), ops.programs(eqn)
        inside = Place((*place.calls, eqn), place.inlined + 1, place.checkpoints)
        if name == ops.JIT:
            before, after = ops.jit_shardings(eqn)
            outs = self._inline(
                graph, programs[0], self._placed(graph, ins, before, inside), inside
            )
            return self._placed(graph, outs, after, inside)
        if name == ops.CHECKPOINT:
            checkpoints = (*place.checkpoints, Checkpoint(ops.checkpoint_options(eqn)))
            inside = dataclasses.replace(inside, checkpoints=checkpoints)
            return self._inline(graph, programs[0], ins, inside)
        if name == ops.DROPOUT and self._may_drop_examples(eqn, ins[1]):  # That must be seen.
            return self._inline(graph, formula_of(eqn), ins, inside)
        operands = list(map(self._used, ins))
        for i, value in enumerate(operands):
            if (eqn, place.calls, i) in self._set_apart:
                operands[i] = self.handed_on(graph, value, eqn, place)
        if name == ops.SCAN:
            return self._scan(graph, eqn, operands, place)
        bodies = [self._graph(program, Place(inside.calls)) for program in programs]
        node = self._node(graph, name, eqn, operands, [var.aval for var in eqn.outvars], place)
        node.bodies = bodies
        refs = filter(self.is_ref, operands)  # A read depends on whatever may have been written.
        self._connect(operands, list(refs))
        if name == ops.WHILE:
            self._connect_while(node)
        elif name == ops.COND:
            self._connect(operands[:1], node.outs)
            for body in bodies:
                self._connect_each(operands[1:], body.inputs)
                self._connect_each(body.outputs, node.outs)
        elif name in ops.RELABELS:
            self._connect_each(operands, node.outs)
        else:
            connect = self._connect_each if name in ops.CALLS else self._connect
            for body in bodies:
                connect(operands, body.inputs)
            self._connect([*operands, *(v for body in bodies for v in body.outputs)], node.outs)
        return node.outs

    def _may_drop_examples(self, dropout: core.JaxprEqn, x: _Wire) -> bool:
        """Whether its mask has shared axes, or `x` is no array of features, as `ones(...)` is."""
        shape, mask = (type_of(var).shape for var in dropout.outvars)
        if shape != mask or len(shape) < 2 or shape[-1] == 1 or isinstance(x, _Literal):
            return True
        while node := self.made_by(x, *ops.KEEPS_NUMBERS):
            x = node.ins[0]
        return x in self.known

    def _connect_while(self, node: Node) -> None:
        """The operands are those of the condition, those of the body, and the carry of both."""
        condition, body = node.bodies
        own, shared = len(node.ins) - len(body.inputs), len(body.inputs) - len(node.outs)
        first = node.ins[own + shared :]
        self._connect_each([*node.ins[:own], *first], condition.inputs)
        self._connect_each(node.ins[own:], body.inputs)
        self._connect_each(first, node.outs)
        for carry in (condition.inputs[own:], body.inputs[shared:], node.outs):
            self._connect_each(body.outputs, carry)
        self._connect(condition.outputs, node.outs)

    def _scan(
        self, graph: Graph, eqn: core.JaxprEqn, operands: list[Value], place: Place
    ) -> list[Value]:
        scan, inside = ops.Scan.of(eqn), Place((*place.calls, eqn))
        shared, given, stacks = scan.operands(operands)
        first = [self.handed_on(graph, value, eqn, place) for value in given]
        body = self._graph(ops.programs(eqn)[0], inside)
        last, slices = scan.results(body.outputs)
        _, carry, sliced = scan.operands(body.inputs)
        # What is only passed through, as NNX does with the weights, goes around the scan.
        stack_of = dict(zip(sliced, stacks, strict=True))
        passed = [given[i] if last[i] == carry[i] else None for i in range(scan.carried)]
        passed += map(stack_of.get, slices)
        body.outputs = [self.handed_on(body, value, eqn, inside) for value in (*last, *slices)]
        ins, avals = [*shared, *first, *stacks], [var.aval for var in eqn.outvars]
        node = self._node(graph, ops.SCAN, eqn, ins, avals, place)
        node.bodies = [body]
        self._connect_each(ins, body.inputs)
        self._connect_each(body.outputs[: scan.carried], carry)
        self._connect_each(body.outputs, node.outs)
        return [out if own is None else own for out, own in zip(node.outs, passed, strict=True)]

    def handed_on(self, graph: Graph, value: Value, eqn: core.JaxprEqn, place: Place) -> Value:
        """A new value, equal to `value`. Only the builders of a graph call this."""
        node = self._node(graph, HAND_ON, eqn, [value], [self.types[value]], place)
        self._connect([value], node.outs)
        return node.outs[0]

    def _node(
        self,
        graph: Graph,
        name: str,
        eqn: core.JaxprEqn,
        ins: list[Value],
        avals: Sequence[object],
        place: Place,
    ) -> Node:
        node = Node(name, eqn, ins, list(map(self._value, avals)), place)
        graph.nodes.append(node)
        self.maker.update(dict.fromkeys(node.outs, node))
        for value in ins:
            self.users[value].append(node)
        return node

    def _connect(self, sources: Sequence[Value], sinks: Sequence[Value]) -> None:
        for sink in sinks:
            self.sources[sink] += sources
        for source in sources:
            self.sinks[source] += sinks

    def _connect_each(self, sources: Sequence[Value], sinks: Sequence[Value]) -> None:
        for source, sink in zip(sources, sinks, strict=True):
            self._connect([source], [sink])

    def _placed(
        self, graph: Graph, wires: list[_Wire], shardings: Sequence[object], place: Place
    ) -> list[_Wire]:
        """The shardings of an inlined `jit` stay, as constraints."""
        placed = list(wires)
        for i, (wire, sharding) in enumerate(zip(wires, shardings, strict=True)):
            if isinstance(sharding, jax.NamedSharding) and isinstance(wire, Value):
                put: Callable[..., jax.Array]
                put = jax.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
                jaxpr = jax.make_jaxpr(put, static_argnums=1)(self.types[wire], sharding)
                (placed[i],) = self._inline(graph, jaxpr, [wire], place)
        return placed


def _indexable(value: jax.Array) -> jax.Array:
    """A custom rule, such as odeint's, may index a constant by a tracer. NumPy would refuse."""
    if isinstance(value, jax.Array | jax.Ref) or not np.ndim(value):
        return value
    with jax.ensure_compile_time_eval():
        return jnp.asarray(value)


def with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, each followed by those in its bodies."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from with_bodies(body.nodes)


def formula_of(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
    """The definition of one of jaxreg's own primitives."""
    with eqn.ctx.manager:
        formula = functools.partial(ops.formulas[eqn.primitive.name], **eqn.params)
        return jax.make_jaxpr(formula)(*(var.aval for var in eqn.invars))


def walk(values: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> set[Value]:
    """The values, and all that they lead to. `step` gives the next ones from each."""
    seen = set(values)
    waiting = list(seen)
    while waiting:
        new = set(step(waiting.pop())) - seen
        seen |= new
        waiting += new
    return seen


def own_line(frames: Iterable[tuple[str, int | None, str]]) -> str:
    """The first of these files, lines and functions that is not in a framework."""
    loaded = filter(None, map(sys.modules.get, _FRAMEWORKS))
    skipped = (*(module.__path__[0] + os.sep for module in loaded), contextlib.__file__)
    own = (frame for frame in frames if not frame[0].startswith(skipped))
    return next(("{}:{} ({})".format(*frame) for frame in own), "an unknown line")
