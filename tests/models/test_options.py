import jax
import numpy as np
import pytest
from flax import nnx

from jaxreg.models import ResidualMLP, ResNet, Transformer
from tests.helpers import KEY, assert_close, normal

X = normal(4, 8, 8, 2)


def rngs():
    return nnx.Rngs(params=jax.random.key(0, impl="unsafe_rbg"), dropout=KEY)


def test_branches_start_at_zero():
    @jax.jit
    def run():
        mlp = ResidualMLP(128, 3, depth=2, width=4, zero_init=True, rngs=rngs())
        vit = Transformer((8, 8, 2), 3, depth=1, width=3, zero_init=True, rngs=rngs())
        return [[m(X, gates=np.full(2, on)) for m in (mlp, vit)] for on in (True, False)]

    assert_close(*run())


@pytest.mark.parametrize("norm", ["batch", "none"])
def test_a_resnet_starts_at_zero_except_where_that_would_kill_a_channel(norm):
    @jax.jit
    def run():
        model = ResNet(2, 3, depth=8, width=2, norm=norm, zero_init=True, rngs=rngs())
        first, down, _ = model.stacks
        return first(abs(X), gates=[True]), down.branch(X)

    same, down = run()
    assert_close(same, abs(X))
    # The shortcut pads the last two channels with zeros, and ReLU has no gradient at 0.
    assert not down[..., :2].any() and (down[..., 2:] > 0).any((0, 1, 2)).all()


@pytest.mark.parametrize("mode", ["batch", "row", "fixed-depth"])
def test_downsampling_blocks_that_are_never_dropped_have_no_conditional(mode):
    def build(**options):
        return ResNet(2, 3, depth=8, width=2, mode=mode, execution="skip", rngs=rngs(), **options)

    def run():
        model = build(drop_downsampling=False)
        assert model.rates == (build().rates[0], 0, 0)
        model.rates = (0.0, *model.rates[1:])  # The first block's own conditional goes too.
        return model(X)

    assert "cond[" not in str(jax.make_jaxpr(run)())
