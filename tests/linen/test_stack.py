import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg.linen import BatchNorm, Dropout, LayerStack
from tests.helpers import KEY, assert_close, keys, normal

X = normal(6, 4)
FAST_KEY = jax.random.key(0, impl="unsafe_rbg")


class Layer(nn.Module):
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x, scale, deterministic):
        init = nn.with_partitioning(nn.initializers.normal(1.0), (None, "model"))
        y = BatchNorm(deterministic)(nn.Dense(4, kernel_init=init)(x))
        y = Dropout(self.dropout)(y, deterministic)
        self.sow("intermediates", "branch", y)
        return x + scale * y


def one(variables, index):
    return jax.tree.map(lambda leaf: leaf[index], nn.unbox(variables))


@pytest.mark.parametrize("mode", ["fixed-depth", "batch"])
def test_batch_norm_dropout_and_sow_match_the_layer_alone(mode):
    stack = LayerStack(Layer(), 3, rates=0.6, mode=mode)
    variables = jax.jit(lambda: stack.init(FAST_KEY, X, deterministic=False))()
    own = {name: one(tree["layer"], 1) for name, tree in variables.items()}
    assert np.ptp(variables["params"]["layer"]["Dense_0"]["kernel"].value, axis=0).all()

    @jax.jit
    def run(gates):
        got = stack.apply(variables, X, deterministic=False, gates=gates, mutable=True)
        return got, Layer().apply(own, X, 2.5, False, mutable=True)

    (y, after), (want, own_after) = run(jnp.array([False, True, False]))
    after = {name: tree["layer"] for name, tree in after.items()}
    assert_close((y, one(after, 1)), (want, own_after))
    assert_close(one(after["batch_stats"], 0), one(variables["batch_stats"]["layer"], 0))
    assert not after["intermediates"]["branch"][0][2].any()


def test_it_loads_the_variables_of_nn_scan_and_splits_dropout():
    class Step(Layer):
        def __call__(self, x):
            return super().__call__(x, 1.0, True), None

    class Model(nn.Module):
        by_hand: bool

        @nn.compact
        def __call__(self, x, deterministic=True):
            if not self.by_hand:
                layer = Layer(0.5, name="layers")
                stack = LayerStack(layer, rates=np.zeros(2), mode="fixed-depth", partition_name="n")
                return stack(x, deterministic=deterministic)
            axes = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {True: True}}
            scanned = nn.scan(Step, length=2, metadata_params={nn.PARTITION_NAME: "n"}, **axes)
            return scanned(name="layers")(x)[0]

    want, variables = jax.jit(Model(True).init_with_output)(FAST_KEY, X)
    ours = jax.eval_shape(Model(False).init, KEY, X)
    assert jax.tree.structure(ours) == jax.tree.structure(variables)
    assert_close(jax.jit(Model(False).apply)(variables, X), want)
    train = jax.jit(
        lambda key: Model(False).apply(variables, X, False, rngs={"dropout": key}, mutable=True)
    )
    masks = [train(key)[1]["intermediates"]["layers"]["branch"][0] == 0 for key in keys(2)]
    assert len(np.unique(np.reshape(masks, (4, -1)), axis=0)) == 4


def test_a_pruned_stack_decodes_with_a_cache():
    class Decoder(nn.Module):
        decode: bool

        @nn.compact
        def __call__(self, x, scale, mask=None):
            return x + scale * nn.MultiHeadAttention(2, decode=self.decode)(x, mask=mask)

    stack, x = LayerStack(Decoder(True), 3, rates=0.2, mode="fixed-depth"), normal(1, 3, 4)
    variables = jax.jit(lambda: stack.init(FAST_KEY, x, deterministic=True))()

    def step(cache, token):
        options = {"deterministic": True, "layers": [0, 2], "mutable": "cache"}
        return stack.apply(variables | cache, token, **options)[::-1]

    cache, got = jax.lax.scan(step, {"cache": variables["cache"]}, x[0, :, None, None])
    for index in (0, 2):
        own = {"params": one(variables["params"]["layer"], index)}
        x = jax.jit(Decoder(False).apply)(own, x, 1.0, np.tri(3, dtype=bool))
    assert_close(got.reshape(x.shape), x)
    assert cache["cache"]["layer"]["MultiHeadAttention_0"]["cache_index"].tolist() == [3, 0, 3]


