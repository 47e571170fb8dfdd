"""Times loading CSV files, which should be linear in their cells. Needs the files extra."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from jaxreg.data import load

# Rows and columns. The last but one has the shape of MNIST's test set.
_SHAPES = ((200, 30), (200, 300), (200, 3000), (10_000, 785), (300_000, 4))


def _seconds(path: Path) -> float:
    start = time.perf_counter()
    load(path, target="c0")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, random = parser.parse_args().rounds, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        for cells, spelling in (("whole numbers", "%d"), ("decimals", "%.4f")):
            for rows, columns in _SHAPES:
                header = ",".join(f"c{place}" for place in range(columns))
                values = random.uniform(0, 256, (rows, columns))
                np.savetxt(path, values, spelling, ",", header=header, comments="")
                times = [_seconds(path) for _ in range(rounds)]
                print(
                    f"{rows:6} rows, {columns:4} columns of {cells}: "
                    f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"
                )


if __name__ == "__main__":
    main()
