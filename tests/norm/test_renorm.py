"""Batch renormalisation, against Algorithm 1 of Ioffe (2017) in float64 NumPy."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxreg
import jaxreg.linen
import jaxreg.nnx
from jaxreg.training import recalibrate
from tests.helpers import KEY, assert_close, both_ways, needs_four_devices, normal

EPSILON = 1e-5
# Under the limits (2, 1), each of r and d is clipped from above, from below and not at all.
LIMITS = 2.0, 1.0
STATS = jaxreg.BatchStats(np.float32([0.3, -4, 9, 0.1]), np.float32([1.5, 0.05, 30, 0.8]))
X, DY, SCALE, BIAS = normal(8, 3, 4), normal(8, 3, 4, seed=1), normal(4), normal(4, seed=1)
each_path = pytest.mark.parametrize("path", ["auto", "off"])


def paper(x, limits=LIMITS, stats=STATS, scale=1.0, bias=0.0, dy=0.0):
    """The output, and the gradients of `x`, `scale` and `bias`."""
    shape, (r_max, d_max) = x.shape, limits
    x, dy = (np.broadcast_to(np.float64(a), shape).reshape(-1, shape[-1]) for a in (x, dy))
    mean, var, scale, bias = map(np.float64, (*stats, scale, bias))
    centred, sigma, running = x - x.mean(0), np.sqrt(x.var(0) + EPSILON), np.sqrt(var + EPSILON)
    r = np.clip(sigma / running, 1 / r_max, r_max)
    d = np.clip((x.mean(0) - mean) / running, -d_max, d_max)
    unit, d_unit = centred / sigma * r + d, dy * scale
    d_sigma = (d_unit * centred * -r / sigma**2).sum(0)
    d_mean = (d_unit * -r / sigma).sum(0)
    dx = d_unit * r / sigma + d_sigma * centred / (len(x) * sigma) + d_mean / len(x)
    return (scale * unit + bias).reshape(shape), dx.reshape(shape), (dy * unit).sum(0), dy.sum(0)


def train(x, scale=None, bias=None, stats=STATS, renorm=LIMITS, **options):
    options |= {"use_running_average": False, "renorm": renorm}
    return jaxreg.batch_norm(x, stats, scale, bias, **options)


def output(*args, **options):
    return train(*args, **options)[0]


def test_wide_limits_give_what_inference_gives():
    x, stats = jnp.array([[1.0], [1], [3], [3]]), jaxreg.BatchStats(jnp.zeros(1), jnp.full(1, 4.0))
    y = jax.jit(lambda x: output(x, stats=stats, renorm=(np.inf, np.inf), epsilon=0.0))(x)
    assert y.ravel().tolist() == [0.5, 0.5, 1.5, 1.5]


@each_path
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_value_and_gradients_follow_the_paper(path, dtype, tolerance):
    with jaxreg.using_cpu_path(path), jax.enable_x64(dtype == np.float64):
        got = jax.jit(both_ways(output))(*(np.asarray(a, dtype) for a in (DY, X, SCALE, BIAS)))
    assert_close(got, paper(X, scale=SCALE, bias=BIAS, dy=DY), tolerance)


@each_path
def test_traced_limits_of_one_and_zero_are_batch_norm_exactly(path):
    @jax.jit
    def run(stats, renorm):
        norm = functools.partial(train, stats=stats, renorm=renorm)
        (y, new), pullback = jax.vjp(norm, X, SCALE, BIAS)
        return y, pullback((DY, new)), new

    broken = jaxreg.BatchStats(np.float32([0, np.nan, 0, 0]), np.float32([np.inf, 1, 0, -1]))
    with jaxreg.using_cpu_path(path):
        plain = run(STATS, None)
        chex.assert_trees_all_equal(run(STATS, (1.0, 0.0)), plain)
        chex.assert_trees_all_equal(run(STATS, (0.5, -1.0)), plain)  # Raised to the least.
        chex.assert_trees_all_equal(run(broken, (1.0, 0.0))[:2], run(broken, None)[:2])
        chex.assert_trees_all_equal(run(STATS, LIMITS)[2], plain[2])  # The same update.


def test_the_limits_and_the_running_statistics_get_no_gradient():
    grads = jax.jit(jax.grad(lambda given: (DY * output(X, **given)).sum()))(
        {"stats": STATS, "renorm": LIMITS}
    )
    assert not any(leaf.any() for leaf in jax.tree.leaves(grads))


def test_other_axes_dtypes_and_a_scale_for_each_example():
    x, scale = X.astype(jnp.bfloat16), normal(8, 1, 4)

    @jax.jit
    def run(x):
        return output(x), output(X.swapaxes(1, 2), axis=1).swapaxes(1, 2), output(X, scale)

    narrow, first, adaptive = run(x)
    assert narrow.dtype == jnp.bfloat16
    assert_close(narrow, paper(x)[0], 1e-2)
    assert_close((first, adaptive), (paper(X)[0], paper(X)[0] * np.asarray(scale)))


def test_padding_is_left_out():
    mask = np.arange(8)[:, None, None] < 5
    masked = jax.jit(both_ways(functools.partial(output, mask=mask)))
    y, dx = masked(DY * mask, np.where(mask, X, np.nan))
    assert_close((y[:5], dx[:5]), paper(X[:5], dy=DY[:5])[:2])
    assert np.isfinite(y).all() and not dx[5:].any()


@needs_four_devices
def test_devices_share_one_correction():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (P("data"), P(), P()), "out_specs": P("data")}
    norm = jax.shard_map(functools.partial(output, axis_name="data"), mesh=mesh, **specs)
    assert_close(
        jax.jit(both_ways(norm))(DY, X, SCALE, BIAS), paper(X, scale=SCALE, bias=BIAS, dy=DY)
    )


def test_in_a_gate_whose_kernel_absorbs_the_sum():
    @jax.jit
    def run(gate, limits):
        def block(x):
            def branch(x):
                return train(x, SCALE, BIAS, renorm=limits)

            return jaxreg.gated_residual(gate, branch, x, rate=0.2, scaling="none", has_aux=True)

        y, pullback, stats = jax.vjp(block, X, has_aux=True)
        return y, *pullback(DY), stats

    y, dx, *_ = paper(X, scale=SCALE, bias=BIAS, dy=DY)
    assert_close(run(True, LIMITS), (X + y, DY + dx, jax.jit(train)(X)[1]))
    assert_close(run(False, LIMITS)[:2], (X, DY))


def test_a_step_matches_keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    clipping = {"rmin": 1 / 2, "rmax": 2.0, "dmax": 1.0}
    layer = keras.layers.BatchNormalization(renorm=True, renorm_clipping=clipping)
    layer.build(X.shape)
    deviation = np.sqrt(STATS.var + 1e-3)
    # The moving mean, variance and deviation, then the mean and the deviation for the correction.
    state = [*STATS, deviation, STATS.mean, deviation]

    def theirs(x, *affine):
        return layer.stateless_call(affine, state, x, training=True)[0]

    ours = functools.partial(output, epsilon=1e-3)
    assert_close(*(jax.jit(both_ways(norm))(DY, X, SCALE, BIAS) for norm in (ours, theirs)))


FRESH = np.zeros(4), np.ones(4)


def test_the_nnx_module_follows_a_warm_up_with_no_new_state():
    rngs, traces = nnx.Rngs(0), []
    norm = jaxreg.nnx.BatchNorm(4, momentum=1.0, renorm=(1.1, 0.01), rngs=rngs)
    plain = nnx.BatchNorm(4, rngs=rngs)
    assert jax.tree.structure(nnx.state(norm)) == jax.tree.structure(nnx.state(plain))
    block = jaxreg.nnx.Residual(norm, rate=0.5, mode="batch", scaling="none", rngs=rngs)

    @nnx.jit
    def run(block, limits, x):
        traces.append(limits)
        view = nnx.view(block, renorm=limits)
        ys = block(x, gate=True), view(x, gate=True), block(x, gate=True, renorm=limits)
        return [y - x for y in ys]

    for limits in (1.0, 0.0), (2.0, 1.0):
        own, given = (paper(3 * X + 2, each, FRESH)[0] for each in ((1.1, 0.01), limits))
        assert_close(run(block, limits, 3 * X + 2), [own, given, given])
    assert len(traces) == 1


def test_the_linen_module_loads_flaxs_variables():
    variables = nn.BatchNorm(use_running_average=False).init(KEY, X)
    variables["batch_stats"] = STATS._asdict()

    @jax.jit
    def run(limits):
        norm = jaxreg.linen.BatchNorm(use_running_average=False, renorm=limits)
        apply = functools.partial(norm.apply, variables, X, mutable="batch_stats")
        return apply(), apply(renorm=(1.1, 0.01))[0]

    (y, new), overridden = run(LIMITS)
    assert_close((y, overridden), (paper(X)[0], paper(X, (1.1, 0.01))[0]))
    assert_close(new, {"batch_stats": jax.jit(train)(X)[1]._asdict()})


# A first norm of epsilon 2 hands on the variance `var / (var + 2)` and no mean, if it is plain.
UNCORRECTED = np.zeros(4), np.var(X, (0, 1)) / (np.var(X, (0, 1)) + 2)


def test_recalibrating_nnx_measures_with_no_correction():
    norms = [jaxreg.nnx.BatchNorm(4, epsilon=2.0, renorm=LIMITS, rngs=nnx.Rngs(0)) for _ in "ab"]
    recalibrate(nnx.Sequential(*norms), [X + 5])
    assert_close((norms[1].mean[...], norms[1].var[...]), UNCORRECTED)
    assert norms[0].renorm == LIMITS


def test_recalibrating_linen_measures_with_no_correction():
    model = nn.Sequential([jaxreg.linen.BatchNorm(True, epsilon=2.0, renorm=LIMITS) for _ in "ab"])
    stats = recalibrate(model, [X + 5], variables=model.init(KEY, X))["batch_stats"]["layers_1"]
    assert_close((stats["mean"], stats["var"]), UNCORRECTED)


@pytest.mark.parametrize(
    ("renorm", "error", "message"),
    [
        (True, TypeError, r"renorm=True is not a pair.*\(3, 5\)"),
        ({"rmax": 3, "dmax": 5}, TypeError, "is not a pair"),
        ((3, None), TypeError, "d_max=None is not a number"),
        ((0.5, 5), ValueError, "r_max=0.5 must be at least 1"),
        ((3, np.nan), ValueError, "d_max=nan must be at least 0"),
        ((np.ones(4), 5), ValueError, "r_max has shape"),
    ],
)
def test_bad_limits_are_named(renorm, error, message):
    with pytest.raises(error, match=message):
        jaxreg.batch_norm(X, STATS, use_running_average=True, renorm=renorm)


def test_complex_input_is_refused():
    with pytest.raises(TypeError, match="complex64"):
        jax.eval_shape(output, X.astype(jnp.complex64))
