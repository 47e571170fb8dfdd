"""Random masks: `jax.random.bernoulli` in a form that XLA:CPU can fuse, and one of 16 bits.

On CPU, JAX lowers its Threefry hash to a loop that writes whole arrays at every round. Unrolled,
the rounds stay in registers. The cipher is Threefry-2x32 with 20 rounds (Salmon et al., 2011).
tests/jax_/test_threefry.py checks the equality, and fails once JAX's own lowering has no loop.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxreg._jax import primitives
from jaxreg._jax.tracing import varying_alike

Shape = tuple[int, ...]
_Words = tuple[jax.Array, jax.Array]
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)


def bernoulli(
    key: jax.Array, p: ArrayLike, shape: Shape, *, out_sharding: NamedSharding | None
) -> jax.Array:
    """True with probability `p`. `out_sharding` places the result on an Explicit mesh."""
    left, right = unrolled_hash(jax.random.key_data(key), _indices(shape, out_sharding))
    return ((left ^ right) >> 9) < threshold(p, 32)


def _jaxs_hash(key_words: jax.Array, counter: jax.Array) -> _Words:
    operands = jnp.broadcast_arrays(*key_words, jnp.zeros_like(counter), counter)
    return threefry2x32_p.bind(*varying_alike(*operands))


def bernoulli16(
    key: jax.Array,
    p: ArrayLike,
    shape: Shape,
    *,
    out_sharding: NamedSharding | None,
    hashed: Callable[[jax.Array, jax.Array], _Words] = _jaxs_hash,
) -> jax.Array:
    """`bernoulli` for a multiple of 2**-16. Element `i` takes quarter `i % 4` of hash `i // 4`.

    `jax.random.bits` would hash 64 bits for each element, however few are asked for.
    """
    limit = threshold(p, 16)
    if not hashes_indices(key, shape):
        return jax.random.bits(key, shape, np.uint16, out_sharding=out_sharding) < limit
    # The fewest last axes that hold whole hashes become one, and the others keep their sharding.
    kept = max((i for i in range(len(shape)) if math.prod(shape[i:]) % 4 == 0), default=0)
    size, sharding = math.prod(shape[kept:]), out_sharding
    if sharding is not None:
        *spec, last = (*sharding.spec, *[None] * len(shape))[: kept + 1]
        shards = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(last))
        sharding = sharding.update(spec=PartitionSpec(*spec, None if size % (4 * shards) else last))
    words = hashed(jax.random.key_data(key), _indices((*shape[:kept], -(-size // 4)), sharding))
    draws = (draw for word in words for draw in (word & 0xFFFF, word >> 16))
    packed = sum((draw < limit).astype(np.uint32) << 8 * i for i, draw in enumerate(draws))
    # Without the barrier, XLA would repeat a hash for each of its elements.
    keep = lax.bitcast_convert_type(lax.optimization_barrier(packed), np.uint8) != 0
    keep = lax.reshape(keep, (*shape[:kept], 4 * keep.shape[kept]), out_sharding=sharding)
    return lax.reshape(keep[..., :size], shape, out_sharding=out_sharding)


def _indices(shape: Shape, sharding: NamedSharding | None) -> jax.Array:
    # One iota for each axis keeps them sharded, where a reshaped range would not.
    terms = (
        lax.broadcasted_iota(np.uint32, shape, axis, out_sharding=sharding)
        * np.uint32(math.prod(shape[axis + 1 :]))
        for axis in range(len(shape))
    )
    return functools.reduce(jnp.add, terms)


def bits(key: jax.Array, size: int) -> jax.Array:
    """`jax.random.bits` for a vector. Unrolled, XLA:CPU compiles it four times as fast."""
    if not applies(key, np.float32(0), (size,)):
        return jax.random.bits(key, (size,), np.uint32)
    return _bits_p.bind(jax.random.key_data(key), size=size)[0]


def typed(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


_bits_p = primitives.from_formula(
    "jaxreg_random_bits",
    lambda words, size: [jax.random.bits(typed(words), (size,), np.uint32)],
    # Without the barrier, every use of the bits would repeat the hash.
    lambda words, size: [
        lax.optimization_barrier(lax.bitwise_xor(*unrolled_hash(words, lax.iota(np.uint32, size))))
    ],
)


def threshold(p: ArrayLike, bits: int) -> jax.Array:
    """Of 32 bits JAX compares the top 23, as a fraction, with p. Both sides scale exactly."""
    return jnp.ceil(jnp.float32(p) * 2 ** min(bits, 23)).astype(np.uint32)


def hashes_indices(key: jax.Array, shape: Shape) -> bool:
    return (
        str(jax.random.key_impl(key)) == "threefry2x32"
        and all(isinstance(size, int) for size in shape)
        and 1 < math.prod(shape) < 2**32
    )


def applies(key: jax.Array, p: ArrayLike, shape: Shape) -> bool:
    """Whether `jax.random.bernoulli` would hash each index and read 23 bits, as this file does."""
    return (
        hashes_indices(key, shape)
        and jax.config.values["jax_threefry_partitionable"]
        and jax.config.values.get("jax_legacy_random_uniform", True)  # Older JAX has no other.
        and jnp.result_type(p) == np.float32
    )


def unrolled_hash(key_words: jax.Array, counter: jax.Array) -> _Words:
    schedule = (key_words[0], key_words[1], key_words[0] ^ key_words[1] ^ _KEY_PARITY)
    left, right = schedule[0], counter + schedule[1]
    for step in range(20):
        rotation = _ROTATIONS[step % 8]
        left = left + right
        right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        if step % 4 == 3:
            injection = step // 4 + 1
            left = left + schedule[injection % 3]
            right = right + (schedule[(injection + 1) % 3] + np.uint32(injection))
    return left, right
