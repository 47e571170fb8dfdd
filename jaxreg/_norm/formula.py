"""The formula of every normalisation, and when a kernel can stand in for it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxreg._core import checks
from jaxreg._core.checks import AxisName
from jaxreg._cpu import library
from jaxreg._cpu import norm as kernel

# A scale, a bias or a mask, with the rank of the input.
Operand = jax.Array | None
IndexGroups = Sequence[Sequence[int]] | None
Total = TypeVar("Total", int, jax.Array)


@dataclasses.dataclass(frozen=True)
class Formula:
    """`scale * (x - mean) / sqrt(var + epsilon) + bias`, with statistics over the `reduced` axes.

    With `groups`, `channel_axis` is cut into that many runs, and each has statistics of its own.
    They count the entries where `mask` holds, on all devices along `axis_name`.
    """

    reduced: tuple[int, ...]
    epsilon: float
    dtype: DTypeLike
    centre: bool = True
    groups: int | None = None
    channel_axis: int = -1
    mask: Operand = None
    axis_name: AxisName = None
    axis_index_groups: IndexGroups = None
    use_fast_variance: bool = False

    def __call__(self, x: jax.Array, scale: Operand, bias: Operand) -> tuple[jax.Array, ...]:
        """The output, and the mean and variance as constants. Operands have the rank of `x`."""
        if self.groups is not None:
            return self._in_groups(x, scale, bias)
        x = x.astype(statistics_dtype(x.dtype, self.dtype))
        # A zero cotangent times a NaN is a NaN, so padding must stay finite at every step.
        x = self._padding(lambda x: jnp.where(jnp.isfinite(x), x, 0), x)
        mean, var, centred, drift = self._moments(x)
        gain = self._gain(var, centred, drift)
        if (
            self.mask is None
            and scale is not None
            and bias is not None
            and scale.shape == bias.shape == gain.shape
        ):
            # Folded into the bias, the mean's gradient shares the bias's reduction.
            y = affine(centred, gain * scale, bias - drift * gain * scale)
        else:
            y = affine(self._padding(jnp.nan_to_num, centred * gain - drift * gain), scale, bias)
        y = self._padding(jnp.nan_to_num, y.astype(self.dtype))
        return y, lax.stop_gradient(mean), lax.stop_gradient(var)

    def count(self, x: jax.Array) -> int | jax.Array:
        """How many entries each statistic covers. A Python number unless there is a mask."""
        if self.mask is None:
            return self._across_devices(math.prod(x.shape[axis] for axis in self.reduced))
        valid = self._sum(jnp.ones_like(x, jnp.int32))
        return valid.astype(checks.at_least_float32(x.real.dtype))

    def _moments(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """The mean, the biased variance, and `x - mean` as `centred - drift`.

        `drift` is zero, and carries the mean's derivative. Kept apart, it spares a pass over `x`.
        """
        mean_of = functools.partial(_share, count=self.count(x))
        if not self.centre:
            power = mean_of(self._sum_of_squares(x))
            return jnp.zeros_like(power), power, x, jnp.zeros_like(power, x.dtype)
        if self.use_fast_variance:
            mean = mean_of(self._sum(x))
            var = mean_of(self._sum_of_squares(x)) - _real_product(mean, mean)
            return mean, _not_negative(var), x - mean, jnp.zeros_like(mean)
        # The corrected two-pass formula. The result is the same for any pivot, so no gradient
        # flows through it. What the pivot lacks of the mean, after rounding, is `offset`.
        pivot = _settled(mean_of(self._sum(lax.stop_gradient(x))))
        shifted = x - pivot
        total = self._sum(shifted)
        offset = _settled(mean_of(total))
        var = mean_of(self._sum_of_squares(shifted) - _real_product(total, offset))
        fixed = lax.stop_gradient(offset)
        return pivot + offset, _not_negative(var), shifted - fixed, offset - fixed

    def _gain(self, var: jax.Array, centred: jax.Array, drift: jax.Array) -> jax.Array:
        """`1 / sqrt(var + epsilon)`, with the factors of its derivative applied one by one.

        Its derivative by `var` holds `var ** -1.5`, which underflows once values pass 1e13.
        """
        gain = lax.stop_gradient(inverse_deviation(var, self.epsilon, var.dtype))
        # With all of the gain, XLA:CPU would store the normalised values to share them.
        root = jnp.sqrt(gain)
        squares = _share(self._sum(_half_square(self._valid(centred), root)), self.count(centred))
        unit_var = 2 * gain * root * (squares - _half_square(drift, root))
        # With a second rsqrt here, ONNX Runtime 1.32 fails to load the converted graph.
        return (gain / lax.sqrt(_one(unit_var + self.epsilon * gain * gain))).astype(centred.dtype)

    def _in_groups(self, x: jax.Array, scale: Operand, bias: Operand) -> tuple[jax.Array, ...]:
        at = self.channel_axis % x.ndim

        def grouped(value: jax.Array) -> jax.Array:
            shape = value.shape
            groups = self.groups if self.groups and shape[at] == x.shape[at] else 1
            return value.reshape(*shape[:at], groups, shape[at] // groups, *shape[at + 1 :])

        scale, bias, mask = jax.tree.map(grouped, (scale, bias, self.mask))
        reduced = tuple(axis if axis < at else axis + 1 for axis in self.reduced)
        within = dataclasses.replace(self, reduced=reduced, groups=None, mask=mask)
        y, *stats = within(grouped(x), scale, bias)
        return y.reshape(x.shape), *stats

    def _padding(self, fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """Applies `fn` where the mask does not hold."""
        return x if self.mask is None else jnp.where(self.mask, x, fn(x))

    def _valid(self, x: jax.Array) -> jax.Array:
        return x if self.mask is None else jnp.where(self.mask, x, 0)

    def _sum(self, x: jax.Array) -> jax.Array:
        return self._across_devices(self._valid(x).sum(self.reduced, keepdims=True))

    def _sum_of_squares(self, x: jax.Array) -> jax.Array:
        x = self._valid(x)  # before squaring, which could overflow
        square = _real_product(x, x) if jnp.iscomplexobj(x) else lax.square(x)
        return self._across_devices(square.sum(self.reduced, keepdims=True))

    def _across_devices(self, total: Total) -> Total:
        if self.axis_name is None:
            return total
        return lax.psum(total, self.axis_name, axis_index_groups=self.axis_index_groups)


def normalize(
    formula: Formula,
    features: tuple[int, ...],
    x: jax.Array,
    scale: Operand,
    bias: Operand,
    *,
    returns_stats: bool = False,
) -> Sequence[jax.Array]:
    """`formula(x, scale, bias)`, of which only the output is wanted unless `returns_stats`."""
    # On the path "off" the trace holds only JAX's own primitives, which a converter can read.
    may_use_kernel = library.cpu_path() != "off" and _is_plain(formula, x)
    layout = _layout(formula, features, x.shape) if may_use_kernel else None
    if layout is None or (returns_stats and layout[0][1] == 1):
        return formula(x, scale, bias)
    shape, groups = layout
    norm = kernel.Norm(formula, shape, groups, formula.epsilon, formula.centre, returns_stats)
    if all(value is None or _is_vector(value, features, x, shape[2]) for value in (scale, bias)):
        return kernel.apply(norm, x, scale, bias)
    # The kernel only normalises, and in float32, so that the output is still rounded once.
    bare = dataclasses.replace(norm, formula=dataclasses.replace(formula, dtype=jnp.float32))
    unit, *stats = kernel.apply(bare, x, None, None)
    return affine(unit, scale, bias).astype(formula.dtype), *stats


def _is_vector(value: jax.Array, features: tuple[int, ...], x: jax.Array, channels: int) -> bool:
    """Whether `value` has one entry for each of a kernel's channels, and they are the features."""
    per_feature = tuple(size if axis in features else 1 for axis, size in enumerate(x.shape))
    return value.shape == per_feature and value.size == channels and features[-1] == x.ndim - 1


