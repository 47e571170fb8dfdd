"""A norm as three primitives: itself, its tangent and its gradient.

The forward and backward kernels serve `grad`. Every other rule, and every other platform, uses the
formula. The backward kernel finds the statistics again as it reads `x`, so nothing else is saved.

XLA cannot fuse anything with a kernel, so a factor, an addition and a ReLU after a batch or group
norm would each be a pass over memory, forward and backward. `fuse_norms` hands those equations to
the primitive. Only a CPU's kernel fuses them: every other lowering runs them as they were written.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend import core
from jax.extend.core.primitives import custom_jvp_call_p
from jax.interpreters import ad

from jaxreg._cpu import library
from jaxreg._jax import jaxpr, primitives
from jaxreg._jax.backend import Form, Param
from jaxreg._jax.primitives import Arrays, Linear
from jaxreg._jax.rewriting import Atom, Rewriter, expressions, sole_readers, type_of
from jaxreg._jax.tracing import varying_alike


class Operands(NamedTuple):
    """Of `relu?(addend + factor * norm(x, scale, bias))`. All but `x` may be None."""

    x: jax.Array
    scale: jax.Array | None = None
    bias: jax.Array | None = None
    factor: jax.Array | None = None
    addend: jax.Array | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class _Reader:
    """An equation that read a norm's output as its operand at `index`."""

    role: str  # "factor" or "addend", which names its other operand, or "relu"
    eqn: core.JaxprEqn = dataclasses.field(repr=False)
    index: int

    def __call__(self, y: jax.Array, operands: Operands) -> jax.Array:
        args = [] if self.role == "relu" else [getattr(operands, self.role)]
        args.insert(self.index, y)
        with self.eqn.ctx.manager:
            return jaxpr.bind(self.eqn, *args)[0]


@dataclasses.dataclass(frozen=True)
class Norm:
    """`formula(x, scale, bias) -> (y, mean, var)`, and what a kernel must know to equal it.

    The kernel sees `x` as (samples, positions, channels), and takes statistics over the positions
    and one of `groups` runs of channels. No gradient flows through `mean` and `var`.
    """

    formula: Form
    shape: tuple[int, int, int]
    groups: int
    epsilon: float
    centre: bool
    returns_stats: bool
    names: tuple[str, ...] = ()  # of the operands that are present
    readers: tuple[_Reader, ...] = ()

    @property
    def is_rows(self) -> bool:
        return self.shape[1] == self.groups == 1

    @property
    def relu(self) -> bool:
        return any(reader.role == "relu" for reader in self.readers)

    def measures(self, shape: Sequence[int], axis: int) -> bool:
        """Whether each mean that is subtracted from an `x` of that shape covers all of `axis`."""
        _, positions, channels = self.shape
        step, extent = (1, channels) if self.is_rows else (channels, positions * channels)
        inner = math.prod(shape[axis + 1 :])
        return self.centre and inner > 0 and inner % step == extent % (inner * shape[axis]) == 0

    def operands(self, args: Arrays) -> Operands:
        return Operands(**dict(zip(self.names, args, strict=True)))

    def __call__(self, *args: jax.Array) -> list[jax.Array]:
        operands = self.operands(args)
        if self.readers:
            bare = dataclasses.replace(self, readers=())
            y, *stats = apply(bare, operands.x, operands.scale, operands.bias)
        else:
            y, *stats = self.formula(operands.x, operands.scale, operands.bias)
        for reader in self.readers:
            y = reader(y, operands)
        return [y, *(stats if self.returns_stats else ())]


def apply(
    norm: Norm, x: jax.Array, scale: jax.Array | None, bias: jax.Array | None
) -> list[jax.Array]:
    named = {"x": x, "scale": scale, "bias": bias}
    given = {name: value for name, value in named.items() if value is not None}
    norm = dataclasses.replace(norm, names=tuple(given))
    # A kernel cannot hold the psum that the gradient of a shared scale needs. The cast's does.
    return norm_p.bind(*varying_alike(*given.values()), norm=norm)


def _forward(*args: jax.Array, norm: Norm) -> Arrays:
    return norm(*args)


def _tangent(*args: jax.Array, norm: Norm) -> Arrays:
    count = len(norm.names)
    return [jax.jvp(lambda *args: norm(*args)[0], args[:count], args[count:])[1]]


