"""Groups and fixed depth, against the same model masked by hand or written for `scan_layers`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreg
from jaxreg.analysis import find_residuals, skip_report
from tests.depth.model.common import HALF, W, X, f, factors, gated, on, work
from tests.helpers import KEY, assert_close, needs_four_devices, normal

DEPTH = 4
WEIGHTS = normal(DEPTH, 2, 4, 4) / 2
ONES = np.ones(DEPTH, np.float32)


def layer(w, h, scale):
    h = h + scale * f(h, w[0])
    return h + scale * jnp.tanh(checkpoint_name(h @ w[1], "mlp"))


def scanned(h, weights, g=ONES, wrap=lambda fn: fn):
    step = wrap(lambda h, own: (layer(own[0], h, own[1]), None))
    return lax.scan(step, h, (weights, g))[0]


def unrolled(h, weights, g=ONES):
    return functools.reduce(lambda h, i: layer(weights[i], h, g[i]), range(DEPTH), h)


def stages(h, weights, g=ONES):
    return scanned(jnp.sin(scanned(h, weights[:2], g[:2])), weights[2:], g[2:])


def nested(h, weights, g=ONES):
    pairs = weights.reshape(2, 2, 2, 4, 4), g.reshape(2, 2, *g.shape[1:])
    return lax.scan(lambda h, own: (scanned(jnp.sin(h), *own), None), h, pairs)[0]


def post_norm(h, weights, g=ONES):
    def step(h, own):
        for w in own[0]:
            h = jax.nn.standardize(h + own[1] * f(h, w))
        return h, None

    return lax.scan(step, h, (weights, g))[0]


def with_hidden_states(h, weights, g=ONES):
    """It also counts its layers, draws from a chain of keys, and runs backwards."""

    def step(carry, own):
        (h, count, key), (w, scale) = carry, own
        key, noise = random.split(key)
        y = layer(w + count * random.normal(noise, w.shape) / 9, h, scale)
        return (y, count + 1, key), (h, y.mean(1), count)

    (h, count, _), ys = lax.scan(step, (h, 0, KEY), (weights, g[::-1]), reverse=True)
    return h * count + ys[0].cumsum(0).sum(0) + (ys[1] * ys[2][:, None, None]).sum(0)


def on_axis_one(h, weights, g=ONES):
    stored = weights.swapaxes(0, 1) * 1.0
    return scanned(h, jnp.moveaxis(stored, 1, 0), g)


OFFLOAD = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["mlp"],
    offload_src="device",
    offload_dst="pinned_host",
)
MODELS = {
    "scanned": scanned,
    "checkpointed": functools.partial(scanned, wrap=jax.checkpoint),
    "unrolled": unrolled,
    "stages": stages,
    "nested": nested,
    "post-norm": post_norm,
    "hidden states": with_hidden_states,
    "axis one": on_axis_one,
}
NO_CONDITIONAL = {"scanned", "checkpointed", "stages", "nested", "hidden states", "axis one"}


def assert_equals_masking(model, rate, x=X, weights=WEIGHTS, **options):
    value = rate.value if isinstance(rate, jaxreg.StagedRate) else rate
    keep = 1 - jaxreg.drop_rates(DEPTH, float(value), schedule=options.get("schedule", "uniform"))

    def both(x, weights, key, rate):
        run = functools.partial(gated, model, key=key, group=2, return_gates=True, **options)
        y, pullback, gates = jax.vjp(functools.partial(run, rate=rate), x, weights, has_aux=True)
        g = (gates.T / keep).T.astype(np.float32)[..., None, None]
        want, pull_masked = jax.vjp(functools.partial(model, g=g), x, weights)
        return (y, pullback(y)), (want, pull_masked(y)), gates

    is_staged = isinstance(rate, jaxreg.StagedRate)
    run, seen = jax.jit(both, static_argnums=() if is_staged else 3), []
    for key in random.split(KEY, 4):
        got, want, gates = run(x, weights, key, rate)
        assert_close(got, want, 1e-3)
        seen.append(np.asarray(gates))
    return np.array(seen)


@pytest.mark.parametrize("name", MODELS)
def test_fixed_depth_equals_masking(name):
    gates = assert_equals_masking(MODELS[name], 0.5, mode="fixed-depth")
    assert (gates.sum(1) == 2).all() and len(np.unique(gates, axis=0)) > 1
    if name in ("stages", "nested"):  # Each scan draws its own depth.
        assert (gates[:, :2].sum(1) == 1).all()
    run = functools.partial(gated, MODELS[name], mode="fixed-depth", rate=0.5, group=2)
    if name in NO_CONDITIONAL:
        assert " cond[" not in str(jax.make_jaxpr(run)(X, WEIGHTS))
        assert work(run, X, WEIGHTS) == work(MODELS[name], X, WEIGHTS) / 2


@pytest.mark.parametrize("name", ["checkpointed", "unrolled", "post-norm"])
@pytest.mark.parametrize("mode", ["batch", "row", "subset"])
def test_a_group_shares_its_gate_in_every_mode(name, mode):
    gates = assert_equals_masking(MODELS[name], 0.3, mode=mode)
    assert gates.shape == (4, DEPTH, *[4] * (mode != "batch")) and not gates.all()


def test_a_staged_rate_that_rises_with_depth():
    options = {"mode": "fixed-depth", "schedule": "timm"}
    assert not assert_equals_masking(with_hidden_states, jaxreg.staged(0.67), **options).all()


@pytest.mark.parametrize("mode", ["fixed-depth", "subset", "batch"])
def test_it_draws_and_computes_what_scan_layers_does(mode):
    options = {"mode": mode, "deterministic": False, "return_gates": True}
    ours = functools.partial(
        jaxreg.gate_residuals, KEY, scanned, rate=[0.5] * 4, group=2, **options
    )
    theirs = functools.partial(jaxreg.scan_layers, KEY, layer, rates=0.5, **options)
    assert_close(jax.jit(ours)(X, WEIGHTS), jax.jit(theirs)(WEIGHTS, X))
    if mode == "subset":  # The stream is gathered once for the layer, and put back once.
        assert str(jax.make_jaxpr(ours)(X, WEIGHTS)).count("jaxreg_take_rows") == 2


def test_a_function_groups_neighbours_and_where_leaves_layers_alone():
    options = {"group": lambda found: found.steps, "where": lambda found: found.steps[0] != 1}
    table = find_residuals(scanned, X, WEIGHTS, **options)
    assert [(found.index, found.gate) for found in table[1:4]] == [(1, 0), (4, 1), (5, 1)]
    assert "6 in 3 groups" in str(table) and "can run at fixed depth" in str(table)
    run = functools.partial(gated, scanned, mode="fixed-depth", rate=2 / 3, return_gates=True)
    y, gates = jax.jit(functools.partial(run, **options))(X, WEIGHTS)
    assert gates.shape == (3,) and gates.sum() == 1
    assert_close(y, scanned(X, WEIGHTS, np.insert(3 * np.float32(gates), 1, 1)), 1e-4)


def sowing(h, weights, state):
    def step(h, w):
        h = h + f(h, w[0])
        y = f(h, w[1])
        return h + y, y.var()

    return lax.scan(step, h, weights)


def returning(h, weights):
    return sowing(h, weights, None)


def test_state_at_fixed_depth_and_a_mean_over_the_layers_that_ran():
    run = functools.partial(gated, sowing, mode="fixed-depth", rate=0.5, group=2, return_gates=True)
    run = functools.partial(run, state=jnp.zeros(DEPTH), scaling="none")
    (y, gates), losses = jax.jit(run)(X, WEIGHTS)
    want, own = sowing(X, WEIGHTS[gates], None)
    assert_close((y, losses[gates], losses.sum() / gates.sum()), (want, own, own.mean()))
    assert " cond[" not in str(jax.make_jaxpr(run)(X, WEIGHTS))


@pytest.mark.parametrize(
    ("model", "group", "reason"),
    [
        (scanned, None, "is not one group"),
        (post_norm, 2, "between the sums of a step"),
        (returning, 2, "between the sums of a step"),
        (lambda h, w: lax.scan(lambda h, w: (2 * layer(w, h, 1), None), h, w)[0], 2, "its carry"),
        (lambda h, w: lax.scan(lambda h, w: (layer(w, h, 1), h @ W), h, w), 2, "still have work"),
        (unrolled, 2, "in no scan"),
    ],
)
def test_what_stops_fixed_depth_is_named(model, group, reason):
    table = str(find_residuals(model, X, WEIGHTS, group=group))
    assert reason in table or model is unrolled
    run = functools.partial(gated, model, mode="fixed-depth", rate=0.5, group=group)
    report = skip_report(lambda key, x, w: run(x, w, key=key), KEY, normal(64, 4), WEIGHTS)
    assert reason in str(report) and report.expected_fraction < 1


def test_the_report_forecasts_a_model_and_gives_advice_that_applies():
    def report(x=X, gates=None, **options):
        run = functools.partial(gated, scanned, rate=0.25, group=2, **options)
        return skip_report(
            lambda key, x, gates: run(x, WEIGHTS, key=key, gates=gates), KEY, x, gates
        )

    assert report(mode="fixed-depth").expected_fraction == 0.75
    assert "mode='fixed-depth'" in str(report(X[:2], mode="subset"))
    passed_in = str(report(gates=jnp.ones(DEPTH, bool)))
    assert "is passed in" in passed_in and "close over" not in passed_in


def test_the_models_own_policy_offloads_what_it_names():
    model = functools.partial(scanned, wrap=functools.partial(jax.checkpoint, policy=OFFLOAD))
    run = functools.partial(gated, model, mode="fixed-depth", rate=0.5, group=2)
    program = str(jax.make_jaxpr(jax.grad(lambda x: run(x, WEIGHTS).sum()))(X))
    assert re.search(r"f32<host>\[2,4,4,4\]", program)


def test_eager_calls_compile_once(caplog):
    run = functools.partial(gated, scanned, X, WEIGHTS, rate=0.5, group=2, gates=[1, 0, 0, 1])
    first = run()
    with jax.log_compiles():
        assert_close(run(), first)
    assert "Compiling" not in caplog.text
    assert_close(first, scanned(X, WEIGHTS, np.float32([2, 0, 0, 2])), 1e-4)


@needs_four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_with_fsdp_a_dropped_layer_gathers_no_weights(kind):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))
    whole = jax.reshard if kind == AxisType.Explicit else lax.with_sharding_constraint

    def model(h, weights, g=ONES):
        step = jax.checkpoint(lambda h, own: (layer(whole(own[0], P()), h, own[1]), None))
        return lax.scan(step, h, (weights, g))[0]

    def loss(weights, key, x):
        return gated(model, x, weights, key=key, mode="fixed-depth", rate=0.5, group=2).sum()

    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, P("data")))
        weights = jax.device_put(WEIGHTS, NamedSharding(mesh, P(None, None, "data")))
        assert_equals_masking(model, 0.5, x, weights, mode="fixed-depth")
        report = skip_report(jax.grad(loss), weights, KEY, x)
    assert report.expected_bytes["all-gather"] == report.dense_bytes["all-gather"] / 2


def test_weights_with_their_layers_on_another_axis_are_not_copied():
    def model(h, stored):
        return lax.scan(lambda h, w: (h + f(h, w), None), h, stored.swapaxes(0, 1))[0]

    stored = jax.ShapeDtypeStruct((64, 16, 64), jnp.float32)
    run = jax.jit(functools.partial(gated, model, mode="fixed-depth", rate=0.5))
    memory = run.lower(normal(2, 64), stored).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * stored.size / 4


def test_a_group_that_spans_two_scans_is_drawn_once_at_its_own_rate():
    def model(x):
        for w in (W, W.T):
            x, _ = lax.scan(lambda h, w: (h + f(h, w), None), x, w[None])
        return x + f(x, 2 * W)

    options = {"mode": "fixed-depth", "group": lambda found: found.steps, "return_gates": True}
    _, kept = jax.jit(lambda x: gated(model, x, rate=[0.0, 1.0], **options))(X)
    assert kept.tolist() == [True, False]


def test_the_trunk_reads_its_weights_after_a_branch_has_read_a_shared_one():
    def model(h, weights, g=ONES):
        def step(h, own):
            h = h + own[1] * f(f(h), own[0][0])
            return h @ own[0][1], None

        return lax.scan(step, h, (weights, g))[0]

    rates = np.array([0, 0.25, 0.5, 0.75])
    run = functools.partial(gated, model, mode="subset", rate=rates, return_gates=True)
    y, gates = jax.jit(run)(X, WEIGHTS)
    scales = np.float32(gates / (1 - rates[:, None]))[..., None, None]
    assert_close(y, model(X, WEIGHTS, scales), 1e-4)


def test_a_group_is_masked_whole_if_one_of_its_branches_must_be():
    def model(x, neighbours, g=None):
        x = x + on(g, 0, f(x[neighbours]))
        return x + on(g, 0, f(x - x.mean(0), W.T))

    args = X, jnp.array([1, 2, 3, 0])
    got = gated(model, *args, gates=HALF[None], rate=0.5, mode="subset", group=2)
    assert_close(got, model(*args, factors(HALF[None], 0.5)))
