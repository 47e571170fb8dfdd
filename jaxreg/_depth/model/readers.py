"""Tells from what reads a sum that it is no residual, though it has that form.

A bias on attention scores has it if the bias also went into the tokens, as a graph's edges may. But
a stream is read by weights, while scores only go through a softmax and then weigh other values.
A padding mask has it if it also went into the tokens. It is told by its huge constant factor.
A straight-through estimator or a blend has it too, but a later sum takes one of its terms back.
"""

from collections.abc import Callable, Iterable

from jaxreg._depth.model.gradients import is_entrywise
from jaxreg._depth.model.graph import Node, Value, walk
from jaxreg._depth.model.paths import between, root, source_of, unscaled
from jaxreg._depth.model.tracing import Trace
from jaxreg._jax import jaxpr as ops

Step = Callable[[Value], Iterable[Value]]
_SCORES = "it is a bias on attention scores or weights"
_BLEND = "it is part of a blend n + z * (h - n), as of a GRU or of an estimator"
_HUGE = 1e3  # Masks use -1e4 or less, and the scale of a shortcut is near 1.
_CANCELLED = "one of its terms is subtracted again, as in a straight-through estimator"


def other_use(
    trace: Trace, total: Value, origin: Value, shortcut: Value, branch: Value
) -> str | None:
    """Why the sum is no residual, or None."""
    added = root(trace, branch)
    if any(_is_cancelled(trace, total, term) for term in (origin, added)) or _is_zero(trace, added):
        return _CANCELLED
    if _is_blend(trace, total, origin, added) or _undoes_work(trace, origin, added):
        return _BLEND
    is_bias = _is_mask(trace, origin, shortcut, branch) or _is_attention(trace, total, branch)
    return _SCORES if is_bias else None


def _is_mask(trace: Trace, origin: Value, shortcut: Value, branch: Value) -> bool:
    """As `mask` is in `scores + (1 - mask) * -1e9`."""
    program = trace.program
    products = {node for node in between(trace, origin, shortcut) if node.name == ops.MUL}
    own = products.difference(between(trace, origin, branch)) if products else ()
    factors = (source_of(program, v, ops.KEEPS_NUMBERS) for node in own for v in node.ins)
    numbers = (program.known[v] for v in factors if v in program.known and not program.is_array(v))
    return any(abs(number) >= _HUGE for number in numbers)


def _is_blend(trace: Trace, total: Value, origin: Value, branch: Value) -> bool:
    """Whether it is `h - n`, which is weighed and then added to `n` or subtracted from `h`."""
    program, sums = trace.program, (ops.ADD, ops.SUB)

    def weighed(value: Value) -> Iterable[Value]:
        users = (node for node in program.users[value] if node.name not in sums)
        return (out for node in users if _scales(trace, node) for out in node.outs)

    def terms_of(value: Value) -> Iterable[Value]:
        node = program.made_by(value, ops.ADD)
        return node.ins if node and value != branch else filter(None, [unscaled(trace, value)])

    def goes_back(value: Value, node: Node) -> bool:
        if node.name == ops.SUB:
            return node.ins[1] == value and root(trace, node.ins[0]) == origin
        return node.name == ops.ADD and branch in walk(set(node.ins) - {value}, terms_of)

    terms = program.maker[total].ins
    is_negated = any(program.made_by(term, ops.NEGATE) for term in terms)
    values = walk([total], weighed) if is_negated or program.made_by(total, ops.SUB) else ()
    return any(goes_back(value, node) for value in values for node in program.users[value])


def _scales(trace: Trace, node: Node) -> bool:
    """Whether it works entry by entry, as an `einsum` that sums nothing does too."""
    return is_entrywise(node) or (node.name == ops.MATMUL and not trace.program.does_work(node))


def _undoes_work(trace: Trace, origin: Value, branch: Value) -> bool:
    """Whether it is the outer sum of that blend, which has work on `n` if `z` reads it."""
    program = trace.program
    product = program.made_by(branch, ops.MUL)
    factors = (program.made_by(root(trace, v), ops.SUB) for v in (product.ins if product else ()))
    pairs = ({root(trace, v) for v in node.ins} for node in factors if node)
    others = (other for pair in pairs if origin in pair for other in pair - {origin})
    return any(any(map(program.does_work, between(trace, other, origin))) for other in others)


