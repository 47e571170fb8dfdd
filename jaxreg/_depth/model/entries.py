"""Parts of arrays, and arrays that are put together from chosen entries of others."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxreg._jax import jaxpr as ops

Sources = Sequence[tuple[int, int]]  # For each entry of a result, an operand and its entry.
# Some of an array: the entries, in rising order, along each axis of which it does not have all.
# Where a part may be None, that stands for nothing.
Part = Mapping[int, tuple[int, ...]]
WHOLE: Part = {}


def part_of(shape: ops.Shape, entries: Mapping[int, Iterable[int]]) -> Part | None:
    """The part with those entries along some axes."""
    listed = {axis: tuple(sorted(set(own))) for axis, own in entries.items()}
    if () in listed.values():
        return None
    return {axis: own for axis, own in listed.items() if len(own) < shape[axis]}


def joined(shape: ops.Shape, one: Part | None, other: Part | None) -> Part | None:
    """The least part that has both."""
    if one is None or other is None:
        return other if one is None else one
    return part_of(shape, {axis: one[axis] + other[axis] for axis in one if axis in other})


def shrunk(shape: ops.Shape, part: Part) -> ops.Shape:
    return tuple(len(part[axis]) if axis in part else length for axis, length in enumerate(shape))


def narrowed(array: jax.Array, held: Part, wanted: Part) -> jax.Array:
    """`array` is the part `held` of a value. Along the axes of `wanted`, it is cut down to that."""
    for axis, entries in wanted.items():
        place = {entry: i for i, entry in enumerate(held.get(axis, range(array.shape[axis])))}
        array = assemble([array], [(0, place[entry]) for entry in entries], axis)
    return array


def assemble(
    arrays: Sequence[Any] | Mapping[int, Any], sources: Sources, axis: int = 0
) -> jax.Array:
    """Neighbouring entries are taken as one slice, so taking all of an array costs nothing."""
    pieces = []
    for _, run in itertools.groupby(enumerate(sources), lambda s: (s[1][0], s[1][1] - s[0])):
        (_, (operand, start)), *others = run
        array, stop = arrays[operand], start + 1 + len(others)
        is_all = stop - start == array.shape[axis]
        pieces.append(array if is_all else lax.slice_in_dim(array, start, stop, axis=axis))
    return pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces, axis)


def placeholder(arrays: Sequence[jax.Array], sources: Sources) -> jax.Array:
    """`assemble` as one equation. It can only be traced, and `thinning` replaces it."""
    return _assemble_p.bind(*arrays, sources=tuple(sources))


def _type(*avals: Any, sources: Sources) -> object:
    return avals[0].update(shape=(len(sources), *avals[0].shape[1:]))


_assemble_p = core.Primitive(ops.ASSEMBLE)
_assemble_p.def_abstract_eval(_type)
