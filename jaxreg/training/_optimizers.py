"""Telling an optimiser which parameters to decay, and which to leave alone while dropped."""

import collections
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.tree_util import GetAttrKey, KeyPath

from jaxreg._core.types import Params, PyTree
from jaxreg.training._moments import Shapes, refuse_what_cannot_freeze, weight_of

if TYPE_CHECKING:
    from flax import nnx

# A path in the parameters, or several that share a gate.
Pattern = str | tuple[str, ...]
Patterns = str | Sequence[Pattern]
Block = frozenset[KeyPath]

_VECTOR = re.compile(r"\b(bias(es)?|offset|beta|scale|gamma|gain|layerscale)\b")
_NORM = re.compile(r"norm\b|\b(ln|bn)\b")
_MATRICES = ("kernel", "weight", "w", "embedding")


def decay_mask(
    params: Params, *, spare: str | Collection[str] = (), stacks: Patterns | None = None
) -> Params:
    """True for the weights to decay, and False for vectors such as biases, norms and layer scales.

    A parameter decays if it has at least two axes, not counting the layer axis of a stack. It is
    also spared for its name:

    - a word of it is `bias`, `offset`, `beta`, `scale`, `gamma` or `gain`, as in `out_bias` and
      `gamma_1`, or the first is a small `b`, as in `b2`, unless there is an `a` beside it;
    - a word of it is `ln` or `bn`, or ends in `norm`, as in `attn_norm`. For a parameter called
      `weight`, `w` or `g`, the name of the module that holds it counts too.

    Args:
      params: The parameters of an NNX or Linen model, or any other pytree of arrays.
      spare: More names to spare, such as `"positions"`. A module's name spares all that it holds.
      stacks: The paths of what is stacked on axis 0, as in `freeze_dropped`. By default that is
        any part whose arrays agree on axis 0, and whose biases, norms and kernels all have an axis
        more than usual. A part with none of those must have the name that a `LayerStack` gives it.

    Returns:
      A bool in place of each array or NNX variable. Optax takes this, or the function itself, as
      `mask`.

    Example:
      >>> import numpy as np, optax
      >>> from jaxreg.training import decay_mask
      >>> stacked = {"kernel": np.ones((12, 8, 8)), "bias": np.ones((12, 8)), "D": np.ones((12, 8))}
      >>> decay_mask(stacked)
      {'D': False, 'bias': False, 'kernel': True}
      >>> optimizer = optax.adamw(1e-3, weight_decay=0.05, mask=decay_mask)

    References:
      He et al., 2019. Bag of Tricks for Image Classification with Convolutional Neural Networks.
      https://arxiv.org/abs/1812.01187
    """
    shapes = {path: np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(params)}
    spared, vectors = _selected(spare, shapes), _named_as_vectors(shapes)
    if stacks is None:
        stacked = _in_stacks(shapes, vectors)
    else:
        stacked = {path for block in _stacks(stacks, shapes) for path in block}

    def decays(path: KeyPath, _: object) -> bool:
        return len(shapes[path]) - (path in stacked) > 1 and not (path in vectors or path in spared)

    def is_variable(node: object) -> bool:
        return hasattr(node, "get_raw_value") and len(jax.tree.leaves(node)) == 1

    # `nnx.Optimizer` shows Optax first variables and then bare arrays. A bare bool fits both.
    mask = jax.tree.map_with_path(decays, params)
    return jax.tree.map(lambda node: jax.tree.leaves(node)[0], mask, is_leaf=is_variable)


