"""Rows that sum a table up are refused, wherever they stand, and chance sums are not."""

import numpy as np
import pytest

from jaxreg.data import _totals, load
from jaxreg.runs._settings import Settings

VALUES = np.random.default_rng(0).uniform(1, [6, 2, 30], (24, 3)).round(2)
ROWS = [f"{'pq'[i % 2]},{a},{b},{y}" for i, (a, b, y) in enumerate(VALUES)]


def summary(label, kinds="sss", values=VALUES):
    """A row with each column's sum (s), its mean (m) or nothing (-)."""
    cells = {"s": values.sum(0).round(2), "m": values.mean(0).round(2), "-": [""] * 3}
    return ",".join([label, *(str(cells[kind][i]) for i, kind in enumerate(kinds))])


def grouped(label, kinds="sss", above=False):
    rows = []
    for group in (slice(0, 5), slice(5, 6), slice(6, 24)):
        total = [summary(label, kinds, VALUES[group])]
        rows += total + ROWS[group] if above else ROWS[group] + total
    return rows


def save(folder, rows):
    (folder / "data.csv").write_text("\n".join(["kind,a,b,y", *rows]))
    return folder / "data.csv"


@pytest.mark.parametrize(
    ("rows", "row"),
    [
        (["Total,3.5,0.4,390", *ROWS], 1),
        ([*ROWS, "Gesamt,,,390"], 25),
        ([*ROWS[:7], "TOTAL:,1,1,1", *ROWS[7:]], 8),
        ([*ROWS, summary("Total"), summary("Average", "mmm")], 25),
        ([*ROWS, summary("Average", "mmm")], 25),
        (grouped("Subtotal p", "mmm"), 6),
        # The labels from here on are in no list.
        ([*ROWS, summary("")], 25),
        ([*ROWS, summary("Yhteensä", "--s")], 25),
        ([summary("World", "mms"), *ROWS], 1),
        ([*ROWS[:7], summary("All", "msm"), *ROWS[7:]], 8),
        ([*ROWS, summary("Razem"), summary("Średnia", "mmm")], 25),
        ([summary("Średnia", "mmm"), summary("Razem"), *ROWS], 2),
        (grouped("Zwischensumme"), 6),
        (grouped("p Ergebnis", "--s", above=True), 1),
        ([*grouped("Osasumma"), summary("Yhteensä"), summary("Keskiarvo", "mmm")], 6),
    ],
)
def test_a_total_is_no_example(tmp_path, rows, row):
    path = save(tmp_path, rows)
    with pytest.raises(ValueError, match=f"data row {row} .* is a total"):
        load(path, target="y", ignore="kind")


def test_an_old_run_keeps_the_total_that_it_was_trained_on(tmp_path):
    old = Settings(str(save(tmp_path, ["Total,3.5,0.4,390", *ROWS])), target="y", rules=3)
    assert old.load_data().train.y[0] == 390


def test_a_last_note_is_no_example(tmp_path):
    with pytest.raises(ValueError, match=r"data row 25 .* or a note"):
        load(save(tmp_path, [*ROWS, "Source: a survey,,,"]), target="y")


def test_a_category_called_total_can_be_declared(tmp_path):
    path = save(tmp_path, [row.replace("p", "Total") for row in ROWS])
    with pytest.raises(ValueError, match=r"ordinary value, give categorical=\['kind'\]"):
        load(path, target="y")
    assert load(path, target="y", categorical="kind").table.inputs["kind"] == ["q", "Total"]


def test_ordinary_columns_hold_no_total():
    random = np.random.default_rng(0)
    columns = [np.tile([1.0, 2, 3], 9), np.tile([10.0, 20, 30], 9), np.r_[np.ones(6), 6, [0] * 30]]
    columns.append(np.r_[np.tile([1.0, 2, 3], 40), np.tile([10.0, 20, 30], 40)])
    for length in (8, 12, 20, 100, 3000):
        for _ in range(30):
            normal = random.normal(size=length)
            columns += [normal, normal.round(), np.exp(normal).round(), 1.0 * (normal > -1)]
            columns += [random.integers(0, 4, length).astype(float)]
    for column in columns:
        pair = [column, random.uniform(size=len(column))]
        assert _totals._rounded_total(pair, len(column)) is None
        assert _totals._exact_total(pair, len(column)) is None


def test_small_counts_show_a_subtotal_in_two_columns(tmp_path):
    rows = ["p,1,2,0.5", "q,2,2,0.5", "p,1,1,0.5", "Osa,4,5,0.5"]
    rows += ["p,3,1,0.5", "q,1,1,0.5", "p,2,1,0.5", "Osa,6,3,0.5"]
    with pytest.raises(ValueError, match=r"data row 4 .* is a total"):
        load(save(tmp_path, rows), target="y")
