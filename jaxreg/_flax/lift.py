"""Turns a method of a Linen module into a pure function of its variables.

Linen has no public way to write a new lifted transformation, and `unbind` with `apply` changes
dropout masks. This file holds every use of Linen's lifting machinery, and
tests/linen/test_gates.py pins what it relies on.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax.core import lift
from flax.linen.transforms import lift_direct_transform


def lifted(run: Callable[..., Any], fn: Callable[..., Any], module: nn.Module) -> Any:
    """Calls `run(pure, variables) -> (out, variables)`, and stores the variables in `module`.

    `pure(x, *args)` returns `fn(module, x, *args)` and the mutable variables after that call.
    """
    return _lifted(
        lambda pure, variables, rngs, mutable: run(
            functools.partial(pure, variables, rngs), mutable
        ),
        fn,
        module,
    )


def lifted_over(run: Callable[..., Any], fn: Callable[..., Any], module: nn.Module) -> Any:
    """As `lifted`, for a `run(pure, variables, rngs)` that calls `pure(variables, rngs, x, *args)`.

    It is given every variable and RNG stream, and passes on those that the call is to see.
    """
    return _lifted(lambda pure, variables, rngs, _: run(pure, variables, rngs), fn, module)


def _lifted(run: Callable[..., Any], fn: Callable[..., Any], module: nn.Module) -> Any:
    def transform(scoped_fn: Any, scopes: Any) -> Any:
        def inner(make_scopes: Any, read_variables: Any, variables: Any, rngs: Any) -> Any:
            counters = [_snapshot(scope.rng_counters) for scope in jax.tree.leaves(scopes)]

            def pure(variables: Any, rngs: Any, *args: Any) -> Any:
                # Row skipping traces once for each capacity. Each must draw the same keys.
                for snapshot in counters:
                    _restore(snapshot)
                own = make_scopes(variables, rngs)
                return scoped_fn(own, *args), read_variables(own)

            return run(pure, variables, rngs, read_variables(make_scopes(variables, rngs)))

        return lift.pack(inner, (True,), (True,), (True,), name="jaxreg")(scopes)

    return lift_direct_transform(transform, (fn,), module)


def _snapshot(counters: dict[Any, Any]) -> Any:
    return counters, {k: _snapshot(v) if isinstance(v, dict) else v for k, v in counters.items()}


def _restore(snapshot: Any) -> dict[Any, Any]:
    """In place, since child scopes hold on to the nested dicts."""
    counters, saved = snapshot
    counters.clear()
    counters.update({k: _restore(v) if isinstance(v, tuple) else v for k, v in saved.items()})
    return counters
