"""Parsing flags, printing and plotting, as every command does them."""

import dataclasses
import functools
import importlib.util
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxreg.data._reading import printable

Flags = TypeVar("Flags")


class UsageError(ValueError):
    exit_status = 2


_TRUTH = {"true": True, "false": False}
_RULES = tyro.constructors.ConstructorRegistry()


@_RULES.primitive_rule
def _true_or_false(
    info: tyro.constructors.PrimitiveTypeInfo,
) -> tyro.constructors.PrimitiveConstructorSpec | None:
    """An optional switch takes a value, in any case, so that a variant can say NAME=false."""
    if info.type != bool | None:
        return None

    def read(words: list[str]) -> bool:
        if words[0].lower() not in _TRUTH:
            raise ValueError(f"{words[0]!r} is not true or false")
        return _TRUTH[words[0].lower()]

    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="{true,false}",
        instance_from_str=read,
        is_instance=lambda value: isinstance(value, bool | None),
        str_from_instance=lambda value: [str(value)],
    )


def parse(
    schema: type[Flags], command: str, argv: Sequence[str], default: Flags | None = None
) -> Flags:
    """On a bad flag, tyro prints the cause and exits with status 2."""
    with _RULES:
        prog = f"jaxreg {command}"
        flags: Any = tyro.cli(schema, prog=prog, args=argv, default=default or tyro.MISSING_NONPROP)
    # A shell leaves the tilde of --out=~/run alone.
    paths = {name: value for name, value in vars(flags).items() if isinstance(value, Path)}
    return dataclasses.replace(flags, **{name: path.expanduser() for name, path in paths.items()})


@functools.cache
def silence_orbax() -> None:
    """A failed save raises one error. Its writer threads would add a traceback for each array."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    report = sys.unraisablehook

    def hook(event: "sys.UnraisableHookArgs") -> None:
        if str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = hook


class _PlainConsole(Console):
    """Shows the escape codes that a file may hold, and does not pass them to the terminal."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def make_console(quiet: bool = False) -> Console:
    # Paths and labels are the user's text, so nothing in them is markup.
    return _PlainConsole(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)


def print_table(console: Console, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console.print(table, soft_wrap=False)


def save_plot(console: Console, path: Path, panels: int, draw: Callable[..., object]) -> None:
    """Calls `draw` with a row of axes and writes the figure, if matplotlib is installed."""
    if importlib.util.find_spec("matplotlib") is None:
        console.print(f"Install the plot extra (matplotlib) to get {path.name}.")
        return
    import matplotlib
    from matplotlib.figure import Figure

    # A dollar sign in a label is text, not a formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(4.6 * panels, 3.8), layout="constrained")
        draw(*figure.subplots(1, panels, squeeze=False)[0])
        figure.savefig(path, dpi=120)
    console.print(f"Wrote {path}")
