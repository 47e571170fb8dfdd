"""Two kinds of primitive that mean what plain JAX means, and that a CPU may lower otherwise."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import Offloadable, Recompute
from jax.extend import core
from jax.extend.core.primitives import closed_call_p
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from jaxreg._jax import backend, jaxpr
from jaxreg._jax.backend import Form, Param
from jaxreg._jax.rewriting import Rewriter

Arrays = Sequence[jax.Array]
# What a rule of differentiation is given: an array, an `ad.Zero` or an `ad.UndefinedPrimal`.
Linear = Any
Policy = Callable[..., Any]


def from_formula(name: str, formula: Form, rewrite: Form | None = None) -> core.Primitive:
    """A primitive that is its formula to every transformation, unless given a rule of its own.

    `formula(*arrays, **params)` returns a list of arrays. The params must be hashable.
    """
    primitive = core.Primitive(name)
    primitive.multiple_results = True

    @functools.lru_cache(maxsize=256)
    def types(mesh: object, *avals: object, **params: Param) -> object:
        return jax.make_jaxpr(functools.partial(formula, **params))(*avals).out_avals

    def jvp(primals: Arrays, tangents: Sequence[Linear], **params: Param) -> object:
        return jax.jvp(functools.partial(formula, **params), tuple(primals), filled(tangents))

    def batch(
        args: Arrays, axes: Sequence[int | None], **params: Param
    ) -> tuple[Arrays, list[int]]:
        outputs = jax.vmap(functools.partial(formula, **params), tuple(axes))(*args)
        return outputs, [0] * len(outputs)

    backend.define(primitive, formula, rewrite)
    jaxpr.formulas[name] = formula
    primitive.def_abstract_eval(lambda *a, **p: types(jax.sharding.get_abstract_mesh(), *a, **p))
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch
    return primitive


def filled(tangents: Sequence[Linear]) -> tuple[jax.Array, ...]:
    """With arrays in place of symbolic zeros."""
    return tuple(map(ad.instantiate_zeros, tangents))


def no_tangent(value: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def stand_in(
    name: str, native: core.Primitive, rewrite: Form, swap: Rewriter | None = None
) -> core.Primitive:
    """A primitive that stands in for a matmul or a convolution until lowering.

    It has the same parameters and means the same to every transformation, checkpoint policies
    included. `swap` puts it back into what those make of `native`. By default that is everywhere.
    """
    primitive = core.Primitive(name)
    everywhere = Rewriter(
        lambda eqn, _: [eqn.replace(primitive=primitive) if eqn.primitive is native else eqn]
    )
    swapped = (swap or everywhere).call

    def jvp(primals: Arrays, tangents: Sequence[Linear], **params: Param) -> object:
        (lhs, rhs), bind = primals, functools.partial(primitive.bind, **params)
        out = bind(lhs, rhs)
        pairs = (tangents[0], rhs), (lhs, tangents[1])
        terms = [bind(*pair) for pair in pairs if ad.Zero not in map(type, pair)]
        return out, functools.reduce(ad.add_tangents, terms)

    def transpose(cotangent: Linear, lhs: Linear, rhs: Linear, **params: Param) -> object:
        if isinstance(cotangent, ad.Zero) or cotangent.size == 0:
            return None, None
        bind = functools.partial(native.bind, **params)
        if ad.is_undefined_primal(lhs):
            to_lhs = jax.linear_transpose(lambda lhs: bind(lhs, rhs), lhs.aval)
            return *swapped(lambda: to_lhs(cotangent)), None
        to_rhs = jax.linear_transpose(lambda rhs: bind(lhs, rhs), rhs.aval)
        return None, *swapped(lambda: to_rhs(cotangent))

    def batch(args: Arrays, axes: Sequence[int | None], **params: Param) -> tuple[jax.Array, int]:
        batched = jax.vmap(functools.partial(native.bind, **params), in_axes=tuple(axes))
        return swapped(lambda: batched(*args)), 0

    backend.define(primitive, native.bind, rewrite)
    jaxpr.stand_ins[name] = native.name
    primitive.def_impl(native.bind)
    primitive.def_effectful_abstract_eval(native.abstract_eval)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    pe.partial_eval_jaxpr_custom_rules[primitive] = functools.partial(_split_by_policy, native)
    return primitive


def split_as(
    formula: Form, policy: Policy, unknown: list[bool], in_backward: list[bool], eqn: core.JaxprEqn
) -> Any:
    """What `jax.checkpoint` would do with `formula` in the place of `eqn`."""
    with eqn.ctx.manager:
        plain = jax.make_jaxpr(functools.partial(formula, **eqn.params))
        params = {"call_jaxpr": plain(*(var.aval for var in eqn.invars))}
    call = eqn.replace(primitive=closed_call_p, params=params)
    return pe.partial_eval_jaxpr_custom_rules[closed_call_p](policy, unknown, in_backward, call)


def _split_by_policy(
    native: core.Primitive,
    policy: Policy,
    unknown: list[bool],
    in_backward: list[bool],
    eqn: core.JaxprEqn,
) -> Any:
    """What `jax.checkpoint` does with any equation, but asking the policy about `native`.

    Returns the forward and backward equations, whether the result is linear, whether the backward
    pass computes it, and the operands to save.
    """
    operands = zip(eqn.invars, in_backward, strict=True)
    needed = [var for var, is_there in operands if not is_there and isinstance(var, core.Var)]
    if any(unknown):
        return None, eqn, [True], [True], needed
    choice = policy(native, *(var.aval for var in eqn.invars), **eqn.params)
    if isinstance(choice, Offloadable):
        return split_as(native.bind, policy, unknown, in_backward, eqn)
    if choice and choice is not Recompute:
        return eqn, None, [False], [False], []
    return eqn, eqn, [False], [True], needed
