"""A user's model, traced and searched for residuals, and the table of what was found."""

import collections
import dataclasses
import functools
import os
import traceback
from collections.abc import Callable, Sequence
from typing import overload

import jax

from jaxreg._core.types import BranchState, Fn, PyTree, Stream, WithState
from jaxreg._depth.gate.arms import pair
from jaxreg._depth.gate.state import by_path, same_structure
from jaxreg._depth.gate.streams import fresh
from jaxreg._depth.model import resizing
from jaxreg._depth.model.finder import Plan
from jaxreg._depth.model.graph import Graph, own_line
from jaxreg._flax.closures import refuse_captured_state

Call = Callable[[Stream, BranchState], WithState]  # call(x, state) -> (y, state)

_CAPTURED = (
    "fn changes a Flax module that it closes over (batch statistics, RNG counters, sown values or "
    "new parameters), which a gate cannot undo. Pass the module to gate_residuals(key, fn, module, "
    "x, ...) of jaxreg.nnx or jaxreg.linen, and use only the module that fn receives. For "
    "find_residuals on an NNX module, pass lambda x: nnx.clone(module)(x)."
)


def find_residuals(
    fn: Fn, x: Stream, *args: object, state: BranchState = None
) -> Sequence["FoundResidual"]:
    """Finds the sums `h + branch(h)` that `jaxreg.gate_residuals` would gate. Nothing is run.

    Args:
      fn: The model, `fn(x, *args) -> y`. For an NNX module that changes its own variables, pass
        `lambda x: nnx.clone(module)(x)`.
      x: An array, or a pytree of arrays. A `jax.ShapeDtypeStruct` will do for each.
      *args: Further arguments for `fn`.
      state: As in `jaxreg.gate_residuals`.

    Returns:
      A `FoundResidual` for each gate, in the order of execution. Printed, the sequence is a table,
      followed by the sums that were passed over and the reason for each.

    Example:
      >>> import jax.numpy as jnp, jaxreg.analysis
      >>> w = jnp.eye(3)
      >>> len(jaxreg.analysis.find_residuals(lambda x: x + x @ w + jnp.tanh(x @ w), w))
      2
    """
    return Residuals(Model(with_state(fn, args, state), x, state).plan)


@dataclasses.dataclass(frozen=True)
class FoundResidual:
    """One gate of `jaxreg.gate_residuals`, as `find_residuals` lists it and `where` receives it.

    Attributes:
      index: Its place in the order of execution, from 0.
      source: The file, line and function of the sum.
      path: The named scopes around the sum, such as the path of a Linen or Haiku module.
      steps: Its step in each scan around it, outermost first.
      shape: The shape of the sum.
      share: The branch's part of the model's matmul, convolution and pooling work.
      problem: Why it cannot be gated, or an empty string.

    Example:
      >>> import jax.numpy as jnp, jaxreg.analysis
      >>> (found,) = jaxreg.analysis.find_residuals(lambda x: x + x @ jnp.eye(3), jnp.ones((2, 3)))
      >>> found.index, found.shape, found.share
      (0, (2, 3), 1.0)
    """

    index: int
    source: str
    path: str
    steps: tuple[int, ...]
    shape: tuple[int, ...]
    share: float
    problem: str


