"""Finding parameters by the names on their path."""

from collections.abc import Collection
from typing import Any

import jax
from jax.tree_util import GetAttrKey, KeyPath


def of(path: KeyPath) -> tuple[str, ...]:
    """The names from the root down, less the `value` of a Flax variable or partitioned array."""
    path = path[:-1] if path[-1:] == (GetAttrKey("value"),) else path
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def selected(argument: str, names: str | Collection[str], params: Any) -> set[KeyPath]:
    """The paths of the leaves that have one of `names` on their path."""
    paths = {path: of(path) for path, _ in jax.tree.leaves_with_path(params)}
    wanted, known = {names} if isinstance(names, str) else set(names), set().union(*paths.values())
    if missing := wanted - known:
        raise ValueError(
            f"{argument}={names!r} names {sorted(missing)}, but no parameter or module is called "
            f"that. Use some of {sorted(known)}."
        )
    return {path for path, own in paths.items() if wanted.intersection(own)}
