"""The ways to run a scan of the model's that has gates in it.

All but the eager one are the scans of a stack that was written for `scan_layers`. Over the kept
steps alone, the scan is divided as `depth.py` says: the carries that do not depend on `x` go first,
then the unit, and last whatever is stacked from the stream.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._core.types import PyTree
from jaxreg._depth.gate.draws import Gate
from jaxreg._depth.gate.options import GateOptions
from jaxreg._depth.gate.state import Changes
from jaxreg._depth.model.depth import KeptSteps
from jaxreg._depth.model.graph import Node, Program, Value
from jaxreg._depth.model.owners import Plan
from jaxreg._depth.model.pieces import Old
from jaxreg._depth.model.steps import Frame, Step, run
from jaxreg._depth.stack.layers import LayerOutputs, LayerScan
from jaxreg._depth.stack.scans import Read, scan_gates
from jaxreg._jax.gathers import with_tangent_of
from jaxreg._jax.tracing import cast_like

Arrays = Sequence[jax.Array]
Gates = Gate | list[Gate]  # One for each of a plan's `gates`.


class Stored(NamedTuple):
    """A stack as the model holds it. `axes` are its axes in the scan's order, the layers' first."""

    array: jax.Array
    axes: Sequence[int]

    def layer(self, index: jax.Array) -> jax.Array:
        first, *rest = self.axes
        piece = lax.dynamic_index_in_dim(lax.stop_gradient(self.array), index, first, False)
        return piece.transpose([axis - (axis > first) for axis in rest])


@dataclasses.dataclass(frozen=True)
class Loop:
    """The ways to run one scan. Each returns the results of its node.

    `stacked` has the stacks, and `olds` the old state, by the value of the body that each is for.
    `steps_for(gates, options)` gives the steps of the body.
    """

    program: Program
    steps_for: Callable[[Gates, GateOptions], list[Step]]
    options: GateOptions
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

        frame = Frame(self.shared, slices).holding(carry, carry.values())
        return run(self.steps_for(gates, options or self.options), frame, wanted)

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

    def over_kept_steps(
        self,
        way: KeptSteps,
        stacked: PyTree,
        olds: PyTree,
        gate: Gate,
        stored: Mapping[Value, Stored],
    ) -> Arrays:
        """Only the unit is scanned, so a step whose gate is off can be left out.

        A stack that the model turns or reverses for its scan is read from where it is `stored`, so
        that it is not copied. Only its gradient goes the model's way.
        """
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

        def slices(read: Read) -> tuple[PyTree, PyTree]:
            own = read()[1]
            found = {key: whole.layer(own["layer"]) for key, whole in stored.items()}
            found = {key: with_tangent_of(v, own["stacked"][key]) for key, v in found.items()}
            return own["stacked"] | found, own["olds"]

        def layer(
            x: Arrays, read: Read, gates: Sequence[Gate], options: GateOptions | None = None
        ) -> tuple[Arrays, LayerOutputs]:
            carry = {carry_keys[i]: array for i, array in zip(carried, x, strict=True)}
            wanted = [outputs[i] for i in (*carried, *written)]
            own, shared = functools.partial(slices, read), [*gates] * len(way.unit.sums)
            outs = self._step(carry, own, shared, wanted, options)
            new = dict(zip(map(str, old_keys), outs[len(carried) :], strict=True))
            y = outs[: len(carried)]
            return y, LayerOutputs(None, Changes.between(None, new), y if way.afterwards else None)

        first = [jnp.asarray(self.first[carry_keys[i]]) for i in carried]
        numbers = np.arange(self.node.scan.length, dtype=np.uint32)
        numbers = numbers[::-1] if self.node.scan.reverse else numbers
        per_layer = {"stacked": stacked | free, "olds": olds, "layer": numbers}
        scan = LayerScan(layer, first, (state, per_layer), [gate], self.options)
        last, (_, changes, streams) = scan.run(self.node.scan.length)
        new = changes.applied_to(None)
        results.update(zip(carried, last, strict=True))
        results.update({i: new[str(outputs[i])] for i in written})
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
        like = self.program.types[total]

        def step(before: jax.Array, own: PyTree) -> tuple[jax.Array, Arrays]:
            slices, after = own
            given = {carry: before, total: cast_like(after.reshape(like.shape), like)}
            return after, self._trunk(slices | given, way.afterwards)

        _, ys = lax.scan(step, first, (stacked, after))
        return dict(zip(way.afterwards, ys, strict=True))
