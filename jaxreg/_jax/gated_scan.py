"""A scan that leaves out the steps whose gate is off, and writes nothing for them.

Under `grad`, a `cond` inside a `scan` returns all that the backward pass needs, and the scan then
stacks it. So a dropped step writes zeros (jax-ml/jax#8239), and every step copies what it saved.
Here the conditional encloses the stacking too, which XLA then does in place on a CPU and a GPU. The
derivative and the transpose of this scan are scans of the same kind.

tests/jax_/test_gated_scan.py fails if XLA begins to copy the stacks through the conditional.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe
from jax.typing import ArrayLike

from jaxreg._jax import backend
from jaxreg._jax.marks import mark
from jaxreg._jax.primitives import split_as

Tree = Any
Odds = tuple[float, float] | None  # The chances that a gate is off and on, for `skip_report`.
_Pair = tuple[Tree, Tree]
_T = TypeVar("_T")

gated_scan_p = core.Primitive("jaxreg_gated_scan")
gated_scan_p.multiple_results = True


def suits_gated_scan(arrays: Tree) -> bool:
    """Only off any mesh: the primitive hides its body from the rules of sharding."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays))
    return all(mesh.empty for mesh in (jax.sharding.get_abstract_mesh(), *meshes))


class _Loop(NamedTuple):
    """The operands are the gates, then the constants, the carry and the scanned arrays."""

    consts: int
    carried: int
    reverse: bool
    odds: Odds

    def parts(self, operands: Sequence[_T]) -> tuple[list[_T], list[_T], list[_T]]:
        first, second = self.consts, self.consts + self.carried
        return list(operands[:first]), list(operands[first:second]), list(operands[second:])


def gated_scan(
    gates: ArrayLike,
    step: Callable[..., _Pair],
    carry: Tree,
    xs: Tree,
    *,
    reverse: bool = False,
    odds: Odds = None,
) -> _Pair:
    """`lax.scan`, where a step whose gate is off passes on the carry, and gives zeros."""
    carry, xs = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), (carry, xs))
    x = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), xs)
    traced, shapes = jax.make_jaxpr(lambda *args: step(*args), return_shape=True)(carry, x)
    # What the step closed over becomes an argument, so that it can be differentiated.
    body = jax.make_jaxpr(
        lambda consts, *args: jax.core.eval_jaxpr(traced.jaxpr, consts, *jax.tree.leaves(args))
    )(traced.consts, carry, x)
    args = jax.tree.leaves((traced.consts, carry, xs))
    loop = _Loop(len(traced.consts), len(jax.tree.leaves(carry)), reverse, odds)
    # Under jax_remat3 and its like, the body holds operations that only JAX's loops can lower.
    is_plain = body.effects or body.jaxpr.is_high or not suits_gated_scan(args)
    out = (_plain if is_plain else gated_scan_p.bind)(
        jnp.asarray(gates), *args, body=body, loop=loop
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), out)


def _plain(gates: jax.Array, *args: jax.Array, body: core.ClosedJaxpr, loop: _Loop) -> list[Tree]:
    """The definition."""
    consts, carry, xs = loop.parts(args)

    def step(carry: Tree, scanned: Tree) -> Tree:
        def dropped(*_: Tree) -> Tree:
            return [*carry, *(jnp.zeros(y.shape, y.dtype) for y in body.out_avals[len(carry) :])]

        with mark("skip_batch", arms=loop.odds):
            out = lax.cond(scanned[0], _function(body), dropped, *consts, *carry, *scanned[1])
        return out[: len(carry)], out[len(carry) :]

    return jax.tree.leaves(lax.scan(step, carry, (gates, xs), reverse=loop.reverse))


def _zeros(gates: jax.Array, pieces: Sequence[jax.core.ShapedArray]) -> list[jax.Array]:
    return [jnp.zeros((len(gates), *piece.shape), piece.dtype) for piece in pieces]


