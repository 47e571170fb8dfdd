import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, io_callback
from jax.experimental.buffer_callback import buffer_callback

import jaxreg
from jaxreg._jax import effects
from jaxreg._jax.tracing import trace
from tests.helpers import KEY, assert_close, normal


@pytest.mark.parametrize(
    ("body", "repeatable", "writes"),
    [
        (lambda ref: jax.debug.callback(lambda: None), True, False),
        (lambda ref: jax.debug.callback(lambda: None, ordered=True), True, False),
        (lambda ref: checkify.debug_check(jnp.ones(()) > 0, "never"), True, False),
        (lambda ref: jax.new_ref(1.0)[...], False, False),
        (lambda ref: io_callback(lambda: None, None), False, False),
        (lambda ref: io_callback(lambda: None, None, ordered=True), False, False),
        (lambda ref: ref[...], False, False),
        (lambda ref: jax.ref.set(ref, ..., 1.0), False, True),
        (lambda ref: jax.ref.addupdate(ref, ..., 1.0), False, True),
    ],
)
def test_effect_names(body, repeatable, writes):
    ref = jax.new_ref(0.0)
    jaxpr = trace(lambda: body(ref)).jaxpr
    assert (effects.is_repeatable(jaxpr), effects.writes_refs(jaxpr)) == (repeatable, writes)


def test_a_collective_is_repeatable():
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.psum(x, "i"), axis_env=[("i", 2)])(1.0)
    assert effects.is_repeatable(jaxpr)


def with_scratch(x):
    scratch = jax.new_ref(jnp.zeros_like(x))
    scratch[...] = jnp.sin(x)
    scratch[...] += x * x
    return scratch[...]


def with_buffer_callback(x):
    if jax.default_backend() != "cpu":
        pytest.skip("NumPy reads only a CPU's buffers")

    def double(context, out, x):
        np.asarray(out)[...] = 2 * np.asarray(x)

    call = buffer_callback(double, jax.ShapeDtypeStruct(x.shape, x.dtype), has_side_effect=True)
    return x * call(jax.lax.stop_gradient(x))


@pytest.mark.parametrize("branch", [with_scratch, with_buffer_callback])
@pytest.mark.parametrize("mode", ["batch", "row", "subset", "fixed-depth"])
def test_a_branch_that_cannot_be_recomputed_has_its_gradient(branch, mode):
    def layer(w, x, scale):
        return x + scale * branch(w * x)

    def ours(w, x):
        options = {"rates": 0.4, "mode": mode, "deterministic": False, "return_gates": True}
        y, gates = jaxreg.scan_layers(KEY, layer, w, x, **options)
        return y.sum(), gates

    def plain(w, x, gates):
        for own, gate in zip(w, gates, strict=True):
            x = jnp.where(jnp.reshape(gate, (-1, 1)), layer(own, x, 1 / 0.6), x)
        return x.sum()

    args = 0.3 * normal(3, 2), normal(5, 2)
    got, gates = jax.jit(jax.grad(ours, (0, 1), has_aux=True))(*args)
    assert gates.any()
    assert_close(got, jax.jit(jax.grad(plain, (0, 1)))(*args, gates), 1e-4)


def test_only_before_jax_0_12_2_a_plain_scan_shares_a_scratch_ref_between_its_steps():
    """`effects.in_one_piece` can go once jaxreg needs that version."""

    def scanned(x):
        return jax.lax.scan(lambda x, _: (with_scratch(x), None), x, length=2)[0]

    differentiated, _ = jax.jit(jax.value_and_grad(scanned))(0.5)
    is_right = np.isclose(differentiated, jax.jit(scanned)(0.5))
    assert is_right == (jax.__version_info__ >= (0, 12, 2))
