"""The result of one run of a comparison, and the folder that keeps such results."""

import dataclasses
import functools
import hashlib
import importlib.util
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jax.typing import ArrayLike

Scores = tuple[ArrayLike, ArrayLike] | Mapping[str, object]
Result = dict[str, Any]
_FORMAT = 1


def checked_result(scores: Scores, metric: str, source: str) -> Result:
    """The scores as plain JSON, in which a number that is not finite is None."""
    names = f"val_{metric}", f"test_{metric}"
    if isinstance(scores, tuple | list) and len(scores) == 2:
        scores = dict(zip(names, scores, strict=True))
    if not isinstance(scores, Mapping):
        raise TypeError(
            f"{source} is {scores!r}. Give (validation score, test score), or a dict with {names}."
        )
    try:
        text = json.dumps(dict(scores), default=lambda array: array.tolist())
    except AttributeError as error:
        raise TypeError(
            f"{source} holds {type(error.obj)}. Give only numbers, text, lists and dicts."
        ) from None
    result: Result = json.loads(text, parse_constant=lambda _: None)
    if result.get("diverged", False) is False:
        result.pop("diverged", None)
        for name in names:
            if scores.get(name) is None:
                result.pop(name, None)
            elif result[name] is None:
                return {"diverged": f"{name} is {scores[name]}."}
    return result


def slug(name: str) -> str:
    """A file name that is safe, and differs between names."""
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", name).strip("-.")[:60]
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


class ResultFolder:
    """One file for each run, so that a kill loses only the run in progress."""

    def __init__(self, out: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(out):
            raise ValueError(f"out={out!r} is a URL. Use a local folder.")
        self.path = Path(out).expanduser()
        is_taken = self.path.is_file() or any(self.path.glob("[!.]*"))
        if is_taken and not (self.path / "scores").is_dir():
            raise ValueError(f"out={str(out)!r} holds something else. Use a new folder.")
        (self.path / "scores").mkdir(parents=True, exist_ok=True)

    def read(
        self, variants: Mapping[str, object], seeds: Sequence[int]
    ) -> dict[tuple[str, int], Result]:
        """What is stored. A changed variant is refused here, before anything has trained."""
        self.values = {name: _plain(variant) for name, variant in variants.items()}
        paths = {(name, seed): self._file(name, seed) for name in variants for seed in seeds}
        return {key: self._read(key[0], path) for key, path in paths.items() if path.exists()}

    def write(self, name: str, seed: int, result: Result) -> None:
        record = {"name": name, "seed": seed, "variant": self.values[name], "result": result}
        _write_json(self._file(name, seed), record)

    def finish(self, report: dict[str, Any], plot: Callable[[Path], None]) -> None:
        _write_json(self.path / "comparison.json", report)
        if importlib.util.find_spec("matplotlib"):
            plot(self.path / "comparison.png")

    def _file(self, name: str, seed: int) -> Path:
        return self.path / "scores" / f"{slug(name)}-seed-{seed}.json"

    def _read(self, name: str, path: Path) -> Result:
        try:
            record = json.loads(path.read_bytes())
            was, result = record["variant"], dict(record["result"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged. Delete it, and its run is repeated.") from error
        if was != self.values[name]:
            raise ValueError(
                f"variants[{name!r}] is {self.values[name]}, but was {was} for {path}. "
                "Give it a new name, or change out."
            )
        return result


def _plain(value: Any) -> Any:
    """A variant as JSON that is the same in every process, so it holds no address."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    match value:
        case None | str() | int():
            return value
        case float():
            return value if abs(value) < float("inf") else str(value)
        case Mapping():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case set() | frozenset():
            return sorted(map(str, map(_plain, value)))
        case functools.partial():
            return _plain([value.func, value.args, value.keywords])
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _write_json(path: Path, value: dict[str, Any]) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(json.dumps({"format": _FORMAT} | value, indent=2) + "\n")
    partial.replace(path)
