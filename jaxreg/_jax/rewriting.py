"""Rewriting the equations of a jaxpr, inside nested calls and control flow too."""

import collections
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import jax
from jax.extend import core
from jax.extend.core.primitives import custom_jvp_call_p, jit_p

from jaxreg._jax.jaxpr import PALLAS
from jaxreg._jax.tracing import Traced, is_staging, trace

_Result = TypeVar("_Result")
Atom = core.Var | core.Literal
# rule(equation, whether a jaxpr inside it was rewritten) -> the equations that replace it
Rule = Callable[[core.JaxprEqn, bool], list[core.JaxprEqn]]
# whole(the equations of a jaxpr, its outputs) -> the equations that replace them
Whole = Callable[[list[core.JaxprEqn], Sequence[Atom]], list[core.JaxprEqn]]


class Rewriter:
    """Applies `rule` to each equation, and then `whole` to the equations of each jaxpr together."""

    def __init__(
        self,
        rule: Rule = lambda eqn, _: [eqn],
        whole: Whole = lambda eqns, _: eqns,
    ) -> None:
        self._rule, self._whole = rule, whole
        # One result for each inner jaxpr keeps JAX's caches, which go by identity, effective.
        # None stands for "unchanged", since a value that is its own key would never be freed.
        self._done: weakref.WeakKeyDictionary[core.Jaxpr, core.Jaxpr | None] = (
            weakref.WeakKeyDictionary()
        )

    def __call__(self, traced: Traced) -> Traced:
        return Traced(self._visit(traced.jaxpr), traced.tree)

    def call(self, fn: Callable[[], _Result]) -> _Result:
        """Returns `fn()`, rewritten if it is being compiled."""
        return self(trace(fn))() if is_staging() else fn()

    def _visit(self, value: Any) -> Any:
        """Rewrites a jaxpr or a parameter. Returns `value` itself if nothing changed."""
        if isinstance(value, core.Jaxpr):
            if value not in self._done:
                eqns = [new for eqn in value.eqns for new in self._equation(eqn)]
                eqns = self._whole(eqns, value.outvars)
                self._done[value] = None if _same(eqns, value.eqns) else value.replace(eqns=eqns)
            return self._done[value] or value
        if isinstance(value, core.ClosedJaxpr):
            jaxpr = self._visit(value.jaxpr)
            return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
        if type(value) is tuple:
            items = tuple(map(self._visit, value))
            return value if _same(items, value) else items
        return value

    def _equation(self, eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
        if eqn.primitive.name == PALLAS:  # A user's kernel has a compiler of its own.
            return [eqn]
        params = {name: self._visit(value) for name, value in eqn.params.items()}
        changed = not _same(params.values(), eqn.params.values())
        return self._rule(eqn.replace(params=params) if changed else eqn, changed)


def _same(new: Iterable[object], old: Iterable[object]) -> bool:
    return list(map(id, new)) == list(map(id, old))


def inline(fn: Callable[..., object], eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    """The equations of `fn`, wired to the inputs and outputs of `eqn`."""
    with eqn.ctx.manager:
        jaxpr = jax.make_jaxpr(fn)(*(var.aval for var in eqn.invars)).jaxpr
    inner, outer = (*jaxpr.invars, *jaxpr.outvars), (*eqn.invars, *eqn.outvars)
    wires: dict[int, Any] = {id(old): new for old, new in zip(inner, outer, strict=True)}
    return [
        new.replace(
            invars=[wires.get(id(var), var) for var in new.invars],
            outvars=[wires.get(id(var), var) for var in new.outvars],
            source_info=eqn.source_info,
        )
        for new in jaxpr.eqns
    ]


def type_of(atom: Atom) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, atom.aval)


def sole_readers(eqns: list[core.JaxprEqn], outputs: Sequence[Atom]) -> dict[Atom, core.JaxprEqn]:
    """For each variable that is read once and is not an output, the equation that reads it."""
    reads = [(var, eqn) for eqn in eqns for var in eqn.invars if isinstance(var, core.Var)]
    uses = collections.Counter(map(id, [*outputs, *(var for var, _ in reads)]))
    return {var: eqn for var, eqn in reads if uses[id(var)] == 1}


def expressions(jaxpr: core.Jaxpr, inputs: Sequence[object] | None = None) -> list[object]:
    """What each output computes, as nested tuples that are equal only for the same operations.

    Calls are opened, so no name or source line is in them, and no custom derivative either.
    """
    # A constant stands for itself, so it equals nothing in another jaxpr.
    known: dict[Atom, object] = {var: var for var in jaxpr.constvars}
    known.update(zip(jaxpr.invars, inputs or range(len(jaxpr.invars)), strict=True))

    def read(atom: Atom) -> object:
        return known[atom] if isinstance(atom, core.Var) else (atom.aval, repr(atom.val))

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if eqn.primitive in (jit_p, custom_jvp_call_p):
            called = eqn.params["jaxpr" if eqn.primitive is jit_p else "call_jaxpr"]
            results = expressions(called.jaxpr, operands)
        else:
            results = [(eqn.primitive, eqn.params, operands, i) for i in range(len(eqn.outvars))]
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
