import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from jaxreg import sample_gate, sample_layers, scan_layers
from tests.helpers import KEY, assert_close, keys, normal

RATES = np.array([0.0, 0.2, 0.4, 0.7, 0.3])
W, X = 0.5 * normal(5, 3, 3), normal(6, 3)
TRAINING = {"rates": RATES, "deterministic": False}
FIXED = {"mode": "fixed-depth", **TRAINING}


def layer(w, x, scale):
    return jnp.sin(x + scale * jnp.tanh(x @ w))


def loop(w, x, gates, scales):
    for own, gate, scale in zip(w, gates, scales, strict=True):
        x = jnp.where(jnp.reshape(gate, (-1, 1)), layer(own, x, scale), x)
    return x


def gates_of(key, mode, rates=RATES):
    if mode == "fixed-depth":
        return sample_layers(key, rates)
    draw = jax.vmap(lambda key, rate: sample_gate(key, len(X), rate=rate, mode=mode))
    return draw(jax.random.split(key, len(rates)), rates)


def with_gradients(fn):
    return jax.value_and_grad(lambda w, x: (fn(w, x) ** 2).sum(), (0, 1))(W, X)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("fixed-depth", {}),
        ("fixed-depth", {"execution": "skip"}),
        ("fixed-depth", {"rates": np.full(5, 0.4), "remat": True}),
        ("batch", {}),
        ("batch", {"execution": "mask", "remat": False}),
        ("row", {}),
        ("subset", {"rates": np.full(5, 0.4)}),
        ("subset", {}),
    ],
)
def test_output_and_gradients_match_a_python_loop(mode, options):
    options = TRAINING | options

    @jax.jit
    def both(key):
        gates, scales = gates_of(key, mode, options["rates"]), 1 / (1 - options["rates"])
        got = with_gradients(functools.partial(scan_layers, key, layer, mode=mode, **options))
        return got, with_gradients(lambda w, x: loop(w, x, gates, scales))

    for key in keys(6):
        assert_close(*both(key), 1e-4)


@pytest.mark.parametrize(
    ("scaling", "kept", "inference"),
    [("inverted", 18, 16), ("original", 14, 13.6), ("none", 14, 16)],
)
def test_the_two_branch_chain(scaling, kept, inference):
    run = functools.partial(
        scan_layers,
        None,
        lambda p, x, scale: x + scale * p,
        np.array([2.0, 4.0]),
        10.0,
        rates=[0.2, 0.5],
        mode="fixed-depth",
        deterministic=True,
        scaling=scaling,
    )
    assert_close([run(gates=[False, True]), run(), run(layers=[])], [kept, inference, 10])
    assert_close(run(layers=[1]), 12 if scaling == "original" else 14)


@pytest.mark.parametrize(
    ("mode", "execution"), [("fixed-depth", "auto"), ("fixed-depth", "skip"), ("batch", "auto")]
)
def test_a_dropped_layer_keeps_its_state_gives_zeros_and_hides_its_nans(mode, execution):
    def stateful(p, x, scale, shift, *, state, key):
        state["calls"] += 1
        return (x + jnp.sqrt(p * x) * shift, jax.random.uniform(key)), state

    @jax.jit
    def run(key):
        gates = gates_of(key, mode)

        def forward(p):
            options = {"state": {"calls": jnp.arange(5)}, "per_layer": {"key": keys(5)}}
            options |= {"mode": mode, "execution": execution, "has_aux": True, **TRAINING}
            (y, aux), state = scan_layers(key, stateful, p, 1.0, 2.0, **options)
            return y, (aux, state)

        return gates, jax.grad(forward, has_aux=True)(jnp.where(gates, 1.0, -1.0))

    draws, counts = jax.vmap(jax.random.uniform)(keys(5)), set()
    for key in keys(8):
        gates, (gradient, (aux, state)) = jax.device_get(run(key))
        assert ((gradient > 0) == gates).all() and np.isfinite(gradient).all()
        assert_close((aux, state["calls"]), (gates * draws, np.arange(5) + gates))
        counts.add(gates.sum())
    assert {3, 4} <= counts


