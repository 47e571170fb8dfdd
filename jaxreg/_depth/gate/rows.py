"""Gathering the kept rows of a batch into a static capacity, and putting results back."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxreg._core.key_order import KeyOrder
from jaxreg._core.sharding import Shards, unchecked_axes
from jaxreg._core.types import Args, Kwargs, PyTree
from jaxreg._depth.gate.draws import Array
from jaxreg._jax.gathers import take_rows
from jaxreg._jax.tracing import varying_axes

OnRows = Callable[[jax.Array, int], jax.Array]  # fn(array, its batch axis)

# Each capacity compiles the branch once more, so there are few. With a known rate they sit at
# these many standard deviations above the mean number of kept rows.
_DEVIATIONS = (-0.6, 0.3, 1.2, 2.3)
_FRACTIONS = (3 / 12, 6 / 12, 7 / 12, 8 / 12, 9 / 12, 10 / 12, 11 / 12)
# A training step costs three forward passes, or four if the backward pass repeats the first.
RECOMPUTED = 4 / 3


def capacities(rows: int, rates: Sequence[float] | None, *, recomputed: bool) -> list[int]:
    """The numbers of rows that the branch is compiled for, up to all `rows`.

    If the smaller ones are `recomputed`, those that would then cost as much as all are left out.
    """
    if rates and len(set(rates)) == 1 and 0 < (rate := rates[0]) < 1:
        mean, deviation = rows * (1 - rate), math.sqrt(rows * rate * (1 - rate))
        sizes = [round(mean + z * deviation) for z in _DEVIATIONS]
    else:
        sizes = [math.ceil(rows * fraction) for fraction in _FRACTIONS]
    cost = RECOMPUTED if recomputed else 1
    return sorted({rows, *(size for size in sizes if 0 < size * cost < rows)})


def fit_odds(sizes: Sequence[int], rates: Sequence[float], shards: int = 1) -> np.ndarray:
    """The chance that independent row gates keep nothing, and that each size is the first to fit.

    It is the mean over `rates`. The last size is all the rows of a shard.
    """
    rows, rate = sizes[-1], np.clip(rates, 1e-12, 1 - 1e-12)[:, None]
    kept = np.arange(rows + 1)
    ways = np.append(0, np.log((rows - kept[:-1]) / kept[1:]).cumsum())
    binomial = np.exp(ways + kept * np.log(1 - rate) + (rows - kept) * np.log(rate))
    return np.diff((binomial.cumsum(1)[:, [0, *sizes]] ** shards).mean(0), prepend=0)


def most_anywhere(count: jax.Array, mapped: tuple[str, ...]) -> jax.Array:
    """The largest count of any device. They must agree, since collectives run in a branch."""
    axes = tuple(dict.fromkeys((*mapped, *sorted(varying_axes(count)), *unchecked_axes())))
    return lax.pmax(count, axes) if axes else count


class Rows:
    """The order that puts each shard's kept rows first. Dropped rows pad what is left."""

    def __init__(self, kept: Array, shards: Shards, mapped: tuple[str, ...]) -> None:
        self.shards, self.length, self._mapped = shards, len(kept) // shards.count, mapped
        self._known = kept if isinstance(kept, np.ndarray) else None
        self._kept = shards.replicated(jnp.asarray(kept)).reshape(shards.count, -1)
        self._order = jnp.argsort(~self._kept, axis=1)
        self._position = jnp.argsort(self._order, axis=1).ravel()

    def smallest_fit(self, sizes: Sequence[int]) -> int | jax.Array:
        """The index of the first size that holds the kept rows of every shard."""
        if self._known is not None:
            most = self._known.reshape(self.shards.count, -1).sum(axis=1).max()
            return int(np.sum(most > np.asarray(sizes)))
        most = most_anywhere(self._kept.sum(axis=1).max(), self._mapped)
        return jnp.sum(most > np.asarray(sizes))

    def gather(self, value: jax.Array, size: int, axis: int = 0) -> jax.Array:
        index = self._order[:, :size].ravel()
        taken = self.shards.map(take_rows, jnp.moveaxis(value, axis, 0), index, self._position)
        return jnp.moveaxis(taken, 0, axis)

    def scatter(self, value: jax.Array, size: int) -> jax.Array:
        """Undoes `gather`, with zeros for the rows that were left out."""
        return self.shards.map(take_rows, value, self._position, self._order[:, :size].ravel())


def map_arguments(
    fn: OnRows, args: Args, kwargs: Kwargs, in_axes: PyTree, batch_size: int
) -> tuple[Args, Kwargs]:
    """Applies `fn` to each array to which `in_axes` gives a batch axis.

    A mapping names keywords, and positions by number. Anything else is for `args` alone.
    """
    try:
        if not isinstance(in_axes, Mapping):
            positional = tuple(in_axes) if isinstance(in_axes, list) else in_axes
            return _map(fn, args, positional, batch_size), dict(kwargs)
        axes = by_name(in_axes)
        for name in axes:
            if name.lstrip("-").isdigit() and int(name) not in range(len(args)):
                raise ValueError(f"there is no argument at position {name}")
        return (
            tuple(_map(fn, arg, axes.get(str(i)), batch_size) for i, arg in enumerate(args)),
            {name: _map(fn, arg, axes.get(name), batch_size) for name, arg in kwargs.items()},
        )
    except ValueError as error:
        raise ValueError(
            f"in_axes={in_axes!r} does not fit the {len(args)} arguments after x and the keywords "
            f"{list(kwargs)}, for a batch of {batch_size}. Give a tuple with each argument's batch "
            f"axis or None, or a dict by name and position, as in {{'mask': 0}}. ({error})"
        ) from error


def by_name(in_axes: PyTree) -> PyTree:
    """Positions as strings, since a dict that mixes them with names is no valid pytree."""
    return {str(k): v for k, v in in_axes.items()} if isinstance(in_axes, Mapping) else in_axes


def map_aux(fn: OnRows, aux: PyTree, aux_axes: PyTree, batch_size: int) -> PyTree:
    """Applies `fn` to each array to which `aux_axes` gives a batch axis."""
    try:
        return _map(fn, aux, aux_axes, batch_size)
    except ValueError as error:
        raise ValueError(
            f"aux_axes={aux_axes!r} does not fit the auxiliary output "
            f"{jax.tree.map(np.shape, aux)}, for a batch of {batch_size}. Give one axis for all, "
            f"or the same structure with each part's batch axis or None. ({error})"
        ) from error


def _map(fn: OnRows, tree: PyTree, axes: PyTree, batch_size: int) -> PyTree:
    """`axes` is a prefix of `tree`, as in `vmap`."""

    def visit(axis: object, leaf: ArrayLike) -> jax.Array:
        shape = np.shape(leaf)
        if not isinstance(axis, int) or shape[axis:][:1] != (batch_size,) or axis < -len(shape):
            raise ValueError(f"axis {axis!r} of an array of shape {shape} is not the batch")
        return fn(jnp.asarray(leaf), axis)

    def subtree(axis: object, part: PyTree) -> PyTree:
        if axis is None:
            shared.add(id(part))  # It may be any object, and is not looked into.
            return part
        return jax.tree.map(lambda leaf: visit(axis, leaf), part)

    shared: set[int] = set()
    mapped = jax.tree.map(subtree, axes, tree, is_leaf=lambda axis: axis is None)
    return KeyOrder(tree, lambda node: id(node) in shared).restore(mapped)
