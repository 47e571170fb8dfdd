"""Flax's normalisation layers, with a variance that stays accurate when the mean is large."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxreg._functional import checks
from jaxreg._functional.norm import BatchStats, batch_norm, group_norm, layer_norm, rms_norm
from jaxreg._functional.norm_operands import checked_offset, own_or_given
from jaxreg.nnx._arguments import extends, resolve_flag


def _read(variable: Any, x: Any, axes: Any) -> Any:
    """NNX keeps a variable flat, however many feature axes it covers."""
    if variable is None:
        return None
    shape = [jnp.shape(x)[axis] for axis in checks.axes("feature axes", axes, jnp.ndim(x))]
    return variable[...].reshape(shape) if variable[...].size == math.prod(shape) else variable[...]


def _operands(module: Any, x: Any, axes: Any, **given: Any) -> tuple[Any, ...]:
    """`x` and the named variables after the module's `promote_dtype`, as Flax reads them."""
    values = (
        own_or_given(module, name, _read(getattr(module, name), x, axes), value)
        for name, value in given.items()
    )
    return tuple(module.promote_dtype((x, *values), dtype=module.dtype))


def _starting_at_one(kwargs: dict[str, Any], scale_offset: float) -> dict[str, Any]:
    """Flax's arguments, with a default `scale_init` that makes `scale_offset + scale` one."""
    offset = checked_offset(scale_offset)
    return {"scale_init": nnx.initializers.constant(1 - offset)} | kwargs if offset else kwargs


def _options(module: Any, mask: Any, *operands: Any) -> dict[str, Any]:
    present = (operand for operand in operands if operand is not None)
    return {
        "epsilon": module.epsilon,
        "mask": mask,
        "axis_name": module.axis_name,
        "axis_index_groups": module.axis_index_groups,
        "dtype": module.dtype or checks.inexact(jnp.result_type(*present)),
    }


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with two more arguments.

    `frozen=True` always normalises with the running statistics and never updates them, whatever
    `model.train()` or the call says. `unbiased_running_var` is as in `jaxreg.batch_norm`.
    A call can bring a `scale` and `bias` that broadcast to `x`, if the layer learns none.
    """

    @extends(nnx.BatchNorm)
    def __init__(
        self,
        *args: Any,
        use_fast_variance: bool = False,
        unbiased_running_var: bool = False,
        frozen: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, use_fast_variance=use_fast_variance, **kwargs)
        self.unbiased_running_var = unbiased_running_var
        self.frozen = frozen

    @classmethod
    def like_pytorch(cls, num_features: int, *, momentum: float = 0.1, **kwargs: Any) -> Self:
        """A layer that updates its statistics as PyTorch's does, given PyTorch's `momentum`."""
        keep = 1 - checks.fraction("momentum", momentum)
        return cls(num_features, momentum=keep, unbiased_running_var=True, **kwargs)

    def set_view(self, use_running_average: bool | None = None, frozen: bool | None = None) -> None:
        """Lets `nnx.view` switch the layer.

        Args:
          use_running_average: True for inference.
          frozen: True to keep the running statistics in training too.
        """
        super().set_view(use_running_average)
        if frozen is not None:
            self.frozen = frozen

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
        x, _, _, scale, bias = _operands(
            self, x, self.axis, mean=None, var=None, scale=scale, bias=bias
        )
        y, stats = batch_norm(
            x,
            BatchStats(_read(self.mean, x, self.axis), _read(self.var, x, self.axis)),
            scale,
            bias,
            use_running_average=running,
            axis=self.axis,
            momentum=self.momentum,
            unbiased_running_var=self.unbiased_running_var,
            use_fast_variance=self.use_fast_variance,
            **_options(self, mask, x, scale, bias),
        )
        if not running:
            for variable, value in zip((self.mean, self.var), stats, strict=True):
                variable[...] = value.astype(variable.dtype).reshape(variable.shape)
        return y


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, computed by `jaxreg.layer_norm`.

    `scale_offset=1.0` multiplies by `1 + scale`, and `scale` then starts at zero. For adaptive
    norm, build it with `use_scale=False, use_bias=False`, and pass `scale` and `bias` to each call.
    """

    @extends(nnx.LayerNorm)
    def __init__(
        self, *args: Any, use_fast_variance: bool = False, scale_offset: float = 0.0, **kwargs: Any
    ) -> None:
        kwargs = _starting_at_one(kwargs, scale_offset)
        super().__init__(*args, use_fast_variance=use_fast_variance, **kwargs)
        self.scale_offset = scale_offset

    def __call__(
        self,
        x: Any,
        *,
        mask: jax.Array | None = None,
        scale: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> jax.Array:
        operands = _operands(self, x, self.feature_axes, scale=scale, bias=bias)
        return layer_norm(
            *operands,
            axis=self.reduction_axes,
            feature_axis=self.feature_axes,
            scale_offset=self.scale_offset,
            use_fast_variance=self.use_fast_variance,
            **_options(self, mask, *operands),
        )


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, computed by `jaxreg.rms_norm`.

    `scale_offset=1.0` multiplies by Gemma's `1 + scale`, and `scale` then starts at zero. With
    `use_scale=False`, a call can bring a `scale` that broadcasts to `x`.
    """

    @extends(nnx.RMSNorm)
    def __init__(self, *args: Any, scale_offset: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **_starting_at_one(kwargs, scale_offset))
        self.scale_offset = scale_offset

    def __call__(
        self, x: Any, mask: jax.Array | None = None, *, scale: ArrayLike | None = None
    ) -> jax.Array:
        operands = _operands(self, x, self.feature_axes, scale=scale)
        return rms_norm(
            *operands,
            axis=self.reduction_axes,
            feature_axis=self.feature_axes,
            scale_offset=self.scale_offset,
            **_options(self, mask, *operands),
        )


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, computed by `jaxreg.group_norm`.

    `feature_axis=1` takes channels first. `scale_offset=1.0` multiplies by `1 + scale`, and `scale`
    then starts at zero. A call can bring a `scale` and `bias`, if the layer learns none.
    """

    @extends(nnx.GroupNorm)
    def __init__(
        self,
        *args: Any,
        use_fast_variance: bool = False,
        feature_axis: int = -1,
        scale_offset: float = 0.0,
        **kwargs: Any,
    ) -> None:
        kwargs = _starting_at_one(kwargs, scale_offset)
        super().__init__(*args, use_fast_variance=use_fast_variance, **kwargs)
        self.feature_axis = feature_axis
        self.scale_offset = scale_offset

    def __call__(
        self,
        x: Any,
        *,
        mask: jax.Array | None = None,
        scale: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> jax.Array:
        operands = _operands(self, x, self.feature_axis, scale=scale, bias=bias)
        return group_norm(
            *operands,
            num_groups=self.num_groups,
            axis=self.reduction_axes,
            feature_axis=self.feature_axis,
            scale_offset=self.scale_offset,
            use_fast_variance=self.use_fast_variance,
            **_options(self, mask, *operands),
        )
