"""The `jaxreg` command. Each subcommand is a module with `main(argv)`."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Iterator, Sequence

import jaxreg
from jaxreg.cli._console import UsageError
from jaxreg.data._reading import named_as_flags, printable

_COMMANDS = {
    "train": "Train a network with stochastic depth.",
    "evaluate": "Score a trained run.",
    "predict": "Apply a trained run to data with no labels.",
    "compare": "Train variants over paired seeds, and test their differences.",
    "explain": "Show what a schedule of drop rates does.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name == "--version":
        print(f"jaxreg {jaxreg.__version__}")
        return 0
    if name in ("-h", "--help"):
        print("usage: jaxreg COMMAND [--help]\n       jaxreg --version\n")
        print("\n".join(f"  {each:10}{purpose}" for each, purpose in _COMMANDS.items()))
        return 0
    try:
        if name not in _COMMANDS:
            raise UsageError(f"{name!r} is not a command. Use one of {', '.join(_COMMANDS)}.")
        command = importlib.import_module(f"jaxreg.cli._{name}")
        with _warnings_as_lines(), named_as_flags():
            command.main(rest)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except (ValueError, OSError, FloatingPointError, MemoryError, ModuleNotFoundError) as error:
        return _fail(str(error) or type(error).__name__, getattr(error, "exit_status", 1))
    return 0


@contextlib.contextmanager
def _warnings_as_lines() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("default", category=UserWarning, module="jaxreg")
        warnings.showwarning = lambda message, *_, **__: _report(f"warning: {message}")
        yield


def _report(message: str) -> None:
    print("jaxreg:", printable(" ".join(message.split())), file=sys.stderr)


def _fail(cause: str, status: int) -> int:
    _report(cause)
    return status
