"""Proves where the examples are in each value, and which nodes treat them apart.

The examples lie along the first axis of `x`. From there they are followed through the graph, with
the rule that `_jax/jaxpr.py` has for each primitive. A node treats them apart if all its operands
that hold examples have them on one link: then each example of its result reads only the same
example of those operands. Any other node that reads examples *mixes* them, and so does one that
has no rule. Nothing is taken to hold examples because of its length.

A value that holds none, such as `arange(batch)`, may still meet them along a link. The node then
*wants* it by rows too, and it must be gathered with them.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._depth.model.devices import Devices
from jaxreg._depth.model.graph import HAND_ON, Graph, Node, Program, Value, formula_of
from jaxreg._depth.model.steps import constant
from jaxreg._jax import jaxpr as ops


class Layout(NamedTuple):
    """The examples take turns along `axis`, with `run` entries each, as a Swin's windows do."""

    axis: int
    run: int

    def to_rows(self, value: jax.Array, rows: int) -> jax.Array:
        """`value`, with one entry for each example on its first axis."""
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

    def shrunk(self, shape: ops.Shape, rows: int, fewer: int) -> ops.Shape:
        return *shape[: self.axis], shape[self.axis] // rows * fewer, *shape[self.axis + 1 :]


WHOLE = Layout(axis=-1, run=1)  # The batch is one example, and all of the array belongs to it.
Layouts = Sequence[Layout | None]


