"""Models that others wrote. The large ones are only traced."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg._depth.model.graph import Program
from jaxreg.analysis import find_residuals
from tests.helpers import KEY, assert_close, normal

IMAGES = jax.ShapeDtypeStruct((10, 32, 32, 3), jnp.float32)


@pytest.fixture(autouse=True)
def _plain_programs(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    with jaxreg.using_cpu_path("off"):
        yield


def of_keras(build, x=IMAGES):
    keras = pytest.importorskip("keras")
    with keras.StatelessScope(initialize_variables=False):
        model = build(keras)
    groups = model.trainable_variables, model.non_trainable_variables

    def forward(x, state):
        y, new = model.stateless_call(*state, x, training=True)
        return y, [state[0], new]

    return forward, x, [[jax.ShapeDtypeStruct(v.shape, v.dtype) for v in own] for own in groups]


def application(name):
    options = {"weights": None, "input_shape": IMAGES.shape[1:]}
    return of_keras(lambda keras: getattr(keras.applications, name)(**options))


def haiku_resnet():
    hk = pytest.importorskip("haiku")
    network = hk.transform_with_state(lambda x: hk.nets.ResNet18(10, resnet_v2=True)(x, True))

    def forward(x, state):
        y, new = network.apply(*state, KEY, x)
        return y, (state[0], new)

    return forward, IMAGES, jax.eval_shape(network.init, KEY, IMAGES)


# The gates are the blocks that keep their shape, in the paper or in the model's source.
MODELS = {
    "Keras ConvNeXt-T": (functools.partial(application, "ConvNeXtTiny"), 3 + 3 + 9 + 3),
    "Keras MobileNetV2": (functools.partial(application, "MobileNetV2"), 1 + 2 + 3 + 2 + 2),
    "Haiku ResNet-18": (haiku_resnet, 2 + 1 + 1 + 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_gates_are_found_and_their_work_is_skipped(name):
    build, count = MODELS[name]
    forward, x, state = build()
    found = find_residuals(forward, x, state=state)
    assert len(found) == count

    def gated(x, state):
        options = {"mode": "subset", "schedule": "uniform", "deterministic": False}
        return jaxreg.gate_residuals(KEY, forward, x, state=state, rate=0.4, **options)

    programs = (Program(jax.make_jaxpr(fn)(x, state)) for fn in (forward, gated))
    before, after = (program.flops(program.graph.nodes) for program in programs)
    assert after / before == pytest.approx(1 - 0.4 * sum(entry.share for entry in found))


def test_the_stochastic_depth_of_efficientnet_is_recognised():
    forward, x, state = application("EfficientNetB0")
    assert ["random mask" in r.problem for r in find_residuals(forward, x, state=state)] == [
        True
    ] * 9


def test_equimos_vit_skips_rows_under_vmap():
    models, eqx = pytest.importorskip("equimo.vision.models"), pytest.importorskip("equinox")

    def build(rate):
        options = {"key": KEY, "num_classes": 3, "drop_path_rate": rate}
        shapes = eqx.filter_eval_shape(models.VisionTransformer, 4, 1, 8, 2, 2, [2], **options)
        is_array = lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct)  # noqa: E731
        model = jax.tree.map(lambda leaf: normal(*leaf.shape) if is_array(leaf) else leaf, shapes)
        one = lambda x, key: model(x, key=key, inference=False)  # noqa: E731
        return lambda x: jax.vmap(one)(x, jax.random.split(KEY, len(x)))

    x, forward = normal(4, 1, 4, 4), build(0.0)
    assert [bool(r.problem) for r in find_residuals(build(0.2), x)] == [False, False, True, True]
    options = {"mode": "subset", "deterministic": False, "scaling": "none", "rate": [0.5] * 4}
    gates = np.array([[True, False, True, False]] * 4)
    y, want = jax.jit(
        lambda x: (jaxreg.gate_residuals(None, forward, x, gates=gates, **options), forward(x))
    )(x)
    assert_close(y[::2], want[::2], 1e-4)
    assert not np.allclose(y[1::2], want[1::2], atol=1e-2)
