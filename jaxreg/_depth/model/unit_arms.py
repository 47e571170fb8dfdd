"""What a unit of a traced model computes when it is kept, and when it is dropped.

The gate's engine chooses between these arms as it does for a block that was gated by hand. A kept
unit runs the model's own nodes, its sums too, with each branch times the gate's factor.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp

from jaxreg._core.scaling import rescaled
from jaxreg._depth.gate import rows
from jaxreg._depth.gate.arms import Outcome
from jaxreg._depth.gate.draws import Array, where_kept
from jaxreg._depth.gate.options import GateOptions
from jaxreg._depth.gate.state import Changes, zeros
from jaxreg._depth.model.batch import Layout
from jaxreg._depth.model.graph import Node, Program
from jaxreg._depth.model.model import Division, Rows
from jaxreg._depth.model.owners import Unit
from jaxreg._depth.model.resizing import Resizer, key_of
from jaxreg._depth.model.retracing import layouts_of
from jaxreg._depth.model.steps import Edit, Frame, Step, run
from jaxreg._jax.marks import mark
from jaxreg._jax.tracing import Traced, cast_like

Arrays = Sequence[jax.Array]
_NO_CHANGES = Changes.between(None, None)


class UnitArms:
    """A unit, applied to the arrays of a frame. An outcome's `y` is the list of its results.

    Args:
      by_rows: Whether there is a gate for each row.
      sizes: The numbers of rows in a shard to round up to, so that few are compiled.
    """

    def __init__(
        self,
        division: Division,
        unit: Unit,
        frame: Frame,
        factor: float | Array,
        options: GateOptions,
        *,
        by_rows: bool,
        sizes: Collection[int],
    ) -> None:
        self.division, self.unit, self.frame = division, unit, frame
        self.factor, self.options, self.sizes = factor, options, sizes
        self.program = division.trace.program
        self.x = jnp.asarray(frame[unit.sums[0].shortcut])
        if by_rows:
            layout = division.batch.layout(unit.sums[0].shortcut)
            assert layout is not None
            self.x = layout.to_rows(self.x, division.batch.rows)
        self._is_masked = False

    def kept(self) -> Outcome:
        results = self._run(self.unit, self.unit.nodes, self.frame.inner(), self._scaled(self.unit))
        return Outcome(results, None, _NO_CHANGES)

    def dropped(self, kept: Traced) -> Outcome:
        return jax.tree.map(cast_like, Outcome(self._when_dropped(), None, _NO_CHANGES), kept.types)

    def kept_rows(self, kept: Array, order: rows.Rows | None = None, size: int = 0) -> Outcome:
        batch, unit = self.division.batch, self.unit
        results: Arrays
        if order is None:
            with mark("unproved_rows") if self._is_masked else contextlib.nullcontext():
                edit = self._scaled(unit, kept)
                results = self._run(unit, unit.nodes, self.frame.inner(), edit)
        else:
            results = self._on_gathered_rows(kept, order, size)
        computed = size * order.shards.count if order else batch.rows
        layouts, outs = layouts_of(batch, unit), []
        for new, old, layout in zip(results, self._when_dropped(), layouts, strict=True):
            if layout is None:  # The engine restores it, if no row on any device is kept.
                outs.append(new)
                continue
            by_rows = layout.to_rows(new, computed)
            by_rows = order.scatter(by_rows, size) if order else by_rows
            old = cast_like(layout.to_rows(jnp.asarray(old), batch.rows), jax.typeof(by_rows))
            outs.append(layout.from_rows(where_kept(kept, by_rows, old), new.ndim))
        return Outcome(outs, None, _NO_CHANGES)

    def capacity(self, size: int, order: rows.Rows) -> int:
        size = min((own for own in self.sizes if own >= size), default=size)
        if size == order.length or self.division.proof.is_apart(self.unit.nodes):
            return size
        # What the table calls masked may fit fewer rows and still be wrong, as `array[:len(h)]` is.
        is_masked = self.division.rows(self.unit)[0] is Rows.MASKED
        if is_masked or isinstance(self.division.twin(self.unit, size * order.shards.count), str):
            self._is_masked = True
            return order.length
        return size

    def check_batch(self, batch: int) -> None:
        """The layouts are proved already."""

    def state(self) -> None:
        """The state is among the results."""

    def _on_gathered_rows(self, kept: Array, order: rows.Rows, size: int) -> Arrays:
        division, unit, frame = self.division, self.unit, self.frame.inner()
        fewer = size * order.shards.count

        def gather(value: jax.Array, layout: Layout) -> jax.Array:
            by_rows = layout.to_rows(jnp.asarray(value), division.batch.rows)
            return layout.from_rows(order.gather(by_rows, size), value.ndim)

        if division.proof.is_apart(unit.nodes):
            wanted = list(zip(unit.outs, layouts_of(division.batch, unit), strict=True))
            resizer = Resizer(division.proof, fewer, gather, self._scaled(unit))
            steps = resizer.steps(unit.nodes, wanted)
            return run(steps, frame, [key_of(*own) for own in wanted], unit.checkpoints)
        twin = division.twin(unit, fewer)
        assert not isinstance(twin, str)
        own = Frame(twin.code.trace.program.known)
        for value, (source, layout) in twin.inputs.items():
            own[value] = gather(frame[source], layout) if layout else frame[source]
        edit = self._scaled(twin.code.unit, order.gather(jnp.asarray(kept), size))
        return self._run(twin.code.unit, twin.code.nodes, own, edit)

    def _run(self, unit: Unit, nodes: Sequence[Node], frame: Frame, edit: Edit) -> list[jax.Array]:
        steps = [Step.of(node, edit) for node in nodes]
        return list(map(jnp.asarray, run(steps, frame, unit.outs, unit.checkpoints)))

    def _scaled(self, unit: Unit, kept: Array | None = None) -> Edit:
        """Puts the factor on each branch.

        Rows that are not `kept` pass on their shortcut alone, since a later branch of the unit may
        mix them with the others.
        """
        places = {found.node: i for i, found in enumerate(unit.sums)}

        def edit(node: Node, operands: Arrays, call: Callable[..., Arrays]) -> Arrays:
            if node not in places:
                return call(*operands)
            found, scaled = unit.sums[places[node]], list(map(jnp.asarray, operands))
            scaled[found.position] = rescaled(scaled[found.position], self.factor)
            (total,) = call(*scaled)
            if kept is None or found is unit.sums[-1]:
                return [total]
            layout = self.division.batch.layout(self.unit.sums[places[node]].total)
            assert layout is not None
            shortcut = operands[node.ins.index(found.shortcut)].reshape(total.shape)
            new, old = (layout.to_rows(own, len(kept)) for own in (total, shortcut))
            return [layout.from_rows(where_kept(kept, new, old), total.ndim)]

        return edit

    def _when_dropped(self) -> list[jax.Array]:
        frame, types = self.frame.inner(), self.program.types
        olds = (
            zeros(types[v]) if old is None else frame[old] for v, old in self.unit.writes.items()
        )
        return [dropped_stream(self.program, self.unit, frame), *olds]


def dropped_stream(program: Program, unit: Unit, frame: Frame) -> jax.Array:
    """What stands for the unit's last sum, when it is dropped."""
    if unit.sums[-1].is_handed_on:
        return zeros(program.types[unit.outs[0]])
    sums, stream = {found.node for found in unit.sums}, frame[unit.sums[0].shortcut]
    for node in unit.stream:
        total = program.types[node.outs[0]]
        stream = (
            cast_like(jnp.reshape(stream, total.shape), total) if node in sums else node(stream)[0]
        )
    return stream
