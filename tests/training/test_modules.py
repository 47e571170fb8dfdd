"""An objective sees what its own call sows, however the model has been used before."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxreg.linen
import jaxreg.nnx
from jaxreg.training import from_linen, from_nnx, init_state, make_train_step
from tests.helpers import KEY

pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow:DeprecationWarning")
X, SGD = jnp.ones((4, 2)), optax.sgd(0.1)
SUMMED = {"reduce_fn": jnp.add, "init_fn": lambda: 0.0}


def total(tree):
    return sum((jnp.sum(leaf) for leaf in jax.tree.leaves(tree)), jnp.zeros(()))


def four_steps(loss_fn, params, model_state, accumulate=1):
    state = init_state(KEY, params, SGD, model_state)
    step, losses = make_train_step(loss_fn, SGD, accumulate=accumulate), []
    for _ in range(4):
        state, metrics = step(state, X)
        losses.append(float(metrics["loss"]))
    assert step._cache_size() == 1
    return losses, state.model_state


class Sower(nn.Module):
    summed: bool = False
    collection: str = "losses"

    @nn.compact
    def __call__(self, x, _=None):
        self.sow(self.collection, "lb", 1.0, **(SUMMED if self.summed else {}))
        return x * self.param("w", nn.initializers.ones, ()), None


def linen_objective(model, x):
    model(x)
    return total([model.variables.get(name) for name in ("losses", "intermediates")])


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("only_params", [False, True])
@pytest.mark.parametrize("model", [Sower(), Sower(True), Sower(False, "intermediates")])
def test_linen(model, only_params, accumulate):
    variables = model.init(KEY, X)
    variables = {"params": variables["params"]} if only_params else variables
    assert four_steps(*from_linen(model, variables, linen_objective), accumulate)[0] == [1] * 4


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize(
    "lifted",
    [
        nn.jit(Sower),
        nn.remat(Sower),
        nn.scan(
            Sower, variable_axes={"params": 0, "losses": 0}, split_rngs={"params": True}, length=1
        ),
    ],
)
def test_linen_under_transforms(lifted, summed):
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            return lifted(summed)(lifted(summed)(x, None)[0], None)

    for _ in range(2):  # The second finds the traces of the first in Flax's caches.
        assert four_steps(*from_linen(Twice(), Twice().init(KEY, X), linen_objective))[0] == [2] * 4


def test_flax_is_never_patched_and_a_models_own_error_comes_up_at_once():
    sows, calls = (nn.Module.sow, nnx.Module.sow), []

    def objective(model, x):
        calls.append((nn.Module.sow, nnx.Module.sow))
        raise ZeroDivisionError

    sower = NnxSower()
    sower(X)
    for pure in from_linen(Sower(), Sower().init(KEY, X), objective), from_nnx(sower, objective):
        with pytest.raises(ZeroDivisionError):
            four_steps(*pure)
    assert calls == [sows, sows]


def test_linen_tells_sown_values_from_variables_in_setup_and_from_put_variable():
    class Inner(nn.Module):
        def setup(self):
            self.count = self.variable("losses", "count", lambda: {"n": 0.0})

        def __call__(self, x):
            self.count.value = {"n": self.count.value["n"] + 1}
            self.put_variable("losses", "put", self.get_variable("losses", "put", 0.0) + 10)
            self.sow("losses", "lb", {"a": 100.0}, lambda a, b: {"a": a["a"] + b["a"]}, zero)
            return x

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            inner = Inner()
            return inner(inner(x)) * self.param("w", nn.initializers.ones, ())

    def zero():
        return {"a": 0.0}

    losses, _ = four_steps(*from_linen(Outer(), Outer().init(KEY, X), linen_objective))
    assert losses == [244, 266, 288, 310]


def test_linen_state_goes_on_beside_sown_values():
    class Mixed(nn.Module):
        @nn.compact
        def __call__(self, x):
            pair = self.variable("losses", "pair", lambda: (0.0, 0.0))
            pair.value = (pair.value[0] + 1, pair.value[1])
            self.sow("losses", "rows", jnp.ones(len(x)))
            self.sow("seen", "latest", pair.value[0])
            self.sow("seen", "tally", 1.0, **SUMMED)
            return self.perturb("x", x) * self.param("w", nn.initializers.ones, ())

    variables = Mixed().init(KEY, X[:1], mutable=nn.DenyList("perturbations"))
    losses, state = four_steps(*from_linen(Mixed(), variables, linen_objective))
    assert losses == [4 + 2, 4 + 3, 4 + 4, 4 + 5]
    assert state["seen"] == {"latest": (5,), "tally": 5}


def test_linen_statistics_that_are_left_out_are_still_an_error():
    model = nn.BatchNorm(False)
    with pytest.raises(ValueError, match="lacks batch_stats/mean"):
        four_steps(*from_linen(model, {"params": model.init(KEY, X)["params"]}, linen_objective))


def test_linen_intermediates_that_cannot_be_collected_can_be_left_out():
    class Branch(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("intermediates", "activations", x)
            return 0 * nn.Dense(2)(x)

    model = jaxreg.linen.Residual(Branch(), rate=0.3, mode="subset", deterministic=False)
    arguments = model, model.init(KEY, X), lambda model, x: model(x).sum()
    assert four_steps(*from_linen(*arguments, intermediates=False))[0] == [8] * 4
    with pytest.raises(ValueError, match="intermediates=False"):
        four_steps(*from_linen(*arguments))


class Loss(nnx.Variable):
    pass


class NnxSower(nnx.Module):
    def __init__(self, **options):
        self.w, self.options = nnx.Param(jnp.ones(())), tuple(options.items())
        self.pair = nnx.Variable((jnp.zeros(()), jnp.zeros(()))) if "pair" in options else None

    def __call__(self, x):
        self.sow(Loss, "lb", 1.0, **{k: v for k, v in self.options if k != "pair"})
        if self.pair is not None:
            self.pair.set_value((self.pair.get_value()[0] + 1, self.pair.get_value()[1]))
        return x * self.w[...]


def nnx_objective(model, x):
    model(x)
    return total(nnx.state(model, Loss))


@pytest.mark.parametrize(("calls", "accumulate"), [(0, 2), (1, 1), (2, 2)])
@pytest.mark.parametrize("options", [{}, SUMMED])
def test_nnx(options, calls, accumulate):
    model = nnx.Sequential(NnxSower(**options), NnxSower(**options))
    for _ in range(calls):
        model(X)
    assert four_steps(*from_nnx(model, nnx_objective), accumulate)[0] == [2] * 4


@pytest.mark.parametrize("options", [{}, SUMMED])
def test_nnx_under_transforms(options):
    call = nnx.jit(lambda model, x: model(x))
    gated = jaxreg.nnx.Residual(NnxSower(**options), rate=1e-9, mode="batch", rngs=nnx.Rngs(0))

    def objective(model, x):
        call(model, x)
        return total(nnx.state(model, Loss))

    call(gated, X)
    for _ in range(2):
        assert four_steps(*from_nnx(gated, objective))[0] == [1] * 4


def test_nnx_state_goes_on_beside_sown_values():
    model = NnxSower(pair=True)
    model(X)
    losses, state = four_steps(*from_nnx(model, nnx_objective))
    nnx.update(model, state)
    assert losses == [1] * 4 and model.pair.get_value() == (5, 0)


@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_counter_in_a_tuple_counts(is_jitted):
    class Counter(nnx.Module):
        def __init__(self):
            self.w, self.count = nnx.Param(jnp.ones(())), Loss((jnp.zeros(()),))

        def __call__(self):
            (count,) = self.count.get_value() if hasattr(self, "count") else (-1.0,)
            self.count = Loss((count + 1,))
            return count + 1

    call = (nnx.jit if is_jitted else lambda fn: fn)(lambda model: model())
    assert four_steps(*from_nnx(Counter(), lambda model, _: call(model)))[0] == [1, 2, 3, 4]


@pytest.mark.parametrize("has_tally", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_linen_code_can_unpack_the_one_value_that_a_layer_sows(inside, has_tally):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("losses", "lb", 2.0)
            self.sow("seen", "tally", 1.0, **SUMMED)
            if inside:
                (_,) = self.get_variable("losses", "lb")
            return x * self.param("w", nn.initializers.ones, ())

    def objective(model, x):
        model(x)
        seen.append(len(model.variables["losses"]["lb"]))
        (loss,) = model.variables["losses"]["lb"]
        return loss

    seen, variables = [], Model().init(KEY, X)
    if not has_tally:
        del variables["seen"]
    assert four_steps(*from_linen(Model(), variables, objective))[0] == [2] * 4
    assert set(seen) == {1}


def test_an_nnx_objective_can_unpack_the_one_value_that_a_layer_sows():
    class Fresh(NnxSower):
        """No earlier test has surveyed this class."""

    def objective(model, x):
        model(x)
        (first,), (second,) = (layer.lb.get_value() for layer in model.layers)
        return first + second

    model = nnx.Sequential(Fresh(), Fresh())
    model(X)
    assert four_steps(*from_nnx(model, objective))[0] == [2] * 4
