"""`prune_residuals` on random models, against their twins that are masked by hand.

`python -m tests.depth.model.test_random_pruning START STOP` tries those seeds.
"""

import sys

import jax
import numpy as np
import pytest

import jaxreg
from tests.depth.model.test_random_models import assert_equal, trial_and_calls


def check(seed):
    trial, _ = trial_and_calls(seed)
    model, rng = trial.model, np.random.default_rng(seed)
    if "own_drop_path" in model.parts:  # It is refused.
        return
    group = 1 if trial.gated.sum() % 2 else int(rng.choice([1, 2]))
    keep = rng.random(trial.gated.sum() // group) < 0.5
    gates = np.ones((len(trial.gated), trial.batch), bool)
    gates[trial.gated] = keep.repeat(group)[:, None]
    print(f"Seed {seed}: {model}, group={group}, keep={keep}")

    def fn(params, x, state):
        return model(params, x, state)

    pruned, small, state = jaxreg.prune_residuals(
        fn, trial.params, trial.x, keep=keep, group=group, state=trial.state
    )
    y, state = jax.jit(pruned)(small, trial.x, state=state)
    rates = np.zeros(len(gates), np.float32)
    want_y, want_state = jax.jit(model.twin)(trial.params, trial.x, trial.state, gates, rates)
    assert_equal("output", y, want_y)
    assert_equal("state", state, pruned.state.cut(want_state))


@pytest.mark.parametrize("seed", range(100, 103))
def test_a_random_model_equals_its_twin(seed):
    check(seed)


if __name__ == "__main__":
    import tests.conftest  # noqa: F401  Its compiler flags halve the time.

    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        check(seed)
        jax.clear_caches()
