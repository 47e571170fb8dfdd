"""`jaxreg predict`."""

import codecs
import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import tyro

from jaxreg._core.files import write_text
from jaxreg.cli._console import UsageError, make_console, parse
from jaxreg.cli._evaluate import Reading
from jaxreg.data._dataset import Inputs
from jaxreg.data._reading import printable
from jaxreg.runs._trained import Trained

_FORMULA = re.compile(r"\s*[=+\-@'#\uff1d\uff0b\uff0d\uff20]|[\t\r\n]|\s*(true|false)\s*$", re.I)
# A spreadsheet may split at any of these, so a cell that has one is quoted.
_NEEDS_QUOTES = re.compile(r'[,;|"\t\r\n]')
# One that splits at semicolons or tabs alone ignores those quotes, and would run this whole piece.
_INNER_FORMULA = re.compile(r"(?<=[;\t\r\n])(?= *[=+\-@][^;\t\r\n]*[;\t\r\n])")
# The only letters in what a spreadsheet turns into a number, a date or a time: 1e5, MAR1, 2 PM.
_NOTATION = re.compile(
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|"
    r"oct(ober)?|nov(ember)?|dec(ember)?|(?<=\d)\s*[ap]m?$|(?<=[\d.])[et](?=[\d+-])|(?<=\d)z$",
    re.I,
)


@dataclasses.dataclass(frozen=True)
class Flags:
    """Apply a trained run to data that needs no labels. A forecast ends with the next value."""

    run: tyro.conf.Positional[Path]
    """The folder that was given to train as --out."""
    data: str
    """A table with the run's inputs, an image or a folder of them, or an .npz file with x."""
    out: Path | None = None
    """The CSV file to write. If None, it is printed."""
    reading: tyro.conf.OmitArgPrefixes[Reading] = dataclasses.field(default_factory=Reading)


def main(argv: Sequence[str]) -> None:
    flags = parse(Flags, "predict", argv)
    trained, console = Trained(flags.run), make_console()
    trained.settings = flags.reading.applied_to(trained.settings)
    if flags.out:
        _check_out(flags.out, flags.data, trained.settings.data)
    inputs = trained.unlabelled(flags.data)
    columns = _columns(trained, inputs)
    rows = [columns, *zip(*columns.values(), strict=True)]
    if flags.out is None:
        print("".join(printable(_line(row)) + "\r\n" for row in rows), end="")
        return
    text = "".join(_line(row) + "\r\n" for row in rows)
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    # Without a byte-order mark, Excel reads accents in a Windows encoding.
    write_text(flags.out, ("" if text.isascii() else "\ufeff") + text)
    console.print(f"Wrote {len(inputs.x)} predictions to {flags.out}")
    if trained.table and inputs.heading == "after":
        value = columns["prediction"][-1]
        console.print(f"The next {trained.table.target}, after {inputs.names[-1]}: {value}")


def _check_out(out: Path, *sources: str) -> None:
    if out.suffix.lower() != ".csv":
        raise UsageError(f"--out {out} is not a .csv file.")
    if not out.exists():
        return
    with out.open("rb") as file:
        header = file.readline(100).removeprefix(codecs.BOM_UTF8)
    is_source = any(Path(source).expanduser().resolve() == out.resolve() for source in sources)
    is_ours = re.fullmatch(rb"((row|after|file|example),prediction(,probability)?\s*)?", header)
    if is_source or not is_ours:
        raise ValueError(f"{out} holds something other than predictions. Change --out.")


def _columns(trained: Trained, inputs: Inputs) -> dict[str, Sequence[object]]:
    outputs = trained.predict(inputs)
    if (is_bad := ~np.isfinite(outputs).reshape(len(outputs), -1).all(1)).any():
        raise FloatingPointError(
            f"The prediction for {inputs.heading} {inputs.names[int(is_bad.argmax())]} is not "
            "finite. Check that the inputs are on the scale of training."
        )
    names = [_as_text(name) for name in inputs.names] if inputs.heading == "file" else inputs.names
    if not trained.classes:
        return {inputs.heading: names, "prediction": outputs.astype(str).tolist()}
    classes = [_as_text(label) for label in trained.classes]
    probabilities = 1 / np.exp(outputs - outputs.max(1, keepdims=True)).sum(1)
    return {
        inputs.heading: names,
        "prediction": [classes[index] for index in outputs.argmax(1)],
        "probability": [f"{value:.4f}" for value in probabilities],
    }


def _line(row: Iterable[object]) -> str:
    """Python's CSV writer would quote for commas only."""
    cells = (cell.replace('"', '""') for cell in map(str, row))
    return ",".join(f'"{cell}"' if _NEEDS_QUOTES.search(cell) else cell for cell in cells)


def _as_text(value: object) -> object:
    """A leading apostrophe makes a spreadsheet leave the cell alone."""
    if not isinstance(value, str) or re.fullmatch(r"0|[1-9][0-9]{0,14}", value):
        return value
    value = _INNER_FORMULA.sub("'", value)
    rest = _NOTATION.sub("", value)
    is_converted = any(map(str.isdigit, rest)) and not any(map(str.isalpha, rest))
    return f"'{value}" if is_converted or _FORMULA.match(value) else value
