"""A user's program for `mypy`, which is never run.

Each `type: ignore` marks a mistake. It is an error itself if the checker finds nothing to ignore.
"""

from typing import NamedTuple, assert_type

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

import jaxreg
import jaxreg.linen
import jaxreg.nnx


class Pair(NamedTuple):
    image: jax.Array
    text: jax.Array


def with_count(x: jax.Array) -> tuple[jax.Array, int]:
    return x, 1


def functions(key: jax.Array, x: jax.Array, pair: Pair, mode: jaxreg.Mode, flag: bool) -> None:
    y = jaxreg.residual(key, jax.nn.relu, x, rate=0.1, mode=mode, deterministic=False)
    assert_type(y, jax.Array)
    assert_type(jaxreg.gated_residual(True, jax.nn.relu, np.ones(3), rate=0.1), jax.Array)
    assert_type(jaxreg.gated_residual(True, lambda p: p, pair, rate=0.1), Pair)
    assert_type(jaxreg.drop_path(key, pair, rate=0.1, mode="row", deterministic=False), Pair)
    both = jaxreg.gated_residual(True, with_count, x, rate=0.1, has_aux=True)
    assert_type(both, tuple[jax.Array, int])
    jaxreg.gated_residual(True, with_count, x, rate=0.1, has_aux=flag)
    stats = jaxreg.init_batch_stats(3)
    kept = jaxreg.residual_with_state(
        key, lambda s, x: (x, s), stats, x, rate=0.1, mode="batch", deterministic=False
    )
    assert_type(kept, tuple[jax.Array, jaxreg.BatchStats])
    rates = jaxreg.drop_rates(4, 0.5)
    scanned = jaxreg.scan_layers(
        key, lambda p, x, scale: x, x, pair, rates=rates, mode="fixed-depth", deterministic=False
    )
    assert_type(scanned, Pair)

    jaxreg.gated_residual(True, abs, x, rate=0.1, mode="rows")  # type: ignore[call-overload]
    jaxreg.gated_residual(True, abs, x, rate=0.1, replace=True)  # type: ignore[call-overload]
    jaxreg.layer_drop(key, abs, x, rate=0.1, deterministic=False)  # type: ignore[call-overload]
    jaxreg.drop_rates(4, 0.5, schedule="linear")  # type: ignore[call-overload]
    both.sum()  # type: ignore[attr-defined]
    y.image.sum()  # type: ignore[attr-defined]


def nnx_modules(x: jax.Array, pair: Pair, rngs: nnx.Rngs) -> None:
    dense = nnx.Linear(3, 3, rngs=rngs)
    assert_type(jaxreg.nnx.Residual(dense, rate=0.1, mode="row")(x), jax.Array)
    assert_type(jaxreg.nnx.LayerStack([dense], rates=0.1, mode="fixed-depth")(pair), Pair)
    both = jaxreg.nnx.Residual(with_count, rate=0.1, mode="row", has_aux=True)(x)
    assert_type(both[0], jax.Array)
    assert_type(jaxreg.nnx.BatchNorm(3, momentum=0.9, frozen=True, rngs=rngs)(x), jax.Array)

    both.sum()  # type: ignore[attr-defined]
    jaxreg.nnx.Residual(dense, rate=0.1, mode="fixed-depth")  # type: ignore[arg-type]
    jaxreg.nnx.BatchNorm(3, momentun=0.9, rngs=rngs)  # type: ignore[call-arg]
    jaxreg.nnx.LayerNorm(3)  # type: ignore[call-arg]
    jaxreg.nnx.Dropout(0.1, scaling="inverse")  # type: ignore[arg-type]


def linen_modules(x: jax.Array) -> None:
    assert_type(jaxreg.linen.Residual(nn.Dense(3), rate=0.1, mode="row")(x), jax.Array)
    both = jaxreg.linen.LayerDrop(with_count, rate=0.1, mode="row", has_aux=True)(x)

    both.sum()  # type: ignore[attr-defined]
    jaxreg.linen.Residual(nn.Dense(3), rate=0.1, mode="rows")  # type: ignore[arg-type]