def test_fixed_depth_is_one_short_scan_with_no_conditional():
    gradient = jax.grad(lambda w, key: scan_layers(key, layer, w, X, **FIXED).sum())
    text = str(jax.make_jaxpr(gradient)(W, KEY))
    assert text.count("length=4") == 2 and "length=5" not in text and "cond" not in text


def test_a_callers_gates_at_fixed_depth():
    run = jax.jit(lambda gates: scan_layers(None, layer, W, X, gates=gates, **FIXED))
    # The rates keep four layers at most, and the caller may keep more.
    for gates in np.array([[1, 0, 1, 1, 1], [0, 0, 0, 1, 0], [0] * 5, [1] * 5], bool):
        assert_close(run(gates), loop(W, X, gates, 1 / (1 - RATES)))


def test_forward_mode_second_derivatives_and_vmap():
    def curvature(fn):
        return jax.jvp(jax.grad(lambda w: (fn(w) ** 2).sum()), (W,), (W,))

    def ours(key):
        return curvature(lambda w: scan_layers(key, layer, w, X, **FIXED))

    def plain(key):
        return curvature(lambda w: loop(w, X, sample_layers(key, RATES), 1 / (1 - RATES)))

    assert_close(*(jax.jit(jax.vmap(fn))(keys(3)) for fn in (ours, plain)), 1e-3)


def test_every_layer_dropped():
    options = FIXED | {"rates": 1.0}
    value, (dw, dx) = with_gradients(functools.partial(scan_layers, KEY, layer, **options))
    assert_close((value, dw, dx), ((X**2).sum(), 0 * W, 2 * X))


@pytest.mark.parametrize("mode", ["fixed-depth", "batch"])
def test_a_pytree_stream_under_strict_checks(mode):
    def two_streams(w, x, scale):
        x["image"] = x["image"] + scale * x["image"] @ w
        return x | {"depth": x["depth"] + 1}

    def run(w):
        x = {"image": X, "depth": jnp.array(0)}
        y = scan_layers(KEY, two_streams, w, x, mode=mode, **TRAINING)
        return y["image"].sum(), y["depth"]

    with jax.checking_leaks(), jax.numpy_rank_promotion("raise"):
        gradient, depth = jax.jit(jax.grad(run, has_aux=True))(W)
    gates = np.asarray(gates_of(KEY, mode))
    assert depth == gates.sum() and (np.any(gradient, (1, 2)) == gates).all()


def test_a_layers_own_per_example_input_is_gathered_with_the_rows():
    def shifted(w, x, scale, *, shift):
        return x + shift, shift[:, 0]

    options = {"per_layer": {"shift": normal(5, 6, 3)}, "in_axes": {"shift": 0}, "aux_axes": 0}
    options |= {"rates": 0.4, "mode": "subset", "deterministic": False, "has_aux": True}
    y, aux = jax.jit(lambda: scan_layers(KEY, shifted, W, X, **options))()
    kept = gates_of(KEY, "subset", np.full(5, 0.4))[..., None] * normal(5, 6, 3)
    assert_close((y, aux), (X + kept.sum(0), kept[..., 0]))


