import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxreg
import jaxreg.linen
from jaxreg.models import ResNet, Transformer
from jaxreg.nnx import LayerDrop, LayerStack, Residual
from jaxreg.training import decay_mask, freeze_dropped
from tests.helpers import KEY, assert_close, normal

ADAMW = optax.adamw(0.01, weight_decay=0.1)


def decayed(params, **options):
    """The paths that Optax moves when the gradient is zero."""
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), params)
    decay = optax.add_decayed_weights(1.0, mask=lambda tree: decay_mask(tree, **options))
    zeros = jax.tree.map(np.zeros_like, params)
    updates, _ = decay.update(zeros, decay.init(params), params)
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
        for path, update in jax.tree.leaves_with_path(updates)
        if update.any()
    }


def test_an_nnx_stack():
    model = nnx.eval_shape(lambda: Transformer((4, 4, 1), 3, depth=2, width=3, rngs=nnx.Rngs(0)))
    params = nnx.state(model, nnx.Param)
    inner = ["attention.qkv", "attention.out", "feed_forward.up", "feed_forward.down"]
    kernels = {f"stack.blocks.{name}.kernel" for name in inner} | {"embed.kernel"}
    assert decayed(params) == kernels | {"head.kernel", "positions"}
    assert decayed(params, spare=["positions", "head"]) == kernels
    with pytest.raises(ValueError, match=r"spare='position' names.*'positions'"):
        decay_mask(params, spare="position")


def test_stacked_linen_and_equinox_layers():
    keys = jax.random.split(KEY, 3)
    boxed = linen.with_partitioning(linen.initializers.ones, (None,))
    model = linen.Sequential([linen.LayerNorm(scale_init=boxed), linen.DenseGeneral((2, 2))])
    params = jax.eval_shape(jax.vmap(lambda key: model.init(key, jnp.ones(4))["params"]), keys)
    assert decayed(params) == {"layers_1.kernel"}

    def layer(key):
        return {"norm1": eqx.nn.LayerNorm(4), "mlp": eqx.nn.Linear(4, 4, key=key)}

    assert decayed(jax.eval_shape(jax.vmap(layer), keys)) == {"mlp.weight"}


def test_plain_names():
    spared = ["b", "b2", "b_out", "qkv_bias", "gamma_1", "layerScale", "ln1_g", "attn_norm"]
    weights = ["w", "w2", "lora_b", "upscale", "embedding", "normal"]
    params = {name: np.ones((3, 4)) for name in spared + weights}
    params |= {"pre_norm": {"kernel": np.ones((4, 4))}, "pair": (np.ones((4, 4)), np.ones(4))}
    assert decayed(params) == {*weights, "pre_norm.kernel", "pair.0"}


@pytest.mark.parametrize("has_kernel", [False, True])
def test_a_stacks_vectors_are_spared_whatever_their_names(has_kernel):
    shapes = {"A_log": (4,), "D": (4,), "mix": (4, 4)} | ({"kernel": (4, 4)} if has_kernel else {})
    matrices = {name for name, shape in shapes.items() if len(shape) == 2}

    class Block(nnx.Module):
        def __init__(self):
            for name, shape in shapes.items():
                setattr(self, name, nnx.Param(np.ones(shape)))

        def __call__(self, x, scale): ...

    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, scale):
            [self.param(name, linen.initializers.ones, shape) for name, shape in shapes.items()]
            return x

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return jaxreg.linen.LayerStack(Layer(parent=None), 4, rates=0.2, mode="batch")(
                x, deterministic=True
            )

    stack = nnx.state(LayerStack([Block() for _ in range(4)], rates=0.2, mode="batch"), nnx.Param)
    listed = {"blocks": [nnx.state(Block())] * 2}
    for params in nnx.state(Block()), listed, stack, jax.eval_shape(Model().init, KEY, np.ones(4)):
        assert {path.split(".")[-1] for path in decayed(params)} == matrices


