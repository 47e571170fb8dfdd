"""GPT-2 in a LayerStack, fine-tuned at fixed depth.

python examples/pretrained_gpt2.py     (needs huggingface_hub, safetensors and tokenizers<1)

If transformers and torch are installed, the logits are first compared with theirs.
"""

import functools
import importlib.util
import json
import pydoc_data.topics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax import nnx

from jaxreg.nnx import LayerNorm, LayerStack
from jaxreg.training import from_nnx, init_state, make_train_step

Weights = Mapping[str, Any]


def linear(weights: Weights, name: str) -> nnx.Linear:
    kernel = jnp.asarray(weights[f"{name}.weight"])
    layer = nnx.Linear(*kernel.shape, kernel_init=lambda *_: kernel, rngs=nnx.Rngs(0))
    layer.bias[...] = jnp.asarray(weights[f"{name}.bias"])
    return layer


def norm(weights: Weights, name: str) -> LayerNorm:
    scale, bias = (jnp.asarray(weights[f"{name}.{part}"]) for part in ("weight", "bias"))
    layer = LayerNorm(len(scale), epsilon=1e-5, rngs=nnx.Rngs(0))
    layer.scale[...], layer.bias[...] = scale, bias
    return layer


class Layer(nnx.Module):
    def __init__(self, weights: Weights, name: str, heads: int) -> None:
        self.norm1, self.norm2 = (norm(weights, f"{name}.ln_{i}") for i in (1, 2))
        self.qkv, self.out, self.up, self.down = (
            linear(weights, f"{name}.{part}")
            for part in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
        )
        self.heads = heads

    def __call__(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        x = x + scale * self.attend(self.norm1(x))
        return x + scale * self.down(nnx.gelu(self.up(self.norm2(x))))

    def attend(self, x: jax.Array) -> jax.Array:
        q, k, v = jnp.unstack(self.qkv(x).reshape(*x.shape[:2], 3, self.heads, -1), axis=2)
        return self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))


class GPT2(nnx.Module):
    """`weights` is the content of the model's safetensors file. `gating` is for `LayerStack`."""

    def __init__(self, weights: Weights, *, depth: int, heads: int, **gating: Any) -> None:
        self.tokens = nnx.Param(jnp.asarray(weights["wte.weight"]))
        self.positions = nnx.Param(jnp.asarray(weights["wpe.weight"]))
        self.stack = LayerStack([Layer(weights, f"h.{i}", heads) for i in range(depth)], **gating)
        self.norm = norm(weights, "ln_f")

    def __call__(self, ids: Any) -> jax.Array:
        x = self.tokens[...][ids] + self.positions[...][: ids.shape[1]]
        return self.norm(self.stack(x)) @ self.tokens[...].T


def next_token_loss(model: GPT2, ids: Any) -> jax.Array:
    logits = model(ids[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def fine_tune(label: str, model: GPT2, batches: np.ndarray) -> Iterator[float]:
    """Trains the stack in place, and yields the seconds of each step."""
    optimizer = optax.adam(1e-5)
    trainable = nnx.All(nnx.Param, nnx.PathContains("stack"))
    loss_fn, params, model_state = from_nnx(model, next_token_loss, trainable=trainable)
    state = init_state(jax.random.key(0), params, optimizer, model_state)
    step = make_train_step(loss_fn, optimizer).lower(state, batches[0]).compile()
    megabytes = step.memory_analysis().temp_size_in_bytes / 1e6
    print(f"A step {label} takes {megabytes:.0f} MB of temporary memory.")
    for batch in batches:
        start = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, batch))
        yield time.perf_counter() - start
    nnx.update(model, state.params, state.model_state)


def compare(name: str, model: GPT2, ids: np.ndarray) -> None:
    import torch
    import transformers

    with torch.no_grad():
        want = transformers.GPT2LMHeadModel.from_pretrained(name)(torch.tensor(ids)).logits.numpy()
    with jax.default_matmul_precision("highest"):
        got = jax.jit(lambda model: model(ids))(nnx.view(model, deterministic=True))
    error = abs(got - want).max()
    print(f"Logits up to {abs(want).max():.0f} differ from transformers' by at most {error:.1e}.")


def main(
    name: str = "openai-community/gpt2",
    text: Path | None = None,
    steps: int = 8,
    batch_size: int = 2,
    length: int = 128,
) -> None:
    """Fine-tunes on the file `text`, or else on Python's own reference manual."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    weights = {key.removeprefix("transformer."): value for key, value in stored.items()}
    depth = config["n_layer"]

    corpus = text.read_text() if text else "".join(pydoc_data.topics.topics.values())
    ids = np.array(tokenizer.encode(" ".join(corpus.split())).ids)
    rows = ids[: len(ids) - len(ids) % (length + 1)].reshape(-1, length + 1)
    if len(rows) < (needed := (steps + 1) * batch_size):
        raise SystemExit(f"The text has {len(ids)} tokens, but needs {needed * (length + 1)}.")
    rows = np.random.default_rng(0).permutation(rows)[:needed].reshape(steps + 1, batch_size, -1)
    held_out, batches = rows[0], rows[1:]

    # A quarter of the layers are dropped, but never the first or the last. Nothing is scaled.
    rates = np.pad(np.full(depth - 2, depth / 4 / (depth - 2)), 1)
    gating = {"rates": rates, "scaling": "none", "rngs": nnx.Rngs(0)}
    build = functools.partial(GPT2, weights, depth=depth, heads=config["n_head"], **gating)
    model = build(mode="fixed-depth")
    if all(map(importlib.util.find_spec, ("torch", "transformers"))):
        compare(name, model, held_out)

    score = jax.jit(next_token_loss)

    def report(when: str) -> None:
        print(f"Held-out loss {when}: {score(nnx.view(model, deterministic=True), held_out):.2f}.")

    report("before")
    masked = fine_tune("masked", build(mode="batch", execution="mask"), batches)
    fixed = fine_tune("at fixed depth", model, batches)
    # The two take turns, so that a change in the machine's speed reaches both.
    ratios = [ours / theirs for ours, theirs in zip(fixed, masked, strict=True)]
    low, median, high = np.percentile(ratios, (25, 50, 75))
    print(f"Fixed depth takes {median:.2f} of the masked time (quartiles {low:.2f}-{high:.2f}).")
    report(f"after {steps} steps")


if __name__ == "__main__":
    tyro.cli(main)
