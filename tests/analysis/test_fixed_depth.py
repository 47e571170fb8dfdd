import jax
import numpy as np
import pytest

from jaxreg import sample_layers
from jaxreg.analysis import depth_distribution, enumerate_gates, expectation
from tests.helpers import assert_close, keys

FIXED = {"mode": "fixed-depth"}


@pytest.mark.parametrize("rates", [[0.1, 0.7, 0.0, 0.4, 0.55], [0.1, 0.2, 0.7, 1.0]])
def test_enumeration_gives_the_frequencies_of_sample_layers(rates):
    gates, probabilities = enumerate_gates(rates, **FIXED)
    drawn = np.asarray(jax.jit(jax.vmap(lambda key: sample_layers(key, rates)))(keys(20_000)))
    frequencies = (drawn[:, None] == gates).all(-1).mean(0)
    assert (abs(frequencies - probabilities) <= 5 * np.sqrt(probabilities / 20_000)).all()
    assert_close(probabilities @ gates, 1 - np.array(rates))
    assert_close(np.bincount(gates.sum(1), probabilities), depth_distribution(rates, **FIXED))


def test_two_of_four_layers_are_never_all_dropped_or_all_kept():
    assert_close(expectation(lambda gates: gates.sum() ** 2, [0.5] * 4, **FIXED), 4)
    with pytest.raises(ValueError, match="stops at 8"):
        enumerate_gates([0.5] * 9, **FIXED)
