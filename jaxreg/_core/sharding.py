"""How the batch is split between devices, and random draws that do not depend on that."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxreg._core import checks
from jaxreg._core.checks import AxisName
from jaxreg._jax.tracing import is_traced, varying_axes


def _names(axis_name: AxisName) -> tuple[str, ...]:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def _mesh(x: jax.Array) -> AbstractMesh:
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.get_abstract_mesh() if mesh.empty else mesh


def mapped_axes(x: jax.Array, axis_name: AxisName) -> tuple[str, ...]:
    """Those of the named axes over which `x` is only a part, as under `shard_map` or `vmap`."""
    mesh = _mesh(x)
    names = tuple(
        name for name in _names(axis_name) if name not in (*mesh.auto_axes, *mesh.explicit_axes)
    )
    try:
        lax.axis_size(names)
    except NameError as error:
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of the current mesh or of an enclosing "
            "shard_map or vmap. Correct the name, call under jax.set_mesh, or leave it out."
        ) from error
    return names


def _manual_axes() -> list[str]:
    mesh = jax.sharding.get_abstract_mesh()
    return [name for name in mesh.manual_axes if mesh.shape[name] > 1]


def unchecked_axes() -> list[str]:
    """Those of `pmap` or `check_vma=False`, along which any value may differ between devices."""
    return [name for name in _manual_axes() if not varying_axes(lax.axis_index(name))]


def agreed_gate(gate: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Refuses a batch gate that can differ between devices.

    Such a step hangs, since the gradient's all-reduce lands inside the conditional.
    """
    if varying := varying_axes(gate):
        raise ValueError(
            f"The batch gate varies over the mesh axes {sorted(varying)}, so devices would wait "
            "for each other for ever. Give every device the same key, gate and rate "
            "(in_specs=P(), and no fold_in of axis_index), or use mode='row'."
        )
    if axes and not varying_axes(index := lax.axis_index(axes)):
        # With check_vma=False a difference cannot be seen, so the first device decides.
        return lax.pmax((gate & (index == 0)).astype(jnp.int32), axes) > 0
    return gate


def refuse_shared_key(key: jax.Array, x: jax.Array, draws: str, *, by_row: bool = True) -> None:
    """For `axis_name=None`: refuses a key that would give different shards of `x` equal `draws`.

    Draws `by_row` must differ only along the axis that splits the batch, which is taken to be one
    along which the key varies. Other draws must differ along every axis that splits `x`.
    """
    unchecked = unchecked_axes()  # There a shared key cannot be told from a key for each shard.
    shared = [name for name in _manual_axes() if name in varying_axes(x) - varying_axes(key)]
    if by_row and varying_axes(x) & varying_axes(key):
        shared = []
    if unchecked or shared:
        raise ValueError(
            f"axis_name=None under shard_map or pmap would give the same {draws} to all shards "
            f"that share a key. Name the axis that splits {'the batch' if by_row else 'x'}, among "
            f"{unchecked or shared}, or pass axis_name=() if none does or each shard has a key of "
            "its own."
        )


def checked_for_rows(key: jax.Array, x: jax.Array, axis_name: AxisName) -> jax.Array:
    """`key`, unless row gates from it could be equal on all shards, or fall on one example."""
    mesh = jax.sharding.get_abstract_mesh()
    if axis_name is not None:
        if len(x) > 1 and set(mapped_axes(x, axis_name)) - set(mesh.manual_axes):
            raise _under_vmap(x.shape)
        return key
    refuse_shared_key(key, x, "row gates")
    return _unless_vmapped(key, lax.stop_gradient(x)) if is_traced(x) else key


@jax.custom_batching.custom_vmap
def _unless_vmapped(key: jax.Array, x: jax.Array) -> jax.Array:
    """The rule runs under `vmap`, even one outside a `jit`, a `scan` or a `grad`."""
    return key


@_unless_vmapped.def_vmap
def _refuse_examples(
    size: int, mapped: list[bool], key: jax.Array, x: jax.Array
) -> tuple[jax.Array, bool]:
    key_is_mapped, x_is_mapped = mapped
    if not x_is_mapped:
        return _unless_vmapped(key, x), key_is_mapped
    # With one row and a key of its own, both readings give the same gates.
    if x.shape[1] > 1 or not key_is_mapped:
        raise _under_vmap(x.shape[1:])
    return key, key_is_mapped


def _under_vmap(shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"Row and subset gates take the first axis of x for the batch, but under vmap an x of "
        f"shape {shape} could be one example or a batch. For one example, use mode='batch' with a "
        "key for each, or move the vmap inside the gate. For a batch, as in an ensemble, pass "
        "axis_name=(), and map over a key for each member."
    )


@dataclasses.dataclass(frozen=True)
class Shards:
    """The Auto or Explicit mesh axes that split a batch which the program sees whole."""

    mesh: AbstractMesh
    axes: tuple[str, ...]

    @classmethod
    def of(cls, x: jax.Array, axis_name: AxisName) -> "Shards":
        mesh = _mesh(x)
        shown = _names(jax.typeof(x).sharding.spec[0])
        auto = tuple(name for name in mesh.auto_axes if mesh.shape[name] > 1)
        if axis_name is not None:
            hidden = tuple(name for name in _names(axis_name) if name in auto)
        elif shown or not auto:
            hidden = ()
        elif len(auto) == 1:
            hidden = auto if len(x) % mesh.shape[auto[0]] == 0 else ()
        else:
            raise ValueError(
                f"axis_name=None, and the Auto mesh axes {auto} do not show which of them splits "
                f"the batch. Name it, as in axis_name={auto[0]!r}, or pass axis_name=() for none."
            )
        shards = cls(mesh, shown + hidden)
        if len(x) % shards.count:
            raise ValueError(
                f"axis_name={axis_name!r} makes {shards.count} shards, which do not divide a "
                f"batch of {len(x)}. Change the batch size."
            )
        return shards

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.axes)

    def replicated(self, value: jax.Array) -> jax.Array:
        if not self.mesh.explicit_axes:
            return value
        return jax.reshard(value, NamedSharding(self.mesh, PartitionSpec()))

    def map(self, fn: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        """Applies `fn` to each shard's own rows, so that none moves between devices."""
        if self.count == 1:
            return fn(*arrays)
        spec = PartitionSpec(self.axes)
        if explicit := tuple(name for name in self.axes if name in self.mesh.explicit_axes):
            arrays = tuple(self._split(array, explicit) for array in arrays)
        return jax.shard_map(
            fn, mesh=self.mesh, in_specs=spec, out_specs=spec, axis_names=set(self.axes)
        )(*arrays)

    def _split(self, array: jax.Array, axes: tuple[str, ...]) -> jax.Array:
        spec = PartitionSpec(axes, *jax.typeof(array).sharding.spec[1:])
        return jax.reshard(array, NamedSharding(self.mesh, spec))


def example_keys(key: jax.Array | None, x: jax.Array, axis_name: AxisName) -> jax.Array:
    """A key for each row of `x`, placed with that row."""
    key, mapped = checks.key(key), mapped_axes(x, axis_name)
    if axis_name is None:
        refuse_shared_key(key, x, "random draws")
    parts = lax.axis_size(mapped)
    keys = jax.random.split(key, parts * len(x))
    return beside(keys.reshape(parts, len(x))[lax.axis_index(mapped)] if mapped else keys, x)


def beside(value: jax.Array, x: jax.Array) -> jax.Array:
    """`value`, with its first axis split as that of `x` is on an Explicit mesh."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return value
    return jax.reshard(value, NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0])))
