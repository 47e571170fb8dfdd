"""The pieces of a run that are compiled. Runs that differ only in their seed can share them."""

import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from jaxreg.data._augment import shift_and_flip
from jaxreg.runs._building import build_model, build_optimizer
from jaxreg.runs._evaluation import Evaluator
from jaxreg.runs._linear import LinearFit
from jaxreg.runs._predictors import Predictor
from jaxreg.runs._settings import Settings
from jaxreg.training import TrainState, from_nnx, init_state, make_train_step


class Stored(NamedTuple):
    """What a checkpoint holds: a `TrainState`, and with `--select best` the best weights so far."""

    step: Any
    key: Any
    params: Any
    opt_state: Any
    model_state: Any
    best: Any

    @property
    def state(self) -> TrainState:
        return TrainState(*self[:-1])

    @property
    def selected(self) -> tuple[Any, Any]:
        return self.best or (self.params, self.model_state)


def _objective(model: Predictor, batch: Any, *, augment: bool) -> Any:
    x, y = model.normalise(batch[0]), batch[1]
    if augment:
        x = shift_and_flip(model.augmentation(), x)
    last_layer, active_depth = model.network.with_active_depth(x)
    losses, _ = model._losses_and_scores(model._outputs(x, last_layer), y)
    return losses.mean(), {"active_depth": active_depth}


class Learner:
    def __init__(
        self,
        settings: Settings,
        input_shape: Sequence[int],
        classes: Sequence[Any],
        total_steps: int,
        mesh: Mesh | None,
    ) -> None:
        build = functools.partial(build_model, settings, input_shape, classes)
        objective = functools.partial(_objective, augment=settings.augment == "shift-flip")
        optimizer = build_optimizer(settings, total_steps)

        def initial(
            seed: jax.Array, mean: jax.Array, std: jax.Array, linear: LinearFit | None = None
        ) -> Stored:
            # XLA's own generator compiles several times faster than Threefry.
            model = build(jax.random.key(seed, impl="unsafe_rbg"))
            model.mean[...], model.std[...] = mean, std
            if linear is not None and not classes:
                model.slopes[...] = linear.slopes.reshape(input_shape)
                model.intercept[...], model.spread[...] = linear.intercept[0], linear.spread
            weights = from_nnx(model, objective)[1:]
            state = init_state(jax.random.key(seed), weights[0], optimizer, weights[1])
            best = jax.tree.map(jnp.copy, weights) if settings.select == "best" else None
            return Stored(*state, best)

        self.model = nnx.eval_shape(lambda: build(jax.random.key(0)))
        self.initial = jax.jit(initial)
        loss_fn = from_nnx(self.model, objective)[0]
        self._step = make_train_step(loss_fn, optimizer, mesh, settings.accumulate)
        self.evaluate = Evaluator(self.model, mesh)
        self.compile_seconds = 0.0

    def step(self, state: TrainState, batch: Any) -> Any:
        """The first call compiles. Its time is noted, so that the first seed does not look slow."""
        start = time.perf_counter()
        result = self._step(state, batch)
        self.compile_seconds = self.compile_seconds or time.perf_counter() - start
        return result
