"""Gating part of a Linen module, with its variables carried through the gate."""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from jaxreg._functional.block import Block
from jaxreg._functional.checks import Mode
from jaxreg._functional.streams import Stream
from jaxreg.linen._lift import lifted


def residual(
    key: jax.Array | None,
    fn: Callable[..., Any],
    module: nn.Module,
    x: Stream,
    *args: Any,
    rate: ArrayLike,
    mode: Mode,
    deterministic: bool,
    gate: ArrayLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """`jaxreg.residual` for `fn(module, x, *args)`. No parameter path changes.

    `module` is `self` or one of its submodules, and `fn` must use only the module that it
    receives. During `init` the branch always runs. A given `gate` applies as in training, in place
    of the draw. The other keywords are those of `jaxreg.residual`.
    """
    if not isinstance(module, nn.Module) or module.scope is None:
        raise TypeError(
            f"module is a {type(module).__name__}, but must be a bound Linen module. "
            "Call this inside a module's method, and pass self or a submodule."
        )
    block = Block(rate, mode, deterministic, **options)
    return run(block, key, fn, module, x, args, gate, kwargs)


def layer_drop(
    key: jax.Array | None,
    fn: Callable[..., Any],
    module: nn.Module,
    x: Stream,
    *args: Any,
    rate: ArrayLike,
    mode: Mode,
    deterministic: bool,
    **options: Any,
) -> Any:
    """`jaxreg.layer_drop` for `fn(module, x, *args)`: its result if kept, and `x` if dropped.

    No parameter path changes. Call it as `residual`, without `scaling` and `shortcut`.
    """
    return residual(
        key,
        fn,
        module,
        x,
        *args,
        rate=rate,
        mode=mode,
        deterministic=deterministic,
        scaling="none",
        shortcut=None,
        replace=True,
        **options,
    )


def run(
    block: Block,
    key: Any,
    fn: Callable[..., Any],
    module: nn.Module,
    x: Any,
    args: Any,
    gate: Any,
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    # The shortcut may create or change variables, so it runs before they are read.
    if callable(block.shortcut):
        block.shortcut = block.shortcut(x)

    def call(module: nn.Module, method: Callable[[nn.Module], Any]) -> Any:
        return method(module)

    def gated(pure: Callable[..., Any], state: Any) -> Any:
        def branch(*args: Any, **kwargs: Any) -> Any:
            # In a closure, since Linen would rebind any module among the arguments.
            return pure(lambda own: fn(own, *args, **kwargs))

        if module.is_initializing():
            # Parameters made behind a gate would come back as zeros whenever it is off.
            return block.untraced(branch, state, x, args, kwargs)
        return block(key, branch, state, x, args, gate, kwargs)

    return lifted(gated, call, module)
