"""Random branches behind every kind of gate, against the same branch in plain JAX.

`python -m tests.cpu.test_random_branches SECONDS [FIRST_SEED]` goes on through further seeds.
"""

import functools
import itertools
import random
import sys
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax, nn

import jaxreg
from jaxreg._cpu import matmul
from jaxreg._jax import regions
from tests.helpers import assert_close, normal

SHAPE = BATCH, SIDE, _, WIDTH = 4, 6, 6, 8
LAYERS = 2
UPPER_HALF = np.arange(SIDE).reshape(SIDE, 1, 1) < SIDE // 2


def with_jvp(fn, rule):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvps(rule)
    return wrapped


def with_vjp(fn, rule):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda x: (fn(x), x), lambda x, g: (rule(g, x),))
    return wrapped


def relu(x):
    """The name of JAX's, and another function."""
    return jnp.maximum(x, -1)


_IN_JAX_NN = """celu elu gelu hard_sigmoid hard_silu hard_tanh identity leaky_relu log_sigmoid
log_softmax mish relu relu6 selu sigmoid silu soft_sign softmax softplus sparse_plus sparse_sigmoid
squareplus standardize tanh"""
ACTIVATIONS = {name: getattr(nn, name) for name in _IN_JAX_NN.split()} | {
    "glu": lambda x: nn.glu(jnp.concatenate([x, x[..., ::-1]], -1)),
    "log1mexp": lambda x: nn.log1mexp(1 + x * x),
    "maximum": lambda x: jnp.maximum(x, 0),
    "another value": with_jvp(relu, lambda g, _, x: lax.select(x > 0, g, lax.full_like(g, 0))),
    "straight through": with_jvp(lambda x: jnp.maximum(x, 0), lambda g, _, x: g),
    "clipped gradient": with_vjp(nn.relu, lambda g, x: jnp.clip(g, -0.5, 0.5)),
}


def convolve(x, w, padding="SAME"):
    return lax.conv_general_dilated(x, w, (1, 1), padding, None, None, ("NHWC", "HWIO", "NHWC"))


def with_a_halved_gradient(x, w):
    fn = jax.custom_vjp(convolve, nondiff_argnums=(2,))
    fn.defvjp(
        lambda x, w, padding: (convolve(x, w), (x, w)),
        lambda padding, saved, g: jax.vjp(convolve, *saved)[1](g / 2),
    )
    return fn(x, w, "SAME")


PRODUCTS = {
    "convolution": convolve,
    "causal": lambda x, w: convolve(x, w, ((2, 0), (1, 1))),
    "masked": lambda x, w: convolve(x, w * (np.arange(9) < 5).reshape(3, 3, 1, 1)),
    "pointwise": lambda x, w: convolve(x, 3 * w[:1, :1]),
    "custom": with_a_halved_gradient,
    "matmul": lambda x, w: x @ (3 * w[0, 0]),
    "biased": lambda x, w: convolve(x, w) + w[0, 0, 0],
    "attention": lambda x, w: linen.dot_product_attention(x @ (3 * w[0, 0]), x, x),
}


def by_hand(x, scale, bias, axes, groups=WIDTH, centre=True):
    grouped = x.reshape(*x.shape[:-1], groups, -1)
    over = {"axis": axes, "keepdims": True}
    centred = grouped - grouped.mean(**over) if centre else grouped
    unit = centred * lax.rsqrt(jnp.square(centred).mean(**over) + 0.01)
    return unit.reshape(x.shape) * scale + (bias if centre else 0)


def batch_norm(x, scale, bias, **options):
    stats = jaxreg.init_batch_stats(WIDTH)
    return jaxreg.batch_norm(x, stats, scale, bias, use_running_average=False, **options)[0]


def pair(ours, options, **plain):
    return functools.partial(ours, epsilon=0.01, **options), functools.partial(by_hand, **plain)


def in_flax(layer):
    def apply(x, scale, bias):
        variables = {
            "params": {"scale": scale, "bias": bias},
            "batch_stats": {"mean": 0 * bias, "var": 0 * bias + 1},
        }
        return layer.clone(epsilon=0.01).apply(variables, x, mutable="batch_stats")[0]

    return (apply,) * 2