def test_stacks_can_be_named_and_square_matrices_are_no_stack():
    params = {"layers": {"D": np.ones((3, 4)), "mix": np.ones((3, 4, 4))}, "head": np.ones((4, 2))}
    assert decayed(params, stacks="layers") == {"layers.mix", "head"}
    square = {"blocks": {"up": {"kernel": np.ones((4, 4))}, "gate": np.ones((4, 4))}}
    assert decayed(square) == {"blocks.up.kernel", "blocks.gate"}


@pytest.mark.parametrize("names", ["AB", "ab", ("lora_A", "lora_B")])
def test_both_factors_of_an_adapter_decay(names):
    assert decayed(dict(zip(names, [np.ones((4, 2)), np.ones((2, 4))], strict=True))) == set(names)


def test_nnxs_optimizer_takes_the_mask_and_the_function():
    model = nnx.Linear(1, 1, kernel_init=linen.ones, bias_init=linen.ones, rngs=nnx.Rngs(0))
    params = nnx.state(model, nnx.Param)
    for mask in decay_mask(params), decay_mask:
        optimizer = nnx.Optimizer(model, optax.adamw(1, weight_decay=0.5, mask=mask), wrt=nnx.Param)
        optimizer.update(model, jax.tree.map(jnp.zeros_like, params))
    assert (model.kernel[0, 0], model.bias[0]) == (0.25, 1)


def sgd(nesterov=False):
    return optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.9, nesterov))


def stack(blocks):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)


def test_it_matches_pytorch_step_for_step_with_zero_scales_and_dead_units(pytorch):
    start = {name: pytorch[name] for name in ("w", "b", "scale")}

    def layer(p, x, _):
        return x + p["scale"] * jax.nn.relu(x @ p["w"] + p["b"])

    def history(optimizer, params, stacked=lambda params: params):
        def loss(params, gates):
            options = {"rates": 0.5, "mode": "batch", "deterministic": False, "gates": gates}
            y = jaxreg.scan_layers(None, layer, stacked(params), pytorch["x"], **options)
            return (y**2).mean()

        def step(carry, gates):
            updates, state = optimizer.update(jax.grad(loss)(carry[0], gates), *carry[::-1])
            params = optax.apply_updates(carry[0], updates)
            return (params, state), stacked(params)

        return jax.lax.scan(step, (params, optimizer.init(params)), pytorch["gates"])[1]

    def peer(name):
        return {key: pytorch[f"{name}.{key}"] for key in start}

    blocks = [{name: value[i] for name, value in start.items()} for i in range(3)]
    assert_close(history(freeze_dropped(sgd(), stacks=""), start), peer("sgd"))
    assert_close(history(freeze_dropped(sgd(True), blocks="*"), blocks, stack), peer("nesterov"))
    # Adam differs only in its count, which PyTorch keeps for each parameter.
    assert_close(history(freeze_dropped(ADAMW, stacks=""), start), peer("adamw_one_count"))
    assert abs(peer("adamw")["scale"] - peer("adamw_one_count")["scale"]).max() > 1e-3


def moved(params, used, *model, **paths):
    """What one step changes, if only the leaves named in `used` have a gradient, in slice 0."""

    def name(path):
        return jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value")

    def gradient(path, leaf):
        grad = np.zeros(leaf.shape, np.float32)
        grad[0] = name(path) in used
        return grad

    optimizer = freeze_dropped(sgd(), *model, **paths)
    ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), params)
    run = jax.jit(lambda grads, params: optimizer.update(grads, optimizer.init(params), params))
    updates, state = jax.device_get(run(jax.tree.map_with_path(gradient, params), ones))
    assert_close(jax.tree.map(lambda momentum: -0.1 * momentum, state[1][0].trace), updates)
    return {
        name(path): "all" if update.all() else "first"
        for path, update in jax.tree.leaves_with_path(updates)
        if update.any()
    }


def under(prefix, changes):
    return {how for name, how in changes.items() if name.startswith(prefix)}


