"""Keeping the optimiser away from blocks that were dropped."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jax.tree_util import KeyPath

from jaxreg.training._blocks import Pattern, find_blocks


def freeze_dropped(
    optimizer: optax.GradientTransformation,
    model: nnx.Module | None = None,
    *,
    blocks: str | Sequence[Pattern] = (),
    stacks: str | Sequence[Pattern] = (),
) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, but a dropped block keeps its weights and its moments.

    `update, moments = optimizer(grads) if any(block's grads != 0) else (0, old moments)`

    JAX gives a dropped block a gradient of zero, so momentum and weight decay go on moving it.
    PyTorch gives it none, and leaves it alone. One array cannot tell the two apart, since a kept
    block has zeros too, behind a dead unit or a scale that starts at zero. So the test covers a
    whole block, and you say what the blocks are, with `model` or by their paths. Step counts are
    shared by all blocks, and go on.

    Args:
      optimizer: Any Optax optimiser. Its state keeps its structure.
      model: An NNX model. The blocks are what its `Residual`, `LayerDrop` and `LayerStack` modules
        gate, or the branches of a network of `jaxreg.models`.
      blocks: Paths in the parameters, such as `"layers/*/mlp"`, where `*` stands for any part of
        one name. What lies under each match is one block. A tuple of paths in the list joins
        parts that share a gate, as in `[("Block_*/norm", "Block_*/mlp")]`.
      stacks: The same for parameters stacked on axis 0, where each slice is a block. `""` is the
        whole tree.

    Returns:
      An Optax optimiser.

    Example:
      >>> import jax.numpy as jnp, optax
      >>> from jaxreg.training import freeze_dropped
      >>> sgd = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0))
      >>> optimizer = freeze_dropped(sgd, stacks="layers")
      >>> params, grads = {"layers": jnp.ones(2)}, {"layers": jnp.array([0.0, 1.0])}
      >>> optimizer.update(grads, optimizer.init(params), params)[0]["layers"].tolist()
      [0.0, -1.5]

    References:
      Huang et al., 2016. Deep Networks with Stochastic Depth. https://arxiv.org/abs/1603.09382
    """
    if model is None and blocks == () == stacks:
        raise ValueError(
            "freeze_dropped needs to know the blocks, since a kept block can have zeros in its "
            "gradient too. Pass an NNX model, or paths such as blocks='layers/*' or stacks='stack'."
        )
    inner = optax.with_extra_args_support(optimizer)

    def init(params: Any) -> Any:
        find_blocks(params, model, blocks, stacks)  # A wrong path fails here, before any step.
        return inner.init(params)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        grads, kept = dict(jax.tree.leaves_with_path(updates)), dict[KeyPath, jax.Array]()
        for paths, is_stacked in find_blocks(updates, model, blocks, stacks):
            used = (jnp.any(grads[p] != 0, range(is_stacked, grads[p].ndim)) for p in paths)
            was_kept = functools.reduce(jnp.logical_or, used)
            # Blocks come largest first, so the innermost gate rules.
            kept.update(dict.fromkeys(paths, was_kept))

        def choose(path: KeyPath, new: Any, old: Any) -> Any:
            # A moment lies in a copy of the parameters' tree, so its path ends with its weight's.
            own = next((path[i:] for i in range(len(path) + 1) if path[i:] in grads), None)
            if own not in kept or jnp.shape(new) != grads[own].shape:
                return new
            return jnp.where(lax.expand_dims(kept[own], range(kept[own].ndim, new.ndim)), new, old)

        updates, new_state = inner.update(updates, state, params, **extra_args)
        return (
            jax.tree.map_with_path(lambda path, new: choose(path, new, 0), updates),
            jax.tree.map_with_path(choose, new_state, state),
        )

    return optax.GradientTransformationExtraArgs(init, update)
