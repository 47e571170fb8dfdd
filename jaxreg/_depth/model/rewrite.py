"""Runs a model's plan: the trunk as it was traced, and each unit behind its gate."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._core.sharding import mapped_axes, unchecked_axes
from jaxreg._core.types import PyTree
from jaxreg._depth.gate import engine
from jaxreg._depth.gate.draws import Array, Gate, where_kept
from jaxreg._depth.gate.options import GateOptions
from jaxreg._depth.gate.rows import most_anywhere
from jaxreg._depth.gate.state import zeros
from jaxreg._depth.model.depth import KeptSteps, Obstacle
from jaxreg._depth.model.graph import Node, Program, Value
from jaxreg._depth.model.loops import Arrays, Gates, Loop, Stored
from jaxreg._depth.model.model import Division
from jaxreg._depth.model.owners import Plan, Unit
from jaxreg._depth.model.pieces import Old, Piece
from jaxreg._depth.model.steps import Frame, Step, run
from jaxreg._depth.model.unit_arms import UnitArms
from jaxreg._jax import jaxpr as ops
from jaxreg._jax.marks import mark
from jaxreg._jax.tracing import cast_like, is_staging, is_traced, varying_axes


@dataclasses.dataclass(frozen=True)
class Runner:
    """`sizes` are the numbers of rows to which the units outside any scan round theirs up."""

    division: Division
    options: GateOptions
    sizes: Collection[int] = ()

    def __call__(self, inputs: Arrays, gates: Gate) -> list[jax.Array]:
        plan = self.division.plan
        frame = Frame(self.division.trace.program.known).holding(plan.graph.inputs, inputs)
        with ops.readable_programs():
            return run(self._steps(plan, gates), frame, plan.graph.outputs)

    def _steps(self, plan: Plan, gates: Gates) -> list[Step]:
        steps = old_parts(self.division.trace.program, plan)
        for step in plan.order:
            if isinstance(step, Unit):
                gate = gates[plan.gates.index(step.sums[0])]
                compute = functools.partial(self._unit, plan, step, gate)
                has_effects = any(node.has_effects for node in step.nodes)
                steps.append(Step(step.ins, step.outs, compute, step.checkpoints, has_effects))
                steps += (self._held(plan, own, gates) for own in self._pooled(plan, step, gate))
            elif step in plan.inner:
                inner = plan.inner[step]
                first = plan.gates.index(inner.gates[0])
                own = gates[first : first + len(inner.gates) * step.scan.length]
                sliced = plan.leaves.pieces.sliced
                olds = [sliced[value] for value in step.outs if value in sliced]
                compute = functools.partial(self._scan, step, inner, own)
                ins = [*step.ins, *olds, *(node.ins[0] for node in self._turned(step).values())]
                steps.append(dataclasses.replace(Step.of(step), ins=ins, compute=compute))
            else:
                steps.append(Step.of(step))
            for value in filter(plan.holds.__contains__, step.outs):
                steps.append(self._held(plan, plan.holds[value], gates))
        return steps

    def _pooled(self, plan: Plan, unit: Unit, gate: Gate) -> list[Piece]:
        """The state that devices with one row each share, though perhaps not all of them."""
        batch = self.division.model.batch if gate.kept is not None and gate.kept.ndim else None
        if batch is None or batch.rows > 1:
            return []
        pieces = (plan.leaves.pieces.gated[v]._replace(old=old) for v, old in unit.writes.items())
        return [piece for piece in pieces if batch.devices.pooled_over(piece.value)]

    def _held(self, plan: Plan, write: Piece, gates: Gates) -> Step:
        """State that has been computed stays as it was, unless all its branches ran."""
        value = write.value

        def compute(frame: Frame) -> Arrays:
            new = jnp.asarray(frame[value])
            old = zeros(new) if write.old is None else cast_like(frame[write.old], jax.typeof(new))
            drawn = (gates[i].kept for i, found in enumerate(plan.gates) if found in write.sums)
            kept = [jnp.asarray(own) for own in drawn if own is not None]
            if not any(own.ndim for own in kept):
                return [jnp.where(jnp.array(kept, bool).all(), new, old)]
            batch = self.division.batch
            if layout := batch.by_example(value):
                both = (layout.to_rows(own, batch.rows) for own in (new, old))
                return [layout.from_rows(where_kept(jnp.stack(kept).all(0), *both), new.ndim)]
            counts = jnp.stack(kept).sum(1)
            if batch.rows == 1 and (pooled := batch.devices.pooled_over(value)):
                counts = lax.pmax(counts, pooled)
            else:
                counts = most_anywhere(counts, mapped_axes(new, self.options.axis_name))
            return [jnp.where(counts.all(), new, old)]

        return Step([value, write.old], [value], compute)

    def _unit(self, plan: Plan, unit: Unit, gate: Gate, frame: Frame) -> Arrays:
        options, line = self.options, unit.sums[0].line
        by_rows = gate.kept is not None and gate.kept.ndim > 0
        apart = _axes_of_gate(gate.kept, options) if by_rows else set()
        if by_rows and not self.division.has_rows(unit, apart):
            shape = self.division.trace.program.shape(unit.sums[0].total)
            raise ValueError(
                f"The sum at {line.source}, of shape {shape}, has no axis that provably holds each "
                "example apart, so it cannot have a gate for each. Leave it out with where=, or "
                "use mode='batch'."
            )
        if by_rows and (stray := self.division.stray_state(unit, apart)):
            raise ValueError(
                f"The state from {stray.source} may have entries of single examples, but has no "
                "axis that provably holds each apart, so those of a dropped example could not "
                f"stay. Return it with the result, leave out the sum at {line.source} with where=, "
                "or use mode='batch'."
            )
        if options.remat == "auto" and any(node.place.checkpoints for node in unit.nodes):
            # The model's own policy decides what is saved. But it recomputes a branch in one
            # conditional and differentiates it in another, and what passes between is not fused.
            is_recomputed = unit.checkpoints and not by_rows and _has_conditional(gate, options)
            options = dataclasses.replace(options, remat="dots" if is_recomputed else False)
        is_unrolled = plan is self.division.plan
        sizes = self.sizes if is_unrolled else ()
        gate = _set_apart(gate) if is_unrolled and is_staging() else gate
        arms = UnitArms(
            self.division, unit, frame, gate.factor, options, by_rows=by_rows, sizes=sizes
        )
        try:
            with _obstacle(gate, Obstacle.UNROLLED if is_unrolled else None):
                return engine.choose(gate, arms).y
        except (TypeError, ValueError) as error:
            error.add_note(f"This is in the branch of the sum at {line.source}.")
            raise

    def _turned(self, scan: Node) -> dict[Value, Node]:
        """The transposition that makes each stack, if one does, by the body's value for it."""
        program = self.division.trace.program
        _, _, stacks = scan.scan.operands(list(zip(scan.bodies[0].inputs, scan.ins, strict=True)))
        turns = {key: program.made_by(stack, ops.TRANSPOSE) for key, stack in stacks}
        return {key: turn for key, turn in turns.items() if turn and program.is_inexact(key)}

    def _scan(self, node: Node, plan: Plan, gates: Gates, frame: Frame) -> Arrays:
        scan, body, width = node.scan, plan.graph, len(plan.gates)
        shared, carry, stacks = scan.operands([frame[value] for value in node.ins])
        shared_keys, carry_keys, stack_keys = scan.operands(body.inputs)
        stacked = dict(zip(stack_keys, stacks, strict=True))
        olds = {
            inner: frame[plan.leaves.pieces.sliced[outer]]
            for outer, inner in zip(node.outs, body.outputs, strict=True)
            if outer in plan.leaves.pieces.sliced
        }
        stored = {}
        if scan.reverse:
            stored = {
                key: Stored(whole, range(whole.ndim))
                for key, whole in stacked.items()
                if self.division.trace.program.is_inexact(key)
            }
        for key, turn in self._turned(node).items():
            stored[key] = Stored(frame[turn.ins[0]], ops.permutation(turn.params))

        def steps_for(gates: Gates, options: GateOptions) -> list[Step]:
            return dataclasses.replace(self, options=options)._steps(plan, gates)

        program, first = self.division.trace.program, dict(zip(carry_keys, carry, strict=True))
        around = Frame(program.known).holding(shared_keys, shared)
        loop = Loop(program, steps_for, self.options, node, plan, around, first)

        def in_order(arrays: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf: leaf[::-1], arrays) if scan.reverse else arrays

        stacked, olds = in_order((stacked, olds))
        columns = [_stacked(gates[i::width]) for i in range(width)]
        way, gate = self.division.kept_steps(node, plan), columns[0]
        is_whole = gate.kept is not None and gate.kept.ndim == 1
        with node.context():
            if not is_staging():
                outs = loop.one_by_one(stacked, olds, columns)
            elif is_whole and isinstance(way, KeptSteps):
                is_fixed = gate.mode == "fixed-depth"
                outs = loop.over_kept_steps(way, stacked, olds, gate, stored if is_fixed else {})
            else:
                with _obstacle(gate, way if isinstance(way, Obstacle) else None):
                    outs = loop.over_all_steps(stacked, olds, columns)
        last, ys = scan.results(outs)
        return [*last, *in_order(ys)]


