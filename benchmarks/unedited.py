"""Races plain Flax models through `gate_residuals` against PyTorch, on whatever device JAX has.

python -m benchmarks.unedited              # Both models.
python -m benchmarks.unedited transformer

A CPU runs small models in float32. An accelerator runs large ones, which compute in bfloat16 from
float32 weights in both frameworks, so that no matmul's precision is left to a setting.
"""

import argparse
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from benchmarks import _plain_steps, _timing
from benchmarks._plain_models import ResNet, Transformer
from benchmarks._plain_steps import Model
from benchmarks._timing import Contender

OURS, UNGATED, MASKED, TORCH = "gate_residuals", "Flax, no gates", "Flax, masked", "PyTorch"
SAME_KERNELS = "gate_residuals, masked"  # Against it, a ratio is what skipping alone saves.
_DRAWS = 15  # Odd, since every other step is not timed.
_HUANG = {"mode": "batch", "rate": 0.5, "schedule": "huang"}
# A conditional stays on the GPU only if a CUDA graph can hold all of its arms.
_GRAPHS = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,CONVOLUTION"
    ),
    "xla_gpu_graph_min_graph_size": 1,
}
Score = tuple[float, float]  # The first step's loss, and the norm of its gradient.


def resnet(options: argparse.Namespace) -> dict[str, Any]:
    """Batch gates. All contenders are given the same draws, so their work varies together."""
    model, batch_size, rates, draws = _resnet(options)
    title = f"ResNet-{6 * model.blocks + 2} of width {model.width}, batch gates, huang to 0.5"
    return _race(title, model, batch_size, rates, draws, _HUANG, options)


def graphs(options: argparse.Namespace) -> dict[str, Any]:
    """That ResNet, with no wait between steps. A wait hides part of a GPU's stall at a gate."""
    if jax.default_backend() != "gpu" and not options.quick:
        _timing.console.print("CUDA graphs need a GPU, and are left out.")
        return {}
    model, batch_size, rates, draws = _resnet(options)
    state, batch = _plain_steps.arrays(model, batch_size)
    forwards = {MASKED: _plain_steps.masked(rates), OURS: _plain_steps.gated(**_HUANG)}
    contenders, scores = {}, {}
    for name, forward in forwards.items():
        for label, flags in {name: None, f"{name}, graphs": _GRAPHS}.items():
            step = _plain_steps.train_step(model, forward, flags)
            one, scores[label] = _contender(step, state, batch, draws)
            contenders[label] = Contender(lambda one=one: [one.run() for _ in draws])
    _timing.check_agreement(scores, 0.15)
    return _timing.measure(f"{len(draws)} steps in a row", contenders, MASKED, options.rounds)


def _resnet(options: argparse.Namespace) -> tuple[ResNet, int, np.ndarray, list[np.ndarray]]:
    """The model, its batch size, its rates and the draws of its gates."""
    model, batch_size = ResNet(blocks=9, width=16), 32
    if not _is_cpu():
        model, batch_size = ResNet(blocks=4, width=128, dtype=jnp.bfloat16), 256
    if options.quick:
        model, batch_size = model.clone(blocks=2, width=8, size=16), 4
    rates = np.array(jaxreg.drop_rates(3 * model.blocks - 2, 0.5, schedule="huang"))
    draws = list(np.random.default_rng(0).random((_DRAWS, len(rates))) >= rates)
    return model, batch_size, rates, draws


def transformer(options: argparse.Namespace) -> dict[str, Any]:
    """Subsets. `gate_residuals` draws its own, and the others keep the nearest number of rows."""
    model, batch_size = Transformer(depth=12, width=192), 64
    if not _is_cpu():
        # Half of ViT-B's layers, which halves the wait for the compiler.
        model, batch_size = Transformer(6, 768, size=224, patch=16, dtype=jnp.bfloat16), 128
    if options.quick:
        model, batch_size = model.clone(depth=1, width=16, size=2 * model.patch), 8
    rates = np.array(jaxreg.drop_rates(2 * model.depth, 0.4, schedule="timm"))
    first_rows = np.arange(batch_size) < np.round(batch_size * (1 - rates))[:, None]
    random = np.random.default_rng(0)
    draws = [random.permuted(first_rows, axis=1) for _ in range(_DRAWS)]
    gating = {"mode": "subset", "rate": 0.4, "schedule": "timm"}
    title = f"Transformer of {model.depth} layers and width {model.width}, subsets, timm to 0.4"
    return _race(title, model, batch_size, rates, draws, gating, options)


def _is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _has_torch() -> bool:
    """On the same device as JAX."""
    if not _timing.has_torch():
        return False
    from benchmarks._torch_peers import DEVICE

    return _is_cpu() or DEVICE == "cuda"


