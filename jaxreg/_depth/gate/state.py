"""Carries a branch's state through its gate."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core.types import BranchState, PyTree
from jaxreg._jax.tracing import TreeDef

Leaf = TypeVar("Leaf")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Changes:
    """The leaves that a branch replaced or added. The rest never enter a conditional or a scan."""

    values: dict[str, jax.Array]
    # The structure of the state afterwards, and the path of each of its leaves.
    tree: TreeDef = dataclasses.field(metadata={"static": True})
    paths: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def between(cls, before: BranchState, after: BranchState) -> "Changes":
        given, new = by_path(before), by_path(after)
        old = paired(given, new)
        values = {path: leaf for path, leaf in new.items() if leaf is not given.get(path)}
        for path, leaf in values.items():
            if path in old and np.shape(leaf) != np.shape(old[path]):
                raise ValueError(
                    f"The branch changes the shape of state {path} from {np.shape(old[path])} to "
                    f"{np.shape(leaf)}, so a dropped branch could not keep it. Return state of "
                    "the shape that came in."
                )
        return cls(values, jax.tree.structure(after), tuple(new))

    def holding(self, values: dict[str, jax.Array]) -> "Changes":
        return dataclasses.replace(self, values=values)

    def undone(self, before: BranchState) -> "Changes":
        """Old values for what was replaced, and zeros for what is new."""
        old = paired(by_path(before), self.paths)
        return self.holding({p: old[p] if p in old else zeros(v) for p, v in self.values.items()})

    def applied_to(self, before: BranchState) -> BranchState:
        leaves = by_path(before) | self.values
        return jax.tree.unflatten(self.tree, [leaves[path] for path in self.paths])


def zeros(like: jax.Array) -> jax.Array:
    """`like` may be an abstract value."""
    return jnp.zeros(like.shape, like.dtype)


def same_structure(new: BranchState, old: BranchState, who: str) -> PyTree:
    structures = [jax.tree.structure(state) for state in (new, old)]
    if len(set(structures)) > 1:
        raise ValueError(
            f"{who} returns state {structures[0]}, but was given {structures[1]}. "
            "Return the same structure."
        )
    return new


def by_path(tree: PyTree) -> dict[str, jax.Array]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def paired(old: Mapping[str, Leaf], paths: Collection[str]) -> dict[str, Leaf]:
    """The old leaves, under the `paths` that they have now.

    A Flax variable's array gets another path when it gains or loses its box, and is not new.
    """
    boxed = {path.removesuffix(".value"): path for path in paths if path not in old}
    present = set(paths)
    return {
        path if path in present else boxed.get(path.removesuffix(".value"), path): leaf
        for path, leaf in old.items()
    }