def _is_plain(formula: Formula, x: jax.Array) -> bool:
    return (
        formula.mask is None
        and formula.axis_name is None
        and not formula.use_fast_variance
        and isinstance(formula.epsilon, int | float)
        and {x.dtype, jnp.dtype(formula.dtype)} <= set(library.FLOATS)
        and all(isinstance(size, int) for size in x.shape)
    )


def _layout(
    formula: Formula, features: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[tuple[int, int, int], int] | None:
    """`x` as (samples, positions, channels) and the number of groups, or None."""
    axes, reduced = tuple(range(len(shape))), formula.reduced
    first_feature, first_reduced = len(shape) - len(features), len(shape) - len(reduced)
    if formula.groups and features != axes[-1:] and reduced == axes[features[0] :]:
        # With channels first each group lies in one run, which is a row of a layer norm.
        samples, size = math.prod(shape[:first_reduced]), math.prod(shape[first_reduced:])
        return (samples * formula.groups, 1, size // formula.groups), 1
    if not features or features != axes[first_feature:]:
        return None
    channels = math.prod(shape[first_feature:])
    if reduced == axes[:first_feature] and formula.centre:  # batch norm
        return (1, math.prod(shape[:first_feature]), channels), channels
    if reduced != axes[first_reduced:] or first_reduced > first_feature:
        return None
    positions, groups = math.prod(shape[first_reduced:first_feature]), formula.groups or 1
    is_rows = positions == groups == 1
    if is_rows or (formula.centre and positions > 1):
        return (math.prod(shape[:first_reduced]), positions, channels), groups
    return None


def statistics_dtype(input_dtype: DTypeLike, output_dtype: DTypeLike) -> np.dtype:
    return jnp.promote_types(*map(checks.at_least_float32, (input_dtype, output_dtype)))


def inverse_deviation(var: jax.Array, epsilon: ArrayLike, dtype: DTypeLike) -> jax.Array:
    # A variance that overflowed would otherwise turn the output into zeros.
    return lax.rsqrt(jnp.where(var == jnp.inf, jnp.nan, var) + epsilon).astype(dtype)


def affine(unit: jax.Array, scale: Operand, bias: Operand) -> jax.Array:
    y = unit if scale is None else unit * scale
    return y if bias is None else y + bias


def _share(total: jax.Array, count: int | jax.Array) -> jax.Array:
    if isinstance(count, int):
        return total / float(max(count, 1))
    return total / jnp.maximum(count, 1).astype(total.dtype)


def _real_product(a: jax.Array, b: jax.Array) -> jax.Array:
    return a.real * b.real + a.imag * b.imag if jnp.iscomplexobj(a) else a * b


@jax.custom_jvp
def _half_square(x: jax.Array, gain: jax.Array) -> jax.Array:
    """`gain * |x|² / 2` for a constant gain, which its derivative multiplies into `x` first."""
    return _real_product(gain.astype(x.dtype) * x, x) / 2


@_half_square.defjvp
def _half_square_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    x, gain = primals
    return _half_square(x, gain), _real_product(x * gain.astype(x.dtype), tangents[0])


def _mends_rounding(fn: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """`fn` would be the identity in exact arithmetic, so it gets the identity's derivatives."""
    mend = jax.custom_jvp(fn)
    mend.defjvp(lambda primals, tangents: (mend(*primals), tangents[0]))
    return mend


@_mends_rounding
def _one(unit_var: jax.Array) -> jax.Array:
    """It is known, so the forward pass need not compute it."""
    return jnp.ones_like(unit_var)


def _not_negative(var: jax.Array) -> jax.Array:
    return jnp.where(var < 0, 0, var)


@_mends_rounding
def _settled(mean: jax.Array) -> jax.Array:
    """Drops a mean's last two bits, which depend on how XLA fuses its division.

    Else `x - mean` could be rounded in one use and not in another. Equal values also get their
    exact mean back, and so normalise to exactly zero.
    """
    if jnp.iscomplexobj(mean):
        return lax.complex(_settled(mean.real), _settled(mean.imag))
    bits = jnp.finfo(mean.dtype)
    return lax.reduce_precision(mean, bits.nexp, bits.nmant - 2)
