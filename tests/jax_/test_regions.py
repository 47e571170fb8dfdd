"""A branch that is kept in one piece means what it means in plain JAX, to every transformation."""

import collections
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxreg
from jaxreg._jax import regions
from tests.helpers import assert_close, needs_kernels, normal

pytestmark = needs_kernels
W, X = normal(8, 8) / 3, normal(8, 8, seed=1)


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(regions, "MIN_SIZE", 64)


@jax.custom_jvp
def odd_slope(x):
    """Its rule differs from its formula at every order."""
    return x * x


odd_slope.defjvps(lambda tangent, _, x: 3 * tangent * odd_slope(x))


@jax.custom_vjp
def halved_gradient(x):
    return x


halved_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))


def gated(branch):
    def fn(w, x):
        gate = jnp.isfinite(lax.stop_gradient(W + 0 * w)).all()  # True, and traced
        return jaxreg.gated_residual(gate, lambda x: branch(w, x), x, rate=0.0)

    return fn


def ungated(branch):
    return lambda w, x: x + branch(w, x)


def total(fn):
    return lambda *args: jnp.sin(fn(*args)).sum()


def in_a_scan(fn):
    return lambda w, x: lax.scan(lambda x, _: (fn(w, x) / 4, None), x, length=2)[0]


def tangent(fn):
    return lambda w, x: jax.jvp(fn, (w, x), (X, W))[1]


TRANSFORMATIONS = {
    "jvp of jvp": lambda fn: tangent(tangent(fn)),
    "grad of grad": lambda fn: jax.grad(total(jax.grad(total(fn), 1))),
    "jvp of grad": lambda fn: tangent(jax.grad(total(fn))),
    "vmap of grad": lambda fn: (
        lambda w, x: jax.vmap(jax.grad(total(fn)), (None, 0))(w, x + W[:, None])
    ),
    "grad of a scan": lambda fn: jax.grad(total(in_a_scan(fn)), (0, 1)),
    "grad of a checkpoint": lambda fn: jax.grad(total(jax.checkpoint(fn)), (0, 1)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name):
    def branch(w, x):
        return jnp.tanh(odd_slope(x @ w / 4) - x.mean(1, keepdims=True))

    assert "jaxreg_region" in str(jax.make_jaxpr(gated(branch))(W, X))
    got, want = (jax.jit(TRANSFORMATIONS[name](way(branch)))(W, X) for way in (gated, ungated))
    assert_close(got, want, 1e-4)


def test_a_custom_gradient_that_names_the_axis_of_a_vmap():
    shared = jax.custom_vjp(lambda x: x)
    shared.defvjp(lambda x: (x, None), lambda _, cotangent: (lax.psum(cotangent, "copies"),))

    def gradient(way):
        fn = jax.vmap(way(lambda w, x: shared(x @ w)), (None, 0), axis_name="copies")
        return jax.jit(jax.grad(total(fn)))(W, jnp.stack([X, W]))

    assert_close(gradient(gated), gradient(ungated), 1e-4)


def test_a_custom_rule_that_only_forward_mode_allows():
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvp(lambda primals, tangents: tuple(2 * jnp.stack([*primals, *tangents])))
    fns = (way(lambda w, x: double(x @ w)) for way in (gated, ungated))
    assert_close(*(jax.jit(tangent(fn))(W, X) for fn in fns))


def test_a_custom_gradient_and_a_loop():
    def branch(w, x):
        return lax.fori_loop(0, 2, lambda _, x: jnp.tanh(halved_gradient(x @ w)), x)

    got, want = (jax.jit(jax.grad(total(way(branch)), (0, 1)))(W, X) for way in (gated, ungated))
    assert_close(got, want)


def test_a_custom_gradient_may_print_and_ignore_its_cotangent():
    calls = []

    def backward(_, cotangent):
        jax.debug.callback(calls.append, 1)
        return (jnp.ones_like(cotangent),)

    marked = jax.custom_vjp(lambda x: x)
    marked.defvjp(lambda x: (x, None), backward)
    gradient = jax.jit(jax.grad(total(gated(lambda w, x: x @ marked(w)))))(W, X)
    jax.effects_barrier()
    assert (gradient == 1).all() and len(calls) == 1


def test_a_tangent_that_is_zero_meets_no_infinity():
    def fn(x):
        y, zeros = regions.as_region(lambda: (2 * x, 0 * lax.stop_gradient(x)))
        return y + jnp.sqrt(zeros)

    assert_close(jax.jit(lambda x: jax.jvp(fn, (x,), (W,))[1])(X), 2 * W)


def test_vmap_leaves_a_shared_result_unbatched():
    def fn(x):
        return regions.as_region(lambda: (x @ W, jax.checkpoint(lambda x: (x, 2 * W))(x)[1]))

    assert_close(jax.jit(jax.vmap(fn, out_axes=(0, None)))(X), (X @ W, 2 * W))


def test_a_collective_finds_its_vmap():
    def branch(w, x):
        return lax.pmean(x @ w, "batch") + lax.axis_index("batch")

    xs = jnp.stack([X, W])
    got, want = (jax.vmap(way(branch), (None, 0), axis_name="batch") for way in (gated, ungated))
    assert_close(jax.jit(got)(W, xs), jax.jit(want)(W, xs))


@pytest.mark.parametrize("around", [lambda fn: fn, in_a_scan])
def test_a_gpu_gets_the_same_operations_and_saves_the_same(monkeypatch, around):
    def operations():
        fn = around(gated(lambda w, x: jax.nn.gelu(jax.nn.standardize(x) @ w + w[0]) @ w))
        program = jax.export.export(jax.jit(jax.grad(total(fn), (0, 1))), platforms=["cuda"])(W, X)
        text = program.mlir_module()
        counts = collections.Counter(re.findall(r"stablehlo\.(\w+)", text))
        del counts["constant"], counts["broadcast_in_dim"]
        # What the conditionals return, and what the loops carry.
        crossing = re.findall(r"(?:\(tensor<i32>\) -> \(|while\(.*\) : )(.*)", text)
        return counts, [sorted(re.findall(r"tensor<(\d\w*)>", types)) for types in crossing]

    ours = operations()
    monkeypatch.setattr(regions, "MIN_SIZE", 2**30)
    assert ours == operations() and ours[0]["dot_general"] == 6 and len(ours[1]) >= 2
