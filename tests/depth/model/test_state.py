"""What a dropped branch leaves of the state, and what keeps running because others need it."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxreg.linen
from jaxreg.analysis import find_residuals
from tests.depth.model.common import HALF, W, X, f, factors, gated, on, work
from tests.helpers import KEY, assert_close, normal

WEIGHTS = normal(3, 4, 4) / 2
GATES = np.array([True, False, True])


def means_by_hand(old):
    h, means = X, []
    for w, kept, before in zip(WEIGHTS, GATES, old, strict=True):
        means.append(f(h, w).mean((0, 1)) if kept else before)
        h = h + kept * f(h, w) / 0.8
    return jnp.stack(means)


def layers(h, scanned):
    def step(h, w):
        y = f(h, w)
        return h + y, y.mean((0, 1))

    if scanned:
        return lax.scan(step, h, WEIGHTS)
    means = []
    for w in WEIGHTS:
        h, mean = step(h, w)
        means.append(mean)
    return h, jnp.stack(means)


@pytest.mark.parametrize("scanned", [False, True])
def test_each_layer_keeps_its_own_part_of_a_stacked_leaf(scanned):
    def model(h, state):
        h, means = layers(h, scanned)
        return h, means.T

    old = normal(4, 3)
    new = jax.jit(lambda gates: gated(model, X, state=old, gates=gates)[1])(GATES)
    assert_close(new.T, means_by_hand(old.T))


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("how", ["total", "entries"])
def test_a_leaf_that_layers_update_in_turn_skips_the_dropped_update(how, scanned):
    def step(carry, own):
        (h, state), (i, w) = carry, own
        y = f(h, w)
        state = state + y.mean((0, 1)) if how == "total" else state.at[i].set(y.mean((0, 1)))
        return (h + y, state), None

    def model(h, state):
        if scanned:
            return lax.scan(step, (h, state), (jnp.arange(3), WEIGHTS))[0]
        return functools.reduce(lambda c, own: step(c, own)[0], enumerate(WEIGHTS), (h, state))

    old = normal(4) if how == "total" else normal(3, 4)
    want = old + means_by_hand(np.zeros((3, 4))).sum(0) if how == "total" else means_by_hand(old)
    run = lambda gates: gated(model, X, state=old, gates=gates, mode="fixed-depth")  # noqa: E731
    assert_close(jax.jit(run)(GATES)[1], want)
    assert work(lambda: run(GATES)) == work(model, X, old) * 2 / 3


@pytest.mark.parametrize("scanned", [False, True])
def test_a_leaf_that_merges_branches_stays_if_any_is_dropped(scanned):
    def model(h, state):
        h, means = layers(h, scanned)
        return h, means.max()

    run = jax.jit(lambda gates: gated(model, X, state=7.0, gates=gates, scaling="none")[1])
    assert run(GATES) == 7
    assert_close(run(np.ones(3, bool)), model(X, 7.0)[1])


@pytest.mark.parametrize("counts_first", [False, True])
def test_a_step_counter_that_a_branch_reads_moves_on(counts_first):
    def model(h, state):
        count = state + 1 if counts_first else None
        y = f(h) * jnp.minimum(state / 10, 1)
        count = count if counts_first else state + 1
        return h + y, count

    step = lambda count, key: (gated(model, X, state=count, key=key, rate=0.6)[1], None)  # noqa: E731
    assert lax.scan(step, 0, jax.random.split(jax.random.key(0), 100))[0] == 100


def test_state_that_also_reads_later_values_stays_with_its_branch():
    def model(x, state):
        y = x + (h := f(x))
        return y, (h * y).mean()

    run = jax.jit(lambda gates: gated(model, X, state=5.0, gates=gates, scaling="none")[1])
    assert run(np.array([False])) == 5
    assert_close(run(np.array([True])), model(X, 5.0)[1])


def with_a_router(x, g=None):
    """The router's loss is returned, and so is needed for every row."""
    losses = []
    for i, w in enumerate(WEIGHTS):
        scores = jax.nn.softmax(x @ w.T)
        losses.append(scores.var())
        x = x + on(g, i, f(scores * x, w))
    return x, losses


@pytest.mark.parametrize("mode", ["batch", "subset"])
def test_a_returned_value_has_the_value_of_the_masked_model(mode):
    gates = GATES if mode == "batch" else np.stack([HALF, ~HALF, HALF])
    run = functools.partial(gated, with_a_router, gates=gates, mode=mode, rate=0.5)
    assert_close(jax.jit(run)(X), with_a_router(X, factors(gates, 0.5)))
    assert sum(found.share for found in find_residuals(with_a_router, X)) == pytest.approx(0.5)
    assert work(run, X) / work(with_a_router, X) == pytest.approx(0.5 + 0.5 * gates.mean())


def test_a_joint_attention_runs_while_each_stream_skips_its_own_part():
    def model(x, g=None):
        a, b = x[:, :2], x[:, 2:]
        joint = jnp.concatenate([a @ W, b @ W.T], 1)
        joint = jax.nn.softmax(joint @ joint.swapaxes(1, 2)) @ joint
        return a + on(g, 0, joint[:, :2] @ WEIGHTS[0]), b + on(g, 1, joint[:, 2:] @ WEIGHTS[1])

    gates = np.stack([HALF, ~HALF])
    got = jax.jit(lambda x: gated(model, x, gates=gates, mode="subset", rate=0.5))(X)
    assert_close(got, model(X, factors(gates, 0.5)))


def test_what_a_scan_stacks_and_nobody_reads_ties_nothing_down():
    assert sum(found.share for found in find_residuals(lambda h: layers(h, True)[0], X)) == 1


@pytest.mark.parametrize("how", ["stacked", "added"])
@pytest.mark.parametrize("chosen", [0, 1])
def test_a_layer_with_no_gate_keeps_its_part_of_a_leaf(how, chosen):
    def model(h, state):
        means = []
        for w in WEIGHTS[:2]:
            y = f(h, w)
            h, means = h + y, [*means, y.mean()]
        return h, jnp.stack(means) if how == "stacked" else state + means[0] + means[1]

    old, other = jnp.zeros(2 if how == "stacked" else ()), 1 - chosen
    options = {"state": old, "gates": [False], "where": lambda found: found.index == chosen}
    _, new = jax.jit(lambda x: gated(model, x, **options))(X)
    mean = f(X, WEIGHTS[other]).mean()
    assert_close(new, old.at[other].set(mean) if how == "stacked" else mean)


