"""Layers that hand on a stream and its last branch, for the next step to add."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxreg
from jaxreg.analysis import find_residuals
from tests.depth.model.common import HALF, OTHERS, W, X, f, factors, gated
from tests.helpers import KEY, assert_close, normal


def touched_before_it_is_added(touch, x, g=None):
    def step(carry, own):
        h = carry[0] + touch(carry[1])
        return (h, f(h, own[0]) if g is None else own[1] * f(h, own[0])), None

    h, last = lax.scan(step, (x, jnp.zeros_like(x)), (OTHERS, g))[0]
    return h + touch(last)


LINEAR = {
    "a scale": lambda y: W[0] * y / 3,
    "dropout": lambda y: jnp.where(jax.random.bernoulli(KEY, 0.6, y.shape), y / 0.6, 0),
    "jaxreg's dropout": lambda y: jaxreg.dropout(KEY, y, rate=0.4, deterministic=False),
}


@pytest.mark.parametrize("mode", ["batch", "subset"])
@pytest.mark.parametrize("name", LINEAR)
def test_a_branch_that_is_handed_on_may_be_scaled_before_it_is_added(name, mode):
    model = functools.partial(touched_before_it_is_added, LINEAR[name])
    gates = np.array([HALF, ~HALF, HALF] if mode == "subset" else [True, False, True])
    losses = (
        lambda x: (gated(model, x, gates=gates, mode=mode, rate=0.5) ** 2).sum(),
        lambda x: (model(x, factors(gates, 0.5)) ** 2).sum(),
    )
    assert_close(*(jax.jit(jax.value_and_grad(loss))(X) for loss in losses))


def test_a_branch_that_is_handed_on_may_be_subtracted():
    def model(x, g=None):
        def step(carry, own):
            h, (w, gate) = carry[0] - carry[1], own
            return (h, f(h, w) if g is None else gate * f(h, w)), None

        return jnp.subtract(*lax.scan(step, (x, jnp.zeros_like(x)), (OTHERS, g))[0])

    gates = np.array([HALF, ~HALF, HALF])
    assert_close(gated(model, X, gates=gates, mode="row"), model(X, factors(gates)))


def quantised(y):
    return y.astype(jnp.float8_e4m3fn).astype(y.dtype)


@pytest.mark.parametrize(
    "touch", [jnp.tanh, quantised, lambda y: jnp.where(W > 0, y, 1), lambda y: y + W]
)
def test_a_branch_that_is_handed_on_and_then_changed_in_another_way_is_listed(touch):
    table = find_residuals(functools.partial(touched_before_it_is_added, touch), X)
    assert not table and "before the step or the call" in str(table)


def handing_on(stacked):
    def model(x):
        def step(carry, w):
            h = carry[0] + carry[1]
            branch = f(h, w)
            return (h, branch), stacked(h, branch, carry[1])

        (h, last), ys = lax.scan(step, (x, jnp.zeros_like(x)), OTHERS)
        return h + last, ys

    return model


def test_a_branch_that_is_added_twice_does_not_get_two_gates():
    with pytest.raises(ValueError, match="added to the same shortcut twice"):
        gated(handing_on(lambda h, branch, before: h + branch), X)


@pytest.mark.parametrize("order", ["hay", "hya", "yah"])
def test_a_branch_that_is_added_once_more_for_the_next_branch_is_refused(order):
    def model(h):
        a = f(h)
        first, second, third = map({"h": h, "a": a, "y": f(h + a, OTHERS[0])}.get, order)
        return first + second + third

    with pytest.raises(ValueError, match="added to the same shortcut twice"):
        gated(model, X)


def test_a_branch_that_is_handed_on_and_also_read_is_listed():
    table = find_residuals(handing_on(lambda h, branch, before: before), X)
    assert not table and "computed before the step" in str(table)


def test_a_branch_that_is_handed_on_has_no_gate_if_the_state_reads_it_there():
    def model(x, state):
        step = lambda carry, w: ((h := carry[0] + carry[1], f(h, w)), None)  # noqa: E731
        h, last = lax.scan(step, (x, jnp.zeros_like(x)), OTHERS)[0]
        return h + last, last.mean()

    assert not find_residuals(model, X, state=0.0)
    table = find_residuals(lambda x: model(x, None)[0], X)
    assert len(table) == 3 and "Passed over" not in str(table)


def test_a_stacked_sum_keeps_the_digits_that_the_carry_loses():
    def model(x):
        def step(h, w):
            total = h + f(h, w)
            return total.astype(h.dtype), total

        return lax.scan(step, x.astype(jnp.bfloat16), OTHERS)[1]

    got = jax.jit(lambda x: gated(model, x, gates=[True] * 3, scaling="none"))(X)
    assert_close(got[0], jax.jit(model)(X)[0])


def test_a_fused_sum_whose_last_branch_is_not_added_is_listed():
    def model(x):
        def layer(carry, w):
            return (h := carry[0] + carry[1], f(h, w)), None

        return lax.scan(layer, (x, f(x)), OTHERS)[0]

    table = find_residuals(model, X)
    assert len(table) == 1 and "Add the last step's branch to its stream" in str(table)


def carried_as(there, back, branch, x, g=None):
    def step(carry, own):
        h = carry[0] + back(carry[1])
        y = branch(h, own[0])
        return (h, there(y if g is None else own[1] * y)), None

    h, last = lax.scan(step, (x, there(jnp.zeros_like(x))), (OTHERS, g))[0]
    return h + back(last)


LAYOUTS = {
    "flat": (lambda y: y.reshape(-1, 4), lambda y: y.reshape(-1, 4, 4)),
    "time first": (lambda y: y.swapaxes(0, 1),) * 2,
}


@pytest.mark.parametrize("mode", ["row", "subset"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_branch_that_is_handed_on_has_its_gates_on_its_own_rows(name, mode):
    model, gates = functools.partial(carried_as, *LAYOUTS[name], f), np.array([HALF, ~HALF, HALF])
    got = jax.jit(lambda x: gated(model, x, gates=gates, mode=mode, rate=0.5))(X)
    assert_close(got, model(X, factors(gates, 0.5)))


def test_a_branch_whose_rows_are_lost_borrows_them_only_if_it_is_added_unmoved():
    reversing = lambda h, w: f(h[::-1], w)[::-1]  # noqa: E731
    ways = (jnp.asarray, jnp.asarray), LAYOUTS["time first"]
    tables = (find_residuals(functools.partial(carried_as, *way, reversing), X) for way in ways)
    assert [table[0].rows for table in tables] == ["mixed", "unknown"]


def test_a_sum_in_the_next_step_is_listed_if_its_shortcut_is_projected():
    def model(x):
        def step(carry, w):
            h = carry[0] + carry[1]
            return (h @ W, f(h, w)), None

        return lax.scan(step, (x, jnp.zeros_like(x)), OTHERS)[0][0]

    table = find_residuals(model, X)
    assert not table and re.search(r"1 at .*step\): neither side", str(table))


def test_a_branch_that_the_next_step_ignores_is_listed():
    def model(x):
        step = lambda carry, w: ((h := f(carry[0], w), f(h, -w)), None)  # noqa: E731
        return jnp.add(*lax.scan(step, (x, x), OTHERS)[0])

    table = find_residuals(model, X)
    assert not table and "Passed over" in str(table)


def test_a_branch_that_is_handed_to_a_scan_over_time_has_no_gate():
    def model(x):
        step = lambda carry, u: ((h := carry[0] + carry[1], f(h + u)), None)  # noqa: E731
        return jnp.add(*lax.scan(step, (first := x[:, 0], f(first)), x.swapaxes(0, 1))[0])

    table = find_residuals(model, X)
    assert not table and "inside a scan over time" in str(table)


def fused_step(carry, w):
    return (h := carry[0] + carry[1], f(h, w)), None


def parallel_step(carry, w):
    return ((h := carry[0] + carry[1]) + f(h, w), f(h, w.T)), None


@pytest.mark.parametrize(("step", "gates"), [(fused_step, 4), (parallel_step, 8)])
def test_a_sum_that_has_its_gate_earlier_is_not_listed(step, gates):
    def stage(h, weights):
        return jnp.add(*lax.scan(step, (h, jnp.zeros_like(h)), weights)[0]), None

    table = find_residuals(lambda x: lax.scan(stage, x, normal(2, 2, 4, 4))[0], X)
    assert len(table) == gates and "Passed over" not in str(table)


def test_the_table_says_if_the_last_branch_is_thrown_away():
    table = find_residuals(lambda x: lax.scan(fused_step, (x, jnp.zeros_like(x)), OTHERS)[0][0], X)
    assert len(table) == 3 and "never adds the last step's branch" in str(table)


def test_a_branch_that_becomes_the_next_shortcut_is_added_only_once():
    step = lambda carry, w: ((y := f(carry[0], w), carry[0] + y), None)  # noqa: E731
    table = find_residuals(lambda x: lax.scan(step, (x, x), OTHERS)[0], X)
    assert [found.problem for found in table] == [""] * 3


def test_a_branch_that_is_handed_on_and_stacked_and_never_added_at_the_end_is_listed():
    def step(carry, w):
        h = carry[0] + carry[1]
        return (h, branch := f(h, w)), branch

    table = find_residuals(lambda x: lax.scan(step, (jnp.zeros_like(x), x), OTHERS), X)
    assert not table and "computed before the step" in str(table)


def test_a_branch_that_one_conditional_hands_to_the_next_is_listed():
    def model(x):
        h, branch = x, f(x)
        for w in OTHERS:
            layer = lambda h, branch, w=w: (h := h + branch, f(h, w))  # noqa: E731
            h, branch = lax.cond(x.sum() > 0, layer, lambda *both: both, h, branch)
        return h * branch

    assert "- 3 at" in str(find_residuals(model, X))


def test_a_branch_that_is_never_added_is_listed_though_its_carry_starts_from_x():
    def layer(carry, w):
        return (h := carry[0] + carry[1], f(h, w)), None

    table = find_residuals(lambda x: lax.scan(layer, (h := x + f(x), 0 * h), OTHERS)[0], X)
    assert len(table) == 1 and "before the step or the call" in str(table)
