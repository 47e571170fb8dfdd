import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.interpreters import partial_eval as pe

import jaxreg
from tests.helpers import KEY, assert_close, normal

X, W = normal(4, 3) + 1j * normal(4, 3, seed=1), (normal(3, 3) + 1j * normal(3, 3, seed=1)) / 9


@pytest.mark.parametrize("execution", ["skip", "mask"])
def test_a_complex_branch(execution):
    def gated(w, gate):
        y = jaxreg.gated_residual(gate, lambda x: jnp.tanh(x @ w), X, rate=0.0, execution=execution)
        return abs(y).sum()

    want = jax.grad(lambda w: abs(X + jnp.tanh(X @ w)).sum())(W)
    assert_close(jax.jit(jax.grad(gated))(W, True), want)


@jax.custom_vjp
def with_kernel(x):
    def exp(x, out):
        out[...] = jnp.exp(x[...])

    return pl.pallas_call(exp, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


with_kernel.defvjp(lambda x: (with_kernel(x),) * 2, lambda y, cotangent: (y * cotangent,))
HEAVY = {
    "pallas_call": lambda x, w: with_kernel(x * w[0, 0]),
    "ragged_dot_general": lambda x, w: lax.ragged_dot(x, w, jnp.array([1, len(x) - 1])),
}


def count(name, fn, *args):
    closed = jax.make_jaxpr(fn)(*args)
    used, _ = pe.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))
    return len(re.findall(rf"= {name}\[", used.pretty_print(use_color=False)))


@pytest.mark.parametrize("name", HEAVY)
@pytest.mark.parametrize("mode", ["batch", "subset"])
def test_a_kernel_or_a_layer_of_experts_is_not_run_again(name, mode):
    x, w = normal(4, 3), normal(2, 3, 3)

    def branch(x, w):
        return jnp.tanh(HEAVY[name](x, w))

    def gated(w, **options):
        options |= {"rate": 0.5, "mode": mode, "deterministic": False}
        return jaxreg.residual(KEY, branch, x, w, **options).sum()

    plain = count(name, jax.value_and_grad(lambda w: (x + branch(x, w)).sum()), w)
    assert count(name, jax.value_and_grad(gated), w) == plain
    assert count(name, jax.value_and_grad(lambda w: gated(w, remat=True)), w) == plain + 1
    assert_close(*(jax.jit(jax.grad(partial(gated, remat=own)))(w) for own in ("auto", False)))


def test_a_kernels_complex_result_is_not_saved():
    def branch(x):
        spectrum = jax.ShapeDtypeStruct(x.shape, jnp.complex64)
        return x * abs(jax.ffi.ffi_call("spectrum", spectrum)(lax.stop_gradient(x)))

    gated = lambda x, gate: jaxreg.gated_residual(gate, branch, x, rate=0.5).sum()  # noqa: E731
    assert count("ffi_call", jax.value_and_grad(gated), normal(4, 3), True) == 2