def test_a_dropped_layer_does_not_undo_the_others_in_a_cache_that_all_read():
    def model(h, state):
        for i in range(2):
            state = state.at[i].set(f(h, WEIGHTS[i]))
            h = h + f(state[i], WEIGHTS[i].T)
        return h, state

    old = jnp.zeros((2, *X.shape))
    _, new = jax.jit(lambda x: gated(model, x, state=old, gates=[True, False]))(X)
    assert_close(new, old.at[0].set(f(X, WEIGHTS[0])))


def test_the_rows_of_dropped_examples_stay_in_a_leaf_that_reads_later_values():
    def model(h, state):
        y = f(h)
        h = f(h + y)
        return h, y * h

    y, new = jax.jit(lambda x: gated(model, x, state=X, gates=HALF[None], mode="row"))(X)
    assert_close(new, jnp.where(HALF[:, None, None], f(X) * y, X))


@pytest.mark.parametrize("mode", ["row", "subset"])
def test_a_leaf_from_a_callback_has_the_rows_that_meet_the_stream(mode):
    def model(h, state):
        y = jax.pure_callback(np.sin, jax.typeof(h), f(h))
        return h + y, y

    _, new = jax.jit(lambda x: gated(model, x, state=X, gates=HALF[None], mode=mode, rate=0.5))(X)
    assert_close(new, jnp.where(HALF[:, None, None], jnp.sin(f(X)), X))


@pytest.mark.parametrize("mode", ["row", "subset"])
def test_a_cache_that_is_written_by_counting_the_rows_keeps_those_that_are_dropped(mode):
    def model(h, state):
        y = f(h)
        return h + y, state.at[jnp.arange(len(h)), 1].set(y[:, 0])

    _, new = jax.jit(lambda x: gated(model, x, state=X, gates=HALF[None], mode=mode, rate=0.5))(X)
    assert_close(new, jnp.where(HALF[:, None, None], model(X, X)[1], X))


@pytest.mark.parametrize("mode", ["row", "subset"])
@pytest.mark.parametrize("later", [False, True])
def test_a_leaf_whose_rows_cannot_be_told_is_refused(mode, later):
    def model(h, state):
        y = f(h)
        h = f(h + y)
        return h, (y * h if later else y)[::-1] @ W

    assert find_residuals(model, X, state=X)[0].rows == "unknown"
    with pytest.raises(ValueError, match=r"state from .*test_state\.py:\d+.* mode='batch'"):
        gated(model, X, state=X, mode=mode)
    assert_close(gated(model, X, state=X, gates=[False])[1], X)


@pytest.mark.parametrize("decay", [0, 0.9])
@pytest.mark.parametrize(
    "entries", [lambda y: y[::-1].sum(-1), lambda y: y[:, 0] @ y[:, 0].T], ids=["sum", "pairs"]
)
def test_a_total_over_another_axis_does_not_hide_lost_rows(entries, decay):
    def model(h, state):
        y = f(h)
        return h + y, decay * state + entries(y) if decay else entries(y)

    with pytest.raises(ValueError, match="entries of single examples"):
        gated(model, X, state=W, mode="row")


def by_python_loop(y, old):
    for i, row in enumerate(y):
        old = old.at[i].set(row.mean())
    return old


def by_scan(y, old):
    def step(carry, row):
        i, means = carry
        return (i + 1, means + jax.nn.one_hot(i, len(old)) * row.mean()), None

    return lax.scan(step, (0, old), y)[0][1]


def by_segments(y, old):
    ids = jnp.repeat(jnp.arange(len(y)), jnp.full(len(y), 16), total_repeat_length=y.size)
    return old + jax.ops.segment_sum(y.ravel(), ids, len(old))


@pytest.mark.parametrize("write", [by_python_loop, by_scan, by_segments])
def test_a_leaf_that_is_written_by_row_numbers_is_no_total(write):
    def model(h, state):
        y = f(h)
        return h + y, write(y, state)

    with pytest.raises(ValueError, match="entries of single examples"):
        gated(model, X, state=W[0], mode="subset")


def test_a_total_over_lost_rows_is_written():
    def model(h, state):
        y = f(h)
        return h + y, state + y[::-1].mean((0, 1))

    new = jax.jit(lambda x: gated(model, x, state=W[0], gates=HALF[None], mode="row")[1])(X)
    assert_close(new, model(X, W[0])[1])


@pytest.mark.parametrize("mode", ["row", "subset"])
def test_the_count_behind_a_mean_for_each_example_stays_with_its_row(mode):
    def model(h, state):
        y, (mean, count) = f(h), state
        return h + y, (mean + (y - mean) / count[:, None, None], count + 1)

    options = {"state": (X, jnp.ones(4)), "gates": HALF[None], "mode": mode, "rate": 0.5}
    mean, count = jax.jit(lambda x: gated(model, x, **options))(X)[1]
    assert_close((mean, count), (jnp.where(HALF[:, None, None], f(X), X), 1.0 + HALF))


@pytest.mark.parametrize("by_content", [False, True])
def test_a_mixing_branch_reads_its_own_rows_of_state_that_it_counts(by_content):
    def branch(h, memory):
        place = h[:, 0].argmax(-1) if by_content else 0
        return f(h - h.mean(0)) + memory[jnp.arange(len(h)), place][:, None]

    model = lambda h, state: (h + branch(h, state), state)  # noqa: E731
    y, _ = jax.jit(lambda x: gated(model, x, state=-X, gates=HALF[None], mode="subset", rate=0.5))(
        X
    )
    assert_close(y, X.at[HALF].add(2 * branch(X[HALF], -X[HALF])))


