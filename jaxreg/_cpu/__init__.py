"""Rewrites and C++ kernels for the CPU. They change cost, never meaning."""

from collections.abc import Callable
from typing import TypeVar

from jaxreg._cpu import library, planner, rows  # noqa: F401 (Importing attaches their kernels.)
from jaxreg._cpu.convolution import swap_convolutions
from jaxreg._cpu.matmul import swap_matmuls
from jaxreg._cpu.norm import fuse_norms
from jaxreg._cpu.scan import call_with_fast_scans
from jaxreg._jax.tracing import Traced, is_staging, trace

__all__ = ["call_rewritten", "call_with_fast_scans", "rewritten"]
_Result = TypeVar("_Result")


def rewritten(traced: Traced) -> Traced:
    """The same computation, in primitives that have a faster lowering for a CPU.

    Outside `jit` and its like there is nothing to gain, and `traced` is returned as it is.
    """
    path = library.cpu_path()
    if path == "off" or not is_staging():
        return traced
    traced = swap_convolutions(swap_matmuls(traced))
    return traced if path == "xla" else fuse_norms(traced)


def call_rewritten(fn: Callable[[], _Result]) -> _Result:
    """Returns `fn()`, rewritten if it is being compiled."""
    return rewritten(trace(fn))() if is_staging() else fn()
