"""Makes a module what a function has made of its copy.

A gate runs the function on a copy, and then chooses the arrays. `nnx.update` would write only
those, and lose a flag, a popped variable or a tie. So the result is built whole, from the copy's
structure and the chosen arrays, and each attribute that differs is set on the original. What is
unchanged is not touched, since it may belong to an outer transformation.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from jaxreg._core.key_order import KeyOrder
from jaxreg._jax.tracing import TreeDef

Path = tuple[Hashable, ...]
_FLAX_OWN = "_pytree__"  # The start of the names under which a module keeps its own books.
_WAY_OUT = "Pass that object as a further argument, or keep it in the module."


class Copy:
    """A copy of some modules, on the arrays of `state`. A function may change its `nodes`."""

    def __init__(self, nodes: object, graphdef: nnx.GraphDef[Any], state: nnx.State) -> None:
        self.nodes = nnx.merge(graphdef, state, copy=True)
        self._originals = dict(_graph_nodes(nodes))
        self._at_first = dict(_graph_nodes(self.nodes))  # Held, so that no id is used again.
        for path, node in self._at_first.items():
            if isinstance(node, nnx.Pytree):
                _restore_order(self._originals[path], node)
        self._first_paths = {id(node): path for path, node in self._at_first.items()}
        modules = (node for node in self._at_first.values() if isinstance(node, nnx.Pytree))
        self._first_attributes = [(node, _attributes(node)) for node in modules]
        self._given = dict(nnx.to_flat_state(nnx.state(self.nodes)))
        self._given_paths = {id(leaf): path for path, leaf in self._given.items()}

    def state(self) -> nnx.State:
        """Its state now. What got a new name keeps the old one, or it would count as sown."""
        flat = dict(nnx.to_flat_state(nnx.state(self.nodes)))
        return nnx.from_flat_state({self._name(path, flat): own for path, own in flat.items()})

    def refuse_single_writes(self, old: nnx.State, call: Callable[[Any], object]) -> None:
        """A Python flag always moves on, so a write that it switches off could be dropped for good.

        `call(nodes)` has run on this copy. If it set a flag, a second trace shows the rest.
        """
        if not self._has_new_flags():
            return
        given = dict(nnx.to_flat_state(old))
        once = {path for path, _ in nnx.to_flat_state(changed(old, self.state())) if path in given}

        def call_again() -> None:
            again = Copy(self.nodes, *nnx.split(self.nodes))
            before = jax.tree.map(lambda leaf: leaf, again.state())
            call(again.nodes)
            once.difference_update(dict(nnx.to_flat_state(changed(before, again.state()))))

        try:
            jax.eval_shape(call_again)
        except Exception:  # A function that cannot run twice has no later call to spoil.
            return
        if once:
            raise ValueError(
                "fn sets a Python attribute, after which it no longer writes "
                f"{'/'.join(map(str, min(once)[1:]))}. A gate could drop that one write. Make the "
                "first call without gates, or keep the flag in an nnx.Variable."
            )

    def _has_new_flags(self) -> bool:
        """Whether some attribute has changed that holds no array."""
        for node, old in self._first_attributes:
            new = _attributes(node)
            for pair in ((old.get(name), new.get(name)) for name in old.keys() | new.keys()):
                parts = () if _is_same(*pair) else jax.tree.leaves(pair, is_leaf=is_graph_node)
                if parts and not any(is_graph_node(v) or isinstance(v, jax.Array) for v in parts):
                    return True
        return False

    def _name(self, path: Path, flat: Mapping[Any, object]) -> Any:
        first = self._given_paths.get(id(flat[path]), path)
        return path if path in self._given or first in flat else first

    def write_back(self, state: nnx.State) -> None:
        """`state` is that of `self.state()`, with the arrays that the gates have chosen."""
        graphdef, own = nnx.split(self.nodes)
        flat, chosen = dict(nnx.to_flat_state(own)), dict(nnx.to_flat_state(state))
        leaves = {path: chosen[self._name(path, flat)] for path in flat}
        result = dict(_graph_nodes(nnx.merge(graphdef, nnx.from_flat_state(leaves))))
        targets = {
            id(result[path]): self._originals[self._first_paths[id(node)]]
            for path, node in _graph_nodes(self.nodes)
            if id(node) in self._first_paths
        }
        modules = [node for node in result.values() if isinstance(node, nnx.Pytree)]
        stored = set(map(id, jax.tree.leaves(state)))
        changes = [(node, _changes(node, targets, stored)) for node in modules]  # It may refuse.
        for node, changed in changes:
            target = targets.get(id(node), node)
            for name in _attributes(target).keys() - _attributes(node).keys():
                delattr(target, name)
            for name, value in changed.items():
                setattr(target, name, nnx.data(value) if _holds_state(value, stored) else value)
        for node in result.values():
            if isinstance(node, nnx.Variable) and _differs(targets.get(id(node), node), node):
                targets[id(node)].update_from_state(node)


@contextlib.contextmanager
def unchanged_modules(x: object) -> Iterator[None]:
    """`x` is gathered and never written back, so a change to a module in it would be lost."""
    modules = list(filter(is_graph_node, jax.tree.leaves(x, is_leaf=is_graph_node)))
    before = jax.tree.map(lambda leaf: leaf, modules)
    try:
        yield
    except (AttributeError, TypeError) as error:
        if modules:  # Flax's error does not say why a variable is an array.
            error.add_note(f"The variables of an NNX object in x become plain arrays. {_WAY_OUT}")
        raise
    if _differs(before, modules):
        raise ValueError(f"fn changes an NNX object in x, which a gate cannot carry. {_WAY_OUT}")


@contextlib.contextmanager
def unchanged_containers(copies: object) -> Iterator[None]:
    """Only modules and variables are written back, and not the lists or dicts around them."""
    olds, before = _flat(copies, is_graph_node)
    yield
    news, after = _flat(copies, is_graph_node)
    if before != after or not all(map(_is_same, olds, news)):
        raise ValueError(
            "fn changes a list or a dict that holds NNX objects, which a gate cannot carry. Keep "
            "the value in an nnx.Variable of a module, or return it."
        )


def changed(before: nnx.State, after: nnx.State) -> nnx.State:
    """The part of a state to write back, where the structure cannot change."""
    old, new = dict(nnx.to_flat_state(before)), nnx.to_flat_state(after)
    return nnx.from_flat_state([(path, own) for path, own in new if _differs(old.get(path), own)])


def _restore_order(original: object, copy: object) -> None:
    """A merge sorts the layers of an `nnx.Dict` or a dict. A static attribute is not copied."""
    old, new = vars(original), vars(copy)
    static = {id(value) for name, value in old.items() if new.get(name) is value}
    KeyOrder(old, lambda value: is_graph_node(value) or id(value) in static).restore(new)


def _differs(old: object, new: object) -> bool:
    """Whether two variables or arrays have other arrays or metadata. No array is read."""
    (olds, before), (news, after) = _flat(old, None), _flat(new, None)
    return before != after or list(map(id, olds)) != list(map(id, news))


def _changes(node: object, targets: Mapping[int, object], stored: set[int]) -> dict[str, object]:
    """The attributes to set on the node's original, which hold originals in their turn."""
    before, changes = _attributes(targets.get(id(node), node)), {}
    for name, value in _attributes(node).items():
        if value is before.get(name, node) and id(node) in targets:
            continue
        parts, tree = _flat(value, is_graph_node)
        parts = [targets.get(id(part), part) for part in parts]
        olds, old_tree = _flat(before.get(name, node), is_graph_node)
        if any(isinstance(part, jax.core.Tracer) and id(part) not in stored for part in parts):
            raise ValueError(
                f"fn changes the attribute {name!r} of {type(node).__name__} in a way that a gate "
                "cannot carry out. Keep that value in an nnx.Variable."
            )
        if tree != old_tree or not all(map(_is_same, olds, parts)):
            changes[name] = tree.unflatten(parts)
    return changes


def _flat(value: object, is_leaf: Callable[[object], bool] | None) -> tuple[list[object], TreeDef]:
    return jax.tree.flatten(value, is_leaf)


def _is_same(old: object, new: object) -> bool:
    return old is new or (
        isinstance(old, int | float | str) and (type(old), old) == (type(new), new)
    )


def _holds_state(value: object, stored: set[int]) -> bool:
    parts = jax.tree.leaves(value, is_leaf=is_graph_node)
    return any(is_graph_node(part) or id(part) in stored for part in parts)


def _attributes(node: object) -> dict[str, Any]:
    return {name: own for name, own in vars(node).items() if not name.startswith(_FLAX_OWN)}


def is_graph_node(value: object) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def has_graph_nodes(tree: object) -> bool:
    return any(map(is_graph_node, jax.tree.leaves(tree, is_leaf=is_graph_node)))


def _graph_nodes(root: object) -> Iterator[tuple[Path, Any]]:
    return ((path, node) for path, node in nnx.iter_graph(root) if is_graph_node(node))
