"""The time to trace and compile a step through `gate_residuals`, against the model with no gates.

python -m benchmarks.compiling unrolled   # For whatever device JAX has.
python -m benchmarks.compiling scanned    # For JAX's accelerator, or else for an H100.
"""

import argparse
import time
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import _h100, _plain_steps, _timing
from benchmarks._plain_models import Transformer
from jaxreg.analysis._hlo import heavy_operations
from jaxreg.analysis._skip_report import expected_flops

RATE = 0.4  # On the timm schedule, which keeps 0.8 of the branches' work.
UNGATED = "no gates"


def unrolled(options: argparse.Namespace) -> dict[str, Any]:
    model = Transformer(depth=2, width=16, size=8) if options.quick else Transformer(24, 192)
    title = f"An unrolled transformer of {model.depth} layers"
    return _race(title, model, jax.devices()[0], ("batch", "subset"))


def scanned(options: argparse.Namespace) -> dict[str, Any]:
    model = Transformer(12, 768, size=224, patch=16, is_scanned=True, dtype=jnp.bfloat16)
    title, device = "A scanned ViT-B", jax.devices()[0]
    if options.quick:
        title, model = "A tiny scanned ViT", model.clone(depth=2, width=16, size=32)
    elif device.platform == "cpu":
        device = _h100.absent_devices()[0]
    return _race(title, model, device, ("subset",))


def _race(title: str, model: Transformer, device: Any, modes: tuple[str, ...]) -> dict[str, Any]:
    """Each is compiled once, since a GPU remembers how it tuned a matmul."""
    sharding = NamedSharding(Mesh([device], "one"), PartitionSpec())

    def costs(model: Transformer, forward: _plain_steps.Forward) -> dict[str, float]:
        inputs = jax.tree.map(
            lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding),
            _plain_steps.shapes(model, 128),
        )
        jax.clear_caches()
        start, processor = time.perf_counter(), time.process_time()
        lowered = _plain_steps.train_step(model, forward).lower(*inputs, None)
        tracing = time.perf_counter() - start
        executable = lowered.compile()
        return {
            "seconds": time.perf_counter() - start,
            "tracing": tracing,
            "processor": time.process_time() - processor,
            "flops": expected_flops(heavy_operations(executable.as_text())),
        }

    # The first compilation also starts the compiler.
    costs(Transformer(depth=1, width=8, size=4, dtype=model.dtype), _plain_steps.ungated)
    rows = {UNGATED: costs(model, _plain_steps.ungated)}
    for mode in modes:
        rows[mode] = costs(model, _plain_steps.gated(mode=mode, rate=RATE, schedule="timm"))

    def cells(row: dict[str, float]) -> list[str]:
        seconds = (f"{row[name]:.1f}" for name in ("seconds", "tracing", "processor"))
        ratios = (row[name] / rows[UNGATED][name] for name in ("seconds", "processor", "flops"))
        return [*seconds, *(f"{ratio:.3g}" for ratio in ratios)]

    _timing.print_table(
        f"{title}, batch 128, timm to {RATE}, compiled for {device.device_kind}",
        ("gates", "s", "tracing s", "processor s", "ratio", "processor ratio", "work"),
        ((name, *cells(row)) for name, row in rows.items()),
    )
    return rows


if __name__ == "__main__":
    _h100.allow_missing_driver()
    _timing.main("compiling", {"unrolled": unrolled, "scanned": scanned})
