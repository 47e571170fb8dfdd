"""Time against depth, what the table says, and forms of JAX that must not hide a residual."""

import contextlib
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas
from jax.experimental.xla_metadata import set_xla_metadata

import jaxreg
from jaxreg.analysis import find_residuals
from tests.depth.model.common import HALF, W, X, f, factors, gated, on
from tests.helpers import KEY, assert_close, normal

OTHERS = normal(3, 4, 4) / 2
DT = jnp.linspace(0.1, 0.4, 4)


def over_time(step, *more):
    return lambda x: lax.scan(
        lambda h, own: (step(h, *own), None), x[:, 0], (x.swapaxes(0, 1), *more)
    )[0]


TIME = {
    "dt": over_time(lambda h, x, dt: h + dt * f(h + x), DT),
    "dt in the weights": over_time(lambda h, x, dt: h + f(h + x, dt * W), DT),
    "positions": over_time(lambda h, x, place: h + f(h + x + place @ OTHERS[0]), W),
    "noise": over_time(lambda h, x, noise: h + f(h + x + noise), X),
    "dt in a stack of weights": lambda x: over_time(
        lambda h, x, w: h + f(h + x, w), DT[:, None, None] * W
    )(x),
    "masks drawn beforehand": lambda x: over_time(
        lambda h, x, mask: h + f(h + x, W * mask), jax.random.bernoulli(KEY, 0.5, (4, 4, 4))
    )(x),
    "substeps": lambda x: lax.fori_loop(
        0, 4, lambda i, h: lax.fori_loop(0, 2, lambda _, h: h + f(h) * x[:, i], h), x[:, 0]
    ),
    "a Kalman gain": lambda x: lax.scan(
        lambda c, y: ((c[0] + (y - c[0] @ W) @ c[1], W @ c[1] @ W.T), None), (x[0], W), x
    )[0][0],
    "indexed from each length": lambda x: lax.fori_loop(
        0, 4, lambda i, h: h + f(h + x[jnp.arange(4), x[:, 0].argmax(-1) - i]), x[:, 0]
    ),
    "noise in a matmul": over_time(
        lambda h, x, key: h + f(h + x) @ jax.random.normal(key, (4, 4)), jax.random.split(KEY, 4)
    ),
    "dt in stacked weights": lambda x: over_time(
        lambda h, x, w: h + f(h + x, w), jnp.stack([dt * jnp.asarray(W) for dt in DT])
    )(x),
    "tiled weights": lambda x: over_time(
        lambda h, x, w: h + f(h + x, w), jnp.tile(W, (4, 1)).reshape(4, 4, 4)
    )(x),
    "stacks of stacks": lambda x: over_time(
        lambda h, x, w: h + f(h + x, w),
        jnp.concatenate([jnp.stack([W, W]), jnp.broadcast_to(W, (2, 4, 4))]),
    )(x),
    "dt from a table": lambda x: over_time(
        lambda h, x, w: h + f(h + x, w), jnp.asarray(normal(4, 50))[:, 0, None, None] * W
    )(x),
    "inputs from a dense layer": lambda x: over_time(lambda h, x: h + f(h + x))(
        (x[:, 0] @ normal(4, 16)).reshape(x.shape)
    ),
    "dt in weights that are looked up": lambda x: lax.fori_loop(
        0, 4, lambda i, h: h + f(h + x[:, i], (1 + DT[:, None, None] * W)[i]), x[:, 0]
    ),
    "a rollout": lambda x: lax.fori_loop(
        0, 3, lambda i, path: path.at[:, i + 1].set((h := path[:, i]) + f(h)), x
    ),
    "a queue": lambda x: lax.fori_loop(
        0, 4, lambda _, c: (c[0] + f(c[0] + c[1][:, 0]), jnp.roll(c[1], -1, 1)), (x[:, 0], x)
    )[0],
    "indexed": lambda x: lax.fori_loop(0, 4, lambda i, h: h + f(h + x[:, i]), x[:, 0]),
}


