"""A vector that each layer adds is not taken for a shortcut."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxreg.analysis import find_residuals
from tests.depth.model.common import HALF, OTHERS, W, X, f, factors, gated, on
from tests.helpers import assert_close


@pytest.mark.parametrize("depth", [2, 3])
def test_a_conditioning_vector_that_each_layer_adds_is_not_taken_for_a_shortcut(depth):
    def model(x):
        h, c = x
        for w in OTHERS[:depth]:
            h = jnp.tanh(h @ w + c)
        return h

    with pytest.raises(
        ValueError, match=r"test_conditioning.py:\d+.* residual on c, or two layers"
    ):
        gated(model, (X, -X))
    assert "In doubt" in str(find_residuals(model, (X, -X)))
    assert_close(gated(lambda x: x[0] + f(x[0] + x[1]), (X, -X), gates=[False]), X)


@pytest.mark.parametrize(
    "layer", [lambda h, c: f(jax.nn.standardize(h) + c), lambda h, c: f(h + c) * f(h, -W)]
)
def test_a_condition_that_is_added_again_before_any_work_is_in_doubt(layer):
    with pytest.raises(ValueError, match="residual on c, or two layers"):
        gated(lambda x: layer(x[0] @ W + x[1], x[1]) + x[1], (X, -X))


@pytest.mark.parametrize("depth", [8, 12])
def test_a_start_that_is_added_between_residual_layers_is_in_doubt(depth):
    def gcnii(x, g=None):
        h = start = x[0] @ W
        for i in range(depth):
            h = 0.9 * (x[1] @ (x[1] @ h)) + 0.1 * start
            h = jnp.tanh(h + on(g, i, f(h, W + i)))
        return h

    with pytest.raises(ValueError, match="residual on c, or two layers"):
        gated(gcnii, (X, -X))
    layer, gates = find_residuals(gcnii, (X, -X))[-1].source, np.arange(depth) % 2 == 0
    got = gated(gcnii, (X, -X), gates=gates, where=lambda found: found.source == layer)
    assert_close(got, gcnii((X, -X), factors(gates)))


def test_two_long_skips_from_one_stem_put_no_block_in_doubt():
    def rcan(x):
        h = start = x @ W
        for w in OTHERS:
            h = h + f(f(h, w), -w)
        return (h @ W.T + start) @ -W + start

    found = find_residuals(rcan, X)
    assert len(found) == 3 and "In doubt" not in str(found)


def test_a_condition_that_is_added_to_the_raw_input_is_in_doubt_too():
    def model(x):
        return functools.reduce(lambda h, w: f(h + x[1], w), OTHERS, x[0])

    with pytest.raises(ValueError, match="residual on c, or two layers"):
        gated(model, (X, -X))


def test_a_condition_is_in_doubt_though_the_hidden_values_are_returned():
    def model(x):
        return list(itertools.accumulate(OTHERS, lambda h, w: jnp.tanh(h @ w + x[1]), initial=x[0]))

    with pytest.raises(ValueError, match="residual on c, or two layers"):
        gated(model, (X, -X))


def test_a_position_that_each_layer_adds_is_no_shortcut():
    def model(x):
        return functools.reduce(lambda h, w: h + f(h + x[1], w) + x[1], OTHERS, x[0])

    assert [found.share for found in find_residuals(model, (X, -X))] == [1 / 3] * 3


@pytest.mark.parametrize("is_scanned", [False, True])
def test_an_input_that_is_added_before_each_branch_is_part_of_the_shortcut(is_scanned):
    def model(x, g=None):
        if is_scanned and g is None:
            return lax.scan(lambda h, w: (h + x + f(h, w), None), x, OTHERS)[0]
        return functools.reduce(lambda h, i: h + x + on(g, i, f(h, OTHERS[i])), range(3), x)

    gates = np.array([HALF, ~HALF, HALF])
    got = jax.jit(lambda x: gated(model, x, gates=gates, rate=0.5, mode="subset"))(X)
    assert_close(got, model(X, factors(gates, 0.5)))


@pytest.mark.parametrize("is_scanned", [False, True])
def test_layers_that_each_add_their_own_embedding_of_the_time_raise_no_doubt(is_scanned):
    def diffwave(x, g=None):
        def layer(carry, w, i=None):
            h, skips = carry
            y = f(h + f(x[1], w.T), w)
            return ((h + on(g, i, y @ -w)) / 2**0.5, skips + y @ w), None

        carry = f(x[0]), jnp.zeros_like(X)
        if is_scanned and g is None:
            return lax.scan(layer, carry, OTHERS)[0]
        return functools.reduce(lambda c, i: layer(c, OTHERS[i], i)[0], range(3), carry)

    gates = [True, False, True]
    assert_close(gated(diffwave, (X, -X), gates=gates), diffwave((X, -X), factors(gates)))


def twice(h, c, w):
    return f(f(h + c, w) + c, -w)


@pytest.mark.parametrize(
    "layers",
    [
        lambda h, c: h + twice(h, c, W),
        lambda h, c: lax.scan(lambda h, w: (h + twice(h, c, w), None), h, OTHERS)[0],
        lambda h, c: lax.scan(lambda h, w: (twice(h, c, w), None), h, OTHERS)[0],
        lambda h, c: (twice(h, c, W), h),
        lambda h, c: c + f(h - c),
        lambda h, c: lax.scan(lambda h, w: (f(h + c, w), None), h, OTHERS)[0] + c,
        lambda h, c: lax.scan(lambda h, w: (f(h + c, w) + c, None), h, OTHERS)[0],
        lambda h, c: (twice(h, c + f(c, OTHERS[2]), W), h),
    ],
    ids=[
        "in a block",
        "in scanned blocks",
        "scanned",
        "shared",
        "subtracted",
        "after a scan",
        "in each step",
        "from a block",
    ],
)
def test_a_condition_that_is_added_to_a_shared_value_needs_a_choice_too(layers):
    with pytest.raises(ValueError, match="conditioning vector"):
        gated(lambda x: layers(f(x[0], OTHERS[0] / 2), f(x[1], OTHERS[1] / 2)), (X, X))


@pytest.mark.parametrize("terms", [lambda h, c: h - c, lambda h, c: h + c + c * c])
def test_a_shortcut_may_have_any_further_terms(terms):
    def model(x, gate=1.0):
        h, c = x
        for w in OTHERS:
            h = terms(h, c) + gate * f(h, w)
        return h

    assert_close(gated(model, (X, -X), gates=[False] * 3), model((X, -X), 0.0))


def test_an_estimator_that_subtracts_its_input_is_no_shortcut():
    assert not find_residuals(lambda z: z - lax.stop_gradient(z) + f(z), X)


@pytest.mark.parametrize("is_scanned", [False, True])
def test_a_branch_that_adds_a_memory_keeps_its_gate_though_the_memory_reads_it(is_scanned):
    def step(carry, own):
        (h, memory), (i, w) = carry, own
        y = f(h + memory[i], w)
        return (h + y, memory.at[i].set(y.mean(0))), None

    def model(x):
        if is_scanned:
            return lax.scan(step, (x, X), (jnp.arange(3), OTHERS))[0][0]
        return functools.reduce(lambda c, own: step(c, own)[0], enumerate(OTHERS), (x, X))[0]

    assert_close(gated(model, X, gates=[False] * 3), X)


def with_skips(x, g=None, depth=3):
    skips = []
    for i, w in enumerate(OTHERS[:depth]):
        skips.append(f(x, w))
        x = x + on(g, i, skips[-1])
    return functools.reduce(jnp.add, skips)


def with_positions(x, g=None, depth=3):
    """As in the decoder of Segment Anything, whose queries start from their positions."""
    h = f(x)
    for i, w in enumerate(OTHERS[:depth]):
        h = jax.nn.standardize(h + on(g, i, f(h + x, w)))
    return h


def test_a_total_of_the_branches_is_no_residual():
    gates = [False, True, True]  # Nothing reads the last sum, so it has no gate.
    assert_close(gated(with_skips, X, gates=gates[:-1]), with_skips(X, factors(gates)))


def test_a_position_that_also_starts_the_stream_is_no_shortcut():
    gates = [False, True, True]
    assert_close(gated(with_positions, X, gates=gates), with_positions(X, factors(gates)), 1e-4)


@pytest.mark.parametrize(("model", "depth"), [(with_skips, 2), (with_positions, 1)])
def test_two_sums_that_cross_with_no_other_layer_leave_the_choice_to_the_caller(model, depth):
    with pytest.raises(ValueError, match="The residual may be either sum"):
        gated(functools.partial(model, depth=depth), X)


@pytest.mark.parametrize("encode", [lambda c: c, lambda c: c + f(c, OTHERS[0])])
def test_a_position_takes_no_gate_in_silence_if_the_attention_map_is_returned(encode):
    def model(x):
        position, memory = encode(x[0]), x[1]
        h = f(position)
        weights = jax.nn.softmax((h + position) @ W @ memory.mT)
        h = h + weights @ memory
        return h + f(h, -W), weights

    with pytest.raises(ValueError, match="The residual may be either sum"):
        gated(model, (X, -X))


def test_a_vector_that_each_layer_adds_is_in_doubt_though_the_stem_reads_it():
    def inner(h, c, w):
        return f(f(f(h, w) + c, -w) + c, w.T)

    def model(x, g=None):
        h, c = f(x[0] * x[1]), x[1]
        for i, w in enumerate(OTHERS):
            h = h + on(g, i, inner(h, c, w))
        return h

    with pytest.raises(ValueError, match="conditioning vector"):
        gated(model, (X, X))
    gates = [True, False, True]
    y = gated(model, (X, X), gates=gates, where=lambda found: "inner" not in found.source)
    assert_close(y, model((X, X), factors(gates)))


@pytest.mark.parametrize("term", [lambda a: a, jax.nn.standardize, lambda a: a * f(a, -W)])
@pytest.mark.parametrize("is_flow", [False, True])
def test_a_total_of_a_plain_networks_values_has_no_gate(is_flow, term):
    def model(x):
        h, terms = x + f(x), []
        for w in OTHERS:
            terms.append(f(h, w))
            h = h * jnp.exp(terms[-1]) if is_flow else terms[-1]
        return h, terms[0] + term(terms[1]) + W[0] + term(terms[2])

    table = find_residuals(model, X)
    assert len(table) == 1 and re.search("- 2 at .* no layer reads that total", str(table))


@pytest.mark.parametrize(
    "layer",
    [
        lambda h, w: jax.nn.glu(h @ jnp.hstack([w, -w])),
        lambda h, w: jnp.concatenate([f(h, w[:, :2]), f(h[:, ::-1], w[:, 2:])], -1),
    ],
    ids=["split", "joined"],
)
def test_a_total_has_no_gate_though_its_terms_change_size_after_their_last_matmul(layer):
    table = find_residuals(lambda x: sum(itertools.accumulate(OTHERS[:2], layer, initial=x)), X)
    assert not table and "no layer reads that total" in str(table)


def test_a_position_that_each_layer_refines_from_its_stream_raises_no_doubt():
    def model(x, g=None):
        boxes = [f(x)]
        for i, w in enumerate(OTHERS):
            x = x + on(g, i, f(x + f(lax.stop_gradient(boxes[-1]), w.T), w))
            boxes.append(f(x, -w))
        return boxes

    gates = [True, False, True]
    assert_close(gated(model, X, gates=gates), model(X, factors(gates)))


def test_a_vector_that_each_block_mixes_in_twice_is_in_doubt():
    def model(x):
        u, v = f(x), f(x, -W)
        for w in OTHERS:
            z = v + f(x, w) * (u - v)
            x = x + f(v + f(z, -w) * (u - v), w.T)
        return x

    with pytest.raises(ValueError, match="conditioning vector"):
        gated(model, X)


def test_experts_that_share_a_router_and_a_projection_are_no_total():
    def model(x):
        weight, hidden = f(x), f(x, -W)
        return x + weight * f(hidden, OTHERS[0]) + weight * f(hidden, OTHERS[1])

    assert len(find_residuals(model, X)) == 2