def _names(path: KeyPath) -> tuple[str, ...]:
    """The names from the root down, less the `value` of a Flax variable or partitioned array."""
    path = path[:-1] if path[-1:] == (GetAttrKey("value"),) else path
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _words(name: str) -> str:
    """`LayerNorm_0` becomes `layer norm`."""
    return " ".join(re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def _selected(spare: str | Collection[str], shapes: Shapes) -> set[KeyPath]:
    """The leaves that have one of those names on their path."""
    wanted = {spare} if isinstance(spare, str) else set(spare)
    known = {name for path in shapes for name in _names(path)}
    if missing := wanted - known:
        raise ValueError(
            f"spare={spare!r} names {sorted(missing)}, but no parameter or module is called "
            f"that. Use some of {sorted(known)}."
        )
    return {path for path in shapes if wanted.intersection(_names(path))}


def _named_as_vectors(shapes: Shapes) -> set[KeyPath]:
    everything = set(map(_names, shapes))

    def is_vector(names: tuple[str, ...]) -> bool:
        *_, module, name = "", "", *names
        words = _words(name)
        # The factors of a low-rank adapter are `a` and `b`, or `A` and `B`.
        is_bias = re.match("b(?![a-z])", name) and (*names[:-1], f"a{name[1:]}") not in everything
        is_norm = _NORM.search(_words(module) if words in ("weight", "w", "g") else words)
        return bool(is_bias or is_norm or _VECTOR.search(words))

    return {path for path in shapes if is_vector(_names(path))}


def _in_stacks(shapes: Shapes, vectors: set[KeyPath]) -> set[KeyPath]:
    """The leaves that show a layer axis. Nothing in a tree of parameters records one."""
    parts, has_extra_axis, named_as_stacks = collections.defaultdict(list), {}, set()
    for path, shape in shapes.items():
        names = _names(path)
        for end, (name, child) in enumerate(itertools.pairwise(("", *names))):
            parts[names[:end]].append(path)
            if (name == "blocks" and not child.isdigit()) or name.startswith("LayerStack_"):
                named_as_stacks.add(names[:end])
        if path in vectors or (names and _words(names[-1]) in _MATRICES):
            has_extra_axis[path] = len(shape) > (1 if path in vectors else 2)

    def is_stack(prefix: tuple[str, ...], paths: list[KeyPath]) -> bool:
        signs = [has_extra_axis[path] for path in paths if path in has_extra_axis]
        is_shown = all(signs) if signs else prefix in named_as_stacks
        return is_shown and len({shapes[path][:1] for path in paths}) == 1

    return {path for prefix, paths in parts.items() if is_stack(prefix, paths) for path in paths}


def freeze_dropped(
    optimizer: optax.GradientTransformation,
    model: "nnx.Module | None" = None,
    *,
    blocks: Patterns = (),
    stacks: Patterns = (),
) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, but a dropped block keeps its weights and its moments.

    `update, moments = optimizer(grads) if any(block's grads != 0) else (0, old moments)`

    JAX gives a dropped block a gradient of zero, so momentum and weight decay go on moving it.
    PyTorch gives it none, and leaves it alone. One array cannot tell the two apart, since a kept
    block has zeros too, behind a dead unit or a scale that starts at zero. So the test covers a
    whole block, and you say what the blocks are, with `model` or by their paths. Step counts are
    shared by all blocks, and go on.

    Args:
      optimizer: An Optax optimiser that updates at every step. Its state keeps its structure.
      model: An NNX model. The blocks are what its `Residual`, `LayerDrop` and `LayerStack` modules
        gate, or the branches of a network of `jaxreg.models`.
      blocks: Paths in the parameters, such as `"layers/*/mlp"`, where `*` stands for any part of
        one name. What lies under each match is one block. A tuple of paths in the list joins
        parts that share a gate, as in `[("Block_*/norm", "Block_*/mlp")]`.
      stacks: The same for parameters stacked on axis 0, where each slice is a block. `""` is the
        whole tree.

    Returns:
      An Optax optimiser. Its `init` raises `ValueError` if some of the state could not be frozen.

    Example:
      >>> import jax.numpy as jnp, optax
      >>> from jaxreg.training import freeze_dropped
      >>> sgd = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0))
      >>> optimizer = freeze_dropped(sgd, stacks="layers")
      >>> params, grads = {"layers": jnp.ones(2)}, {"layers": jnp.array([0.0, 1.0])}
      >>> optimizer.update(grads, optimizer.init(params), params)[0]["layers"].tolist()
      [0.0, -1.5]

    References:
      Huang et al., 2016. Deep Networks with Stochastic Depth. https://arxiv.org/abs/1603.09382
    """
    if model is None and blocks == () == stacks:
        raise ValueError(
            "freeze_dropped needs to know the blocks, since a kept block can have zeros in its "
            "gradient too. Pass an NNX model, or paths such as blocks='layers/*' or stacks='stack'."
        )
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> optax.OptState:
        found = _find_blocks(params, model, blocks, stacks)
        state = inner.init(params)
        is_stacked = {path: stacked for paths, stacked in found for path in paths}
        refuse_what_cannot_freeze(inner, params, state, is_stacked)
        return state

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, optax.OptState]:
        grads, kept = dict(jax.tree.leaves_with_path(updates)), dict[KeyPath, jax.Array]()
        for paths, is_stacked in _find_blocks(updates, model, blocks, stacks):
            used = (jnp.any(grads[p] != 0, range(is_stacked, grads[p].ndim)) for p in paths)
            was_kept = functools.reduce(jnp.logical_or, used)
            # Blocks come largest first, so the innermost gate rules.
            kept.update(dict.fromkeys(paths, was_kept))

        weights = {path: grad.shape for path, grad in grads.items()}

        def choose(path: KeyPath, new: jax.Array, old: jax.Array | int) -> jax.Array:
            own = weight_of(path, new, weights)
            if own not in kept:
                return new
            return jnp.where(lax.expand_dims(kept[own], range(kept[own].ndim, new.ndim)), new, old)

        updates, new_state = inner.update(updates, state, params, **extra_args)
        return (
            jax.tree.map_with_path(lambda path, new: choose(path, new, 0), updates),
            jax.tree.map_with_path(choose, new_state, state),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _find_blocks(
    params: PyTree, model: "nnx.Module | None", blocks: Patterns, stacks: Patterns
) -> list[tuple[Block, bool]]:
    """The leaves of each block, largest block first, and whether they have a layer axis."""
    shapes = {path: np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(params)}
    found = [(block, False) for block in _matches("blocks", blocks, shapes)]
    found += [(block, True) for block in _stacks(stacks, shapes)]
    found += [] if model is None else _of_model(model, shapes)
    if not found:
        raise ValueError(
            f"No block was found: model is a {type(model).__name__} with none of these parameters "
            "in a Residual, LayerDrop or LayerStack. Pass paths as blocks= or stacks=."
        )
    stacked = [block for block, is_stacked in found if is_stacked]
    found.sort(key=lambda pair: -len(pair[0]))
    return [(block, any(block <= stack for stack in stacked)) for block, _ in found]


def _stacks(stacks: Patterns, shapes: Shapes) -> Iterator[Block]:
    for block in _matches("stacks", stacks, shapes):
        lengths = {shapes[path][:1]: f"{'/'.join(_names(path))} {shapes[path]}" for path in block}
        if len(lengths) > 1 or () in lengths:
            raise ValueError(
                f"stacks={stacks!r} takes in {' and '.join(sorted(lengths.values()))}, with no "
                "common layer axis. Name only what is stacked on axis 0."
            )
        yield block


def _matches(argument: str, patterns: Patterns, shapes: Shapes) -> Iterator[Block]:
    names = _joined(shapes)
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


def _of_model(model: "nnx.Module", shapes: Shapes) -> Iterator[tuple[Block, bool]]:
    from flax import nnx

    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model is a {type(model).__name__}, not an NNX module. For Linen and other "
            "parameters, pass paths as blocks= or stacks=."
        )
    names = _joined(shapes)
    for path, module in nnx.iter_modules(model):
        for part, is_stacked in getattr(module, "_gated_blocks", dict)().items():
            prefix = "".join(f"{name}/" for name in (*path, *part))
            if block := frozenset(leaf for leaf, name in names.items() if name.startswith(prefix)):
                yield block, is_stacked


def _joined(shapes: Shapes) -> dict[KeyPath, str]:
    return {path: "".join(f"{name}/" for name in _names(path)) for path in shapes}
