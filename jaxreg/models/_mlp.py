"""A residual multi-layer perceptron."""

import functools
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxreg._functional import checks
from jaxreg._functional.checks import AxisName, Execution, Remat, Scaling, Schedule
from jaxreg._functional.stack_checks import StackMode
from jaxreg.models._gates import Gates, add
from jaxreg.models._network import GatedNetwork, Norm, make_last_linear, make_norm
from jaxreg.nnx import Dropout


class FeedForward(nnx.Module):
    """Norm, a dense layer four times as wide, GELU, dropout, and a dense layer back."""

    def __init__(
        self, width: int, norm: Norm, dropout: float, zero: bool, dtype: Any, rngs: nnx.Rngs
    ) -> None:
        self.norm = make_norm(norm, width, dtype, rngs)
        self.up = nnx.Linear(width, 4 * width, dtype=dtype, rngs=rngs)
        self.dropout = Dropout(dropout, rngs=rngs)
        self.down = make_last_linear(4 * width, width, zero, dtype, rngs)

    def branch(self, x: jax.Array) -> jax.Array:
        return self.down(self.dropout(nnx.gelu(self.up(self.norm(x)))))

    def __call__(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        return add(x, scale, self.branch(x))


class ResidualMLP(GatedNetwork):
    """`depth` gated feed-forward blocks. Each example is flattened to `in_features` values.

    With `zero_init` each branch starts at zero, through its last dense layer. `gating` holds
    the keywords of `GatedNetwork`.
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
        zero_init: bool = False,
        dtype: DTypeLike | None = None,
        rate: float = 0.5,
        schedule: Schedule = "huang",
        mode: StackMode = "batch",
        scaling: Scaling = "inverted",
        execution: Execution = "auto",
        axis_name: AxisName = None,
        remat: Remat = "auto",
        gates_per_layer: int = 1,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            checks.count("depth", depth),
            rngs=rngs,
            rate=rate,
            schedule=schedule,
            mode=mode,
            scaling=scaling,
            execution=execution,
            axis_name=axis_name,
            remat=remat,
            gates_per_layer=gates_per_layer,
        )
        self.embed = nnx.Linear(in_features, checks.count("width", width), dtype=dtype, rngs=rngs)
        block = functools.partial(FeedForward, width, norm, dropout, zero_init, dtype)
        self.stack = self._stack(block, range(depth), rngs)
        self.norm = make_norm(norm, width, dtype, rngs)
        self.head = nnx.Linear(width, num_classes, rngs=rngs)

    def _forward(self, x: jax.Array, gates: Gates) -> jax.Array:
        return self.head(self.norm(gates.stack(self.stack, self.embed(x.reshape(len(x), -1)))))
