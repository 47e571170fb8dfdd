"""Inputs at the edge of what a norm can do, on the formulas and on the kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from tests.helpers import assert_close, both_ways, lowered_on, normal


def batch_norm(x, *affine, **options):
    stats = jaxreg.init_batch_stats(x.shape[-1])
    return jaxreg.batch_norm(x, stats, *affine, use_running_average=False, **options)[0]


CENTRED = {
    "batch": batch_norm,
    "layer": jaxreg.layer_norm,
    "group": functools.partial(jaxreg.group_norm, num_groups=2),
}
NORMS = {**CENTRED, "rms": jaxreg.rms_norm}
each_path = pytest.mark.parametrize("path", ["auto", "off"])


@each_path
@pytest.mark.parametrize("name", CENTRED)
@pytest.mark.parametrize("part", [lambda y: y, lambda y: y[..., 0]], ids=["whole", "sliced"])
def test_equal_values_give_the_bias(name, part, path):
    for shape in ((8, 14), (7, 33, 14)):
        norm = lowered_on(
            path, lambda x: part(CENTRED[name](x, 2.0, 3.0)), jnp.zeros(shape)
        ).compile()
        for value in (1e4 / 3, 1e8 / 3, -7e12 / 9, 2.0**30 - 64):
            np.testing.assert_array_equal(norm(jnp.full(shape, value, jnp.float32)), 3)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("padding", [np.nan, np.inf, -3e38])
def test_padding_reaches_no_gradient(name, padding):
    mask = (np.arange(24) % 5 != 3).reshape(2, 3, 4)

    @jax.jit
    def gradients(fill):
        def loss(x, scale):
            return (
                jnp.where(mask, NORMS[name](x, scale, mask=mask), 0) * normal(2, 3, 4, seed=1)
            ).sum()

        return jax.grad(loss, (0, 1))(jnp.where(mask, normal(2, 3, 4) / 10, fill), normal(4))

    assert_close(gradients(padding), gradients(0.0))


@pytest.mark.parametrize("name", NORMS)
def test_masked_entries_stay_finite_in_float16(name):
    x = jnp.full((2, 3, 4), 66, jnp.float16)
    assert np.isfinite(jax.jit(NORMS[name])(x, mask=np.zeros(4, bool))).all()


@each_path
@pytest.mark.parametrize("name", NORMS)
def test_values_whose_squares_overflow_give_nan(name, path):
    signs = jnp.array([[[-1.0, -1, 1, 1], [1, 1, -1, -1]]])
    norm = lowered_on(path, NORMS[name], signs).compile()
    assert_close(norm(1e18 * signs), signs)
    assert jnp.isnan(norm(1e20 * signs)).all()


@each_path
@pytest.mark.parametrize("name", NORMS)
def test_gradients_hold_over_the_whole_range(name, path):
    x, dy = normal(2, 3, 4), normal(2, 3, 4, seed=1)
    view = {"batch": (1, 6, 4, 1), "group": (2, 3, 2, 2)}.get(name, (6, 1, 1, 4))

    def mean(value):
        return value.mean((1, 3), keepdims=True)

    wide, g = (np.asarray(value, np.float64).reshape(view) for value in (x, dy))
    wide, centred_g = (value - (name != "rms") * mean(value) for value in (wide, g))
    unit = wide / mean(wide**2) ** 0.5
    want = (centred_g - unit * mean(g * unit)) / mean(wide**2) ** 0.5
    run = lowered_on(path, both_ways(functools.partial(NORMS[name], epsilon=0.0)), dy, x).compile()
    for size, slope in (1e13, 1), (1e18, 1), (1e-15, 1), (1e17, 1e-7):
        assert_close(run(slope * dy, size * x)[1] * (size / slope), want.reshape(x.shape), 1e-4)


@pytest.mark.parametrize("value", [np.inf, np.nan, 1e30])
def test_running_statistics_skip_a_batch_that_is_not_finite(value):
    x, stats = normal(4, 2).at[0, 0].set(value), jaxreg.init_batch_stats(2)
    assert_close(jaxreg.batch_norm(x, stats, use_running_average=False)[1], stats, 0)


@pytest.mark.parametrize("use_fast_variance", [False, True])
def test_the_third_derivative_at_zero_variance(use_fast_variance):
    def first(t):  # t / sqrt(t² + 1) = t - t³/2 + ...
        x = 5 + t * jnp.array([1.0, -1.0])
        return jaxreg.layer_norm(x, epsilon=1.0, use_fast_variance=use_fast_variance)[0]

    assert_close(jax.jit(jax.grad(jax.grad(jax.grad(first))))(0.0), -3)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_inputs(name, shape):
    if name == "batch" and not shape[-1]:
        pytest.skip("init_batch_stats needs a feature")
    got = jax.jit(both_ways(NORMS[name]))(np.zeros(shape), np.zeros(shape), np.ones(shape[-1]))
    assert_close(got, (np.zeros(shape), np.zeros(shape), np.zeros(shape[-1])))
