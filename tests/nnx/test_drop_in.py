import inspect
from typing import get_args, get_type_hints

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxreg.nnx as ours
from tests.drop_in_cases import CLASSES, assert_extends, assert_same_norm, norm_cases
from tests.helpers import KEY, assert_close, normal


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("method", ["__init__", "__call__"])
def test_signatures(name, method):
    assert issubclass(getattr(ours, name), getattr(nnx, name))
    assert_extends(
        *(inspect.signature(getattr(getattr(library, name), method)) for library in (ours, nnx))
    )


@pytest.mark.parametrize("name", ["BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm"])
def test_a_type_checker_knows_each_of_flaxs_keywords(name):
    hints = get_type_hints(getattr(ours, name).__init__)
    (passed_on,) = get_args(hints.pop("kwargs"))
    theirs = inspect.signature(getattr(nnx, name).__init__).parameters
    assert set(theirs) - set(hints) - {"self"} == set(passed_on.__annotations__)


@norm_cases
def test_norms_match_flax(name, options):
    def call(library, x, mask):
        module = getattr(library, name)(6, rngs=nnx.Rngs(0), **options)
        return module(x, mask=mask), nnx.to_pure_dict(nnx.state(module))

    assert_same_norm(call, ours, nnx, options)


@pytest.mark.parametrize(
    ("name", "features", "options"),
    [
        ("LayerNorm", 48, {"reduction_axes": (2, 3), "feature_axes": (2, 3)}),
        ("RMSNorm", 48, {"reduction_axes": range(2, 4), "feature_axes": {-1, -2}}),
        ("LayerNorm", 1, {"reduction_axes": np.array([1, 3]), "feature_axes": ()}),
        ("BatchNorm", 48, {"axis": (2, 3), "use_running_average": True}),
    ],
)
def test_flat_variables_over_any_axes(name, features, options):
    options = {"scale_init": nnx.initializers.normal(1.0), **options}
    norms = (getattr(lib, name)(features, rngs=nnx.Rngs(0), **options) for lib in (ours, nnx))
    assert_close(*(jax.jit(norm)(normal(2, 3, 6, 8)) for norm in norms), 1e-4)


def test_batch_norm_trains_over_two_feature_axes():
    x, norm = normal(5, 2, 3), ours.BatchNorm(6, axis=(1, 2), momentum=0.0, rngs=nnx.Rngs(0))
    norm(x)
    assert_close(norm.mean[...], x.mean(0).ravel())


@pytest.mark.parametrize("value", [None, {"a": 1}, [1.0, 2.0]])
def test_dropout_passes_anything_through_when_it_is_off(value):
    assert ours.Dropout(0.3, deterministic=True)(value) is value
    assert ours.Dropout(0.0)(value) is value


def test_fast_variance_restores_flaxs_formula():
    x = jnp.array([1.0, 1, 3, 3]) + 10_000
    flax = nnx.LayerNorm(4, rngs=nnx.Rngs(0))(x)
    assert abs(flax).max() > 100
    assert_close(ours.LayerNorm(4, use_fast_variance=True, rngs=nnx.Rngs(0))(x), flax)
    assert_close(ours.LayerNorm(4, rngs=nnx.Rngs(0))(x), x - 10_002)


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("options", [{}, {"broadcast_dims": (0,)}, {"rng_collection": "noise"}])
def test_dropout_matches_flax(rate, options):
    def run(library, x):
        module = library.Dropout(rate, rngs=nnx.Rngs(dropout=1, noise=2), **options)
        outputs = [
            module(x),
            module(x),
            module(x, rngs=nnx.Rngs(3)),
            module(x, rngs=KEY),
            module(x, deterministic=True),
        ]
        return outputs, module.rngs.count[...]

    # x is an argument, since XLA would fold Flax's division of a constant with another rounding.
    run, x = jax.jit(run, static_argnums=0), normal(9, 11)
    chex.assert_trees_all_equal(run(ours, x), run(nnx, x))


def test_frozen_batch_norm_stays_frozen():
    x, norm = normal(5, 3) + 4, ours.BatchNorm(3, frozen=True, rngs=nnx.Rngs(0))
    norm.train()
    assert_close(
        [norm(x), norm(x, use_running_average=False), norm.mean[...]], [x, x, np.zeros(3)], 1e-4
    )
    assert_close(nnx.view(norm, frozen=False)(x).mean(0), np.zeros(3))


def test_like_pytorch():
    norm = ours.BatchNorm.like_pytorch(1, rngs=nnx.Rngs(0))
    norm(jnp.array([[1.0], [1], [3], [3]]))
    assert_close([norm.mean[0], norm.var[0]], [0.2, 0.9 + 0.4 / 3])


@pytest.mark.filterwarnings("error")
def test_float64_input_updates_float32_statistics():
    with jax.enable_x64():
        norm = ours.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        assert norm(jnp.array([[1.0], [3.0]])).dtype == jnp.float64
        assert norm.mean[...].dtype == jnp.float32 and norm.mean[0] == 1
