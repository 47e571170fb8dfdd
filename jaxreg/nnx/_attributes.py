"""Carries over what a function did to a copy of a module, where `nnx.update` cannot.

A gate runs the function on a copy and writes back its state. That sets no flag, and pops nothing.
"""

import enum

import jax
import numpy as np
from flax import nnx


def follow_attributes(nodes: object, copy: object, state: nnx.State) -> None:
    """Makes `nodes` ready to take the `state` of their `copy`, or says what would be lost."""
    copied = dict(nnx.iter_graph(copy))
    stored = {path for path, _ in nnx.to_flat_state(state)}
    for path, node in list(nnx.iter_graph(nodes)):
        if not (isinstance(node, nnx.Pytree) and isinstance(copied.get(path), nnx.Pytree)):
            continue
        before, after = vars(node), vars(copied[path])
        for name in before.keys() - after.keys():
            delattr(node, name)
        for name, value in after.items():
            old = before.get(name, node)
            is_lost = isinstance(value, jax.Array) and value is not old
            is_lost = is_lost and not {(*path, name), (*path, _index(name))} & stored
            if is_lost or _loses_entries(old, value):
                raise ValueError(
                    f"fn changes the attribute {name!r} of {type(node).__name__} in a way that a "
                    "gate cannot carry out. Keep that value in an nnx.Variable."
                )
            if _is_plain(value) and not (_is_plain(old) and old == value):
                setattr(node, name, value)
            elif old is None and isinstance(value, jax.Array | nnx.Variable):
                delattr(node, name)  # `nnx.update` adds an attribute, but replaces no None.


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
    if isinstance(value, tuple | list | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str | enum.Enum | np.dtype)
