"""The table of a model's residuals, and the choice and grouping that the caller makes from it."""

import collections
import dataclasses
import functools
import inspect
import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, overload

import jax

from jaxreg._core import checks
from jaxreg._core.types import BranchState, Fn, Stream
from jaxreg._depth.model.depth import Obstacle
from jaxreg._depth.model.graph import Value, with_bodies
from jaxreg._depth.model.model import Division, Model
from jaxreg._depth.model.owners import Plan, Unit
from jaxreg._depth.model.reasons import NO_WORK, SHARED_WORK, UNWEIGHED
from jaxreg._depth.model.scans import made_from
from jaxreg._depth.model.shared_writes import written_when_dropped
from jaxreg._depth.model.sums import Sum
from jaxreg._depth.model.tracing import with_state
from jaxreg._depth.model.weights import identity, weights_of
from jaxreg._jax import jaxpr as ops

Where = Callable[["FoundResidual"], bool] | None
Group = int | Callable[["FoundResidual"], Hashable] | None

_REPEATED = (
    "apply the same weights again to their own result, or have none of their own. They may be "
    "tied layers, or the steps of a recurrence or a solver, which must not be dropped. Pass "
    "where=lambda found: True for layers, or where=lambda found: not found.repeats for steps"
)
_NOT_FROM_X = "though its shortcut does not yet depend on x. To always run it, use where="
_ONLY_ADDED = (
    "has the form c + f(g(x) + c). That may be a residual on c, or two layers of a plain network "
    "that each add a conditioning vector c. Pass where=lambda found: True for a residual, or a "
    "where= that leaves it out"
)
_CROSSED = (
    "is the inner one of h + f(h + c), where h is computed from c. The residual may be either sum: "
    "the outer one if c is a position, and the inner one if the outer is a total of skips. Pass "
    "where= to say which to gate"
)


def find_residuals(
    fn: Fn,
    x: Stream,
    *args: object,
    state: BranchState = None,
    where: Where = None,
    group: Group = None,
) -> Sequence["FoundResidual"]:
    """Finds the sums `h + branch(h)` that `jaxreg.gate_residuals` would gate. Nothing is run.

    Args:
      fn: The model, `fn(x, *args) -> y`. For a Flax module that changes its own variables, use
        `jaxreg.nnx.find_residuals` or `jaxreg.linen.find_residuals`.
      x: An array, or a pytree of arrays. A `jax.ShapeDtypeStruct` will do for each.
      *args: Further arguments for `fn`.
      state: As in `jaxreg.gate_residuals`. Pass it here too, since it changes what can be skipped.
      where: As in `jaxreg.gate_residuals`. Only the chosen sums are listed.
      group: As in `jaxreg.gate_residuals`. Each entry then has the number of its group as `gate`.

    Returns:
      A `FoundResidual` for each sum, in the order of execution. Printed, the sequence is a table.
      Below it stand whether each scan can run at fixed depth, and the sums that were passed over,
      with the reason for each.

    Example:
      >>> import jax.numpy as jnp, jaxreg.analysis
      >>> w = jnp.eye(3)
      >>> len(jaxreg.analysis.find_residuals(lambda x: x + x @ w + jnp.tanh(x @ w), w))
      2
    """
    check_choice(where, group)
    table = Table(Model(with_state(fn, args, state), x, state), holders=[fn, *args])
    return table.chosen(where, group)


@dataclasses.dataclass(frozen=True)
class FoundResidual:
    """One residual sum, as `find_residuals` lists it and as `where` and `group` receive it.

    Attributes:
      index: Its place among all the model's residuals, in the order of execution, from 0.
      source: The file, line and function of the sum.
      path: The named scopes around the sum, such as the path of a Linen or Haiku module. If there
        are none, as in NNX, it is `weights`.
      steps: Its step in each scan around it, outermost first.
      shape: The shape of the sum.
      share: The part of the model's matmul, convolution and pooling work that its gate can skip.
      problem: Why it cannot be gated, or an empty string.
      gate: The number of its gate, which is its place in `rate` and `gates`.
      weights: The path that the weights of its branch share, in the module or pytree that holds
        them, such as `"layers/3/mlp"`.
      repeats: Whether it applies the same weights again to its own result, or iterates with none.

    Example:
      >>> import jax.numpy as jnp, jaxreg.analysis
      >>> (found,) = jaxreg.analysis.find_residuals(lambda x: x + x @ jnp.eye(3), jnp.ones((2, 3)))
      >>> found.index, found.shape, found.share, found.rows
      (0, (2, 3), 1.0, 'apart')
    """

    index: int
    source: str
    path: str
    steps: tuple[int, ...]
    shape: tuple[int, ...]
    share: float
    problem: str
    gate: int
    weights: str
    repeats: bool
    _rows: Callable[[], tuple[str, str]] = dataclasses.field(repr=False, compare=False)

    @property
    def rows(self) -> str:
        """What the branch does with fewer rows: `"apart"`, `"mixed"`, `"masked"` or `"unknown"`."""
        return str(self._rows()[0])


