"""The types of the public functions, for editors and type checkers."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np

if TYPE_CHECKING:
    from typing_extensions import TypeVar  # Python has defaults only from 3.13.

    # The stream: a function takes `X | Host` and returns `X`, so NumPy input gives a JAX array.
    X = TypeVar("X", default=jax.Array)
    # A bare `TrainState` stays a valid type.
    Params = TypeVar("Params", default=Any)
    ModelState = TypeVar("ModelState", default=Any)
    # What a module was built with, which decides what its call returns.
    HasAux = TypeVar("HasAux", Literal[False], Literal[True], bool, default=Literal[False])
else:
    from typing import TypeVar

    X, HasAux = TypeVar("X"), TypeVar("HasAux")
    Params, ModelState = TypeVar("Params"), TypeVar("ModelState")
Aux = TypeVar("Aux")
State = TypeVar("State")

Key = jax.Array | None
Host = np.ndarray | np.generic | float
PyTree = Any  # Python's types cannot say what JAX has registered.
Stream = PyTree  # What passes through a gate: an array, or a pytree of arrays.
BranchState = PyTree  # What a branch may change, and a dropped one keeps.
WithState = tuple[PyTree, BranchState]  # An output, and the state after it.
Batch = PyTree  # Arrays with the examples on axis 0.
Args = tuple[PyTree, ...]
Kwargs = Mapping[str, PyTree]
Fn = Callable[..., object]
FnWithAux = Callable[..., tuple[object, Aux]]
StatefulWithAux = Callable[..., tuple[tuple[object, Aux], object]]
Shortcut = Callable[..., PyTree] | PyTree | None
