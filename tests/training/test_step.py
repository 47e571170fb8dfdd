import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreg
import jaxreg.linen
from jaxreg.models import ResNet, Transformer
from jaxreg.training import from_linen, from_nnx, init_state, make_train_step
from tests.helpers import KEY, assert_close, needs_four_devices, normal

X, Y, W = normal(16, 4), normal(16, 4, seed=1), normal(4, 4)
SGD = optax.sgd(0.1, 0.9)


def least_squares(params, model_state, key, batch):
    return ((batch[0] @ params - batch[1]) ** 2).mean(), (
        model_state,
        {"draw": jax.random.uniform(key)},
    )


@pytest.mark.parametrize("accumulate", [1, 4])
def test_one_step_matches_the_closed_form(accumulate):
    state = init_state(KEY, W, SGD)
    new, metrics = make_train_step(least_squares, SGD, accumulate=accumulate)(state, (X, Y))
    error = np.asarray(X @ W - Y)
    assert_close(
        (new.params, new.step, metrics["loss"]), (W - 0.2 * X.T @ error / 64, 1, (error**2).mean())
    )
    assert state.params.is_deleted() and not W.is_deleted() and not KEY.is_deleted()


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.1),
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.chain(SGD, optax.contrib.reduce_on_plateau()),
        optax.MultiSteps(SGD, 2),
    ],
)
def test_any_optimiser_lowers_the_loss(optimizer):
    state, step, losses = (
        init_state(KEY, W, optimizer),
        make_train_step(least_squares, optimizer),
        [],
    )
    for _ in range(4):
        state, metrics = step(state, (X, Y))
        losses.append(metrics["loss"])
    assert losses[-1] < losses[0]


def half_square(w, model_state, key, batch):
    return w**2 / 2, (model_state, {})


def weights_after(steps, optimizer, start=1.0, **options):
    state, step = (
        init_state(KEY, start, optimizer),
        make_train_step(half_square, optimizer, **options),
    )
    for _ in range(steps):
        state, _ = step(state, X)
    return state.params


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("is_opaque", [False, True])
def test_sam_descends_with_the_gradient_from_after_its_ascent(is_opaque, accumulate):
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.5), opaque_mode=is_opaque)
    for optimizer in sam, optax.chain(optax.clip(10.0), sam):
        assert_close(weights_after(1 if is_opaque else 2, optimizer, accumulate=accumulate), 0.85)


def test_sophia_divides_by_the_curvature():
    options = {"b1": 0.0, "b2": 0.0, "gamma": 4.0, "weight_decay": 0.0}
    # It knows no curvature in its first step, which is clipped to 1.
    assert_close(weights_after(2, optax.contrib.sophia(0.1, **options)), 0.9 - 0.1 * 0.9 / 4)


def test_lookahead_trains_the_fast_weights():
    optimizer = optax.lookahead(optax.sgd(0.1), 2, 0.5)
    params = weights_after(3, optimizer, optax.LookaheadParams.init_synced(1.0))
    assert_close((params.slow, params.fast), (0.905, 0.905 * 0.9))
    with pytest.raises(TypeError, match=r"optax\.lookahead.*init_synced"):
        weights_after(1, optimizer)


def test_an_optimiser_of_gradients_for_each_example_is_refused():
    with pytest.raises(ValueError, match="dpsgd"):
        weights_after(1, optax.contrib.dpsgd(0.1, 1.0, 1.0, 0))


