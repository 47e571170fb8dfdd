"""Reads the text of a compiled program.

XLA's own cost analysis counts the same for either outcome of a gate, and no public API walks
optimised HLO. tests/analysis/test_hlo.py pins the parts of the text that this reads.
"""

import re
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_CALLEES = re.compile(
    r"(?:calls|to_apply|body|condition|(?:true|false)_computation|branch_computations)"
    r"=(\{[^}]*\}|%?[\w.\-]+)"
)
_NAME = re.compile(r"%([\w.\-]+)")


class Instruction(NamedTuple):
    """`shape` is that of the result, or of its first element if it is a tuple."""

    shape: tuple[int, ...]
    opcode: str
    rest: str

    def find(self, pattern: str) -> str:
        match = re.search(pattern, self.rest)
        return match[1] if match else ""

    def operands(self, computation: "Computation", count: int) -> list["Instruction"]:
        """The first `count` of them."""
        return [computation[name] for name in _NAME.findall(self.rest)[:count]]

    @property
    def callees(self) -> list[str]:
        return [name for found in _CALLEES.findall(self.rest) for name in _NAME.findall(found)]


Computation = dict[str, Instruction]


def parse(text: str) -> tuple[dict[str, Computation], str]:
    """The computations by name, and the name of the entry."""
    computations: dict[str, Computation] = {}
    current: Computation = {}
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif match := _INSTRUCTION.match(line):
            sizes = match[2].partition("[")[2].partition("]")[0]
            current[match[1]] = Instruction(integers(sizes), match[3], match[4])
    return computations, entry


def integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
