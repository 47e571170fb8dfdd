"""A model's own DropPath is refused, however it is drawn. What only looks like one is not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxreg
from jaxreg._depth.model.masks import masked_sums
from jaxreg.analysis import find_residuals
from tests.depth.model.common import DT, W, X, f, gated
from tests.helpers import KEY

HERE = r"test_masks\.py:\d+"


def drop_path(x, rate=0.2, shape=(4, 1, 1)):
    return jnp.where(random.bernoulli(KEY, 1 - rate, shape), x / (1 - rate), 0)


def own_dropout(x, **options):
    return jaxreg.dropout(KEY, x, rate=0.2, deterministic=False, **options)


def floored(x, rate=0.2):
    return x * jnp.floor(1 - rate + random.uniform(KEY, (4, 1, 1))) / (1 - rate)


def drawn_outside_a_scan(x):
    masks = random.bernoulli(KEY, 0.8, (1, 4, 1, 1))
    return lax.scan(lambda x, own: (x + own[0] * f(x, own[1]), None), x, (masks, W[None]))[0]


def concrete(logit):
    return jax.nn.sigmoid(logit + random.logistic(KEY, (4, 1, 1)))


def straight_through(logit):
    soft = concrete(logit)
    return soft + lax.stop_gradient((soft > 0.5) - soft)


def unshuffled(block):
    def model(x):
        order = random.permutation(KEY, 4)
        return block(x, order[:2], lambda rows: rows[order.argsort()], x[order])

    return model


def results_of_steps(x):
    return lax.scan(lambda h, w: (h + f(h, w),) * 2, x, jnp.stack([W, -W]))[1]


def exit_in_a_carry(x):
    def step(carry, w):
        h = carry[0] + f(carry[0], w)
        return (h, jnp.where(random.bernoulli(KEY, 0.5, (4, 1, 1)), h, carry[1])), None

    return lax.scan(step, (x, x), W[None])[0][1]


def by_shard(block):
    return lambda x: block(x.reshape(2, 2, 4, 4)).reshape(x.shape)


def mask_if_training(rate):
    draw = lambda: drop_path(jnp.ones_like(X), rate)  # noqa: E731
    return lax.cond(jnp.array(DT).sum() > 0, draw, lambda: jnp.ones_like(X))


def for_each_frame(fn, x):
    return jax.vmap(jax.vmap(fn))(jnp.stack([x, -x], 1), random.split(KEY, (4, 2)))


def dropped(y, key):
    return y * random.bernoulli(key, 0.8)


def three_cases(y, draw):
    return jnp.select([draw < 0.2, draw < 0.7], [0, 2 * y], y)


def padded_before_a_scan(x):
    mask = floored(jnp.abs(x[..., :1]))
    return lax.scan(lambda h, w: (h + f(h, w) * mask, None), x, W[None])[0]


def keep():
    return random.bernoulli(KEY, 0.8, (4,))


def zero_or_one():
    return random.randint(KEY, (), 0, 2)


MASKS = {
    "a column, by ids from x": lambda x: (
        x + f(x) * drop_path(jnp.ones((2, 1)), shape=(2, 1))[x[:, 0, 0].argsort() // 2, None]
    ),
    "hard concrete gates for many layers": lambda x: (
        x + f(x) * jnp.clip(1.2 * jax.nn.sigmoid(random.logistic(KEY, (12,))) - 0.1, 0, 1)[3]
    ),
    "on attention weights": lambda x: x + floored(jax.nn.softmax(f(x))) @ f(x, W.T),
    "on a condition that is split": lambda x: x + f(x) * jnp.split(floored(x @ W), 4, 2)[0],
    "beside the stream in a barrier": lambda x: jnp.add(
        *lax.optimization_barrier((x, floored(f(x))))
    ),
    "spread out in a map": lambda x: (
        x + f(x) * lax.map(lambda key: dropped(jnp.ones((4, 4)), key), random.split(KEY, 4))
    ),
    "in a padding mask before a scan": padded_before_a_scan,
    "three cases": lambda x: x + three_cases(f(x), random.uniform(KEY, (4, 1, 1))),
    "times a sign": lambda x: x + f(x) * (keep() * random.rademacher(KEY, (4,)))[:, None, None],
    "one of three": lambda x: x + f(x) * random.randint(KEY, (4, 1, 1), -1, 2),
    "a rate for each token": lambda x: x + f(x) * (random.uniform(KEY, (4, 1, 1)) < np.ones(4) / 2),
    "for each frame": lambda x: for_each_frame(lambda h, key: h + dropped(f(h), key), x),
    "stacked for each token": lambda x: x + f(x) * jnp.stack([keep()] * 4, 1)[..., None],
    "joined for each token": lambda x: x + f(x) * jnp.hstack([keep()[:, None]] * 4)[..., None],
    "looked up by token": lambda x: x + f(x) * keep()[jnp.arange(16) // 4].reshape(4, 4, 1),
    "a layer scale or zeros": lambda x: (
        x + f(x) * lax.cond(keep()[0], lambda: DT, lambda: jnp.zeros(4))
    ),
    "spread out in a cond": lambda x: x + f(x) * mask_if_training(0.2),
    "complex": lambda x: (x + drop_path(f(x) * 1j)).real,
    "the norm of a random step's result": lambda x: jax.nn.standardize(results_of_steps(x))[
        random.randint(KEY, (4,), 0, 2), jnp.arange(4)
    ],
    "a random exit under vmap": lambda x: jax.vmap(lambda x, i: results_of_steps(x)[i])(
        x, random.randint(KEY, (4,), 0, 2)
    ),
    "a random exit in a carry": exit_in_a_carry,
    "for each shard": by_shard(lambda h: h + drop_path(f(h), shape=(2, 2, 1, 1))),
    "for each view": lambda x: (h := jnp.stack([x, -x])) + drop_path(f(h), shape=(2, 4, 1, 1)),
    "a subset of each shard": by_shard(
        lambda h: h.at[:, (rows := random.permutation(KEY, 2)[:1])].add(f(h[:, rows]))
    ),
    "a subset that is padded and gathered": unshuffled(
        lambda x, rows, back, _: x + back(jnp.concatenate([f(x[rows]), jnp.zeros((2, 4, 4))]))
    ),
    "a subset that is gathered with a fill": unshuffled(
        lambda x, rows, back, _: (
            x + f(x[rows]).at[back(jnp.arange(4))].get(mode="fill", fill_value=0)
        )
    ),
    "a fixed mask on a shuffled batch": unshuffled(
        lambda x, rows, back, h: back(h + f(h) * (jnp.arange(4) < 2)[:, None, None])
    ),
    "where": lambda x: x + drop_path(f(x)),
    "floor": lambda x: x + floored(f(x)),
    "whole batch": lambda x: x + f(x) * random.bernoulli(KEY),
    "then scaled": jax.checkpoint(lambda x: x + W[0] * drop_path(f(x))),
    "vmapped": lambda x: jax.vmap(lambda x, key: x + f(x) * random.bernoulli(key))(
        x, random.split(KEY, 4)
    ),
    "cond under vmap": lambda x: jax.vmap(
        lambda x, key: lax.cond(random.bernoulli(key), lambda y: x + y, lambda _: x, f(x))
    )(x, random.split(KEY, 4)),
    "drawn outside a scan": drawn_outside_a_scan,
    "drawn outside a checkpoint": lambda x: jax.checkpoint(lambda x, m: x + m * f(x))(
        x, random.bernoulli(KEY, 0.8, (4, 1, 1))
    ),
    "for all layers": lambda x: x + f(x) * random.bernoulli(KEY, 0.8, (3, 4))[1, :, None, None],
    "negated": lambda x: x + f(x) * ~random.bernoulli(KEY, 0.2, (4, 1, 1)),
    "randint": lambda x: x + f(x) * random.randint(KEY, (4, 1, 1), 0, 2),
    "permutation": lambda x: x + f(x) * (random.permutation(KEY, 4) < 3)[:, None, None],
    "einsum": lambda x: x + jnp.einsum("bnd,b->bnd", f(x), random.bernoulli(KEY, 0.8, (4,)) / 0.8),
    "parallel": lambda x: x + (drop_path(f(x)) + floored(f(x, W.T))),
    "repeated": lambda x: x + f(x) * random.bernoulli(KEY, 0.8, (4,)).repeat(16).reshape(x.shape),
    "tiled": lambda x: x + f(x) * jnp.tile(random.bernoulli(KEY, 0.8, (4, 1, 1)), (1, 4, 4)),
    "set to zero": lambda x: x + f(x).at[random.permutation(KEY, 4)[:1]].set(0),
    "cond on the sum": lambda x: lax.cond(
        random.bernoulli(KEY), lambda y: y, lambda _: x, x + f(x)
    ),
    "a candidate times zero": lambda x: x + jnp.stack([0 * (y := f(x)), y])[zero_or_one()],
    "a pad": lambda x: x + jnp.pad(f(x)[None], [(1, 0), *[(0, 0)] * 3])[zero_or_one()],
    "past a lone part": lambda x: x + jnp.take(f(x)[None], zero_or_one(), 0, fill_value=0),
    "inside the branch": lambda x: x + drop_path(f(x)) @ W,
    "jaxreg's dropout": lambda x: (
        x + jaxreg.dropout(KEY, f(x), rate=0.2, broadcast_dims=(1, 2), deterministic=False)
    ),
    "by cond": lambda x: x + lax.cond(random.bernoulli(KEY), f, jnp.zeros_like, x),
    "by a subset": lambda x: x.at[(i := random.permutation(KEY, 4)[:2])].add(f(x[i])),
    "of the sum": lambda x: jnp.where(random.bernoulli(KEY, 0.8, (4, 1, 1)), x + f(x), x),
    "heaviside": lambda x: x + f(x) * jnp.heaviside(random.uniform(KEY, (4, 1, 1)) - 0.2, 0),
    "sign": lambda x: x + f(x) * jnp.maximum(jnp.sign(random.uniform(KEY, (4, 1, 1)) - 0.2), 0),
    "choice": lambda x: x + f(x) * random.choice(KEY, 2, (4, 1, 1), p=jnp.array([0.2, 0.8])),
    "behind a cond": lambda x: x + lax.cond(x.sum() < 1e9, drop_path, lambda y: y, f(x)),
    "behind a where": lambda x: x + jnp.where(x.sum() < 1e9, drop_path(y := f(x)), y),
    "on a factor": lambda x: x + floored(f(x, W.T)) * f(x),
    "with padding": lambda x: x + f(x) * (random.bernoulli(KEY, 0.8, (4, 1, 1)) & (x[..., :1] > 0)),
    "subtracted": lambda x: x + ((y := f(x)) - y * random.bernoulli(KEY, 0.2, (4, 1, 1))),
    "mapped": lambda x: (
        x + lax.map(lambda own: f(own[0]) * random.bernoulli(own[1]), (x, random.split(KEY, 4)))
    ),
    "before a relu": lambda x: jnp.where(
        random.bernoulli(KEY), jax.nn.relu(x + f(x)), jax.nn.relu(x)
    ),
    "of a returned sum": lambda x: jnp.stack(
        [y := x + f(x), jnp.where(random.bernoulli(KEY), y, x)]
    ),
    "written to a subset": lambda x: x.at[(i := random.permutation(KEY, 4)[:2])].set(
        (rows := x[i]) + f(rows)
    ),
    "straight through": lambda x: x + straight_through(W[0, 0]) * f(x),
    "straight through, by content": lambda x: x + straight_through(x[:, :1, :1]) * f(x),
    "straight through, at a rate from x": lambda x: (
        x
        + ((p := jax.nn.sigmoid(x[:, :1, :1])) + lax.stop_gradient(random.bernoulli(KEY, p) - p))
        * f(x)
    ),
    "categorical": lambda x: x + f(x) * random.categorical(KEY, x[:, 0, :2])[:, None, None],
    "in an ensemble": lambda x: jax.vmap(
        lambda w, key: (h := x @ w) + f(h, w.T) * random.bernoulli(key, 0.8, (4, 1, 1))
    )(jnp.stack([W, -W]), random.split(KEY)),
    "on the layer scale": lambda x: x + f(x) * jnp.where(random.bernoulli(KEY), W[0], 0),
    "on the weights": lambda x: x + f(x) @ (W * random.bernoulli(KEY)),
    "on tokens that are masked at random": lambda x: (
        (h := jnp.asarray(W)[jnp.where(random.bernoulli(KEY, 0.2, (4, 4)), 0, x.argmax(-1))])
        + drop_path(f(h))
    ),
    "scattered into zeros": lambda x: (
        x + jnp.zeros_like(x).at[(i := random.permutation(KEY, 4)[:2])].set(f(x[i]))
    ),
    "with dropout": lambda x: (
        x + f(x) * (random.bernoulli(KEY, 0.8, (4, 1, 1)) & random.bernoulli(KEY, 0.8, x.shape))
    ),
    "carried by a scan": lambda x: lax.scan(
        lambda c, w: ((c[0] + c[1] * f(c[0], w), c[1] * random.bernoulli(KEY)), None),
        (x, 1.0),
        W[None],
    )[0][0],
    "on chunks": lambda x: (
        x + lax.map(lambda h: drop_path(f(h), shape=(4, 1)), x.swapaxes(0, 1)).swapaxes(0, 1)
    ),
    "from a table": lambda x: (
        x + f(x) * jnp.tril(jnp.ones((3, 3)))[random.randint(KEY, (), 0, 3), 1]
    ),
    "of the sum, behind a cond": lambda x: lax.cond(
        x.sum() < 1e9, lambda y: jnp.where(random.bernoulli(KEY), y, x), lambda y: y, x + f(x)
    ),
    "on a router's weight": lambda x: x + drop_path(jnp.tanh(x[:, :1, :1])) * f(x),
    "at a rate from x": lambda x: (
        x + f(x) * (random.bernoulli(KEY, (keep := jax.nn.sigmoid(x[:, :1, :1]))) / keep)
    ),
    "floored, at a rate from x": lambda x: x + floored(f(x), jax.nn.sigmoid(x[:, :1, :1])),
    "or times zero": lambda x: x + jnp.where(random.bernoulli(KEY), y := f(x), 0 * y),
    "from a table, in a scan": lambda x: lax.scan(
        lambda h, w: (h + random.choice(KEY, jnp.array([0.0, 0.0, 3.0])) * f(h, w), None),
        x,
        W[None],
    )[0],
    "back from the result": lambda x: (y := x + f(x)) + random.bernoulli(KEY) * (x - y),
    "or padding": lambda x: (
        x + jnp.where(random.bernoulli(KEY, 0.2, (4, 1, 1)) | (x[..., :1] > 0), 0, f(x))
    ),
    "blended, with padding": lambda x: (
        x + (random.bernoulli(KEY, 0.8, (4, 1, 1)) * (1.0 * (x[..., :1] > 0))) * (x + f(x) - x)
    ),
    "an index into results": lambda x: jnp.stack([x, x + f(x)])[random.randint(KEY, (), 0, 2)],
    "an index for each example": lambda x: jnp.stack([x, x + f(x)], 1)[
        jnp.arange(4), random.randint(KEY, (4,), 0, 2)
    ],
    "an index into branches": lambda x: x + jnp.stack([0 * X, f(x)])[random.randint(KEY, (), 0, 2)],
    "a one-hot on results": lambda x: jnp.tensordot(
        jax.nn.one_hot(random.randint(KEY, (), 0, 2), 2), jnp.stack([x, x + f(x)]), 1
    ),
    "a random step's result": lambda x: jnp.concatenate(
        [x[None], lax.scan(lambda h, w: (h + f(h, w),) * 2, x, W[None])[1]]
    )[random.randint(KEY, (), 0, 2)],
    "part of a shuffled batch": lambda x: jnp.concatenate(
        [(h := (z := random.permutation(KEY, x))[:2]) + f(h), z[2:]]
    ),
    "added to a shuffled batch": lambda x: (
        (z := x[random.permutation(KEY, 4)]).at[:2].add(f(z[:2]))
    ),
    "a window of the batch": lambda x: lax.dynamic_update_slice_in_dim(
        x, (h := lax.dynamic_slice_in_dim(x, (i := random.randint(KEY, (), 0, 3)), 2)) + f(h), i, 0
    ),
    "a bit": lambda x: x + f(x) * (random.bits(KEY, (4, 1, 1), jnp.uint32) >> 31),
    "with a layer scale, by einsum": lambda x: (
        x + jnp.einsum("bnd,b,d->bnd", f(x), 1.0 * random.bernoulli(KEY, 0.8, (4,)), W[0])
    ),
    "by cond, before a matmul": lambda x: (
        x + lax.cond(random.bernoulli(KEY), f, lambda h: f(jnp.zeros_like(h)), x)
    ),
    "poisson": lambda x: x + f(x) * random.poisson(KEY, 1.0, (4, 1, 1)),
    "clipped": lambda x: x + f(x) * (1.2 * concrete(W[0, 0]) - 0.1).clip(0, 1),
    "clipped, by content": lambda x: x + f(x) * jax.nn.relu(concrete(x[:, :1, :1]) - 0.1),
    "a root": lambda x: x + f(x) * jnp.sqrt(random.bernoulli(KEY, 0.8, (4, 1, 1)) / 0.8),
    "a logit": lambda x: x + f(x) * jax.nn.sigmoid(-1e9 * random.bernoulli(KEY, 0.2, (4, 1, 1))),
    "the sign of a mask": lambda x: x + f(x) * jnp.sign(floored(jnp.ones((4, 1, 1)))),
    "jaxreg's dropout of ones": lambda x: x + f(x) * own_dropout(jnp.ones((4, 1, 1))),
    "jaxreg's, for all layers": lambda x: (
        x + f(x) * own_dropout(jnp.ones((3, 4)))[1, :, None, None]
    ),
    "jaxreg's, on a router's weight": lambda x: x + f(x) * own_dropout(x[:, :1, :1]),
    "jaxreg's, of 16 bits": lambda x: x + own_dropout(f(x), broadcast_dims=(1, 2), bits=16),
    "jaxreg's layers": lambda x: x + f(x) * jaxreg.sample_layers(KEY, jnp.full(4, 0.5))[0],
    "of a sampled stream": lambda x: jnp.where(
        random.bernoulli(KEY), (h := random.bernoulli(KEY, jax.nn.sigmoid(x)) - 0.5) + f(h), h
    ),
    "an early exit": lambda x: jnp.where(random.bernoulli(KEY), (x + f(x)) @ W.T, x @ W.T),
    "filled with its input": lambda x: x + 0.5 * jnp.where(keep()[:, None, None], f(x), x),
    "from two joined batches": lambda x: jnp.vstack([x, x + f(x)])[jnp.arange(4) + 4 * keep()],
    "from joined zeros": lambda x: x + jnp.vstack([0 * x, f(x)])[jnp.arange(4) + 4 * keep()],
    "past the end": lambda x: x + jnp.take(f(x), jnp.arange(4) + 4 * keep(), 0, fill_value=0),
    "with a learned filling": lambda x: x + jnp.where(keep()[:, None, None], f(x), W[0]),
    "by noise at a scale from x": lambda x: (
        x + f(x) * ((h := x[:, :1, :1]) + jnp.exp(h) * random.normal(KEY, h.shape) > 0)
    ),
    "in a map of one chunk": lambda x: (
        x + lax.map(lambda own: dropped(f(own[0]), own[1]), (x, random.split(KEY, 4)), batch_size=4)
    ),
    "from noise, in a shard_map": lambda x: (
        x
        + f(x)
        * jax.shard_map(
            lambda u: 2.0 * (u > 0.5),
            mesh=Mesh(jax.devices()[:1], "d"),
            in_specs=P(),
            out_specs=P(),
        )(random.uniform(KEY, (4, 1, 1)))
    ),
    "around dropout": lambda x: x + f(x) * drop_path(drop_path(jnp.ones_like(x), shape=x.shape)),
    "inside dropout": lambda x: x + f(x) * drop_path(drop_path(jnp.ones_like(x)), shape=x.shape),
    "put along the batch": lambda x: (
        x
        + jnp.put_along_axis(f(x), random.permutation(KEY, 4)[:2, None, None], 0, 0, inplace=False)
    ),
    "jaxreg's": lambda x: (
        x + jaxreg.drop_path(KEY, f(x), rate=0.2, mode="row", deterministic=False)
    ),
}
NOT_MASKS = {
    "rate 0": lambda x: drop_path(x, 0.0) + floored(drop_path(f(x), 0.0), 0.0),
    "heads": lambda x: x + for_each_frame(dropped, f(x)).sum(1),
    "a style from noise": lambda x: x + f(x) * jnp.maximum(random.normal(KEY, (4, 1, 4)) @ W, 0),
    "rademacher": lambda x: x + f(x) * random.rademacher(KEY, (4, 1, 1)),
    "a sign by where": lambda x: x + f(x) * jnp.where(keep(), 0.5, -0.5)[:, None, None],
    "rate 0 in a cond": lambda x: x + f(x) * mask_if_training(0.0),
    "rate 0, complex": lambda x: (x + floored(f(x) * 1j, 0.0)).real,
    "random sign": lambda x: x + f(x) * (2.0 * random.bernoulli(KEY, 0.5, (4, 1, 1)) - 1),
    "sign of noise": lambda x: x + f(x) * jnp.sign(random.normal(KEY, (4, 1, 1))),
    "switched off": lambda x: x + lax.cond(False, drop_path, lambda y: y, f(x)),
    "beta noise": lambda x: x + f(x) * random.beta(KEY, 2.0, 2.0, (4, 1, 1)),
    "dropout": lambda x: x + drop_path(f(x), shape=x.shape),
    "jaxreg's dropout of 16 bits": lambda x: x + own_dropout(f(x), broadcast_dims=(1,), bits=16),
    "put along the tokens": lambda x: (
        x
        + jnp.put_along_axis(f(x), random.permutation(KEY, 4)[None, :2, None], 0, 1, inplace=False)
    ),
    "channels": lambda x: x + drop_path(f(x), shape=(4, 1, 4)),
    "shared channels": lambda x: x + drop_path(f(x), shape=(4,)),
    "of a part": lambda x: x + (f(x) + drop_path(f(x, W.T))),
    "beside a check": lambda x: (
        lax.cond(x.sum() > 1e9, lambda: jax.debug.print("large"), lambda: None),
        x + drop_path(f(x), shape=x.shape),
    )[1],
    "flat dropout": lambda x: x + f(x) * random.bernoulli(KEY, 0.8, (16,)).reshape(4, 4, 1),
    "a token of each": lambda x: x + f(x).at[jnp.arange(4), random.randint(KEY, (4,), 0, 4)].set(0),
    "noise": lambda x: x + f(x) * random.uniform(KEY, (4, 1, 1)),
    "of single weights": lambda x: x + f(x, W * random.bernoulli(KEY, 0.8, W.shape)),
    "noisy routing": lambda x: x + f(x) * random.categorical(KEY, x[..., :2])[..., None],
    "tokens under vmap": jax.vmap(lambda x: x + drop_path(f(x), shape=(4, 1))),
    "a noise level": lambda x: x + f(x) * jnp.sqrt(random.randint(KEY, (4, 1, 1), 0, 1000)),
    "from a schedule": lambda x: x + f(x) * jnp.cumprod(W[0])[random.randint(KEY, (4, 1, 1), 0, 4)],
    "a time that is never zero": lambda x: x + f(x) * random.randint(KEY, (4, 1, 1), 1, 9) / 9,
    "evenly spread times": lambda x: x + f(x) * ((random.uniform(KEY) + DT) % 1)[:, None, None],
    "a drawn scale": lambda x: x + f(x) * (random.categorical(KEY, W) + 0.5)[:, None, None],
    "an expert by where": lambda x: x + jnp.where(keep()[:, None, None], f(x), f(x, -W)),
    "shuffled rows": lambda x: x + jnp.take(f(x), random.permutation(KEY, 4), 0),
    "a random expert": lambda x: x + lax.cond(random.bernoulli(KEY), f, lambda h: f(h, -W), x),
    "of a modality": lambda x: x @ W + ((h := x @ W.T) + f(h)) * random.bernoulli(KEY),
    "before the block": lambda x: (h := drop_path(x)) + f(h),
    "rate 0, with padding": lambda x: (
        x + f(x) * (random.bernoulli(KEY, 1.0, (4, 1, 1)) & (x[..., :1] > 0))
    ),
    "a null condition": lambda x: x + f(x) * jnp.where(random.bernoulli(KEY), x, W[0]),
    "rate 0, compared": lambda x: x + f(x) * (random.bernoulli(KEY, 1.0, (4, 1, 1)) == 1),
    "a smooth gate": lambda x: x + f(x) * concrete(x[:, :1, :1]),
    "one of two scales": lambda x: x + f(x) * jnp.exp(1.0 * random.bernoulli(KEY)),
    "a batch that is shuffled for a norm": unshuffled(lambda x, rows, back, h: x + back(f(h))),
    "tokens before the batch": lambda x: (h := x.swapaxes(0, 1)) + drop_path(f(h), shape=(4, 4, 1)),
    "mixup": lambda x: (h := x + f(x)) + h[random.permutation(KEY, 4)],
    "a shuffled batch": lambda x: (h := x[random.permutation(KEY, 4)]) + f(h),
    "a random token of each result": lambda x: jnp.stack([x, x + f(x)])[
        :, :, random.randint(KEY, (), 0, 4)
    ],
    "tokens that are routed around": lambda x: jnp.concatenate(
        [(h := x[:, (order := random.permutation(KEY, 4))[:2]]) + f(h), x[:, order[2:]]], 1
    )[:, order.argsort()],
    "shares of random tokens": lambda x: (
        x + f(x) * ((keep := random.bernoulli(KEY, 0.8, (4, 4, 1))) / keep.sum())
    ),
    "edges": lambda x: x + jnp.tensordot(W * random.bernoulli(KEY, 0.8, (4, 4)), f(x), 1),
    "padding": lambda x: x + f(x) * (x[:, :1, :1] > 0),
    "random span": lambda x: x + f(x) * (jnp.arange(4) < 4 * random.uniform(KEY, (4, 1, 1))),
}
# These really skip. And the report is given no x, so it cannot tell a stack's axis from the batch.
NOT_FOR_THE_REPORT = {
    "by cond",
    "by cond, before a matmul",
    "by a subset",
    "written to a subset",
    "scattered into zeros",
}
NOT_FOR_THE_REPORT |= {
    "the norm of a random step's result",
    "a random exit under vmap",
    "a random exit in a carry",
    "for each shard",
    "for each view",
    "a subset of each shard",
    "in an ensemble",
    "an index into results",
    "a candidate times zero",
    "an index into branches",
    "a one-hot on results",
    "a random step's result",
}


@pytest.mark.parametrize("name", MASKS | NOT_MASKS)
def test_a_models_own_drop_path_is_refused(name):
    model = (MASKS | NOT_MASKS)[name]
    (found,) = {found.source: found for found in find_residuals(model, X)}.values()
    lines = masked_sums(jax.make_jaxpr(jax.value_and_grad(lambda x: model(x).sum()))(X))
    assert bool(found.problem) == (name in MASKS)
    if name not in NOT_FOR_THE_REPORT:
        assert lines == [found.source] * (name in MASKS)
    if name in MASKS:
        with pytest.raises(ValueError, match=f"{HERE}.*random mask.*rate to 0"):
            gated(model, X)


@pytest.mark.parametrize("blends", [False, True])
def test_a_mask_on_a_whole_layer_refuses_all_its_branches(blends):
    def model(x):
        keep, h = random.bernoulli(KEY, 0.8), x + f(x)
        h = h + f(h, -W)
        return keep * h + (1 - keep) * x if blends else jnp.where(keep, h, x)

    assert ["random mask" in found.problem for found in find_residuals(model, X)] == [True] * 2


@pytest.mark.parametrize(
    "add",
    [
        lambda h, y: h + drop_path(y),
        lambda h, y: h + floored(y),
        lambda h, y: jnp.where(random.bernoulli(KEY), h + y, h),
    ],
)
def test_a_mask_that_the_next_step_puts_on_a_branch_is_refused(add):
    def model(x):
        step = lambda carry, w: ((h := add(*carry), f(h, w)), None)  # noqa: E731
        return jnp.add(*lax.scan(step, (x, jnp.zeros_like(x)), jnp.stack([W, W.T]))[0])

    assert ["random mask" in found.problem for found in find_residuals(model, X)] == [True] * 2


def test_rates_of_zero_that_a_scan_slices_always_keep():
    def model(x, top):
        step = lambda x, own: (x + drop_path(f(x, own[0]), own[1]), None)  # noqa: E731
        return lax.scan(step, x, (jnp.stack([W, -W]), top * jnp.arange(2.0)))[0]

    assert [bool(find_residuals(model, X, top)[1].problem) for top in (0.0, 0.1)] == [False, True]


def test_a_long_chain_of_arithmetic_on_a_mask_is_followed_once():
    def model(x):
        keep = 1.0 * random.bernoulli(KEY, 1.0, (4, 1, 1))
        for _ in range(200):  # Each doubles the number of paths.
            keep = keep * keep
        return x + keep * f(x)

    assert not find_residuals(model, X)[0].problem


def scanned(x, weights):
    return lax.scan(lambda h, w: (h + f(h, w), None), x, weights)[0]


@pytest.mark.parametrize(
    ("model", "is_refused"),
    [
        (lambda x, w, order: scanned(x, w[order[:2]]), True),
        (lambda x, w, order: (h := x + f(x, w[order[0]])) + f(h, w[order[1]]), True),
        (lambda x, w, order: scanned(x, w[order]), False),
        (lambda x, w, order: (h := x + f(x, w[order[0]])) + f(h, (-w)[order[1]]), False),
    ],
    ids=["scanned", "unrolled", "only shuffled", "an expert for each layer"],
)
def test_a_random_subset_of_the_layers_weights_is_a_models_own_layer_drop(model, is_refused):
    table = find_residuals(lambda x: model(x, jnp.asarray(X), random.permutation(KEY, 4)), X)
    assert {"random mask" in found.problem for found in table} == {is_refused}
