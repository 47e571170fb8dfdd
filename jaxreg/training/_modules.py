"""Turning a Flax model into the pure `loss_fn` that the step takes.

Flax's `sow` adds to the variable that it finds, and stores the result like any other state. A loss
that `init` had sown would then be counted again in every step. Nothing marks such a variable, so a
model that may hold one is first traced, without being run, to see what it sows.

`flax.nnx` is imported only for an NNX model, since it does not load on every version of JAX.
"""

import collections
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxreg._core.keys import reseeded
from jaxreg._core.types import PyTree
from jaxreg.training._step import LossFn, Metrics, Objective, layout, needs_step

if TYPE_CHECKING:
    from flax import nnx

Path = tuple[Any, ...]
Flat = dict[Path, PyTree]
# Calls the objective on a model with these variables, and returns its result and the new ones.
Run = Callable[[Flat], tuple[PyTree, Flat]]

_serial = itertools.count()


def from_nnx(
    model: "nnx.Module", objective: Objective, *, trainable: "nnx.filterlib.Filter" = None
) -> tuple[LossFn, "nnx.State", "nnx.State"]:
    """Turns an NNX model into the pure `loss_fn` and the arrays that a training step takes.

    Each step seeds the model's RNG streams from its own key. Training does not change `model`:
    `nnx.update(model, state.params, state.model_state)` copies the result back.

    Args:
      model: An NNX module. It runs in the mode that it has now, so call `model.train()` first if
        you have called `model.eval()`.
      objective: `objective(model, batch, *args)` returns the loss, or the loss and a dict of
        metrics. A last parameter called `step` gets the number of steps taken so far. It sees only
        what is sown in its own step.
      trainable: The NNX filter of the variables to train. The default is `nnx.Param`.

    Returns:
      `(loss_fn, params, model_state)`, for `make_train_step` and `init_state`. `model_state` holds
      the variables that are not trained, such as batch statistics.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from flax import nnx
      >>> from jaxreg.training import from_nnx
      >>> model = nnx.Linear(2, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
      >>> loss_fn, params, model_state = from_nnx(model, lambda model, batch: model(batch).sum())
      >>> float(loss_fn(params, model_state, jax.random.key(0), jnp.ones(2))[0])
      2.0
    """
    from flax import nnx

    trainable = nnx.Param if trainable is None else trainable
    graphdef, state = nnx.graphdef(model), nnx.state(nnx.clone(model))
    params, rngs, model_state = nnx.split_state(state, trainable, nnx.RngState, ...)
    rngs = jax.eval_shape(lambda state: state, rngs)
    may_be_sown = nnx.All(nnx.Variable, nnx.Not((nnx.Param, nnx.BatchStat, nnx.Cache)))
    suspects = [path for path, _ in nnx.to_flat_state(nnx.filter_state(model_state, may_be_sown))]

    def raw(variable: PyTree) -> PyTree:
        """The value, past any hooks. A model can also hold bare arrays."""
        return variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable

    def holding(variable: PyTree, value: PyTree) -> PyTree:
        if not isinstance(variable, nnx.Variable):
            return value
        variable = variable.copy()
        variable.set_raw_value(value)
        return variable

    def loss_fn(
        params: PyTree, model_state: PyTree, key: jax.Array, *args: PyTree, **step: jax.Array
    ) -> PyTree:
        variables = dict(nnx.to_flat_state(model_state))
        stored = {path: raw(variable) for path, variable in variables.items()}

        def build() -> tuple[nnx.Module, dict[Path, nnx.Module]]:
            model = nnx.merge(graphdef, params, reseeded(rngs, key), model_state, copy=True)
            return model, dict(nnx.iter_modules(model))

        def run(given: Flat) -> tuple[PyTree, Flat]:
            model, modules = build()
            for path in stored.keys() - given.keys():
                delattr(modules[path[:-1]], str(path[-1]))
            result = objective(model, *args, **step)
            after = nnx.to_flat_state(nnx.state(model))
            return result, {path: raw(variable) for path, variable in after}

        sown: set[Path] = set()

        def survey() -> None:
            model, modules = build()
            owners = {path[:-1]: modules[path[:-1]] for path in suspects if path[:-1] in modules}
            for owner in owners.values():
                owner.__class__ = _noting(type(owner))
            objective(model, *args, **step)
            sown.update(
                (*path, name) for path, owner in owners.items() for name in _sown_names[type(owner)]
            )

        if suspects:
            jax.eval_shape(survey)
        result, values = _afresh(run, stored, sown & stored.keys())
        kept = {path: holding(variables[path], value) for path, value in values.items()}
        return _returned(result, nnx.from_flat_state(kept))

    return _asking_like(objective, loss_fn), params, model_state


