"""Turns a method of a Linen module into a pure function of its variables.

Linen has no public way to write a new lifted transformation, and `unbind` with `apply` changes
dropout masks. This file holds every use of Linen's lifting machinery, and
tests/linen/test_gates.py pins what it relies on.
"""

from collections.abc import Callable
from typing import TypeVar

import flax.linen as nn
import jax
from flax.core import lift
from flax.linen.transforms import lift_direct_transform

from jaxreg._core.types import BranchState, Fn, PyTree, WithState

# pure(variables, rngs, method) -> (method(module), all the variables after that call)
Pure = Callable[[BranchState, PyTree, Fn], WithState]
_Out = TypeVar("_Out")


def lifted(
    run: Callable[[Pure, BranchState, PyTree], tuple[_Out, BranchState]],
    module: nn.Module,
    moves_rngs: bool = True,
) -> _Out:
    """Calls `run(pure, variables, rngs) -> (out, variables)`, and stores those in `module`.

    A method takes its arguments in a closure, since Linen would rebind any module among them.
    """

    def transform(scoped: Fn, scopes: PyTree) -> _Out:
        def inner(make_scopes: Fn, changed: Fn, variables: BranchState, rngs: PyTree) -> PyTree:
            counters = [scope.rng_counters for scope in jax.tree.leaves(scopes)]
            before, after = list(map(_snapshot, counters)), list[PyTree]()

            def pure(variables: BranchState, rngs: PyTree, method: Fn) -> WithState:
                # Row skipping traces once for each capacity. Each must draw the same keys.
                for snapshot in before:
                    _restore(snapshot)
                own = make_scopes(variables, rngs)
                out = scoped(own, method)
                after.extend(() if after else map(_snapshot, counters))
                return out, jax.tree.map(dict.__or__, variables, changed(own), is_leaf=_is_dict)

            results = run(pure, variables, rngs)
            # A later trace is of another batch, and may have failed.
            for snapshot in after if moves_rngs else before:
                _restore(snapshot)
            return results

        return lift.pack(inner, (True,), (True,), (True,), name="jaxreg")(scopes)

    return lift_direct_transform(transform, (lambda own, method: method(own),), module)


def _is_dict(node: object) -> bool:
    return isinstance(node, dict)


def _snapshot(counters: dict[object, PyTree]) -> PyTree:
    return counters, {k: _snapshot(v) if isinstance(v, dict) else v for k, v in counters.items()}


def _restore(snapshot: PyTree) -> dict[object, PyTree]:
    """In place, since child scopes hold on to the nested dicts."""
    counters, saved = snapshot
    counters.clear()
    counters.update({k: _restore(v) if isinstance(v, tuple) else v for k, v in saved.items()})
    return counters
