"""Runs a model's plan: the trunk as it was traced, and each unit behind its gate.

A scan with gates in it is driven by the same scans as a stack that was written for `scan_layers`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._core.types import PyTree
from jaxreg._depth.gate import engine
from jaxreg._depth.gate.draws import Gate
from jaxreg._depth.gate.options import GateOptions
from jaxreg._depth.gate.state import Changes, zeros
from jaxreg._depth.model.depth import KeptSteps, Obstacle
from jaxreg._depth.model.graph import Node, Program, Value
from jaxreg._depth.model.leaves import Old, Write
from jaxreg._depth.model.model import Division
from jaxreg._depth.model.owners import Plan, Unit
from jaxreg._depth.model.steps import Frame, Step, run
from jaxreg._depth.model.unit_arms import UnitArms
from jaxreg._depth.stack.layers import LayerOutputs, LayerScan
from jaxreg._depth.stack.scans import Read, scan_gates
from jaxreg._jax import jaxpr as ops
from jaxreg._jax.marks import mark
from jaxreg._jax.tracing import cast_like, is_staging

Arrays = Sequence[jax.Array]
Gates = Gate | list[Gate]  # One for each of a plan's `gates`.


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
            elif step in plan.inner:
                inner = plan.inner[step]
                first = plan.gates.index(inner.gates[0])
                own = gates[first : first + len(inner.gates) * step.scan.length]
                olds = [plan.leaves.sliced[v] for v in step.outs if v in plan.leaves.sliced]
                compute = functools.partial(self._scan, step, inner, own)
                steps.append(
                    dataclasses.replace(Step.of(step), ins=[*step.ins, *olds], compute=compute)
                )
            else:
                steps.append(Step.of(step))
            for value in filter(plan.holds.__contains__, step.outs):
                steps.append(self._held(plan, value, plan.holds[value], gates))
        return steps

    def _held(self, plan: Plan, value: Value, write: Write, gates: Gates) -> Step:
        """State that the trunk computes stays as it was, unless all its branches ran."""

        def compute(frame: Frame) -> Arrays:
            new = frame[value]
            old = zeros(new) if write.old is None else cast_like(frame[write.old], jax.typeof(new))
            kept = [gates[i].kept for i, found in enumerate(plan.gates) if found in write.sums]
            ran = [jnp.any(own) for own in kept if own is not None]
            return [jnp.where(jnp.array(ran, bool).all(), new, old)]

        return Step([value, write.old], [value], compute)

    def _unit(self, plan: Plan, unit: Unit, gate: Gate, frame: Frame) -> Arrays:
        options, line = self.options, unit.sums[0].line
        by_rows = gate.kept is not None and gate.kept.ndim > 0
        if by_rows and not self.division.has_rows(unit):
            shape = self.division.trace.program.shape(unit.sums[0].total)
            raise ValueError(
                f"The sum at {line.source}, of shape {shape}, has no axis that provably holds each "
                "example apart, so it cannot have a gate for each. Leave it out with where=, or "
                "use mode='batch'."
            )
        if options.remat == "auto" and any(node.place.checkpoints for node in unit.nodes):
            options = dataclasses.replace(options, remat=False)  # The model's own policy decides.
        is_unrolled = plan is self.division.plan
        sizes = self.sizes if is_unrolled else ()
        arms = UnitArms(
            self.division, unit, frame, gate.factor, options, by_rows=by_rows, sizes=sizes
        )
        try:
            with _obstacle(gate, Obstacle.UNROLLED if is_unrolled else None):
                return engine.choose(gate, arms).y
        except (TypeError, ValueError) as error:
            error.add_note(f"This is in the branch of the sum at {line.source}.")
            raise

    def _scan(self, node: Node, plan: Plan, gates: Gates, frame: Frame) -> Arrays:
        scan, body, width = node.scan, plan.graph, len(plan.gates)
        shared, carry, stacks = scan.operands([frame[value] for value in node.ins])
        shared_keys, carry_keys, stack_keys = scan.operands(body.inputs)
        stacked = dict(zip(stack_keys, stacks, strict=True))
        olds = {
            inner: frame[plan.leaves.sliced[outer]]
            for outer, inner in zip(node.outs, body.outputs, strict=True)
            if outer in plan.leaves.sliced
        }
        around = Frame(self.division.trace.program.known).holding(shared_keys, shared)
        loop = _Loop(self, node, plan, around, dict(zip(carry_keys, carry, strict=True)))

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
                outs = loop.over_kept_steps(way, stacked, olds, gate)
            else:
                with _obstacle(gate, way if isinstance(way, Obstacle) else None):
                    outs = loop.over_all_steps(stacked, olds, columns)
        last, ys = scan.results(outs)
        return [*last, *in_order(ys)]


@dataclasses.dataclass(frozen=True)
class _Loop:
    """The ways to run one scan. Each returns the results of its node.

    `stacked` has the stacks, and `olds` the old state, by the value of the body that each is for.
    """

    runner: Runner
    node: Node
    plan: Plan
    shared: Frame
    first: Mapping[Value, jax.Array]  # The carry.

    def _step(
        self,
        carry: Mapping[Value, jax.Array],
        read: Callable[[], tuple[PyTree, PyTree]],
        gates: Gates,
        wanted: Sequence[Value],
        options: GateOptions | None = None,
    ) -> list[jax.Array]:
        def slices() -> dict[Hashable, jax.Array]:
            stacked, olds = read()
            return stacked | {Old(value): old for value, old in olds.items()}

        runner = dataclasses.replace(self.runner, options=options or self.runner.options)
        frame = Frame(self.shared, slices).holding(carry, carry.values())
        return run(runner._steps(self.plan, gates), frame, wanted)

    def _whole_step(self, carry: PyTree, read: Read, gates: Gates) -> tuple[PyTree, PyTree]:
        last, ys = self.node.scan.results(self._step(carry, read, gates, self.plan.graph.outputs))
        return dict(zip(self.first, last, strict=True)), ys

    def over_all_steps(self, stacked: PyTree, olds: PyTree, gates: list[Gate]) -> Arrays:
        scan = self.node.scan
        carry, ys = scan_gates(
            self._whole_step, dict(self.first), (stacked, olds), gates, scan.length, scan.unroll
        )
        return [*map(carry.get, self.first), *ys]

    def one_by_one(self, stacked: PyTree, olds: PyTree, gates: list[Gate]) -> Arrays:
        """Outside `jit`, a scan that is built anew would be compiled anew at every call."""
        carry, each = self.first, []
        for i in range(self.node.scan.length):
            own = jax.tree.map(lambda leaf, i=i: leaf[i], (stacked, olds))
            carry, ys = self._whole_step(carry, lambda own=own: own, [gate[i] for gate in gates])
            each.append(ys)
        return [*carry.values(), *map(jnp.stack, zip(*each, strict=True))]

    def over_kept_steps(self, way: KeptSteps, stacked: PyTree, olds: PyTree, gate: Gate) -> Arrays:
        """Only the unit is scanned, so a step whose gate is off can be left out."""
        outputs, carry_keys = self.plan.graph.outputs, list(self.first)
        results, free = self._free_carries(way, stacked)
        carried = [way.stream, *(i for i in way.written if i < len(carry_keys))]
        written = [i for i in way.written if i not in carried]
        # A leaf that a kept step replaces has its old value under the name of the new one.
        old_keys = {outputs[i]: way.unit.writes[outputs[i]] for i in written}
        state = {
            str(new): olds[old.value] if isinstance(old, Old) else stacked[old]
            for new, old in old_keys.items()
            if old is not None
        }

        def slices(read: Read) -> Callable[[], tuple[PyTree, PyTree]]:
            return lambda: read()[1]["slices"]

        def layer(
            x: Arrays, read: Read, gates: Sequence[Gate], options: GateOptions | None = None
        ) -> tuple[Arrays, LayerOutputs]:
            carry = {carry_keys[i]: array for i, array in zip(carried, x, strict=True)}
            wanted = [outputs[i] for i in (*carried, *written)]
            outs = self._step(carry, slices(read), [*gates] * len(way.unit.sums), wanted, options)
            new = dict(zip(map(str, old_keys), outs[len(carried) :], strict=True))
            y = outs[: len(carried)]
            return y, LayerOutputs(None, Changes.between(None, new), y if way.afterwards else None)

        first = [jnp.asarray(self.first[carry_keys[i]]) for i in carried]
        scan = LayerScan(
            layer, first, (state, {"slices": (stacked | free, olds)}), [gate], self.runner.options
        )
        last, (_, changes, streams) = scan.run(self.node.scan.length)
        new = changes.applied_to(None)
        results |= dict(zip(carried, last, strict=True)) | {
            i: new[str(outputs[i])] for i in written
        }
        if streams is not None:
            results |= self._afterwards(way, stacked | free, first[0], streams[0])
        return [results[i] for i in range(len(outputs))]

    def _trunk(self, given: Mapping[Value, jax.Array], places: Sequence[int]) -> list[jax.Array]:
        """Some results of the body that need nothing of its unit but what is `given`."""
        steps = [Step.of(step) for step in self.plan.order if isinstance(step, Node)]
        steps = [dataclasses.replace(step, checkpoints=()) for step in steps]
        frame = Frame(self.shared).holding(given, given.values())
        return run(steps, frame, [self.plan.graph.outputs[i] for i in places])

    def _free_carries(self, way: KeptSteps, stacked: PyTree) -> tuple[dict[int, jax.Array], PyTree]:
        """The last value of each, and a stack of the values that the steps are given."""
        keys = [list(self.first)[i] for i in way.free]
        if not keys:
            return {}, {}

        def step(carry: PyTree, slices: PyTree) -> tuple[PyTree, PyTree]:
            return dict(zip(keys, self._trunk(carry | slices, way.free), strict=True)), carry

        first = {key: self.first[key] for key in keys}
        last, each = lax.scan(step, first, stacked, self.node.scan.length)
        return {i: last[key] for i, key in zip(way.free, keys, strict=True)}, each

    def _afterwards(
        self, way: KeptSteps, stacked: PyTree, first: jax.Array, after: jax.Array
    ) -> dict[int, jax.Array]:
        """The stacked results that read the stream before or `after` each step, or not at all."""
        total, carry = way.unit.outs[0], list(self.first)[way.stream]
        like = self.runner.division.trace.program.types[total]

        def step(before: jax.Array, own: PyTree) -> tuple[jax.Array, Arrays]:
            slices, after = own
            given = {carry: before, total: cast_like(after.reshape(like.shape), like)}
            return after, self._trunk(slices | given, way.afterwards)

        _, ys = lax.scan(step, first, (stacked, after))
        return dict(zip(way.afterwards, ys, strict=True))


def old_parts(program: Program, plan: Plan) -> list[Step]:
    """The steps that take the old state apart, as the graph puts the new state together."""

    def undone(node: Node, old: Hashable, frame: Frame) -> Arrays:
        shapes = list(map(program.shape, node.ins))
        parts = ops.undo_move(node.name, node.params, jnp.asarray(frame[old]), shapes)
        return [cast_like(part, program.types[v]) for part, v in zip(parts, node.ins, strict=True)]

    made = set(plan.graph.nodes)
    return [
        Step([old], list(map(Old, node.ins)), functools.partial(undone, node, old))
        for node, old in plan.leaves.undone.items()
        if node in made
    ]


@contextlib.contextmanager
def _obstacle(gate: Gate, obstacle: Obstacle | None) -> Iterator[None]:
    """Tells `skip_report` why a gate of fixed depth needs a conditional."""
    if obstacle is None or gate.mode != "fixed-depth" or gate.kept is None:
        yield
        return
    with mark("no_fixed_depth", why=list(Obstacle).index(obstacle)):
        yield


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