def test_a_mixing_branch_starts_its_recurrence_from_its_own_rows_of_the_state():
    def model(h, state):
        last, each = lax.scan(lambda c, u: (0.9 * c + u,) * 2, state, f(h).swapaxes(0, 1))
        return h + (each - each.mean(1, keepdims=True)).swapaxes(0, 1), last

    y, new = gated(model, X, state=W, gates=HALF[None], mode="subset", rate=0.5)
    kept, written = model(X[HALF], W[HALF])
    assert_close((y, new), (X.at[HALF].add(2 * (kept - X[HALF])), W.at[HALF].set(written)))


@pytest.mark.parametrize("scanned", [False, True])
def test_a_flag_that_reaches_the_result_only_through_a_running_mean_stays_with_it(scanned):
    """As in Equinox's BatchNorm, whose first batch replaces the running mean."""

    def layer(h, own):
        w, (mean, is_first) = own
        y = f(h, w)
        mean = jnp.where(is_first, y.mean(), 0.9 * mean + 0.1 * y.mean())
        return h + (y - mean), (mean, jnp.array(False))

    def model(h, state):
        if scanned:
            return lax.scan(layer, h, (WEIGHTS, state))
        return layer(h, (W, state))

    shape, gates = ((3,), GATES) if scanned else ((), np.array([False]))
    run = functools.partial(gated, model, X, state=(jnp.zeros(shape), jnp.ones(shape, bool)))
    mean, is_first = jax.jit(lambda gates: run(gates=gates)[1])(gates)
    assert (is_first == ~gates).all() and ((mean == 0) == ~gates).all()


def test_a_mean_over_a_named_vmap_is_a_total():
    def model(x, state):
        def one(h):
            mean = lax.pmean(f(h), "batch")
            return h + (f(h) - mean), mean

        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(x)

    assert [found.rows for found in find_residuals(model, X, state=W)] == ["mixed"]


def counting_scan(h, n):
    return lax.scan(lambda carry, w: ((f(carry[0], w), carry[1] + 1), None), (h, n), WEIGHTS)[0]


def counting_cond(h, n):
    return lax.cond(n > 0, lambda: (f(h), n + 3), lambda: (2 * h, n + 1))


def counting_while(h, n):
    return lax.while_loop(lambda c: c[1] < 4, lambda c: (f(c[0]), c[1] + 1), (h, n))


@pytest.mark.parametrize("branch", [counting_scan, counting_cond, counting_while])
def test_a_random_stream_moves_on_through_a_loop_or_a_conditional_in_a_dropped_branch(branch):
    def model(x, state):
        noise = jax.random.normal(jax.random.key(state), x.shape)
        y, count = branch(x, state + 1)
        return x + y + noise, count

    assert gated(model, X, state=jnp.int32(0), gates=[False])[1] == 4


def test_the_count_behind_a_mean_stays_though_a_conditional_makes_both():
    def model(x, state):
        def update(mean, count):
            y = f(x)
            return y, (mean + (y.mean() - mean) / (count + 1), count + 1)

        y, state = lax.cond(W[0, 0] < 9, update, lambda *old: (x, old), *state)
        return x + y, state

    old = jnp.float32(1), jnp.float32(2)
    assert gated(model, X, state=old, gates=[False])[1] == old


def test_a_counter_moves_on_though_the_branch_that_reads_it_records_its_result():
    def model(h, state):
        y = f(h) * jnp.minimum(state[0] / 10, 1)
        return h + y, (state[0] + 1, y)

    assert_close(gated(model, X, state=(3, X), gates=[False])[1], (4, X))


def test_a_random_stream_moves_on_though_each_branch_records_its_result():
    def model(h, state):
        count, outputs = state[0], []
        for w in WEIGHTS:
            noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), count), h.shape)
            outputs.append(noise * f(h, w))
            h, count = h + outputs[-1], count + 1
        return h, (count, outputs)

    assert gated(model, X, state=(0, [X] * 3), gates=GATES)[1][0] == 3


def terms(h):
    """Each branch gives a term that is its own digit."""
    digits = []
    for i, w in enumerate(WEIGHTS):
        y = f(h, w)
        digits.append(0 * y.mean() + 10**i)
        h = h + y
    return h, digits


@pytest.mark.parametrize("gates", [(1, 0, 1), (0, 1, 1), (1, 1, 0)])
def test_each_term_of_a_total_follows_its_own_gate_however_they_are_bracketed(gates):
    def model(h, state):
        h, (a, b, c) = terms(h)
        return h, (state[0] + a + (b + c), c + (b + a) + state[1])

    want = 5000 + np.dot(gates, [1, 10, 100])
    assert gated(model, X, state=(5000.0, 5000.0), gates=gates)[1] == (want, want)


@pytest.mark.parametrize(("collect", "start"), [(jnp.add, 0.0), (jnp.append, np.zeros(0))])
def test_penalties_on_weights_are_collected_beside_the_terms_of_a_dropped_layer(collect, start):
    class Net(nn.Module):
        def __call__(self, h, g=None):
            for i, w in enumerate(jnp.asarray(WEIGHTS)):
                y = f(h, w)
                for term in (w**2).sum(), on(g, i, y.mean()):
                    self.sow("losses", "all", term, collect, lambda: start)
                h = h + on(g, i, y)
            return h

    gates = np.array([False, True, False])
    options = {"rate": 0.0, "mode": "batch", "deterministic": False, "gates": gates}
    run = lambda net: jaxreg.linen.gate_residuals(None, Net.__call__, net, X, **options)  # noqa: E731
    got = Net().apply({}, method=run, mutable="losses")
    assert_close(got, Net().apply({}, X, gates, mutable="losses"))


