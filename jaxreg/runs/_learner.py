"""The pieces of a run that are compiled. Runs that differ only in their seed can share them."""

import functools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.sharding import Mesh

import jaxreg
from jaxreg._core.keys import reseeded
from jaxreg._core.placement import place_batch, place_state
from jaxreg._core.types import PyTree
from jaxreg.data import Split
from jaxreg.data._dataset import Label
from jaxreg.models import ResidualMLP, ResNet, Transformer
from jaxreg.runs._linear import LinearFit
from jaxreg.runs._predictors import Classifier, Predictor, Regressor
from jaxreg.runs._settings import Resolved, Settings
from jaxreg.training import TrainState, decay_mask, from_nnx, init_state, make_train_step

_BATCH_SIZE = 128
_SHAPE = ("depth", "width", "norm", "dropout", "zero_init")
_GATES = ("rate", "schedule", "mode", "scaling", "execution")
Batch = tuple[np.ndarray, np.ndarray]
Metrics = dict[str, jax.Array]
# The parameters, and the rest of the model's state.
Weights = tuple[PyTree, PyTree]


def build_model(
    settings: Resolved, input_shape: Sequence[int], classes: Sequence[Label], key: jax.Array
) -> Classifier | Regressor:
    """A classifier, or with no classes a regressor."""
    rngs, outputs = nnx.Rngs(key), len(classes) or 1
    # Every setting is passed, so that a class's defaults cannot change a stored run.
    options = {name: getattr(settings, name) for name in (*_SHAPE, *_GATES)}
    options |= {"dtype": jnp.dtype(settings.dtype), "rngs": rngs}
    network: ResNet | ResidualMLP | Transformer
    if settings.model == "resnet":
        options["drop_downsampling"] = settings.drop_downsampling
        network = ResNet(input_shape[-1], outputs, **options)
    elif settings.model == "mlp":
        network = ResidualMLP(math.prod(input_shape), outputs, **options)
    else:
        # At most eight tokens along each axis.
        patch = max(len(input_shape) - 1, math.ceil(max(input_shape[:-1]) / 8))
        heads = math.gcd(settings.width, 3 if settings.width % 3 == 0 else 4)
        network = Transformer(input_shape, outputs, patch=patch, heads=heads, **options)
    if classes:
        return Classifier(network, input_shape, classes, rngs)
    if settings.zero_init:  # So that it starts as the linear fit.
        network.head.kernel[...] = jnp.zeros_like(network.head.kernel[...])
    return Regressor(network, input_shape, rngs)