@dataclasses.dataclass(eq=False)
class Batch:
    """What was proved of one program, for a batch of `rows`.

    Attributes:
      inputs: The program's inputs that hold examples.
      strides: For each value that holds examples, how many of its entries, counted in row-major
        order, lie between one example and the next. A reshape does not change that.
      wants: For each node that treats the examples apart, the layout of each operand on its link.
      mixing: The other nodes that read examples.
      formulas: The same proof for the definition of each of jaxreg's own primitives.
    """

    program: Program
    rows: int
    inputs: Sequence[Value]
    strides: dict[Value, int] = dataclasses.field(default_factory=dict)
    wants: dict[Node, Layouts] = dataclasses.field(default_factory=dict)
    mixing: set[Node] = dataclasses.field(default_factory=set)
    formulas: dict[Node, "Batch"] = dataclasses.field(default_factory=dict)

    def layout(self, value: Value) -> Layout | None:
        """None if it holds no examples, or has them spread over several axes."""
        if self.rows == 1:
            return WHOLE
        return self._laid_out(value, self.strides.get(value))

    def _laid_out(self, value: Value, stride: int | None) -> Layout | None:
        shape = self.program.shape(value)
        for axis in range(len(shape)) if stride else ():
            run, rest = divmod(stride or 0, math.prod(shape[axis + 1 :]))
            if run and not rest and shape[axis] % (run * self.rows) == 0:
                return Layout(axis, run)
        return None

    def layouts(self, values: Sequence[Value]) -> list[Layout | None]:
        return list(map(self.layout, values))

    def by_example(self, value: Value) -> Layout | None:
        """The layout of a leaf of the state, if each example has a part of its own.

        A mean over devices has none. The result of a kernel has, if it later meets the examples.
        """
        if self.rows == 1:
            return WHOLE if self.devices.pooled_over(value) == () else None
        return self._inherited(value)

    def _inherited(self, value: Value, depth: int = 6) -> Layout | None:
        """That in which it is wanted, or else an operand is, as `index` is for `index + 1`."""
        program, layout = self.program, self.wanted(value)
        if layout or value in self.strides or not depth:
            return layout
        if node := program.made_by(value, HAND_ON, *ops.RELABELS, *ops.CASTS):
            return self._inherited(node.ins[node.outs.index(value)], depth)
        node = program.made_by(value, *ops.ELEMENTWISE, *ops.UPDATES)
        operands = node.ins[:1] if node and node.name in ops.UPDATES else node.ins if node else ()
        alike = (v for v in operands if program.shape(v) == program.shape(value))
        return next(filter(None, (self._inherited(v, depth - 1) for v in alike)), None)

    @functools.cached_property
    def devices(self) -> Devices:
        return Devices(self.program, self.inputs)

    def wanted(self, value: Value, depth: int = 8) -> Layout | None:
        """Its layout, or the one in which the nodes that read it want it, directly or nearly so."""
        if value in self.strides or not depth:
            return self.layout(value)
        found = set()
        for user in self.program.users[value]:
            place = user.ins.index(value)
            if user in self.wants:
                want, later = self.wants[user][place], None
                if want is None and (user.name, place) == (ops.GATHER, 0):
                    later = self.layout(user.outs[0])
                axis = self._counted(user, later) if later else None
                found.add(want if axis is None else Layout(axis, 1))
            elif (
                user.name == ops.CONCATENATE
                and (axis := self._beside_row_numbers(user)) is not None
            ):
                found.add(Layout(axis, 1))
            elif len(user.outs) == 1 and (later := self.wanted(user.outs[0], depth - 1)):
                found.add(self._before(user, place, later))
        return found.pop() if len(found) == 1 else None

    def _before(self, node: Node, place: int, later: Layout) -> Layout | None:
        """The layout of that operand, if the node's result is to have the `later` one."""
        if node.name == ops.RESHAPE and ops.keeps_order(node.name, node.params):
            inner = math.prod(self.program.shape(node.outs[0])[later.axis + 1 :])
            return self._laid_out(node.ins[place], later.run * inner)
        links = [link for link in self.program.links(node) if link.outs[0] == later.axis]
        axis = links[0].ins[place] if links else None
        if axis is None and (node.name, place) == (ops.GATHER, 0):
            axis = self._counted(node, later)
        return None if axis is None else Layout(axis, later.run)

    def _beside_row_numbers(self, joined: Node) -> int | None:
        """The axis of the examples in the indices of `cache.at[arange(batch), i].set(h)`."""
        (index,), program = joined.outs, self.program
        scatters = (user for user in program.users[index] if user.name in ops.SCATTERS)
        if not any(user.ins[1] == index and user.outs[0] in self.strides for user in scatters):
            return None
        columns = range(program.shape(index)[-1])
        return next((a for column in columns for a in self.counting_axes(index, column)), None)

    def _counted(self, gather: Node, later: Layout) -> int | None:
        """The axis of `memory[arange(batch), i]` from which the examples in `later` are picked."""
        links = [link for link in self.program.links(gather) if later == (link.outs[0], 1)]
        for column, axis in enumerate(ops.axes_looked_up(gather.params)) if links else ():
            has_rows = self.program.shape(gather.ins[0])[axis] == self.rows
            if has_rows and links[0].ins[1] in self.counting_axes(gather.ins[1], column):
                return axis
        return None

    def counting_axes(self, index: Value, column: int) -> list[int]:
        """The axes along which that column of the indices is `arange(batch)`."""
        joined, rows = self.program.made_by(index, ops.CONCATENATE), self.rows
        if joined and len(joined.ins) == self.program.shape(index)[-1]:
            index, column = joined.ins[column], 0
        numbers = constant(self.program, index)
        if numbers is None:
            return []
        numbers = numbers[..., column]
        axes = (axis for axis, length in enumerate(numbers.shape) if length == rows)
        return [axis for axis in axes if (np.moveaxis(numbers, axis, -1) == range(rows)).all()]


def follow_batch(
    program: Program, rows: int, inputs: Layouts, summable: Collection[Value] = ()
) -> Batch:
    """`inputs` are the layouts of the first inputs.

    A sum over the examples counts as apart if it has a `summable` operand. That is for a backward
    pass, where a dropped example adds zero.
    """
    holding = [value for value, layout in zip(program.graph.inputs, inputs, strict=False) if layout]
    follower = _Follower(Batch(program, rows, holding), summable)
    if rows > 1:
        follower.graph(program.graph, [*inputs, *[None] * len(program.graph.inputs)])
    return follower.batch


