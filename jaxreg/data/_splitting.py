"""Dividing data that comes without splits: a fifth for testing, and a tenth for validation."""

import numpy as np

_MAX_VALIDATION = 5000
_MIN_EXAMPLES = 4


def test_size(length: int) -> int:
    return max(length // 5, 1)


def val_size(length: int) -> int:
    return max(length // 10, 1)


def held_out_size(length: int) -> int:
    """How many examples of a training split serve for validation, if the data has none."""
    return min(val_size(length), _MAX_VALIDATION)


def at_random(y: np.ndarray) -> list[np.ndarray]:
    """The rows of training, validation and test, always the same. Classes keep their shares."""
    if len(y) < _MIN_EXAMPLES:
        raise ValueError(f"has {len(y)} examples, but three splits need {_MIN_EXAMPLES} or more")
    shuffled, counts = np.random.default_rng(0).permutation(len(y)), np.bincount(y)
    by_class = shuffled[np.argsort(y[shuffled], kind="stable")]
    # Each class is spread evenly from 0 to 1, and its first example is always for training.
    rank = np.arange(len(y)) - np.repeat(counts.cumsum() - counts, counts)
    order = by_class[np.argsort(rank / np.repeat(counts, counts), kind="stable")]
    test = len(y) - test_size(len(y))
    return [np.sort(rows) for rows in np.split(order, [test - val_size(len(y)), test])]
