"""What the table lists, and forms of JAX that must not hide a residual."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas, sparse
from jax.experimental.ode import odeint
from jax.experimental.xla_metadata import set_xla_metadata

import jaxreg
from jaxreg.analysis import find_residuals
from tests.depth.model.common import DT, HALF, OTHERS, W, X, f, factors, gated, on
from tests.helpers import KEY, assert_close, normal


def test_a_lone_gate_gets_the_rate():
    run = functools.partial(gated, lambda x: x + f(x), rate=0.9, schedule="timm", mode="subset")
    assert run(normal(10, 4), return_gates=True)[1].sum() == 1


def test_a_learned_factor_of_one_is_gated_with_and_without_grad():
    def loss(alpha):
        return gated(lambda x: alpha * x + f(x), X, gates=[False]).sum()

    assert_close(jax.value_and_grad(loss)(jnp.ones(())), (X.sum(), X.sum()))
    assert_close(loss(jnp.ones(())), X.sum())


def test_a_result_that_passes_through_a_ref_is_listed():
    def model(x):
        scratch = jax.new_ref(jnp.zeros_like(x))
        scratch[...] = f(x)
        return x + scratch[...]

    assert "passes through a Ref" in str(find_residuals(model, X))


def test_a_kernel_is_work_and_is_said_to_be_uncounted():
    def kernel(x, out):
        out[...] = x[...] @ x[...]

    def model(x):
        x = x + pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(
            x
        )
        return x + f(x)

    table = find_residuals(model, W)
    assert len(table) == 2 and "That of pallas_call cannot" in str(table)


@contextlib.contextmanager
def flag(name):
    if name not in jax.config.values:
        pytest.skip(f"This JAX has no {name}.")
    before = jax.config.values[name]
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, before)


@pytest.mark.parametrize("name", ["jax_remat3", "jax_scan3", "jax_custom_jvp3"])
def test_experimental_forms_of_jax_hide_nothing(name):
    def block(x, w, g):
        return checkpoint_name(x, "stream") + on(g, 0, jax.nn.relu(x @ w))

    def model(x, g=None):
        x = jax.checkpoint(block)(block(x, W, g), -W, g and g[1:])
        step = lambda x, own: (jax.checkpoint(block)(x, *own), None)  # noqa: E731
        return lax.scan(step, x, (OTHERS, g and [jnp.stack(g[2:])]))[0]

    gates = np.stack([np.roll(HALF, i) for i in range(5)])
    want = jax.jit(jax.value_and_grad(lambda x: model(x, list(factors(gates, 0.5))).sum()))(X)
    with flag(name):
        run = functools.partial(gated, model, gates=gates, rate=0.5, mode="subset")
        assert_close(jax.jit(jax.value_and_grad(lambda x: run(x).sum()))(X), want, 1e-4)


@pytest.mark.parametrize("mode", ["subset", "fixed-depth"])
def test_xla_metadata_stays_on_a_sum_and_on_a_scan(mode):
    def step(x, w):
        y = f(x, w)
        with set_xla_metadata(on="sum"):
            return x + y, None

    def model(x):
        with set_xla_metadata(around="scan"):
            return lax.scan(step, x, OTHERS)[0]

    text = jax.jit(lambda x: gated(model, x, mode=mode, rate=0.5)).lower(X).as_text()
    assert re.search(r'stablehlo.add[^\n]*on = "sum"', text)
    assert re.search(r'stablehlo.while[^\n]*around = "scan"', text)


def test_an_entry_names_its_weights_where_the_model_has_no_scopes():
    params = {"layers": [{"up": w, "down": w.T} for w in OTHERS]}

    def model(x):
        for layer in params["layers"]:
            x = x + f(x, layer["up"]) @ layer["down"]
        return x

    paths = [f"layers/{i}" for i in range(3)]
    assert [found.path for found in find_residuals(model, X)] == paths
    mapped = find_residuals(lambda x, _: jax.vmap(model)(x), X, params)
    assert [found.path for found in mapped] == paths
    where = lambda found: found.path == "layers/2"  # noqa: E731

    def loss(own):
        nonlocal params
        params = own
        options = {"where": where, "rate": 1.0, "mode": "batch", "deterministic": False}
        return jaxreg.gate_residuals(KEY, model, X, **options).sum()

    moved = [bool(layer["up"].any()) for layer in jax.grad(loss)(params)["layers"]]
    assert moved == [True, True, False]


def test_the_layers_on_an_input_that_is_not_in_x_are_listed():
    table = find_residuals(lambda x, text: (x + f(x), text + f(text)), X, jnp.asarray(X))
    assert len(table) == 1 and "an input that is not in x" in str(table)


@jax.custom_jvp
def fused(h, y):
    return jnp.tanh(h + y)


fused.defjvps(lambda t, *_: t, lambda t, *_: t)


def added_by_kernel(h, y):
    return jax.pure_callback(np.add, jax.typeof(h), h, y)


with_rule = jax.custom_jvp(added_by_kernel)
with_rule.defjvps(lambda t, *_: t, lambda t, *_: t)


softmax_with_rule = jax.custom_jvp(lambda scores: jax.nn.softmax(scores))
softmax_with_rule.defjvp(functools.partial(jax.jvp, jax.nn.softmax))


def handing_on(add):
    """The last branch is left out, so that only the sum inside the scan can be listed."""

    def step(carry, w):
        h = add(*carry)
        return (h, f(h, w), w[0]), None

    return lambda x: lax.scan(step, (x, jnp.zeros_like(x), W[0]), OTHERS)[0][0]


def handing_on_in_while_loop(x):
    step = lambda carry: (h := carry[0] + carry[1], f(h), carry[2] + 1)  # noqa: E731
    return lax.while_loop(lambda carry: carry[2] < 3, step, (x, jnp.zeros_like(x), 0))[0]


def handing_on_an_fft(x):
    step = lambda carry, _: ((h := carry[0] + carry[1], jnp.fft.fft2(h).real), None)  # noqa: E731
    return lax.scan(step, (x, jnp.zeros_like(x)), length=3)[0][0]


def in_a_buffer(x):
    buffer = jnp.zeros((3, *x.shape)).at[0].set(x)
    return buffer.at[1].set(f(buffer.sum(0))).sum(0)


def in_a_stacked_carry(x, add=lambda both: both.sum(0)):
    step = lambda both, w: (jnp.stack([h := add(both), f(h, w)]), None)  # noqa: E731
    return lax.scan(step, jnp.stack([x, jnp.zeros_like(x)]), OTHERS)[0][0]


def in_a_window(x):
    window = (2, *[1] * x.ndim)
    return lax.reduce_window(jnp.stack([x, f(x)]), 0.0, lax.add, window, window, "VALID")[0]


def over_a_named_axis(x):
    return jax.vmap(lambda term: lax.psum(term, "terms"), axis_name="terms")(jnp.stack([x, f(x)]))[
        0
    ]


def by_segments(x):
    return jax.ops.segment_sum(jnp.concatenate([x, f(x)]), np.arange(8) % 4, 4)


DISGUISED = [
    (lambda x: (jnp.stack([x, y := f(x)]).sum(0), y), "stacked and then summed"),
    (lambda x: jnp.stack([x, f(x)]).cumsum(0)[-1], "stacked and then summed"),
    (lambda x: jnp.diff(jnp.stack([f(x), x]), axis=0)[0], "stacked and then summed"),
    (in_a_window, "stacked and then summed"),
    (over_a_named_axis, "stacked and then summed"),
    (in_a_buffer, "stacked and then summed"),
    (in_a_stacked_carry, "stacked and then summed"),
    (lambda x: in_a_stacked_carry(x, lambda both: both[0] + both[1]), "stacked and then summed"),
    (lambda x: jnp.vstack([x[None], f(x, OTHERS[:, None])]).sum(0), "stacked and then summed"),
    (lambda x: 1.4 * (q := jnp.asarray(X)) + f(q * x), "does not depend on x"),
    (lambda x: f(q := jnp.asarray(X), OTHERS[0]) + f(q * x), "does not depend on x"),
    (lambda x: x * ((1 + f(x)) / 2), "written as h * (1 + f(h))"),
    (by_segments, "stacked and then summed"),
    (lambda x: ((y := f(x)) - x, y), "subtracted from the branch"),
    (lambda x: ((y := f(x)).at[:, :2].add(x[:, :2]), y), "neither side"),
    (lambda x: with_rule(x, f(x)), "a kernel takes both"),
    (handing_on(lambda h, y, _: with_rule(h, y)), "a kernel takes both"),
    (handing_on(lambda h, y, bias: h + (y + bias)), "before the step or the call"),
    (handing_on(lambda h, y, _: h + y * jax.nn.sigmoid(h)), "before the step or the call"),
    (handing_on_in_while_loop, "before the step or the call"),
    (lambda x: lax.map(lambda own: own[0] + own[1], (x, f(x))), "before the step or the call"),
    (lambda x: jnp.stack([x, f(x)]).sum(0), "stacked and then summed"),
    (lambda x: (jnp.stack([x, f(x)], -1) * W[0, :2]).mean(-1), "stacked and then summed"),
    (lambda x: fused(x, f(x)), "before the step or the call"),
    (lambda x: added_by_kernel(x, f(x)), "a kernel takes both"),
]


def test_a_softmax_with_a_custom_derivative_is_not_listed():
    centred = jax.custom_jvp(lambda scores: scores - scores.max(-1, keepdims=True))
    centred.defjvps(lambda t, *_: t)
    table = find_residuals(lambda x: x + f(centred(x @ W)), X)
    assert len(table) == 1 and "Passed over" not in str(table)


@pytest.mark.parametrize(("model", "reason"), DISGUISED)
def test_a_residual_in_another_form_is_listed(model, reason):
    assert reason in str(find_residuals(model, X))


def test_a_join_that_is_no_sum_is_not_listed():
    model = lambda x: (jnp.stack([x, f(x)]), jnp.concatenate([x, f(x)], -1).sum(-1))  # noqa: E731
    assert "Passed over" not in str(find_residuals(model, X))


def test_a_branch_that_is_subtracted_in_place_is_gated():
    model = lambda x, g=None: x.at[:, :2].subtract(on(g, 0, f(x)[:, :2]))  # noqa: E731
    assert_close(gated(model, X, gates=HALF[None], mode="row"), model(X, factors(HALF[None])))


def nearest_code(z):
    return jnp.asarray(W)[(z @ W.T).argmax(-1)]


@pytest.mark.parametrize(
    "model",
    [
        lambda z: z - lax.map(nearest_code, z),
        lambda z: z + lax.cond(z.sum() > 0, lambda: lax.stop_gradient(f(z) - z), lambda: 0 * z),
        lambda z: z - lax.while_loop(lambda q: q.sum() > 99, nearest_code, z),
    ],
    ids=["map", "cond", "while"],
)
def test_a_gradient_that_stops_inside_a_loop_or_a_conditional_makes_no_residual(model):
    table = find_residuals(model, X)
    assert not table and "passes no gradient" in str(table)


def test_learned_queries_are_listed_under_vmap_and_a_tied_bias_is_not():
    queries, bias = jnp.asarray(W[:2]), jnp.asarray(W[3])

    def model(x):
        h = queries + jax.nn.softmax(queries @ x.T) @ x
        return h + f(f(h @ W + bias) @ W + bias)

    assert re.findall(r"- (\d) at .*learned queries", str(find_residuals(jax.vmap(model), X))) == [
        "1"
    ]


def masked_shortcut_and_returned_branch(h, c):
    y = f(h)
    return h * (h[..., :1] > 0) + y, y


def added_to_a_ref(h, c):
    total = jax.new_ref(h)
    jax.ref.addupdate(total, ..., f(h))
    return total[...]


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (lambda h, c: h + jnp.fft.fft2(h).real, "such as by an FFT"),
        (lambda h, c: h - jnp.fft.fft2(h).real, "such as by an FFT"),
        (lambda h, c: h.at[:, 1:].add(jnp.fft.fft2(h).real[:, 1:]), "such as by an FFT"),
        (lambda h, c: handing_on_an_fft(h), "such as by an FFT"),
        (lambda h, c: h * (1 + f(h)), "written as h * (1 + f(h))"),
        (lambda h, c: h * (1 + f(h.mean(1)))[:, None], "written as h * (1 + f(h))"),
        (lambda h, c: h + jnp.tanh(h) * f(c), "does not read the shortcut"),
        (masked_shortcut_and_returned_branch, "neither side"),
        (added_to_a_ref, "passes through a Ref"),
        (lambda h, c: jnp.concatenate([h, f(h)], -1).reshape(4, 4, 2, 4).sum(2), "stacked"),
        (lambda h, c: (q := h.astype(int)) + q @ W.astype(int), "adds integers"),
        (lambda h, c: h[:, 1:] + f(h[:, 1:]), "a slice that is taken once for each side"),
    ],
)
def test_a_near_residual_is_listed_beside_real_ones(block, reason):
    table = find_residuals(lambda x: block(x[0] + f(x[0]), x[1]), (X, X))
    assert len(table) == 1 and reason in str(table)


def test_the_sums_of_an_activation_or_a_rotation_are_not_listed():
    def model(x):
        keys = jax.nn.gelu(x) @ W
        return jax.nn.gelu(x + f(keys * DT + jnp.roll(keys, 1, -1) * DT))

    assert "Passed over" not in str(find_residuals(model, X))


def test_the_input_that_an_ensemble_shares_is_listed():
    table = find_residuals(lambda x: jax.vmap(lambda w: x + f(x, w))(OTHERS), X)
    assert "the shortcut is smaller than the sum" in str(table)


def test_a_branch_may_read_an_outer_ref_but_not_write_to_it():
    weights, mean = jax.new_ref(jnp.asarray(W)), jax.new_ref(jnp.zeros(()))

    def model(x):
        x = x + f(x, weights[...])
        y = f(x, OTHERS[0])
        mean[...] = y.mean()
        return x + y

    assert ["outer Ref" in found.problem for found in find_residuals(model, X)] == [False, True]


def test_a_total_of_experts_that_starts_from_zero_times_x_is_no_stream():
    def model(x):
        total = 0 * x
        for w in OTHERS:
            total += f(x, w)
        return x + total

    assert_close(gated(model, X, gates=[False]), X)


def test_a_scale_that_starts_at_zero_changes_no_gate():
    alpha = jnp.zeros(())
    model = lambda h: (h := alpha * h + f(h)) + alpha * f(h, -W)  # noqa: E731
    assert_close(jax.jit(lambda x: gated(model, x, gates=[True, False], rate=0.0))(X), f(X))


@pytest.mark.parametrize("add", [jnp.add, lambda h, y: h.at[:, :2].add(y[:, :2])])
def test_a_residual_that_only_the_state_needs_is_listed(add):
    def model(x, state):
        h = x + f(x)
        return h, add(h, f(h, -W)).mean()

    table = find_residuals(model, X, state=0.0)
    assert len(table) == 1 and "only the state needs it" in str(table)


@pytest.mark.parametrize("is_learned", [False, True])
def test_the_table_says_if_a_scan_starts_from_learned_queries(is_learned):
    def model(x):
        return lax.scan(lambda h, w: (h + f(h, w) @ x, None), X if is_learned else x, OTHERS)[0]

    table = find_residuals(model, X)
    assert len(table) == 3 and ("does not yet depend on x" in str(table)) == is_learned


@pytest.mark.parametrize(
    "weights",
    [
        lambda scores, edges: jax.nn.softmax(scores + edges),
        lambda scores, edges: (jax.nn.softmax(scores) + edges) / 2,
        lambda scores, edges: (softmax_with_rule(scores) + edges) / 2,
    ],
)
def test_a_bias_on_attention_has_no_gate_though_the_tokens_are_made_from_it(weights):
    def model(x):
        h, edges = x
        h = f(edges @ h)
        return h + weights(f(h, OTHERS[0]) @ h.mT, edges) @ f(h, OTHERS[1])

    table = find_residuals(model, (X, -X))
    assert len(table) == 1 and "a bias on attention" in str(table)


def test_scores_that_add_up_over_the_layers_are_no_stream():
    def model(h):
        scores = 0
        for w in OTHERS:
            scores = f(h, w) @ h.mT + scores
            h = jax.nn.softmax(scores) @ f(h, w.T)
            h = h + f(h, w**2)
        return h

    assert [found.share for found in find_residuals(model, X)] == [1 / 15] * 3


def test_a_stream_that_only_an_attention_pooling_reads_keeps_its_gate():
    def model(x):
        h = x + f(x)
        return jax.nn.softmax(h).mT @ h

    assert len(find_residuals(model, X)) == 1


@pytest.mark.parametrize(
    "estimator",
    [
        lambda q, z, stopped: q + z - stopped,
        lambda q, z, stopped: q - stopped + z,
        lambda q, z, stopped: z + (q - stopped),
        lambda q, z, stopped: -stopped + z + q,
        lambda q, z, stopped: z + q + lax.stop_gradient(-z),
    ],
)
def test_an_estimator_with_a_soft_code_has_no_gate_in_any_order(estimator):
    table = find_residuals(lambda z: estimator(f(z), z, lax.stop_gradient(z)), X)
    assert not table and "straight-through" in str(table)


@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_padding_mask_on_scores_has_no_gate_though_it_went_into_the_tokens(is_pooled):
    def model(x):
        h, mask = x
        h = f(h * mask[..., None])
        scores = h @ W[0] + (mask if is_pooled else (1 - mask) * -1e9)
        return f((jax.nn.softmax(scores)[..., None] * h).sum(1)) if is_pooled else scores

    table = find_residuals(model, (X, W))
    assert not table and "bias on attention scores" in str(table)


@pytest.mark.parametrize("hold", [lambda z: z.reshape(-1, 4), lambda z: z / 2])
def test_an_estimator_has_no_gate_after_a_reshape_or_a_scale(hold):
    def model(x):
        z = hold(x)
        return f(z) + z - lax.stop_gradient(z)

    table = find_residuals(model, X)
    assert not table and "subtracted again" in str(table)


@pytest.mark.parametrize("is_bracketed", [False, True])
def test_a_branch_that_only_carries_a_gradient_has_no_gate(is_bracketed):
    def model(x):
        stopped = lax.stop_gradient(s := f(x))
        return x + (s - stopped) if is_bracketed else x + s - stopped

    table = find_residuals(model, X)
    assert not table and "subtracted again" in str(table)


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (lambda h: jnp.einsum("bnd,bnd->bnd", h, 1 + f(h)), "written as h * (1 + f(h))"),
        (lambda h: lax.reduce(jnp.stack([h, f(h)]), 0.0, lambda a, b: a + b, [0]), "stacked"),
        (lambda h: h.at[:, :2].multiply(1 + f(h)[:, :2]), "written as h * (1 + f(h))"),
        (lambda h: 0.9 * (both := jnp.stack([h, f(h)]))[0] + both[1], "stacked"),
        (lambda h: sum(jnp.stack([h, f(h)])), "stacked"),
        (lambda h: (n := f(h)) + f(h, W.T) * (h - n), "part of a blend"),
        (lambda h: (n := f(h)) + (h - n) / (2 + f(h, W.T)) * DT, "part of a blend"),
        (lambda h: (n := f(h)) + lax.stop_gradient(h - n), "part of a blend"),
        (lambda h: h - lax.stop_gradient(h - f(h)), "part of a blend"),
        (lambda h: (n := f(h)) + f(h, W.T) * (-n + h), "part of a blend"),
        (lambda h: (n := f(h)) + f(h * n, W.T) * (h - n), "part of a blend"),
        (lambda h: h + h.mT, "mixes entries in another way"),
    ],
)
def test_a_residual_in_another_form_is_listed_beside_a_plain_one(block, reason):
    table = find_residuals(lambda x: block(x + f(x, -W)), X)
    assert len(table) == 1 and reason in str(table)


@pytest.mark.parametrize(
    "block",
    [
        lambda q, x: 1.4 * q + f(q) @ x,
        lambda q, x: q + W.T + f(q) @ x,
        lambda q, x: (zeros := jnp.zeros_like(q)) + f(zeros + q) @ x,
    ],
)
def test_learned_queries_are_listed_under_vmap_after_arithmetic(block):
    queries = jnp.asarray(W)
    assert "learned queries" in str(find_residuals(jax.vmap(lambda x: block(queries, x)), X))


def test_a_scaled_shortcut_on_an_input_that_is_not_in_x_is_listed():
    table = find_residuals(lambda x, q: x + f(x) * (1.4 * q + f(q)), X, jnp.asarray(X))
    assert len(table) == 1 and "an input that is not in x" in str(table)


def by_gradients(h):
    return jax.scipy.sparse.linalg.cg(lambda v: v + v @ W @ W.T, h)[0]


@pytest.mark.parametrize("mode", ["batch", "row", "subset"])
@pytest.mark.parametrize("solve", [by_gradients, lambda h: jnp.linalg.solve(W, h)])
def test_a_linear_solve_is_work(solve, mode):
    model = lambda x, g=None: x + on(g, 0, solve(x))  # noqa: E731
    assert "custom_linear_solve cannot" in str(find_residuals(model, X)).replace(", while", "")
    gates = np.array([True] if mode == "batch" else [HALF])
    loss = lambda x: gated(model, x, gates=gates, mode=mode, rate=0.5, scaling="none").sum()  # noqa: E731
    assert_close(jax.grad(loss)(X), jax.grad(lambda x: model(x, factors(gates, 0)).sum())(X), 1e-3)


@pytest.mark.parametrize("mode", ["batch", "subset"])
def test_a_product_with_sparse_weights_is_work(mode):
    weights = [sparse.BCOO.fromdense(jnp.tril(w)) for w in OTHERS[:2]]

    def model(h, g=None):
        h = h + on(g, 0, f(h))
        for i, w in enumerate(weights, 1):
            h = h + on(g, i, f(h, w))
        return h

    table = find_residuals(model, X)
    assert len(table) == 3 and "bcoo_dot_general cannot" in str(table)
    gates = np.array([True, False, True] if mode == "batch" else [HALF, ~HALF, HALF])
    loss = lambda x: gated(model, x, gates=gates, mode=mode, rate=0.5, scaling="none").sum()  # noqa: E731
    assert_close(jax.grad(loss)(X), jax.grad(lambda x: model(x, factors(gates, 0)).sum())(X))


@pytest.mark.parametrize("tie", [lax.optimization_barrier, jax.device_put])
def test_arrays_that_pass_a_barrier_together_stay_apart(tie):
    def block(shortcut, branch):
        def model(x):
            h, y = tie((shortcut(x), branch(x)))
            return h + y @ -W

        return find_residuals(model, X)

    assert len(block(lambda x: x, f)) == 1
    projected, stopped = block(lambda x: x @ W.T, f), block(lambda x: x, lax.stop_gradient)
    assert not projected and "neither side" in str(projected)
    assert not stopped and "passes no gradient" in str(stopped)


def test_the_rule_of_a_solver_may_index_times_that_the_model_wrote_out():
    def model(x, g=None):
        h = x + on(g, 0, f(x))
        return odeint(lambda h, _: jnp.sin(h), h, jnp.array([0.0, 0.5]))[1]

    got = jax.jit(jax.grad(lambda x: gated(model, x, gates=[True]).sum()))(X)
    assert_close(got, jax.jit(jax.grad(lambda x: model(x, factors([True])).sum()))(X), 1e-4)


def test_a_highway_layer_with_one_projection_is_listed():
    def highway(h):
        y, carry = jnp.split(h @ jnp.hstack([W, -W]), 2, -1)
        return carry * h + (1 - carry) * jax.nn.relu(y)

    assert "neither side" in str(find_residuals(highway, X))


def test_a_fused_bias_and_add_is_listed_though_its_branch_is_returned():
    fused = jax.custom_jvp(lambda h, y: h + (y + W[0]))
    fused.defjvp(lambda primals, tangents: (fused(*primals), sum(tangents)))
    assert "before the step or the call" in str(
        find_residuals(lambda h: (fused(h, y := f(h)), y), X)
    )


@pytest.mark.parametrize("edit", [lambda both: both + W[0], jax.nn.standardize])
def test_a_stacked_sum_is_listed_though_the_stack_is_changed_first(edit):
    table = find_residuals(lambda h: edit(jnp.stack([h, f(h)])).sum(0), X)
    assert "stacked and then summed" in str(table)


def test_a_sum_of_two_steps_of_a_scan_is_listed():
    def model(x):
        hidden = lax.scan(lambda h, w: (f(h, w),) * 2, x, OTHERS)[1]
        return hidden[0] + hidden[-1]

    assert "stacked results of one scan" in str(find_residuals(model, X))


def test_updates_in_place_may_follow_one_another():
    parallel = lambda x: x.at[:].add(f(x)).at[:].add(f(x, -W))  # noqa: E731
    assert_close(gated(parallel, X, gates=[False, True]), X + f(X, -W) / 0.8)
    tally = lambda x: x.at[:].add(y := f(x)).at[:].add(f(y, -W))  # noqa: E731
    assert not find_residuals(tally, X)


def test_a_sum_inside_a_linear_solve_is_listed():
    assert "inside custom_linear_solve" in str(find_residuals(by_gradients, X))


def test_a_sum_with_a_shared_scale_is_listed_on_the_stream_and_not_inside_a_branch():
    def model(x):
        h, scale = x + f(x), f(x, -W)
        for w in OTHERS[:2]:
            h = h + h * scale
            h = h + f((n := jnp.sin(h)) + n * scale, w)
        return h

    table = find_residuals(model, X)
    assert len(table) == 3 and re.findall(r"- (\d) at .*others read too", str(table)) == ["2"]


@pytest.mark.parametrize("exp", [jnp.exp, jnp.exp2, lambda scores: 2.0**scores])
def test_a_bias_has_no_gate_though_the_softmax_divides_after_the_values(exp):
    def model(x):
        bias = x @ W
        queries = f(bias @ x)
        weights = exp(queries @ queries.mT + bias)
        return f(weights @ x / weights.sum(-1, keepdims=True))

    table = find_residuals(model, X)
    assert not table and "a bias on attention scores" in str(table)


def test_a_bias_has_no_gate_though_the_weights_are_sliced_for_two_sets_of_values():
    def model(x):
        scores = x @ x.mT
        weights = jax.nn.softmax(scores + f(scores))
        return weights[..., :1] @ x[:, :1] + weights[..., 1:] @ x[:, 1:]

    table = find_residuals(model, X)
    assert not table and "a bias on attention scores" in str(table)


def test_a_bias_has_no_gate_though_the_weighed_values_are_cast_before_their_sum():
    def model(x):
        scores = x @ x.mT
        weights = jax.nn.softmax(scores + f(scores)).astype(jnp.bfloat16)
        return (weights[..., None] * x.astype(jnp.bfloat16)[:, None]).sum(2)

    assert not find_residuals(model, X)


@pytest.mark.parametrize(
    "blend",
    [
        lambda n, z, change: W[0] + n + z * change,
        lambda n, z, change: n + jnp.einsum("btd,btd->btd", z, change),
    ],
)
def test_a_blend_has_no_gate_with_a_bias_or_an_einsum(blend):
    assert not find_residuals(lambda h: blend(n := f(h), f(h, -W), h - n), X)


def test_a_bias_on_the_scores_of_a_graphs_edges_has_no_gate():
    def model(edges):
        total = lambda values: jax.ops.segment_sum(values, np.arange(4) // 2, 2)  # noqa: E731
        bias = f(edges)[..., 0]
        hidden = f(edges * bias[..., None], -W)
        weights = jnp.exp(hidden.sum(-1) + bias)
        return total((weights / total(weights)[np.arange(4) // 2])[..., None] * hidden)

    table = find_residuals(model, X)
    assert not table and "a bias on attention scores" in str(table)


def test_an_einsum_that_only_scales_is_no_work():
    table = find_residuals(lambda x: x[0] + jnp.einsum("bnd,bd->bnd", x[0], f(x[1])), (X, X[0]))
    assert not table and "a scale from a condition" in str(table)
