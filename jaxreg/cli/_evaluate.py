"""`jaxreg evaluate`, and the flags with which it and `predict` read other data."""

import dataclasses
import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import tyro

from jaxreg.cli._console import make_console, parse, print_table
from jaxreg.data import Split
from jaxreg.data._reading import Decimal
from jaxreg.runs._settings import Settings
from jaxreg.runs._trained import Scrambled, Trained


@dataclasses.dataclass(frozen=True)
class Reading:
    delimiter: str | None = None
    """What separates the cells of a CSV file. If None, as in training."""
    decimal: Decimal | None = None
    """The decimal mark of a CSV file. If None, as in training."""
    date_format: str | None = None
    """The spelling of a table's dates, or auto. If None, as in training."""
    encoding: str | None = None
    """The encoding of a CSV file. If None, as in training."""
    max_gb: float | None = None
    """Refuse data that would take more memory than this. If None, as in training."""

    def applied_to(self, settings: Settings) -> Settings:
        given = {name: value for name, value in vars(self).items() if value is not None}
        settings = dataclasses.replace(settings, **given)
        settings.check()
        return settings


@dataclasses.dataclass(frozen=True)
class Flags:
    """Score a trained run on its validation and test splits, or on other labelled data."""

    run: tyro.conf.Positional[Path]
    """The folder that was given to train as --out."""
    data: str | None = None
    """The data, if it has moved, or other data with the same labels. A test split is enough."""
    json: bool = False
    """Print JSON in place of a table."""
    reading: tyro.conf.OmitArgPrefixes[Reading] = dataclasses.field(default_factory=Reading)


def main(argv: Sequence[str]) -> None:
    flags = parse(Flags, "evaluate", argv)
    trained, console = Trained(flags.run), make_console()
    trained.settings, metric = flags.reading.applied_to(trained.settings), trained.metric
    result: dict[str, float] = {"step": trained.step}
    rows = []
    for name, split in _splits(trained, flags.data).items():
        loss, score = trained.learner.evaluate(trained.weights, split)
        result |= {f"{name}_loss": loss, f"{name}_{metric.name}": score}
        rows.append((name, len(split), f"{loss:.4f}", metric.show(score)))
    if flags.json:
        print(json.dumps(result))
    else:
        console.print(f"{flags.run} at step {trained.step}")
        print_table(console, ("split", "examples", "loss", metric.label), rows)


def _splits(trained: Trained, source: str | None) -> dict[str, Split]:
    if source is None:
        if splits := trained.own_splits(trained.settings.data):
            return splits
        raise ValueError(
            f"{trained.settings.data}: has changed since the run. To score it anyway, pass it to "
            "--data"
        )
    # The run's own data, moved, keeps its splits: scored whole, it would include training rows.
    try:
        with warnings.catch_warnings(record=True) as notes:
            splits = trained.own_splits(source)
    except ValueError as error:
        splits = None
        if isinstance(error, Scrambled):
            warnings.warn(f"If this is the run's own table: {error}", stacklevel=1)
    for note in notes if splits else ():
        warnings.warn(note.message, stacklevel=1)
    return splits or trained.labelled(source)
