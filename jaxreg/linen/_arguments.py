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


def gating_of(module: nn.Module, deterministic: bool | None) -> GateOptions:
    def thawed(name: str) -> PyTree:
        # Linen freezes the dicts in a field, which then match none of the caller's.
        axes = getattr(module, name)
        return jax.tree.map(unfreeze, axes, is_leaf=lambda node: isinstance(node, FrozenDict))

    flag = resolve_flag(module, "deterministic", deterministic)
    return GateOptions.of(
        vars(module), deterministic=flag, in_axes=thawed("in_axes"), aux_axes=thawed("aux_axes")
    )


def offered_flag(inner: object, options: GateOptions) -> bool | None:
    """Linen refuses a flag that a module has from both its constructor and its call."""
    owner = getattr(inner, "__self__", inner)
    return options.deterministic if getattr(owner, "deterministic", None) is None else None
