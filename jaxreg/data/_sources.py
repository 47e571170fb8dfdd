"""From the value of `--data` to a checked `Dataset`."""

import os
import textwrap
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from jaxreg._functional import checks
from jaxreg.data import _cifar, _download, _idx, _inputs, _labels, _npz, _scales
from jaxreg.data._dataset import Dataset, Split
from jaxreg.data._inputs import Channels
from jaxreg.data._reading import Budget, Unread, naming

NAMED = ("digits", *_download.SOURCES)
_SPLITS = ("train", "val", "test")
_ARRAYS = tuple(f"{kind}_{split}" for split in _SPLITS for kind in "xy")
_MAX_VALIDATION = 5000
# The inputs and labels of each split.
_Pairs = dict[str, tuple[Unread, Unread]]


def load(
    source: str | os.PathLike[str],
    *,
    channels: Channels = "auto",
    image_shape: tuple[int, ...] | None = None,
    max_gb: float = 8.0,
) -> Dataset:
    """Reads a data set. Without a validation split, a tenth of training is held out, up to 5,000.

    Args:
      source: `"digits"`, `"fashion-mnist"`, `"cifar10"` or `"cifar100"`, or the path of an `.npz`
        file, a folder of IDX files, or a CIFAR archive or folder.
      channels: Where the channel axis of images is. `"auto"` takes the only one of size 1 to 4.
      image_shape: The shape to give each example, for images that were saved flat.
      max_gb: The most that the arrays may take in memory.

    Raises:
      ValueError: If a file is damaged or ambiguous. The message names it and the cause.
    """
    checks.choice("channels", channels, Channels)
    arrays, found, classes = _scan(source, Budget(max_gb))
    is_cifar, splits = bool(classes), _paired(source, arrays, found)
    _check_headers(splits, channels, image_shape)
    made: dict[str, Split] = {}
    for split, (inputs, labels) in splits.items():
        with naming(inputs.origin):
            x = _inputs.arrange(inputs.read(), channels, image_shape)
            _inputs.check_finite(x)
        with naming(labels.origin):
            y = _labels.flatten(labels.read())
            _labels.check_count(len(y), inputs)
            classes = classes or tuple(np.unique(y).tolist())
            if len(classes) < 2:
                raise ValueError(f"has only the class {classes[0]!r}. Training needs at least two")
            made[split] = Split(x, _labels.encode(y, classes), np.arange(len(x)))
        if split != "train":
            _scales.check_against_split(inputs.origin, made[split], made["train"])
    if "val" not in made:
        size = min(max(len(made["train"]) // 10, 1), _MAX_VALIDATION)
        made["train"], made["val"] = made["train"].divide(size)
    return Dataset(**made, classes=classes, is_cifar=is_cifar)


def _paired(source: Any, arrays: dict[str, Unread], found: list[str]) -> _Pairs:
    splits = [s for s in _SPLITS if s != "val" or {"x_val", "y_val"} & set(arrays)]
    if missing := [f"{k}_{s}" for s in splits for k in "xy" if f"{k}_{s}" not in arrays]:
        listed = textwrap.shorten(", ".join(found), 400, placeholder=" and more") or "nothing"
        raise ValueError(
            f"{source}: lacks {', '.join(missing)}, and holds {listed}. It needs inputs x and "
            "labels y for train and test: arrays of those names, or IDX files named as MNIST's are"
        )
    return {split: (arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in splits}


def _check_headers(splits: _Pairs, channels: Channels, image_shape: tuple[int, ...] | None) -> None:
    """Refuses all that can be refused before an array is read."""
    train = None
    for inputs, labels in splits.values():
        with naming(inputs.origin):
            shape = _inputs.example_shape(inputs, channels, image_shape)
            train = train or shape
            if shape != train:
                raise ValueError(f"has examples of shape {shape}, but training has {train}")
        with naming(labels.origin):
            _labels.check_header(labels, inputs)


def _scan(source: Any, budget: Budget) -> tuple[dict[str, Unread], list[str], Any]:
    """The arrays, the names that the source holds, and the classes if the format fixes them."""
    if source == "digits":
        return _in_memory(source, _digits()), [], ()
    path = _download.fetch(source) if source in _download.SOURCES else Path(source).expanduser()
    if not path.exists():
        raise ValueError(f"{source}: no such file or folder, and not one of {', '.join(NAMED)}")
    if path.is_dir() and (files := _idx.find(path)):
        headers = {name: _idx.scan(file, budget) for name, file in files.items()}
        return headers, [file.name for file in files.values()], ()
    if path.is_file() and path.suffix.lower() == ".npz":
        return *_npz.scan(path, _ARRAYS, budget), ()
    if (
        _cifar.find(path)
        if path.is_dir()
        else path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))
    ):
        arrays, classes = _cifar.read(path, budget)
        return _in_memory(source, arrays), [], tuple(range(classes))
    raise ValueError(
        f"{source}: not an .npz file, a folder of IDX files such as train-images-idx3-ubyte.gz, "
        "or an archive or folder of CIFAR's binary version"
    )


def _in_memory(source: Any, arrays: dict[str, np.ndarray]) -> dict[str, Unread]:
    return {name: Unread.of(f"{source}: {name}", array) for name, array in arrays.items()}


def _digits() -> dict[str, np.ndarray]:
    """Every fifth image is for testing. digits.LICENSE credits the data."""
    with resources.as_file(resources.files("jaxreg.data") / "digits.csv.gz") as path:
        table = np.loadtxt(path, delimiter=",", dtype=np.uint8)
    x, y, test = table[:, :-1].reshape(-1, 8, 8), table[:, -1], np.arange(len(table)) % 5 == 0
    return {"x_train": x[~test], "y_train": y[~test], "x_test": x[test], "y_test": y[test]}
