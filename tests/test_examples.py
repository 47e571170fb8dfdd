"""A short form of each example. tests/peers runs the pretrained image models."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

from examples import (
    deit_recipe,
    linen_retrofit,
    maxtext_layers,
    pretrain_decoder,
    pretrained_gpt2,
    prune_smollm,
)
from tests.helpers import assert_close, finish, needs_four_devices, normal, start


def numbers(line):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", line)]


def test_prune_smollm_keeps_the_function_and_decodes_the_same_with_a_cache():
    shapes = {"mlp.gate_proj": (16, 8), "mlp.up_proj": (16, 8), "mlp.down_proj": (8, 16)}
    shapes |= {"input_layernorm": (8,), "post_attention_layernorm": (8,)}
    shapes |= {f"self_attn.{own}_proj": (4 if own in "kv" else 8, 8) for own in "qkvo"}
    layers = [
        {name: normal(*shape, seed=10 * i + j) for j, (name, shape) in enumerate(shapes.items())}
        for i in range(2)
    ]
    weights = {"embed_tokens": normal(50, 8), "norm": normal(8), "layers": layers}
    model, ids = prune_smollm.Llama(2, 1, 100.0, 1e-5), np.array([[3, 1, 4]])
    small = prune_smollm.without_layers(model, weights, ids, np.array([False, True]))
    assert_close(small, weights | {"layers": layers[1:]}, 0)
    new, _ = prune_smollm.generate(model, small, [3, 1, 4], 6)
    logits, _ = jax.jit(model)(small, np.array([[3, 1, 4, *new]]))
    assert logits.argmax(-1)[0, 2:-1].tolist() == new and len(set(new)) > 1


def test_pretrain_decoder(tmp_path, capsys, monkeypatch):
    monkeypatch.delitem(pretrain_decoder.RECIPES, "dense, early exit")  # One less to compile.
    monkeypatch.setattr(pretrain_decoder, "BATCH", 4)
    (text := tmp_path / "text.txt").write_text("In the beginning. " * 400)
    pretrain_decoder.main(text, tmp_path / "plot.png", depth=2, steps=20, seeds=1, stage=1.0)
    losses = [numbers(line)[0] for line in capsys.readouterr().out.splitlines()[1::2]]
    # Knowing only how often each character comes would give 2.2.
    assert len(losses) == 2 and max(losses) < 2 and (tmp_path / "plot.png").exists()


def test_linen_retrofit(capsys):
    linen_retrofit.main(depth=2, width=8, batch_size=2, length=4, steps=3)
    before, after = numbers(capsys.readouterr().out.splitlines()[0])
    assert after == pytest.approx(before, abs=0.02)


def test_gpt2_learns():
    shapes = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32)}
    shapes |= {"mlp.c_proj": (32, 8), "ln_1": (8,), "ln_2": (8,)}
    shapes = {f"h.{i}.{name}": shape for i in range(3) for name, shape in shapes.items()}
    weights = {}
    for seed, (name, shape) in enumerate(
        {**shapes, "wte": (50, 8), "wpe": (9, 8), "ln_f": (8,)}.items()
    ):
        weights[f"{name}.weight"] = normal(*shape, seed=seed)
        weights[f"{name}.bias"] = np.zeros(shape[-1], np.float32)
    gating = {"rates": [0, 0.5, 0.5], "mode": "fixed-depth", "rngs": nnx.Rngs(0)}
    model, ids = pretrained_gpt2.GPT2(weights, depth=3, heads=2, **gating), np.array([[3, 1, 4]])
    loss = jax.jit(lambda m: pretrained_gpt2.next_token_loss(nnx.view(m, deterministic=True), ids))
    before = loss(model)
    list(pretrained_gpt2.fine_tune("in a test", model, np.stack([ids] * 20)))
    assert loss(model) < before


@pytest.mark.peers
def test_published_gpt2(capsys):
    pretrained_gpt2.main()
    lines = capsys.readouterr().out.splitlines()
    assert float(lines[0].split()[-1].rstrip(".")) < 5e-3
    assert numbers(lines[-1]) < numbers(lines[1])  # The held-out loss has fallen.


def test_the_skip_benchmark_proves_and_times(tmp_path):
    output = finish(
        start(
            "-m",
            "benchmarks.skip",
            "proof",
            "small-conv",
            "--quick",
            "--rounds",
            1,
            "--out",
            tmp_path,
        )
    )
    assert "lax.cond, 75% kept" in output and (tmp_path / "skip.png").exists()


def test_deit_recipe(tmp_path, monkeypatch, capsys):
    y = np.arange(8) % 2
    x = np.full((8, 28, 28), 255, np.uint8) * y.astype(np.uint8)[:, None, None]
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_val=x, y_val=y, x_test=x, y_test=y)
    monkeypatch.setattr(deit_recipe, "BATCH", 2)  # Fewer capacities to compile.
    deit_recipe.main(str(tmp_path / "data.npz"), True, steps=60, depth=1)
    assert capsys.readouterr().out.count("accuracy 100.00%") == 3


class Scanned(nnx.Module):
    """With the traits of MaxText's Mixtral: layers on axis 1, a checkpoint, and a sown loss."""

    def __init__(self):
        shape = 8, maxtext_layers.LAYERS, 8
        self.table = nnx.Param(normal(maxtext_layers.VOCABULARY, 8))
        self.out, self.wo, self.router = (nnx.Param(normal(*shape, seed=i) / 3) for i in range(3))

    def __call__(self, tokens, positions, segments, enable_dropout):
        def whole(weight):
            return jax.lax.with_sharding_constraint(weight, jax.P())

        def layer(h, weights):
            out, wo, router = map(whole, weights)
            h = h + jax.nn.standardize(h + positions[..., None]).cumsum(1) / 9 @ out
            scores = jax.nn.softmax(h @ router)
            return h + (scores * h) @ wo, scores.mean((0, 1)).var()

        stacks = [weight[...].swapaxes(0, 1) for weight in (self.out, self.wo, self.router)]
        h, losses = jax.lax.scan(jax.checkpoint(layer), self.table[...][tokens], stacks)
        self.sow(nnx.Intermediate, "moe_lb_loss", losses)
        return jax.nn.standardize(h) @ self.table[...].T


@needs_four_devices
def test_maxtext_layers_on_a_model_of_our_own(capsys):
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), "fsdp")):
        model = Scanned()
        nnx.update(model, jax.device_put(nnx.state(model), jax.P("fsdp")))
        gated, masked = np.array(list(maxtext_layers.train(model, steps=6, stage=0.5))).T
    np.testing.assert_allclose(gated, masked, rtol=1e-4)
    report = capsys.readouterr().out
    assert gated[-1] < gated[0] and numbers(report)[0] < 0.85 and "conditional" not in report
