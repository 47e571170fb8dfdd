"""Runs nodes that treat the examples apart on some of the examples.

`batch.py` has proved that each example of such a node's result reads only the same example of its
operands. So the node may be handed any selection of rows, with its sizes edited to match, and gives
those rows of its result. Whatever holds no examples is computed as the model computes it, for the
whole batch, and is gathered where a node wants it by rows. The result therefore equals masking,
and the model is not traced again.

A custom derivative must be resized with its rule, so the rule needs the same proof.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxreg._depth.gate.state import zeros
from jaxreg._depth.model.batch import Batch, Layout, Layouts, follow_batch
from jaxreg._depth.model.graph import Graph, Node, Program, Value, with_bodies
from jaxreg._depth.model.steps import Edit, Frame, Step, run, unedited
from jaxreg._depth.model.zeros import zero_values
from jaxreg._jax import jaxpr as ops
from jaxreg._jax.tracing import TreeDef, is_traced

Arrays = Sequence[jax.Array]
Gather = Callable[[jax.Array, Layout], jax.Array]


class _Unproved(Exception):
    """A custom derivative that cannot be resized."""


def key_of(value: Value, layout: Layout | None) -> Hashable:
    """Where a frame holds the chosen rows of a value, or with no layout all of it."""
    return (value, layout) if layout else value


@dataclasses.dataclass(eq=False)
class Proof:
    """A `Batch`, and the proofs for its custom derivatives, which are made when first asked for."""

    batch: Batch
    _rules: dict[Node, "list[Proof] | None"] = dataclasses.field(default_factory=dict)

    def is_apart(self, nodes: Sequence[Node]) -> bool:
        return self.batch.mixing.isdisjoint(nodes) and not any(self.unproved(nodes))

    def unproved(self, nodes: Sequence[Node]) -> Iterator[Node]:
        """The custom derivatives that treat the examples apart, but whose rules may not."""
        for node in filter(self.batch.wants.__contains__, with_bodies(nodes)):
            if node.name in ops.CUSTOM and self.rules(node) is None:
                yield node

    def rules(self, node: Node) -> "list[Proof] | None":
        """For a `custom_jvp` its rule, and for a `custom_vjp` its forward and backward pass."""
        if node not in self._rules:
            try:
                self._rules[node] = _proved_rules(self, node)
            except Exception:  # A rule may raise anything, and need not work until it is used.
                self._rules[node] = None
        return self._rules[node]


@dataclasses.dataclass(frozen=True)
class Resizer:
    """Makes the steps for `rows` of the examples. Inside a custom derivative, none can `gather`."""

    proof: Proof
    rows: int
    gather: Gather | None
    edit: Edit = unedited

    def steps(
        self,
        nodes: Sequence[Node],
        wanted: Iterable[tuple[Value, Layout | None]],
        given: Iterable[Hashable] = (),
    ) -> list[Step]:
        """They compute the `wanted` values under `key_of`. The frame already holds `given`."""
        batch, own = self.proof.batch, set(nodes)
        steps: list[Step] = []
        ready = set(given)

        def by_rows(value: Value, layout: Layout | None, user: Node | None) -> None:
            if layout is None or key_of(value, layout) in ready:
                return
            maker = batch.program.maker.get(value)
            if maker and maker in own and (wants := self._spared(maker, layout, own)) is not None:
                add(maker, wants, [layout])
            else:
                steps.append(self._gathered(value, layout, user))
                ready.add(key_of(value, layout))

        def add(node: Node, wants: Layouts, gives: Layouts) -> None:
            for value, layout in zip(node.ins, wants, strict=True):
                by_rows(value, layout, node)
            steps.append(self._step(node, wants, gives))
            ready.update(steps[-1].outs)

        for node in nodes:
            wants = batch.wants.get(node, [None] * len(node.ins))
            add(node, wants, batch.layouts(node.outs))
        for value, layout in wanted:
            by_rows(value, layout, None)
        return steps

    def _spared(self, node: Node, layout: Layout, own: set[Node]) -> Layouts | None:
        """What a node wants, if making fewer rows of it is better than gathering them.

        That is so for a broadcast, and for all that is the same in every row.
        """
        program = self.proof.batch.program
        link = self._link(node, layout)
        if link is None or len(node.outs) > 1 or node.name in ops.COLLECTIVES:
            return None
        wants = [None if axis is None else Layout(axis, layout.run) for axis in link.ins]
        if node.name != ops.BROADCAST:
            for value, want in zip(node.ins, wants, strict=True):
                maker = program.made_by(value, ops.BROADCAST)
                if want and not (
                    maker in own and maker and self._spared(maker, want, own) == [None]
                ):
                    return None
        return wants

    def _link(self, node: Node, layout: Layout | None) -> ops.Link | None:
        links = self.proof.batch.program.links(node) if layout else ()
        return next((link for link in links if layout and link.outs[0] == layout.axis), None)

    def _gathered(self, value: Value, layout: Layout, user: Node | None) -> Step:
        gather = self.gather
        if gather is None:
            raise _Unproved
        is_inner = user and value not in self.proof.batch.strides
        checkpoints = user.place.checkpoints if user and is_inner else ()
        key = key_of(value, layout)
        return Step([value], [key], lambda frame: [gather(frame[value], layout)], checkpoints)

    def _step(self, node: Node, wants: Layouts, gives: Layouts) -> Step:
        ins = list(map(key_of, node.ins, wants))

        program = self.proof.batch.program

        def resized(*operands: jax.Array) -> Arrays:
            # An empty result, as `associative_scan` makes, holds no examples and keeps its shape.
            empty = {
                i: zeros(program.types[out])
                for i, out in enumerate(node.outs)
                if not gives[i] and not program.size(out)
            }
            if empty and len(empty) == len(node.outs):
                return list(empty.values())
            results = self._resized(node, wants, gives, *operands)
            return [empty.get(i, result) for i, result in enumerate(results)]

        def compute(frame: Frame) -> Arrays:
            call = resized if any(wants) or any(gives) else node
            return self.edit(node, [frame[key] for key in ins], call)

        outs = list(map(key_of, node.outs, gives))
        return Step(ins, outs, compute, node.place.checkpoints, node.has_effects)

    def _resized(self, node: Node, wants: Layouts, gives: Layouts, *operands: jax.Array) -> Arrays:
        batch = self.proof.batch
        if node.name in ops.resizers:
            params = ops.resizers[node.name](node.params, batch.rows, self.rows)
            return node(*operands, params=params)
        if node.name in ops.formulas or node.bodies:
            with node.context():
                return self._rebuilt(node, wants, gives, operands)
        if gives[0] is None:
            return node(*operands)
        shape = gives[0].shrunk(batch.program.shape(node.outs[0]), batch.rows, self.rows)
        params = ops.resized(node.name, node.params, self._link(node, gives[0]), shape)
        return node(*operands, params=params)

    def _rebuilt(self, node: Node, wants: Layouts, gives: Layouts, operands: Arrays) -> Arrays:
        """A node that holds a program is made again, around the resized program."""
        batch = self.proof.batch
        if node.name in ops.formulas:
            formula = Resizer(Proof(batch.formulas[node]), self.rows, self.gather)
            return formula.function(gives)(*operands)
        if node.name == ops.COND:
            arms = [self.function(gives, body) for body in node.bodies]
            return lax.switch(operands[0], arms, *operands[1:])
        if node.name != ops.SCAN:
            return self._custom(node, wants, gives)(*operands)
        scan, (body,) = node.scan, node.bodies
        step = self.function(batch.layouts(body.outputs), body)
        shared, carry, stacks = scan.operands(operands)
        carry, ys = lax.scan(
            lambda carry, slices: scan.results(step(*shared, *carry, *slices)),
            carry,
            stacks,
            scan.length,
            scan.reverse,
            scan.unroll,
        )
        return [*carry, *ys]

    def function(self, gives: Layouts, graph: Graph | None = None) -> Callable[..., Arrays]:
        """A whole graph, by default the program's. It takes the chosen rows of its inputs."""
        batch = self.proof.batch
        graph = graph or batch.program.graph
        inputs = list(map(key_of, graph.inputs, batch.layouts(graph.inputs)))
        steps = self.steps(graph.nodes, zip(graph.outputs, gives, strict=True), inputs)
        outputs = list(map(key_of, graph.outputs, gives))
        return lambda *args: run(steps, Frame(batch.program.known).holding(inputs, args), outputs)

    def _custom(self, node: Node, wants: Layouts, gives: Layouts) -> Callable[..., Arrays]:
        program, count = self.proof.batch.program, len(node.outs)
        varied, results = _inexact(program, node.ins), _inexact(program, node.outs)
        body = Resizer(self.proof, self.rows, None).function(gives, node.bodies[0])

        def rule(index: int, gives: Callable[[Batch], Layouts]) -> Callable[..., Arrays]:
            rules = self.proof.rules(node)
            if rules is None:  # Only a rule within a rule is not proved beforehand.
                raise ValueError(
                    f"A higher derivative of the custom rule at {node.source} may mix the "
                    "examples, so rows cannot be skipped. Use mode='row' or mode='batch'."
                )
            return Resizer(rules[index], self.rows, None).function(gives(rules[index].batch))

        def jvp(primals: Arrays, tangents: Arrays) -> tuple[Arrays, list[Any]]:
            both = rule(0, lambda _: [*gives, *(gives[i] for i in results)])
            flat = both(*primals, *(tangents[i] for i in varied))
            moved = dict(zip(results, flat[count:], strict=True))
            zeros = [np.zeros(np.shape(out), jax.dtypes.float0) for out in flat[:count]]
            return flat[:count], [moved.get(i, zero) for i, zero in enumerate(zeros)]

        def forward(*args: jax.Array) -> tuple[Arrays, Arrays]:
            flat = rule(0, functools.partial(_with_saved, gives))(*args)
            return flat[:count], flat[count:]

        def backward(saved: Arrays, cotangents: Arrays) -> tuple[jax.Array | None, ...]:
            pull_back = rule(1, lambda _: [wants[i] for i in varied])
            flat = pull_back(*saved, *(cotangents[i] for i in results))
            return tuple(map(dict(zip(varied, flat, strict=True)).get, range(len(node.ins))))

        function: Any
        if node.name == ops.CUSTOM_JVP:
            function = jax.custom_jvp(body)
            function.defjvp(jvp)
        else:
            function = jax.custom_vjp(body)
            function.defvjp(forward, backward)
        return function


