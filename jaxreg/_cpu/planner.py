"""Runs the norms and softmaxes between a branch's matmuls in few passes over memory.

Whoever wrote them, they are chains of elementwise operations, broadcasts and sums.
XLA:CPU gives each loop one result, ends it at every sum, and writes out the broadcasts that feed a
sum. Here a whole forward or backward pass is planned at once, as it is lowered:

1. A broadcast is no work. It is a *view* of its source.
2. Arrays of one shape are seen as rows and columns, which is their *space*. An elementwise step, a
   sum or maximum of each row, a step on such results and a sum of each column are *placed* there.
   A loop can run any number of those together, if none reads a column's sum. Chains that have
   one result and no sum, such as an activation, are taken out again.
3. All other steps go to XLA as soon as their operands are ready. When none is, the placed value
   with the longest way to go is computed, together with all others that read the same arrays.

No formula is recognised or replaced. Each step does its own arithmetic, and only the order of a
sum and the last bits of `exp` and `tanh` can differ from XLA's.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxreg._cpu import library, loop, matmul
from jaxreg._cpu.loop import Kind, Loop, Op, Slot
from jaxreg._jax import regions
from jaxreg._jax.flat import Step, Value, flattened
from jaxreg._jax.primitives import Arrays

Shape = tuple[int, ...]  # Here shapes and axes leave out every axis of length 1.
_COLUMNS = range(8, 2**14 + 1)  # Fewer fill no vector, and more overflow the cache.
_REDUCTIONS = {lax.reduce_sum_p: Op.ROW_SUM, lax.reduce_max_p: Op.ROW_MAX}
_COPIES = (lax.copy_p, lax.stop_gradient_p, primitives.name_p)


class _View(NamedTuple):
    """`source`, broadcast so that its axes become `axes` of `shape`."""

    source: Value
    shape: Shape
    axes: Shape


class _Space(NamedTuple):
    """The axes before `split` count the rows."""

    shape: Shape
    split: int


class _Placed(NamedTuple):
    step: Step
    space: _Space
    kind: Kind  # FULL, PER_ROW or COLUMN_SUM
    operands: list[_View]


@library.kernel_for(regions.region_p)
def _kernel(*args: jax.Array, jaxpr: core.Jaxpr) -> Arrays | None:
    if library.cpu_path() == "baseline":  # Its vectors may be narrower than XLA's.
        return None
    values, steps, outputs = flattened(jaxpr.eqns, jaxpr.outvars, _body)
    steps, outputs = _unrounded(steps, outputs)
    steps = matmul.with_transposes_merged(steps, outputs)
    arrays = {
        values[var]: arg for var, arg in zip(jaxpr.invars, args, strict=True) if var in values
    }
    return _Schedule(steps, _placed(steps), outputs, arrays).run()


def _body(eqn: core.JaxprEqn) -> Any:
    """Nothing is differentiated after lowering, so a custom derivative is just a call."""
    if eqn.primitive is primitives.remat_p:
        # Its barrier keeps XLA from saving what the user asked to recompute.
        has_barrier = eqn.params["differentiated"] and eqn.params["prevent_cse"]
        return None if has_barrier else eqn.params["jaxpr"]
    if eqn.primitive in (primitives.jit_p, regions.region_p):
        return eqn.params["jaxpr"]
    if eqn.primitive in (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p):
        return eqn.params["call_jaxpr"]
    return None


def _unrounded(steps: list[Step], outputs: list[Value]) -> tuple[list[Step], list[Value]]:
    """`jax.checkpoint` rounds what it saves to its own dtype. For float32 that is a mere copy."""
    same: dict[Value, Value] = {}
    for step in steps:
        step.ins = [same.get(value, value) for value in step.ins]
        if (
            step.primitive is lax.reduce_precision_p
            and step.eqn.params == {"exponent_bits": 8, "mantissa_bits": 23}
            and step.ins[0].aval.dtype == jnp.float32
        ):
            same[step.outs[0]] = step.ins[0]
    kept = [step for step in steps if same.keys().isdisjoint(step.outs)]
    return kept, [same.get(value, value) for value in outputs]


def _squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def _squeezed_axes(shape: Sequence[int], axes: Iterable[int]) -> Shape:
    return tuple(len(_squeezed(shape[:axis])) for axis in axes if shape[axis] != 1)


def _is_large(value: Value) -> bool:
    return value.aval.size >= regions.MIN_SIZE


class _Views(dict[Value, _View]):
    """What each value is a view of. Most are their own source."""

    def __init__(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step.primitive is lax.broadcast_in_dim_p:
                places = list(step.eqn.params["broadcast_dimensions"])
                if places == sorted(places):
                    self[step.outs[0]] = self.broadcast(step.ins[0], step.outs[0], places)
            elif _keeps_every_element(step):
                self[step.outs[0]] = self[step.ins[0]]

    def __missing__(self, value: Value) -> _View:
        shape = _squeezed(value.aval.shape)
        return _View(value, shape, tuple(range(len(shape))))

    def broadcast(self, value: Value, like: Value, places: Iterable[int]) -> _View:
        """`value`, with its axes at those places of the shape of `like`."""
        pairs = zip(places, value.aval.shape, strict=True)
        moved = _squeezed_axes(like.aval.shape, [place for place, size in pairs if size != 1])
        source, _, axes = self[value]
        return _View(source, _squeezed(like.aval.shape), tuple(moved[axis] for axis in axes))

    def of_operands(self, step: Step) -> list[_View]:
        """An elementwise step broadcasts its scalars, and its operands' axes of length 1."""
        return [self.broadcast(x, step.outs[0], range(x.aval.ndim)) for x in step.ins]