def _backward(dy: jax.Array, *args: jax.Array, norm: Norm) -> Arrays:
    return list(jax.vjp(lambda *args: norm(*args)[0], *args)[1](dy))


norm_p = primitives.from_formula("jaxreg_norm", _forward)
_tangent_p = primitives.from_formula("jaxreg_norm_tangent", _tangent)
_backward_p = primitives.from_formula("jaxreg_norm_grad", _backward)


def _with_fewer_samples(params: jaxpr.Params, before: int, now: int) -> jaxpr.Params:
    samples, positions, channels = params["norm"].shape
    shape = samples * now // before, positions, channels
    return {"norm": dataclasses.replace(params["norm"], shape=shape)}


jaxpr.resizers[norm_p.name] = _with_fewer_samples


def _types(avals: Sequence[ShapedArray], norm: Norm) -> list[ShapedArray]:
    return norm_p.abstract_eval(*avals[: len(norm.names)], norm=norm)[0]


def _norm_jvp(primals: Arrays, tangents: Sequence[Linear], *, norm: Norm) -> object:
    y, *stats = norm_p.bind(*primals, norm=norm)
    (dy,) = _tangent_p.bind(*primals, *primitives.filled(tangents), norm=norm)
    return [y, *stats], [dy, *map(primitives.no_tangent, stats)]


def _tangent_transpose(cotangents: Sequence[Linear], *args: Linear, norm: Norm) -> object:
    (dy,) = cotangents
    if isinstance(dy, ad.Zero):
        return [None] * len(args)
    primals, tangents = args[: len(norm.names)], args[len(norm.names) :]
    grads = zip(tangents, _backward_p.bind(dy, *primals, norm=norm), strict=True)
    return [None] * len(primals) + [g if ad.is_undefined_primal(t) else None for t, g in grads]


# These types are known without tracing a derivative of the formula.
_tangent_p.def_abstract_eval(lambda *avals, norm: _types(avals, norm)[:1])
_backward_p.def_abstract_eval(lambda dy, *avals, norm: avals)
ad.primitive_jvps[norm_p] = _norm_jvp
ad.primitive_transposes[_tangent_p] = _tangent_transpose


def _kernel_operands(norm: Norm, dtype: np.dtype, *args: jax.Array) -> list[jax.Array]:
    """x, scale, bias and perhaps an addend, as a kernel takes them."""
    x, scale, bias, factor, addend = norm.operands(args)
    vectors = [
        jnp.full(norm.shape[2], default, jnp.float32) if given is None else given.ravel()
        for given, default in ((scale, 1), (bias, 0))
    ]
    arrays = [array.reshape(norm.shape).astype(dtype) for array in (x, addend) if array is not None]
    if factor is not None:
        vectors = [factor.astype(jnp.float32) * vector for vector in vectors]
    return varying_alike(arrays[0], *vectors, *arrays[1:])


def _common_dtype(x: jax.Array, y: jax.Array | ShapedArray) -> np.dtype:
    """A kernel reads and writes one dtype."""
    return x.dtype if x.dtype == y.dtype else np.dtype(np.float32)


def _attributes(norm: Norm) -> dict[str, Param]:
    numbers = {"groups": np.int64(norm.groups), "epsilon": np.float32(norm.epsilon)}
    return numbers | {"centre": norm.centre, "relu": norm.relu}


@library.kernel_for(norm_p)
def _forward_kernel(*args: jax.Array, norm: Norm) -> Arrays:
    types = _types([jax.typeof(arg) for arg in args], norm)
    operands = _kernel_operands(norm, _common_dtype(args[0], types[0]), *args)
    results = library.call("norm", [operands[0], *types[1:]], *operands, **_attributes(norm))
    return [r.reshape(t.shape).astype(t.dtype) for r, t in zip(results, types, strict=True)]


@library.kernel_for(_backward_p)
def _backward_kernel(dy: jax.Array, *args: jax.Array, norm: Norm) -> Arrays:
    dtype = _common_dtype(args[0], dy)
    operands, pullback = jax.vjp(functools.partial(_kernel_operands, norm, dtype), *args)
    dy = dy.reshape(norm.shape).astype(dtype)
    results = operands if norm.relu else operands[:3]  # With no ReLU, the addend's gradient is dy.
    grads = library.call("norm_grad", results, dy, *operands, **_attributes(norm))
    return list(pullback(varying_alike(*grads, dy)[: len(operands)]))


