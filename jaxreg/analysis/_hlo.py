"""Counts the work and the communication of a compiled program, from its text.

XLA's own cost analysis counts the same for either outcome of a gate, and no public API walks
optimised HLO. tests/analysis/test_hlo.py pins the parts of the text that this reads.
"""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxreg._jax.marks import read_marks

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_CALLEES = re.compile(
    r"(?:calls|to_apply|body|condition|(?:true|false)_computation|branch_computations)"
    r"=(\{[^}]*\}|%?[\w.\-]+)"
)
_NAME = re.compile(r"%([\w.\-]+)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-(?:permute|broadcast))"
    r"(?:-start)?"
)
_UNCOUNTED_OPCODES = {"cholesky", "fft", "ragged-dot", "scaled-dot", "triangular-solve"}
# Custom calls that hold no matmul: norms, dropout, random bits, sorting and bookkeeping.
_LIGHT_TARGETS = re.compile(
    r"jaxreg_|__cudnn\$(convReorder|norm)|__cub\$|xla\.gpu\.ext\.cub_|\w*threefry|(__gpu\$)?TopK"
    r"|Allocate|Assume|ConcatBitcast|X64(Combine|Split)"
)


class Operation(NamedTuple):
    """A matmul, a convolution or a collective, over all the trips of the loops around it.

    Attributes:
      flops: Twice its multiply-adds.
      collective: The kind of collective, such as `"all-gather"`.
      bytes: The size of a collective's operands or of its results, whichever is larger.
      dropped: The layers that a gate's conditional or loop is expected to leave out.
      uncounted: The name of work whose size is unknown.
      scope: JAX's name stack.
      chance: The probability that it runs.
      is_conditional: Whether a conditional encloses it.
      is_costliest: Whether each conditional around it has it in the arm with the most work.
      has_unknown_chance: Whether such an arm was given a chance of 1, for want of a better one.
      has_unknown_trips: Whether a loop around it was counted once, likewise.
    """

    flops: float = 0
    collective: str = ""
    bytes: float = 0
    dropped: float = 0
    uncounted: str = ""
    scope: str = ""
    chance: float = 1
    is_conditional: bool = False
    is_costliest: bool = True
    has_unknown_chance: bool = False
    has_unknown_trips: bool = False


@dataclasses.dataclass(frozen=True)
class Instruction:
    type: str
    opcode: str
    rest: str

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the result, or of its first element if it is a tuple."""
        return _integers(self.type.partition("[")[2].partition("]")[0])

    @property
    def bytes(self) -> float:
        arrays = _ARRAY.findall(self.type)
        return sum(int(bits or 8) / 8 * math.prod(_integers(sizes)) for bits, sizes in arrays)

    @property
    def scope(self) -> str:
        return self.find(r'op_name="([^"]*)"')

    @property
    def callees(self) -> list[str]:
        """A conditional's arms come in the order of their index, so the false one is first."""
        names = [name for found in _CALLEES.findall(self.rest) for name in _NAME.findall(found)]
        return names[::-1] if "true_computation=" in self.rest else names

    def find(self, pattern: str) -> str:
        match = re.search(pattern, self.rest)
        return match[1] if match else ""

    def operands(self, others: "Computation", count: int | None = None) -> list["Instruction"]:
        """The first `count` of them."""
        names = _NAME.findall(re.split(r"\), \w+=", self.rest, maxsplit=1)[0])
        return [others[name] for name in names[:count]]


Computation = dict[str, Instruction]


def heavy_operations(text: str) -> list[Operation]:
    """Those of the whole program, in every arm of its conditionals."""
    computations, entry = _parse(text)

    def walk(name: str) -> Iterator[Operation]:
        for instruction in computations[name].values():
            yield from _own(instruction, computations[name])
            inner = [list(walk(callee)) for callee in instruction.callees]
            if instruction.opcode == "conditional":
                yield from _conditional(instruction, inner)
            elif instruction.opcode == "while":
                yield from _loop(instruction, [op for ops in inner for op in ops])
            else:
                yield from (op for ops in inner for op in ops)

    return list(walk(entry))


def _parse(text: str) -> tuple[dict[str, Computation], str]:
    """The computations by name, and the name of the entry."""
    computations: dict[str, Computation] = {}
    current: Computation = {}
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif match := _INSTRUCTION.match(line):
            current[match[1]] = Instruction(match[2], match[3], match[4])
    return computations, entry