def _race(
    title: str,
    model: Model,
    batch_size: int,
    rates: np.ndarray,
    draws: Sequence[np.ndarray],
    gating: dict[str, Any],
    options: argparse.Namespace,
) -> dict[str, Any]:
    state, batch = _plain_steps.arrays(model, batch_size)
    ways = {
        UNGATED: (_plain_steps.ungated, [None]),
        MASKED: (_plain_steps.masked(rates), draws),
        OURS: (_plain_steps.gated(**gating), draws if gating["mode"] == "batch" else [None]),
    }
    if _is_cpu():
        masking = {"mode": "batch" if draws[0].ndim == 1 else "row", "execution": "mask"}
        ways[SAME_KERNELS] = _plain_steps.gated(**gating | masking), draws
    contenders, scores = {}, {}
    for name, (forward, gates) in ways.items():
        step = _plain_steps.train_step(model, forward)
        contenders[name], score = _contender(step, state, batch, gates)
        _timing.console.print(f"Compiled {name} in {contenders[name].compile_seconds:.0f} s.")
        if gates is draws:
            scores[name] = score
    try:
        if _has_torch():
            from benchmarks._plain_torch import trainer

            run, scores[TORCH] = trainer(model, state["params"], batch, rates, draws)
            contenders[TORCH] = Contender(run)
        else:
            _timing.console.print("PyTorch is not installed for this device, and is left out.")
    except (ImportError, OSError, RuntimeError) as error:  # Its CUDA libraries may not suit JAX's.
        _timing.console.print(f"PyTorch failed, and is left out: {str(error)[:500]}")

    baseline = TORCH if TORCH in contenders else MASKED
    title = f"{title}, batch {batch_size}, {jnp.dtype(model.dtype).name}"
    repeats = 1 if _is_cpu() else 3
    also = [MASKED, SAME_KERNELS]
    results = _timing.measure(title, contenders, baseline, options.rounds, repeats, also)
    # The backward pass costs twice the forward pass.
    flops = 3 * batch_size * model.flops(1 - rates)
    library, speed = _fastest_blas(model.dtype, baseline == TORCH, options)
    limit = 1e3 * flops / speed
    _timing.console.print(
        f"The {flops:.3g} FLOPs that are kept, as large matmuls in {library} at {speed:.3g} a "
        f"second, take {limit:.4g} ms: {limit / results['contenders'][baseline]['ms']:.2f} of "
        f"{baseline}."
    )
    _timing.check_agreement(scores, 2e-3 if model.dtype == jnp.float32 else 0.15)
    return results | {"limit": {"ms": limit, "flops": flops, "library": library}}


def _contender(step: Any, state: Any, batch: Any, draws: Sequence[Any]) -> tuple[Contender, Score]:
    """It trains its own copy of the state, on each draw in turn."""
    state, batch, draws = jax.device_put(jax.tree.map(np.copy, (state, batch, list(draws))))
    executable, costs = _timing.compiled(step, state, batch, draws[0])
    gates = itertools.cycle(draws)

    def run() -> jax.Array:
        nonlocal state
        state, loss = executable(state, batch, next(gates))
        return loss  # A program's results are ready together.

    loss = float(run())
    # After one step, the momentum is the gradient.
    squares = [np.square(np.array(leaf)).sum() for leaf in jax.tree.leaves(state["momentum"])]
    return Contender(run, **costs), (loss, float(np.sqrt(sum(squares))))


def _fastest_blas(dtype: Any, with_torch: bool, options: argparse.Namespace) -> tuple[str, float]:
    """The library that multiplies large matrices fastest, and its best FLOPs a second."""
    side = 64 if options.quick else 1536 if _is_cpu() else 8192
    matrix = np.random.default_rng(0).standard_normal((side, side), np.float32)
    left, right = jnp.asarray(matrix, dtype), jnp.asarray(matrix.T, dtype)
    products = {"XLA": _timing.called(jnp.matmul, left, right)}
    if with_torch:
        import torch

        from benchmarks._torch_peers import finish, tensor

        theirs = tensor(matrix).to(getattr(torch, jnp.dtype(dtype).name))
        products["PyTorch"] = Contender(lambda: finish(theirs @ theirs))
    if _is_cpu():
        products["NumPy"] = Contender(lambda: matrix @ matrix)
    # One at a time, since a library's threads spin after its call.
    repeats = 1 if _is_cpu() else 10
    best = {
        name: _timing.race({name: one}, 5, repeats)[name].min() for name, one in products.items()
    }
    library = min(best, key=best.__getitem__)
    return library, 2 * side**3 / best[library]


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.
    _timing.main("unedited", {"resnet": resnet, "graphs": graphs, "transformer": transformer})
