"""What ranking and pruning cost: the time to decode and to score, and the memory.

python -m benchmarks.pruning [decode] [score] [memory]

The model is a decoder with a key-value cache, unrolled or scanned, which loses a quarter of its
layers. `memory` reads the process's peak from /proc, and so needs Linux with glibc. It does not
see an accelerator's memory.
"""

import argparse
import ctypes
import functools
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxreg
from benchmarks._timing import Contender, called, check_agreement, console, main, measure, stepping
from jaxreg.analysis import rank_residuals
from jaxreg.analysis._ranking import Scorer

DEPTH, HEADS, LENGTH = 8, 8, 128
KEEP = np.arange(DEPTH) % 4 != 2
TARGETS = {"decode": 1.02, "score": 1.1}


def layer(x: jax.Array, weights: Any, cache: Any, start: Any) -> tuple[jax.Array, Any]:
    qkv = (jax.nn.standardize(x) @ weights["qkv"]).reshape(*x.shape[:2], 3, HEADS, -1)
    seen = qkv[:, :, 1:]
    if cache is not None:
        seen = cache = lax.dynamic_update_slice_in_dim(cache, seen, start, axis=1)
    visible = jnp.arange(seen.shape[1]) <= start + jnp.arange(x.shape[1])[:, None]
    y = jax.nn.dot_product_attention(qkv[:, :, 0], *jnp.unstack(seen, axis=2), mask=visible)
    x = x + y.reshape(x.shape) @ weights["out"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ weights["up"]) @ weights["down"], cache


def unrolled(layers: Any, inputs: Any, state: Any = None) -> tuple[jax.Array, Any]:
    (x, start), caches = inputs, []
    for i, weights in enumerate(layers):
        x, cache = layer(x, weights, state and state[i], start)
        caches.append(cache)
    return x, caches


def scanned(stack: Any, inputs: Any, state: Any = None) -> tuple[jax.Array, Any]:
    x, start = inputs
    return lax.scan(lambda x, own: layer(x, *own, start), x, (stack, state))


def arranged(fn: Callable[..., Any], layers: list[Any]) -> Any:
    """One tree for each layer, as `fn` takes them."""
    stack = (lambda *own: np.stack(own)) if fn is scanned else None
    return jax.tree.map(jnp.array, jax.tree.map(stack, *layers) if stack else layers)


def random_layers(width: int) -> list[Any]:
    rng = np.random.default_rng(0)
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    return [
        {
            name: (rng.random((rows * width, columns * width), np.float32) - 0.5) / width**0.5
            for name, (rows, columns) in shapes.items()
        }
        for _ in range(DEPTH)
    ]


def tokens(count: int, width: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(1).normal(size=(1, count, width)), jnp.float32)


def loss(fn: Callable[..., Any], params: Any, x: jax.Array) -> jax.Array:
    return jnp.mean(fn(params, (x, 0))[0] ** 2)


def judged(section: str, result: dict[str, Any], ours: str) -> dict[str, Any]:
    is_met = result["contenders"][ours]["ratio"]["median"] <= TARGETS[section]
    console.print(f"The target of {TARGETS[section]} is {'met' if is_met else 'MISSED'}.")
    return result


def decoding(fn: Callable[..., Any], params: Any, cache: Any, inputs: Any) -> Contender:
    def step(cache: Any, batch: Any) -> Any:
        return fn(*batch, state=cache)[::-1]

    return stepping(jax.jit(step, donate_argnums=0), cache, (params, inputs))


def decode(options: argparse.Namespace) -> dict[str, Any]:
    width, results = 32 if options.quick else 512, {}
    layers, inputs = random_layers(width), (tokens(1, width), jnp.array(5))
    empty = np.zeros((1, LENGTH, 2, HEADS, width // HEADS), np.float32)
    for fn in (unrolled, scanned):
        params, cache = arranged(fn, layers), arranged(fn, [empty] * DEPTH)
        ours = jaxreg.prune_residuals(fn, params, inputs, keep=KEEP, group=2, state=cache)
        kept = [layers[i] for i in np.flatnonzero(KEEP)]
        contenders = {
            "by hand": decoding(fn, arranged(fn, kept), arranged(fn, [empty] * len(kept)), inputs),
            "pruned": decoding(*ours, inputs),
            "whole": decoding(fn, params, cache, inputs),
        }
        check_agreement({name: contenders[name].run()[1:] for name in ("by hand", "pruned")}, 1e-5)
        result = measure(f"One token, {fn.__name__}", contenders, "by hand", options.rounds, 5)
        results[fn.__name__] = judged("decode", result, "pruned")
    return results


def score(options: argparse.Namespace) -> dict[str, Any]:
    width, results = 32 if options.quick else 512, {}
    layers, x = random_layers(width), tokens(LENGTH, width)
    for fn in (unrolled, scanned):
        params = arranged(fn, layers)
        scorer = Scorer(functools.partial(loss, fn, params), [x], where=None, group=2)
        contenders = {
            "ungated": called(functools.partial(loss, fn), params, x),
            "all kept": Contender(functools.partial(scorer, np.ones(DEPTH, bool))),
            "one removed": Contender(functools.partial(scorer, np.arange(DEPTH) != 3)),
        }
        check_agreement({name: [contenders[name].run()] for name in ("ungated", "all kept")}, 1e-4)
        result = measure(f"One score, {fn.__name__}", contenders, "ungated", options.rounds)
        # In a deep model, a candidate has nearly all the layers.
        results[fn.__name__] = judged("score", result, "all kept")
    return results


def added_bytes(work: Callable[[], Any]) -> tuple[int, Any]:
    """How far the process's resident memory rises during `work()`, and its result."""

    def resident(field: str) -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed would be used again, unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, result = resident("VmRSS"), jax.block_until_ready(work())
    return resident("VmHWM") - before, result


def size(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def memory(options: argparse.Namespace) -> dict[str, Any]:
    width, results = 32 if options.quick else 1536, {}
    layers, x = random_layers(width), tokens(4, width)
    for fn in (unrolled, scanned):
        params = jax.block_until_ready(arranged(fn, layers))
        own = functools.partial(loss, fn, params)
        ranking, _ = added_bytes(functools.partial(rank_residuals, own, [x], remove=1, group=2))
        prune = functools.partial(jaxreg.prune_residuals, fn, params, (x, 0), keep=KEEP, group=2)
        pruning, (_, small) = added_bytes(prune)
        shares = {"ranking": ranking, "pruning": pruning, "result": size(small)}
        results[fn.__name__] = shares = {k: v / size(params) for k, v in shares.items()}
        console.print(
            f"{fn.__name__}, {size(params) / 1e6:.0f} MB of weights. The peak rises by "
            "{ranking:.2f} of that while ranking, and by {pruning:.2f} while pruning, of which "
            "{result:.2f} is the result. The compiler's memory counts too.".format(**shares)
        )
        is_met = max(shares["ranking"], shares["pruning"] - shares["result"]) < 0.5
        console.print(f"The target of no second copy is {'met' if is_met else 'MISSED'}.")
        del params, own, prune, small
    return results


if __name__ == "__main__":
    main("pruning", {"decode": decode, "score": score, "memory": memory})
