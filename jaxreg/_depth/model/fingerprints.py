"""Tells which values depend on the size of the batch, by comparing two traces of one model.

A value's fingerprint is a hash of all that goes into it: operations, parameters, shapes and
constants. If the other trace has the same fingerprint, it computes the very same value there.
"""

from collections.abc import Hashable, Iterable, Mapping

import jax
import numpy as np

from jaxreg._depth.model.graph import Program, Value
from jaxreg._jax import jaxpr as ops


def fingerprints(
    program: Program, values: Iterable[Value], named: Mapping[Value, Hashable]
) -> dict[Value, Hashable]:
    """Those of the values. One that is `named` gets its name, however it was computed."""
    found: dict[Value, Hashable] = {}
    for value in sorted(values):
        node, sources = program.maker.get(value), program.sources[value]
        description: tuple[Hashable, ...]
        if value in named:
            description = "named", named[value]
        elif value in program.known:
            description = "known", _content(program.known[value])
        elif node:
            params = None if node.bodies else repr(node.params)
            description = node.name, params, node.outs.index(value), program.shape(value)
        else:
            description = "handed", _steps(program, sources), program.shape(value)
        operands = [] if value in named else map(found.get, sources)
        found[value] = hash((*description, *operands))
    return found


def _steps(program: Program, sources: list[Value]) -> int | None:
    """The length of the scan, if the sources are those of its carry."""
    users = program.users[sources[0]] if len(sources) == 2 else ()
    return next((user.scan.length for user in users if user.name == ops.SCAN), None)


def _content(array: jax.Array) -> Hashable:
    """A model may build a constant anew in each trace. An array on a device is not read."""
    if isinstance(array, jax.Array | jax.Ref):
        return id(array)
    return np.shape(array), np.asarray(array).tobytes()
