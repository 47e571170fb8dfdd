import jax
import jax.numpy as jnp

import jaxreg
from tests.helpers import normal


def test_row_skipping_has_no_scatter_where_a_plain_gather_has():
    x, gate = normal(8, 3), jnp.arange(8) < 4

    def scatters(fn):
        return (
            "stablehlo.scatter"
            in jax.jit(jax.grad(lambda x, gate: fn(x, gate).sum())).lower(x, gate).as_text()
        )

    assert scatters(lambda x, gate: x[jnp.argsort(gate)[:4]])
    assert not scatters(
        lambda x, gate: jaxreg.gated_residual(gate, jnp.sin, x, rate=0.4, execution="skip")
    )
