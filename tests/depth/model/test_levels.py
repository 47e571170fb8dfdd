"""Of sums that enclose one another, one level is gated."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxreg.analysis import find_residuals
from tests.depth.model.common import DT, HALF, OTHERS, W, X, f, factors, gated, on
from tests.helpers import assert_close, normal


def rotated(keys):
    return keys * jnp.cos(DT) + (keys @ OTHERS[0]) * jnp.sin(DT)


def adapted(keys):
    return keys + keys @ OTHERS[0, :, :1] @ OTHERS[1, :1]


@pytest.mark.parametrize("edit", [rotated, adapted, lambda keys: rotated(adapted(keys))])
@pytest.mark.parametrize("is_scanned", [False, True])
def test_returning_the_keys_gives_no_gate_to_a_sum_inside_them(edit, is_scanned):
    def layer(h, w, g=None):
        keys = edit(h @ w)
        return h + on(g, 0, jax.nn.softmax(h @ w.T @ keys.mT) @ h @ w), keys

    def model(x, g=None):
        if is_scanned and g is None:
            return lax.scan(layer, x, OTHERS)
        caches = []
        for i, w in enumerate(OTHERS):
            x, keys = layer(x, w, None if g is None else g[i:])
            caches.append(keys)
        return x, jnp.stack(caches)

    table = find_residuals(model, X)
    assert len(table) == 3 and "computes and shares" in str(table)
    gates = np.array([HALF, ~HALF, HALF])
    got = jax.jit(lambda x: gated(model, x, gates=gates, rate=0.5, mode="subset"))(X)
    assert_close(got, model(X, factors(gates, 0.5)))


@pytest.mark.parametrize("after", [lambda a: a, jax.nn.standardize], ids=["pre-norm", "post-norm"])
def test_a_second_stream_that_starts_from_the_first_keeps_its_gates(after):
    def model(x):
        side = x @ W
        for w in OTHERS[:2]:
            side = after(side + f(side, w))
            x = x + f(f(x, w.T) * side, -w)
        return x

    assert len(find_residuals(model, X)) == 4


@pytest.mark.parametrize("is_scanned", [False, True])
def test_a_second_stream_that_the_first_adds_to_keeps_its_gates(is_scanned):
    def layer(streams, w):
        single, pair = streams
        pair = pair + single @ w
        pair = pair + f(pair, w)
        return (single + f(f(single, w.T) * pair, -w), pair), None

    def model(x):
        if is_scanned:
            return lax.scan(layer, (x, x * x), OTHERS)[0]
        return functools.reduce(lambda streams, w: layer(streams, w)[0], OTHERS, (x, x * x))

    assert len(find_residuals(model, X)) == 6


@pytest.mark.parametrize("is_scanned", [False, True])
def test_every_group_of_blocks_has_one_level(is_scanned):
    def group(x, w):
        h = x + f(x, w)
        return x + 0.2 * (h + f(h, w.T))

    def model(x):
        if is_scanned:
            return lax.scan(lambda x, w: (group(x, w), None), x, OTHERS)[0]
        return functools.reduce(group, OTHERS, x)

    assert [found.share for found in find_residuals(model, X)] == [1 / 6] * 6


@pytest.mark.parametrize(("edit", "gates"), [(adapted, 1), (lambda c: c + f(f(f(c), -W), W.T), 2)])
def test_a_sum_on_the_context_of_one_branch_has_a_gate_only_if_it_has_more_work(edit, gates):
    model = lambda x: x[0] + jax.nn.softmax(x[0] @ edit(x[1]).mT) @ x[1]  # noqa: E731
    assert len(find_residuals(model, (X, X))) == gates


@pytest.mark.parametrize("depth", [3, 4])
def test_a_second_stream_that_is_not_returned_costs_no_gate(depth):
    def model(x):
        single, pair = x
        for w in normal(depth, 4, 4):
            single = single + f(single, w) * pair
            pair = pair + single @ w.T
            pair = pair + f(f(pair, -w), w @ w)
        return single

    assert len(find_residuals(model, (X, X))) == 2 * depth - 1


def state_space(u, w):
    return jax.nn.gelu((u @ w).cumsum(1) @ w.T + W[0] * u)


@pytest.mark.parametrize(
    "branch",
    [
        lambda u: state_space(u, W),
        lambda u: state_space(f(state_space(u, W), OTHERS[1]), OTHERS[0]),
        lambda u: (y := f(state_space(u, W), OTHERS[1])) + f(y, OTHERS[0]),
    ],
    ids=["alone", "in series", "with an adapter"],
)
def test_a_state_space_block_is_gated_and_not_its_feedthrough(branch):
    assert_close(gated(lambda x: x + branch(jax.nn.standardize(x)), X, gates=[False]), X)


@pytest.mark.parametrize(("scale", "alpha"), [(W[0], 1.0), (1.0, 1.4)])
def test_a_block_on_a_scaled_stream_is_no_feedthrough(scale, alpha):
    def model(x, gate=1.0):
        h = f(x) * scale
        return x + (alpha * h + gate * f(f(h, OTHERS[0]), OTHERS[1]))

    assert_close(gated(model, X, gates=[False]), model(X, 0.0))


def test_a_stack_of_blocks_with_scaled_shortcuts_keeps_its_gates_inside_a_long_skip():
    def model(x):
        h = f(x)
        for w in OTHERS:
            h = W[0] * h + f(h, w)
        return x + h

    assert len(find_residuals(model, X)) == 3


def adapted_input(h, c, w):
    u = jnp.tanh(h)
    u = u + u @ w[:, :1] @ w[:1]
    return h + f(keys := f(u, w), w.T), keys


def adapted_result(h, c, w):
    y = f(f(h, w), w.T)
    return h + (y := y + y @ w[:, :1] @ w[:1]), y


def with_a_head_on_its_result(h, c, w):
    h, y = adapted_result(h, c, w)
    return h, y @ W


def before_its_adapter(h, c, w):
    y = f(f(h, w), w.T)
    return h + (y + y @ w[:, :1] @ w[:1]), y


def conditioned(h, c, w):
    scores = jax.nn.softmax(f(h + c, w) @ c.mT)
    return h + scores @ f(c, w.T), scores


@pytest.mark.parametrize("is_scanned", [False, True])
@pytest.mark.parametrize(
    "block",
    [adapted_input, adapted_result, with_a_head_on_its_result, before_its_adapter, conditioned],
)
def test_a_block_keeps_its_gate_if_a_value_from_inside_it_is_returned(block, is_scanned):
    def model(x):
        h, c = x
        if is_scanned:
            return lax.scan(lambda h, w: block(h, c, w), h, OTHERS)
        returned = []
        for w in OTHERS:
            h, own = block(h, c, w)
            returned.append(own)
        return h, sum(returned)

    assert_close(gated(model, (X, -X), gates=[False] * 3)[0], X)


def test_a_bias_is_no_shortcut_though_the_branches_and_their_scores_are_returned():
    def model(x):
        (h, bias), returned = x, []
        for w in OTHERS:
            scores = f(h, w) @ h.mT + bias
            y = jax.nn.softmax(scores) @ h
            h = h + y + f(h, w.T)
            returned += scores, y
        return h, returned

    assert_close(gated(model, (X, -X), gates=[False] * 6)[0], X)


def test_a_rotation_in_a_joint_attention_is_no_layer():
    def model(x):
        a, b = x
        for w in OTHERS:
            q, k, v = (jnp.hstack([a @ own, b @ own.T]) for own in (w, w**2, w**3))
            mixed = jax.nn.softmax(rotated(q) @ rotated(k).mT) @ v
            a, b = a + mixed[:, :4] @ w**4, b + mixed[:, 4:] @ w**5
        return a, b

    assert_close(gated(model, (X, -X), gates=[False] * 6), (X, -X))


def test_a_bias_that_an_encoder_and_its_decoder_share_is_no_shortcut():
    def model(x):
        h, memory, bias = x
        attend = lambda q, k, w: jax.nn.softmax(f(q, w) @ k.mT + bias) @ k  # noqa: E731
        for w in OTHERS:
            memory = memory + attend(memory, memory, w)
        for w in OTHERS:
            h = h + attend(h, memory, w.T)
        return h

    assert len(find_residuals(model, (X, X, X))) == 6


def test_keys_that_a_later_scan_carries_are_no_stream():
    @jax.checkpoint  # So the scan does not see that the keys pass through it unchanged.
    def borrow(carry, w):
        h, keys = carry
        return (h + jax.nn.softmax(h @ w @ keys.mT) @ h, keys), None

    def model(x):
        keys = rotated(x @ W)
        h = x + jax.nn.softmax(x @ W.T @ keys.mT) @ x @ W**2
        return lax.scan(borrow, (h, keys), OTHERS)[0][0]

    table = find_residuals(model, X)
    assert len(table) == 4 and "computes and shares" in str(table)


@pytest.mark.parametrize("around", ["image", "image and features", "each group"])
def test_a_long_skip_has_no_gate_though_its_trunk_adds_the_stream_of_a_condition(around):
    def model(x):
        weights = iter(normal(20, 4, 4))
        layer = lambda h: f(h, next(weights))  # noqa: E731
        block = lambda h: h + layer(layer(h))  # noqa: E731
        h, condition = x[0], block(layer(x[1]))
        for _ in range(2 if around == "each group" else 1):
            features = layer(h)
            trunk = block(block(block(features + condition)))
            h = h + layer(jnp.maximum(trunk, features) if around == "image and features" else trunk)
        return h

    table = find_residuals(model, (X, X))
    assert all("lambda" in found.source for found in table) and "a long skip" in str(table)
    assert len(table) == (7 if around == "each group" else 4)


def test_a_long_skip_has_no_gate_around_a_scan_from_learned_queries():
    def model(x):
        step = lambda h, w: (h + f(h * x, w), None)  # noqa: E731
        return x + f(lax.scan(step, jnp.ones_like(x), OTHERS)[0])

    table = find_residuals(model, X)
    assert len(table) == 3 and "a long skip" in str(table)


def test_a_value_less_itself_is_no_shortcut():
    def model(x, g=None):
        values = f(x)
        return x + on(g, 0, (f(f(f(values, -W))) + 0.4 * (values - values)))

    assert_close(gated(model, X, gates=[False]), X)


def test_a_step_towards_a_branch_is_gated_and_not_the_difference_inside_it():
    model = lambda x, g=None: x - on(g, 0, 0.1 * (x - f(x)))  # noqa: E731
    assert_close(gated(model, X, gates=HALF[None], mode="row"), model(X, factors(HALF[None])))


@pytest.mark.parametrize("stem", [1, 4])
def test_blocks_keep_their_gates_from_a_long_skip_though_each_returns_a_penalty(stem):
    def model(x):
        h, penalty = x, 0.0
        for i in range(stem):
            h = f(h, W + i)
        for w in OTHERS:
            h = h + (y := f(f(h, w), -w))
            penalty += (y * y).mean()
        return x + h @ W.T, penalty

    table = find_residuals(model, X)
    assert len(table) == 3 and "a long skip" in str(table)
