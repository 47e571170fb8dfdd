"""The model and optimiser that a run's settings describe."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import optax
from flax import nnx

from jaxreg.models import ResidualMLP, ResNet, Transformer
from jaxreg.runs._predictors import Classifier, Regressor
from jaxreg.training import decay_mask


def build_model(settings: Any, input_shape: Sequence[int], classes: Sequence[Any], key: Any) -> Any:
    """A classifier, or with no classes a regressor."""
    rngs, outputs = nnx.Rngs(key), len(classes) or 1
    names = (
        "depth",
        "width",
        "norm",
        "dropout",
        "rate",
        "schedule",
        "mode",
        "scaling",
        "execution",
        "zero_init",
    )
    options = {name: getattr(settings, name) for name in names}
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


def build_optimizer(settings: Any, total_steps: int) -> optax.GradientTransformation:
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
