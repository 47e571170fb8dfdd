"""Arguments on which the norms of both Flax APIs are compared with Flax's own."""

import chex
import jax
import jax.numpy as jnp
import pytest

from tests.helpers import assert_close, normal

CLASSES = ["Dropout", "BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm"]
_SHARED = [
    {},
    {"epsilon": 0.1, "use_scale": False},
    {"dtype": jnp.bfloat16},
    {"param_dtype": jnp.bfloat16},
    {"use_fast_variance": True},
    {"axis_name": "devices"},
]
_OWN = {
    "BatchNorm": [{"use_bias": False, "momentum": 0.7}, {"axis": 1}, {"use_running_average": True}],
    "LayerNorm": [
        {"use_bias": False, "use_scale": False},
        {"reduction_axes": (1, 2)},
        {"reduction_axes": 1, "feature_axes": 1},
    ],
    "RMSNorm": [{"reduction_axes": (1, 2), "feature_axes": 1}],
    "GroupNorm": [
        {"num_groups": None, "group_size": 3},
        {"use_bias": False},
        {"reduction_axes": (1, 2)},
    ],
}


def _from_the_key(key, shape, dtype):
    """Values that differ between keys and between features, and compile sooner than a draw."""
    return (jax.random.key_data(key)[0] % 11 / 11 + jnp.arange(*shape) / 3 - 1).astype(dtype)


def _cases():
    for name, own in _OWN.items():
        base = {"scale_init": _from_the_key}
        base |= {} if name == "RMSNorm" else {"bias_init": _from_the_key}
        base |= {"BatchNorm": {"use_running_average": False}, "GroupNorm": {"num_groups": 3}}.get(
            name, {}
        )
        for options in _SHARED + own:
            yield pytest.param(name, base | options, id=f"{name}-{'-'.join(options)}")


norm_cases = pytest.mark.parametrize(("name", "options"), list(_cases()))
# A leading axis for vmap, so that axis_name has one to refer to.
INPUTS = [
    (normal(2, 4, 6, 6) + 1, None),
    (normal(2, 4, 6, 6, dtype=jnp.bfloat16), None),
    (normal(2, 4, 6, 6), jnp.broadcast_to(jnp.arange(36).reshape(6, 6) % 5 > 0, (4, 6, 6))),
]


def assert_same_norm(call, ours, theirs, options):
    """`call(library, x, mask)` agrees on all inputs, in values and dtypes."""

    def run(library, x, mask):
        return jax.vmap(lambda x: call(library, x, mask), axis_name="devices")(x)

    both = jax.jit(lambda inputs: [(run(ours, *each), run(theirs, *each)) for each in inputs])
    for (x, _), (got, want) in zip(INPUTS, both(INPUTS), strict=True):
        is_coarse = jnp.bfloat16 in (x.dtype, options.get("dtype"), options.get("param_dtype"))
        chex.assert_trees_all_equal_dtypes(got, want)
        assert_close(got, want, 0.05 if is_coarse else 1e-4)


def assert_extends(ours, theirs):
    """Every parameter of the signature `theirs` is in `ours`, alike and in the same order."""
    shared = [p for name, p in ours.parameters.items() if name in theirs.parameters]
    assert [(p.name, p.kind) for p in shared] == [
        (p.name, p.kind) for p in theirs.parameters.values()
    ]
    for p in ours.parameters.values():
        if p.name not in theirs.parameters:
            assert p.kind is p.KEYWORD_ONLY and p.default is not p.empty
        elif p.name != "use_fast_variance":
            assert p.default == theirs.parameters[p.name].default