def _fuse_all(eqns: list[core.JaxprEqn], outputs: Sequence[Atom]) -> list[core.JaxprEqn]:
    readers = sole_readers(eqns, outputs)
    for norm in [eqn for eqn in eqns if eqn.primitive is norm_p]:
        while reader := readers.get(norm.outvars[0]):
            fused = _absorb(norm, reader)
            if fused is None or (moved := _moved(eqns, norm, reader, fused)) is None:
                break
            eqns, norm = moved, fused
            readers.update(
                (var, fused) for var in fused.invars if isinstance(var, core.Var) and var in readers
            )
    return eqns


def _absorb(eqn: core.JaxprEqn, reader: core.JaxprEqn) -> core.JaxprEqn | None:
    """The norm's equation with its reader's in it, if the kernel can compute both."""
    norm, y = eqn.params["norm"], eqn.outvars[0]
    if norm.is_rows or norm.relu or [var.aval for var in reader.outvars] != [y.aval]:
        return None
    others = [var for var in reader.invars if var is not y]
    if reader.primitive is lax.mul_p and not type_of(others[0]).shape and not norm.readers:
        role = "factor"
    elif reader.primitive is lax.add_p and others[0].aval == y.aval and "addend" not in norm.names:
        role = "addend"
    elif not others and _is_relu(reader):
        role = "relu"
    else:
        return None
    index = [var is y for var in reader.invars].index(True)
    norm = dataclasses.replace(
        norm,
        names=(*norm.names, role) if others else norm.names,
        readers=(*norm.readers, _Reader(role, reader, index)),
    )
    invars, outvars = [*eqn.invars, *others], [*reader.outvars, *eqn.outvars[1:]]
    return eqn.replace(invars=invars, outvars=outvars, params={"norm": norm})


def _moved(
    eqns: list[core.JaxprEqn], norm: core.JaxprEqn, reader: core.JaxprEqn, fused: core.JaxprEqn
) -> list[core.JaxprEqn] | None:
    """With `fused` in the reader's place, and whatever uses the norm's statistics below that."""
    start, end = (list(map(id, eqns)).index(id(eqn)) for eqn in (norm, reader))
    waiting, above, below = set(map(id, norm.outvars[1:])), [], []
    for eqn in eqns[start + 1 : end]:
        if waiting.isdisjoint(map(id, eqn.invars)):
            above.append(eqn)
        else:
            waiting.update(map(id, eqn.outvars))
            below.append(eqn)
    if not waiting.isdisjoint(map(id, fused.invars)) or any(eqn.effects for eqn in below):
        return None
    return [*eqns[:start], *above, fused, *below, *eqns[end + 1 :]]


def _is_relu(eqn: core.JaxprEqn) -> bool:
    """Whether its value and its derivatives are made of the same operations as `jax.nn.relu`'s."""
    if eqn.primitive is not custom_jvp_call_p or eqn.effects:
        return False

    def theirs(x: jax.Array) -> jax.Array:
        return jaxpr.bind(eqn, x)[0]

    def agree(order: int) -> bool:
        with eqn.ctx.manager:
            a, b = (_derivative(fn, order, type_of(eqn.invars[0])) for fn in (theirs, jax.nn.relu))
        return not a.effects and expressions(a) == expressions(b)

    if not agree(0):
        return False
    try:
        return agree(2)  # A rule also computes the value again, by a function with its own rule.
    except Exception:
        return False  # The user's rule raises. It will again, if it is ever needed.


def _derivative(fn: Form, order: int, aval: ShapedArray) -> core.Jaxpr:
    """The value of `fn` and all its tangents up to that order."""

    def with_tangents(fn: Form) -> Form:
        return lambda *args: jax.jvp(fn, args[: len(args) // 2], args[len(args) // 2 :])

    for _ in range(order):
        fn = with_tangents(fn)
    return jax.make_jaxpr(fn)(*[aval] * 2**order).jaxpr


fuse_norms = Rewriter(whole=_fuse_all)
