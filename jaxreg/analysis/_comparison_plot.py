"""A comparison as a figure: a row for each variant, and a panel for each thing measured."""

import os
import textwrap
from typing import TYPE_CHECKING

from jaxreg.analysis._comparison_table import Entries
from jaxreg.analysis._paired import Scoring

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def save_plot(
    path: str | os.PathLike[str], variants: Entries, references: Entries, scoring: Scoring
) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    def has(name: str) -> bool:
        return any(name in entry for entry in variants.values())

    score, split = (scoring.test, "test") if has(scoring.test) else (scoring.val, "validation")
    scale, unit = (100, " (%)") if scoring.percent else (1, "")
    direction = "higher" if scoring.higher_is_better else "lower"
    panels = {score: (scale, f"{split} {scoring.metric}{unit}, {direction} is better")}
    if has("difference"):
        panels["difference"] = scale, "change from the baseline"
    panels["seconds"] = 1, "time (s)"
    for name, spec in scoring.measures.items():
        panels[name] = (100, f"{name} (%)") if spec.endswith("%") else (1, name)
    labels = [textwrap.fill(name, 28) for name in variants]
    lines = max(2, *(label.count("\n") + 1 for label in labels))
    size = 2 + 2.8 * len(panels), 1.3 + 0.2 * lines * len(labels)
    # A dollar sign in a variant's name is text, not a formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=size, layout="constrained")
        axes = dict(zip(panels, figure.subplots(1, len(panels), sharey=True), strict=True))
        for name, (factor, label) in panels.items():
            _draw(axes[name], variants, name, factor)
            axes[name].set_xlabel(label)
        for index, (name, scores) in enumerate(references.items()):
            axes[score].axvline(scale * scores[score], color=f"C{index + 2}", ls="--", label=name)
        if references:
            figure.legend(loc="outside upper right", ncols=len(references), frameon=False)
        if "difference" in axes:
            axes["difference"].axvline(0, color="0.5", linewidth=1)
        axes["seconds"].set_xlim(0, 1.05 * axes["seconds"].get_xlim()[1])
        axes[score].set_yticks(range(len(labels)), labels)
        axes[score].set_ylim(len(labels) - 0.5, -0.5)
        figure.supxlabel("Dots are means, bars are 95% intervals, and ticks are seeds.", size=9)
        figure.savefig(path, dpi=120)


def _draw(axes: "Axes", variants: Entries, name: str, scale: float) -> None:
    axes.grid(axis="y", color="0.92")
    axes.locator_params(axis="x", nbins=5)
    for row, entry in enumerate(variants.values()):
        if entry["diverged"]:
            axes.text(0.5, row, entry["verdict"], ha="center", transform=axes.get_yaxis_transform())
        elif value := entry.get(name):
            half = value.get("high", value["mean"]) - value["mean"]
            seeds = [scale * run[name] for run in entry["runs"] if name != "difference"]
            axes.plot(seeds, [row] * len(seeds), "|", color="C1")
            axes.errorbar(scale * value["mean"], row, xerr=scale * half, fmt="oC0", capsize=3)
