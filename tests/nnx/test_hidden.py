"""A stored function that reaches a module by itself would leave it with no gradient."""

import dataclasses
import functools
import sys
import types

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jaxreg.nnx import LayerDrop, Residual
from tests.helpers import assert_close, normal

X, GATE = normal(3, 2), {"rate": 0.2, "mode": "batch"}
DENSE = nnx.Linear(2, 2, rngs=nnx.Rngs(0))


def through_a_global(x):
    return DENSE(x)


def apply(module, x):
    return module(x)


@dataclasses.dataclass(frozen=True, slots=True)
class Holder:
    dense: nnx.Linear
    factor: float = 2.0

    def run(self, x):
        return self.layer(x)

    @property
    def layer(self):
        return self.dense


class Calling:
    def __call__(self, x):
        return DENSE(x)


def hiding(dense):
    layers, named, holder, kernel = [dense], {"a": (dense,)}, Holder(dense), dense.kernel
    space, this = types.SimpleNamespace(dense=dense), sys.modules[__name__]
    return {
        "closure": lambda x: dense(x),
        "method": dense.__call__,
        "global": through_a_global,
        "global of a helper": lambda x: through_a_global(x),
        "global of an inner function": lambda x: jax.vmap(lambda row: DENSE(row))(x),
        "global of a Python module": lambda x: this.DENSE(x),
        "list": lambda x: layers[0](x),
        "dict": lambda x: named["a"][0](x),
        "default": lambda x, own=dense: own(x),
        "keyword default": lambda x, *, own=dense: own(x),
        "partial": functools.partial(apply, dense),
        "partial keyword": functools.partial(lambda x, own: own(x), own=dense),
        "attribute": lambda x: space.dense(x),
        "method, property and slot": lambda x: holder.run(x),
        "callable object": Calling(),
        "variable": lambda x: x @ kernel[...],
        "jit": jax.jit(through_a_global),
        "nnx.jit": nnx.jit(through_a_global),
        "checkpoint": jax.checkpoint(through_a_global),
    }


@pytest.mark.parametrize("way", hiding(DENSE))
def test_every_way_to_a_module_is_refused(way):
    fn = hiding(DENSE)[way]
    with pytest.raises(ValueError, match=r"^branch .* reaches a (Linear|Param).* no gradient"):
        Residual(fn, **GATE)
    with pytest.raises(ValueError, match=r"^shortcut .* no gradient"):
        Residual(jnp.sin, shortcut=fn, **GATE)
    with pytest.raises(ValueError, match=r"^layer .* no gradient"):
        LayerDrop(fn, **GATE)


def test_a_module_that_appears_later_is_refused_at_the_call():
    layers = []
    block = Residual(lambda x: layers[0](x), **GATE)
    layers.append(DENSE)
    with pytest.raises(ValueError, match="no gradient"):
        block(X, gate=True)


def test_functions_that_read_no_variable_work():
    holder, stateless, table = Holder(DENSE), nnx.Sequential(jnp.sin), normal(2)
    for fn in (
        jax.nn.gelu,
        functools.partial(jnp.multiply, 2.0),
        lambda x: holder.factor * x,
        lambda x: stateless(x) * table,
    ):
        assert_close(Residual(fn, **GATE)(X, gate=True), X + fn(X) / 0.8)


def test_jaxs_partial_shows_its_module_to_nnx():
    block = Residual(nnx.data(jax.tree_util.Partial(apply, DENSE)), **GATE)
    grads = nnx.grad(lambda block: block(X, gate=True).sum())(block)
    assert_close(jax.tree.leaves(grads)[0], jnp.full(2, 3 / 0.8))
