"""Reading a trained model back from its run folder."""

import dataclasses
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxreg._core.keys import reseeded
from jaxreg.data import Split, _scales, _sources
from jaxreg.data._dataset import Expected, Inputs, Table
from jaxreg.data._sources import Source
from jaxreg.runs import _folder
from jaxreg.runs._folder import Progress
from jaxreg.runs._learner import Learner
from jaxreg.runs._predictors import Classifier, Regressor, metric_for
from jaxreg.training import Checkpoints

_BATCH_SIZE = 256


class Scrambled(ValueError):
    """The run was trained on a table whose cells had been mixed up."""


class Trained:
    """The description of a run, and the weights that its newest checkpoint selects."""

    def __init__(self, folder: Path) -> None:
        _folder.check_local(folder)
        self.description = stored = _folder.read(folder)
        self.settings = _folder.settings_of(stored)
        self.classes, self.metric = tuple(stored["classes"]), metric_for(stored["classes"])
        self.learner = Learner(self.settings, stored["input_shape"], self.classes, 1, None)
        features = jnp.zeros(stored["input_shape"][-1])
        like = jax.eval_shape(self.learner.initial, jnp.uint32(0), features, features)
        with Checkpoints(folder / "checkpoints", read_only=True) as checkpoints:
            state, info = checkpoints.restore(like)
        if state is like:
            raise ValueError(f"{folder} has no checkpoint yet. Let it train for an epoch.")
        self.step, history = int(state.step), Progress.from_info(info, folder).history
        self._epochs = len(history)
        self.weights = state.selected if history else (state.params, state.model_state)
        self.table = table = Table(**fields) if (fields := _folder.table_fields(stored)) else None
        if table and not table.fills:  # Format 2 has no medians, but its model has the means.
            means = np.asarray(self.weights[1]["mean"][...])[table.starts()[:-1]]
            table.fills.update(zip(table.inputs, means.tolist(), strict=True))

    def model(self, seed: int = 0) -> Classifier | Regressor:
        abstract = self.learner.model
        rngs = reseeded(nnx.state(abstract, nnx.RngState), jax.random.key(seed))
        model = nnx.merge(nnx.graphdef(abstract), rngs, *self.weights)
        model.eval()
        return model

    def predict(self, inputs: Inputs) -> np.ndarray:
        model, split = self.model(), inputs.as_split()
        apply, size = jax.jit(lambda model, x: model(x)), min(len(split), _BATCH_SIZE)
        # A last short batch is padded, so that one compilation serves.
        batches = ((i + np.arange(size)) % len(split) for i in range(0, len(split), size))
        outputs = [np.asarray(apply(model, split.take(rows)[0])) for rows in batches]
        return np.concatenate(outputs)[: len(split)]

    def own_splits(self, source: str) -> dict[str, Split] | None:
        """The validation and test splits, if the source holds what the run was trained on.

        Raises:
          Scrambled: If it seems to be the run's own table, which the run read wrongly.
        """
        settings = dataclasses.replace(self.settings, data=source)
        data = settings.load_data()
        if data.fingerprint() == self.description["fingerprint"] and data.classes == self.classes:
            return {"val": data.val, "test": data.test}
        # A run does not store its number of rows, but its steps and epochs give that away. The
        # margin is for missing targets, since scrambling changed how many rows had one.
        epochs = self.step * settings.batch_size / len(data.train)
        is_as_long = 0.8 * self._epochs <= epochs <= 1.2 * (self._epochs + 1)
        if is_as_long and (cause := _folder.scrambling(self.description, settings)):
            raise Scrambled(cause)
        return None

    def labelled(self, source: Source) -> dict[str, Split]:
        splits = _sources.labelled(self._expected(), source)
        self._check_scale(source, splits.get("test") or next(iter(splits.values())))
        return splits

    def unlabelled(self, source: Source) -> Inputs:
        inputs = _sources.unlabelled(self._expected(), source)
        self._check_scale(source, inputs.as_split())
        return inputs

    def _expected(self) -> Expected:
        shape = tuple(self.description["input_shape"])
        return Expected(shape, self.classes, self.table, self.settings.reading())

    def _check_scale(self, source: Source, split: Split) -> None:
        # A table's columns each have their own scale, and a series may rightly leave its old one.
        if self.table is None:
            state = self.weights[1]
            moments = np.asarray(state["mean"][...]), np.asarray(state["std"][...])
            _scales.check_against_model(os.fspath(source), split, moments)


def load_model(run: str | os.PathLike[str], *, seed: int = 0) -> Classifier | Regressor:
    """The model that `jaxreg train --out run` trained, in inference mode.

    It has the weights of the newest checkpoint, or with `--select best` those of the best epoch.

    Args:
      run: The run's folder.
      seed: Starts the RNG streams, which matter only if gates or dropout are turned on.

    Returns:
      A model that takes raw inputs. `load_inputs` makes those from a table or from image files.

    Example:
      After `jaxreg train --out runs/digits`:

      >>> from jaxreg.data import load
      >>> from jaxreg.runs import load_model
      >>> x, y = load("digits").test.take(slice(5))
      >>> logits = load_model("runs/digits")(x)  # doctest: +SKIP
    """
    return Trained(Path(run).expanduser()).model(seed)


def load_inputs(run: str | os.PathLike[str], source: str | os.PathLike[str]) -> np.ndarray:
    """Reads data with no labels in the way that a run's own data was read.

    Columns get the run's order and categories, and images its size and colours.

    Args:
      run: The folder that was given to `jaxreg train` as `--out`.
      source: A table, an image or a folder of them, or an `.npz` file with `x` or `x_test`.

    Returns:
      A batch for `load_model(run)`: a table's rows in their order, or images in the order of their
      paths. For a forecast it has every window, of which the last gives the next value.

    Example:
      After a forecast was trained with `--out runs/prices`:

      >>> from jaxreg.runs import load_inputs, load_model
      >>> x = load_inputs("runs/prices", "prices.csv")  # doctest: +SKIP
      >>> next_value = load_model("runs/prices")(x[-1:])  # doctest: +SKIP
    """
    return Trained(Path(run).expanduser()).unlabelled(source).x
