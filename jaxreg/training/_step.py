"""The training step."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxreg._core import checks
from jaxreg._core.checks import AxisName
from jaxreg._core.placement import place_batch, place_state
from jaxreg._core.types import Args, Batch, ModelState, Params, PyTree
from jaxreg._cpu import call_rewritten, call_with_fast_scans
from jaxreg.training._optax import evaluated_params, extra_arguments

Metrics = dict[str, PyTree]
# loss_fn(params, model_state, key, batch, *args[, step]) -> (loss, (model_state, metrics))
LossFn = Callable[..., tuple[jax.Array, tuple[PyTree, Metrics | None]]]
# objective(model, batch, *args[, step]) -> loss, or (loss, metrics)
Objective = Callable[..., jax.Array | tuple[jax.Array, Metrics]]
# The gradient, the model's new state, and the metrics.
Evaluation = tuple[PyTree, PyTree, Metrics]


def needs_step(fn: Callable[..., object], num_args: int) -> bool:
    """Whether `fn` requires a `step` after that many arguments. One with a default is its own."""
    parameters = inspect.signature(fn).parameters
    step = parameters.get("step")
    if step is None or step.default is not step.empty:
        return False
    is_last = step.kind is step.POSITIONAL_OR_KEYWORD and "step" in list(parameters)[num_args:]
    return is_last or step.kind is step.KEYWORD_ONLY


def layout(tree: PyTree) -> tuple[object, list[tuple[int, ...]]]:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


class TrainState(NamedTuple, Generic[Params, ModelState]):
    """All that a run needs to go on, as a named tuple. `init_state` makes the first one.

    Attributes:
      step: The number of steps taken so far.
      key: The run's PRNG key. It never changes: each step folds its number into it.
      params: The parameters that are trained.
      opt_state: The optimiser's state.
      model_state: The rest of the model's state, such as batch statistics, or None.

    Example:
      >>> import jax, optax
      >>> from jaxreg.training import init_state
      >>> state = init_state(jax.random.key(0), {"w": 1.0}, optax.sgd(0.1))
      >>> float(state._replace(params={"w": 2.0}).params["w"])
      2.0
    """

    step: jax.Array
    key: jax.Array
    params: Params
    opt_state: optax.OptState
    model_state: ModelState


class TrainStep(Protocol):
    """What `make_train_step` returns: a jitted function."""

    def __call__(
        self, state: TrainState[Params, ModelState], batch: Batch, *args: PyTree
    ) -> tuple[TrainState[Params, ModelState], Metrics]: ...

    def lower(self, state: TrainState, batch: Batch, *args: PyTree) -> jax.stages.Lowered: ...

    def trace(self, state: TrainState, batch: Batch, *args: PyTree) -> jax.stages.Traced: ...


def init_state(
    key: jax.Array,
    params: Params,
    optimizer: optax.GradientTransformation,
    model_state: ModelState | None = None,
) -> TrainState[Params, ModelState]:
    """The state before the first step.

    It holds copies, so your own arrays stay valid when the step donates the state.

    Args:
      key: The PRNG key from which every step gets its own.
      params: The parameters to train: any pytree of arrays.
      optimizer: The Optax optimiser that the step will use.
      model_state: The rest of the model's state, such as batch statistics.

    Returns:
      A `TrainState` at step 0.

    Example:
      >>> import jax, optax
      >>> from jaxreg.training import init_state
      >>> state = init_state(jax.random.key(0), {"w": 1.0}, optax.sgd(0.1))
      >>> int(state.step), float(state.params["w"])
      (0, 1.0)
    """
    state: TrainState = TrainState(
        jnp.int32(0), checks.key(key), params, optimizer.init(params), model_state
    )
    return jax.tree.map(_strong_copy, state)


def _strong_copy(value: ArrayLike) -> jax.Array:
    # A weak type would turn strong in the first step, and make the second compile again.
    leaf = jnp.array(value, copy=True)
    return leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf


def make_train_step(
    loss_fn: LossFn,
    optimizer: optax.GradientTransformation,
    mesh: Mesh | None = None,
    accumulate: int = 1,
    *,
    batch_axis: str | tuple[str, ...] | None = None,
    weight: Callable[[Batch], ArrayLike] | None = None,
) -> TrainStep:
    """Builds the jitted `step(state, batch, *args) -> (state, metrics)`, which donates the state.

    Every array in `batch` has the examples on axis 0. Further arguments, such as a staged rate or
    a table of class weights, reach the loss whole.

    Args:
      loss_fn: `loss_fn(params, model_state, key, batch, *args) -> (loss, (model_state, metrics))`,
        where `metrics` is a dict. The step adds `"loss"` to it, and keeps the old `model_state` if
        the loss is not finite. If the function has a last parameter called `step`, with no
        default, it gets the number of steps taken so far. That is a traced integer from 0, as an
        Optax schedule takes it.
      optimizer: An Optax optimiser. One that evaluates the loss again, as a line search, SAM or
        Sophia does, gets the step's own batch and key.
      mesh: Devices to train on. The step splits each batch between them, keeps the shardings of
        arrays that are already on the mesh, and replicates the rest. On several hosts, give each
        the same whole batch, or a global `jax.Array`.
      accumulate: The number of micro-batches. Each has a key of its own; the update uses their
        mean gradient, and metrics are their mean. Micro-batch `i` is `batch[i::accumulate]`.
      batch_axis: The mesh axis that splits the batch. The default is the first.
      weight: `weight(micro_batch)` is what the loss divides by, such as the number of tokens that
        are not padding. With it the means over micro-batches are weighted, and so equal those of
        the whole batch. The default is equal weights.

    Returns:
      The step. It deletes the state that you pass, so use only the one that it returns.

    Example:
      >>> import jax, optax
      >>> from jaxreg.training import init_state, make_train_step
      >>> def loss_fn(w, model_state, key, target):
      ...     return (w - target) ** 2, (model_state, {})
      >>> optimizer = optax.sgd(0.25)
      >>> state = init_state(jax.random.key(0), 0.0, optimizer)
      >>> state, metrics = make_train_step(loss_fn, optimizer)(state, 4.0)
      >>> float(metrics["loss"]), float(state.params)
      (16.0, 2.0)
    """
    accumulate = checks.count("accumulate", accumulate)
    update = optax.with_extra_args_support(optimizer).update
    pass_step = needs_step(loss_fn, 4)

    def step(state: TrainState, batch: Batch, *args: PyTree) -> tuple[TrainState, Metrics]:
        key = jax.random.fold_in(state.key, state.step)
        number = {"step": state.step} if pass_step else {}

        def gradient(params: PyTree, old: PyTree, key: jax.Array, batch: Batch) -> Evaluation:
            def loss(params: PyTree) -> tuple[jax.Array, tuple[PyTree, Metrics]]:
                return _checked(loss_fn(params, old, key, batch, *args, **number), old)

            # On a CPU, XLA's own convolutions are slow inside the loop over micro-batches.
            fast = loss if accumulate == 1 else lambda p: call_rewritten(lambda: loss(p))
            grads, (model_state, metrics) = call_with_fast_scans(
                lambda: jax.grad(fast, has_aux=True)(params)
            )
            return grads, model_state, metrics

        def evaluate(params: PyTree) -> Evaluation:
            if accumulate == 1:
                return gradient(params, state.model_state, key, batch)
            return _accumulated(gradient, params, state.model_state, key, batch, accumulate, weight)

        grads, model_state, metrics = evaluate(evaluated_params(state.params, state.opt_state))
        extra = extra_arguments(
            state.opt_state,
            metrics["loss"],
            grads,
            loss_at=lambda params: evaluate(params)[2]["loss"],
            gradient_at=lambda params: evaluate(params)[0],
        )
        updates, opt_state = update(grads, state.opt_state, state.params, **extra)
        params = optax.apply_updates(state.params, updates)
        return TrainState(state.step + 1, state.key, params, opt_state, model_state), metrics

    if mesh is None:
        return jax.jit(step, donate_argnums=0)
    return _ShardedStep(step, mesh, batch_axis)


class _ShardedStep:
    """A jitted step that places its arguments first. It has `lower` and `trace`, as `jit` has."""

    def __init__(self, step: Callable[..., PyTree], mesh: Mesh, batch_axis: AxisName) -> None:
        axes = mesh.axis_names[:1] if batch_axis is None else batch_axis
        self._axes = (axes,) if isinstance(axes, str) else tuple(axes)
        if not set(self._axes) <= set(mesh.axis_names):
            raise ValueError(f"batch_axis={batch_axis!r} is not among {mesh.axis_names}. Use one.")
        self._step, self._mesh = step, mesh
        self._jitted: dict[object, jax.stages.Wrapped] = {}

    def __call__(
        self, state: TrainState, batch: Batch, *args: PyTree
    ) -> tuple[TrainState, Metrics]:
        return self._apply("__call__", state, batch, args)

    def lower(self, state: TrainState, batch: Batch, *args: PyTree) -> jax.stages.Lowered:
        return self._apply("lower", state, batch, args)

    def trace(self, state: TrainState, batch: Batch, *args: PyTree) -> jax.stages.Traced:
        return self._apply("trace", state, batch, args)

    def _apply(self, method: str, state: TrainState, batch: Batch, args: Args) -> Any:
        state, args = place_state((state, args), self._mesh)
        batch = place_batch(batch, self._mesh, self._axes)
        leaves, tree = jax.tree.flatten(state)
        shardings = tuple(leaf.sharding for leaf in leaves)
        if (tree, shardings) not in self._jitted:
            # Left to itself, the compiler may return the state sharded differently.
            self._jitted[tree, shardings] = jax.jit(
                self._step,
                donate_argnums=0,
                out_shardings=(jax.tree.unflatten(tree, shardings), None),
            )
        with jax.set_mesh(self._mesh):
            return getattr(self._jitted[tree, shardings], method)(state, batch, *args)


def _checked(result: PyTree, old_state: PyTree) -> tuple[jax.Array, tuple[PyTree, Metrics]]:
    """What `loss_fn` returned, with the loss among the metrics."""
    match result:
        case (loss, (state, dict() | None as metrics)):
            if layout(state) == layout(old_state):
                state = jax.tree.map(functools.partial(_if_finite, loss), state, old_state)
            return loss, (state, {**(metrics or {}), "loss": loss})
    raise TypeError("loss_fn must return (loss, (model_state, metrics)), with a dict of metrics.")


def _if_finite(loss: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """`optax.apply_if_finite` guards only the parameters, and one NaN would stay in an average."""
    dtype = jax.typeof(new).dtype
    if new is old or not jnp.issubdtype(dtype, jnp.inexact):
        return new
    return jnp.where(jnp.isfinite(loss), new, jnp.asarray(old, dtype))


def _accumulated(
    gradient: Callable[[PyTree, PyTree, jax.Array, PyTree], Evaluation],
    params: PyTree,
    model_state: PyTree,
    key: jax.Array,
    batch: Batch,
    parts: int,
    weight: Callable[[Batch], ArrayLike] | None,
) -> Evaluation:
    """The weighted mean of `gradient(params, model_state, key, micro_batch)`."""
    _check_lengths(batch, parts)

    def micro_batch(index: jax.Array) -> Batch:
        # Interleaved, so that every device has its share of every micro-batch already.
        return jax.tree.map(
            lambda a: a.reshape(-1, parts, *a.shape[1:])[:, index] if a.ndim else a, batch
        )

    def share_of(value: jax.Array, share: jax.Array) -> jax.Array:
        # A mean over no tokens is NaN, even times zero.
        wide = value.astype(checks.at_least_float32(value.dtype))
        return jnp.where(share == 0, 0, share.astype(wide.dtype) * wide)

    def add(carry: PyTree, part: tuple[jax.Array, jax.Array]) -> tuple[PyTree, Metrics]:
        (total, model_state), (index, share) = carry, part
        own_key = jax.random.fold_in(key, index)
        grads, model_state, metrics = gradient(params, model_state, own_key, micro_batch(index))
        total = jax.tree.map(lambda t, g: t + share_of(g, share), total, grads)
        return (total, model_state), jax.tree.map(
            lambda m: share_of(jnp.asarray(m), share), metrics
        )

    indices, shares = jnp.arange(parts), jnp.full(parts, 1 / parts)
    if weight is not None:
        weights = lax.map(lambda index: _scalar_weight(weight(micro_batch(index))), indices)
        shares = jnp.where(weights.any(), weights / weights.sum(), shares)
    zeros = jax.tree.map(lambda p: jnp.zeros_like(p, checks.at_least_float32(p.dtype)), params)
    (total, model_state), metrics = lax.scan(add, (zeros, model_state), (indices, shares))
    grads = jax.tree.map(lambda t, p: t.astype(p.dtype), total, params)
    return grads, model_state, jax.tree.map(lambda values: values.sum(0), metrics)


def _check_lengths(batch: Batch, parts: int) -> None:
    lengths = {len(leaf): path for path, leaf in jax.tree.leaves_with_path(batch) if leaf.ndim}
    if len(lengths) > 1:
        found = (f"batch{jax.tree_util.keystr(path)} has {n}" for n, path in lengths.items())
        raise ValueError(
            f"accumulate={parts} splits axis 0 of every array in the batch, but their lengths "
            f"differ: {', and '.join(found)}. Pass what is not per example as a further argument, "
            "as in step(state, batch, table), or close over it."
        )
    for length in lengths:
        if length % parts:
            raise ValueError(
                f"accumulate={parts} does not divide a batch of {length}. Use a divisor."
            )


def _scalar_weight(value: ArrayLike) -> jax.Array:
    if jnp.ndim(value):
        raise ValueError(
            f"weight returned shape {jnp.shape(value)}, but must return one number for a "
            "micro-batch. Sum it."
        )
    return jnp.asarray(value, checks.at_least_float32(jnp.result_type(value)))
