"""Carries over what a function did to a copy of a module, where `nnx.update` cannot.

A gate runs the function on a copy and writes back its state. That sets no flag, and pops nothing.
Nor does it change a variable's type, or which attributes share one, so such a change is refused.
"""

import collections
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

_FLAX_OWN = "_pytree__"  # The start of the names under which a module keeps its own books.
_ABSENT = object()
_ARRAYS = jax.Array, jax.Ref, np.ndarray


def follow_attributes(nodes: object, copy: object, state: nnx.State) -> None:
    """Makes `nodes` ready to take the `state` of their `copy`, or says what would be lost."""
    stored = {path for path, _ in nnx.to_flat_state(state)}
    pairs = list(_pairs(nodes, copy))
    _check_ties(pairs)
    for path, node, copied in pairs:
        for name, value in _attributes(copied).items():
            old = vars(node).get(name, _ABSENT)
            is_lost = isinstance(value, jax.Array) and value is not old
            is_lost = is_lost and not {(*path, name), (*path, _index(name))} & stored
            if is_lost or _loses_entries(old, value):
                raise _refusal(node, name, "Keep that value in an nnx.Variable.")
    for _, node, copied in pairs:
        before, after = _attributes(node), _attributes(copied)
        for name in before.keys() - after.keys():
            delattr(node, name)
        for name, value in after.items():
            old = before.get(name, _ABSENT)
            if _is_plain(value) and not _is_same(old, value):
                setattr(node, name, value)
            elif old is None and isinstance(value, jax.Array | nnx.Variable):
                delattr(node, name)  # `nnx.update` adds an attribute, but replaces no None.


_Pair = tuple[tuple[Hashable, ...], nnx.Pytree, nnx.Pytree]


def _pairs(nodes: object, copy: object) -> Iterator[_Pair]:
    """Each module with its path and its copy."""
    copied = dict(nnx.iter_graph(copy))
    for path, node in nnx.iter_graph(nodes):
        if isinstance(node, nnx.Pytree) and isinstance(copied.get(path), nnx.Pytree):
            yield path, node, copied[path]


def _check_ties(pairs: list[_Pair]) -> None:
    """Each variable and module must have one counterpart in the copy, of the same type."""
    copies, originals = collections.defaultdict(set), collections.defaultdict(set)
    for _, node, copied in pairs:
        for name, value in _attributes(copied).items():
            olds = _graph_nodes(vars(node).get(name))
            for place, new in _graph_nodes(value).items():
                old = olds.get(place)
                identity = (id(node), name, place) if old is None else id(old)
                copies[identity].add(id(new))
                originals[id(new)].add(identity)
                is_retyped = old is not None and type(old) is not type(new)
                if is_retyped or len(copies[identity]) > 1 or len(originals[id(new)]) > 1:
                    raise _refusal(node, name, "Tie, untie or replace it before the call.")


def _refusal(node: object, name: str, advice: str) -> ValueError:
    return ValueError(
        f"fn changes the attribute {name!r} of {type(node).__name__} in a way that a gate cannot "
        f"carry out. {advice}"
    )


def _attributes(node: object) -> dict[str, Any]:
    return {name: own for name, own in vars(node).items() if not name.startswith(_FLAX_OWN)}


def _is_graph_node(value: object) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _parts(value: object) -> dict[tuple[Hashable, ...], object]:
    """What it holds, by the way to each. The keys of a dict need not be sortable."""
    if not isinstance(value, tuple | list | dict):
        return {(): value}
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    return {(key, *way): part for key, own in entries for way, part in _parts(own).items()}


def _graph_nodes(value: object) -> dict[tuple[Hashable, ...], object]:
    return {way: part for way, part in _parts(value).items() if _is_graph_node(part)}


def _index(name: str) -> int | str:
    """An `nnx.List` names its entries by strings, and their paths by numbers."""
    return int(name) if name.isdigit() else name


def _loses_entries(old: object, new: object) -> bool:
    """Whether a container of arrays has dropped some, which an update would leave in place."""
    if _is_plain(new):
        return False
    if isinstance(old, dict) and isinstance(new, dict):
        return any(key not in new or _loses_entries(own, new[key]) for key, own in old.items())
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return len(new) < len(old) or any(map(_loses_entries, old, new))
    return False


def _is_plain(value: object) -> bool:
    """Whether it holds nothing that is part of the state, as a flag or a function does not."""
    parts = _parts(value).values()
    leaves = (leaf for part in parts for leaf in jax.tree.leaves(part, is_leaf=_is_graph_node))
    return not any(_is_graph_node(leaf) or isinstance(leaf, _ARRAYS) for leaf in leaves)


def _is_same(old: object, new: object) -> bool:
    return old is new or (_is_plain(old) and type(old) is type(new) and old == new)
