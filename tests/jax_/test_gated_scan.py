import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg._jax.gated_scan import gated_scan
from tests.helpers import assert_close, normal

GATES = np.array([True, False, True, True])
ARGS = normal(4, 3, 3), normal(3), normal(2, 3)


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, ct: (2 * ct,))


def loop(gates, step, carry, xs):
    ys = []
    for gate, x in zip(gates, xs, strict=True):
        new, y = step(carry, x)
        carry = new if gate else carry
        ys.append(gate * y)
    return carry, jnp.stack(ys)


def loss(scan, w, shared, x, inner=jnp.sin):
    def step(carry, w):
        y = inner(carry["x"] @ w * shared)
        return {"x": y, "sum": carry["sum"] + y.mean(), "count": carry["count"] + 1}, y[0]

    carry, ys = scan(GATES, step, {"x": x, "sum": 0.0, "count": 0}, w)
    return carry["x"].sum() * carry["count"] + carry["sum"] + (ys**2).sum()


TRANSFORMS = {
    "grad": lambda f: jax.value_and_grad(f, (0, 1, 2))(*ARGS),
    "grad of a constant": lambda f: jax.grad(f, 1)(*ARGS),
    "custom_vjp": lambda f: jax.grad(f)(*ARGS, doubled_gradient),
    "jvp": lambda f: jax.jvp(f, ARGS, ARGS),
    "hessian": lambda f: jax.hessian(f, 1)(*ARGS),
    "grad of grad": lambda f: jax.grad(lambda w: (jax.grad(f)(w, *ARGS[1:]) ** 2).sum())(ARGS[0]),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f))(*ARGS),
    "vmap": lambda f: jax.vmap(jax.grad(f), (None, 0, None))(ARGS[0], ARGS[2], ARGS[2]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_transforms_as_a_python_loop_does(name):
    def run(scan):
        return TRANSFORMS[name](lambda *args: loss(scan, *args))

    assert_close(*jax.jit(lambda: (run(gated_scan), run(loop)))(), 1e-4)


def test_only_kept_steps_have_effects():
    seen = []

    def step(carry, x):
        jax.debug.callback(lambda x: seen.append(int(x)), x, ordered=True)
        return carry + x, None

    assert gated_scan(GATES, step, 0, np.arange(4))[0] == 5
    jax.effects_barrier()
    assert seen == [0, 2, 3]


def test_what_is_saved_is_stacked_once_and_in_place():
    def step(x, w):
        policy = jax.checkpoint_policies.dots_saveable
        return jax.checkpoint(lambda: jnp.sin(x @ w), policy=policy, prevent_cse=False)(), None

    gradient = jax.grad(lambda x, w, gates: gated_scan(gates, step, x, w)[0].sum())
    x, w = jnp.ones((64, 256)), jnp.ones((32, 256, 256))
    compiled = jax.jit(gradient).lower(x, w, np.ones(32, bool)).compile()
    # Only each step's product is needed: neither its input nor its weights.
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * 32 * x.nbytes


@pytest.mark.parametrize(("platform", "is_inside"), [("cuda", True), ("tpu", False)])
def test_a_gpu_stacks_inside_the_conditional(platform, is_inside):
    scan = jax.jit(lambda gates, x: gated_scan(gates, lambda c, x: (c + x, c * x), x[0], x))
    text = scan.trace(GATES, normal(4, 7)).lower(lowering_platforms=(platform,)).as_text()
    (results,) = re.findall(r"\}\) : \(tensor<i32>\) -> (.*)", text)
    assert ("tensor<4x7xf32>" in results) == is_inside
