import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxreg
from tests.helpers import KEY, assert_close, keys, needs_four_devices, normal


def kept(key, x, mode="row", **options):
    options |= {"rate": 0.4, "mode": mode, "deterministic": False, "scaling": "none"}
    return jaxreg.residual(key, jnp.ones_like, x, **options)


def sharded(fn, x):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": P("data"), "out_specs": P("data")}
    return jax.jit(jax.shard_map(fn, mesh=mesh, check_vma=False, **specs))(x)


@needs_four_devices
def test_an_unchecked_shard_map_or_pmap_needs_the_axis_named():
    x = np.zeros(64, np.float32)
    with pytest.raises(ValueError, match=r"same row gates.*\['data'\]"):
        sharded(functools.partial(kept, KEY), x)
    with pytest.raises(ValueError, match="same row gates"):
        jax.pmap(functools.partial(kept, KEY), "data")(x.reshape(4, 16))
    named = sharded(functools.partial(kept, KEY, axis_name="data"), x)
    own = sharded(lambda x: kept(keys(4)[lax.axis_index("data")], x, axis_name=()), x)
    for gates in (named, own):
        assert len(np.unique(np.asarray(gates).reshape(4, 16), axis=0)) == 4


def in_scan(key, x):
    return lax.scan(lambda x, _: (kept(key, x), None), x, length=1)[0]


def stacked(key, x):
    options = {"rates": [0.2, 0.4], "mode": "subset", "deterministic": False}
    return jaxreg.scan_layers(key, lambda p, x, scale: jnp.sin(x), None, x, **options)


def gradient_of(fn):
    return jax.grad(lambda key, x: fn(key, x).sum(), 1)


CALLS = {
    "plain": kept,
    "subset": functools.partial(kept, mode="subset"),
    "named": functools.partial(kept, axis_name="examples"),
    "jit": jax.jit(kept),
    "grad of scan": gradient_of(in_scan),
    "grad of jit": gradient_of(jax.jit(kept)),
    "stack": stacked,
    "drop_path": functools.partial(jaxreg.drop_path, rate=0.4, mode="row", deterministic=False),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("key", "axis"), [(keys(8), 0), (KEY, None)])
def test_a_vmap_over_examples_is_refused_with_the_right_calls(name, key, axis):
    mapped = jax.vmap(CALLS[name], (axis, 0), axis_name="examples")
    with pytest.raises(ValueError, match=r"shape \(5, 3\).*mode='batch'.*axis_name=\(\)"):
        jax.eval_shape(mapped, key, jnp.zeros((8, 5, 3)))


def test_an_outer_vmap_is_seen_through_one_over_keys():
    with pytest.raises(ValueError, match="under vmap"):
        draws = jax.vmap(jax.jit(jax.vmap(kept, (0, None))), (None, 0))
        jax.eval_shape(draws, keys(2), jnp.zeros((8, 5)))


def test_the_right_calls():
    def gates(mode, rows):
        return np.array([jaxreg.sample_gate(key, rows, rate=0.4, mode=mode) for key in keys(8)])

    x = jnp.zeros((8, 5))
    per_example = jax.vmap(functools.partial(kept, mode="batch"))(keys(8), x)
    assert_close(per_example, x + gates("batch", 1)[:, None])
    ensemble = jax.vmap(functools.partial(kept, axis_name=()))(keys(8), x)
    assert_close((ensemble, jax.vmap(kept, (0, None))(keys(8), x[0])), (gates("row", 5),) * 2)
    assert_close(jax.vmap(kept)(keys(8), x[:, :1]), gates("row", 1))  # Batches of one.
    named = jax.vmap(functools.partial(kept, KEY, axis_name="i"), axis_name="i")(x[:, :1])
    assert_close(named[:, 0], jaxreg.sample_gate(KEY, 8, rate=0.4, mode="row"))
    assert_close(jax.hessian(lambda x: (in_scan(KEY, x) ** 2).sum())(x[0]), 2 * np.eye(5))


@needs_four_devices
@pytest.mark.parametrize("execution", ["mask", "skip"])
def test_a_device_that_keeps_no_row_still_takes_part_in_the_branch_under_pmap(execution):
    x, w = normal(2, 2, 4), normal(4, 4)
    gates = np.array([[False, False], [True, False]])

    def loss(shards):
        def on_device(shard, x, gate):
            branch = lambda x: jnp.tanh(x @ lax.all_gather(shard, "data", tiled=True))  # noqa: E731
            options = {"mode": "row", "execution": execution, "deterministic": False}
            return jaxreg.residual(None, branch, x, rate=0.5, gate=gate, axis_name=(), **options)

        return jax.pmap(on_device, "data")(shards, x, gates).sum()

    want = jax.grad(lambda w: (2 * gates[..., None] * jnp.tanh(x @ w)).sum())(w)
    assert_close(jax.grad(loss)(w.reshape(2, 2, 4)).reshape(4, 4), want)