def build_optimizer(settings: Resolved, total_steps: int) -> optax.GradientTransformation:
    peak = settings.learning_rate
    if settings.lr_schedule == "steps":
        drops = {math.ceil(total_steps * share): 0.1 for share in (0.5, 0.75)}
        schedule = optax.piecewise_constant_schedule(peak, drops)
    else:
        schedule = optax.warmup_cosine_decay_schedule(0.0, peak, total_steps // 10, total_steps)
    decay, mask = settings.weight_decay, None if settings.decay_all else decay_mask
    if settings.optimizer == "adamw":
        return optax.adamw(schedule, weight_decay=decay, mask=mask)
    return optax.chain(
        optax.add_decayed_weights(decay, mask), optax.sgd(schedule, 0.9, nesterov=True)
    )


def shift_and_flip(key: jax.Array, images: jax.Array, max_shift: int = 4) -> jax.Array:
    """Moves each image by up to `max_shift` pixels, filling with zeros, and mirrors half."""
    shift_key, flip_key = jax.random.split(key)
    corners = jax.random.randint(shift_key, (len(images), 2), 0, 2 * max_shift + 1)
    flips = jax.random.bernoulli(flip_key, shape=(len(images),))

    def one(image: jax.Array, corner: jax.Array, flip: jax.Array) -> jax.Array:
        padded = jnp.pad(image, ((max_shift, max_shift), (max_shift, max_shift), (0, 0)))
        moved = lax.dynamic_slice(padded, (corner[0], corner[1], 0), image.shape)
        return jnp.where(flip, moved[:, ::-1], moved)

    return jax.vmap(one)(images, corners, flips)


class Evaluator:
    """Scores weights for one architecture, with one compiled function."""

    def __init__(self, model: nnx.Module, mesh: Mesh | None) -> None:
        model = nnx.clone(model)
        model.eval()
        graphdef, rngs = nnx.graphdef(model), nnx.state(model, nnx.RngState)

        def totals(weights: Weights, x: jax.Array, y: jax.Array, valid: jax.Array) -> jax.Array:
            unused = reseeded(rngs, jax.random.key(0))
            model = nnx.merge(graphdef, *weights, unused, copy=True)
            losses, scores = model._losses_and_scores(model(x), y)
            return jnp.stack([losses.sum(where=valid), scores.sum(where=valid)])

        self._totals, self._mesh = jax.jit(totals), mesh
        self._size = _BATCH_SIZE * (mesh.size if mesh else 1)

    def __call__(self, weights: Weights, split: Split) -> tuple[float, float]:
        """The mean loss and the mean score of `(params, model_state)`."""
        weights = place_state(weights, self._mesh) if self._mesh else weights
        sums = []
        for start in range(0, len(split), self._size):
            # A last short batch is padded, and its padding does not count.
            positions = start + np.arange(self._size)
            batch = (*split.take(positions % len(split)), positions < len(split))
            if self._mesh:
                batch = place_batch(batch, self._mesh, self._mesh.axis_names)
            sums.append(self._totals(weights, *batch))
        loss, score = np.array(jax.device_get(sums), np.float64).sum(0).tolist()
        return loss / len(split), score / len(split)


class Stored(NamedTuple):
    """What a checkpoint holds: a `TrainState`, and with `--select best` the best weights so far."""

    step: jax.Array
    key: jax.Array
    params: PyTree
    opt_state: PyTree
    model_state: PyTree
    best: Weights | None

    @property
    def state(self) -> TrainState:
        return TrainState(*self[:-1])

    @property
    def selected(self) -> Weights:
        return self.best or (self.params, self.model_state)


def falling_rate(settings: Settings, total_steps: int, step: int) -> jaxreg.StagedRate:
    """The rate of `--rate-decay linear`, after this many steps."""
    skips_rows = settings.mode == "row" and settings.execution == "skip"
    # Other gates have no shapes that follow the rate, so one stage and one compilation serve.
    width = 0.1 if skips_rows or settings.mode in ("subset", "fixed-depth") else 1.0
    return jaxreg.staged(settings.rate * (1 - step / max(total_steps - 1, 1)), width=width)


def _objective(
    model: Predictor, batch: Batch, rate: jaxreg.StagedRate | None = None, *, augment: bool
) -> tuple[jax.Array, Metrics]:
    x, y = model.normalise(batch[0]), jnp.asarray(batch[1])
    if augment:
        x = shift_and_flip(model.augmentation(), x)
    last_layer, active_depth = model.network.with_active_depth(x, rate=rate)
    losses, _ = model._losses_and_scores(model._outputs(x, last_layer), y)
    return losses.mean(), {"active_depth": active_depth}


class Learner:
    def __init__(
        self,
        settings: Settings,
        input_shape: Sequence[int],
        classes: Sequence[Label],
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
            if linear is not None and isinstance(model, Regressor):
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
        self.compile_seconds, self._compiled = 0.0, set[object]()

    def step(
        self, state: TrainState, batch: Batch, *rate: jaxreg.StagedRate
    ) -> tuple[TrainState, Metrics]:
        """The first call of a stage compiles. That is timed, so that no seed looks slow."""
        start, stage = time.perf_counter(), rate[0].floor if rate else None
        result = self._step(state, batch, *rate)
        if stage not in self._compiled:
            self._compiled.add(stage)
            self.compile_seconds += time.perf_counter() - start
        return result
