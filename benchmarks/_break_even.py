"""The branch size and the rate from which a conditional pays, on this device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import _branches, _timing

_DEPTH = 8
_SIZES = [(4, 8), (16, 16), (32, 32), (64, 64), (256, 128), (2048, 192)]
_ACCELERATOR_SIZES = [(8192, 512), (32768, 1024)]


def break_even(options: Any) -> list[dict[str, Any]]:
    """Time is linear in the kept blocks, so two points give the rate that ties with masking."""
    sizes = _SIZES + (_ACCELERATOR_SIZES if jax.default_backend() != "cpu" else [])
    rows = []
    for tokens, width in sizes[:1] if options.quick else sizes:
        params = _branches.make_params(_branches.mlp_branch, width, _DEPTH)
        x, on = _branches.normal(tokens, width), jnp.ones(_DEPTH, bool)
        ways = _branches.masked_ways() | {"kept": _branches.skipped}
        steps = {name: _branches.sgd_step(way, _branches.mlp_branch) for name, way in ways.items()}
        some = jnp.arange(_DEPTH) % 3 != 1
        _timing.check_agreement(
            {
                name: _branches.updates(params, step(params, x, some))
                for name, step in steps.items()
            },
            1e-3,
        )
        calls = {name: (step, on) for name, step in steps.items()} | {
            "dropped": (steps["kept"], ~on)
        }
        contenders = {
            name: _timing.Contender(functools.partial(step, params, x, gates))
            for name, (step, gates) in calls.items()
        }
        flops = 3 * 2 * tokens * 8 * width**2
        times = _timing.race(contenders, options.rounds, int(np.clip(1e9 / flops, 1, 100)))
        fastest = min((times[name] for name in _branches.masked_ways()), key=np.median)
        kept, dropped = (_timing.quartiles(times[name] / fastest) for name in ("kept", "dropped"))
        rate = max(kept["median"] - 1, 0) / max(kept["median"] - dropped["median"], 1e-9)
        rows.append(
            {
                "input": (tokens, width),
                "flops": flops,
                "kept": kept,
                "dropped": dropped,
                "rate": rate if rate < 1 else None,
            }
        )
    _timing.print_table(
        f"Batch gates on {_DEPTH} MLP blocks, against the fastest masking",
        ("input", "FLOPs a branch", "all kept", "all dropped", "pays above rate"),
        (
            (
                row["input"],
                f"{row['flops']:.0e}",
                _timing.spread(row["kept"]),
                _timing.spread(row["dropped"]),
                "never" if row["rate"] is None else f"{row['rate']:.2f}",
            )
            for row in rows
        ),
    )
    return rows
