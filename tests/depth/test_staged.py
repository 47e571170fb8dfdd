"""Rates that vary over depth and time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxreg
from jaxreg import drop_rates, scan_layers, staged
from jaxreg._depth.stack.scans import rows_computed
from jaxreg.analysis import skip_report
from tests.helpers import KEY, assert_close, keys, normal

W, X = 0.5 * normal(6, 3, 3), normal(10, 3)


def layer(w, x, scale):
    return x + scale * jnp.tanh(x @ w)


def loop(w, x, gates, rates):
    for i, gate in enumerate(gates):
        x = jnp.where(jnp.reshape(gate, (-1, 1)), layer(w[i], x, 1 / (1 - rates[i])), x)
    return x


@given(st.floats(0, 1), st.sampled_from([0.05, 0.1, 0.25, 1 / 3, 1.0]))
def test_the_floor_is_the_multiple_at_or_below_the_value(rate, width):
    got = staged(rate, width=width)
    assert np.float32(got.floor) <= got.value == np.float32(rate) < got.floor + width
    assert got.floor / width == pytest.approx(round(got.floor / width))


def test_a_multiple_in_float32_begins_its_own_stage():
    assert [staged(jnp.float32(n / 10)).floor for n in range(11)] == [n / 10 for n in range(11)]


@pytest.mark.parametrize("mode", ["subset", "fixed-depth"])
def test_a_falling_schedule_compiles_once_a_stage_and_has_no_conditional(mode):
    @jax.jit
    def run(rate):
        traced.append(rate.floor)
        rates = drop_rates(6, rate, schedule="timm")
        return scan_layers(KEY, layer, W, X, rates=rates, mode=mode, deterministic=False)

    traced, schedule = [], optax.linear_schedule(0.4, 0, 20)
    for step in range(21):
        assert "cond[" not in str(run.trace(staged(schedule(step), width=0.2)).jaxpr)
    assert traced == [0.4, 0.2, 0]


@pytest.mark.parametrize("mode", ["batch", "subset", "fixed-depth"])
def test_a_staged_stack_follows_the_value_and_not_the_floor(mode):
    @jax.jit
    def run(key, rate):
        rates = drop_rates(6, rate, schedule="timm")
        gating = {"rates": rates, "mode": mode, "deterministic": False, "return_gates": True}

        def ours(w):
            y, gates = scan_layers(key, layer, w, X, **gating)
            return (y**2).sum(), gates

        (value, gates), gradient = jax.value_and_grad(ours, has_aux=True)(W)
        plain = jax.value_and_grad(lambda w: (loop(w, X, gates, rates.value) ** 2).sum())(W)
        return gates, (value, gradient), plain

    rate = staged(0.75, width=0.4)
    gates, got, want = jax.vmap(run, (0, None))(keys(400), rate)
    assert_close(got, want, 1e-3)
    survival = np.reshape(gates, (400, 6, -1)).mean((0, 2))
    assert np.allclose(survival, 1 - drop_rates(6, 0.75, schedule="timm"), atol=0.08)


def test_one_staged_subset_computes_the_rows_of_its_floor():
    def branch(x):
        seen.append(len(x))
        return jnp.ones_like(x)

    seen, options = [], {"mode": "subset", "deterministic": False}
    run = jax.jit(lambda rate: jaxreg.residual(KEY, branch, jnp.zeros(20), rate=rate, **options))
    assert_close(np.sort(run(staged(0.35)))[6:8], np.array([0, 1 / 0.65]))
    assert seen == [14]


def test_staged_rates_can_be_indexed_listed_and_scanned():
    def block(x, rate):
        options = {"rate": rate, "mode": "subset", "deterministic": False}
        return jaxreg.residual(KEY, jnp.sin, x, **options), None

    @jax.jit
    def run(rate):
        rates = drop_rates(3, rate)
        assert [own.floor for own in rates] == pytest.approx([0.2, 0.4, 0.6])
        listed = jaxreg.sample_layers(KEY, [0.0, rates[1], rates[2]])
        looped = functools.reduce(lambda x, rate: block(x, rate)[0], rates, X)
        return listed, looped, jax.lax.scan(block, X, rates)[0]

    listed, looped, scanned = run(staged(0.66))
    assert_close((listed, looped), (jaxreg.sample_layers(KEY, [0, 0.44, 0.66]), scanned))


@pytest.mark.parametrize("mode", ["batch", "subset", "fixed-depth"])
@pytest.mark.parametrize("is_traced", [False, True])
def test_rates_that_a_tree_map_reverses_are_the_ones_that_apply(mode, is_traced):
    def reverse(rates):
        return jax.tree.map(lambda values: values[::-1], rates)

    @jax.jit
    def gates(rates):
        options = {"mode": mode, "deterministic": False, "return_gates": True}
        options["rates"] = reverse(rates) if is_traced else rates
        return jax.vmap(lambda key: scan_layers(key, layer, W[:3], X, **options)[1])(keys(600))

    rates = drop_rates(3, staged(0.8), schedule="timm")
    kept = gates(rates if is_traced else reverse(rates))
    assert np.allclose(1 - np.reshape(kept, (600, 3, -1)).mean((0, 2)), [0.8, 0.4, 0], atol=0.06)


def test_floors_cross_transformations_and_outlive_a_map_only_where_they_hold():
    def check(rates):
        assert rates.floor == (0, 0.4, 0.8)
        return rates

    rates = drop_rates(3, staged(0.8), schedule="timm")
    for transform in jax.jit, jax.checkpoint, lambda fn: jax.vmap(fn, 0):
        jax.jit(lambda rates, transform=transform: check(transform(check)(rates)))(rates)
    jax.jit(lambda rates: check(jax.lax.fori_loop(0, 2, lambda _, own: check(own), rates)))(rates)
    check(jax.device_put(jax.jit(check)(rates)))
    assert jax.tree.map(np.flip, rates).floor == (0, 0.4, 0)
    assert jax.tree.map(lambda value: value / 2, staged(0.8)).floor == 0
    assert jax.tree.map(lambda values: values[1:], drop_rates(4, staged(0.8))).floor == (0.2,) * 3


def test_mistakes():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(staged)(0.5)
    with pytest.raises(ValueError, match="width=0"):
        staged(0.5, width=0)
    with pytest.raises(ValueError, match="out of range"):
        staged(1.5)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30), st.integers(1, 64))
def test_a_few_capacities_hold_every_layers_subset(rates, rows):
    sizes = rows_computed(rates, rows)
    assert (sizes >= rows * (1 - np.array(rates)) - 1e-4).all() and (sizes <= rows).all()
    assert np.count_nonzero(np.diff(sizes)) < 5


def test_unequal_subsets_recompute_nothing_and_copy_no_weights():
    rates = drop_rates(12, 0.6, schedule="timm")

    def step(mode, w, x, key):
        options = {"rates": rates, "mode": mode, "deterministic": False}
        return w - jax.grad(lambda w: scan_layers(key, layer, w, x, **options).sum())(w)

    args = jnp.zeros((12, 256, 256)), jnp.zeros((20, 256)), KEY
    subset, masked = (
        jax.jit(functools.partial(step, m), donate_argnums=0) for m in ("subset", "row")
    )
    assert "cond[" not in str(subset.trace(*args).jaxpr)
    work = skip_report(subset, *args).total_flops / skip_report(masked, *args).total_flops
    assert work == pytest.approx(rows_computed(rates, 20).mean() / 20, abs=0.03) and work < 0.8
    # The gradient takes one copy of the weights.
    temporary = subset.lower(*args).compile().memory_analysis().temp_size_in_bytes
    assert temporary < 1.5 * args[0].nbytes


def test_unequal_subsets_carry_state_aux_and_per_example_arguments():
    def block(w, x, scale, side, *, state, shift):
        return (x + side * shift, side[:, 0]), state + len(x)

    rates, side, shift = [0.0, 0.3, 0.3, 0.7, 0.7, 1.0], normal(10, 3, seed=1), jnp.arange(6.0)
    options = {"rates": rates, "mode": "subset", "deterministic": False, "return_gates": True}
    options |= {"state": jnp.zeros(6), "has_aux": True, "in_axes": (0,), "aux_axes": 0}
    run = jax.jit(
        lambda: scan_layers(KEY, block, W, X, side, per_layer={"shift": shift}, **options)
    )
    (y, aux, gates), seen = run()
    assert gates.sum(1).tolist() == [10, 7, 7, 3, 3, 0] == seen.tolist()
    assert_close((y, aux), (X + side * (shift @ gates)[:, None], gates * side[:, 0]))


def test_a_staged_rate_is_true_as_its_value_is():
    assert jaxreg.staged(0.05) and not jaxreg.staged(0.0)
