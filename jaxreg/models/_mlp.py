"""A residual multi-layer perceptron."""

import functools

import jax
from flax import nnx

from jaxreg import AxisName, Execution, Remat, Scaling, Schedule, StackMode
from jaxreg.models._network import (
    DType,
    GatedNetwork,
    Norm,
    add,
    check_sizes,
    make_last_linear,
    make_norm,
)
from jaxreg.nnx import Dropout


class FeedForward(nnx.Module):
    """Norm, a dense layer four times as wide, GELU, dropout, and a dense layer back."""

    def __init__(
        self, width: int, norm: Norm, dropout: float, zero: bool, dtype: DType, rngs: nnx.Rngs
    ) -> None:
        self.norm = make_norm(norm, width, dtype, rngs)
        self.up = nnx.Linear(width, 4 * width, dtype=dtype, rngs=rngs)
        self.dropout = Dropout(dropout, rngs=rngs)
        self.down = make_last_linear(4 * width, width, zero, dtype, rngs)

    def __call__(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        return add(x, scale, self.down(self.dropout(nnx.gelu(self.up(self.norm(x))))))


class ResidualMLP(GatedNetwork):
    """A stack of gated feed-forward blocks: `x + gate * dense(gelu(dense(norm(x))))`.

    Args:
      in_features: The number of values in one example, which is flattened.
      num_classes: The number of outputs.
      depth: The number of blocks.
      width: The size of `x` between the blocks. Inside one it is four times as large.
      norm: The kind of norm: `"batch"`, `"layer"` or `"none"`.
      dropout: The rate of dropout inside each branch.
      zero_init: Whether each branch starts at zero, through its last dense layer.
      dtype: The dtype to compute in, such as `jnp.bfloat16`. The parameters stay float32.
      rate, schedule, mode, scaling, execution, axis_name, remat, rngs: As in `GatedNetwork`.

    Example:
      >>> from flax import nnx
      >>> from jaxreg.models import ResidualMLP
      >>> build = lambda: ResidualMLP(64, 10, depth=4, rngs=nnx.Rngs(0))
      >>> nnx.eval_shape(build).rates  # The model, without making its weights.
      (0.125, 0.25, 0.375, 0.5)
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        depth: int = 8,
        width: int = 128,
        norm: Norm = "layer",
        dropout: float = 0.0,
        zero_init: bool = True,
        dtype: DType = None,
        rate: float = 0.5,
        schedule: Schedule = "huang",
        mode: StackMode = "batch",
        scaling: Scaling = "inverted",
        execution: Execution = "auto",
        axis_name: AxisName = None,
        remat: Remat = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        check_sizes(width=width)
        super().__init__(
            depth,
            rngs=rngs,
            rate=rate,
            schedule=schedule,
            mode=mode,
            scaling=scaling,
            execution=execution,
            axis_name=axis_name,
            remat=remat,
        )
        self.embed = nnx.Linear(in_features, width, dtype=dtype, rngs=rngs)
        block = functools.partial(FeedForward, width, norm, dropout, zero_init, dtype)
        self.stack = self._stack(block, range(depth), rngs)
        self.norm = make_norm(norm, width, dtype, rngs)
        self.head = nnx.Linear(width, num_classes, rngs=rngs)

    def _embed(self, x: jax.Array) -> jax.Array:
        return self.embed(x.reshape(x.shape[0], -1))

    def _parts(self) -> list[nnx.Module]:
        return [self.stack]

    def _logits(self, x: jax.Array) -> jax.Array:
        return self.head(self.norm(x))