def _keeps_every_element(step: Step) -> bool:
    """Whether it at most adds or removes axes of length 1."""
    may_keep = (lax.reshape_p, lax.squeeze_p, lax.reduce_sum_p, lax.convert_element_type_p)
    if step.primitive not in (*may_keep, *_COPIES) or step.eqn.params.get("dimensions", None):
        # A reshape's `dimensions` transpose, and a squeeze's are what it removes.
        return step.primitive is lax.squeeze_p
    before, after = step.ins[0].aval, step.outs[0].aval
    return before.dtype == after.dtype and _squeezed(before.shape) == _squeezed(after.shape)


def _reduced_axes(step: Step) -> Shape:
    """Those that a sum or a maximum of float32 removes. Any other step has none."""
    if step.primitive not in _REDUCTIONS or step.ins[0].aval.dtype != jnp.float32:
        return ()
    return _squeezed_axes(step.ins[0].aval.shape, sorted(step.eqn.params["axes"]))


def _splits(steps: Sequence[Step], views: _Views) -> dict[Shape, int]:
    """Where the columns of a shape begin, if its sums, or else its broadcasts, say so."""
    by_rows, by_columns, by_broadcasts = {}, {}, {}
    for step in steps:
        if axes := _reduced_axes(step):
            shape = views[step.ins[0]].shape
            if 0 < axes[0] == len(shape) - len(axes):
                by_rows[shape] = axes[0]
            elif axes[-1] + 1 == len(axes) < len(shape):
                by_columns[shape] = len(axes)
        elif loop.is_elementwise(step):
            for _, shape, axes in views.of_operands(step):
                if len(axes) > 1 and 0 < axes[0] == len(shape) - len(axes):
                    by_broadcasts[shape] = axes[0]
    return by_broadcasts | by_columns | by_rows


def _placed(steps: Sequence[Step]) -> dict[Value, _Placed]:
    """The values that loops compute."""
    views = _Views(steps)
    splits = _splits(steps, views)
    placed: dict[Value, _Placed] = {}

    def space_of(shape: Shape) -> _Space | None:
        split = splits.get(shape, len(shape) - 1)
        pays = math.prod(shape) >= regions.MIN_SIZE and math.prod(shape[split:]) in _COLUMNS
        return _Space(shape, split) if pays and split > 0 else None

    def elementwise(step: Step) -> _Placed | None:
        operands = views.of_operands(step)
        for source, shape, _ in operands:
            if source in placed and placed[source].kind == Kind.PER_ROW:
                own = placed[source].space
                if shape == own.shape[: own.split]:
                    return _Placed(step, own, Kind.PER_ROW, operands)
        space = space_of(operands[0].shape)
        return space and _Placed(step, space, Kind.FULL, operands)

    def reduction(step: Step, axes: Shape) -> _Placed | None:
        operand = views[step.ins[0]]
        space = space_of(operand.shape)
        if space and axes == tuple(range(space.split, len(space.shape))):
            return _Placed(step, space, Kind.PER_ROW, [operand])
        if space and axes == tuple(range(space.split)) and step.primitive is lax.reduce_sum_p:
            return _Placed(step, space, Kind.COLUMN_SUM, [operand])
        return None

    stored: set[Value] = set()
    unknown: set[Value] = set()
    for step in steps:
        if not views.keys().isdisjoint(step.outs):
            continue
        axes = _reduced_axes(step)
        if axes:
            place = reduction(step, axes)
        else:
            place = elementwise(step) if loop.is_elementwise(step) else None
        if place:
            placed[step.outs[0]] = place
            continue
        touched = [views[value].source for value in (*step.ins, *step.outs)]
        stored.update(touched)
        if axes or _xla_would_fuse(step):
            unknown.update(filter(_is_large, touched))
    unknown.update(_simplified_by_xla(steps, views).intersection(placed))
    return _worthwhile(placed, stored, unknown)


