import collections
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxreg
from benchmarks import _proof
from tests.helpers import KEY, assert_close, keys, normal

both = pytest.mark.parametrize("execution", ["skip", "mask"])
TRAIN = {"mode": "batch", "deterministic": False}
X, W = normal(6, 4), normal(4, 4)


def layer(x, w=W):
    return jnp.tanh(x @ w)


@both
@pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn])
@pytest.mark.parametrize(
    ("scaling", "outputs", "inference"),
    [
        ("original", [10, 14, 12, 16], 13.6),
        ("inverted", [10, 18, 12.5, 20.5], 16),
        ("none", [10, 14, 12, 16], 16),
    ],
)
def test_two_branch_chain(scaling, outputs, inference, execution, transform):
    options = {"scaling": scaling, "execution": execution}

    @transform
    def chain(first, second):
        x = jaxreg.gated_residual(first, lambda x: 2, 10, rate=0.2, **options)
        return jaxreg.gated_residual(second, lambda x: 4, x, rate=0.5, **options)

    assert_close([chain(a, b) for a in (False, True) for b in (False, True)], outputs)
    x = 10.0
    for value, rate in ((2.0, 0.2), (4.0, 0.5)):
        x = jaxreg.residual(
            None, lambda x, v: v, x, value, rate=rate, mode="row", deterministic=True, **options
        )
    assert_close(x, inference)


def test_a_dropped_branch_runs_in_neither_direction():
    assert not _proof.passes("skip", False)
    assert set(_proof.passes("skip", True)) == {"forward", "backward"}
    assert _proof.conditional_fraction("skip") == 1


def test_the_same_checks_fail_under_mask():
    assert set(_proof.passes("mask", False)) == {"forward", "backward"}
    assert _proof.conditional_fraction("mask") == 0


@pytest.mark.parametrize("mode", ["batch", "row", "subset"])
@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(3), jax.random.key(1, impl="rbg")])
def test_applies_sample_gate_and_no_gate_varies_within_an_example(mode, key):
    x, options = normal(8, 3, 2), {"rate": 0.3, "mode": mode}
    gate = np.broadcast_to(jaxreg.sample_gate(key, 8, **options), 8)[:, None, None]
    assert_close(
        jaxreg.residual(key, jnp.cos, x, deterministic=False, **options), x + gate * np.cos(x) / 0.7
    )
    assert_close(jaxreg.drop_path(key, x, deterministic=False, **options), gate * x / 0.7)


@both
@pytest.mark.parametrize("mode", ["batch", "row"])
def test_traced_rates_compile_once_with_finite_gradients(mode, execution):
    chex.clear_trace_counter()

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    @chex.assert_max_traces(n=1)
    def loss(w, rate):
        return jaxreg.residual(
            KEY, layer, X, w, rate=rate, mode=mode, deterministic=False, execution=execution
        ).sum()

    results = [loss(W, rate) for rate in (0.0, 0.1, 1.0)]
    chex.assert_tree_all_finite(results)
    assert_close(results[0][0], (X + layer(X)).sum())
    assert_close(results[2][0], X.sum())


@pytest.mark.parametrize("mode", ["batch", "row", "subset"])
def test_static_rates_zero_and_one(mode):
    run = functools.partial(jaxreg.residual, KEY, layer, X, mode=mode, deterministic=False)
    assert_close([run(rate=0), run(rate=1)], [X + layer(X), X])


@both
@pytest.mark.parametrize("shortcut", [lambda x: x[:, ::2], X[:, ::2]])
@pytest.mark.parametrize("gate", [jnp.array(False), jnp.zeros(6, bool)])
def test_a_dropped_strided_block_gives_its_shortcut(gate, shortcut, execution):
    def run(gate):
        return jaxreg.gated_residual(
            gate, lambda x: layer(x)[:, ::2], X, rate=0.3, shortcut=shortcut, execution=execution
        )

    np.testing.assert_array_equal(jax.jit(run)(gate), X[:, ::2])


