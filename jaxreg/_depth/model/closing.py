"""Runs a model's plan with gates that are known beforehand, so that nothing is left of them.

A kept unit is the model's own nodes, and a dropped one is its shortcut and its old state. A scan
stays one scan, over its kept steps, if those are all alike and a dropped step hands on its stream
unchanged. Any other scan is unrolled, so that each step keeps just what it still does.

Entries of a stack are taken and put together by one operation, `assemble`. It is left as a
placeholder for `thinning`, which knows how much of each stack is really there.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg._core.types import PyTree
from jaxreg._depth.gate.state import zeros
from jaxreg._depth.model import entries
from jaxreg._depth.model.depth import KeptSteps
from jaxreg._depth.model.graph import Node, Program, Value
from jaxreg._depth.model.model import UNCHOSEN, Division, Model
from jaxreg._depth.model.owners import Plan, Unit
from jaxreg._depth.model.pieces import Old, Piece
from jaxreg._depth.model.rewrite import old_parts
from jaxreg._depth.model.steps import Frame, Step, run
from jaxreg._depth.model.unit_arms import dropped_stream
from jaxreg._jax.tracing import cast_like

Arrays = Sequence[jax.Array]
Kept = tuple[bool, ...]  # One for each of a plan's `gates`.
Named = Mapping[Hashable, jax.Array]


def run_closed(
    model: Model, groups: Sequence[int | None], keep: Sequence[bool], inputs: Arrays
) -> list[jax.Array]:
    """The outputs of the model's graph. `groups` is as for `Division`, and `keep` counts them."""
    # In a scan, the sums of a step that go or stay together make one group, whatever was asked.
    numbers: dict[Hashable, int] = {}
    regrouped: list[int | None] = []
    kept: dict[int | None, bool] = {None: True}
    for (_, steps), group in zip(model.residuals, groups, strict=True):
        if group is None:
            regrouped.append(None)
            continue
        number = numbers.setdefault((steps, keep[group]) if steps else group, len(numbers))
        regrouped.append(number)
        kept[number] = keep[group]
    division = Division(model, regrouped)
    for merged in division.merged:
        if len({gate == UNCHOSEN or bool(kept[gate]) for gate in merged.gates}) > 1:
            raise merged.error("With some of them removed, it would never move.")
    plan, runner = division.plan, _Runner(division, entries.placeholder)
    frame = Frame(runner.program.known).holding(plan.graph.inputs, inputs)
    return run(
        runner.steps(plan, tuple(map(kept.__getitem__, division.gates))), frame, plan.graph.outputs
    )


@dataclasses.dataclass(frozen=True)
class _Runner:
    division: Division
    assemble: Callable[[Arrays, entries.Sources], jax.Array]

    @property
    def program(self) -> Program:
        return self.division.trace.program

    def steps(self, plan: Plan, kept: Kept) -> list[Step]:
        steps = old_parts(self.program, plan)
        dropped = {found for found, own in zip(plan.gates, kept, strict=True) if not own}
        for step in plan.order:
            if isinstance(step, Unit):
                arm = self._dropped if step.sums[0] in dropped else self._kept
                has_effects = any(node.has_effects for node in step.nodes)
                compute = functools.partial(arm, step)
                steps.append(Step(step.ins, step.outs, compute, step.checkpoints, has_effects))
            elif step in plan.inner:
                steps.append(self._scan(plan, step, kept))
            else:
                steps.append(Step.of(step))
            for value in filter(plan.holds.__contains__, step.outs):
                if not dropped.isdisjoint(plan.holds[value].sums):
                    steps.append(self._held(value, plan.holds[value]))
        return steps

    def _kept(self, unit: Unit, frame: Frame) -> Arrays:
        return run(list(map(Step.of, unit.nodes)), frame.inner(), unit.outs, unit.checkpoints)

    def _dropped(self, unit: Unit, frame: Frame) -> Arrays:
        olds = (self._old(value, old, frame) for value, old in unit.writes.items())
        return [dropped_stream(self.program, unit, frame), *olds]

    def _held(self, value: Value, write: Piece) -> Step:
        return Step([write.old], [value], lambda frame: [self._old(value, write.old, frame)])

    def _old(self, value: Value, old: Hashable | None, frame: Frame) -> jax.Array:
        like = self.program.types[value]
        return zeros(like) if old is None else cast_like(frame[old], like)

    def _scan(self, outer: Plan, node: Node, kept: Kept) -> Step:
        plan, scan = outer.inner[node], node.scan
        order = range(scan.length)[:: -1 if scan.reverse else 1]
        gates = dict(zip(order, map(tuple, outer.by_step(node, kept)), strict=True))
        olds = {
            Old(inner): outer.leaves.pieces.sliced[value]
            for value, inner in zip(node.outs, plan.graph.outputs, strict=True)
            if value in outer.leaves.pieces.sliced
        }

        def compute(frame: Frame) -> Arrays:
            shared, carry, stacks = (
                {inner: frame[value] for inner, value in pairs}
                for pairs in scan.operands(list(zip(plan.graph.inputs, node.ins, strict=True)))
            )
            stacks |= {inner: frame[old] for inner, old in olds.items()}
            around = Frame(self.program.known).holding(shared, shared.values())
            with node.context():
                return _Loop(self, node, plan, around, carry, stacks, gates).results()

        return dataclasses.replace(Step.of(node), ins=[*node.ins, *olds.values()], compute=compute)