def check_choice(where: Where, group: Group) -> None:
    if not (where is None or callable(where)):
        raise TypeError(
            f"where={where!r} is not a function. Pass one that takes an entry of "
            "find_residuals, as in lambda found: found.index >= 4."
        )
    if not (group is None or callable(group)):
        checks.count("group", group)


class Table:
    """Describes a model's residuals. `holders` are what may hold its weights, under their names."""

    def __init__(self, model: Model, holders: Sequence[object] = ()) -> None:
        self.model, self._holders = model, holders

    @functools.cached_property
    def all(self) -> "Residuals":
        """Each residual, with a gate of its own."""
        return Residuals(self, Division(self.model, range(len(self.model.residuals))))

    def chosen(self, where: Where, group: Group) -> "Residuals":
        return Residuals(self, Division(self.model, self.groups(where, group)))

    def groups(self, where: Where, group: Group) -> list[int | None]:
        """For each residual, the number of its gate, or None if it is not chosen."""
        everything = range(len(self.model.residuals))
        chosen = [i for i in everything if where is None or where(self.all[i])]
        size = 1 if group is None else group
        if callable(size):
            labels = [size(self.all[i]) for i in chosen]
        elif len(chosen) % size:
            raise ValueError(
                f"group={size} does not divide the {len(chosen)} chosen residuals. Leave some out "
                f"with where=, or pass a function as group.\n{self.all}"
            )
        else:
            labels = [place // size for place in range(len(chosen))]
        runs = (run for _, run in itertools.groupby(labels))
        numbers = [number for number, run in enumerate(runs) for _ in run]
        return list(map(dict(zip(chosen, numbers, strict=True)).get, everything))

    def checked_division(self, where: Where, group: Group) -> Division:
        """The model divided for that choice, unless some of it cannot be gated."""
        model = self.model
        if not model.residuals:
            raise ValueError(
                "fn has no residual sum h + branch(h), with a matmul, convolution or pooling in "
                f"the branch. Gate its blocks by hand, with residual or layer_drop.\n{self.all}"
            )
        if where is None and model.is_ambiguous:
            first = next(found for found, _ in model.residuals if found in model.repeated)
            raise ValueError(f"The sums at {first.line.source} {_REPEATED}.\n{self.all}")
        for found, _ in model.residuals if where is None else ():
            if doubt := _doubt(model, found):
                raise ValueError(f"The sum at {found.line.source} {doubt}.\n{self.all}")
        groups = self.groups(where, group)
        if set(groups) == {None}:
            raise ValueError(f"where chooses no residual. Choose one.\n{self.all}")
        for index, (found, _) in enumerate(model.residuals):
            if groups[index] is not None and (problem := model.problem(found)):
                raise ValueError(
                    f"Residual {index}, at {found.line.source}, cannot be gated: {problem}. "
                    "Or leave it out with where=."
                )
        return Division(model, groups)

    def weights(self, found: Sum) -> str:
        trace = self.model.trace
        arrays = trace.program.upstream(weights_of(trace, found.alone.intersection(found.path)))
        paths = [self._paths[value] for value in arrays if value in self._paths]
        shared = itertools.takewhile(lambda part: len(set(part)) == 1, zip(*paths, strict=False))
        return "/".join(part[0] for part in shared)

    @functools.cached_property
    def _paths(self) -> Mapping[Value, list[str]]:
        """Where each array of the state, of an argument or of the function's closure is kept."""
        trace, holders = self.model.trace, list(self._holders)
        for holder in self._holders:
            if isinstance(holder, functools.partial):
                holders += [holder.func, *holder.args, *holder.keywords.values()]
            elif inspect.ismethod(holder):
                holders.append(holder.__self__)
            elif inspect.isfunction(holder):
                holders += _closed_over(holder)
        named = (pair for holder in holders for pair in _leaves(holder))
        arrays = ((path, leaf) for path, leaf in named if path and hasattr(leaf, "dtype"))
        by_identity = {identity(leaf): path for path, leaf in arrays}
        known = {v: by_identity.get(identity(array)) for v, array in trace.program.known.items()}
        state = [path for path, _ in _leaves(self.model.state)]
        inputs = dict(zip(trace.graph.inputs[len(trace.x) :], state, strict=True))
        return {value: path for value, path in (known | inputs).items() if path}


def _doubt(model: Model, found: Sum) -> str:
    """Why the caller must say whether it is a residual. A sum that is refused anyway needs none."""
    is_crossed = found in model.crossed
    if not (is_crossed or found in model.conditioned) or model.problem(found):
        return ""
    return _CROSSED if is_crossed else _ONLY_ADDED


def _has_name(scopes: str) -> bool:
    """A transformation opens a scope too, such as `vmap()`, which tells no layers apart."""
    return bool(re.sub(r"\w+\(|[)/]", "", scopes))


def _closed_over(fn: Fn) -> list[object]:
    try:
        found = inspect.getclosurevars(fn)
    except ValueError:  # A variable that is not yet bound.
        return []
    return [*found.nonlocals.values(), *found.globals.values()]


def _leaves(tree: object) -> list[tuple[list[str], Any]]:
    """Each leaf with its path, without what NNX wraps around a variable."""
    try:
        leaves = jax.tree.leaves_with_path(tree)
    except (TypeError, ValueError):  # Such as a dict whose keys cannot be sorted.
        return []
    named = []
    for keys, leaf in leaves:
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        bare = path.removeprefix("module/").removesuffix("/value")
        named.append((bare.split("/") if bare else [], leaf))
    return named


class Residuals(Sequence[FoundResidual]):
    """The residuals that a division gates. It prints as a table."""

    def __init__(self, table: Table, division: Division) -> None:
        self._table, self._division = table, division
        model, program = table.model, table.model.trace.program
        total = program.flops(program.graph.nodes)
        described: dict[Sum, Callable[..., FoundResidual]] = {}  # A scan repeats its sums.
        for unit in division.plan.all_units():
            rows = functools.cache(functools.partial(division.rows, unit))
            for found, work in _work_of_each(division, unit).items():
                weights = table.weights(found)
                described[found] = functools.partial(
                    FoundResidual,
                    source=found.line.source,
                    path=found.line.path if _has_name(found.line.path) else weights,
                    shape=program.shape(found.total),
                    share=work / total if total else 0.0,
                    problem=model.problem(found),
                    weights=weights,
                    repeats=found in model.repeated,
                    _rows=rows,
                )
        self._entries = [
            described[found](index=index, steps=steps, gate=division.groups[index])
            for index, (found, steps) in enumerate(model.residuals)
            if division.groups[index] is not None
        ]

    @overload
    def __getitem__(self, index: int) -> FoundResidual: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[FoundResidual]: ...
    def __getitem__(self, index: int | slice) -> FoundResidual | Sequence[FoundResidual]:
        return self._entries[index]

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        fixed_depth = self._fixed_depth(self._division.plan)
        notes = [*self._refusals(), *self._state(), *fixed_depth, *self._ends(self._division.plan)]
        notes += [*self._one_row(), *self._passed_over()]
        return "\n".join([self._summary(), *self._rows(), *notes])

    def _summary(self) -> str:
        program, gates = self._table.model.trace.program, len({entry.gate for entry in self})
        grouped = f" in {gates} groups" * (gates < len(self))
        share = sum(entry.share for entry in self)
        summary = f"Residuals found: {len(self)}{grouped}, with {share:.1%} of the work"
        if uncounted := sorted(program.uncounted(program.graph.nodes)):
            return f"{summary} that can be counted. That of {', '.join(uncounted)} cannot."
        return f"{summary}."

    def _rows(self) -> list[str]:
        rows = [("gate", "work", "shape", "rows", "sum", "module")] * bool(self)
        for entry in self:
            place = entry.path + "".join(f" (step {step})" for step in entry.steps)
            shape, work = "x".join(map(str, entry.shape)), f"{entry.share:.1%}"
            rows.append((str(entry.gate), work, shape, entry.rows, _short(entry.source), place))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

    def _refusals(self) -> list[str]:
        model = self._table.model
        gates: dict[tuple[str, str], dict[int, None]] = collections.defaultdict(dict)
        for entry in self:
            kind, reason = entry._rows()
            if entry.problem:
                gates["Refused", entry.problem][entry.gate] = None
            if entry.repeats and model.is_ambiguous:
                gates["In doubt", f"they {_REPEATED}"][entry.gate] = None
            if doubt := _doubt(model, model.residuals[entry.index][0]):
                gates["In doubt", f"each {doubt}"][entry.gate] = None
            if reason:
                what = "Masked" if kind == "masked" else "Refused"
                gates[f"{what} in row and subset mode", reason][entry.gate] = None
        return [f"{what}, gates {list(own)}: {why}." for (what, why), own in gates.items()]

    def _one_row(self) -> list[str]:
        batch = self._table.model.batch
        is_single = bool(self) and batch is not None and batch.rows == 1
        return ["One example cannot show which branches mix the rows. Try two."] * is_single

    def _state(self) -> list[str]:
        division, plan = self._division, self._division.plan
        shared = written_when_dropped(
            division.trace, division.model.sums, plan.leaves, set(plan.gates)
        )
        note = "The {} holds a value that others need too, so a dropped branch still writes it."
        return [
            *dict.fromkeys(map(str, division.merged)),
            *(note.format(leaf) for leaf in shared),
        ]

    def _fixed_depth(self, plan: Plan) -> list[str]:
        lines = []
        for scan, inner in plan.inner.items():
            way = self._division.kept_steps(scan, inner)
            verdict = "can run at fixed depth."
            if isinstance(way, Obstacle):
                verdict = f"needs conditionals at fixed depth: {way.value}."
            lines += [f"The scan at {_short(scan.source)} {verdict}"] * bool(inner.units)
            lines += self._fixed_depth(inner)
        return lines

    def _ends(self, plan: Plan) -> Iterator[str]:
        """Every step of a scan has its gates, though the first or the last may be no residual."""
        trace = self._division.trace
        for scan, inner in plan.inner.items():
            (body,) = scan.bodies
            given = zip(body.inputs, scan.ins, strict=True)
            from_x = made_from(body, {own for own, first in given if first in trace.from_x})
            for found in (found for unit in inner.units for found in unit.sums):
                where = _short(found.line.source)
                if found.origin not in from_x:
                    yield f"In the first step, the sum at {where} has a gate, {_NOT_FROM_X}."
                if any(node.name == ops.SCAN for node in found.later):
                    yield f"The sum at {where} never adds the last step's branch. Its gate is idle."
            yield from self._ends(inner)

    def _passed_over(self) -> list[str]:
        # A sum with no work is worth a line only to someone who expected a gate and got none. That
        # is not so for part of an activation, or for part of a branch, such as a rotary embedding.
        model = self._table.model
        residuals = {found for found, _ in model.residuals}
        in_branches = {node for found in residuals for node in with_bodies(found.path)}
        listed = (
            (node, reason)
            for node, reason in model.sums.passed_over
            if not (reason == NO_WORK and residuals)
            and not (reason in (UNWEIGHED, SHARED_WORK) and node in in_branches)
        )
        counts = collections.Counter((node.source, reason) for node, reason in listed)
        lines = [f"- {n} at {_short(source)}: {reason}" for (source, reason), n in counts.items()]
        return ["Passed over:", *lines] if lines else []


def _work_of_each(division: Division, unit: Unit) -> dict[Sum, float]:
    """What the branches of a unit share counts for the last of them."""
    program, left = division.trace.program, set(unit.nodes)
    work = {}
    for found in unit.sums:
        own = left if found is unit.sums[-1] else left & found.alone
        work[found], left = program.flops(own), left - own
    return work


def _short(source: str) -> str:
    return os.sep.join(source.split(os.sep)[-2:])
