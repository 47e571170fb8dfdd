"""Cuts a pytree of weights or of state down to some parts, and recalls the types that it had."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxreg._core.types import PyTree
from jaxreg._depth.model.entries import WHOLE, Part, narrowed, shrunk
from jaxreg._jax.tracing import TreeDef, is_traced

Type = Any  # An abstract value.


def is_array(leaf: object) -> bool:
    """A module of Equinox has functions and Python numbers among its leaves."""
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def is_abstract(leaf: object) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True)
class Cut:
    """The part that is held of each array in a pytree. It refers to none of them.

    Attributes:
      what: The argument's name, for messages.
      places: Where the arrays are among the leaves. The fields that follow go by the arrays.
    """

    what: str
    tree: TreeDef
    places: Sequence[int]
    names: Sequence[str]
    types: Sequence[Type]
    parts: Sequence[Part | None]

    @classmethod
    def whole(cls, what: str, whole: PyTree) -> "Cut":
        leaves, tree = jax.tree.flatten_with_path(whole)
        places = [i for i, (_, leaf) in enumerate(leaves) if is_array(leaf)]
        names = [what + jax.tree_util.keystr(leaves[i][0]) for i in places]
        types = [jax.typeof(leaves[i][1]) for i in places]
        return cls(what, tree, places, names, types, [WHOLE] * len(places))

    def cut(self, whole: PyTree) -> PyTree:
        leaves = jax.tree.leaves(whole)
        arrays = (leaves[i] for i in self.places)
        return self.rebuilt(whole, map(_copy_of, self.names, arrays, self.parts))

    def rebuilt(self, like: PyTree, arrays: Iterable[Any]) -> PyTree:
        leaves = self.tree.flatten_up_to(like)
        for i, array in zip(self.places, arrays, strict=True):
            leaves[i] = array
        return self.tree.unflatten(leaves)

    def arrays(self, small: PyTree) -> list[Any]:
        """Those of a tree that was cut, checked, with the Nones among them."""
        try:
            leaves = self.tree.flatten_up_to(small)
        except ValueError as error:
            raise ValueError(
                f"{self.what} does not have the structure that prune_residuals returned. {error}"
            ) from None
        arrays = [leaves[i] for i in self.places]
        for name, array, part in zip(self.names, arrays, self.parts, strict=True):
            if array is None and part is not None:
                raise ValueError(f"{name} is None, but the pruned model still needs it.")
            for axis, entries in (part or WHOLE).items():
                if np.shape(array)[axis : axis + 1] != (len(entries),):
                    raise ValueError(
                        f"{name} has shape {np.shape(array)}, but the pruned model has "
                        f"{len(entries)} entries along its axis {axis}. Pass the {self.what} that "
                        "prune_residuals returned, and not the original."
                    )
        return arrays

    def full_types(self, small: PyTree) -> list[Type]:
        """The types of the arrays from which `small` would have been cut."""
        types: list[Type] = []
        for array, before, part in zip(self.arrays(small), self.types, self.parts, strict=True):
            if array is None:
                types.append(None)
                continue
            now, axes = jax.typeof(array), part or WHOLE
            shape = (before.shape[i] if i in axes else own for i, own in enumerate(now.shape))
            types.append(now.update(shape=tuple(shape)))
        pairs = list(zip(self.types, types, strict=True))
        known = {(before, now) for before, now in pairs if now is not None}
        return [_stand_in(before, known) if now is None else now for before, now in pairs]


def _stand_in(removed: Type, changes: Collection[tuple[Type, Type]]) -> Type:
    """The type for a removed array, now that the others have changed theirs.

    A cache for a longer text is longer in every layer. So it follows the arrays that had its type,
    or failing those, the arrays that shared an axis or the dtype with it.
    """

    def agreed(options: Iterable[Any], otherwise: Any) -> Any:
        distinct = set(options)
        return distinct.pop() if len(distinct) == 1 else otherwise

    alike = [(old, new) for old, new in changes if old.ndim == new.ndim == removed.ndim]
    shape = tuple(
        agreed((new.shape[axis] for old, new in alike if old.shape[axis] == length), length)
        for axis, length in enumerate(removed.shape)
    )
    dtype = agreed((new.dtype for old, new in changes if old.dtype == removed.dtype), removed.dtype)
    twins = (new for old, new in changes if old == removed)
    return agreed(twins, removed.update(shape=shape, dtype=dtype))


def _copy_of(name: str, array: Any, part: Part | None) -> Any:
    """A copy even of a whole array, so that donating it to a step cannot delete the original."""
    if part is None:
        return None
    if is_traced(array):
        return narrowed(array, WHOLE, part)
    if part == WHOLE:
        return array if is_abstract(array) else array.copy()
    if isinstance(array, np.ndarray):
        return array[np.ix_(*(part.get(i, range(own)) for i, own in enumerate(array.shape)))]
    shape, sharding = shrunk(array.shape, part), array.sharding
    if isinstance(sharding, jax.NamedSharding):
        try:
            sharding.shard_shape(shape)
        except ValueError:
            raise ValueError(
                f"{name} is split between devices as {sharding.spec}, which does not divide its "
                f"pruned shape {shape}. Keep a number of layers that it does, or reshard it first."
            ) from None
    if is_abstract(array):
        return array.update(shape=shape)
    # Under `jit`, the slices that are joined are no copies of their own.
    cut = functools.partial(narrowed, held=WHOLE, wanted=part)
    return jax.jit(cut, out_shardings=sharding if array.committed else None)(array)
