"""The step folders of a checkpoint directory: listing, checksums and removal.

In a step folder, Orbax writes the arrays to `state/` and a JSON header to `info/metadata`. Since
format 2, `checksums.json` has the SHA-256 of all their files.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from jaxreg._core.files import Damaged, damaged_name, free_name, read_object

Json = Any

FORMAT = 2
_HEADER, _CHECKSUMS = "info/metadata", "checksums.json"


def write_checksums(folder: epath.Path) -> None:
    files = sorted(file for item in ("info", "state") for file in _files(folder, item))
    checksums = {file: _sha256(folder / file) for file in files}
    (folder / _CHECKSUMS).write_text(json.dumps(checksums, indent=0))


def _files(root: epath.Path, folder: str) -> Iterator[str]:
    for path in (root / folder).iterdir():
        name = f"{folder}/{path.name}"
        if not path.name.startswith(".nfs"):  # NFS's name for a file that is deleted but open.
            yield from _files(root, name) if path.is_dir() else [name]


def _sha256(path: epath.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def listed(directory: epath.Path) -> list[int]:
    """The steps that are there now, ascending."""
    from orbax.checkpoint import utils

    return sorted(
        int(path.name)
        for path in (directory.iterdir() if directory.is_dir() else ())
        if re.fullmatch("0|[1-9][0-9]*", path.name) and utils.is_checkpoint_finalized(path)
    )


def verified_header(folder: epath.Path) -> dict[str, Json]:
    """The `format`, the user's `info`, and the shapes of the `empty` arrays of an intact step."""
    try:
        header = _read_object(folder, _HEADER)
        if type(header.get("format")) is not int:
            raise Damaged(f"{_HEADER} gives no format version")
        if header["format"] > FORMAT:
            raise ValueError(
                f"{folder} has checkpoint format {header['format']}, and this jaxreg reads up to "
                f"{FORMAT}. Upgrade jaxreg."
            )
        if header["format"] != 1 or (folder / _CHECKSUMS).exists():
            _verify(folder)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        name = str(error.filename).removeprefix(f"{folder}/")
        raise Damaged(f"{name} is missing") from error
    if "info" not in header:
        raise Damaged(f"{_HEADER} is incomplete")
    return {"empty": {}, **header}


def _verify(folder: epath.Path) -> None:
    checksums = _read_object(folder, _CHECKSUMS)
    if _HEADER not in checksums or "\0" in "".join(checksums):
        raise Damaged(f"{_CHECKSUMS} is incomplete")
    for name, checksum in checksums.items():
        if _sha256(folder / name) != checksum:
            raise Damaged(f"{name} fails its checksum")


def _read_object(folder: epath.Path, name: str) -> dict[str, Json]:
    if (value := read_object(folder / name)) is None:
        raise Damaged(f"{name} is not a JSON object")
    return value


def inspect(folder: epath.Path) -> tuple[Json, str | None]:
    """The header of an intact step, or the damage of another."""
    try:
        return verified_header(folder), None
    except Damaged as error:
        return None, str(error)


def set_aside(path: epath.Path) -> None:
    path.rename(damaged_name(path))


def remove_unfinished(directory: epath.Path) -> None:
    """Deletes what saves that were killed have left."""
    from orbax.checkpoint import utils

    for path in directory.iterdir():
        if utils.TMP_DIR_SUFFIX in path.name and path.is_dir():
            path.rmtree()


def newest_intact(directory: epath.Path) -> int | None:
    steps = reversed(listed(directory))
    return next((step for step in steps if not inspect(directory / str(step))[1]), None)


def rewind(directory: epath.Path, last: int) -> None:
    for step in reversed(listed(directory)):
        if step > last:
            folder = directory / str(step)
            folder.rename(free_name(folder, "rewound"))


def prune(directory: epath.Path, saved: int, keep: int) -> list[str]:
    """Keeps the last `keep` intact steps. Returns a warning for each damaged one among them."""
    earlier = [directory / str(step) for step in listed(directory) if step < saved]
    intact, warnings = 1, []
    # Checking a step reads all of it, so this stops once nothing is left to delete.
    while intact < keep < intact + len(earlier):
        folder = earlier.pop()
        _, damage = inspect(folder)
        if damage:
            set_aside(folder)
            warnings.append(
                f"Step {folder.name} in {directory} is damaged: {damage}. Its files are kept, and "
                "so is an earlier step in its place."
            )
        else:
            intact += 1
    if intact == keep:
        for folder in earlier:
            folder.rmtree()
    return warnings
