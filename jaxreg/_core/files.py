"""Files that survive a kill or a full disk, and telling when one is damaged."""

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any, TypeVar

AnyPath = TypeVar("AnyPath", bound=Any)  # A local path, or an `epath.Path` in a bucket.


class Damaged(ValueError):
    """A file or folder is not as it was written."""


def url_scheme(path: str | os.PathLike[str]) -> str | None:
    """`"gs"` for `gs://bucket`, and for the `gs:/bucket` that `pathlib` makes of it."""
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/", os.fspath(path))
    return match[1] if match else None


def damaged_name(path: AnyPath) -> AnyPath:
    """A free name under which to keep a damaged file or folder."""
    return free_name(path, "damaged")


def free_name(path: AnyPath, label: str) -> AnyPath:
    """`NAME.label`, or if that is taken `NAME.label-2`, and so on."""
    suffixes = itertools.chain([""], (f"-{i}" for i in itertools.count(2)))
    names = (path.parent / f"{path.name}.{label}{suffix}" for suffix in suffixes)
    return next(name for name in names if not name.exists())


def read_object(path: AnyPath) -> dict[str, Any] | None:
    """None if the file holds anything but a JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def write_text(path: Path, text: str) -> None:
    """In one step, so that a failure leaves the old file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(f"Could not write {path}: {error.strerror}.") from error


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")
