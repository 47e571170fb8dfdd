"""What a block computes when its branch is kept, and when it is dropped.

An *arm* is the computation for one outcome of the gate. `engine.py` decides which arms run.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxreg._core.key_order import KeyOrder, ordered_like
from jaxreg._core.types import Args, BranchState, Kwargs, PyTree, Shortcut, Stream, WithState
from jaxreg._depth.gate import rows, streams
from jaxreg._depth.gate.draws import Array, where_kept
from jaxreg._depth.gate.options import GateOptions
from jaxreg._depth.gate.state import Changes, zeros
from jaxreg._jax.tracing import Traced, cast_like

# branch(state, x, *args, **kwargs) -> (y, state), or ((y, aux), state) with has_aux
Branch = Callable[..., WithState]


class Inputs(NamedTuple):
    state: BranchState
    args: Args
    kwargs: Kwargs


@dataclasses.dataclass(frozen=True)
class Block:
    """`shortcut(x) + factor * branch(x)`, or for a `whole` layer `x + factor * (branch(x) - x)`."""

    branch: Branch
    # Called inside an arm, so that a slice of a stack is read again and not saved.
    read: Callable[[], Inputs]
    shortcut: Shortcut = None
    whole: bool = False

    @classmethod
    def of(
        cls, branch: Branch, inputs: Inputs, shortcut: Shortcut = None, *, whole: bool = False
    ) -> "Block":
        return cls(branch, lambda: inputs, shortcut, whole)


class Outcome(NamedTuple):
    y: Stream
    aux: PyTree
    changes: Changes


class Arms(Protocol):
    """What the engine chooses between. `x` is the stream, with the batch on its first axis."""

    x: Stream
    options: GateOptions

    def kept(self) -> Outcome: ...

    def kept_rows(self, kept: Array, order: rows.Rows | None = None, size: int = 0) -> Outcome:
        """The branch runs on all rows, or on the first `size` of each shard in `order`."""

    def dropped(self, kept: Traced) -> Outcome:
        """With the types of the kept arm."""

    def capacity(self, size: int, order: rows.Rows) -> int:
        """The number of rows in a shard that the branch runs on, to compute `size` of them."""

    def check_batch(self, batch: int) -> None: ...

    def state(self) -> BranchState: ...


class BlockArms:
    """A block applied to one input."""

    def __init__(
        self, block: Block, x: Stream, factor: float | Array, options: GateOptions
    ) -> None:
        self.block, self.x, self.factor, self.options = block, x, factor, options
        base = block.shortcut(streams.fresh(x)) if callable(block.shortcut) else block.shortcut
        self.base = x if base is None else streams.checked("shortcut", base)
        self._aux_order = KeyOrder(None)

    def in_order(self, outcome: Outcome) -> Outcome:
        """With the keys of its dicts as the shortcut and the branch have them."""
        y, aux, changes = outcome
        return Outcome(ordered_like(self.base, y), self._aux_order.restore(aux), changes)

    def dropped(self, kept: Traced) -> Outcome:
        """The shortcut, zeros and the old state."""
        _, aux, changes = types = kept.types
        old = Outcome(self.base, jax.tree.map(zeros, aux), changes.undone(self.state()))
        return jax.tree.map(cast_like, old, types)

    def kept(self) -> Outcome:
        out = self._run_branch(self.x, self.block.read())
        return out._replace(y=self._joined(out.y))

    def kept_rows(self, kept: Array, order: rows.Rows | None = None, size: int = 0) -> Outcome:
        if order is None:
            seen = len(kept)
            y, aux, changes = self._run_branch(self.x, self.block.read())
        else:
            seen = size * order.shards.count
            y, aux, changes = self._run_gathered(order, size, len(kept))
            y = jax.tree.map(lambda leaf: order.scatter(leaf, size), y)

        def zero_dropped(value: jax.Array, axis: int) -> jax.Array:
            value = jnp.moveaxis(value, axis, 0)
            value = value if order is None else order.scatter(value, size)
            return jnp.moveaxis(where_kept(kept, value, jnp.zeros((), value.dtype)), 0, axis)

        def select(new: jax.Array, old: jax.Array) -> jax.Array:
            return where_kept(kept, new, cast_like(old, jax.typeof(new)))

        aux = rows.map_aux(zero_dropped, aux, self.options.aux_axes, seen)
        return Outcome(jax.tree.map(select, self._joined(y), self.base), aux, changes)

    def capacity(self, size: int, order: rows.Rows) -> int:
        return size

    def state(self) -> BranchState:
        return self.block.read().state

    def check_batch(self, batch: int) -> None:
        for path, leaf in jax.tree.leaves_with_path(self.base):
            if leaf.shape[:1] != (batch,):
                raise ValueError(
                    f"shortcut{jax.tree_util.keystr(path)} has shape {leaf.shape}, but row gates "
                    f"need the batch of {batch} on its first axis. Keep that axis, or use "
                    "mode='batch'."
                )
        # Masking gathers nothing, but a wrong in_axes should not wait for the day of skipping.
        if self.options.in_axes is not None:
            _, args, kwargs = self.block.read()
            rows.map_arguments(lambda value, _: value, args, kwargs, self.options.in_axes, batch)

    def _joined(self, y: Stream) -> Stream:
        join = streams.replaced if self.block.whole else streams.added
        return join(self.base, y, self.factor)

    def _run_gathered(self, order: rows.Rows, size: int, batch: int) -> Outcome:
        def gather(value: jax.Array, axis: int = 0) -> jax.Array:
            return order.gather(value, size, axis)

        state, args, kwargs = self.block.read()
        args, kwargs = rows.map_arguments(gather, args, kwargs, self.options.in_axes, batch)
        x, seen = ordered_like(self.x, jax.tree.map(gather, self.x)), size * order.shards.count
        try:
            return self._run_branch(x, Inputs(state, args, kwargs), seen)
        except (TypeError, ValueError) as error:
            error.add_note(
                f"The branch saw {seen} of {batch} rows. Pass each per-example input as an "
                "argument, and give its batch axis in in_axes: (0,) for the one after x, or "
                "{'mask': 0} for a keyword."
            )
            raise

    def _run_branch(self, x: Stream, inputs: Inputs, seen: int | None = None) -> Outcome:
        state, args, kwargs = inputs
        y, after = self.block.branch(*streams.fresh((state, x)), *args, **kwargs)
        y, aux = (
            pair(y, "With has_aux=True the branch", "(y, aux)")
            if self.options.has_aux
            else (y, None)
        )
        changes, self._aux_order = Changes.between(state, after), KeyOrder(aux)
        return Outcome(streams.branch_output(y, self.base, seen), aux, changes)


def pair(value: object, who: str, expected: str) -> tuple[PyTree, PyTree]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{who} must return a pair {expected}, not {type(value).__name__}.")
    return value[0], value[1]
