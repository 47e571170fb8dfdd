"""The keywords that every gated call shares, and the `Gate` that they draw or accept."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxreg._core import checks
from jaxreg._core.checks import AxisName, Execution, Mode, Scaling, StackMode
from jaxreg._core.scaling import scale_factor
from jaxreg._core.sharding import Shards, agreed_gate, checked_for_rows, mapped_axes
from jaxreg._core.types import Key, Kwargs, PyTree, Shortcut, Stream
from jaxreg._depth.gate import streams
from jaxreg._depth.gate.draws import Array, Gate, sample_gate, sample_layers, shared_if_equal
from jaxreg._depth.gate.rates import Rate, RateLike, Rates, checked_rate, floors_of, value_of
from jaxreg._jax.marks import mark, nothing_dropped
from jaxreg._jax.remat import Remat
from jaxreg._jax.tracing import holds_tracer

GatesLike = ArrayLike | Sequence[bool]


# Overloads take their keywords from these. The functions themselves spell each one out.
class Keywords(TypedDict, total=False):
    scaling: Scaling
    execution: Execution
    in_axes: PyTree
    aux_axes: PyTree
    axis_name: AxisName
    remat: Remat
    kwargs: Kwargs | None


class LayerDropKeywords(Keywords):
    rate: RateLike
    mode: Mode
    deterministic: bool
    gate: NotRequired[ArrayLike | None]


class ResidualKeywords(LayerDropKeywords):
    shortcut: NotRequired[Shortcut]


@dataclasses.dataclass(kw_only=True)
class GateOptions:
    """The keywords of `residual` that say how gates are drawn and run, checked once."""

    mode: StackMode
    deterministic: bool
    scaling: Scaling = "inverted"
    execution: Execution = "auto"
    has_aux: bool = False
    in_axes: PyTree = None
    aux_axes: PyTree = None
    axis_name: AxisName = None
    remat: Remat = "auto"

    def __post_init__(self) -> None:
        checks.options(scaling=self.scaling, execution=self.execution, remat=self.remat)
        self.deterministic = checks.flag("deterministic", self.deterministic)
        if self.aux_axes is not None and not self.has_aux:
            raise ValueError(
                f"aux_axes={self.aux_axes!r} describes an auxiliary output, but has_aux is False. "
                "Pass has_aux=True, and return (y, aux) from the branch."
            )

    def gate(self, key: Key, x: Stream, rate: RateLike, given: GatesLike | None = None) -> Gate:
        """One gate for `x`. A `given` one applies as in training, in place of the draw."""
        checks.options(mode=self.mode, execution=self.execution)
        checked = checked_rate(rate)
        if given is not None:
            return self._gate(_fitting(_booleans("gate", given), x), checked)
        if self.deterministic:
            return self._gate(None, checked)
        key, draw, shards = self._sampler(checks.key(key), x)
        return self._gate(draw(key, value_of(checked)), checked, shards)

    def gates(self, key: Key, x: Stream, rates: Rates, given: GatesLike | None = None) -> Gate:
        """A stack of gates, one for each of the checked `rates`."""
        checks.options(mode=self.mode, execution=self.execution, modes=StackMode)
        if given is not None:
            stack = _fitting_stack(_booleans("gates", given), x, len(rates))
            has_shards = self.mode == "subset" and self.execution != "mask" and stack.ndim == 2
            shards = Shards.of(streams.leader(x), self.axis_name).count if has_shards else 1
            return dataclasses.replace(self._gate(stack, rates), shards=shards)
        if self.deterministic:
            return self._gate(None, rates)
        if self.mode == "fixed-depth":
            if isinstance(rates, jax.Array):
                raise TypeError(
                    "The rate is traced, but mode='fixed-depth' needs concrete rates, since they "
                    "set the length of the scan. For a rate that changes, pass jaxreg.staged(rate)."
                )
            return self._gate(sample_layers(checks.key(key), rates), rates, shards=1)
        keys, draw, shards = self._sampler(_layer_keys(key, len(rates)), x)
        each = keys, jnp.asarray(value_of(rates), jnp.float32)
        # Under vmap, the other generators would not give each key's own draw.
        is_threefry = jax.random.key_impl(keys) == "threefry2x32"
        kept = jax.vmap(draw)(*each) if is_threefry else lax.map(lambda own: draw(*own), each)
        return self._gate(kept, rates, shards)

    def agreed(self, gates: Gate, x: Stream) -> Gate:
        """A stack of gates as the engine applies it: batch gates are those of the first device."""
        kept = gates.kept
        if not isinstance(kept, jax.Array) or kept.ndim != 1 or gates.settled is not None:
            return gates
        mapped = mapped_axes(streams.leader(x), self.axis_name)
        return dataclasses.replace(gates, kept=agreed_gate(kept, mapped)) if mapped else gates

    def _gate(self, kept: Array | None, rate: Rate | Rates, shards: int | None = None) -> Gate:
        """`shards` is given if `kept` was drawn."""
        value, floors = value_of(rate), floors_of(rate)
        if isinstance(value, np.ndarray):
            each = [scale_factor(own, self.scaling, kept is None) for own in value.tolist()]
            factor = shared_if_equal(np.array(each))
        else:
            is_unknown = floors is None and shards is not None
            with mark("traced_rate") if is_unknown else contextlib.nullcontext():
                factor = scale_factor(value, self.scaling, kept is None)
        if kept is not None and nothing_dropped.value:
            zeros = (0.0,) * np.size(value)
            return Gate(np.ones(kept.shape, bool), factor, zeros, self.mode, True, True)
        drawn = shards is not None
        exact = drawn and isinstance(rate, float | np.ndarray)
        return Gate(kept, factor, floors, self.mode, drawn, exact, shards or 1)

    def _sampler(self, key: jax.Array, x: Stream) -> tuple[jax.Array, Callable[..., Array], int]:
        """The key, `draw(key, rate)` for a batch that may be split, and `Gate.shards`."""
        mode = self.mode
        if mode == "batch" or mode == "fixed-depth":
            return key, lambda key, rate: sample_gate(key, 1, rate=rate, mode="batch"), 1
        rows, x = streams.batch_size(x), streams.leader(x)
        mapped = mapped_axes(x, self.axis_name)
        shards = Shards.of(x, self.axis_name).count if mode == "subset" else 1
        # Every device draws the gates of the whole batch, so the mesh does not change row gates.
        parts = lax.axis_size(mapped)

        def draw(key: jax.Array, rate: Rate) -> jax.Array:
            if mode == "row" or parts * shards == 1:
                kept = sample_gate(key, rows * parts, rate=rate, mode=mode)
            else:
                one = jax.vmap(lambda key: sample_gate(key, rows // shards, rate=rate, mode=mode))
                kept = one(jax.random.split(key, parts * shards)).ravel()
            return kept.reshape(parts, rows)[lax.axis_index(mapped)] if mapped else kept

        return checked_for_rows(key, x, self.axis_name), draw, shards


def _layer_keys(key: Key, count: int) -> jax.Array:
    """A key for each gate, from one key or from as many as there are gates."""
    legacy = getattr(key, "dtype", None) == np.uint32
    if key is not None and np.ndim(key) == 1 + legacy and len(key) == count:
        return jax.random.wrap_key_data(key) if legacy else key
    return jax.random.split(checks.key(key), count)


def _booleans(name: str, given: GatesLike) -> Array:
    """A caller's gates. Concrete ones stay concrete under `jit`."""
    traced = holds_tracer(given)
    kept = jnp.asarray(given) if traced else np.asarray(given)
    if not (kept.dtype.kind in "biu" if traced else np.isin(kept, (0, 1)).all()):
        raise TypeError(
            f"{name} has dtype {kept.dtype}, but must be boolean, with True for kept. "
            f"Compare it first, as in {name} > 0."
        )
    return kept.astype(bool)


def _fitting(kept: Array, x: Stream) -> Array:
    if kept.ndim and kept.shape != ((rows := streams.batch_size(x)),):
        raise ValueError(
            f"gate has shape {kept.shape}. For a batch of {rows}, pass a scalar or one gate for "
            f"each row, of shape {(rows,)}."
        )
    return kept


def _fitting_stack(kept: Array, x: Stream, count: int) -> Array:
    if kept.shape != (count,) and (kept.ndim != 2 or kept.shape != (count, streams.batch_size(x))):
        raise ValueError(
            f"gates has shape {kept.shape}. Pass one for each gated block, of shape ({count},), "
            f"or one for each block and example, of shape ({count}, batch)."
        )
    return kept
