"""Flax's normalisation layers, with a variance that stays accurate when the mean is large."""

import numbers
import warnings
from dataclasses import field
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg._functional import checks
from jaxreg._functional.norm import BatchStats, batch_norm, group_norm, layer_norm, rms_norm
from jaxreg._functional.norm_operands import channel_axis, checked_offset, own_or_given
from jaxreg.linen._arguments import resolve_flag


def _feature_shape(x: Any, axes: Any) -> list[int]:
    return [x.shape[axis] for axis in checks.axes("feature axes", axes, x.ndim)]


def _warn_if_width(module: Any) -> None:
    """NNX and PyTorch take the width first. Linen finds it from `x`, and takes something else."""
    name = "use_running_average" if isinstance(module, nn.BatchNorm) else "epsilon"
    value = getattr(module, name)
    if isinstance(value, numbers.Integral) and int(value) > 1:
        warnings.warn(
            f"{type(module).__name__} has {name}={value}, which is its first argument. If that "
            "was meant as the width, leave it out: Linen takes the width from the input.",
            stacklevel=2,
        )


def _initializer(module: Any, name: str) -> Any:
    """Flax's, except that the default makes `scale_offset + scale` one."""
    init, offset = getattr(module, f"{name}_init"), getattr(module, "scale_offset", 0.0)
    if name == "scale" and checked_offset(offset) and init is nn.initializers.ones:
        return nn.initializers.constant(1 - offset)
    return init


def _arguments(module: Any, x: Any, feature_axes: Any, mask: Any, **given: Any) -> dict[str, Any]:
    """Declares the parameters as Flax does, and returns what every norm function takes."""
    _warn_if_width(module)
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
    """`flax.linen.BatchNorm`, with two more fields.

    `frozen=True` always normalises with the running statistics and never updates them, whatever
    `use_running_average` says. `unbiased_running_var` is as in `jaxreg.batch_norm`.
    A call can bring a `scale` and `bias` that broadcast to `x`, if the layer learns none.
    """

    use_fast_variance: bool = False
    unbiased_running_var: bool = field(default=False, kw_only=True)
    frozen: bool = field(default=False, kw_only=True)

    @classmethod
    def like_pytorch(cls, *, momentum: float = 0.1, **kwargs: Any) -> Self:
        """A layer that updates its statistics as PyTorch's does, given PyTorch's `momentum`."""
        keep: Any = 1 - checks.fraction("momentum", momentum)
        return cls(momentum=keep, unbiased_running_var=True, **kwargs)

    @nn.compact
    def __call__(
        self,
        x: Any,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        scale: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> jax.Array:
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

    `scale_offset=1.0` multiplies by `1 + scale`, and `scale` then starts at zero. For adaptive
    norm, build it with `use_scale=False, use_bias=False`, and pass `scale` and `bias` to each call.
    """

    use_fast_variance: bool = False
    scale_offset: float = field(default=0.0, kw_only=True)

    @nn.compact
    def __call__(
        self,
        x: Any,
        *,
        mask: jax.Array | None = None,
        scale: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> jax.Array:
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

    `scale_offset=1.0` multiplies by Gemma's `1 + scale`, and `scale` then starts at zero. With
    `use_scale=False`, a call can bring a `scale` that broadcasts to `x`.
    """

    scale_offset: float = field(default=0.0, kw_only=True)

    @nn.compact
    def __call__(
        self, x: Any, *, mask: jax.Array | None = None, scale: ArrayLike | None = None
    ) -> jax.Array:
        return rms_norm(
            x,
            axis=self.reduction_axes,
            feature_axis=self.feature_axes,
            scale_offset=self.scale_offset,
            **_arguments(self, x, self.feature_axes, mask, scale=scale),
        )


class GroupNorm(nn.GroupNorm):
    """`flax.linen.GroupNorm`, computed by `jaxreg.group_norm`.

    `feature_axis=1` takes channels first. `scale_offset=1.0` multiplies by `1 + scale`, and `scale`
    then starts at zero. A call can bring a `scale` and `bias`, if the layer learns none.
    """

    use_fast_variance: bool = False
    feature_axis: int = field(default=-1, kw_only=True)
    scale_offset: float = field(default=0.0, kw_only=True)

    @nn.compact
    def __call__(
        self,
        x: Any,
        *,
        mask: jax.Array | None = None,
        scale: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> jax.Array:
        groups, size = self.num_groups, self.group_size
        channels = x.shape[channel_axis(self.feature_axis, x.ndim)]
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
