import contextlib
import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxreg
import jaxreg.linen
import jaxreg.nnx
from tests.helpers import KEY, lowered_on, normal


def assert_same_as_flax(key, x, rate, dims=()):
    ours = functools.partial(jaxreg.dropout, rate=rate, deterministic=False, broadcast_dims=dims)
    flax = jax.jit(lambda key, x: nn.Dropout(rate, dims).apply({}, x, False, key))
    for path in ("auto", "xla"):
        np.testing.assert_array_equal(
            lowered_on(path, ours, key, x).compile()(key, x), flax(key, x)
        )


@given(
    st.integers(0, 2**31 - 1),
    st.lists(st.integers(1, 20), max_size=3),
    st.floats(0, 1),
    st.booleans(),
)
def test_equals_flax_in_every_bit(seed, shape, rate, share):
    assert_same_as_flax(jax.random.key(seed), normal(*shape), rate, (0,) if share and shape else ())


@pytest.mark.parametrize(
    ("context", "key"),
    [
        (contextlib.nullcontext, KEY),
        (contextlib.nullcontext, jax.random.PRNGKey(5)),
        (contextlib.nullcontext, jax.random.key(5, impl="rbg")),
        (jax.enable_x64, KEY),
        (lambda: jax.threefry_partitionable(False), KEY),
    ],
)
def test_equals_flax_under_every_setting(context, key):
    with context():
        assert_same_as_flax(key, normal(300, 1001), 0.1)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("rate", [np.float32(0.1), np.float16(0.1)], ids=repr)
def test_a_numpy_rate_gives_flaxs_mask(rate, x64):
    x = normal(40, 50)
    with jax.enable_x64(x64):
        assert_same_as_flax(KEY, x, rate)
        for ours, flax in (
            (jaxreg.linen.Dropout(rate).apply, nn.Dropout(rate).apply),
            (
                lambda _, x, flag, key: jaxreg.nnx.Dropout(rate)(x, rngs=key),
                lambda _, x, flag, key: nnx.Dropout(rate)(x, rngs=key),
            ),
        ):
            np.testing.assert_array_equal(ours({}, x, False, KEY), flax({}, x, False, KEY))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="about XLA:CPU")
def test_only_jaxs_own_mask_has_a_loop():
    def loops(fn):
        return "stablehlo.while" in lowered_on("xla", fn, KEY).as_text()

    assert loops(lambda key: jax.random.bernoulli(key, 0.9, (64,)))
    assert not loops(lambda key: jaxreg.dropout(key, normal(64), rate=0.1, deterministic=False))


@pytest.mark.skipif("jax_legacy_random_uniform" not in jax.config.values, reason="an older JAX")
def test_equals_flax_when_jax_reads_24_bits():
    # With q between two multiples of 2**-23, one draw in 2**24 differs. Put q just there.
    draws = np.asarray(jax.random.bits(KEY, (64,))) >> 8
    index = np.flatnonzero(draws % 2)[0]
    rate = 1 - float(draws[index]) / 2**24
    before = jax.config.values["jax_legacy_random_uniform"]
    try:
        for legacy in (True, False):
            jax.config.update("jax_legacy_random_uniform", legacy)
            assert jax.random.bernoulli(KEY, 1 - rate, (64,))[index] == legacy
            assert_same_as_flax(KEY, normal(64), rate)
    finally:
        jax.config.update("jax_legacy_random_uniform", before)
