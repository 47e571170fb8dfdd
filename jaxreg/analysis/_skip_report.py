"""Whether a compiled program can skip its gated work, and if not, why."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from jaxreg.analysis._flops import heavy_operations

# The named scope that each way of running a gate leaves in the jaxpr, and what it means.
_REASONS = {
    "jaxreg_mask_rows": (
        "Row gates are masked, which is the default in row mode. Pass execution='skip' if the "
        "branch treats rows independently, or mode='subset' with a gate drawn in that mode."
    ),
    "jaxreg_mask_batch": "A batch gate has execution='mask'. Use 'skip' or 'auto'.",
    "jaxreg_drop_path": "drop_path gates a branch that is already computed. Use residual.",
    "jaxreg_subset": (
        "Subset mode with a static rate needs no conditional: its work is already that of the "
        "kept rows alone."
    ),
    "jaxreg_given_subset": (
        "A subset gate that is passed in computes only its subset, but is counted here as the "
        "whole batch, which stands by for a gate that keeps more."
    ),
    "jaxreg_fixed_depth": (
        "A fixed-depth scan needs no conditional: its work is already that of the kept layers "
        "alone."
    ),
}
_VMAPPED = (
    "A gate is vmapped, which turns its conditional into a select. Use mode='row' with "
    "execution='skip' on the whole batch, or lax.map."
)
_FOLDED = (
    "The compiler removed a gate's conditional, as it may when the gate is constant or the branch "
    "is very small. Pass keys and gates as arguments."
)
_ESTIMATE = "A loop whose length is not known at compile time is counted once."
_UNCOUNTED = "The work of {} cannot be counted, and is left out."
_NOTHING = (
    "No gate reached the compiled program: it is deterministic, a rate or gate is constant, or "
    "the branches have no matmul or convolution. Pass keys and gates as arguments."
)


@dataclasses.dataclass(frozen=True)
class SkipReport:
    """What `skip_report` returns. It prints as a sentence, followed by the reasons.

    Attributes:
      total_flops: The matmul and convolution work of one device, with every branch kept.
      skippable_flops: The part of that work that sits behind conditionals.
      reasons: Sentences that say why other work cannot be skipped, and what to change.
      uncounted: The names of operations of unknown size, such as solvers and custom kernels.

    Example:
      >>> import jax.numpy as jnp
      >>> from jaxreg.analysis import skip_report
      >>> report = skip_report(jnp.matmul, jnp.ones((2, 3)), jnp.ones((3, 4)))
      >>> int(report.total_flops), report.skippable_fraction
      (48, 0.0)
    """

    total_flops: float
    skippable_flops: float
    reasons: tuple[str, ...]
    uncounted: tuple[str, ...] = ()

    @property
    def skippable_fraction(self) -> float:
        """The share of the work that sits behind conditionals."""
        return self.skippable_flops / self.total_flops if self.total_flops else 0.0

    def __str__(self) -> str:
        head = (
            f"{self.skippable_fraction:.1%} of the matmul and convolution work is behind "
            f"conditionals ({self.skippable_flops:.3g} of {self.total_flops:.3g} FLOPs)."
        )
        return "\n- ".join((head, *self.reasons))


def skip_report(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> SkipReport:
    """Compiles `fn(*args, **kwargs)`, without running it, and reports what it can skip.

    It counts the FLOPs of matmuls and convolutions in the optimised program, and those of them that
    sit behind a conditional. A loop counts once for each trip, and a conditional at its most
    expensive outcome. Fixed depth and subset mode need no conditional, and show as a smaller total.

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
      >>> report = skip_report(block, jax.random.key(0), jnp.ones((16, 16)), jnp.ones((8, 16)))
      >>> report.skippable_fraction
      1.0
    """
    traced = fn.trace(*args, **kwargs) if hasattr(fn, "trace") else _trace(fn, args, kwargs)
    operations = heavy_operations(traced.lower().compile().as_text())
    skippable = sum(op.flops for op in operations if op.is_conditional)
    jaxpr = getattr(traced, "traced", traced).jaxpr.jaxpr  # nnx.jit wraps what jax.jit gives.
    reasons = list(dict.fromkeys(_reasons(jaxpr, set())))
    folded = any("jaxreg_skip" in op.scope and not op.is_conditional for op in operations)
    if folded and _VMAPPED not in reasons:
        reasons.append(_FOLDED)
    if not reasons and not any(op.is_conditional for op in operations):
        reasons.append(_NOTHING)
    if any(op.is_estimate for op in operations):
        reasons.append(_ESTIMATE)
    if uncounted := tuple(dict.fromkeys(op.uncounted for op in operations if op.uncounted)):
        reasons.append(_UNCOUNTED.format(", ".join(uncounted)))
    return SkipReport(sum(op.flops for op in operations), skippable, tuple(reasons), uncounted)


def _trace(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """As `jax.jit`, but an Equinox model's functions and flags stay static, as Equinox has it."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_array(leaf)}
    plain = all(i in arrays or isinstance(x, int | float | complex) for i, x in enumerate(leaves))
    is_filter_jit = hasattr(fn, "lower")

    def call(traced: dict[int, Any]) -> list[Any]:
        args, kwargs = jax.tree.unflatten(
            tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return list(filter(_is_array, jax.tree.leaves(fn(*args, **kwargs))))

    return jax.jit(call).trace(dict(enumerate(leaves)) if plain and not is_filter_jit else arrays)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def _reasons(jaxpr: core.Jaxpr, seen: set[int]) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        scope = str(eqn.source_info.name_stack)
        yield from (reason for name, reason in _REASONS.items() if name in scope)
        # That scope holds a conditional alone, unless vmap has replaced it.
        if "jaxreg_skip" in scope and eqn.primitive.name == "select_n":
            yield _VMAPPED
        for inner in core.jaxprs_in_params(eqn.params):
            if id(inner) not in seen:
                seen.add(id(inner))
                yield from _reasons(inner, seen)
