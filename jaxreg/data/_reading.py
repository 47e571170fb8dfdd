"""What the file readers share: headers before data, a size limit, and errors that name the file."""

import contextlib
import dataclasses
import importlib
import math
import os
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import IO, Any, NamedTuple, Self

import numpy as np

from jaxreg.data._options import option

_CHUNK_BYTES = 2**22
_UNREADABLE = (
    ValueError,
    OSError,
    EOFError,
    RuntimeError,
    zlib.error,
    zipfile.BadZipFile,
    tarfile.TarError,
    tokenize.TokenError,
)


@contextlib.contextmanager
def naming(what: str | os.PathLike[str]) -> Iterator[None]:
    """Turns any failure to read into a `ValueError` that starts with `what`."""
    try:
        yield
    except _UNREADABLE as error:
        cause = str(error) if type(error) is ValueError else f"truncated or unreadable ({error})"
        raise ValueError(f"{what}: {cause}") from error


class Unread(NamedTuple):
    """An array of which only the header is known. Its `origin` starts every message about it."""

    origin: str
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @classmethod
    def of(cls, origin: str, array: np.ndarray) -> Self:
        return cls(origin, array.shape, array.dtype, lambda: array)


@dataclasses.dataclass
class Budget:
    """Admits arrays until they total `limit_gb`."""

    limit_gb: float
    used: int = 0

    def reserve(self, shape: tuple[int, ...], dtype: Any) -> int:
        """Counts an array in, and returns its size in bytes."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not all(0 <= length < 2**63 for length in shape):
            raise ValueError(f"the header claims the impossible shape {shape}")
        self.add(size, f"the header claims shape {shape}")
        return size

    def add(self, size: int, cause: str) -> None:
        self.used += size
        if self.used > self.limit_gb * 1e9:
            raise ValueError(
                f"{cause}, which brings the data to {self.used / 1e9:.3g} GB, over the limit of "
                f"{self.limit_gb:g} GB. If that is right, raise {option('max_gb')}"
            )


def import_extra(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"To read {purpose}, install jaxreg's files extra: pip install duckdb pillow"
        ) from error


def check_whole(claimed: int, present: int) -> None:
    if present < claimed:
        raise ValueError(f"truncated: the header claims {claimed} bytes, but {present} follow")


def read_array(file: IO[bytes], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """The rest of `file`, which must be exactly that array. Only bytes that come use memory."""
    size, buffer = math.prod(shape) * np.dtype(dtype).itemsize, bytearray()
    while len(buffer) < size and (chunk := file.read(min(_CHUNK_BYTES, size - len(buffer)))):
        buffer += chunk
    check_whole(size, len(buffer))
    if file.read(1):  # Reading to the end also verifies the checksum of a compressed file.
        raise ValueError(f"holds more than the {size} bytes that its header claims")
    return np.frombuffer(buffer, dtype).reshape(shape)
