"""A plain training loop, short enough to copy."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._functional import checks
from jaxreg._functional.hints import ModelState, Params, PyTree
from jaxreg.training._step import Metrics, TrainState


def shuffled_batches(
    num_examples: int, batch_size: int, *, seed: int, start: int = 0
) -> Iterator[np.ndarray]:
    """The indices of each batch from step `start` on, without end.

    Every epoch has its own order, and leaves out what does not fill a last batch. The order
    depends on the seed and the step alone, so `start=int(state.step)` resumes a run.
    """
    steps = num_examples // checks.count("batch_size", batch_size)
    if steps == 0:
        raise ValueError(f"batch_size={batch_size} exceeds the {num_examples} examples. Lower it.")

    def epoch(number: int) -> np.ndarray:
        order = np.random.default_rng([seed, number]).permutation(num_examples)
        return order[: steps * batch_size].reshape(steps, batch_size)

    epochs = map(epoch, itertools.count(start // steps))
    return itertools.islice(itertools.chain.from_iterable(epochs), start % steps, None)


def train(
    step: Callable[
        [TrainState[Params, ModelState], PyTree], tuple[TrainState[Params, ModelState], Metrics]
    ],
    state: TrainState[Params, ModelState],
    batches: Iterable[PyTree],
    on_step: Callable[[int, Metrics], object] | None = None,
    *,
    on_state: Callable[[int, TrainState[Params, ModelState]], object] | None = None,
    every: int = 1,
) -> TrainState[Params, ModelState]:
    """Takes one step for each batch, and returns the last state.

    `on_step(number, metrics)` is called for every step, counting from 1, with NumPy values.

    `on_state(number, state)` is called after each step whose number is a multiple of `every`, to
    evaluate, save or average. It gets a copy that it may keep. The loop waits for it: that step's
    loss has been checked and reported, and the next batch is not yet drawn.

    Raises:
      FloatingPointError: If a loss is not finite. The message names the step.
    """
    every = checks.count("every", every)
    if every > 1 and on_state is None:
        raise ValueError(f"every={every} spaces the calls of on_state, which is None. Pass one.")

    def report(number: int, metrics: Any) -> None:
        metrics = jax.device_get(metrics)
        if not np.isfinite(metrics["loss"]):
            raise FloatingPointError(f"The loss is {metrics['loss']} at step {number}.")
        if on_step is not None:
            on_step(number, metrics)

    # Metrics are read one step late, so that the device never waits for the host.
    pending = None
    for number, batch in enumerate(batches, int(state.step) + 1):
        state, metrics = step(state, batch)
        if pending is not None:
            report(*pending)
        pending = number, metrics
        if on_state is not None and number % every == 0:
            report(*pending)
            pending = None
            on_state(number, _copy(state))  # The next step deletes the state that it is given.
    if pending is not None:
        report(*pending)
    return state


@jax.jit
def _copy(state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)
