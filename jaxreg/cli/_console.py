"""Parsing flags and printing, as every command does them."""

import contextlib
import functools
import io
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import tyro
from rich import box
from rich.console import Console
from rich.table import Table


class UsageError(ValueError):
    exit_status = 2


_TRUTH = {"true": True, "false": False}
_RULES = tyro.constructors.ConstructorRegistry()


@_RULES.primitive_rule
def _true_or_false(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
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


def parse(schema: Any, command: str, argv: Sequence[str], **options: Any) -> Any:
    """Parses with tyro, and reduces its boxed error to the one line that gives the cause."""
    message = io.StringIO()
    try:
        with contextlib.redirect_stderr(message), _RULES:
            return tyro.cli(schema, prog=f"jaxreg {command}", args=argv, **options)
    except SystemExit as stop:
        if not stop.code:
            raise
        text = re.sub(r"\x1b\[[0-9;]*m|[│╭╮╰╯]", " ", message.getvalue())
        body = text.partition("\n")[2]
        body = re.split("For full helptext|Argument helptext", body)[0].replace("─", " ")
        raise UsageError(f"{body.strip().rstrip('.')}. See jaxreg {command} --help.") from None


@functools.cache
def silence_orbax() -> None:
    """A failed save raises one error. Its writer threads would add a traceback for each array."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    report = sys.unraisablehook

    def hook(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = hook


def make_console(quiet: bool = False) -> Console:
    # Paths and labels are the user's text, so nothing in them is markup.
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)


def print_table(console: Console, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console.print(table, soft_wrap=False)
