import functools
import math
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg._cpu import call_rewritten, matmul
from jaxreg._jax import regions
from jaxreg.analysis import skip_report
from tests.helpers import (
    assert_close,
    both_ways,
    instruction_sets,
    kernel_calls,
    lowered_on,
    normal,
)

pytestmark = pytest.mark.skipif("avx2" not in instruction_sets(), reason="needs the AVX2 kernels")


def in_branch(x, w, formula="btk,kn->btn", **options):
    return call_rewritten(lambda: jnp.einsum(formula, x, w, **options))


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(matmul, "_MIN_SIDE", 1)
    monkeypatch.setattr(matmul, "_MIN_PRODUCTS", 1)


@pytest.mark.parametrize("stored", ["kn", "nk"])
@pytest.mark.parametrize(
    "sizes", [(2, 3, 7, 9), (3, 5, 16, 801), (5, 131, 259, 41), (2, 33, 901, 64)]
)
def test_matches_float64(any_size, sizes, stored):
    b, t, k, n = sizes
    args = normal(b, t, n, seed=1), normal(b, t, k), normal(*((k, n) if stored == "kn" else (n, k)))
    product = both_ways(lambda x, w: in_branch(x, w, f"btk,{stored}->btn"))
    dy, x, w = (np.asarray(array, np.float64) for array in args)
    wanted = (
        np.einsum(f"btk,{stored}->btn", x, w),
        np.einsum(f"btn,{stored}->btk", dy, w),
        np.einsum(f"btk,btn->{stored}", x, dy),
    )
    for isa in instruction_sets()[1:]:
        lowered = lowered_on(isa, product, *args)
        assert kernel_calls(lowered) == ["dense"] * 3
        for got, want in zip(lowered.compile()(*args), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=2e-6 * max(abs(want).max(), 1))


@pytest.mark.parametrize("formula", ["bhqd,bhkd->bhqk", "bqhd,bkhd->bhqk", "qbdh,hdbk->kbq"])
def test_batches_and_any_order_of_axes(any_size, formula):
    sizes = {"b": 2, "h": 3, "q": 17, "k": 21, "d": 19}
    x, w, dy = (normal(*map(sizes.get, axes)) for axes in re.split(",|->", formula))
    product = both_ways(functools.partial(in_branch, formula=formula))
    lowered = lowered_on("auto", product, dy, x, w)
    assert kernel_calls(lowered) == ["dense"] * 3
    want = both_ways(functools.partial(jnp.einsum, formula))(dy, x, w)
    assert_close(lowered.compile()(dy, x, w), want)
    assert skip_report(product, dy, x, w).total_flops == 3 * 2 * math.prod(sizes.values())


@pytest.mark.parametrize("seed", range(6))
def test_transposes_before_and_after_it(any_size, monkeypatch, seed):
    monkeypatch.setattr(regions, "MIN_SIZE", 1)
    draw = random.Random(seed)
    sizes = {"b": 2, "h": 3, "q": 17, "r": draw.choice([1, 2]), "k": 21, "d": 19, "e": 2}
    logical = "bhqrde", "bhkde", "bhqrk"
    # Runs of axes stay together or not, so some layouts need a copy and some do not.
    runs = [re.findall(draw.choice(["qr|de|.", "qr|de|.", "."]), axes) for axes in logical]
    stored = ["".join(draw.sample(own, len(own))) for own in runs]

    def product(x, w):
        x, w = (jnp.einsum(f"{stored[i]}->{logical[i]}", a) for i, a in enumerate((x, w)))
        y = jax.lax.dot_general(x, w, (((4, 5), (3, 4)), ((0, 1), (0, 1))))
        return y.transpose([logical[2].index(axis) for axis in stored[2]])

    x, w, dy = (normal(*map(sizes.get, axes)) for axes in stored)
    ours = both_ways(lambda *xs: regions.as_region(lambda: call_rewritten(lambda: product(*xs))))
    lowered = lowered_on("auto", ours, dy, x, w)
    assert kernel_calls(lowered) == ["dense"] * 3
    assert_close(lowered.compile()(dy, x, w), jax.jit(both_ways(product))(dy, x, w), 1e-4)


def test_attention_needs_no_transpose(any_size):
    def scores(q, k):
        return regions.as_region(lambda: in_branch(q, k, "bqhd,bkhd->bhqk"))

    q = normal(2, 5, 3, 4)
    lowered = lowered_on("auto", both_ways(scores), normal(2, 3, 5, 5), q, q)
    assert " transpose(" not in lowered.compile().as_text()


def test_it_leaves_small_products_other_dtypes_and_algorithms_to_xla():
    def calls(width, dtype=jnp.float32, **options):
        x, w = (jax.ShapeDtypeStruct(s, dtype) for s in ((8, 256, width), (width, width)))
        return kernel_calls(lowered_on("avx2", lambda x, w: in_branch(x, w, **options), x, w))

    assert calls(192) == calls(192, precision="highest") == ["dense"]
    assert calls(64) == calls(192, jnp.bfloat16) == calls(192, precision="BF16_BF16_F32") == []


def test_skip_report_counts_it_and_dots_saves_it(any_size):
    def loss(w, x):
        return jnp.sin(jaxreg.gated_residual(True, lambda x: jnp.tanh(x @ w), x, rate=0.0)).sum()

    args = normal(8, 8), normal(3, 5, 8)
    with jaxreg.using_cpu_path("avx2"):
        report = skip_report(jax.grad(loss, (0, 1)), *args)
    assert kernel_calls(lowered_on("avx2", jax.grad(loss, (0, 1)), *args)) == ["dense"] * 3
    assert report.total_flops == 3 * 2 * 15 * 8 * 8
