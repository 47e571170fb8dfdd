"""All that jaxreg knows of JAX's primitives: their names, and the layout of their parameters.

The rest of the package asks this file, and spells no primitive's name. It has three parts: the
families of primitives, the primitives that hold a program, and a rule for each primitive that says
along which axes it works entry by entry. tests/jax_/test_jaxpr.py fails if JAX renames one.
"""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import config  # No public name sets a flag for one thread alone.
from jax.extend import core

Jaxpr = core.ClosedJaxpr | core.Jaxpr
Params = dict[str, Any]
Shape = tuple[int, ...]

# The families.

ADD, SUB, MUL, DIV, SELECT, SCATTER_ADD = "add", "sub", "mul", "div", "select_n", "scatter-add"
CONVERT, BITCAST, NEGATE, FLOOR = "convert_element_type", "bitcast_convert_type", "neg", "floor"
RESHAPE, TRANSPOSE, SQUEEZE, BROADCAST = "reshape", "transpose", "squeeze", "broadcast_in_dim"
CONCATENATE, STACK, IOTA, GATHER = "concatenate", "stack", "iota", "gather"
MAX, MIN, REMAINDER, OR, AND, NOT = "max", "min", "rem", "or", "and", "not"
LT, LE, GT, GE, EQ, NE = "lt", "le", "gt", "ge", "eq", "ne"
SHIFT_RIGHT, STOP_GRADIENT, REDUCE_SUM = "shift_right_logical", "stop_gradient", "reduce_sum"
MATMUL, RAGGED_MATMUL, CONVOLUTION = "dot_general", "ragged_dot_general", "conv_general_dilated"
JIT, CHECKPOINT, SCAN, COND, WHILE = "jit", "remat2", "scan", "cond", "while"
CUSTOM_JVP, CUSTOM_VJP, SHARD_MAP = "custom_jvp_call", "custom_vjp_call", "shard_map"
PALLAS, COPY, NAME, READ_REF, HIGH_LEVEL = "pallas_call", "copy", "name", "get", "call_hi_primitive"
SIGN, SCATTER_SUB, TILE, ADD_GRADIENTS = "sign", "scatter-sub", "tile", "add_any"
SQRT, EXP, LOG, LOGISTIC, CLAMP = "sqrt", "exp", "log", "logistic", "clamp"
SORT, SLICE, REVERSE, PAD, ADD_TO_REF = "sort", "slice", "rev", "pad", "addupdate"
DROPOUT, ASSEMBLE, RANDOM_BITS = "jaxreg_dropout", "jaxreg_assemble", "jaxreg_random_bits"

