"""A jitted training step, a plain loop and checkpoints, for any model."""

from jaxreg.training._checkpoints import Checkpoints
from jaxreg.training._decay import decay_mask
from jaxreg.training._linen import from_linen
from jaxreg.training._loop import shuffled_batches, train
from jaxreg.training._nnx import from_nnx
from jaxreg.training._step import TrainState, init_state, make_train_step

__all__ = [
    "Checkpoints",
    "TrainState",
    "decay_mask",
    "from_linen",
    "from_nnx",
    "init_state",
    "make_train_step",
    "shuffled_batches",
    "train",
]
