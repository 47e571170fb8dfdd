"""A run's folder: its lock, run.json and the metrics. docs/command-line.md gives the format.

Each checkpoint has a copy of run.json, which stands in if that is damaged.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import types
import typing
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import filelock

from jaxreg._core.files import (
    Damaged,
    damaged_name,
    read_object,
    url_scheme,
    write_json,
    write_text,
)
from jaxreg.data import _sources
from jaxreg.data._dataset import Table
from jaxreg.data._reading import flag
from jaxreg.runs._settings import FORMAT_1_OPTIONS, Settings
from jaxreg.training import Checkpoints

FORMAT = 4
# DuckDB reads a table of more cells than this in parallel, and format 3 relied on its order.
_CELLS_IN_ORDER = 122_880
# Format 2 refused missing values, and stored no conventions.
_FORMAT_2_TABLE: dict[str, object] = {
    "fills": {},
    "marked": [],
    "percentages": [],
    "delimiter": ",",
    "decimal": None,
    "date_format": None,
}
# A JSON object: run.json, a summary, or a line of metrics.
Record = dict[str, Any]
# These say where the data is and how to read it. The data's fingerprint is compared instead.
_READING = ("max_gb", "channels", "image_shape", "delimiter", "decimal", "date_format")
_MAY_CHANGE = ("data", "recipe", "encoding", *_READING)
# `Settings.resolved` fills these in before a run starts.
_RESOLVED = ("model", "depth", "width", "norm", "optimizer", "learning_rate", "epochs", "augment")


def check_local(folder: str | os.PathLike[str] | None) -> None:
    """A run needs a lock and atomic renames, which a bucket does not have."""
    if folder is not None and (scheme := url_scheme(folder)):
        raise ValueError(
            f"A run folder cannot be a {scheme}:// URL. Use a folder on a local or shared file "
            "system, and copy it to or from the bucket."
        )


@contextlib.contextmanager
def locked(folder: Path, *markers: str) -> Iterator[None]:
    """Creates and holds a folder that is empty or has a marker. The lock dies with the process."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Give --out a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    # Hidden files include the lock, which a folder that is refused must not get.
    names = {name for name in os.listdir(folder) if not name.startswith(".")}
    if names and names.isdisjoint(markers):
        raise ValueError(f"{folder} is not empty and has no {markers[0]}. Give --out a new folder.")
    try:
        held = filelock.FileLock(folder / ".lock", thread_local=False).acquire(blocking=False)
    except filelock.Timeout as error:
        raise ValueError(f"{folder} is in use by another run. Wait, or change --out.") from error
    with held:
        yield


def write_metrics(folder: Path, history: Sequence[Mapping[str, object]]) -> None:
    write_text(folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in history))


def read(folder: Path) -> Record:
    return _read(folder)[0]


def settings_of(description: Record) -> Settings:
    """The settings of a stored run, with those that its format lacks as they then were."""
    values = _settings_fields(description).items()
    stored: Record = {name: tuple(v) if isinstance(v, list) else v for name, v in values}
    return Settings(**stored).filled(FORMAT_1_OPTIONS)


def _settings_fields(description: Record) -> Record:
    """Formats 1 and 2 read data alike. Format 3 has `old_reading` for a run that still did."""
    fields = dict(description["settings"])
    if description["format"] < 4:
        is_oldest = fields.pop("old_reading", description["format"] < 3)
        fields["rules"] = 2 if is_oldest else 3
    return fields


def scrambling(description: Record, settings: Settings) -> str | None:
    """What befell a stored run whose hash does not fit this data, if its size explains that."""
    if description["format"] != 3 or not description.get("table") or not settings.target:
        return None
    if _sources.count_cells(settings.data, settings.reading()) <= _CELLS_IN_ORDER:
        return None
    return (
        "Version 0.3.0, which trained this run, could mix up the rows and columns of a table "
        f"of over {_CELLS_IN_ORDER:,} cells. {settings.data} is that large, and is not what "
        "the run learnt from. Unless the file was edited, the run learnt from scrambled data, and "
        "its scores and predictions mean nothing. Train again, with a new --out."
    )


def table_fields(description: Record) -> Record | None:
    """The fields of a stored run's `Table`, with those that its format lacks."""
    table = description.get("table")
    is_old = description["format"] < 3 and isinstance(table, dict)
    return {**_FORMAT_2_TABLE, **description["table"]} if is_old else table


def as_begun(settings: Settings, folders: Iterable[Path]) -> Settings:
    """With the defaults of the oldest run in the folders, so that its own command resumes it."""
    for folder in folders:
        # A folder that cannot be read is new, or `claim` will say what is wrong with it.
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            description = read(folder)
            rules = min(settings.rules, settings_of(description).rules)
            settings = dataclasses.replace(settings, rules=rules)
            if description["format"] == 1:
                settings = settings.filled(FORMAT_1_OPTIONS)
    return settings


