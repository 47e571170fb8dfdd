"""A traced model as a flat graph of numbered values, which can be searched and run in parts.

Two traces of one program number their values alike, whatever the sizes of the arrays.
"""

import contextlib
import copy
import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend import core, source_info_util

Values = dict[int, jax.Array]
_Jaxpr = core.ClosedJaxpr | core.Jaxpr
_Result = TypeVar("_Result")

# jaxreg's own stand in for JAX's, with the same parameters, wherever its rewrites have run.
_MATMULS = ("dot_general", "ragged_dot_general", "jaxreg_matmul")
_CONVOLUTIONS = ("conv_general_dilated", "jaxreg_convolution", "jaxreg_normalised_convolution")
_FRAMEWORKS = ("jax", "flax", "equinox", "keras", "jaxreg._depth", "jaxreg._jax")


@dataclasses.dataclass(eq=False)
class Node:
    """One equation. `calls` are the equations around it, and `bodies` the graphs inside it."""

    eqn: core.JaxprEqn
    ins: list[int]
    outs: list[int]
    calls: tuple[core.JaxprEqn, ...]
    bodies: list["Graph"]
    replacement: Callable[..., Sequence[jax.Array]] | None = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def source(self) -> str:
        """The nearest line of the model's own code."""
        stacks: Any = (eqn.source_info.traceback for eqn in (self.eqn, *self.calls[::-1]))
        frames = (frame for stack in stacks if stack for frame in stack.frames)
        return own_line((f.file_name, f.line_num, f.function_name) for f in frames)

    @property
    def path(self) -> str:
        """The named scopes around it, which Linen, Haiku and Keras set for each module."""
        stacks = (str(eqn.source_info.name_stack) for eqn in (*self.calls, self.eqn))
        return "/".join(filter(None, stacks))

    def __call__(self, *args: jax.Array) -> Sequence[jax.Array]:
        if self.replacement:
            return self.replacement(*args)
        if self.name == "remat2":
            return self.checkpointed(self.bodies[0])(*args)
        eqn, names = self.eqn, source_info_util.current_name_stack()
        for call in (*self.calls, eqn):
            names += call.source_info.name_stack
        place = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
        with place, eqn.ctx.manager:
            out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
        return out if eqn.primitive.multiple_results else [out]

    def checkpointed(self, fn: Callable[..., _Result]) -> Callable[..., _Result]:
        """`fn`, under the policy of this `jax.checkpoint`."""
        policy, prevent = self.eqn.params["policy"], self.eqn.params["prevent_cse"]
        prevent = any(prevent) if isinstance(prevent, tuple) else prevent
        return jax.checkpoint(lambda *args: fn(*args), policy=policy, prevent_cse=prevent)

    def scan_parts(self) -> tuple[int, int]:
        """Where the carry of this scan starts and ends among its inputs."""
        params = self.eqn.params
        if "ft_in" in params:  # From JAX 0.11.
            shared, carried, _ = map(len, params["ft_in"].unpack())
        else:
            shared, carried = params["num_consts"], params["num_carry"]
        return shared, shared + carried


@dataclasses.dataclass
class _Constant:
    value: jax.Array
    aval: jax.core.AbstractValue


