import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxreg
import jaxreg.nnx
from jaxreg.analysis import skip_report
from tests.helpers import KEY, keys, normal

X, W = normal(32, 64), normal(64, 64)
MATMUL = 2 * 32 * 64 * 64


def block(key, x, w, **options):
    options = {"rate": 0.3, "mode": "batch", "deterministic": False, **options}
    return jaxreg.residual(key, lambda x: jnp.tanh(x @ w), x, **options)


def test_scans_count_each_trip_and_gradients_count_too():
    def loss(w, keys):
        return lax.scan(lambda x, key: (block(key, x, w), None), X @ w, keys)[0].sum()

    report = skip_report(loss, W, keys(9))
    assert (report.total_flops, report.skippable_fraction, report.reasons) == (10 * MATMUL, 0.9, ())
    assert str(report).startswith("Expected work: 0.73 of")
    report = skip_report(jax.grad(loss), W, keys(9))
    assert (report.skippable_flops, report.dense_flops) == (27 * MATMUL, 29 * MATMUL)
    assert report.expected_flops == pytest.approx((2 + 0.7 * 27) * MATMUL)
    assert report.dropped_layers == pytest.approx(0.3 * 9)


def test_convolutions_are_counted():
    x, w = normal(2, 4, 9, 9), normal(6, 2, 3, 3)
    conv = functools.partial(
        lax.conv_general_dilated, window_strides=(2, 2), padding="SAME", feature_group_count=2
    )
    assert skip_report(conv, x, w).total_flops == 2 * (2 * 6 * 5 * 5) * (2 * 3 * 3)


def test_a_switch_counts_as_its_largest_arm():
    report = skip_report(functools.partial(block, mode="row", execution="skip"), KEY, X, W)
    assert (report.total_flops, report.skippable_fraction) == (MATMUL, 1)


@pytest.mark.parametrize("transform", [lambda fn: fn, functools.partial(jax.grad, argnums=2)])
@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (functools.partial(block, mode="row"), "Row gates are masked"),
        (functools.partial(block, execution="mask"), "execution='mask'"),
        (functools.partial(block, mode="subset", rate=0.02), "too few rows on a shard"),
        (functools.partial(block, deterministic=True), "No gate"),
        (
            lambda key, x, w: jax.vmap(block, (0, 0, None))(jax.random.split(key, 32), x, w),
            "vmapped",
        ),
        (
            lambda key, x, w: jaxreg.drop_path(
                key, x @ w, rate=0.3, mode="batch", deterministic=False
            ),
            "drop_path",
        ),
    ],
)
def test_says_why_a_gate_does_not_skip(fn, reason, transform):
    report = skip_report(transform(lambda *args: fn(*args).sum()), KEY, X, W)
    assert report.skippable_fraction == 0 < report.total_flops
    assert len(report.reasons) == 1 and reason in str(report) and "no saving" in str(report)


def test_a_loop_of_unknown_length_is_flagged():
    assert "counted once" in str(
        skip_report(lambda n, w: lax.fori_loop(0, n, lambda _, x: x @ w, X), 3, W)
    )


def stack_report(depth, rates, **options):
    def loss(weights, x, key):
        y = jaxreg.scan_layers(key, layer, weights, x, rates=rates, deterministic=False, **options)
        return (y**2).sum()

    return skip_report(jax.grad(loss, (0, 1)), normal(depth, 64, 64), X, KEY)


def layer(w, x, scale):
    return x + scale * jnp.tanh(x @ w)


@pytest.mark.parametrize("mode", ["batch", "subset", "fixed-depth"])
def test_the_expected_work_of_a_stack_is_what_its_rates_keep(mode):
    report = stack_report(8, np.repeat([0.25, 0.75], 4), mode=mode)
    assert (report.dense_flops, report.reasons) == (3 * 8 * MATMUL, ())
    assert report.expected_fraction == pytest.approx(0.5)
    assert report.dropped_layers == pytest.approx(0 if mode == "subset" else 4)


def test_a_short_stack_is_named():
    report = stack_report(4, 0.2, mode="fixed-depth")
    assert report.expected_fraction == 1 and "runs 4 of 4 where the rates keep 3.2" in str(report)


def test_skipped_rows_are_expected_to_do_the_work_that_they_then_do():
    seen = []

    def branch(x):
        jax.debug.callback(lambda: seen.append(len(x)))
        return x @ W

    def run(key, x):
        options = {"mode": "row", "execution": "skip", "deterministic": False}
        return jaxreg.residual(key, branch, x, rate=0.6, **options)

    jax.block_until_ready(jax.jit(lambda keys: lax.map(lambda key: run(key, X), keys))(keys(400)))
    jax.effects_barrier()
    assert skip_report(run, KEY, X).expected_fraction == pytest.approx(sum(seen) / 400 / 32, 0.04)


