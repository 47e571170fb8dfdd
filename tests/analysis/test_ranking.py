"""`rank_residuals`, against a search that is written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

from jaxreg.analysis import Ranking, rank_residuals
from tests.helpers import needs_four_devices, normal

DEPTH = 6
WEIGHTS, BATCHES = normal(DEPTH, 4, 4) / 2, [normal(3, 4, seed=seed) for seed in range(2)]
LAYERS = {"layers": [{"w": w} for w in WEIGHTS]}


def unrolled(x):
    for layer in LAYERS["layers"]:
        x = x + jnp.tanh(x @ layer["w"])
    return jnp.mean((x - 1) ** 2)


def scanned(x):
    return jnp.mean((lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, WEIGHTS)[0] - 1) ** 2)


def without(removed, batches=BATCHES):
    losses = []
    for x in batches:
        x = np.asarray(x, np.float64)
        for w in np.delete(WEIGHTS, removed, 0):
            x = x + np.tanh(x @ w)
        losses.append(np.mean((x - 1) ** 2))
    return np.mean(losses)


@pytest.mark.parametrize("loss", [unrolled, scanned])
@pytest.mark.parametrize(
    ("options", "groups"),
    [
        ({}, [[i] for i in range(DEPTH)]),
        ({"group": 2}, [[0, 1], [2, 3], [4, 5]]),
        ({"where": lambda found: found.index % 2}, [[1], [3], [5]]),
    ],
)
def test_the_search_is_greedy_on_unscaled_losses(loss, options, groups):
    ranking, removed = rank_residuals(loss, iter(BATCHES), remove=3, **options), []
    assert ranking.whole == pytest.approx(without([]), 1e-5)
    assert ranking.alone == pytest.approx([without(group) for group in groups], 1e-5)
    for chosen, after in zip(ranking.order, ranking.losses, strict=True):
        left = [group for group in groups if group[0] not in removed]
        removed += min(left, key=lambda group: without(removed + group))
        assert groups[chosen][-1] == removed[-1] and after == pytest.approx(without(removed), 1e-5)
    assert ranking.keep(0).all() and set(np.flatnonzero(~ranking.keep(2))) == {*ranking.order[:2]}


def test_it_compiles_once_for_each_shape_with_the_weights_as_arguments(caplog):
    batches = [*BATCHES, normal(1, 4)]
    with jax.log_compiles():
        ranking = rank_residuals(scanned, batches, remove=2)
    compiled = [record.message for record in caplog.records if "Compiling" in record.message]
    assert len(compiled) == 2 and all("float32[6,4,4]" in message for message in compiled)
    assert ranking.whole == pytest.approx(without([], batches), 1e-5)


@needs_four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind):
    batch = normal(8, 4)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(kind,))):
        ranking = rank_residuals(scanned, [jax.device_put(batch, jax.P("data"))], remove=1)
    assert ranking.alone == pytest.approx([without([i], [batch]) for i in range(DEPTH)], 1e-5)


def test_a_nan_without_a_layer_ranks_it_last(tmp_path):
    def loss(x):
        for weight in (3.0, 0.1, 0.2):
            x = x + x @ jnp.full((1, 1), weight)
        return jnp.sqrt(x[0] - 2)

    ranking = rank_residuals(loss, [jnp.ones(1)], remove=3)
    assert np.isnan(ranking.alone[0]) and ranking.order == (2, 1, 0)
    ranking.plot(tmp_path / "ranking.png")
    assert (tmp_path / "ranking.png").read_bytes().startswith(b"\x89PNG")


def test_it_prints_as_a_table():
    assert rank_residuals(unrolled, BATCHES, remove=1).names[2] == "layers/2/w"
    ranking = Ranking(1.0, (np.nan, 1.25, 9.0, 2.0), (1, 2), (1.25, 3.0), tuple("abcd"))
    assert str(ranking).splitlines() == [
        "Loss of the whole model: 1.000",
        "group  loss without it  removed  loss by then  module",
        "1      1.250            1        1.250         b",
        "2      9.000            2        3.000         c",
        "3      2.000                                   d",
        "0      nan                                     a",
    ]
    with pytest.raises(ValueError, match="remove=3 is more than the 2 groups"):
        ranking.keep(3)


def test_only_a_terminal_gets_a_progress_bar(capsys, monkeypatch):
    rank_residuals(scanned, BATCHES, remove=2)
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    rank_residuals(scanned, BATCHES, remove=2)
    assert "12/12" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loss", "batches", "remove", "error", "message"),
    [
        (scanned, [], 1, ValueError, "batches is empty"),
        (scanned, {"x": BATCHES[0]}, 1, TypeError, r"batches is a dict.*\[batch\]"),
        (scanned, BATCHES, 7, ValueError, "remove=7 is more than the model's 6 groups"),
        (scanned, BATCHES, 0, ValueError, "remove=0 is too small"),
        (scanned, [BATCHES[0] * np.nan], 1, ValueError, "loss is nan for the whole model"),
        (lambda x: x * scanned(x), BATCHES, 1, ValueError, r"loss returns .* shape \(3, 4\)"),
        (lambda x: (scanned(x), {}), BATCHES, 1, TypeError, "loss returns a tuple"),
        (jnp.sum, BATCHES, 1, ValueError, "no residual sum"),
    ],
)
def test_bad_input_is_named(loss, batches, remove, error, message):
    with pytest.raises(error, match=message):
        rank_residuals(loss, batches, remove=remove)
