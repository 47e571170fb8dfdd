"""Batch, layer, RMS and group normalisation. They differ in the axes that they reduce."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxreg._core import checks
from jaxreg._core.checks import Axes, AxisName
from jaxreg._core.sharding import mapped_axes
from jaxreg._norm.formula import Formula, IndexGroups, affine, inverse_deviation, normalize
from jaxreg._norm.operands import aligned_mask, channel_axis, per_feature, scale_and_bias
from jaxreg._norm.renorm import Limits, checked_limits, correction, folded, may_correct


class BatchStats(NamedTuple):
    """The running statistics of `batch_norm`, as a named tuple.

    Attributes:
      mean: The running mean of each feature.
      var: The running variance of each feature.

    Example:
      >>> import jax.numpy as jnp, jaxreg
      >>> stats = jaxreg.BatchStats(mean=jnp.array([3.0]), var=jnp.array([4.0]))
      >>> y, _ = jaxreg.batch_norm(jnp.array([[7.0]]), stats, use_running_average=True)
      >>> round(y.item(), 3)
      2.0
    """

    mean: jax.Array
    var: jax.Array


def init_batch_stats(num_features: int) -> BatchStats:
    """The running statistics of `batch_norm` before any batch.

    Args:
      num_features: The length of the feature axis.

    Returns:
      A `BatchStats` with mean 0 and variance 1, in float32.

    Example:
      >>> import jaxreg
      >>> jaxreg.init_batch_stats(2).var.tolist()
      [1.0, 1.0]
    """
    size = checks.count("num_features", num_features)
    return BatchStats(jnp.zeros(size, jnp.float32), jnp.ones(size, jnp.float32))


def batch_norm(
    x: ArrayLike,
    stats: BatchStats,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    use_running_average: bool,
    axis: Axes = -1,
    momentum: float = 0.99,
    epsilon: float = 1e-5,
    unbiased_running_var: bool = False,
    renorm: Limits | None = None,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: IndexGroups = None,
    use_fast_variance: bool = False,
    dtype: DTypeLike | None = None,
) -> tuple[jax.Array, BatchStats]:
    """Batch norm: `scale * (x - mean) / sqrt(var + epsilon) + bias`, across the batch.

    In training, `mean` and `var` are the batch's, and each running statistic becomes
    `momentum * old + (1 - momentum) * new`, unless the batch is empty or not finite. At inference
    they are the running statistics.

    Args:
      x: The input. Statistics are taken over every axis but `axis`.
      stats: The running statistics, from `init_batch_stats` or the previous call.
      use_running_average: True to normalise with `stats`, as at inference. It must be static.
      axis: The feature axis.
      momentum: The share of the old statistics that an update keeps. PyTorch's 0.1 is 0.9 here.
      unbiased_running_var: Whether the running variance divides by `n - 1`, as PyTorch's does.
      renorm: `(r_max, d_max)` for batch renormalisation. In training, the normalised `x̂` becomes
        `r * x̂ + d`, where `r` and `d` get no gradient and turn it into what inference would give.
        `r` is clipped to `[1 / r_max, r_max]` and `d` to `[-d_max, d_max]`. Both limits may be
        traced, and `(1, 0)` is plain batch norm.
      scale, bias, epsilon, mask, axis_name, axis_index_groups, use_fast_variance, dtype: As in
        `layer_norm`.

    Returns:
      The output and the new statistics.

    Example:
      >>> import jax.numpy as jnp, jaxreg
      >>> x, stats = jnp.array([[1.0], [1.0], [3.0], [3.0]]), jaxreg.init_batch_stats(1)
      >>> y, stats = jaxreg.batch_norm(x, stats, use_running_average=False, epsilon=0.0)
      >>> y.ravel().tolist()
      [-1.0, -1.0, 1.0, 1.0]

    References:
      Ioffe and Szegedy, 2015. Batch Normalization: Accelerating Deep Network Training by Reducing
      Internal Covariate Shift. https://arxiv.org/abs/1502.03167

      Ioffe, 2017. Batch Renormalization: Towards Reducing Minibatch Dependence in Batch-Normalized
      Models. https://arxiv.org/abs/1702.03275
    """
    x, dtype = _checked(x, dtype, epsilon)
    keep = checks.fraction("momentum", momentum)
    features = checks.axes("axis", axis, x.ndim)
    scale, bias = scale_and_bias(x, dtype, features, scale, bias)
    limits = None if renorm is None else checked_limits(renorm)
    running_mean = per_feature("stats.mean", stats[0], x, dtype, features)
    running_var = per_feature("stats.var", stats[1], x, dtype, features)
    if checks.flag("use_running_average", use_running_average):
        gain = inverse_deviation(running_var.real, epsilon, running_mean.dtype)
        y = affine(x.astype(gain.dtype) - running_mean, affine(gain, scale, None), bias)
        return y.astype(dtype), BatchStats(*stats)

    reduced = tuple(a for a in range(x.ndim) if a not in features)
    counted = _counted(x, mask, axis_name, axis_index_groups)
    formula = Formula(reduced, epsilon, dtype, use_fast_variance=use_fast_variance, **counted)
    count = formula.count(x)
    if isinstance(count, int) and count == 1:
        warnings.warn(
            f"Batch norm in training sees one value for each feature (x has shape {x.shape}), so "
            "it normalises to zero and passes no gradient. Use a larger batch, or LayerNorm.",
            stacklevel=2,
        )
    with jax.named_scope("jaxreg_batch_norm"):
        if limits is not None and may_correct(limits):
            # Measured first, so that the correction can be part of the scale and the bias.
            constant = lax.stop_gradient(x)
            _, mean, var = normalize(formula, features, constant, None, None, returns_stats=True)
            r, d = correction(mean, var, running_mean, running_var, epsilon, limits)
            scale, bias = folded(r, d, scale, bias)
        y, mean, var = normalize(formula, features, x, scale, bias, returns_stats=True)

    # One overflow would otherwise stay in the averages for ever.
    is_measured = jnp.isfinite(var).all() & (count > 0)

    def update(old: jax.Array, new: jax.Array) -> jax.Array:
        wide = jnp.promote_types(checks.at_least_float32(jnp.result_type(old)), new.dtype)
        old = jnp.asarray(old, wide).reshape(new.shape)
        new = keep * old + (1 - keep) * new.astype(wide)
        return jnp.where(is_measured, new, old).reshape(np.shape(stats[0]))

    bessel = count / jnp.maximum(count - 1.0, 1.0) if unbiased_running_var else 1.0
    return y, BatchStats(update(stats[0], mean), update(stats[1], var * bessel))


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    epsilon: float = 1e-6,
    mask: ArrayLike | None = None,
    feature_axis: Axes | None = None,
    scale_offset: float = 0.0,
    axis_name: AxisName = None,
    axis_index_groups: IndexGroups = None,
    use_fast_variance: bool = False,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Layer norm: `scale * (x - mean) / sqrt(var + epsilon) + bias`, within each example.

    The statistics are computed in at least float32, and stay accurate when the mean is far larger
    than the spread.

    Args:
      x: The input.
      scale: A factor for each feature, or None. It may also be any array that broadcasts to `x`,
        such as adaptive norm's `(batch, 1, features)`.
      bias: An offset, in the same forms.
      axis: The axes to take statistics over.
      epsilon: Added to the variance.
      mask: True for the entries that count in the statistics. It broadcasts to `x`.
      feature_axis: The axes along which `scale` has its entries. The default is `axis`.
      scale_offset: Added to a given `scale`, in at least float32. Pass 1.0 for Gemma's `1 + scale`.
      axis_name: The `shard_map` or `vmap` axis to take statistics across, weighted by count.
      axis_index_groups: Groups of devices along that axis, as in `lax.psum`.
      use_fast_variance: True for Flax's `E[x²] - E[x]²`, which fails when the mean is large.
      dtype: The dtype of the output. The default is that of `x`.

    Returns:
      The normalised array, of the shape of `x`.

    Example:
      >>> import jax.numpy as jnp, jaxreg
      >>> jaxreg.layer_norm(10_000 + jnp.array([1.0, 1.0, 3.0, 3.0]), epsilon=0.0).tolist()
      [-1.0, -1.0, 1.0, 1.0]

    References:
      Ba, Kiros and Hinton, 2016. Layer Normalization. https://arxiv.org/abs/1607.06450
    """
    x, dtype = _checked(x, dtype, epsilon)
    reduced, features = _reduced_and_features(x, axis, feature_axis)
    scale, bias = scale_and_bias(x, dtype, features, scale, bias, scale_offset)
    counted = _counted(x, mask, axis_name, axis_index_groups)
    formula = Formula(reduced, epsilon, dtype, use_fast_variance=use_fast_variance, **counted)
    with jax.named_scope("jaxreg_layer_norm"):
        return normalize(formula, features, x, scale, bias)[0]


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    epsilon: float = 1e-6,
    mask: ArrayLike | None = None,
    feature_axis: Axes | None = None,
    scale_offset: float = 0.0,
    axis_name: AxisName = None,
    axis_index_groups: IndexGroups = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """RMS norm: `scale * x / sqrt(mean(x²) + epsilon)`, within each example.

    It is layer norm with no centring and no bias. The mean square is computed in at least float32.

    Args:
      x: The input.
      epsilon: Added to the mean square.
      scale, axis, mask, feature_axis, scale_offset, axis_name, axis_index_groups, dtype: As in
        `layer_norm`.

    Returns:
      The normalised array, of the shape of `x`.

    Example:
      >>> import jax.numpy as jnp, jaxreg
      >>> x, scale = jnp.array([2.0, -2.0]), jnp.array([0.0, 0.5])
      >>> jaxreg.rms_norm(x, scale, scale_offset=1, epsilon=0).tolist()
      [1.0, -1.5]

    References:
      Zhang and Sennrich, 2019. Root Mean Square Layer Normalization.
      https://arxiv.org/abs/1910.07467
    """
    x, dtype = _checked(x, dtype, epsilon)
    reduced, features = _reduced_and_features(x, axis, feature_axis)
    scale, _ = scale_and_bias(x, dtype, features, scale, None, scale_offset)
    counted = _counted(x, mask, axis_name, axis_index_groups)
    formula = Formula(reduced, epsilon, dtype, centre=False, **counted)
    with jax.named_scope("jaxreg_rms_norm"):
        return normalize(formula, features, x, scale, None)[0]


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int,
    axis: Axes | None = None,
    epsilon: float = 1e-6,
    mask: ArrayLike | None = None,
    feature_axis: int = -1,
    scale_offset: float = 0.0,
    axis_name: AxisName = None,
    axis_index_groups: IndexGroups = None,
    use_fast_variance: bool = False,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Group norm: `scale * (x - mean) / sqrt(var + epsilon) + bias`, within groups of channels.

    Each example's channels are split into groups, and each group has its own `mean` and `var`,
    taken over its channels and all positions. They are computed in at least float32.

    Args:
      x: The input, with the batch on its first axis.
      num_groups: The number of groups, which must divide the number of channels.
      axis: The axes to take statistics over, which must include the channels. The default is every
        axis but the first.
      feature_axis: The axis of the channels: -1 for channels last, and 1 for channels first.
      scale, bias, epsilon, mask, scale_offset: As in `layer_norm`.
      axis_name, axis_index_groups, use_fast_variance, dtype: As in `layer_norm`.

    Returns:
      The normalised array, of the shape of `x`.

    Example:
      >>> import jax.numpy as jnp, jaxreg
      >>> x = jnp.array([[1.0, 3.0, 10.0, 14.0]])
      >>> jaxreg.group_norm(x, num_groups=2, epsilon=0.0).tolist()
      [[-1.0, 1.0, -1.0, 1.0]]

    References:
      Wu and He, 2018. Group Normalization. https://arxiv.org/abs/1803.08494
    """
    x, dtype = _checked(x, dtype, epsilon)
    channel = channel_axis(feature_axis, x.ndim)
    reduced = checks.axes("axis", (*range(1, x.ndim), channel) if axis is None else axis, x.ndim)
    if channel not in reduced:
        raise ValueError(f"axis={axis!r} leaves out the channels. Include axis {feature_axis}.")
    if x.shape[channel] % checks.count("num_groups", num_groups):
        raise ValueError(
            f"num_groups={num_groups} does not divide the {x.shape[channel]} channels on axis "
            f"{feature_axis}. Use a divisor, or name the channels' axis as feature_axis."
        )
    scale, bias = scale_and_bias(x, dtype, (channel,), scale, bias, scale_offset)
    counted = _counted(x, mask, axis_name, axis_index_groups)
    formula = Formula(
        reduced,
        epsilon,
        dtype,
        groups=int(num_groups),
        channel_axis=channel,
        use_fast_variance=use_fast_variance,
        **counted,
    )
    with jax.named_scope("jaxreg_group_norm"):
        return normalize(formula, (channel,), x, scale, bias)[0]


def _checked(x: ArrayLike, dtype: DTypeLike | None, epsilon: float) -> tuple[jax.Array, np.dtype]:
    """The input, and the dtype of the output."""
    if isinstance(epsilon, int | float) and not epsilon >= 0:
        raise ValueError(f"epsilon={epsilon} is negative. Pass a small value such as 1e-5.")
    x = checks.array("x", x)
    dtype = checks.inexact(x.dtype) if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    return x.astype(x.dtype), dtype  # The cast drops a weak type.


def _reduced_and_features(
    x: jax.Array, axis: Axes, feature_axis: Axes | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    reduced = checks.axes("axis", axis, x.ndim)
    if feature_axis is None:
        return reduced, reduced
    return reduced, checks.axes("feature_axis", feature_axis, x.ndim)


def _counted(
    x: jax.Array, mask: ArrayLike | None, axis_name: AxisName, groups: IndexGroups
) -> dict[str, Any]:
    """The fields of a `Formula` that say which entries count."""
    # Over an Auto or Explicit axis the program sees the whole batch, so a plain sum is global.
    mapped = mapped_axes(x, axis_name) or None
    return {
        "mask": aligned_mask(mask, x),
        "axis_name": mapped,
        "axis_index_groups": mapped and groups,
    }