def _put(stack: jax.Array, piece: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(stack, piece, index, 0)


def in_place(
    gates: jax.Array,
    *args: jax.Array,
    body: core.ClosedJaxpr,
    loop: _Loop,
    new_stacks: Callable[..., list[jax.Array]] = _zeros,
    put: Callable[..., jax.Array] = _put,
) -> list[Tree]:
    """The faster form. A CPU's kernels can make the stacks, and `put` a slice into one."""
    consts, carry, xs = loop.parts(args)
    ys = new_stacks(gates, body.out_avals[len(carry) :])

    def step(both: Tree, scanned: Tree) -> Tree:
        gate, index = scanned

        def kept(carry: Tree, ys: Tree) -> Tree:
            x = (lax.dynamic_index_in_dim(x, index, keepdims=False) for x in xs)
            out = _function(body)(*consts, *carry, *x)
            pairs = zip(ys, out[len(carry) :], strict=True)
            return out[: len(carry)], [put(*pair, index) for pair in pairs]

        with mark("skip_batch", arms=loop.odds):
            return lax.cond(gate, kept, lambda *both: both, *both), None

    indices = jnp.arange(len(gates), dtype=jnp.uint32)
    return jax.tree.leaves(lax.scan(step, (carry, ys), (gates, indices), reverse=loop.reverse))


def _jvp(primals: Tree, tangents: Tree, *, body: core.ClosedJaxpr, loop: _Loop) -> Tree:
    """One scan that saves what each step's derivative needs, and one that applies it."""
    gates, *args = primals
    consts, carry, xs = loop.parts(args)
    places = loop.parts(range(len(args)))
    # Tangents go by their place among the operands. Any part of the carry may gain one.
    given = {
        i: ad.instantiate_zeros(tangent)
        for i, tangent in enumerate(tangents[1:])
        if not isinstance(tangent, ad.Zero) or (i in places[1] and _is_inexact(args[i]))
    }
    d_consts, d_carry, d_xs = ({i: given[i] for i in part if i in given} for part in places)
    layout: dict[str, Tree] = {}

    def forward(carry: Tree, x: Tree) -> Tree:
        inputs = [*consts, *carry, *x]

        def fn(varied: Tree) -> Tree:
            out = _function(body)(*_with(inputs, varied))
            return {i: y for i, y in enumerate(out) if _is_inexact(y)}, out

        _, derivative, out = jax.linearize(fn, {i: inputs[i] for i in given}, has_aux=True)
        saved, layout["tree"] = jax.tree.flatten(derivative)
        # Constants and scanned arrays can be read again, so they are not saved.
        known = {id(value): i for i, value in enumerate([*consts, *x])}
        layout["known"] = {i: known[id(v)] for i, v in enumerate(saved) if id(v) in known}
        return out[: len(carry)], (out[len(carry) :], _with(saved, dict.fromkeys(layout["known"])))

    def linear(d_carry: Tree, scanned: Tree) -> Tree:
        x, saved, d_x = scanned
        saved = _with(saved, {i: [*consts, *x][j] for i, j in layout["known"].items()})
        d_out = layout["tree"].unflatten(saved)(d_consts | d_carry | d_x)
        return {i: d_out.pop(i - len(consts)) for i in d_carry}, d_out

    scan = functools.partial(gated_scan, gates, reverse=loop.reverse, odds=loop.odds)
    carry, (ys, saved) = scan(forward, carry, xs)
    d_carry, d_ys = scan(linear, d_carry, (xs, saved, d_xs))
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in (*carry, *ys)]
    return [*carry, *ys], _with(zeros, {i - len(consts): d for i, d in d_carry.items()} | d_ys)


def _transpose(cts: Tree, gates: Tree, *args: Tree, body: core.ClosedJaxpr, loop: _Loop) -> Tree:
    consts, carry, xs = loop.parts(range(len(args)))
    linear = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg) or i in carry]

    def step(state: Tree, scanned: Tree) -> Tree:
        (ct_carry, sums), (x, ct_y) = state, scanned
        given = dict(enumerate(ct_carry)) | ct_y

        def fn(varied: Tree) -> Tree:
            out = _function(body)(*_with(args, x | varied))
            return {i: out[i] for i in given}

        (ct,) = jax.linear_transpose(fn, {i: body.in_avals[i] for i in linear})(given)
        return ([ct.pop(i) for i in carry], {i: sums[i] + ct.pop(i) for i in sums}), ct

    sums = {i: jnp.zeros_like(body.in_avals[i]) for i in consts if i in linear}
    state = list(map(ad.instantiate_zeros, cts[: len(carry)])), sums
    ct_ys = {i: ct for i, ct in enumerate(cts) if i >= len(carry) and not isinstance(ct, ad.Zero)}
    scanned = {i: args[i] for i in xs if i not in linear}, ct_ys
    scan = functools.partial(gated_scan, gates, reverse=not loop.reverse, odds=loop.odds)
    (ct_carry, sums), ct_xs = scan(step, state, scanned)
    found = sums | dict(zip(carry, ct_carry, strict=True)) | ct_xs
    return [None, *(found[i] if ad.is_undefined_primal(a) else None for i, a in enumerate(args))]


def _batch(args: Tree, axes: Tree, **params: Tree) -> Tree:
    out = jax.vmap(functools.partial(_plain, **params), in_axes=tuple(axes))(*args)
    return out, [0] * len(out)


def _types(gates: jax.Array, *args: jax.Array, body: core.ClosedJaxpr, loop: _Loop) -> list[Tree]:
    ys = body.out_avals[loop.carried :]
    stacked = (jax.core.ShapedArray((*gates.shape, *y.shape), y.dtype) for y in ys)
    return [*loop.parts(args)[1], *stacked]


def _function(body: core.ClosedJaxpr) -> Callable[..., list[Tree]]:
    return lambda *args: jax.core.eval_jaxpr(body.jaxpr, body.consts, *args)


def _with(values: Tree, new: dict[int, Tree]) -> list[Tree]:
    return [new.get(i, value) for i, value in enumerate(values)]


def _is_inexact(value: ArrayLike) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.inexact)


backend.define(gated_scan_p, _plain, in_place, cuda=in_place)
gated_scan_p.def_abstract_eval(_types)
ad.primitive_jvps[gated_scan_p] = _jvp
ad.primitive_transposes[gated_scan_p] = _transpose
batching.primitive_batchers[gated_scan_p] = _batch
# A caller's `jax.checkpoint` sees the plain scan, so that its policy reaches every step.
pe.partial_eval_jaxpr_custom_rules[gated_scan_p] = functools.partial(split_as, _plain)