@pytest.mark.parametrize("name", TIME)
def test_a_scan_over_time_is_never_gated(name):
    table = find_residuals(TIME[name], X)
    assert not table and "inside a scan over time" in str(table)


def solver(x):
    return lax.fori_loop(0, 3, lambda i, h: h + 0.1 * i * f(h), x)


def tied(x):
    return functools.reduce(lambda h, _: h + f(h, W.astype(h.dtype).T), range(3), x)


@pytest.mark.parametrize("repeated", [solver, tied])
def test_repeated_weights_are_layers_only_if_nothing_else_is(repeated):
    assert gated(repeated, X, return_gates=True)[1].shape == (3,)

    def model(x):
        return repeated(x + f(x, OTHERS[0]))

    with pytest.raises(ValueError, match=r"test_finding.py:\d+.* tied layers, or the steps"):
        gated(model, X)
    assert "In doubt, gates [1, 2, 3]" in str(find_residuals(model, X))
    got = gated(model, X, where=lambda found: not found.repeats, gates=[False])
    assert_close(got, repeated(X))


def test_a_solver_inside_a_block_is_not_taken_for_its_layers():
    def model(x):
        return x + solver(f(x, OTHERS[0]))

    with pytest.raises(ValueError, match="tied layers, or the steps"):
        gated(model, X)
    assert_close(gated(model, X, where=lambda found: not found.repeats, gates=[False]), X)


def test_weights_that_a_loop_looks_up_are_layers():
    def model(x):
        return lax.fori_loop(0, 3, lambda i, h: h + f(h, OTHERS[i]), x + f(x))

    assert [found.repeats for found in find_residuals(model, X)] == [False] * 4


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


def touched_before_it_is_added(touch, x, g=None):
    def step(carry, own):
        h = carry[0] + touch(carry[1])
        return (h, f(h, own[0]) if g is None else own[1] * f(h, own[0])), None

    h, last = lax.scan(step, (x, jnp.zeros_like(x)), (OTHERS, g))[0]
    return h + touch(last)


LINEAR = {
    "a scale": lambda y: W[0] * y / 3,
    "dropout": lambda y: jnp.where(jax.random.bernoulli(KEY, 0.6, y.shape), y / 0.6, 0),
    "jaxreg's dropout": lambda y: jaxreg.dropout(KEY, y, rate=0.4, deterministic=False),
}


@pytest.mark.parametrize("mode", ["batch", "subset"])
@pytest.mark.parametrize("name", LINEAR)
def test_a_branch_that_is_handed_on_may_be_scaled_before_it_is_added(name, mode):
    model = functools.partial(touched_before_it_is_added, LINEAR[name])
    gates = np.array([HALF, ~HALF, HALF] if mode == "subset" else [True, False, True])
    losses = (
        lambda x: (gated(model, x, gates=gates, mode=mode, rate=0.5) ** 2).sum(),
        lambda x: (model(x, factors(gates, 0.5)) ** 2).sum(),
    )
    assert_close(*(jax.jit(jax.value_and_grad(loss))(X) for loss in losses))


@pytest.mark.parametrize("touch", [jnp.tanh, lambda y: jnp.where(W > 0, y, 1), lambda y: y + W])
def test_a_branch_that_is_handed_on_and_then_changed_in_another_way_is_listed(touch):
    table = find_residuals(functools.partial(touched_before_it_is_added, touch), X)
    assert not table and "before the step or the call" in str(table)


fused.defjvps(lambda t, *_: t, lambda t, *_: t)
DISGUISED = [
    (lambda x: jnp.stack([x, f(x)]).sum(0), "stacked and then summed"),
    (lambda x: (jnp.stack([x, f(x)], -1) * W[0, :2]).mean(-1), "stacked and then summed"),
    (lambda x: fused(x, f(x)), "before the step or the call"),
    (lambda x: jax.pure_callback(np.add, jax.typeof(x), x, f(x)), "a kernel takes both"),
]


