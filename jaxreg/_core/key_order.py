"""Gives dicts their order back after JAX has rebuilt them with sorted keys.

Code that loops over a dict, as to join its features, must compute the same with gates as without.
"""

import collections
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from jaxreg._core.types import PyTree

_Path = tuple[Hashable, ...]
_SORTED_BY_JAX = dict, collections.defaultdict


class KeyOrder:
    """The order of the keys in each dict of a pytree. It holds none of the leaves.

    `is_leaf` tells the nodes that are not to be opened.
    """

    def __init__(self, tree: PyTree, is_leaf: Callable[[object], bool] = lambda _: False) -> None:
        self._is_leaf = is_leaf
        self._keys = {path: tuple(own) for path, own in self._dicts(tree, ()) if len(own) > 1}

    def restore(self, tree: PyTree) -> PyTree:
        """Reorders in place those of its dicts that are out of order. Returns `tree`."""
        for path, own in list(self._dicts(tree, ())) if self._keys else ():
            keys = [key for key in self._keys.get(path, ()) if key in own]
            for key in keys if keys != list(own) else ():  # The caller may be looping over it.
                own[key] = own.pop(key)
        return tree

    def _dicts(self, tree: PyTree, start: _Path) -> Iterator[tuple[_Path, dict[Any, Any]]]:
        def is_end(node: object) -> bool:
            return type(node) in _SORTED_BY_JAX or self._is_leaf(node)

        for path, node in jax.tree.leaves_with_path(tree, is_end):
            if type(node) in _SORTED_BY_JAX and not self._is_leaf(node):
                yield (*start, *path), node
                for key, value in node.items():
                    yield from self._dicts(value, (*start, *path, key))


def ordered_like(old: PyTree, new: PyTree) -> PyTree:
    """`new`, which was built from `old`, with its dicts in the order that they have there."""
    return KeyOrder(old).restore(new)
