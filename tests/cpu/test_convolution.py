import functools
import itertools
import re
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax

import jaxreg
from jaxreg._cpu import call_rewritten
from jaxreg._cpu.centring import Reading
from jaxreg.analysis import skip_report
from tests.helpers import (
    assert_close,
    both_ways,
    instruction_sets,
    kernel_calls,
    lowered_on,
    needs_kernels,
    normal,
)

pytestmark = needs_kernels
SIDES = st.sampled_from([3, 4, 5, 7, 8, 13])
CHANNELS = st.sampled_from([1, 3, 8, 9, 16, 17, 37])
PADDING = st.tuples(st.integers(0, 2), st.integers(0, 2))
W = normal(3, 3, 8, 8)


def in_branch(x, w, strides=(1, 1), padding="SAME", layout=("NHWC", "HWIO", "NHWC"), **options):
    options = {"dimension_numbers": layout, "precision": "default", **options}
    return call_rewritten(lambda: lax.conv_general_dilated(x, w, strides, padding, **options))


def tiled(x, w, *args, **options):
    """As if a norm were its only reader."""
    with mock.patch.object(Reading, "is_centred", lambda *_: True):
        return in_branch(x, w, *args, **options)


def reference(dy, x, w, strides, padding):
    """The output and both gradients in float64, one tap at a time."""
    dy, x, w = (np.asarray(array, np.float64) for array in (dy, x, w))
    padded = np.pad(x, ((0, 0), *padding, (0, 0)))
    y, dx, dw = map(np.zeros_like, (dy, padded, w))
    for tap in itertools.product(*map(range, w.shape[:2])):
        seen = (
            slice(None),
            *(
                slice(start, start + (count - 1) * step + 1, step)
                for start, count, step in zip(tap, dy.shape[1:3], strides, strict=True)
            ),
        )
        y += padded[seen] @ w[tap]
        dx[seen] += dy @ w[tap].T
        dw[tap] = np.tensordot(padded[seen], dy, ((0, 1, 2), (0, 1, 2)))
    return y, dx[:, padding[0][0] :, padding[1][0] :][:, : x.shape[1], : x.shape[2]], dw


def uses_winograd(lowered):
    return re.findall(r"winograd = (\w+)", lowered.as_text())


@pytest.mark.parametrize(
    ("method", "window", "strides"),
    [(tiled, 3, (1, 1)), (in_branch, 3, (1, 1)), (in_branch, 3, (2, 2)), (in_branch, 1, (1, 2))],
)
@settings(max_examples=8)
@given(
    shape=st.tuples(st.sampled_from([1, 2, 5]), SIDES, SIDES, CHANNELS),
    outputs=CHANNELS,
    padding=st.tuples(PADDING, PADDING),
)
@example(shape=(11, 15, 14, 19), outputs=23, padding=((1, 1), (1, 1)))  # many tasks
@example(shape=(5, 13, 13, 131), outputs=41, padding=((1, 1), (0, 1)))  # slices of channels
@example(shape=(1, 1, 1, 1), outputs=1, padding=((1, 1), (1, 1)))
def test_matches_float64(method, window, strides, shape, outputs, padding):
    convolve = functools.partial(method, strides=strides, padding=padding)
    x, w = normal(*shape), normal(window, window, shape[-1], outputs)
    args = normal(*jax.eval_shape(convolve, x, w).shape, seed=1), x, w
    wanted = reference(*args, strides, padding)
    for isa in instruction_sets():
        lowered = lowered_on(isa, both_ways(convolve), *args)
        assert len(kernel_calls(lowered)) == 3
        for got, want in zip(lowered.compile()(*args), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * max(abs(want).max(), 1))


