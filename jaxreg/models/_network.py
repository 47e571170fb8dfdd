"""What the reference networks share: one set of gates, and scanned stacks of blocks."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import jaxreg
from jaxreg import AxisName, Execution, Remat, Scaling, Schedule, StackMode, StagedRate
from jaxreg.nnx import BatchNorm, Dropout, LayerNorm, LayerStack

Norm = Literal["batch", "layer", "none"]
DType = DTypeLike | None
Rate = ArrayLike | StagedRate
Rates = np.ndarray | jax.Array | StagedRate


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int | np.integer):
            raise TypeError(f"{name}={size!r} is not a static integer. Pass a Python int.")
        if size < 1:
            raise ValueError(f"{name}={size} is too small. Pass at least 1.")


def make_norm(norm: Norm, features: int, dtype: DType, rngs: nnx.Rngs) -> Callable[..., jax.Array]:
    if norm not in get_args(Norm):
        raise ValueError(f"norm={norm!r} is not known. Use one of {get_args(Norm)}.")
    if norm == "batch":
        return BatchNorm(features, momentum=0.9, dtype=dtype, rngs=rngs)
    return LayerNorm(features, dtype=dtype, rngs=rngs) if norm == "layer" else nnx.identity


def make_last_linear(
    inputs: int, outputs: int, zero: bool, dtype: DType, rngs: nnx.Rngs
) -> nnx.Linear:
    """The dense layer that ends a branch."""
    init = nnx.initializers.zeros if zero else nnx.initializers.lecun_normal()
    return nnx.Linear(inputs, outputs, kernel_init=init, dtype=dtype, rngs=rngs)


def add(x: jax.Array, scale: jax.Array, branch: jax.Array) -> jax.Array:
    """`x + scale * branch` in at least float32: bfloat16 would round 1/0.9 with a bias."""
    wide = x.dtype if x.dtype.itemsize > 4 else np.dtype(np.float32)
    return (x.astype(wide) + scale * branch.astype(wide)).astype(x.dtype)


class Call(NamedTuple):
    """What one forward pass gives to a stack, or to a block that stands alone."""

    key: jax.Array | None
    rates: Rates
    gates: jax.Array | None
    layers: list[int] | None


class GatedNetwork(nnx.Module):
    """The base of the reference networks, which holds their gates. Build one of its subclasses.

    The attribute `rates` has the drop rate of each branch, from input to output. With
    `mode="fixed-depth"` each stack draws its own layers, and the branches of a layer share a gate.

    Args:
      depth: The number of gated layers.
      rate: The drop probability, which `schedule` turns into a rate for each layer.
      schedule: How the rate grows with depth, as in `jaxreg.drop_rates`.
      mode, scaling, execution, axis_name, remat: As in `jaxreg.scan_layers`.
      rngs: The source of the initial weights, and of the keys for gates and dropout.

    Example:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> from jaxreg.models import ResidualMLP
      >>> def logits():
      ...     model = ResidualMLP(3, 2, depth=2, rngs=nnx.Rngs(0))
      ...     return model(jnp.ones((5, 3)), gates=[True, False])  # Only the first block.
      >>> nnx.eval_shape(logits).shape
      (5, 2)
    """

    # The names of a layer's blocks, if it has several.
    _pattern: tuple[str, ...] | None = None
    # `with_rate` leaves a traced or staged rate in this closure, where it is no state.
    _followed: Callable[[], Rates] | None = None

    def __init__(
        self,
        depth: int,
        *,
        rate: float = 0.5,
        schedule: Schedule = "huang",
        mode: StackMode = "batch",
        scaling: Scaling = "inverted",
        execution: Execution = "auto",
        axis_name: AxisName = None,
        remat: Remat = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        check_sizes(depth=depth)
        self.length = int(depth)
        self.schedule = schedule
        if not isinstance(rates := self._rates_at(rate), np.ndarray):
            raise TypeError(f"rate={rate!r} is not a number. Pass a rate that varies to the call.")
        self.rates = tuple(rates.repeat(len(self._pattern or [None])).tolist())
        self.mode = mode
        self.scaling = scaling
        self.execution = execution
        self.axis_name = axis_name
        self.remat = remat
        self.deterministic = False
        self.rngs = rngs.dropout.fork()

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch between training and inference.

        Args:
          deterministic: True for inference.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def __call__(
        self,
        x: ArrayLike,
        *,
        rate: Rate | None = None,
        gates: ArrayLike | None = None,
        layers: Sequence[int] | None = None,
    ) -> jax.Array:
        """Runs the network.

        Args:
          x: A batch of inputs.
          rate: Takes the place of the constructor's. It may be staged, and except at fixed depth
            traced.
          gates: A Boolean for each branch, to apply as in training in place of a draw.
          layers: At inference, the only blocks or transformer layers to run, counted from 0.

        Returns:
          The logits, in float32, of shape `(batch, num_classes)`.
        """
        return self.with_active_depth(x, rate=rate, gates=gates, layers=layers)[0]

    def with_active_depth(
        self,
        x: ArrayLike,
        *,
        rate: Rate | None = None,
        gates: ArrayLike | None = None,
        layers: Sequence[int] | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Runs the network as `GatedNetwork.__call__` does, and counts the branches that it kept.

        Returns:
          The logits, and the number of branches that the average example went through.
        """
        width = len(self.rates) // self.length
        if rate is not None:
            rates = self._rates_at(rate)
        else:
            rates = np.array(self.rates[::width]) if self._followed is None else self._followed()
        gates = None if gates is None else jnp.asarray(gates)
        if gates is not None and gates.shape[:1] != (len(self.rates),):
            raise ValueError(
                f"gates has shape {gates.shape}. Pass {len(self.rates)}, one a branch."
            )
        chosen = None if layers is None else self._checked(layers)
        key = self.rngs() if gates is None and not self.deterministic else None

        x, start, active = self._embed(jnp.asarray(x)), 0, jnp.float32(0)
        for part in self._parts():
            stop = start + (part.length if isinstance(part, LayerStack) else 1)
            call = Call(
                None if key is None else jax.random.fold_in(key, start),
                rates[start:stop],
                None if gates is None else gates[start * width : stop * width],
                None if chosen is None else [i - start for i in chosen if start <= i < stop],
            )
            x, kept = self._run(part, x, call)
            start, active = stop, active + kept.mean(dtype=jnp.float32) * len(kept)
        return self._logits(x).astype(jnp.float32), active

    def _checked(self, layers: Sequence[int]) -> list[int]:
        """Each stack sees only its own layers, and could not notice an index past the last."""
        is_static = not isinstance(layers, jax.core.Tracer) and np.ndim(layers) == 1
        given = np.asarray(layers).tolist() if is_static else [None]
        if given != [i for i in range(self.length) if i in given] or bool in map(type, given):
            raise ValueError(
                f"layers={layers!r} does not fit a network of {self.length}. "
                f"Pass a static list of increasing indices from 0 to {self.length - 1}."
            )
        return given

    def _rates_at(self, rate: Rate) -> Rates:
        """The rate of each layer."""
        return jaxreg.drop_rates(self.length, rate, schedule=self.schedule)

    def _follow_rate(self, rate: Rate) -> None:
        """What `with_rate` does to the view of a network."""
        rates = self._rates_at(rate)
        if isinstance(rates, np.ndarray):
            self.rates = tuple(rates.repeat(len(self.rates) // self.length).tolist())
            self._followed = None
        else:
            self._followed = lambda: rates

    def _options(self) -> dict[str, Any]:
        names = ("mode", "scaling", "execution", "axis_name", "remat", "deterministic")
        return {name: getattr(self, name) for name in names}

    def _with_axis(self, block: nnx.Module) -> nnx.Module:
        """`block`, whose dropout gives each shard of the batch a mask of its own."""
        block.set_attributes(Dropout, axis_name=self.axis_name, raise_if_not_found=False)
        return block

    def _stack(
        self, make_block: Callable[[nnx.Rngs], nnx.Module], layers: range, rngs: nnx.Rngs
    ) -> LayerStack:
        """Those layers of the network. They are scanned, so depth adds no compile time."""

        def make(params_key: jax.Array, dropout_key: jax.Array) -> nnx.Module:
            return self._with_axis(make_block(nnx.Rngs(params=params_key, dropout=dropout_key)))

        blocks = nnx.vmap(make)(*jax.random.split(rngs.params(), (2, len(layers))))
        rates = self.rates[:: len(self.rates) // self.length][layers.start : layers.stop]
        return LayerStack(blocks, rates=rates, pattern=self._pattern, **self._options())

    def _run(self, part: nnx.Module, x: jax.Array, call: Call) -> tuple[jax.Array, jax.Array]:
        """The output of a part, and the gates of its branches."""
        assert isinstance(part, LayerStack)
        options = self._options()
        if call.gates is not None and self.mode == "fixed-depth":
            options["mode"] = "batch"  # Chosen gates may differ between examples.
        # The network's attributes rule, since they may have been set after the stack was built.
        stack = LayerStack(part.blocks, rates=call.rates, pattern=self._pattern, **options)
        return stack(x, rngs=call.key, gates=call.gates, layers=call.layers, return_gates=True)

    def _embed(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _parts(self) -> Sequence[nnx.Module]:
        """The stacks, and the blocks that stand alone, from input to output."""
        raise NotImplementedError

    def _logits(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError
