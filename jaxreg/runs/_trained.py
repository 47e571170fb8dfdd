"""Reading a trained model back from its run folder."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxreg._flax.keys import reseeded
from jaxreg.runs import _description, _folder
from jaxreg.runs._classifier import Classifier
from jaxreg.runs._learner import Learner
from jaxreg.runs._progress import Progress
from jaxreg.training import Checkpoints


class Trained:
    """The description of a run, and the weights that its newest checkpoint selects."""

    def __init__(self, folder: Path) -> None:
        _folder.check_local(folder)
        self.description = stored = _description.read(folder)
        self.settings = _description.settings_of(stored)
        self.learner = Learner(self.settings, stored["input_shape"], stored["classes"], 1, None)
        features = jnp.zeros(stored["input_shape"][-1])
        like = jax.eval_shape(self.learner.initial, jnp.uint32(0), features, features)
        with Checkpoints(folder / "checkpoints", read_only=True) as checkpoints:
            state, info = checkpoints.restore(like)
        if state is like:
            raise ValueError(f"{folder} has no checkpoint yet. Let it train for an epoch.")
        self.step, history = int(state.step), Progress.from_info(info, folder).history
        self.weights: Any = state.selected if history else (state.params, state.model_state)

    @property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of each channel or feature of the training data."""
        state = self.weights[1]
        return np.asarray(state["mean"][...]), np.asarray(state["std"][...])


def load_model(run: str | os.PathLike[str], *, seed: int = 0) -> Classifier:
    """The model that `jaxreg train --out run` trained, in inference mode.

    It has the weights of the newest checkpoint, or with `--select best` those of the best epoch.
    `seed` starts its RNG streams, which matter only if gates or dropout are turned on.
    """
    trained = Trained(Path(run).expanduser())
    abstract = trained.learner.model
    rngs = reseeded(nnx.state(abstract, nnx.RngState), jax.random.key(seed))
    model = nnx.merge(nnx.graphdef(abstract), rngs, *trained.weights)
    model.eval()
    return model