def test_keys_are_fresh_for_each_step_and_micro_batch_and_compile_once():
    def loss_fn(params, draws, key, batch):
        return params**2, (jnp.roll(draws, 1).at[0].set(jax.random.uniform(key)), {})

    step, state = (
        make_train_step(loss_fn, SGD, accumulate=2),
        init_state(KEY, 1.0, SGD, jnp.zeros(6)),
    )
    for _ in range(3):
        state, _ = step(state, X)
    assert len(set(state.model_state.tolist()) - {0}) == 6 and step._cache_size() == 1
    resumed = init_state(KEY, 1.0, SGD, jnp.zeros(6))._replace(step=jnp.int32(2))
    chex.assert_trees_all_equal(step(resumed, X)[0].model_state[:2], state.model_state[:2])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="accumulate=3"):
        make_train_step(least_squares, SGD, accumulate=3)(init_state(KEY, W, SGD), (X, Y))
    with pytest.raises(TypeError, match="loss_fn must return"):
        make_train_step(lambda p, *_: p.sum(), SGD)(init_state(KEY, W, SGD), X)


def test_linen_adaptor_trains_and_tracks_statistics():
    model = jaxreg.linen.Residual(
        nn.Sequential([nn.Dense(4), jaxreg.linen.BatchNorm(False)]),
        rate=0.3,
        mode="batch",
        deterministic=False,
    )
    loss_fn, params, stats = from_linen(
        model, model.init(KEY, X), lambda model, x: (model(x) ** 2).mean()
    )
    state, step, losses = init_state(KEY, params, SGD, stats), make_train_step(loss_fn, SGD), []
    for _ in range(30):
        state, metrics = step(state, X)
        losses.append(float(metrics["loss"]))
    dropped = np.isclose(losses, (X**2).mean())
    assert 0 < dropped.sum() < 20 and min(losses) < 0.5 * losses[dropped.argmin()]
    assert (jax.tree.leaves(state.model_state)[1] != 1).all()


def network(kind, **gating):
    rngs = nnx.Rngs(jax.random.key(0, impl="unsafe_rbg"))
    gating |= {"zero_init": False}  # Or most gradients would be zero.
    if kind == "resnet":
        return ResNet(1, 3, depth=8, width=2, drop_downsampling=True, rngs=rngs, **gating)
    return Transformer((4, 4, 1), 3, depth=2, width=6, patch=2, dropout=0.1, rngs=rngs, **gating)


def objective(model, x):
    return (model(x) ** 2).mean()


def abstract_step(mesh, **gating):
    def initial():
        _, params, model_state = from_nnx(network("resnet", **gating), objective)
        return init_state(KEY, params, SGD, model_state)

    loss_fn = from_nnx(nnx.eval_shape(lambda: network("resnet", **gating)), objective)[0]
    return make_train_step(loss_fn, SGD, mesh), jax.eval_shape(initial)


@needs_four_devices
@pytest.mark.parametrize(
    ("mode", "execution", "sharded", "platform"),
    [
        ("batch", "skip", False, "cuda"),
        ("batch", "skip", True, "tpu"),
        ("batch", "mask", False, "tpu"),
        ("row", "skip", True, "cuda"),
        ("row", "mask", False, "cuda"),
        ("subset", "skip", True, "tpu"),
    ],
)
def test_export_for_accelerators(mode, execution, sharded, platform):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,)) if sharded else None
    step, state = abstract_step(mesh, mode=mode, execution=execution)
    exported = jax.export.export(step, platforms=[platform])(
        state, jax.ShapeDtypeStruct((16, 4, 4, 1), "float32")
    )
    conditionals = exported.mlir_module().count("stablehlo.case")
    assert exported.nr_devices == (4 if sharded else 1)
    # Forward and backward for three blocks. Subset mode at a static rate needs none.
    assert conditionals == (6 if execution == "skip" and mode != "subset" else 0)


