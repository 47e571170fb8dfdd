"""What `_jax/jaxpr.py` says of JAX's primitives is true of this version of JAX."""

import gc
import importlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core

from jaxreg._jax import jaxpr as ops
from tests.helpers import assert_close, normal


def test_every_name_is_a_primitive_of_jax():
    importlib.import_module("jax.experimental.pallas")
    importlib.import_module("jax.experimental.sparse")
    exist = {found.name for found in gc.get_objects() if isinstance(found, core.Primitive)}
    listed = set(ops._RULES) | {ops.WHILE}
    for name, value in vars(ops).items():
        if name.isupper() and isinstance(value, str | set):
            listed |= {value} if isinstance(value, str) else value
    assert listed - exist <= {*ops.NEWER, ops.POISSON}


def test_the_layout_of_a_scan():
    w = jnp.ones(2)
    scan = lambda c, xs: lax.scan(lambda c, x: (c * w, x), c, xs, reverse=True)  # noqa: E731
    (eqn,) = jax.make_jaxpr(lambda w, c, xs: lax.scan(lambda c, x: (c * w, -x), c, xs))(
        w, w, X
    ).eqns
    assert ops.Scan.of(eqn) == (1, 1, 3, False, 1)
    assert ops.Scan.of(jax.make_jaxpr(scan)(w, X).eqns[0]).reverse


X = normal(3, 3, 3)  # Equal sizes, so that a rule cannot be right by its shapes alone.
INDEX = np.arange(27).reshape(3, 3, 3) * 7 % 11 % 3
OPERATIONS = {
    "transpose": lambda x, y: x.transpose(1, 2, 0),
    "broadcast": lambda x, y: jnp.broadcast_to(x[:, None], (3, 3, 3, 3)),
    "reduce": lambda x, y: (x.sum(1), x.argmax(0)),
    "cumsum": lambda x, y: (lax.cumsum(x, 1), lax.rev(x, [0]), lax.sort(x, dimension=1)),
    "top_k": lambda x, y: lax.top_k(x, 3),
    "join": lambda x, y: (jnp.concatenate([x, y], 1), jnp.stack([x, y], 1), jnp.unstack(x, axis=1)),
    "slice": lambda x, y: (
        x[1:],
        jnp.tile(x, (1, 2, 1)),
        lax.dynamic_slice(x, (1, 0, 0), (2, 3, 3)),
    ),
    "update": lambda x, y: lax.dynamic_update_slice(x, y[:, :1], (0, 1, 0)),
    "pad": lambda x, y: lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]),
    "matmul": lambda x, y: lax.dot_general(x, y, (((0,), (2,)), ((2,), (1,)))),
    "convolution": lambda x, y: lax.conv_general_dilated(x, y, (1,), "SAME"),
    "pool": lambda x, y: lax.reduce_window(x, 0.0, lax.add, (1, 3, 1), (1, 1, 1), "SAME"),
    "gather": lambda x, y: (jnp.take_along_axis(x, INDEX, 1), x[:, INDEX[0]]),
    "scatter": lambda x, y: jax.vmap(lambda x, y, i: x.at[i].add(y))(x, y, INDEX[:, 0]),
    "fft": lambda x, y: lax.fft(x + 0j, "FFT", (3, 3)),
    "solve": lambda x, y: lax.linalg.triangular_solve(x, y),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_along_a_link_reordering_the_operands_reorders_the_results(name):
    closed = jax.make_jaxpr(OPERATIONS[name])(X, X + 1)
    order, checked = np.array([2, 0, 1]), 0
    for eqn in equations(closed.jaxpr):
        args = [operand(var, seed) for seed, var in enumerate(eqn.invars)]
        shapes = [[var.aval.shape for var in own] for own in (eqn.invars, eqn.outvars)]
        for link in ops.links(ops.name_of(eqn), eqn.params, *shapes):
            if shapes[1][0][link.outs[0]] == 3:
                moved = [
                    a if i is None else jnp.take(a, order, i)
                    for a, i in zip(args, link.ins, strict=True)
                ]
                want = map(jnp.take, ops.bind(eqn, *args), itertools.repeat(order), link.outs)
                assert_close(list(ops.bind(eqn, *moved)), list(want), 1e-3)
                checked += 1
    assert checked


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        if ops.name_of(eqn) == ops.JIT:
            yield from equations(ops.opened(*ops.programs(eqn))[0])
        else:
            yield eqn


def operand(var, seed):
    numbers = np.random.default_rng(seed).uniform(0, 3, var.aval.shape)
    return var.val if isinstance(var, core.Literal) else jnp.asarray(numbers).astype(var.aval.dtype)
