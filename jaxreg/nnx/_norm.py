"""Flax's normalisation layers, with a variance that stays accurate when the mean is large."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Required, Self, TypedDict, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import PromoteDtypeFn
from jax.typing import ArrayLike, DTypeLike

from jaxreg._core import checks
from jaxreg._core.checks import Axes
from jaxreg._jax.tracing import holds_tracer
from jaxreg._norm.formula import IndexGroups, Operand
from jaxreg._norm.norm import BatchStats, batch_norm, group_norm, layer_norm, rms_norm
from jaxreg._norm.operands import checked_offset, own_or_given
from jaxreg._norm.renorm import Limits, checked_limits
from jaxreg.nnx._arguments import extends, resolve_flag

_Norm = nnx.BatchNorm | nnx.LayerNorm | nnx.RMSNorm | nnx.GroupNorm


# The keywords that go on to Flax, for type checkers. `help` shows the installed Flax's defaults.
class _Scaled(TypedDict, total=False):
    rngs: Required[nnx.Rngs]
    epsilon: float
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    use_scale: bool
    scale_init: nnx.Initializer
    scale_metadata: Mapping[str, object]
    axis_name: Any  # Flax declares one name, and several work.
    axis_index_groups: IndexGroups
    promote_dtype: PromoteDtypeFn


class _Shifted(_Scaled, total=False):
    use_bias: bool
    bias_init: nnx.Initializer
    bias_metadata: Mapping[str, object]


class _BatchNormKeywords(_Shifted, total=False):
    use_running_average: bool | None
    axis: Any  # Flax declares one axis, and several work.


class _LikePyTorchKeywords(_BatchNormKeywords, total=False):
    use_fast_variance: bool
    frozen: bool
    renorm: Limits | None


class _LayerNormKeywords(_Shifted, total=False):
    reduction_axes: Axes
    feature_axes: Axes


class _RMSNormKeywords(_Scaled, total=False):
    reduction_axes: Axes
    feature_axes: Axes
    use_fast_variance: bool


class _GroupNormKeywords(_Shifted, total=False):
    reduction_axes: Axes | None


def _read(variable: nnx.Variable, x: ArrayLike, axes: Axes) -> jax.Array:
    """NNX keeps a variable flat, however many feature axes it covers."""
    shape = [np.shape(x)[axis] for axis in checks.axes("feature axes", axes, np.ndim(x))]
    return variable[...].reshape(shape) if variable[...].size == math.prod(shape) else variable[...]


def _operands(
    module: _Norm, x: ArrayLike, axes: Axes, **given: ArrayLike | None
) -> tuple[Any, ...]:
    """`x` and the named variables after the module's `promote_dtype`, as Flax reads them."""
    own = {name: getattr(module, name) for name in given}
    read = {name: _read(v, x, axes) for name, v in own.items() if v is not None}
    values = (own_or_given(module, name, read.get(name), value) for name, value in given.items())
    return tuple(module.promote_dtype((x, *values), dtype=module.dtype))


def _starting_at_one(kwargs: Mapping[str, object], scale_offset: float) -> dict[str, Any]:
    """Flax's arguments, with a default `scale_init` that makes `scale_offset + scale` one."""
    offset = checked_offset(scale_offset)
    default = {"scale_init": nnx.initializers.constant(1 - offset)} if offset else {}
    return {**default, **kwargs}


