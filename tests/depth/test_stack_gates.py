import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxreg import drop_rates, sample_layers
from jaxreg._depth.gate.draws import mean_depth
from tests.helpers import KEY, keys

draw = jax.jit(jax.vmap(sample_layers, (0, None)))


@given(st.lists(st.sampled_from([0.0, 1.0]) | st.floats(0, 1), min_size=7, max_size=7))
def test_exact_marginals_and_a_fixed_count(rates):
    rates = np.array(rates)
    gates, mean = np.asarray(draw(keys(4000), rates)), (1 - rates).sum()
    assert (
        abs(gates.mean(0) - (1 - rates)) <= 5 * np.sqrt(rates * (1 - rates) / 4000) + 1e-9
    ).all()
    assert set(gates.sum(1)) <= {math.floor(mean), math.ceil(mean)}
    assert gates.sum(1).max() <= math.ceil(mean_depth(rates))


@pytest.mark.parametrize(
    ("rates", "count"),
    [
        ([0.7] * 10, 3),
        (np.float32([0.1] * 1200), 1080),
        (drop_rates(12, 0.5, schedule="timm"), 9),
        ([1 / 3] * 3 + [0, 1], 3),
        ([], 0),
    ],
)
def test_rounding_does_not_change_a_whole_count(rates, count):
    rates = np.asarray(rates)
    assert mean_depth(rates) == count
    assert (draw(keys(20), rates).sum(1) == count).all()


def test_every_pattern_occurs_and_jit_changes_none():
    gates = np.asarray(draw(keys(4000), np.full(7, 3 / 7)))
    assert len(np.unique(gates, axis=0)) == math.comb(7, 3)
    assert (jax.vmap(lambda key: sample_layers(key, [3 / 7] * 7))(keys(4000)) == gates).all()


@pytest.mark.parametrize(
    ("rates", "message"), [(0.5, "one rate for each"), ([0.5, 2], "range"), (["a"], "numeric")]
)
def test_bad_rates(rates, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sample_layers(KEY, rates)
