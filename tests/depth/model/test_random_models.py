"""`gate_residuals` on random models, against their twins that are masked by hand.

`python -m tests.depth.model.test_random_models START STOP` tries those seeds, in every mode.
"""

import functools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg.analysis import find_residuals
from tests.depth.model.random_models import random_model


class Call(NamedTuple):
    mode: str
    gates: str  # "concrete" or "traced" ones are passed in, and "drawn" ones are returned.
    execution: str = "auto"
    group: int = 1


def random_calls(model, rng):
    """One call of each kind. The first passes in subsets, where most can go wrong."""

    def given():
        return str(rng.choice(["concrete", "traced"]))

    return [
        call._replace(group=int(rng.choice([1, 1, 2])))
        for call in [
            Call("subset", given()),
            Call("fixed-depth", "drawn"),
            Call("subset", "drawn"),
            Call("batch", given(), str(rng.choice(["auto", "auto", "mask"]))),
            Call("row", given()),
            Call("batch", "drawn"),
            Call("row", "drawn"),
            # Skipping pads the kept rows with dropped ones, which a mixing branch would see.
            Call("row", given(), "mask" if model.mixes else "skip"),
        ]
    ]


def refusal(model, call):
    """Whether the call "must" be refused, or "may" be, or "must not"."""
    by_row = call.mode in ("row", "subset")
    if "own_drop_path" in model.parts or (by_row and "unpadded" in model.sums):
        return "must"
    # What has a batch axis belongs in x.
    return "may" if by_row and "conditioned_by_closure" in model.parts else "must not"


def with_gradients(fn, params, x, *args):
    """`fn(params, x, *args) -> (y, rest)`, as `(y, gradients), rest`."""

    def of_floats(params, floats):
        return fn(params, x | floats, *args)

    floats = {name: x[name] for name in ("features", "condition")}
    y, pullback, rest = jax.vjp(of_floats, params, floats, has_aux=True)
    cotangent = jax.tree.map(lambda leaf: np.cos(np.arange(leaf.size)).reshape(leaf.shape), y)
    return (y, pullback(jax.tree.map(jnp.float32, cotangent))), rest


def assert_equal(what, got, want):
    """Rounding grows with the largest entry, and a wrong row or gate is far above it."""
    assert jax.tree.structure(got) == jax.tree.structure(want), f"the {what} has another structure"
    largest = max((np.abs(leaf).max() for leaf in jax.tree.leaves(want)), default=0)
    for (path, mine), theirs in zip(
        jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True
    ):
        name = what + jax.tree_util.keystr(path)
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype), f"{name} has another type"
        error, size = np.abs(np.asarray(mine) - theirs).max(), np.abs(theirs).max()
        assert error <= 1e-3 * size + 1e-5 * largest, f"{name} is off by {error:.2g} in {size:.2g}"