def _read(folder: Path) -> tuple[Record, bool]:
    """The description, and whether it comes from run.json."""
    path = folder / "run.json"
    if not path.is_file():
        raise ValueError(f"{folder} is not a run folder: it has no run.json.")
    try:
        return _checked(path, read_object(path)), True
    except Damaged as error:
        with Checkpoints(folder / "checkpoints", read_only=True) as checkpoints:
            info = checkpoints.latest_info
        if not isinstance(info, dict) or "description" not in info:
            raise Damaged(f"{error} No checkpoint has a copy of it. Put back your own.") from error
        warnings.warn(f"{error} It is kept, and a checkpoint's copy is used.", stacklevel=1)
        return _checked(path, info["description"]), False


def _checked(path: Path, stored: object) -> Record:
    if not isinstance(stored, dict):
        raise Damaged(f"{path} is damaged: it is not a JSON object.")
    if not isinstance(stored.get("format"), int):
        raise Damaged(f"{path} is damaged: it gives no format version.")
    if stored["format"] > FORMAT:
        raise ValueError(
            f"{path.parent} has format {stored['format']}, newer than this jaxreg reads "
            f"({FORMAT}). Upgrade jaxreg."
        )
    kinds = {"settings": dict, "input_shape": tuple[int, ...], "classes": list, "fingerprint": str}
    for name, kind in kinds.items():
        if not _is_a(stored.get(name), kind) or not (stored[name] or name == "classes"):
            raise Damaged(f"{path} is damaged: {name} is {json.dumps(stored.get(name))}.")
    if not _is_a(table_fields(stored), Table | None):
        raise Damaged(f"{path} is damaged: table is {json.dumps(stored['table'])}.")
    settings, hints = _settings_fields(stored), typing.get_type_hints(Settings)
    for name in (*_RESOLVED, *settings):
        value = settings.get(name)
        if name not in hints or not _is_a(value, hints[name]):
            raise Damaged(
                f"{path} is damaged, or from a newer jaxreg: {name} is {json.dumps(value)}."
            )
        if value is None and name in _RESOLVED:
            raise Damaged(f"{path} is damaged: its settings lack {name}.")
    return stored


def _is_a(value: Any, hint: Any) -> bool:
    """Whether a value from JSON has the type `hint`."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return value in args
    if origin in (typing.Union, types.UnionType):
        return any(_is_a(value, arg) for arg in args)
    if origin in (tuple, list):
        return isinstance(value, list) and all(_is_a(item, args[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_is_a(item, args[1]) for item in value.values())
    if hint is Table:
        hints = typing.get_type_hints(hint)
        is_whole = isinstance(value, dict) and value.keys() == hints.keys()
        return is_whole and all(_is_a(value[name], hints[name]) for name in hints)
    return isinstance(value, int | float if hint is float else hint)


def claim(folder: Path, description: Record) -> Record:
    """Starts a run in the folder, or checks that the one there is the same. Returns that one."""
    path, description = folder / "run.json", json.loads(json.dumps(description))
    if not path.exists():
        write_json(path, description)
        return description
    stored, is_intact = _read(folder)
    was, now = (dataclasses.asdict(settings_of(each)) for each in (stored, description))
    changes = [
        f"{flag(name)} was {was[name]}, now {now[name]}"
        for name in was
        if name not in _MAY_CHANGE and was[name] != now[name]
    ]
    if any(stored[name] != description[name] for name in ("fingerprint", "classes")):
        cause = None if changes else scrambling(stored, settings_of(description))
        if cause:
            raise ValueError(f"{folder} cannot be resumed. {cause}")
        source = stored["settings"].get("data")
        changes.append(f"the data differs from that of --data {source}")
    if changes:
        raise ValueError(
            f"{folder} holds a run with other settings: {'; '.join(changes)}. "
            "Repeat its command to resume it, or change --out."
        )
    if not is_intact:
        # A copy, so that a kill here does not leave the folder without run.json.
        shutil.copyfile(path, damaged_name(path))
        write_json(path, stored)
    return stored


@dataclasses.dataclass
class Progress:
    """Finished epochs, and sums over the current one."""

    history: list[Record] = dataclasses.field(default_factory=list)
    loss: float = 0.0
    active_depth: float = 0.0
    seconds: float = 0.0

    @classmethod
    def from_info(cls, info: object, folder: Path) -> Self:
        match info:
            case {
                "history": list(history),
                "loss": float(loss),
                "active_depth": float(active_depth),
                "seconds": float(seconds),
            }:
                return cls(history, loss, active_depth, seconds)
        raise ValueError(
            f"The newest checkpoint in {folder} is damaged: it lacks the run's metrics. Move it "
            "away to use the one before."
        )