def _simplified_by_xla(steps: Sequence[Step], views: _Views) -> set[Value]:
    """The products and quotients that XLA does not compute as written, and so saves from a NaN.

    It selects in place of multiplying by a Boolean, and may merge exponentials that would overflow.
    """
    casts = (step for step in steps if step.primitive is lax.convert_element_type_p)
    masks = {step.outs[0] for step in casts if step.ins[0].aval.dtype == jnp.bool}
    exponentials = {step.outs[0] for step in steps if step.primitive is lax.exp_p}
    found: set[Value] = set()
    for step in steps:
        if step.primitive not in (lax.mul_p, lax.div_p):
            continue
        operands = views.of_operands(step)
        whole = [source for source, shape, axes in operands if len(axes) == len(shape)]
        if step.primitive is lax.div_p:
            is_simplified = operands[1].source in exponentials.intersection(whole)
        else:
            is_merged = len(whole) == 2 and exponentials.issuperset(whole)
            is_simplified = is_merged or not masks.isdisjoint(whole)
        if is_simplified:
            found.add(step.outs[0])
    return found


def _xla_would_fuse(step: Step) -> bool:
    """Whether it looks elementwise. This decides only who runs its neighbours."""
    unfused = (lax.dot_general_p, lax.conv_general_dilated_p, lax.transpose_p)
    if step.primitive is None or step.primitive in unfused or step.primitive.multiple_results:
        return False
    keeps_shape = step.outs[0].aval.shape in [value.aval.shape for value in step.ins]
    return keeps_shape and not step.primitive.name.startswith("jaxreg_")


def _chains(placed: dict[Value, _Placed]) -> Iterator[set[Value]]:
    """The sets of placed values that hand their results to each other inside a loop."""
    neighbours: dict[Value, list[Value]] = {value: [] for value in placed}
    for value, place in placed.items():
        for operand in place.operands:
            if _is_inline(operand, place, placed):
                neighbours[operand.source].append(value)
                neighbours[value].append(operand.source)
    while neighbours:
        chain, waiting = set(), [next(iter(neighbours))]
        while waiting:
            value = waiting.pop()
            chain.add(value)
            waiting += neighbours.pop(value, [])
        yield chain


def _worthwhile(
    placed: dict[Value, _Placed], stored: set[Value], unknown: set[Value]
) -> dict[Value, _Placed]:
    """The chains on which a loop beats XLA, whose compiled code wins where no sum is in its way.

    The sum of a result that is `stored` anyway, as for a bias's gradient, is in nobody's way. But
    where a chain has two such results, XLA recomputes an activation long before its gradient, and
    holds it meanwhile. A chain next to an `unknown` step is left whole, and not cut in three.
    """
    sums = (place for place in placed.values() if place.kind == Kind.COLUMN_SUM)
    summed = {place.operands[0].source for place in sums}
    kept: set[Value] = set()
    for chain in _chains(placed):
        sources = {operand.source for value in chain for operand in placed[value].operands}
        has_row_sum = any(placed[value].kind == Kind.PER_ROW for value in chain)
        has_column_sum = not summed.isdisjoint(sources - (chain & stored))
        pays = has_row_sum or has_column_sum or len(chain & stored) > 1
        if pays and unknown.isdisjoint(chain | sources):
            kept |= chain
    return {value: place for value, place in placed.items() if value in kept}


def _is_inline(operand: _View, reader: _Placed, placed: dict[Value, _Placed]) -> bool:
    """Whether the reader's loop can compute that operand for the rows at hand."""
    maker = placed.get(operand.source)
    if maker is None or maker.space != reader.space or maker.kind == Kind.COLUMN_SUM:
        return False
    return operand.axes == tuple(range(len(operand.axes)))


