"""Saving and restoring a `TrainState` with Orbax."""

import functools
import io
import json
import os
import warnings
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxreg._core import checks
from jaxreg._core.files import Damaged, url_scheme
from jaxreg._core.placement import on_first_host
from jaxreg._core.types import PyTree, State
from jaxreg._jax.tracing import is_key
from jaxreg.training import _steps
from jaxreg.training._loop import require_finite

Leaf = Any  # A JAX or NumPy array, a key, or the shape and dtype of one.
Arrays = dict[str, Leaf]


class Checkpoints:
    """A folder of checkpoints. Use it in a `with` statement, or call `close`.

    A checkpoint appears whole or not at all, and earlier ones are removed only after that. On
    several hosts, every process makes the same calls.

    Args:
      directory: The folder, which is created if need be. `~` is your home. Give a URL as a string.
      keep: How many of the latest intact steps to keep. None keeps them all.
      read_only: True to read a folder that another run is writing, and change nothing in it.

    Example:
      >>> import tempfile, jax, optax
      >>> from jaxreg.training import Checkpoints, init_state
      >>> state = init_state(jax.random.key(0), {"w": 1.0}, optax.sgd(0.1))
      >>> with tempfile.TemporaryDirectory() as folder, Checkpoints(folder) as checkpoints:
      ...     checkpoints.save(state._replace(step=state.step + 5), {"accuracy": 0.9})
      ...     restored, info = checkpoints.restore(state)
      >>> int(restored.step), info
      (5, {'accuracy': 0.9})
    """

    def __init__(
        self, directory: str | os.PathLike[str], *, keep: int | None = 2, read_only: bool = False
    ) -> None:
        from jaxreg.training._orbax import Store  # It takes a second to import.

        self._keep = None if keep is None or read_only else checks.count("keep", keep)
        self._read_only, path = read_only, os.fspath(directory)
        if "://" not in path:
            if url_scheme(path):
                raise ValueError(f"{path} is a URL that has lost a slash. Pass it as a string.")
            path = os.path.abspath(os.path.expanduser(path))
        self._directory = epath.Path(path)
        if not read_only:
            on_first_host(lambda: self._directory.mkdir(parents=True, exist_ok=True))
        self._store = Store(self._directory)
        self._has_joined = False  # Whether it has saved or restored a step of the folder's run.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees Orbax's resources. Every save has finished by then."""
        self._store.close()

    @property
    def latest_step(self) -> int | None:
        """The highest step in the folder now, or None if there is none."""
        return max(_steps.listed(self._directory), default=None)

    @property
    def latest_info(self) -> _steps.Json:
        """The `info` of the newest intact step, or None. Unlike `restore`, it needs no model."""
        folders = (self._directory / str(step) for step in reversed(_steps.listed(self._directory)))
        return next((header["info"] for header, _ in map(_steps.inspect, folders) if header), None)

    def save(self, state: PyTree, info: _steps.Json = None) -> None:
        """Stores `state` under its step.

        A folder holds one run. To go back to an earlier step of it, call `rewind` first.

        Args:
          state: A `TrainState`.
          info: Any value that JSON can hold. `restore` gives it back.

        Raises:
          FloatingPointError: If a parameter is not finite. Nothing is written.
          OSError: If the folder has this step, a later one or another run, if it is `read_only`,
            or if the write fails.
        """
        self._require_writable()
        step, arrays = checks.count("state.step", int(state.step), 0), _named(state)
        require_finite(state.params, step)
        # Orbax cannot store an array of size zero.
        empty = {name: array.shape for name, array in arrays.items() if not array.size}
        stored = {name: _storable(a) for name, a in arrays.items() if name not in empty}
        header = {"format": _steps.FORMAT, "info": info, "empty": empty}
        json.dumps(header)  # Fails before anything is written, and in every process.
        try:
            if not self._has_joined and "key" in stored:
                self._refuse_another_run(stored)
            on_first_host(lambda: self._make_room(step))
            self._store.write(self._directory / str(step), stored, header)
        except (OSError, ValueError) as error:
            raise OSError(
                f"Could not save step {step} in {self._directory}; earlier checkpoints are "
                f"intact. {_cause(error)}"
            ) from error
        self._has_joined = True
        if self._keep:
            prune = functools.partial(_steps.prune, self._directory, step, self._keep)
            for message in on_first_host(prune):
                warnings.warn(message, stacklevel=2)

    def rewind(self, step: int) -> None:
        """Goes back to `step`, so that `restore` and `save` pass over all later steps.

        Nothing is deleted: each later step is renamed to `STEP.rewound`, and stays there.

        Args:
          step: The last step that still counts. The folder need not have it.
        """
        self._require_writable()
        step = checks.count("step", int(step), 0)
        on_first_host(lambda: _steps.rewind(self._directory, step))

    def _require_writable(self) -> None:
        if self._read_only:
            raise io.UnsupportedOperation(f"{self._directory} was opened with read_only=True.")

    def _refuse_another_run(self, arrays: Arrays) -> None:
        """A run keeps its key and its shapes. Another would prune this one's steps as its own."""
        step = on_first_host(lambda: _steps.newest_intact(self._directory))
        if step is None:
            return
        folder, key = self._directory / str(step), arrays["key"]
        difference = _difference(self._store.shapes(folder), arrays)
        if difference is None:
            found = self._store.read(folder, {"key": np.zeros(key.shape, key.dtype)})["key"]
            if np.array_equal(found, key):
                return
        raise FileExistsError(
            f"Its step {step} is of another run: {difference or 'it has another key'}. Give a new "
            "run a new folder. To go on from that step with such a change, restore it through "
            "these Checkpoints first."
        )

    def _make_room(self, step: int) -> None:
        """Checks that saving `step` overwrites nothing, and that `restore` would find it."""
        folder, steps = self._directory / str(step), _steps.listed(self._directory)
        if step in steps and not _steps.inspect(folder)[1]:
            raise FileExistsError(f"Step {step} already exists.")
        if steps and steps[-1] > step:
            raise FileExistsError(
                f"It has step {steps[-1]}, which restore would take instead. Give a new run a new "
                f"folder. To go back on purpose, call rewind({step}) first, which keeps the later "
                "steps under other names."
            )
        _steps.remove_unfinished(self._directory)
        if step in steps:
            _steps.set_aside(folder)

    def restore(self, like: State) -> tuple[State, _steps.Json]:
        """Reads the newest intact checkpoint.

        A damaged step that is passed over gives a warning and, unless `read_only`, is renamed to
        `STEP.damaged`.

        Args:
          like: A state that gives the structure, the dtypes and the placement, such as a fresh one
            from `init_state`. The number of devices need not be the one that saved.

        Returns:
          `(state, info)`, or `(like, None)` if there is no checkpoint.

        Raises:
          ValueError: If every step is damaged, or the newest is of another model.
        """
        damaged: dict[int, str] = {}
        while True:
            # Listed afresh each time, since a writer may replace a step while it is being read.
            steps = on_first_host(lambda: _steps.listed(self._directory))
            step = max(set(steps) - set(damaged), default=None)
            if step is None:
                break
            try:
                arrays, info = self._read(self._directory / str(step), _named(like))
            except Damaged as error:
                damaged[step] = str(error)
                continue
            state = _rebuilt(like, arrays)
            self._pass_over({s: cause for s, cause in damaged.items() if s > step}, step)
            self._has_joined = True
            return state, info
        if damaged:
            causes = "; ".join(f"step {step}: {cause}" for step, cause in damaged.items())
            raise ValueError(
                f"Every checkpoint in {self._directory} is damaged ({causes}). Nothing was "
                "changed. Put back a copy, or start again in a new folder."
            )
        return like, None

    def _pass_over(self, damaged: dict[int, str], restored: int) -> None:
        for step, cause in damaged.items():
            if not self._read_only:
                on_first_host(functools.partial(_steps.set_aside, self._directory / str(step)))
            warnings.warn(
                f"Step {step} in {self._directory} is damaged: {cause}. Its files are kept, and "
                f"step {restored} is used.",
                stacklevel=3,
            )

    def _read(self, folder: epath.Path, wanted: Arrays) -> tuple[Arrays, _steps.Json]:
        header, damage = on_first_host(lambda: _steps.inspect(folder))
        if damage:
            raise Damaged(damage)
        filled = {name: leaf for name, leaf in wanted.items() if leaf.size}
        try:
            difference = _difference(self._store.shapes(folder) | header["empty"], wanted)
            arrays = {} if difference else self._store.read(folder, filled)
        except Exception as error:  # Orbax raises a bare Exception for an unreadable array.
            if header["format"] == 1:  # It has no checksums, so this is how its damage shows.
                raise Damaged(f"state/ cannot be read ({_cause(error)})") from error
            _steps.verified_header(folder)  # Raises if a writer has removed the step meanwhile.
            raise ValueError(f"Could not read {folder}. {_cause(error)}") from error
        if difference:
            raise ValueError(
                f"Step {folder.name} in {self._directory} is of another model or optimiser: "
                f"{difference}."
            )
        empty = {name: np.zeros(wanted[name].shape, wanted[name].dtype) for name in header["empty"]}
        return arrays | empty, header["info"]