def test_traced_rates_leave_a_bfloat16_stream_in_bfloat16():
    def run(rates):
        w, x = W.astype(jnp.bfloat16), X.astype(jnp.bfloat16)
        return scan_layers(KEY, layer, w, x, rates=rates, mode="batch", deterministic=False)

    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(run, RATES.astype(np.float32)).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "depth"}, "fixed-depth"),
        ({"rates": [0.1, 0.2]}, "each of the 5 layers"),
        ({"state": {"mean": jnp.zeros(3)}}, r"state\['mean'\] has shape \(3,\)"),
        ({"per_layer": {"window": 3}}, "no layer axis"),
        ({"per_layer": jnp.zeros(5)}, "must be a dict"),
        ({"gates": [True]}, r"shape \(5,\)"),
        ({"gates": np.ones((5, 6), bool)}, "mode='row'"),
        ({"gates": RATES}, "boolean"),
        ({"layers": [0]}, "deterministic=True"),
        ({"layers": [2, 1], "deterministic": True}, "increasing"),
        ({"layers": [5], "deterministic": True}, "from 0 to 4"),
        ({"layers": [True] * 5, "deterministic": True}, "indices"),
        ({"layer": lambda w, x, scale: x[:1]}, "shape and dtype"),
        ({"layer": lambda w, x, scale: (x, 0.0)}, "has_aux=True"),
        ({"key": None}, "not a PRNG key"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        scan_layers(**{"key": KEY, "layer": layer, "params": W, "x": X, **FIXED, **options})


def test_more_traced_gates_than_steps_reach_integers_state_and_aux():
    def count(w, x, scale, *, state):
        return (x + 1, 7), state + 1

    options = {"state": jnp.zeros(5, int), "has_aux": True, **FIXED}
    run = jax.jit(lambda gates: scan_layers(None, count, W, 0, gates=gates, **options))
    assert_close(run(np.ones(5, bool)), ((5, np.full(5, 7)), np.ones(5)))


@pytest.mark.parametrize("mode", ["batch", "row"])
def test_under_x64_one_layers_rate_leaves_the_other_gates_alone(mode):
    def gates(last):
        options = {"rates": [0.4] * 19 + [last], "deterministic": False, "return_gates": True}
        return scan_layers(KEY, lambda p, x, scale: x, None, X, mode=mode, **options)[1][:19]

    with jax.enable_x64(True):
        equal, unequal = jax.jit(lambda: (gates(0.4), gates(0.5)))()
        first = sample_gate(keys(20)[0], len(X), rate=0.4, mode=mode)
    assert (equal == unequal).all() and (equal[0] == first).all() and 0 < equal.mean() < 1


@pytest.mark.parametrize("differentiate", [False, True])
def test_checkify_sees_inside_a_kept_layer(differentiate):
    def run(p, gates):
        options = {"rates": 0.5, "mode": "batch", "deterministic": False, "gates": gates}
        return scan_layers(None, lambda p, x, scale: x + jnp.log(p), p, 0.0, **options)

    fn = jax.value_and_grad(run) if differentiate else run
    checked = jax.jit(checkify.checkify(fn, checkify.nan_checks))
    p = jnp.array([1.0, -1.0])
    assert "nan generated by primitive: log" in checked(p, np.array([True, True]))[0].get()
    assert checked(p, np.array([True, False]))[0].get() is None


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_jvp3"])
def test_the_coming_versions_of_checkpoint_and_custom_jvp(flag):
    if flag not in jax.config.values:
        pytest.skip("This JAX has no such flag.")

    def gradient():
        def rectified(w, x, scale):
            return x + scale * jax.nn.relu(x @ w)

        run = functools.partial(scan_layers, KEY, rectified, mode="batch", **TRAINING)
        return jax.jit(lambda: with_gradients(run))()

    want, before = gradient(), jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        assert_close(gradient(), want, 1e-4)
    finally:
        jax.config.update(flag, before)


def test_fixed_depth_refuses_traced_rates():
    with pytest.raises(TypeError, match="concrete rates"):
        jax.jit(lambda rates: scan_layers(KEY, layer, W, X, **FIXED | {"rates": rates}))(RATES)


def test_devices_with_keys_of_their_own_return_the_gates_that_ran():
    def on_device(key):
        options = {"rates": [0.4] * 6, "mode": "batch", "scaling": "none"}
        options |= {"deterministic": False, "axis_name": "data", "return_gates": True}
        layer = lambda digit, x, scale: x + scale * digit  # noqa: E731
        return scan_layers(key, layer, 2.0 ** jnp.arange(6), jnp.zeros(1), **options)

    own = jax.random.split(KEY, 4)
    y, gates = jax.jit(jax.vmap(on_device, axis_name="data"))(own)
    assert (y[:, 0] == gates @ 2.0 ** np.arange(6)).all()