def test_a_softmax_with_a_custom_derivative_is_not_listed():
    centred = jax.custom_jvp(lambda scores: scores - scores.max(-1, keepdims=True))
    centred.defjvps(lambda t, *_: t)
    table = find_residuals(lambda x: x + f(centred(x @ W)), X)
    assert len(table) == 1 and "Passed over" not in str(table)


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


@pytest.mark.parametrize(("model", "reason"), DISGUISED)
def test_a_residual_in_another_form_is_listed(model, reason):
    assert reason in str(find_residuals(model, X))


def test_a_join_that_is_no_sum_is_not_listed():
    model = lambda x: (jnp.stack([x, f(x)]), jnp.concatenate([x, f(x)], -1).sum(-1))  # noqa: E731
    assert "Passed over" not in str(find_residuals(model, X))


def test_a_branch_that_is_subtracted_in_place_is_gated():
    model = lambda x, g=None: x.at[:, :2].subtract(on(g, 0, f(x)[:, :2]))  # noqa: E731
    assert_close(gated(model, X, gates=HALF[None], mode="row"), model(X, factors(HALF[None])))


@pytest.mark.parametrize("depth", [2, 3])
def test_a_conditioning_vector_that_each_layer_adds_is_not_taken_for_a_shortcut(depth):
    def model(x):
        h, c = x
        for w in OTHERS[:depth]:
            h = jnp.tanh(h @ w + c)
        return h

    with pytest.raises(ValueError, match=r"test_finding.py:\d+.* residual on c, or two layers"):
        gated(model, (X, -X))
    assert "In doubt" in str(find_residuals(model, (X, -X)))
    assert_close(gated(lambda x: x[0] + f(x[0] + x[1]), (X, -X), gates=[False]), X)


def handing_on(stacked):
    def model(x):
        def step(carry, w):
            h = carry[0] + carry[1]
            branch = f(h, w)
            return (h, branch), stacked(h, branch, carry[1])

        (h, last), ys = lax.scan(step, (x, jnp.zeros_like(x)), OTHERS)
        return h + last, ys

    return model


def test_a_branch_that_is_added_twice_does_not_get_two_gates():
    with pytest.raises(ValueError, match="added to the same shortcut twice"):
        gated(handing_on(lambda h, branch, before: h + branch), X)


@pytest.mark.parametrize("order", ["hay", "hya", "yah"])
def test_a_branch_that_is_added_once_more_for_the_next_branch_is_refused(order):
    def model(h):
        a = f(h)
        first, second, third = map({"h": h, "a": a, "y": f(h + a, OTHERS[0])}.get, order)
        return first + second + third

    with pytest.raises(ValueError, match="added to the same shortcut twice"):
        gated(model, X)


def test_a_branch_that_is_handed_on_and_also_read_is_listed():
    table = find_residuals(handing_on(lambda h, branch, before: before), X)
    assert not table and "computed before the step" in str(table)


def test_a_branch_that_is_handed_on_has_no_gate_if_the_state_reads_it_there():
    def model(x, state):
        step = lambda carry, w: ((h := carry[0] + carry[1], f(h, w)), None)  # noqa: E731
        h, last = lax.scan(step, (x, jnp.zeros_like(x)), OTHERS)[0]
        return h + last, last.mean()

    assert not find_residuals(model, X, state=0.0)
    table = find_residuals(lambda x: model(x, None)[0], X)
    assert len(table) == 3 and "Passed over" not in str(table)


def test_a_stacked_sum_keeps_the_digits_that_the_carry_loses():
    def model(x):
        def step(h, w):
            total = h + f(h, w)
            return total.astype(h.dtype), total

        return lax.scan(step, x.astype(jnp.bfloat16), OTHERS)[1]

    got = jax.jit(lambda x: gated(model, x, gates=[True] * 3, scaling="none"))(X)
    assert_close(got[0], jax.jit(model)(X)[0])