CUSTOM = {CUSTOM_JVP, CUSTOM_VJP}
# A body takes the operands one for one, but for the index of a cond.
CALLS = {COND, *CUSTOM, SHARD_MAP}
# Each result is its operand, stored or named otherwise.
RELABELS = {
    *(COPY, NAME, "pvary", "device_put", "optimization_barrier"),
    *("sharding_constraint", "reshard", "layout_constraint"),
}
CASTS = {CONVERT, "reduce_precision"}
MOVES = {RESHAPE, TRANSPOSE, SQUEEZE, BROADCAST}
# The result holds the numbers of the operand.
KEEPS_NUMBERS = RELABELS | CASTS | MOVES
# The same, and no two axes become one.
SPREADS = KEEPS_NUMBERS - {RESHAPE}
# Each entry of a result is an entry of the first operand.
PICKS = {SLICE, "dynamic_slice", GATHER, "split", "unstack", REVERSE, TILE}
JOINS = {STACK, CONCATENATE}
# The result is zero if any operand is.
PRODUCTS = {MUL, MATMUL, CONVOLUTION}
LOOKUPS = {"dynamic_slice", GATHER}
COMPARISONS = {LT, LE, GT, GE, EQ, NE, "eq_to", "le_to", "lt_to"}
ROUNDS = {FLOOR, "ceil", "round"}
ROUNDINGS = ROUNDS | {SIGN}
# Of a random step, such functions make the level of a schedule.
CURVES = {SQRT, "rsqrt", "pow", EXP, "exp2", "expm1", LOG, "log1p", LOGISTIC, "sin", "cos"}
EXPONENTIALS = {EXP, "exp2", "pow"}
FINDS_PLACE = {"argmax", "argmin"}
RANKINGS = {SORT, "top_k", *FINDS_PLACE}
POISSON = "random_poisson"  # From JAX 0.12.2. It draws counts, where the others are continuous.
RANDOM = {"random_bits", "rng_bit_generator", "rng_uniform", "random_gamma", POISSON}
RANDOM |= {"threefry2x32", RANDOM_BITS}  # jaxreg's own draws use these.
SCATTER_MUL = "scatter-mul"
SCATTERS = {"scatter", SCATTER_ADD, SCATTER_SUB, SCATTER_MUL, "scatter-min", "scatter-max"}
FROM_KEYS = {"random_bits", "random_split", "random_fold_in"}
# The result is the first operand, with some of its entries changed.
OVERWRITES = {"scatter", "dynamic_update_slice"}
UPDATES = SCATTERS | OVERWRITES
# Each entry of the result is an entry of some operand.
REARRANGES = KEEPS_NUMBERS | PICKS | JOINS | OVERWRITES
POOLINGS = {"reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min"}
CUMSUM, REDUCE = "cumsum", "reduce"
CUMULATIVE = {CUMSUM, "cumprod", "cummax", "cummin", "cumlogsumexp"}
_REDUCTIONS = {f"reduce_{how}" for how in ("max", "min", "sum", "prod", "and", "or", "xor")}
# Many entries of an operand go into one of the result.
TOTALS = _REDUCTIONS | (SCATTERS - {"scatter"}) | {REDUCE, MATMUL, *FINDS_PLACE}
DEVICE_TOTALS = {"psum", "psum_invariant", "pmax", "pmin"}
TOTALS |= DEVICE_TOTALS  # Under vmap, these reduce an axis.
# Each adds up entries of its operand, given the right function, window or axis of a `vmap`.
MAY_TOTAL = {REDUCE, "reduce_window", "reduce_window_sum", "psum", "psum_invariant"}
# These combine the same entry of several devices, which may hold other examples there.
COLLECTIVES = DEVICE_TOTALS | {"all_gather", "all_gather_invariant"}
# These give a device entries from other places of other devices.
_EXCHANGES = {"all_to_all", "ragged_all_to_all", "reduce_scatter", "ppermute"}
# The results are zero if all the operands are, other than indices and flags.
KEEP_ZERO = {
    *(*KEEPS_NUMBERS, *PICKS, *UPDATES, *COLLECTIVES, *ROUNDINGS, STOP_GRADIENT),
    *(ADD, SUB, ADD_GRADIENTS, NEGATE, SELECT, STACK, CONCATENATE, REDUCE_SUM, "reduce_max"),
    *(PAD, CUMSUM, "fft", "real", "imag", "complex", "conj", "abs", "square", "sqrt", "tanh"),
}
# Fused attention and the like, written by hand for an accelerator.
KERNELS = {
    *(PALLAS, "ffi_call", "scaled_dot", "scaled_matmul_wrapper", "cudnn_fusion"),
    *("dot_product_attention_fwd_wrapper", "dot_product_attention_fp8_fwd_wrapper"),
}
_SPARSE_PRODUCTS = {
    *("bcoo_dot_general", "bcoo_dot_general_sampled", "bcoo_spdot_general", "bcsr_dot_general"),
    *("coo_matvec", "coo_matmat", "csr_matvec", "csr_matmat"),
}
# Real work, of a size that the equation does not show.
UNCOUNTED = {
    *(*KERNELS, *_SPARSE_PRODUCTS),
    *(HIGH_LEVEL, "call_exported", "pure_callback", "custom_partitioning"),
}
ELEMENTWISE = {
    *(ADD, SUB, MUL, DIV, SELECT, NEGATE, MAX, MIN, REMAINDER, OR, AND, NOT, SHIFT_RIGHT),
    *(STOP_GRADIENT, *CASTS, *COMPARISONS, *ROUNDINGS),
    *(ADD_GRADIENTS, "xor", "shift_left", "shift_right_arithmetic", "population_count", "clz"),
    *("abs", "clamp", "pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "nextafter"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "erf_inv", "is_finite"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("lgamma", "digamma", "polygamma", "igamma", "igammac", "bessel_i0e", "bessel_i1e"),
    *("real", "imag", "complex", "conj", "random_fold_in"),
}
# Entries of one operand are combined with entries of another.
PAIRINGS = ELEMENTWISE | PRODUCTS
# Elementwise too, but unknown to the oldest JAX.
NEWER = {"one_minus_square", "log2", "fma", "fmuladd", "polynomial", "xla_metadata_value"}

# jaxreg's own primitives enter themselves here. A stand-in has the parameters of its native twin.
stand_ins: dict[str, str] = {}
formulas: dict[str, Callable[..., Sequence[jax.Array]]] = {}
# resizer(params, rows before, rows now) -> params, for a formula that treats those rows apart
resizers: dict[str, Callable[[Params, int, int], Params]] = {}

_HIGH_LEVEL_NAMES = {"RematTraced": CHECKPOINT, "CheckpointName": NAME}


def name_of(eqn: core.JaxprEqn) -> str:
    """The name under which this file lists what the equation computes."""
    name = eqn.primitive.name
    if name == HIGH_LEVEL:  # As under jax_remat3.
        return _HIGH_LEVEL_NAMES.get(type(eqn.params["_prim"]).__name__, name)
    return stand_ins.get(name, name)


def flops(name: str, params: Params, ins: Sequence[Shape], out: Shape) -> int:
    """Those of a matmul, a convolution or a pooling. Anything else counts for nothing."""
    if name in (MATMUL, RAGGED_MATMUL):
        ragged = params.get("ragged_dot_dimension_numbers")
        (summed, _), _ = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
        if not summed and math.prod(out) in map(math.prod, ins):
            return 0  # An einsum that only scales one operand, entry by entry.
        return 2 * math.prod(ins[0][axis] for axis in summed) * math.prod(out)
    if name == CONVOLUTION:
        features = ins[1][params["dimension_numbers"].rhs_spec[0]]
        return 2 * math.prod(ins[1]) // max(features, 1) * math.prod(out)
    return math.prod(params["window_dimensions"]) * math.prod(out) if name in POOLINGS else 0


def has_effects(eqn: core.JaxprEqn) -> bool:
    # JAX marks collectives with an effect, but they may move like any other operation.
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def is_differentiated(scopes: str) -> bool:
    """Whether an equation with that name stack was traced under `grad`, `jvp` or the like."""
    return bool(re.search(r"\b(jvp|transpose)\(", scopes))


def vmaps_around(scopes: str) -> int:
    return len(re.findall(r"\bvmap\(", scopes))


def is_from_jet(eqn: core.JaxprEqn) -> bool:
    """Whether `jax.experimental.jet` made the equation. It leaves no mark in the name stack.

    Only the frames within the last call into JAX count. Those beyond may belong to a `jet` around
    the whole trace, or to the call for which a `jit` was first traced.
    """
    traceback: Any = eqn.source_info.traceback
    package = jax.__path__[0] + os.sep
    files = (frame.file_name for frame in (traceback.frames if traceback else ()))
    within = itertools.takewhile(lambda file: file.startswith(package), files)
    return os.path.join(package, "experimental", "jet.py") in within


def bind(eqn: core.JaxprEqn, *args: jax.Array) -> Sequence[jax.Array]:
    """The call that `eqn` records, on other arguments."""
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return out if eqn.primitive.multiple_results else [out]


# The primitives that hold a program.


@contextlib.contextmanager
def readable_programs() -> Iterator[None]:
    """Traces scans and custom derivatives to their usual primitives, whatever the flags say.

    The experimental forms mean the same, but hide a scan's carry in `Ref`s, and a rule in a class.
    """
    with contextlib.ExitStack() as stack:
        for flag in ("scan3", "custom_jvp3", "custom_vjp3"):
            if hasattr(config, flag):
                stack.enter_context(getattr(config, flag)(False))
        yield


def opened(jaxpr: Jaxpr) -> tuple[core.Jaxpr, Sequence[jax.Array]]:
    """The equations, and the values of the first of `[*constvars, *invars]`."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, ())


def programs(eqn: core.JaxprEqn) -> list[Jaxpr]:
    """Those that the equation runs on whole arrays. A `while` has its condition first."""
    name = name_of(eqn)
    if name in _RULES or name in UNCOUNTED:
        return []
    if name == WHILE:
        return [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
    return list(_jaxprs(_params(eqn).values()))


def _params(eqn: core.JaxprEqn) -> Params:
    return eqn.params["_prim"].params if eqn.primitive.name == HIGH_LEVEL else eqn.params


def _jaxprs(values: Iterable[object]) -> Iterator[Jaxpr]:
    for value in values:
        if isinstance(value, Jaxpr):
            yield value
        elif isinstance(value, tuple):  # A linear solve has its programs in a named one.
            yield from _jaxprs(value)


def runs_of_body(eqn: core.JaxprEqn) -> int | None:
    """How often the equation runs its program, or None if it does not say."""
    name = name_of(eqn)
    if name == SHARD_MAP:
        axes = eqn.params.get("manual_axes") or eqn.params["newly_manual_axes"]
        return math.prod(eqn.params["mesh"].shape[axis] for axis in axes)
    if name in (WHILE, "custom_linear_solve", "jaxreg_gated_scan"):
        return None
    return eqn.params["length"] if name == SCAN else 1


def jit_shardings(eqn: core.JaxprEqn) -> tuple[Sequence[object], Sequence[object]]:
    return eqn.params["in_shardings"], eqn.params["out_shardings"]


def checkpoint_options(eqn: core.JaxprEqn) -> Params:
    """The keywords of the `jax.checkpoint` that made the equation."""
    params = _params(eqn)
    prevent = params.get("prevent_cse", True)
    prevent = any(prevent) if isinstance(prevent, tuple) else prevent
    return {"policy": params["policy"], "prevent_cse": prevent}


class Scan(NamedTuple):
    """The operands are `shared` ones, `carried` ones and stacks. The results lack the first."""

    shared: int
    carried: int
    length: int
    reverse: bool
    unroll: int

    @classmethod
    def of(cls, eqn: core.JaxprEqn) -> "Scan":
        params = eqn.params
        if "ft_in" in params:  # From JAX 0.11.
            shared, carried, _ = map(len, params["ft_in"].unpack())
        else:
            shared, carried = params["num_consts"], params["num_carry"]
        return cls(shared, carried, params["length"], params["reverse"], params["unroll"])

    def operands(self, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        first, second = self.shared, self.shared + self.carried
        return list(items[:first]), list(items[first:second]), list(items[second:])

    def results(self, items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return list(items[: self.carried]), list(items[self.carried :])


def closed_over(eqn: core.JaxprEqn) -> int:
    """How many first operands of a custom derivative it closes over, and cannot differentiate."""
    return eqn.params["num_consts"]


def permutation(params: Params) -> Sequence[int]:
    return params["permutation"]


def undo_move(name: str, params: Params, result: jax.Array, shapes: Sequence[Shape]) -> list[Any]:
    """The operands, of those shapes, of an equation that only rearranged them into `result`."""
    if name == TRANSPOSE:
        return [result.transpose(sorted(range(result.ndim), key=params["permutation"].__getitem__))]
    if name == CONCATENATE:
        axis = params["dimension"]
        return list(jax.lax.split(result, [shape[axis] for shape in shapes], axis))
    if name == STACK:
        return list(jax.numpy.unstack(result, axis=params["axis"]))
    return [result.reshape(shapes[0])]


def keeps_order(name: str, params: Params) -> bool:
    """Whether one of `KEEPS_NUMBERS` leaves its entries in the order in which they were."""
    if name == BROADCAST:
        return list(params["broadcast_dimensions"]) == sorted(params["broadcast_dimensions"])
    return name != TRANSPOSE and not (name == RESHAPE and params["dimensions"])


# The axes along which a primitive works entry by entry.


class Link(NamedTuple):
    """Axes of equal length, along which entry `i` of the results reads only entry `i` of each.

    An operand with None lacks the axis, and serves all entries alike.
    """

    ins: tuple[int | None, ...]
    outs: tuple[int, ...]


_Rule = Callable[[Params, Sequence[Shape], Sequence[Shape]], Iterable[Link]]


def links(name: str, params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> list[Link]:
    """A primitive with no rule has none, and so is never taken to treat entries apart."""
    return list(_RULES[name](params, ins, outs)) if name in _RULES else []


def draws_jointly(name: str, types: Iterable[Any]) -> bool:
    """Whether it reads `rbg` keys, of which an array draws all its bits from the first."""
    return name in FROM_KEYS and any("rbg" in str(own.dtype) for own in types)


def resized(name: str, params: Params, link: Link | None, out: Shape) -> Params:
    """The parameters for a result of shape `out`, which is shorter along the link."""
    if name in (BROADCAST, IOTA, RESHAPE):
        return params | {"new_sizes" if name == RESHAPE else "shape": out}
    field = "limit_indices" if name == SLICE else "slice_sizes" if name in LOOKUPS else None
    if link is None or field is None or link.ins[0] is None:
        return params
    sizes = list(params[field])
    if sizes[link.ins[0]] > 1:  # A gather takes one entry at a time along an axis that it maps.
        sizes[link.ins[0]] = out[link.outs[0]]
    return params | {field: tuple(sizes)}


class Picks(NamedTuple):
    """Each entry of the results along `axis` is a copy of one entry of an operand.

    `sources[result][entry]` is that operand and its entry. An array that lacks the axis, as the
    operands of a stack do, counts as one entry.
    """

    axis: int
    rank: int
    sources: Sequence[Sequence[tuple[int, int]]]


def picks(name: str, params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Picks | None:
    """None unless the equation only cuts or joins arrays along one axis, at fixed places."""
    if name == ASSEMBLE:
        return Picks(0, len(outs[0]), [params["sources"]])
    if name == STACK:
        return Picks(params["axis"], len(outs[0]), [[(k, 0) for k in range(len(ins))]])
    if name == "unstack":
        return Picks(params["axis"], len(ins[0]), [[(0, i)] for i in range(len(outs))])
    if name == CONCATENATE:
        axis = params["dimension"]
        joined = [(k, i) for k, shape in enumerate(ins) for i in range(shape[axis])]
        return Picks(axis, len(outs[0]), [joined])
    if name == "split":
        entries = ((0, i) for i in range(ins[0][params["axis"]]))
        parts = [[next(entries) for _ in range(size)] for size in params["sizes"]]
        return Picks(params["axis"], len(ins[0]), parts)
    if name == SLICE:
        cut = [axis for axis, size in enumerate(ins[0]) if size != outs[0][axis]]
        if len(cut) == 1:
            (axis,) = cut
            start, limit = params["start_indices"][axis], params["limit_indices"][axis]
            stride = params["strides"][axis] if params["strides"] else 1
            return Picks(axis, len(outs[0]), [[(0, i) for i in range(start, limit, stride)]])
    return None


def summed_axes(name: str, params: Params) -> list[tuple[int, ...]]:
    """For each axis that the result is a sum over, that axis of each operand."""
    if name == MATMUL:
        return list(zip(*params["dimension_numbers"][0], strict=True))
    return [(axis,) for axis in params["axes"]] if name == REDUCE_SUM else []


def device_axes(name: str, params: Params) -> set[str]:
    """The named axes across which it reaches to other devices."""
    axes = params.get("axes", params.get("axis_name")) if name in COLLECTIVES | _EXCHANGES else ()
    return {axis for axis in (axes if isinstance(axes, tuple) else [axes]) if isinstance(axis, str)}


def declared_results(name: str, params: Params) -> Sequence[jax.core.ShapedArray]:
    """The types that a kernel or a custom derivative gives, which its operands do not tell."""
    if name in CUSTOM:
        return params["call_jaxpr"].out_avals
    return params.get("result_avals") or params.get("out_avals") or ()


def fills_with_number(params: Params) -> bool:
    """Whether a gather gives neither 0 nor NaN for an index that is out of bounds."""
    fill = params["fill_value"]
    return fill is not None and abs(fill) > 0


def fills_with_zero(params: Params) -> bool:
    """Whether a lookup gives 0 for an index that is out of bounds."""
    return params.get("fill_value") == 0


def axes_looked_up(params: Params) -> Sequence[int]:
    """The axis of a gather's operand that each column of its indices picks along."""
    return params["dimension_numbers"].start_index_map


def axes_written(params: Params) -> Sequence[int]:
    """The same for a scatter."""
    return params["dimension_numbers"].scatter_dims_to_operand_dims


def update_operands(name: str, ins: Sequence[int]) -> tuple[int, Sequence[int], int]:
    """Those of one of the `UPDATES`: the array, the indices, and the new entries."""
    return (ins[0], ins[1:2], ins[2]) if name in SCATTERS else (ins[0], ins[2:], ins[1])


def window_of(params: Params, updates: Shape) -> Shape:
    """The shape of what a scatter writes at each index."""
    return tuple(updates[axis] for axis in params["dimension_numbers"].update_window_dims)


def update_axis(params: Params, axis: int) -> int:
    """The axis of a scatter's updates that goes with that axis of its indices."""
    windows = params["dimension_numbers"].update_window_dims
    return [own for own in range(len(windows) + axis + 1) if own not in windows][axis]


def joined_axis(name: str, params: Params) -> int:
    """That of the result of a stack or a concatenation."""
    return params["axis" if name == STACK else "dimension"]


def _in_place(acted: Callable[[Params, int], Iterable[int]]) -> _Rule:
    """Every axis stays where it is, and is linked unless it is among `acted(params, rank)`."""

    def rule(params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
        rank = len(outs[0])
        for axis in set(range(rank)) - {axis % rank for axis in acted(params, rank) if rank}:
            size = outs[0][axis]
            has = (len(shape) == rank and shape[axis] == size for shape in ins)
            yield Link(tuple(axis if own else None for own in has), (axis,) * len(outs))

    return rule


def _along(param: str) -> _Rule:
    return _in_place(lambda params, _: jax.tree.leaves(params[param]))


def _leading(but: int) -> _Rule:
    """The axes in front are a batch, all `but` so many of the shortest array's."""

    def rule(params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
        for axis in range(min(map(len, (*ins, outs[0]) if not but else ins)) - but):
            yield Link((axis,) * len(ins), (axis,) * len(outs))

    return rule


def _removing(param: str) -> _Rule:
    def rule(params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
        left = [a for a in range(len(ins[0])) if a not in jax.tree.leaves(params[param])]
        for new, axis in enumerate(left):
            yield Link(tuple(axis if shape else None for shape in ins), (new,) * len(outs))

    return rule


def _whole_axes(params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    """A slice or a repetition leaves alone the axes whose length it keeps."""
    for axis, (before, after) in enumerate(zip(ins[0], outs[0], strict=True)):
        if before == after:
            yield Link((axis, *[None] * (len(ins) - 1)), (axis,))


def _update_slice(params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    for axis, (whole, part) in enumerate(zip(ins[0], ins[1], strict=True)):
        if whole == part:
            yield Link((axis, axis, *[None] * (len(ins) - 2)), (axis,))


def _broadcast(params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    sources = {new: old for old, new in enumerate(params["broadcast_dimensions"])}
    for axis, size in enumerate(outs[0]):
        is_kept = axis in sources and ins[0][sources[axis]] == size
        yield Link((sources[axis] if is_kept else None,), (axis,))


def _transpose(params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    return (Link((old,), (new,)) for new, old in enumerate(params["permutation"]))


def _stack(params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    for axis in range(len(ins[0])):
        yield Link((axis,) * len(ins), (axis + (axis >= params["axis"]),))


def _matmul(params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    summed, mapped = params["dimension_numbers"]
    left, right = (
        [axis for axis in range(len(ins[side])) if axis not in (*summed[side], *mapped[side])]
        for side in (0, 1)
    )
    pairs = [*zip(*mapped, strict=True), *((a, None) for a in left), *((None, a) for a in right)]
    return (Link(pair, (axis,)) for axis, pair in enumerate(pairs))


def _convolution(params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    numbers = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield Link((numbers.lhs_spec[0], None), (numbers.out_spec[0],))


def _pooled_axes(params: Params, rank: int) -> Iterator[int]:
    names = "window_dimensions", "window_strides", "base_dilation"
    for axis in range(rank):
        if any(params[name][axis] != 1 for name in names) or any(params["padding"][axis]):
            yield axis


def _padded_axes(params: Params, rank: int) -> Iterator[int]:
    return (axis for axis, widths in enumerate(params["padding_config"]) if any(widths))


def _gather(params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    numbers, (operand, _) = params["dimension_numbers"], ins
    batching = numbers.start_indices_batching_dims, numbers.operand_batching_dims
    mapped = dict(zip(*batching, strict=True))
    lookups = [axis for axis in range(len(outs[0])) if axis not in numbers.offset_dims]
    for axis, new in enumerate(lookups):
        yield Link((mapped.get(axis), axis), (new,))
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(operand)) if axis not in gone]
    for axis, new in zip(windows, numbers.offset_dims, strict=True):
        if outs[0][new] == operand[axis] and axis not in numbers.start_index_map:
            yield Link((axis, None), (new,))


def _scatter(params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    numbers, (operand, _, updates) = params["dimension_numbers"], ins
    places = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    for axis, of_indices in zip(*batching, strict=True):
        yield Link((axis, of_indices, places[of_indices]), (axis,))
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(operand)) if axis not in gone]
    for axis, own in zip(windows, numbers.update_window_dims, strict=True):
        if updates[own] == operand[axis] and axis not in numbers.scatter_dims_to_operand_dims:
            yield Link((axis, None, own), (axis,))


def _all_gather(params: Params, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterable[Link]:
    return _whole_axes(params, ins, outs) if params["tiled"] else ()


def _each(rule: _Rule, *names: str) -> dict[str, _Rule]:
    return dict.fromkeys(names, rule)


_RULES: dict[str, _Rule] = {
    **_each(_in_place(lambda *_: ()), *ELEMENTWISE, *NEWER, *COLLECTIVES),
    **_each(_all_gather, "all_gather", "all_gather_invariant"),
    **_each(_removing("axes"), *FINDS_PLACE, *_REDUCTIONS),
    **_each(_removing("dimensions"), SQUEEZE, REDUCE),
    **_each(_along("axis"), *CUMULATIVE),
    **_each(_along("axis"), "split", "top_k"),
    **_each(_along("dimension"), CONCATENATE, SORT, IOTA),
    **_each(_whole_axes, SLICE, "dynamic_slice", TILE),
    **_each(_in_place(_pooled_axes), *POOLINGS),
    **_each(_scatter, *SCATTERS),
    **_each(_leading(0), BITCAST, "random_bits", "random_split", "random_seed"),
    **_each(_leading(0), "random_wrap", "random_unwrap"),
    **_each(_leading(2), "cholesky", "triangular_solve", "lu", "qr", "eigh", "svd"),
    REVERSE: _along("dimensions"),
    "unstack": _removing("axis"),
    PAD: _in_place(_padded_axes),
    "fft": _in_place(lambda params, _: range(-len(params["fft_lengths"]), 0)),
    "dynamic_update_slice": _update_slice,
    BROADCAST: _broadcast,
    TRANSPOSE: _transpose,
    STACK: _stack,
    MATMUL: _matmul,
    CONVOLUTION: _convolution,
    GATHER: _gather,
}
