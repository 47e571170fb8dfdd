"""Measuring the statistics of batch norms afresh."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import jax
import jax.numpy as jnp
from flax import linen
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxreg._core import checks
from jaxreg._core.types import Batch, Key, PyTree
from jaxreg.training._modules import from_nnx

if TYPE_CHECKING:
    from flax import nnx

Forward = Callable[[Any, Batch], object]
Variables = Mapping[str, PyTree]
Stats = Sequence[jax.Array]
# Each norm counts its own batches, since a gate may hide some from it. The count has the shape of
# the statistics and lies beside them, so that every scan and gate treats it as it treats them.
_COUNT = "jaxreg_batches"
_STATS = ("mean", "var", _COUNT)


@overload
def recalibrate(
    model: "nnx.Module",
    batches: Iterable[Batch],
    forward: Forward | None = None,
    *,
    key: Key = None,
) -> None: ...


@overload
def recalibrate(
    model: linen.Module,
    batches: Iterable[Batch],
    forward: Forward | None = None,
    *,
    variables: Variables,
    key: Key = None,
) -> dict[str, PyTree]: ...


def recalibrate(
    model: "nnx.Module | linen.Module",
    batches: Iterable[Batch],
    forward: Forward | None = None,
    *,
    variables: Variables | None = None,
    key: Key = None,
) -> dict[str, PyTree] | None:
    """Sets each batch norm's `mean, var` to the average of `mean(batch), var(batch)` over batches.

    Use it after averaging or pruning weights, or after training with gates, whose noise is in the
    running variance. The model runs as at inference, with gates and dropout off, except that each
    `BatchNorm`, Flax's or jaxreg's, normalises by the batch alone, with no `renorm`. One that is
    frozen or never runs keeps its statistics. With `BatchNorm.like_pytorch`, this is
    `torch.optim.swa_utils.update_bn`.

    Args:
      model: An NNX model, of which only those statistics change, or a Linen model.
      batches: Training batches, of one shape to compile once. Each has the same weight, except
        that one which is empty, fully masked or not finite has none.
      forward: `forward(model, batch)` runs the model, with its flags as at inference. The default
        calls it on the batch, or on the first item of a tuple or list.
      variables: The variables of a Linen model.
      key: A PRNG key, to keep gates and dropout on as `update_bn` does. An NNX model then runs in
        training mode, and a Linen model gets a `"dropout"` stream.

    Returns:
      For Linen, `variables` with the new statistics. For NNX, None.

    Example:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> from jaxreg.training import recalibrate
      >>> norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
      >>> recalibrate(norm, [jnp.array([[0.0], [2.0]]), jnp.array([[2.0], [8.0]])])
      >>> norm.mean[...].tolist(), norm.var[...].tolist()
      ([3.0], [5.0])

    References:
      Izmailov et al., 2018. Averaging Weights Leads to Wider Optima and Better Generalization.
      https://arxiv.org/abs/1803.05407
    """
    if isinstance(model, linen.Module) and variables is not None:
        return _recalibrate_linen(model, variables, forward or _call, batches, key)
    if isinstance(model, linen.Module) or variables is not None:
        raise _wrong_model(model, variables)
    _recalibrate_nnx(model, forward or _call, batches, key)
    return None


def _wrong_model(model: object, variables: object) -> TypeError:
    return TypeError(
        f"model is a {type(model).__name__}, and variables is {type(variables).__name__}. "
        "Pass an NNX model alone, or a Linen model with variables=."
    )


def _no_norm(model: object) -> ValueError:
    return ValueError(
        f"model is a {type(model).__name__} with no BatchNorm to recalibrate. Other norms "
        "store no statistics, so leave the call out."
    )


def _call(model: Callable[[Batch], object], batch: Batch) -> object:
    return model(batch[0] if isinstance(batch, tuple | list) else batch)


def _blank(stats: Stats) -> Stats:
    """What a norm with a momentum of 0 starts from. The variance stays -1 if it skips the batch."""
    mean, var, count = stats
    return jnp.zeros_like(mean), jnp.full_like(var, -1), count


def _averaged(stats: Stats, measured: Stats) -> Stats:
    """The running means and their count, with one more batch if it gave a measurement."""
    (*olds, count), (mean, var, _) = stats, measured
    is_valid = jnp.isfinite(mean) & jnp.isfinite(var) & (var.real >= 0)

    def mean_with(old: jax.Array, new: jax.Array) -> jax.Array:
        new = jnp.where(count > 0, old + (new - old) / (count + 1), new)
        return jnp.where(is_valid, new, old).astype(old.dtype)

    return *map(mean_with, olds, (mean, var)), count + is_valid


def _measure(
    run: Callable[..., PyTree], params: PyTree, state: PyTree, batches: Iterable[Batch], key: Key
) -> PyTree:
    """The state after `state = run(params, state, key, batch)` for each batch."""
    key, number = jax.random.key(0) if key is None else checks.key(key), 0

    @jax.jit
    def step(params: PyTree, state: PyTree, key: jax.Array, number: int, batch: Batch) -> PyTree:
        return run(params, state, jax.random.fold_in(key, number), batch)

    for number, batch in enumerate(batches, 1):
        state = step(params, state, key, number, batch)
    if not number:
        raise ValueError("batches is empty. Pass some, and not an iterator that is used up.")
    return state


def _by_the_batch(
    call: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> inspect.BoundArguments:
    """The arguments of a norm's call, less what would keep it from normalising by the batch."""
    bound = inspect.signature(call).bind(*args, **kwargs)
    if "use_running_average" in bound.arguments:
        bound.arguments["use_running_average"] = None
    if "renorm" in bound.signature.parameters:
        bound.arguments["renorm"] = 1, 0
    return bound


