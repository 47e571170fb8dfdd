"""File work that one process does for all."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def on_first_host(fn: Callable[[], Any]) -> Any:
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


def _broadcast(value: Any) -> Any:
    text = json.dumps(value).encode()
    # Each size compiles a program of its own, so there are few of them.
    size = int(_first(np.int32(1 << len(text).bit_length())))
    return json.loads(_first(np.frombuffer(text.ljust(size)[:size], np.uint8)).tobytes())


def _first(array: Any) -> np.ndarray:
    # Between CPU processes, JAX 0.12.1's `broadcast_one_to_all` can hang after a save.
    return multihost_utils.process_allgather(array)[0]
