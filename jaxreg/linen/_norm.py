"""Flax's normalisation layers, with a variance that stays accurate when the mean is large."""

import numbers
from dataclasses import field
from typing import Any, Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg._core import checks
from jaxreg._core.checks import Axes
from jaxreg._norm.formula import Operand
from jaxreg._norm.norm import BatchStats, batch_norm, group_norm, layer_norm, rms_norm
from jaxreg._norm.operands import channel_axis, checked_offset, own_or_given
from jaxreg._norm.renorm import Limits
from jaxreg.linen._arguments import resolve_flag

_Norm = nn.BatchNorm | nn.LayerNorm | nn.RMSNorm | nn.GroupNorm


def _feature_shape(x: ArrayLike, axes: Axes) -> list[int]:
    return [np.shape(x)[axis] for axis in checks.axes("feature axes", axes, np.ndim(x))]


def _refuse_width(module: _Norm, name: str, smallest: int) -> None:
    """NNX and PyTorch take the width or shape first. Linen finds it, and takes `name` there."""
    value = getattr(module, name)
    is_width = isinstance(value, numbers.Integral) and int(value) >= smallest
    if is_width or isinstance(value, tuple | list):
        raise TypeError(
            f"{type(module).__name__} has {name}={value}, which is its first argument. If that "
            "was meant as the width, leave it out: Linen takes the width from the input. "
            f"Otherwise pass {'a float' if name == 'epsilon' else 'True or False'}."
        )


def _initializer(module: _Norm, name: str) -> nn.initializers.Initializer:
    """Flax's, except that the default makes `scale_offset + scale` one."""
    init, offset = getattr(module, f"{name}_init"), getattr(module, "scale_offset", 0.0)
    if name == "scale" and checked_offset(offset) and init is nn.initializers.ones:
        return nn.initializers.constant(1 - offset)
    return init


def _arguments(
    module: _Norm, x: ArrayLike, feature_axes: Axes, mask: Operand, **given: ArrayLike | None
) -> dict[str, Any]:
    """Declares the parameters as Flax does, and returns what every norm function takes."""
    shape, params = _feature_shape(x, feature_axes), {}
    for name, value in given.items():
        if getattr(module, f"use_{name}"):
            own = module.param(name, _initializer(module, name), shape, module.param_dtype)
            params[name] = own_or_given(module, name, own, value)
        elif value is not None:
            params[name] = value
    return params | {
        "epsilon": module.epsilon,
        "mask": mask,
        # `init` usually runs outside the shard_map that binds the axis.
        "axis_name": None if module.is_initializing() else module.axis_name,
        "axis_index_groups": module.axis_index_groups,
        "dtype": module.dtype or checks.inexact(jnp.result_type(x, *params.values())),
    }


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm`, computed by `jaxreg.batch_norm`.

    It is a drop-in subclass, with Flax's arguments and variables. `use_fast_variance` is False by
    default, so the variance stays accurate when the mean is large. The running statistics skip a
    batch that is empty or not finite.

    Args:
      force_float32_reductions: False lets the running statistics be stored in a narrower dtype, as
        in Flax. They are always computed in at least float32.
      unbiased_running_var: Whether the running variance divides by `n - 1`, as PyTorch's does.
      frozen: True to normalise with the running statistics and never update them, in training too.
      renorm: `(r_max, d_max)` for batch renormalisation, as in `jaxreg.batch_norm`. It adds no
        variable. For a warm-up, pass traced limits here or to the call.

    Example:
      >>> import jax, jax.numpy as jnp, jaxreg.linen
      >>> norm = jaxreg.linen.BatchNorm(use_running_average=False, epsilon=0.0)
      >>> y, variables = norm.init_with_output(jax.random.key(0), jnp.array([[1.0], [3.0]]))
      >>> y.tolist()
      [[-1.0], [1.0]]
    """

    use_fast_variance: bool = False
    unbiased_running_var: bool = field(default=False, kw_only=True)
    frozen: bool = field(default=False, kw_only=True)
    renorm: Limits | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _refuse_width(self, "use_running_average", smallest=2)
        super().__post_init__()

    @classmethod
    def like_pytorch(cls, *, momentum: float = 0.1, **kwargs: Any) -> Self:
        """A layer that updates its statistics as PyTorch's does.

        Args:
          momentum: PyTorch's `momentum`: the share of the new statistics in an update.
          **kwargs: The constructor's other arguments.

        Returns:
          A layer with `1 - momentum` as its own momentum, and an unbiased running variance.
        """
        keep = cast(float, 1 - checks.fraction("momentum", momentum))
        return cls(momentum=keep, unbiased_running_var=True, **kwargs)

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        scale: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        renorm: Limits | None = None,
    ) -> jax.Array:
        """Normalises `x`, and in training updates the running statistics.

        Args:
          x: The input.
          use_running_average: True at inference, if the layer was not given it.
          mask, scale, bias: As in `LayerNorm.__call__`.
          renorm: Overrides the layer's limits. They may be traced.

        Returns:
          The normalised array, of the shape of `x`.
        """
        running = self.frozen or resolve_flag(self, "use_running_average", use_running_average)
        shape = _feature_shape(x, self.axis)
        dtype = jnp.float32 if self.force_float32_reductions else self.param_dtype
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, dtype)
        var = self.variable("batch_stats", "var", jnp.ones, shape, dtype)
        y, stats = batch_norm(
            x,
            BatchStats(mean.value, var.value),
            use_running_average=running,
            axis=self.axis,
            momentum=self.momentum,
            unbiased_running_var=self.unbiased_running_var,
            renorm=self.renorm if renorm is None else renorm,
            use_fast_variance=self.use_fast_variance,
            **_arguments(self, x, self.axis, mask, scale=scale, bias=bias),
        )
        if not running and not self.is_initializing():
            if not self.force_float32_reductions:
                dtype = jnp.result_type(mean.value, self.dtype or x)
                stats = BatchStats(*(value.astype(dtype) for value in stats))
            mean.value, var.value = stats
        return y


class LayerNorm(nn.LayerNorm):
    """`flax.linen.LayerNorm`, computed by `jaxreg.layer_norm`.

    It is a drop-in subclass, with Flax's arguments and variables. `use_fast_variance` is False by
    default, so the variance stays accurate when the mean is large.

    Args:
      force_float32_reductions: It has no effect: statistics are always in at least float32.
      scale_offset: Added to `scale`. With 1.0 the layer multiplies by Gemma's `1 + scale`, and
        `scale` starts at zero.

    Example:
      >>> import jax, jax.numpy as jnp, jaxreg.linen
      >>> norm = jaxreg.linen.LayerNorm(epsilon=0.0)
      >>> y, variables = norm.init_with_output(jax.random.key(0), jnp.array([1.0, 3.0]))
      >>> y.tolist()
      [-1.0, 1.0]
    """

    use_fast_variance: bool = False
    scale_offset: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        _refuse_width(self, "epsilon", smallest=1)
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: jax.Array | None = None,
        scale: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> jax.Array:
        """Normalises `x`.

        Args:
          x: The input.
          mask: True for the entries that count in the statistics. It broadcasts to `x`.
          scale: A factor that broadcasts to `x`, for a layer that learns none.
          bias: An offset that broadcasts to `x`, for a layer that learns none.

        Returns:
          The normalised array, of the shape of `x`.
        """
        return layer_norm(
            x,
            axis=self.reduction_axes,
            feature_axis=self.feature_axes,
            scale_offset=self.scale_offset,
            use_fast_variance=self.use_fast_variance,
            **_arguments(self, x, self.feature_axes, mask, scale=scale, bias=bias),
        )


class RMSNorm(nn.RMSNorm):
    """`flax.linen.RMSNorm`, computed by `jaxreg.rms_norm`.

    It is a drop-in subclass, with Flax's arguments and variables. The mean square is always
    computed in at least float32.

    Args:
      force_float32_reductions, scale_offset: As in `LayerNorm`.

    Example:
      >>> import jax, jax.numpy as jnp, jaxreg.linen
      >>> norm = jaxreg.linen.RMSNorm(epsilon=0.0)
      >>> y, variables = norm.init_with_output(jax.random.key(0), jnp.array([2.0, -2.0]))
      >>> y.tolist()
      [1.0, -1.0]
    """

    scale_offset: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        _refuse_width(self, "epsilon", smallest=1)
        super().__post_init__()

    @nn.compact
    def __call__(
        self, x: ArrayLike, *, mask: jax.Array | None = None, scale: ArrayLike | None = None
    ) -> jax.Array:
        """Normalises `x`, with the arguments of `LayerNorm.__call__`.

        Returns:
          The normalised array, of the shape of `x`.
        """
        return rms_norm(
            x,
            axis=self.reduction_axes,
            feature_axis=self.feature_axes,
            scale_offset=self.scale_offset,
            **_arguments(self, x, self.feature_axes, mask, scale=scale),
        )


class GroupNorm(nn.GroupNorm):
    """`flax.linen.GroupNorm`, computed by `jaxreg.group_norm`.

    It is a drop-in subclass, with Flax's arguments and variables. `use_fast_variance` is False by
    default, so the variance stays accurate when the mean is large.

    Args:
      feature_axis: The axis of the channels: -1 for channels last, and 1 for channels first.
      force_float32_reductions, scale_offset: As in `LayerNorm`.

    Example:
      >>> import jax, jax.numpy as jnp, jaxreg.linen
      >>> norm = jaxreg.linen.GroupNorm(num_groups=2, epsilon=0.0)
      >>> x = jnp.array([[1.0, 3.0, 10.0, 14.0]])
      >>> y, variables = norm.init_with_output(jax.random.key(0), x)
      >>> y.tolist()
      [[-1.0, 1.0, -1.0, 1.0]]
    """

    use_fast_variance: bool = False
    feature_axis: int = field(default=-1, kw_only=True)
    scale_offset: float = field(default=0.0, kw_only=True)

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: jax.Array | None = None,
        scale: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> jax.Array:
        """Normalises `x`, with the arguments of `LayerNorm.__call__`.

        Returns:
          The normalised array, of the shape of `x`.
        """
        groups, size = self.num_groups, self.group_size
        channels = np.shape(x)[channel_axis(self.feature_axis, np.ndim(x))]
        if groups is None and size and channels % size == 0:
            groups, size = channels // size, None
        if groups is None or size is not None:
            raise ValueError(
                f"num_groups={self.num_groups} and group_size={self.group_size}: set one to a "
                f"divisor of the {channels} channels, and the other to None."
            )
        return group_norm(
            x,
            num_groups=groups,
            axis=self.reduction_axes,
            feature_axis=self.feature_axis,
            scale_offset=self.scale_offset,
            use_fast_variance=self.use_fast_variance,
            **_arguments(self, x, self.feature_axis, mask, scale=scale, bias=bias),
        )
