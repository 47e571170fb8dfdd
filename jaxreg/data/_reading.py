"""What the readers share: their options, a size limit, and errors that name the file."""

import contextlib
import contextvars
import dataclasses
import os
import re
import shlex
import tarfile
import textwrap
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from jaxreg._core import checks

Channels = Literal["auto", "first", "last"]
Task = Literal["auto", "classification", "regression"]
Decimal = Literal["auto", "point", "comma"]
_FOR_TABLES = ("target", "time", "window", "features", "ignore", "categorical")
# Today's rules of reading, named after the format of run folder that came with them.
RULES = 4
# What `time` calls a column with no name. pandas has given it each of these.
INDEX_NAMES = ("index", "unnamed: 0", "__index_level_0__")
# Control characters but for tab and line feed, changes of direction, and undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_AS_FLAGS = contextvars.ContextVar("as_flags", default=False)
_BAD_ARCHIVE = (EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError)
_UNREADABLE = (ValueError, OSError, RuntimeError, tokenize.TokenError, *_BAD_ARCHIVE)


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `load`."""

    channels: Channels
    image_shape: tuple[int, ...] | None
    max_gb: float
    sequences: bool
    task: Task
    target: str | None
    time: str | None
    window: int | None
    val_from: str | None
    test_from: str | None
    features: tuple[str, ...]
    ignore: tuple[str, ...]
    categorical: tuple[str, ...]
    delimiter: str | None
    decimal: Decimal
    date_format: str
    encoding: str
    # A stored run keeps the reading that it was trained on, with its faults.
    rules: int = RULES

    def __post_init__(self) -> None:
        for name, choices in (("channels", Channels), ("task", Task), ("decimal", Decimal)):
            checks.choice(name, getattr(self, name), choices)
        if self.window is not None:
            checks.count(option("window"), self.window)
        for size in self.image_shape or ():
            checks.count(option("image_shape"), size)
        if self.time == "" and self.rules >= 4:
            object.__setattr__(self, "time", INDEX_NAMES[0])
        if (self.time is None) != (self.window is None):
            raise ValueError(
                f"{option('time')} and {option('window')} go together: the column that orders the "
                "rows, and the number of rows that each forecast is made from."
            )
        for name in ("val_from", "test_from"):
            if getattr(self, name) is not None and self.time is None:
                raise ValueError(f"{option(name)} is a time, so it needs {option('time')}.")

    def check_for(self, kind: str) -> None:
        """Refuses an option that this kind of source would ignore."""
        unused = {
            "a table": ("image_shape", "sequences"),
            "arrays": _FOR_TABLES,
            "images": (*_FOR_TABLES, "sequences"),
        }[kind]
        if given := [name for name in unused if getattr(self, name)]:
            raise ValueError(f"holds {kind}, to which {option(given[0])} does not apply")
        if kind == "images" and self.task == "regression":
            raise ValueError(f"holds classes of images, and so no {option('task', self.task)}")


def option(name: str, value: object = None) -> str:
    """An argument of `load` as its caller writes it: `channels='first'` or `--channels first`."""
    if not _AS_FLAGS.get():
        return name if value is None else f"{name}={value!r}"
    values = () if value is None or value is True else value
    words = values if isinstance(values, tuple | list) else [values]
    return shlex.join(["--data" if name == "source" else flag(name), *map(str, words)])


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@contextlib.contextmanager
def named_as_flags() -> Iterator[None]:
    token = _AS_FLAGS.set(True)
    try:
        yield
    finally:
        _AS_FLAGS.reset(token)


@contextlib.contextmanager
def naming(what: str | os.PathLike[str]) -> Iterator[None]:
    """Turns any failure to read into a `ValueError` that starts with `what`."""
    try:
        yield
    except _UNREADABLE as error:
        cause = str(error) if type(error) is ValueError else f"truncated or unreadable ({error})"
        raise ValueError(printable(f"{what}: {cause}")) from error


class Unread(NamedTuple):
    """An array of which only the header is known. Its `origin` starts every message about it."""

    origin: str
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]


@dataclasses.dataclass
class Budget:
    """Admits arrays until they total `limit_gb`."""

    limit_gb: float
    used: int = 0

    def add(self, size: int, cause: str) -> None:
        self.used += size
        if self.used > self.limit_gb * 1e9:
            raise ValueError(
                f"{cause}, which brings the data to {self.used / 1e9:.3g} GB, over the limit of "
                f"{self.limit_gb:g} GB. If that is right, raise {option('max_gb')}"
            )


def listed(names: Iterable[object]) -> str:
    return textwrap.shorten(", ".join(map(repr, names)), 400, placeholder=" and more")


def printable(text: str) -> str:
    """Spells out what a terminal would obey, such as the escape code `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=1)