# Kept for each class, since an `nnx.jit` that reuses an earlier trace does not call `sow` again.
_sown_names: dict[type, set[str]] = collections.defaultdict(set)


@functools.cache
def _noting(kind: Any) -> type:
    """A subclass of an NNX module that notes what it sows, for a copy of the model to take on."""

    class Noting(kind):
        def sow(self, *args: object, **kwargs: object) -> bool:
            given = inspect.signature(super().sow).bind(*args, **kwargs).arguments
            # With no `init_fn`, a `reduce_fn` has only the stored value to start from.
            if "init_fn" in given or "reduce_fn" not in given:
                _sown_names[Noting].add(given["name"])
            return super().sow(*args, **kwargs)

    return Noting


def from_linen(
    model: linen.Module,
    variables: Mapping[str, PyTree],
    objective: Objective,
    *,
    rng_streams: Sequence[str] = ("dropout",),
    intermediates: bool = True,
) -> tuple[LossFn, dict[str, PyTree], dict[str, PyTree]]:
    """Turns a Linen model into the pure `loss_fn` and the arrays that a training step takes.

    Args:
      model: A Linen module. `objective` receives it bound to its variables.
      variables: What `model.init` returned.
      objective: As in `from_nnx`.
      rng_streams: The RNG streams that the model uses. Each step seeds them from its own key.
      intermediates: Whether to collect what the model sows in `"intermediates"`, for the objective
        to read. Activations in a branch that skips rows cannot be collected.

    Returns:
      `(loss_fn, params, model_state)`, for `make_train_step` and `init_state`. `model_state` holds
      every collection but `"params"` and `"intermediates"`.

    Example:
      >>> import flax.linen as nn, jax, jax.numpy as jnp
      >>> from jaxreg.training import from_linen
      >>> model, key, x = nn.Dense(1, kernel_init=nn.ones), jax.random.key(0), jnp.ones(2)
      >>> objective = lambda model, batch: model(batch).sum()
      >>> loss_fn, params, model_state = from_linen(model, model.init(key, x), objective)
      >>> float(loss_fn(params, model_state, key, x)[0])
      2.0
    """
    model_state = {k: v for k, v in variables.items() if k not in ("params", "intermediates")}
    fixed = ("params",) if intermediates else ("params", "intermediates")

    def loss_fn(
        params: PyTree, model_state: PyTree, key: jax.Array, *args: PyTree, **step: jax.Array
    ) -> PyTree:
        def run(given: Flat, denied: Collection[str] = fixed) -> tuple[PyTree, Flat]:
            try:
                result, after = model.apply(
                    {"params": params, **unflatten_dict(given)},
                    rngs={name: jax.random.fold_in(key, i) for i, name in enumerate(rng_streams)},
                    mutable=linen.DenyList(denied),
                    method=lambda bound: objective(bound, *args, **step),
                )
            except ValueError as error:
                if intermediates and "intermediates" in str(error):
                    error.add_note("To collect none, pass intermediates=False to from_linen.")
                raise
            return result, flatten_dict(after)

        def watched(given: Flat) -> None:
            # No collection has this name. It keeps `linen.jit` from reusing an unwatched trace.
            run(given, (*fixed, f"jaxreg-{next(_serial)}"))

        def checked(given: Flat) -> tuple[PyTree, Flat]:
            result, after = run(given)
            _refuse_new_state(watched, after, stored)
            return result, after

        stored = flatten_dict(model_state)
        result, values = _afresh(checked, stored, _sown_in_linen(watched, stored))
        return _returned(result, _nested(values, model_state))

    return _asking_like(objective, loss_fn), variables["params"], model_state


