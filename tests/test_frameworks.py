"""The recipes of docs/frameworks.md, against the formula on the rows that are kept."""

import ast
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from tests.helpers import KEY, ROOT, assert_close, normal

X, W = normal(4, 3), normal(3, 3)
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


# Each gates `batch_norm(spy(x) @ w)` and returns the output and the running mean, from zero.


def in_equinox(page, spy, w, x, training=True, **gating):
    eqx = page["eqx"]
    norm = eqx.nn.BatchNorm(3, "batch", 1e-5, momentum=0.9, mode="batch")
    layers = eqx.nn.Sequential([eqx.nn.Lambda(lambda x: spy(x) @ w), norm])
    block, state = eqx.nn.make_with_state(page["EquinoxGated"])(layers)
    y, state = eqx.nn.inference_mode(block, not training)(x, state, KEY, **gating)
    return y, state.get(block.layers[1].batch_state_index)[0]


def in_haiku(page, spy, w, x, training=True, **gating):
    hk = page["hk"]

    def branch(x):
        x = hk.Linear(3, with_bias=False, w_init=jnp.zeros)(spy(x))
        return hk.BatchNorm(False, False, 0.9)(x, training or hk.running_init())

    model = hk.transform_with_state(
        lambda x, **gating: page["haiku_gated"](branch, x, name="a", training=training, **gating)
    )
    # Unused, the initial forward pass would still call the spy.
    shapes = jax.eval_shape(functools.partial(model.init, **gating), KEY, x)
    state = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes[1])
    y, state = model.apply({"a/linear": {"w": w}}, state, KEY, x, **gating)
    return y, state["a/batch_norm/~/mean_ema"]["hidden"].ravel()


def in_keras(page, spy, w, x, training=True, **gating):
    nn = page["keras"].layers
    norm = nn.BatchNormalization(momentum=0.9, epsilon=1e-5, center=False, scale=False)
    dense = nn.Dense(3, use_bias=False, kernel_initializer="zeros")
    with jax.ensure_compile_time_eval():
        branch = page["keras"].Sequential([nn.Lambda(spy, lambda shape: shape), dense, norm])
        layer = page["KerasGated"](branch, **gating)
        layer.build(x.shape)
    variables = layer.non_trainable_variables
    y, state = layer.stateless_call([w], [v.value for v in variables], x, training=training)
    return y, next(s for s, v in zip(state, variables, strict=True) if v is norm.moving_mean)


def by_hand(kept):
    """The output, the running mean, and the gradients of `sum(y * X)` for `w` and `x`."""
    y, dx = np.array(X), np.array(X)
    if not kept.any():
        return y, np.zeros(3), (np.zeros((3, 3)), dx)
    x, w = np.asarray(X, np.float64)[kept], np.asarray(W)
    h, g = x @ w, x / 0.5
    gain = 1 / np.sqrt(h.var(0) + 1e-5)
    unit = (h - h.mean(0)) * gain
    dh = gain * (g - g.mean(0) - unit * (g * unit).mean(0))
    y[kept] += unit / 0.5
    dx[kept] += dh @ w.T
    return y, 0.1 * h.mean(0), (x.T @ dh, dx)


@pytest.mark.parametrize("recipe", [in_equinox, in_haiku, in_keras])
@pytest.mark.parametrize(
    ("mode", "gates"), [("batch", [1, 0]), ("row", [[1, 0, 1, 1], [0, 0, 0, 0]])]
)
def test_recipes_skip_and_keep_state_and_gradients(page, recipe, mode, gates):
    seen = []

    def spy(x):
        jax.debug.callback(lambda x: seen.extend(np.reshape(x, (-1, 3)).tolist()), x)
        return x

    @jax.jit
    def run(gate):
        gating = {"rate": 0.5, "mode": mode, "execution": "skip", "gate": gate}
        fn = functools.partial(recipe, page, spy, **gating)
        y, pullback, mean = jax.vjp(fn, W, X, has_aux=True)
        return y, mean, pullback(X)

    for gate in np.array(gates, bool):
        seen.clear()
        kept = np.broadcast_to(gate, 4)
        assert_close(run(gate), by_hand(kept), 1e-4)
        jax.effects_barrier()
        assert set(map(tuple, seen)) == set(map(tuple, np.asarray(X)[kept].tolist()))


@pytest.mark.parametrize("recipe", [in_equinox, in_haiku, in_keras])
def test_inference_runs_the_branch_on_its_running_statistics(page, recipe):
    run = functools.partial(recipe, page, lambda x: x, training=False, rate=1.0, mode="row")
    y, mean = jax.jit(run)(W, X)
    variance = {in_equinox: 1, in_haiku: 0, in_keras: 1}[recipe]
    assert_close([y, mean], [X + X @ W / np.sqrt(variance + 1e-5), np.zeros(3)], 1e-4)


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