def test_the_blocks_of_an_nnx_model_are_found():
    def build(rngs):
        gate = {"rate": 0.5, "mode": "batch"}
        return nnx.Sequential(
            Residual(nnx.Linear(2, 2, rngs=rngs), shortcut=nnx.Linear(2, 2, rngs=rngs), **gate),
            LayerDrop(nnx.Linear(2, 2, rngs=rngs), **gate),
            Transformer((4, 4, 1), 3, depth=2, width=3, norm="none", rngs=rngs),
            ResNet(1, 2, depth=8, width=1, norm="none", rngs=rngs),
        )

    model = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
    used = ["layers/2/stack/blocks/attention/out/bias", "layers/3/stacks/1/second/conv/bias"]
    changes = moved(nnx.state(model, nnx.Param), used, model)
    for ungated_or_kept in ("0/shortcut", "2/embed", "2/head", "3/stem", "3/stacks/1/first"):
        assert under(f"layers/{ungated_or_kept}", changes) == {"all"}
    assert under("layers/2/stack/blocks/attention/qkv", changes) == {"first"}
    for dropped in ("0/branch", "1", "2/stack/blocks/feed_forward", "3/stacks/0", "3/stacks/2"):
        assert not under(f"layers/{dropped}", changes)


def test_linen_paths_and_parts_that_share_a_gate():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            for _ in range(2):
                x = x + linen.Dense(2)(linen.RMSNorm()(x))
            options = {"rates": 0.5, "mode": "batch", "scaling": "none", "deterministic": True}
            return jaxreg.linen.LayerStack(linen.Dense(2, name="layers"), 3, **options)(x)

    params = jax.eval_shape(Model().init, KEY, normal(1, 2))["params"]
    paths = {"blocks": [("Dense_*", "RMSNorm_*")], "stacks": "layers"}
    assert moved(params, ["RMSNorm_1/scale", "layers/bias"], **paths) == {
        **dict.fromkeys(["Dense_1/bias", "Dense_1/kernel", "RMSNorm_1/scale"], "all"),
        **dict.fromkeys(["layers/bias", "layers/kernel"], "first"),
    }


