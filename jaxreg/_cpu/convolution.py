"""Keeps convolutions fast inside `cond` and `scan` on a CPU (jax-ml/jax#12868).

XLA:CPU moves a convolution into the one layout that it has kernels for only in the entry
computation. Anywhere else a gradient convolution runs as a scalar loop, some 20 times slower.
Here each convolution of a traced branch becomes a stand-in, which a CPU lowers in that layout or
as a native kernel. tests/cpu/test_convolution_rewrite.py fails once XLA no longer needs this.

The kernels are our own, and not oneDNN's, for three reasons:

- Speed. oneDNN has no Winograd for x86, which is what makes the 3x3 convolutions of a residual
  network faster here than in PyTorch, which calls oneDNN. It leads a little on wide 1x1 ones.
- Size. Its package is 14 MB compressed. All of our kernels take under 1 MB.
- Threads. Its usual build runs on OpenMP, whose threads would fight XLA's for the same cores. One
  that takes XLA's pool would have to be compiled at every install.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import custom_jvp_call_p, custom_vjp_call_p, jit_p
from jax.sharding import NamedSharding, PartitionSpec

from jaxreg._cpu import library
from jaxreg._cpu.centring import Reading
from jaxreg._cpu.norm import norm_p
from jaxreg._jax.backend import Form, Param
from jaxreg._jax.flat import flattened
from jaxreg._jax.jaxpr import bind
from jaxreg._jax.primitives import stand_in
from jaxreg._jax.rewriting import Atom, Rewriter, inline, sole_readers, type_of

_native_p = lax.conv_general_dilated_p
_ONES = (1, 1)
_TILE = 4  # The side of Winograd's tile of outputs.
_MAX_WEIGHTS = 2**17  # More leave the L2 cache, and then gain little on XLA, or lose.
# A weight gradient is a convolution whose kernel is a whole batch of cotangents. Summing it over
# pieces that fit the L2 cache can halve its time. The kernel of JAX 0.12 is faster without.
_USE_PIECES = jax.__version_info__ < (0, 12)
_KERNEL_BYTES = 512 * 1024
_MIN_FEATURES = 4


def _swap(eqn: core.JaxprEqn, has_convolution: bool) -> list[core.JaxprEqn]:
    if eqn.primitive is _native_p:
        return [eqn.replace(primitive=convolution_p)]
    if not has_convolution or eqn.primitive not in _CUSTOM_RULES:
        return [eqn]
    # A rule that asks which tangents are zero would get another answer through a wrapper.
    if eqn.params["num_consts"] or eqn.params["symbolic_zeros"] or eqn.effects:
        return [eqn]
    # A custom derivative is Python that runs later, so it needs a rule that swaps it then.
    return inline(_CUSTOM_RULES[eqn.primitive](functools.partial(bind, eqn)), eqn)


def _swapping(fn: Form) -> Form:
    return lambda *args: swap_convolutions.call(lambda: fn(*args))


def _custom_jvp(fn: Form) -> Form:
    wrapped = jax.custom_jvp(_swapping(fn))
    wrapped.defjvp(_swapping(functools.partial(jax.jvp, fn)))
    return wrapped


def _custom_vjp(fn: Form) -> Form:
    wrapped = jax.custom_vjp(_swapping(fn))
    wrapped.defvjp(_swapping(functools.partial(jax.vjp, fn)), _swapping(lambda vjp, ct: vjp(ct)))
    return wrapped


_CUSTOM_RULES: dict[core.Primitive, Callable[[Form], Form]] = {
    custom_jvp_call_p: _custom_jvp,
    custom_vjp_call_p: _custom_vjp,
}


def _mark_normalised(eqns: list[core.JaxprEqn], outputs: Sequence[Atom]) -> list[core.JaxprEqn]:
    """Marks each convolution that only a norm reads, if the norm measures all of its positions.

    Winograd's rounding spreads over a tile, so an output would see inputs outside its window, and
    an exact zero would become noise. Such a norm already couples every position, and shifts every
    zero.
    """
    candidates = [eqn for eqn in eqns if eqn.primitive is convolution_p and _is_whole(eqn)]
    if not candidates:
        return eqns
    readers = sole_readers(eqns, outputs)
    values, steps, results = flattened(eqns, outputs, _jitted)
    reading = Reading(steps, results)

    def is_normalised(eqn: core.JaxprEqn) -> bool:
        y, positions = eqn.outvars[0], eqn.params["dimension_numbers"].out_spec[2:]
        reader = readers.get(y)
        if reader is None or reader.primitive is not norm_p:
            return reading.is_centred(values[y], positions)
        norm = reader.params["norm"]  # One with a mask is never `norm_p`.
        return reader.invars[0] is y and all(norm.measures(type_of(y).shape, a) for a in positions)

    marked = {id(eqn) for eqn in candidates if is_normalised(eqn)}
    return [eqn.replace(primitive=normalised_p) if id(eqn) in marked else eqn for eqn in eqns]


def _jitted(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """A custom derivative stays closed, since its gradient may couple nothing."""
    return eqn.params["jaxpr"] if eqn.primitive is jit_p else None


def _is_whole(eqn: core.JaxprEqn) -> bool:
    """No norm couples an input that is cropped away, or a tap that meets nothing but padding."""
    x_spec, _, y_spec = eqn.params["dimension_numbers"]
    x, y = type_of(eqn.invars[0]).shape, type_of(eqn.outvars[0]).shape
    if len(y) != 4 or not all(type(size) is int for size in (*x, *y)):
        return False  # No kernel serves it.
    sides = [x[axis] for axis in x_spec[2:]] + [y[axis] for axis in y_spec[2:]]
    return min(sides) >= _TILE and np.min(eqn.params["padding"]) >= 0


def _kernel(may_tile: bool, lhs: jax.Array, rhs: jax.Array, **params: Param) -> jax.Array | None:
    """A native kernel for a 2-D convolution or one of its gradients."""
    out = convolution_p.abstract_eval(jax.typeof(lhs), jax.typeof(rhs), **params)[0]
    is_grouped = params["feature_group_count"] * params["batch_group_count"] > 1
    dtypes = {lhs.dtype, rhs.dtype, out.dtype}
    if lhs.ndim != 4 or is_grouped or not out.size or not dtypes <= set(library.FLOATS):
        return None
    # Each spec lists the axes of the batch, the features, the height and the width.
    specs = params["dimension_numbers"]
    # JAX writes a weight gradient as a convolution with the batch and the features exchanged.
    is_weight_grad = specs[0][1] < specs[0][0]
    orders = (
        [(1, 2, 3, 0), (1, 2, 3, 0), (2, 3, 0, 1)]
        if is_weight_grad
        else [(0, 2, 3, 1), (2, 3, 1, 0), (0, 2, 3, 1)]
    )
    axes = [[spec[i] for i in order] for spec, order in zip(specs, orders, strict=True)]
    a, b = lhs.transpose(axes[0]).astype(jnp.float32), rhs.transpose(axes[1]).astype(jnp.float32)
    c = jax.ShapeDtypeStruct([out.shape[axis] for axis in axes[2]], jnp.float32)
    names = ("window_strides", "lhs_dilation", "rhs_dilation")
    strides, lhs_dilation, rhs_dilation = (tuple(params[name]) for name in names)
    padding = np.array([low for low, _ in params["padding"]], np.int64)

    if is_weight_grad and strides == lhs_dilation == _ONES:
        target, strides, w, y = "conv_weight_grad", rhs_dilation, c.shape, b.shape
    elif not is_weight_grad and lhs_dilation == rhs_dilation == _ONES:
        target, w, y = "conv", b.shape, c.shape  # So is an input gradient at stride 1.
    elif not is_weight_grad and strides == rhs_dilation == _ONES:
        b, padding = b[::-1, ::-1].swapaxes(2, 3), np.array(b.shape[:2]) - 1 - padding
        target, strides, w, y = "conv_input_grad", lhs_dilation, b.shape, a.shape
    else:
        return None
    # Winograd rounds a few times more than a plain sum, so a request for precision rules it out.
    may_round = params["precision"] in (None, (lax.Precision.DEFAULT,) * 2)
    method = _method(w, y, strides, may_tile and may_round)
    if method is None:
        return None
    geometry: dict[str, Param] = {"strides": np.array(strides, np.int64), "padding": padding}
    result = library.call(target, c, a, b, winograd=method == "winograd", **geometry)
    return result.astype(out.dtype).transpose(np.argsort(axes[2]).tolist())


def _method(
    w: Sequence[int], y: Sequence[int], strides: Sequence[int], may_tile: bool
) -> str | None:
    """The kernel for those shapes, or None where `benchmarks.kernels` finds no clear gain."""
    window, channels, pixels = w[:2], w[2:], math.prod(y[:3])
    if window not in ((1, 1), (3, 3)) or max(strides) > 2:
        return None
    # Transforming or reordering the weights pays only over enough channels and pixels.
    pays = min(channels) >= 8 and pixels >= max(channels)
    if window == (3, 3) and strides == _ONES and pays:
        return "winograd" if may_tile else "direct"
    return "direct" if math.prod(w) <= _MAX_WEIGHTS else None


def _for_xla(lhs: jax.Array, rhs: jax.Array, **params: Param) -> jax.Array | None:
    """Any convolution, in the form that XLA:CPU runs fastest."""
    convolve: Form = functools.partial(_channels_last, **params)
    if params["batch_group_count"] > 1 and any(jax.typeof(lhs).sharding.spec):
        return None  # Its groups cannot be merged into an axis that is split between devices.
    # Slicing a sharded batch would move it between devices.
    if not jax.typeof(rhs).sharding.mesh.empty or not all(isinstance(n, int) for n in lhs.shape):
        return convolve(lhs, rhs)
    lhs_axis, rhs_axis = (spec[1] for spec in params["dimension_numbers"][:2])
    result = jax.eval_shape(convolve, lhs, rhs)
    is_grouped = params["feature_group_count"] * params["batch_group_count"] > 1
    size = _piece_size(rhs, rhs.shape[rhs_axis], result) if _USE_PIECES and not is_grouped else None
    if size is None:
        return convolve(lhs, rhs)

    def add_piece(index: jax.Array, total: jax.Array) -> jax.Array:
        return total + convolve(
            lax.dynamic_slice_in_dim(lhs, index * size, size, lhs_axis),
            lax.dynamic_slice_in_dim(rhs, index * size, size, rhs_axis),
        )

    pieces = rhs.shape[rhs_axis] // size
    return lax.fori_loop(0, pieces, add_piece, jnp.zeros(result.shape, result.dtype))


def _piece_size(rhs: jax.Array, features: int, result: jax.ShapeDtypeStruct) -> int | None:
    """How many input features to contract at a time, or None for all at once."""
    if result.dtype.itemsize < 4 or rhs.size == 0:  # A sum in 16 bits would lose accuracy.
        return None
    per_feature = rhs.size // features
    # Each piece also costs a pass over the result, so it must not be the smaller of the two.
    limit = max(_KERNEL_BYTES // rhs.dtype.itemsize, result.size, _MIN_FEATURES * per_feature)
    if rhs.size <= limit:
        return None
    sizes = range(_MIN_FEATURES, limit // per_feature + 1)
    return max((n for n in sizes if features % n == 0), default=None)


def _channels_last(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    out_sharding: NamedSharding | None,
    **params: Param,
) -> jax.Array:
    """Transposes to NHWC and HWIO, convolves without batch groups, and transposes back."""
    lhs_spec, rhs_spec, out_spec = dimension_numbers
    out_order = (out_spec[0], *out_spec[2:], out_spec[1])
    lhs = lhs.transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
    rhs = rhs.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
    if batch_group_count > 1:
        lhs = _batch_groups_to_features(lhs, batch_group_count)
    if out_sharding is not None:
        spec = (*out_sharding.spec, *[None] * lhs.ndim)
        out_sharding = out_sharding.update(spec=PartitionSpec(*(spec[axis] for axis in out_order)))
    last = lhs.ndim - 1
    nhwc, hwio = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    out = lax.conv_general_dilated_p.bind(
        lhs,
        rhs,
        dimension_numbers=lax.ConvDimensionNumbers(nhwc, hwio, nhwc),
        feature_group_count=feature_group_count * batch_group_count,
        batch_group_count=1,
        out_sharding=out_sharding,
        **params,
    )
    return out.transpose(np.argsort(out_order).tolist())


def _batch_groups_to_features(lhs: jax.Array, groups: int) -> jax.Array:
    """(groups * N, ..., C) to (N, ..., groups * C)."""
    lhs = lhs.reshape(groups, lhs.shape[0] // groups, *lhs.shape[1:])
    return lax.collapse(jnp.moveaxis(lhs, 0, -2), lhs.ndim - 2)


swap_convolutions = Rewriter(_swap, _mark_normalised)
convolution_p = stand_in("jaxreg_convolution", _native_p, _for_xla)
# A convolution that `_mark_normalised` has marked, or one of its derivatives.
normalised_p = stand_in("jaxreg_normalised_convolution", _native_p, _for_xla)
library.kernel_for(convolution_p)(functools.partial(_kernel, False))
library.kernel_for(normalised_p)(functools.partial(_kernel, True))
