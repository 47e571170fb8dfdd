"""Custom derivatives that a gate cannot serve are refused, and never give a wrong gradient."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxreg
import jaxreg.linen
from tests.helpers import KEY, assert_close, normal

X = normal(4, 8)


def closing_over_its_mask(x):
    mask = x > 0
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g * mask,))
    return f(x)


def taking_its_mask(x):
    f = jax.custom_vjp(lambda x, mask: x.astype(jnp.float8_e4m3fn).astype(x.dtype))
    f.defvjp(lambda x, mask: (f(x, mask), mask), lambda mask, g: (g * mask, jnp.zeros_like(mask)))
    return f(x, 1.0 * (x > 0))


def gradient(branch):
    options = {"rate": 0.2, "mode": "batch", "deterministic": False, "scaling": "none"}
    loss = lambda x, gate: jaxreg.residual(None, branch, x, gate=gate, **options).sum()  # noqa: E731
    return jax.jit(jax.grad(loss))(X, True)


def test_a_rule_must_take_its_branchs_arrays_as_arguments_as_under_checkpoint():
    assert_close(gradient(taking_its_mask), 1.0 + (X > 0))
    # The second message is JAX 0.10's, which finds the tracer only when it lowers the program.
    message = "closes over|No constant handler"
    with pytest.raises((jax.errors.UnexpectedTracerError, TypeError), match=message):
        gradient(closing_over_its_mask)
    with pytest.raises((jax.errors.UnexpectedTracerError, TypeError)):
        jax.jit(jax.grad(lambda x: jax.checkpoint(closing_over_its_mask)(x).sum()))(X)


def fp8():
    return nn.Dense(8, dot_general_cls=nn.Fp8DirectDotGeneralOp)


def scales(model, **options):
    variables = model.init(KEY, X)
    loss = lambda v: model.apply(v, X, rngs={"dropout": KEY}, **options).sum()  # noqa: E731
    return jax.tree.leaves(jax.jit(jax.grad(loss))(variables)["_overwrite_with_gradient"])


@pytest.mark.parametrize("mode", ["batch", "fixed-depth"])
def test_fp8_scales_are_never_zeroed(mode):
    gating = {"mode": mode, "scaling": "none", "deterministic": False}
    with pytest.raises(ValueError, match="FP8 scales"):
        scales(jaxreg.linen.LayerStack(fp8(), 2, rates=0.5, **gating))


def test_fp8_scales_survive_row_gates_that_keep_nothing():
    model = jaxreg.linen.Residual(fp8(), rate=0.5, mode="row", deterministic=False)
    got = scales(model, gate=jnp.zeros(4, bool))
    assert all((leaf > 0).all() for leaf in got if leaf.shape == (1,))
    with pytest.raises(ValueError, match="FP8 scales"):
        scales(model, gate=jnp.array(False))


@jax.custom_vjp
def in_eight_bits(x, scale):
    return (x / scale).astype(jnp.int8) * scale


in_eight_bits.defvjp(lambda x, s: (in_eight_bits(x, s), x), lambda x, g: (g, abs(x).max() / 127))


def test_other_scales_in_gradients_are_guarded_too_and_state_beside_them_stays():
    def run(gate, mode):
        def branch(state, x):
            return in_eight_bits(x, 0.1), x.mean()

        options = {"rate": 0.5, "mode": mode, "deterministic": False}
        return jaxreg.residual_with_state(None, branch, jnp.ones(()), X, gate=gate, **options)

    assert run(jnp.zeros(4, bool), "row")[1] == 1
    with pytest.raises(ValueError, match="FP8 scales"):
        run(jnp.array(False), "batch")