def test_a_scan_over_time_may_hand_its_positions_to_a_scan_of_layers():
    def step(h, x, position):
        return lax.scan(lambda h, w: (h + f(h * position, w), None), h + x, OTHERS)[0]

    table = find_residuals(over_time(step, normal(4, 1, 4)), X)
    assert not table and "a scan over time" in str(table)


def test_a_solver_around_residual_blocks_is_not_gated_with_them():
    def step(_, z):
        h = 2 * z
        for w in OTHERS:
            h = h + f(h, w)
        return z + 0.1 * h

    table = find_residuals(lambda x: lax.fori_loop(0, 2, step, x), X)
    assert len(table) == 6 and "a long skip" in str(table)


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


def newton_schulz(z):
    return 1.5 * z - 0.5 * z @ z.mT @ z


@pytest.mark.parametrize(
    "solve",
    [
        lambda z: newton_schulz(newton_schulz(newton_schulz(z))),
        lambda z: lax.fori_loop(0, 3, lambda _, z: newton_schulz(z), z),
    ],
    ids=["unrolled", "loop"],
)
def test_the_steps_of_a_solver_with_no_weights_are_not_taken_for_layers(solve):
    def model(x, g=None):
        return x + on(g, 0, solve(f(x) / 4))

    with pytest.raises(ValueError, match="steps of a recurrence or a solver"):
        gated(model, X)
    blocks = functools.partial(gated, model, where=lambda found: not found.repeats, gates=[True])
    assert_close(jax.jit(blocks)(X), jax.jit(model)(X, factors([True])))


@pytest.mark.parametrize("is_scanned", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        lambda h, w: (lambda h: h + f(h, w))(h + h @ h.mT @ h),
        lambda h, w: h + h @ (w * h.mean(1, keepdims=True)),
    ],
    ids=["mixer", "modulated"],
)
def test_layers_with_parameters_of_their_own_do_not_repeat(layer, is_scanned):
    def model(x):
        if is_scanned:
            return lax.scan(lambda h, w: (layer(h, w), None), x, OTHERS)[0]
        return functools.reduce(layer, OTHERS, x)

    table = find_residuals(model, X)
    assert len(table) >= 3 and not any(found.repeats for found in table)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_weights_that_a_scan_hands_on_in_its_carry_are_the_same_in_each_step(wrap):
    @wrap
    def step(carry, x):
        h, w = carry
        return (h + f(h if x is None else h + x, w), w), None

    def solve(carry, x=None):
        return lax.scan(step, (carry[0] if x is None else carry[0] * x, carry[1]), length=2)

    for cell in (step, solve):
        table = find_residuals(lambda x, cell=cell: lax.scan(cell, (x[0], W), x)[0][0], X)
        assert not table and "inside a scan over time" in str(table)
    table = find_residuals(lambda x: solve((x + f(x, OTHERS[0]), W))[0][0], X)
    assert [found.repeats for found in table] == [False, True, True]


@pytest.mark.parametrize("heads", [OTHERS[:2], (W, W)], ids=["own", "shared"])
def test_the_layers_of_a_hypernetwork_repeat_only_if_they_share_a_head(heads):
    def model(x):
        h, condition = x
        for head in heads:
            h = h + f(h, condition @ head)
        return h

    repeats = heads[0] is heads[1]
    assert [found.repeats for found in find_residuals(model, (X, X))] == [repeats] * 2


@pytest.mark.parametrize("constrained", [jax.nn.softplus, jax.nn.relu])
def test_weights_are_the_same_though_each_step_passes_them_through_a_custom_rule(constrained):
    def model(h):
        for w in (OTHERS[0], W, W):
            h = h + f(h, constrained(w))
        return h

    assert [found.repeats for found in find_residuals(model, X)] == [False, True, True]


def in_lockstep(a):
    b = -a
    for _ in range(2):
        a, b = a + f(a), b + f(b)
    return a, b


