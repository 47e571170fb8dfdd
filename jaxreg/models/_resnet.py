"""The CIFAR ResNet of Huang, Sun, Liu, Sedra and Weinberger (2016)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxreg import AxisName, Execution, Remat, Scaling, Schedule, StackMode, sample_gate
from jaxreg.models._network import (
    Call,
    DType,
    GatedNetwork,
    Norm,
    Rate,
    Rates,
    add,
    check_sizes,
    make_norm,
)
from jaxreg.nnx import Dropout, residual


class _ConvNorm(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, stride: int, norm: Norm, dtype: DType, rngs: nnx.Rngs
    ) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (3, 3),
            stride,
            padding=1,
            use_bias=norm == "none",
            kernel_init=nnx.initializers.variance_scaling(2.0, "fan_out", "normal"),
            dtype=dtype,
            rngs=rngs,
        )
        self.norm = make_norm(norm, outputs, dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))

    def start_at_zero(self, channels: int) -> None:
        """Makes the first `channels` outputs zero."""
        last = getattr(self.norm, "scale", self.conv.kernel)
        last[...] = jnp.where(jnp.arange(last.shape[-1]) < channels, 0, last[...])


class _Block(nnx.Module):
    def __init__(
        self,
        width: int,
        stride: int,
        norm: Norm,
        dropout: float,
        zero: bool,
        dtype: DType,
        rngs: nnx.Rngs,
    ) -> None:
        self.first = _ConvNorm(width // stride, width, stride, norm, dtype, rngs)
        self.dropout = Dropout(dropout, rngs=rngs)
        self.second = _ConvNorm(width, width, 1, norm, dtype, rngs)
        if zero:
            # Where the shortcut is padding, the sum would be 0 and its ReLU pass no gradient, ever.
            self.second.start_at_zero(width // stride)

    def branch(self, x: jax.Array) -> jax.Array:
        return self.second(self.dropout(nnx.relu(self.first(x))))

    def __call__(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        # The input has been through a ReLU, so a dropped block is the identity.
        return nnx.relu(add(x, scale, self.branch(x)))


def _pool_and_pad(x: jax.Array) -> jax.Array:
    """A 2x2 average pool, then as many channels again of zeros."""
    batch, height, width, channels = x.shape
    x = jnp.concatenate([x, x[:, -1:]], 1) if height % 2 else x
    x = jnp.concatenate([x, x[:, :, -1:]], 2) if width % 2 else x
    # One axis at a time: on an Explicit mesh, a reshape may split only one.
    x = x.reshape(batch, -1, 2, *x.shape[2:])
    x = x.reshape(*x.shape[:3], -1, 2, channels).mean((2, 4))
    return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, channels)))


class ResNet(GatedNetwork):
    """The CIFAR ResNet, whose blocks compute `relu(shortcut(x) + gate * branch(x))`.

    It takes images of shape `(batch, height, width, channels)`, and has three stages of `n` blocks.
    A branch has two 3x3 convolutions, each with a norm. The paper uses `scaling="original"`,
    `zero_init=False` and `drop_downsampling=True`.

    Args:
      in_channels: The number of channels in an image.
      num_classes: The number of outputs.
      depth: The number of layers, `6n + 2`, such as 20, 56 or 110.
      width: The channels of the first stage. The others have twice and four times as many.
      norm: The kind of norm: `"batch"`, `"layer"` or `"none"`.
      dropout: The rate of dropout inside each branch.
      zero_init: Whether each branch starts at zero, through its last norm's scale, or with
        `norm="none"` its last convolution. The channels that a downsampling block adds are left
        out, since they have no shortcut and would never learn.
      drop_downsampling: Whether the two blocks that downsample are dropped too, as in the paper.
        Otherwise their rate is 0, and the others keep their rates.
      dtype: The dtype to compute in, such as `jnp.bfloat16`. The parameters stay float32.
      rate, schedule, mode, scaling, execution, axis_name, remat, rngs: As in `GatedNetwork`.

    Example:
      >>> from flax import nnx
      >>> from jaxreg.models import ResNet
      >>> build = lambda: ResNet(3, 10, depth=14, rate=0.75, rngs=nnx.Rngs(0))
      >>> nnx.eval_shape(build).rates  # The model, without making its weights.
      (0.125, 0.25, 0.0, 0.5, 0.0, 0.75)

    References:
      He et al., 2016. Deep Residual Learning for Image Recognition.
      https://arxiv.org/abs/1512.03385

      Huang et al., 2016. Deep Networks with Stochastic Depth. https://arxiv.org/abs/1603.09382
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        depth: int = 20,
        width: int = 16,
        norm: Norm = "batch",
        dropout: float = 0.0,
        zero_init: bool = True,
        drop_downsampling: bool = False,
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
        check_sizes(depth=depth, width=width)
        n, remainder = divmod(depth - 2, 6)
        if remainder or n < 1:
            raise ValueError(f"depth={depth} is not 6n+2. Use 8, 14, 20, 32, 56, 110 or the like.")
        self.drop_downsampling = drop_downsampling
        super().__init__(
            3 * n,
            rngs=rngs,
            rate=rate,
            schedule=schedule,
            mode=mode,
            scaling=scaling,
            execution=execution,
            axis_name=axis_name,
            remat=remat,
        )
        self.stem = _ConvNorm(in_channels, width, 1, norm, dtype, rngs)
        # (width, stride, blocks). A block that downsamples has shapes of its own.
        plan = [(width, 1, range(n))]
        for wider, start in ((2 * width, n), (4 * width, 2 * n)):
            plan += [(wider, 2, range(start, start + 1)), (wider, 1, range(start + 1, start + n))]
        options = (norm, dropout, zero_init, dtype)
        self.stacks = nnx.List(
            self._stack(functools.partial(_Block, wide, stride, *options), blocks, rngs)
            if stride == 1
            else self._with_axis(_Block(wide, stride, *options, rngs))
            for wide, stride, blocks in plan
            if blocks
        )
        self.head = nnx.Linear(4 * width, num_classes, rngs=rngs)

    def _rates_at(self, rate: Rate) -> Rates:
        downsamples = np.isin(range(self.length), (self.length // 3, 2 * self.length // 3))
        return super()._rates_at(rate) * np.where(downsamples, float(self.drop_downsampling), 1.0)

    def _gated_blocks(self) -> dict[tuple[str | int, ...], bool]:
        alone = (i for i, part in enumerate(self.stacks) if isinstance(part, _Block))
        return {("stacks", i): False for i in alone}

    def _embed(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.stem(x))

    def _parts(self) -> list[nnx.Module]:
        return list(self.stacks)

    def _run(self, part: nnx.Module, x: jax.Array, call: Call) -> tuple[jax.Array, jax.Array]:
        if not isinstance(part, _Block):
            return super()._run(part, x, call)
        # A rate of 0 that is static needs no conditional.
        options = self._options()
        options["rate"] = call.rates[0] if self.drop_downsampling else 0.0
        if self.mode == "fixed-depth":
            # A stack of one layer: nothing is saved, unless a conditional was asked for.
            options |= {"mode": "batch", "execution": self.execution.replace("auto", "mask")}
        gate = False if call.layers == [] else None if call.gates is None else call.gates[0]
        y = residual(call.key, _Block.branch, part, x, shortcut=_pool_and_pad, gate=gate, **options)
        if call.key is not None:
            gate = sample_gate(call.key, len(x), rate=options["rate"], mode=options["mode"])
        return nnx.relu(y), jnp.asarray(True if gate is None else gate)[None]

    def _logits(self, x: jax.Array) -> jax.Array:
        return self.head(x.mean((1, 2)))
