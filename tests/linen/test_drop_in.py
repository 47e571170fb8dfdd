import inspect

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg.linen as ours
import jaxreg.nnx
from tests.drop_in_cases import CLASSES, assert_extends, assert_same_norm, norm_cases
from tests.helpers import KEY, assert_close, normal


def test_both_apis_have_the_same_names():
    assert [*ours.__all__, "with_rate"] == jaxreg.nnx.__all__


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("method", ["__init__", "__call__"])
def test_signatures(name, method):
    assert issubclass(getattr(ours, name), getattr(nn, name))
    assert_extends(
        *(inspect.signature(getattr(getattr(library, name), method)) for library in (ours, nn))
    )


def compare(name, options):
    def call(library, x, mask):
        module = getattr(library, name)(**options)
        variables = module.init(KEY, x, mask=mask)
        return variables, module.apply(variables, x, mask=mask, mutable=True)

    assert_same_norm(call, ours, nn, options)


@norm_cases
def test_norms_match_flax(name, options):
    compare(name, options)


def test_statistics_stored_in_sixteen_bits():
    compare(
        "BatchNorm",
        {
            "use_running_average": False,
            "force_float32_reductions": False,
            "param_dtype": jnp.bfloat16,
        },
    )


def test_axis_index_groups():
    if jax.device_count() != 4:
        pytest.skip("needs four devices")

    def run(library):
        module = library.BatchNorm(False, axis_name="i", axis_index_groups=[[0, 1], [2, 3]])
        variables = module.init(KEY, normal(3, 2))
        return jax.pmap(lambda x: module.apply(variables, x, mutable=True), "i")(normal(4, 3, 2))

    assert_close(run(ours), run(nn), 1e-4)


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("options", [{}, {"broadcast_dims": (0,)}, {"rng_collection": "noise"}])
def test_dropout_matches_flax(rate, options):
    def run(library, x):
        def body(_, x):
            layer = library.Dropout(rate, **options)
            return layer(x, False), layer(x, False), layer(x, False, KEY), layer(x, True)

        module = type("Model", (nn.Module,), {"__call__": nn.compact(body)})()
        return module.apply({}, x, rngs={"dropout": KEY, "noise": jax.random.key(1)})

    # x is an argument, since XLA would fold Flax's division of a constant with another rounding.
    run, x = jax.jit(run, static_argnums=0), normal(9, 11)
    chex.assert_trees_all_equal(run(ours, x), run(nn, x))


def test_frozen_and_like_pytorch():
    x = jnp.array([[1.0], [1], [3], [3]])
    norm = ours.BatchNorm.like_pytorch(use_running_average=False)
    variables = norm.init(KEY, x)
    stats = norm.apply(variables, x, mutable=True)[1]["batch_stats"]
    assert_close(stats, {"mean": np.array([0.2]), "var": np.array([0.9 + 0.4 / 3])})
    assert_close(norm.clone(frozen=True).apply(variables, x, mutable=True), (x, variables), 1e-4)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "BatchNorm"])
def test_a_width_given_by_mistake_is_refused(name):
    for width in 12, (12,):
        with pytest.raises(TypeError, match=r"=\(?12.*width"):
            getattr(ours, name)(width)


def test_dropout_passes_anything_through_when_it_is_off():
    value = {"a": None}
    assert ours.Dropout(0.3).apply({}, value, deterministic=True) is value