STEPS = {
    "two streams": in_lockstep,
    "dt in the weights": lambda h: functools.reduce(lambda h, dt: h + f(h, dt * W), (1, 2), h),
    "a stencil built anew": lambda h: functools.reduce(
        lambda h, _: h + f(np.eye(4, k=1, dtype=np.float32) @ h), range(2), h
    ),
    "weight noise": lambda h: functools.reduce(
        lambda h, key: h + f(h, W + jax.random.normal(key, W.shape)), jax.random.split(KEY), h
    ),
    "a graph for each step": lambda h: lax.scan(
        lambda h, edges: (h + f(edges @ h), None), h, OTHERS
    )[0],
    "weights from a loop": lambda h: functools.reduce(
        lambda h, _: h + f(h, lax.fori_loop(0, 2, lambda _, w: newton_schulz(w), W)), range(2), h
    ),
    "input injection": lambda x: (
        lambda u: functools.reduce(lambda z, _: z + jnp.tanh(z @ W + u), range(3), x)
    )(x @ OTHERS[1]),
    "weights in turn": lambda h: lax.fori_loop(0, 4, lambda i, h: h + f(h, OTHERS[i % 2 + 1]), h),
    "a tiled stack": lambda h: lax.scan(
        lambda h, w: (h + f(h, w), None), h, jnp.tile(OTHERS[1:], (2, 1, 1))
    )[0],
    "a control for each step": lambda h: lax.scan(
        lambda h, control: (h + (f(h) @ control)[..., None], None), h, OTHERS[0]
    )[0],
    "midpoints": lambda h: functools.reduce(lambda h, _: h + f(h + f(h) / 2), range(2), h),
}


@pytest.mark.parametrize("name", STEPS)
def test_every_step_of_an_unrolled_solver_repeats(name):
    block, *steps = find_residuals(lambda x: STEPS[name](x + f(x, OTHERS[0])), X)
    assert not block.repeats and steps and all(found.repeats for found in steps)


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


@pytest.mark.parametrize(
    "branch",
    [
        lambda h, w, style: h @ (w * style[:, None]),
        lambda h, w, style: style[:, None] * jnp.einsum("bnd,de->bne", h, w.astype(jnp.int8)),
    ],
    ids=["modulated", "int8"],
)
def test_layers_that_read_slices_of_x_are_not_time(branch):
    def model(x):
        step = lambda h, own: (h + branch(h, *own), None)  # noqa: E731
        return lax.scan(step, x, (OTHERS, x.swapaxes(0, 1)[:3]))[0]

    assert [found.repeats for found in find_residuals(model, X)] == [False] * 3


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


@pytest.mark.parametrize("steps", [3, 4])
def test_the_last_step_of_a_fixed_point_iteration_repeats_too(steps):
    def model(x):
        x = x + f(x, OTHERS[0])
        return functools.reduce(lambda z, _: x + f(z), range(steps), x)

    block, *others = find_residuals(model, X)
    assert not block.repeats and others and all(found.repeats for found in others)


def test_layers_that_are_picked_from_a_larger_stack_do_not_repeat():
    def model(x):
        weights = jnp.asarray(OTHERS)[np.array([2, 0])]
        return lax.scan(lambda h, w: (h + f(h, w), None), x + f(x), weights)[0]

    assert [found.repeats for found in find_residuals(model, X)] == [False] * 3


@pytest.mark.parametrize("is_scanned", [False, True])
def test_an_input_that_is_added_before_each_branch_is_part_of_the_shortcut(is_scanned):
    def model(x, g=None):
        if is_scanned and g is None:
            return lax.scan(lambda h, w: (h + x + f(h, w), None), x, OTHERS)[0]
        return functools.reduce(lambda h, i: h + x + on(g, i, f(h, OTHERS[i])), range(3), x)

    gates = np.array([HALF, ~HALF, HALF])
    got = jax.jit(lambda x: gated(model, x, gates=gates, rate=0.5, mode="subset"))(X)
    assert_close(got, model(X, factors(gates, 0.5)))


