"""Says which values are weights, and which of those are the same.

A *weight* is an operand of real work that does not depend on `x`, where another operand does. Mere
noise is none. Beside matrices that map the features, nor is a vector, or an operand that mixes
tokens or has an entry for each example, such as a graph's adjacency. Two weights are the same if
they are computed alike from the same arrays, but for a factor or for noise.
"""

from collections.abc import Hashable, Iterable

import jax
import numpy as np

from jaxreg._depth.model.graph import Node, Program, Value
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

_SMALL = 2**16  # Entries. Larger arrays are not read.


def weights_of(trace: Trace, nodes: Iterable[Node]) -> set[Value]:
    program, weights, on_features = trace.program, set[Value](), set[Value]()
    for node in nodes:
        if program.does_work(node) and trace.reads_x(node):
            operands = _worked_on(trace, node) - trace.from_x
            own = {v for v in operands if _is_array(program, v) and not is_noise(trace, v)}
            weights |= own
            if _maps_features(trace, node):
                on_features |= {value for value in own if len(program.shape(value)) > 1}
    return on_features or weights


def _maps_features(trace: Trace, node: Node) -> bool:
    """All work does, but for a matmul with batch axes, or one that leaves the last axis alone."""
    if node.name != ops.MATMUL:
        return True
    side = int(node.ins[0] not in trace.from_x)
    last = len(trace.program.shape(node.ins[side])) - 1
    is_mapped = any(None not in link.ins for link in trace.program.links(node))
    return not is_mapped and any(
        axes[side] == last for axes in ops.summed_axes(node.name, node.params)
    )


def _is_array(program: Program, value: Value) -> bool:
    """Integers count only as matrices, since a vector of them holds sizes or places."""
    return len(program.shape(value)) > (0 if program.is_inexact(value) else 1)


def is_noise(trace: Trace, value: Value) -> bool:
    """Whether it is made from random bits, and from no array but their keys."""
    if value not in trace.from_draws:
        return False
    program = trace.program
    given = (own for own in program.upstream([value]) if not program.sources[own])
    least = max(program.size(value), 2)  # A flat vector may hold all of a model's matrices.
    arrays = (own for own in given if len(program.shape(own)) > 1 or program.size(own) >= least)
    return not any(map(program.is_inexact, arrays))


def _worked_on(trace: Trace, node: Node) -> set[Value]:
    """Its operands. Of a scan or a call, only those from which the weights inside are made."""
    operands = set(node.ins)
    if not node.bodies:
        return operands
    inside = weights_of(trace, (inner for body in node.bodies for inner in body.nodes))
    return operands & trace.program.upstream(inside, stop=operands)


def arrays_of(trace: Trace, nodes: Iterable[Node]) -> set[Value]:
    """What may be parameters but no weights, such as integers or a matrix that `x` scales."""
    operands = {value for node in nodes if trace.reads_x(node) for value in node.ins}
    return set(filter(trace.program.shape, operands - trace.from_x - trace.from_draws))


def names_of(trace: Trace, values: set[Value]) -> dict[Value, int]:
    """A number for each value. Those that are computed alike from the same arrays share one."""
    program = trace.program
    numbers: dict[Hashable, int] = {}
    names: dict[Value, int] = {}
    for value in sorted(program.upstream(values)):
        node, sources = program.maker.get(value), program.sources[value]
        description: Hashable = value
        if (unscaled := _without_factor(program, value)) in names:
            names[value] = names[unscaled]
            continue
        if is_noise(trace, value):  # Weights with other noise are the same weights.
            description = "noise", program.shape(value)
        elif value in program.known:
            description = _content(program.known[value])
        elif node and not node.bodies and (node.name == ops.READ_REF or not node.has_effects):
            operands = tuple(map(names.get, node.ins))
            description = node.name, repr(node.params), operands, node.outs.index(value)
        elif node and node.name in ops.CALLS and not node.has_effects:  # Such as a softplus.
            description = node.name, tuple(map(names.get, sources)), node.outs.index(value)
        elif node and node.bodies and not node.has_effects:  # A loop, such as in `expm`.
            code = tuple(map(str, ops.programs(node.eqn)))
            description = code, tuple(map(names.get, node.ins)), node.outs.index(value)
        elif node is None and len(sources) == 1 and sources[0] in names:  # An input of a body.
            description = "handed", names[sources[0]]
        names[value] = numbers.setdefault(description, len(numbers))
    return names


def _without_factor(program: Program, value: Value) -> Value:
    """The array of which it is a multiple, as `dt * matrix` is."""
    node = program.made_by(value, ops.MUL, ops.DIV)
    is_array = [program.size(own) > 1 for own in node.ins] if node else []
    if node and (is_array == [True, False] or (is_array == [False, True] and node.name == ops.MUL)):
        return node.ins[is_array.index(True)]
    return value


def _content(array: jax.Array) -> Hashable:
    """A small constant that each step builds anew, such as a stencil, is the same each time."""
    if isinstance(array, jax.Array | jax.Ref) or np.size(array) > _SMALL:
        return identity(array)
    return np.shape(array), np.asarray(array).tobytes()


def identity(array: jax.Array) -> Hashable:
    """Equal for two uses of one array, or of one number."""
    if isinstance(array, jax.Array | jax.Ref):
        return "array", id(array)
    # JAX wraps a NumPy array anew at each use, but does not copy it.
    held = np.asarray(array)
    return (held.ctypes.data, held.shape, held.strides) if held.ndim else ("number", held.item())
