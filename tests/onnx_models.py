"""Gated models at inference, each beside what it must equal, from Flax's layers where it can be.

As a program, it converts them into a folder. jax2onnx patches JAX and Flax, and so is kept out of
the process of the other tests.
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

import jaxreg
import jaxreg.linen
import jaxreg.nnx
from jaxreg.models import ResidualMLP

WIDTH = 8


def perturbed(variables):
    """So that no scale is 1, and no bias or running mean is 0."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda v: np.float32(v + rng.uniform(0, 0.5, v.shape)), variables)


class Unedited(nn.Module):
    layers: object

    @nn.compact
    def __call__(self, x):
        lib = self.layers
        for norm in lib.LayerNorm(), lib.RMSNorm(), lib.GroupNorm(2), lib.BatchNorm(True):
            x = x + nn.Dense(WIDTH)(norm(x))
        return x


def in_linen():
    variables = perturbed(Unedited(nn).init(jax.random.key(0), np.ones((1, 1, WIDTH), np.float32)))

    def gated(x):
        def forward(x):
            return Unedited(jaxreg.linen).apply(variables, x)

        return jaxreg.gate_residuals(None, forward, x, rate=0.2, mode="subset", deterministic=True)

    return gated, lambda x: Unedited(nn).apply(variables, x)


def nnx_branches(lib):
    rngs = nnx.Rngs(0)
    norms = [kind(WIDTH, rngs=rngs) for kind in (lib.LayerNorm, lib.RMSNorm, lib.BatchNorm)]
    norms.append(lib.GroupNorm(WIDTH, 2, rngs=rngs))
    branches = [
        nnx.Sequential(norm, nnx.Linear(WIDTH, WIDTH, rngs=rngs), lib.Dropout(0.1))
        for norm in norms
    ]
    for branch in branches:
        nnx.update(branch, perturbed(nnx.state(branch)))
        branch.eval()
    return branches


def in_nnx():
    options = {"rate": 0.2, "mode": "batch", "scaling": "original", "deterministic": True}
    gated = nnx.Sequential(*(jaxreg.nnx.Residual(b, **options) for b in nnx_branches(jaxreg.nnx)))

    flax_branches = nnx_branches(nnx)

    def plain(x):
        for branch in flax_branches:
            x = x + 0.8 * branch(x)
        return x

    return gated, plain


def in_a_stack():
    model = ResidualMLP(WIDTH, 3, depth=2, width=WIDTH, dropout=0.1, rngs=nnx.Rngs(0))
    nnx.update(model, perturbed(nnx.state(model, nnx.Param)))
    model.eval()
    model.set_attributes(rngs=None)

    def forward(x):
        return model(x[:, 0])

    return forward, forward


MODELS = {"linen": in_linen, "nnx": in_nnx, "stack": in_a_stack}

if __name__ == "__main__":
    from jax2onnx import to_onnx

    for name, build in MODELS.items():
        gated, _ = build()
        with jaxreg.using_cpu_path("off"):
            converted = to_onnx(gated, [("batch", 5, WIDTH)])
        Path(sys.argv[1], f"{name}.onnx").write_bytes(converted.SerializeToString())
