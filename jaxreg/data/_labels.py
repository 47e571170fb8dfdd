"""Bringing labels, as people save them, to class indices."""

from typing import Any

import numpy as np

from jaxreg.data._reading import Unread

_NOT_ONE_HOT = "has shape {} and is not one-hot. Give each example exactly one class"


def check_header(y: Unread, x: Unread) -> None:
    if y.dtype.kind not in "biufSU":
        raise ValueError(f"has dtype {y.dtype}, but labels must be numbers or strings")
    if len(y.shape) not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(_NOT_ONE_HOT.format(y.shape))
    # A single row can be a vector of labels, or one example's one-hot label.
    if y.shape != (1, x.shape[0]):
        is_row = len(y.shape) == 2 and y.shape[0] == 1 and x.shape[0] > 1
        check_count(y.shape[is_row], x)


def check_count(count: int, x: Unread) -> None:
    if count != x.shape[0]:
        raise ValueError(f"has {count} labels, but {x.origin} has {x.shape[0]} examples")


def flatten(y: np.ndarray) -> np.ndarray:
    """One integer or string for each example, from a vector, a column, a row or one-hot rows."""
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise ValueError("has a NaN or infinite label. Fill or remove it")
    is_table = y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf"
    if is_table and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        return y.argmax(1)
    if y.ndim == 2 and 1 in y.shape:
        y = y.ravel()
    if y.ndim != 1:
        raise ValueError(_NOT_ONE_HOT.format(y.shape))
    if y.dtype.kind in "SU":
        return np.strings.strip(np.strings.decode(y, "utf-8") if y.dtype.kind == "S" else y)
    if y.dtype.kind == "f" and (fractional := y[y != np.round(y)]).size:
        raise ValueError(
            f"has the label {fractional[0]}, but classes must be whole numbers or strings"
        )
    if y.dtype.kind == "f" and float(np.abs(y).max()) >= 2**63:
        raise ValueError(
            f"has the label {y[np.abs(y).argmax()]}, which is too large for an integer. Save the "
            "labels as strings"
        )
    return y.astype(np.uint64 if y.dtype.kind == "u" else np.int64)


def encode(y: np.ndarray, classes: tuple[Any, ...]) -> np.ndarray:
    values, positions = np.unique(y, return_inverse=True)
    index = {label: i for i, label in enumerate(classes)}
    if unknown := [label for label in values.tolist() if label not in index]:
        raise ValueError(
            f"has the label {unknown[0]!r}, which no training example has. "
            "Label every split in the same way"
        )
    return np.array([index[label] for label in values.tolist()], np.int32)[positions]
