import os
import re
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg._jax.backend import INSTRUCTION_SETS

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
needs_four_devices = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")


def normal(*shape, seed=0, dtype=jnp.float32):
    return jax.device_put(np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype))


def keys(count):
    return jax.random.split(KEY, count)


def assert_close(got, want, tolerance=1e-5):
    got, want = jax.tree.map(lambda x: np.asarray(x).astype(np.complex128), (got, want))
    chex.assert_trees_all_equal_shapes(got, want)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(got))
    chex.assert_trees_all_close(got, want, rtol=tolerance, atol=tolerance)


def start(*args, devices=1, **options):
    """Starts Python in a process of its own, with that many CPU devices."""
    env = os.environ | {
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(ROOT),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, args)], env=env, **pipes, **options)


def finish(process, status=0, timeout=600):
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def instruction_sets():
    """Those that the kernels can use here, which is none without them."""
    path = jaxreg.cpu_path() if jax.default_backend() == "cpu" else None
    return INSTRUCTION_SETS[: INSTRUCTION_SETS.index(path) + 1] if path in INSTRUCTION_SETS else ()


needs_kernels = pytest.mark.skipif(not instruction_sets(), reason="needs the native kernels")


def lowered_on(path, fn, *args):
    with jaxreg.using_cpu_path(path):
        return jax.jit(lambda *args: fn(*args)).lower(*args)


def kernel_calls(lowered):
    return re.findall(r"custom_call @jaxreg_(\w+)", lowered.as_text())


def both_ways(fn):
    """`(cotangent, *args) -> (output, *gradients)`."""

    def run(cotangent, *args):
        y, pullback = jax.vjp(fn, *args)
        return y, *pullback(cotangent)

    return run