def centred(mean):
    """Near misses of a norm, before which Winograd's algorithm would show."""
    return (lambda x, scale, bias: (x - mean(x)) * scale,) * 2


# Each is jaxreg's norm, and the same in plain JAX.
NORMS = {
    "none": (lambda x, scale, bias: x,) * 2,
    "zero bias": (lambda x, scale, bias: x + (bias - lax.stop_gradient(bias)),) * 2,
    "batch": pair(batch_norm, {}, axes=(0, 1, 2)),
    "group": pair(jaxreg.group_norm, {"num_groups": 2}, axes=(1, 2, 4), groups=2),
    "each row": pair(jaxreg.group_norm, {"num_groups": 2, "axis": (2, 3)}, axes=(2, 4), groups=2),
    "layer": pair(jaxreg.layer_norm, {}, axes=(3, 4)),
    "rms": pair(lambda x, s, b, **o: jaxreg.rms_norm(x, s, **o), {}, axes=(3, 4), centre=False),
    "Flax's batch": in_flax(linen.BatchNorm(use_running_average=False)),
    "Flax's group": in_flax(linen.GroupNorm(2)),
    "Flax's layer": in_flax(linen.LayerNorm()),
    "Flax's at inference": in_flax(linen.BatchNorm(use_running_average=True)),
    "no gradient": centred(lambda x: lax.stop_gradient(x.mean((1, 2), keepdims=True))),
    "rows' means": centred(lambda x: x.mean(2, keepdims=True)),
    "masked mean": centred(lambda x: x.mean((1, 2), keepdims=True, where=UPPER_HALF)),
}
# What lies between a norm and its activation.
JOINS = {
    "none": lambda y, x: y,
    "scaled": lambda y, x: y * -1.5,
    "added": lambda y, x: x + 0.5 * y,
    "read twice": lambda y, x: y + jnp.sin(y),
}
WRAPPERS = {"none": lambda fn: fn, "jit": jax.jit, "checkpoint": jax.checkpoint}
GATES = [
    (False, {"mode": "batch", "execution": "skip"}),
    (False, {"mode": "batch", "execution": "mask"}),
    (False, {"mode": "row", "execution": "mask"}),
    (False, {"mode": "row", "execution": "skip"}),
    (False, {"mode": "subset"}),
    (True, {"mode": "batch"}),
    (True, {"mode": "fixed-depth"}),
    (True, {"mode": "subset"}),
]


def draw_steps(seed, gathers_rows):
    """Batch norm would see only the rows that are gathered."""
    draw = random.Random(seed)
    norms = [name for name in NORMS if "batch" not in name or not gathers_rows]
    activations = [*ACTIVATIONS, *["relu"] * 10]
    kinds = PRODUCTS, norms, JOINS, activations, WRAPPERS
    return [[draw.choice(list(kind)) for kind in kinds] for _ in range(draw.randint(1, 2))]


def run_steps(steps, is_plain, weights, x):
    def step(product, norm, join, activation, x, w, scale, bias):
        y = NORMS[norm][is_plain](PRODUCTS[product](x, w), scale, bias)
        return ACTIVATIONS[activation](JOINS[join](y, x))

    for (*names, wrapper), own in zip(steps, weights, strict=True):
        x = WRAPPERS[wrapper](functools.partial(step, *names))(x, *own)
    return x


def gated(steps, is_stack, options, key, weights, x):
    """The output, and each layer's factor on each row, which a second stream adds up."""

    def branch(layer, stream):
        return run_steps(steps, False, layer[0], stream[0]), 0 * stream[1] + layer[1]

    def block(layer, stream, scale):
        return jax.tree.map(lambda a, b: a + scale * b, stream, branch(layer, stream))

    layers, stream = (weights, jnp.eye(LAYERS)), (x, jnp.zeros((BATCH, 1, 1, LAYERS)))
    options = {"deterministic": False, **options}
    if is_stack:
        return jaxreg.scan_layers(key, block, layers, stream, rates=0.25, **options)
    first = jax.tree.map(lambda leaf: leaf[0], layers)
    return jaxreg.residual(key, functools.partial(branch, first), stream, rate=0.25, **options)


