"""A table as a data set: each row is an example, or is forecast from the rows before it."""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxreg.data import _cells, _columns, _dataset, _labels, _times
from jaxreg.data._cells import Cells
from jaxreg.data._columns import Columns
from jaxreg.data._dataset import Dataset, Expected, Inputs, Label, Split, Table
from jaxreg.data._labels import fold
from jaxreg.data._reading import Budget, Options, listed, naming, option, warn
from jaxreg.data._times import Times

# A target of whole numbers is taken for classes if it has no more values than this.
_MAX_NUMBERED_CLASSES = 20


def load(path: Path, options: Options) -> Dataset:
    options.check_for("a table")
    if options.target is None:
        raise ValueError(f"is a table. Name the column to predict with {option('target')}")
    wanted = [name for name in (options.target, options.time) if name]
    with _cells.opened(path, wanted, options, None) as cells:
        target, time = cells.find(options.target), options.time and cells.find(options.time)
        names = _input_names(cells, target, time)
        declared = set(map(cells.find, options.categorical))
        times = _times.read_times(cells, time) if time else None
        used = list(dict.fromkeys([*names, target]))
        as_text = declared.intersection(used) | _columns.holding_text(cells, used)
        columns = _columns.read(cells, used, as_text)
    order, examples = _examples(columns, target, times)
    # Nothing of a series may be learnt from later rows, not even which categories there are.
    starts = _boundaries(times, examples, options) if times else None
    early, window = order[: starts[0]] if starts else order, options.window or 0
    classes = _classes(columns, target, early, options)
    y = _targets(columns, target, order, classes)
    if starts:
        examples = examples[examples >= window]
        rows = np.split(examples - window, np.searchsorted(examples, starts))
    else:
        rows = _dataset.split_at_random(y if classes else np.zeros(len(y), int))
    training = early if starts else order[rows[0]]
    inputs: dict[str, list[str] | None] = {}
    fills, marked = {}, []
    for name in names:
        if name in columns.words:
            inputs[name] = _columns.categories(columns, name, early, options)
        elif (is_gap := np.isnan(values := columns.values[name][training])).all():
            warn(f"Left out {name!r}, which is empty in training.")
        else:
            inputs[name], fills[name] = None, float(np.median(values[~is_gap]))
            marked += [name] * bool(is_gap.any())
    if not inputs:
        raise ValueError(f"has no column but {target!r} to predict it from")
    val_from, test_from = map(times.label, starts) if times and starts else (None, None)
    spelling = times.spelling if times else None
    found = cells.delimiter, columns.decimal, spelling, columns.percentages
    table = Table(target, inputs, time, options.window, val_from, test_from, fills, marked, *found)
    x = _matrix(columns, table, order, options)
    x = _windows(x, window)[:-1] if window else x
    train, val, test = (Split(x, y[window:], each) for each in rows)
    return Dataset(train, val, test, classes, table=table)


def count_cells(path: Path, options: Options) -> int:
    wanted = [name for name in (options.target, options.time) if name]
    with _cells.opened(path, wanted, options, None) as cells:
        return cells.length * len(cells.header)


def _input_names(cells: Cells, target: str, time: str | None) -> list[str]:
    """Sorted, so that the order of a file's columns changes nothing."""
    if time == target:
        raise ValueError(f"column {target!r} cannot be both the target and the time")
    names = set(map(cells.find, cells.options.features or cells.places))
    names -= {target, time, *map(cells.find, cells.options.ignore)}
    # A forecast always sees the target's own past.
    return sorted(names | ({target} if time else set()), key=lambda name: (fold(name), name))


def _examples(columns: Columns, name: str, times: Times | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows to read, in order, and the places among them that have a target."""
    is_gap = np.isnan(columns.values[name])
    if is_gap.all():
        raise ValueError(f"column {name!r} is empty, so there is nothing to learn or score")
    if is_gap.any():
        kind = "window" if times else "row"
        warn(f"Left out each {kind} with no {name!r}: {is_gap.sum()} of {len(is_gap)}.")
    order = times.order if times else np.flatnonzero(~is_gap)
    return order, np.flatnonzero(~is_gap[order])


def _boundaries(times: Times, examples: np.ndarray, options: Options) -> list[int]:
    """The first rows of validation and test. Any window gives the same ones."""
    length, window = len(examples), options.window or 0
    test = length - _dataset.test_size(length)
    if options.test_from is not None:
        test = int(examples.searchsorted(times.position("test_from", options.test_from)))
    val = max(0, test - _dataset.val_size(length))
    if options.val_from is not None:
        val = int(examples.searchsorted(times.position("val_from", options.val_from)))
    if not window + 2 <= val < test < length:
        raise ValueError(
            f"has {length} rows, from {times.label(0)} to {times.label(-1)}. That leaves {val} for "
            f"training, {max(0, test - val)} for validation and {length - test} for test. Each "
            f"needs one, and training needs {window + 2}. Lower {option('window')}, or move "
            f"{option('val_from')} and {option('test_from')}"
        )
    return examples[[val, test]].tolist()


def _classes(columns: Columns, name: str, rows: np.ndarray, options: Options) -> tuple[Label, ...]:
    """The classes of the target, or none for regression."""
    rows = rows[~np.isnan(columns.values[name][rows])]
    if name in columns.words:
        if options.task == "regression":
            raise ValueError(f"column {name!r} holds text, but regression needs numbers")
        return _labels.several(_columns.categories(columns, name, rows, options))
    values = np.unique(columns.values[name][rows])
    are_few = len(values) <= min(_MAX_NUMBERED_CLASSES, len(rows) // 2)
    are_labels = not options.time and are_few and (values == values.round()).all()
    if options.task == "classification" or (options.task == "auto" and are_labels):
        return _labels.several(_labels.flatten(values).tolist())
    return ()


def _latest(column: np.ndarray, order: np.ndarray) -> np.ndarray:
    """`order`, with each gap replaced by the last earlier row that has a value, if there is one."""
    return order[np.maximum.accumulate(np.arange(len(order)) * ~np.isnan(column[order]))]


def _targets(
    columns: Columns, name: str, order: np.ndarray, classes: tuple[Label, ...]
) -> np.ndarray:
    """A gap is never an example. It repeats the last target, which a forecast is compared with."""
    column = columns.values[name]
    rows = _latest(column, order)
    rows[np.isnan(column[rows])] = np.nanargmin(column)
    with naming(f"column {name!r}"):
        if name in columns.words:
            words, codes = _columns.texts(columns, name, rows)
            return _labels.encode(np.array(words, object), classes)[codes]
        if classes:
            return _labels.encode(_labels.flatten(column[rows]), classes)
        return _labels.quantities(column[rows])


def _matrix(columns: Columns, table: Table, order: np.ndarray, options: Options) -> np.ndarray:
    """The inputs of the rows `order`, as float32: numbers as they are, and categories one-hot."""
    starts, filled = table.starts(), []
    shape = len(order), starts[-1]
    Budget(options.max_gb).add(4 * shape[0] * shape[1], f"makes inputs of shape {shape}")
    x = np.zeros(shape, np.float32)
    for (name, known), start, end in zip(table.inputs.items(), starts, starts[1:], strict=False):
        column = columns.values[name]
        is_gap, rows = np.isnan(column[order]), _latest(column, order) if table.time else order
        filled += [f"{is_gap.sum()} in {name!r}"] * bool(is_gap.any())
        if known is None:
            x[:, start] = np.nan_to_num(column[rows], nan=table.fills[name])
            x[:, start + 1 : end] = is_gap[:, None]
            continue
        words, codes = _columns.texts(columns, name, rows)
        places = _labels.positions(words, known)
        if new := listed(sorted(words[i] for i in np.flatnonzero(places < 0) if words[i])):
            warn(f"{name!r} has {new}, which no training row has. Each counts as no category.")
        hot = places[codes]
        x[np.flatnonzero(hot >= 0), start + hot[hot >= 0]] = 1
    if filled:
        warn(f"Filled missing inputs: {', '.join(filled)}.")
    return x


def _windows(x: np.ndarray, window: int) -> np.ndarray:
    """A view whose example `i` is the rows `i` to `i + window - 1`, so that none is copied."""
    if len(x) < window:
        raise ValueError(f"has {len(x)} rows, but the model's window needs {window}")
    return sliding_window_view(x, window, axis=0).swapaxes(1, 2)


def _read_again(
    path: Path, model: Expected, has_target: bool
) -> tuple[Table, Columns, Times | None]:
    """Another file's columns, read as those of training were."""
    if (table := model.table) is None:
        raise ValueError("is a table, but the model was not trained on one")
    as_text = {name: known is not None for name, known in table.inputs.items()}
    if has_target:
        as_text[table.target] = any(isinstance(label, str) for label in model.classes)
    wanted = [*as_text, *filter(None, [table.time])]
    # Predictions are matched to rows by their number, so a row of gaps gets one too.
    keeps_empty = not has_target and not table.time
    with _cells.opened(path, wanted, model.options, table, keeps_empty=keeps_empty) as cells:
        cells.places = {name: cells.places[cells.find(name)] for name in wanted}
        times = _times.read_times(cells, table.time) if table.time else None
        return table, _columns.read(cells, list(as_text), set(filter(as_text.get, as_text))), times


def labelled(path: Path, model: Expected) -> dict[str, Split]:
    """Every row, or for a series those that the run neither trained nor chose on, if it has any."""
    table, columns, times = _read_again(path, model, has_target=True)
    order, examples = _examples(columns, table.target, times)
    x = _matrix(columns, table, order, model.options)
    y = _targets(columns, table.target, order, model.classes)
    if not (times and table.window and table.test_from):
        return {"test": Split(x, y, examples)}
    if (last := examples[-1]) < table.window:
        raise ValueError(f"has {last + 1} rows, but the model's window needs {table.window + 1}")
    name, start = "test", times.position("test_from", table.test_from)
    if start > last:
        name, start = "earlier", 0
        warn(
            f"{path} ends before {table.test_from}, where the run's test split starts. All of it "
            "is scored as 'earlier', which is no test: the run may have trained on it."
        )
    rows = examples[examples >= max(start, table.window)] - table.window
    return {name: Split(_windows(x, table.window)[:-1], y[table.window :], rows)}


def unlabelled(path: Path, model: Expected) -> Inputs:
    """Every row, or for a series every window, of which the last forecasts the next value."""
    table, columns, times = _read_again(path, model, has_target=False)
    is_gap = np.isnan(columns.values[table.target if times else min(table.inputs)])
    if not (times and table.window):
        x = _matrix(columns, table, np.arange(len(is_gap)), model.options)
        return Inputs(x, "row", range(1, len(x) + 1))
    # People add the rows that they want forecast, and leave their target empty.
    end = len(np.trim_zeros(~is_gap[times.order], "b"))
    x = _matrix(columns, table, times.order[:end], model.options)
    return Inputs(_windows(x, table.window), "after", times.labels(slice(table.window - 1, end)))
