import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

import jaxreg
from tests.helpers import assert_close, normal

FOUR = jnp.array([1.0, 1, 3, 3])


def batch_norm(x, *affine, **options):
    stats = jaxreg.init_batch_stats(x.shape[options.get("axis", -1)])
    return jaxreg.batch_norm(x, stats, *affine, use_running_average=False, **options)


def reference(x, axes, mask=True, centre=True):
    x = np.asarray(x, np.float64)
    x = x - centre * x.mean(axes, keepdims=True, where=mask)
    return x / np.sqrt((x**2).mean(axes, keepdims=True, where=mask) + 1e-5)


NORMS = {
    "batch": (lambda *a, **k: batch_norm(*a, **k)[0], lambda x, m: reference(x, (0, 1), m)),
    "layer": (jaxreg.layer_norm, lambda x, m: reference(x, -1, m)),
    "rms": (jaxreg.rms_norm, lambda x, m: reference(x, -1, m, centre=False)),
    "group": (
        functools.partial(jaxreg.group_norm, num_groups=2),
        lambda x, m: reference(x.reshape(3, 5, 2, 3), (1, 3), m.reshape(3, 5, 2, 3)).reshape(
            x.shape
        ),
    ),
}


JITTED = {name: jax.jit(functools.partial(norm, epsilon=1e-5)) for name, (norm, _) in NORMS.items()}


@pytest.mark.parametrize("offset", [0, 10_000])
def test_one_one_three_three(offset):
    x = FOUR + offset
    assert_close(jaxreg.layer_norm(x), FOUR - 2)
    assert_close(jaxreg.layer_norm(x, 2, 5), np.array([3, 3, 7, 7]))
    assert_close(
        batch_norm(x[:, None], jnp.array([2]), jnp.array([5]))[0].ravel(), np.array([3, 3, 7, 7])
    )


@pytest.mark.parametrize("name", NORMS)
@given(
    offset=st.sampled_from([0, 30, 1e4, -1e6]),
    spread=st.sampled_from([0.1, 1, 1e3]),
    masked=st.booleans(),
)
def test_matches_float64_at_any_offset(name, offset, spread, masked):
    _, expected = NORMS[name]
    x, scale = normal(3, 5, 6) * spread + offset, normal(6)
    mask = np.asarray(normal(3, 5, 6, seed=1) > -1) | (not masked)
    y = np.asarray(JITTED[name](x, scale, mask=mask if masked else None))
    assert_close(y[mask], (expected(x, mask) * np.asarray(scale))[mask], 2e-5)


@pytest.mark.parametrize("name", NORMS)
def test_derivatives_against_finite_differences(name):
    with jax.enable_x64():
        args = [normal(*shape, dtype=jnp.float64) for shape in ((3, 5, 6), (6,), (6,))]
        check_grads(jax.jit(NORMS[name][0]), args[: 2 if name == "rms" else 3], order=2)


@pytest.mark.parametrize("name", NORMS)
def test_sixteen_bits_have_float32_statistics(name):
    x = (300 * normal(3, 5, 6)).astype(jnp.float16)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        y = JITTED[name](x, jnp.ones(6))
    assert y.dtype == jnp.float16
    assert_close(y, NORMS[name][1](x, np.ones(x.shape, bool)), 2e-3)


def test_batch_norm_jacobian():
    x = np.asarray(normal(5), np.float64)
    unit = reference(x, 0)
    expected = 2 * (np.eye(5) - 1 / 5 - np.outer(unit, unit) / 5) / np.sqrt(x.var() + 1e-5)
    jacobian = jax.jit(jax.jacrev(lambda x: batch_norm(x[:, None], 2.0)[0].ravel()))
    assert_close(jacobian(normal(5)), expected)


def test_one_value_per_feature():
    with pytest.warns(UserWarning, match="LayerNorm"):
        y, pullback = jax.vjp(lambda x: batch_norm(x, None, FOUR)[0], normal(1, 4))
    assert_close((y, pullback(y)), (FOUR[None], (np.zeros((1, 4)),)), 1e-3)


def test_layer_norm_ignores_the_rest_of_the_batch():
    x = normal(3, 4)
    assert_close(jaxreg.layer_norm(x.at[1:].set(jnp.nan))[0], jaxreg.layer_norm(x[0]))


def test_running_statistics():
    x = FOUR[:, None]
    assert_close(tuple(batch_norm(x, momentum=0)[1]), (np.array([2]), np.array([1])))
    assert_close(batch_norm(x, momentum=0, unbiased_running_var=True)[1].var[0], 4 / 3)
    stats = batch_norm(2 * x, momentum=0.9)[1]
    assert_close(tuple(stats), (np.array([0.4]), np.array([1.3])))
    y, same = jaxreg.batch_norm(x, stats, use_running_average=True)
    assert_close((y, same), ((x - 0.4) / 1.3**0.5, stats))


def test_masks():
    y, stats = jax.jit(batch_norm)(normal(4, 2), mask=np.zeros((4, 1), bool))
    assert_close(stats, jaxreg.init_batch_stats(2))
    assert jnp.isfinite(y).all()
    padded = jnp.append(FOUR, jnp.nan)[:, None]
    unbiased = jax.jit(functools.partial(batch_norm, momentum=0, unbiased_running_var=True))
    stats = unbiased(padded, mask=~np.isnan(padded))[1]
    assert_close(tuple(stats), (np.array([2]), np.array([4 / 3])))


def test_other_axes():
    x, scale = normal(3, 5, 6), normal(5, 6)
    assert_close(batch_norm(x, axis=1)[0], reference(x, (0, 2)))
    assert_close(
        jaxreg.layer_norm(x, scale, axis=(1, 2)), reference(x, (1, 2)) * np.asarray(scale), 1e-4
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jaxreg.layer_norm(x, jnp.ones(3)), "scale has shape"),
        (lambda x: jaxreg.layer_norm(x, axis=2), "axis=2"),
        (lambda x: jaxreg.layer_norm(x, mask=jnp.ones(3)), "mask has shape"),
        (lambda x: jaxreg.rms_norm(x, epsilon=-1), "epsilon=-1"),
        (lambda x: jaxreg.group_norm(x, num_groups=3), "num_groups=3"),
        (lambda x: batch_norm(x, momentum=2), "momentum=2"),
        (
            lambda x: jaxreg.batch_norm(x, jaxreg.init_batch_stats(3), use_running_average=True),
            "stats.mean",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(3, 4))
