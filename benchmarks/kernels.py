"""Races single layers against Flax, XLA and, if it is installed, PyTorch."""

from benchmarks import _layers, _timing
from benchmarks._convolutions import convolutions

if __name__ == "__main__":
    _timing.main(
        "kernels",
        {"norms": _layers.norms, "dropout": _layers.dropout, "convolutions": convolutions},
    )
