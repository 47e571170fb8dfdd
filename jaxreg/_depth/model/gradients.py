"""Decides whether a gradient can flow back along a path of the graph, through real work.

It flows through whatever gives floating-point numbers, but for a `stop_gradient` or a rounding.
Loops and conditionals are opened, since one of those may stand inside.

A custom derivative may be either of those in disguise: an identity whose rule gives zero, or a
search for the nearest code whose rule hands the gradient straight through. So where such a node
would decide the matter, its backward pass is traced and read.
"""

import dataclasses
import enum
import weakref
from collections.abc import Iterable, Sequence

import jax

from jaxreg._depth.model.graph import Graph, Node, Program, Value
from jaxreg._jax import jaxpr as ops

_OPENED = ops.SCAN, ops.WHILE, ops.COND, ops.SHARD_MAP


class _Rule(enum.IntEnum):
    """What a custom derivative gives to an operand."""

    NOTHING = 0
    ENTRY_BY_ENTRY = 1
    MORE = 2


_rules: weakref.WeakKeyDictionary[Node, dict[Value, _Rule]] = weakref.WeakKeyDictionary()


def is_entrywise(node: Node) -> bool:
    """Whether it is such as an activation is made of."""
    if node.bodies:
        return all(map(is_entrywise, _inside(node)))
    return any(node.name in names for names in (ops.ELEMENTWISE, ops.NEWER, ops.KEEPS_NUMBERS))


def _inside(node: Node) -> Iterable[Node]:
    return (inner for body in node.bodies for inner in body.nodes)


def passes_gradient(program: Program, origin: Value, path: Sequence[Node], end: Value) -> bool:
    flow = _Flow(program, {origin}, set())
    flow.through(path)
    return end in flow.worked


@dataclasses.dataclass
class _Flow:
    """A gradient can flow back from those that are `flowing`, and by real work if `worked`."""

    program: Program
    flowing: set[Value]
    worked: set[Value]

    def through(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.name in (ops.STOP_GRADIENT, *ops.ROUNDINGS):
                continue
            if self.flowing.isdisjoint(node.ins):
                continue
            # A Ref may carry a gradient in any way.
            if node.name in _OPENED and not node.has_effects:
                for body in node.bodies[-1:] if node.name == ops.WHILE else node.bodies:
                    self._through_body(node, body)
                continue
            if node.name in ops.RELABELS:
                for operand, out in zip(node.ins, node.outs, strict=True):
                    self._hand([operand], out)
                continue
            rules = self._passing(node)
            if not rules:
                continue
            outs = list(filter(self.program.is_inexact, node.outs))
            self.flowing.update(outs)
            works = _Rule.MORE in rules.values() and self.program.does_work(node)
            if works or not self.worked.isdisjoint(rules):
                self.worked.update(outs)

    def _passing(self, node: Node) -> dict[Value, _Rule]:
        """The operands on the path that get a gradient, each with what it gets."""
        known = self._known_rules(node)
        rules = {v: known.get(v, _Rule.MORE) for v in self.flowing.intersection(node.ins)}
        return {value: rule for value, rule in rules.items() if rule is not _Rule.NOTHING}

    def _known_rules(self, node: Node) -> dict[Value, _Rule]:
        """Few rules are worth the time of a trace."""
        if node.name not in ops.CUSTOM or node.has_effects:
            return {}
        is_identity = all(inner.name in ops.KEEPS_NUMBERS for inner in _inside(node))
        is_first_work = self.program.does_work(node) and self.worked.isdisjoint(node.ins)
        # As in straight_through(z, q), where only `q` comes from work.
        may_bypass = len({v in self.worked for v in node.ins if v in self.flowing}) > 1
        if not (is_identity or is_first_work or may_bypass):
            return {}
        if node not in _rules:
            try:
                _rules[node] = _read_rule(self.program, node)
            except Exception:  # A rule may raise anything, and need not work until it is used.
                _rules[node] = {}
        return _rules[node]

    def _through_body(self, node: Node, body: Graph) -> None:
        """Until nothing changes, since a scan's step also reads what the last one handed on."""
        found = -1
        while found < len(self.flowing) + len(self.worked):
            found = len(self.flowing) + len(self.worked)
            for value in body.inputs:
                self._hand(self.program.sources[value], value)
            self.through(body.nodes)
        for own, out in zip(body.outputs, node.outs, strict=True):
            self._hand([own], out)

    def _hand(self, sources: Sequence[Value], value: Value) -> None:
        for values in (self.flowing, self.worked):
            if not values.isdisjoint(sources):
                values.add(value)


def _read_rule(program: Program, node: Node) -> dict[Value, _Rule]:
    """Traces the backward pass, and follows the results' gradients to each operand."""
    own = node.ins[ops.closed_over(node.eqn) :]
    varied = list(dict.fromkeys(filter(program.is_inexact, own)))
    results = list(filter(program.is_inexact, node.outs))

    def backward(args: list[jax.Array], cotangents: list[jax.Array]) -> Sequence[jax.Array]:
        given = dict(zip(node.ins, args, strict=True))

        def forward(*changed: jax.Array) -> list[jax.Array]:
            operands = given | dict(zip(varied, changed, strict=True))
            outs = node(*(operands[value] for value in node.ins))
            return [outs[node.outs.index(value)] for value in results]

        return jax.vjp(forward, *(given[value] for value in varied))[1](cotangents)

    types = [program.types[value] for value in node.ins]
    cotangent_types = [program.types[value].to_ct_aval() for value in results]
    with node.eqn.ctx.manager, ops.readable_programs():
        traced = Program(jax.make_jaxpr(backward)(types, cotangent_types))
    reached = traced.downstream(traced.graph.inputs[len(types) :])

    def rule(gradient: Value) -> _Rule:
        way = reached & traced.upstream([gradient])
        if not way:
            return _Rule.NOTHING
        nodes = (traced.maker[value] for value in way if value in traced.maker)
        return _Rule.ENTRY_BY_ENTRY if all(map(is_entrywise, nodes)) else _Rule.MORE

    return dict(zip(varied, map(rule, traced.graph.outputs), strict=True))
