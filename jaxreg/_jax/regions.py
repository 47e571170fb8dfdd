"""Keeps a checkpointed branch in one piece, so that a CPU can lower all of it together.

A *region* is a call of a jaxpr. JAX differentiates that jaxpr as it would anywhere, and the forward
and the backward pass that result are regions too. So the same values are saved and recomputed as
with no region, and any device but a CPU lowers the very same operations. A CPU's kernel, though,
is handed a whole pass, and can see what reads each value.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from jaxreg._jax import backend
from jaxreg._jax.primitives import Arrays, Linear, no_tangent, split_as
from jaxreg._jax.rewriting import Atom, type_of
from jaxreg._jax.tracing import Traced, equations, is_staging, trace

_Result = TypeVar("_Result")
_T = TypeVar("_T")
Flags = tuple[bool, ...]

MIN_SIZE = 2**15  # The elements of the smallest array that is worth a kernel.
region_p = core.Primitive("jaxreg_region")
region_p.multiple_results = True


def suits_region(arm: Traced) -> bool:
    """Whether a kernel could gain on it, and no transformation needs to see inside it."""
    if not (backend.may_use_kernel(region_p) and is_staging()):
        return False
    jaxpr = arm.jaxpr.jaxpr
    if jaxpr.effects or jaxpr.is_high or not jax.sharding.get_abstract_mesh().empty:
        return False
    if not all(_is_plain(var.aval) for var in jaxpr.constvars):
        return False
    for eqn in equations(jaxpr):
        if eqn.primitive is lax.sharding_constraint_p or _names_an_axis(eqn):
            return False
        if not all(_is_plain(var.aval) for var in eqn.outvars):
            return False
    results = [type_of(var) for var in jaxpr.outvars]
    return any(aval.dtype == jnp.float32 and aval.size >= MIN_SIZE for aval in results)


def _names_an_axis(eqn: core.JaxprEqn) -> bool:
    """Whether it is a collective, which an enclosing `vmap` must find."""
    axes = eqn.params.get("axes")
    is_named = isinstance(axes, tuple) and not all(isinstance(axis, int) for axis in axes)
    return is_named or "axis_name" in eqn.params


def _is_plain(aval: object) -> bool:
    """Whether it is an array of a static shape, on no mesh."""
    return (
        isinstance(aval, jax.core.ShapedArray)
        and all(type(size) is int for size in aval.shape)
        and aval.sharding.mesh.empty
    )


def as_region(fn: Callable[[], _Result]) -> _Result:
    """Returns `fn()`, which is traced."""
    traced = trace(fn)
    return traced.tree.unflatten(_Program.of(traced.jaxpr)())


class _Program(NamedTuple):
    """A jaxpr whose first inputs are the values that it closed over."""

    jaxpr: core.Jaxpr
    consts: Sequence[Any]

    @classmethod
    def of(cls, closed: core.ClosedJaxpr) -> "_Program":
        def opened(consts: Arrays, args: Arrays) -> Arrays:
            return jax.core.eval_jaxpr(closed.jaxpr, consts, *args)

        if not closed.consts:
            return cls(closed.jaxpr, ())
        avals = [var.aval for var in closed.jaxpr.constvars]
        return cls(jax.make_jaxpr(opened)(avals, closed.in_avals).jaxpr, closed.consts)

    def __call__(self, *args: Any) -> list[Any]:
        """A result that is just an operand stays outside, or a scan would save a copy of it."""
        operands = [*self.consts, *args]
        # A custom derivative may print. Under jax_remat3, only JAX's own calls can be lowered.
        if self.jaxpr.effects or self.jaxpr.is_high:
            return list(_formula(*operands, jaxpr=self.jaxpr))
        given = dict(zip(self.jaxpr.invars, operands, strict=True))
        outputs = self.jaxpr.outvars
        computed = [isinstance(var, core.Var) and var not in given for var in outputs]
        jaxpr, used = pe.dce_jaxpr(self.jaxpr, computed)
        results = iter(region_p.bind(*_where(used, operands), jaxpr=jaxpr) if jaxpr.eqns else ())
        return [
            next(results) if is_computed else given[var] if isinstance(var, core.Var) else var.val
            for var, is_computed in zip(outputs, computed, strict=True)
        ]

    def derivatives(self, *args: Any) -> list[Any]:
        """The results, with None for each that JAX has only filled with zeros.

        Such a zero must stay symbolic, since an array of zeros times an infinity is a NaN.
        """
        fills = [eqn for eqn in self.jaxpr.eqns if eqn.primitive is lax.broadcast_in_dim_p]
        sources = {id(eqn.outvars[0]): eqn.invars[0] for eqn in fills}

        def is_zero(atom: Atom) -> bool:
            source = sources.get(id(atom), atom)
            if type_of(atom).dtype == jax.dtypes.float0:
                return True
            return isinstance(source, core.Literal) and not np.any(source.val)

        pairs = zip(self.jaxpr.outvars, self(*args), strict=True)
        return [None if is_zero(var) else result for var, result in pairs]


def _where(flags: Sequence[bool], items: Sequence[_T]) -> list[_T]:
    return list(itertools.compress(items, flags))


def _merged(flags: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with the next of `chosen` in each place that is flagged."""
    remaining = iter(chosen)
    return [next(remaining) if flag else other for flag, other in zip(flags, others, strict=True)]