@pytest.mark.parametrize(("rate", "reason"), [(0.6, "Recomputation"), (0.1, "the whole batch")])
def test_what_row_skipping_loses_is_named(rate, reason):
    def loss(x, w, key):
        return (block(key, x, w, rate=rate, mode="row", execution="skip") ** 2).sum()

    report = skip_report(jax.grad(loss, (0, 1)), X, W, KEY)
    assert 1.05 * (1 - rate) < report.expected_fraction <= 1
    assert len(report.reasons) == 1 and reason in str(report)


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize(("shape", "is_drop_path"), [((32, 1), True), ((32, 64), False)])
def test_a_models_own_drop_path_is_told_from_dropout(shape, is_drop_path, scanned):
    def step(x, own):
        w, key = own
        return x + jnp.tanh(x @ w) * jax.random.bernoulli(key, 0.8, shape) / 0.8, None

    def loss(weights, keys, x):
        if scanned:
            return (lax.scan(jax.checkpoint(step), x, (weights, keys))[0] ** 2).sum()
        return (step(x, (weights[0], keys[0]))[0] ** 2).sum()

    text = str(skip_report(jax.grad(loss), normal(3, 64, 64), keys(3), X))
    advice = "Set its rate to 0, and use jaxreg.gate_residuals"
    assert (advice in text) == ("test_skip_report.py:" in text) == is_drop_path


@pytest.mark.parametrize("mode", ["batch", "subset"])
def test_a_gate_after_a_shared_adapter_is_not_taken_for_a_models_own_drop_path(mode):
    def model(x):
        shared = x @ W
        shared = shared + jnp.tanh(shared @ W.T)
        return x + jnp.tanh(jnp.tanh(shared @ -W) @ W**2) @ W**3, shared

    options = {"rate": 0.5, "mode": mode, "deterministic": False}
    report = skip_report(lambda key, x: jaxreg.gate_residuals(key, model, x, **options), KEY, X)
    assert report.expected_fraction == pytest.approx(0.7) and not report.reasons


def test_a_traced_rate_is_counted_at_its_worst():
    report = skip_report(lambda rate, *args: block(*args, rate=rate), 0.3, KEY, X, W)
    assert report.expected_fraction == 1 and "rate is traced" in str(report)


def test_a_given_subset_gate_repeats_no_matmul_in_its_own_arm():
    def loss(w, gate, x):
        return (block(None, x, w, gate=gate, mode="subset", rate=0.75) ** 2).sum()

    gate = np.arange(32) < 8
    traced = skip_report(jax.grad(loss), W, gate, X)
    assert traced.skippable_fraction == 1 and "passed in" in str(traced)
    constant = skip_report(jax.grad(lambda w, x: loss(w, gate, x)), W, X)
    assert (constant.total_flops, constant.skippable_flops) == (2 * MATMUL / 4, 0)


def test_a_conditional_that_the_compiler_removes_is_named():
    def run(x, w):
        return block(None, x, w, gate=jnp.ones(()) > 0)

    report = skip_report(run, X, W)
    assert (report.total_flops, report.skippable_flops) == (MATMUL, 0)
    assert len(report.reasons) == 1 and "compiler removed" in str(report)


@pytest.mark.parametrize("graph", [True, False])
def test_a_function_under_nnx_jit(graph):
    with nnx.set_graph_mode(graph), nnx.set_graph_updates(graph):
        rngs = nnx.Rngs(0)
        model = jaxreg.nnx.Residual(nnx.Linear(64, 64, rngs=rngs), rate=0.3, mode="row", rngs=rngs)
        report = skip_report(nnx.jit(lambda model, x: model(x)), model, X)
    assert report.total_flops == MATMUL and "Row gates are masked" in str(report)


def test_a_gated_solver_is_named():
    def run(gate, w):
        return jaxreg.gated_residual(gate, jnp.linalg.cholesky, w, rate=0.3)

    report = skip_report(run, True, W)
    assert len(report.uncounted) == len(report.reasons) == 1
    assert f"{report.uncounted[0]} cannot be counted" in str(report)


@pytest.mark.parametrize("filtered", [True, False])
def test_an_equinox_step_that_takes_a_model(filtered):
    eqx = pytest.importorskip("equinox")
    layers = [eqx.nn.Linear(64, 64, key=KEY), eqx.nn.Dropout(0.1, inference=True)]
    # Without a function among its leaves, only filter_jit tells that the flags are static.
    model = eqx.nn.Sequential(layers + [eqx.nn.Lambda(jnp.tanh)] * (not filtered))

    def step(model, key, x):
        options = {"rate": 0.3, "mode": "batch", "deterministic": False}
        return model, jaxreg.residual(key, jax.vmap(model), x, **options)

    report = skip_report(eqx.filter_jit(step) if filtered else step, model, KEY, x=X)
    assert (report.total_flops, report.skippable_fraction) == (MATMUL, 1)


def test_a_baseline_that_the_compiler_works_out_is_named():
    x, w = normal(4, 3, 8), normal(8, 8)
    report = skip_report(lambda key: block(key, x, w, rate=0.5, mode="subset"), KEY)
    assert "Pass the input and the weights as arguments" in str(report)
