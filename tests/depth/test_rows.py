import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax

import jaxreg
from jaxreg.analysis import skip_report
from tests.helpers import KEY, assert_close, keys, normal


def watched(seen):
    def branch(x):
        jax.debug.callback(lambda rows: seen.append(np.asarray(rows)), x)
        return jnp.ones_like(x)

    return branch


@settings(max_examples=6)
@given(
    gate=st.lists(st.booleans(), min_size=1, max_size=12),
    inner=st.sampled_from([(), (2,), (2, 3)]),
    rate=st.floats(0, 0.9),
    dtype=st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16]),
    traced=st.booleans(),
)
@example([False] * 5, (), 0.4, jnp.float32, True)
@example([True] * 5, (), 0.9, jnp.float32, False)
@example([True], (2,), 0.3, jnp.bfloat16, False)
@example([False], (2,), 0.3, jnp.float32, True)
def test_skip_equals_mask(gate, inner, rate, dtype, traced):
    x, w = normal(len(gate), *inner, 3, dtype=dtype), normal(3, 3, dtype=dtype)

    @functools.partial(jax.jit, static_argnums=0)
    def run(execution, gate, traced_rate):
        def block(x, w, side):
            options = {"rate": traced_rate if traced else rate, "execution": execution}
            return jaxreg.gated_residual(
                gate, lambda x, s: jnp.tanh(x @ w) * s, x, side, in_axes=(0,), **options
            )

        y, pullback = jax.vjp(block, x, w, x[::-1])
        return y, pullback(x)

    skip, mask = (run(execution, jnp.array(gate), rate) for execution in ("skip", "mask"))
    assert skip[0].dtype == dtype
    assert_close(skip, mask, 1e-4 if dtype == jnp.float32 else 0.1)


def test_scanned_rate_inside_checkpoint_with_an_attention_mask():
    x, weights, mask = normal(8, 5, 4), normal(3, 4, 4) / 2, normal(8, 5, 5) > -1

    def attention(x, w, mask):
        return jax.nn.softmax(jnp.where(mask, x @ w @ x.swapaxes(1, 2), -1e9)) @ x

    def loss(weights, execution):
        @jax.checkpoint
        def step(x, layer):
            key, w, rate = layer
            options = {"mode": "row", "deterministic": False, "execution": execution}
            return jaxreg.residual(
                key, attention, x, w, mask, rate=rate, in_axes=(None, 0), **options
            ), None

        return (lax.scan(step, x, (keys(3), weights, jaxreg.drop_rates(3, 0.7)))[0] ** 2).mean()

    gradient = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    assert_close(gradient(weights, "skip"), gradient(weights, "mask"), 1e-3)


def test_the_branch_sees_the_kept_rows_and_little_else():
    seen, x = [], jnp.arange(64.0)
    run = jax.jit(
        lambda gate: jaxreg.gated_residual(gate, watched(seen), x, rate=0.4, execution="skip")
    )
    gate = x % 5 < 3
    jax.block_until_ready([run(gate), run(gate & False)])
    jax.effects_barrier()
    (rows,) = seen
    assert set(x[gate].tolist()) <= set(rows.tolist()) and len(rows) <= gate.sum() + 4


@pytest.mark.parametrize(
    ("batch", "rate", "rows"),
    [(10, 0.7, 3), (10, np.float32(0.7), 3), (4, 0.1, 4), (7, 0.5, 4), (1, 0.9, 1)],
)
def test_subset_computes_the_ceiling_of_the_mean(batch, rate, rows):
    seen = []
    jaxreg.residual(
        KEY, watched(seen), jnp.zeros(batch), rate=rate, mode="subset", deterministic=False
    )
    jax.effects_barrier()
    assert [len(call) for call in seen] == [rows]


