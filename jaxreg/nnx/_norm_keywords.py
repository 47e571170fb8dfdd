"""The keywords that the norms pass on to Flax, so that a type checker knows them.

The installed Flax keeps their defaults, and `help` shows those.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Required, TypedDict

from flax import nnx
from jax.typing import DTypeLike

_Axes = int | Sequence[int]


class _Scaled(TypedDict, total=False):
    rngs: Required[nnx.Rngs]
    epsilon: float
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    use_scale: bool
    scale_init: Callable[..., Any]
    scale_metadata: Mapping[str, Any]
    axis_name: Any
    axis_index_groups: Sequence[Sequence[int]] | None
    promote_dtype: Callable[..., Any]


class _Shifted(_Scaled, total=False):
    use_bias: bool
    bias_init: Callable[..., Any]
    bias_metadata: Mapping[str, Any]


class BatchNormKeywords(_Shifted, total=False):
    use_running_average: bool | None
    axis: Any


class LikePyTorchKeywords(BatchNormKeywords, total=False):
    use_fast_variance: bool
    frozen: bool


class LayerNormKeywords(_Shifted, total=False):
    reduction_axes: _Axes
    feature_axes: _Axes


class RMSNormKeywords(_Scaled, total=False):
    reduction_axes: _Axes
    feature_axes: _Axes
    use_fast_variance: bool


class GroupNormKeywords(_Shifted, total=False):
    reduction_axes: _Axes | None
