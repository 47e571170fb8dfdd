"""Random draws for each example of a batch, which do not depend on how it is split."""

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxreg._functional import checks
from jaxreg._functional.checks import AxisName
from jaxreg._functional.shards import mapped_axes
from jaxreg._xla.tracing import varying_axes


def example_keys(key: jax.Array | None, x: jax.Array, axis_name: AxisName) -> jax.Array:
    """A key for each row of `x`, placed with that row."""
    key, mapped = checks.key(key), mapped_axes(x, axis_name)
    if axis_name is None and varying_axes(x) and not varying_axes(key):
        raise ValueError(
            "axis_name=None under shard_map would give every shard the same random draws. Name the "
            f"axis that splits the batch, among {sorted(varying_axes(x))}, or pass () for none."
        )
    parts = lax.axis_size(mapped)
    keys = jax.random.split(key, parts * len(x))
    return beside(keys.reshape(parts, len(x))[lax.axis_index(mapped)] if mapped else keys, x)


def beside(value: jax.Array, x: jax.Array) -> jax.Array:
    """`value`, with its first axis split as that of `x` is on an Explicit mesh."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return value
    return jax.reshard(value, NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0])))
