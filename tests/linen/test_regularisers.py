import flax.linen as nn
import jax
import numpy as np

import jaxreg
from jaxreg.linen import DropBlock, DropTokens, LayerScale
from tests.helpers import assert_close, normal

X = normal(4, 9, 3)
KEY = jax.random.key(0, impl="unsafe_rbg")  # It compiles fastest.


class Model(nn.Module):
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x, deterministic, **options):
        x = LayerScale(init_value=0.5)(x)
        tokens = DropTokens(0.5, num_prefix=1, axis_name=self.axis_name)
        block = DropBlock(0.4, block_size=2, share_channels=True, axis_name=self.axis_name)
        return tokens(x, deterministic, **options), block(x, deterministic, **options)


def test_modules_are_the_functions_with_keys_from_their_stream():
    # `init` must not need the axis, which is bound only later.
    variables = jax.jit(lambda: Model("data").init(KEY, X, False))()
    assert_close(variables, {"params": {"LayerScale_0": {"scale": np.full(3, 0.5)}}})

    @jax.jit
    def run(key):
        options = {"rate": 0.25, "deterministic": False}
        want = (
            jaxreg.drop_tokens(key, X / 2, num_prefix=1, **options),
            jaxreg.drop_block(key, X / 2, block_size=2, share_channels=True, **options),
        )
        (_, positions), y = Model().apply(variables, X, False, rngs={"dropout": key})
        return positions, y, Model().apply(variables, X, rng=key, **options), want

    first, second = run(KEY), run(jax.random.fold_in(KEY, 1))
    assert first[0].shape == (4, 5) and all((first[i] != second[i]).any() for i in (0, 1))
    assert_close(*first[2:], 0)
    (tokens, _), y = Model().apply(variables, X, True)
    assert_close([tokens, y], [X / 2] * 2)
