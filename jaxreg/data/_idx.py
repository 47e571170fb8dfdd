"""A folder of IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import re
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxreg.data._reading import Budget, Unread, check_whole, naming, read_array

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(
    r"(?:[^.]+[-_])?(train|t10k|test|val)[-_](images|labels)[-._]idx\d[-.]?\w*(\.gz)?"
)


def find(folder: Path) -> dict[str, Path]:
    """The IDX files of a folder, by array name, such as `x_train`."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and (match := _NAME.fullmatch(path.name.lower())):
            name = f"{'x' if match[2] == 'images' else 'y'}_{match[1].replace('t10k', 'test')}"
            # A file beside its own archive is the same data, and sorts first.
            first = found.setdefault(name, path)
            if path.name not in (first.name, f"{first.name}.gz"):
                raise ValueError(
                    f"{folder}: both {first.name} and {path.name} could be {name}. Move one"
                )
    return found


def scan(path: Path, budget: Budget) -> Unread:
    with naming(path), _open(path) as file:
        shape, dtype = _read_header(file)
        size = budget.reserve(shape, dtype)
        if not isinstance(file, gzip.GzipFile):
            check_whole(size, path.stat().st_size - file.tell())

    def read() -> np.ndarray:
        with _open(path) as file:
            return read_array(file, *_read_header(file))

    return Unread(str(path), shape, dtype, read)


def _open(path: Path) -> IO[bytes]:
    # Browsers unpack downloads without renaming them, so the name does not tell.
    with path.open("rb") as raw:
        opener: Any = gzip.open if raw.read(2) == b"\x1f\x8b" else open
    return opener(path, "rb")


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES:
        raise ValueError(f"not an IDX file: it starts with {magic!r}")
    header = file.read(4 * magic[3])
    if len(header) < 4 * magic[3]:
        raise ValueError("truncated inside its header")
    return tuple(np.frombuffer(header, ">u4").tolist()), np.dtype(_DTYPES[magic[2]])