def _is_zero(trace: Trace, value: Value) -> bool:
    """Whether it is `s - stop_gradient(s)`, which only carries a gradient."""
    node = trace.program.made_by(value, ops.SUB)
    stop = node and trace.program.made_by(node.ins[1], ops.STOP_GRADIENT)
    return node is not None and stop is not None and stop.ins[0] == node.ins[0]


def _is_cancelled(trace: Trace, total: Value, term: Value) -> bool:
    """As `z` is in `q + z - stop_gradient(z)`, in any order of the terms."""
    program = trace.program

    def added_to(value: Value) -> Iterable[Value]:
        for user in program.users[value]:
            if user.name == ops.ADD or (user.name == ops.SUB and user.ins[0] == value):
                yield user.outs[0]

    def holders(value: Value) -> Iterable[Value]:
        return (sink for sink in program.sinks[value] if unscaled(trace, sink) == value)

    readers = (user for value in walk([term], holders) for user in program.users[value])
    stops = walk((user.outs[0] for user in readers if user.name == ops.STOP_GRADIENT), holders)
    users = ((stop, user) for stop in stops for user in program.users[stop])
    negations = (ops.SUB, ops.NEGATE)
    less = [user.outs[0] for stop, user in users if user.name in negations and user.ins[-1] == stop]
    given = ((stop, program.made_by(stop, ops.STOP_GRADIENT)) for stop in stops)
    less += (stop for stop, node in given if node and program.made_by(node.ins[0], ops.NEGATE))
    return bool(less) and not walk(less, added_to).isdisjoint(walk([total], added_to))


def _is_attention(trace: Trace, total: Value, branch: Value) -> bool:
    """Whether it only weighs values from `x`, after a softmax of it or of its branch."""
    program = trace.program

    def is_weighed(value: Value) -> bool:
        """Whether it is other values times the weights, for a sum with no matmul."""
        node = program.made_by(value, ops.MUL)
        if node is None or not trace.from_x.issuperset(node.ins):
            return False
        held = walk(
            [value], lambda own: (v for v in program.sinks[own] if program.holder(v) == own)
        )
        users = {u.name for own in held for u in program.users[own] if held.isdisjoint(u.outs)}
        is_summed = users in ({ops.REDUCE_SUM}, {ops.SCATTER_ADD})
        return is_summed and program.size(value) > program.size(total)

    def later(value: Value) -> Iterable[Value]:
        if is_weighed(value):
            return ()
        around = {out for user in program.users[value] if user.bodies for out in user.outs}
        # The softmax may divide by its total only after it has weighed the values.
        late = (u for u in program.users[value] if u.name == ops.DIV and u.ins[0] != value)
        around.update(u.outs[0] for u in late if root(trace, u.ins[0]) in trace.worked)
        return trace.main.intersection(program.sinks[value]) - around

    def earlier(value: Value) -> Iterable[Value]:
        call = program.made_by(value, *ops.CALLS)  # Only its body shows a softmax in it.
        return trace.from_x.intersection(program.sources[value]).difference(
            call.ins if call else ()
        )

    def up_to_work(start: Value, step: Step, *bars: str) -> set[Value]:
        """What it comes to, as far as the first results of work or of the `bars`."""

        def onwards(value: Value) -> Iterable[Value]:
            return () if value in trace.worked or program.made_by(value, *bars) else step(value)

        return walk([start], onwards)

    made = up_to_work(total, later)
    wholes = {value: source_of(program, value) for value in made - trace.worked}  # Of slices.
    weights = {v for v in wholes if max(map(program.size, (v, wholes[v]))) >= program.size(total)}

    def weighs(node: Node) -> bool:
        is_product = node.name == ops.MATMUL and trace.from_x.issuperset(node.ins)
        return is_product and not weights.isdisjoint(node.ins)

    readers = [program.maker[value] for value in made & trace.worked]
    if not ((readers or any(map(is_weighed, made))) and all(map(weighs, readers))):
        return False
    ways = (total, later), (branch, earlier)
    before_softmax = (up_to_work(*way, *ops.EXPONENTIALS) for way in ways)
    return any(not any(v in trace.worked or is_weighed(v) for v in own) for own in before_softmax)