@both
def test_nans_of_a_dropped_branch_reach_nothing(execution):
    def loss(x, w, arg, gate):
        y = jaxreg.gated_residual(
            gate,
            lambda x, a: jnp.sqrt(-1 - (x * w * a) ** 2),
            x,
            arg,
            rate=0.3,
            execution=execution,
        )
        return y.sum()

    gradient = jax.value_and_grad(loss, (0, 1, 2))
    for fn in (gradient, jax.jit(gradient)):
        assert_close(fn(X, 2.0, 3.0, False), (X.sum(), (np.ones_like(X), 0, 0)))


@both
@pytest.mark.parametrize("gate", [False, True])
def test_state_and_aux(gate, execution):
    def branch(state, x):
        y, state["stats"] = jaxreg.batch_norm(
            x, state["stats"], use_running_average=False, momentum=0.5
        )
        state["key"] = jax.random.fold_in(state["key"], 1)
        return (y, {"loss": x.sum()}), state

    @jax.jit
    def run(key, state):
        return jaxreg.residual_with_state(
            key, branch, state, X, rate=0.3, has_aux=True, execution=execution, **TRAIN
        )

    key = next(k for k in keys(20) if jaxreg.sample_gate(k, 1, rate=0.3, mode="batch") == gate)
    (_, aux), state = run(key, {"stats": jaxreg.init_batch_stats(4), "key": KEY})
    assert_close(aux, {"loss": gate * X.sum()})
    assert_close(state["stats"].mean, gate * X.mean(0) / 2)
    assert (state["key"] != KEY) == gate


@pytest.mark.parametrize(
    ("mode", "execution"),
    [("batch", "skip"), ("batch", "mask"), ("row", "skip"), ("row", "mask"), ("subset", "skip")],
)
def test_a_bfloat16_stream_stays_bfloat16_under_strict_promotion(mode, execution):
    def step(x, layer):
        return jaxreg.residual(
            layer[0], jnp.sin, x, rate=layer[1], mode=mode, deterministic=False, execution=execution
        ), None

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        y = jax.eval_shape(
            lambda x: lax.scan(step, x, (keys(3), jnp.array([0.1, 0.2, 0.3])))[0],
            X.astype(jnp.bfloat16),
        )
    assert y.dtype == jnp.bfloat16


@both
def test_the_result_has_the_dtype_of_the_ungated_sum(execution):
    def run(gate):
        return jaxreg.gated_residual(
            gate, lambda x: x @ W, X.astype(jnp.bfloat16), rate=0.3, execution=execution
        )

    assert run(False).dtype == run(True).dtype == jax.jit(run)(False).dtype == jnp.float32


def test_the_scale_factor_is_not_rounded_to_bfloat16():
    y = normal(20_000, dtype=jnp.bfloat16)
    out = jaxreg.gated_residual(True, lambda x: abs(y), jnp.zeros_like(y), rate=0.1)
    assert abs(out.mean(dtype=jnp.float32) * 0.9 / abs(y).mean(dtype=jnp.float32) - 1) < 2e-4


@both
@pytest.mark.parametrize(
    "remat", ["auto", True, False, jax.checkpoint_policies.everything_saveable]
)
@pytest.mark.parametrize("gates", [jnp.array([True, False]), normal(2, 6) > 0])
def test_derivatives_and_vmap_match_the_formula(gates, remat, execution):
    def ours(w, gate):
        return (
            jaxreg.gated_residual(gate, layer, X @ w, w, rate=0.3, execution=execution, remat=remat)
            ** 2
        ).sum()

    def formula(w, gate):
        return ((X @ w + gate[..., None] * layer(X @ w, w) / 0.7) ** 2).sum()

    def derivatives(fn):
        tangent = jax.jvp(lambda w: jax.grad(jax.checkpoint(fn))(w, gates[0]), (W,), (W,))
        return tangent, jax.vmap(jax.value_and_grad(fn), (None, 0))(W, gates)

    assert_close(
        jax.jit(lambda: derivatives(ours))(), jax.jit(lambda: derivatives(formula))(), 1e-3
    )


