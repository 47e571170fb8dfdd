"""Loads the compiled kernels, if the install could build them, and calls them."""

import ctypes
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxreg._jax import backend

_log = logging.getLogger("jaxreg")
_TARGETS = (
    *("norm", "norm_grad", "dropout", "dense", "loop", "take_rows", "new_stacks", "put"),
    *("conv", "conv_input_grad", "conv_weight_grad"),
)
FLOATS = (np.dtype(np.float32), np.dtype(jax.numpy.bfloat16))


def _load() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec("jaxreg._cpu._native")
    if spec is None:
        return None
    try:
        library = ctypes.CDLL(spec.origin)
        handlers = {f"jaxreg_{name}": getattr(library, f"jaxreg_{name}") for name in _TARGETS}
    except (OSError, AttributeError) as error:  # It was built for another system or version.
        _log.warning("jaxreg runs without its CPU kernels until it is installed again: %s", error)
        return None
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return library


_library = _load()


def cpu_path() -> str:
    """Names the code that a program compiled now for a CPU would run.

    The environment variable `JAXREG_CPU` and `using_cpu_path` take the same names, and set an
    upper limit.

    Returns:
      `"avx512"`, `"avx2"` or `"baseline"` for the native kernels on that instruction set.
      `"xla"` for the JAX formulas with rewrites that suit XLA's CPU compiler, which is what an
      install with no C++ compiler runs. `"off"` for the plain formulas, as on a TPU. There
      norms and dropout trace to JAX's own primitives, which a converter to ONNX can read.

    Example:
      >>> import jaxreg
      >>> jaxreg.cpu_path() in ("avx512", "avx2", "baseline", "xla", "off")
      True
    """
    setting = backend.setting()
    if setting == "off":
        return setting
    if setting == "xla" or _library is None:
        return "xla"
    supported = backend.INSTRUCTION_SETS[: _library.jaxreg_widest_isa() + 1]
    return setting if setting in supported else supported[-1]


def kernel_for(primitive: core.Primitive) -> Callable[[backend.Form], backend.Form]:
    """Decorates a function that calls a kernel. It sees only static, non-empty shapes."""

    def attach(kernel: backend.Form) -> backend.Form:
        def checked(*args: jax.Array, **params: backend.Param) -> object:
            sizes = [size for arg in args for size in arg.shape]
            return kernel(*args, **params) if all(type(n) is int and n for n in sizes) else None

        if _library is not None:
            backend.add_kernel(primitive, checked)
        return kernel

    return attach


def call(
    target: str, results: object, *args: jax.Array, in_place: bool = False, **attributes: object
) -> Any:
    """Runs a handler of cpp/ffi.cc. `results` have the shapes and dtypes that it writes.

    With `in_place`, the first result takes the memory of the first argument.
    """
    results = jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype), results)
    isa = np.int64(backend.INSTRUCTION_SETS.index(cpu_path()))
    aliases = {0: 0} if in_place else None
    handler = jax.ffi.ffi_call(f"jaxreg_{target}", results, input_output_aliases=aliases)
    return handler(*args, isa=isa, **attributes)
