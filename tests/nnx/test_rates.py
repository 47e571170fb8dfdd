import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxreg.nnx import Dropout, DropPath, LayerDrop, LayerStack, Residual, with_rate
from tests.helpers import KEY, assert_close

# At inference this scaling multiplies a branch by 1 - rate, so the output shows the rate.
SHOWN = {"mode": "batch", "scaling": "original", "deterministic": True}


class Layer(nnx.Module):
    def __init__(self, rate):
        self.inner = DropPath(rate, **SHOWN)

    def __call__(self, x, scale):
        return x, jnp.stack([scale, self.inner(1.0)])


class Model(nnx.Module):
    def __init__(self, rate):
        self.never = Residual(jnp.ones_like, rate=0.0, **SHOWN)
        self.dropout = Dropout(0.25, scaling="original", deterministic=True)
        options = {"rates": [rate / 2, rate], "has_aux": True, **SHOWN}
        self.stack = LayerStack([Layer(rate / 4), Layer(rate / 4)], **options)

    def __call__(self):
        shown = self.never(jnp.zeros(1)), self.dropout(jnp.ones(1)), self.stack(0.0)[1].ravel()
        return 1 - jnp.concatenate(shown)


def test_every_gate_follows_in_proportion_and_dropout_does_not():
    model, want = Model(0.2), np.array([0, 0.25, 0.4, 0.2, 0.8, 0.2])
    assert with_rate(model, 0.8).stack.rates == (0.4, 0.8) and model.stack.rates == (0.1, 0.2)
    assert nnx.graphdef(with_rate(model, 0.8)) == nnx.graphdef(with_rate(model, 0.8))

    @nnx.jit
    def run(model, zero, rate):
        twice = with_rate(with_rate(model, rate / 2), rate)
        return with_rate(model, 0.8)(), nnx.jit(Model.__call__)(twice), with_rate(zero, rate)()

    assert_close(run(model, Model(0.0), 0.8), (want, want, np.array([0.8, 0.25, *[0.8] * 4])))


def test_rates_that_vmap_has_stacked():
    layers = nnx.vmap(Layer)(jnp.array([0.1, 0.2]))
    model = LayerStack(layers, rates=0, has_aux=True, **SHOWN)
    assert_close(with_rate(model, 0.8).blocks.inner.rate, np.array([0.4, 0.8]))
    shown = jax.jit(lambda model, rate: with_rate(model, rate)(0.0)[1])(model, 0.8)
    assert_close(1 - shown, np.array([[0, 0.4], [0, 0.8]]))


def test_the_view_shares_state_and_a_gate_at_zero_gets_no_conditional():
    rngs = nnx.Rngs(KEY)
    model = nnx.Sequential(*(LayerDrop(jnp.sin, rate=r, mode="batch", rngs=rngs) for r in (0, 0.5)))
    traced = jax.make_jaxpr(lambda rate: with_rate(nnx.clone(model), rate)(jnp.ones(2)))(0.3)
    assert str(traced).count("cond[") == 1
    with_rate(model, 1.0)(jnp.ones(2))
    assert model.layers[1].rngs.count[...] == 1


def test_mistakes():
    with pytest.raises(ValueError, match="Dropout with no gate module"):
        with_rate(Dropout(0.5), 0.1)
    with pytest.raises(ValueError, match="rate=2 is out of range"):
        with_rate(DropPath(0.5, mode="row"), 2)