def _options(module: _Norm, mask: Operand, *operands: ArrayLike | None) -> dict[str, Any]:
    present = (operand for operand in operands if operand is not None)
    return {
        "epsilon": module.epsilon,
        "mask": mask,
        "axis_name": module.axis_name,
        "axis_index_groups": module.axis_index_groups,
        "dtype": module.dtype or checks.inexact(jnp.result_type(*present)),
    }


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, computed by `jaxreg.batch_norm`.

    It is a drop-in subclass, with Flax's arguments and variables. `use_fast_variance` is False by
    default, so the variance stays accurate when the mean is large. The running statistics skip a
    batch that is empty or not finite.

    Args:
      unbiased_running_var: Whether the running variance divides by `n - 1`, as PyTorch's does.
      frozen: True to normalise with the running statistics and never update them, in training too.
      renorm: `(r_max, d_max)` for batch renormalisation, as in `jaxreg.batch_norm`. It adds no
        variable. For a warm-up, pass traced limits to the call or to `nnx.view`.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> norm = jaxreg.nnx.BatchNorm(1, epsilon=0.0, rngs=nnx.Rngs(0))
      >>> norm(jnp.array([[1.0], [3.0]])).tolist()
      [[-1.0], [1.0]]
    """

    renorm: Limits | None = None
    # Traced limits wait in this closure. As an attribute they would be new state.
    _traced_renorm: Callable[[], Limits] | None = None

    @extends(nnx.BatchNorm)
    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.99,
        use_fast_variance: bool = False,
        unbiased_running_var: bool = False,
        frozen: bool = False,
        renorm: Limits | None = None,
        **kwargs: Unpack[_BatchNormKeywords],
    ) -> None:
        super().__init__(
            num_features, momentum=momentum, use_fast_variance=use_fast_variance, **kwargs
        )
        self.unbiased_running_var = unbiased_running_var
        self.frozen = frozen
        if renorm is not None:
            self._set_renorm(renorm)

    def _set_renorm(self, renorm: Limits) -> None:
        limits = checked_limits(renorm)
        if holds_tracer(limits):
            self._traced_renorm = lambda: limits
        else:
            self.renorm, self._traced_renorm = limits, None

    def _own_renorm(self) -> Limits | None:
        return self.renorm if self._traced_renorm is None else self._traced_renorm()

    @classmethod
    def like_pytorch(
        cls,
        num_features: int,
        *,
        momentum: float = 0.1,
        **kwargs: Unpack[_LikePyTorchKeywords],
    ) -> Self:
        """A layer that updates its statistics as PyTorch's does.

        Args:
          num_features: The number of features.
          momentum: PyTorch's `momentum`: the share of the new statistics in an update.
          **kwargs: The constructor's other arguments.

        Returns:
          A layer with `1 - momentum` as its own momentum, and an unbiased running variance.
        """
        keep = cast(float, 1 - checks.fraction("momentum", momentum))
        return cls(num_features, momentum=keep, unbiased_running_var=True, **kwargs)

    def set_view(
        self,
        use_running_average: bool | None = None,
        frozen: bool | None = None,
        renorm: Limits | None = None,
    ) -> None:
        """Lets `nnx.view` switch the layer.

        Args:
          use_running_average: True for inference.
          frozen: True to keep the running statistics in training too.
          renorm: New limits `(r_max, d_max)`, which may be traced. `(1, 0)` is plain batch norm.
        """
        super().set_view(use_running_average)
        if frozen is not None:
            self.frozen = frozen
        if renorm is not None:
            self._set_renorm(renorm)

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
          use_running_average: Overrides the layer's flag, unless it is frozen.
          mask, scale, bias: As in `LayerNorm.__call__`.
          renorm: Overrides the layer's limits. They may be traced.

        Returns:
          The normalised array, of the shape of `x`.
        """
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
            renorm=self._own_renorm() if renorm is None else renorm,
            use_fast_variance=self.use_fast_variance,
            **_options(self, mask, x, scale, bias),
        )
        if not running:
            for variable, value in zip((self.mean, self.var), stats, strict=True):
                variable[...] = value.astype(variable.dtype).reshape(variable.shape)
        return y


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, computed by `jaxreg.layer_norm`.

    It is a drop-in subclass, with Flax's arguments and variables. `use_fast_variance` is False by
    default, so the variance stays accurate when the mean is large.

    Args:
      scale_offset: Added to `scale`. With 1.0 the layer multiplies by Gemma's `1 + scale`, and
        `scale` starts at zero.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> norm = jaxreg.nnx.LayerNorm(2, epsilon=0.0, rngs=nnx.Rngs(0))
      >>> norm(jnp.array([1.0, 3.0])).tolist()
      [-1.0, 1.0]
    """

    @extends(nnx.LayerNorm)
    def __init__(
        self,
        num_features: int,
        *,
        use_fast_variance: bool = False,
        scale_offset: float = 0.0,
        **kwargs: Unpack[_LayerNormKeywords],
    ) -> None:
        flax = _starting_at_one(kwargs, scale_offset)
        super().__init__(num_features, use_fast_variance=use_fast_variance, **flax)
        self.scale_offset = scale_offset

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

    It is a drop-in subclass, with Flax's arguments and variables. The mean square is always
    computed in at least float32.

    Args:
      scale_offset: As in `LayerNorm`.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> norm = jaxreg.nnx.RMSNorm(2, epsilon=0.0, rngs=nnx.Rngs(0))
      >>> norm(jnp.array([2.0, -2.0])).tolist()
      [1.0, -1.0]
    """

    @extends(nnx.RMSNorm)
    def __init__(
        self,
        num_features: int,
        *,
        scale_offset: float = 0.0,
        **kwargs: Unpack[_RMSNormKeywords],
    ) -> None:
        super().__init__(num_features, **_starting_at_one(kwargs, scale_offset))
        self.scale_offset = scale_offset

    def __call__(
        self, x: ArrayLike, mask: jax.Array | None = None, *, scale: ArrayLike | None = None
    ) -> jax.Array:
        """Normalises `x`, with the arguments of `LayerNorm.__call__`.

        Returns:
          The normalised array, of the shape of `x`.
        """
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

    It is a drop-in subclass, with Flax's arguments and variables. `use_fast_variance` is False by
    default, so the variance stays accurate when the mean is large.

    Args:
      feature_axis: The axis of the channels: -1 for channels last, and 1 for channels first.
      scale_offset: As in `LayerNorm`.

    Example:
      >>> import jax.numpy as jnp, jaxreg.nnx
      >>> from flax import nnx
      >>> norm = jaxreg.nnx.GroupNorm(4, num_groups=2, epsilon=0.0, rngs=nnx.Rngs(0))
      >>> norm(jnp.array([[1.0, 3.0, 10.0, 14.0]])).tolist()
      [[-1.0, 1.0, -1.0, 1.0]]
    """

    @extends(nnx.GroupNorm)
    def __init__(
        self,
        num_features: int,
        num_groups: int | None = 32,
        group_size: int | None = None,
        *,
        use_fast_variance: bool = False,
        feature_axis: int = -1,
        scale_offset: float = 0.0,
        **kwargs: Unpack[_GroupNormKeywords],
    ) -> None:
        flax = _starting_at_one(kwargs, scale_offset)
        super().__init__(
            num_features, num_groups, group_size, use_fast_variance=use_fast_variance, **flax
        )
        self.feature_axis = feature_axis
        self.scale_offset = scale_offset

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