def test_a_sown_total_may_have_its_newest_term_first():
    class Model(nn.Module):
        def __call__(self, h):
            h, (a, b, c) = terms(h)
            self.sow("losses", "total", c + (b + a))
            return h

    def forward(module, x):
        options = {"rate": 0.2, "mode": "batch", "deterministic": False}
        return jaxreg.linen.gate_residuals(None, Model.__call__, module, x, gates=GATES, **options)

    assert Model().apply({}, X, method=forward, mutable="losses")[1]["losses"]["total"] == (101,)


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("mode", ["batch", "fixed-depth"])
def test_each_layer_adds_its_own_part_of_a_stack_to_a_leaf(scanned, mode):
    def model(h, state):
        h, means = layers(h, scanned)
        return h, state + means

    run = jax.jit(lambda old: gated(model, X, state=old, gates=GATES, mode=mode)[1])
    assert_close(run(jnp.ones((3, 4))), 1 + means_by_hand(jnp.zeros((3, 4))))


def test_a_carry_that_is_added_to_a_leaf_comes_apart_only_if_it_is_a_total():
    def model(h, state):
        def step(carry, w):
            h, total, _ = carry
            y = f(h, w)
            return (h + y, total + (0 * y.mean() + 1), 0 * y.mean() + 1), None

        h, total, last = lax.scan(step, (h, 0.0, 0.0), WEIGHTS)[0]
        return h, (state[0] + total, state[1] + last)

    assert gated(model, X, state=(5.0, 5.0), gates=[True, True, False])[1] == (7, 5)


@pytest.mark.parametrize("ungated", [0, 1])
def test_a_layer_with_no_gate_keeps_its_term_of_a_total_that_starts_from_zero(ungated):
    def model(h, state):
        h, digits = terms(h)
        return h, state + sum(digits)

    options = {"gates": [False, True], "where": lambda found: found.index != ungated}
    assert gated(model, X, state=5000.0, **options)[1] == 5100 + 10**ungated


@pytest.mark.parametrize("mode", ["batch", "fixed-depth"])
@pytest.mark.parametrize("anew", [False, True])
def test_a_layer_before_a_scan_is_dropped_from_the_total_that_the_scan_carries(mode, anew):
    def step(carry, w):
        y = f(carry[0], w)
        return (carry[0] + y, carry[1] + (0 * y.mean() + 1)), None

    def model(h, state):
        first, _ = step((h, 0.0 if anew else state), W)
        return lax.scan(step, first, WEIGHTS)[0]

    run = jax.jit(lambda gates: gated(model, X, state=50.0, gates=gates, mode=mode)[1])
    assert run(np.array([False, *GATES])) == (2 if anew else 52)
    assert run(np.array([True, *GATES])) == (3 if anew else 53)
    assert [found.share for found in find_residuals(model, X, state=50.0)] == [0.25] * 4


def test_a_counter_moves_on_though_the_recorded_result_reads_a_running_mean():
    def model(h, state):
        count, mean, _ = state
        inner = f(h)
        y = f(inner - mean) * jnp.minimum(count / 10, 1)
        return h + y, (count + 1, 0.9 * mean + 0.1 * inner.mean(), y)

    assert_close(gated(model, X, state=(3, 1.0, X), gates=[False])[1], (4, 1.0, X))


def test_the_count_behind_a_debiased_mean_that_the_branch_reads_stays():
    def model(h, state):
        count, hidden = state[0] + 1, 0.9 * state[1] + 0.1 * f(h).mean()
        mean = hidden / (1 - 0.9**count)
        return h + (f(h) - mean), (count, hidden, mean)

    assert gated(model, X, state=(3, 1.0, 2.0), gates=[False])[1] == (3, 1, 2)


@pytest.mark.parametrize("length", [0, 2])
def test_a_dropped_layer_adds_nothing_to_a_total_that_an_ungated_scan_carries_on(length):
    def step(carry, w):
        y = f(carry[0], w)
        return (carry[0] + y, carry[1] + (0 * y.mean() + 1)), None

    def model(h, state):
        carry = lax.scan(step, (h, state), -WEIGHTS[:length]) if length else step((h, state), W)
        return lax.scan(step, carry[0], WEIGHTS)[0]

    count = length or 1
    run = functools.partial(gated, model, X, state=50.0, where=lambda found: found.index < count)
    total = jax.jit(lambda gates: run(gates=gates)[1])
    assert (total(np.arange(count) > 0), total(np.ones(count, bool))) == (52 + count, 53 + count)


@pytest.mark.parametrize("scanned", [False, True])
def test_a_merged_leaf_is_listed_and_refused_where_it_could_stand_still_or_be_stale(scanned):
    def model(h, decay, state):
        h, means = layers(h, scanned)
        return h, {"peak": decay * state["peak"] + means.max() if decay else means.max()}

    state = {"peak": 7.0}
    assert "The state ['peak'] merges" in str(find_residuals(model, X, 0.9, state=state))
    with pytest.raises(ValueError, match=r"state \['peak'\].* never happen.*test_state\.py"):
        gated(model, X, 0.9, state=state, mode="fixed-depth")
    with pytest.raises(ValueError, match="would be stale"):
        gated(model, X, 0, state=state)
    for decay, options in [(0.9, {}), (0, {"mode": "row"}), (0, {"group": 3})]:
        jax.eval_shape(functools.partial(gated, model, X, decay, state=state, **options))
    assert "merges" not in str(find_residuals(model, X, 0, state=state, group=3))


@pytest.mark.parametrize("scanned", [False, True])
def test_a_count_that_the_means_of_all_layers_read_moves_on(scanned):
    def model(h, state):
        def step(h, own):
            y = f(h, own[0])
            return h + y, own[1] + (y.mean() - own[1]) / count

        count, means = state[0] + 1, []
        if scanned:
            h, means = lax.scan(step, h, (WEIGHTS, state[1]))
            return h, (count, means)
        for own in zip(WEIGHTS, state[1], strict=True):
            h, mean = step(h, own)
            means.append(mean)
        return h, (count, jnp.stack(means))

    count, means = gated(model, X, state=(3.0, jnp.ones(3)), gates=GATES)[1]
    assert count == 4 and ((means == 1) == ~GATES).all()
    assert "state [0] holds a value" in str(find_residuals(model, X, state=(count, means)))


