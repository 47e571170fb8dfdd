"""What a converter sees on the path "off", and whether ONNX Runtime then agrees with Flax."""

import functools
import importlib.util

import jax
import numpy as np
import pytest

import jaxreg
from jaxreg._jax.tracing import equations
from tests import onnx_models
from tests.helpers import KEY, assert_close, finish, normal, start

STATS = jaxreg.init_batch_stats(4)
LAYERS = {
    "layer": jaxreg.layer_norm,
    "rms": jaxreg.rms_norm,
    "group": functools.partial(jaxreg.group_norm, num_groups=2),
    "batch": lambda x: jaxreg.batch_norm(x, STATS, use_running_average=False, renorm=(3, 5))[0],
    "dropout": lambda x: jaxreg.dropout(KEY, x, rate=0.2, deterministic=False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_path_off_traces_to_jax_alone(name):
    def has_our_own(path):
        with jaxreg.using_cpu_path(path):
            traced = jax.make_jaxpr(LAYERS[name])(normal(2, 3, 4))
        return any(eqn.primitive.name.startswith("jaxreg") for eqn in equations(traced.jaxpr))

    assert has_our_own("auto") and not has_our_own("off")


@pytest.mark.skipif(not importlib.util.find_spec("jax2onnx"), reason="needs jax2onnx")
def test_gated_models_give_flaxs_output_in_onnx_runtime(tmp_path):
    import onnxruntime

    finish(start(onnx_models.__file__, tmp_path))
    x = np.asarray(normal(3, 5, onnx_models.WIDTH))
    for name, build in onnx_models.MODELS.items():
        session = onnxruntime.InferenceSession(tmp_path / f"{name}.onnx")
        (y,) = session.run(None, {session.get_inputs()[0].name: x})
        assert_close(y, jax.jit(build()[1])(x))
