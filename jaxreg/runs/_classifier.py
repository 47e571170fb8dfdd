"""The model and optimiser that a run's settings describe."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import ArrayLike

from jaxreg.models import GatedNetwork, ResidualMLP, ResNet, Transformer
from jaxreg.training import decay_mask


class Statistic(nnx.Variable):
    """A statistic of the training split."""


class Classifier(nnx.Module):
    """A `network` with the normalisation of its training data. Logit `i` is for `classes[i]`."""

    def __init__(
        self,
        network: GatedNetwork,
        input_shape: Sequence[int],
        classes: Sequence[Any],
        rngs: nnx.Rngs,
    ) -> None:
        self.network = network
        self.input_shape = tuple(input_shape)
        self.classes = tuple(classes)
        self.mean = Statistic(jnp.zeros(input_shape[-1]))
        self.std = Statistic(jnp.ones(input_shape[-1]))
        self.augmentation = rngs.dropout.fork()

    def normalise(self, x: ArrayLike) -> jax.Array:
        x = jnp.asarray(x, jnp.float32)
        if self.input_shape[-1] == 1 and x.shape[1:] == self.input_shape[:-1]:
            x = x[..., None]
        if x.shape[1:] != self.input_shape:
            raise ValueError(
                f"x has shape {x.shape}. Pass a batch of shape {self.input_shape} each."
            )
        return (x - self.mean[...]) / self.std[...]

    def __call__(
        self, x: ArrayLike, *, gates: ArrayLike | None = None, layers: Sequence[int] | None = None
    ) -> jax.Array:
        """The logits of raw inputs, on the scale that the training file had."""
        return self.network(self.normalise(x), gates=gates, layers=layers)


def build_model(settings: Any, input_shape: Sequence[int], classes: Sequence[Any], key: Any) -> Any:
    rngs = nnx.Rngs(key)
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
    network: GatedNetwork
    if settings.model == "resnet":
        options["drop_downsampling"] = settings.drop_downsampling
        network = ResNet(input_shape[-1], len(classes), **options)
    elif settings.model == "mlp":
        network = ResidualMLP(math.prod(input_shape), len(classes), **options)
    else:
        patch = max(2, math.ceil(max(input_shape[:2]) / 8))
        heads = math.gcd(settings.width, 3 if settings.width % 3 == 0 else 4)
        network = Transformer(input_shape, len(classes), patch=patch, heads=heads, **options)
    return Classifier(network, input_shape, classes, rngs)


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
