"""Layers are told from the steps of a recurrence or a solver."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxreg.analysis import find_residuals
from tests.depth.model.common import DT, OTHERS, W, X, f, factors, gated, on
from tests.helpers import KEY, assert_close, normal


def over_time(step, *more):
    return lambda x: lax.scan(
        lambda h, own: (step(h, *own), None), x[:, 0], (x.swapaxes(0, 1), *more)
    )[0]


def solved_for_each_dt():
    return jnp.linalg.inv(jnp.eye(4) - DT[:, None, None] * W)


TIME = {
    "solved for each dt": lambda x: over_time(
        lambda h, x, w: h + f(h + x, w), solved_for_each_dt()
    )(x),
    "picked by a one-hot": lambda x: lax.fori_loop(
        0, 4, lambda t, h: h + f(h + jax.nn.one_hot(t, 4) @ x), x[:, 0]
    ),
    "picked by a where": lambda x: lax.fori_loop(
        0, 4, lambda t, h: h + f(h + jnp.where(jnp.arange(4) == t, x, 0).sum(-1)), x[:, 0]
    ),
    "a total so far": lambda x: lax.fori_loop(
        0, 4, lambda t, h: h + f(h + (jnp.arange(4) <= t) @ x), x[:, 0]
    ),
    "picked by the rows of a matrix": lambda x: lax.scan(
        lambda h, row: (h + f(h + row @ x), None), x[:, 0], np.eye(4)
    )[0],
    "masked and then indexed": lambda x: lax.fori_loop(
        0, 4, lambda t, h: h + f(h + (x * (jnp.arange(4) <= t))[:, t]), x[:, 0]
    ),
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

    with pytest.raises(ValueError, match=r"test_repeats.py:\d+.* tied layers, or the steps"):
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


CHANGING = {
    "taking turns": lambda x: jnp.stack([W, W, (other := -jnp.asarray(W)), other]),
    "dt for each channel": lambda x: jnp.asarray(OTHERS[0])[:, None] * W,
    "a hypernetwork": lambda x: jnp.einsum("le,eij->lij", W[:, :3], OTHERS),
    "computed one by one": lambda x: jnp.stack([(jnp.asarray(W) + t) ** 2 for t in range(4)]),
    "solved, and then reset": lambda x: solved_for_each_dt().at[0].set(jnp.eye(4)),
    "solved, after a first": lambda x: jnp.vstack([W[None], solved_for_each_dt()[1:]]),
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


@pytest.mark.parametrize(
    "stacked",
    [
        lambda ws: jnp.stack(ws).reshape(2, 2, 4, 4),
        lambda ws: jnp.stack([jnp.stack(ws[:2]), jnp.stack(ws[2:])]),
    ],
)
@pytest.mark.parametrize(("order", "are_tied"), [((0, 1, 2, 3), False), ((0, 0, 1, 1), True)])
def test_layers_that_are_stacked_for_a_scan_of_scans_are_told_apart(stacked, order, are_tied):
    layers = [W, *OTHERS]

    def model(x):
        inner = lambda h, w: (h + f(h, w), None)  # noqa: E731
        return lax.scan(
            lambda h, ws: lax.scan(inner, h, ws), x, stacked([layers[i] for i in order])
        )

    assert [found.repeats for found in find_residuals(model, X)] == [are_tied] * 4


def test_a_scan_is_over_time_though_its_cursor_starts_from_x():
    def model(x):
        def step(carry, _):
            h, cursor = carry
            return (h + f(h * x[0][jnp.arange(4), cursor]), cursor - 1), None

        return lax.scan(step, (jnp.ones((4, 4)), x[1] - 1), length=3)[0][0]

    table = find_residuals(model, (X, np.array([4, 3, 4, 3])))
    assert not table and "a scan over time" in str(table)


def test_the_second_of_two_steps_from_a_learned_start_repeats_the_first():
    def model(x):
        h, state = x + f(x, OTHERS[0]), jnp.asarray(X)
        for _ in range(2):
            state = state + f(state) * h
        return state

    assert [found.repeats for found in find_residuals(model, X)] == [False, True]


def test_the_two_sums_that_rotate_a_vector_onto_its_code_are_in_doubt():
    def model(x):
        e = x + f(x, OTHERS[0])
        code = jnp.asarray(W)[(e @ W.T).argmax(-1)]
        u, q, w = lax.stop_gradient((e, code, e + code))
        along = lambda one, other: (e[..., None, :] @ one[..., None])[..., 0] * other  # noqa: E731
        return e - 2 * along(w, w) + 2 * along(u, q)

    assert [found.repeats for found in find_residuals(model, X)] == [False, True, True]


@pytest.mark.parametrize("scanned", [False, True])
def test_the_remainder_of_a_map_has_no_gate_that_the_other_slices_lack(scanned):
    def blocks(h):
        if scanned:
            return lax.scan(lambda h, w: (h + f(h, w), None), h, OTHERS[1:])[0]
        return h + f(h, OTHERS[1])

    def model(x, g=None):
        x = x + on(g, 0, f(x))
        x = lax.map(blocks, x, batch_size=3)
        return x + on(g, 1, f(x, OTHERS[0]))

    assert "that a map has left over" in str(find_residuals(model, X))
    gates = [True, False]
    assert_close(gated(model, X, gates=gates), model(X, factors(gates)))


@pytest.mark.parametrize("steps", [2, 4])
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_first_step_repeats_though_it_makes_what_all_steps_share(steps, is_tied):
    def model(x):
        h = x + f(x, OTHERS[0])
        attention = jax.nn.softmax(f(h, OTHERS[1]) @ h.mT)
        for _ in range(steps):
            h = h + attention @ (f(h) if is_tied else h)
            h = h + f(h, OTHERS[2]) if is_tied else h
        return h

    first, *others = find_residuals(model, X)
    assert not first.repeats and [own.repeats for own in others] == [True] * steps * (1 + is_tied)


def test_a_layer_does_not_repeat_for_a_position_that_shared_weights_scale_inside_it():
    def model(x):
        for w in OTHERS:
            x = x + f(f(x + f(x), w), -w)
            x = x + f(x, w.T)
        return x

    assert [found.repeats for found in find_residuals(model, X)] == [False] * 6


def test_layers_whose_own_weights_go_through_a_solve_are_not_time():
    def model(x):
        weights = jnp.linalg.solve(jnp.eye(4) - normal(4, 4, 4), jnp.eye(4) + normal(4, 4, 4))
        return over_time(lambda h, x, w: h + f(h + x, w), weights)(x)

    assert [found.repeats for found in find_residuals(model, X)] == [False] * 4


@pytest.mark.parametrize("steps", [2, 3])
def test_the_first_step_repeats_though_each_projects_the_start_anew(steps):
    def model(x):
        h = start = x + f(x)
        for _ in range(steps):
            h = h + jax.nn.softmax(h @ (start @ OTHERS[0]).mT) @ (start @ OTHERS[1])
        return h

    assert [found.repeats for found in find_residuals(model, X)] == [False, *[True] * steps]
