"""C++ for the CPU, and the primitives that call it. A kernel changes cost, never meaning."""

# These attach themselves to primitives of _xla, so nothing else has a reason to import them.
from jaxreg._kernels import convolution, dense  # noqa: F401
