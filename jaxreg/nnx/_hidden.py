"""Refusing a stored function that reaches NNX variables by itself.

NNX stores a function as it is, so inside a transformation the function still holds the original
module and not its copy. Those parameters get a gradient of zero, and nothing fails.

The search follows what a function can read without being given it: its closure, its defaults, the
globals that its code loads, and what those hold. Of an object, a class or a Python module, only the
attributes that some code on the way names are followed. So a function may read a setting from an
object that also holds the model.
"""

import contextlib
import dis
import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType

import jax
import numpy as np
from flax import nnx

# Their own code never names a user's module, though their wrappers may hold one.
_LIBRARIES = {"jax", "jaxlib", "flax", "numpy", "jaxreg", *sys.stdlib_module_names}
_PLAIN = str | bytes | int | float | None | np.ndarray | jax.Array


def refuse_hidden_variables(argument: str, fn: object) -> None:
    """`fn` is what a module stores under the name `argument`."""
    if isinstance(fn, nnx.Module) or not callable(fn):
        return
    # NNX does see the arguments of JAX's own partial, which is a pytree.
    found = _Search().first_with_variables(fn.func if type(fn) is jax.tree_util.Partial else fn)
    if found is not None:
        raise ValueError(
            f"{argument} is a function that reaches a {type(found).__name__} by itself, as through "
            "a closure, a global, a default or a partial. NNX cannot see its variables there, so "
            "they would get no gradient. Pass a module that holds it, or use the function "
            "jaxreg.nnx.residual or layer_drop, which takes the module as an argument."
        )


class _Search:
    def __init__(self) -> None:
        self._names = {"__call__"}  # The attributes that the code found so far may read.

    def first_with_variables(self, root: object) -> object:
        """Code that is found late may name an attribute of an earlier object, hence the rounds."""
        while True:
            known = len(self._names)
            found = next(filter(_has_variables, self._reached(root)), None)
            if found is not None or len(self._names) == known:
                return found

    def _reached(self, root: object) -> Iterator[object]:
        seen: dict[int, object] = {}
        waiting = [root]
        while waiting:
            value = waiting.pop()
            if not isinstance(value, _PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                yield value
                waiting.extend(self._held_by(value))

    def _held_by(self, value: object) -> Iterable[object]:
        if isinstance(value, FunctionType):
            return self._read_by(value)
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, dict | nnx.State):
            return list(value.values())
        if isinstance(value, list | tuple | set | frozenset | deque):
            return value
        return self._attributes(value)

    def _read_by(self, fn: FunctionType) -> Iterator[object]:
        yield from (fn.__defaults__, fn.__kwdefaults__, vars(fn))
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is not yet filled.
                yield cell.cell_contents
        if not _is_library(fn.__globals__.get("__name__")):
            loaded, named = _names_in(fn.__code__)
            self._names |= named
            yield from (fn.__globals__.get(name) for name in loaded)

    def _attributes(self, value: object) -> Iterator[object]:
        if isinstance(value, ModuleType | type):
            if _is_library(value.__module__ if isinstance(value, type) else value.__name__):
                return
        elif callable(value):  # A wrapper, such as a jitted function, may call all that it holds.
            yield getattr(value, "__dict__", None)
        for name in tuple(self._names):
            attribute = inspect.getattr_static(value, name, None)  # It runs no user's code.
            if isinstance(attribute, MemberDescriptorType) and not isinstance(value, type):
                attribute = getattr(value, name, None)  # A slot.
            yield attribute


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that `code` loads, and the attributes that it may read, by `getattr` too."""
    loaded = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    named = {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))}
    for inner in filter(inspect.iscode, code.co_consts):
        inner_loaded, inner_named = _names_in(inner)
        loaded |= inner_loaded
        named |= inner_named
    return frozenset(loaded), frozenset(named)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _has_variables(value: object) -> bool:
    if isinstance(value, nnx.Pytree):
        return any(isinstance(node, nnx.Variable) for _, node in nnx.iter_graph(value))
    return isinstance(value, nnx.Variable)
