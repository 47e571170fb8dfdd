"""The line of passes, from a model's code to the plan by which it runs behind gates.

`tracing` makes a graph of the model. `sums` finds the residuals in it, with the help of `paths`,
`enclosure`, `gradients`, `readers`, `memories` and `carries`, and `reasons` says why it passes
others over, such as sums of `stacks`. By their `weights`, `scans` sets aside the residuals that are
steps in time, `repeats` marks those that may be steps, and `conditioning` those that may be none.
`tallies` leaves out mere totals. `crossings` chooses between sums that overlap, and `levels` among
those that enclose one another, by their `shortcuts` and `shares`. `masks` finds those that the
model `drops` by `choices` of its own, with their `spreads`. That makes a `Model`.

Once the caller has chosen and grouped the sums, `owners` says what each gate skips, `leaves` what
it leaves of the state, and `depth` which scans can leave out whole steps. That makes a `Division`.
For gates on rows, `batch` finds the examples, or `devices` does if each has one. `resizing` or
`retracing` runs a branch on fewer of them, unless it needs the `whole_batch` or reads rows by their
`places`. `stray_rows` finds the state that such gates could not follow. `rewrite` runs it all.
"""

import collections
import enum
import functools
import traceback
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from jaxreg._core.key_order import KeyOrder
from jaxreg._core.types import BranchState, Stream
from jaxreg._depth.model import retracing, whole_batch
from jaxreg._depth.model.batch import WHOLE, Batch, Layout, follow_batch
from jaxreg._depth.model.conditioning import conditioned_sums
from jaxreg._depth.model.crossings import uncrossed
from jaxreg._depth.model.depth import KeptSteps, Obstacle, kept_steps
from jaxreg._depth.model.graph import Node, Value, own_line
from jaxreg._depth.model.levels import one_level
from jaxreg._depth.model.masks import own_masks
from jaxreg._depth.model.owners import Plan, Unit, divide
from jaxreg._depth.model.paths import root, sums_with
from jaxreg._depth.model.pieces import Piece
from jaxreg._depth.model.repeats import may_be_over_time, repeated_sums
from jaxreg._depth.model.resizing import Proof
from jaxreg._depth.model.retracing import Code, Twin
from jaxreg._depth.model.scans import scans_over_time
from jaxreg._depth.model.stray_rows import stray_state
from jaxreg._depth.model.sums import Sum, find_sums
from jaxreg._depth.model.tallies import without_tallies
from jaxreg._depth.model.tracing import Call, Leaf, Trace
from jaxreg._jax import jaxpr as ops
from jaxreg._jax.marks import read_marks

UNCHOSEN = -1  # Among the gates of merged state.
_NOT_BY_ROWS = (
    "it mixes the examples, and reads or writes an array whose size follows the batch but whose "
    "rows are not provably the examples"
)