def test_each_count_of_a_stack_stays_with_its_own_mean():
    def model(h, state):
        new = []
        for w, count, mean in zip(WEIGHTS, *state, strict=True):
            y = f(h, w)
            h, new = h + y, [*new, (count + 1, mean + (y.mean() - mean) / (count + 1))]
        return h, tuple(map(jnp.stack, zip(*new, strict=True)))

    counts, _ = gated(model, X, state=(jnp.ones(3), jnp.ones(3)), gates=GATES)[1]
    assert (counts == 1 + GATES).all()
    options = {"gates": [False, False], "where": lambda found: found.index > 0}
    assert gated(model, X, state=(jnp.ones(3), jnp.ones(3)), **options)[1][0].tolist() == [2, 1, 1]


@pytest.mark.parametrize("scanned", [False, True])
def test_a_queue_never_moves_its_entries_for_a_dropped_branch(scanned):
    def step(carry, w):
        y = f(carry[0], w)
        return (carry[0] + y, jnp.concatenate([carry[1][1:], 0 * y[0, 0, :1]])), None

    def model(h, state):
        if scanned:
            return lax.scan(step, (h, state), WEIGHTS)[0]
        return functools.reduce(lambda carry, w: step(carry, w)[0], WEIGHTS, (h, state))

    queue = gated(model, X, state=jnp.arange(1.0, 6), gates=GATES)[1]
    assert queue.tolist() == ([3, 4, 5, 0, 0] if scanned else [1, 2, 3, 4, 5])


def test_a_total_that_a_later_branch_takes_through_a_loop_is_merged():
    def model(h, state):
        y = f(h)
        h, state = h + y, state + y.mean()
        step = lambda own, w: ((f(own[0], w), own[1] + own[0].mean()), None)  # noqa: E731
        z, total = lax.scan(step, (h, state), WEIGHTS)[0]
        return h + z, total

    assert "merges" in str(find_residuals(model, X, state=5.0))
    assert gated(model, X, state=5.0, gates=[False, True])[1] == 5


def test_a_unit_may_read_its_own_state_by_way_of_a_merged_leaf():
    def model(h, state):
        h, (a, b, _) = terms(h)
        first = state[0] + a
        spread = jnp.square(first)
        return h, (first + b, spread * a, spread * b)

    run = jax.jit(lambda gates: gated(model, X, state=(2.0, 0.0, 0.0), gates=gates)[1])
    assert run(np.ones(3, bool)) == (13, 9, 90)
    assert run(np.array([False, True, True])) == (12, 0, 0)


def test_old_entries_are_not_rounded_to_the_type_of_the_new_ones():
    def model(h, state):
        h, digits = terms(h)
        return h, jnp.stack(digits).astype(jnp.bfloat16).astype(jnp.float32)

    assert gated(model, X, state=jnp.full(3, 1.001), gates=GATES)[1][1] == np.float32(1.001)


def test_a_count_stays_with_a_mean_that_is_merged():
    def model(h, state):
        h, means = layers(h, scanned=True)
        return h, (state[0] + (means - state[0]) / (state[1] + 1), state[1] + 1)

    run = jax.jit(lambda gates: gated(model, X, state=(jnp.ones((3, 4)), 1.0), gates=gates)[1])
    assert (run(GATES)[0] == 1).all() and (run(GATES)[1], run(np.ones(3, bool))[1]) == (1, 2)


def test_the_means_of_a_first_layer_and_of_a_scan_may_be_concatenated():
    def step(h, own):
        y = f(h, own[0])
        return h + y, 0.5 * own[1] + y.mean()

    def model(h, state):
        h, first = step(h, (W, state[0]))
        h, rest = lax.scan(step, h, (WEIGHTS, state[1:]))
        return h, jnp.concatenate([first[None], rest])

    gates = np.array([False, *GATES])
    assert ((gated(model, X, state=jnp.ones(4), gates=gates)[1] == 1) == ~gates).all()


@pytest.mark.parametrize("has_stem", [False, True])
def test_a_later_layer_that_reads_a_leaf_does_not_undo_an_earlier_write(has_stem):
    def model(h, state):
        for i in range(2):
            y = f(h, WEIGHTS[i])
            h = y if has_stem and i == 0 else h + (y - state[i])
            state = state.at[i].set(y.mean())
        return h, state

    gates = [False] if has_stem else [True, False]
    new = gated(model, X, state=jnp.ones(2), gates=gates)[1]
    assert_close(new, jnp.array([f(X, WEIGHTS[0]).mean(), 1]))
    assert "a dropped branch still writes it" in str(find_residuals(model, X, state=jnp.ones(2)))


def test_all_devices_return_and_obey_the_gates_of_the_first():
    def model(h, state):
        h, (a, b, _) = terms(h)
        return h, 0.5 * state + a * b

    def on_device(key):
        options = {"state": 4.0, "rate": 0.3, "axis_name": "data", "return_gates": True}
        (_, gates), state = gated(model, X, key=key, **options)
        return gates, state

    keys = jax.random.split(jax.random.key(0), 16)
    gates, state = jax.jit(jax.vmap(on_device, axis_name="data"))(keys)
    assert (gates == gates[0]).all() and (state == (12 if gates[0, :2].all() else 4)).all()


def test_a_count_moves_on_if_all_layers_read_the_first_ones():
    def model(h, state):
        def step(h, own):
            y = f(h, own[0])
            return h + y, (own[1] + y.mean() / state[1][0], own[2] + 1)

        return lax.scan(step, h, (WEIGHTS, *state))

    assert (gated(model, X, state=(jnp.ones(3), jnp.ones(3)), gates=~GATES)[1][1] == 2).all()


def test_a_count_moves_on_if_it_also_serves_a_layer_with_no_gate():
    def model(h, state):
        h, (a, b, _) = terms(h)
        return h, (jnp.stack([a / state[1], b / state[1]]), state[1] + 1)

    options = {"gates": [False], "where": lambda found: found.index == 1}
    assert_close(gated(model, X, state=(jnp.zeros(2), 2.0), **options)[1], (np.array([0.5, 0]), 3))


