"""Proves that batch gates skip, then times them against masking and a plain `lax.cond`."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from benchmarks import _branches, _proof, _timing
from benchmarks._timing import Contender
from benchmarks.peers import resnet

_DEPTH = 12
_KEPT = (12, 9, 6, 3, 0)


def proof(options: Any) -> dict[str, Any]:
    results = {
        execution: {
            "kept": _proof.passes(execution, True),
            "dropped": _proof.passes(execution, False),
            "conditional": _proof.conditional_fraction(execution),
        }
        for execution in ("skip", "mask")
    }
    _timing.print_table(
        "Passes through the branch, forward / backward",
        ("execution", "kept", "dropped", "work behind conditionals"),
        (
            (
                name,
                *(
                    f"{row[gate]['forward']} / {row[gate]['backward']}"
                    for gate in ("kept", "dropped")
                ),
                f"{row['conditional']:.0%}",
            )
            for name, row in results.items()
        ),
    )
    skip, mask = results.values()
    if skip["dropped"] or len(skip["kept"]) != 2 or skip["conditional"] != 1:
        raise SystemExit("The proof failed: a dropped branch is not skipped.")
    if len(mask["dropped"]) != 2 or mask["conditional"] != 0:
        raise SystemExit("The proof is void: its checks pass under masking too.")
    return results


def _stack(branch: Any, shape: tuple[int, ...], with_cond: bool, options: Any) -> dict[str, Any]:
    shape = (2, *shape[1:]) if options.quick else shape
    depth = 4 if options.quick else _DEPTH
    params, x = _branches.make_params(branch, shape[-1], depth), _branches.normal(*shape)
    ways = _branches.masked_ways()
    ways |= {"lax.cond": _branches.plain_cond} if with_cond else {}
    ways |= {"jaxreg": _branches.skipped}
    contenders, outputs = {}, {}
    for name, residual in ways.items():
        gates = {kept: jnp.arange(depth) * 5 % depth < kept * depth // _DEPTH for kept in _KEPT}
        step, costs = _timing.compiled(_branches.sgd_step(residual, branch), params, x, gates[9])
        outputs[name] = _branches.updates(params, step(params, x, gates[9]))
        for kept in (9,) if name.startswith("masked") else _KEPT:
            label = name if name.startswith("masked") else f"{name}, {kept / _DEPTH:.0%} kept"
            contenders[label] = Contender(functools.partial(step, params, x, gates[kept]), **costs)
    _timing.check_agreement(outputs, 1e-3)
    title = f"{depth} blocks of {branch.__name__}, input {shape}"
    return _timing.measure(title, contenders, "masked", options.rounds)


def _plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    sections = [name for name in ("conv", "mlp", "small-conv") if name in results]
    if not sections:
        return
    figure = Figure(figsize=(4 * len(sections), 3.4), layout="constrained")
    for axes, section in zip(
        figure.subplots(1, len(sections), squeeze=False)[0], sections, strict=True
    ):
        rows, fractions = results[section]["contenders"], [kept / _DEPTH for kept in _KEPT]
        axes.axhline(1, color="grey", linestyle="--", label="masked")
        for name in ("jaxreg", "lax.cond"):
            if f"{name}, 0% kept" in rows:
                ratios = [rows[f"{name}, {fraction:.0%} kept"]["ratio"] for fraction in fractions]
                low, median, high = ([r[k] for r in ratios] for k in ("low", "median", "high"))
                axes.plot(fractions, median, "o-", label=name)
                axes.fill_between(fractions, low, high, alpha=0.2)
        axes.set(title=section, xlabel="fraction of blocks active", ylabel="time / masked time")
        axes.set_ylim(0)
        axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    results, out = _timing.main(
        "skip",
        {
            "proof": proof,
            "conv": functools.partial(_stack, _branches.conv_branch, (64, 16, 16, 32), False),
            "mlp": functools.partial(_stack, _branches.mlp_branch, (32, 64, 192), True),
            "small-conv": functools.partial(_stack, _branches.conv_branch, (8, 8, 8, 32), True),
            "resnet": resnet,
        },
    )
    if importlib.util.find_spec("matplotlib"):
        _plot(results, out / "skip.png")