def test_layer_drop_does_not_add_the_input_twice():
    options = {"rate": 0.4, "mode": "row"}
    gate = jaxreg.sample_gate(KEY, 6, **options)[:, None]
    for execution in ("skip", "mask"):
        y = jaxreg.layer_drop(
            KEY, lambda x: x + 1, X, deterministic=False, execution=execution, **options
        )
        assert_close(y, X + gate)
    assert_close(jaxreg.layer_drop(None, lambda x: x + 1, X, deterministic=True, **options), X + 1)


def test_effects_happen_once_and_only_if_kept():
    calls, counter = collections.Counter(), jax.new_ref(0.0)

    def with_io(x):
        io_callback(lambda: calls.update(["io"]), None)
        return layer(x)

    def with_ref(x):
        counter[...] += 1
        return layer(x)

    for branch in (with_io, with_ref):
        gradient = jax.jit(
            jax.grad(lambda x, gate, fn=branch: jaxreg.gated_residual(gate, fn, x, rate=0.3).sum())
        )
        jax.block_until_ready([gradient(X, True), gradient(X, False)])
    jax.effects_barrier()
    assert (calls["io"], counter[...]) == (1, 1)
    with pytest.raises(ValueError, match="writes to a Ref"):
        jaxreg.gated_residual(False, with_ref, X, rate=0.3, execution="mask")


def test_a_changed_closure_is_traced_again():
    box = [1.0]

    def branch(x):
        return box[0] * x

    first = jaxreg.gated_residual(True, branch, X, rate=0.0)
    box[0] = 3.0
    assert_close(jaxreg.gated_residual(True, branch, X, rate=0.0), 2 * first)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rate": 1.5}, "rate=1.5"),
        ({"rate": float("nan")}, "rate=nan"),
        ({"rate": "0.1"}, "rate='0.1'"),
        ({"rate": jnp.ones(2)}, "rate has shape"),
        ({"mode": "sample"}, "mode='sample'"),
        ({"scaling": None}, "scaling=None"),
        ({"execution": "fast"}, "execution='fast'"),
        ({"remat": "all"}, "remat='all'"),
        ({"mode": "subset", "execution": "mask"}, "execution='mask'"),
        ({"key": None}, "key=None"),
        ({"key": 0}, "key=0"),
        ({"key": keys(2)}, "key has shape"),
        ({"deterministic": None}, "deterministic=None"),
        ({"branch": lambda x: x[:1]}, r"shape \(1, 4\)"),
        ({"branch": lambda x: x[:1], "deterministic": True}, r"shape \(1, 4\)"),
        ({"branch": lambda x: (x, 1)}, "has_aux"),
        ({"has_aux": True}, "must return a pair"),
        ({"branch": X}, "drop_path"),
        ({"x": 1.0, "mode": "row"}, "batch axis"),
        ({"axis_name": "data"}, "axis_name='data'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxreg.residual(**{"key": KEY, "branch": layer, "x": X, "rate": 0.3, **TRAIN, **change})


def test_bad_gates_flags_and_state_are_named():
    with pytest.raises(TypeError, match="deterministic is traced"):
        jax.jit(lambda d: jaxreg.residual(KEY, layer, X, rate=0.3, mode="batch", deterministic=d))(
            True
        )
    with pytest.raises(ValueError, match="gate has shape"):
        jaxreg.gated_residual(jnp.ones(4, bool), layer, X, rate=0.3)
    with pytest.raises(TypeError, match="gate has dtype"):
        jaxreg.gated_residual(0.5, layer, X, rate=0.3)
    for state, message in (((X, X), "same structure"), (X[0], "shape of state")):
        with pytest.raises(ValueError, match=message):
            jaxreg.residual_with_state(KEY, lambda _, x, s=state: (x, s), X, X, rate=0.3, **TRAIN)


@pytest.mark.parametrize(
    ("scaling", "kept", "inference"),
    [("none", 12, 12), ("inverted", 12.5, 12), ("original", 12, 11.6)],
)
def test_layer_drop_scales_the_layers_update(scaling, kept, inference):
    options = {"rate": 0.2, "mode": "batch", "deterministic": True, "scaling": scaling}
    run = functools.partial(jaxreg.layer_drop, None, lambda x: x + 2, 10.0, **options)
    assert_close([run(gate=True), run(gate=False), run()], [kept, 10, inference])
