"""Every cell of a random table must come back as it was written, in its own row and column."""

import csv
from typing import NamedTuple

import duckdb
import numpy as np
import pytest

from jaxreg.data import load
from jaxreg.data._dataset import Expected
from jaxreg.data._sources import labelled, unlabelled
from jaxreg.runs._settings import Settings

WORDS = np.array(["ash", "b, c", 'd "e"', "f;g", "Öl"])
WINDOW = 3


class Column(NamedTuple):
    """Its cells as text, their type in Parquet, and the inputs that they must become."""

    cells: np.ndarray
    kind: str
    inputs: np.ndarray


def random_column(random, kind, length):
    if kind == "VARCHAR":
        # Every word is among the first rows, which a series trains on.
        codes = np.r_[: len(WORDS), random.integers(len(WORDS), size=length - len(WORDS))]
        return Column(WORDS[codes], kind, np.eye(len(WORDS))[codes])
    values = random.integers(-9999, 9999, length)
    values = values / 16 if kind == "DOUBLE" else values
    return Column(np.array(list(map(str, values.tolist()))), kind, values[:, None])


def write(path, columns, rows, random):
    """Writes those rows, with the columns in any order."""
    names = random.permutation(list(columns)).tolist()
    delimiter, text = random.choice(list(",;\t|")), path.with_suffix(".csv")
    with text.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(names)
        writer.writerows(zip(*(columns[name].cells[rows].tolist() for name in names), strict=True))
    if path.suffix == ".parquet":
        kinds = {name: columns[name].kind for name in names}
        table = duckdb.read_csv(str(text), sep=delimiter, header=True, columns=kinds, quotechar='"')
        table.write_parquet(str(path), row_group_size=2048)
    return path


@pytest.mark.parametrize(
    ("seed", "size", "suffix", "is_series"),
    [
        *((seed, 1500, ("csv", "parquet")[seed % 2], seed % 4 > 1) for seed in range(4)),
        # DuckDB works in parallel from 122,880 cells.
        (8, 10**6, "csv", False),
        (9, 10**6, "parquet", True),
        (10, 200_000, "csv", True),
        (11, 200_000, "parquet", False),
    ],
)
def test_every_cell_is_loaded_as_it_was_written(tmp_path, seed, size, suffix, is_series):
    random = np.random.default_rng(seed)
    width = random.integers(2, 30) if size < 10**5 else random.integers(20, 30)
    length, path = size // width, tmp_path / f"table.{suffix}"
    kinds = random.choice(["BIGINT", "DOUBLE", "VARCHAR"], width)
    columns = {f"c{i:02}": random_column(random, kind, length) for i, kind in enumerate(kinds)}
    ignored = tuple(name for name in list(columns)[1:] if random.random() < 0.15)
    columns["y"] = target = random_column(random, random.choice(["DOUBLE", "VARCHAR"]), length)
    used = [name for name in columns if name not in ignored and (is_series or name != "y")]
    x = np.hstack([columns[name].inputs for name in used])
    y = target.inputs.argmax(1) if target.kind == "VARCHAR" else target.inputs[:, 0]
    options, rows = {"target": "y", "ignore": ignored}, np.arange(length)
    if is_series:
        times = (np.datetime64("2000-01-01T00:00:00") + rows * np.timedelta64(1, "h")).astype(str)
        columns["time"] = Column(times, "TIMESTAMP", rows)
        options |= {"time": "time", "window": WINDOW}
        rows = random.permutation(length)
        x = np.stack([x[start : length - WINDOW + 1 + start] for start in range(WINDOW)], 1)
        y = y[WINDOW:]

    data = load(write(path, columns, rows, random), **options)
    assert data.classes == (tuple(WORDS) if target.kind == "VARCHAR" else ())
    splits = data.train, data.val, data.test
    assert np.array_equal(np.sort(np.concatenate([s.rows for s in splits])), np.arange(len(y)))
    for split in splits:
        assert all(map(np.array_equal, split.take(slice(None)), (x[split.rows], y[split.rows])))

    # What `predict` and `evaluate` give the model. A smaller file is laid out anew for them.
    model = Expected(data.input_shape, data.classes, data.table, Settings(**options).reading())
    if size < 10**6:
        write(path, columns, rows, random)
    assert np.array_equal(unlabelled(model, path).x, x)
    if size < 10**6:
        scored = data.test.rows if is_series else rows
        found = labelled(model, path)["test"].take(slice(None))
        assert all(map(np.array_equal, found, (x[scored], y[scored])))