@needs_four_devices
@pytest.mark.parametrize(
    ("kind", "gating", "axis_types"),
    [
        ("resnet", {}, [AxisType.Auto, AxisType.Explicit]),
        ("transformer", {"mode": "row"}, [AxisType.Explicit]),
    ],
)
def test_meshes_give_the_one_device_result(kind, gating, axis_types):
    loss_fn = from_nnx(nnx.eval_shape(lambda: network(kind, **gating)), objective)[0]
    params, model_state = jax.jit(lambda: from_nnx(network(kind, **gating), objective)[1:])()
    results = []
    for axis_type in (None, *axis_types):
        mesh = axis_type and jax.make_mesh((4,), ("data",), (axis_type,))
        step = make_train_step(loss_fn, SGD, mesh, accumulate=2)
        state, metrics = step(
            init_state(KEY, params, SGD, model_state), np.asarray(normal(16, 4, 4, 1))
        )
        results.append(jax.device_get((state.params, state.model_state, metrics)))
    assert_close(results[1:], results[:-1], 1e-3)


@needs_four_devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_users_shardings_are_kept(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    sharding = NamedSharding(mesh, P(None, "model"))

    def loss_fn(params, model_state, key, x):
        options = {"mode": "row", "deterministic": False, "execution": "skip", "axis_name": "data"}
        y = jaxreg.residual(key, lambda x: x @ params["w"] + params["b"], x, rate=0.4, **options)
        return (y**2).mean(), (model_state, {})

    params = {"w": jax.device_put(W, sharding), "b": jnp.ones(4)}
    state, step = init_state(KEY, params, SGD), make_train_step(loss_fn, SGD, mesh)
    for _ in range(2):
        state, _ = step(state, X)
    assert state.params["w"].sharding == state.opt_state[0].trace["w"].sharding == sharding
    assert state.params["b"].sharding.is_fully_replicated and not params["w"].is_deleted()
    with pytest.raises(ValueError, match="multiple of 2"):
        step(state, X[:3])


def one_step(loss_fn, *arguments, **options):
    """The gradient at 1, and the metrics."""
    sgd = optax.sgd(1.0)
    state, metrics = make_train_step(loss_fn, sgd, **options)(init_state(KEY, 1.0, sgd), *arguments)
    return 1 - state.params, metrics


def test_a_table_is_refused_in_the_batch_and_whole_as_a_further_argument():
    def loss_fn(w, model_state, key, labels, table):
        return w * table[labels].mean(), (model_state, {})

    labels, table = np.arange(8) % 4, np.array([1.0, 10, 100, 1000])
    assert one_step(loss_fn, labels, table, accumulate=2)[0] == 277.75
    with pytest.raises(ValueError, match=r"batch\[0\] has 8, and batch\[1\] has 4"):
        one_step(lambda *args: loss_fn(*args[:3], *args[3]), (labels, table), accumulate=2)


@pytest.mark.parametrize("valid", [(1, 3), (0, 3)])
def test_weighted_micro_batches_give_the_masked_mean_of_the_whole(valid):
    def loss_fn(w, model_state, key, batch):
        x, mask = batch
        mean = (x * mask).sum() / mask.sum()
        return w * mean, (model_state, {"mean": mean})

    x, mask = np.arange(6.0).reshape(2, 3), np.arange(3) < np.array(valid)[:, None]
    got = one_step(loss_fn, (x, mask), accumulate=2, weight=lambda batch: batch[1].sum())
    assert_close(got, (x[mask].mean(), dict.fromkeys(["loss", "mean"], x[mask].mean())))
    with pytest.raises(ValueError, match=r"weight returned shape \(1, 3\)"):
        one_step(loss_fn, (x, mask), accumulate=2, weight=lambda batch: batch[1])


def test_a_batch_that_overflows_leaves_even_flaxs_statistics_alone():
    model, optimizer = nn.BatchNorm(False, momentum=0.5), optax.apply_if_finite(SGD, 3)
    x = np.array([[1], [3]], np.float16)
    loss_fn, params, stats = from_linen(model, model.init(KEY, x), lambda m, x: m(x * x).sum())
    state, step = init_state(KEY, params, optimizer, stats), make_train_step(loss_fn, optimizer)
    for batch in (x, 100 * x, x):
        state, _ = step(state, batch)
    assert_close(state.model_state["batch_stats"], {"mean": np.r_[3.75], "var": np.r_[12.25]})
