import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from benchmarks._networks import Workload
from jaxreg import staged
from jaxreg.models import ResidualMLP, ResNet, Transformer
from tests.helpers import assert_close, normal

BUILDERS = {
    "resnet": lambda **k: ResNet(2, 3, depth=14, width=2, **k),
    "mlp": lambda **k: ResidualMLP(70, 3, depth=6, width=4, **k),
    "transformer": lambda **k: Transformer((5, 7, 2), 3, depth=3, width=6, patch=2, **k),
}
X = normal(4, 5, 7, 2)


def rngs():
    return nnx.Rngs(jax.random.key(0, impl="unsafe_rbg"))


@pytest.mark.parametrize(("name", "depth"), [("resnet", 14), ("transformer", 2)])
def test_loss_and_gradient_match_the_network_in_plain_flax(name, depth, capsys):
    Workload(name, depth, 4).check(with_torch=False)
    assert "agree" in capsys.readouterr().out


def test_resnet_110_has_the_papers_size():
    model = nnx.eval_shape(lambda: ResNet(3, 10, depth=110, rngs=rngs()))
    assert len(model.rates) == 54
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == 1_727_962
    with pytest.raises(ValueError, match=r"6n\+2"):
        ResNet(3, 10, depth=21, rngs=rngs())


@pytest.mark.parametrize("name", BUILDERS)
def test_skip_equals_mask_with_batch_norm_and_dropout(name):
    options = {"norm": "batch", "zero_init": False, "dropout": 0.2, "rate": 0.9}
    model = nnx.jit(lambda: BUILDERS[name](rngs=nnx.Rngs(0), **options))()

    def run(model, execution):
        model.execution = execution
        return model.with_active_depth(X), nnx.state(model, nnx.Any(nnx.BatchStat, nnx.RngCount))

    skip, mask = (jax.jit(run, static_argnums=1)(model, way) for way in ("skip", "mask"))
    assert 0 < skip[0][1] < 6
    assert_close(skip, mask, 1e-3)


@pytest.mark.parametrize("name", BUILDERS)
def test_bfloat16_computes_in_bfloat16_with_float32_parameters(name):
    model = nnx.eval_shape(lambda: BUILDERS[name](dtype=jnp.bfloat16, mode="subset", rngs=rngs()))
    graphdef, state = nnx.split(model)
    jaxpr = jax.make_jaxpr(lambda state: nnx.merge(graphdef, state)(X))(state)
    scans = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan"]
    scans = [eqn for eqn in scans if eqn.outvars[0].aval.dtype != bool]  # These draw the gates.
    assert scans and all(eqn.outvars[0].aval.dtype == jnp.bfloat16 for eqn in scans)
    assert {leaf.dtype for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))} == {
        np.dtype("float32")
    }


def test_chosen_gates_and_inference():
    model = BUILDERS["mlp"](scaling="none", zero_init=False, norm="batch", rngs=rngs())
    model.eval()
    run = jax.jit(lambda gates: model.with_active_depth(X, gates=gates))
    assert_close(run(jnp.ones(6, bool)), (model(X), 6))
    assert_close(
        run(jnp.zeros(6, bool)), (model.head(model.norm(model.embed(X.reshape(4, -1)))), 0)
    )


@pytest.mark.parametrize("layers", [[2, 1], [1, 1], [6], [-1], 2, [False, True], [0.5]])
def test_layers_that_are_not_increasing_indices_are_refused(layers):
    with pytest.raises(ValueError, match="increasing indices from 0 to 5"):
        nnx.eval_shape(lambda: BUILDERS["mlp"](rngs=rngs())(X, layers=layers))


@pytest.mark.parametrize(
    ("name", "value"), [("heads", 0), ("patch", 2.0), ("norm", "group"), ("rate", staged(0.3))]
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name}="):
        nnx.eval_shape(lambda: Transformer((4, 4, 1), 2, rngs=rngs(), **{name: value}))
