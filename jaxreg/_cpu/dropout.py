"""Dropout's forward pass as one primitive, which draws the mask and applies it.

It also returns the mask. The backward pass is then one select with no second hash, and XLA runs
that at the speed of a copy.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxreg._cpu import library
from jaxreg._jax import primitives, threefry
from jaxreg._jax.primitives import Arrays, Linear
from jaxreg._jax.tracing import is_staging, is_traced

# For each number of bits, `draw(key, q, shape, out_sharding=...)`.
_Draws = dict[int, Callable[..., jax.Array]]
_DRAWS: _Draws = {32: jax.random.bernoulli, 16: threefry.bernoulli16}
_UNROLLED: _Draws = {
    32: threefry.bernoulli,
    16: functools.partial(threefry.bernoulli16, hashed=threefry.unrolled_hash),
}


class Dropping(NamedTuple):
    """A mask's shape, sharding and bits, and `masked(keep, x, q, divides)`, which applies it.

    That must give `x / q` where kept, or `x` unless `divides`, and zero elsewhere.
    """

    masked: Callable[..., jax.Array]
    shape: tuple[int, ...]
    sharding: NamedSharding | None
    bits: int
    divides: bool


def drop(key: jax.Array, x: jax.Array, q: ArrayLike, how: Dropping) -> jax.Array:
    """Keeps each element with probability `q`."""
    is_own = how.bits == 16 and threefry.hashes_indices(key, how.shape)
    if library.cpu_path() == "off" or not (is_own or threefry.applies(key, q, how.shape)):
        keep = _DRAWS[how.bits](key, q, how.shape, out_sharding=how.sharding)
        return how.masked(keep, x, q, how.divides)
    # XLA divides by a constant as a product with its reciprocal, and so does the kernel. How it
    # divides by anything else depends on its version, so for Flax's last bit that is left to it.
    divides_later = how.divides and (is_traced(q) or not is_staging())
    now = how._replace(divides=how.divides and not divides_later)
    y, keep = _dropout_p.bind(jax.random.key_data(key), x, jnp.float32(q), how=now)
    return how.masked(keep, x, q, True) if divides_later else y


def _formula(
    draws: _Draws, words: jax.Array, x: jax.Array, q: jax.Array, *, how: Dropping
) -> Arrays:
    keep = draws[how.bits](threefry.typed(words), q, how.shape, out_sharding=how.sharding)
    return [how.masked(keep, x, q, how.divides), keep]


_dropout_p = primitives.from_formula(
    "jaxreg_dropout", functools.partial(_formula, _DRAWS), functools.partial(_formula, _UNROLLED)
)


def _jvp(primals: Arrays, tangents: Sequence[Linear], *, how: Dropping) -> object:
    y, keep = _dropout_p.bind(*primals, how=how)
    if isinstance(tangents[1], ad.Zero):  # Where it divides, q is a constant.
        return [y, keep], [primitives.no_tangent(y), primitives.no_tangent(keep)]
    dy = how.masked(keep, tangents[1], primals[2], how.divides)
    return [y, keep], [dy, primitives.no_tangent(keep)]


ad.primitive_jvps[_dropout_p] = _jvp


@library.kernel_for(_dropout_p)
def _kernel(words: jax.Array, x: jax.Array, q: jax.Array, *, how: Dropping) -> Arrays | None:
    if how.shape != x.shape or x.dtype not in library.FLOATS:
        return None
    factor = 1 / q if how.divides else jnp.ones_like(q)
    types = [x, jax.ShapeDtypeStruct(x.shape, bool)]
    limit = threefry.threshold(q, how.bits)
    return library.call("dropout", types, x, words, limit, factor, bits=np.int64(how.bits))
