"""Random leaves of state that several layers write, each against its own rule written by hand.

Every branch has a *tap*, with an entry for each example. A leaf either takes the taps one by one as
the layers run, or is made from all of them afterwards. Several leaves read the same taps.

`python -m tests.depth.model.test_random_state START STOP` tries those seeds.
"""

import functools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.depth.model.common import X, f, gated
from tests.helpers import assert_close, normal

LAYERS, COUNT = 3, 6  # Each layer has two branches.
WEIGHTS = normal(LAYERS, 2, 2, 4, 4) / 2
EACH, ONE = (COUNT, 4, 4), (4, 4)  # The shapes of all the taps, and of one.

# update(leaf, tap, its number). The twin leaves out the update of a dropped example.
IN_TURN = {
    "total": (ONE, lambda leaf, tap, i: leaf + tap),
    "total, newest first": (ONE, lambda leaf, tap, i: tap**2 + leaf),
    "total with a count": (ONE, lambda leaf, tap, i: leaf + (tap + 1)),
    "tied mean": (ONE, lambda leaf, tap, i: leaf + 0.25 * (tap - leaf)),
    "entries": (EACH, lambda leaf, tap, i: leaf.at[i].set(tap)),
    "added entries": (EACH, lambda leaf, tap, i: leaf.at[i].add(tap)),
    "means in place": (EACH, lambda leaf, tap, i: leaf.at[i].set(0.75 * leaf[i] + 0.25 * tap)),
    "two writes": (
        EACH,
        lambda leaf, tap, i: (
            leaf.at[i, :, 0]
            .set(leaf[i, :, 0] + tap[:, 0])
            .at[i, :, 1]
            .add(leaf[i, :, 0] * tap[:, 1])
        ),
    ),
}


def stacked(taps):
    return jnp.stack(taps) if isinstance(taps, list) else taps


def or_old(new, old, kept):
    return jnp.where(kept[..., None], new, old)


def total(old, taps, kept):
    return old + or_old(taps, 0, kept).sum(0)


# (make(old, taps), twin(old, taps, kept)). The taps are a list if the layers are unrolled.
AFTERWARDS = {
    "stack": (
        EACH,
        lambda old, taps: stacked(taps),
        lambda old, *rest: or_old(rest[0], old, rest[1]),
    ),
    "turned stack": (
        (4, COUNT, 4),
        lambda old, taps: stacked(taps).swapaxes(0, 1),
        lambda old, taps, kept: or_old(taps.swapaxes(0, 1), old, kept.T),
    ),
    "added stack": (
        EACH,
        lambda old, taps: old + stacked(taps),
        lambda old, taps, kept: old + or_old(taps, 0, kept),
    ),
    "summed stack": (ONE, lambda old, taps: old + stacked(taps).sum(0), total),
    "merged": (
        ONE,
        lambda old, taps: 0.5 * old + stacked(taps).max(0),
        lambda old, taps, kept: or_old(0.5 * old + taps.max(0), old, kept.all(0)),
    ),
}
OF_LISTS = {
    "sum": (ONE, lambda old, taps: old + sum(taps), total),
    "sum backwards": (ONE, lambda old, taps: sum(taps[::-1], old), total),
    "brackets": (ONE, lambda old, t: (t[3] + (t[0] + t[5])) + (old + (t[2] + t[1])) + t[4], total),
    "stacked means": (
        EACH,
        lambda old, taps: jnp.stack([0.75 * old[i] + 0.25 * tap for i, tap in enumerate(taps)]),
        lambda old, taps, kept: or_old(0.75 * old + 0.25 * taps, old, kept),
    ),
}
MADE = AFTERWARDS | OF_LISTS


