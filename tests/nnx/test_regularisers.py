import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxreg
from jaxreg.nnx import DropBlock, DropTokens, LayerScale
from tests.helpers import assert_close, normal

X = normal(4, 9, 3)
KEY = jax.random.key(0, impl="unsafe_rbg")  # It compiles fastest.


def test_modules_draw_afresh_take_a_key_and_a_rate_and_switch_off():
    rngs = nnx.Rngs(dropout=KEY)
    model = nnx.List(
        [
            DropTokens(0.5, num_prefix=1, rngs=rngs),
            DropBlock(0.4, block_size=2, share_channels=True, rngs=rngs),
        ]
    )

    @nnx.jit
    def run(model):
        options = {"rate": 0.25, "deterministic": False}
        want = [
            jaxreg.drop_tokens(KEY, X, num_prefix=1, **options),
            jaxreg.drop_block(KEY, X, block_size=2, share_channels=True, **options),
        ]
        return model[0](X)[1], model[1](X), [m(X, rate=0.25, rngs=KEY) for m in model], want

    first, second = run(model), run(model)
    assert first[0].shape == (4, 5) and all((first[i] != second[i]).any() for i in (0, 1))
    assert_close(*first[2:], 0)
    view = nnx.view(model, deterministic=True)
    assert view[0](X)[0] is X and view[1](X) is X
    model.eval()
    assert model[0](X)[0] is X and model[1](X) is X


def test_only_dropping_needs_rngs():
    assert DropBlock(0.0, block_size=2)(X) is X
    with pytest.raises(ValueError, match="DropTokens is in training but has rngs=None"):
        DropTokens(0.5)(X)


def test_layer_scale():
    layer = LayerScale(3, init_value=0.1)
    gradient = nnx.jit(nnx.grad(lambda layer: layer(X).sum()))(layer)
    assert_close([layer(X), gradient["scale"][...]], [0.1 * X, np.sum(X, (0, 1))])
    assert jax.eval_shape(layer, X.astype(jnp.bfloat16)).dtype == jnp.bfloat16
    stacked = nnx.vmap(lambda value: LayerScale(3, init_value=value))(np.array([1.0, 2.0]))
    assert stacked.scale[...].tolist() == [[1] * 3, [2] * 3]
    with pytest.raises(ValueError, match="channels last"):
        layer(np.ones((3, 1)))
    with pytest.raises(TypeError, match="init_value=None"):
        LayerScale(3, init_value=None)