def _formula(*args: jax.Array, jaxpr: core.Jaxpr) -> Arrays:
    return jax.core.eval_jaxpr(jaxpr, (), *args)


def _of_varied(jaxpr: core.Jaxpr, varies: Flags, args: Arrays) -> Callable[..., Arrays]:
    """The formula, as a function of the operands that vary."""
    return lambda *varied: _formula(*_merged(varies, varied, args), jaxpr=jaxpr)


def _remembered(derive: Callable[..., _Result]) -> Callable[..., _Result]:
    """A conditional or a scan asks for the same derivative several times."""
    known: weakref.WeakKeyDictionary[core.Jaxpr, dict[Any, _Result]] = weakref.WeakKeyDictionary()

    def remembering(jaxpr: core.Jaxpr, *flags: Flags) -> _Result:
        own = known.setdefault(jaxpr, {})
        if flags not in own:
            own[flags] = derive(jaxpr, *flags)
        return own[flags]

    return remembering


@_remembered
def _linearized(jaxpr: core.Jaxpr, varies: Flags) -> tuple[_Program, _Program]:
    """`operands -> results, saved values`, and `saved values, tangents -> tangents`."""

    def forward(*args: jax.Array) -> Any:
        return jax.linearize(_of_varied(jaxpr, varies, args), *_where(varies, args))

    avals = [type_of(var) for var in jaxpr.invars]
    first, (_, linear) = jax.make_jaxpr(forward, return_shape=True)(*avals)
    saved = jax.tree.unflatten(jax.tree.structure(linear), first.out_avals[len(jaxpr.outvars) :])
    tangents = [aval.to_tangent_aval() for aval in _where(varies, avals)]
    second = jax.make_jaxpr(lambda linear, tangents: linear(*tangents))(saved, tangents)
    return _Program.of(first), _Program.of(second)


def _jvp(primals: Arrays, tangents: Sequence[Linear], *, jaxpr: core.Jaxpr) -> object:
    varies = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)
    try:
        forward, linear = _linearized(jaxpr, varies)
    except ValueError:
        # A custom rule may compute a result and its tangent in one operation, which only forward
        # mode allows. Any other error is raised again here.
        fn = _of_varied(jaxpr, varies, primals)
        return jax.jvp(fn, _where(varies, primals), _where(varies, tangents))
    both = forward(*primals)
    results, saved = both[: len(jaxpr.outvars)], both[len(jaxpr.outvars) :]
    pairs = zip(results, linear.derivatives(*saved, *_where(varies, tangents)), strict=True)
    return results, [no_tangent(result) if change is None else change for result, change in pairs]


@_remembered
def _transposed(jaxpr: core.Jaxpr, is_linear: Flags, is_read: Flags) -> _Program:
    """`the other operands, cotangents of the results that are read -> cotangents`."""
    avals = [type_of(var) for var in jaxpr.invars]
    is_fixed = [not flag for flag in is_linear]

    def backward(fixed: Arrays, cotangents: Arrays) -> Arrays:
        def fn(*linear: jax.Array) -> Arrays:
            args = _merged(is_linear, linear, _merged(is_fixed, fixed, avals))
            return _where(is_read, _formula(*args, jaxpr=jaxpr))

        return jax.linear_transpose(fn, *_where(is_linear, avals))(cotangents)

    results = [type_of(var).to_tangent_aval() for var in _where(is_read, jaxpr.outvars)]
    return _Program.of(jax.make_jaxpr(backward)(_where(is_fixed, avals), results))


