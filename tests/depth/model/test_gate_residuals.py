"""`gate_residuals` against the same model with each gate written out as a product."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreg
from jaxreg.analysis import find_residuals
from tests.depth.model.common import HALF, W, X, f, factors, gated, on
from tests.helpers import KEY, assert_close, needs_four_devices, normal

HERE = r"test_gate_residuals\.py:\d+"


def assert_same_with_gradients(got, want):
    def run(fn, *args):
        y, pullback = jax.vjp(fn, *args)
        return y, pullback(jnp.cos(y))

    assert_close(*jax.jit(lambda *args: (run(got, *args), run(want, *args)))(X, W), 2e-4)


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


tripled_gradient = jax.custom_jvp(lambda x: x)
tripled_gradient.defjvp(lambda x, t: (tripled_gradient(*x), 3 * t[0]))


def windows(x, w, g):
    h = x.swapaxes(0, 1).reshape(-1, 4)  # The examples alternate along the merged axis.
    gate = jnp.broadcast_to(g[0], (len(x), 4, 1)).swapaxes(0, 1).reshape(-1, 1) if g else 1
    return (h + f(h, w) * gate).reshape(4, -1, 4).swapaxes(0, 1)


def time_first(x, w, g):
    h = x.swapaxes(0, 1)
    return (h + on(g, 0, f(h, w).swapaxes(0, 1)).swapaxes(0, 1)).swapaxes(0, 1)


def scanned(x, w, g, reverse=False):
    def step(x, own):
        w, g = own
        x = x + on(g, 0, f(x, w))
        return x + on(g, 1, f(x, w.T)), x.sum()

    g = g and [jnp.stack(g[i::2][:: -1 if reverse else 1]) for i in range(2)]
    return lax.scan(step, x, (jnp.stack([w, -w]), g), reverse=reverse)[0]


def nested(x, w, g):
    g = g and [jnp.stack(g[i::4]) for i in range(4)]
    step = jax.checkpoint(lambda x, own: (scanned(x, *own), None))
    return lax.scan(step, x, (jnp.stack([w, w.T]), g))[0]


def shared_norm(x, w, g):
    h = jax.nn.standardize(x) @ w
    return x + on(g, 0, f(h, w)) + on(g, 1, f(h, -w))


def numbered_rows(x, w, g):
    rows = jnp.arange(len(x))
    x = x + on(g, 0, f(x, w)[rows, ::-1])
    return x + on(g, 1, f(x, w)[rows])


def two_streams(x, w, g):
    a, b = x[:, :2], x[:, 2:]
    a = a + on(g, 0, f(a * b, w))
    b = b + on(g, 1, f(a * b, w))
    return jnp.concatenate([a, b], 1)


def hidden(x):
    return checkpoint_name(x.reshape(len(x), -1), "stream").reshape(x.shape)


def pool(x):
    return lax.reduce_window(x, 0.0, lax.add, (1, 3, 1), (1, 1, 1), "SAME") / 3


def recurrent(x, w, g):
    return lax.scan(lambda h, x: (h + f(h + x, w),) * 2, x[:, 0], x.swapaxes(0, 1))[1].swapaxes(
        0, 1
    )


def each(fn):
    return lambda x, w, g: jax.vmap(lambda x, g: fn(x, w, g))(
        x, g and [jnp.broadcast_to(one, (len(x), 1, 1)) for one in g]
    )


def long_skip(x, w, g):
    h = jnp.sin(x)
    return x + f(h + on(g, 0, f(f(h, w), -w)), w)


def adapted(h, w):
    return h + h @ w[:, :1] @ w[:1]


def attend(queries, keys, values, bias=0.0):
    return jax.nn.softmax(queries @ keys.swapaxes(1, 2) + bias) @ values


def cross_attention(x, w, g):
    a, b = jnp.sin(x), jnp.cos(x)
    a = a + on(g, 0, attend(a, b, b))
    a = a + on(g, 1, f(a, w))
    return a * (b + on(g, 2, attend(b, a, a)))


def handed_on_in_a_scan(x, w, g):
    """Each layer leaves its last sum to the next, as with a fused add and norm."""

    def step(carry, own):
        h, (w, g) = carry[0] + carry[1], own
        h = h + on(g, 0, f(h, w))
        return (h, on(g, 1, f(h, w.T))), None

    g = g and [jnp.stack(g[i::2]) for i in range(2)]
    h, last = lax.scan(step, (x, jnp.zeros_like(x)), (jnp.stack([w, -w]), g))[0]
    return h + last


def handed_on_by_checkpoints(x, w, g):
    h, last = jax.checkpoint(lambda x: (x, on(g, 0, f(x, w))))(x)
    h, last = jax.checkpoint(lambda h, last: (h := h + last, on(g, 1, f(h, -w))))(h, last)
    return h + last


def shared_keys(x, w, g):
    keys = x @ w
    x = x + on(g, 0, attend(x, keys, keys))
    return x + on(g, 1, attend(x, keys, keys))


def value_residual(x, w, g):
    first = x @ w
    x = x + on(g, 0, attend(x, x, first))
    return x + on(g, 1, attend(x, x, 0.5 * first + 0.5 * (x @ w.T)))


def shared_bias(x, w, g):
    bias = x[:, :1] + w  # It has the size of the scores, and a gradient.
    for i, own in enumerate((w, -w)):
        x = x + on(g, 2 * i, attend(x @ own, x, x, bias)) + on(g, 2 * i + 1, f(x, own))
    return x


def learned_queries(x, w, g):
    queries = jnp.broadcast_to(w, x.shape)
    return queries + attend(queries, x, x)


# name: (gates, block(x, w, g))
BLOCKS = {
    "plain": (1, lambda x, w, g: x + on(g, 0, f(x, w))),
    "branch first": (1, lambda x, w, g: jax.nn.relu(on(g, 0, jax.nn.relu(x @ w)) + x)),
    "post-norm": (1, lambda x, w, g: jax.nn.standardize(x + on(g, 0, f(x, w)))),
    "hidden shortcut": (1, lambda x, w, g: hidden(x) + on(g, 0, f(x, w))),
    "pooling": (1, lambda x, w, g: x + on(g, 0, pool(x) - x)),
    "broadcast branch": (1, lambda x, w, g: x + on(g, 0, f(x.mean(1, keepdims=True), w))),
    "after a bias": (1, lambda x, w, g: x + w[0] + on(g, 0, f(x, w))),
    "parallel": (2, lambda x, w, g: x + on(g, 0, f(x, w)) + on(g, 1, f(x, -w))),
    "shared norm": (2, shared_norm),
    "two streams": (2, two_streams),
    "jit": (1, jax.jit(lambda x, w, g: x + on(g, 0, jax.jit(f)(x, w)))),
    "checkpoint": (1, jax.checkpoint(lambda x, w, g: x + on(g, 0, f(x, w)))),
    "checkpointed branch": (1, lambda x, w, g: x + on(g, 0, jax.checkpoint(f)(x, w))),
    "custom_vjp": (1, lambda x, w, g: x + on(g, 0, doubled_gradient(f(x, w)))),
    "custom_jvp": (1, lambda x, w, g: x + on(g, 0, jnp.sin(tripled_gradient(x @ w)))),
    "jaxreg's norm": (1, lambda x, w, g: x + on(g, 0, f(jaxreg.layer_norm(x), w))),
    "vmap": (1, each(lambda x, w, g: x + on(g, 0, jax.vmap(lambda x: w @ x)(x)))),
    "windows": (1, windows),
    "time first": (1, time_first),
    "numbered rows": (2, numbered_rows),
    "scan": (4, scanned),
    "reverse scan": (4, functools.partial(scanned, reverse=True)),
    "nested scans": (8, nested),
    "recurrent branch": (1, lambda x, w, g: x + on(g, 0, recurrent(x, w, None))),
    "long skip": (1, long_skip),
    "adapter in a block": (1, lambda x, w, g: x + on(g, 0, adapted(f(x, w), w))),
    "DeepNorm": (1, lambda x, w, g: jax.nn.standardize(1.5 * x + on(g, 0, f(x, w)))),
    "learned shortcut": (1, lambda x, w, g: w[0] * x + on(g, 0, f(x, w))),
    "subtracted": (1, lambda x, w, g: x - on(g, 0, f(x, w))),
    "added in place": (1, lambda x, w, g: x.at[:].add(on(g, 0, f(x, w)))),
    "added to one token": (1, lambda x, w, g: x.at[:, :1].add(on(g, 0, f(x[:, :1], w)))),
    "cross attention": (3, cross_attention),
    "handed on in a scan": (4, handed_on_in_a_scan),
    "handed on by checkpoints": (2, handed_on_by_checkpoints),
    "shared keys": (2, shared_keys),
    "value residual": (2, value_residual),
    "shared bias": (4, shared_bias),
    "cond in the branch": (1, lambda x, w, g: x + on(g, 0, lax.cond(w[0, 0] < 9, f, f, x, w))),
}
# name: (reason, block)
NEAR_MISSES = {
    "projected": ("projected", lambda x, w, g: x @ w + f(x, w)),
    "pooled": ("projected", lambda x, w, g: pool(x) + f(x, w)),
    "gated shortcut": ("projected", lambda x, w, g: jnp.tanh(x) * x + f(x, w)),
    "straight through": ("no gradient", lambda x, w, g: x + lax.stop_gradient(f(x, w) - x)),
    "backwards": ("subtracted from the branch", lambda x, w, g: f(x, w) - x),
    "learned queries": ("does not depend on x", learned_queries),
    "rounded": ("projected", lambda x, w, g: x.astype(int).astype(float) + f(x, w)),
    "no work": ("no matmul", lambda x, w, g: x + jnp.sin(x)),
    "LoRA": ("projected", lambda x, w, g: x @ w + x @ w[:, :1] @ w[:1]),
    "recurrence": ("scan over time", recurrent),
    "cond": ("inside cond", lambda x, w, g: lax.cond(w[0, 0] < 9, lambda: x + f(x, w), lambda: x)),
    "custom derivative": ("inside custom_jvp", lambda x, w, g: opaque(x, w)),
}
opaque = jax.custom_jvp(lambda x, w: x + f(x, w))
opaque.defjvp(lambda primals, tangents: (opaque(*primals), tangents[0]))


@pytest.mark.parametrize("name", BLOCKS)
def test_each_kind_of_residual_skips_rows(name):
    count, block = BLOCKS[name]
    assert len(find_residuals(block, X, W, None)) == count
    gates = np.stack([np.roll(HALF, i) for i in range(count)])
    # Some of these blocks use one weight twice, so they must be declared to be layers.
    options = {"gates": gates, "rate": 0.6, "mode": "subset", "where": lambda found: True}
    assert_same_with_gradients(
        lambda x, w: gated(block, x, w, None, **options),
        functools.partial(block, g=list(factors(gates, 0.6))),
    )


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_passed_over_with_its_line_and_reason(name):
    reason, block = NEAR_MISSES[name]
    with pytest.raises(ValueError, match=f"(?s)no residual sum.*{HERE}[^\n]*{reason}"):
        gated(block, X, W, None)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_branch_may_run_on_one_row(rows):
    def model(x, g=None):
        x = x + jnp.broadcast_to(W, x.shape)  # JAX leaves this out for one row.
        return x + on(g, 0, doubled_gradient(f(x)))

    gates = np.array([[True, False][:rows]])
    got = jax.jit(lambda x: gated(model, x, gates=gates, rate=0.5, mode="subset"))(X[:rows])
    assert_close(got, model(X[:rows], factors(gates, 0.5)))


def stack(x, weights):
    return lax.scan(lambda x, w: (x + f(x, w), None), x, weights)[0]


def unrolled(x, weights):
    return functools.reduce(lambda x, w: x + f(x, w), weights, x)


@pytest.mark.parametrize("mode", ["batch", "row", "subset"])
def test_a_key_draws_the_gates_of_scan_layers_whether_the_model_is_scanned_or_not(mode):
    weights, options = normal(3, 4, 4), {"mode": mode, "deterministic": False}
    rates = jaxreg.drop_rates(3, 0.7, schedule="timm")

    @jax.jit
    def run(x):
        layer = lambda w, x, scale: x + scale * f(x, w)  # noqa: E731
        want = jaxreg.scan_layers(KEY, layer, weights, x, rates=rates, **options)
        return want, [
            jaxreg.gate_residuals(KEY, model, x, weights, rate=0.7, **options)
            for model in (stack, unrolled)
        ]

    want, got = run(X)
    assert_close(got, [want, want])
    assert not np.allclose(want, stack(X, weights))


@pytest.mark.parametrize("rate", [0.5, jaxreg.staged(0.55), [0.5, 0.5]], ids=str)
@pytest.mark.parametrize("model", [stack, unrolled])
def test_a_subset_computes_fewer_rows_with_no_conditional_and_one_trace(model, rate):
    calls = []

    def counted(x):
        calls.append(len(x))
        return jax.nn.relu(model(x, normal(2, 4, 4)))

    program = str(jax.make_jaxpr(lambda x: gated(counted, x, rate=rate, mode="subset"))(X))
    assert set(re.findall(r"f32\[(\d+),4,4\] = tanh", program)) == {"2"}
    assert " cond[" not in program and calls == [4]


def test_a_scanned_model_does_not_grow_with_depth():
    def size(depth):
        run = functools.partial(gated, stack, rate=0.5, schedule="timm", mode="subset")
        return str(jax.make_jaxpr(run)(normal(64, 4), normal(depth, 4, 4))).count("\n")

    assert size(96) < 1.1 * size(24)


@pytest.mark.parametrize("model", [stack, unrolled])
def test_where_chooses_and_the_rates_count_only_the_chosen(model):
    weights, options = normal(3, 4, 4), {"where": lambda found: found.index != 1}
    want = X + f(X, weights[0]) / 0.8
    want = want + f(want, weights[1])
    assert_close(gated(model, X, weights, rate=[0.2, 0.6], gates=[True, False], **options), want)
    assert_close(gated(model, X, weights, rate=1.0, **options), X + f(X, weights[1]))


def test_inference_scales_only_under_the_original_scaling():
    options = {"deterministic": True, "key": None, "mode": "subset"}
    assert_close(gated(stack, X, W[None], **options), X + f(X))
    assert_close(gated(stack, X, W[None], scaling="original", **options), X + 0.8 * f(X))


def test_a_cast_does_not_hide_a_shortcut_and_the_dtype_stays():
    def model(x):
        return x.astype(jnp.bfloat16) + f(x).astype(jnp.bfloat16)

    got = gated(model, X, gates=[True], scaling="none")
    assert got.dtype == jnp.bfloat16 and (got == model(X)).all()


def test_a_mask_in_x_and_dropout_follow_their_rows():
    def model(x):
        h, mask = x
        for key in random.split(KEY):
            h = h + random.bernoulli(key, 0.5, h.shape) * mask.T[..., None].swapaxes(0, 1) * f(h)
        return h

    mask, gates = normal(4, 4) > 0, [HALF, [False] * 4]
    y = jax.jit(lambda x: gated(model, x, gates=gates, rate=0.5, mode="subset"))((X, mask))
    whole = factors(HALF, 0.5) * mask[..., None] * f(X)
    survives = np.asarray(y != X)
    assert_close(y, X + survives * whole)
    assert 0.2 < survives.sum() / np.count_nonzero(whole) < 0.8


@pytest.mark.parametrize("inside", [True, False])
def test_a_checkpoint_keeps_its_policy(inside):
    def branch(x):
        return f(x, normal(4, 7)) @ normal(7, 4)

    def saved(policy):
        wrap = functools.partial(jax.checkpoint, policy=policy)
        model = wrap(lambda x: x + branch(x)) if inside else lambda x: x + wrap(branch)(x)
        run = jax.jit(lambda x: gated(model, x, mode="subset", rate=0.5))
        kept = jax.eval_shape(lambda x: jax.vjp(run, x)[1], X)
        return sum(leaf.shape == (2, 4, 7) for leaf in jax.tree.leaves(kept))

    assert saved(jax.checkpoint_policies.dots_saveable) == 1
    assert saved(jax.checkpoint_policies.nothing_saveable) == 0


@pytest.mark.parametrize("policy", ["nothing_saveable", "dots_saveable"])
def test_a_checkpoint_hands_only_matmuls_from_one_conditional_to_the_next(policy):
    def layer(x, w):
        return x + jax.nn.gelu(x @ w) @ w.T

    def loss(w, gates):
        model = jax.checkpoint(layer, policy=getattr(jax.checkpoint_policies, policy))
        return gated(lambda x: model(x, w), X, mode="batch", rate=0.5, gates=gates).sum()

    w, gates = normal(4, 7), np.ones(1, bool)
    staged = jax.jit(jax.grad(loss)).lower(w, gates).as_text()
    results = re.findall(r"\}\) : \(tensor<i32>\) -> (.*)", staged)
    assert max(own.count("tensor<4x4x7xf32>") for own in results) == 1
    want = jax.grad(lambda w: (2 * layer(X, w) - X).sum())(w)
    assert_close(jax.jit(jax.grad(loss))(w, gates), want, 1e-4)


def normed(x, w, state):
    """A branch with a running mean, its count, and a flag that any call sets."""
    h = x @ w * state["scale"] + state["is_new"]
    count = state["count"] + 1
    mean = state["mean"] + (h.mean((0, 1)) - state["mean"]) / count
    return x + (h - h.mean(0)), state | {"mean": mean, "count": count, "is_new": jnp.array(False)}


def in_turn(x, weights, state, block=normed):
    new = []
    for w, own in zip(weights, state, strict=True):
        x, own = block(x, w, own)
        new.append(own)
    return x, new


def as_scan(x, weights, state):
    return lax.scan(lambda x, own: jax.checkpoint(normed)(x, *own), x, (weights, state))


@pytest.mark.parametrize("mode", ["batch", "subset"])
@pytest.mark.parametrize("form", ["plain", "checkpoint", "scan"])
def test_a_dropped_branch_keeps_its_state(form, mode):
    old = {"mean": W[0], "count": jnp.int32(3), "is_new": jnp.array(True), "scale": W[1]}
    state, model = [old, old], in_turn
    if form == "checkpoint":
        model = functools.partial(in_turn, block=jax.checkpoint(normed))
    elif form == "scan":
        state, model = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), old), as_scan
    gates, rows = ([False, True], slice(None)) if mode == "batch" else ([HALF & False, HALF], HALF)
    run = functools.partial(gated, model, X, jnp.stack([W, W]), mode=mode, rate=0.5)
    _, new = jax.jit(lambda gates: run(gates=gates, state=state))(jnp.array(gates))
    if form == "scan":
        new = [jax.tree.map(lambda leaf, i=i: leaf[i], new) for i in range(2)]
    # The flag is no statistic of the branch, and the branch reads it, so it moves on.
    assert_close(new, [old | {"is_new": False}, normed(X[rows], W, old)[1]])


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.checkpoint])
def test_a_random_stream_that_branches_share_moves_on(wrap):
    def block(x, count):
        return x + f(x) * random.normal(random.fold_in(KEY, count), x.shape), count + 1

    def model(x, state):
        return wrap(block)(*wrap(block)(x, state))

    assert gated(model, X, state=jnp.int32(5), gates=[True, False])[1] == 7


def test_a_dropped_branch_has_no_effects():
    calls = []

    def model(x):
        h = f(x)
        jax.debug.callback(calls.append, h.sum())
        return x + h

    run = jax.jit(lambda gates: gated(model, X, gates=gates))
    for gate in (False, True):
        run(np.array([gate]))
        jax.effects_barrier()
        assert len(calls) == gate


def pooled_over_rows(x):
    h = x.mean(0)
    return x * (h + f(h))


def unpadded(x):
    tokens = x.reshape(-1, 4)
    real = tokens[jnp.nonzero(tokens[:, 0] > 0, size=2 * len(x))[0]]
    return real + f(real)


ERRORS = {
    "no axis that provably holds each example": (pooled_over_rows, {"mode": "row"}),
    r"shape \(8, 4\), has no axis": (unpadded, {"mode": "row"}),
    "changes the shape of state": (lambda x, state: (x + (h := f(x)), -h), {"state": 0.0}),
    "a gate of jaxreg's already": (lambda x: gated(lambda x: x + f(x), x, mode="row"), {}),
    "chooses no residual": (lambda x: x + f(x), {"where": lambda found: False}),
    "group=2 does not divide": (lambda x: x + f(x), {"group": 2}),
}


@pytest.mark.parametrize("message", ERRORS)
def test_what_cannot_be_done_is_an_error_with_a_line(message):
    model, options = ERRORS[message]
    with pytest.raises(ValueError, match=f"(?s){message}") as error:
        jax.eval_shape(lambda x: gated(model, x, **options), X)
    assert re.search(HERE, str(error.value))


@pytest.mark.parametrize(
    "bad", [{"rate": [0.1, 0.2]}, {"rate": 2}, {"where": [0]}, {"mode": "layers"}, {"group": 0}]
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(bad))}"):
        gated(stack, X, W[None], **bad)


def test_the_table():
    def model(x):
        with jax.named_scope("encoder"):
            x = stack(x, normal(2, 4, 4))
        return f(x) + f(x)

    found = find_residuals(model, jax.ShapeDtypeStruct((2, 4), jnp.float32))
    assert [(r.index, r.steps, r.share) for r in found] == [(0, (0,), 0.25), (1, (1,), 0.25)]
    pattern = (
        rf"(?s)1 +25.0% +2x4 +apart +\S*{HERE}[^\n]*encoder \(step 1\)\n"
        rf"The scan at \S*{HERE}[^\n]* can run at fixed depth.\nPassed over:\n- 1 at \S*{HERE}"
    )
    assert re.search(pattern, str(found))


@needs_four_devices
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_on_a_mesh_rows_stay_on_their_device(kind):
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
    mesh, x = jax.make_mesh((4,), ("data",), axis_types=types), normal(8, 4, 4)

    def model(x):
        shortcut = lax.with_sharding_constraint(x, P("data")) if kind == "auto" else x
        return stack(shortcut + jax.nn.relu(x @ W), 0 * W[None])

    def run(x):
        return gated(model, x, rate=0.5, mode="subset", axis_name="data")

    if kind == "manual":
        run = jax.shard_map(run, in_specs=P("data"), out_specs=P("data"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(x, NamedSharding(mesh, P("data")))
        compiled = jax.jit(run).lower(placed).compile()
        y = np.asarray(compiled(placed))
    kept = (y != np.asarray(x)).any((1, 2))
    assert (kept.reshape(4, 2).sum(1) == 1).all()
    assert_close(y, x + factors(kept, 0.5) * jax.nn.relu(x @ W))
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