class Model(NamedTuple):
    leaves: tuple[str, ...]
    is_scanned: bool
    is_parallel: bool
    is_checkpointed: bool
    taps_branch: bool  # Whether the branch reads the tap itself.

    def layer(self, carry, own):
        """The twin has `kept`, which says which examples each of the two branches keeps."""
        (h, leaves), (weights, number, kept), taps = carry, own, []
        before = h
        for j in range(2):
            inner = f(before if self.is_parallel else h, weights[j, 0])
            taps.append(inner.mean(1))
            y = f(inner + taps[j][:, None] if self.taps_branch else inner, weights[j, 1])
            h = h + (y if kept is None else kept[j][:, None, None] * y)
            new = {name: IN_TURN[name][1](leaves[name], taps[j], 2 * number + j) for name in leaves}
            leaves = new if kept is None else {n: or_old(new[n], leaves[n], kept[j]) for n in new}
        return (h, leaves), taps

    def __call__(self, h, state):
        carry, made = (h, {n: state[n] for n in state if n in IN_TURN}), MADE.keys() & state
        layer = jax.checkpoint(self.layer) if self.is_checkpointed else self.layer
        if self.is_scanned:

            def step(carry, own):
                carry, taps = layer(carry, own)
                return carry, {name: jnp.stack(taps) for name in made}

            carry, stacks = lax.scan(step, carry, (WEIGHTS, jnp.arange(LAYERS), None))
            taps_for = {name: stack.reshape(EACH) for name, stack in stacks.items()}
        else:
            taps = []
            for number, weights in enumerate(WEIGHTS):
                carry, own = layer(carry, (weights, number, None))
                taps += own
            taps_for = dict.fromkeys(made, taps)
        return carry[0], carry[1] | {n: MADE[n][1](state[n], taps_for[n]) for n in made}

    def twin(self, h, state, kept):
        carry, taps = (h, {name: state[name] for name in state if name in IN_TURN}), []
        for number, weights in enumerate(WEIGHTS):
            carry, own = self.layer(carry, (weights, number, kept[2 * number :]))
            taps += own
        made = {n: MADE[n][2](state[n], jnp.stack(taps), kept) for n in MADE.keys() & state}
        return carry[0], carry[1] | made


def check(seed):
    rng = np.random.default_rng(seed)
    is_scanned, *others = map(bool, rng.random(4) < 0.5)
    kinds = IN_TURN | (AFTERWARDS if is_scanned else MADE)
    model = Model(tuple(map(str, rng.choice(list(kinds), 4, replace=False))), is_scanned, *others)
    state = {name: np.float32(rng.normal(size=kinds[name][0])) for name in model.leaves}

    mode = str(rng.choice(["batch", "fixed-depth", "row", "subset"]))
    size = 2 if mode == "fixed-depth" else int(rng.choice([1, 1, 2]))
    count = size * rng.integers(1, COUNT // size + 1) if rng.random() < 0.5 else COUNT
    chosen = np.sort(rng.permutation(COUNT)[:count])
    gates = rng.random((count // size, 4) if mode in ("row", "subset") else count // size) < 0.6
    kept = np.ones((COUNT, 4), bool)
    kept[chosen] = gates.reshape(len(gates), -1).repeat(size, axis=0)
    if rng.random() < 0.3:  # JAX converts a weakly typed array before and after each update.
        state = {name: jnp.full(leaf.shape, leaf.item(0)) for name, leaf in state.items()}
    print(model, mode, chosen, gates)  # Shown if it fails.

    options = {"mode": mode, "group": size, "where": lambda found: found.index in chosen}
    run = functools.partial(gated, model, X, rate=0.5, scaling="none", **options)
    got = jax.jit(lambda state, gates: run(state=state, gates=gates))(state, gates)
    assert_close(got, jax.jit(model.twin)(X, state, kept))


@pytest.mark.parametrize("seed", range(8))
def test_each_piece_of_a_random_leaf_follows_its_own_gate(seed):
    check(seed)


if __name__ == "__main__":
    import tests.conftest  # noqa: F401  Its compiler flags halve the time.

    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        check(seed)
        jax.clear_caches()
