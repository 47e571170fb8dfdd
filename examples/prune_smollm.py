"""Removes layers from SmolLM2, saves the smaller model, generates with it, and heals it.

python examples/prune_smollm.py     (needs huggingface_hub, safetensors and tokenizers<1)

The model below is a plain Llama, which knows nothing of gates.
"""

import dataclasses
import functools
import json
import pydoc_data.topics
import shutil
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro

import jaxreg
from jaxreg.analysis import rank_residuals

Weights = dict[str, Any]  # Under their published names, with a list of "layers".
Cache = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Llama:
    heads: int
    shared_heads: int
    theta: float
    epsilon: float

    def __call__(
        self, weights: Weights, ids: jax.Array, cache: Cache | None = None, start: Any = 0
    ) -> tuple[jax.Array, Cache]:
        """The logits for each next token, and the keys and values of each layer."""
        embedding, new = weights["embed_tokens"], []
        x, positions = embedding[ids], start + jnp.arange(ids.shape[1])
        for i, layer in enumerate(weights["layers"]):
            h = self.norm(x, layer["input_layernorm"])
            attended, own = self.attend(layer, h, positions, cache[i] if cache else None)
            x = x + attended
            h = self.norm(x, layer["post_attention_layernorm"])
            h = jax.nn.silu(linear(h, layer["mlp.gate_proj"])) * linear(h, layer["mlp.up_proj"])
            x = x + linear(h, layer["mlp.down_proj"])
            new.append(own)
        return linear(self.norm(x, weights["norm"]), embedding), new

    def norm(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + self.epsilon) * scale

    def attend(
        self, layer: Weights, x: jax.Array, positions: jax.Array, cache: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        shape = *x.shape[:2], -1, x.shape[2] // self.heads
        q, k, v = (linear(x, layer[f"self_attn.{own}_proj"]).reshape(shape) for own in "qkv")
        seen = jnp.stack([self.rotate(k, positions), v])
        if cache is not None:
            seen = jax.lax.dynamic_update_slice_in_dim(cache, seen, positions[0], axis=2)
        visible = jnp.arange(seen.shape[2]) <= positions[:, None]
        y = jax.nn.dot_product_attention(self.rotate(q, positions), *seen, mask=visible)
        return linear(y.reshape(x.shape), layer["self_attn.o_proj"]), seen

    def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        (first, second), half = jnp.split(x, 2, -1), x.shape[-1] // 2
        angles = positions[:, None, None] * self.theta ** (-np.arange(half) / half)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def empty_cache(self, weights: Weights, length: int) -> Cache:
        shape = 2, 1, length, self.shared_heads, len(weights["norm"]) // self.heads
        return [jnp.zeros(shape) for _ in weights["layers"]]

    def loss(self, weights: Weights, ids: jax.Array) -> jax.Array:
        logits, _ = self(weights, ids[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("...i,oi->...o", x, weight)


def load(folder: Path) -> tuple[Llama, Weights]:
    """Reads the published model, or one that `save` wrote."""
    from safetensors.flax import load_file

    config = json.loads((folder / "config.json").read_text())
    if not config["tie_word_embeddings"] or config.get("rope_scaling"):
        raise SystemExit("This Llama needs tied embeddings, and no scaling of the positions.")
    weights: Weights = {"layers": [{} for _ in range(config["num_hidden_layers"])]}
    for key, array in load_file(folder / "model.safetensors").items():
        name, holder = key.removeprefix("model.").removesuffix(".weight"), weights
        if name.startswith("layers."):
            _, number, name = name.split(".", 2)
            holder = weights["layers"][int(number)]
        holder[name] = array.astype(jnp.float32)
    fields = "num_attention_heads", "num_key_value_heads", "rope_theta", "rms_norm_eps"
    return Llama(*map(config.get, fields)), weights


def save(weights: Weights, original: Path, folder: Path) -> None:
    """In the published form, with the layers numbered anew."""
    from safetensors.flax import save_file

    named = {name: array for name, array in weights.items() if name != "layers"}
    for number, layer in enumerate(weights["layers"]):
        named |= {f"layers.{number}.{name}": array for name, array in layer.items()}
    config = json.loads((original / "config.json").read_text())
    dtype, config["num_hidden_layers"] = config["torch_dtype"], len(weights["layers"])
    folder.mkdir(parents=True)
    stored = {f"model.{name}.weight": array.astype(dtype) for name, array in named.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    shutil.copyfile(original / "tokenizer.json", folder / "tokenizer.json")


def without_layers(model: Llama, weights: Weights, ids: np.ndarray, keep: np.ndarray) -> Weights:
    """The weights of a plain model with fewer layers."""
    _, small = jaxreg.prune_residuals(model.loss, weights, ids, keep=keep, group=2)
    return small | {"layers": [layer for layer in small["layers"] if jax.tree.leaves(layer)]}


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def next_token(
    model: Llama, weights: Weights, ids: jax.Array, cache: Cache, start: int
) -> tuple[jax.Array, Cache]:
    logits, cache = model(weights, ids, cache, start)
    return logits[:, -1:].argmax(-1), cache


def generate(
    model: Llama, weights: Weights, prompt: list[int], count: int
) -> tuple[list[int], float]:
    """The likeliest next tokens, and the median seconds for one."""
    ids, cache = jnp.array([prompt]), model.empty_cache(weights, len(prompt) + count)
    tokens, seconds, start = [], [], 0
    for _ in range(count):
        before = time.perf_counter()
        ids, cache = next_token(model, weights, ids, cache, start)
        tokens.append(ids.item())
        seconds.append(time.perf_counter() - before)
        start = len(prompt) + len(tokens) - 1
    return tokens, float(np.median(seconds))


def compare_decoding(model: Llama, both: list[Weights], prompt: list[int]) -> None:
    # The two take turns, so that a change in the machine's speed reaches both.
    rounds = np.array([[generate(model, own, prompt, 16)[1] for own in both] for _ in range(7)])
    for weights, seconds in zip(both, np.median(rounds, 0), strict=True):
        size = sum(leaf.size for leaf in jax.tree.leaves(weights))
        print(
            f"{len(weights['layers'])} layers: {size / 1e6:.1f} million weights, "
            f"{seconds * 1e3:.1f} ms for a token."
        )
    low, median, high = np.percentile(rounds[:, 1] / rounds[:, 0], (25, 50, 75))
    print(f"Decoding takes {median:.2f} of the time (quartiles {low:.2f}-{high:.2f}).")


def tuned(model: Llama, weights: Weights, batches: np.ndarray, rate: float) -> Weights:
    steps = len(batches)
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, steps // 10, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Weights, state: Any, ids: jax.Array) -> tuple[Weights, Any]:
        updates, state = optimizer.update(jax.grad(model.loss)(weights, ids), state)
        return optax.apply_updates(weights, updates), state

    weights, state = jax.tree.map(jnp.copy, weights), optimizer.init(weights)
    for ids in batches:
        weights, state = jax.block_until_ready(step(weights, state, ids))
    return weights


def drawn(ids: np.ndarray, batches: int, length: int) -> np.ndarray:
    """Batches of two passages each, none of which overlap."""
    rows = ids[: len(ids) - len(ids) % (length + 1)].reshape(-1, length + 1)
    if len(rows) < 2 * batches:
        raise SystemExit("The text is too short. Pass a longer one, or fewer --steps or --tests.")
    return np.random.default_rng(0).permutation(rows)[: 2 * batches].reshape(batches, 2, -1)


def main(
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    text: Path | None = None,
    out: Path = Path("smollm-pruned"),
    remove: int = 7,
    length: int = 256,
    tests: int = 12,
    steps: int = 30,
    learning_rate: float = 2e-4,
    prompt: str = "The history of the city begins",
) -> None:
    """Ranks and tunes on the first four fifths of a text, and tests on the rest.

    Args:
      name: A model on the Hugging Face Hub, or a folder.
      text: A file in UTF-8. The default is Python's own reference manual.
      out: A new folder for the pruned model, before healing, and the ranking's plot.
      remove: The number of layers to remove.
      length: The tokens in a passage. A batch has two, and one batch ranks the layers.
      tests: The number of batches to test on.
      steps: The number of batches to tune on.
      learning_rate: Adam's, at its peak.
      prompt: The text for the models to continue.
    """
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer

    if out.exists():
        raise SystemExit(f"{out} exists. Pass another folder as --out.")
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
    (model, weights), tokenizer = load(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    corpus = text.read_text("utf-8") if text else "".join(pydoc_data.topics.topics.values())
    ids = np.array(tokenizer.encode(corpus).ids)
    first, last = np.split(ids, [len(ids) * 4 // 5])
    (choosing, *training), held_out = drawn(first, 1 + steps, length), drawn(last, tests, length)

    loss = functools.partial(model.loss, weights)
    ranking = rank_residuals(loss, [choosing], remove=remove, group=2)
    print(ranking)
    save(without_layers(model, weights, choosing, ranking.keep(remove)), folder, out)
    ranking.plot(out / "ranking.png")
    _, smaller = load(out)

    score, opening = jax.jit(model.loss), tokenizer.encode(prompt).ids

    def report(label: str, weights: Weights) -> None:
        perplexity = np.exp(np.mean([score(weights, batch) for batch in held_out]))
        continued = prompt + tokenizer.decode(generate(model, weights, opening, 24)[0])
        print(f"{label}: perplexity {perplexity:.1f}. {continued!r}", flush=True)

    depth = len(weights["layers"])
    spaced = depth * np.arange(1, remove + 1) // (remove + 1)
    report("Whole", weights)
    evenly = without_layers(model, weights, choosing, ~np.isin(range(depth), spaced))
    report(f"Without evenly spaced layers {spaced.tolist()}", evenly)
    report(f"Without the ranked layers {sorted(ranking.order)}", smaller)
    compare_decoding(model, [weights, smaller], opening)
    report("Ranked, and tuned", tuned(model, smaller, np.array(training), learning_rate))
    report("Whole, and tuned", tuned(model, weights, np.array(training), learning_rate))


if __name__ == "__main__":
    tyro.cli(main)
