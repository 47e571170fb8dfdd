"""Which weight each array of an optimiser's state belongs to, so that it can be frozen with it.

Optax keeps a moment in a copy of the parameters' tree, so its path ends with its weight's. It may
have another shape, as Adafactor's and NovoGrad's do. That is no obstacle for a block with one gate.
For a stack it must keep the layer axis, and a shape alone does not prove that it does. So the
optimiser is asked for the state of longer weights, to see which axes grow with them.
"""

from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import GetAttrKey, KeyPath

from jaxreg._core.types import PyTree
from jaxreg.training._optax import states_of

Shapes = dict[KeyPath, tuple[int, ...]]

_FACTORS = {GetAttrKey(name) for name in ("v_row", "v_col", "v")}


def weight_of(path: KeyPath, leaf: jax.Array, weights: Shapes) -> KeyPath | None:
    """The weight that a leaf of the state belongs to. None for what all share, such as counts."""
    start = next((i for i in range(len(path) + 1) if path[i:] in weights), None)
    if start is None:
        return None
    if jnp.shape(leaf) != weights[path[start:]]:
        is_count = not jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)
        # Adafactor fills the factors that it does not use with one zero.
        is_filler = jnp.shape(leaf) == (1,) and not _FACTORS.isdisjoint(path[:start][-1:])
        if is_count or is_filler:
            return None
    return path[start:]


def refuse_what_cannot_freeze(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    state: optax.OptState,
    is_stacked: Mapping[KeyPath, bool],
) -> None:
    """`is_stacked` has an entry for each weight that is in a block."""
    _refuse_by_kind(state)
    weights = _shapes(params)
    doubtful: dict[KeyPath, KeyPath | None] = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        weight = weight_of(path, leaf, weights)
        if weight is None:
            if jnp.size(leaf) > 1:
                doubtful[path] = None
        elif is_stacked.get(weight) and jnp.shape(leaf) != weights[weight]:
            doubtful[path] = weight
    if not doubtful:
        return
    before, after = _shapes(state), _shapes(_state_if_longer(optimizer, params, is_stacked))
    for path, weight in doubtful.items():
        name, shape = f"state{jax.tree_util.keystr(path)}", before[path]
        if weight is None and after.get(path) != shape:
            raise ValueError(
                f"optimizer keeps {name}, which grows with the weights but cannot be assigned to "
                "one of them, as under optax.flatten. It cannot be frozen. Use another optimiser."
            )
        if weight is not None and not _has_layer_axis(shape, after.get(path), weights[weight][0]):
            raise ValueError(
                f"optimizer keeps {name} of shape {shape} for all layers of a stack together, so "
                "one layer's share cannot be frozen. Use an optimiser with moments for each "
                "element, such as Adam, or do not stack the layers."
            )


def _has_layer_axis(shape: tuple[int, ...], longer: tuple[int, ...] | None, layers: int) -> bool:
    return shape[:1] == (layers,) and longer == (layers + 1, *shape[1:])


def _shapes(tree: PyTree) -> Shapes:
    return {path: jnp.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _state_if_longer(
    optimizer: optax.GradientTransformation, params: PyTree, chosen: Collection[KeyPath]
) -> optax.OptState:
    """The shapes of the state, if the chosen weights had one more entry on axis 0."""

    def longer(path: KeyPath, leaf: jax.Array) -> jax.ShapeDtypeStruct:
        shape = jnp.shape(leaf)
        if path in chosen and shape:
            shape = (shape[0] + 1, *shape[1:])
        return jax.ShapeDtypeStruct(shape, jax.typeof(leaf).dtype)

    return jax.eval_shape(optimizer.init, jax.tree.map_with_path(longer, params))


def _refuse_by_kind(state: optax.OptState) -> None:
    """In most of these, steps belong together, and freezing one would break off the others."""
    if states_of(optax.MultiStepsState, state) or states_of(optax.ApplyEvery, state):
        raise ValueError(
            "optimizer accumulates gradients over steps, which a block would lose if it were "
            "dropped at the last of them. Write optax.MultiSteps(freeze_dropped(optimizer, ...), "
            "k), or use make_train_step's accumulate=k."
        )
    if any(sam.cache is not None for sam in states_of(optax.contrib.SAMState, state)):
        raise ValueError(
            "optimizer is SAM, whose ascent would never be undone in a block that the next step "
            "drops. Write optax.contrib.sam(freeze_dropped(optimizer, ...), ascent), or pass it "
            "opaque_mode=True."
        )
    if states_of(optax.LookaheadState, state):
        raise ValueError(
            "optimizer is lookahead, whose two copies of a dropped block would not be brought "
            "together. Write optax.lookahead(freeze_dropped(optimizer, ...), ...)."
        )
    if states_of(optax.ScaleByLBFGSState, state):
        raise ValueError(
            "optimizer is L-BFGS, whose memory of earlier steps holds only for all weights "
            "together. Use it without freeze_dropped."
        )
    if states_of(optax.ScaleBySM3State, state):
        raise ValueError(
            "optimizer is SM3, whose lists of maxima cannot be frozen. Use another optimiser."
        )