@pytest.mark.parametrize("strides", [(1, 1), (2, 1)])
@pytest.mark.parametrize(
    "options",
    [
        {"layout": ("NCHW", "OIHW", "NCHW")},
        {"layout": ("NWHC", "WHOI", "HWCN")},
        {"padding": ((-1, 3), (0, -2))},
        {"rhs_dilation": (2, 1)},
        {"lhs_dilation": (2, 2), "padding": ((2, 1), (1, 2))},
    ],
    ids=str,
)
def test_other_forms_match_xla(options, strides):
    convolve = functools.partial(in_branch, strides=strides, **options)
    order = options.get("layout", ("", "HWIO"))[1]
    x, w = normal(3, 9, 9, 9), normal(*({"I": 9, "O": 10}.get(axis, 3) for axis in order)) / 9
    args = normal(*jax.eval_shape(convolve, x, w).shape), x, w
    got, want = (
        lowered_on(p, both_ways(convolve), *args).compile()(*args) for p in ("auto", "off")
    )
    assert_close(got, want, 1e-4)


def test_bfloat16_rounds_once():
    args = [normal(*s, dtype=jnp.bfloat16) for s in ((2, 6, 6, 9), (2, 6, 6, 8), (3, 3, 8, 9))]
    lowered = lowered_on("auto", both_ways(in_branch), *args)
    assert len(kernel_calls(lowered)) == 3
    wanted = reference(*args, (1, 1), ((1, 1), (1, 1)))
    for got, want in zip(lowered.compile()(*args), wanted, strict=True):
        assert got.dtype == jnp.bfloat16
        np.testing.assert_allclose(np.asarray(got, float), want, rtol=2**-8, atol=1e-3)


def batch_norm(y, **options):
    stats = jaxreg.init_batch_stats(8)
    return jaxreg.batch_norm(y, stats, **({"use_running_average": False} | options))[0]


def in_flax(kind, **options):
    def apply(y, **arguments):
        layer = getattr(nn, kind)(use_scale=False, use_bias=False, **options)
        stats = {"batch_stats": {"mean": jnp.zeros(8), "var": jnp.ones(8)}}
        return layer.apply(stats, y, mutable=True, **arguments)[0]

    return apply


def centred(y, change=lambda mean: mean, axes=(0, 1, 2)):
    return y - change(y.mean(axes, keepdims=True))


@jax.custom_jvp
def centred_forward_only(y):
    return centred(y)


