"""Random models, each with a twin that is masked by hand. Nothing here uses jaxreg.

A model is a few *stages*. A stage repeats one layer, unrolled or in a scan, and a layer is a few
*blocks*. A block is one of `SUMS` around some of `PARTS`, which are its branches. The twin runs the
same parts and sums, always unrolled, and multiplies each branch by its gate.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

TABLE = np.random.default_rng(0).uniform(0.5, 2, (64, 1, 1)).astype(np.float32)


def norm(h):
    centred = h - h.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + 0.1)


def attend(queries, keys, values, bias=0.0):
    scores = jnp.einsum("bnd,bmd->bnm", queries, keys) + bias
    return jnp.einsum("bnm,bmd->bnd", jax.nn.softmax(scores), values)


@dataclasses.dataclass
class Scope:
    """What a part has beside its input."""

    w: dict  # The square matrices "a" to "d", and a scalar "alpha" that is 1.
    state: dict  # Its own.
    given: dict  # Made from x before the first layer, so outside every scan and checkpoint.
    carry: dict  # What the layers hand on.
    losses: list  # The model returns these.


# Parts that treat each example apart.


def mlp(h, s):
    return jnp.tanh(h @ s.w["a"]) @ s.w["b"]


def biased_attention(h, s):
    return attend(h @ s.w["a"], h @ s.w["b"], h @ s.w["c"], s.given["bias"]) @ s.w["d"]


def masked_attention(h, s):
    queries, keys, values = ((h @ s.w[name])[:, :, None] for name in "abc")
    mask = s.given["mask"][:, None, None]
    return jax.nn.dot_product_attention(queries, keys, values, mask=mask)[:, :, 0] @ s.w["d"]


def cross_attention(h, s, memory):
    return attend(h @ s.w["a"], memory @ s.w["b"], memory @ s.w["c"]) @ s.w["d"]


def class_token(h, s):
    h = jnp.concatenate([jnp.tile(s.w["c"][None, :1], (len(h), 1, 1)), h], axis=1)
    return attend(h @ s.w["a"], h, h)[:, 1:] @ s.w["b"]


def convolve(h, kernel, groups=1):
    layout = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(h, kernel, (1,), "SAME", None, None, layout, groups)


def convolution(h, s):
    return jnp.tanh(convolve(h, jnp.stack([s.w[name] for name in "abc"])))


def summed_features(h, s):
    return jnp.cumsum(h @ s.w["a"], axis=-1) @ s.w["b"]


def associative_recurrence(h, s):
    def combine(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    return lax.associative_scan(combine, (jax.nn.sigmoid(h @ s.w["a"]), h), axis=1)[1] @ s.w["b"]


def sorted_features(h, s):
    return jnp.sort(h @ s.w["a"], axis=-1) @ s.w["b"]


def recurrence(h, s):
    """Its step looks like a residual block, but the scan is over time."""

    def step(memory, token):
        memory = memory + jnp.tanh(memory @ s.w["b"] + token)
        return memory, memory

    _, memories = lax.scan(step, jnp.zeros_like(h[:, 0]), (h @ s.w["a"]).swapaxes(0, 1))
    return memories.swapaxes(0, 1) @ s.w["c"]


@jax.custom_vjp
def halve_gradient(h):
    return h


# The rule reads the batch size, so it cannot be reused at another.
halve_gradient.defvjp(lambda h: (h, None), lambda _, g: (g * jnp.full((len(g), 1, 1), 0.5),))


def custom_gradient(h, s):
    return halve_gradient(mlp(h, s))


def edges_within_examples(h, s):
    senders, receivers = np.array([0, 1, 3, 2, 0]), np.array([1, 1, 0, 3, 2])
    gather = lambda nodes: jax.ops.segment_sum(nodes[senders], receivers, len(nodes))  # noqa: E731
    return mlp(jax.vmap(gather)(h), s)


def conditioned(h, s):
    return mlp(h * s.given["condition"][:, None], s)


def conditioned_by_closure(h, s):
    return mlp(h * TABLE[: s.given["batch"]], s)


def with_adapter(h, s):
    out = mlp(h, s)
    return out + jnp.tanh(out @ s.w["c"][:, :1]) @ s.w["d"][:1]


def with_adapted_input(h, s):
    return mlp(h + jnp.tanh(h @ s.w["c"][:, :1]) @ s.w["d"][:1], s)


def with_adapted_condition(h, s):
    condition = s.given["condition"]
    return mlp(h * (condition + condition @ s.w["c"][:, :1] @ s.w["d"][:1])[:, None], s)


def with_short_convolution(h, s):
    hidden = jnp.tanh(h @ s.w["a"])
    return (hidden + convolve(hidden, s.w["c"][:3, None], h.shape[-1])) @ s.w["b"]


# Parts that read a row's position, or are handed indices into the batch. They must equal masking.


def positions(h, s):
    return s.given["rows"] if "rows" in s.given else jnp.arange(len(h))


def own_token(h, s):
    return (h[positions(h, s), s.given["token"]] @ s.w["a"])[:, None]


def flat_neighbours(h, s):
    batch, length, width = h.shape
    index = np.roll(np.arange(length), 1) + positions(h, s)[:, None] * length
    return mlp(h.reshape(batch * length, width)[index], s)


def table_by_parity(h, s):
    return mlp(h * jnp.asarray(TABLE)[positions(h, s) % 2], s)


def table_by_length(h, s):
    return mlp(h * jnp.asarray(TABLE)[: len(h)], s)


def edges_between_examples(h, s):
    senders, receivers = np.array([0, 1, 3, 2, 0]), np.array([1, 1, 0, 3, 2])
    return mlp(h + jax.ops.segment_sum(h[senders], receivers, len(h)), s)


# Parts that mix the examples by their own means.


def batch_norm(h, s):
    """The count serves only the running mean, so it stays when that does."""
    hidden = h @ s.w["a"]
    mean = hidden.mean((0, 1))
    s.state["count"] = s.state["count"] + 1
    s.state["mean"] = s.state["mean"] + (mean - s.state["mean"]) / s.state["count"]
    return (hidden - mean) * lax.rsqrt(hidden.var((0, 1)) + 0.1) @ s.w["b"]


def summed_examples(h, s):
    return jnp.tanh(jnp.cumsum(h @ s.w["a"], axis=0)) @ s.w["b"]


def experts(h, s):
    """Two experts, which lose the tokens that come after their capacity."""
    tokens = h.reshape(-1, h.shape[-1])
    capacity = max(16, len(tokens) // 4)
    odds = jax.nn.softmax(tokens @ s.w["c"][:, :2])
    chosen = jax.nn.one_hot(odds.argmax(-1), 2, dtype=int)
    slots = jax.nn.one_hot(chosen.cumsum(0) * chosen - 1, capacity)
    inputs = jnp.einsum("tec,td->ecd", slots, tokens)
    outputs = jnp.tanh(inputs @ jnp.stack([s.w["a"], s.w["b"]]))
    return jnp.einsum("tec,ecd->td", slots * odds[..., None], outputs).reshape(h.shape)


# Parts that share a value, or have state.


def lends_keys(h, s):
    s.carry["keys"] = h @ s.w["b"], h @ s.w["c"]
    return borrows_keys(h, s)


def lends_rotated_keys(h, s):
    """The rotation has the form of a residual."""
    keys = h @ s.w["b"]
    s.carry["keys"] = 0.8 * keys + 0.6 * (keys @ s.w["c"][:, :1]) @ s.w["d"][:1], h @ s.w["c"]
    return attend(h @ s.w["a"], s.carry["keys"][0], h) @ s.w["d"]


def borrows_keys(h, s):
    return attend(h @ s.w["a"], *s.carry["keys"]) @ s.w["d"]


def value_residual(h, s):
    values = 0.5 * (h @ s.w["c"] + s.carry["keys"][1])
    return attend(h @ s.w["a"], h @ s.w["b"], values) @ s.w["d"]


def returns_loss(h, s):
    hidden = jnp.tanh(h @ s.w["a"])
    s.losses.append(jnp.mean(hidden**2))
    return hidden @ s.w["b"]


def warms_up(h, s):
    return mlp(h, s) * jnp.minimum(1, s.given["step"] / 8)


def cached_attention(h, s):
    s.state["cache"] = lax.dynamic_update_slice(s.state["cache"], h[:, :2] @ s.w["b"], (0, 1, 0))
    return attend(h @ s.w["a"], s.state["cache"], s.state["cache"]) @ s.w["d"]


def own_drop_path(h, s):
    return mlp(h, s) * jax.random.bernoulli(jax.random.key(0), 0.7, (len(h), 1, 1))


class Part(NamedTuple):
    fn: Callable
    odds: float = 1  # How often it is drawn, against the others.
    mixes: bool = False
    reads_positions: bool = False
    needs: tuple[str, ...] = ()  # What the model makes only if some part needs it.


PARTS = {
    part.fn.__name__: part
    for part in [
        Part(mlp, odds=3),
        Part(biased_attention, odds=3),
        Part(masked_attention),
        Part(cross_attention, odds=0),
        Part(class_token),
        Part(convolution),
        Part(summed_features),
        Part(associative_recurrence),
        Part(sorted_features),
        Part(recurrence),
        Part(custom_gradient),
        Part(edges_within_examples),
        Part(conditioned),
        Part(conditioned_by_closure, odds=0.3),
        Part(with_adapter),
        Part(with_adapted_input),
        Part(with_adapted_condition),
        Part(with_short_convolution),
        Part(own_token, reads_positions=True),
        Part(flat_neighbours, reads_positions=True),
        Part(table_by_parity, reads_positions=True),
        Part(table_by_length, reads_positions=True),
        Part(edges_between_examples, reads_positions=True),
        Part(batch_norm, odds=2, mixes=True, needs=("mean", "count")),
        Part(summed_examples, mixes=True),
        Part(experts, odds=2, mixes=True),
        Part(lends_keys, needs=("keys",)),
        Part(lends_rotated_keys, needs=("keys",)),
        Part(borrows_keys, needs=("keys",)),
        Part(value_residual, needs=("keys",)),
        Part(returns_loss),
        Part(warms_up, needs=("step",)),
        Part(cached_attention, needs=("cache",)),
        Part(own_drop_path, odds=0.2),
    ]
}


# Sums. Each returns the new stream, and calls its branches in the order in which they are added.


def plain(h, s, f):
    return h + f(norm(h))


def branch_first(h, s, f):
    return f(norm(h)) + h


def subtracted(h, s, f):
    return h - f(norm(h))


def post_norm(h, s, f):
    return norm(h + f(h))


def deep_norm(h, s, f):
    return norm(1.5 * h + f(h))


def learned_shortcut(h, s, f):
    return s.w["alpha"] * h + f(norm(h))


def parallel(h, s, f, g):
    normed = norm(h)
    return h + f(normed) + g(normed)


def indexed_add(h, s, f):
    return h.at[:].add(f(norm(h)))


def after_straight_through(h, s, f):
    """The first sum is no residual."""
    h = h + lax.stop_gradient(jnp.tanh(h @ s.w["d"]) - h)
    return h + f(norm(h))


def two_streams(h, s, read, f, write):
    other = s.carry["other"]
    h = h + read(norm(h), norm(other))
    h = h + f(norm(h))
    s.carry["other"] = other + write(norm(other), norm(h))
    return h


def unpadded(h, s, f):
    """The real tokens come first on one axis, so its rows are not the examples."""
    order = jnp.argsort(~s.given["mask"].ravel())
    tokens = h.reshape(-1, h.shape[-1])[order]
    tokens = tokens + f(norm(tokens))
    return tokens[jnp.argsort(order)].reshape(h.shape)


def handed_on(h, s, f):
    """A fused add and norm: the branch is added by the next block, or after the stage."""
    h = h + 0.75 * s.carry["last"]
    s.carry["last"] = jnp.broadcast_to(f(norm(h)), h.shape)
    return h


class Sum(NamedTuple):
    fn: Callable
    odds: float = 1
    parts: tuple[str | None, ...] = (None,)  # None stands for any part.


SUMS = {
    kind.fn.__name__: kind
    for kind in [
        Sum(plain, odds=5),
        Sum(branch_first),
        Sum(subtracted),
        Sum(post_norm),
        Sum(deep_norm),
        Sum(learned_shortcut),
        Sum(parallel, odds=2, parts=(None, None)),
        Sum(indexed_add, odds=0.5, parts=("mlp",)),
        Sum(after_straight_through),
        Sum(two_streams, parts=("cross_attention", None, "cross_attention")),
        Sum(unpadded, odds=0.2, parts=("mlp",)),
        Sum(handed_on, odds=0),  # All the blocks of a stage, or none.
    ]
}

WRAPPERS = {
    "": lambda layer: layer,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "dots": functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
}
SIZES = [(4, 4, 4), (8, 8, 8), (4, 8, 4), (8, 5, 6), (8, 4, 8), (12, 6, 4)]


class Block(NamedTuple):
    sum: str
    parts: tuple[str, ...]


class Stage(NamedTuple):
    blocks: tuple[Block, ...]
    depth: int = 1
    loop: str = "unrolled"  # Or "scan", or "reversed scan".
    wrapper: str = ""

    @property
    def parts(self):
        return [name for block in self.blocks for name in block.parts]


@dataclasses.dataclass(frozen=True)
class Model:
    """Its `repr` builds it again, so a failing model can be pasted and cut down."""

    stages: tuple[Stage, ...]
    sizes: tuple[int, int, int] = (4, 4, 4)  # The batch, the tokens and the features.
    early: bool = True  # Whether positions are made, and the step is counted, before the layers.

    @property
    def sums(self):
        """The kind of sum of each gate, in order."""
        layers = [stage.blocks for stage in self.stages for _ in range(stage.depth)]
        return [block.sum for blocks in layers for block in blocks for _ in block.parts]

    @property
    def parts(self):
        return {name for stage in self.stages for name in stage.parts}

    @property
    def mixes(self):
        return any(PARTS[name].mixes for name in self.parts)

    @property
    def reads_positions(self):
        return any(PARTS[name].reads_positions for name in self.parts)

    def needs(self, what):
        return any(what in PARTS[name].needs for name in self.parts)

    def init(self, rng):
        """`(params, x, state)`. The layers of a scan are stacked, and the others are a list."""
        batch, length, width = self.sizes

        def normal(*shape, scale=1.0):
            return (scale * rng.normal(size=shape)).astype(np.float32)

        def weights(_):
            matrices = {name: normal(width, width, scale=0.6 / width**0.5) for name in "abcd"}
            return matrices | {"alpha": np.float32(1)}

        def own_state(part):
            leaves = {"mean": normal(width), "count": np.float32(2), "cache": normal(*self.sizes)}
            return {name: leaves[name] for name in PARTS[part].needs if name in leaves}

        def for_stage(make, stage):
            layers = [[make(part) for part in stage.parts] for _ in range(stage.depth)]
            if stage.loop == "unrolled":
                return layers
            return jax.tree.map(lambda *leaves: np.stack(leaves), *layers)

        params = {"stem": weights(None), "stages": [for_stage(weights, s) for s in self.stages]}
        state = {"stages": [for_stage(own_state, stage) for stage in self.stages]}
        if self.needs("step"):
            state["step"] = np.int32(3)
        x = {
            "features": normal(*self.sizes),
            "condition": normal(batch, width),
            "mask": np.arange(length) < rng.integers(2, length + 1, (batch, 1)),
            "token": rng.integers(length, size=batch, dtype=np.int32),
        }
        return params, x, state

    def __call__(self, params, x, state):
        """`(y, state)`, with no gates."""
        return self._run(params, x, state, None)

    def twin(self, params, x, state, gates, rates, kept_rows=None):
        """The same, with `gates` of shape `(gates, batch)`, scaled by `1 / (1 - rates)`.

        `kept_rows` says how many rows each gate keeps. With it, a mixing branch sees only those.
        """
        counts = [None] * len(gates) if kept_rows is None else kept_rows
        return self._run(params, x, state, zip(gates, rates, counts, strict=True))

    def _run(self, params, x, state, gates):
        state, stem = dict(state), params["stem"]
        given = x | {"bias": jnp.where(x["mask"], 0.0, -1e9)[:, None], "batch": self.sizes[0]}
        if self.early:
            given["rows"] = jnp.arange(len(x["mask"]))
        if "step" in state:
            state["step"] = state["step"] + 1 if self.early else state["step"]
            given["step"] = state["step"]

        carry = {"h": x["features"] @ stem["a"] * 2}
        if "two_streams" in self.sums:
            carry["other"] = x["features"] @ stem["b"]
        if self.needs("keys"):
            carry["keys"] = x["features"] @ stem["c"], x["features"] @ stem["d"]

        results = []
        for stage, *own in zip(self.stages, params["stages"], state["stages"], strict=True):
            carry, result = _run_stage(stage, carry, tuple(own), given, gates)
            results.append(result)
        state["stages"] = [new for new, _ in results]
        if "step" in state and not self.early:
            state["step"] = state["step"] + 1
        return (carry["h"], carry.get("other"), [losses for _, losses in results]), state


def _run_stage(stage, carry, layers, given, gates):
    """`(carry, (state, losses))`. `layers` has the weights and the state of each."""
    hands_on = stage.blocks[0].sum == "handed_on"
    if hands_on:
        carry = carry | {"last": jnp.zeros_like(carry["h"])}

    def layer(carry, own):
        return _run_layer(stage, carry, own, given, gates)

    wrapped, reverse = WRAPPERS[stage.wrapper](layer), stage.loop == "reversed scan"
    if stage.loop == "unrolled":
        each = []
        for own in zip(*layers, strict=True):
            carry, result = (wrapped if gates is None else layer)(carry, own)
            each.append(result)
        results = [new for new, _ in each], [losses for _, losses in each]
    elif gates is None:
        carry, results = lax.scan(wrapped, carry, layers, reverse=reverse)
    else:
        each = [None] * stage.depth
        for i in sorted(range(stage.depth), reverse=reverse):
            carry, each[i] = layer(carry, jax.tree.map(lambda leaf, i=i: leaf[i], layers))
        results = jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)

    if hands_on:
        carry["h"] = carry["h"] + carry.pop("last")
    return carry, results


def _run_layer(stage, carry, own, given, gates):
    carry, losses = dict(carry), []
    scopes = [Scope(w, dict(state), given, carry, losses) for w, state in zip(*own, strict=True)]
    unused = iter(scopes)
    for block in stage.blocks:
        mine = [next(unused) for _ in block.parts]
        branches = [
            functools.partial(_run_branch, PARTS[name], scope, gates)
            for name, scope in zip(block.parts, mine, strict=True)
        ]
        carry["h"] = SUMS[block.sum].fn(carry["h"], mine[0], *branches)
    return carry, ([scope.state for scope in scopes], losses)


def _run_branch(part, scope, gates, h, *args):
    """The part, or in the twin the part times the next gate. What it shares is never masked."""
    if gates is None:
        return part.fn(h, scope, *args)
    kept, rate, count = next(gates)
    old = dict(scope.state)
    if part.mixes and count is not None:
        (rows,) = jnp.nonzero(kept, size=count)
        out = jnp.zeros_like(h).at[rows].set(part.fn(h[rows], scope))
    else:
        out = part.fn(h, scope, *args)
    # Unpadded tokens have no rows, so only a gate for the whole batch applies to them.
    by_row = kept[:, None, None] if out.ndim == 3 else kept.all()
    for name, new in scope.state.items():
        scope.state[name] = jnp.where(by_row if name == "cache" else kept.any(), new, old[name])
    return jnp.where(by_row, out / (1 - rate), 0)


def random_model(rng):
    # Keys are shared only where two of these parts meet, which chance alone seldom brings about.
    sharing = {name: part._replace(odds=15) for name, part in PARTS.items() if "keys" in part.needs}
    parts = PARTS | sharing if rng.random() < 0.2 else PARTS

    def pick(options):
        return options[rng.integers(len(options))]

    def draw(table):
        odds = np.array([entry.odds for entry in table.values()])
        return str(rng.choice(list(table), p=odds / odds.sum()))

    def block(kind):
        return Block(kind, tuple(name or draw(parts) for name in SUMS[kind].parts))

    def stage():
        hands_on = rng.random() < 0.15
        kinds = ["handed_on" if hands_on else draw(SUMS) for _ in range(pick([1, 2, 2]))]
        loop = pick(["unrolled", "unrolled", "scan", "scan", "reversed scan"])
        depth = pick([1, 1, 2] if loop == "unrolled" else [1, 2, 2, 3, 3])
        wrapper = pick(["", "", "", "jit", "checkpoint", "checkpoint", "dots"])
        return Stage(tuple(map(block, kinds)), depth, loop, wrapper)

    while True:
        model = Model(tuple(stage() for _ in range(pick([1, 2]))), pick(SIZES), pick([True, False]))
        # Larger models take long to compile. An indexed add may go ungated, so it is never alone.
        if len(model.sums) <= 8 and set(model.sums) != {"indexed_add"}:
            return model
