"""`jaxreg evaluate`."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tyro

from jaxreg.cli._console import make_console, parse, print_table
from jaxreg.data import _labels, _scales
from jaxreg.data._reading import naming
from jaxreg.runs._trained import Trained


@dataclasses.dataclass(frozen=True)
class Flags:
    """Score a trained run on its validation and test splits."""

    run: tyro.conf.Positional[Path]
    """The folder that was given to train as --out."""
    data: str | None = None
    """The data, if it has moved or is another set with the same classes."""
    json: bool = False
    """Print JSON in place of a table."""


def main(argv: Sequence[str]) -> None:
    flags = parse(Flags, "evaluate", argv)
    trained, console = Trained(flags.run), make_console()
    source = flags.data or trained.settings.data
    data = dataclasses.replace(trained.settings, data=source).load_data()
    model = trained.learner.model
    is_other = data.fingerprint() != trained.description["fingerprint"]
    with naming(source):
        if flags.data is None and is_other:
            raise ValueError("has changed since the run. To score it anyway, pass it to --data")
        if data.input_shape != model.input_shape:
            raise ValueError(
                f"has shape {data.input_shape}, but the model takes {model.input_shape}"
            )
        # Another file may number its classes differently.
        renumbered = _labels.encode(np.array(data.classes, object), model.classes)
    if is_other:
        _scales.check_against_model(source, data.test, trained.moments)
    result: dict[str, float] = {"step": trained.step}
    rows = []
    for name, split in (("val", data.val), ("test", data.test)):
        split = dataclasses.replace(split, y=renumbered[split.y])
        loss, accuracy = trained.learner.evaluate(trained.weights, split)
        result |= {f"{name}_loss": loss, f"{name}_accuracy": accuracy}
        rows.append((name, len(split), f"{loss:.4f}", f"{accuracy:.2%}"))
    if flags.json:
        print(json.dumps(result))
    else:
        console.print(f"{flags.run} at step {trained.step}")
        print_table(console, ("split", "examples", "loss", "accuracy"), rows)