def _sown_in_linen(run: Callable[[Flat], None], stored: Flat) -> set[Path]:
    """`variable` always reserves its name, `put_variable` never, and `sow` only if it is new."""
    if all(path[0] == "batch_stats" for path in stored):
        return set()
    suspects = _written(run, stored, reserved=False, among=stored)
    if not suspects:
        return suspects
    return _written(run, _without(stored, suspects), reserved=True, among=suspects)


def _written(
    run: Callable[[Flat], None], given: Flat, *, reserved: bool, among: Collection[Path]
) -> set[Path]:
    """The variables that a module writes in `run(given)`, having `reserved` their names or not."""
    # Names and not paths, since `linen.jit` shares one trace between modules.
    names: set[tuple[str, str]] = set()

    def own(module: linen.Module) -> dict[tuple[str, str], list[object]]:
        return {
            (collection, name): jax.tree.leaves(value)
            for collection, values in module.variables.items()
            if collection != "params"
            for name, value in values.items()
        }

    def watch(
        call: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        context: linen.module.InterceptorContext,
    ) -> object:
        module, scope = context.module, context.module.scope
        if scope is None:
            return call(*args, **kwargs)
        before, result = own(module), call(*args, **kwargs)
        for (collection, name), leaves in own(module).items():
            is_new = list(map(id, leaves)) != list(map(id, before.get((collection, name), ())))
            is_child = None in scope.reservations.get(name, ())
            if is_new and not is_child and scope.name_reserved(name, collection) == reserved:
                names.add((collection, name))
        return result

    with linen.intercept_methods(watch):
        jax.eval_shape(lambda: run(given))
    return {path for path in among if any((path[0], name) in names for name in path[1:])}


def _refuse_new_state(run: Callable[[Flat], None], after: Flat, stored: Flat) -> None:
    """A step may sow new variables, but any other would start from nothing in every step."""
    new = {
        path
        for path, value in after.items()
        if path not in stored
        and path[0] not in ("intermediates", "perturbations")
        and type(value) is not tuple
    }
    if new and (missing := new - _written(run, after, reserved=False, among=new)):
        raise ValueError(
            f"variables lacks {'/'.join(min(missing))}, which the model uses. Pass all that "
            "model.init returned, and not only its params."
        )


def _nested(values: Flat, like: PyTree, path: Path = ()) -> PyTree:
    """Nested as `like` is, with its frozen and its empty dictionaries."""
    if path in values:
        return values[path]
    return type(like)({name: _nested(values, part, (*path, name)) for name, part in like.items()})


def _afresh(run: Run, stored: Flat, sown: set[Path]) -> tuple[PyTree, Flat]:
    """The result of a call that starts with nothing sown, and the new values of `stored`."""
    result, after = run(_without(stored, sown))
    # A value with a `reduce_fn` of its own goes on as a tally, which the objective must not see.
    tuples = {path for path in sown if type(stored[path]) is tuple}
    if sown != tuples:
        _, after = run(_without(stored, tuples))
    # New variables are left out, so that the state keeps its structure.
    return result, {
        path: _if_alike(after.get(path), old) if path in sown else after.get(path, old)
        for path, old in stored.items()
    }


def _without(values: Flat, paths: set[Path]) -> Flat:
    return {path: value for path, value in values.items() if path not in paths}


def _if_alike(new: PyTree, old: PyTree) -> PyTree:
    """`new` in the dtypes of `old` if it has its shapes, since a change would compile again."""
    if layout(new) != layout(old):
        return old
    return jax.tree.map(lambda a, b: jnp.asarray(a, jnp.result_type(b)), new, old)


def _returned(result: PyTree, model_state: PyTree) -> tuple[jax.Array, tuple[PyTree, Metrics]]:
    loss, metrics = result if isinstance(result, tuple) else (result, {})
    return loss, (model_state, metrics)


def _asking_like(objective: Objective, loss_fn: LossFn) -> LossFn:
    """A `loss_fn` that passes its keywords on, made to require `step` if `objective` does."""

    def with_step(*args: PyTree, step: jax.Array) -> tuple[jax.Array, PyTree]:
        return loss_fn(*args, step=step)

    return with_step if needs_step(objective, 2) else loss_fn
