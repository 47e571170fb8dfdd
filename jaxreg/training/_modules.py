"""Turning a Flax model into the pure `loss_fn` that the step takes.

Flax's `sow` adds to the variable that it finds, and stores the result like any other state. A loss
that `init` had sown would then be counted again in every step. Nothing marks such a variable, so a
model that may hold one is first traced, without being run, to see what it sows. That survey breaks
off as soon as the model has added to a stored value, before the objective can read the sum, and
starts again without that value.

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


class _Stale(Exception):
    """Breaks off a survey in which the model may have added to a value of an earlier call."""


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
    modules = dict(nnx.iter_modules(model))
    owners = {
        path[:-1]: _noting(type(modules[path[:-1]])) for path in suspects if path[:-1] in modules
    }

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

        def build(given: Flat) -> nnx.Module:
            model = nnx.merge(graphdef, params, reseeded(rngs, key), model_state, copy=True)
            modules = dict(nnx.iter_modules(model))
            for path in stored.keys() - given.keys():
                delattr(modules[path[:-1]], str(path[-1]))
            return model

        def run(given: Flat) -> tuple[PyTree, Flat]:
            model = build(given)
            result = objective(model, *args, **step)
            after = nnx.to_flat_state(nnx.state(model))
            return result, {path: raw(variable) for path, variable in after}

        def known_as_sown() -> set[Path]:
            return {
                path
                for path in suspects
                if path[:-1] in owners and path[-1] in _sown_names[owners[path[:-1]]]
            }

        def survey() -> None:
            model = build(_without(stored, known_as_sown()))
            for path, module in list(nnx.iter_modules(model)):
                if path in owners:
                    module.__class__ = owners[path]
            objective(model, *args, **step)

        while suspects and not _finishes(survey):
            pass  # Each try that breaks off has noted one more name.
        result, values = _afresh(run, stored, known_as_sown())
        kept = {path: holding(variables[path], value) for path, value in values.items()}
        return _returned(result, nnx.from_flat_state(kept))

    return _asking_like(objective, loss_fn), params, model_state


def _finishes(survey: Callable[[], None]) -> bool:
    try:
        jax.eval_shape(lambda: survey())  # A new function, so that JAX traces it again.
    except _Stale:
        return False
    return True


# Kept for each class, since an `nnx.jit` that reuses an earlier trace does not call `sow` again.
_sown_names: dict[type, set[str]] = collections.defaultdict(set)


@functools.cache
def _noting(kind: Any) -> type:
    """A subclass of an NNX module that notes what it sows, for a copy of the model to take on."""

    class Noting(kind):
        def sow(self, *args: object, **kwargs: object) -> bool:
            given = inspect.signature(super().sow).bind(*args, **kwargs).arguments
            # With no `init_fn`, a `reduce_fn` has only the stored value to start from.
            starts_afresh = "init_fn" in given or "reduce_fn" not in given
            if starts_afresh and given["name"] not in _sown_names[Noting]:
                _sown_names[Noting].add(given["name"])
                raise _Stale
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
    if all(path[0] == "batch_stats" for path in stored):
        return set()
    return _LinenSurvey(run, stored).sown


class _LinenSurvey:
    """Tells the three ways in which a model writes `variables` apart, by how it treats their names.

    `variable` always reserves its name, `put_variable` never, and `sow` only if it is new. So what
    is written with no reservation is `undeclared`, and is left out of the next try. If its name is
    reserved then, it is `sown`.
    """

    def __init__(self, run: Callable[[Flat], None], variables: Flat) -> None:
        self._variables, self._depth = variables, 0
        # Names and not paths, since `linen.jit` shares one trace between modules.
        self._reserved: set[tuple[str, str]] = set()
        self._unreserved: set[tuple[str, str]] = set()
        self.undeclared: set[Path] = set()
        with linen.intercept_methods(self._watch):
            while not _finishes(lambda: run(_without(variables, self.undeclared))):
                self.undeclared = self._named(self._unreserved)
                self._reserved.clear()
        self.sown = self.undeclared & self._named(self._reserved)

    def _named(self, names: set[tuple[str, str]]) -> set[Path]:
        return {
            path for path in self._variables if any((path[0], name) in names for name in path[1:])
        }

    def _watch(
        self,
        call: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        context: linen.module.InterceptorContext,
    ) -> object:
        module = context.module
        if module.scope is None:
            return call(*args, **kwargs)
        before, failed = _own_variables(module), True
        self._depth += 1
        try:
            result = call(*args, **kwargs)
            failed = False
            return result
        finally:
            self._depth -= 1
            self._note_writes(module, before)
            # The objective is about to get control, or the model itself has tripped over a value.
            if (failed or not self._depth) and self._named(self._unreserved) != self.undeclared:
                raise _Stale

    def _note_writes(self, module: Any, before: dict[tuple[str, str], list[object]]) -> None:
        for (collection, name), leaves in _own_variables(module).items():
            is_new = list(map(id, leaves)) != list(map(id, before.get((collection, name), ())))
            is_child = None in module.scope.reservations.get(name, ())
            if is_new and not is_child:
                is_reserved = module.scope.name_reserved(name, collection)
                (self._reserved if is_reserved else self._unreserved).add((collection, name))


def _own_variables(module: linen.Module) -> dict[tuple[str, str], list[object]]:
    return {
        (collection, name): jax.tree.leaves(value)
        for collection, values in module.variables.items()
        if collection != "params"
        for name, value in values.items()
    }


def _refuse_new_state(run: Callable[[Flat], None], after: Flat, stored: Flat) -> None:
    """A step may sow new variables, but any other would start from nothing in every step."""
    new = {
        path
        for path, value in after.items()
        if path not in stored
        and path[0] not in ("intermediates", "perturbations")
        and type(value) is not tuple
    }
    if new and (missing := new - _LinenSurvey(run, after).undeclared):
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
    tuples = {path for path in sown if type(stored[path]) in (tuple, list)}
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