class Trial:
    """A model with its weights, input and state."""

    def __init__(self, model, seed):
        self.model, self.seed, self.batch = model, seed, model.sizes[0]
        self.params, self.x, self.state = model.init(np.random.default_rng(seed))
        self.has_state = bool(jax.tree.leaves(self.state))

        def twin(params, x, state, gates, rates, kept_rows):
            return with_gradients(model.twin, params, x, state, gates, rates, kept_rows)

        self._twin = jax.jit(twin, static_argnums=5)

    def _as_passed(self, params, state):
        """`fn` and `state`. A model without state is passed as a user would pass it."""
        if self.has_state:
            return functools.partial(self.model, params), state
        return lambda x: self.model(params, x, state)[0], None

    @functools.cached_property
    def gated(self):
        """Which of the model's sums have a gate. An indexed add may be listed instead."""
        fn, state = self._as_passed(self.params, self.state)
        found = find_residuals(fn, self.x, state=state)
        if len(found) == len(self.model.sums):
            return np.ones(len(found), bool)
        gated = np.array(self.model.sums) != "indexed_add"
        is_listed = "indexed_add" in str(found)
        if len(found) != gated.sum() or not is_listed:
            raise AssertionError(f"{len(gated)} gates expected.\n{found}")
        return gated

    def check(self, call):
        rng = np.random.default_rng(self.seed)
        # Indices from outside make a whole group masked, which the twin cannot foresee.
        is_unclear = call.mode == "subset" and self.model.mixes and self.model.reads_positions
        if self.gated.sum() % call.group or is_unclear:
            call = call._replace(group=1)
        # Every batch is a multiple of 4, so that a subset keeps exactly its share of the rows.
        rates = rng.choice([0, 0.25, 0.25, 0.5, 0.75], self.gated.sum() // call.group)
        # Subsets at unequal rates may share a size, and a mixing branch would see the padding.
        if (call.mode == "subset" and self.model.mixes) or rng.random() < 0.3:
            rates = np.full_like(rates, rng.choice([0.25, 0.5, 0.75]))
        given = self._given(call.mode, rates, rng)
        expected = refusal(self.model, call)
        try:
            (y, gradients), (state, gates) = self._through_jaxreg(call, rates, given)
        except ValueError:
            if expected == "must not":
                raise
            return
        assert expected != "must", "it was not refused"

        gates = np.asarray(gates)
        assert (gates.shape, gates.dtype) == (given.shape, bool), "the gates have another type"
        assert gates[rates == 0].all(), "a gate at rate 0 dropped something"
        if call.mode == "subset":
            assert (gates.sum(1) == given.sum(1)).all(), "a subset has another size"
        (want_y, want_gradients), want_state = self._by_hand(call, rates, gates)
        assert_equal("output", y, want_y)
        assert_equal("state", state, want_state)
        assert_equal("gradient", gradients, want_gradients)

    def _given(self, mode, rates, rng):
        if mode == "subset":
            return np.array([rng.permutation(self.batch) >= self.batch * rate for rate in rates])
        if mode == "row":
            return rng.random((len(rates), self.batch)) >= rates[:, None]
        return (rng.random(len(rates)) < 0.5) | (rates == 0)

    def _through_jaxreg(self, call, rates, given):
        options = {"rate": rates.tolist(), "mode": call.mode, "execution": call.execution}
        if call.group > 1:
            options["group"] = call.group

        def run(params, x, old, key, traced):
            fn, state = self._as_passed(params, old)
            gate = functools.partial(jaxreg.gate_residuals, state=state, deterministic=False)
            if call.gates == "drawn":
                out = gate(key, fn, x, return_gates=True, **options)
                (y, gates), new = out if self.has_state else (out, old)
            else:
                gates = traced if call.gates == "traced" else given
                out = gate(None, fn, x, gates=gates, **options)
                y, new = out if self.has_state else (out, old)
            return y, (new, gates)

        args = self.params, self.x, self.state, jax.random.key(self.seed), given
        # Before JAX 0.12.1, XLA's Triton matmuls fail to compile with some of these tiny norms.
        flags = {"xla_gpu_enable_triton_gemm": False}
        return jax.jit(functools.partial(with_gradients, run), compiler_options=flags)(*args)

    def _by_hand(self, call, rates, gates):
        """The twin takes a rate for every sum, and a gate for every sum and row."""
        all_gates = np.ones((len(self.gated), self.batch), bool)
        all_rates = np.zeros(len(self.gated), np.float32)
        all_gates[self.gated] = gates.reshape(len(gates), -1).repeat(call.group, axis=0)
        all_rates[self.gated] = rates.repeat(call.group)
        # A closure fixes the batch size, so a mixing branch beside it is masked.
        is_fixed = "conditioned_by_closure" in self.model.parts
        sees_fewer = call.mode == "subset" and self.model.mixes and not is_fixed
        kept_rows = tuple(all_gates.sum(1).tolist()) if sees_fewer else None
        return self._twin(self.params, self.x, self.state, all_gates, all_rates, kept_rows)


def trial_and_calls(seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng)
    return Trial(model, seed), random_calls(model, rng)


@pytest.mark.parametrize("seed", range(100, 110))  # Together these hold most parts and sums.
def test_a_random_model_equals_its_twin(seed):
    trial, (subset, *others) = trial_and_calls(seed)
    for call in (subset, others[seed % len(others)]):
        print(trial.model, call)  # Shown if it fails.
        trial.check(call)


def fuzz(seeds):
    """Prints each seed that fails, with its model and its failing calls. Returns their number."""
    failed = 0
    for seed in seeds:
        trial, calls = trial_and_calls(seed)
        problems = []
        for call in calls:
            try:
                trial.check(call)
            except Exception as error:
                message = " ".join(str(error).split())[:300]
                problems.append(f"  {call}: {type(error).__name__}: {message}")
        if problems:
            failed += 1
            print(f"Seed {seed}: {trial.model}", *problems, sep="\n", flush=True)
        jax.clear_caches()
    return failed


if __name__ == "__main__":
    import tests.conftest  # noqa: F401  Its compiler flags halve the time.

    seeds = range(int(sys.argv[1]), int(sys.argv[2]))
    failed = fuzz(seeds)
    print(f"{failed} of {len(seeds)} models fail.")
    sys.exit(bool(failed))
