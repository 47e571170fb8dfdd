"""Runs a part of a graph, inside the checkpoints that the model had around it.

A step is a node, or whatever stands in for some nodes, such as a gated branch. Neighbouring steps
that came from one `jax.checkpoint` run in a checkpoint with the same policy.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreg._depth.model.graph import Checkpoint, Node, Program, Value
from jaxreg._jax.tracing import is_traced

# edit(node, operands, call) -> results. It stands for `call(*operands)`, and puts a gate on a sum.
Edit = Callable[
    [Node, Sequence[jax.Array], Callable[..., Sequence[jax.Array]]], Sequence[jax.Array]
]


def unedited(
    node: Node, operands: Sequence[jax.Array], call: Callable[..., Sequence[jax.Array]]
) -> Sequence[jax.Array]:
    return call(*operands)


class Frame(dict[Any, Any]):
    """The arrays that have been computed so far, in front of those of an `outer` frame.

    `read()` gives a scan step's slices of its stacks. Each inner frame reads them anew, so that a
    checkpoint or a conditional saves no copy of a layer's weights for the backward pass.
    """

    def __init__(
        self, outer: Mapping[Any, Any], read: Callable[[], Mapping[Any, Any]] = dict
    ) -> None:
        self._outer, self._read = outer, read
        self._slices: Mapping[Any, Any] | None = None

    def __missing__(self, key: Hashable) -> jax.Array:
        if self._slices is None:
            self._slices = self._read()
        if key in self._slices:
            return self._slices[key]
        # An outer frame must not read its slices now, since they would belong to this one's trace.
        outer = self._outer
        while isinstance(outer, Frame) and outer._read is self._read and key not in outer:
            outer = outer._outer
        return outer[key]

    def inner(self) -> "Frame":
        return Frame(self, self._read)

    def holding(self, keys: Iterable[Hashable], arrays: Iterable[object]) -> "Frame":
        self.update(zip(keys, arrays, strict=True))
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """`compute(frame)` reads `ins` from the frame, and returns `outs`."""

    ins: Sequence[Hashable]
    outs: Sequence[Hashable]
    compute: Callable[[Frame], Sequence[jax.Array]]
    checkpoints: tuple[Checkpoint, ...] = ()
    has_effects: bool = False

    @classmethod
    def of(cls, node: Node, edit: Edit = unedited) -> "Step":
        def compute(frame: Frame) -> Sequence[jax.Array]:
            return edit(node, [frame[value] for value in node.ins], node)

        return cls(node.ins, node.outs, compute, node.place.checkpoints, node.has_effects)


def run(
    steps: Sequence[Step],
    frame: Frame,
    wanted: Sequence[Hashable],
    inside: Collection[Checkpoint] = (),
) -> list[jax.Array]:
    """The `wanted` arrays. Steps that they do not need are left out, unless they have effects.

    `inside` are the checkpoints that the caller has entered already.
    """

    def outermost(step: Step) -> Checkpoint | None:
        return next((own for own in step.checkpoints if own not in inside), None)

    needed, is_wanted = _needed(steps, wanted), set(wanted)
    last_reader = {key: step for step in needed for key in step.ins}
    for checkpoint, members in itertools.groupby(needed, outermost):
        if checkpoint is None:
            for step in members:
                frame.holding(step.outs, step.compute(frame))
            continue
        group = list(members)
        within = {*group, None}
        made = (key for step in group for key in step.outs)
        leaving = [key for key in made if key in is_wanted or last_reader.get(key) not in within]
        body = functools.partial(_run_inner, group, frame, leaving, (*inside, checkpoint))
        frame.holding(leaving, jax.checkpoint(body, **checkpoint.options)())
    return [frame[key] for key in wanted]


def constant(program: Program, value: Value) -> np.ndarray | None:
    """The value, if it is made from constants alone."""
    steps, known, done = list[Step](), {}, set()
    for own in sorted(program.upstream([value])):
        node, sources = program.maker.get(own), program.sources[own]
        if own in program.known and not is_traced(program.known[own]):
            known[own] = program.known[own]
        elif node and not (node.bodies or node.has_effects):
            steps += [] if node in done else [dataclasses.replace(Step.of(node), checkpoints=())]
            done.add(node)
        elif not node and list(map(program.shape, sources)) == [program.shape(own)]:
            # A body is handed it.
            steps.append(Step(sources, [own], functools.partial(_read, sources)))
        else:
            return None
    with jax.ensure_compile_time_eval():
        (array,) = run(steps, Frame(known), [value])
    return None if is_traced(array) else np.asarray(array)


def _read(keys: Sequence[Hashable], frame: Frame) -> list[jax.Array]:
    return [frame[key] for key in keys]


def _run_inner(
    steps: Sequence[Step], frame: Frame, wanted: Sequence[Hashable], inside: Collection[Checkpoint]
) -> list[jax.Array]:
    return run(steps, frame.inner(), wanted, inside)


def _needed(steps: Sequence[Step], wanted: Iterable[Hashable]) -> list[Step]:
    live, needed = set(wanted), []
    for step in reversed(steps):
        if step.has_effects or not live.isdisjoint(step.outs):
            needed.append(step)
            live.update(step.ins)
    return needed[::-1]