def test_bad_fields():
    with pytest.raises(TypeError, match="not a Linen module"):
        LayerStack(Layer, 2, rates=0.1, mode="batch")
    with pytest.raises(ValueError, match="Pass length="):
        LayerStack(Layer(), rates=0.1, mode="batch").init(KEY, X, deterministic=True)


@pytest.mark.parametrize("mode", ["batch", "subset"])
def test_a_pattern_gives_each_block_its_own_gate_variables_and_keys(mode):
    class Part(nn.Module):
        @nn.compact
        def __call__(self, x, scale):
            return x + scale * self.param("shift", nn.initializers.normal(1.0), ())

    class Pair(nn.Module):
        def setup(self):
            self.one, self.other = Part(), Part()

        def first(self, x, scale):
            return self.one(x, scale), jax.random.uniform(self.make_rng("noise"))

        def second(self, x, scale):
            return self.other(x, scale), jax.random.uniform(self.make_rng("noise"))

    rates, x, rngs = (
        np.array([0, 0, 0.3, 0.6]),
        np.zeros(10, np.float32),
        {"dropout": KEY, "noise": KEY},
    )
    options = {
        "mode": mode,
        "pattern": ("first", "second"),
        "has_aux": True,
        "deterministic": False,
    }
    stack = LayerStack(Pair(), 2, rates=rates, **options)
    variables = jax.jit(stack.init)(rngs | {"params": KEY}, x)
    y, noise, gates = jax.jit(lambda: stack.apply(variables, x, return_gates=True, rngs=rngs))()
    shifts = np.stack([variables["params"]["layer"][name]["shift"] for name in ("one", "other")], 1)
    assert_close(y, x + (shifts.ravel() / (1 - rates)) @ gates)
    assert noise[0][0] != noise[1][0] and len(np.unique(shifts)) == 4


class Holder(nn.Module):
    dense: nn.Module

    def __call__(self, x, scale):
        return x + scale * self.dense(x)


@pytest.mark.parametrize("used_first", [False, True])
def test_a_module_from_outside_the_layer_is_never_copied_in_silence(used_first):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, **where):
            dense = nn.Dense(4, **where)
            x = dense(x) if used_first and not where else x
            return LayerStack(Holder(dense), 3, rates=0.2, mode="batch")(x, deterministic=True)

    x = np.ones((2, 4), np.float32)
    with pytest.raises(ValueError, match=r"holds Dense_0.*parent=None.*share its weights"):
        jax.eval_shape(Model().init, KEY, x)
    shapes = jax.eval_shape(lambda: Model().init(KEY, x, parent=None))
    assert shapes["params"]["Holder_0"]["dense"]["kernel"].shape == (3, 4, 4)


def test_a_module_as_an_argument_is_told_how_to_share_weights():
    class Layer(nn.Module):
        def __call__(self, x, scale, shared):
            return x + scale * (shared(x) if callable(shared) else x @ shared)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, way):
            stack = LayerStack(Layer(parent=None), 3, rates=0.2, mode="batch", deterministic=True)
            dense, kernel = nn.Dense(4), self.param("kernel", nn.initializers.ones, (4, 4))
            ways = {"module": dense, "function": lambda x: dense(x), "weights": kernel}
            return stack(x, shared=ways[way])

    x = np.ones((2, 4), np.float32)
    for way in ("module", "function"):
        with pytest.raises(ValueError, match=r"outside the stack.*self\.param") as caught:
            Model().init(KEY, x, way)
        assert "Residual" not in str(caught.value)
    y, variables = Model().init_with_output(KEY, x, "weights")
    assert (y == 5**3).all() and list(variables["params"]) == ["kernel"]