def old_parts(program: Program, plan: Plan) -> list[Step]:
    """The steps that take the old state apart, as the graph puts the new state together."""

    def undone(node: Node, old: Hashable, frame: Frame) -> Arrays:
        shapes = list(map(program.shape, node.ins))
        parts = ops.undo_move(node.name, node.params, jnp.asarray(frame[old]), shapes)
        return [cast_like(part, program.types[v]) for part, v in zip(parts, node.ins, strict=True)]

    made = set(plan.graph.nodes)
    return [
        Step([old], list(map(Old, node.ins)), functools.partial(undone, node, old))
        for node, old in plan.leaves.pieces.undone.items()
        if node in made
    ]


def _has_conditional(gate: Gate, options: GateOptions) -> bool:
    return is_traced(gate.kept) and not gate.settled and options.execution != "mask"


def _axes_of_gate(kept: Array | None, options: GateOptions) -> set[str]:
    """The named axes along which devices may have other row gates."""
    gate = jnp.asarray(kept)
    return {*varying_axes(gate), *(mapped_axes(gate, options.axis_name) or unchecked_axes())}


@contextlib.contextmanager
def _obstacle(gate: Gate, obstacle: Obstacle | None) -> Iterator[None]:
    """Tells `skip_report` why a gate of fixed depth needs a conditional."""
    if obstacle is None or gate.mode != "fixed-depth" or gate.kept is None:
        yield
        return
    with mark("no_fixed_depth", why=list(Obstacle).index(obstacle)):
        yield


def _set_apart(gate: Gate) -> Gate:
    """Keeps a gate's draw and its factor out of the branch's kernels.

    Fused into them, they would make each layer's differ, and XLA compiles equal kernels only once.
    """
    if gate.settled or not is_traced(gate.kept):
        return gate
    if not isinstance(gate.factor, float) or gate.factor == 1:
        return dataclasses.replace(gate, kept=lax.optimization_barrier(gate.kept))
    kept, factor = lax.optimization_barrier((gate.kept, jnp.asarray(gate.factor, float)))
    return dataclasses.replace(gate, kept=kept, factor=factor)


def _stacked(gates: Gates) -> Gate:
    """The gates that one step of an outer scan has for an inner one, as a stack."""
    if isinstance(gates, Gate):
        return gates
    first = gates[0]
    is_known = all(isinstance(gate.kept, np.ndarray | np.bool_) for gate in gates)
    return dataclasses.replace(
        first,
        kept=None
        if first.kept is None
        else (np if is_known else jnp).array([g.kept for g in gates]),
        factor=jnp.array([gate.factor for gate in gates]),
        floors=first.floors and tuple(min(gate.floors or ()) for gate in gates),
        exact=False,
    )
