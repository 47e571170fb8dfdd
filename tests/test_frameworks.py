"""The recipes of docs/frameworks.md and the Flax forms, against the formula on the kept rows."""

import ast
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import jaxreg
import jaxreg.linen
import jaxreg.nnx
from tests.helpers import KEY, ROOT, assert_close, normal

X, W = normal(6, 3), normal(3, 3)
POINTER = "docs/frameworks.md"


@pytest.fixture(scope="module")
def page():
    """The page's definitions. tests/test_docs.py runs the rest."""
    text = (ROOT / POINTER).read_text()
    tree = ast.parse("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)))
    tree.body = [n for n in tree.body if isinstance(n, ast.Import | ast.ClassDef | ast.FunctionDef)]
    names = {"__name__": __name__}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        exec(compile(tree, POINTER, "exec"), names)
    return names


# Each gates `x + batch_norm(spy(x) @ w)` and returns the output, the running mean and a count.


def in_equinox(page, spy, w, x, **gating):
    eqx = page["eqx"]
    norm = eqx.nn.BatchNorm(3, "batch", 1e-5, momentum=0.9, mode="batch")
    whole = jax.custom_batching.custom_vmap(lambda h: h)  # vmap would unroll the spy's callback.
    whole.def_vmap(lambda size, is_mapped, h: (spy(h), True))
    dense = eqx.nn.Lambda(lambda x: (h := x @ w) + 0 * whole(lax.stop_gradient(h)))
    layers = eqx.nn.Sequential([dense, norm])
    block, state = eqx.nn.make_with_state(page["Block"])(layers)
    y, state = page["equinox_gated"](block, state, KEY, x, **gating)
    count = state.get(block.branch[1].batch_counter)
    return y, state.get(block.branch[1].batch_state_index)[0], count


def in_haiku(page, spy, w, x, **gating):
    hk = page["hk"]
    model = hk.transform_with_state(lambda x: x + hk.BatchNorm(False, False, 0.9)(spy(x @ w), True))
    shapes = jax.eval_shape(model.init, KEY, x)
    state = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes[1])
    y, state = page["haiku_gated"](model, {}, state, KEY, x, **gating)
    mean = state["batch_norm/~/mean_ema"]
    return y, mean["hidden"].ravel(), mean["counter"]


def in_keras(page, spy, w, x, **gating):
    keras = page["keras"]
    norm = keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5, center=False, scale=False)
    dense = keras.layers.Dense(3, use_bias=False, kernel_initializer="zeros")
    with jax.ensure_compile_time_eval():
        inputs = keras.Input((3,))
        branch = norm(keras.layers.Lambda(spy, lambda shape: shape)(dense(inputs)))
        model = page["Gated"](keras.Model(inputs, inputs + branch), **gating)
    variables = model.non_trainable_variables
    y, state = model.stateless_call([w], [v.value for v in variables], x, training=True)
    mean = next(s for s, v in zip(state, variables, strict=True) if v is norm.moving_mean)
    return y, mean, mean.any()


def in_nnx(page, spy, w, x, **gating):
    norm = nnx.BatchNorm(3, momentum=0.9, rngs=nnx.Rngs(0))

    def forward(norm, x):
        h = spy(x @ w)
        norm.ran = nnx.Intermediate(jnp.sign(abs(h).sum()))
        return x + norm(h)

    y = jaxreg.nnx.gate_residuals(KEY, forward, norm, x, deterministic=False, **gating)
    return y, norm.mean[...], norm.ran[...]


def in_linen(page, spy, w, x, **gating):
    def forward(norm, x):
        h = spy(x @ w)
        norm.sow("losses", "ran", jnp.sign(abs(h).sum()))
        return x + norm(h)

    def method(norm, x):
        return jaxreg.linen.gate_residuals(KEY, forward, norm, x, deterministic=False, **gating)

    norm = linen.BatchNorm(False, momentum=0.9)
    y, new = norm.apply(norm.init(KEY, X), x, method=method, mutable=["batch_stats", "losses"])
    return y, new["batch_stats"]["mean"], new["losses"]["ran"][0]


def by_hand(kept):
    """The output, the running mean, a count, and gradients of `sum(y * X)` for `w` and `x`."""
    y, dx = np.array(X), np.array(X)
    if not kept.any():
        return y, np.zeros(3), 0, (np.zeros((3, 3)), dx)
    x, w = np.asarray(X, np.float64)[kept], np.asarray(W)
    h, g = x @ w, x / 0.5
    gain = 1 / np.sqrt(h.var(0) + 1e-5)
    unit = (h - h.mean(0)) * gain
    dh = gain * (g - g.mean(0) - unit * (g * unit).mean(0))
    y[kept] += unit / 0.5
    dx[kept] += dh @ w.T
    return y, 0.1 * h.mean(0), 1, (x.T @ dh, dx)


