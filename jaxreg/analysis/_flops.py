"""Counts the matmul and convolution work of a compiled program, as twice its multiply-adds."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxreg.analysis._hlo import Computation, Instruction, integers, parse

_UNCOUNTED_OPCODES = {"cholesky", "fft", "ragged-dot", "scaled-dot", "triangular-solve"}
# Custom calls that hold no matmul: norms, dropout, random bits, sorting and bookkeeping.
_LIGHT_TARGETS = re.compile(
    r"jaxreg_|__cudnn\$(convReorder|norm)|__cub\$|xla\.gpu\.ext\.cub_|\w*threefry|(__gpu\$)?TopK"
    r"|Allocate|Assume|ConcatBitcast|X64(Combine|Split)"
)


class Operation(NamedTuple):
    """`flops` includes the trips of enclosing loops. `uncounted` names work of unknown size.

    `scope` is JAX's name stack.
    """

    flops: float
    uncounted: str = ""
    scope: str = ""
    is_conditional: bool = False
    is_estimate: bool = False


def heavy_operations(text: str) -> list[Operation]:
    """Those on the costliest path: of each conditional, only the arm with the most work."""
    computations, entry = parse(text)

    def walk(name: str) -> Iterator[Operation]:
        for instruction in computations[name].values():
            target = instruction.find(r'custom_call_target="([^"]*)"')
            flops = _flops(instruction, target, computations[name])
            if flops is None:
                yield Operation(0, uncounted=target or instruction.opcode)
            elif flops:
                yield Operation(flops, scope=instruction.find(r'op_name="([^"]*)"'))
            inner = [list(walk(callee)) for callee in instruction.callees]
            if instruction.opcode == "conditional":
                costliest = max(inner, key=lambda arm: sum(op.flops for op in arm))
                ops = (op for arm in inner for op in arm if arm is costliest or op.uncounted)
                yield from (op._replace(is_conditional=True) for op in ops)
                continue
            trips = instruction.find(r'"known_trip_count":\{"n":"(\d+)"')
            unknown = instruction.opcode == "while" and not trips
            for op in (op for ops in inner for op in ops):
                flops = op.flops * int(trips or 1)
                yield op._replace(flops=flops, is_estimate=op.is_estimate or unknown)

    return list(walk(entry))


def _flops(instruction: Instruction, target: str, others: Computation) -> float | None:
    """None if the work cannot be counted. On a GPU, much of it is calls into cuBLAS and cuDNN."""
    opcode = instruction.opcode
    if opcode == "dot" or target.startswith(("__cublas$gemm", "__cublas$lt$matmul")):
        return _dot(instruction, others)
    if opcode == "multiply":
        return _expanded_dot(instruction, others)
    if opcode == "convolution" or re.match(r"__cudnn\$conv\w*(Forward|Backward)", target):
        return _convolution(instruction, target, others)
    if target.startswith("__cudnn$fmha"):
        return _attention(instruction, target, others)
    if target in ("jaxreg_conv", "jaxreg_conv_input_grad", "jaxreg_conv_weight_grad"):
        return _native_convolution(instruction, target, others)
    if target == "jaxreg_dense":
        lhs, rhs = (math.prod(operand.shape) for operand in instruction.operands(others, 2))
        return 2 * math.isqrt(lhs * rhs * math.prod(instruction.shape))  # Each side is in two.
    if opcode in _UNCOUNTED_OPCODES or (target and not _LIGHT_TARGETS.match(target)):
        return None
    return 0


def _dot(instruction: Instruction, others: Computation) -> float:
    (lhs,) = instruction.operands(others, 1)
    contracted = integers(instruction.find(r'lhs_contracting_dim\w*"?[=:][{\[]([^}\]]*)'))
    return 2 * math.prod(instruction.shape) * math.prod(lhs.shape[axis] for axis in contracted)


def _expanded_dot(instruction: Instruction, others: Computation) -> float:
    """A matmul with a side of length 1 becomes a product and a sum, which keep its name."""
    if not instruction.find(r'op_name="[^"]*(dot_general)[;"]'):
        return 0
    # So does a scalar factor that XLA has moved across a matmul.
    operands = instruction.operands(others, 2)
    is_scaling = any(o.opcode == "broadcast" and "dimensions={}" in o.rest for o in operands)
    return 0 if is_scaling else 2 * math.prod(instruction.shape)


def _convolution(instruction: Instruction, target: str, others: Computation) -> float:
    lhs, rhs = (operand.shape for operand in instruction.operands(others, 2))
    out = instruction.shape
    if target.endswith("BackwardInput"):
        lhs, out = out, lhs
    elif target.endswith("BackwardFilter"):
        out, rhs = rhs, out
    lhs_labels, rhs_labels = instruction.find(r"dim_labels=(\w+)->").split("_")
    flops = 2 * math.prod(out) * math.prod(rhs) / max(rhs[rhs_labels.index("o")], 1)
    # A TPU spells a matmul's extra axis as a window over one padded element, which one tap meets.
    for axis, pad in enumerate(instruction.find(r"\bpad=([\w\-]+)").split("x")):
        if pad and lhs[lhs_labels.index(str(axis))] == 1:
            size = rhs[rhs_labels.index(str(axis))]
            flops /= size if pad == f"{size - 1}_{size - 1}" else 1
    # The zeros that dilate the input of a transposed convolution are not work either.
    return flops / math.prod(integers(instruction.find(r"lhs_dilate=([\dx]+)")))


def _attention(instruction: Instruction, target: str, others: Computation) -> float | None:
    """As the plain formula: two matmuls forward and four backward, whatever the mask."""
    scores = instruction.find(r'"intermediate_tensor_shape":.*?"dimensions": ?\[([^\]]*)')
    if not scores:
        return None
    query, _, value = instruction.operands(others, 3)
    forward = 2 * math.prod(integers(scores)) * (query.shape[-1] + value.shape[-1])
    return 2 * forward if "Backward" in target else forward


def _native_convolution(instruction: Instruction, target: str, others: Computation) -> float:
    first, second = (operand.shape for operand in instruction.operands(others, 2))
    output, weights = {
        "jaxreg_conv": (instruction.shape, second),
        "jaxreg_conv_input_grad": (first, second),
        "jaxreg_conv_weight_grad": (second, instruction.shape),
    }[target]
    return 2 * math.prod(output[:-1]) * math.prod(weights)
