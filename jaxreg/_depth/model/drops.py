"""Says which nodes may zero or replace whole examples, by one of the model's random `choices`.

A node does so if a choice scales or selects its other operand, and varies along no axis but the
batch. It is harmless only if the choice's bounds show that it always keeps, as those of a DropPath
at rate 0 do. A node also drops examples if it writes, or puts back, a random subset of the batch.
"""

import math
from collections.abc import Callable

from jaxreg._depth.model.choices import Choices
from jaxreg._depth.model.graph import Node, Program, Value, walk
from jaxreg._depth.model.paths import is_times_zero, source_of
from jaxreg._depth.model.sums import Sum, Sums, node_of
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

BatchAxis = Callable[[Value], int | None]  # None where the examples were lost track of.
_PASSES_FACTOR = {ops.MUL, ops.DIV, ops.SELECT, *ops.KEEPS_NUMBERS, *(ops.PICKS - ops.LOOKUPS)}


class Drops:
    """The tests for the nodes of a model with those `sums`."""

    def __init__(self, trace: Trace, sums: Sums, batch_axis: BatchAxis) -> None:
        self._trace, self._program, self._batch_axis = trace, trace.program, batch_axis
        items = [item for own in sums.items.values() for item in own]
        self._vmaps = max((ops.vmaps_around(node_of(item).path) for item in items), default=0)
        self.streams = {item.origin for item in items if isinstance(item, Sum)}
        self.choices = Choices(trace, self.streams)
        self._is_batched = any(len(trace.program.shape(value)) > 1 for value in trace.x)

    def mask_on_factor(self, value: Value, depth: int = 8) -> Node | None:
        """The node that drops a factor of the branch, as in `keep * scale(condition) * f(h)`."""
        program = self._program
        while value not in program.maker and len(program.sources[value]) == 1:
            (value,) = program.sources[value]  # A body is handed it.
        node = program.made_by(value, *_PASSES_FACTOR)
        if node is None or not depth or self.is_drop(node):
            return node if depth else None
        factors = {ops.MUL: node.ins, ops.SELECT: []}.get(node.name, node.ins[:1])
        return next(filter(None, (self.mask_on_factor(v, depth - 1) for v in factors)), None)

    def is_drop(self, node: Node) -> bool:
        """Whether the node may zero or replace whole examples of its other operand."""
        if node.name in ops.UPDATES:  # As in y.at[some_examples].set(0).
            base, _, rows = ops.update_operands(node.name, node.ins)
            # Or as in zeros.at[some_examples].set(y).
            is_some = self._program.size(rows) < self._program.size(base)
            is_fixed = rows not in self._trace.from_x or (
                is_some and base not in self._trace.from_x
            )
            return is_fixed and self._writes_whole_rows(node) and self.picks_examples(node)
        if any(map(self._is_empty, self.picks_among(node))):
            return True  # As in stack([zeros, y])[index].
        if node.name in ops.LOOKUPS:  # As in concatenate([y, zeros])[shuffled].
            return self._may_miss(node) or (self._shuffles(node) and self._has_empty_rows(node))
        if node.name not in (*ops.PRODUCTS, ops.SELECT, ops.COND):
            return False
        if not node.outs or node.outs[0] in self.choices.drawn:
            return False
        fixed = [case for case in node.ins[1:] if case not in self._trace.from_x]
        if node.name == ops.SELECT and any(
            self.choices.spread(case).bounds != (0, 0) for case in fixed
        ):
            return False  # It puts in a null embedding, or masks attention scores.
        if node.name == ops.COND and all(
            self._program.flops(filter(self._trace.reads_x, arm.nodes)) for arm in node.bodies
        ):
            return False  # It picks one of several branches, and drops none.
        return self.chooses_examples(node)

    def _is_empty(self, part: Value) -> bool:
        product = self._program.made_by(source_of(self._program, part), ops.MUL)
        return part not in self._trace.from_x or bool(
            product and is_times_zero(self._program, product)
        )

    def _may_miss(self, lookup: Node) -> bool:
        """Whether it looks at random for a stack's only part, among padding or past the end."""
        program, axes = self._program, self._chosen_axes(lookup, 0)
        padded = program.made_by(lookup.ins[0], ops.PAD)
        stack = (padded or lookup).ins[0]
        is_alone = {program.shape(stack)[axis] for axis in axes} == {1}
        has_zeros = padded is not None or ops.fills_with_zero(lookup.params)
        return is_alone and has_zeros and stack in self._trace.from_x

    def chooses_examples(self, node: Node) -> bool:
        """Whether a product may be zero, or a select or a cond differ, for whole examples."""
        is_product = node.name in ops.PRODUCTS
        for place, choice in enumerate(node.ins if is_product else node.ins[:1]):
            if choice not in self.choices.values:
                continue
            (low, high), own = self.choices.spread(choice)
            axes = {link.outs[0] for link in self._program.links(node) if link.ins[place] in own}
            if is_product and len(axes) < len(own):
                continue  # It varies along an axis that is summed over.
            if is_product:
                is_sign = low < 0 < high and self.choices.has_two_values(choice)
                may_drop = low <= 0 <= high and not is_sign
            else:
                may_drop = low != high
            shape = self._program.shape(node.outs[0])
            is_whole = axes <= self._axes_of_examples(node)
            # If `x` is one vector, a mask with as many entries is dropout.
            is_larger = self._is_batched or math.prod(shape[a] for a in axes) < math.prod(shape)
            if may_drop and is_whole and is_larger:
                return True
        return False

    def _writes_whole_rows(self, update: Node) -> bool:
        """It takes all axes but one whole, or counts through them as `put_along_axis` does."""
        program = self._program
        base, indices, rows = ops.update_operands(update.name, update.ins)
        if len(program.links(update)) == len(program.shape(base)) - 1:
            return True
        joined = program.made_by(source_of(program, indices[0], ops.KEEPS_NUMBERS), ops.CONCATENATE)
        if joined is None or program.shape(rows)[1:] != program.shape(base)[1:]:
            return False
        first, *others = joined.ins
        return self.choices.drawn.isdisjoint(others) and self.choices.spread(first).axes <= {0}

    def _axes_of_examples(self, node: Node) -> set[int]:
        """Those of the batch, and those before it, for an ensemble's members or stacked views.

        In `(tokens, batch, features)`, a mask on the first two axes drops tokens. An axis after the
        batch counts if whole blocks are mapped over it, as over the frames of a clip.
        """
        axis, mapped = self._batch_axis(node.outs[0]), ops.vmaps_around(node.path)
        if axis is None:
            return {*range(mapped + 1), *self._batch_axes(node.outs[0])}
        rank = len(self._program.shape(node.outs[0]))
        before = range(axis if rank > axis + 2 else min(axis, mapped))
        return {axis, *before, *range(min(mapped, self._vmaps, rank - 2))}

    def _batch_axes(self, value: Value) -> set[int]:
        """Where the examples were lost track of, the first axes, as in `(shards, rows, ...)`."""
        axis, shape = self._batch_axis(value), self._program.shape(value)
        first = (n for n in range(len(shape)) if math.prod(shape[: n + 1]) == self.choices.examples)
        return set(range(next(first, 0) + 1)) if axis is None else {axis}

    def _shuffles(self, lookup: Node) -> bool:
        """Whether it picks examples at random."""
        source = lookup.ins[0]
        is_along_batch = self._chosen_axes(lookup, 0) == {self._batch_axis(source) or 0}
        return source in self._trace.from_x and is_along_batch

    def _has_empty_rows(self, lookup: Node) -> bool:
        """Whether it makes a whole batch of rows, some of which hold nothing from `x`."""
        program, from_x, source = self._program, self._trace.from_x, lookup.ins[0]
        axis = self._batch_axis(source) or 0
        is_whole = program.shape(lookup.outs[0])[axis : axis + 1] == (self.choices.examples,)
        if not is_whole or not from_x.isdisjoint(lookup.ins[1:]):  # As when tokens are routed.
            return False

        def rows(value: Value) -> ops.Shape:
            return program.shape(value)[axis : axis + 1]

        def earlier(value: Value) -> set[Value]:
            node = program.made_by(value, ops.MUL, ops.DIV, *ops.REARRANGES)
            return set(from_x.intersection(node.ins if node else ()))

        def pads(node: Node) -> bool:
            data = (value for value in node.ins if value in from_x and program.is_inexact(value))
            is_joined = node.name in (ops.PAD, ops.CONCATENATE, *ops.UPDATES)
            is_filled = is_joined and not from_x.issuperset(node.ins)
            return is_filled and all(rows(value) < rows(node.outs[0]) for value in data)

        makers = filter(None, map(program.maker.get, walk([source], earlier)))
        # A lookup that is told to give zeros past the end is expected to go there.
        is_short = rows(source) < (self.choices.examples,) or ops.fills_with_zero(lookup.params)
        return is_short or any(pads(node) or self.masks_by_place(node) for node in makers)

    def masks_by_place(self, node: Node) -> bool:
        """Whether it zeroes whole rows by a fixed mask, which shuffled examples meet by chance."""
        if node.name not in (ops.MUL, ops.SELECT):
            return False
        fixed = (value for value in node.ins if value not in self._trace.from_x)
        spreads = (self.choices.spread(value) for value in fixed if value not in self.choices.drawn)
        rows = {self._batch_axis(node.outs[0]) or 0}
        return any(low <= 0 <= high and axes == rows for (low, high), axes in spreads)

    def is_map_of_masks(self, node: Node) -> bool:
        """Whether it is a `lax.map` over the batch, or one over chunks that share their masks."""
        if node.name != ops.SCAN or not node.outs or node.scan.carried:
            return False
        slices = node.scan.operands(node.bodies[0].inputs)[2]
        varying = self._program.downstream(set(slices) - self._trace.from_x, stop=node.outs)
        is_shared = self.choices.bits.isdisjoint(varying) and self.choices.drawn.isdisjoint(slices)
        return is_shared or node.scan.length == 1 or not self._batch_axis(node.outs[0])

    def picks_examples(self, update: Node) -> bool:
        """Whether it writes to a random subset of the batch, as DINOv2's blocks do."""
        base, indices, _ = ops.update_operands(update.name, update.ins)
        linked = {link.outs[0] for link in self._program.links(update)}
        is_random = not self.choices.drawn.isdisjoint(indices) or self.is_shuffled(base)
        return is_random and not self._batch_axes(update.outs[0]) <= linked

    def is_shuffled(self, value: Value) -> bool:
        """Whether it holds some or all of the examples, in a random order."""
        program = self._program
        while node := program.made_by(value, *ops.KEEPS_NUMBERS, *ops.PICKS):
            if node.name in ops.LOOKUPS and self._shuffles(node):
                return True
            value = node.ins[0]
        return False

    def picks_layers(self, node: Node) -> bool:
        """Whether it looks up some parts of a stack of weights at random, and not all of them."""
        if node.name not in ops.LOOKUPS or node.outs[0] in self._trace.from_x:
            return False
        program, stack = self._program, node.ins[0]
        is_sliced = stack not in program.maker and any(
            program.shape(whole) != program.shape(stack) for whole in program.sources[stack]
        )
        is_some = len(program.shape(stack)) > 2 and program.size(node.outs[0]) < program.size(stack)
        return is_some and not is_sliced and self._chosen_axes(node, 0) == {0}

    def picks_among(self, node: Node) -> list[Value]:
        """The parts of a stack, if a choice picks one of them for each example or for all."""
        may_pick = node.name in (*ops.LOOKUPS, *ops.PRODUCTS, ops.SELECT)
        if not may_pick or self.choices.values.isdisjoint(node.ins):
            return []
        if node.name in ops.LOOKUPS and (batches := self._joined_batches(node)):
            return batches
        for place, stack in enumerate(node.ins):
            is_data = stack in self._trace.from_x and stack not in self.choices.drawn
            axes = self._chosen_axes(node, place) - {self._batch_axis(stack)} if is_data else set()
            if (
                len(axes) > 1
            ):  # Under vmap, a lookup also has an index for axes that it takes whole.
                shrunk = self._program.size(stack) // (self._program.size(node.outs[0]) or 1)
                axes = {min(axes)} if self._program.shape(stack)[min(axes)] == shrunk else set()
            if axes and (parts := self._parts_behind(stack, *axes)):
                return parts
        return []

    def _joined_batches(self, lookup: Node) -> list[Value]:
        """Those that it makes one batch from, as in `concatenate([h, y])[rows + size * keep]`."""
        program = self._program
        joined = program.made_by(source_of(program, lookup.ins[0], ops.CASTS), ops.CONCATENATE)
        if joined is None or not self._chosen_axes(lookup, 0):
            return []
        is_alike = {program.shape(part) for part in joined.ins} == {program.shape(lookup.outs[0])}
        is_along_batch = ops.joined_axis(joined.name, joined.params) in self._batch_axes(
            joined.ins[0]
        )
        return list(joined.ins) if is_alike and is_along_batch else []

    def _parts_behind(self, value: Value, axis: int) -> list[Value]:
        """Those of the stack along that axis, before a norm, a slice or the like."""
        program = self._program
        while True:
            own, parts = _stacked_parts(program, value)
            node = program.maker.get(value)
            if (parts and own == axis) or node is None or program.does_work(node):
                return parts if own == axis else []
            links = (link for link in program.links(node) if link.outs[0] == axis)
            ways = (pair for link in links for pair in zip(node.ins, link.ins, strict=True))
            earlier = [(v, at) for v, at in ways if at is not None and v in self._trace.from_x]
            if not earlier:
                return []
            value, axis = earlier[0]

    def _chosen_axes(self, node: Node, place: int) -> set[int]:
        """The axes of that operand along which the node looks up a choice, or meets its changes."""
        program, chosen = self._program, set[int | None]()
        links = [link.ins for link in program.links(node)]
        for i, choice in enumerate(node.ins):
            if i != place and choice in self.choices.values:
                pairs = (*links, *ops.summed_axes(node.name, node.params))
                varying = self.choices.spread(choice).axes
                chosen |= {own[place] for own in pairs if own[i] in varying}
                if node.name in ops.LOOKUPS:
                    rank = len(program.shape(node.ins[place]))
                    chosen |= set(range(rank)) - {own[place] for own in links}
        return {axis for axis in chosen if axis is not None}


def _stacked_parts(program: Program, value: Value) -> tuple[int, list[Value]]:
    """The axis along which it is a stack, and its parts. What a scan stacks counts as one part."""
    value = source_of(program, value, ops.RELABELS | ops.CASTS)
    node = program.made_by(value, *ops.JOINS, ops.SCAN)
    if node is None or node.name == ops.SCAN:
        return 0, [value] if node and node.outs.index(value) >= node.scan.carried else []
    axis, parts = ops.joined_axis(node.name, node.params), []
    for part in node.ins:
        if node.name == ops.STACK or program.shape(part)[axis] == 1:
            parts.append(part)
        elif (inner := _stacked_parts(program, part))[0] == axis and inner[1]:
            parts += inner[1]
        else:
            return axis, []
    return axis, parts