class _Follower:
    def __init__(self, batch: Batch, summable: Collection[Value]) -> None:
        self.batch, self.program, self.summable = batch, batch.program, summable

    def graph(self, graph: Graph, inputs: Layouts) -> list[Layout | None]:
        """The layouts of the outputs. A loop's body is followed again, so old findings go."""
        self._place(graph.inputs, inputs)
        for node in graph.nodes:
            self._forget(node)
            if any(value in self.batch.strides for value in node.ins):
                wants = self._node(node)
                if wants is None or node.name in ops.COLLECTIVES:
                    self.batch.mixing.add(node)
                else:
                    self.batch.wants[node] = wants
        return self.batch.layouts(graph.outputs)

    def _forget(self, node: Node) -> None:
        self.batch.wants.pop(node, None)
        self.batch.mixing.discard(node)
        self._place(node.outs, [None] * len(node.outs))
        for body in node.bodies:
            self.graph(body, [None] * len(body.inputs))

    def _place(self, values: Sequence[Value], layouts: Layouts) -> None:
        for value, layout in zip(values, layouts, strict=False):
            self.batch.strides.pop(value, None)
            if layout and self.program.size(value):
                inner = math.prod(self.program.shape(value)[layout.axis + 1 :])
                self.batch.strides[value] = layout.run * inner

    def _node(self, node: Node) -> Layouts | None:
        """Places the results. Returns what the node wants, or None if it mixes."""
        batch, given = self.batch, self.batch.layouts(node.ins)
        if node.name == ops.RESHAPE and ops.keeps_order(node.name, node.params):
            batch.strides[node.outs[0]] = batch.strides[node.ins[0]]
            return given if given[0] and batch.layout(node.outs[0]) else None
        if node.name in ops.RELABELS or node.name == HAND_ON:
            pairs = zip(node.outs, node.ins, strict=True)
            batch.strides |= {out: batch.strides[v] for out, v in pairs if v in batch.strides}
            wants: Layouts | None = given
        elif node.name in (ops.SCAN, ops.WHILE):
            wants = self._loop(node, given)
        elif node.bodies:
            wants = self._call(node, given)
        elif node.name in ops.formulas:
            inner = follow_batch(Program(formula_of(node.eqn)), batch.rows, given)
            batch.formulas[node] = inner
            self._place(node.outs, inner.layouts(inner.program.graph.outputs))
            wants = None if inner.mixing else given
        else:
            wants = self._linked(node, given)
        is_spread = any(
            v in batch.strides and not own for v, own in zip(node.ins, given, strict=True)
        )
        return None if is_spread else wants

    def _linked(self, node: Node, given: Layouts) -> Layouts | None:
        held = {i: layout for i, layout in enumerate(given) if layout}
        links = self.program.links(node)
        taken = {
            i: (link, layout.run)
            for i, layout in held.items()
            for link in links
            if link.ins[i] == layout.axis
        }
        if self._reorders(node, given, taken.keys()):
            return None
        if len(set(taken.values())) == 1:
            ((link, run),) = set(taken.values())
            self._place(node.outs, [Layout(axis, run) for axis in link.outs])
            if len(taken) == len(held):
                return [None if axis is None else Layout(axis, run) for axis in link.ins]
        elif node.name in ops.UPDATES:
            self._place(node.outs, [given[0] or self._written_in_order(node)])
        elif node.name == ops.GATHER and not taken and given[0]:
            self._place(node.outs, [self._picked_in_order(node, given[0], links)])
        runs = {layout.run for layout in held.values()}
        if len(runs) == 1 and any(value in self.summable for value in node.ins):
            for axes in ops.summed_axes(node.name, node.params):
                if all(axes[i] == layout.axis for i, layout in held.items()):
                    return [Layout(axis, *runs) for axis in axes]
        return None

    def _reorders(self, node: Node, given: Layouts, linked: Collection[int]) -> bool:
        """Whether it moves whole examples by indices from `x`, as `h[order]` does."""
        if node.name not in (ops.GATHER, *ops.SCATTERS) or not (given[0] and given[1]):
            return False
        is_one_each = self.program.shape(node.ins[1]) == (self.batch.rows, 1) and 0 not in linked
        moved = node.outs[0] if node.name == ops.GATHER else node.ins[2]
        return is_one_each and self.program.shape(moved) == self.program.shape(node.ins[0])

    def _picked_in_order(self, node: Node, layout: Layout, links: list[ops.Link]) -> Layout | None:
        """Where `h[arange(batch), i]` has its examples: on the axis along which it counts."""
        columns = list(ops.axes_looked_up(node.params))
        if layout.axis not in columns or layout.run > 1:
            return None
        counting = self.batch.counting_axes(node.ins[1], columns.index(layout.axis))
        return next((Layout(link.outs[0], 1) for link in links if link.ins[1] in counting), None)

    def _written_in_order(self, node: Node) -> Layout | None:
        """Where `cache.at[arange(batch), i].set(h)` has its examples: where it counts."""
        if node.name not in ops.SCATTERS:
            return None
        _, indices, updates = self.batch.layouts(node.ins)
        if updates is None and indices:  # As where it adds ones.
            updates = Layout(ops.update_axis(node.params, indices.axis), indices.run)
        if updates is None or updates.run > 1:
            return None
        for column, axis in enumerate(ops.axes_written(node.params)):
            has_rows = self.program.shape(node.outs[0])[axis] == self.batch.rows
            counting = self.batch.counting_axes(node.ins[1], column) if has_rows else ()
            if updates.axis in (ops.update_axis(node.params, own) for own in counting):
                return Layout(axis, 1)
        return None

    def _call(self, node: Node, given: Layouts) -> Layouts | None:
        """A conditional, or a call such as a custom derivative, whose body takes its operands."""
        first = int(node.name == ops.COND)
        shapes = list(map(self.program.shape, (*node.ins[first:], *node.outs)))
        if any(
            list(map(self.program.shape, (*body.inputs, *body.outputs))) != shapes
            for body in node.bodies
        ):
            return None
        each = [self.graph(body, given[first:]) for body in node.bodies]
        if node.name in ops.CUSTOM:
            # Nothing can be gathered inside a custom derivative, so it is gathered on the way in.
            wanted = list(map(self.batch.wanted, node.bodies[0].inputs))
            if wanted != given:
                given, each = wanted, [self.graph(node.bodies[0], wanted)]
        options = [set(filter(None, layouts)) for layouts in zip(*each, strict=True)]
        self._place(node.outs, [min(own) if len(own) == 1 else None for own in options])
        is_known = node.name in (ops.COND, *ops.CUSTOM)
        agree = all(len(own) <= 1 for own in options)
        return given if is_known and agree and not self._mixes_inside(node) else None

    def _loop(self, node: Node, given: Layouts) -> Layouts | None:
        """A carry holds examples if it comes to in any step, and then keeps them where they are."""
        body = node.bodies[-1]
        if node.name == ops.SCAN:
            shared, carry, stacks = node.scan.operands(given)
        else:
            start = len(given) - len(node.outs)
            shared = list(given[len(given) - len(body.inputs) : start])
            carry, stacks = list(given[start:]), []
        is_over_examples = any(layout and layout.axis == 0 for layout in stacks)
        slices = [_moved(layout, -1) if layout and layout.axis else None for layout in stacks]
        lost: set[int] = set()
        while True:
            outs = self.graph(body, [*shared, *carry, *slices])
            lost |= {i for i, layout in enumerate(carry) if layout and layout != outs[i]}
            after = [None if i in lost else outs[i] for i in range(len(carry))]
            if after == carry:
                break
            carry = after
        ys = [layout and _moved(layout, 1) for layout in outs[len(carry) :]]
        if is_over_examples:  # With no carry, as in lax.map, each step makes one example's result.
            is_map = not (carry or any(shared) or any(slices) or len(set(stacks) - {None}) > 1)
            ys = [min(filter(None, stacks)) if is_map else None] * len(ys)
        self._place(node.outs, [*carry, *ys])
        if node.name == ops.WHILE or is_over_examples or lost or self._mixes_inside(node):
            return None
        return [*shared, *carry, *stacks]

    def _mixes_inside(self, node: Node) -> bool:
        return any(not self.batch.mixing.isdisjoint(body.nodes) for body in node.bodies)


def _moved(layout: Layout, by: int) -> Layout:
    return Layout(layout.axis + by, layout.run)
