"""Loops of elementwise steps and sums, against float64 and against XLA."""

import functools
import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxreg
from jaxreg._cpu import planner
from jaxreg._jax import regions
from tests.helpers import (
    KEY,
    assert_close,
    both_ways,
    instruction_sets,
    kernel_calls,
    lowered_on,
    normal,
)

pytestmark = pytest.mark.skipif("avx2" not in instruction_sets(), reason="needs the AVX2 kernels")


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(regions, "MIN_SIZE", 64)


@pytest.fixture
def any_chain(monkeypatch):
    monkeypatch.setattr(planner, "_worthwhile", lambda placed, *_: placed)


def planned(fn):
    return lambda *args: regions.as_region(lambda: fn(*args))


def on_each_isa(fn, *args):
    for isa in instruction_sets()[1:]:
        lowered = lowered_on(isa, planned(fn), *args)
        assert "loop" in kernel_calls(lowered)
        yield lowered.compile()(*args)


def operations(xp, x, y):
    """Each is rounded once, so the kernel must give NumPy's very numbers."""
    return [
        *(x + y, x - y, x * y, x / y, -x, abs(x), xp.sqrt(x), xp.square(x)),
        *(xp.maximum(x, y), xp.minimum(x, y), xp.where(x > 1, x, y), (x < y).astype("float32")),
        *(x == y, x != y, x < y, x <= y, x > y, x >= y, (x > 0) & (y > 0), (x > 0) | ~(y > 0)),
        xp.broadcast_to(xp.where(x > 3, y, x).max(1, keepdims=True), x.shape) + 0 * xp.ones_like(x),
    ]


def test_each_operation_on_special_values(any_chain):
    special = np.float32([0, -0.0, 1, -1, 0.3, 2.5, -7, 1e30, -1e30, np.inf, -np.inf, np.nan, 3])
    x, y = np.meshgrid(special, special)
    with np.errstate(all="ignore"):
        wanted = operations(np, x, y)
    for results in on_each_isa(functools.partial(operations, jnp), x, y):
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_array_equal(got, want)
        zeros = np.signbit(np.asarray(results[8:10])[:, :2, :2])
        assert zeros.sum((1, 2)).tolist() == [1, 3]  # 0 is above -0, as in XLA.


def test_functions_are_within_a_few_last_places(any_chain):
    sizes = np.append(np.geomspace(1e-12, 87, 1997), [0, 1e4, np.inf, np.nan, 88.7])
    x = np.float32([sizes, -sizes]).reshape(-1, 13)
    exact = x.astype(np.float64)

    def functions(x):
        return jnp.exp(x), jnp.tanh(x), lax.logistic(x), lax.rsqrt(x), x**3, x**-2

    with np.errstate(all="ignore"):
        wanted = np.exp(exact), np.tanh(exact), 1 / (1 + np.exp(-exact)), 1 / np.sqrt(exact)
        wanted = [want.astype(np.float32) for want in (*wanted, exact**3, exact**-2.0)]
    for results in on_each_isa(functions, x):
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=3e-7, atol=2e-38)
        assert (abs(np.asarray(results[1])[abs(x) > 10]) == 1).all()


@pytest.mark.parametrize("shape", [(9, 8), (1031, 13), (300, 197), (70, 1001), (40_000, 16)])
def test_sums_match_float64(monkeypatch, shape):
    monkeypatch.setattr(regions, "MIN_SIZE", shape[0] * shape[1])

    def sums(x, row, column):
        y = (x + row[:, None]) * column
        return y.sum(0), y.sum(1), y.max(1), y - y.sum(0) / len(x), y * y.sum(1, keepdims=True)

    args = normal(*shape), normal(shape[0], seed=1), normal(shape[1], seed=2)
    wanted = sums(*(np.asarray(array, np.float64) for array in args))
    for results in on_each_isa(sums, *args):
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=2e-6 * abs(want).max())


