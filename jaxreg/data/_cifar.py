"""CIFAR-10 and CIFAR-100 in their binary format, as a folder or a tar archive."""

import tarfile
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

import numpy as np

from jaxreg.data._reading import Budget, naming, read_array

_PIXELS = 3 * 32 * 32
_MAX_HEADER_BYTES = 2**20
# The files of each number of classes. The last is the test split.
_FILES = {
    10: [*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin"],
    100: ["train.bin", "test.bin"],
}
_CLASSES = {name: classes for classes, names in _FILES.items() for name in names}


class _Member(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Self:
        member = super().frombuf(buf, encoding, errors)
        # `tarfile` would read a long name or an extended header whole.
        if not member.isfile() and member.size > _MAX_HEADER_BYTES:
            raise ValueError(f"has a header of {member.size} bytes, which no CIFAR archive has")
        return member


def find(folder: Path) -> list[Path]:
    """The record files in a folder, or in the one that the archive unpacks to."""
    paths = sorted([*folder.glob("*.bin"), *folder.glob("cifar-*/*.bin")])
    return [path for path in paths if path.name in _CLASSES]


def read(path: Path, budget: Budget) -> tuple[dict[str, np.ndarray], int]:
    """The arrays, and the number of classes."""
    records: dict[str, np.ndarray] = {}

    def add(name: str, file: IO[bytes], size: int) -> None:
        with naming(name):
            if name in records:
                raise ValueError("appears twice. Keep one")
            records[name] = _records(file, size, _CLASSES[name], budget)

    with naming(path):
        if path.is_dir():
            for part in find(path):
                with part.open("rb") as opened:
                    add(part.name, opened, part.stat().st_size)
        else:
            with tarfile.open(path, tarinfo=_Member) as archive:
                for member in archive:
                    name = PurePosixPath(member.name).name
                    if (
                        name in _CLASSES
                        and member.isfile()
                        and (file := archive.extractfile(member))
                    ):
                        add(name, file, member.size)
        return _assemble(records)


def _records(file: IO[bytes], size: int, classes: int, budget: Budget) -> np.ndarray:
    length = _PIXELS + (1 if classes == 10 else 2)
    if size == 0 or size % length:
        raise ValueError(f"truncated: {size} bytes are not a whole number of {length}-byte records")
    budget.reserve((size // length, length), np.uint8)
    # CIFAR-100 has a coarse label before the fine one.
    records = read_array(file, (size // length, length), np.uint8)[:, -_PIXELS - 1 :]
    if records[:, 0].max() >= classes:
        raise ValueError(f"has label {records[:, 0].max()}, but only {classes} classes")
    return records


def _assemble(records: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], int]:
    kinds = {_CLASSES[name] for name in records}
    if len(kinds) != 1:
        raise ValueError(
            "must hold the binary version of either CIFAR-10 or CIFAR-100. "
            "The Python version is pickled, and is never loaded"
        )
    classes = kinds.pop()
    if missing := [name for name in _FILES[classes] if name not in records]:
        raise ValueError(f"lacks {', '.join(missing)}")
    *train, test = (records[name] for name in _FILES[classes])
    arrays = {}
    for split, rows in (
        ("train", train[0] if len(train) == 1 else np.concatenate(train)),
        ("test", test),
    ):
        arrays[f"x_{split}"] = rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        arrays[f"y_{split}"] = rows[:, 0]
    return arrays, classes