class _Schedule:
    """Binds the steps and loops that the outputs need. `arrays` has what is computed so far."""

    def __init__(
        self,
        steps: Sequence[Step],
        placed: dict[Value, _Placed],
        outputs: list[Value],
        arrays: dict[Value, Any],
    ) -> None:
        self.placed, self.outputs, self.arrays = placed, outputs, arrays
        # For each value that is needed, the most steps between it and an output.
        self.height = dict.fromkeys(outputs, 0)
        self.others: list[Step] = []
        stored = set(outputs)
        for step in reversed(steps):
            heights = [self.height[value] for value in step.outs if value in self.height]
            if not heights:
                continue
            if place := placed.get(step.outs[0]):
                sources = [operand.source for operand in place.operands]
                stored.update(x.source for x in place.operands if not _is_inline(x, place, placed))
            else:
                sources = step.ins
                stored.update(sources)
                self.others.insert(0, step)
            for source in sources:
                self.height[source] = max(self.height.get(source, 0), max(heights) + 1)
        arrays.update((value, value.constant) for value in stored if value.constant is not None)

        # The arrays that a loop reads to compute each placed value.
        self.reads: dict[Value, set[Value]] = {}
        for value, place in placed.items():
            self.reads[value] = set()
            for operand in place.operands:
                is_inline = _is_inline(operand, place, placed)
                self.reads[value] |= self.reads[operand.source] if is_inline else {operand.source}
        self.wanted = [value for value in placed if value in stored]

    def run(self) -> list[jax.Array]:
        self._run_others()
        while self.wanted:
            group = self._next_group()
            self._run_loop(group)
            self.wanted = [value for value in self.wanted if value not in group]
            self._run_others()
        return [self.arrays[value] for value in self.outputs]

    def _run_others(self) -> None:
        waiting = []
        for step in self.others:
            if all(value in self.arrays for value in step.ins):
                results = step(*(self.arrays[value] for value in step.ins))
                self.arrays.update(zip(step.outs, results, strict=True))
            else:
                waiting.append(step)
        self.others = waiting

    def _next_group(self) -> list[Value]:
        ready = [value for value in self.wanted if self.reads[value] <= self.arrays.keys()]
        first = max(ready, key=self.height.__getitem__)
        ready = [value for value in ready if self.placed[value].space == self.placed[first].space]
        group = [first]
        for member in group:  # It grows as it is read.
            large = set(filter(_is_large, self.reads[member]))
            group += [value for value in ready if value not in group and large & self.reads[value]]
        return [value for value in ready if value in group]

    def _run_loop(self, group: Sequence[Value]) -> None:
        shape, split = self.placed[group[0]].space
        own = Loop(math.prod(shape[:split]), math.prod(shape[split:]))

        @functools.cache
        def loaded(source: Value, axes: Shape) -> Slot:
            if not axes:
                kind, first, last = Kind.SCALAR, 0, 0
            elif axes[-1] < split:
                kind, first, last = Kind.PER_ROW, 0, split
            elif axes[0] >= split:
                kind, first, last = Kind.PER_COLUMN, split, len(shape)
            else:
                kind, first, last = Kind.FULL, 0, len(shape)
            array = jnp.asarray(self.arrays[source])
            if len(axes) < last - first:
                places = [axis - first for axis in axes]
                array = lax.broadcast_in_dim(array.squeeze(), shape[first:last], places)
            return own.operand(kind, array)

        # The steps that the group needs, found backwards and then emitted forwards.
        needed = set(group)
        for value in reversed(self.placed):
            if value in needed:
                sources = (operand.source for operand in self.placed[value].operands)
                needed.update(source for source in sources if source not in self.arrays)
        slots: dict[Value, Slot] = {}
        for value, (step, _, kind, views) in self.placed.items():
            if value not in needed:
                continue
            operands = [slots.get(source) or loaded(source, axes) for source, _, axes in views]
            if kind == Kind.COLUMN_SUM:
                slots[value] = own.column_sum(*operands)
            elif step.primitive in _REDUCTIONS:
                slots[value] = own.along_rows(_REDUCTIONS[step.eqn.primitive], *operands)
            else:
                slots[value] = own.apply(step, operands, kind)
        results = own.run({slots[value]: value.aval.shape for value in group})
        for value, result in zip(group, results, strict=True):
            self.arrays[value] = result.astype(value.aval.dtype)