def random_program(seed):
    """Its values have one rank, and equal sides, so that an axis that is mistaken still fits."""
    draw = random.Random(seed)
    shape = draw.choice([(8, 8, 8), (8, 1, 8, 8), (9, 9), (3, 8, 2, 8)])

    def some_axes():
        cut = draw.randrange(len(shape))
        anywhere = [axis for axis in range(len(shape)) if draw.random() < 0.5]
        return tuple(draw.choice([range(cut), range(cut, len(shape)), [-1], anywhere]))

    def like(x, y):
        return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, y.shape))

    def moved(x):
        return x.swapaxes(0, -1) if shape[0] == shape[-1] else x

    def step():
        axes = some_axes()
        choices = [
            *(jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, like) * 2,
            lambda x, y: x / (1 + y * y),
            lambda x, y: jnp.where(x > y + 0.1, x, 0.5 * y),
            lambda x, _: jnp.tanh(x),
            lambda x, _: jax.nn.relu(x - 0.1),
            lambda x, _: jnp.sin(x),  # No loop has it.
            lambda x, _: moved(x),
            lambda x, _: moved(x).reshape(x.shape),
            lambda x, y: x + lax.stop_gradient(y.max(axes, keepdims=True)),
            lambda x, y: x - jnp.expand_dims(y.mean(axes), axes),
            *[lambda x, _: x.mean(axes, keepdims=True)] * 3,
        ]
        return draw.choice(choices), draw.random(), draw.random()

    steps = [step() for _ in range(draw.randint(4, 16))]
    inputs = [normal(*shape, seed=i) for i in range(2)]
    inputs += [np.asarray(normal(*shape, seed=i)).max(some_axes(), keepdims=True) for i in (2, 3)]

    def program(*values):
        values = list(values[::-1])
        for fn, *picks in steps:
            values.append(fn(*(values[int(pick**0.5 * len(values))] for pick in picks)))
        return values[-3:]

    return program, inputs


def check(seed):
    program, inputs = random_program(seed)
    types = jax.eval_shape(program, *inputs)
    cotangents = [normal(*like.shape, seed=9) for like in types]
    got, want = (jax.jit(both_ways(fn))(cotangents, *inputs) for fn in (planned(program), program))
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(a, b, 0, 1e-4 * max(abs(np.asarray(b)).max(), 1), f"seed {seed}")


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_gives_what_xla_gives(request, seed):
    if seed % 2:
        request.getfixturevalue("any_chain")
    check(seed)


def test_xla_keeps_a_chain_with_no_sum_or_with_an_unknown_step():
    def calls(fn, dtype=jnp.float32):
        return kernel_calls(lowered_on("auto", planned(fn), normal(16, 16, dtype=dtype)))

    assert calls(nn.softmax) == ["loop"]
    assert calls(lambda x: nn.relu(nn.standardize(x, 0))) == ["loop"] * 2
    assert calls(nn.gelu) == calls(lambda x: nn.softmax(jnp.sin(x))) == []
    assert calls(nn.softmax, jnp.bfloat16) == []


@pytest.mark.parametrize(
    "term",
    [
        lambda x: jnp.where(x > 0, x, -jnp.inf) * (x > 0),
        lambda x: jnp.exp(x + 100) * jnp.exp(-x - 110),
        lambda x: jnp.exp(x + 100) / jnp.exp(x + 101),
    ],
)
def test_no_nan_arises_where_xla_avoids_one(term):
    def fn(x):
        return term(x).sum(1)

    x = normal(16, 16)
    # Only older versions of XLA merge the exponentials.
    np.testing.assert_allclose(jax.jit(planned(fn))(x), jax.jit(fn)(x), 1e-5, equal_nan=True)


def test_a_transformers_branch_takes_few_passes():
    model = nn.Sequential([nn.LayerNorm(), nn.Dense(32), nn.gelu, nn.Dense(16)])
    x = normal(8, 4, 16)
    shapes = jax.eval_shape(model.init, KEY, x)
    params = jax.tree.map(lambda like: normal(*like.shape) / 4, shapes)

    def gated(params, x):
        branch = functools.partial(model.apply, params)
        return jaxreg.residual(KEY, branch, x, rate=0.25, mode="subset", deterministic=False)

    ours, plain = (lowered_on(path, both_ways(gated), x, params, x) for path in ("auto", "off"))
    assert "reduce_precision" in plain.as_text() and "reduce_precision" not in ours.as_text()
    compiled = ours.compile()
    assert 0 < compiled.as_text().count('"jaxreg_loop"') <= 4
    assert "take_rows" in kernel_calls(ours)
    assert_close(compiled(x, params, x), plain.compile()(x, params, x))
