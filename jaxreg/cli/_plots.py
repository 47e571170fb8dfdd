"""Figures, where the `plot` extra is installed."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console


def write_plot(console: Console, path: Path, write: Callable[[Path], None]) -> None:
    """Calls `write`, if it can work, and says what happened."""
    if importlib.util.find_spec("matplotlib") is None:
        console.print(f"Install the plot extra (matplotlib) to get {path.name}.")
        return
    write(path)
    console.print(f"Wrote {path}")


def save_plot(console: Console, path: Path, panels: int, draw: Callable[..., Any]) -> None:
    """Calls `draw` with a row of axes, and writes the figure."""

    def write(path: Path) -> None:
        import matplotlib
        from matplotlib.figure import Figure

        # A dollar sign in a label is text, not a formula.
        with matplotlib.rc_context({"text.parse_math": False}):
            figure = Figure(figsize=(4.6 * panels, 3.8), layout="constrained")
            draw(*figure.subplots(1, panels, squeeze=False)[0])
            figure.savefig(path, dpi=120)

    write_plot(console, path, write)