def _difference(shapes: dict[str, tuple[int, ...]], wanted: Arrays) -> str | None:
    for name, leaf in wanted.items():
        if name not in shapes:
            return f"it lacks {name}"
        if tuple(shapes[name]) != leaf.shape:
            return f"{name} has shape {tuple(shapes[name])}, not {leaf.shape}"
    return next((f"it also has {name}" for name in shapes if name not in wanted), None)


def _cause(error: Exception) -> str:
    """The message on one line, less TensorStore's source locations."""
    return " ".join(str(error).split(" [")[0].split())


def _named(tree: PyTree) -> Arrays:
    """Leaves by path, with keys as their raw data. These names are part of the stored format."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name in arrays:
            raise ValueError(f"Two leaves of the state have the path {name}. Rename one.")
        leaf = leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf)
        arrays[name] = _key_data(leaf) if is_key(leaf) else leaf
    return arrays


def _key_data(key: Leaf) -> Leaf:
    if isinstance(key, jax.ShapeDtypeStruct):
        return jax.eval_shape(jax.random.key_data, key).update(sharding=key.sharding)
    return jax.random.key_data(key)


def _storable(array: Leaf) -> Leaf:
    """Orbax refuses an array that only this process has. Of a NumPy array it saves process 0's."""
    is_local = jax.process_count() > 1 and getattr(array, "is_fully_addressable", True)
    return np.asarray(array) if is_local or isinstance(array, np.generic) else array


