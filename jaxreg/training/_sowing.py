"""Keeping what an earlier call has sown out of a step.

Flax's `sow` adds to the variable that it finds, and stores the result like any other state. Nothing
marks such a variable, so the only way to tell it from state is to watch `sow` during a trace.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

# Variables by their path.
Flat = dict[tuple[Any, ...], Any]
_watching = threading.RLock()


@contextlib.contextmanager
def watching(base: Any, note: Callable[..., None]) -> Iterator[None]:
    """Calls `note(module, collection, name, options)` at each `base.sow` in this thread."""
    with _watching:
        sow, thread = base.sow, threading.get_ident()

        def noted(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                given = inspect.signature(sow).bind(*args, **kwargs).arguments
                note(*list(given.values())[:3], given)
            return sow(*args, **kwargs)

        base.sow = noted
        try:
            yield
        finally:
            base.sow = sow


def afresh(run: Callable[..., tuple[Any, Flat]], stored: Flat, sown: set[Any]) -> tuple[Any, Flat]:
    """The result of a call that starts with nothing sown, and the new values of `stored`.

    `run(left_out, mode)` calls the model without the paths `left_out`, adds the paths that it sows
    to `sown`, and returns the result and the variables. In the mode `"open"` the model may create
    any variable, in `"sown"` only what it sows, and in `"safe"` no intermediates either.
    """
    # `sow` makes tuples by default, and other state seldom is one, so one trace nearly always does.
    tuples, mode = {path for path, value in stored.items() if type(value) is tuple}, "safe"
    # The guess can fail a sound model. A fault of the model's own comes up again below.
    with contextlib.suppress(Exception):
        result, after = run(tuples, "open")
        mode = "open" if tuples <= sown and after.keys() <= stored.keys() | sown else "sown"
    known = sown.copy() if mode == "open" else None
    while known != sown:
        known = sown.copy()
        result, after = run(tuples & known, mode)
    # A value with a `reduce_fn` of its own goes on as a tally, which the objective must not see.
    if (sown & stored.keys()) - tuples:
        result, _ = run(sown & stored.keys(), mode)
    return result, {
        path: _if_alike(after.get(path), old) if path in sown else after[path]
        for path, old in stored.items()
    }


def _if_alike(new: Any, old: Any) -> Any:
    """`new` in the dtypes of `old` if it has its shapes, since a change would compile again."""
    if _layout(new) != _layout(old):
        return old
    return jax.tree.map(lambda a, b: jnp.asarray(a, jnp.result_type(b)), new, old)


def _layout(tree: Any) -> Any:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