def _recalibrate_nnx(model: object, forward: Forward, batches: Iterable[Batch], key: Key) -> None:
    from flax import nnx

    if not isinstance(model, nnx.Module):
        raise _wrong_model(model, None)
    twin = nnx.clone(model)
    twin.eval() if key is None else twin.train()
    norms = {
        path: module
        for path, module in nnx.iter_modules(twin)
        if isinstance(module, nnx.BatchNorm) and not getattr(module, "frozen", False)
    }
    if not norms:
        raise _no_norm(model)
    for norm in norms.values():
        norm.momentum, norm.use_running_average = 0.0, False
        setattr(norm, _COUNT, norm.var.copy(jnp.zeros_like(norm.var[...], jnp.float32)))
        norm.__class__ = _averaging(type(norm))

    def objective(model: nnx.Module, batch: Batch) -> jax.Array:
        forward(model, batch)
        return jnp.zeros(())

    loss_fn, params, state = from_nnx(twin, objective)
    nnx.update(twin, _measure(lambda *args: loss_fn(*args)[1][0], params, state, batches, key))
    originals = dict(nnx.iter_modules(model))
    for path, norm in norms.items():
        for name in ("mean", "var"):
            getattr(originals[path], name)[...] = getattr(norm, name)[...]


@functools.cache
def _averaging(kind: Any) -> type:
    """A subclass of an NNX norm that averages what it sees, given a momentum of 0."""

    class Averaging(kind):
        def __call__(self, *args: object, **kwargs: object) -> jax.Array:
            bound, before = _by_the_batch(super().__call__, args, kwargs), self._read()
            self._write(_blank(before))
            y = super().__call__(*bound.args, **bound.kwargs)
            self._write(_averaged(before, self._read()))
            return y

        def _read(self) -> Stats:
            return [getattr(self, name)[...] for name in _STATS]

        def _write(self, stats: Stats) -> None:
            for name, value in zip(_STATS, stats, strict=True):
                getattr(self, name)[...] = value

    return Averaging


def _recalibrate_linen(
    model: linen.Module, variables: Variables, forward: Forward, batches: Iterable[Batch], key: Key
) -> dict[str, PyTree]:
    stats = flatten_dict(dict(variables.get("batch_stats", {})))
    counts = {
        (*path[:-1], _COUNT): jnp.zeros_like(value, jnp.float32)
        for path, value in stats.items()
        if path[-1] == "var"
    }
    if not counts:
        raise _no_norm(model)
    # `linen.jit` would reuse a trace with no interceptor, were it not for the new counts.
    counted, streams = unflatten_dict(stats | counts), () if key is None else ("dropout",)
    mutable = [name for name in variables if name != "params"]

    def run(variables: Variables, stats: PyTree, key: jax.Array, batch: Batch) -> PyTree:
        _, after = model.apply(
            {**variables, "batch_stats": stats},
            rngs=dict.fromkeys(streams, key),
            mutable=mutable,
            method=lambda bound: forward(bound, batch),
        )
        return after["batch_stats"]

    with linen.intercept_methods(_average_in_linen):
        after = flatten_dict(_measure(run, dict(variables), counted, batches, key))
    new = {path: after[path] for path in stats if (*path[:-1], _COUNT) in counts}
    return {**variables, "batch_stats": unflatten_dict(stats | new)}


def _average_in_linen(
    call: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    context: linen.module.InterceptorContext,
) -> object:
    norm = context.module
    if (
        not isinstance(norm, linen.BatchNorm)
        or context.method_name != "__call__"
        or getattr(norm, "frozen", False)
        or not norm.has_variable("batch_stats", _COUNT)
    ):
        return call(*args, **kwargs)
    # A bound module cannot change, so a twin with no count measures the batch.
    twin = norm.clone(parent=None, momentum=0.0, use_running_average=False)
    bound = _by_the_batch(twin.__call__, args, kwargs)
    before: Stats = [norm.get_variable("batch_stats", name) for name in _STATS]
    mean, var, count = _blank(before)
    own = {**norm.variables, "batch_stats": {"mean": mean, "var": var}}
    y, new = twin.apply(own, *bound.args, mutable="batch_stats", **bound.kwargs)
    measured = new["batch_stats"]["mean"], new["batch_stats"]["var"], count
    for name, value in zip(_STATS, _averaged(before, measured), strict=True):
        norm.put_variable("batch_stats", name, value)
    return y
