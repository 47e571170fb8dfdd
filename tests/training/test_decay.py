import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from jaxreg.models import Transformer
from jaxreg.training import decay_mask
from tests.helpers import KEY


def decayed(params, **options):
    """The paths that Optax moves when the gradient is zero."""
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), params)
    decay = optax.add_decayed_weights(1.0, mask=lambda tree: decay_mask(tree, **options))
    zeros = jax.tree.map(np.zeros_like, params)
    updates, _ = decay.update(zeros, decay.init(params), params)
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
        for path, update in jax.tree.leaves_with_path(updates)
        if update.any()
    }


def test_an_nnx_stack():
    model = nnx.eval_shape(lambda: Transformer((4, 4, 1), 3, depth=2, width=3, rngs=nnx.Rngs(0)))
    params = nnx.state(model, nnx.Param)
    inner = ["attention.qkv", "attention.out", "feed_forward.up", "feed_forward.down"]
    kernels = {f"stack.blocks.{name}.kernel" for name in inner} | {"embed.kernel"}
    assert decayed(params) == kernels | {"head.kernel", "positions"}
    assert decayed(params, spare=["positions", "head"]) == kernels
    with pytest.raises(ValueError, match=r"spare='position' names.*'positions'"):
        decay_mask(params, spare="position")


def test_stacked_linen_and_equinox_layers():
    keys = jax.random.split(KEY, 3)
    boxed = linen.with_partitioning(linen.initializers.ones, (None,))
    model = linen.Sequential([linen.LayerNorm(scale_init=boxed), linen.DenseGeneral((2, 2))])
    params = jax.eval_shape(jax.vmap(lambda key: model.init(key, jnp.ones(4))["params"]), keys)
    assert decayed(params) == {"layers_1.kernel"}

    def layer(key):
        return {"norm1": eqx.nn.LayerNorm(4), "mlp": eqx.nn.Linear(4, 4, key=key)}

    assert decayed(jax.eval_shape(jax.vmap(layer), keys)) == {"mlp.weight"}


def test_plain_names():
    spared = ["b", "b2", "b_out", "qkv_bias", "gamma_1", "layerScale", "ln1_g", "attn_norm"]
    weights = ["w", "w2", "lora_b", "upscale", "embedding", "normal"]
    params = {name: np.ones((3, 4)) for name in spared + weights}
    params |= {"pre_norm": {"kernel": np.ones((4, 4))}, "pair": (np.ones((4, 4)), np.ones(4))}
    assert decayed(params) == {*weights, "pre_norm.kernel", "pair.0"}