def _rebuilt(like: PyTree, arrays: Arrays) -> PyTree:
    """`arrays` with the structure, dtypes and placement of `like`."""
    leaves, tree = jax.tree.flatten(like)
    restored = []
    for leaf, (name, wanted) in zip(leaves, _named(like).items(), strict=True):
        array = _placed(_cast(name, arrays[name], wanted.dtype), wanted)
        if is_key(leaf):
            impl = jax.random.key_impl(jnp.zeros((), leaf.dtype))
            array = jax.random.wrap_key_data(array, impl=impl)
        restored.append(array)
    return jax.tree.unflatten(tree, restored)


def _cast(name: str, array: Leaf, dtype: np.dtype) -> Leaf:
    """Floats may round, but no value may overflow, wrap or lose a part."""
    if array.dtype == dtype:
        return array
    xp = array.__array_namespace__()
    if not jnp.iscomplexobj(array) or jnp.issubdtype(dtype, jnp.complexfloating):
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
        is_float = jnp.issubdtype(dtype, jnp.inexact)
        if (xp.isfinite(cast) == xp.isfinite(array) if is_float else cast == array).all():
            return cast
    raise ValueError(
        f"{name} was saved as {array.dtype}, with values that {dtype} cannot hold. "
        f"Restore it as {array.dtype}."
    )


def _placed(array: Leaf, like: Leaf) -> jax.Array:
    sharding = getattr(like, "sharding", None)
    if sharding is None:
        return jnp.asarray(array)
    if getattr(like, "committed", True):
        return jax.device_put(array, sharding)
    # An array that is free to move to a mesh stays free.
    with jax.default_device(next(iter(sharding.device_set))):
        return jnp.asarray(array)