def ungated(steps, is_stack, factors, weights, x):
    for i in range(LAYERS if is_stack else 1):
        y = run_steps(steps, True, jax.tree.map(lambda leaf, i=i: leaf[i], weights), x)
        x = jnp.where(factors[..., i, None] > 0, x + factors[..., i, None] * y, x)
    return x, factors


def with_gradients(fn):
    @jax.jit
    def run(draw, weights, x, dy):
        y, pullback, factors = jax.vjp(functools.partial(fn, draw), weights, x, has_aux=True)
        return factors, y, *pullback(dy)[::-1]

    return lambda *args: jax.device_get(run(*args))


# The kernels that wait for large arrays take these small ones too.
@mock.patch.object(regions, "MIN_SIZE", BATCH * SIDE * WIDTH)
@mock.patch.multiple(matmul, _MIN_SIDE=2, _MIN_PRODUCTS=1)
def check(seed):
    is_stack, options = GATES[seed % len(GATES)]
    steps = draw_steps(seed, options in (GATES[3][1], GATES[4][1]))
    story = f"seed {seed}: {steps}, {options}, {is_stack=}"
    ours = with_gradients(functools.partial(gated, steps, is_stack, options))
    theirs = with_gradients(functools.partial(ungated, steps, is_stack))
    rng = np.random.default_rng(seed)

    def array(*shape):
        return rng.standard_normal(shape, np.float32)

    shapes = ((3, 3, WIDTH, WIDTH), 0.12), ((WIDTH,), 3), ((WIDTH,), 1)
    weights = [[size * array(LAYERS, *shape) for shape, size in shapes] for _ in steps]
    keys = map(jax.random.key, itertools.count(seed))
    x, dy = array(*SHAPE), array(*SHAPE)
    key = next(key for key in keys if ours(key, weights, x, dy)[0].any())

    def both(x, dy):
        factors, *got = ours(key, weights, x, dy)
        return got, theirs(factors, weights, x, dy)[1:]

    # Nearly empty images, whose exact zeros a ReLU reads, and gradients from one pixel.
    spot = np.zeros((1, SIDE, SIDE, 1), np.float32)
    spot[0, 1, 1] = 1
    for inputs in ((x, dy), (x * spot, dy), (x, dy * spot)):
        got, want = both(*inputs)
        for a, b in zip(got, want, strict=True):
            a, b = (np.concatenate([np.ravel(v) for v in jax.tree.leaves(t)]) for t in (a, b))
            np.testing.assert_allclose(a, b, 0, 2e-3 * max(abs(b).max(), 1), err_msg=story)
        for a, b in zip(got[:2], want[:2], strict=True):
            assert not a[(b == 0).all(-1)].any(), story

    x[0, -1] = np.nan  # It must reach the same outputs.
    got, want = both(x, dy)
    np.testing.assert_array_equal(np.isnan(got[0]), np.isnan(want[0]), story)


@pytest.mark.parametrize("seed", range(len(GATES)))
def test_a_kept_branch_gives_what_it_gives_ungated(seed):
    check(seed)


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_every_activation_after_a_norm(norm):
    def activated(is_plain, x):
        def one(fn):
            y, pullback = jax.vjp(lambda x: block(lambda x: fn(normalised(x)), x), x)
            return y, *pullback(jnp.cos(x))

        def normalised(x):
            return NORMS[norm][is_plain](x, jnp.full(WIDTH, 5.0), jnp.ones(WIDTH))

        def block(branch, x):
            return x + branch(x) if is_plain else jaxreg.gated_residual(True, branch, x, rate=0.0)

        names = list(ACTIVATIONS)[norm == "group" :: 2]
        return {name: one(ACTIVATIONS[name]) for name in {*names, "relu", "relu6"}}

    run = jax.jit(activated, static_argnums=0)
    assert_close(run(False, normal(2, 2, 2, WIDTH)), run(True, normal(2, 2, 2, WIDTH)), 1e-3)


if __name__ == "__main__":
    end, failures = time.process_time() + float(sys.argv[1]), 0
    for count, seed in enumerate(itertools.count(int([*sys.argv, len(GATES)][2])), 1):
        try:
            check(seed)
        except AssertionError as error:
            failures += 1
            print(error, flush=True)
        if count % 50 == 0:
            jax.clear_caches()
        if time.process_time() > end:
            break
    print(f"{failures} of {count} branches differ.")
    sys.exit(bool(failures))
