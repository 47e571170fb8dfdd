"""Recognises a norm that someone else wrote, by what it computes. Nothing here changes it.

An array is *centred* if all that reads it is one of these, and the last is among them:

- a sum over all of its positions, of itself or of its square;
- the subtraction, from each element, of the mean that this element is a part of.

On the way it may be cast, get a bias for each channel, or have its channels split into groups. A
mask, a `stop_gradient`, a running mean or any other reader breaks the pattern. So does a mean that
reaches the elements in any other way than through its square, since that can restore an exact zero.
"""

import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._jax.flat import Step, Value, readers
from jaxreg._jax.tracing import is_traced

_MOVES = (lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p)


class Reading:
    """Who makes and who reads each value of a program."""

    def __init__(self, steps: Sequence[Step], outputs: Sequence[Value]) -> None:
        self._makers: Mapping[Value, Step] = {value: step for step in steps for value in step.outs}
        self._readers, self._outputs = readers(steps), set(outputs)

    def is_centred(self, y: Value, positions: Sequence[int]) -> bool:
        """`positions` are the axes that each mean must cover."""
        forms, totals, subtractions = [y], [], []
        for form in forms:  # It grows as it is read.
            if form in self._outputs:
                return False
            for step in self._readers.get(form, ()):
                if self._is_another_form(step, form, positions):
                    forms.append(step.outs[0])
                elif step.primitive is lax.sub_p and step.ins[0] is form:
                    subtractions.append(step)
                elif _sums(step, positions):
                    totals.append(step.outs[0])
                elif not self._is_summed_square(step, form, positions):
                    return False
        if not subtractions or self._is_put_back(totals, subtractions, y.aval.size):
            return False
        return all(
            self._is_mean(step.ins[0], step.ins[1], forms, positions) for step in subtractions
        )

    def _is_another_form(self, step: Step, y: Value, positions: Sequence[int]) -> bool:
        shape = y.aval.shape
        if step.primitive is lax.add_p:
            bias = step.ins[step.ins[0] is y].aval.shape
            is_uniform = not bias or all(bias[axis] == 1 for axis in positions)
            return is_uniform and step.outs[0].aval.shape == shape
        if step.primitive is lax.reshape_p and step.eqn.params["dimensions"] is None:
            kept = max(positions) + 1
            return step.outs[0].aval.shape[:kept] == shape[:kept]
        return _is_float_cast(step)

    def _is_summed_square(self, step: Step, y: Value, positions: Sequence[int]) -> bool:
        if not _is_square(step, y) or step.outs[0] in self._outputs:
            return False
        return all(_sums(reader, positions) for reader in self._readers.get(step.outs[0], ()))

    def _is_put_back(
        self, totals: Sequence[Value], subtractions: Sequence[Step], size: int
    ) -> bool:
        """Whether a total meets an array of `size` elements, unsquared, in any other step."""
        waiting, seen = list(totals), set(totals)
        while waiting:
            value = waiting.pop()
            for step in self._readers.get(value, ()):
                if step in subtractions or _is_square(step, value):
                    continue
                is_move = step.primitive in _MOVES or _is_float_cast(step)
                if not is_move and any(out.aval.size >= size for out in step.outs):
                    return True
                waiting += set(step.outs) - seen
                seen.update(step.outs)
        return False

    def _is_mean(
        self, y: Value, mean: Value, forms: Sequence[Value], positions: Sequence[int]
    ) -> bool:
        """Whether `mean` holds, for each element of `y`, the mean that the element is a part of."""
        moves: list[Step] = []
        divisor = 1.0
        step = self._makers.get(mean)
        while step and step.primitive is not lax.reduce_sum_p:
            if step.primitive is lax.div_p and _is_number(step.ins[1]):
                divisor *= np.asarray(step.ins[1].constant).item()
            elif step.primitive in _MOVES:
                moves.insert(0, step)
            elif not _is_float_cast(step):
                return False
            step = self._makers.get(step.ins[0])
        if not (step and self._has_same_bias(step.ins[0], y, forms) and _sums(step, positions)):
            return False
        summed, axes = step.ins[0].aval.shape, step.eqn.params["axes"]
        if divisor != math.prod(summed[axis] for axis in axes):
            return False

        # Number the sums, and follow the numbers both ways, for one position of each example.
        def one_position(shape: Sequence[int]) -> list[int]:
            return [1 if axis in positions else size for axis, size in enumerate(shape)]

        numbers = np.arange(step.outs[0].aval.size).reshape(step.outs[0].aval.shape)
        wanted = np.broadcast_to(np.expand_dims(numbers, tuple(axes)), one_position(summed))
        for move in moves:
            if move.primitive is lax.reshape_p and move.eqn.params["dimensions"] is not None:
                return False
            numbers = _moved(numbers, move)
        if numbers.ndim and any(numbers.shape[axis] != 1 for axis in positions):
            return False
        return bool(np.all(numbers == wanted.reshape(one_position(y.aval.shape))))

    def _has_same_bias(self, summed: Value, y: Value, forms: Sequence[Value]) -> bool:
        def source(form: Value) -> Value:
            while form is not forms[0] and self._makers[form].primitive is not lax.add_p:
                form = self._makers[form].ins[0]
            return form

        return summed in forms and source(summed) is source(y)


def _sums(step: Step, positions: Sequence[int]) -> bool:
    return step.primitive is lax.reduce_sum_p and set(positions) <= set(step.eqn.params["axes"])


def _is_square(step: Step, y: Value) -> bool:
    if step.primitive is lax.integer_pow_p:
        return step.eqn.params["y"] == 2
    return step.primitive is lax.square_p or (step.primitive is lax.mul_p and step.ins == [y, y])


def _is_number(value: Value) -> bool:
    return not (value.constant is None or is_traced(value.constant) or value.aval.shape)


def _is_float_cast(step: Step) -> bool:
    is_cast = step.primitive is lax.convert_element_type_p
    return is_cast and jnp.issubdtype(step.outs[0].aval.dtype, jnp.floating)


def _moved(numbers: np.ndarray, step: Step) -> np.ndarray:
    shape = step.outs[0].aval.shape
    if step.primitive is not lax.broadcast_in_dim_p:
        return numbers.reshape(shape)
    places = list(step.eqn.params["broadcast_dimensions"])
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in places)
    return np.broadcast_to(np.expand_dims(numbers.transpose(np.argsort(places)), new_axes), shape)
