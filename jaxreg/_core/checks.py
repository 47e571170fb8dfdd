"""Argument checks. Each error names the argument, its value and the fix."""

import operator
from collections.abc import Iterable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg._jax.remat import Remat
from jaxreg._jax.tracing import holds_tracer, is_key, is_traced

Mode = Literal["batch", "row", "subset"]
StackMode = Literal["batch", "row", "subset", "fixed-depth"]
Scaling = Literal["inverted", "original", "none"]
Execution = Literal["auto", "skip", "mask"]
Schedule = Literal["huang", "timm", "efficientnet", "uniform", "layerskip"]
Axes = int | Iterable[int]
AxisName = str | tuple[str, ...] | None
Rate = float | jax.Array


def choice(name: str, value: object, choices: object) -> None:
    """`choices` is a `Literal` type."""
    if not isinstance(value, str) or value not in get_args(choices):
        raise ValueError(f"{name}={value!r} is not known. Use one of {get_args(choices)}.")


def options(
    *,
    mode: str = "batch",
    scaling: str = "inverted",
    execution: str = "auto",
    remat: Remat = "auto",
    modes: object = Mode,
) -> None:
    choice("mode", mode, modes)
    choice("scaling", scaling, Scaling)
    choice("execution", execution, Execution)
    if mode == "subset" and execution == "mask":
        raise ValueError(
            "execution='mask' cannot serve mode='subset', which computes only the chosen rows. "
            "Use execution='skip', or mode='row' to mask."
        )
    if not (isinstance(remat, bool) or callable(remat) or remat in ("auto", "dots")):
        raise ValueError(
            f"remat={remat!r} is not known. Use 'auto', 'dots', True, False "
            "or a policy from jax.checkpoint_policies."
        )


def scalar(name: str, value: Any, advice: str) -> Rate:
    """A Python float, or a traced scalar of at least float32."""
    array = value if is_traced(value) else np.asarray(value)
    real = jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)
    if not real:
        raise TypeError(f"{name}={value!r} is not a number. {advice}")
    if array.shape != ():
        raise ValueError(
            f"{name} has shape {array.shape}, but must be a scalar. "
            "Index a schedule, or scan over it."
        )
    return value.astype(at_least_float32(value.dtype)) if is_traced(value) else float(array)


def fraction(name: str, value: Any) -> Rate:
    """A Python float in [0, 1], or a traced scalar of at least float32, clipped to that range."""
    checked = scalar(name, value, "Pass a value from 0 to 1.")
    if is_traced(checked):
        return jnp.where(checked < 0, 0, jnp.where(checked > 1, 1, checked))
    if not 0 <= checked <= 1:
        raise ValueError(f"{name}={value} is out of range. Pass a value from 0 to 1.")
    return checked


def flag(name: str, value: Any) -> bool:
    if is_traced(value):
        raise TypeError(
            f"{name} is traced ({jax.typeof(value)}), but must be a Python bool. Close over it, "
            "or list it in static_argnums or static_argnames of jit, checkpoint or nn.remat."
        )
    if np.ndim(value) != 0 or np.asarray(value).dtype.kind not in "bi":
        raise TypeError(f"{name}={value!r} is not a bool. Pass True or False.")
    return bool(value)


def count(name: str, value: Any, minimum: int = 1) -> int:
    if is_traced(value) or isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name}={value!r} is not a static integer. Pass a Python int.")
    if value < minimum:
        raise ValueError(f"{name}={value} is too small. Pass at least {minimum}.")
    return operator.index(value)


def increasing_indices(name: str, value: object, length: int) -> np.ndarray:
    if holds_tracer(value):
        raise TypeError(f"{name} is traced, but must be static. Close over it, or make it static.")
    indices = np.asarray(value)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError(f"{name}={value!r} is not a sequence of indices. Pass, say, range(2).")
    indices = indices.astype(np.int32)
    if not (np.diff(indices, prepend=-1, append=length) > 0).all():
        raise ValueError(
            f"{name}={indices.tolist()} does not fit a stack of {length}. "
            f"Pass increasing indices from 0 to {length - 1}."
        )
    return indices


def key(value: Any, *, optional: bool = True) -> jax.Array:
    """One typed key, from a typed or a legacy one. `optional` says that inference needs none."""
    if is_key(value):
        typed = value
    elif getattr(value, "dtype", None) == np.uint32 and value.ndim:
        typed = jax.random.wrap_key_data(value)
    else:
        other = ", or deterministic=True for inference" if optional else ""
        raise TypeError(
            f"key={value!r} is not a PRNG key, which training needs. "
            f"Pass jax.random.key(seed){other}."
        )
    if typed.shape != ():
        raise ValueError(f"key has shape {typed.shape}, but must be one key. Index it, or vmap.")
    return typed


def array(name: str, value: Any) -> jax.Array:
    if not hasattr(value, "dtype") and not isinstance(value, int | float | complex):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be one array.")
    return jnp.asarray(value)


def batch_of(name: str, value: Any, middle: str) -> jax.Array:
    """An array with a batch axis, a feature axis, and at least one of `middle` between them."""
    x = array(name, value)
    if x.ndim < 3:
        raise ValueError(
            f"{name} has shape {x.shape}, but must be (batch, {middle}, features). Add the axis "
            f"that it lacks: {name}[None] for one example, or {name}[..., None] for one feature."
        )
    return x


def batch_size(x: jax.Array, name: str = "x") -> int:
    if x.ndim == 0:
        raise ValueError(
            f"{name} is a scalar, but per-example gates need a leading batch axis. "
            "Add one, or use mode='batch'."
        )
    return x.shape[0]


def axes(name: str, value: Axes, ndim: int) -> tuple[int, ...]:
    """Sorted, distinct and not negative."""
    listed = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(axis, int | np.integer) and -ndim <= axis < ndim for axis in listed):
        raise ValueError(
            f"{name}={value!r} does not fit an array of {ndim} dimensions. "
            f"Use integers from {-ndim} to {ndim - 1}."
        )
    return tuple(sorted({int(axis) % ndim for axis in listed}))


def at_least_float32(dtype: DTypeLike) -> np.dtype:
    wide = jnp.issubdtype(dtype, jnp.inexact) and np.dtype(dtype).itemsize >= 4
    return np.dtype(dtype if wide else np.float32)


def inexact(dtype: DTypeLike) -> np.dtype:
    """Scaled integers are no longer whole, so they become float32."""
    return np.dtype(dtype if jnp.issubdtype(dtype, jnp.inexact) else np.float32)
