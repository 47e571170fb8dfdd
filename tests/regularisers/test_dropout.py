import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxreg
import jaxreg.linen
import jaxreg.nnx
from tests.helpers import KEY, assert_close, lowered_on, needs_four_devices, normal

train = functools.partial(jaxreg.dropout, KEY, deterministic=False)
infer = functools.partial(jaxreg.dropout, None, deterministic=True)
X = normal(5, 7)


@pytest.mark.parametrize(
    ("value", "rate", "survivor", "variance"), [(6, 0.5, 12, 36), (8, 0.75, 32, 192)]
)
def test_moments(value, rate, survivor, variance):
    y = np.asarray(train(jnp.full(200_000, value), rate=rate))
    assert set(y) == {0, survivor}
    np.testing.assert_allclose([y.mean(), y.var()], [value, variance], rtol=0.015)


@pytest.mark.parametrize(("scaling", "factor"), [("original", 0.7), ("none", 1)])
def test_unscaled_survivors(scaling, factor):
    assert set(train(jnp.full(100, 3.0), rate=0.3, scaling=scaling).tolist()) == {0, 3}
    assert_close(infer(X, rate=0.3, scaling=scaling), factor * X)
    assert_close(
        jaxreg.drop_path(None, X, rate=0.3, mode="row", deterministic=True, scaling=scaling),
        factor * X,
    )


def test_rate_one():
    gradient = jax.value_and_grad(lambda x, rate: abs(train(x, rate=rate)).sum(), (0, 1))
    assert_close(jax.jit(gradient)(X, 1.0), (0, (0 * X, 0)))
    assert_close([train(X, rate=1), infer(X, rate=1)], [0 * X, X])


def test_broadcast_dims_and_dtype():
    y = jax.jit(
        lambda rate: train(jnp.ones((50, 4), jnp.bfloat16), rate=rate, broadcast_dims=(-1,))
    )(0.3)
    assert y.dtype == jnp.bfloat16 and (y == y[:, :1]).all() and 0 < (y == 0).mean() < 1
    with pytest.raises(ValueError, match="broadcast_dims"):
        train(X, rate=0.3, broadcast_dims=(2,))


def mask_of_16_bits(key, rate, shape):
    """`split` returns all 64 bits of the hash of each index."""
    size = math.prod(shape)
    hashes = np.asarray(jax.random.key_data(jax.random.split(key, size // 4 + 1)))
    draws = hashes.astype("<u4").view("<u2").ravel()[:size].reshape(shape)
    return draws < (1 - rate) * 2**16


@pytest.mark.parametrize("path", ["off", "xla", "auto"])
@pytest.mark.parametrize("shape", [(3, 8), (4, 3, 5), (3, 7)])
def test_16_bits_cut_four_masks_from_each_hash(shape, path):
    lowered = lowered_on(path, lambda x: train(x, rate=0.25, bits=16), jnp.ones(shape))
    assert_close(lowered.compile()(jnp.ones(shape)), mask_of_16_bits(KEY, 0.25, shape) / 0.75)


@pytest.mark.parametrize(("rate", "kept"), [(0.3, 45875), (1e-6, 2**16), (1 - 1e-6, 1)])
@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["traced", "static"])
def test_16_bits_scale_by_the_rounded_rate(wrap, rate, kept):
    y = np.asarray(wrap(lambda rate: train(jnp.ones(2**20), rate=rate, bits=16))(rate))
    np.testing.assert_allclose(y.max(), 2**16 / kept, rtol=2e-7)
    assert abs((y > 0).sum() - 16 * kept) < 4 * (16 * kept) ** 0.5
    assert infer(1.0, rate=rate, scaling="original", bits=16) == kept / 2**16


def test_16_bits_with_other_keys_rates_and_transformations():
    drop = functools.partial(jaxreg.dropout, deterministic=False, bits=16)
    assert abs(drop(jax.random.key(0, impl="rbg"), jnp.ones(9999), rate=0.3).mean() - 1) < 0.03
    gradient = jax.jit(jax.grad(lambda rate: drop(KEY, X, rate=rate).sum()))
    assert_close(gradient(0.5), 4 * (X * mask_of_16_bits(KEY, 0.5, X.shape)).sum())
    assert gradient(1.0) == 0 and not drop(KEY, X, rate=1).any()
    keys = jax.random.split(KEY)
    each = jax.vmap(lambda key: drop(key, X, rate=0.5))(keys)
    assert_close(each, np.stack([2 * X * mask_of_16_bits(key, 0.5, X.shape) for key in keys]))
    shared = drop(KEY, X, rate=0.5, broadcast_dims=(0,))
    assert_close(shared, 2 * X * mask_of_16_bits(KEY, 0.5, (1, 7)))
    with pytest.raises(ValueError, match="bits=8"):
        train(X, rate=0.5, bits=8)


def test_the_modules_take_16_bits():
    want = 2 * X * mask_of_16_bits(KEY, 0.5, X.shape)
    assert_close(jaxreg.nnx.Dropout(0.5, bits=16, rngs=nnx.Rngs(1))(X, rngs=KEY), want)
    assert_close(jaxreg.linen.Dropout(0.5, bits=16).apply({}, X, False, KEY), want)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_hashes_a_quarter_as_often_with_16_bits(platform):
    drop = jax.jit(lambda key, x: jaxreg.dropout(key, x, rate=0.5, deterministic=False, bits=16))
    text = jax.export.export(drop, platforms=[platform])(KEY, jnp.ones((6, 40))).mlir_module()
    sizes = set(re.findall(r"stablehlo.xor .*: tensor<(\w+)xui32>", text))
    assert sizes == {"6x10"}


@needs_four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("shape", [(4, 16), (8, 6)])
def test_16_bits_on_a_mesh(shape, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2)
    with jax.set_mesh(mesh):
        x = jax.device_put(np.ones(shape, "f"), NamedSharding(mesh, PartitionSpec("a", "b")))
        compiled = jax.jit(lambda x: train(x, rate=0.5, bits=16)).lower(x).compile()
        np.testing.assert_array_equal(compiled(x) > 0, mask_of_16_bits(KEY, 0.5, shape))
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@needs_four_devices
def test_16_bits_give_each_shard_its_own_mask():
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))
    drop = functools.partial(train, rate=0.5, bits=16, axis_name="a")
    specs = {"in_specs": PartitionSpec("a"), "out_specs": PartitionSpec("a")}
    y = jax.jit(jax.shard_map(drop, mesh=mesh, **specs))(jnp.ones((4, 64)))
    want = [mask_of_16_bits(jax.random.fold_in(KEY, i), 0.5, (64,)) for i in range(4)]
    np.testing.assert_array_equal(y > 0, want)


