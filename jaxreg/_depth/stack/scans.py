"""Scanning a stack of gates: in one scan, in a few of falling capacity, or over the kept layers.

A step gets its layer's arrays from `read()`. A scan over part of a stack reads them from the whole
of it, so that no second copy of the weights is held. Only their gradient goes through a slice.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._core.types import PyTree
from jaxreg._depth.gate.draws import Array, Gate, subset_size, where_kept
from jaxreg._jax.gathers import take_rows, with_tangent_of
from jaxreg._jax.tracing import is_traced

Read = Callable[..., PyTree]
Step = Callable[..., tuple[PyTree, PyTree]]

# Each segment compiles the layer once more, and must save this share of the work to earn that.
_MOST_SEGMENTS, _LEAST_SAVING = 5, 0.005


def scan_gates(
    step: Step, carry: PyTree, stacked: PyTree, gates: Sequence[Gate], depth: int, unroll: int = 1
) -> tuple[PyTree, PyTree]:
    """Scans `step(carry, read, gates) -> (carry, ys)`, with one gate of each stack in `gates`.

    Subsets at unequal rates run as consecutive scans, each at the capacity of its lowest rate.
    Given gates get the same scans, so that a branch which mixes the rows sees the same ones again.
    """
    spans, scan = _spans(gates, depth), functools.partial(lax.scan, unroll=unroll)
    if len(spans) == 1:

        def body(carry: PyTree, own: PyTree) -> tuple[PyTree, PyTree]:
            return step(carry, lambda: own[0], _stepped(gates, own[1]))

        return scan(body, carry, (stacked, _scanned(gates)), length=depth)
    lengths = [span.stop - span.start for span in spans]
    pieces = [
        lax.split(leaf, lengths) if _has_tangent(leaf) else None
        for leaf in jax.tree.leaves(stacked)
    ]
    outputs = []
    for i, span in enumerate(spans):
        twins = [None if piece is None else piece[i] for piece in pieces]
        own = [gate[span] for gate in gates]
        carry, ys = _scan_part(step, carry, stacked, np.arange(depth)[span], twins, own, scan)
        outputs.append(ys)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs)


def _spans(gates: Sequence[Gate], depth: int) -> list[slice]:
    sizes = [
        [subset_size(gate.kept.shape[1] // gate.shards, floor) for floor in gate.floors]
        for gate in gates
        if gate.mode == "subset" and gate.floors and gate.kept is not None and gate.kept.ndim == 2
    ]
    return segments(np.transpose(sizes)) if sizes else [slice(0, depth)]


def segments(
    sizes: np.ndarray, most: int = _MOST_SEGMENTS, least_saving: float = _LEAST_SAVING
) -> list[slice]:
    """The few runs of layers that compute the fewest rows, if each run has one capacity.

    `sizes[layer, block]` is the number of rows that a block needs.
    """
    depth = len(sizes)
    # cost[n, stop] is the least for the layers before `stop` in `n` runs or fewer.
    cost = np.full((most + 1, depth + 1), np.inf)
    cost[:, 0], last_start = 0, np.zeros(cost.shape, int)
    for stop in range(1, depth + 1):
        widest = np.maximum.accumulate(sizes[:stop][::-1])[::-1].sum(1)
        options = cost[:-1, :stop] + widest * (stop - np.arange(stop))
        cost[1:, stop], last_start[1:, stop] = options.min(1), options.argmin(1)
    count = int(np.argmin(cost[:, -1] + least_saving * cost[1, -1] * np.arange(len(cost))))
    edges = [depth]
    for runs in range(count, 0, -1):
        edges.append(int(last_start[runs, edges[-1]]))
    return [slice(*span) for span in itertools.pairwise(sorted(set(edges)))]


def rows_computed(rates: Sequence[float], rows: int) -> np.ndarray:
    """How many of a shard's `rows` each layer of a stack computes in subset mode."""
    sizes = np.array([subset_size(rows, rate) for rate in rates])
    for span in segments(sizes[:, None]):
        sizes[span] = sizes[span].max()
    return sizes


class Slots:
    """A scan of `count` steps, with the kept layers first and in order. Dropped ones fill it up."""

    def __init__(self, kept: Array, count: int) -> None:
        xp = jnp if is_traced(kept) else np
        order = xp.argsort(~kept, stable=True)
        self.layers, self.filled = order[:count], xp.arange(count) < kept.sum()
        self._kept, self._slot = kept, xp.argsort(order)

    def scan(
        self,
        step: Step,
        carry: PyTree,
        stacked: PyTree,
        gates: Sequence[Gate],
        scan: Step = lax.scan,
    ) -> tuple[PyTree, PyTree]:
        """As `scan_gates`, where `gates` have an entry for each slot."""
        twins = [
            self.gather(leaf) if _has_tangent(leaf) else None for leaf in jax.tree.leaves(stacked)
        ]
        return _scan_part(step, carry, stacked, self.layers, twins, gates, scan)

    def gather(self, leaf: Array) -> jax.Array:
        """The entry of each slot's layer."""
        if not len(self.layers):
            return jnp.asarray(leaf[:0])
        layers, slots = jnp.asarray(self.layers), jnp.asarray(self._slot)
        return take_rows(jnp.asarray(leaf), layers, slots, of_layers=True)

    def spread(self, new: jax.Array, old: jax.Array | None = None) -> jax.Array:
        """Each kept layer's entry of `new`, which has one for each slot. Elsewhere `old`, or 0."""
        old = jnp.zeros((len(self._kept), *new.shape[1:]), new.dtype) if old is None else old
        if not len(new):
            return old
        taken = take_rows(new, jnp.asarray(self._slot), jnp.asarray(self.layers), of_layers=True)
        return where_kept(self._kept, taken, old)


def _scan_part(
    step: Step,
    carry: PyTree,
    stacked: PyTree,
    layers: Array,
    twins: Sequence[jax.Array | None],
    gates: Sequence[Gate],
    scan: Step = lax.scan,
) -> tuple[PyTree, PyTree]:
    """Scans over `layers`. `twins` are their entries of each leaf, which supply the derivative."""
    whole = constant(stacked)

    def body(carry: PyTree, own: PyTree) -> tuple[PyTree, PyTree]:
        layer, twins, drawn = own
        return step(
            carry, functools.partial(_read, layer, twins, source=whole), _stepped(gates, drawn)
        )

    return scan(body, carry, (layers.astype(np.uint32), twins, _scanned(gates)))


def _read(layer: jax.Array, twins: Sequence[jax.Array | None], *, source: PyTree) -> PyTree:
    leaves, tree = jax.tree.flatten(source)
    values = (lax.dynamic_index_in_dim(leaf, layer, keepdims=False) for leaf in leaves)
    pairs = zip(values, twins, strict=True)
    joined = (v if twin is None else with_tangent_of(v, twin) for v, twin in pairs)
    return jax.tree.unflatten(tree, joined)


def constant(stacked: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: lax.stop_gradient(jnp.asarray(leaf)), stacked)


def _scanned(gates: Sequence[Gate]) -> list[dict[str, Array]]:
    """What differs from step to step. A shared factor stays out, and so stays static."""
    fields = ({"kept": gate.kept, "factor": gate.factor} for gate in gates)
    return [{k: v for k, v in own.items() if isinstance(v, Array) and v.ndim} for own in fields]


def _stepped(gates: Sequence[Gate], drawn: Sequence[dict[str, PyTree]]) -> list[Gate]:
    return [dataclasses.replace(gate, **own) for gate, own in zip(gates, drawn, strict=True)]


def _has_tangent(leaf: jax.Array) -> bool:
    return is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
