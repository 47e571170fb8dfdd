"""Trains MaxText's own Llama and Mixtral at fixed depth, beside the same model masked by hand.

    JAX_NUM_CPU_DEVICES=4 python -m examples.maxtext_layers

It needs MaxText's model code. The models are tiny, and are split over all devices with FSDP. The
drop rate rises with depth, and falls to zero over the run.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import jaxreg
import jaxreg.nnx
from jaxreg.analysis import skip_report

LAYERS, LENGTH, VOCABULARY, TOP_RATE = 8, 16, 64, 0.6
SIZES = {"base_emb_dim": 32, "base_mlp_dim": 64, "head_dim": 8, "vocab_size": VOCABULARY}
SIZES |= {"base_num_query_heads": 4, "base_num_kv_heads": 2, "base_num_decoder_layers": LAYERS}
SIZES |= {"per_device_batch_size": 2, "max_target_length": LENGTH, "max_prefill_predict_length": 4}
LOCAL = {"skip_jax_distributed_system": True, "enable_checkpointing": False, "log_config": False}
LOCAL |= {"attention": "dot_product", "dtype": "float32", "dataset_type": "synthetic"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 64}
EXPERTS |= {"load_balance_loss_weight": 0.02, "megablox": False, "sparse_matmul": False}


def forward(model: nnx.Module, tokens: jax.Array) -> jax.Array:
    positions = jnp.broadcast_to(jnp.arange(LENGTH), tokens.shape)
    return model(tokens, positions, jnp.ones_like(tokens), enable_dropout=False)


def total_loss(model: nnx.Module, logits: jax.Array, tokens: jax.Array, kept: Any) -> jax.Array:
    """The balance loss is averaged over the layers that ran."""
    loss = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()
    sown = jax.tree.leaves_with_path(nnx.pop(model, nnx.Intermediate))
    balance = [each for path, each in sown if "moe_lb_loss" in jax.tree_util.keystr(path)]
    return loss + sum((each * kept).sum() for each in balance) / kept.sum()


def gated(model: nnx.Module, tokens: jax.Array, key: jax.Array, rate: Any) -> Any:
    options = {"mode": "fixed-depth", "group": 2, "return_gates": True, "deterministic": False}
    logits, kept = jaxreg.nnx.gate_residuals(key, forward, model, tokens, rate=rate, **options)
    return total_loss(model, logits, tokens, kept), kept


def masked(model: nnx.Module, tokens: jax.Array, kept: jax.Array, rate: Any) -> Any:
    """Each branch ends in a matmul with no bias, so scaling that weight masks the branch."""
    scales = kept / (1 - rate.value * jnp.linspace(0, 1, LAYERS))
    for path, weight in nnx.iter_graph(model):
        if isinstance(weight, nnx.Param) and {"out", "wo"} & set(path):
            weight[...] *= scales.reshape(LAYERS, *[1] * (weight.ndim - 2))  # Layers are on axis 1.
    return total_loss(model, forward(model, tokens), tokens, kept), kept


def train(model: nnx.Module, steps: int, stage: float = 0.2) -> Iterator[tuple[float, float]]:
    """The loss of each step, with gates and with masks."""
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    optimizer = optax.sgd(0.1, momentum=0.9)

    @jax.jit(static_argnums=0)
    def step(loss_fn: Any, state: Any, *args: Any) -> Any:
        def objective(params: Any) -> Any:
            return loss_fn(nnx.merge(graph, params, rest, copy=True), *args)

        (loss, kept), grads = jax.value_and_grad(objective, has_aux=True)(state[0])
        updates, momentum = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), momentum), loss, kept

    ours = theirs = params, optimizer.init(params)
    for i, key in enumerate(jax.random.split(jax.random.key(0), steps)):
        starts = np.random.default_rng(i).integers(VOCABULARY, size=(2 * jax.device_count(), 1))
        tokens = jax.device_put((starts + np.arange(LENGTH)) % VOCABULARY, jax.P("fsdp"))
        rate = jaxreg.staged(TOP_RATE * (1 - i / (steps - 1)), width=stage)
        if i == 0:
            print(skip_report(step, gated, ours, tokens, key, rate))
        ours, loss, kept = step(gated, ours, tokens, key, rate)
        theirs, by_hand, _ = step(masked, theirs, tokens, kept, jaxreg.staged(rate.value, width=1))
        yield float(loss), float(by_hand)


def main() -> None:
    import maxtext
    from maxtext.configs import pyconfig
    from maxtext.models import models

    base = Path(maxtext.__path__[0]) / "configs" / "base.yml"
    for family, more in (("llama2", {}), ("mixtral", EXPERTS)):
        settings = {"run_name": "tiny", "decoder_block": family} | SIZES | LOCAL | more
        config = pyconfig.initialize(["", str(base)], **settings)
        shape = [-1 if axis == "fsdp" else 1 for axis in config.mesh_axes]
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), shape), tuple(config.mesh_axes))
        with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
            model = models.Transformer(config, mesh, None, rngs=nnx.Rngs(params=0, dropout=1))
            params = nnx.state(model, nnx.Param)
            nnx.update(model, jax.tree.map(jax.device_put, params, nnx.get_partition_spec(params)))
            losses = np.array(list(train(model, steps=50)))
        ours, by_hand = losses.T
        gap = np.abs(ours - by_hand).max()
        print(f"{family}: the loss goes from {ours[0]:.3f} to {ours[-1]:.3f}, {gap:.0e} from masks")


if __name__ == "__main__":
    main()
