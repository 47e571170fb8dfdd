import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jaxreg.models import ResidualMLP, ResNet, Transformer
from jaxreg.nnx import with_rate
from tests.helpers import KEY, assert_close, needs_four_devices, normal

X = normal(4, 8, 8, 2)


def rngs():
    return nnx.Rngs(params=jax.random.key(0, impl="unsafe_rbg"), dropout=KEY)


def test_branches_start_at_zero_by_default():
    @jax.jit
    def run():
        mlp = ResidualMLP(128, 3, depth=1, width=4, rngs=rngs())
        vit = Transformer((8, 8, 2), 3, depth=1, width=3, rngs=rngs())
        layer = vit.stack.blocks
        return mlp.stack.blocks.down, layer.attention.out, layer.feed_forward.down

    assert not any(last.kernel[...].any() or last.bias[...].any() for last in run())


@pytest.mark.parametrize("norm", ["batch", "none"])
def test_a_resnet_starts_at_zero_except_where_that_would_kill_a_channel(norm):
    @jax.jit
    def run():
        model = ResNet(2, 3, depth=8, width=2, norm=norm, rngs=rngs())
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
        model = build()
        assert model.rates == (build(drop_downsampling=True).rates[0], 0, 0)
        model.rates = (0.0, *model.rates[1:])  # The first block's own conditional goes too.
        return model(X)

    assert "cond[" not in str(jax.make_jaxpr(run)())


def test_a_rate_at_the_call_acts_as_the_constructors():
    def build(rate):
        options = {"schedule": "efficientnet", "scaling": "original", "zero_init": False}
        return ResidualMLP(128, 3, depth=3, width=2, rate=rate, rngs=rngs(), **options)

    @jax.jit
    def run(rate):
        model, built = build(0.0), build(0.75)
        assert with_rate(model, 0.75).rates == built.rates
        view = with_rate(nnx.clone(model), rate)
        return model.with_active_depth(X, rate=rate), view(X), built.with_active_depth(X)

    called, viewed, built = run(0.75)
    assert_close((called, viewed), (built, built[0]), 1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda rate: ResNet(2, 3, depth=14, width=2, rate=rate, rngs=rngs()),
        lambda rate: Transformer((8, 8, 2), 3, depth=2, width=3, rate=rate, rngs=rngs()),
    ],
)
def test_with_rate_gives_the_constructors_rates(build):
    viewed, built = nnx.eval_shape(lambda: (with_rate(build(0.0), 0.75), build(0.75)))
    assert viewed.rates == built.rates and max(built.rates) == 0.75


def test_a_traced_rate_spares_downsampling_blocks_and_is_refused_at_fixed_depth():
    def run(rate, mode):
        options = {"mode": mode, "execution": "skip", "drop_downsampling": False}
        return ResNet(2, 3, depth=8, width=2, norm="none", rngs=rngs(), **options)(X, rate=rate)

    assert str(jax.make_jaxpr(run, static_argnums=1)(0.5, "row")).count("cond[") == 1
    with pytest.raises(TypeError, match="rate is traced"):
        jax.make_jaxpr(run, static_argnums=1)(0.5, "fixed-depth")


@needs_four_devices
def test_under_shard_map_dropout_follows_the_networks_axis():
    options = {"rate": 0.0, "dropout": 0.4, "norm": "none", "zero_init": False, "axis_name": "data"}

    def run(x):
        mlp = ResidualMLP(128, 3, depth=1, width=4, rngs=nnx.Rngs(0), **options)
        return mlp(x.reshape(1, -1)), ResNet(2, 3, depth=8, width=2, rngs=nnx.Rngs(0), **options)(x)

    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    run = jax.shard_map(run, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    copies = np.repeat(X[:1], 4, axis=0)
    jax.eval_shape(run, copies)
    assert len(np.unique(jax.jit(lambda x: run(x)[0])(copies), axis=0)) == 4
