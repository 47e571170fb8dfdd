"""Stacks of branches as a user might write them, in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxreg
from benchmarks._flax_peers import REMAT, checkpointed

RATE = 0.25


def normal(*shape: int, std: float = 1.0) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).normal(0, std, shape), jnp.float32)


def conv_branch(params: Any, x: jax.Array) -> jax.Array:
    conv = functools.partial(
        lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return conv(jax.nn.relu(jax.nn.standardize(conv(x, params[0]), (0, 1, 2))), params[1])


def mlp_branch(params: Any, x: jax.Array) -> jax.Array:
    return jax.nn.gelu(jax.nn.standardize(x) @ params[0]) @ params[1]


def make_params(branch: Any, width: int, depth: int) -> list[Any]:
    shapes = (
        [(3, 3, width, width)] * 2
        if branch is conv_branch
        else [(width, 4 * width), (4 * width, width)]
    )
    return [[normal(*shape, std=0.03) for shape in shapes] for _ in range(depth)]


def masked(gate: jax.Array, branch: Any, x: jax.Array, policy: Any = None) -> jax.Array:
    return x + gate / (1 - RATE) * checkpointed(branch, policy)(x)


def plain_cond(gate: jax.Array, branch: Any, x: jax.Array) -> jax.Array:
    return lax.cond(gate, lambda: x + branch(x) / (1 - RATE), lambda: x)


skipped = functools.partial(jaxreg.gated_residual, rate=RATE)


def sgd_step(residual: Callable[..., jax.Array], branch: Any) -> Any:
    """`step(params, x, gates) -> (params, loss)`."""

    def loss(params: Any, x: jax.Array, gates: jax.Array) -> jax.Array:
        for block, gate in zip(params, gates, strict=True):
            x = residual(gate, functools.partial(branch, block), x)
        return (x**2).mean()

    def step(params: Any, x: jax.Array, gates: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, x, gates)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value

    return jax.jit(step)


def updates(params: Any, result: Any) -> list[Any]:
    """A step's loss, and its change to all weights. The weights alone would agree too easily."""
    changes = jax.tree.leaves(jax.tree.map(np.subtract, result[0], params))
    return [result[1], np.concatenate([change.ravel() for change in changes])]


def masked_ways() -> dict[str, Any]:
    return {
        f"masked{suffix}": functools.partial(masked, policy=policy)
        for suffix, policy in REMAT.items()
    }
