"""The one place where a backend is chosen: at lowering, when the target is known.

Tracing never asks where it runs. An operation with a faster form on a CPU is a primitive, defined
here by its formula, and perhaps a rewrite into other JAX operations, and perhaps a native kernel.
tests/jax_/test_backend.py pins what this reads from the lowering context.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
from jax._src import checkify  # No public name lets a primitive show its body to checkify.
from jax.extend import core
from jax.interpreters import mlir

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_SETTINGS = ("auto", "off", "xla", *INSTRUCTION_SETS)

Param = Any  # One of a primitive's parameters, which JAX passes by keyword.
# A rewrite or a kernel takes the primitive's arguments, and returns None if it does not apply.
Form = Callable[..., Any]
_kernels: dict[core.Primitive, Form] = {}
# It is part of the key of every cache of `jit`, so no program outlives the setting it was made for.
_setting = jax.make_user_context(os.environ.get("JAXREG_CPU") or "auto")


def setting() -> str:
    return _checked("JAXREG_CPU", _setting.value)


def using_cpu_path(path: str) -> contextlib.AbstractContextManager[None]:
    """A context in which this thread's programs for a CPU take another path.

    A jitted function is compiled once for each path that it is called under.

    Args:
      path: `"auto"`, or a name that `cpu_path` returns. It overrides `JAXREG_CPU`.

    Returns:
      The context manager.

    Example:
      >>> import jaxreg
      >>> with jaxreg.using_cpu_path("xla"):
      ...     jaxreg.cpu_path()
      'xla'
    """
    return _setting(_checked("path", path))


def _checked(name: str, path: str) -> str:
    if path not in _SETTINGS:
        raise ValueError(f"{name}={path!r} is not known. Use one of {_SETTINGS}.")
    return path


def define(
    primitive: core.Primitive, formula: Form, rewrite: Form | None = None, cuda: Form | None = None
) -> None:
    """Lowers `primitive` as `formula`, or for a CPU as the first faster form that applies.

    `cuda` is a form in other JAX operations that was timed on an NVIDIA GPU, and is faster there.
    """

    def lower(
        forms: list[Form | None], ctx: mlir.LoweringRuleContext, *args: object, **params: Param
    ) -> Any:
        def first(*args: jax.Array) -> object:
            results = (form(*args, **params) for form in (*forms, formula) if form)
            return next(result for result in results if result is not None)

        return mlir.lower_fun(first, primitive.multiple_results)(ctx, *args)

    def lower_for_cpu(ctx: mlir.LoweringRuleContext, *args: object, **params: Param) -> Any:
        kernel = _kernels.get(primitive) if _can_call_kernels(ctx.module_context) else None
        forms = {"off": [], "xla": [rewrite]}.get(setting(), [kernel, rewrite])
        return lower(forms, ctx, *args, **params)

    @functools.lru_cache(maxsize=256)
    def jitted(**params: Param) -> Form:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run_eagerly(*args: jax.Array, **params: Param) -> object:
        with jax.disable_jit(False):
            return jitted(**params)(*args)

    primitive.def_impl(run_eagerly)
    checkify.error_checks[primitive] = functools.partial(_checkified, formula)
    mlir.register_lowering(primitive, functools.partial(lower, []))
    mlir.register_lowering(primitive, lower_for_cpu, platform="cpu")
    if cuda:
        mlir.register_lowering(primitive, functools.partial(lower, [cuda]), platform="cuda")


def _checkified(formula: Form, *operands: Any, **params: Param) -> object:
    """What `checkify` makes of the formula. Newer versions of JAX put a context first."""
    start = [isinstance(operand, checkify.Error) for operand in operands].index(True)
    context, (error, enabled, *args) = operands[:start], operands[start:]
    plain, shapes = jax.make_jaxpr(functools.partial(formula, **params), return_shape=True)(*args)
    error, results = checkify.checkify_jaxpr(*context, plain, enabled, error, *args)
    return error, jax.tree.unflatten(jax.tree.structure(shapes), results)


def add_kernel(primitive: core.Primitive, kernel: Form) -> None:
    _kernels[primitive] = kernel


def may_use_kernel(primitive: core.Primitive) -> bool:
    """Whether it has one, and the setting allows it. The device is known only at lowering."""
    return primitive in _kernels and setting() not in ("off", "xla")


def _can_call_kernels(module: mlir.ModuleContext) -> bool:
    # An exported program must run where jaxreg is not installed.
    if module.lowering_parameters.for_export:
        return False
    # XLA cannot split a custom call between devices, and would gather its operands.
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())
    return getattr(axes, "num_devices", None) == 1
