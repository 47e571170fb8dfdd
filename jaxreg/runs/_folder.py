"""Locking a run folder, and writing its files. docs/command-line.md gives the format."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxreg.training._paths import url_scheme
from jaxreg.training._steps import Damaged

FORMAT = 2


def check_local(folder: str | os.PathLike[str] | None) -> None:
    """A run needs a lock and atomic renames, which a bucket does not have."""
    if folder is not None and (scheme := url_scheme(folder)):
        raise ValueError(
            f"A run folder cannot be a {scheme}:// URL. Use a folder on a local or shared file "
            "system, and copy it to or from the bucket."
        )


def write_text(path: Path, text: str) -> None:
    """Replaces the file in one step, so that a kill or a full disk leaves the old one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(f"Could not write {path}: {error.strerror}.") from error


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise Damaged(f"{path} is damaged: it is not JSON ({error}).") from error


@contextlib.contextmanager
def locked(folder: Path, marker: str) -> Iterator[None]:
    """Creates and holds a folder that is empty or has `marker`. The lock dies with the process."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Give --out a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    # Hidden files include the lock, which a folder that is refused must not get.
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    if names and marker not in names:
        raise ValueError(f"{folder} is not empty and has no {marker}. Give --out a new folder.")
    # NFS tells other hosts only of a lock on a file, which must be open for writing: see flock(2).
    # jaxreg 0.1.0 locks the folder itself, and the shared lock keeps it out.
    with (
        _lock(folder, folder / ".lock", os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX),
        _lock(folder, folder, os.O_RDONLY, fcntl.LOCK_SH),
    ):
        yield


@contextlib.contextmanager
def _lock(folder: Path, path: Path, mode: int, kind: int) -> Iterator[None]:
    descriptor = os.open(path, mode, 0o666)
    try:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise ValueError(
                f"{folder} is in use by another run. Wait, or change --out."
            ) from error
        except OSError as error:
            raise OSError(
                f"Could not lock {folder}: {error.strerror}. Use a file system with flock."
            ) from error
        yield
    finally:
        os.close(descriptor)


def write_metrics(folder: Path, history: list[dict[str, Any]]) -> None:
    write_text(folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in history))
