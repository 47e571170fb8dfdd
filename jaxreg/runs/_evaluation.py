"""The loss and the score over every example of a split."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxreg._flax.keys import reseeded
from jaxreg.data import Split
from jaxreg.training._sharding import place_batch, place_state

_BATCH_SIZE = 128


class Evaluator:
    """Scores weights for one architecture, with one compiled function."""

    def __init__(self, model: nnx.Module, mesh: Mesh | None) -> None:
        model = nnx.clone(model)
        model.eval()
        graphdef, rngs = nnx.graphdef(model), nnx.state(model, nnx.RngState)

        def totals(weights: Any, x: jax.Array, y: jax.Array, valid: jax.Array) -> jax.Array:
            unused = reseeded(rngs, jax.random.key(0))
            model = nnx.merge(graphdef, *weights, unused, copy=True)
            losses, scores = model._losses_and_scores(model(x), y)
            return jnp.stack([losses.sum(where=valid), scores.sum(where=valid)])

        self._totals, self._mesh = jax.jit(totals), mesh
        self._size = _BATCH_SIZE * (mesh.size if mesh else 1)

    def __call__(self, weights: tuple[Any, Any], split: Split) -> tuple[float, float]:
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
