"""Derivatives that the model takes itself, and rules that it gives for its own."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.jet import jet

from jaxreg.analysis import find_residuals
from tests.depth.model.common import W, X, f, factors, gated, on
from tests.helpers import assert_close, normal

STACK = normal(2, 4, 4) / 2


def unrolled(h, g=None):
    for i, w in enumerate(STACK):
        h = h + on(g, i, f(h, w))
    return h


def scanned(h):
    return lax.scan(jax.checkpoint(lambda h, w: (h + f(h, w), None)), h, STACK)[0]


def forces(model):
    return jax.grad(lambda x: (model(x) ** 2).sum())


def velocity(model):
    return lambda x: jax.jvp(model, (x,), (x,))


@pytest.mark.parametrize("derivative", [forces, velocity])
@pytest.mark.parametrize("model", [unrolled, jax.jit(unrolled), scanned])
def test_a_sum_that_the_model_differentiates_is_refused(derivative, model):
    with pytest.raises(ValueError, match="takes a derivative through it"):
        gated(derivative(model), X)


@pytest.mark.parametrize("derivative", [forces, velocity])
def test_a_derivative_around_the_gates_follows_them(derivative):
    gates = [False, True]
    actual = derivative(lambda x: gated(jax.jit(unrolled), x, gates=gates))
    expected = derivative(lambda x: unrolled(x, factors(gates)))
    assert_close(jax.jit(actual)(X), jax.jit(expected)(X))


def test_a_derivative_may_be_a_branch_and_its_own_sums_are_listed():
    def model(h, g=None):
        return h - on(g, 0, jax.grad(lambda h: jnp.sin(h + f(h, W)).sum())(h))

    assert "two parts of a derivative" in str(find_residuals(model, X))
    actual = jax.jit(lambda x: gated(model, x, gates=[True]))(X)
    assert_close(actual, jax.jit(model)(X, factors([True])))


def with_vjp(fn, backward):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda z, w: (fn(z, w), w), lambda w, g: (backward(g, w), None))
    return lambda z: custom(z, jnp.asarray(W))


def with_jvp(fn, tangent):
    custom = jax.custom_jvp(lambda z: fn(z, jnp.asarray(W)))
    custom.defjvps(lambda t, *_: tangent(t))
    return custom


def nearest_code(z, codes):
    return codes[(z @ codes.T).argmax(-1)]


@pytest.mark.parametrize(
    "branch",
    [
        with_vjp(nearest_code, lambda g, _: g),
        with_vjp(f, lambda g, _: g.clip(-1, 1)),
        with_jvp(nearest_code, lambda t: t),
        lambda z: with_vjp(lambda z, _: z, lambda *_: None)(f(z)),
        lambda z: with_jvp(lambda z, _: z, jnp.zeros_like)(f(z)),
    ],
    ids=["vjp", "clipped", "jvp", "stopped vjp", "stopped jvp"],
)
def test_a_rule_that_goes_around_the_work_makes_no_residual(branch):
    table = find_residuals(lambda z: z - branch(z), X)
    assert not table and "passes no gradient" in str(table)


@pytest.mark.parametrize(
    "branch",
    [
        with_vjp(lambda z, w: z.round() @ w, lambda g, w: g.round() @ w.T),
        lambda z: with_vjp(nearest_code, lambda g, _: g)(f(z)),
        lambda z: f(with_vjp(nearest_code, lambda g, _: g)(z)),
        lambda z: with_vjp(lambda z, _: z, lambda g, _: -g)(f(z)),
    ],
    ids=["quantised matmul", "work before", "work after", "reversed"],
)
def test_a_rule_that_passes_a_gradient_through_work_is_gated(branch):
    actual = jax.grad(lambda x: gated(lambda z: z + branch(z), x, gates=[True]).sum())
    expected = jax.grad(lambda z: (z + branch(z) / 0.8).sum())
    assert_close(jax.jit(actual)(X), jax.jit(expected)(X))


@pytest.mark.parametrize("forward", [lambda z, q: q, lambda z, q: z + (q - z)])
@pytest.mark.parametrize("to_work", [False, True])
def test_a_rule_with_two_operands_counts_by_the_one_that_gets_the_gradient(forward, to_work):
    through = jax.custom_vjp(forward)
    through.defvjp(lambda z, q: (q, None), lambda _, g: (None, g) if to_work else (g, None))
    table = find_residuals(lambda z: z - through(z, f(z)), X)
    assert len(table) == to_work and ("passes no gradient" in str(table)) != to_work


def taylor(model):
    return lambda x: jet(model, (x,), ((x, x),))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_a_taylor_series_is_refused_only_if_the_model_takes_it(wrap):
    model = wrap(lambda h: unrolled(h))
    table = find_residuals(taylor(model), X)
    assert table and all("takes a derivative through it" in found.problem for found in table)

    def within(x):  # Neither a jet around it counts, nor what JAX has cached of the last trace.
        assert [found.problem for found in find_residuals(model, x)] == ["", ""]
        return x

    taylor(within)(X)