def test_masked_moments_freeze_while_counts_and_namesakes_go_on():
    params = {"w": np.ones((2, 2)), "block": {"w": np.ones((2, 2)), "b": np.ones(2)}}
    optimizer = freeze_dropped(optax.masked(optax.scale_by_adam(), decay_mask), blocks="block")
    update = jax.jit(optimizer.update)
    first = update(params, optimizer.init(params))[1]
    second = update(jax.tree.map(np.zeros_like, params), first)[1].inner_state
    assert_close(second.mu["block"]["w"], first.inner_state.mu["block"]["w"], 0)
    assert second.count == 2 and (second.mu["w"] < first.inner_state.mu["w"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs to know the blocks"),
        ({"blocks": "laye"}, "'laye', which matches no parameter.*layer/w"),
        ({"stacks": ""}, r"head \(3,\) and layer/w \(2, 3\)"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        freeze_dropped(ADAMW, **options).init({"layer": {"w": np.ones((2, 3))}, "head": np.ones(3)})


def test_a_model_with_no_gate_module_is_refused():
    for model, message in (nnx.Sequential(), "with none of these"), (linen.Dense(1), "not an NNX"):
        with pytest.raises((ValueError, TypeError), match=message):
            freeze_dropped(ADAMW, model).init({"w": np.ones(3)})


@pytest.mark.parametrize(
    "inner", [optax.MultiSteps(ADAMW, 2), optax.chain(optax.apply_every(2), ADAMW)]
)
def test_accumulation_inside_is_refused(inner):
    with pytest.raises(ValueError, match=r"MultiSteps\(freeze_dropped"):
        freeze_dropped(inner, blocks="w").init({"w": np.ones(2)})


def test_accumulation_outside_keeps_the_gradient_of_a_block_that_is_dropped_last():
    optimizer = optax.MultiSteps(freeze_dropped(optax.sgd(1.0), stacks=""), 2)
    state, update = optimizer.init(np.ones(2)), jax.jit(optimizer.update)
    for grads in np.array([[2.0, 0], [0, 0]]):
        updates, state = update(grads, state)
    assert updates.tolist() == [-1, 0]


ADAFACTOR = optax.adafactor(0.1, min_dim_size_to_factor=3)
SAM = functools.partial(optax.contrib.sam, adv_optimizer=optax.sgd(0.5))


def two_steps(optimizer, params, second):
    """The state after a step in which every block is kept, and the result of the next."""
    update = jax.jit(optimizer.update)
    first = update(params, optimizer.init(params), params)[1]
    return first, *update(second, first, params)


@pytest.mark.parametrize("inner", [ADAFACTOR, optax.novograd(0.1)], ids=["adafactor", "novograd"])
def test_moments_of_another_shape_than_their_weight_freeze(inner):
    params = {name: {"w": normal(3, 4), "b": normal(4)} for name in ("kept", "dropped")}
    grads = {"kept": params["kept"], "dropped": jax.tree.map(jnp.zeros_like, params["dropped"])}
    grads["kept"] = jax.tree.map(jnp.sin, grads["kept"])
    first, updates, second = two_steps(freeze_dropped(inner, blocks="*"), params, grads)
    _, plain_updates, plain = two_steps(inner, params, grads)
    assert_close(updates, plain_updates | {"dropped": grads["dropped"]})
    for (path, new), old, unfrozen in zip(
        jax.tree.leaves_with_path(second), *map(jax.tree.leaves, (first, plain)), strict=True
    ):
        assert_close(new, old if "dropped" in jax.tree_util.keystr(path) else unfrozen)


def test_adafactors_factors_freeze_in_one_layer_of_a_stack():
    params = {"w": normal(2, 3, 4), "b": normal(2, 4)}
    grads = jax.tree.map(lambda leaf: 2 * leaf.at[0].set(0), params)
    (first, *_), _, (second, *_) = two_steps(freeze_dropped(ADAFACTOR, stacks=""), params, grads)
    for moment, name in ("v_row", "w"), ("v_col", "w"), ("v", "b"):
        old, new = getattr(first, moment)[name], getattr(second, moment)[name]
        assert (new[0] == old[0]).all() and (new[1] > old[1]).all()


@pytest.mark.parametrize(
    ("inner", "shape", "message"),
    [
        (optax.novograd(0.1), (2, 3, 4), r"nu\['w'\] of shape \(\) for all layers"),
        (ADAFACTOR, (5, 2, 4), "for all layers"),  # It takes the layer axis for a factor.
        (ADAFACTOR, (4, 4, 4), "for all layers"),  # The same, where the shapes do not show it.
        (optax.flatten(ADAMW), (2, 3), "optax.flatten"),
        (optax.sm3(0.1), (2, 3), "SM3"),
        (optax.chain(optax.clip(1.0), SAM(ADAMW)), (2, 3), r"sam\(freeze_dropped"),
        (optax.lookahead(ADAMW, 2, 0.5), (2, 3), r"lookahead\(freeze_dropped"),
        (optax.lbfgs(), (2, 3), "L-BFGS"),
    ],
)
def test_state_that_cannot_be_frozen_is_refused(inner, shape, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(freeze_dropped(inner, stacks="").init, {"w": np.ones(shape)})


def test_sam_outside_undoes_the_ascent_of_a_block_that_is_then_dropped():
    optimizer = SAM(freeze_dropped(sgd(), stacks=""))
    params = jnp.ones(2)
    state = optimizer.init(params)
    for kept in np.array([[1, 1], [1, 0]]):
        updates, state = optimizer.update(kept * params, state, params)
        params += updates
    assert_close(params, np.array([1 - 0.1 * (1.5 + 0.1), 1]))