class Model:
    """`call(x, state) -> (y, state)`, traced and searched.

    Attributes:
      residuals: Each run of a sum that can be gated, in order, with its step in each scan.
      repeated: The sums that apply the same weights again to their own result.
      conditioned: The sums whose shortcut may be a conditioning vector.
      crossed: The sums that cross another, where either may be the residual.
    """

    def __init__(self, call: Call, x: Stream, state: BranchState) -> None:
        self.x, self.state, order = x, state, KeyOrder((x, state))
        self.call: Call = lambda x, state: call(*order.restore((x, state)))
        self.trace = Trace.of(self.call, x, state)
        sums = find_sums(self.trace, scans_over_time(self.trace))
        candidates, self.crossed = uncrossed(self.trace, without_tallies(self.trace, sums))
        self.repeated = repeated_sums(self.trace, candidates)
        self.conditioned = conditioned_sums(self.trace, candidates)
        self.sums = one_level(self.trace, candidates, self.repeated | self.conditioned)
        self.residuals = list(self.sums.in_order(self.trace.graph))

    @functools.cached_property
    def batch(self) -> Batch | None:
        """None if the leaves of `x` share no first axis."""
        program = self.trace.program
        lengths = {program.shape(value)[:1] for value in self.trace.x}
        if len(lengths) != 1 or () in lengths:
            return None
        return follow_batch(program, lengths.pop()[0], [Layout(0, 1)] * len(self.trace.x))

    @functools.cached_property
    def is_ambiguous(self) -> bool:
        """Whether some residuals repeat their weights and others do not, or some may be time."""
        sums = {found for found, _ in self.residuals}
        repeated = sums & self.repeated
        return bool(repeated) and (
            repeated != sums or not repeated.isdisjoint(may_be_over_time(self.trace, self.sums))
        )

    def problem(self, found: Sum) -> str:
        """Why the sum cannot be gated, or an empty string."""
        if read_marks(found.line.path):
            return "it is behind a gate of jaxreg's already. Use only one of the two"
        equations = found.line.eqn, *found.line.place.calls
        if ops.is_differentiated(found.line.path) or any(map(ops.is_from_jet, equations)):
            return (
                "fn takes a derivative through it, which its gate would not reach. Call "
                "gate_residuals inside the function that is differentiated"
            )
        if found in self._masks:
            return (
                f"its branch already has a random mask for each example, at "
                f"{self._masks[found].source}. Set the model's own stochastic depth rate to 0"
            )
        if write := self._write_to_ref(found):
            return (
                f"its branch writes to an outer Ref at {write.source}, which a gate cannot undo. "
                "Pass a plain array in state=, and return its new value"
            )
        if self._is_added_twice(found):
            return (
                "its branch is added to the same shortcut twice, and a gate would reach only one "
                "of the sums. Compute that sum once, and use it in both places"
            )
        return ""

    def _write_to_ref(self, found: Sum) -> Node | None:
        """A write of what the branch computes, to a Ref that outlives the call."""
        program = self.trace.program
        if not self._outer_refs:
            return None
        stop = self._outer_refs | {own.total for own, _ in self.residuals}
        worked = (value for node in filter(program.does_work, found.path) for value in node.outs)
        users = (program.users[value] for value in program.downstream(worked, stop) - stop)
        nodes = (node for own in users for node in own if not self._outer_refs.isdisjoint(node.ins))
        return next((node for node in nodes if node.name != ops.READ_REF and not node.bodies), None)

    @functools.cached_property
    def _outer_refs(self) -> set[Value]:
        program = self.trace.program
        refs = program.downstream(filter(program.is_ref, (*program.known, *program.graph.inputs)))
        return {value for value in refs if program.is_ref(value) and value not in program.maker}

    def _is_added_twice(self, found: Sum) -> bool:
        """As `a` is in `h + a + f(h + a)`, whichever of the sums have gates."""
        branch = root(self.trace, found.branch)
        with_branch = sums_with(self.trace, branch, [found.total, found.origin])
        # The origin may be a term of the branch itself, as in `pool(h) - h`.
        with_origin = sums_with(self.trace, found.origin, [found.total, branch])
        return not with_branch.isdisjoint(with_origin)

    @functools.cached_property
    def _masks(self) -> Mapping[Sum, Node]:
        return own_masks(self.trace, self.sums, self._batch_axis)

    def _batch_axis(self, value: Value) -> int | None:
        layout = self.batch.layout(value) if self.batch else WHOLE
        return max(layout.axis, 0) if layout else None


class Rows(enum.StrEnum):
    """What a branch does when it is given fewer rows."""

    APART = "apart"
    MIXED = "mixed"
    MASKED = "masked"
    UNKNOWN = "unknown"


class Merged(NamedTuple):
    """A piece of the state that moves only if several `gates` are all kept."""

    piece: Piece
    leaf: Leaf
    gates: set[int]
    trace: Trace

    @property
    def maker(self) -> Node:
        return self.trace.program.maker[self.piece.value]

    @property
    def is_record(self) -> bool:
        """Whether it only overwrites its old entries, as a loss does."""
        if self.piece.brings and self.maker.name in ops.OVERWRITES:
            return self.leaf.old not in self.trace.program.upstream(
                self.piece.brings, self.trace.main
            )
        return not self.trace.reads_old(self.leaf)

    def __str__(self) -> str:
        return (
            f"The {self.leaf} merges the branches of several gates. What is merged moves only if "
            "all of them are kept."
        )

    def error(self, effect: str) -> ValueError:
        return ValueError(
            f"{self} {effect} It is made at {self.maker.source}. Keep an entry for each branch in "
            "the state, and merge the entries after the call. Or return the value with the result, "
            "or give its branches one gate with group=."
        )


