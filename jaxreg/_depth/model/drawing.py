"""Draws a model's gates: one for each group, spread over the sums that its plan takes."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import checks
from jaxreg._core.checks import Schedule
from jaxreg._core.types import Key, Stream
from jaxreg._depth.gate import rows
from jaxreg._depth.gate.draws import Gate, sample_layers, subset_size
from jaxreg._depth.gate.options import GateOptions, GatesLike
from jaxreg._depth.gate.rates import Rates, RatesLike, StagedRate, checked_rates, drop_rates
from jaxreg._depth.model.depth import KeptSteps
from jaxreg._depth.model.model import Division
from jaxreg._depth.model.owners import Plan
from jaxreg._depth.stack.scans import segments

# Each number of rows compiles an unrolled model's branches once more, and may cost a trace. Up to
# `_FEW` are left as they are. More are rounded up, which may add this share of the whole work.
_FEW, _MOST, _ADDED_WORK, _TILE = 4, 8, 0.025, 8


def rates_for(count: int, rate: RatesLike, schedule: Schedule) -> Rates:
    given: Any = rate  # One, or one for each gate.
    value = given.value if isinstance(given, StagedRate) else given
    if not isinstance(value, Sequence) and np.ndim(value) == 0:
        return drop_rates(count, given, schedule=schedule if count > 1 else "uniform")
    if len(value) != count:
        raise ValueError(
            f"rate has {len(value)} entries, but the model has {count} gates. Pass one for "
            "each, or one number. analysis.find_residuals lists them."
        )
    return checked_rates(rate, count)


def draw(
    key: Key,
    x: Stream,
    rates: Rates,
    given: GatesLike | None,
    division: Division,
    options: GateOptions,
) -> Gate:
    """The gate of each group."""
    gates = options.gates(key, x, rates, given)
    if gates.drawn and not gates.settled:
        _check_merged_state(division, gates)
    if gates.mode != "fixed-depth" or gates.kept is None:
        return gates
    if gates.kept.ndim != 1:
        raise ValueError(
            f"gates has shape {gates.kept.shape}, but mode='fixed-depth' has one gate for each "
            "group. Use mode='row' for gates that differ between examples."
        )
    # Each scan must keep a fixed number of its own steps. The other groups are drawn together.
    parts = list(_scans_at_fixed_depth(division, division.plan, division.gates))
    taken = {group for part in parts for group in part}
    parts += filter(None, [[group for group in range(len(rates)) if group not in taken]])
    if len(parts) == 1 or not isinstance(gates.kept, jax.Array) or not gates.drawn:
        return gates
    keys = jax.random.split(checks.key(key), len(parts))
    kept = [
        sample_layers(own, rates[np.array(part)]) for own, part in zip(keys, parts, strict=True)
    ]
    return dataclasses.replace(gates, kept=jnp.concatenate(kept)[np.argsort(np.concatenate(parts))])


def _check_merged_state(division: Division, gates: Gate) -> None:
    """Refuses a merged leaf that would stand still for good, or pass for this step's record."""
    for merged in division.merged:
        has_rows = division.model.batch is not None and division.batch.by_example(
            merged.piece.value
        )
        if gates.mode in ("row", "subset") and not has_rows:
            continue  # It moves if each of its gates keeps any row.
        if gates.mode == "fixed-depth":
            raise merged.error("At fixed depth, that may never happen.")
        if merged.is_record:
            what = "zero" if merged.leaf.old is None else "stale"
            raise merged.error(f"In any other step it would be {what}.")


def _scans_at_fixed_depth(
    division: Division, plan: Plan, groups: Sequence[int | None]
) -> Iterator[list[int]]:
    """The groups of each run of a scan that leaves out its dropped steps."""
    for scan, inner in plan.inner.items():
        steps = plan.by_step(scan, groups)
        if isinstance(division.kept_steps(scan, inner), KeptSteps):
            yield from filter(None, [[step[0] for step in steps if step[0] is not None]])
        else:
            for step in steps if inner.inner else ():
                yield from _scans_at_fixed_depth(division, inner, step)


def for_each_sum(gates: Gate, groups: Sequence[int | None]) -> Gate:
    """A step of a scan that was not chosen keeps everything, unscaled."""
    if list(groups) == list(range(len(groups))):
        return gates
    chosen = np.array([group is not None for group in groups])
    gates = gates[np.array([group or 0 for group in groups])]
    if chosen.all():
        return gates
    kept = gates.kept
    return dataclasses.replace(
        gates,
        kept=None if kept is None else kept | ~chosen.reshape(-1, *[1] * (kept.ndim - 1)),
        factor=gates.factor * chosen + ~chosen,
        floors=gates.floors and tuple((chosen * gates.floors).tolist()),
    )


def few_sizes(gates: Gate, plan: Plan) -> list[int]:
    """The numbers of rows in a shard that the units outside any scan round theirs up to."""
    if gates.kept is None or gates.kept.ndim < 2 or not gates.floors:
        return []
    length = gates.kept.shape[1] // gates.shards
    floors = [gates.floors[plan.gates.index(unit.sums[0])] for unit in plan.units]
    if gates.mode != "subset":
        return rows.capacities(length, None, recomputed=False) if len(set(floors)) > _FEW else []
    needed = np.sort([subset_size(length, floor) for floor in floors])
    if len(set(needed)) <= _FEW:
        return []
    tiled = np.minimum(-(-needed // _TILE) * _TILE, length)  # A TPU pads to such sizes anyway.
    for most in range(_FEW, _MOST + 1):
        for sizes in (tiled, needed):
            spans = segments(sizes[:, None], most, 0)
            computed = sum(sizes[span].max() * len(sizes[span]) for span in spans)
            if computed - needed.sum() <= _ADDED_WORK * length * len(needed):
                return [int(sizes[span].max()) for span in spans]
    return [int(needed[span].max()) for span in spans]
