"""Drop rates: how they grow with depth, and how they follow a schedule over time.

A rate is concrete, traced or staged. Shapes can follow only what is known of it at compile time:
all of a concrete rate, the floor of a staged one, and nothing of a traced one.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from jaxreg._core import checks
from jaxreg._core.checks import Schedule
from jaxreg._jax.tracing import holds_tracer, is_traced

Index = int | slice | np.ndarray


@dataclasses.dataclass(frozen=True)
class StagedRate:
    """What `staged` returns: a pytree whose value `jit` traces, and whose floor is static.

    `drop_rates` turns it into one with an entry for each layer, which you can index or loop over.
    Indexing and multiplying keep the floors. `jax.tree.map` keeps those that provably still hold.

    Attributes:
      value: The drop probability. It sets the gates and the scale.
      floor: A number at or below `value`, or a tuple of them. It sets how much is computed.

    Example:
      >>> import jaxreg
      >>> jaxreg.drop_rates(2, jaxreg.staged(0.47)).floor
      (0.2, 0.4)
    """

    value: jax.Array | np.ndarray
    floor: float | tuple[float, ...]

    __array_ufunc__ = None  # So that `array * rate` comes to `__rmul__`.

    def __bool__(self) -> bool:
        """Whether it is above 0, as for an array. Python would otherwise ask for its length."""
        return bool(self.value)

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, index: Index) -> "StagedRate":
        floor = np.asarray(self.floor)[index]  # First, since JAX allows an index past the end.
        return StagedRate(self.value[index], _static(floor))

    def __mul__(self, share: float | np.ndarray) -> "StagedRate":
        value = self.value * np.asarray(share, np.float32)
        return StagedRate(value, _static(np.multiply(self.floor, share)))

    __rmul__ = __mul__


def _static(floor: np.ndarray) -> float | tuple[float, ...]:
    return tuple(floor.tolist()) if floor.ndim else float(floor)


# A pytree's static part comes back unchanged, whatever was done to its leaves. That is right when
# the value only crosses into or out of a transformation such as `jit`. But `jax.tree.map` may
# reorder or lower it, and the floors would then be wrong. A map shows itself by putting another
# leaf back in the very trace that took the old one out.
@dataclasses.dataclass(frozen=True)
class _Flattened:
    floor: float | tuple[float, ...]
    trace: object = dataclasses.field(compare=False, repr=False)
    leaf_id: int = dataclasses.field(compare=False, repr=False)


def _flatten(rate: StagedRate) -> tuple[list[tuple[object, object]], _Flattened]:
    static = _Flattened(rate.floor, get_opaque_trace_state(), id(rate.value))
    return [(jax.tree_util.GetAttrKey("value"), rate.value)], static


def _unflatten(static: _Flattened, leaves: Iterable[Any]) -> StagedRate:
    (value,) = leaves
    was_mapped = id(value) != static.leaf_id and static.trace == get_opaque_trace_state()
    # JAX also builds trees of specs, axes and the like.
    is_array = isinstance(value, jax.Array | np.ndarray | np.floating)
    if was_mapped and is_array and jnp.issubdtype(value.dtype, jnp.floating):
        return StagedRate(value, _floors_that_hold(static.floor, value))
    return StagedRate(value, static.floor)


def _floors_that_hold(floor: float | tuple[float, ...], value: Any) -> float | tuple[float, ...]:
    """Any other becomes 0, which is right for every rate and saves no work."""
    floors = np.asarray(floor)
    if floors.shape != value.shape:
        floors = np.full(value.shape[:1], floors.min())
    if is_traced(value):
        return _static(np.zeros_like(floors))
    lowest = np.asarray(value, np.float64).reshape(*floors.shape, -1).min(-1)
    return _static(np.where(lowest >= floors - 1e-6, floors, 0.0))  # Values are float32.


jax.tree_util.register_pytree_with_keys(StagedRate, _flatten, _unflatten)

RateLike = ArrayLike | StagedRate
RatesLike = RateLike | Sequence[RateLike]
Rate = float | jax.Array | StagedRate
Rates = np.ndarray | jax.Array | StagedRate


def staged(rate: ArrayLike, *, width: float = 0.1) -> StagedRate:
    """A rate that may change at every step, and still saves work in subset mode and at fixed depth.

    Call it outside `jit`, and pass the result in as an argument. Its floor is the multiple of
    `width` at or below `rate`, and `jit` compiles once for each floor. The floor sets how many rows
    or layers are computed. `rate` itself sets the probabilities and the scale, and the surplus is
    masked.

    Args:
      rate: The drop probability of this step, such as `schedule(step)` of an Optax schedule.
      width: The width of a stage. A narrower one masks less, and compiles more often.

    Returns:
      A `StagedRate`, which every gate takes as its `rate` or `rates`.

    Example:
      >>> import jaxreg
      >>> [jaxreg.staged(rate).floor for rate in (0.39, 0.3, 0.29)]
      [0.3, 0.3, 0.2]
    """
    if is_traced(rate) or is_traced(width):
        raise TypeError(
            "rate is traced, but its stage must be known at compile time. Call staged outside "
            "jit, on a step number that Python holds, and pass the result in as an argument."
        )
    value, width = np.float32(checks.fraction("rate", rate)), float(checks.fraction("width", width))
    if width == 0:
        raise ValueError("width=0 leaves no room for a stage. Pass, say, 0.1.")
    # In float32, 0.7 lies just below 7 * 0.1, and belongs to that stage all the same.
    stage = math.floor(float(value) / width)
    floors = (round(n * width, 12) for n in (stage + 1, stage, stage - 1))
    return StagedRate(np.asarray(value), next(f for f in floors if np.float32(f) <= value))


@overload
def drop_rates(depth: int, rate: float, *, schedule: Schedule = ...) -> np.ndarray: ...
@overload
def drop_rates(depth: int, rate: StagedRate, *, schedule: Schedule = ...) -> StagedRate: ...
@overload
def drop_rates(
    depth: int, rate: ArrayLike, *, schedule: Schedule = ...
) -> np.ndarray | jax.Array: ...
def drop_rates(depth: int, rate: RateLike, *, schedule: Schedule = "huang") -> Rates:
    """The drop rate of each block `i = 0..L-1` of a stack of `L = depth`.

    Args:
      depth: The number of gated blocks.
      rate: The drop probability that the schedule rises towards.
      schedule: `"huang"` is `rate*(i+1)/L`, `"timm"` is `rate*i/(L-1)`, `"efficientnet"` is
        `rate*i/L`, `"uniform"` is `rate`, and `"layerskip"` is `rate*(2**(i/(L-1)) - 1)`.

    Returns:
      A vector to loop or scan over. It is a NumPy array, so that its entries stay static under
      `jit`, unless `rate` is traced or staged. Then the vector is too.

    Example:
      >>> import jaxreg
      >>> jaxreg.drop_rates(4, 0.5).tolist()
      [0.125, 0.25, 0.375, 0.5]

    References:
      Huang et al., 2016. Deep Networks with Stochastic Depth. https://arxiv.org/abs/1603.09382
    """
    checks.choice("schedule", schedule, Schedule)
    depth = checks.count("depth", depth, minimum=0)
    top = checked_rate(rate)
    i = np.arange(depth)
    ramp = i / max(depth - 1, 1)
    shape = {
        "huang": (i + 1) / depth,
        "timm": ramp,
        "efficientnet": i / depth,
        "uniform": np.ones(depth),
        "layerskip": 2**ramp - 1,
    }[schedule]
    return top * jnp.asarray(shape, top.dtype) if isinstance(top, jax.Array) else top * shape


def checked_rate(rate: RateLike) -> Rate:
    """A Python float, a traced scalar clipped to [0, 1], or a staged scalar."""
    if not isinstance(rate, StagedRate):
        return checks.fraction("rate", rate)
    checks.fraction("rate", rate.value)
    # A user's own scan slices the values, and leaves the floors of all its steps.
    return StagedRate(rate.value, float(np.min(rate.floor)))


def checked_rates(rates: RatesLike, *lengths: int) -> Rates:
    """A float64 NumPy vector, a traced one clipped to [0, 1], or a staged one.

    With `lengths` it must have one of them, and a scalar is repeated to the first.
    """
    if isinstance(rates, Sequence) and any(isinstance(rate, StagedRate) for rate in rates):
        each = [checked_rate(rate) for rate in rates]
        floors = tuple((floors_of(rate) or (0.0,))[0] for rate in each)
        rates = StagedRate(jnp.stack([jnp.float32(value_of(rate)) for rate in each]), floors)
    if isinstance(rates, StagedRate):
        rates = rates if rates.value.ndim else checked_rate(rates)
        assert isinstance(rates, StagedRate)
        values = _checked_vector(rates.value, lengths).astype(np.float32)
        return StagedRate(values, _static(np.broadcast_to(rates.floor, values.shape)))
    return _checked_vector(rates, lengths)


def _checked_vector(rates: Any, lengths: tuple[int, ...]) -> np.ndarray | jax.Array:
    traced = holds_tracer(rates)
    array = jnp.asarray(rates) if traced else np.asarray(rates)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"rates={rates!r} is not numeric. Pass values from 0 to 1.")
    if array.ndim == 0 and lengths:
        array = jnp.full(lengths[0], array) if traced else np.full(lengths[0], array)
    if array.ndim != 1 or (lengths and len(array) not in lengths):
        counts = " or ".join(map("{} {}".format, dict.fromkeys(lengths), ("layers", "blocks")))
        wanted = f"of the {counts}, or one for all" if lengths else "layer"
        raise ValueError(f"rates has shape {array.shape}. Pass one rate for each {wanted}.")
    if traced:
        array = array.astype(checks.at_least_float32(array.dtype))
        return jnp.where(array < 0, 0, jnp.where(array > 1, 1, array))
    if not ((array >= 0) & (array <= 1)).all():
        raise ValueError(f"rates={array} is out of range. Pass values from 0 to 1.")
    return array.astype(np.float64)


def value_of(rate: Rate | Rates) -> Any:
    """The probabilities of a checked rate. Rounding never takes them below a floor."""
    if isinstance(rate, StagedRate):
        return jnp.clip(jnp.float32(rate.value), np.asarray(rate.floor, np.float32), np.float32(1))
    return rate


def floors_of(rate: Rate | Rates) -> tuple[float, ...] | None:
    """The static lower bound of each entry of a checked rate, or None if it is merely traced."""
    if isinstance(rate, jax.Array):
        return None
    return tuple(np.ravel(rate.floor if isinstance(rate, StagedRate) else rate).tolist())
