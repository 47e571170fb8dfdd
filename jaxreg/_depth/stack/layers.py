"""A stack of gated layers. `scan_layers` and `LayerStack` describe their work as a `Stack`."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._core import checks
from jaxreg._core.key_order import KeyOrder
from jaxreg._core.sharding import agreed_gate, mapped_axes
from jaxreg._core.types import Args, BranchState, Key, Kwargs, PyTree, Stream, WithState
from jaxreg._depth.gate import engine, streams
from jaxreg._depth.gate.arms import Block, Branch, Inputs, pair
from jaxreg._depth.gate.draws import Array, Gate, mean_depth, where_kept
from jaxreg._depth.gate.options import GateOptions, GatesLike
from jaxreg._depth.gate.rates import RatesLike, checked_rates
from jaxreg._depth.gate.state import Changes, by_path
from jaxreg._depth.stack import scans
from jaxreg._depth.stack.scans import Read, Slots
from jaxreg._jax.gated_scan import gated_scan, suits_gated_scan
from jaxreg._jax.gathers import with_tangent_of
from jaxreg._jax.marks import mark
from jaxreg._jax.tracing import is_traced


class LayerOutputs(NamedTuple):
    """What leaves the scan beside its carry, for one layer or stacked for all."""

    aux: PyTree
    changes: Changes
    stream: Stream | None


@dataclasses.dataclass(kw_only=True)
class Stack:
    """`x = block(x, scale) if gate else x`, for each block of each layer in turn."""

    options: GateOptions
    rates: RatesLike
    depth: int | None = None  # If None, the stacked arrays or the rates tell it.
    gates: GatesLike | None = None
    layers: Sequence[int] | None = None
    per_layer: Mapping[str, PyTree] | None = None
    return_gates: bool = False
    return_streams: bool = False

    @property
    def needs_key(self) -> bool:
        return not self.options.deterministic and self.gates is None and self.layers is None

    def __call__(
        self,
        key: Key,
        blocks: Sequence[Branch],
        state: dict[str, PyTree],
        x: Stream,
        args: Args,
        kwargs: Kwargs,
    ) -> tuple[PyTree, dict[str, PyTree]]:
        """Returns the output, with whatever else was asked for, and the new state.

        A block is `block(state, x, scale, *args, **kwargs) -> (y, state)`, where the state is all
        that the layer owns, its weights included. A leaf that no layer replaces comes back as the
        same object.
        """
        if not isinstance(self.per_layer, Mapping | None):
            raise TypeError(
                f"per_layer is a {type(self.per_layer).__name__}, but must be a dict of the "
                "layer's keyword arguments, each stacked on axis 0."
            )
        x, per_layer = streams.checked("x", x), dict(self.per_layer or {})
        order = KeyOrder(x)
        depth = stacked_depth(state | {"per_layer": per_layer})
        depth = self.depth or (len(checked_rates(self.rates)) if depth is None else depth)
        chosen = None if self.layers is None else self._chosen(depth)
        gates = self._gates(key, x, depth, len(blocks))

        def layer(
            x: Stream, read: Read, gates: Sequence[Gate], options: GateOptions = self.options
        ) -> tuple[Stream, LayerOutputs]:
            aux: list[PyTree] = []
            done: Changes | None = None

            def inputs() -> Inputs:
                own, keywords = read()
                own = own if done is None else done.applied_to(own)
                return Inputs(own, args, dict(**kwargs, **keywords))

            for branch, gate in zip(blocks, gates, strict=True):
                block = Block(_scaled(branch, gate.factor, options.has_aux), inputs, whole=True)
                x = order.restore(x)
                y, own, new = engine.run(dataclasses.replace(gate, factor=1.0), block, x, options)
                x, done = (
                    streams.same(y, x),
                    new.holding((done.values if done else {}) | new.values),
                )
                aux.append(own)
            assert done is not None
            stream = x if self.return_streams else None
            return x, LayerOutputs(tuple(aux) if len(blocks) > 1 else aux[0], done, stream)

        each = [gates[i :: len(blocks)] for i in range(len(blocks))]
        scan = LayerScan(layer, x, (state, per_layer), each, self.options)
        y, (aux, changes, after_each) = scan.run(depth) if chosen is None else scan.only(chosen)
        y = order.restore(y)
        out = [y, *[aux] * self.options.has_aux]
        if self.return_gates:
            ran = (np.ones(depth, bool) if chosen is None else chosen).repeat(len(blocks))
            kept = self.options.agreed(gates, x).kept
            out.append(jnp.asarray(ran if kept is None else kept))
        if self.return_streams:
            out.append(after_each)
        return (tuple(out) if len(out) > 1 else y), changes.applied_to(state)

    def _gates(self, key: Key, x: Stream, depth: int, width: int) -> Gate:
        """The gate of each block, in the order of execution. A layer has `width` blocks."""
        rates = checked_rates(self.rates, depth, depth * width)
        layer_of = np.arange(depth).repeat(width)
        if self.options.mode == "fixed-depth" and self.needs_key and width > 1:
            if len(rates) != depth and not (
                isinstance(rates, np.ndarray) and (rates == rates[layer_of * width]).all()
            ):
                raise ValueError(
                    "rates has an entry for each block, but at fixed depth the blocks of a layer "
                    f"share one gate. Pass {depth} rates, one for each layer."
                )
            return self.options.gates(key, x, rates[:: len(rates) // depth])[layer_of]
        rates = rates if len(rates) == depth * width else rates[layer_of]
        gates = self.options.gates(key, x, rates, self.gates)
        if gates.mode == "fixed-depth" and gates.kept is not None and gates.kept.ndim != 1:
            raise ValueError(
                f"gates has shape {gates.kept.shape}, but mode='fixed-depth' has one gate for each "
                "layer. Use mode='row' for gates that differ between examples."
            )
        return gates

    def _chosen(self, depth: int) -> np.ndarray:
        """Which layers `layers=` names."""
        if self.gates is not None or not self.options.deterministic:
            raise ValueError(
                "layers= names the layers to run at inference, so it needs deterministic=True (or "
                "model.eval()) and no gates. For the training scale, pass gates= alone."
            )
        return np.isin(np.arange(depth), checks.increasing_indices("layers", self.layers, depth))


@dataclasses.dataclass
class LayerScan:
    """The ways to scan `layer(x, read, gates)`. Each returns the last stream and the outputs."""

    layer: scans.Step
    x: Stream
    stacked: tuple[dict[str, PyTree], dict[str, PyTree]]  # The state, and `per_layer`.
    gates: list[Gate]  # A stack of gates for each block of a layer.
    options: GateOptions

    def run(self, depth: int) -> tuple[Stream, LayerOutputs]:
        gate = self.gates[0]
        if gate.kept is not None and gate.kept.ndim == 1 and not gate.settled:
            each = [own.kept for own in self.gates]
            is_shared = not any(map(is_traced, each)) and (np.array(each) == each[0]).all()
            if gate.mode == "fixed-depth" and (gate.drawn or is_shared):
                return self._fixed_depth(gate, gate.kept)
            # A caller's traced gates may keep any number of layers, so they come here too.
            if len(self.gates) == 1 and self.options.execution != "mask" and self._is_off_mesh():
                return self._writing_only_kept(gate, gate.kept)
        return scans.scan_gates(self.layer, self.x, self.stacked, self.gates, depth)

    def only(self, chosen: np.ndarray) -> tuple[Stream, LayerOutputs]:
        """Inference with some layers. Their state, such as a cache, is updated in place."""
        slots = Slots(chosen, int(chosen.sum()))

        def step(carry: PyTree, read: Read, gates: Sequence[Gate]) -> tuple[PyTree, LayerOutputs]:
            x, (state, per_layer), slot = carry
            y, outputs = self.layer(x, lambda: read(source=(state, per_layer)), gates)
            layer, new = jnp.asarray(slots.layers, np.int32)[slot], outputs.changes.values
            return (y, (_written(state, new, layer), per_layer), slot + 1), outputs

        if not chosen.any():
            return self._in_slots(slots, chosen, self.layer, None)
        start = self.x, scans.constant(self.stacked), 0
        gates = [gate[slots.layers] for gate in self.gates]
        (y, (held, _), _), outputs = slots.scan(step, start, self.stacked, gates)
        outputs, held = self._spread(outputs, chosen, slots.spread), by_path(held)
        # The derivative comes from the copy, which is never computed.
        values = {
            path: with_tangent_of(held[path], new) if _fits(new, held.get(path)) else new
            for path, new in outputs.changes.values.items()
        }
        return y, outputs._replace(changes=outputs.changes.holding(values))

    def _fixed_depth(self, gate: Gate, kept: Array) -> tuple[Stream, LayerOutputs]:
        """A scan with a step for each layer that can be kept at once."""
        mean = mean_depth(np.array(gate.floors)) if gate.drawn else int(kept.sum())
        slots = Slots(kept := self._agreed(kept), math.ceil(mean))
        steps = len(slots.layers)
        with mark("fixed_depth", depth=len(kept), steps=steps, rate=1 - mean / max(len(kept), 1)):
            if steps == mean and (gate.exact or not gate.drawn):
                return self._in_slots(slots, kept, self.layer, _ON)
            if self.options.execution != "skip":
                masked = dataclasses.replace(self.options, execution="mask")
                layer = functools.partial(self.layer, options=masked)
                return self._in_slots(slots, kept, layer, slots.filled)
            odds = 1 - mean / max(steps, 1), mean / max(steps, 1)
            if self._is_off_mesh():
                scan = functools.partial(gated_scan, slots.filled, odds=odds)
                return self._in_slots(slots, kept, self.layer, _ON, scan)

            def read_first(
                x: Stream, read: Read, gates: Sequence[Gate]
            ) -> tuple[Stream, LayerOutputs]:
                own = read()  # Inside a conditional, the whole stack would be saved in every step.
                known = [dataclasses.replace(g, floors=odds[:1], drawn=True) for g in gates]
                return self.layer(x, lambda: own, known)

            return self._in_slots(slots, kept, read_first, slots.filled)

    def _in_slots(
        self,
        slots: Slots,
        kept: Array,
        layer: scans.Step,
        filled: Array | None,
        scan: scans.Step = lax.scan,
    ) -> tuple[Stream, LayerOutputs]:
        def own(factor: float | Array) -> float | Array:
            return factor if isinstance(factor, float) or not factor.ndim else slots.gather(factor)

        gates = [Gate(filled, own(gate.factor), mode="fixed-depth") for gate in self.gates]
        y, outputs = slots.scan(layer, self.x, self.stacked, gates, scan)
        return y, self._spread(outputs, kept, slots.spread)

    def _writing_only_kept(self, gate: Gate, kept: Array) -> tuple[Stream, LayerOutputs]:
        """Batch gates, with nothing written for a dropped layer."""

        def step(x: Stream, own: PyTree) -> tuple[Stream, LayerOutputs]:
            factor = gate.factor if own[1] is None else own[1]
            return self.layer(x, lambda: own[0], [Gate(_ON, factor)])

        def spread(new: jax.Array, old: jax.Array | None = None) -> jax.Array:
            return new if old is None else where_kept(kept, new, old)

        kept, factors = self._agreed(kept), gate.factor if np.ndim(gate.factor) else None
        y, outputs = gated_scan(kept, step, self.x, (self.stacked, factors), odds=gate.odds)
        return y, self._spread(outputs, kept, spread)

    def _spread(self, outputs: LayerOutputs, kept: Array, spread: Read) -> LayerOutputs:
        """Fills in the layers that did not run: zeros, the old state, and the stream before."""
        aux, changes, stream = outputs
        old = by_path(self.stacked[0])
        values = {path: spread(new, old.get(path)) for path, new in changes.values.items()}
        if stream is not None:
            last = lax.cummax(jnp.where(kept, jnp.arange(1, len(kept) + 1), 0))
            stream = jax.tree.map(
                lambda first, rest: jnp.concatenate([first[None], spread(rest)])[last],
                self.x,
                stream,
            )
        return LayerOutputs(jax.tree.map(spread, aux), changes.holding(values), stream)

    def _agreed(self, kept: Array) -> Array:
        mapped = mapped_axes(streams.leader(self.x), self.options.axis_name)
        return agreed_gate(kept, mapped) if isinstance(kept, jax.Array) else kept

    def _is_off_mesh(self) -> bool:
        return suits_gated_scan((self.x, self.stacked))


_ON = np.asarray(True)  # The gate of a step that runs only for a kept layer.


def _scaled(block: Branch, factor: float | Array, has_aux: bool) -> Branch:
    """`block` as a branch, which is handed its scale and must return what it was given."""

    def branch(state: BranchState, x: Stream, /, *args: object, **kwargs: object) -> WithState:
        # Weakly typed, like a Python float, it takes the dtype of whatever it multiplies.
        scale = lax.full_like(1.0, factor)
        out, state = block(state, streams.fresh(x), scale, *args, **kwargs)
        if not has_aux:
            return streams.same(out, x), state
        y, aux = pair(out, "With has_aux=True the layer", "(x, aux)")
        return (streams.same(y, x), aux), state

    return branch


def _written(stacked: PyTree, values: dict[str, jax.Array], layer: jax.Array) -> PyTree:
    """`stacked`, with one layer's entries replaced by those of `values` that have their type."""

    def write(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        new = values.get(jax.tree_util.keystr(path))
        if new is None or not _fits(new[None], leaf):
            return leaf
        return lax.dynamic_update_index_in_dim(leaf, lax.stop_gradient(new), layer, 0)

    return jax.tree.map_with_path(write, stacked)


def _fits(new: jax.Array, old: jax.Array | None) -> bool:
    """Whether they agree in all but the number of layers."""
    if old is None:
        return False
    types = {jax.typeof(a).update(shape=old.shape, weak_type=False) for a in (new, old)}
    return len(types) == 1


def stacked_depth(stacked: dict[str, PyTree]) -> int | None:
    """The length of the first axis, which every array must share. None if there is no array."""
    lengths: dict[int, str] = {}
    for (root, *path), leaf in jax.tree.leaves_with_path(stacked):
        name = root.key + jax.tree_util.keystr(tuple(path))
        if not getattr(leaf, "shape", ()):
            raise ValueError(
                f"{name} is {leaf!r}, which has no layer axis. Stack it on axis 0, or let the "
                "layer close over it if all layers share it."
            )
        lengths.setdefault(leaf.shape[0], f"{name} has shape {leaf.shape}")
    if len(lengths) > 1:
        raise ValueError(
            f"{', but '.join(list(lengths.values())[:2])}. Stack every array on axis 0, with one "
            "entry for each layer."
        )
    return next(iter(lengths), None)