class Residuals(Sequence[FoundResidual]):
    """Prints as a table. `passed_over` counts the other sums, by their line and the reason."""

    def __init__(self, plan: Plan) -> None:
        gates, total = list(plan), plan.work
        # A scan repeats its branches, and reading a traceback is slow.
        described = {
            branch: {"source": branch.sum.source, "path": branch.sum.path}
            for branch in {branch for branch, _ in gates}
        }
        self._entries = [
            FoundResidual(
                index=index,
                **described[branch],
                steps=steps,
                shape=branch.shape,
                share=branch.work / total,
                problem=branch.problem,
            )
            for index, (branch, steps) in enumerate(gates)
        ]
        self.passed_over = collections.Counter((n.source, why) for n, why in plan.passed_over)

    @overload
    def __getitem__(self, index: int) -> FoundResidual: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[FoundResidual]: ...
    def __getitem__(self, index: int | slice) -> FoundResidual | Sequence[FoundResidual]:
        return self._entries[index]

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        share = sum(entry.share for entry in self)
        lines = [f"Residuals found: {len(self)}, with {share:.1%} of the work."]
        rows = [("gate", "work", "shape", "sum", "module")] * bool(self)
        for entry in self:
            place = entry.path + "".join(f" (step {step})" for step in entry.steps)
            shape = "x".join(map(str, entry.shape))
            rows.append(
                (str(entry.index), f"{entry.share:.1%}", shape, _short(entry.source), place)
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        for problem in dict.fromkeys(entry.problem for entry in self if entry.problem):
            refused = [entry.index for entry in self if entry.problem == problem]
            lines.append(f"Refused, gates {refused}: {problem}.")
        lines += ["Passed over:"] * bool(self.passed_over)
        for (source, reason), count in self.passed_over.items():
            lines.append(f"- {count} at {_short(source)}: {reason}")
        return "\n".join(lines)


def _short(source: str) -> str:
    return os.sep.join(source.split(os.sep)[-2:])


class Model:
    """`call(x, state) -> (y, state)`, traced. The new state may have leaves that the old lacks."""

    def __init__(self, call: Call, x: Stream, state: BranchState) -> None:
        self._call, self._x, self._state = call, x, state
        self.graph, (y, after) = self._trace(x)
        self.tree = jax.tree.structure((y, after))
        count, results = len(jax.tree.leaves(x)), len(jax.tree.leaves(y))
        old = dict(zip(by_path(state), self.graph.inputs[count:], strict=True))
        leaves = {i: old.get(path) for i, path in enumerate(by_path(after), results)}
        self.plan = Plan(self.graph, self.graph.inputs[:count], range(results), leaves)
        self.at = functools.cache(self._at)

    def _trace(self, x: Stream) -> tuple[Graph, PyTree]:
        # A fresh function defeats JAX's trace cache, which cannot see that a closure has changed.
        trace = jax.make_jaxpr(lambda x, state: self._call(x, state), return_shape=True)
        with refuse_captured_state(_CAPTURED):
            jaxpr, shapes = trace(x, self._state)
        return Graph(jaxpr), shapes

    def _at(self, rows: int) -> Graph:
        """The same program for a batch of that size."""
        types = jax.tree.map(jax.typeof, self._x)
        advice = (
            "Row and subset gates trace the model at other batch sizes, to learn where the batch "
            "is. Put everything that has a batch axis in x, read the batch size from x, or use "
            "mode='batch'."
        )
        try:
            graph, _ = self._trace(
                jax.tree.map(lambda t: t.update(shape=(rows, *t.shape[1:])), types)
            )
        except (TypeError, ValueError, AssertionError, IndexError) as error:
            frames = traceback.extract_tb(error.__traceback__)[::-1]
            place = own_line((frame.filename, frame.lineno, frame.name) for frame in frames)
            raise ValueError(f"The model fails on {rows} rows, at {place}. {advice}") from error
        if node := resizing.difference(self.graph, graph):
            raise ValueError(
                f"On {rows} rows the model differs in more than sizes, at {node.source}. {advice}"
            )
        return graph


def with_state(fn: Fn, args: Sequence[object], state: BranchState) -> Call:
    """`fn` as `call(x, state) -> (y, state)`, whether it has state or not."""
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}, but must be a function of x.")
    if state is None:
        return lambda x, state: (fn(x, *args), None)

    def call(x: Stream, state: BranchState) -> WithState:
        y, new = pair(fn(x, *args, state=fresh(state)), "With state=, fn", "(y, state)")
        return y, same_structure(new, state, "fn")

    return call
