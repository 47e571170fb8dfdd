import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jaxreg
from tests.helpers import (
    both_ways,
    instruction_sets,
    kernel_calls,
    lowered_on,
    needs_kernels,
    normal,
)

pytestmark = needs_kernels
EPSILON = 1e-5
SIZES = st.sampled_from([1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 67])


def ours(name, groups, x, scale, bias):
    if name == "batch":
        stats = jaxreg.init_batch_stats(x.shape[-1])
        return jaxreg.batch_norm(x, stats, scale, bias, use_running_average=False)[0]
    if name == "group":
        return jaxreg.group_norm(x, scale, bias, num_groups=groups, epsilon=EPSILON)
    if name == "rms":
        return jaxreg.rms_norm(x, scale, epsilon=EPSILON)
    return jaxreg.layer_norm(x, scale, bias, epsilon=EPSILON)


def reference(name, groups, *arrays):
    """The output and the three gradients, in float64."""
    shape, centre = arrays[0].shape, name != "rms"
    dy, x, scale, bias = (
        np.asarray(a, np.float64).reshape(*a.shape[:-1], groups, -1) for a in arrays
    )
    axes = {"batch": (0, 1), "group": (1, 3)}.get(name, (2, 3))
    mean = functools.partial(np.mean, axis=axes, keepdims=True)
    x = x - centre * mean(x)
    gain = 1 / np.sqrt(mean(x**2) + EPSILON)
    unit, g = x * gain, dy * scale
    dx = gain * (g - centre * mean(g) - unit * mean(g * unit))
    return (
        (unit * scale + centre * bias).reshape(shape),
        dx.reshape(shape),
        (dy * unit).sum((0, 1)).ravel(),
        centre * dy.sum((0, 1)).ravel(),
    ), gain.max()


@pytest.mark.parametrize("name", ["layer", "rms", "batch", "group"])
@given(
    samples=SIZES,
    positions=SIZES.filter(lambda n: n > 1),
    size=SIZES,
    groups=st.integers(1, 3),
    offset=st.sampled_from([0, 3, 1e4, -1e6]),
    dtype=st.sampled_from([jnp.float32, jnp.bfloat16]),
)
@example(samples=3, positions=1031, size=17, groups=3, offset=0, dtype=jnp.float32)  # many tasks
@example(samples=9, positions=11, size=1031, groups=2, offset=1e4, dtype=jnp.float32)  # long rows
@example(samples=1, positions=2, size=1, groups=1, offset=0, dtype=jnp.bfloat16)
def test_matches_float64(name, samples, positions, size, groups, offset, dtype):
    shape = (samples, positions, size * groups)
    x = (np.asarray(normal(*shape)) + offset).astype(dtype)
    args = normal(*shape, seed=1, dtype=dtype), x, normal(shape[-1]), normal(shape[-1], seed=1)
    wanted, gain = reference(name, groups, *args)
    for isa in instruction_sets():
        lowered = lowered_on(isa, both_ways(functools.partial(ours, name, groups)), *args)
        assert kernel_calls(lowered) == ["norm", "norm_grad"]
        results = lowered.compile()(*args)
        assert [r.dtype for r in results] == [dtype, dtype, jnp.float32, jnp.float32]
        # The terms of dx are as large as the gain, and those of a sum as its root.
        sizes = 1, gain, *[np.sqrt(samples * positions)] * 2
        for got, want, size in zip(results, wanted, sizes, strict=True):
            rounding = 2**-8 if got.dtype == jnp.bfloat16 else 1e-5
            np.testing.assert_allclose(np.asarray(got, float), want, rounding, 1e-5 * size)


def test_an_outlier_does_not_spoil_the_pivot():
    x = normal(1, 20_000, 3).at[0, 0].set(1e5) + 1e3
    args = x, x, jnp.ones(3), jnp.zeros(3)
    want = reference("batch", 1, *args)[0][0]
    np.testing.assert_allclose(ours("batch", 1, *args[1:]), want, rtol=1e-5, atol=1e-7)


def test_batch_statistics():
    x = 1e4 + normal(500, 70, 19)
    stats = jaxreg.init_batch_stats(19)
    new = jaxreg.batch_norm(x, stats, use_running_average=False, momentum=0)[1]
    x = np.asarray(x, np.float64)
    np.testing.assert_allclose(new, (x.mean((0, 1)), x.var((0, 1))), rtol=1e-6)


def test_a_nan_stays_in_its_own_row_or_channel():
    x = normal(4, 5, 19).at[1, 2, 17].set(jnp.nan)
    for name, axes in (("layer", 2), ("batch", (0, 1))):
        y = ours(name, 1, x.astype(jnp.bfloat16), None, None)
        assert (jnp.isnan(y) == jnp.isnan(x).any(axes, keepdims=True)).all()


def test_empty_arrays_reach_no_kernel():
    assert not kernel_calls(lowered_on("auto", jaxreg.layer_norm, jnp.zeros((0, 4))))


@pytest.mark.parametrize("api", ["nnx", "linen"])
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "BatchNorm", "GroupNorm"])
def test_the_modules_use_the_kernels(api, name):
    from flax import nnx

    import jaxreg.linen
    import jaxreg.nnx

    options = {"BatchNorm": {"use_running_average": False}}.get(name, {})

    def call(x):
        if api == "nnx":
            return getattr(jaxreg.nnx, name)(32, rngs=nnx.Rngs(0), **options)(x)
        return getattr(jaxreg.linen, name)(**options).init_with_output(jax.random.key(0), x)[0]

    assert kernel_calls(lowered_on("auto", call, normal(2, 3, 32))) == ["norm"]


@pytest.mark.parametrize("dtypes", [(jnp.bfloat16, jnp.float32), (jnp.float32, jnp.bfloat16)])
def test_an_output_of_another_dtype(dtypes):
    x, dy = normal(2, 3, 19, dtype=dtypes[0]), normal(2, 3, 19, seed=1, dtype=dtypes[1])
    norm = functools.partial(jaxreg.layer_norm, epsilon=EPSILON, dtype=dtypes[1])
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        lowered = lowered_on("auto", both_ways(norm), dy, x)
    assert kernel_calls(lowered) == ["norm", "norm_grad"]
    wanted = reference("layer", 1, dy, x, jnp.ones(19), jnp.zeros(19))[0][:2]
    for got, want, dtype in zip(lowered.compile()(dy, x), wanted, dtypes[::-1], strict=True):
        assert got.dtype == dtype
        np.testing.assert_allclose(np.asarray(got, float), want, 2**-8, 1e-5)
