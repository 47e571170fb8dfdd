"""Stochastic depth for a whole model: its graph runs again, with a gate on each residual sum."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxreg._core import checks
from jaxreg._core.checks import AxisName, Execution, Scaling, Schedule, StackMode
from jaxreg._core.types import BranchState, Fn, Key, PyTree, Stream, WithState
from jaxreg._cpu import call_rewritten
from jaxreg._depth.gate import streams
from jaxreg._depth.gate.options import GateOptions, GatesLike
from jaxreg._depth.gate.rates import RatesLike
from jaxreg._depth.model import drawing
from jaxreg._depth.model.model import Model
from jaxreg._depth.model.rewrite import Runner
from jaxreg._depth.model.table import Group, Table, Where, check_choice
from jaxreg._depth.model.tracing import Call, with_state
from jaxreg._jax.remat import Remat


def gate_residuals(
    key: Key,
    fn: Fn,
    x: Stream,
    *args: object,
    rate: RatesLike,
    mode: StackMode,
    deterministic: bool,
    schedule: Schedule = "timm",
    scaling: Scaling = "inverted",
    execution: Execution = "auto",
    where: Where = None,
    group: Group = None,
    gates: GatesLike | None = None,
    return_gates: bool = False,
    state: BranchState = None,
    axis_name: AxisName = None,
    remat: Remat = "auto",
) -> PyTree:
    """`fn(x, *args)`, with each `h + branch(h)` inside it run as `h + gate * branch(h)`.

    It traces `fn`, finds the residual sums, and gates each as `residual` would, so a dropped branch
    is really skipped. The model's code and parameters stay as they are.
    `jaxreg.analysis.find_residuals` shows what is found. `fn` may be traced several times, so it
    must have no Python side effects.

    Args:
      key: A PRNG key. It may be None with `deterministic` or `gates`.
      fn: The model, `fn(x, *args) -> y`. It may close over its parameters. Switch off its own
        stochastic depth, if it has any.
      x: An array, or a pytree of arrays such as tokens and their mask. Row and subset gates need
        the batch on the first axis of each.
      *args: Further arguments for `fn`, which all examples share.
      rate: The drop probability that `schedule` spreads over the gates, or one for each gate. A
        lone gate gets `rate` itself.
      mode: `"batch"`, `"row"` and `"subset"` are as in `residual`. With `"fixed-depth"`, a scan
        whose step is one group runs over its kept steps alone, as in `scan_layers`.
      schedule: How one rate is spread, as in `drop_rates`.
      where: A function that is given each entry of `find_residuals`, and says whether to gate it.
        `rate` and `gates` then count only the chosen ones.
      group: A number `n` gives one gate to each run of `n` chosen residuals, so 2 drops a layer's
        attention and MLP together. A function is given each entry of `find_residuals`, and
        neighbours with equal results share a gate. `rate` and `gates` then count groups.
      gates: Booleans of shape `(gates,)` or `(gates, batch)`, in the order of execution. They apply
        as in training, in place of the draw.
      return_gates: Whether to return the gates too. At inference they are all True.
      state: A pytree of arrays, such as batch statistics. `fn` then takes a keyword `state` and
        returns `(y, state)`. A leaf that is computed from a dropped branch stays as it was.

    Returns:
      What `fn` returns, with `(y, gates)` in the place of `y` if `return_gates` is set.

    Example:
      >>> import jax.numpy as jnp, jaxreg
      >>> def model(x):
      ...     for weight in (1.0, 2.0):
      ...         x = x + x @ jnp.full((1, 1), weight)
      ...     return x
      >>> jaxreg.gate_residuals(None, model, jnp.ones(1), gates=[False, True], rate=0.2,
      ...                       mode="batch", deterministic=False).tolist()  # 1 + 2 / 0.8
      [3.5]

    References:
      Huang et al., 2016. Deep Networks with Stochastic Depth. https://arxiv.org/abs/1603.09382
    """
    gated = ModelGates(
        key,
        GateOptions(
            mode=mode,
            deterministic=deterministic,
            scaling=scaling,
            execution=execution,
            axis_name=axis_name,
            remat=remat,
        ),
        rate=rate,
        schedule=schedule,
        where=where,
        group=group,
        gates=gates,
        return_gates=return_gates,
    )
    y, after = gated(with_state(fn, args, state), x, state, holders=[fn, *args])
    return y if state is None else (y, after)


@dataclasses.dataclass(frozen=True)
class ModelGates:
    """The arguments of `gate_residuals` that say how to gate. Its Flax forms share this."""

    key: Key
    options: GateOptions
    _: dataclasses.KW_ONLY
    rate: RatesLike
    schedule: Schedule
    where: Where
    group: Group
    gates: GatesLike | None
    return_gates: bool

    def __post_init__(self) -> None:
        checks.options(mode=self.options.mode, execution=self.options.execution, modes=StackMode)
        checks.choice("schedule", self.schedule, Schedule)
        check_choice(self.where, self.group)

    @property
    def changes_nothing(self) -> bool:
        is_plain = self.gates is None and not self.return_gates
        return is_plain and self.options.deterministic and self.options.scaling != "original"

    def __call__(
        self, call: Call, x: Stream, state: BranchState, holders: Sequence[object] = ()
    ) -> WithState:
        if self.changes_nothing:
            return call(x, streams.fresh(state))
        x = streams.checked("x", x)
        model = Model(call, x, state)
        division = Table(model, holders).checked_division(self.where, self.group)
        count = len(set(division.gates) - {None})
        rates = drawing.rates_for(count, self.rate, self.schedule)
        drawn = drawing.draw(self.key, x, rates, self.gates, division, self.options)
        drawn = self.options.agreed(drawn, x)
        gates = drawing.for_each_sum(drawn, division.gates)
        runner = Runner(division, self.options, drawing.few_sizes(gates, division.plan))
        inputs = jax.tree.leaves((x, state))
        # On a CPU, the stem and the blocks that have no gate get the kernels too.
        results = call_rewritten(lambda: runner(inputs, gates))
        # A leaf that is only handed through stays the same object, so Flax sees no change in it.
        given = dict(zip(model.trace.graph.inputs, inputs, strict=True))
        outputs = map(given.get, model.trace.graph.outputs, results)
        y, after = model.trace.result(outputs)
        if self.return_gates:
            y = y, jnp.ones(count, bool) if drawn.kept is None else jnp.asarray(drawn.kept)
        return y, after

    def all_kept(self, call: Call, x: Stream, state: BranchState) -> jax.Array:
        """Gates that keep everything, of the shape that a call would return."""
        if self.gates is not None:
            return jnp.ones_like(jnp.asarray(self.gates), bool)
        groups = Table(Model(call, x, state)).groups(self.where, self.group)
        is_by_rows = self.options.mode in ("row", "subset") and not self.options.deterministic
        rows = (streams.batch_size(x),) if is_by_rows else ()
        return jnp.ones((len(set(groups) - {None}), *rows), bool)
