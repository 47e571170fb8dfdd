"""Sources that hold arrays named like `x_train`: .npz, IDX and CIFAR files, and the digits."""

import textwrap
import warnings
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxreg.data import _cifar, _idx, _inputs, _labels, _npz, _scales, _splitting
from jaxreg.data._dataset import Dataset, Inputs, Split
from jaxreg.data._options import Options, option
from jaxreg.data._reading import Budget, Unread, naming

_SPLITS = ("train", "val", "test")
_NAMES = ("x", *(f"{kind}_{split}" for split in _SPLITS for kind in "xy"))
# The inputs and labels of each split.
_Pairs = dict[str, tuple[Unread, Unread]]


class Scanned(NamedTuple):
    """The arrays, all names that the source holds, and the classes if the format fixes them."""

    source: str
    arrays: dict[str, Unread]
    found: list[str]
    classes: tuple[int, ...] = ()

    def need(self, names: list[str], advice: str) -> None:
        if missing := [name for name in names if name not in self.arrays]:
            listed = textwrap.shorten(", ".join(self.found), 400, placeholder=" and more")
            raise ValueError(
                f"{self.source}: lacks {', '.join(missing)}, and holds {listed or 'nothing'}. "
                f"{advice}: arrays of those names, or IDX files named as MNIST's are"
            )

    def paired(self, *required: str) -> _Pairs:
        splits = [s for s in _SPLITS if s in required or {f"x_{s}", f"y_{s}"} & set(self.arrays)]
        advice = f"It needs inputs x and labels y for {' and '.join(required)}"
        self.need([f"{kind}_{split}" for split in splits for kind in "xy"], advice)
        return {split: (self.arrays[f"x_{split}"], self.arrays[f"y_{split}"]) for split in splits}


def scan(source: str, path: Path, budget: Budget) -> Scanned | None:
    """The headers, or None if the source is of another kind."""
    if path.is_dir() and (files := _idx.find(path)):
        headers = {name: _idx.scan(file, budget) for name, file in files.items()}
        return Scanned(source, headers, [file.name for file in files.values()])
    if path.is_file() and path.suffix.lower() == ".npz":
        return Scanned(source, *_npz.scan(path, _NAMES, budget))
    is_archive = path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))
    if _cifar.find(path) if path.is_dir() else is_archive:
        arrays, classes = _cifar.read(path, budget)
        return Scanned(source, _in_memory(source, arrays), [], tuple(range(classes)))
    return None


def digits() -> Scanned:
    """Every fifth image is for testing. digits.LICENSE credits the data."""
    with resources.as_file(resources.files("jaxreg.data") / "digits.csv.gz") as path:
        table = np.loadtxt(path, delimiter=",", dtype=np.uint8)
    x, y, test = table[:, :-1].reshape(-1, 8, 8), table[:, -1], np.arange(len(table)) % 5 == 0
    arrays = {"x_train": x[~test], "y_train": y[~test], "x_test": x[test], "y_test": y[test]}
    return Scanned("digits", _in_memory("digits", arrays), [])


def _in_memory(source: str, arrays: dict[str, np.ndarray]) -> dict[str, Unread]:
    return {name: Unread.of(f"{source}: {name}", array) for name, array in arrays.items()}


def load(scanned: Scanned, options: Options) -> Dataset:
    pairs = scanned.paired("train", "test")
    splits, classes = _read(pairs, scanned.classes or None, options)
    _warn_of_sequences(pairs["train"][0], options)
    return Dataset(splits["train"], splits["val"], splits["test"], classes, bool(scanned.classes))


def labelled(scanned: Scanned, classes: tuple[Any, ...], options: Options) -> dict[str, Split]:
    """The validation and test splits, of which only the second need be there."""
    splits, _ = _read(scanned.paired("test"), classes, options)
    return {name: splits[name] for name in _SPLITS[1:] if name in splits}


def unlabelled(scanned: Scanned, options: Options) -> Inputs:
    name = "x" if "x" in scanned.arrays else "x_test"
    scanned.need([name], "It needs inputs x or x_test")
    with naming(scanned.arrays[name].origin):
        _inputs.example_shape(scanned.arrays[name], options)
    x = _read_inputs(scanned.arrays[name], options)
    return Inputs(x, "example", range(len(x)))


def _read(
    pairs: _Pairs, classes: tuple[Any, ...] | None, options: Options
) -> tuple[dict[str, Split], tuple[Any, ...]]:
    """The splits, and the classes. If those are not given, the first split decides them."""
    _check_headers(pairs, options)
    splits: dict[str, Split] = {}
    for split, (inputs, labels) in pairs.items():
        x = _read_inputs(inputs, options)
        with naming(labels.origin):
            y = labels.read()
            classes = _classes(y, options) if classes is None else classes
            y = _labels.encode(_labels.flatten(y), classes) if classes else _labels.quantities(y)
            _labels.check_count(len(y), inputs)
        splits[split] = Split(x, y, np.arange(len(x)))
        if split != "train" and "train" in splits:
            _scales.check_against_split(inputs.origin, splits[split], splits["train"])
    if "train" in splits and "val" not in splits:
        size = _splitting.held_out_size(len(splits["train"]))
        splits["train"], splits["val"] = splits["train"].divide(size, last=options.sequences)
    return splits, classes or ()


def _classes(y: np.ndarray, options: Options) -> tuple[Any, ...]:
    is_fractional = y.dtype.kind == "f" and (y != y.round()).any()
    is_forecast = options.task == "auto" and options.sequences and is_fractional
    if options.task == "regression" or is_forecast:
        return ()
    return _labels.several(np.unique(_labels.flatten(y)).tolist())


def _read_inputs(inputs: Unread, options: Options) -> np.ndarray:
    with naming(inputs.origin):
        x = _inputs.arrange(inputs.read(), options)
        _inputs.check_finite(x)
    return x


def _check_headers(pairs: _Pairs, options: Options) -> None:
    """Refuses all that can be refused before an array is read."""
    first = None
    for inputs, labels in pairs.values():
        with naming(inputs.origin):
            shape = _inputs.example_shape(inputs, options)
            first = first or shape
            if shape != first:
                other = "training" if "train" in pairs else "validation"
                raise ValueError(f"has examples of shape {shape}, but {other} has {first}")
        with naming(labels.origin):
            _labels.check_header(labels, inputs)


def _warn_of_sequences(x: Unread, options: Options) -> None:
    """Images are seldom so narrow."""
    is_narrow = len(x.shape) == 3 and (2 * x.shape[2] <= x.shape[1] or x.shape[2] <= 3)
    if is_narrow and not (options.sequences or options.image_shape):
        warnings.warn(
            f"{x.origin}: has shape {x.shape}, and is read as images. For sequences in order, give "
            f"{option('sequences', True)}. For images, {option('image_shape', x.shape[1:])} "
            "says so.",
            stacklevel=1,
        )