def on_shards(fn, check_vma=True):
    """Runs `fn` on the four quarters of a matrix of ones, and returns a row for each."""
    mesh, spec = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2), PartitionSpec("a", "b")
    fn = jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)
    return np.asarray(jax.jit(fn)(jnp.ones((2, 128)))).reshape(4, 64)


@needs_four_devices
@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_never_repeat_a_mask_unasked(check_vma):
    def own(axes, x, **options):
        key = jax.random.fold_in(KEY, jax.lax.axis_index(axes))
        return jaxreg.dropout(key, x, rate=0.3, deterministic=False, **options)

    for shared in (
        functools.partial(train, rate=0.3),
        functools.partial(own, "a"),  # The shards along b still share it.
        lambda x: jaxreg.nnx.Dropout(0.3)(x, rngs=KEY),
        lambda x: jaxreg.linen.Dropout(0.3).apply({}, x, False, KEY),
    ):
        with pytest.raises(ValueError, match=r"same dropout mask.*'b'\]"):
            on_shards(shared, check_vma)
    for independent in (
        functools.partial(train, rate=0.3, axis_name=("a", "b")),
        functools.partial(own, ("a", "b"), axis_name=None if check_vma else ()),
    ):
        assert len(np.unique(on_shards(independent, check_vma), axis=0)) == 4
    asked = on_shards(functools.partial(train, rate=0.3, axis_name=()), check_vma)
    assert (asked == train(jnp.ones((1, 64)), rate=0.3)).all()


@needs_four_devices
def test_a_key_that_differs_along_another_axis_than_the_batch_is_shared():
    def tokens(key, x):
        return jaxreg.drop_tokens(key, x, rate=0.3, deterministic=False)[0]

    def rows(key, x):
        return jaxreg.drop_path(key, x, rate=0.3, mode="row", deterministic=False)

    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
    specs = {"in_specs": (PartitionSpec("b"), PartitionSpec("a")), "out_specs": PartitionSpec()}
    for fn in tokens, rows:
        for check_vma in True, False:
            sharded = jax.shard_map(
                lambda keys, x, fn=fn: fn(keys[0], x), mesh=mesh, check_vma=check_vma, **specs
            )
            with pytest.raises(ValueError, match=r"axis_name=None.*\['a'"):
                jax.eval_shape(sharded, jax.random.split(KEY), jnp.ones((4, 8, 2)))