class Division:
    """A model, divided for some gates.

    Args:
      model: The model.
      groups: For each of its residuals, the number of its gate, or None to leave it as it is.

    Attributes:
      gates: The same, for each of `plan.gates`. A scan is gated in all its steps or in none.
    """

    def __init__(self, model: Model, groups: Sequence[int | None]) -> None:
        self.model, self.trace, self.groups = model, model.trace, groups
        runs = collections.defaultdict(list)
        for (found, _), group in zip(model.residuals, groups, strict=True):
            runs[found].append(group)
        self._runs = {found: tuple(own) for found, own in runs.items() if set(own) != {None}}
        self.plan = divide(self.trace, model.sums, self._runs)
        pairs = zip(model.residuals, groups, strict=True)
        self.gates = [group for (found, _), group in pairs if found in self._runs]
        self._models: dict[int, Model | str] = {}
        self._smaller: dict[int, tuple[Division, Mapping[Value, Hashable]] | str] = {}
        self._codes: dict[Unit, Code | str] = {}
        self._twins: dict[tuple[Unit, int], Twin | str] = {}

    def kept_steps(self, scan: Node, plan: Plan) -> KeptSteps | Obstacle:
        """Whether the scan, whose body has that plan, can run over its kept steps alone."""
        runs = {self._runs[found] for found in plan.gates}
        groups = [group for group in min(runs, key=len) if group is not None]
        # A group that reaches beyond its step could not be drawn with this scan's depth.
        members = collections.Counter(self.gates)
        is_one_group = len(runs) == 1 and all(members[own] == len(plan.gates) for own in groups)
        return kept_steps(self.trace, scan, plan, is_one_group)

    @functools.cached_property
    def merged(self) -> list[Merged]:
        """A residual that was not chosen counts as one more gate, which is always kept."""
        if not self.trace.leaves:
            return []
        if None in self.groups:
            all_gated = Division(
                self.model, [UNCHOSEN if own is None else own for own in self.groups]
            )
            return all_gated.merged
        leaves = self.plan.leaves
        return [
            Merged(piece, leaves.leaf_of[piece.value], gates, self.trace)
            for piece, gates in _behind_several(self.plan, self.gates)
            if piece.value in leaves.leaf_of
        ]

    @functools.cached_property
    def batch(self) -> Batch:
        assert self.model.batch is not None
        return self.model.batch

    @functools.cached_property
    def proof(self) -> Proof:
        return Proof(self.batch)

    def has_rows(self, unit: Unit, axes: Collection[str] = ()) -> bool:
        """Whether the rows of its sums are provably the examples. Devices on `axes` have others."""
        return self.model.batch is not None and all(
            self.batch.layout(found.shortcut)
            and retracing.total_layout(self.batch, found)
            and not self._is_foreign(found.shortcut, axes)
            for found in unit.sums
        )

    def stray_state(self, unit: Unit, axes: Collection[str] = ()) -> Node | None:
        """Where it makes state in which the entries of a dropped example could not be told."""
        for value, piece in self.plan.leaves.pieces.gated.items():
            if self._is_foreign(value, axes) and not piece.sums.isdisjoint(unit.sums):
                return self.trace.program.maker[value]
        return stray_state(self.trace, self.batch, self.plan, unit, self._on_more_rows)

    def _is_foreign(self, value: Value, axes: Collection[str]) -> bool:
        return self.batch.rows == 1 and not self.batch.devices.foreign_over(value).isdisjoint(axes)

    def _on_more_rows(self) -> Trace | None:
        model = self._model_on(2 * self.batch.rows)
        return None if isinstance(model, str) else model.trace

    def rows(self, unit: Unit) -> tuple[Rows, str]:
        """Its class and the reason for it, as far as they can be told without a number of rows."""
        if not self.has_rows(unit):
            return Rows.UNKNOWN, "the rows of the sum are not provably the examples"
        if node := self.stray_state(unit):
            return Rows.UNKNOWN, f"the state from {node.source} has no provable batch axis"
        if self.proof.is_apart(unit.nodes):
            return Rows.APART, ""
        twin = self.twin(unit, 2 * self.batch.rows)
        return (Rows.MASKED, twin) if isinstance(twin, str) else (Rows.MIXED, "")

    def twin(self, unit: Unit, rows: int) -> Twin | str:
        """The model's own code for a unit that mixes, on that many rows. Or why there is none."""
        if (unit, rows) not in self._twins:
            self._twins[unit, rows] = self._twin(unit, rows)
        return self._twins[unit, rows]

    def _code(self, unit: Unit) -> Code | str:
        """Its code, or why no number of rows can have a twin. That needs no second trace."""
        if unit not in self._codes:
            unproved = set(self.proof.unproved(unit.nodes))
            code = Code.of(self.trace, self.batch, self.plan, unit, unproved)
            self._codes[unit] = whole_batch.handed_indices(code) or code
        return self._codes[unit]

    def _twin(self, unit: Unit, rows: int) -> Twin | str:
        if isinstance(code := self._code(unit), str):
            return code
        if rows not in self._smaller:
            self._smaller[rows] = self._traced_on(rows)
        if isinstance(smaller := self._smaller[rows], str):
            return smaller
        other, labels = smaller
        own = other.plan.all_units()[self.plan.all_units().index(unit)]
        other_code = Code.of(other.trace, other.batch, other.plan, own)
        twin = retracing.match(code, other_code, self._by_label, labels)
        return (whole_batch.dependence(code, twin) or twin) if twin else _NOT_BY_ROWS

    @functools.cached_property
    def _by_label(self) -> dict[Hashable, Value]:
        return {label: value for value, label in retracing.labels(self.trace, self.plan).items()}

    def _inputs_for(self, rows: int) -> tuple[Stream, BranchState]:
        """The types of `x` and the state for a batch of that size. A cache shrinks with it."""
        program, types = self.trace.program, []
        for value in self.trace.graph.inputs:
            own, layout = (
                program.types[value],
                retracing.input_layout(self.trace, self.batch, value),
            )
            if layout and layout.axis < own.ndim:
                own = own.update(shape=layout.shrunk(own.shape, self.batch.rows, rows))
            types.append(own)
        return jax.tree.unflatten(jax.tree.structure((self.model.x, self.model.state)), types)

    def _model_on(self, rows: int) -> Model | str:
        """The model on a batch of that size, or the line at which it fails."""
        if rows not in self._models:
            inputs = self._inputs_for(rows)
            try:
                self._models[rows] = Model(self.model.call, *inputs)
            except Exception as error:  # Whatever the model raises, masking still works.
                frames = traceback.extract_tb(error.__traceback__)[::-1]
                lines = ((frame.filename, frame.lineno, frame.name) for frame in frames)
                self._models[rows] = own_line(lines)
        return self._models[rows]

    def _traced_on(self, rows: int) -> "tuple[Division, Mapping[Value, Hashable]] | str":
        model, other = self.model, self._model_on(rows)
        if isinstance(other, str):
            return (
                f"it mixes the examples, and the model fails on a batch of another size, at "
                f"{other}. Put everything that has a batch axis in x, as plain arrays, and let fn "
                "read the batch size from them. With named axes, as in Haliax, name them inside fn"
            )
        if [steps for _, steps in other.residuals] == [steps for _, steps in model.residuals]:
            try:
                division = Division(other, self.groups)
            except ValueError:  # A leaf shrank with the batch, and its old value did not.
                return _NOT_BY_ROWS
            if len(division.plan.all_units()) == len(self.plan.all_units()):
                return division, retracing.labels(division.trace, division.plan)
        return "it mixes the examples, and the model has other residuals on a batch of another size"


def _behind_several(plan: Plan, groups: Sequence[int | None]) -> Iterator[tuple[Piece, set[int]]]:
    for piece in plan.holds.values():
        pairs = zip(plan.gates, groups, strict=True)
        gates = {group for found, group in pairs if found in piece.sums and group is not None}
        if len(gates) > 1:
            yield piece, gates
    for scan, inner in plan.inner.items():
        for step in plan.by_step(scan, groups):
            yield from _behind_several(inner, step)