centred_forward_only.defjvps(lambda tangent, *_: tangent)
flax_norm = in_flax("BatchNorm", use_running_average=False)
group_norm = functools.partial(jaxreg.group_norm, num_groups=2)
ROWS = np.arange(8.0).reshape(8, 1, 1)
NCHW = {"layout": ("NCHW", "HWIO", "NCHW")}
# What reads the convolution, the convolution's own options, and whether Winograd may run.
READERS = {
    "batch norm": (lambda y: jax.nn.relu(batch_norm(y)), {}, True),
    "group norm": (group_norm, {}, True),
    "channels first": (lambda y: group_norm(y, feature_axis=1), NCHW, True),
    "no norm": (jax.nn.relu, {}, False),
    "a second reader": (lambda y: batch_norm(y) + y, {}, False),
    "only as an addend": (lambda y: batch_norm(jnp.ones_like(y)) + y, {}, False),
    "a mask": (lambda y: batch_norm(y, mask=np.arange(8).reshape(8, 1, 1) < 6), {}, False),
    "running statistics": (lambda y: batch_norm(y, use_running_average=True), {}, False),
    "each row apart": (lambda y: group_norm(y, axis=(2, 3)), {}, False),
    "each column apart": (batch_norm, NCHW, False),
    "layer norm": (jaxreg.layer_norm, {}, False),
    "no centring": (lambda y: jaxreg.rms_norm(y, axis=(1, 2, 3)), {}, False),
    "a cropped input": (batch_norm, {"padding": ((1, -1), (1, 1))}, False),
    "a request for precision": (batch_norm, {"precision": "highest"}, False),
    "Flax's batch norm": (lambda y: jax.nn.relu(flax_norm(y)), {}, True),
    "Flax's group norm": (in_flax("GroupNorm", num_groups=2), {}, True),
    "Flax's instance norm": (in_flax("InstanceNorm", use_fast_variance=False), {}, True),
    "by hand": (lambda y: centred(y) / y.std((0, 1, 2)), {}, True),
    "by hand, channels first": (jax.jit(lambda y: centred(y, axes=(0, 2, 3))), NCHW, True),
    "after a bias": (lambda y: flax_norm(y + jnp.arange(8.0)), {}, True),
    "after a bias for each row": (lambda y: flax_norm(y + ROWS), {}, False),
    "Flax's, and a second reader": (lambda y: flax_norm(y) + y, {}, False),
    "Flax's, and its square": (lambda y: centred(y) + y * y, {}, False),
    "Flax's with a mask": (lambda y: flax_norm(y, mask=ROWS < 6), {}, False),
    "Flax's running statistics": (in_flax("BatchNorm", use_running_average=True), {}, False),
    "Flax's layer norm": (in_flax("LayerNorm"), {}, False),
    "Flax's, each column apart": (flax_norm, NCHW, False),
    "statistics alone": (lambda y: y.mean((1, 2)) + (y * y).mean((1, 2)), {}, False),
    "a mean with no gradient": (lambda y: centred(y, jax.lax.stop_gradient), {}, False),
    "a mean that is added back": (lambda y: centred(y) + y.mean((0, 1, 2)), {}, False),
    "a mean that is scaled back": (
        lambda y: centred(y) - -np.ones(8) * y.mean((0, 1, 2)),
        {},
        False,
    ),
    "a custom gradient": (centred_forward_only, {}, False),
    "a tiny part of the mean": (lambda y: centred(y, lambda mean: mean / 1e30), {}, False),
    "another example's mean": (lambda y: centred(y, jnp.flip, (1, 2, 3)), {}, False),
    "another channel's mean": (
        lambda y: y - y.mean((1, 2)).reshape(8, 2).T[:, None, None],
        {},
        False,
    ),
    "the mean along a side": (lambda y: y - y.mean((0, 1, 2))[:, None], {}, False),
    "the mean of something else": (lambda y: y - jnp.cos(W).mean((0, 1, 2)), {}, False),
}


@pytest.mark.parametrize("name", READERS)
def test_winograd_runs_only_before_a_norm_of_all_positions(name):
    reader, options, expected = READERS[name]

    def loss(x, w):
        return jnp.sin(call_rewritten(lambda: reader(in_branch(x, w, **options)))).sum()

    lowered = lowered_on("auto", jax.value_and_grad(loss, (0, 1)), normal(2, 8, 8, 8), W)
    assert uses_winograd(lowered) == [str(expected).lower()] * 3


@pytest.mark.parametrize("later", [1e9, np.nan])
def test_a_causal_convolution_never_sees_later_rows(later):
    causal = jax.jit(lambda x: in_branch(x, W, padding=((2, 0), (1, 1))))
    x = normal(2, 8, 8, 8)
    np.testing.assert_array_equal(causal(x.at[:, 5:].set(later))[:, :5], causal(x)[:, :5])


def test_a_relu_reads_exact_zeros():
    x = jnp.zeros((2, 8, 8, 8)).at[:, 2, 2].set(normal(2, 8))
    gradient = jax.jit(jax.grad(lambda b: jax.nn.relu(in_branch(x, W) + b).sum()))
    y = reference(x, x, W, (1, 1), ((1, 1), (1, 1)))[0]
    assert gradient(0.0) == (y > 0).sum()


@pytest.mark.parametrize("strides", [(1, 1), (2, 2)])
def test_skip_report_counts_the_kernels(strides):
    x, w = normal(2, 8, 8, 16), normal(3, 3, 16, 24)
    dy = normal(2, 8 // strides[0], 8 // strides[1], 24)
    report = skip_report(both_ways(functools.partial(in_branch, strides=strides)), dy, x, w)
    assert report.total_flops == 3 * 2 * dy.size * 9 * 16