WRITES = {
    "named": lambda cache, i, keys: checkpoint_name(cache.at[i].set(keys), "cache"),
    "flat": lambda cache, i, keys: (
        cache.reshape(-1, 4).at[4 * i + np.arange(4)].set(keys).reshape(X.shape)
    ),
    "where": lambda cache, i, keys: jnp.where((np.arange(4) == i)[:, None, None], keys, cache),
    "cond": lambda cache, i, keys: lax.cond(
        W[0, 0] < 9, lambda: cache.at[i].set(keys), lambda: cache
    ),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("reads_first", [False, True])
def test_dropping_the_last_layer_leaves_the_others_writes_to_one_cache(name, reads_first):
    def model(h, state):
        for i, w in enumerate(WEIGHTS):
            new = WRITES[name](state, i, h @ w)
            h, state = h + f(h * (state if reads_first else new)[i], w.T), new
        return h, state

    cache = gated(model, W, state=jnp.ones_like(X), gates=[True, True, False], scaling="none")[1]
    assert_close(cache[:2], model(W, jnp.ones_like(X))[1][:2])
    assert "a dropped branch still writes it" in str(find_residuals(model, W, state=X))


def test_a_memory_that_is_reset_by_x_still_stays_with_its_branch():
    def model(x, state):
        y = f(x[0])
        return x[0] + y, 0.5 * (state * x[1]) + y

    assert_close(gated(model, (X, X > 0), state=X, gates=[False])[1], X)


UPDATES = {
    "mean and variance": lambda s, i, y: (
        s.at[i, 0].set(0.9 * s[i, 0] + y.mean()).at[i, 1].set(0.9 * s[i, 1] + y.var())
    ),
    "from the last layer's entry": lambda s, i, y: s.at[i, 0].set(s[i - 1, 0] + y.mean()),
}


@pytest.mark.parametrize("dtype", [jnp.float32, None], ids=["float32", "weak"])
@pytest.mark.parametrize("name", UPDATES)
def test_an_update_may_read_the_leaf_as_it_was_before_the_last_write(name, dtype):
    def model(h, state, kept=(True,) * 3):
        for i in np.flatnonzero(kept):
            y = f(h, WEIGHTS[i])
            h, state = h + y, UPDATES[name](state, i, y)
        return h, state

    old = jnp.full((3, 2), 4.0, dtype)
    run = jax.jit(lambda gates: gated(model, X, state=old, gates=gates, rate=0.0))
    for gates in itertools.product([False, True], repeat=3):
        assert_close(run(np.array(gates)), model(X, old, gates))
    table = find_residuals(model, X, state=old)
    assert "merges" not in str(table) and "100.0% of the work" in str(table)
    assert {found.rows for found in table} == {"mixed"}


def test_a_leaf_that_each_layer_updates_in_two_steps_is_merged():
    def model(h, state):
        h, digits = terms(h)
        for i, digit in enumerate(digits):
            state = state.at[i].multiply(0.5).at[i].add(digit)
        return h, state

    assert "merges" in str(find_residuals(model, X, state=jnp.ones(3)))
    assert (gated(model, X, state=jnp.ones(3), gates=GATES)[1] == 1).all()


def test_each_layer_may_keep_a_queue_of_its_own_in_a_stack_with_no_gradient():
    def model(h, state):
        h, digits = terms(h)
        queues = [jnp.append(old[1:], digit) for old, digit in zip(state, digits, strict=True)]
        return h, lax.stop_gradient(jnp.stack(queues))

    new = gated(model, X, state=jnp.tile(jnp.arange(2.0), (3, 1)), gates=GATES)[1]
    assert new.tolist() == [[1, 1], [0, 1], [1, 100]]


@pytest.mark.parametrize("mode", ["row", "subset"])
def test_the_place_at_which_each_example_writes_stays_with_its_row(mode):
    def model(h, state):
        y, (cache, places) = f(h), state
        return h + y, (cache.at[jnp.arange(len(h)), places].set(y[:, 0]), places + 1)

    options = {"state": (X, jnp.zeros(4, int)), "gates": HALF[None], "mode": mode, "rate": 0.5}
    assert (jax.jit(lambda x: gated(model, x, **options))(X)[1][1] == HALF).all()


@pytest.mark.parametrize("draws", [False, True])
def test_a_count_that_a_scan_carries_to_the_memories_of_later_layers_moves_on(draws):
    def step(carry, own):
        (h, count), (w, memory) = carry, own
        noise = jax.random.normal(jax.random.key(count), h.shape) if draws else 1 / count
        memory = 0.5 * memory + noise * f(h, w)
        return (h + f(memory, w.T), count + 1), memory

    def model(h, state):
        (h, count), memories = lax.scan(step, (h, state[0]), (WEIGHTS, state[1]))
        return h, (count, memories)

    assert gated(model, X, state=(1, jnp.stack([X] * 3)), gates=GATES)[1][0] == 4


def test_a_count_that_a_scan_carries_with_its_mean_stays_with_it():
    def step(carry, w):
        h, mean, count = carry
        return (h + (y := f(h, w)), mean + (y.mean() - mean) / (count + 1), count + 1), None

    def model(h, state):
        h, *state = lax.scan(step, (h, *state), WEIGHTS)[0]
        return h, state

    mean, count = gated(model, X, state=[0.0, 0.0], gates=GATES)[1]
    assert_close((mean, count), (means_by_hand(np.zeros((3, 4)))[GATES].mean(), 2))


def test_a_branch_keeps_its_own_statistics_of_a_value_that_it_shares():
    def model(x, state):
        nodes, edges = x
        shared = nodes @ W + edges @ W.T
        mean = shared.mean(0)
        return (nodes + f(shared), edges + jnp.tanh(shared - mean)), 0.5 * state + mean

    assert_close(gated(model, (X, -X), state=W, gates=[True, False])[1], W)


def test_a_running_mean_stays_though_the_branch_adds_a_number_to_it():
    def model(h, state):
        state = state + 0.1 * ((h**2).mean() - state)
        return h + f(h * lax.rsqrt(state + 1e-5)), state

    assert gated(model, X, state=1.0, gates=[False])[1] == 1


@pytest.mark.parametrize("stored", [lambda v: v, lax.stop_gradient, lambda v: jnp.clip(v, -9, 9)])
def test_a_count_stays_though_the_branch_reads_a_mean_that_is_then_stacked(stored):
    def model(h, state):
        means, counts = [], []
        for w, mean, count in zip(WEIGHTS, *state, strict=True):
            y, count = f(h, w), count + 1
            mean = mean + (y.mean() - mean) / count
            h, means, counts = h + (y - mean), [*means, stored(mean)], [*counts, count]
        return h, (jnp.stack(means), jnp.stack(counts))

    assert (gated(model, X, state=(jnp.ones(3), jnp.zeros(3)), gates=GATES)[1][1] == GATES).all()


def test_a_new_buffer_that_a_loop_fills_does_not_wipe_the_old_entries():
    def model(h, state):
        def step(i, carry):
            y = f(carry[0], jnp.asarray(WEIGHTS)[i])
            return carry[0] + y, carry[1].at[i].set(0.5 * state[i] + y.mean())

        return lax.fori_loop(0, 3, step, (h, jnp.zeros(3)))

    assert "merges" in str(find_residuals(model, X, state=jnp.ones(3)))
    assert gated(model, X, state=jnp.ones(3), gates=GATES)[1][1] == 1


def test_a_merged_record_is_refused_if_written_in_place_or_merged_with_unchosen_layers():
    def model(h, state):
        h, digits = terms(h)
        return h, state.at[0].set(sum(digits) / 3)

    for where in (None, lambda found: found.index == 2):
        with pytest.raises(ValueError, match="would be stale"):
            gated(model, X, state=jnp.ones(2), where=where)


def test_a_float8_cache_and_a_rounded_stream_need_no_promotion():
    def model(h, state):
        def layer(h, w):
            y = f(h, w)
            return (h + y).astype(state.dtype).astype(h.dtype), y.astype(state.dtype)

        return lax.scan(layer, h, jnp.stack([W, -W]))

    old = jnp.ones((2, *X.shape), jnp.float8_e4m3fn)
    _, new = jax.jit(lambda old: gated(model, X, state=old, gates=[True, False]))(old)
    assert (new[0] == f(X).astype(old.dtype)).all() and (new[1] == old[1]).all()


def test_a_count_stays_that_serves_a_mean_by_way_of_another_leaf():
    def model(h, state):
        y, count = f(h), state["count"] + 1
        decay = count / (count + 1)
        weight, mean = decay * state["weight"] + 1 - decay, decay * state["mean"] + y.mean()
        return h + y, {"count": count, "weight": weight, "mean": mean, "debiased": mean / weight}

    old = {"count": 1.0, "weight": 0.5, "mean": 1.0, "debiased": 2.0}
    assert gated(model, X, state=old, gates=[False])[1] == old
    assert_close(gated(model, X, state=old, gates=[True])[1], model(X, old)[1])


def test_the_table_says_if_a_count_moves_on_without_its_mean():
    def model(h, state):
        y, count = f(h), state["count"] + 1
        return h + y / count, {"count": count, "total": state["total"] + y.mean() / count}

    old = {"count": 1.0, "total": 0.0}
    assert gated(model, X, state=old, gates=[False])[1] == {"count": 2.0, "total": 0.0}
    assert "['count'] holds a value that others need" in str(find_residuals(model, X, state=old))


def test_a_leaf_that_takes_the_old_value_of_a_mean_stays_with_it():
    def model(h, state):
        y, (mean, previous) = f(h), state
        return h + y, (mean + 0.5 * (mean - previous) + y.mean(), mean)

    assert gated(model, X, state=(2.0, 1.0), gates=[False])[1] == (2.0, 1.0)
    assert gated(model, X, state=(2.0, 1.0), gates=[True])[1][1] == 2.0


def test_the_table_says_if_a_count_reaches_its_mean_only_in_the_next_call():
    def model(h, state):
        y, count = f(h), state["count"] + 1
        mean = state["mean"] + state["weight"] * y.mean()
        return h + y, {"count": count, "weight": 1 / count, "mean": mean}

    table = find_residuals(model, X, state={"count": 1.0, "weight": 1.0, "mean": 0.0})
    assert "['count'] holds a value that others need" in str(table)


def test_each_factor_of_a_stack_stays_with_the_mean_that_it_debiases():
    def model(h, state):
        powers, means = [], []
        for w, power, mean in zip(WEIGHTS, *state, strict=True):
            y = f(h, w)
            powers.append(0.5 * power)
            means.append(mean + y.mean() / (1 - powers[-1]))
            h = h + y
        return h, (jnp.stack(powers), jnp.stack(means))

    _, (powers, _) = gated(model, X, state=(jnp.ones(3), jnp.zeros(3)), gates=GATES)
    assert powers.tolist() == [0.5, 1, 0.5]


def test_a_second_trace_that_fails_does_not_rewind_linens_random_streams():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = x + X  # So it fails on a batch of another size.
            return x + nn.Dropout(0.5, deterministic=False)(f(x - x.mean(0)))

    def twice(block, run):
        return [run(block), run(block)]

    options = {"rate": 0.0, "mode": "row", "deterministic": False, "gates": np.ones((1, 4), bool)}
    runs = (
        lambda block: jaxreg.linen.gate_residuals(None, Block.__call__, block, X, **options),
        lambda block: block(X),
    )
    assert_close(*(Block().apply({}, run, method=twice, rngs={"dropout": KEY}) for run in runs))


@pytest.mark.parametrize("is_scanned", [False, True])
@pytest.mark.parametrize("rule", ["set", "add"])
def test_an_update_of_a_memory_in_a_shared_array_is_no_residual(rule, is_scanned):
    def layer(carry, own):
        (h, memories), (w, i) = carry, own
        keys, old = h @ w, memories[i]
        if rule == "set":
            memories = memories.at[i].set(old + keys.mT @ (h - keys @ old) / 8)
        else:
            memories = memories.at[i].add(keys.mT @ (h - keys @ old) / 8)
        return (h + f(keys @ old, w.T), memories), None

    def model(h, state):
        if is_scanned:
            return lax.scan(layer, (h, state), (WEIGHTS, jnp.arange(3)))[0]
        for i, w in enumerate(WEIGHTS):
            (h, state), _ = layer((h, state), (w, i))
        return h, state

    state = normal(3, 4, 4, 4)
    table = find_residuals(model, X, state=state)
    assert len(table) == 3 and "updates some entries" in str(table) and "still writes" in str(table)
    got = gated(model, X, state=state, gates=[True] * 3, scaling="none")
    assert_close(got, model(X, state), 1e-4)


def test_a_scanned_branch_may_write_its_input_and_then_its_keys_to_a_cache():
    def layer(h, own):
        w, cache = own
        cache = cache.at[:, 0].set(jnp.tanh(h[:, 0])).at[:, 1].set(jnp.tanh(h[:, 0]) @ w)
        return h + f(h @ cache), cache

    model = lambda h, state: lax.scan(layer, h, (WEIGHTS, state))  # noqa: E731
    run = lambda x, state: gated(model, x, state=state, gates=GATES)  # noqa: E731
    state = normal(3, 4, 4, 4)
    assert_close(jax.jit(run)(X, state), run(X, state))


def test_a_streaming_encoder_keeps_its_gates_though_its_result_goes_through_a_buffer():
    def model(x, state):
        h = x + f(x + state["last"])
        frames = state["frames"].at[0].set(h)
        return f(frames.mean(0)), {"last": x, "frames": frames}

    assert len(find_residuals(model, X, state={"last": X, "frames": normal(3, 4, 4, 4)})) == 1


def test_a_flag_that_a_conditional_sets_stays_with_its_scale_and_gets_no_note():
    def model(x, state):
        y = f(x)
        new = lax.cond(state["done"], lambda: state, lambda: {"scale": y.std(), "done": True})
        return x + y * new["scale"], new

    old = {"scale": jnp.ones(()), "done": jnp.array(False)}
    assert_close(gated(model, X, state=old, gates=[False])[1], old)
    assert "still writes" not in str(find_residuals(model, X, state=old))


def test_the_table_says_that_a_dropped_branch_writes_a_slice_of_its_input():
    def model(h, state):
        for i, w in enumerate(WEIGHTS[:2]):  # The token shift of RWKV.
            z = jax.nn.standardize(h)
            h = h + f(z + jnp.concatenate([state[i][:, None], z[:, :-1]], 1), w)
            state = state.at[i].set(z[:, -1])
        return h, state

    new = gated(model, X, state=X[:2], gates=[False, False])[1]
    assert (new[0] != X[0]).all() and "still writes" in str(find_residuals(model, X, state=X[:2]))


def test_a_linen_table_sees_sown_values_and_leaves_the_module_as_it_was():
    class Blocks(nn.Module):
        @nn.compact
        def __call__(self, h):
            for w in WEIGHTS:
                y = nn.Dropout(0.5, deterministic=False)(f(h, w))
                self.sow("largest", "entry", y.max(), jnp.maximum, lambda: 0.0)
                h = h + nn.BatchNorm(False)(y)
            return h

    variables = jax.jit(Blocks().init)(KEY, X)
    variables.pop("largest")
    options = {"mutable": ["batch_stats", "largest"], "rngs": {"dropout": KEY}}
    bound = Blocks().bind(variables, **options)
    table = jaxreg.linen.find_residuals(lambda module, x: module(x), bound, X)
    assert [found.rows for found in table] == ["mixed"] * 3
    assert "['largest']['entry'] merges the branches" in str(table)
    assert_close({name: own for name, own in bound.variables.items() if own}, variables)
    assert_close(bound(X), Blocks().apply(variables, X, **options)[0])


def with_a_rule(layer):
    ruled = jax.custom_jvp(layer)
    ruled.defjvp(lambda primals, tangents: jax.jvp(layer, primals, tangents))
    return ruled


def on_one_device(layer):
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = jax.P("data"), jax.P()
    return jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=specs)


