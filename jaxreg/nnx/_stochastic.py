"""The base of every module that draws keys in training."""

from flax import nnx

from jaxreg.nnx._arguments import Rngs, stream


class Stochastic(nnx.Module):
    def __init__(self, deterministic: bool | None, rng_collection: str, rngs: Rngs) -> None:
        self.deterministic = deterministic
        self.rng_collection = rng_collection
        self.rngs = nnx.data(None if rngs is None else stream(rngs, rng_collection).fork())

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch between training and inference.

        Args:
          deterministic: True for inference.
        """
        if deterministic is not None:
            self.deterministic = deterministic