class Graph:
    """A jaxpr with its `jit`s inlined. Each use of a constant is a value of its own in `known`."""

    def __init__(self, jaxpr: _Jaxpr, calls: tuple[core.JaxprEqn, ...] = ()) -> None:
        self.nodes: list[Node] = []
        self.types: list[Any] = []
        self.known: Values = {}
        self.maker: dict[int, Node] = {}
        inner, consts = _opened(jaxpr)
        variables = [*inner.constvars, *inner.invars][len(consts) :]
        self.inputs = [self._value(var.aval) for var in variables]
        self.outputs = list(map(self._used, self._inline(jaxpr, self.inputs, calls)))

    def __call__(self, *args: jax.Array) -> list[jax.Array]:
        values = run(self.nodes, self.known | dict(zip(self.inputs, args, strict=True)))
        return [values[v] for v in self.outputs]

    def with_nodes(self, nodes: list[Node], known: Values) -> "Graph":
        graph = copy.copy(self)
        graph.nodes, graph.known = nodes, known
        return graph

    def size(self, value: int) -> int:
        return math.prod(self.types[value].shape)

    def work(self, nodes: Iterable[Node]) -> float:
        """The FLOPs of matmuls, convolutions and poolings. Anything else counts for nothing."""
        return sum(map(self._work, nodes))

    def _work(self, node: Node) -> float:
        params = node.eqn.params
        if node.name in _MATMULS:
            numbers = params.get("ragged_dot_dimension_numbers")
            axes = (numbers.dot_dimension_numbers if numbers else params["dimension_numbers"])[0][0]
            each = 2 * math.prod(self.types[node.ins[0]].shape[axis] for axis in axes)
        elif node.name in _CONVOLUTIONS:
            features = self.types[node.ins[1]].shape[params["dimension_numbers"].rhs_spec[0]]
            each = 2 * self.size(node.ins[1]) // max(features, 1)
        elif node.name.startswith("reduce_window"):
            each = math.prod(params["window_dimensions"])
        else:
            most = max((body.total_work for body in node.bodies), default=0)
            return most * (params["length"] if node.name == "scan" else 1)
        return each * self.size(node.outs[0])

    @functools.cached_property
    def total_work(self) -> float:
        return self.work(self.nodes)

    def _value(self, aval: object) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def _used(self, value: int | _Constant) -> int:
        if isinstance(value, int):
            return value
        self.known[number := self._value(value.aval)] = value.value
        return number

    def _inline(
        self,
        jaxpr: _Jaxpr,
        args: Sequence[int | _Constant],
        calls: tuple[core.JaxprEqn, ...],
    ) -> list[int | _Constant]:
        inner, consts = _opened(jaxpr)
        given = [*(_Constant(value, jax.typeof(value)) for value in consts), *args]
        wires = dict(zip([*inner.constvars, *inner.invars], given, strict=True))

        def read(atom: core.Var | core.Literal) -> int | _Constant:
            return _Constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else wires[atom]

        for eqn in inner.eqns:
            ins = list(map(read, eqn.invars))
            if eqn.primitive.name == "jit":
                ins = self._placed(ins, eqn.params["in_shardings"], (*calls, eqn))
                outs = self._inline(eqn.params["jaxpr"], ins, (*calls, eqn))
                outs = self._placed(outs, eqn.params["out_shardings"], (*calls, eqn))
            else:
                outs = self._add(eqn, list(map(self._used, ins)), calls)
            wires.update(zip(eqn.outvars, outs, strict=True))
        return list(map(read, inner.outvars))

    def _placed(
        self,
        values: list[int | _Constant],
        shardings: Sequence[object],
        calls: tuple[core.JaxprEqn, ...],
    ) -> list[int | _Constant]:
        """The shardings of an inlined `jit` stay, as constraints."""

        def placed(value: int | _Constant, sharding: object) -> int | _Constant:
            if not isinstance(sharding, jax.NamedSharding) or not isinstance(value, int):
                return value
            place = jax.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
            jaxpr = jax.make_jaxpr(lambda x: place(x, sharding))(self.types[value])
            return self._inline(jaxpr, [value], calls)[0]

        return list(map(placed, values, shardings))

    def _add(
        self, eqn: core.JaxprEqn, ins: list[int], calls: tuple[core.JaxprEqn, ...]
    ) -> list[int | _Constant]:
        bodies = [Graph(jaxpr, (*calls, eqn)) for jaxpr in _jaxprs(eqn.params.values())]
        outs = [self._value(var.aval) for var in eqn.outvars]
        self.nodes.append(node := Node(eqn, ins, outs, calls, bodies))
        self.maker.update(dict.fromkeys(outs, node))
        if node.name != "remat2":
            return list(outs)
        # What a checkpoint only hands on, such as other layers' state, goes around it.
        (body,) = bodies
        outer = dict(zip(body.inputs, ins, strict=True))
        results = [outer.get(inner, out) for inner, out in zip(body.outputs, outs, strict=True)]
        node.outs = [out for out, result in zip(outs, results, strict=True) if out == result]
        body.outputs = [v for v in body.outputs if v not in outer]
        read = {v for inner in body.nodes for v in inner.ins}
        body.inputs = [v for v in body.inputs if v in read]
        node.ins = [outer[v] for v in body.inputs]
        return list(results)


def own_line(frames: Iterable[tuple[str, int | None, str]]) -> str:
    """The first of these files, lines and functions that is not in a framework."""
    loaded = filter(None, map(sys.modules.get, _FRAMEWORKS))
    skipped = (*(module.__path__[0] + os.sep for module in loaded), contextlib.__file__)
    own = (frame for frame in frames if not frame[0].startswith(skipped))
    return next(("{}:{} ({})".format(*frame) for frame in own), "an unknown line")


def run(nodes: Iterable[Node], values: Values) -> Values:
    """Adds the results of `nodes` to `values`."""
    for node in nodes:
        values.update(zip(node.outs, node(*(values[v] for v in node.ins)), strict=True))
    return values


def _opened(jaxpr: _Jaxpr) -> tuple[core.Jaxpr, Sequence[jax.Array]]:
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, ())


def _jaxprs(values: Iterable[object]) -> Iterator[_Jaxpr]:
    for value in values:
        if isinstance(value, _Jaxpr):
            yield value
        elif type(value) is tuple:
            yield from _jaxprs(value)
