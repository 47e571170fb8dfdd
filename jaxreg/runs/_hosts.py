"""Acting together when a run spans several devices or processes."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

# Hosts must stop at the same step, and asking each other costs a round trip.
_STEPS_BETWEEN_POLLS = 8


def data_mesh() -> Mesh | None:
    return Mesh(np.array(jax.devices()), ("data",)) if jax.device_count() > 1 else None


def _largest(value: int) -> int:
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


class Interrupted(InterruptedError):
    """A signal stopped the run between two steps."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


class StopRequest:
    """Holds SIGTERM and Ctrl-C back until the run can save. A second one acts at once."""

    def __init__(self) -> None:
        self._received = 0
        self.agreed = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, frame: Any) -> None:
            self._received = number
            signal.signal(number, signal.SIG_DFL)

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
        # Where calls nest, a signal that has come once is not held back again.
        previous = {n: signal.signal(n, note) for n in numbers if n != self._received}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def agree(self) -> bool:
        """Whether any host has had a signal. Every host must call it."""
        self.agreed = _largest(self._received)
        return bool(self.agreed)

    def poll(self, step: int) -> bool:
        due = jax.process_count() == 1 or step % _STEPS_BETWEEN_POLLS == 0
        return self.agree() if due else bool(self.agreed)
