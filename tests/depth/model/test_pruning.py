"""`prune_residuals`, against the same models with their branches left out by hand."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxreg
from jaxreg._jax.tracing import equations
from tests.depth.model.common import W, f
from tests.helpers import KEY, assert_close, needs_four_devices, normal

DEPTH, WIDTH = 4, 4
X = normal(2, WIDTH)
STACK = {name: normal(DEPTH, WIDTH, WIDTH, seed=i) / 2 for i, name in enumerate("ab")}
KEEP = np.array([True, False, True, True])
KEPT = np.flatnonzero(KEEP)


def prune(fn, params, x=X, keep=KEEP, group=2, **options):
    return jaxreg.prune_residuals(fn, params, x, keep=keep, group=group, **options)


def block(x, w, gates=(1, 1)):
    for gate, name in zip(gates, "ab", strict=True):
        x = x + jnp.tanh(x @ w[name]) if gate else x
    return x


def at(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def unrolled(layers, x):
    return functools.reduce(block, layers, x)


def scanned(stack, x, **options):
    return lax.scan(lambda x, w: (block(x, w), None), x, stack, **options)[0]


def primitives(fn, *args, **kwargs):
    jaxpr = jax.make_jaxpr(fn)(*args, **kwargs).jaxpr
    return sorted(eqn.primitive.name for eqn in equations(jaxpr) if eqn.primitive.name != "jit")


def shapes(tree):
    return jax.tree.map(jnp.shape, tree)


def value_and_grad(fn, params, x=X):
    return jax.jit(jax.value_and_grad(lambda params: jnp.sum(fn(params, x) ** 2)))(params)


def test_an_unrolled_model_loses_the_leaves_of_its_layers():
    layers = [at(STACK, i) for i in range(DEPTH)]
    pruned, small = prune(unrolled, layers)
    assert small[1] == {"a": None, "b": None}
    by_hand, x = [layers[i] for i in KEPT], normal(3, 5, WIDTH)
    loss, gradient = value_and_grad(pruned, small, x)
    assert_close((loss, [gradient[i] for i in KEPT]), value_and_grad(unrolled, by_hand, x))
    assert primitives(pruned, small, X) == primitives(unrolled, by_hand, X)


def on_axis_one(stack, x):
    return scanned(jax.tree.map(lambda w: jnp.moveaxis(w, 1, 0), stack), x)


def flattened_and_cast(stack, x):
    return scanned(jax.tree.map(lambda w: w.reshape(-1, WIDTH, WIDTH).astype(x.dtype), stack), x)


def checkpointed(stack, x):
    return jax.jit(lambda x: lax.scan(jax.checkpoint(lambda x, w: (block(x, w), 0)), x, stack)[0])(
        x
    )


def indexed(stack, x):
    halves = lambda w: jnp.concatenate([w[:, :2], w[:, 2:]], 1)  # noqa: E731
    return unrolled([jax.tree.map(halves, at(stack, i)) for i in range(len(stack["a"]))], x)


@pytest.mark.parametrize(
    ("fn", "store"),
    [
        (scanned, lambda w: w),
        (on_axis_one, lambda w: w.swapaxes(0, 1)),
        (flattened_and_cast, lambda w: w.reshape(len(w), -1).astype(jnp.bfloat16)),
        (checkpointed, lambda w: w),
        (indexed, lambda w: w),
    ],
)
def test_a_stack_is_sliced_and_runs_as_the_model_with_fewer_layers(fn, store):
    pruned, small = prune(fn, jax.tree.map(store, STACK))
    by_hand = jax.tree.map(store, at(STACK, KEPT))
    assert_close(small, by_hand, 0)
    assert_close(value_and_grad(pruned, small), value_and_grad(fn, by_hand))
    assert primitives(pruned, small, X) == primitives(fn, by_hand, X)


def test_a_reversed_scan_counts_in_the_order_of_execution():
    fn = functools.partial(scanned, reverse=True)
    pruned, small = prune(fn, STACK)
    assert_close(small, at(STACK, KEEP[::-1]), 0)
    assert_close(pruned(small, X), fn(small, X))


def test_layers_that_are_stacked_inside_the_model():
    def fn(layers, x):
        return scanned(jax.tree.map(lambda *own: jnp.stack(own), *layers), x)

    pruned, small = prune(fn, [at(STACK, i) for i in range(DEPTH)])
    assert small[1] == {"a": None, "b": None}
    assert_close(pruned(small, X), scanned(at(STACK, KEPT), X))


@pytest.mark.parametrize(
    ("keep", "scans"),
    [("11001111", 1), ("10101010", 1), ("10110011", 0), ("00000000", 0), ("11111111", 1)],
)
def test_single_branches_leave_a_scan(keep, scans):
    keep = np.array(list(keep)) == "1"
    pruned, small = prune(scanned, STACK, keep=keep, group=None)
    want, gates = X, keep.reshape(DEPTH, 2)
    for i in range(DEPTH):
        want = block(want, at(STACK, i), gates[i])
    assert_close(jax.jit(pruned)(small, X), want)
    for name, kept in zip("ab", gates.T, strict=True):
        assert np.array_equal(small[name], STACK[name][kept]) if kept.any() else small[name] is None
    names = primitives(pruned, small, X)
    assert "cond" not in names and not any(name.startswith("jaxreg") for name in names)
    assert names.count("scan") == scans or not keep.any()


def test_nested_scans():
    def fn(stack, x):
        return lax.scan(lambda x, inner: (scanned(inner, x), None), x, stack)[0]

    nested = jax.tree.map(lambda w: w.reshape(2, 2, WIDTH, WIDTH), STACK)
    for keep, shape in (("1011", (2, 2)), ("0101", (2, 2)), ("0011", (1, 2))):
        keep = np.array(list(keep)) == "1"
        pruned, small = prune(fn, nested, keep=keep)
        assert small["a"].shape[:2] == shape
        assert_close(jax.jit(pruned)(small, X), scanned(at(STACK, keep), X))


@pytest.mark.parametrize("is_scanned", [False, True])
def test_a_scalar_after_each_layer_stays(is_scanned):
    def step(x, w, gates=(1, 1)):
        return block(x, w, gates) * w["scalar"], None

    def fn(stack, x, keep=(1,) * DEPTH):
        for i, gate in enumerate(keep):
            x, _ = step(x, at(stack, i), (gate, gate))
        return x

    stack = STACK | {"scalar": normal(DEPTH)}
    pruned, small = prune((lambda w, x: lax.scan(step, x, w)[0]) if is_scanned else fn, stack)
    assert shapes(small) == shapes(at(STACK, KEPT)) | {"scalar": (DEPTH,)}
    assert_close(pruned(small, X), fn(stack, X, KEEP))


def test_a_counter_and_the_returned_streams_count_the_removed_layers_too():
    def fn(stack, x, gates=None):
        def step(carry, own):
            (x, number), (w, gate) = carry, own
            branch = jnp.tanh(x @ w) / number
            x = x + (branch if gate is None else gate * branch)
            return (x, number + 1), x

        return lax.scan(step, (x, 1.0), (stack, gates))

    for keep in (KEEP, ~KEEP):
        pruned, small = prune(fn, STACK["a"], keep=keep, group=None)
        assert len(small) == keep.sum()
        assert_close(jax.jit(pruned)(small, X), fn(STACK["a"], X, keep))


def test_what_is_shared_or_was_never_read_is_kept():
    def fn(params, x):
        x = x + params["positions"][: len(x)]
        keys = x @ params["keys"]  # The second layer's, which the third reads too.
        for i, w in enumerate(params["own"]):
            x = x + jnp.tanh(x @ w) @ params["shared"] * (keys if i else 1)
        return params["activation"](x)

    params = {
        name: normal(WIDTH, WIDTH, seed=i) for i, name in enumerate(["keys", "shared", "head"])
    }
    params |= {"own": list(STACK["a"][:3]), "positions": normal(6, WIDTH), "activation": jnp.sin}
    pruned, small = prune(fn, params, keep=[True, False, True], group=None)
    assert (
        small["own"][1] is None and len(jax.tree.leaves(small)) == len(jax.tree.leaves(params)) - 1
    )
    x = normal(5, WIDTH)
    assert_close(pruned(small, x), fn(params | {"own": params["own"][::2]}, x))
    assert prune(fn, params, keep=[True, False, False], group=None)[1]["keys"] is None


def test_where_is_asked_once_and_sees_the_names_of_the_weights():
    def where(found):
        return found.weights.endswith("/b") and found.shape == X.shape

    layers, x = [at(STACK, i) for i in range(2)], normal(7, WIDTH)
    pruned, small = prune(unrolled, layers, keep=[False, True], group=None, where=where)
    assert_close(pruned(small, x), block(block(x, layers[0], (1, 0)), layers[1]))


def cached(x, w, cache):
    """A layer that reads all that it has been given so far."""
    keys = lax.dynamic_update_slice_in_dim(cache["keys"], (x @ w["a"])[:, None], cache["at"], 1)
    x = x + jnp.tanh(keys.sum(1)) / (1 + cache["at"])
    return x + jnp.tanh(x @ w["b"]), {"keys": keys, "at": cache["at"] + 1}


def decode_scanned(stack, x, state):
    x, caches = lax.scan(lambda x, own: cached(x, *own), x, (stack, state["layers"]))
    return x, {"layers": caches, "calls": state["calls"] + 1}


def decode_indexed(stack, x, state):
    caches = []
    for i in range(len(stack["a"])):
        x, cache = cached(x, at(stack, i), at(state["layers"], i))
        caches.append(cache)
    stacked = jax.tree.map(lambda *own: jnp.stack(own), *caches)
    return x, {"layers": stacked, "calls": state["calls"] + 1}


def decode_unrolled(layers, x, state):
    caches = []
    for w, cache in zip(layers, state["layers"], strict=True):
        x, cache = cached(x, w, cache)
        caches.append(cache)
    return x, {"layers": caches, "calls": state["calls"] + 1}


def empty_cache(rows, length, *depth):
    return {"keys": jnp.zeros((*depth, rows, length, WIDTH)), "at": jnp.zeros(depth, int)}


def decoded(fn, params, state, rows):
    step, x = jax.jit(fn), normal(rows, WIDTH)
    for _ in range(3):
        x, state = step(params, x, state=state)
    return x, jax.tree.leaves(state)


@pytest.mark.parametrize("fn", [decode_scanned, decode_indexed])
def test_a_stacked_cache_is_sliced_and_may_have_another_size(fn):
    pruned, small, state = prune(fn, STACK, state={"layers": empty_cache(2, 3, DEPTH), "calls": 0})
    assert shapes(state) == shapes({"layers": empty_cache(2, 3, 3), "calls": 0})
    state["layers"] = empty_cache(5, 6, 3)
    assert_close(decoded(pruned, small, state, 5), decoded(fn, at(STACK, KEPT), state, 5))


@pytest.mark.parametrize("keep", ["01010101", "01110110"])
def test_a_stacked_cache_keeps_the_layers_that_still_attend(keep):
    keep, full = np.array(list(keep)) == "1", {"layers": empty_cache(2, 3, DEPTH), "calls": 0}
    pruned, small, state = prune(decode_scanned, STACK, keep=keep, group=None, state=full)
    y, state = jax.jit(pruned)(small, X, state=state)
    want = X
    for i, gates in enumerate(keep.reshape(DEPTH, 2)):
        want = block(want, at(STACK, i), gates)  # With an empty cache, a layer is just this.
    assert_close(y, want)
    keys = state["layers"]["keys"]
    assert len(keys) == keep[::2].sum() if keep[::2].any() else keys is None


def test_a_removed_layer_loses_its_cache():
    layers = [at(STACK, i) for i in range(DEPTH)]
    state = {"layers": [empty_cache(2, 3)] * DEPTH, "calls": 0}
    pruned, small, state = prune(decode_unrolled, layers, state=state)
    assert state["layers"][1] == {"keys": None, "at": None}
    larger = {"layers": [empty_cache(5, 6)] * 3, "calls": 0}
    for i in KEPT:
        state["layers"][i] = empty_cache(5, 6)
    want = decoded(decode_unrolled, [layers[i] for i in KEPT], larger, 5)
    assert_close(decoded(pruned, small, state, 5), want)


def test_a_cache_that_is_all_gone_cannot_follow_the_batch_and_the_error_says_so():
    layers, state = [at(STACK, 0)], {"layers": [empty_cache(2, 3)], "calls": 0}
    pruned, small, state = prune(decode_unrolled, layers, keep=[False, True], group=1, state=state)
    x = normal(5, WIDTH)
    with pytest.raises(TypeError, match="in the place of each None"):
        pruned(small, x, state=state)
    y, _ = pruned(small, x, state=state | {"layers": [empty_cache(5, 3)]})
    assert_close(y, block(x, layers[0], (0, 1)))


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(WIDTH)(nn.BatchNorm(use_running_average=False)(x)), None


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scanned_module_loads_into_its_own_class_and_trains_on(axis):
    def fn(params, x, state, depth=DEPTH):
        axes = {"params": axis, "batch_stats": axis}
        module = nn.scan(Normed, variable_axes=axes, split_rngs={"params": True}, length=depth)()
        if params is None:
            return module.init(KEY, x, None)
        (y, _), state = module.apply(params | state, x, None, mutable="batch_stats")
        return y, state

    def trained(fn):
        def loss(params):
            y, new = fn(params, x, state=state)
            return jnp.sum(y**2), new

        return jax.jit(jax.value_and_grad(loss, has_aux=True))(small)

    x = normal(6, WIDTH)
    params = jax.jit(lambda: fn(None, x, None))()
    stats = {"batch_stats": params.pop("batch_stats")}
    pruned, small, state = prune(fn, params, group=None, state=stats)
    assert_close(small, jax.tree.map(lambda leaf: leaf.take(KEPT, axis), params), 0)
    assert_close(trained(pruned), trained(functools.partial(fn, depth=3)))


def test_state_that_is_only_written_is_sliced_too():
    def fn(stack, x, state):
        def step(x, w):
            branch = jnp.tanh(x @ w)
            return x + branch, branch.mean()

        return lax.scan(step, x, stack)

    pruned, small, state = prune(fn, STACK["a"], group=None, state=jnp.zeros(DEPTH))
    assert_close(pruned(small, X, state=state), fn(STACK["a"][KEPT], X, None))


@needs_four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sliced_weights_keep_their_sharding(kind):
    mesh, x = jax.make_mesh((4,), ("fsdp",), axis_types=(kind,)), normal(8, WIDTH)

    def fn(stack, x):
        whole = jax.reshard if kind == AxisType.Explicit else lax.with_sharding_constraint
        return on_axis_one(whole(stack, jax.P()), x)

    stack = jax.tree.map(lambda w: w.swapaxes(0, 1), STACK)
    want = value_and_grad(on_axis_one, jax.tree.map(lambda w: w[:, KEPT], stack), x)
    with jax.set_mesh(mesh):
        stack, x = jax.device_put((stack, x), jax.P("fsdp"))
        pruned, small = prune(fn, stack, x)
        assert small["a"].sharding.is_equivalent_to(stack["a"].sharding, 3)
        assert_close(value_and_grad(pruned, small, x), want)


@needs_four_devices
def test_layers_that_the_devices_do_not_divide_are_refused():
    mesh = jax.make_mesh((4,), ("stage",), axis_types=(AxisType.Auto,))
    with pytest.raises(ValueError, match=r"params\['a'\] is split .* shape \(3, 4, 4\)"):
        prune(scanned, jax.device_put(STACK, jax.NamedSharding(mesh, jax.P("stage"))))


def test_donating_the_result_leaves_the_original():
    layers = [at(STACK, i) for i in range(DEPTH)]
    _, small = prune(unrolled, layers)
    jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(small)
    assert small[0]["a"].is_deleted()
    assert_close(layers, [at(STACK, i) for i in range(DEPTH)], 0)


def test_the_weights_may_be_abstract_traced_or_numpy():
    want = at(STACK, KEPT)
    pruned, small = prune(scanned, *jax.eval_shape(lambda: (STACK, X)))
    assert shapes(small) == shapes(want)
    assert_close(pruned(want, X), scanned(want, X))
    assert_close(jax.jit(lambda stack: prune(scanned, stack)[1])(STACK), want, 0)
    assert_close(prune(scanned, jax.device_get(STACK))[1], want, 0)


def test_the_result_may_be_cast():
    layers = [at(STACK, i) for i in range(DEPTH)]
    pruned, small = prune(unrolled, layers)
    small, x = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), (small, X))
    got, want = pruned(small, x), unrolled([small[i] for i in KEPT], x)
    assert got.dtype == jnp.bfloat16 and (got == want).all()


@pytest.mark.parametrize(
    ("keep", "error", "message"),
    [
        ([True] * 8, ValueError, r"keep has shape \(8,\), but the model has 4 groups"),
        ([0, 1, 2, 3], TypeError, "keep has dtype int.*must be Boolean"),
    ],
)
def test_a_bad_keep_is_named(keep, error, message):
    with pytest.raises(error, match=message):
        prune(scanned, STACK, keep=keep)


def test_other_bad_input_is_named():
    with pytest.raises(TypeError, match="keep is traced"):
        jax.jit(lambda keep: prune(scanned, STACK, keep=keep)[1])(KEEP)
    with pytest.raises(ValueError, match="no residual sum"):
        prune(lambda w, x: x @ w, STACK["a"][0])
    pruned, small = prune(scanned, STACK)
    with pytest.raises(ValueError, match=r"params\['a'\] has shape \(4, 4, 4\).* not the original"):
        pruned(STACK, X)
    with pytest.raises(ValueError, match=r"params\['b'\] is None"):
        pruned(small | {"b": None}, X)
    with pytest.raises(ValueError, match="params does not have the structure"):
        pruned({"a": small["a"]}, X)


def test_an_input_that_takes_another_way_through_the_model_is_refused():
    def fn(stack, x):
        if len(x) == 1:
            return block(x, at(stack, 0))
        return scanned(stack, x) @ stack["a"][1] if len(x) == 3 else scanned(stack, x)

    pruned, small = prune(fn, STACK)
    with pytest.raises(ValueError, match="fn has 2 residuals on this input"):
        pruned(small, X[:1])
    with pytest.raises(ValueError, match=r"fn uses some of params\['a'\]"):
        pruned(small, normal(3, WIDTH))


def two_means(_, h, state, merge):
    a = f(h)
    h = h + a
    b = f(h, -W)
    return h + b, 0.9 * state + merge(a.mean(), b.mean())


def test_a_pruned_model_returns_its_state_though_all_of_it_is_gone():
    model = functools.partial(two_means, merge=lambda a, b: b)
    pruned, small, state = jaxreg.prune_residuals(model, {}, X, keep=[True, False], state=1.0)
    y, new = pruned(small, X, state=state)
    assert_close(y, X + f(X))
    assert state is None and new is None


def test_state_that_merges_kept_and_removed_branches_is_refused():
    model = functools.partial(two_means, merge=jnp.maximum)
    with pytest.raises(ValueError, match=r"merges the branches.* never move"):
        jaxreg.prune_residuals(model, {}, X, keep=[True, False], state=1.0)
