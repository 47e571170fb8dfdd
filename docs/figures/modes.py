"""Draws modes.png from gates that jaxreg samples."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

import jaxreg

BLOCKS, BATCH, RATE, STEPS = 8, 4, 0.25, 3
COLOURS = {
    "dropped: not computed": "#eef0f3",
    "dropped: computed, then discarded": "#f0a23b",
    "kept": "#2a6fb0",
}
MODES = {
    "batch": "Each block is kept or dropped for the whole batch.",
    "row": "Each example has its own gates. By default, all are computed.",
    "subset": "Each block runs on the same number of examples.",
    "fixed-depth": "Each step runs the same number of blocks.",
}


def gates(key: jax.Array, mode: jaxreg.StackMode) -> np.ndarray:
    """Booleans of shape (examples, blocks)."""
    if mode == "fixed-depth":
        drawn = jaxreg.sample_layers(key, [RATE] * BLOCKS)
    else:
        keys = jax.random.split(key, BLOCKS)
        drawn = np.stack([jaxreg.sample_gate(k, BATCH, rate=RATE, mode=mode) for k in keys], -1)
    return np.broadcast_to(drawn, (BATCH, BLOCKS))


def main() -> None:
    figure = plt.figure(figsize=(6.4, 7.6), layout="constrained")
    *rows, foot = figure.subfigures(
        len(MODES) + 1, height_ratios=[5] * len(MODES) + [1], hspace=0.08
    )
    for row, (mode, caption) in zip(rows, MODES.items(), strict=True):
        row.suptitle(f'mode="{mode}"\n{caption}', x=0.01, ha="left", size=10.5)
        for step, axes in enumerate(row.subplots(1, STEPS)):
            cells = np.where(gates(jax.random.key(step), mode), 2, int(mode == "row"))
            palette = ListedColormap(list(COLOURS.values()))
            axes.pcolormesh(cells, cmap=palette, vmin=0, vmax=2, edgecolor="white", linewidth=1.5)
            axes.set(xticks=[], yticks=[], aspect=1, frame_on=False)
            axes.set_xlabel(f"blocks, in step {step + 1}", size=9)
            axes.set_ylabel("examples" if step == 0 else " ", size=9)
    handles = [Patch(color=colour, label=label) for label, colour in reversed(COLOURS.items())]
    foot.legend(handles=handles, loc="center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=120)


if __name__ == "__main__":
    main()