@pytest.mark.parametrize("wrap", [with_a_rule, on_one_device])
@pytest.mark.parametrize("counts", [False, True])
def test_a_call_in_a_dropped_branch_runs_only_if_it_moves_a_count(wrap, counts):
    layer = wrap(lambda h, step: (f(h), step + 1 if counts else step))

    def model(h, state):
        y, step = layer(h, state)
        return h + y, step

    assert_close(gated(model, X, state=jnp.float32(3), gates=[False]), (X, 3 + counts))
    assert find_residuals(model, X, state=jnp.float32(3))[0].share == (not counts)


@pytest.mark.parametrize("moved", [lambda h: h.reshape(-1, 4), lambda h: h.astype(jnp.bfloat16)])
def test_a_value_from_the_input_of_a_dropped_branch_moves_on_though_it_is_cast_or_reshaped(moved):
    def model(h, state):
        tokens = moved(h)
        return h + f(tokens).reshape(h.shape), jnp.float32(tokens.max())

    assert gated(model, X, state=jnp.float32(0), gates=[False])[1] == moved(X).max()


@pytest.mark.parametrize("is_scanned", [False, True])
@pytest.mark.parametrize("decay", [jnp.multiply, lambda old, by: jnp.where(by > 0, old, 0)])
def test_a_memory_that_decays_by_x_before_its_update_takes_no_gate(decay, is_scanned):
    def layer(h, own, gate=1):
        w, old = own
        memory = decay(old, h[..., :1])
        memory = memory + h.mT @ (h @ w.T - f(h, w) @ memory)
        return h + gate * h @ memory, memory if gate else old

    def model(h, state, g=(1, 1, 1)):
        new = []
        for own, gate in zip(zip(WEIGHTS, state, strict=True), g, strict=True):
            h, memory = layer(h, own, gate)
            new.append(memory)
        return h, jnp.stack(new)

    scanned = lambda h, state: lax.scan(layer, h, (WEIGHTS, state))  # noqa: E731
    x, old = X / 4, normal(3, 4, 4, 4) / 4
    got = gated(scanned if is_scanned else model, x, state=old, gates=GATES, rate=0.0)
    assert_close(got, model(x, old, GATES))