@pytest.mark.parametrize("recipe", [in_equinox, in_haiku, in_keras, in_nnx, in_linen])
@pytest.mark.parametrize(
    ("mode", "gates"), [("batch", [1, 0]), ("subset", [[1, 0, 1, 1, 0, 0], [0] * 6])]
)
def test_recipes_skip_and_keep_state_and_gradients(page, recipe, mode, gates):
    seen = []

    def spy(h):
        jax.debug.callback(lambda h: seen.extend(np.reshape(h, (-1, 3)).tolist()), h)
        return h

    @jax.jit
    def run(gate):
        def fn(w, x):
            y, *state = recipe(page, spy, w, x, rate=[0.5], mode=mode, gates=gate[None])
            return y, state

        y, pullback, state = jax.vjp(fn, W, X, has_aux=True)
        return y, *state, pullback(X)

    for gate in np.array(gates, bool):
        seen.clear()
        kept = np.broadcast_to(gate, 6)
        assert_close(run(gate), by_hand(kept), 1e-4)
        jax.effects_barrier()
        assert len(set(map(tuple, seen))) == kept.sum()


def test_keras_counts_each_loss_once_and_writes_the_models_own_checkpoints(page, tmp_path):
    keras, path = page["keras"], tmp_path / "own.weights.h5"

    def build():
        inputs = keras.Input((3,))
        hidden = inputs + keras.layers.Dense(3, kernel_regularizer="l2")(inputs)
        return keras.Model(inputs, keras.layers.Dense(3, activity_regularizer="l2")(hidden))

    model, fresh = build(), build()
    gated = page["Gated"](model, rate=0.0, mode="subset")
    model.compile(loss="mse")
    before = model.evaluate(X, X, verbose=0)
    gated.compile("sgd", "mse")
    saving = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    assert_close(gated.fit(X, X, verbose=0, callbacks=[saving]).history["loss"][0], before)
    fresh.load_weights(path)
    assert_close(fresh.get_weights(), model.get_weights())


@pytest.mark.parametrize("mode", ["batch", "subset"])
def test_keras_leaves_padding_out_of_the_loss(page, mode):
    keras = page["keras"]
    tokens, targets = np.int32([[1, 0], [1, 0]]), np.array([[[1.0], [10.0]]] * 2)
    inputs = keras.Input((2,), dtype="int32")
    hidden = keras.layers.Embedding(2, 1, "zeros", mask_zero=True)(inputs)
    y = keras.layers.Add()([hidden, keras.layers.Dense(1)(hidden)])
    # With several outputs, each has its own mask or none.
    unmasked = keras.layers.Embedding(2, 1, "zeros")(inputs)
    for outputs, want in (y, 1), ({"a": unmasked, "b": y}, 50.5 + 1):
        gated = page["Gated"](keras.Model(inputs, outputs), rate=0.0, mode=mode)
        gated.compile(keras.optimizers.SGD(0.0), keras.tree.map_structure(lambda _: "mse", outputs))
        data = tokens, keras.tree.map_structure(lambda _: targets, outputs)
        assert_close(gated.fit(*data, verbose=0).history["loss"][0], want)
        assert_close(gated.evaluate(*data, verbose=0, return_dict=True)["loss"], want)


def test_a_module_that_the_model_closes_over_cannot_change():
    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"gate_residuals.* of jaxreg\.nnx"):
        jaxreg.gate_residuals(KEY, norm, X, rate=0.2, mode="batch", deterministic=False)


def gated(branch, x, **gating):
    return jaxreg.residual(KEY, branch, x, rate=0.5, deterministic=False, **gating)


def test_haikus_missing_parameter_points_to_the_page(page):
    hk, rows = page["hk"], {"mode": "row", "execution": "skip"}
    model = hk.transform(lambda x: gated(lambda x: hk.Linear(3, with_bias=False)(x), x, **rows))
    with pytest.raises(ValueError, match=f"(?s)Unable to retrieve parameter.*{POINTER}"):
        jax.eval_shape(model.apply, {"linear": {"w": W}}, KEY, X)


def test_a_leaked_tracer_points_to_the_page(page):
    hk, dropout = page["hk"], page["keras"].layers.Dropout(0.5)
    in_haiku = hk.transform(lambda x: gated(lambda x: hk.Linear(3)(x), x, mode="batch")).init

    def in_keras(key, x):
        return dropout(gated(lambda x: dropout(x, training=True), x, mode="batch"), training=True)

    for fn in (in_haiku, in_keras):
        with pytest.raises(jax.errors.UnexpectedTracerError, match=POINTER):
            jax.jit(fn)(KEY, X)
