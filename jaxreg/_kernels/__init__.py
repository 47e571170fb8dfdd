"""C++ for the CPU, and the primitives that call it. A kernel changes cost, never meaning."""

# This one attaches itself to a primitive of _xla, so nothing else has a reason to import it.
from jaxreg._kernels import convolution  # noqa: F401
