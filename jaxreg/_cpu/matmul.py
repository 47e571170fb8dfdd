"""Spares the weight gradient of a dense layer a needless transpose on CPU, and lets a kernel in.

For `x @ w` with `x` of shape (batch, tokens, features), the weight gradient contracts two axes.
XLA:CPU then copies the whole cotangent into transposed order, which can take longer than the
product. With those axes merged first, the transpose folds into the matmul.

tests/cpu/test_matmul.py fails once XLA no longer makes the copy.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend import core

from jaxreg._cpu import library
from jaxreg._jax.backend import Param
from jaxreg._jax.flat import Step, Value, readers
from jaxreg._jax.primitives import stand_in
from jaxreg._jax.rewriting import Rewriter, type_of

# Below these, copying the operands into blocks costs more than the kernel gains on XLA.
_MIN_SIDE, _MIN_PRODUCTS = 64, 2**24


def _is_dense_layer(ndim: int, dimension_numbers: lax.DotDimensionNumbers) -> bool:
    (contracted, _), (batch, _) = dimension_numbers
    kept = ndim - len(contracted)
    return not batch and kept > 1 and tuple(contracted) == tuple(range(kept, ndim))


def _is_weight_gradient(dimension_numbers: lax.DotDimensionNumbers) -> bool:
    (lhs, rhs), (batch, _) = dimension_numbers
    return not batch and len(lhs) > 1 and tuple(lhs) == tuple(rhs) == tuple(range(len(lhs)))


def _swap(eqn: core.JaxprEqn, _: bool) -> list[core.JaxprEqn]:
    if eqn.primitive is not lax.dot_general_p:
        return [eqn]
    numbers = eqn.params["dimension_numbers"]
    lhs, rhs = map(type_of, eqn.invars)
    # Merging axes could move a sharded one between devices.
    if any(mesh.size > 1 or mesh.explicit_axes for mesh in (lhs.sharding.mesh, rhs.sharding.mesh)):
        return [eqn]
    benefits = _is_dense_layer(lhs.ndim, numbers) or _is_weight_gradient(numbers)
    benefits = benefits or _is_large(lhs.shape, rhs.shape, numbers)
    return [eqn.replace(primitive=matmul_p) if benefits else eqn]


def _is_large(lhs: Sequence[int], rhs: Sequence[int], numbers: lax.DotDimensionNumbers) -> bool:
    """Whether the product is large enough for the kernel."""
    if not all(type(size) is int and size for size in (*lhs, *rhs)):
        return False
    depth, batch = (math.prod(lhs[axis] for axis in axes) for axes, _ in numbers)
    rows, columns = (math.prod(shape) // (batch * depth) for shape in (lhs, rhs))
    return (
        min(rows, depth, columns) >= _MIN_SIDE and batch * rows * depth * columns >= _MIN_PRODUCTS
    )


def _merged(
    lhs: jax.Array, rhs: jax.Array, *, dimension_numbers: lax.DotDimensionNumbers, **params: Param
) -> jax.Array | None:
    if not _is_weight_gradient(dimension_numbers):
        return None
    lhs, rhs = (lax.collapse(side, 0, len(dimension_numbers[0][0])) for side in (lhs, rhs))
    return lax.dot_general_p.bind(lhs, rhs, dimension_numbers=(((0,), (0,)), ((), ())), **params)


swap_matmuls = Rewriter(_swap)
matmul_p = stand_in("jaxreg_matmul", lax.dot_general_p, _merged, swap_matmuls)


Order = Sequence[int] | None  # That of a transpose, if there is one.


@library.kernel_for(matmul_p)
def _kernel(lhs: jax.Array, rhs: jax.Array, **params: Param) -> jax.Array | None:
    out = matmul_p.abstract_eval(jax.typeof(lhs), jax.typeof(rhs), **params)[0]
    if not _has_kernel(jax.typeof(lhs), jax.typeof(rhs), out, params):
        return None
    return _product(params["dimension_numbers"], (None, None, None), lhs, rhs)


def _has_kernel(lhs: ShapedArray, rhs: ShapedArray, out: ShapedArray, params: Param) -> bool:
    if library.cpu_path() == "baseline" or any(a.dtype != jnp.float32 for a in (lhs, rhs, out)):
        return False
    is_algorithm = not isinstance(params["precision"], tuple | None)
    return not is_algorithm and _is_large(lhs.shape, rhs.shape, params["dimension_numbers"])


def with_transposes_merged(steps: list[Step], outputs: Sequence[Value]) -> list[Step]:
    """The kernel reads and writes with strides, so it needs no transpose before or after it."""
    makers = {value: step for step in steps for value in step.outs}
    read_by, merged = readers(steps), []
    for step in steps:
        if step.primitive is not matmul_p:
            continue
        (lhs, rhs), (out,), params = step.ins, step.outs, step.eqn.params
        if not _has_kernel(lhs.aval, rhs.aval, out.aval, params):
            continue
        orders: list[Order] = [None, None, None]
        for side, axes in enumerate(zip(*params["dimension_numbers"], strict=True)):
            maker = makers.get(step.ins[side])
            if maker is None or maker.primitive is not lax.transpose_p or maker in merged:
                continue
            source, order = maker.ins[0], maker.eqn.params["permutation"]
            if _matrices(source.aval.shape, range(len(order)), _groups(order, *axes)):
                step.ins[side], orders[side] = source, order
        own = read_by.get(out, [])
        if len(own) == 1 and own[0].primitive is lax.transpose_p and out not in outputs:
            step.outs, orders[2] = own[0].outs, own[0].eqn.params["permutation"]
            merged.append(own[0])
        step.replacement = functools.partial(_product, params["dimension_numbers"], orders)
    return [step for step in steps if step not in merged]


class _Matrices(NamedTuple):
    """Where a batch of matrices lies in an array. One of their two sides is contiguous."""

    batch_strides: list[int]
    is_transposed: bool  # Whether that is the first side.
    line: int  # The stride of the other side.


def _matrices(
    shape: Sequence[int], stored: Sequence[int], groups: Sequence[Sequence[int]]
) -> _Matrices | None:
    """For axes that lie in the order `stored`, and form the `groups` of a batch and two sides."""
    stored = list(stored)
    strides = {axis: math.prod(shape[a] for a in stored[i + 1 :]) for i, axis in enumerate(stored)}
    batch, *sides = groups
    for side in sides:
        start = stored.index(side[0]) if side else 0
        if not side or stored[start : start + len(side)] != list(side):
            return None
    first, second = (strides[side[-1]] for side in sides)
    if 1 not in (first, second):
        return None
    return _Matrices(
        [strides[axis] for axis in batch], second != 1, second if second != 1 else first
    )


class _Operand(NamedTuple):
    array: jax.Array
    sizes: list[list[int]]  # of the axes of the batch, and of each side
    matrices: _Matrices


def _operand(x: jax.Array, order: Order, summed: Sequence[int], batched: Sequence[int]) -> _Operand:
    """`x.transpose(order)` as matrices whose second side is summed, with no copy if it can be."""
    groups = _groups(range(x.ndim) if order is None else order, summed, batched)
    sizes = [[x.shape[axis] for axis in group] for group in groups]
    matrices = _matrices(x.shape, range(x.ndim), groups)
    if matrices is None:
        batch, rows, depth = groups
        stored = [*batch, *rows, *depth] if x.ndim - 1 in depth else [*batch, *depth, *rows]
        x, matrices = x.transpose(stored), _packed(sizes, x.ndim - 1 not in depth)
    return _Operand(x, sizes, matrices)


def _groups(order: Sequence[int], summed: Sequence[int], batched: Sequence[int]) -> list[list[int]]:
    """The batched, free and summed axes of an operand, as they are before its transpose."""
    free = [axis for axis in range(len(order)) if axis not in (*summed, *batched)]
    return [[order[axis] for axis in group] for group in (batched, free, summed)]


def _packed(sizes: Sequence[Sequence[int]], is_transposed: bool) -> _Matrices:
    """Matrices that follow one another."""
    batch, first, second = sizes[0], math.prod(sizes[1]), math.prod(sizes[2])
    strides = [math.prod(batch[axis + 1 :]) * first * second for axis in range(len(batch))]
    return _Matrices(strides, is_transposed, first if is_transposed else second)


def _product(
    numbers: lax.DotDimensionNumbers, orders: Sequence[Order], lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    """The `dot_general` of two transposed arrays, transposed. `orders` has the three orders."""
    a, b = map(_operand, (lhs, rhs), orders, *numbers)
    sizes = a.sizes[0], a.sizes[1], b.sizes[1]
    shape = [size for group in sizes for size in group]
    order = range(len(shape)) if orders[2] is None else orders[2]
    axes = iter(range(len(shape)))
    c = _matrices(shape, order, [[next(axes) for _ in group] for group in sizes])
    if c is None:
        return _multiply(a, b, _packed(sizes, False), shape).transpose(order)
    # The kernel writes whole rows, and the transpose of a product is that of the exchanged sides.
    first, second = (b, a) if c.is_transposed else (a, b)
    return _multiply(first, second, c, [shape[axis] for axis in order])


def _multiply(a: _Operand, b: _Operand, c: _Matrices, shape: Sequence[int]) -> jax.Array:
    _, rows, depth = map(math.prod, a.sizes)
    layouts = (a.matrices, b.matrices, c)
    axes = zip(a.sizes[0], *(layout.batch_strides for layout in layouts), strict=True)
    return library.call(
        "dense",
        jax.ShapeDtypeStruct(shape, jnp.float32),
        a.array,
        b.array,
        rows=np.int64(rows),
        depth=np.int64(depth),
        columns=np.int64(math.prod(b.sizes[1])),
        transposed_a=a.matrices.is_transposed,
        transposed_b=not b.matrices.is_transposed,
        lines=np.array([layout.line for layout in layouts], np.int64),
        axes=np.array([1, 0, 0, 0, *(number for axis in axes for number in axis)], np.int64),
    )
