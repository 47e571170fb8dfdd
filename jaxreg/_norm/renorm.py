"""Batch renormalisation, as a correction to the scale and the bias of batch norm.

With `x̂ = (x - mean) / deviation` from the batch, `r * x̂ + d` equals what the running statistics
give for

    r = deviation / running_deviation        d = (mean - running_mean) / running_deviation

Both are clipped. They are constants to the gradient, which flows through `x̂` alone, as in batch
norm (Ioffe, 2017, Algorithm 1).
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxreg._core import checks
from jaxreg._norm.formula import Operand, affine, inverse_deviation

Limits = tuple[ArrayLike, ArrayLike]
_ADVICE = "Pass renorm=(r_max, d_max), such as (3, 5), or None for plain batch norm."


def checked_limits(renorm: object) -> Limits:
    """`r_max` and `d_max`, each a Python float or a traced scalar."""
    if not isinstance(renorm, tuple | list) or len(renorm) != 2:
        raise TypeError(f"renorm={renorm!r} is not a pair of limits. {_ADVICE}")
    return _at_least("r_max", renorm[0], 1), _at_least("d_max", renorm[1], 0)


def _at_least(name: str, value: object, least: int) -> ArrayLike:
    """A traced limit cannot be refused, so it is raised to the least."""
    limit = checks.scalar(f"renorm's {name}", value, _ADVICE)
    if not isinstance(limit, float):
        return jnp.maximum(limit, least)
    if not limit >= least:
        raise ValueError(f"renorm's {name}={value} must be at least {least}. {_ADVICE}")
    return limit


def may_correct(limits: Limits) -> bool:
    """False where the limits are known to be those of plain batch norm."""
    return not all(isinstance(limit, float) for limit in limits) or limits != (1, 0)


def correction(
    mean: jax.Array,
    var: jax.Array,
    running_mean: jax.Array,
    running_var: jax.Array,
    epsilon: float,
    limits: Limits,
) -> tuple[jax.Array, jax.Array]:
    """`r` and `d`, from the batch's statistics and the running ones before their update."""
    if jnp.iscomplexobj(mean):
        raise TypeError(
            f"renorm cannot clip a mean of dtype {mean.dtype}. Pass renorm=None, or normalise the "
            "real and imaginary parts as separate features."
        )
    r_max, d_max = (jnp.asarray(limit, mean.dtype) for limit in limits)
    gain = inverse_deviation(running_var, epsilon, mean.dtype)
    r = jnp.clip(jnp.sqrt(var + epsilon) * gain, 1 / r_max, r_max)
    d = jnp.clip((mean - running_mean) * gain, -d_max, d_max)
    # Clipping lets a NaN through, as from 0 / 0, and the limits (1, 0) must give batch norm.
    return lax.stop_gradient((jnp.where(jnp.isnan(r), 1, r), jnp.where(jnp.isnan(d), 0, d)))


def folded(r: jax.Array, d: jax.Array, scale: Operand, bias: Operand) -> tuple[Operand, Operand]:
    """The scale and the bias that turn `x̂` into `scale * (r * x̂ + d) + bias`."""
    return affine(r, scale, None), affine(d, scale, bias)
