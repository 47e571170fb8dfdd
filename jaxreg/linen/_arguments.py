"""Resolving the arguments of modules."""

import flax.linen as nn
import jax
from flax.core import FrozenDict, unfreeze

from jaxreg._core import checks
from jaxreg._core.types import Key, PyTree
from jaxreg._depth.gate.options import GateOptions


def resolve_flag(module: nn.Module, name: str, given: bool | None) -> bool:
    """Linen's rule: a flag is given to the constructor or to the call, and not to both."""
    return checks.flag(name, nn.merge_param(name, getattr(module, name), given))


def key_for(module: nn.Module, given: Key, *, draws: bool) -> Key:
    """A stream moves on only for a call that draws, and that brings no key."""
    return module.make_rng(module.rng_collection) if draws and given is None else given


def _thawed(axes: PyTree) -> PyTree:
    """Linen freezes the dicts in a field, which then match none of the caller's."""
    return jax.tree.map(unfreeze, axes, is_leaf=lambda node: isinstance(node, FrozenDict))


def gate_options(module: nn.Module, deterministic: bool | None) -> GateOptions:
    return GateOptions(
        mode=module.mode,
        deterministic=resolve_flag(module, "deterministic", deterministic),
        scaling=module.scaling,
        execution=module.execution,
        has_aux=module.has_aux,
        in_axes=_thawed(module.in_axes),
        aux_axes=_thawed(module.aux_axes),
        axis_name=module.axis_name,
        remat=module.remat,
    )


def offered_flag(inner: object, options: GateOptions) -> bool | None:
    """Linen refuses a flag that a module has from both its constructor and its call."""
    owner = getattr(inner, "__self__", inner)
    return options.deterministic if getattr(owner, "deterministic", None) is None else None