def _transpose(cotangents: Sequence[Linear], *args: Linear, jaxpr: core.Jaxpr) -> object:
    is_linear = tuple(map(ad.is_undefined_primal, args))
    is_read = tuple(not isinstance(cotangent, ad.Zero) for cotangent in cotangents)
    if not any(is_read):
        return [None] * len(args)
    backward = _transposed(jaxpr, is_linear, is_read)
    fixed = [arg for arg in args if not ad.is_undefined_primal(arg)]
    results = backward.derivatives(*fixed, *_where(is_read, cotangents))
    return _merged(is_linear, results, [None] * len(args))


@_remembered
def _split(jaxpr: core.Jaxpr, is_known: Flags) -> tuple[core.Jaxpr, core.Jaxpr] | None:
    """What the known operands alone give, and the rest, which reads those results first."""
    known = set(_where(is_known, jaxpr.invars))
    constants: set[core.Var] = set()  # They cost nothing, so both parts have them.
    first, rest, made = [], [], []
    for eqn in jaxpr.eqns:
        operands = {var for var in eqn.invars if isinstance(var, core.Var)} - constants
        if not operands:
            constants.update(eqn.outvars)
            first.append(eqn)
            rest.append(eqn)
        elif operands <= known:
            known.update(eqn.outvars)
            made += [var for var in eqn.outvars if not isinstance(var, core.DropVar)]
            first.append(eqn)
        else:
            rest.append(eqn)
    if not made:
        return None
    return (
        jaxpr.replace(invars=_where(is_known, jaxpr.invars), eqns=first, outvars=made),
        jaxpr.replace(invars=[*made, *jaxpr.invars], eqns=rest),
    )


def _partial_eval(trace: Any, *tracers: pe.JaxprTracer, jaxpr: core.Jaxpr) -> object:
    """Lets a scan move what is the same in every step out of the loop, as it would otherwise."""
    is_known = tuple(tracer.is_known() for tracer in tracers)
    parts = None if all(is_known) else _split(jaxpr, is_known)
    if parts is None:
        return trace.default_process_primitive(region_p, tracers, {"jaxpr": jaxpr})
    with core.set_current_trace(trace):
        made = _formula(*_where(is_known, tracers), jaxpr=parts[0])
        return _Program(parts[1], made)(*tracers)


def _batch(mapped: Any, args: Arrays, axes: Sequence[int | None], *, jaxpr: core.Jaxpr) -> object:
    if all(axis is None for axis in axes):
        return region_p.bind(*args, jaxpr=jaxpr), [None] * len(jaxpr.outvars)

    # DCE looks inside calls, so a result that the batch does not touch gets no axis for it.
    def is_batched(place: int) -> bool:
        _, used = pe.dce_jaxpr(jaxpr, [index == place for index in range(len(jaxpr.outvars))])
        return any(axis is not None for axis in _where(used, axes))

    out_axes = [0 if is_batched(place) else None for place in range(len(jaxpr.outvars))]
    # A custom derivative, which is traced later, may name the axis.
    names = {"axis_name": mapped.name, "spmd_axis_name": mapped.spmd_name}
    batched = jax.vmap(functools.partial(_formula, jaxpr=jaxpr), tuple(axes), out_axes, **names)
    return as_region(lambda: batched(*args)), out_axes


def _without_dead_code(used: list[bool], *others: Any) -> Any:
    eqn = others[-1]  # Newer versions of JAX first say which Refs are live.
    if not any(used):
        return [False] * len(eqn.invars), None
    jaxpr, needed = pe.dce_jaxpr(eqn.params["jaxpr"], used)
    invars, outvars = _where(needed, eqn.invars), _where(used, eqn.outvars)
    return needed, eqn.replace(invars=invars, outvars=outvars, params={"jaxpr": jaxpr})


backend.define(region_p, _formula)
region_p.def_abstract_eval(lambda *_, jaxpr: [var.aval for var in jaxpr.outvars])
ad.primitive_jvps[region_p] = _jvp
ad.primitive_transposes[region_p] = _transpose
batching.fancy_primitive_batchers[region_p] = _batch
pe.custom_partial_eval_rules[region_p] = _partial_eval
pe.dce_rules[region_p] = _without_dead_code
pe.partial_eval_jaxpr_custom_rules[region_p] = functools.partial(split_as, _formula)
