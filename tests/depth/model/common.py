import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from jaxreg._depth.model.graph import Program
from tests.helpers import KEY, normal

X, W = normal(4, 4, 4), normal(4, 4) / 2  # Equal sizes, so that none can be told by its shape.
OTHERS = normal(3, 4, 4) / 2
DT = jnp.linspace(0.1, 0.4, 4)
HALF = np.array([True, False, False, True])


def gated(fn, x, *args, key=KEY, **options):
    options = {"rate": 0.2, "mode": "batch", "deterministic": False} | options
    return jaxreg.gate_residuals(key, fn, x, *args, **{"schedule": "uniform"} | options)


def f(x, w=W):
    return jnp.tanh(x @ w)


def on(g, i, y):
    """A branch of a model that takes its gates as `g`, or None for no gates."""
    return y if g is None else g[i] * y


def factors(gates, rate=0.2):
    """What multiplies each branch of such a model."""
    return np.float32(gates)[..., None, None] / (1 - rate)


def work(fn, *args):
    program = Program(jax.make_jaxpr(fn)(*args))
    return program.flops(program.graph.nodes)
