"""Decides whether a node that is no residual is listed as passed over, and for what reason.

A sum is listed if one side has real work of its own, and another node if it may stand for a
residual sum, as `h * (1 + f(h))` does. A reason only goes into the table, and changes no gate.
"""

import itertools
from collections.abc import Iterable, Sequence

from jaxreg._depth.model.gradients import is_entrywise, passes_gradient
from jaxreg._depth.model.graph import HAND_ON, Graph, Node, Value, walk
from jaxreg._depth.model.paths import between, needed_alone, needed_only_for, root, source_of
from jaxreg._depth.model.stacks import stacked_terms
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

UNRELATED = (
    "neither side is computed from the other, as with a projected shortcut, a loop of experts, or "
    "a slice that is taken once for each side"
)
CONSTANT = "the shortcut does not depend on x, as with learned queries or an input that is not in x"
THROUGH_REF = "one side passes through a Ref"
FROM_OUTSIDE = "one side is computed before the step or the call that adds it"
LAST_UNADDED = (
    "after the first step, it adds a branch that the step before handed on, and that is not only "
    "added. Add the last step's branch to its stream with +, straight after the scan"
)
_STACKED = "the terms are stacked and then summed, and not added with +"
_OF_STEPS = "both sides are taken from the stacked results of one scan"
FOR_STATE = "only the state needs it, and not the result"
MEMORY = "it updates some entries of an array in the state"
_IN_KERNEL = "a kernel takes both a value and its branch, and may add them"
ACROSS = "one side comes from the other only through other layers or a shared sum, as a bias does"
SMALLER = "the shortcut is smaller than the sum, as a mean is, or an input that an ensemble shares"
NO_GRADIENT = "the branch passes no gradient, as in a straight-through estimator"
REMAINDER = "it works on the slices that a map has left over, and the map is not opened"
INTEGERS = "it adds integers, which pass no gradient"
_BACKWARDS = "the shortcut is subtracted from the branch"
_PRODUCT = "it is written as h * (1 + f(h)), and not as h + h * f(h)"
_OF_GRADIENTS = "it adds two parts of a derivative that fn takes"
OTHER_WORK = "the branch's work does not read the shortcut, as with a scale from a condition"
SHARED_WORK = f"{OTHER_WORK} that others read too"
NO_WORK = "no matmul, convolution or pooling in the branch"
UNWEIGHED = f"{NO_WORK}, which mixes entries in another way, such as by an FFT"


