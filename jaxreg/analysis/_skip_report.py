"""How much work the gates of a compiled program are expected to save, and if none, why."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
from jax.extend import core

from jaxreg._depth.model.depth import Obstacle
from jaxreg._depth.model.masks import masked_sums
from jaxreg._jax import jaxpr as ops
from jaxreg._jax.marks import Mark, nothing_dropped, read_marks
from jaxreg._jax.tracing import equations
from jaxreg.analysis._hlo import Operation, heavy_operations

# The mark that each way of masking leaves in the jaxpr, and what to do about it.
_MASKED = {
    "mask_rows": (
        "Row gates are masked, which is the default in row mode. If the branch treats rows "
        "independently, use mode='subset'."
    ),
    "mask_batch": "A batch gate has execution='mask'. Use 'skip' or 'auto'.",
    "unproved_rows": (
        "A branch runs on all rows and is masked, since it could not be proved to give the same on "
        "fewer. It mixes the examples, and is handed indices into the batch or does not run on a "
        "batch of another size. find_residuals names the line."
    ),
    "drop_path": "drop_path gates a branch that is already computed. Use residual.",
}
_WHOLE_BATCH = (
    "Row skipping mostly computes the whole batch, since at this rate its recomputation would cost "
    "more than it saves. Use mode='subset'."
)
_OWN_DROP_PATH = (
    "The model has a DropPath of its own, which masks a branch that is already computed, at {}. "
    "Set its rate to 0, and use jaxreg.gate_residuals."
)
_VMAPPED = (
    "A gate is vmapped, which turns its conditional into a select. Use mode='subset' or "
    "'fixed-depth', which need none, or lax.map."
)
_FOLDED = (
    "The compiler removed a gate's conditional, as it may when the gate is constant or the branch "
    "is very small. Pass keys and gates as arguments."
)
_RECOMPUTED = (
    "Recomputation for the backward pass is {:.2f} of that work, against {:.2f} with nothing "
    "dropped. Subset mode and fixed depth recompute no matmul."
)
_UNKNOWN_CHANCE = (
    "A conditional whose chances are not known is counted at its costliest arm. It is the model's "
    "own, or its gate is passed in. Gates that are drawn from a key are counted by their chances."
)
_TRACED_RATE = (
    "A conditional whose chances are not known is counted at its costliest arm. A rate is traced: "
    "close over it, or pass it through jaxreg.staged, to have it counted."
)
_NO_FIXED_DEPTH = "At fixed depth, a group is skipped by a conditional, because {}."
_CONSTANT = (
    "With nothing dropped, the compiler worked out the result from constants, so there is no work "
    "to compare with. Pass the input and the weights as arguments."
)
_UNKNOWN_TRIPS = "A loop whose length is not known at compile time is counted once."
_UNCOUNTED = "The work of {} cannot be counted, and is left out."
_NOTHING = (
    "No gate reached the compiled program: it is deterministic, a rate or gate is constant, or "
    "the branches have no matmul or convolution. Pass keys and gates as arguments."
)
# Rounding up to whole rows or layers is named once it takes this share of what the rates drop.
_ROUNDING = 0.3


@dataclasses.dataclass(frozen=True)
class SkipReport:
    """What `skip_report` returns. It prints as a few sentences, followed by the reasons.

    Work is the FLOPs of matmuls and convolutions. All figures are for one device.

    Attributes:
      expected_flops: The mean work over the gates.
      dense_flops: The work of the same function with nothing dropped.
      total_flops: The work when each conditional takes its costliest arm.
      skippable_flops: The part of `total_flops` that sits behind conditionals.
      expected_bytes: The mean bytes of each kind of collective, such as `"all-gather"`.
      dense_bytes: The same with nothing dropped.
      dropped_layers: The mean number of layers or branches that are skipped for the whole batch.
      reasons: Sentences that say why other work is not saved, and what to change.
      uncounted: The names of operations of unknown size, such as solvers and custom kernels.

    Example:
      >>> import jax.numpy as jnp
      >>> from jaxreg.analysis import skip_report
      >>> report = skip_report(jnp.matmul, jnp.ones((2, 3)), jnp.ones((3, 4)))
      >>> int(report.expected_flops), report.expected_fraction
      (48, 1.0)
    """

    expected_flops: float
    dense_flops: float
    total_flops: float
    skippable_flops: float
    expected_bytes: dict[str, float]
    dense_bytes: dict[str, float]
    dropped_layers: float
    reasons: tuple[str, ...]
    uncounted: tuple[str, ...]

    @property
    def expected_fraction(self) -> float:
        """The expected work, as a share of the work with nothing dropped. Below 1 is a saving."""
        return self.expected_flops / self.dense_flops if self.dense_flops else 1.0

    @property
    def skippable_fraction(self) -> float:
        """The share of `total_flops` that sits behind conditionals."""
        return self.skippable_flops / self.total_flops if self.total_flops else 0.0

    @property
    def bytes_per_dropped_layer(self) -> float:
        """The bytes of collectives that one dropped layer avoids, or 0 if none is skipped."""
        avoided = sum(self.dense_bytes.values()) - sum(self.expected_bytes.values())
        return max(avoided, 0) / self.dropped_layers if self.dropped_layers else 0.0

    def __str__(self) -> str:
        lines = [
            f"Expected work: {self.expected_fraction:.2f} of that with nothing dropped "
            f"({self.expected_flops:.3g} of {self.dense_flops:.3g} FLOPs)."
            + " That is no saving."
            * (round(self.expected_fraction, 2) >= 1)
        ]
        if self.expected_bytes or self.dense_bytes:
            expected, dense = sum(self.expected_bytes.values()), sum(self.dense_bytes.values())
            avoided = self.bytes_per_dropped_layer
            lines.append(
                f"Collectives: {_size(expected)}, against {_size(dense)} with nothing dropped."
                + f" A dropped layer avoids {_size(avoided)}." * bool(avoided)
            )
        return "\n".join((*lines, *(f"- {reason}" for reason in self.reasons)))


def skip_report(fn: Callable[..., object], *args: object, **kwargs: object) -> SkipReport:
    """The expected work of `fn(*args, **kwargs)`, against the same call with nothing dropped.

    It compiles both programs and runs neither. It counts the FLOPs of their matmuls and
    convolutions, and the bytes of their collectives. A loop counts once for each trip, and each arm
    of a gate's conditional by its probability.

    Args:
      fn: Any jittable function, or one that is already jitted, such as a training step or a
        function under `nnx.jit` or `equinox.filter_jit`.
      *args: Its arguments. Pass keys and gates here, since the compiler may fold a constant gate.
      **kwargs: Its keyword arguments.

    Returns:
      A `SkipReport`, which you can print.

    Example:
      >>> import jax, jax.numpy as jnp, jaxreg
      >>> from jaxreg.analysis import skip_report
      >>> def block(key, w, x):
      ...     branch = lambda x: x @ w
      ...     return jaxreg.residual(key, branch, x, rate=0.3, mode="batch", deterministic=False)
      >>> print(skip_report(block, jax.random.key(0), jnp.ones((16, 16)), jnp.ones((8, 16))))
      Expected work: 0.70 of that with nothing dropped (2.87e+03 of 4.1e+03 FLOPs).
    """
    traced = _trace(fn, args, kwargs)
    program = traced.lower()
    with nothing_dropped(True):
        dense_program = _trace(fn, args, kwargs).lower()
    gated = dense = heavy_operations(program.compile().as_text())
    if dense_program.as_text() != program.as_text():
        dense = heavy_operations(dense_program.compile().as_text())
    jaxpr = getattr(traced, "traced", traced).jaxpr  # nnx.jit wraps what jax.jit gives.
    scopes = dict.fromkeys(str(eqn.source_info.name_stack) for eqn in equations(jaxpr.jaxpr))
    marks = [mark for scope in scopes for mark in read_marks(scope)]
    reasons = [*_gate_reasons(jaxpr, marks, gated), *_counting_reasons(marks, gated, dense)]
    if uncounted := tuple(dict.fromkeys(op.uncounted for op in gated if op.uncounted)):
        reasons.append(_UNCOUNTED.format(", ".join(uncounted)))
    return SkipReport(
        expected_flops=expected_flops(gated),
        dense_flops=expected_flops(dense),
        total_flops=sum(op.flops for op in gated if op.is_costliest),
        skippable_flops=sum(op.flops for op in gated if op.is_costliest and op.is_conditional),
        expected_bytes=expected_bytes(gated),
        dense_bytes=expected_bytes(dense),
        dropped_layers=sum(op.chance * op.dropped for op in gated),
        reasons=tuple(reasons),
        uncounted=uncounted,
    )


def expected_flops(operations: Sequence[Operation]) -> float:
    return sum(op.chance * op.flops for op in operations)


def expected_bytes(operations: Sequence[Operation]) -> dict[str, float]:
    kinds = sorted({op.collective for op in operations} - {""})
    return {k: sum(op.chance * op.bytes for op in operations if op.collective == k) for k in kinds}


def too_few_rows(rate: float, rows: float, size: float) -> Iterator[str]:
    if 1 - size / rows < (1 - _ROUNDING) * rate:
        yield (
            f"There are too few rows on a shard. A subset is a whole number of them, so it "
            f"computes {size:.3g} of {rows:.3g} where the rates keep {rows * (1 - rate):.3g}. Use "
            "a larger batch on each device, or mode='fixed-depth', which drops whole layers."
        )


def short_stack(rate: float, depth: float, steps: float) -> Iterator[str]:
    if 1 - steps / depth < (1 - _ROUNDING) * rate:
        yield (
            f"The stack is short. Fixed depth runs a whole number of layers, so it runs "
            f"{steps:.3g} of {depth:.3g} where the rates keep {depth * (1 - rate):.3g}. Use a "
            "higher rate, or mode='subset'."
        )


def _trace(
    fn: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> jax.stages.Traced:
    """As `jax.jit`, but an Equinox model's functions and flags stay static, as Equinox has it."""
    if hasattr(fn, "trace"):
        return fn.trace(*args, **kwargs)
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_array(leaf)}
    plain = all(i in arrays or isinstance(x, int | float | complex) for i, x in enumerate(leaves))
    is_filter_jit = hasattr(fn, "lower")

    def call(traced: dict[int, object]) -> list[object]:
        args, kwargs = jax.tree.unflatten(
            tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return list(filter(_is_array, jax.tree.leaves(fn(*args, **kwargs))))

    return jax.jit(call).trace(dict(enumerate(leaves)) if plain and not is_filter_jit else arrays)


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def _gate_reasons(
    jaxpr: core.ClosedJaxpr, marks: Sequence[Mark], operations: Sequence[Operation]
) -> list[str]:
    reasons = [_MASKED[mark.kind] for mark in marks if mark.kind in _MASKED]
    obstacles = (int(mark.facts["why"][0]) for mark in marks if mark.kind == "no_fixed_depth")
    reasons += [_NO_FIXED_DEPTH.format(list(Obstacle)[number].value) for number in obstacles]
    if lines := masked_sums(jaxpr):
        reasons.append(_OWN_DROP_PATH.format(", ".join(lines)))
    if any(mark.kind == "skip_rows" and mark.facts.get("arms", [0])[-1] > 0.5 for mark in marks):
        reasons.append(_WHOLE_BATCH)
    if subsets := _means(marks, "subset", "rate", "rows", "size"):
        reasons += too_few_rows(*subsets)
    if stacks := _means(marks, "fixed_depth", "rate", "depth", "steps"):
        reasons += short_stack(*stacks)
    # That scope holds a conditional alone, unless vmap has replaced it.
    selects = (eqn for eqn in equations(jaxpr.jaxpr) if ops.name_of(eqn) == ops.SELECT)
    if any("jaxreg_skip" in str(eqn.source_info.name_stack) for eqn in selects):
        reasons.append(_VMAPPED)
    elif any("jaxreg_skip" in op.scope and not op.is_conditional for op in operations):
        reasons.append(_FOLDED)
    if not (reasons or subsets or stacks or any(op.is_conditional for op in operations)):
        reasons.append(_NOTHING)
    return list(dict.fromkeys(reasons))


def _means(marks: Sequence[Mark], kind: str, *names: str) -> list[float]:
    """The mean of each named fact over the different marks of one kind, if there are any."""
    own = (mark.facts for mark in marks if mark.kind == kind and mark.facts.keys() >= set(names))
    distinct = {tuple(facts[name][0] for name in names) for facts in own}
    return [statistics.fmean(values) for values in zip(*distinct, strict=True)]


def _counting_reasons(
    marks: Sequence[Mark], gated: Sequence[Operation], dense: Sequence[Operation]
) -> Iterator[str]:
    ours, theirs = (
        expected_flops([op for op in operations if "rematted_computation" in op.scope])
        / (expected_flops(dense) or 1)
        for operations in (gated, dense)
    )
    if expected_flops(gated) and not expected_flops(dense):
        yield _CONSTANT
    elif ours > theirs + 0.01:
        yield _RECOMPUTED.format(ours, theirs)
    if any(op.has_unknown_chance and (op.flops or op.bytes) for op in gated):
        is_traced = any(mark.kind == "traced_rate" for mark in marks)
        yield _TRACED_RATE if is_traced else _UNKNOWN_CHANCE
    if any(op.has_unknown_trips and (op.flops or op.bytes) for op in gated):
        yield _UNKNOWN_TRIPS


def _size(count: float) -> str:
    return f"{count / 1e6:,.0f} MB" if count >= 1e7 else f"{count:,.0f} bytes"