@pytest.mark.parametrize("rate", [0.1, 0.35, 0.7])
def test_subset_is_the_same_with_a_traced_rate(rate):
    run = functools.partial(
        jaxreg.residual, KEY, jnp.cos, normal(10, 2), mode="subset", deterministic=False
    )
    assert_close(jax.jit(lambda rate: run(rate=rate))(rate), run(rate=rate))


def test_only_in_axes_decides_what_is_gathered():
    x, gate = normal(6, 6), jnp.arange(6) % 3 == 0
    shared, sides = normal(6), {"a": normal(6, 6, seed=1), "b": jnp.arange(36).reshape(6, 6)}

    def branch(x, shared, sides, text):
        return x * shared + (sides["a"] + sides["b"]).T * len(text)

    y = jaxreg.gated_residual(
        gate, branch, x, shared, sides, "ab", rate=0.6, execution="skip", in_axes=(None, 1, None)
    )
    assert_close(y, x + gate[:, None] * branch(x, shared, sides, "ab") / 0.4)


def test_aux_is_zero_when_no_row_is_kept():
    def run(gate):
        branch = lambda x: (x, {"load": x.mean()})  # noqa: E731
        return jaxreg.gated_residual(
            gate, branch, jnp.ones(8), rate=0.4, execution="skip", has_aux=True
        )[1]

    assert_close([jax.jit(run)(jnp.arange(8) < n) for n in (0, 3)], [{"load": 0}, {"load": 1}])


@pytest.mark.parametrize("mode", ["row", "subset"])
def test_mistakes_about_rows_are_explained(mode):
    x = normal(8, 2)
    run = functools.partial(
        jaxreg.residual, KEY, rate=0.4, mode=mode, deterministic=False, execution="skip"
    )
    with pytest.raises(TypeError, match="in_axes"):
        run(jnp.add, x, x)
    with pytest.raises(ValueError, match=r"in_axes=.*not the batch"):
        run(jnp.add, x, x[0], in_axes=(0,))
    with pytest.raises(ValueError, match=r"in_axes=.*1 arguments"):
        run(jnp.add, x, x, in_axes=(0, 0))
    with pytest.raises(ValueError, match="depends on the number of rows"):
        run(lambda x: (x, x), x, has_aux=True)


@pytest.mark.parametrize("options", [{"mode": "row"}, {"mode": "subset"}], ids=["masked", "subset"])
def test_a_branch_that_no_row_keeps_is_dropped(options):
    def run(w, x, key):
        def branch(calls, x):
            return (jnp.sqrt(w * x), 5.0), calls + 1

        gating = {"rate": 0.9, "deterministic": False, "has_aux": True, **options}
        (y, aux), calls = jaxreg.residual_with_state(key, branch, 0, x, **gating)
        return y.sum(), (aux, calls)

    step = jax.jit(jax.grad(run, (0, 1), has_aux=True))
    counts = {int(jaxreg.sample_gate(k, 2, rate=0.9, **options).sum()): k for k in keys(20)}
    assert_close(step(-1.0, jnp.ones(2), counts[0]), ((0, np.ones(2)), (0, 0)))
    assert_close(step(1.0, jnp.ones(2), counts[1])[1], (5, 1))


@pytest.mark.parametrize(("mode", "traced"), [("row", False), ("row", True), ("subset", True)])
def test_no_capacity_does_more_arithmetic_than_masking(mode, traced):
    def flops(execution, mode):
        def loss(w, x, key, rate):
            options = {"mode": mode, "execution": execution, "deterministic": False}
            branch = lambda x: jnp.tanh(jnp.tanh(x @ w) @ w)  # noqa: E731
            y = jaxreg.residual(key, branch, x, rate=rate if traced else 0.2, **options)
            return (y**2).sum()

        # The report's total takes the most expensive outcome of each conditional.
        step = jax.value_and_grad(loss, (0, 1))
        return skip_report(step, normal(16, 16), normal(24, 16), KEY, 0.0).total_flops

    assert flops("skip", mode) == flops("mask", "row")
