"""Running the variants of any model over paired seeds, and storing their results."""

import dataclasses
import functools
import hashlib
import importlib.util
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from jax.typing import ArrayLike

from jaxreg._core import checks
from jaxreg._core.files import read_object, write_json
from jaxreg.analysis._comparison import Comparison, Result, Scoring, summarise

Scores = tuple[ArrayLike, ArrayLike] | Mapping[str, object]
Variant = TypeVar("Variant")
_FORMAT = 1


def compare(
    run: Callable[[Variant, int], Scores],
    variants: Mapping[str, Variant] | Sequence[Variant],
    *,
    higher_is_better: bool,
    seeds: int | Iterable[int] = 5,
    metric: str = "score",
    percent: bool = False,
    resolution: float = 0.0,
    measures: Mapping[str, str] | None = None,
    references: Mapping[str, Scores] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Runs each variant with each seed, chooses on validation data, and compares on test data.

    With `d[s] = test(variant, s) - test(baseline, s)` over `n` seeds, a variant's change is
    `mean(d) ± t * std(d) / sqrt(n)`. Here `t` is Student's quantile for a 95% interval, widened by
    Bonferroni's rule for the number of variants that are set against the baseline.

    Args:
      run: `run(variant, seed)` trains one model. It returns the pair `(validation score, test
        score)`, or a dict with `"val_" + metric` and `"test_" + metric`. The dict may also have
        `"seconds"`, which replaces the time of the call, and anything else that JSON can hold.
        While tuning, leave the test score out. A run has diverged if a score is not finite, if it
        raises `FloatingPointError`, or if it returns `{"diverged": reason}`.
      variants: A dict from names to whatever `run` takes, or a list, whose items are named by
        `str`. The first is the baseline.
      higher_is_better: True for an accuracy, False for a loss or an error.
      seeds: The seeds, or their number, counting from 0. Intervals need two or more.
      metric: The name of the score.
      percent: Whether the table and the plot show the score as a percentage.
      resolution: The largest change that is noise whatever its interval, such as the accuracy of
        one test example.
      measures: Further keys of the dict to average and show, each with its format, such as
        `{"gap": "+.1%"}`.
      references: The scores of methods that have no seed, such as a linear fit, by name. They are
        shown, and the chosen variant is set against each, but they are never chosen.
      out: A local folder for each result, `comparison.json` and, if matplotlib is installed,
        `comparison.png`. A later call runs only what the folder lacks. It refuses a variant whose
        values have changed, but cannot see a change to `run`.

    Returns:
      A `Comparison`, which prints as a table.

    Example:
      >>> from jaxreg.analysis import compare
      >>> def run(rate, seed):
      ...     loss = 1 + (rate - 0.2) ** 2 + 0.01 * seed
      ...     return loss, loss + 0.1
      >>> result = compare(run, {"dense": 0, "gated": 0.2}, higher_is_better=False)
      >>> result.chosen, result.variants["gated"]["verdict"]
      ('gated', 'better')
    """
    if not callable(run):
        raise TypeError(f"run={run!r} is not a function. Pass run(variant, seed).")
    higher_is_better = checks.flag("higher_is_better", higher_is_better)
    scoring = Scoring(metric, higher_is_better, percent, resolution, measures or {})
    named, seeds = _named(variants), _seeds(seeds)
    fixed = {
        name: scoring.reference(name, checked_result(scores, metric, f"references[{name!r}]"))
        for name, scores in (references or {}).items()
    }
    folder = None if out is None else ResultFolder(out)
    stored = folder.read(named, seeds) if folder else {}
    results: dict[str, list[Result]] = {name: [] for name in named}
    # Seed by seed, so that a machine whose speed drifts treats the variants alike.
    for seed in seeds:
        for name, variant in named.items():
            source = f"The result of {name!r} with seed {seed}"
            result = stored.get((name, seed))
            if result is None:
                result = _timed(run, variant, seed, metric, source)
                if folder:
                    folder.write(name, seed, result)
            results[name].append(scoring.complete(result, source))
    comparison = summarise(results, fixed, seeds, scoring)
    if folder:
        folder.finish(comparison)
    return comparison


def _timed(
    run: Callable[[Variant, int], Scores], variant: Variant, seed: int, metric: str, source: str
) -> Result:
    start = time.perf_counter()
    try:
        scores = run(variant, seed)
    except FloatingPointError as error:
        return {"diverged": str(error)}
    # Reading the scores waits for the device, so the clock stops after it.
    result = checked_result(scores, metric, source)
    return result if "diverged" in result else {"seconds": time.perf_counter() - start} | result


def _named(variants: Mapping[str, Variant] | Sequence[Variant]) -> dict[str, Variant]:
    if isinstance(variants, str) or not isinstance(variants, Iterable):
        raise TypeError(f"variants={variants!r} is not a dict or a list. Put the baseline first.")
    pairs = list(variants.items() if isinstance(variants, Mapping) else ((v, v) for v in variants))
    named = {str(name): variant for name, variant in pairs}
    if not named or len(named) < len(pairs):
        names = [str(name) for name, _ in pairs]
        raise ValueError(f"variants are named {names}. Pass one or more, with different names.")
    return named


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(checks.count("seeds", seeds)))
    listed = [checks.count("seeds", seed, minimum=0) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds={listed} is empty or has a repeat. Pass different seeds.")
    return listed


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
        write_json(self._file(name, seed), {"format": _FORMAT} | record)

    def forget(self, name: str, seed: int) -> None:
        self._file(name, seed).unlink(missing_ok=True)

    def finish(self, comparison: Comparison) -> None:
        write_json(self.path / "comparison.json", {"format": _FORMAT} | comparison.as_dict())
        if importlib.util.find_spec("matplotlib"):
            comparison.plot(self.path / "comparison.png")

    def _file(self, name: str, seed: int) -> Path:
        return self.path / "scores" / f"{slug(name)}-seed-{seed}.json"

    def _read(self, name: str, path: Path) -> Result:
        record = read_object(path) or {}
        if "variant" not in record or not isinstance(record.get("result"), dict):
            raise ValueError(f"{path} is damaged. Delete it, and its run is repeated.")
        if (was := record["variant"]) != self.values[name]:
            raise ValueError(
                f"variants[{name!r}] is {self.values[name]}, but was {was} for {path}. "
                "Give it a new name, or change out."
            )
        return record["result"]


def _plain(value: object) -> object:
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
