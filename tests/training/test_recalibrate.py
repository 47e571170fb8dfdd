import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxreg.linen
from jaxreg.nnx import BatchNorm, Dropout, LayerStack, Residual
from jaxreg.training import recalibrate
from tests.helpers import KEY, assert_close, normal

BATCHES = np.asarray(normal(4, 6, 3)) * 2 + 1
MEASURED = BATCHES.mean((0, 1)), BATCHES.var(1).mean(0)


def stats(norm):
    return norm.mean[...], norm.var[...]


def test_it_matches_update_bn(pytorch):
    def middle(x):
        return jax.nn.relu(x @ pytorch["kernel"] + pytorch["bias"])

    first, second = (BatchNorm.like_pytorch(3, rngs=nnx.Rngs(0)) for _ in range(2))
    first.var[...] *= np.nan
    model = nnx.Sequential(first, middle, Dropout(0.5, rngs=nnx.Rngs(0)), second)
    recalibrate(model, [(x, None) for x in pytorch["batches"]])
    assert_close(np.array([stats(first), stats(second)]), pytorch["stats"])
    assert first.momentum == 0.9 and type(first) is BatchNorm and not model.layers[2].deterministic

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = middle(jaxreg.linen.BatchNorm.like_pytorch(use_running_average=not train)(x))
            x = linen.Dropout(0.5, deterministic=not train)(x)
            return jaxreg.linen.BatchNorm.like_pytorch()(x, not train)

    variables = jax.jit(lambda: Model().init(KEY, BATCHES[0], False))()
    new = recalibrate(Model(), pytorch["batches"], lambda m, x: m(x, False), variables=variables)
    assert jax.tree.structure(new) == jax.tree.structure(variables)
    assert_close(np.reshape(jax.tree.leaves(new["batch_stats"]), (2, 2, 3)), pytorch["stats"])


def test_gates_are_off_and_pruned_or_frozen_norms_keep_their_statistics():
    class Layer(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
            self.frozen = BatchNorm(3, frozen=True, rngs=nnx.Rngs(0))

        def __call__(self, x, scale):
            return x + 0 * self.frozen(self.norm(x, use_running_average=True)) + scale

    model = LayerStack([Layer() for _ in range(3)], rates=0.9, mode="batch")
    recalibrate(model, BATCHES, lambda model, x: model(x, layers=[0, 2]))
    mean, var = MEASURED
    want = np.array([mean, np.zeros(3), mean + 1]), np.array([var, np.ones(3), var])
    assert_close(stats(model.blocks.norm), want)
    assert_close(stats(model.blocks.frozen), (np.zeros((3, 3)), np.ones((3, 3))))


def test_a_linen_stack():
    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, scale):
            return x + 0 * linen.BatchNorm(True)(x) + scale

    model = jaxreg.linen.LayerStack(Layer(), 2, rates=0.9, mode="batch", deterministic=True)
    new = recalibrate(model, BATCHES, variables=jax.jit(model.init)(KEY, BATCHES[0]))
    mean, var = MEASURED
    want = [np.array([mean, mean + 1]), np.array([var, var])]
    assert_close(jax.tree.leaves(new["batch_stats"]), want)


def test_with_a_key_a_norm_averages_the_batches_that_its_gate_keeps():
    model = Residual(BatchNorm(3, rngs=nnx.Rngs(0)), rate=0.5, mode="batch", rngs=nnx.Rngs(0))
    model.eval()
    # The mean of the batches 2**i that were kept shows which they were.
    recalibrate(model, [jnp.full((2, 3), 2.0**i) for i in range(10)], key=KEY)
    totals = {count: count * float(model.branch.mean[0]) for count in range(2, 10)}
    assert any(abs(t - round(t)) < 1e-3 and round(t).bit_count() == n for n, t in totals.items())


@pytest.mark.parametrize("kind", [BatchNorm, nnx.BatchNorm, jaxreg.linen.BatchNorm])
def test_a_batch_that_is_empty_or_fully_masked_has_no_weight(kind):
    x, valid = np.array([[8.0], [12.0]]), np.ones((2, 1), bool)
    batches = [(x, ~valid), (x, valid), (x[:0], valid[:0]), (x, ~valid)]

    def forward(model, batch):
        return model(batch[0], True, mask=batch[1])

    if kind is jaxreg.linen.BatchNorm:
        new = recalibrate(kind(), batches, forward, variables=kind().init(KEY, x, True))
        got = tuple(new["batch_stats"].values())
    else:
        recalibrate(model := kind(1, rngs=nnx.Rngs(0)), batches, forward)
        got = stats(model)
    assert_close(got, (np.r_[10], np.r_[4]))


def test_complex_input():
    norm = BatchNorm(3, rngs=nnx.Rngs(0))
    norm.mean = nnx.BatchStat(jnp.zeros(3, jnp.complex64))
    recalibrate(norm, BATCHES * (1 + 1j))
    assert_close(stats(norm), (MEASURED[0] * (1 + 1j), 2 * MEASURED[1]))


def test_mistakes():
    with pytest.raises(ValueError, match="batches is empty"):
        recalibrate(BatchNorm(3, rngs=nnx.Rngs(0)), iter([]))
    with pytest.raises(ValueError, match="no BatchNorm"):
        recalibrate(Dropout(0.5), BATCHES)
    with pytest.raises(TypeError, match="Linen model with variables="):
        recalibrate(linen.BatchNorm(), BATCHES)
