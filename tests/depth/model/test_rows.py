"""A branch on fewer rows equals masking, or the model's own code on those rows, or is masked."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import jaxreg
from jaxreg.analysis import find_residuals, skip_report
from tests.depth.model.common import HALF, W, X, f, factors, gated, work
from tests.helpers import KEY, assert_close, normal

TABLE, NEIGHBOURS = normal(6, 4, 4), np.array([[1, 2, 3, 0]] * 4)
THIRD = jnp.array(3)
subset = functools.partial(gated, mode="subset", rate=0.5, gates=HALF[None])


def with_gradients(fn):
    def run(x, w):
        y, pullback = jax.vjp(fn, x, w)
        return y, pullback(jnp.cos(y))

    return jax.jit(run)(X, W)


@jax.custom_vjp
def product(h, w):
    return h @ w


product.defvjp(
    lambda h, w: (h @ w, (h, w)),
    lambda saved, g: (3 * g @ saved[1].T, jnp.einsum("bni,bnj->ij", saved[0], g)),
)


def recurrence(h, w):
    def step(state, token):
        return (f(state + token, w) * TABLE[: len(h), 0],) * 2

    return lax.scan(step, jnp.zeros((len(h), 4)), h.swapaxes(0, 1))[1].swapaxes(0, 1)


def pool_and_convolve(h, w):
    h = lax.conv_general_dilated(h, w[..., None], (1,), "SAME")
    return jnp.pad(h, ((0, 0), (1, 0), (0, 0)))[:, :-1] * jnp.fft.fft(h).real


APART = {
    "a table by position": lambda h, w: f(h * TABLE[jnp.arange(len(h)) % 2], w),
    "the start of a table": lambda h, w: f(h * TABLE[: len(h)], w),
    "an array in a closure": lambda h, w: f(h * X[::-1], w),
    "the batch size as a number": lambda h, w: f(h, w) / len(h),
    "dropout": lambda h, w: f(h, w) * random.bernoulli(KEY, 0.5, h.shape),
    "jaxreg's dropout": lambda h, w: jaxreg.dropout(KEY, f(h, w), rate=0.5, deterministic=False),
    "a tiled token": lambda h, w: f(jnp.concatenate([jnp.tile(w[:1], (len(h), 1, 1)), h], 1), w)[
        :, :4
    ],
    "sorts and sums": lambda h, w: jnp.cumsum(jnp.sort(f(h, w)), 1) * lax.top_k(h, 1)[0],
    "a lookup in each row": lambda h, w: jnp.take_along_axis(f(h, w), h.argsort(1), 1),
    "a scatter in each row": lambda h, w: jax.vmap(lambda h: h.at[h[0].argmax()].add(1))(f(h, w)),
    "a solve": lambda h, w: jax.scipy.linalg.solve_triangular(f(h, w) + 3 * jnp.eye(4), h),
    "merged tokens": lambda h, w: f(h.reshape(-1, 4), w).reshape(h.shape),
    "a convolution": pool_and_convolve,
    "a recurrence": recurrence,
    "a custom gradient": lambda h, w: product(h, w) * TABLE[: len(h)],
    "a custom gradient of a table": lambda h, w: product(TABLE[: len(h)], w) * product(h, w),
    "a custom tangent": lambda h, w: jax.nn.softplus(jax.nn.relu(h @ w)) * TABLE[: len(h)],
}


@pytest.mark.parametrize("name", APART)
def test_a_branch_that_treats_examples_apart_equals_masking(name):
    branch = APART[name]
    model = lambda h, w: h + branch(h, w)  # noqa: E731
    assert [found.rows for found in find_residuals(model, X, W)] == ["apart"]
    got = with_gradients(functools.partial(subset, model))
    assert_close(got, with_gradients(lambda h, w: h + factors(HALF, 0.5) * branch(h, w)), 1e-4)
    if "table" not in name:
        assert work(functools.partial(subset, model), X, W) == work(model, X, W) / 2


def test_a_second_derivative_keeps_the_custom_rules():
    def curvature(model):
        loss = lambda w: (model(X, w) ** 2).sum()  # noqa: E731
        return jax.jit(jax.grad(lambda w: (jax.grad(loss)(w) ** 2).sum()))(W)

    branch = lambda h, w: jax.nn.relu(h @ w) ** 2  # noqa: E731
    got = curvature(functools.partial(subset, lambda h, w: h + branch(h, w)))
    assert_close(got, curvature(lambda h, w: h + factors(HALF, 0.5) * branch(h, w)), 1e-3)


def routed(h, w, capacity):
    """Tokens beyond the capacity are lost."""
    tokens = h.reshape(-1, 4)
    room = capacity(len(tokens))
    chosen = jnp.argsort(-(tokens @ w)[:, 0])[:room]
    return (jnp.zeros_like(tokens).at[chosen].set(f(tokens[chosen], w)) * room).reshape(h.shape)


def on_the_host(h, w):
    scale = jax.pure_callback(np.cos, jax.typeof(h), lax.stop_gradient(h))
    return f(h, w) * scale


MIXED = {
    "batch norm": lambda h, w: jax.nn.standardize(f(h, w), (0, 1)),
    "jaxreg's batch norm": lambda h, w: jaxreg.layer_norm(f(h, w), axis=(0, 1)),
    "a least capacity": functools.partial(routed, capacity=lambda n: max(4, n // 4)),
    "a greatest capacity": functools.partial(routed, capacity=lambda n: min(6, n)),
    "a rounded capacity": functools.partial(routed, capacity=lambda n: -(-n // 24) * 8),
    "another program": lambda h, w: f(h - h.mean(0), w) if len(h) < 4 else f(h, w) + h.max(0),
    "its own numbering": lambda h, w: f(h, w)[jnp.arange(len(h)), ::-1],
    "a callback": on_the_host,
    "an expert's bias for each sorted token": lambda h, w: (
        f(h, w) + jnp.asarray(W)[h[:, 0].argmax(-1)[jnp.argsort(h[:, 0, 0])], None]
    ),
    "a large table that each trace builds": lambda h, w: jax.nn.standardize(
        f(h, w) * jnp.cos(np.arange(2**17, dtype=np.float32))[:4], 0
    ),
    "the same positions in each row": lambda h, w: jax.nn.standardize(
        f(h, w) * jnp.asarray(TABLE[0, :3])[jnp.tile(jnp.arange(4) % 3, (len(h), 1))], 0
    ),
}


@pytest.mark.parametrize("name", MIXED)
@pytest.mark.parametrize("kept", [HALF, np.arange(4) == 2], ids=["two", "one"])
def test_a_branch_that_mixes_runs_as_its_own_code_on_the_kept_rows(name, kept):
    branch, rate = MIXED[name], 1 - kept.mean()

    def model(h, w):
        h = jnp.sin(h)
        return h + branch(h, w)

    def by_hand(h, w):
        h = jnp.sin(h)
        return h.at[kept].add(branch(h[kept], w) / (1 - rate))

    assert [found.rows for found in find_residuals(model, X, W)] == ["mixed"]
    run = functools.partial(subset, model, gates=kept[None], rate=rate)
    if kept is HALF:
        assert_close(with_gradients(run), with_gradients(by_hand), 1e-4)
    else:
        assert_close(*jax.jit(lambda *args: (run(*args), by_hand(*args)))(X, W), 1e-4)


def flat_neighbours(h, w):
    places = NEIGHBOURS + jnp.arange(len(h))[:, None] * 4
    return f(h.reshape(-1, 4)[places], w)


MASKED = {
    "flat neighbours": flat_neighbours,
    "edges in a closure": lambda h, w: jax.ops.segment_sum(
        f(h, w)[np.array([0, 1, 3])], np.array([3, 0, 0]), len(h)
    ),
    "one-hot edges": lambda h, w: jnp.einsum(
        "ab,bnd->and", jax.nn.one_hot(NEIGHBOURS[0][: len(h)], len(h)), f(h, w)
    ),
    "a running count of the rows": lambda h, w: (
        f(h - h.mean(0), w) * jnp.cumsum(jnp.ones(len(h)))[:, None, None]
    ),
    "a scale for each member of an ensemble": lambda h, w: (
        jax.nn.relu(h.reshape(2, -1, 4, 4) @ w) * W[:2, None, None]
    ).reshape(h.shape),
    "a matrix for each member": lambda h, w: jax.vmap(f)(
        h.reshape(2, -1, 4, 4), jnp.stack([w, -w])
    ).reshape(h.shape),
    "a position for each frame": lambda h, w: f(h.reshape(-1, 2, 4, 4) + X[:2], w).reshape(h.shape),
    "counted rows of a closure": lambda h, w: f(h - h.mean(0), w) * X[jnp.arange(len(h)), :1],
    "the first rows of a closure": lambda h, w: f(h - h.mean(0), w) * X[: len(h)],
    "counted rows of an activation": lambda h, w: (
        f(h - h.mean(0), w) * jax.nn.relu(X @ W)[jnp.arange(len(h)), h[:, 0].argmax(-1)][:, None]
    ),
    "the first rows of a long closure": lambda h, w: (
        f(h - h.mean(0), w) * jnp.tile(X, (5, 1, 1))[: len(h)]
    ),
    "an ensemble's weights for each row": lambda h, w: (
        f(h - h.mean(0), w) * jnp.repeat(W[:2], len(h) // 2, 0)[:, None]
    ),
    "the first rows of a long mask": lambda h, w: jax.nn.standardize(
        f(h, w) * (jnp.tile(X, (2, 1, 1)) > 0)[: len(h)], 0
    ),
    "rows that NumPy cut, for a map": lambda h, w: lax.map(
        lambda own: f(own[0], w) * own[1], (h, np.arange(20, dtype=np.float32)[: len(h)])
    ),
    "a closure that is split by the batch": lambda h, w: (
        f(h - h.mean(0), w) * f(jnp.asarray(X)).reshape(len(h), -1, 2).mean(1)[:, None, :1]
    ),
    "a closure's rows in a map": lambda h, w: lax.map(
        lambda i: f(h[i], w) * jnp.asarray(X)[i], jnp.arange(len(h))
    ),
    "a closure's rows in a Python loop": lambda h, w: jnp.stack(
        [f(row, w) * jnp.asarray(X)[i] for i, row in enumerate(h)]
    ),
    "a closure's rows in a while loop": lambda h, w: lax.while_loop(
        lambda own: own[0] < len(h),
        lambda own: (own[0] + 1, own[1].at[own[0]].mul(jnp.asarray(X)[own[0]])),
        (0, f(h, w)),
    )[1],
    "a closure's rows by a one-hot": lambda h, w: (
        f(h - h.mean(0), w) * (jax.nn.one_hot(jnp.arange(len(h)), 4) @ W)[:, None]
    ),
    "a closure's rows by a ranking": lambda h, w: (
        f(h, w) * jnp.asarray(X)[lax.top_k(h[:, 0, 0], 2)[1]].sum(0)
    ),
    "a closure's rows in sorted order": lambda h, w: (
        f(h, w) * jnp.asarray(X)[jnp.argsort(h[:, 0, 0])]
    ),
    "a vector for each half": lambda h, w: (
        f(h - h.mean(0), w) * jnp.where(jnp.arange(len(h))[:, None, None] < 2, W[0], W[1])
    ),
    "numbers that NumPy picks in a loop": lambda h, w: jnp.stack(
        [f(row, w) * W[0, i % 4] for i, row in enumerate(h)]
    ),
    "an array for a padded batch": lambda h, w: (
        jnp.pad(f(h, w), ((0, 20 - len(h)), (0, 0), (0, 0))) * np.tile(X, (5, 1, 1))
    )[: len(h)],
    "a distribution for each row": lambda h, w: (
        f(h - h.mean(0), w) * random.gamma(KEY, jnp.tile(abs(W[0]), 5)[: len(h)])[:, None, None]
    ),
    "each row's own score in a bank": lambda h, w: (
        f(h, w) * jnp.diagonal(h[:, 0] @ np.tile(W, 5))[:, None, None]
    ),
    "that, by a mask": lambda h, w: (
        f(h - h.mean(0), w) * (h[:, 0] @ np.tile(W, 5) * jnp.eye(len(h), 20)).sum(1)[:, None, None]
    ),
    "added to the start of an array": lambda h, w: (
        jnp.tile(X, (5, 1, 1)).at[: len(h)].add(f(h, w))[: len(h)]
    ),
    "one index from outside": lambda h, w: f(h - h[THIRD], w),
    "a number of valid rows": lambda h, w: (
        f(h, w) - (f(h, w) * (jnp.arange(len(h)) < THIRD)[:, None, None]).sum(0) / THIRD
    ),
    "a fixed batch size": lambda h, w: jax.nn.standardize(f(h * X, w), 0),
    "a fixed batch size beside -1": lambda h, w: jax.nn.standardize(
        f(h, w).reshape(4, -1, 2).cumsum(1).reshape(h.shape), 0
    ),
    "that, as the same shape": lambda h, w: (
        f(h - h.mean(0), w).reshape(4, -1, 4).cumsum(1).reshape(h.shape)
    ),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_branch_that_is_neither_is_masked_and_the_report_says_so(name):
    branch = MASKED[name]
    model = lambda h, w: h + branch(h, w)  # noqa: E731
    table = find_residuals(model, X, W)
    assert table[0].rows == "masked" and "Masked in row and subset mode" in str(table)
    got = jax.jit(functools.partial(subset, model))(X, W)
    assert_close(got, X + factors(HALF, 0.5) * branch(X, W))
    report = skip_report(lambda key: subset(model, X, W, gates=None, key=key), KEY)
    assert len(report.reasons) == 1 and "could not be proved" in report.reasons[0]


@pytest.mark.parametrize("around", ["scan", "checkpoint"])
def test_row_numbers_from_outside_pick_the_right_rows(around):
    def block(h, rows):
        return h + (h[rows, 0] @ jnp.ones((1, 1)))[:, None]

    def model(h):
        rows = jnp.arange(len(h))
        if around == "checkpoint":
            return jax.checkpoint(block)(h, rows)
        return lax.scan(lambda h, _: (block(h, rows), None), h, length=1)[0]

    x = jnp.array([1.0, 10, 100, 1000])[:, None, None]
    y = jax.jit(lambda x: subset(model, x, gates=[[False, True, False, True]]))(x)
    assert y.ravel().tolist() == [1, 30, 100, 3000]


def test_indices_in_x_are_not_taken_for_places_in_the_subset():
    def model(x):
        h, partners = x
        return h + f(h[partners])

    partners = jnp.array([3, 2, 1, 0])
    got = jax.jit(lambda x: subset(model, x))((X, partners))
    assert_close(got, X + factors(HALF, 0.5) * f(X[partners]))


def test_the_last_token_of_each_example_still_has_rows():
    def model(h):
        h = h[jnp.arange(len(h)), -1]
        return h + f(h)

    assert_close(subset(model, X), X[:, -1] + 2 * HALF[:, None] * f(X[:, -1]))


@pytest.mark.parametrize("mixes", [False, True])
def test_many_rates_need_few_sizes_and_few_traces(mixes):
    calls, weights = [], normal(40, 4, 4)

    def model(h):
        calls.append(len(h))
        for w in weights:
            y = product(h, w)
            h = h + (y - y.mean(0) if mixes else y)
        return h

    x = normal(128, 1, 4)
    run = functools.partial(gated, model, mode="subset", rate=0.4, schedule="timm")
    done = work(run, x)
    assert len(calls) <= (9 if mixes else 1)
    assert 0.8 <= done / work(model, x) <= 0.835


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize("mode", ["subset", "row"])
def test_a_cache_is_written_for_the_kept_rows_alone(mode, mixes):
    def model(h, state):
        cache = lax.dynamic_update_slice(state["cache"], f(h[:, :1]), (0, state["place"], 0))
        y = f(cache * h)
        return h + (y + 0 * y.mean(0) if mixes else y), {
            "cache": cache,
            "place": state["place"] + 1,
        }

    state = {"cache": X[::-1], "place": jnp.int32(2)}
    y, new = jax.jit(lambda state: subset(model, X, state=state, mode=mode))(state)
    whole, written = model(X, state)
    kept = HALF[:, None, None]
    assert_close(y, X + 2 * kept * (whole - X))
    assert_close(new, {"cache": jnp.where(kept, written["cache"], state["cache"]), "place": 3})


@pytest.mark.parametrize("source", ["a mask in x", "the batch size"])
def test_a_sum_over_some_rows_is_never_divided_by_the_count_of_all(source):
    def model(x, gate=1.0):
        h, mask = x
        count = (mask if source == "a mask in x" else jnp.ones(mask.shape)).sum()

        def layer(h, w):
            y = f(h, w)
            return h + gate * (y - y.sum((0, 1)) / count), None

        return lax.scan(layer, h, TABLE[:2])[0]

    x = X, np.ones((4, 4, 1), np.float32)
    assert [found.rows for found in find_residuals(model, x)] == ["masked"] * 2
    got = jax.jit(lambda x: subset(model, x, gates=[HALF, HALF]))(x)
    assert_close(got, model(x, factors(HALF, 0.5)))


SHARES = {
    "of a mask": lambda mask: mask / mask.sum(),
    "of ones": lambda mask: (ones := jnp.ones(mask.shape)) / ones.sum(),
    "of noise": lambda mask: (noise := random.uniform(KEY, mask.shape)) / noise.sum(),
    "in constant rows": lambda mask: np.full(mask.shape, 1 / mask.size, np.float32),
    "of the batch": lambda mask: mask / mask.size,
    "in a constant": lambda mask: np.full(4, 1 / mask.size, np.float32),
}


@pytest.mark.parametrize("name", SHARES)
def test_weights_that_hold_a_total_over_the_batch_are_not_gathered(name):
    def model(x, gate=1.0):
        shares = SHARES[name](x[1])
        layer = lambda h, w: (h + gate * ((y := f(h, w)) - (y * shares).sum((0, 1))), None)  # noqa: E731
        return lax.scan(layer, x[0], TABLE[:2])[0]

    x = X, np.ones((4, 4, 1), np.float32)
    got = jax.jit(lambda x: subset(model, x, gates=[HALF, HALF]))(x)
    assert_close(got, model(x, factors(HALF, 0.5)))


def test_a_branch_that_mixes_may_read_a_mask_and_the_stream_of_another():
    def model(x):
        layer = lambda h, w: (h + jax.nn.standardize(f(h, w) * (1 - x[1]), 0), None)  # noqa: E731
        return lax.scan(layer, jax.nn.standardize(x[0], 0), TABLE[:2])[0]

    assert [found.rows for found in find_residuals(model, (X, X))] == ["mixed"] * 2


@pytest.mark.parametrize(
    "gather",
    [
        lambda index, y: jnp.eye(len(y))[index] @ y,
        lambda index, y: (index[:, None] == np.arange(len(y))) @ y,
        lambda index, y: y[jnp.sort(index[:, None], 1)[:, 0]],
        lambda index, y: jax.nn.one_hot(index, 9)[:, : len(y)] @ y,
        lambda index, y: y[jax.nn.one_hot(index, 9).argmax(1)],
        lambda index, y: y[(index + y[:, 0] / 9).round().astype(int)],
        lambda index, y: lax.fori_loop(0, 2, lambda _, y, i=1.0 * index: y[i.astype(int)], y),
        lambda index, y: y[(index[:, None] @ jnp.ones(1)).astype(int)],
    ],
)
def test_indices_into_the_batch_are_followed_in_any_form(gather):
    model = lambda x: x[0] + gather(x[1], f(x[0]))  # noqa: E731
    x = W, np.array([3, 0, 0, 1])
    assert_close(subset(model, x), W + factors(HALF, 0.5)[:, 0] * gather(x[1], f(W)))


def test_neighbours_that_a_branch_picks_from_an_adjacency_are_places_in_the_whole_batch():
    branch = lambda h, edges: f(h)[lax.top_k(edges, 1)[1][:, 0]]  # noqa: E731
    got = subset(lambda x: x[0] + branch(*x), (X, W))
    assert_close(got, X + factors(HALF, 0.5) * branch(X, W))


def test_a_callback_that_is_handed_a_closure_with_a_row_for_each_example_is_masked():
    branch = lambda h: jax.pure_callback(lambda a, c: a * c[: len(a)], jax.typeof(h), h, X)  # noqa: E731
    assert_close(subset(lambda h: h + branch(h), X), X + factors(HALF, 0.5) * X * X)


def test_a_branch_may_mix_the_examples_in_groups():
    norm = jax.vmap(lambda group: group - group.mean(0) + W[0])
    model = lambda h: h + norm(f(h).reshape(-1, 2, 4, 4)).reshape(h.shape)  # noqa: E731
    assert find_residuals(model, X)[0].rows == "mixed"


def test_a_branch_that_mixes_may_count_the_tokens_of_a_mask():
    model = lambda x: x[0] + f(x[0] - (x[0] * x[1]).sum((0, 1)) / x[1].sum())  # noqa: E731
    assert find_residuals(model, (X, X[..., :1] > 0))[0].rows == "mixed"


def test_experts_may_share_their_norm_with_a_parallel_branch():
    def model(h):
        normed = jax.nn.standardize(h)
        slots = jax.nn.one_hot(f(normed).argmax(-1), 4)
        experts = jnp.einsum("bne,ed->bnd", slots, f(jnp.einsum("bne,bnd->ed", slots, normed)))
        return h + experts + f(normed, -W)

    assert [found.rows for found in find_residuals(model, X)] == ["mixed", "apart"]


def test_a_router_may_leave_out_padding():
    def model(x):
        h, mask = x
        chosen = jax.nn.one_hot(f(h).argmax(-1), 4) * mask
        return h + f(h) * chosen * (chosen.cumsum(0).astype(int) < 2)

    assert find_residuals(model, (X, np.ones((4, 4, 1), np.float32)))[0].rows == "mixed"


def test_a_branch_that_mixes_may_mask_by_lengths():
    def model(x):
        h, lengths = x
        mask = (jnp.arange(4) < lengths[:, None])[..., None]
        return h + jax.nn.standardize(f(h), (0, 1), where=mask)

    assert find_residuals(model, (X, np.full(4, 3)))[0].rows == "mixed"


def test_a_branch_that_mixes_may_look_up_its_tokens_and_positions():
    def model(x):
        h, tokens = x
        return h + jax.nn.standardize(f(h + jnp.asarray(W)[tokens]) * jnp.cos(tokens)[..., None], 0)

    assert find_residuals(model, (X, np.zeros((4, 4), np.int32)))[0].rows == "mixed"


@pytest.mark.parametrize(
    ("rule", "rows"),
    [
        (lambda y, g: jnp.hstack([g[:, :2], y[:, 2:]]), "mixed"),
        (lambda y, g: jnp.clip(g + y, -1, 1), "mixed"),
        (lambda y, g: g.at[:, 0].add(y[:, 0]), "mixed"),
        (lambda y, g: jnp.where(g > 0, 1.0, -1.0), "mixed"),
        (lambda y, g: jnp.exp(g), "mixed"),
        (lambda y, g: jnp.take(g, jnp.array([0, 1, 2, 9]), axis=1, fill_value=1.0), "mixed"),
        (lambda y, g: jnp.maximum(abs(g), 0.1), "mixed"),
        (lambda y, g: lax.scan(lambda c, _: (c * y + g, None), g, length=2)[0], "apart"),
        (lambda y, g: lax.scan(lambda c, _: (c * g + y, None), g, length=2)[0], "mixed"),
        (lambda y, g: jnp.clip(g * y, -1, 1), "apart"),
        (lambda y, g: jnp.where(y > 0, g, 0), "apart"),
    ],
)
def test_a_rule_that_gives_a_gradient_of_its_own_is_not_called_apart(rule, rows):
    custom = jax.custom_vjp(lambda y: y)
    custom.defvjp(lambda y: (y, y), lambda y, g: (rule(y, g),))
    assert find_residuals(lambda h: h + custom(f(h)), X)[0].rows == rows


def test_a_rule_that_sums_more_than_zeros_over_the_examples_is_not_called_apart():
    custom = jax.custom_vjp(lambda h, w: h * w)
    custom.defvjp(
        lambda h, w: (h * w, (h, w)),
        lambda own, g: (g * own[1], (g * own[0]).sum(0) / (g * g + 1).sum(0)),
    )
    assert find_residuals(lambda h: h + custom(f(h), W), X)[0].rows == "mixed"


def test_a_rule_that_weighs_the_gradient_of_a_weight_by_the_examples_is_not_called_apart():
    hook = jax.custom_vjp(lambda w, h: w)
    hook.defvjp(lambda w, h: (w, h), lambda h, g: (jnp.einsum("bni,bnj->ij", h, h @ g), None))
    assert find_residuals(lambda h: h + f(h, hook(jnp.asarray(W), h)), X)[0].rows == "mixed"


@pytest.mark.parametrize(
    ("given", "rule"),
    [(NEIGHBOURS[0], lambda index, g: g[index]), (X, lambda scale, g: g * scale)],
    ids=["indices", "rows of a closure"],
)
def test_what_only_a_backward_rule_reads_may_depend_on_the_whole_batch(given, rule):
    custom = jax.custom_vjp(lambda y, _: y)
    custom.defvjp(lambda y, own: (y, own), lambda own, g: (rule(own, g), None))
    branch = lambda h, w: custom(f(h, w), given)  # noqa: E731
    got = with_gradients(functools.partial(subset, lambda h, w: h + branch(h, w)))
    assert_close(got, with_gradients(lambda h, w: h + factors(HALF, 0.5) * branch(h, w)), 1e-4)


def test_a_rule_that_gives_the_examples_a_share_of_a_weights_gradient_is_not_called_apart():
    hook = jax.custom_vjp(lambda w, h: w)
    hook.defvjp(lambda w, h: (w, h), lambda h, g: (g, h * g.sum()))
    assert find_residuals(lambda h: h + f(h, hook(jnp.asarray(W), h)), X)[0].rows == "mixed"


@pytest.mark.parametrize(
    "add", [lambda old, i: old.at[i].add(1), lambda old, i: old + jnp.bincount(i.ravel(), length=4)]
)
def test_a_count_of_integers_in_the_state_is_no_index(add):
    def model(h, state):
        y = f(h)
        return h + y, add(state, y.argmax(-1))

    assert find_residuals(model, X, state=np.zeros(4, np.int32))[0].rows == "mixed"


def test_a_flat_count_for_each_example_follows_the_gates_of_its_mean():
    def model(h, state):
        y, count = f(h), state[0] + 1
        return h + y, (count, state[1] + (y - state[1]) / count.reshape(len(h), -1, 1))

    _, (count, mean) = subset(model, X, state=(jnp.zeros(16), jnp.zeros_like(X)))
    assert_close((count, mean), (HALF.repeat(4).astype(float), factors(HALF, 0.0) * f(X)))


def test_state_that_is_written_by_slots_is_not_taken_to_be_in_the_order_of_the_examples():
    def model(x, state):
        y = f(x[0])
        return x[0] + y, state.at[x[1]].set(y)

    with pytest.raises(ValueError, match="entries of single examples"):
        subset(model, (X, np.array([1, 0, 3, 2])), state=X)


ROW = lambda y: jnp.arange(len(y))[:, None]  # noqa: E731
LOADS = {
    "by row and expert": lambda old, y: old.at[ROW(y), y.argmax(-1)].add(1.0),
    "in new zeros": lambda old, y: old + jnp.zeros_like(old).at[ROW(y), y.argmax(-1)].add(1.0),
}
STRAY = {
    "a flat count": lambda old, y: (
        old.ravel().at[4 * ROW(y) + y.argmax(-1)].add(1.0).reshape(old.shape)
    ),
    "a segment sum": lambda old, y: jax.ops.segment_sum(y.reshape(-1, 4), ROW(y).repeat(4), len(y)),
    "a longer buffer": lambda old, y: old.at[: len(y)].add(y[:, 0, 0]),
    "a score for each view": lambda old, y: y.reshape(2, -1, 16).mean(-1),
    "a score for half of the views": lambda old, y: y[: len(y) // 2].mean(1)[:, :1] * old[:1],
    "one example's views": lambda old, y: y[0, 0, :1] * old,
    "a buffer for a total of each": lambda old, y: lax.dynamic_update_slice(
        old, jnp.zeros(len(y)).at[y[:, 0, 0].argsort()].add(y[:, 0, 0]), [0]
    ),
    "a running mean, by chunks": lambda old, y: (
        old + lax.map(lambda row: row.mean(0), y, batch_size=2)
    ),
    "a product of rows": lambda old, y: jnp.tril(jnp.ones((len(y),) * 2)) @ y[:, 0],
}
TOTALS = {
    "a histogram": lambda old, y: old.at[y.argmax(-1), 0].add(1.0),
    "a median": lambda old, y: jnp.median(y, 0),
    "a covariance": lambda old, y: old + jnp.einsum("bni,bnj->ij", y, y),
}


@pytest.mark.parametrize("name", LOADS | STRAY | TOTALS)
def test_a_total_for_each_example_follows_its_gate_or_is_refused(name):
    def model(h, state):
        y = f(h)
        return h + y, (LOADS | STRAY | TOTALS)[name](state, y)

    old = jnp.zeros(15) if "buffer" in name else jnp.asarray(W[:2, :2] if "view" in name else W)
    run = jax.jit(lambda old: subset(model, X, state=old, mode="row", execution="mask")[1])
    if name in STRAY:
        with pytest.raises(ValueError, match="entries of single examples"):
            run(old)
    else:
        moves = HALF[:, None] | (name in TOTALS)
        assert_close(run(old), jnp.where(moves, model(X, old)[1], old))


@pytest.mark.parametrize("count", [lambda mask: mask.sum(), lambda mask: mask.size])
def test_a_running_mean_is_never_divided_by_a_count_of_more_rows_than_it_sums(count):
    def model(x, state):
        total = state["count"] + count(x[1])

        def layer(h, own):
            y = jnp.tanh(100 + f(h, own[0]))  # All ones.
            return h + y, (own[1] * state["count"] + y[..., 0].sum()) / total

        h, means = lax.scan(layer, x[0], (TABLE[:2], state["means"]))
        return h, {"count": total, "means": means}

    state = {"count": jnp.zeros(()), "means": jnp.zeros(2)}
    _, new = subset(model, (X, np.ones((4, 4), np.float32)), state=state, gates=[HALF, HALF])
    assert_close(new["means"], np.ones(2))


def test_a_count_of_examples_that_mixing_branches_share_is_not_made_anew():
    def model(h, state):
        count = state + len(h)
        h = h + f(h - h.sum(0) / count)
        return h + f(h - h.sum(0) / count, -W), count

    assert [found.rows for found in find_residuals(model, X, state=0.0)] == ["masked"] * 2


def test_an_empty_part_of_a_branch_keeps_its_shape():
    branch = lambda h: jnp.concatenate([*jnp.split(f(h), [0], 1), f(h)[:, 4:]], 1)  # noqa: E731
    got = jax.jit(lambda x: subset(lambda h: h + branch(h), x))(X)
    assert_close(got, X + factors(HALF, 0.5) * f(X))


@pytest.mark.parametrize("mode", ["row", "subset"])
def test_a_device_with_one_row_drops_it_though_other_devices_keep_theirs(mode):
    def model(h, state):
        y = f(h)
        return h + y, {"cache": y, "mean": lax.pmean(y.mean(), "data")}

    def on_device(x, kept):
        state = {"cache": jnp.zeros_like(x), "mean": jnp.zeros(())}
        return subset(model, x, mode=mode, gates=kept, state=state, axis_name="data")

    y, state = jax.jit(jax.vmap(on_device, axis_name="data"))(X[:, None], HALF[:, None, None])
    assert_close(y[:, 0], X + factors(HALF, 0.5) * f(X))
    assert_close(state["cache"][:, 0], factors(HALF, 0.0) * f(X))
    assert_close(state["mean"], jnp.full(4, f(X).mean()))


@pytest.mark.parametrize("mode", ["row", "subset"])
def test_a_device_with_one_row_keeps_its_count_and_a_cache_behind_tensor_parallelism(mode):
    def model(h, state):
        y, count = lax.psum(f(h), "model"), state["count"] + 1
        mean = state["mean"] + (y - state["mean"]) / count[:, None, None]
        return h + f(y), {"mean": mean, "count": count, "synced": lax.pmean(y.mean(), "data")}

    def on_device(x, kept):
        state = {"mean": jnp.zeros_like(x), "count": jnp.ones(1), "synced": jnp.zeros(())}
        return subset(model, x, mode=mode, gates=kept, state=state, axis_name="data")[1]

    on_mesh = jax.vmap(jax.vmap(on_device, (0, None), axis_name="model"), axis_name="data")
    state = jax.jit(on_mesh)(jnp.stack([X, X], 1)[:, :, None], HALF[:, None, None])
    assert_close(state["mean"][:, 0, 0], factors(HALF, 0.0) * f(X))
    assert_close(state["count"][:, 0, 0], 1.0 + HALF)
    assert_close(state["synced"], jnp.full((4, 2), 2 * f(X).mean()))


FOREIGN = {
    "no axis that provably holds each example apart": lambda h, state: (
        (every := lax.all_gather(h, "data", tiled=True)) + f(every),
        state,
    ),
    "may have entries of single examples": lambda h, state: (
        h + (y := f(h)),
        state + lax.psum_scatter(y.sum((0, 1)), "data"),
    ),
}


@pytest.mark.parametrize("message", FOREIGN)
def test_a_device_with_one_row_refuses_what_holds_the_rows_of_others(message):
    def on_device(x, kept):
        options = {"gates": kept, "state": jnp.zeros(()), "axis_name": "data"}
        return subset(FOREIGN[message], x, mode="row", **options)

    with pytest.raises(ValueError, match=message):
        jax.vmap(on_device, axis_name="data")(X[:, None], HALF[:, None, None])


def test_the_table_says_that_one_example_shows_no_mixing():
    model = lambda h: h + jax.nn.standardize(f(h), 0)  # noqa: E731
    assert ["Try two" in str(find_residuals(model, x)) for x in (X[:1], X)] == [True, False]


@pytest.mark.parametrize(("impl", "rows"), [("threefry2x32", "apart"), ("rbg", "mixed")])
def test_a_key_for_each_example_is_apart_only_if_it_draws_alone(impl, rows):
    def model(x):
        h, keys = x
        return h + f(h) * jax.vmap(lambda key: random.bernoulli(key, 0.5, (4, 4)))(keys)

    assert find_residuals(model, (X, random.split(random.key(0, impl=impl), 4)))[0].rows == rows


@pytest.mark.parametrize(
    "draw",
    [
        lambda n: random.uniform(KEY, (n, 1, 1)),
        lambda n: jaxreg.dropout(KEY, jnp.ones((n, 4, 4)), rate=0.5, deterministic=False),
    ],
    ids=["noise level", "dropout"],
)
def test_a_branch_that_mixes_reads_its_own_rows_of_a_shared_draw(draw):
    def branch(h, level):
        return f(h - h.mean(0)) * level

    def model(x):
        level = draw(len(x))
        h = x + level
        return h + branch(h, level)

    level = draw(4)
    h = X + level
    assert_close(
        jax.jit(lambda x: subset(model, x))(X), h.at[HALF].add(2 * branch(h[HALF], level[HALF]))
    )


@pytest.mark.parametrize("dtype", [float, int])
def test_a_branch_that_mixes_does_not_make_anew_a_time_that_it_shares(dtype):
    def model(x, gate=1.0):
        time = jnp.linspace(0, 9, len(x)).astype(dtype)[:, None, None]
        h = x + time
        return h + gate * f(h - h.mean(0)) * time

    assert_close(subset(model, X), model(X, factors(HALF, 0.5)))


def test_a_branch_that_the_table_calls_masked_is_masked():
    def branch(x):
        scale, shift = jnp.split(jnp.asarray(TABLE[:4])[: len(x)] @ jnp.hstack([W, -W]), 2, -1)
        return f(x - x.mean(0)) * scale + shift

    def model(x):
        return x + branch(x)

    assert find_residuals(model, X)[0].rows == "masked"
    assert_close(subset(model, X), X + factors(HALF, 0.5) * branch(X))


@pytest.mark.parametrize(
    ("weights", "rows"),
    [
        (lambda x: 1.0 * (jnp.arange(len(x)) % 2 == 0), "masked"),
        (lambda x: x[:, 0, 0] * (jnp.arange(len(x)) % 2 == 0), "masked"),
        (lambda x: x[:, 0, 0], "mixed"),
        (lambda x: jnp.concatenate([jnp.ones(len(x) // 2), jnp.zeros(len(x) // 2)]), "masked"),
        (lambda x: jnp.ones(len(x)), "mixed"),
    ],
)
def test_a_branch_that_mixes_is_masked_if_its_scan_hands_it_row_numbers(weights, rows):
    def model(x):
        own = weights(x)[:, None, None]
        return lax.scan(lambda h, w: (h + f(h - (own * h).mean(0), w), None), x, W[None])[0]

    assert find_residuals(model, X)[0].rows == rows


def test_returned_gates_repeat_a_pass_of_scanned_branches_that_mix():
    def model(x):
        return lax.scan(lambda h, w: (h + f(h - h.mean(0), w), None), x, normal(3, 4, 4))[0]

    run = functools.partial(gated, model, normal(8, 4), rate=0.5, mode="subset", schedule="timm")
    y, gates = jax.jit(lambda: run(return_gates=True))()
    assert_close(jax.jit(lambda gates: run(gates=gates))(gates), y)


@pytest.mark.parametrize(
    "scaled",
    [
        lambda h, scales: h * jnp.repeat(scales, len(h) // 2, 0),
        lambda h, scales: (h.reshape(2, -1, 4, 4) * scales[:, None]).reshape(h.shape),
    ],
)
def test_a_scale_for_each_group_is_masked_though_a_statistic_is_folded_into_it(scaled):
    model = lambda h: h + scaled(y := f(h), TABLE[:2] / y.std(0))  # noqa: E731
    assert find_residuals(model, X)[0].rows == "masked"
    assert_close(subset(model, X), X + factors(HALF, 0.5) * (model(X) - X), 1e-4)


@pytest.mark.parametrize("move", [lambda h, i: h[i], lambda h, i: h.at[i].set(h)])
def test_rows_that_indices_in_x_reorder_are_not_the_examples(move):
    model = lambda x: (h := move(*x)) + f(h)  # noqa: E731
    assert find_residuals(model, (X, np.array([3, 0, 2, 1])))[0].rows == "unknown"


@pytest.mark.parametrize("is_traced", [False, True])
def test_given_gates_mask_a_branch_that_fails_on_their_number_of_rows(is_traced):
    def branch(h):
        return f(h) * jnp.concatenate(jnp.split(h, 2)[::-1])  # Three rows cannot be halved.

    x, gates = normal(6, 4, 4), np.arange(6)[None] % 2 == 0
    run = lambda gates: subset(lambda h: h + branch(h), x, gates=gates)  # noqa: E731
    assert_close(
        (jax.jit(run) if is_traced else run)(gates), x + factors(gates[0], 0.5) * branch(x)
    )