def _inexact(program: Program, values: Sequence[Value]) -> list[int]:
    return [i for i, value in enumerate(values) if program.is_inexact(value)]


def _with_saved(gives: Layouts, forward: Batch) -> Layouts:
    """The layouts of a forward pass's results, and then of what it saves."""
    return [*gives, *forward.layouts(forward.program.graph.outputs[len(gives) :])]


def _proved_rules(proof: Proof, node: Node) -> list[Proof]:
    """Traces the rule of a custom derivative, and follows the examples through it."""
    batch, program = proof.batch, proof.batch.program
    wants, gives = batch.wants[node], batch.layouts(node.outs)
    varied, results = _inexact(program, node.ins), _inexact(program, node.outs)
    types = [program.types[value] for value in node.ins]
    if ops.closed_over(node.eqn):
        raise _Unproved
    Resizer(proof, batch.rows, None).function(gives, node.bodies[0])

    def differentiable(args: Arrays, *own: jax.Array) -> tuple[Arrays, Arrays]:
        changed = dict(zip(varied, own, strict=True))
        outs = node(*(changed.get(i, arg) for i, arg in enumerate(args)))
        return [outs[i] for i in results], outs

    def proved(
        fn: Callable[..., object], types: Sequence[Any], ins: Layouts, cotangents: int = 0
    ) -> Batch:
        with node.eqn.ctx.manager, ops.readable_programs():
            rule = Program(jax.make_jaxpr(fn)(*types))
        given = list(zip(rule.graph.inputs, ins, strict=True))[len(ins) - cotangents :]
        if given and not zero_values(rule, dict(given)).issuperset(rule.graph.outputs):
            raise _Unproved
        # A cotangent with no rows, as that of a weight, is not zero for a dropped example.
        summable = zero_values(rule, [value for value, rows in given if rows]) if given else set()
        followed = follow_batch(rule, batch.rows, ins, summable)
        if given and not summable.issuperset(followed.strides.keys() & rule.graph.outputs):
            raise _Unproved
        summed = [own for own in followed.wants if not any(followed.layouts(own.outs))]
        spread = rule.downstream(value for own in summed for value in own.outs)
        has_tracer = any(map(is_traced, rule.known.values()))
        if followed.mixing or has_tracer or not spread.isdisjoint(followed.strides):
            raise _Unproved
        return followed

    def checked(rule: Batch, outs: Layouts) -> Proof:
        actual = rule.layouts(rule.program.graph.outputs)
        if any(own and own != out for own, out in zip(actual, outs, strict=True)):
            raise _Unproved
        Resizer(Proof(rule), batch.rows, None).function(outs)  # It must need no gather.
        return Proof(rule)

    if node.name == ops.CUSTOM_JVP:

        def jvp(*flat: jax.Array) -> Arrays:
            args, tangents = flat[: len(types)], flat[len(types) :]
            fn, primals = functools.partial(differentiable, args), tuple(args[i] for i in varied)
            _, moved, outs = jax.jvp(fn, primals, tangents, has_aux=True)
            return [*outs, *moved]

        tangent_types = [types[i].to_tangent_aval() for i in varied]
        rule = proved(jvp, [*types, *tangent_types], [*wants, *(wants[i] for i in varied)])
        return [checked(rule, [*gives, *(gives[i] for i in results)])]

    trees: list[TreeDef] = []

    def forward(*args: jax.Array) -> Arrays:
        fn = functools.partial(differentiable, args)
        _, pull_back, outs = jax.vjp(fn, *(args[i] for i in varied), has_aux=True)
        saved, tree = jax.tree.flatten(pull_back)
        trees.append(tree)
        return [*outs, *saved]

    def backward(*flat: jax.Array) -> Arrays:
        count = len(flat) - len(results)
        return trees[0].unflatten(flat[:count])(list(flat[count:]))

    first = proved(forward, types, wants)
    saved = first.program.graph.outputs[len(gives) :]
    saved_types = [first.program.types[value] for value in saved]
    cotangent_types = [program.types[node.outs[i]].to_ct_aval() for i in results]
    layouts = [*first.layouts(saved), *(gives[i] for i in results)]
    second = proved(backward, [*saved_types, *cotangent_types], layouts, len(results))
    return [checked(first, _with_saved(gives, first)), checked(second, [wants[i] for i in varied])]
