"""A jaxpr with its calls opened, as a plain list of steps for a pass that reads all of it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

from jaxreg._jax.jaxpr import bind
from jaxreg._jax.rewriting import Atom, type_of

# body(equation) -> the jaxpr to put in its place, or None
Body = Callable[[core.JaxprEqn], Any]


@dataclasses.dataclass(eq=False)
class Value:
    """An array. One that no step makes is an input, or has a `constant`."""

    aval: jax.core.ShapedArray
    constant: Any = None


@dataclasses.dataclass(eq=False)
class Step:
    eqn: core.JaxprEqn
    ins: list[Value]
    outs: list[Value]
    scope: source_info_util.NameStack
    # What computes the results in place of the equation, if a pass has merged others into it.
    replacement: Callable[..., Any] | None = None

    @property
    def primitive(self) -> core.Primitive | None:
        return None if self.replacement else self.eqn.primitive

    def __call__(self, *args: Any) -> list[Any]:
        scope = source_info_util.current_name_stack() + self.scope
        source = source_info_util.user_context(self.eqn.source_info.traceback, name_stack=scope)
        with source, self.eqn.ctx.manager:
            results = self.replacement(*args) if self.replacement else bind(self.eqn, *args)
        return list(results) if isinstance(results, list | tuple) else [results]


def flattened(
    eqns: Sequence[core.JaxprEqn], outputs: Sequence[Atom], body: Body
) -> tuple[dict[Atom, Value], list[Step], list[Value]]:
    """The value of each variable of `eqns`, the steps, and the values of `outputs`."""
    steps: list[Step] = []

    def read(values: dict[Atom, Value], atom: Atom) -> Value:
        if isinstance(atom, core.Literal):
            return Value(type_of(atom), atom.val)
        return values.setdefault(atom, Value(type_of(atom)))

    def visit(eqns: Sequence[core.JaxprEqn], values: dict[Atom, Value], outer: Any) -> None:
        for eqn in eqns:
            ins = [read(values, atom) for atom in eqn.invars]
            scope, called = outer + eqn.source_info.name_stack, body(eqn)
            if called is None:
                outs = [Value(type_of(var)) for var in eqn.outvars]
                steps.append(Step(eqn, ins, outs, scope))
            else:
                is_closed = isinstance(called, core.ClosedJaxpr)
                jaxpr, consts = (called.jaxpr, called.consts) if is_closed else (called, ())
                pairs = zip(jaxpr.constvars, consts, strict=True)
                own: dict[Atom, Value] = {var: Value(type_of(var), const) for var, const in pairs}
                own.update(zip(jaxpr.invars, ins, strict=True))
                visit(jaxpr.eqns, own, scope)
                outs = [read(own, atom) for atom in jaxpr.outvars]
            values.update(zip(eqn.outvars, outs, strict=True))

    values: dict[Atom, Value] = {}
    visit(eqns, values, source_info_util.new_name_stack())
    return values, steps, [read(values, atom) for atom in outputs]


def readers(steps: Sequence[Step]) -> dict[Value, list[Step]]:
    """The steps that read each value, once each."""
    found: dict[Value, list[Step]] = {}
    for step in steps:
        for value in dict.fromkeys(step.ins):
            found.setdefault(value, []).append(step)
    return found