class Reasons:
    """Before it is asked about a node in a body, it must `note_givers` of that body."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.program = trace, trace.program
        # For each input of a body, the operands that it may be. A call's result has none.
        self._givers: dict[Value, list[tuple[Graph, Node, int]]] = {}
        self._worked: set[Value] = set()  # Those that are known to be handed work.

    def note_givers(self, graph: Graph, node: Node) -> None:
        """An input is an operand of the node, or what the last step handed on."""
        for body in node.bodies:
            for value in body.inputs:
                givers = self._givers[value] = []
                for source in self.program.sources[value]:
                    maker = self.program.maker.get(source)
                    if maker and maker.name == HAND_ON:
                        givers.append((graph if source in node.ins else body, maker, 0))
                    elif source in node.ins:
                        givers.append((graph, node, node.ins.index(source)))
                    elif not self.program.users[source]:  # A while_loop hands on with no node.
                        alone = needed_only_for(self.trace, body, source)
                        self._worked.update([value] if self._some_work(alone) else [])
            if node.name != ops.SCAN:
                self._note_results(node, body)

    def _note_results(self, call: Node, body: Graph) -> None:
        """A call may return a stream and its branch, for the next call to add."""
        for out, own in zip(call.outs, body.outputs, strict=False):
            if self._some_work(needed_only_for(self.trace, body, own)):
                self._givers[out] = []
                self._worked.add(out)

    def workless(
        self, graph: Graph, node: Node, position: int, origin: Value, path: Sequence[Node]
    ) -> str | None:
        """Why a sum is none if its branch reads the shortcut, but by a path with no real work."""
        program = self.program
        source = source_of(program, node.ins[position], ops.KEEPS_NUMBERS)
        is_centred = program.size(source) < program.size(node.outs[0])  # By a norm or a softmax.
        if node.name == ops.SUB and (is_centred or all(map(is_entrywise, path))):
            return None
        alone = needed_alone(self.trace, graph, node, position)
        if any(self.program.does_work(own) and self.trace.reads_x(own) for own in alone):
            return OTHER_WORK
        if self._is_handed_work(graph, node, position):
            return FROM_OUTSIDE
        made = {origin, *(value for own in path for value in own.outs)}
        others = self.trace.from_x.intersection(value for own in path for value in own.ins) - made
        if not self.trace.worked.isdisjoint(program.upstream(others)):
            return SHARED_WORK
        is_activation = all(is_entrywise(own) and own.name != ops.TRANSPOSE for own in path)
        return NO_WORK if is_activation else UNWEIGHED

    def has_residual_form(self, node: Node) -> bool:
        """Whether it adds two values from `x`, of which one comes from the other by real work."""
        if node.name not in (ops.ADD, ops.SUB, ops.SCATTER_ADD, ops.SCATTER_SUB):
            return False
        ends = node.ins[0], node.ins[-1]
        if not self.trace.from_x.issuperset(ends):
            return False
        paths = (between(self.trace, root(self.trace, a), b) for a, b in (ends, ends[::-1]))
        return any(self.program.does_work(own) for path in paths for own in path)

    def adds_work_to_ref(self, node: Node) -> bool:
        if node.name != ops.ADD_TO_REF:
            return False
        behind = self.program.upstream(node.ins[1:2]) & self.trace.from_x
        return not behind.isdisjoint(self.trace.worked)

    def adds_integer_work(self, graph: Graph, node: Node) -> bool:
        """As a block of a quantised model does."""
        if node.name not in (ops.ADD, ops.SUB) or not self.trace.from_x.issuperset(node.ins):
            return False
        alone = (own for side in (0, 1) for own in needed_alone(self.trace, graph, node, side))
        return self._some_work(alone)

    def hands_on_work(self, graph: Graph, node: Node) -> bool:
        """Whether nothing but this carry needs some real work on `x`."""
        alone = filter(self.trace.reads_x, needed_alone(self.trace, graph, node, 0))
        return self._some_work(alone)

    def has_own_work(self, graph: Graph, node: Node, position: int, path: Sequence[Node]) -> bool:
        """Whether that operand alone needs some real work on the path."""
        alone = needed_alone(self.trace, graph, node, position) if path else ()
        return any(self.program.does_work(own) and own in path for own in alone)

    def is_worked_on(self, shortcut: Value, branch: Value) -> bool:
        """Whether real work leads to the branch from the shortcut, or from an array behind it."""
        program, starts = self.program, self._arrays_behind(shortcut)
        if branch not in self.trace.from_x:  # It may only put a weight together.
            starts = {start for start in starts if program.shape(start) == program.shape(shortcut)}
        starts.add(source_of(program, shortcut))
        paths = (between(self.trace, start, branch) for start in sorted(starts, reverse=True))
        return any(map(self._some_work, paths))

    def is_shared_start(self, shortcut: Value, branch: Value) -> bool:
        """Whether all examples share the shortcut, as they do learned queries under `vmap`.

        A bias or a mask that is used again also leads to the branch, but only by being added.
        """
        trace, program = self.trace, self.program
        if branch not in trace.from_x or not program.shape(shortcut):
            return False

        def leads_there(start: Value) -> bool:
            path = between(trace, start, branch)
            fixed = {start, *(value for node in path for value in node.outs)} - trace.from_x
            adding = {node for node in path if node.name == ops.ADD and trace.reads_x(node)}
            read = [node for node in path if node not in adding or fixed.isdisjoint(node.ins)]
            return passes_gradient(program, start, read, branch)

        return any(
            leads_there(v) for v in self._arrays_behind(shortcut) if len(program.users[v]) > 1
        )

    def _arrays_behind(self, value: Value) -> set[Value]:
        """It and those that it is made from. Other parts of a table or a stack are other arrays."""
        program = self.program

        def earlier(later: Value) -> Iterable[Value]:
            maker = program.maker.get(later)
            operands = maker.ins if maker and maker.name not in ops.PICKS else ()
            return (own for own in operands if program.is_inexact(own) and program.size(own) > 1)

        return walk([value], earlier)

    def unrelated(self, graph: Graph, node: Node) -> str | None:
        """Why a sum is listed all the same, if one side has work of its own."""
        sides = 0, len(node.ins) - 1
        first, last = ends = [node.ins[side] for side in sides]
        if not self.trace.from_x.issuperset(ends):
            return self._stacked(graph, node)
        for side in sides:
            for own in needed_alone(self.trace, graph, node, side):
                if own.name == ops.READ_REF:
                    return THROUGH_REF
                if self.program.does_work(own):
                    return self._how_unrelated(node)
        has_work = any(self._has_work(graph, node, side) for side in sides)
        if has_work or self._is_handed_branch(graph, first, last):
            return FROM_OUTSIDE
        if self._are_of_one_scan(first, last):
            return _OF_STEPS
        is_stream = node.name != ops.ADD_GRADIENTS and self.program.shape(node.outs[0])
        if is_stream and self._differ_by_work(first, last):
            return self._how_unrelated(node)
        return self._stacked(graph, node)

    def _how_unrelated(self, node: Node) -> str:
        first, last = node.ins[0], node.ins[-1]
        is_backwards = node.name == ops.SUB and between(self.trace, root(self.trace, last), first)
        return _BACKWARDS if is_backwards else UNRELATED

    def _are_of_one_scan(self, one: Value, other: Value) -> bool:
        stacks = {source_of(self.program, root(self.trace, value)) for value in (one, other)}
        scan = self.program.made_by(min(stacks), ops.SCAN)
        return len(stacks) == 1 and scan is not None and self.program.does_work(scan)

    def _is_handed_branch(self, graph: Graph, one: Value, other: Value) -> bool:
        """Whether one comes from a stream that the body is given, and the other from its branch."""
        inputs = self._givers.keys() & self.trace.from_x.intersection(graph.inputs)
        if len(inputs) < 2:
            return False
        ones, others = (inputs & self.program.upstream([v], graph.inputs) for v in (one, other))
        pairs = itertools.product(ones - others, others - ones)
        return any(self._is_branch_of(a, b) or self._is_branch_of(b, a) for a, b in pairs)

    def _differ_by_work(self, one: Value, other: Value) -> bool:
        """Whether real work leads to only one of the two, whatever else may need that work.

        Work that leads to both counts if only one also reads what went into it, as in a highway.
        """
        leads_to, behind_work = {one: {one}, other: {other}}, set[Value]()
        while one != other and any(len(ends) == 1 for ends in leads_to.values()):
            value = max(leads_to)  # All that reads it has been seen.
            ends, maker = leads_to.pop(value), self.program.maker.get(value)
            is_work = maker is not None and self.program.does_work(maker)
            if len(ends) == 1 and (is_work or value in behind_work):
                return True
            for operand in self.trace.from_x.intersection(maker.ins if maker else ()):
                leads_to[operand] = leads_to.get(operand, set()) | (set() if is_work else ends)
                behind_work.update([operand] if is_work or value in behind_work else [])
        return False

    def _has_work(self, graph: Graph, node: Node, position: int, depth: int = 4) -> bool:
        """Whether that operand alone needs real work, or is handed some from before its body."""
        is_own = self._some_work(needed_alone(self.trace, graph, node, position))
        return is_own or self._is_handed_work(graph, node, position, depth)

    def _is_handed_work(self, graph: Graph, node: Node, position: int, depth: int = 4) -> bool:
        alone = needed_alone(self.trace, graph, node, position)
        read = {node.ins[position], *(value for own in alone for value in own.ins)}
        others = {value for i, value in enumerate(node.ins) if i != position}
        return depth > 0 and any(
            value in self._worked
            or any(self._has_work(*giver, depth - 1) for giver in self._givers[value])
            for value in (read - others) & self._givers.keys() & self.trace.from_x
            # What both sides come from is neither's own, as in a softmax's `s - max(s)`.
            if not any(between(self.trace, value, other) for other in others)
        )

    def _some_work(self, nodes: Iterable[Node]) -> bool:
        return any(map(self.program.does_work, nodes))

    def disguised(self, graph: Graph, node: Node) -> str | None:
        """Why a node that is no addition is listed, if it may stand for a residual sum."""
        program = self.program
        if node.name in ops.UNCOUNTED:
            size, operands = program.size(node.outs[0]), self.trace.from_x.intersection(node.ins)
            pairs = itertools.permutations((v for v in operands if program.size(v) == size), 2)
            return _IN_KERNEL if any(self._is_branch_of(*pair) for pair in pairs) else None
        if node.name == ops.ADD_GRADIENTS:
            return _OF_GRADIENTS if self.unrelated(graph, node) else None
        is_einsum = node.name == ops.MATMUL and not ops.summed_axes(node.name, node.params)
        if node.name in (ops.MUL, ops.SCATTER_MUL) or is_einsum:
            first, last = node.ins[0], node.ins[-1]
            return _PRODUCT if self._grows(first, last) or self._grows(last, first) else None
        return self._stacked(graph, node)

    def _stacked(self, graph: Graph, node: Node) -> str | None:
        terms = stacked_terms(self.trace, node)
        values = [taker.ins[place] for taker, place in terms]
        if len(values) < 2:
            return None
        has_work = any(self._has_work(graph, *term) for term in terms)
        differ = itertools.starmap(self._differ_by_work, itertools.pairwise(values))
        return _STACKED if has_work or any(differ) else None

    def _is_branch_of(self, branch: Value, stream: Value, depth: int = 4) -> bool:
        """Whether it comes from the stream by real work, here or before their body got them."""
        trace, program, origin = self.trace, self.program, root(self.trace, stream)
        if passes_gradient(program, origin, between(trace, origin, branch), branch):
            return True
        inputs = root(trace, branch), origin
        if depth == 0 or not self._givers.keys() >= set(inputs):
            return False
        earlier = zip(*(program.sources[value] for value in inputs), strict=False)
        return any(self._is_branch_of(one, other, depth - 1) for one, other in earlier)

    def _grows(self, stream: Value, factor: Value) -> bool:
        """Whether the factor is a number plus a branch of the stream."""
        program = self.program
        unscaled = root(self.trace, source_of(program, factor))
        added = program.made_by(unscaled, ops.ADD, ops.SUB)
        if added is None or stream not in self.trace.from_x:
            return False
        if all(program.shape(source_of(program, v, ops.KEEPS_NUMBERS)) for v in added.ins):
            return False
        origin = root(self.trace, stream)
        return passes_gradient(self.program, origin, between(self.trace, origin, factor), factor)
