"""Which parameters lie behind the same gate."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from flax import nnx
from jax.tree_util import KeyPath

from jaxreg.training import _names

# A path in the parameters, or several that share a gate.
Pattern = str | tuple[str, ...]
Patterns = str | Sequence[Pattern]
Block = frozenset[KeyPath]


def find_blocks(
    params: Any, model: nnx.Module | None, blocks: Patterns, stacks: Patterns
) -> list[tuple[Block, bool]]:
    """The leaves of each block, largest block first, and whether they have a layer axis."""
    leaves = dict(jax.tree.leaves_with_path(params))
    names = {path: "".join(f"{name}/" for name in _names.of(path)) for path in leaves}
    found = [(block, False) for block in _matches("blocks", blocks, names)]
    found += [(block, True) for block in _matches("stacks", stacks, names)]
    found += [] if model is None else _of_model(model, names)
    if not found:
        raise ValueError(
            f"No block was found: model is a {type(model).__name__} with none of these parameters "
            "in a Residual, LayerDrop or LayerStack. Pass paths as blocks= or stacks=."
        )
    stacked = [block for block, is_stacked in found if is_stacked]
    for block in stacked:
        shapes = {
            leaves[path].shape[:1]: f"{names[path][:-1]} {leaves[path].shape}" for path in block
        }
        if len(shapes) > 1 or () in shapes:
            raise ValueError(
                f"stacks={stacks!r} takes in {' and '.join(sorted(shapes.values()))}, with no "
                "common layer axis. Name only what is stacked on axis 0."
            )
    found.sort(key=lambda pair: -len(pair[0]))
    return [(block, any(block <= stack for stack in stacked)) for block, _ in found]


def _matches(argument: str, patterns: Patterns, names: dict[KeyPath, str]) -> Iterator[Block]:
    for entry in [patterns] if isinstance(patterns, str) else patterns:
        by_wildcards = collections.defaultdict(set)
        for pattern in [entry] if isinstance(entry, str) else entry:
            prefix = "".join(f"{re.escape(part)}/" for part in pattern.split("/") if part)
            regex = re.compile(prefix.replace(r"\*", "([^/]*)"))
            hits = {path: hit for path, name in names.items() if (hit := regex.match(name))}
            if not hits:
                known = ", ".join(name[:-1] for name in list(names.values())[:8])
                raise ValueError(
                    f"{argument} has the path {pattern!r}, which matches no parameter. "
                    f"Use the start of a path such as {known}."
                )
            for path, hit in hits.items():
                by_wildcards[hit.groups()].add(path)
        yield from map(frozenset, by_wildcards.values())


def _of_model(model: nnx.Module, names: dict[KeyPath, str]) -> Iterator[tuple[Block, bool]]:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model is a {type(model).__name__}, not an NNX module. For Linen and other "
            "parameters, pass paths as blocks= or stacks=."
        )
    for path, module in nnx.iter_modules(model):
        for part, is_stacked in getattr(module, "_gated_blocks", dict)().items():
            prefix = "".join(f"{name}/" for name in (*path, *part))
            if block := frozenset(leaf for leaf, name in names.items() if name.startswith(prefix)):
                yield block, is_stacked