def _integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _own(instruction: Instruction, others: Computation) -> Iterator[Operation]:
    target = instruction.find(r'custom_call_target="([^"]*)"')
    flops = _flops(instruction, target, others)
    if flops is None:
        yield Operation(uncounted=target or instruction.opcode)
    elif flops:
        yield Operation(flops, scope=instruction.scope)
    elif collective := _COLLECTIVE.fullmatch(instruction.opcode):
        operands = sum(operand.bytes for operand in instruction.operands(others))
        # The start of an asynchronous collective lists its operands among its results.
        results = instruction.bytes - operands * instruction.opcode.endswith("-start")
        yield Operation(collective=collective[1], bytes=max(operands, results))


def _conditional(instruction: Instruction, arms: list[list[Operation]]) -> Iterator[Operation]:
    costliest = max(arms, key=lambda arm: sum(op.flops for op in arm if op.is_costliest))
    chances = _facts(instruction).get("arms", ())
    is_known = len(chances) == len(arms)
    if is_known:
        yield from _dropped(instruction, chances[0], costliest)
    else:
        chances = tuple(arm is costliest for arm in arms)
    for arm, chance in zip(arms, chances, strict=True):
        for op in arm:
            yield op._replace(
                chance=op.chance * chance,
                is_conditional=True,
                is_costliest=op.is_costliest and arm is costliest,
                has_unknown_chance=op.has_unknown_chance or not is_known,
            )


def _loop(instruction: Instruction, body: list[Operation]) -> Iterator[Operation]:
    facts = _facts(instruction)
    known = _integers(instruction.find(r'"known_trip_count":\{"n":"(\d+)"')) or facts.get("trips")
    (trips,) = known or (1,)
    if "depth" in facts:
        yield from _dropped(instruction, facts["depth"][0] - trips, body)
    for op in body:
        yield op._replace(
            flops=op.flops * trips,
            bytes=op.bytes * trips,
            dropped=op.dropped * trips,
            has_unknown_trips=op.has_unknown_trips or not known,
        )


def _facts(instruction: Instruction) -> dict[str, tuple[float, ...]]:
    """Those of the mark that directly encloses a conditional or a loop."""
    innermost = read_marks("/".join(instruction.scope.split("/")[-2:]))
    return innermost[-1].facts if innermost else {}


def _dropped(gate: Instruction, layers: float, work: list[Operation]) -> Iterator[Operation]:
    """A layer counts in the forward pass alone."""
    if any(op.flops for op in work) and "transpose(" not in gate.scope:
        yield Operation(dropped=layers)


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
        return 2 * math.prod(instruction.shape) * int(instruction.find(r"\bdepth = (\d+)"))
    if opcode in _UNCOUNTED_OPCODES or (target and not _LIGHT_TARGETS.match(target)):
        return None
    return 0


def _dot(instruction: Instruction, others: Computation) -> float:
    (lhs,) = instruction.operands(others, 1)
    contracted = _integers(instruction.find(r'lhs_contracting_dim\w*"?[=:][{\[]([^}\]]*)'))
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
    return flops / math.prod(_integers(instruction.find(r"lhs_dilate=([\dx]+)")))


def _attention(instruction: Instruction, target: str, others: Computation) -> float | None:
    """As the plain formula: two matmuls forward and four backward, whatever the mask."""
    scores = instruction.find(r'"intermediate_tensor_shape":.*?"dimensions": ?\[([^\]]*)')
    if not scores:
        return None
    query, _, value = instruction.operands(others, 3)
    forward = 2 * math.prod(_integers(scores)) * (query.shape[-1] + value.shape[-1])
    return 2 * forward if "Backward" in target else forward


def _native_convolution(instruction: Instruction, target: str, others: Computation) -> float:
    first, second = (operand.shape for operand in instruction.operands(others, 2))
    output, weights = {
        "jaxreg_conv": (instruction.shape, second),
        "jaxreg_conv_input_grad": (first, second),
        "jaxreg_conv_weight_grad": (second, instruction.shape),
    }[target]
    return 2 * math.prod(output[:-1]) * math.prod(weights)
