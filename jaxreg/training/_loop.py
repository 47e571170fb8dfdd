"""A plain training loop, short enough to copy."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import checks
from jaxreg._core.types import Batch, ModelState, Params, PyTree
from jaxreg.training._step import Metrics, TrainState


def shuffled_batches(
    num_examples: int, batch_size: int, *, seed: int, start: int = 0
) -> Iterator[np.ndarray]:
    """The indices of the examples in each batch, for epoch after epoch.

    Every epoch has its own order, and leaves out what does not fill a last batch. The order depends
    on the seed and the step alone, so a resumed run sees the same batches as an unbroken one.

    Args:
      num_examples: The size of the data set.
      batch_size: The number of indices in each batch.
      seed: The seed of the orders.
      start: The number of batches to pass over. To resume a run, pass `int(state.step)`.

    Returns:
      An endless iterator of integer arrays of shape `(batch_size,)`.

    Example:
      >>> from jaxreg.training import shuffled_batches
      >>> batches = shuffled_batches(6, 3, seed=0)
      >>> sorted(next(batches).tolist() + next(batches).tolist())
      [0, 1, 2, 3, 4, 5]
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
    step: Callable[..., tuple[TrainState[Params, ModelState], Metrics]],
    state: TrainState[Params, ModelState],
    batches: Iterable[Batch],
    on_step: Callable[[int, Metrics], object] | None = None,
    *,
    on_state: Callable[[int, TrainState[Params, ModelState]], object] | None = None,
    every: int = 1,
    schedule: Callable[[int], PyTree] | None = None,
) -> TrainState[Params, ModelState]:
    """A plain loop: `state, metrics = step(state, batch)` for each batch.

    Args:
      step: A training step, as from `make_train_step`. Its metrics must have a `"loss"`.
      state: The state to start from. The step donates it, so use only the one that is returned.
      batches: Any iterable of batches. The loop ends when it does.
      on_step: `on_step(number, metrics)` is called for every step, with NumPy values. A run's
        first step has the number 1.
      on_state: `on_state(number, state)` is the place to evaluate, save or average. It gets a copy
        that it may keep. The loop waits for it: that step's loss has been checked and reported,
        and the next batch is not yet drawn.
      every: `on_state` is called after each step whose number is a multiple of this.
      schedule: Its result is passed on, as in `step(state, batch, schedule(n))`, where the int `n`
        is the number of steps taken so far. It runs on the host's CPU, so it can read an Optax
        schedule's value, as `jaxreg.staged` does, without waiting for an accelerator.

    Returns:
      The state after the last step.

    Raises:
      FloatingPointError: If a loss is not finite, or a parameter that would be returned or passed
        to `on_state`. The message names the step.

    Example:
      >>> import jax, optax
      >>> from jaxreg.training import init_state, make_train_step, train
      >>> def loss_fn(w, model_state, key, target):
      ...     return (w - target) ** 2, (model_state, {})
      >>> optimizer = optax.sgd(0.25)
      >>> state = init_state(jax.random.key(0), 0.0, optimizer)
      >>> show = lambda number, metrics: print(number, metrics["loss"])
      >>> state = train(make_train_step(loss_fn, optimizer), state, [4.0, 4.0], show)
      1 16.0
      2 4.0
    """
    every = checks.count("every", every)
    if every > 1 and on_state is None:
        raise ValueError(f"every={every} spaces the calls of on_state, which is None. Pass one.")

    def report(number: int, metrics: Metrics) -> None:
        metrics = jax.device_get(metrics)
        if not np.isfinite(metrics["loss"]):
            raise FloatingPointError(f"The loss is {metrics['loss']} at step {number}.")
        if on_step is not None:
            on_step(number, metrics)

    # Metrics are read one step late, so that the device never waits for the host.
    pending = None
    for number, batch in enumerate(batches, int(state.step) + 1):
        args = () if schedule is None else (_on_host(schedule, number - 1),)
        state, metrics = step(state, batch, *args)
        if pending is not None:
            report(*pending)
        pending = number, metrics
        if on_state is not None and number % every == 0:
            report(*pending)
            pending = None
            require_finite(state.params, number)
            on_state(number, _copy(state))  # The next step deletes the state that it is given.
    if pending is not None:
        report(*pending)
        require_finite(state.params, number)
    return state


def _on_host(schedule: Callable[[int], PyTree], taken: int) -> PyTree:
    platforms = jax.config.values["jax_platforms"]  # JAX_PLATFORMS may leave the CPU out.
    with jax.default_device("cpu" if not platforms or "cpu" in platforms else None):
        return schedule(taken)


def require_finite(params: PyTree, number: int) -> None:
    if not all(map(_is_finite, jax.tree.leaves(params))):
        raise FloatingPointError(f"The parameters are not finite after step {number}.")


@jax.jit
def _is_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


@jax.jit
def _copy(state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)
