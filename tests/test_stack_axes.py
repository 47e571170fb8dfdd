"""A stack module takes nested `in_axes` and `aux_axes`, which Flax would freeze or refuse."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxreg.linen
import jaxreg.nnx
from tests.helpers import KEY, assert_close, normal

GATES = np.array([[1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 1, 0]], bool)
X, SHIFT = normal(6, 3), normal(6, 3, seed=1)
OPTIONS = {
    "rates": 0.0,
    "mode": "row",
    "execution": "skip",
    "has_aux": True,
    "in_axes": {0: {"shift": 0}, "gain": 0},
    "aux_axes": {"rows": 0},
}


def layer(self, x, scale, inputs, *, gain):
    return x + scale * self.weight() * gain * inputs["shift"], {"rows": gain}


class NnxLayer(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jax.numpy.ones(()))

    def weight(self):
        return self.w[...]

    __call__ = layer


class LinenLayer(nn.Module):
    @nn.compact
    def weight(self):
        return self.param("w", nn.initializers.ones, ())

    __call__ = layer


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_nested_axes_under_jit(api):
    args, options = (X, {"shift": SHIFT}), {"gain": X, "gates": GATES}
    if api == "nnx":
        stack = jaxreg.nnx.LayerStack([NnxLayer(), NnxLayer()], **OPTIONS)
        y, aux = nnx.jit(lambda stack: stack(*args, **options))(stack)
    else:
        stack = jaxreg.linen.LayerStack(LinenLayer(), 2, deterministic=False, **OPTIONS)
        variables = stack.init(KEY, *args, **options)
        y, aux = jax.jit(lambda: stack.apply(variables, *args, **options))()
    assert_close(y, X + GATES.sum(0)[:, None] * X * SHIFT)
    assert_close(aux, {"rows": GATES[..., None] * X})
