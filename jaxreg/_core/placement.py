"""Several devices and hosts: placing arrays on a mesh, and work that one process does for all."""

import json
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg._core.types import Batch, PyTree, State
from jaxreg._jax.tracing import is_key

Result = TypeVar("Result")


def place(leaf: PyTree, sharding: NamedSharding) -> PyTree:
    """`leaf` with that sharding. On several hosts, each holds all of `leaf` and places its part."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(sharding=sharding)
    if getattr(leaf, "sharding", None) == sharding:
        return leaf
    if sharding.is_fully_addressable or not getattr(leaf, "is_fully_addressable", True):
        return jax.device_put(leaf, sharding)
    # device_put would compare the value across hosts, which costs a round trip.
    if is_key(leaf):
        data = place(jax.random.key_data(leaf), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return jax.make_array_from_callback(np.shape(leaf), sharding, np.asarray(leaf).__getitem__)


def place_state(state: State, mesh: Mesh) -> State:
    """Keeps the partition of each array that has one, and replicates the others."""

    def keep_or_replicate(leaf: PyTree) -> PyTree:
        own = getattr(leaf, "sharding", None)
        spec = own.spec if isinstance(own, NamedSharding) else PartitionSpec()
        return place(leaf, NamedSharding(mesh, spec))

    return jax.tree.map(keep_or_replicate, state)


def place_batch(batch: Batch, mesh: Mesh, axes: tuple[str, ...]) -> Batch:
    """Splits the first axis of each array, and replicates scalars."""
    shards = math.prod(mesh.shape[axis] for axis in axes)

    def split(leaf: PyTree) -> PyTree:
        own, shape = getattr(leaf, "sharding", None), np.shape(leaf)
        if isinstance(own, NamedSharding) and own.mesh == mesh and not own.is_fully_replicated:
            return leaf
        if shape and shape[0] % shards:
            raise ValueError(
                f"A batch of {shape[0]} cannot be split between {shards} devices. "
                f"Use a multiple of {shards}."
            )
        return place(leaf, NamedSharding(mesh, PartitionSpec(axes) if shape else PartitionSpec()))

    return jax.tree.map(split, batch)


def on_first_host(fn: Callable[[], Result]) -> Result:
    """Runs `fn` in process 0 alone, and gives every process its result, which JSON must hold.

    If it fails, all processes raise, so that none waits.
    """
    if jax.process_count() == 1:
        return fn()
    outcome: dict[str, Any] = {}
    try:
        if jax.process_index() == 0:
            outcome = {"result": fn()}
    except Exception as error:
        _broadcast({"error": str(error)})
        raise
    outcome = _broadcast(outcome)
    if "error" in outcome:
        raise OSError(f"Process 0 failed: {outcome['error']}")
    return outcome["result"]


def _broadcast(value: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(value).encode()
    # Each size compiles a program of its own, so there are few of them.
    size = int(_first(np.int32(1 << len(text).bit_length())))
    return json.loads(_first(np.frombuffer(text.ljust(size)[:size], np.uint8)).tobytes())


def _first(array: np.ndarray | np.generic) -> np.ndarray:
    # Between CPU processes, JAX 0.12.1's `broadcast_one_to_all` can hang after a save.
    return multihost_utils.process_allgather(array)[0]
