"""Stochastic depth for a whole model: its graph runs again, with a gate on each residual sum."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import checks
from jaxreg._core.checks import AxisName, Execution, Mode, Scaling, Schedule
from jaxreg._core.types import BranchState, Fn, Key, PyTree, Stream, WithState
from jaxreg._depth.gate import engine, streams
from jaxreg._depth.gate.arms import Block, Inputs
from jaxreg._depth.gate.draws import Gate
from jaxreg._depth.gate.options import ByName, GateOptions, GatesLike
from jaxreg._depth.gate.rates import Rates, RatesLike, StagedRate, checked_rates, drop_rates
from jaxreg._depth.model import resizing
from jaxreg._depth.model.finder import Branch, Plan
from jaxreg._depth.model.graph import Graph, Node, Values, run
from jaxreg._depth.model.resizing import Layout
from jaxreg._depth.model.table import Call, FoundResidual, Model, Residuals, with_state
from jaxreg._depth.stack.scans import scan_gates
from jaxreg._jax.remat import Remat

Where = Callable[[FoundResidual], bool] | None


def gate_residuals(
    key: Key,
    fn: Fn,
    x: Stream,
    *args: object,
    rate: RatesLike,
    mode: Mode,
    deterministic: bool,
    schedule: Schedule = "timm",
    scaling: Scaling = "inverted",
    execution: Execution = "auto",
    where: Where = None,
    gates: GatesLike | None = None,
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
      rate: The drop probability that `schedule` spreads over the gates, or one for each gate.
      schedule: How one rate is spread, as in `drop_rates`.
      where: A function that is given each entry of `find_residuals`, and says whether to gate it.
        `rate` and `gates` then count only the chosen ones.
      gates: Booleans of shape `(gates,)` or `(gates, batch)`, in the order of execution. They apply
        as in training, in place of the draw.
      state: A pytree of arrays, such as batch statistics. `fn` then takes a keyword `state` and
        returns `(y, state)`. A leaf that a dropped branch would have written stays as it was.

    Returns:
      What `fn` returns.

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
    options = ModelGating.of(locals())
    y, after = options(with_state(fn, args, state), x, state)
    return y if state is None else (y, after)


@dataclasses.dataclass
class ModelGating(ByName):
    """The arguments of `gate_residuals` that say how to gate."""

    key: Key
    rate: RatesLike
    mode: Mode
    deterministic: bool
    schedule: Schedule
    scaling: Scaling
    execution: Execution
    where: Where
    gates: GatesLike | None
    axis_name: AxisName
    remat: Remat

    def __post_init__(self) -> None:
        checks.options(mode=self.mode, execution=self.execution)
        checks.choice("schedule", self.schedule, Schedule)
        self._gating = GateOptions.of(vars(self), in_axes=0)
        if not (self.where is None or callable(self.where)):
            raise TypeError(
                f"where={self.where!r} is not a function. Pass one that takes an entry of "
                "find_residuals, as in lambda found: found.index >= 4."
            )

    @property
    def changes_nothing(self) -> bool:
        return self._gating.deterministic and self.gates is None and self.scaling != "original"

    def __call__(self, call: Call, x: Stream, state: BranchState) -> WithState:
        if self.changes_nothing:
            return call(x, streams.fresh(state))
        x = streams.checked("x", x)
        model = Model(call, x, state)
        chosen = self._chosen(model.plan)
        gates = self._drawn(x, chosen)
        rows = streams.batch_size(x) if gates.kept is not None and gates.kept.ndim == 2 else None
        inputs = jax.tree.leaves((x, state))
        values = dict(zip(model.graph.inputs, inputs, strict=True))
        olds = {i: values[old] for i, old in model.plan.state.items() if old is not None}
        runner = _Runner(self._gating, model.plan, model.at, rows, {})
        return jax.tree.unflatten(model.tree, runner(lambda: inputs, olds, gates, chosen))

    def _chosen(self, plan: Plan) -> np.ndarray:
        if not plan.count:
            raise ValueError(
                "fn has no residual sum h + branch(h), with a matmul, convolution or pooling in "
                f"the branch. Gate its blocks by hand, with residual or layer_drop.\n"
                f"{Residuals(plan)}"
            )
        chosen = np.ones(plan.count, bool)
        if self.where is not None:
            chosen = np.array([bool(self.where(found)) for found in Residuals(plan)])
        if not chosen.any():
            raise ValueError(f"where chooses no residual. Choose one.\n{Residuals(plan)}")
        for index, (branch, _) in enumerate(plan):
            if chosen[index] and branch.problem:
                raise ValueError(
                    f"Residual {index}, at {branch.sum.source}, cannot be gated: {branch.problem}. "
                    "Or leave it out with where=."
                )
        return chosen

    def _drawn(self, x: Stream, chosen: np.ndarray) -> Gate:
        """A gate for every residual. One that is not chosen keeps everything, unscaled."""
        count = int(chosen.sum())
        rate: Any = self.rate  # One, or one for each gate.
        rates: Rates
        value = rate.value if isinstance(rate, StagedRate) else rate
        if not isinstance(value, Sequence) and np.ndim(value) == 0:
            rates = drop_rates(count, rate, schedule=self.schedule)
        elif len(value) == count:
            rates = checked_rates(rate, count)
        else:
            raise ValueError(
                f"rate has {len(value)} entries, but the model has {count} gates. Pass one for "
                "each, or one number. analysis.find_residuals lists them."
            )
        gates = self._gating.gates(self.key, x, rates, self.gates)
        if chosen.all():
            return gates
        gates = gates[np.maximum(np.cumsum(chosen) - 1, 0)]
        return dataclasses.replace(
            gates,
            kept=None if gates.kept is None else (gates.kept.T | ~chosen).T,
            factor=gates.factor * chosen + ~chosen,
            floors=gates.floors and tuple((chosen * gates.floors).tolist()),
        )


@dataclasses.dataclass(frozen=True)
class _Runner:
    """Runs one plan. `at(n)` is its graph for `n` rows, and `rows` is None for batch gates."""

    options: GateOptions
    plan: Plan
    at: Callable[[int], Graph]
    rows: int | None
    runs: Mapping[int, int]

    @functools.cached_property
    def _layouts(self) -> dict[int, Layout]:
        if self.rows is None or self.rows == 1:
            return {}
        return resizing.layouts(self.plan.graph, self.at(2 * self.rows), self.rows, self.runs)

    def __call__(
        self,
        inputs: Callable[[], Sequence[jax.Array]],
        olds: Values,
        gates: Gate | list[Gate],
        chosen: np.ndarray,
    ) -> list[jax.Array | None]:
        """The outputs, with None for those not needed. `olds` has the state, by output position."""
        plan, graph = self.plan, self.plan.graph
        values = graph.known | dict(zip(graph.inputs, inputs(), strict=True))

        def read(wanted: Sequence[int]) -> list[jax.Array]:
            # Inside a branch or a checkpoint, a layer's weights are sliced again and not saved.
            fresh = dict(zip(graph.inputs, inputs(), strict=True))
            return [fresh.get(v, values[v]) for v in wanted]

        written: Values = {}
        first = 0
        for node in plan.steps:
            if branch := plan.branches.get(node):
                if chosen[first]:
                    values[node.outs[0]], state = self._gated(
                        branch, values, read, olds, gates[first]
                    )
                else:
                    run([*branch.nodes, node], values)
                    state = {i: values[graph.outputs[i]] for i in branch.writes}
                written |= state
                first += 1
            elif node in plan.inner:
                count = plan.inner[node].count * node.eqn.params.get("length", 1)
                part = slice(first, first := first + count)
                own = functools.partial(read, node.ins)
                outs = self._entered(node, own, olds, gates[part], chosen[part])
                values.update(zip(node.outs, outs, strict=True))
            else:
                run([node], values)
        needed = {*plan.results, *plan.state} - written.keys()
        return [values[v] if i in needed else written.get(i) for i, v in enumerate(graph.outputs)]

    def _entered(
        self,
        node: Node,
        inputs: Callable[[], Sequence[jax.Array]],
        olds: Values,
        gates: Gate | list[Gate],
        chosen: np.ndarray,
    ) -> Sequence[PyTree]:
        """Runs a checkpoint or a scan that holds residuals."""
        plan, params = self.plan.inner[node], node.eqn.params

        def at(rows: int) -> Graph:
            twin = resizing.twin(node, self.plan.graph, self.at(rows))
            if twin.eqn.params.get("length") != params.get("length"):
                raise ValueError(
                    f"The length of the scan at {node.source} depends on the batch size, so its "
                    "gates cannot be counted. Call gate_residuals inside that scan."
                )
            return twin.bodies[0]

        pairs = zip(node.ins, plan.graph.inputs, strict=True)
        runs = {inner: self._layouts[v].run for v, inner in pairs if v in self._layouts}
        leaves = {i: self.plan.leaf(node.outs[i]) for i in plan.state}
        olds = {i: olds[leaf] for i, leaf in leaves.items() if leaf in olds}
        if node.name == "remat2":
            runner = _Runner(self._deferring(), plan, at, self.rows, runs)
            return node.checkpointed(lambda: runner(inputs, olds, gates, chosen))()

        runner = _Runner(self.options, plan, at, self.rows, runs)
        (start, end), args = node.scan_parts(), list(inputs())
        carried = end - start
        anywhere = np.asarray(chosen.reshape(params["length"], -1).any(axis=0))

        def step(carry: PyTree, read: Callable[[], PyTree], gates: list[Gate]) -> PyTree:
            olds = read()[1] | dict(enumerate(carry))
            outs = runner(lambda: [*args[:start], *carry, *read()[0]], olds, gates, anywhere)
            return outs[:carried], outs[carried:]

        def in_order(stacked: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf: leaf[::-1], stacked) if params["reverse"] else stacked

        stacked = in_order((args[end:], {i: old for i, old in olds.items() if i >= carried}))
        columns = [_stacked(gates[i :: plan.count]) for i in range(plan.count)]
        carry, ys = scan_gates(
            step, args[start:end], stacked, columns, params["length"], params["unroll"]
        )
        return [*carry, *in_order(ys)]

    def _deferring(self) -> GateOptions:
        """Where the model has a checkpoint, its policy decides what is saved."""
        is_auto = self.options.remat == "auto"
        return dataclasses.replace(self.options, remat=False) if is_auto else self.options

    def _gated(
        self,
        branch: Branch,
        values: Values,
        read: Callable[[Sequence[int]], list[jax.Array]],
        olds: Values,
        gate: Gate,
    ) -> tuple[jax.Array, Values]:
        """The gated sum, and the state that the branch writes."""
        graph, rows, layouts = self.plan.graph, self.rows, self._layouts
        total = graph.types[branch.sum.outs[0]]
        # Where the batch is one example, all of an array belongs to it.
        stream = layouts.get(branch.sum.outs[0], resizing.WHOLE if rows == 1 else None)
        if rows is not None and not (stream and stream.run):
            raise ValueError(
                f"The sum at {branch.sum.source}, of shape {total.shape}, has no axis that holds "
                "each example apart. Leave it out with where=, or use mode='batch'."
            )
        batched = [v for v in branch.inputs if v in layouts and layouts[v].run]
        batched = [v for v in batched if v != branch.shortcut]

        def call(state: Values, x: jax.Array, *args: jax.Array) -> tuple[jax.Array, Values]:
            seen = len(x) if stream else None
            given = dict(zip(branch.inputs, read(branch.inputs), strict=True))
            given[branch.shortcut] = stream.from_rows(x, total.ndim) if stream else x
            for v, arg in zip(batched, args, strict=True):
                given[v] = layouts[v].from_rows(arg, graph.types[v].ndim)
            own = self._on(seen, branch, given)
            y = jnp.broadcast_to(own[branch.out], given[branch.shortcut].shape)
            state = {i: own[graph.outputs[i]] for i in branch.writes}
            return stream.to_rows(y, len(x)) if stream else y, state

        x = jnp.asarray(values[branch.shortcut])
        x = stream.to_rows(x, rows) if stream else x
        args = tuple(layouts[v].to_rows(values[v], rows) for v in batched)
        # A value that is sown has no old one, and is zero when its branch is dropped.
        state = {i: olds[i] for i in branch.writes if i in olds}
        has_checkpoint = any(node.name == "remat2" for node in branch.nodes)
        options = self._deferring() if has_checkpoint else self.options
        try:
            y, _, changes = engine.run(gate, Block.of(call, Inputs(state, args, {})), x, options)
        except (TypeError, ValueError) as error:
            error.add_note(f"This is in the branch of the sum at {branch.sum.source}.")
            raise
        return stream.from_rows(y, total.ndim) if stream else y, changes.applied_to(state)

    def _on(self, rows: int | None, branch: Branch, given: Values) -> Values:
        """Runs the branch, on fewer rows than it was traced for if need be."""
        graph, layouts = self.plan.graph, self._layouts
        if rows is None or self.rows is None or rows == self.rows:
            return run(branch.nodes, graph.known | given)
        for v in branch.inputs:
            if v in layouts and not layouts[v].run:
                raise ValueError(
                    f"The branch of the sum at {branch.sum.source} reads an array of shape "
                    f"{graph.types[v].shape} that mixes the examples, so rows cannot be skipped. "
                    "Leave it out with where=, or use mode='batch' or mode='row'."
                )
        try:
            ratio = Fraction(rows, self.rows)
            nodes, known = resizing.resized(branch.nodes, graph, self.at(2 * self.rows), ratio)
        except resizing.NotProportional:
            pass
        else:
            return run(nodes, graph.known | known | given)
        if rows > 1:
            other = self.at(rows)
            return run([resizing.twin(n, graph, other) for n in branch.nodes], other.known | given)

        # JAX leaves out a broadcast to one row, so that trace would differ. The row runs twice.
        def repeated(values: Values, index: list[int], rows: int) -> Values:
            def one(value: jax.Array, layout: Layout) -> jax.Array:
                return layout.from_rows(layout.to_rows(value, rows)[np.array(index)], value.ndim)

            return {v: one(x, layouts[v]) if v in layouts else x for v, x in values.items()}

        own = self._on(2, branch, repeated(given, [0, 0], 1))
        wanted = [branch.out, *(graph.outputs[i] for i in branch.writes)]
        return repeated({v: own[v] for v in wanted}, [0], 2)


def _stacked(gates: Gate | list[Gate]) -> Gate:
    """The gates that one step of an outer scan has for an inner one, as a stack."""
    if isinstance(gates, Gate):
        return gates
    first = gates[0]
    return dataclasses.replace(
        first,
        kept=None if first.kept is None else jnp.array([gate.kept for gate in gates]),
        factor=jnp.array([gate.factor for gate in gates]),
        floors=first.floors and tuple(min(gate.floors or ()) for gate in gates),
        exact=False,
    )
