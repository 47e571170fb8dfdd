import jax
import numpy as np
from flax import nnx

import jaxreg
from tests.helpers import assert_close, normal


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.linear = nnx.LayerNorm(4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(self.linear(self.norm(x)))


class Model(nnx.Module):
    def __init__(self, depth):
        self.layers = nnx.vmap(lambda key: Layer(nnx.Rngs(key)))(
            jax.random.split(jax.random.key(depth), depth)
        )

    def __call__(self, x):
        step = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return step(x, self.layers)


def test_a_scanned_module_loads_into_its_own_class():
    model, shallower, x = Model(3), Model(2), normal(2, 4)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    pruned, small = jaxreg.prune_residuals(
        lambda params, x: nnx.merge(graph, params, rest, copy=True)(x),
        params,
        x,
        keep=[True, False, True],
    )
    nnx.update(shallower, small)
    assert np.array_equal(shallower.layers.linear.kernel[...], model.layers.linear.kernel[::2])
    assert_close(pruned(small, x), shallower(x))
