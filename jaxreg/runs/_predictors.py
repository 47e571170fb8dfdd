"""A network with all that it needs to go from raw inputs to predictions, and their score."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import ArrayLike

from jaxreg.data._dataset import Label
from jaxreg.models import GatedNetwork

# The training examples that are scored in inference mode, for the train/validation gap.
GAP_EXAMPLES = 1000


class Statistic(nnx.BatchStat):
    """A statistic of the training split. `from_nnx` traces a model twice for other kinds."""


class Predictor(nnx.Module):
    """A `network` with the normalisation of its training data."""

    def __init__(self, network: GatedNetwork, input_shape: Sequence[int], rngs: nnx.Rngs) -> None:
        self.network = network
        self.input_shape = tuple(input_shape)
        self.mean = Statistic(jnp.zeros(input_shape[-1]))
        self.std = Statistic(jnp.ones(input_shape[-1]))
        self.augmentation = rngs.dropout.fork()

    def normalise(self, x: ArrayLike) -> jax.Array:
        """Subtracts the training split's mean from each channel, and divides by its deviation.

        Args:
          x: A batch of raw inputs. A last axis of length 1 may be left out.

        Returns:
          The float32 batch that `network` takes.
        """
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
        """Normalises raw inputs, and runs the network on them.

        Args:
          x: A batch of inputs, on the scale that the training file had.
          gates: A Boolean for each branch, to apply as in training in place of a draw.
          layers: At inference, the only blocks or transformer layers to run, counted from 0.

        Returns:
          A classifier's logits, or a regressor's number for each example.
        """
        x = self.normalise(x)
        return self._outputs(x, self.network(x, gates=gates, layers=layers))

    def _outputs(self, x: jax.Array, last_layer: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _losses_and_scores(self, outputs: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each example, what training minimises and what is reported."""
        raise NotImplementedError


class Classifier(Predictor):
    """A `network` with the normalisation of its training data. Logit `i` is for `classes[i]`.

    Args:
      network: A network with one output for each class.
      input_shape: The shape of one example.
      classes: The label of each output.
      rngs: The RNG streams, of which `dropout` is used.

    Example:
      >>> import numpy as np
      >>> from flax import nnx
      >>> from jaxreg.models import ResidualMLP
      >>> from jaxreg.runs import Classifier
      >>> def logits():
      ...     network = ResidualMLP(3, 2, depth=1, width=4, rngs=nnx.Rngs(0))
      ...     return Classifier(network, (3,), ["no", "yes"], nnx.Rngs(0))(np.ones((5, 3)))
      >>> nnx.eval_shape(logits).shape
      (5, 2)
    """

    def __init__(
        self,
        network: GatedNetwork,
        input_shape: Sequence[int],
        classes: Sequence[Label],
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(network, input_shape, rngs)
        self.classes = tuple(classes)

    def _outputs(self, x: jax.Array, last_layer: jax.Array) -> jax.Array:
        return last_layer

    def _losses_and_scores(self, outputs: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        return optax.softmax_cross_entropy_with_integer_labels(outputs, y), outputs.argmax(-1) == y


class Regressor(Predictor):
    """A linear fit, and a `network` that learns what it leaves. It gives one number an example.

    For a normalised input `z` that is `intercept + sum(slopes * z) + spread * network(z)`,
    in the target's units. The linear part is fitted to the training split before the first step,
    and stays fixed. `spread` is the root mean square of its errors there.

    Args:
      network: A network with one output.
      input_shape: The shape of one example.
      rngs: The RNG streams, of which `dropout` is used.

    Example:
      >>> import numpy as np
      >>> from flax import nnx
      >>> from jaxreg.models import ResidualMLP
      >>> from jaxreg.runs import Regressor
      >>> def forecast():
      ...     network = ResidualMLP(12, 1, depth=1, width=4, rngs=nnx.Rngs(0))
      ...     return Regressor(network, (6, 2), nnx.Rngs(0))(np.ones((5, 6, 2)))
      >>> nnx.eval_shape(forecast).shape
      (5,)
    """

    def __init__(self, network: GatedNetwork, input_shape: Sequence[int], rngs: nnx.Rngs) -> None:
        super().__init__(network, input_shape, rngs)
        self.slopes = Statistic(jnp.zeros(self.input_shape))
        self.intercept = Statistic(jnp.zeros(()))
        self.spread = Statistic(jnp.ones(()))

    def _outputs(self, x: jax.Array, last_layer: jax.Array) -> jax.Array:
        # Not a matrix product, which an accelerator would round to fewer bits.
        linear = (x * self.slopes[...][None]).sum(tuple(range(1, x.ndim)))
        return self.intercept[...] + (linear + self.spread[...] * last_layer[:, 0])

    def _losses_and_scores(self, outputs: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        errors = outputs - y
        return (errors / self.spread[...]) ** 2, errors**2


class Metric(NamedTuple):
    name: str
    label: str
    higher_is_better: bool
    format: str
    # A smaller gap leaves a regulariser little to win.
    overfit_gap: float

    def gap(self, train: float, val: float) -> float:
        """The lead of training: in accuracy, or as a share of the larger error."""
        return train - val if self.higher_is_better else (val - train) / (max(val, train) or 1)

    def merit(self, score: float) -> float:
        return score if self.higher_is_better else -score

    def show(self, score: float) -> str:
        return format(score, self.format)


ACCURACY = Metric("accuracy", "accuracy", True, ".2%", 0.01)
MSE = Metric("mse", "mean squared error", False, ".5g", 0.1)


def metric_for(classes: Sequence[Label]) -> Metric:
    return ACCURACY if classes else MSE