@dataclasses.dataclass(frozen=True)
class _Loop:
    """One scan. A step goes by its entry of the stacks, and `gates` has them in running order."""

    runner: _Runner
    node: Node
    plan: Plan
    shared: Frame
    first: Named  # The carry.
    stacks: Named
    gates: Mapping[int, Kept]

    def results(self) -> Arrays:
        patterns = set(self.gates.values())
        if len(patterns) == 1:
            return self._over_all_steps(patterns.pop())
        way = self.runner.division.kept_steps(self.node, self.plan)
        return self._over_kept_steps(way) if isinstance(way, KeptSteps) else self._unrolled()

    def _step(
        self, runner: _Runner, carry: Named, slices: Named, kept: Kept
    ) -> tuple[Named, Arrays]:
        given = {**carry, **slices}
        frame = Frame(self.shared).holding(given, given.values())
        outs = run(runner.steps(self.plan, kept), frame, self.plan.graph.outputs)
        last, ys = self.node.scan.results(outs)
        return dict(zip(self.first, last, strict=True)), ys

    def _scanned(
        self, steps: Sequence[int], first: Named, stacks: Named, kept: Kept
    ) -> tuple[Named, Arrays, Named]:
        """The last carry, the stacked results, and a stack of the carries that steps are given."""
        # `thinning` does not look into a scan's body, so no placeholder may stand there.
        scan, inside = self.node.scan, dataclasses.replace(self.runner, assemble=entries.assemble)

        def step(arrays: PyTree, slices: PyTree) -> tuple[PyTree, PyTree]:
            carry = dict(zip(first, arrays, strict=True))
            own = dict(zip(stacks, slices, strict=True))
            last, ys = self._step(inside, carry, own, kept)
            return [last[key] for key in first], (ys, arrays)

        sources = [(0, entry) for entry in sorted(steps)]
        xs = [self.runner.assemble([stack], sources) for stack in stacks.values()]
        last, (ys, given) = lax.scan(
            step, list(first.values()), xs, len(steps), scan.reverse, scan.unroll
        )
        return dict(zip(first, last, strict=True)), ys, dict(zip(first, given, strict=True))

    def _over_all_steps(self, kept: Kept) -> Arrays:
        """The state of a branch that every step drops goes around the scan, so it can go too."""
        carry, ys, _ = self._scanned(list(self.gates), self.first, self.stacks, kept)
        dropped = (u for u in self.plan.units if not kept[self.plan.gates.index(u.sums[0])])
        olds = {value: old for unit in dropped for value, old in unit.writes.items()}
        _, values = self.node.scan.results(self.plan.graph.outputs)
        stacked = (
            cast_like(self.stacks[olds[value]], jax.typeof(y))
            if olds.get(value) in self.stacks
            else y
            for value, y in zip(values, ys, strict=True)
        )
        return [*carry.values(), *stacked]

    def _over_kept_steps(self, way: KeptSteps) -> Arrays:
        """What is computed here and not needed, as most of it usually is, is removed afterwards."""
        kept = [entry for entry, gates in self.gates.items() if gates[0]]
        place = {entry: i for i, entry in enumerate(sorted(kept))}
        # A counter or a key in the carry moves on in the dropped steps too.
        free = [list(self.first)[i] for i in way.free]
        none_kept = (False,) * len(self.plan.gates)
        ends, _, counted = self._scanned(list(self.gates), self.first, self.stacks, none_kept)
        stacks = {**self.stacks, **{key: counted[key] for key in free}}
        first = {key: array for key, array in self.first.items() if key not in free}
        last, ys, given = self._scanned(kept, first, stacks, self.gates[kept[0]])

        # A dropped step has the carry that the next kept one is given.
        carry, dropped = last, {}
        for entry in reversed(list(self.gates)):
            if entry in place:
                carry = self._slices(given, place[entry])
            else:
                _, dropped[entry] = self._step(
                    self.runner, carry, self._slices(stacks, entry), none_kept
                )
        operand = {entry: k for k, entry in enumerate(dropped, 1)}
        sources = [(0, place[i]) if i in place else (operand[i], 0) for i in sorted(self.gates)]
        whole = [
            self.runner.assemble(
                [stack, *(jnp.asarray(own[i])[None] for own in dropped.values())], sources
            )
            for i, stack in enumerate(ys)
        ]
        return [*((ends if key in free else last)[key] for key in self.first), *whole]

    def _unrolled(self) -> Arrays:
        carry, each = self.first, {}
        for entry, kept in self.gates.items():
            carry, each[entry] = self._step(
                self.runner, carry, self._slices(self.stacks, entry), kept
            )
        ys = zip(*(each[entry] for entry in sorted(each)), strict=True)
        return [*carry.values(), *map(jnp.stack, ys)]

    def _slices(self, stacks: Named, entry: int) -> Named:
        return {
            key: lax.squeeze(self.runner.assemble([stack], [(0, entry)]), [0])
            for key, stack in stacks.items()
        }