def test_a_fused_sum_whose_last_branch_is_not_added_is_listed():
    def model(x):
        def layer(carry, w):
            return (h := carry[0] + carry[1], f(h, w)), None

        return lax.scan(layer, (x, f(x)), OTHERS)[0]

    table = find_residuals(model, X)
    assert len(table) == 1 and "Add the last step's branch to its stream" in str(table)


@pytest.mark.parametrize(
    ("join", "repeats"),
    [
        (lambda w: jnp.stack([w[0]] * 3), True),
        (lambda w: jnp.concatenate([w, w[::-1]]), True),
        (lambda w: 2 * jnp.array([w[0]] * 20), True),
        (lambda w: jnp.stack([w[0]] * 3, 1).swapaxes(0, 1), True),
        (lambda w: jnp.stack([jnp.vstack([own[:2], w[0, 2:]]) for own in w]), False),
        (lambda w: jnp.stack(list(w)), False),
        (lambda w: w[jnp.arange(4) % 3], True),
        (lambda w: w[..., :2].repeat(2, -1), False),
        (lambda w: w[0, 0][(w > 0).astype(int)], False),
        (lambda w: (w.ravel() + jax.random.normal(KEY, (48,))).reshape(w.shape), False),
    ],
)
def test_a_stack_that_holds_the_same_weights_again_repeats_them(join, repeats):
    model = lambda x, w: lax.scan(lambda h, w: (h + f(h, w), None), x, join(w))[0]  # noqa: E731
    assert {found.repeats for found in find_residuals(model, X, jnp.asarray(OTHERS))} == {repeats}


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


CHANGING = {
    "taking turns": lambda x: jnp.stack([W, W, (other := -jnp.asarray(W)), other]),
    "dt for each channel": lambda x: jnp.asarray(OTHERS[0])[:, None] * W,
    "a hypernetwork": lambda x: jnp.einsum("le,eij->lij", W[:, :3], OTHERS),
    "solved for each dt": lambda x: jnp.linalg.inv(jnp.eye(4) - DT[:, None, None] * W),
    "computed one by one": lambda x: jnp.stack([(jnp.asarray(W) + t) ** 2 for t in range(4)]),
    "solved, and then reset": lambda x: CHANGING["solved for each dt"](x).at[0].set(jnp.eye(4)),
    "solved, after a first": lambda x: jnp.vstack([W[None], CHANGING["solved for each dt"](x)[1:]]),
    "picked for each example": lambda x: jnp.asarray(normal(4, 2, 4, 4))[:, 1 * (x[:, 0, 0] > 0)],
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_scan_that_may_be_time_or_layers_needs_a_choice(name):
    def model(x):
        step = lambda h, own: (h + f(h + own[0], own[1]), None)  # noqa: E731
        return lax.scan(step, x, (x.swapaxes(0, 1), CHANGING[name](x)))[0]

    with pytest.raises(ValueError, match="tied layers, or the steps"):
        gated(model, X)
    assert_close(gated(model, X, where=lambda found: True, gates=[False] * 4), X)


@pytest.mark.parametrize(
    "pick",
    [
        lambda i: jnp.tensordot(jax.nn.one_hot(i, 3), OTHERS, 1),
        lambda i: jnp.where(i == 0, W, OTHERS[0]),
        lambda i: lax.switch(i, [lambda: jnp.asarray(W), lambda: jnp.asarray(OTHERS[0])]),
    ],
)
def test_a_scan_whose_counter_picks_the_weights_is_not_time(pick):
    model = over_time(lambda h, x, i: h + f(h + x, pick(i)), np.arange(4))
    assert len(find_residuals(model, X)) == 4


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


def test_a_residual_that_only_the_state_needs_is_listed():
    def model(x, state):
        h = x + f(x)
        return h, (h + f(h, -W)).mean()

    table = find_residuals(model, X, state=0.0)
    assert len(table) == 1 and "only the state needs it" in str(table)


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
