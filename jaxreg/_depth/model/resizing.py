"""Where the batch is in each value of a traced model, and its branches at fewer rows.

Both come from a second trace at twice the batch size: what doubles is the batch.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxreg._depth.model.graph import Graph, Node, Values
from jaxreg._jax.backend import Param
from jaxreg._jax.tracing import is_traced


class Layout(NamedTuple):
    """The batch is on `axis`, perhaps merged with others, as the windows of a Swin are.

    Each example then has runs of `run` entries there. 0 stands for an order that is not known.
    """

    axis: int
    run: int

    def to_rows(self, value: jax.Array, rows: int | None) -> jax.Array:
        """`value` with one entry for each example on its first axis."""
        if self == WHOLE:
            return value[None]
        value = jnp.moveaxis(value, self.axis, 0)
        if len(value) == rows:
            return value
        return value.reshape(-1, rows, self.run, *value.shape[1:]).swapaxes(0, 1)

    def from_rows(self, value: jax.Array, ndim: int) -> jax.Array:
        if self == WHOLE:
            return value[0]
        if value.ndim > ndim:
            value = value.swapaxes(0, 1).reshape(-1, *value.shape[3:])
        return jnp.moveaxis(value, 0, self.axis)


WHOLE = Layout(axis=-1, run=1)  # All of the array belongs to one example.


def layouts(graph: Graph, double: Graph, rows: int, runs: Mapping[int, int]) -> dict[int, Layout]:
    """The layout of each value that has a batch. `runs` has those of merged inputs."""
    found: dict[int, Layout] = {}
    for value, (small, large) in enumerate(zip(graph.types, double.types, strict=True)):
        before, after = _shape(small), _shape(large)
        if before == after:
            continue
        axis, *others = (i for i in range(len(before)) if before[i] != after[i])
        size, node = before[axis], graph.maker.get(value)
        sources = [
            (graph.types[v].shape, found[v]) for v in (node.ins if node else ()) if v in found
        ]
        if others or size % rows or after[axis] != 2 * size:
            run = 0
        elif node and node.name == "reshape" and sources and not node.eqn.params["dimensions"]:
            # A reshape keeps the distance from one example to the next.
            shape, layout = sources[0]
            stride = layout.run * math.prod(shape[layout.axis + 1 :])
            run, rest = divmod(stride, math.prod(before[axis + 1 :]) or 1)
            run = run if run and not rest and size % (rows * run) == 0 else 0
        elif alike := {layout.run for shape, layout in sources if shape[layout.axis] == size}:
            run = max(alike) if len(alike - {0}) == 1 else 0
        else:
            run = runs.get(value, int(size == rows))
        found[value] = Layout(axis, run)
    return found


def difference(graph: Graph, other: Graph) -> Node | None:
    """The first node at which two traces differ in more than sizes."""

    def outline(graph: Graph, node: Node) -> object:
        ranks = [len(_shape(graph.types[v])) for v in (*node.ins, *node.outs)]
        return node.name, node.ins, node.outs, ranks

    for node, twin in zip(graph.nodes, other.nodes, strict=False):
        if outline(graph, node) != outline(other, twin):
            return node
        if node.name in ("scan", "remat2") and (inner := difference(*node.bodies, *twin.bodies)):
            return inner
    if (len(graph.nodes), graph.outputs) == (len(other.nodes), other.outputs):
        return None
    longer = max(graph.nodes, other.nodes, key=len)
    return longer[min(len(graph.nodes), len(other.nodes), len(longer) - 1)]


def twin(node: Node, graph: Graph, other: Graph) -> Node:
    """The node of another trace that stands where `node` does."""
    return other.maker[node.outs[0]] if node.outs else other.nodes[graph.nodes.index(node)]


class NotProportional(Exception):
    """Something depends on the batch size in a way that two traces do not settle."""


def resized(
    nodes: Sequence[Node], graph: Graph, double: Graph, ratio: Fraction, *, check_rules: bool = True
) -> tuple[list[Node], Values]:
    """`nodes` and their constants for `ratio` times the rows, with no further trace of the model.

    A model with a rate for each gate would otherwise be traced once for each.
    """
    known = {
        v: _constant(graph.known[v], double.known[v], ratio)
        for node in nodes
        for v in node.ins
        if v in graph.known
    }
    return [_node(node, twin(node, graph, double), ratio, check_rules) for node in nodes], known


def _node(node: Node, other: Node, ratio: Fraction, check_rules: bool) -> Node:
    bodies = list(zip(node.bodies, other.bodies, strict=True))
    if node.name == "remat2":
        return dataclasses.replace(node, bodies=[_graph(*bodies[0], ratio, check_rules)])
    if node.name == "custom_jvp_call":
        return dataclasses.replace(node, replacement=_custom_jvp(node, other, ratio, check_rules))
    if any(body.types != large.types for body, large in bodies):
        raise NotProportional(node.source)
    params = {k: _scaled(v, other.eqn.params[k], ratio) for k, v in node.eqn.params.items()}
    return dataclasses.replace(node, eqn=node.eqn.replace(params=params))


def _graph(graph: Graph, double: Graph, ratio: Fraction, check_rules: bool) -> Graph:
    if node := difference(graph, double):
        raise NotProportional(node.source)
    nodes, known = resized(graph.nodes, graph, double, ratio, check_rules=check_rules)
    for v in graph.known.keys() - known.keys():
        known[v] = _constant(graph.known[v], double.known[v], ratio)
    return graph.with_nodes(nodes, known)


def _custom_jvp(
    node: Node, other: Node, ratio: Fraction, check_rules: bool
) -> Callable[..., Sequence[jax.Array]]:
    """The function and its rule are resized apart, so the rule stays in force. ReLU is one."""
    types = [node.bodies[0].types[v] for v in node.bodies[0].inputs]
    if node.eqn.params["num_consts"] or any(t.to_tangent_aval().dtype != t.dtype for t in types):
        raise NotProportional(node.source)

    def trace_rule(node: Node) -> Graph:
        primals = [var.aval for var in node.eqn.invars]
        jaxpr = jax.make_jaxpr(functools.partial(jax.jvp, node))(primals, primals)
        if any(map(is_traced, jaxpr.consts)):
            raise NotProportional(node.source)
        return Graph(jaxpr)

    # A rule may call its own function, so deeper ones wait until they are needed.
    @functools.cache
    def rule() -> Graph:
        return _graph(trace_rule(node), trace_rule(other), ratio, check_rules=False)

    def jvp(
        primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        flat = rule()(*primals, *tangents)
        return flat[: len(node.outs)], flat[len(node.outs) :]

    body = _graph(node.bodies[0], other.bodies[0], ratio, check_rules)
    function = jax.custom_jvp(lambda *args: body(*args))
    function.defjvp(jvp)
    if check_rules:
        rule()
    return function


def _scaled(small: Param, large: Param, ratio: Fraction) -> Param:
    """A parameter of an equation."""
    if isinstance(small, core.Jaxpr | core.ClosedJaxpr):
        return small
    if isinstance(small, tuple) and len(small) == len(large):
        items = (_scaled(a, b, ratio) for a, b in zip(small, large, strict=True))
        return getattr(small, "_make", tuple)(items)
    if small is large or (not isinstance(small, np.ndarray) and small == large):
        return small
    if hasattr(small, "__dataclass_fields__") and type(small) is type(large):
        fields = {name: _scaled(v, vars(large)[name], ratio) for name, v in vars(small).items()}
        return type(large)(**fields)
    is_size = isinstance(small, int | np.integer) and large == 2 * small
    if is_size and (size := int(small) * ratio).denominator == 1:
        return int(size)
    raise NotProportional(repr(small))


def _constant(small: jax.Array, large: jax.Array, ratio: Fraction) -> Param:
    """A constant may be a count, as in a mean over the batch."""
    aval = jax.typeof(small)
    if aval.shape != jax.typeof(large).shape:
        raise NotProportional("a constant")
    is_number = isinstance(aval.dtype, np.dtype) and not (is_traced(small) or is_traced(large))
    if small is large or not is_number or np.array_equal(small, large, aval.dtype.kind == "f"):
        return small
    is_count = not aval.shape and large == 2 * np.asarray(small)
    if is_count and (count := Fraction(float(small)) * ratio).denominator == 1:
        return np.asarray(int(count), aval.dtype)
    raise NotProportional("a constant")


def _shape(aval: object) -> tuple[int, ...]:
    return getattr(aval, "shape", ())
