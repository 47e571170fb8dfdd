"""What some of Optax's optimisers need beyond `update(grads, state, params)`.

An optimiser is a pair of closures, perhaps deep inside a chain. So it is known by its state.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import optax

from jaxreg._core.types import PyTree

_State = TypeVar("_State")


def states_of(kind: type[_State], state: optax.OptState) -> list[_State]:
    """The outermost parts of an optimiser's state that are of that kind."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def evaluated_params(params: PyTree, state: optax.OptState) -> PyTree:
    """The parameters that the loss is given. Lookahead keeps two sets, and trains the fast one."""
    if not states_of(optax.LookaheadState, state):
        return params
    if not isinstance(params, optax.LookaheadParams):
        raise TypeError(
            "optax.lookahead keeps a fast and a slow copy of the parameters. Pass "
            "optax.LookaheadParams.init_synced(params) to init_state, and evaluate with "
            "state.params.slow."
        )
    return params.fast


def extra_arguments(
    state: optax.OptState,
    loss: jax.Array,
    grads: PyTree,
    loss_at: Callable[[PyTree], jax.Array],
    gradient_at: Callable[[PyTree], PyTree],
) -> dict[str, object]:
    """The keywords for `update`. Both functions use the step's own batch, gates and masks."""
    if states_of(optax.contrib.DifferentiallyPrivateAggregateState, state):
        raise ValueError(
            "optax.contrib.dpsgd needs a gradient for each example, and would take the first axis "
            "of each weight for the examples. Write a step of your own, with vmap around grad."
        )
    if states_of(optax.contrib.SAMState, state):
        return {"grad_fn": lambda params, _: gradient_at(params)}  # It takes no other keyword.
    # Line searches and plateau schedules read these, and other optimisers ignore them.
    extra = {"value": loss, "grad": grads, "value_fn": loss_at}
    if states_of(optax.contrib.SophiaState, state):
        extra["obj_fn"] = loss_at
    return extra
