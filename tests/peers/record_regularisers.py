"""Records what the regularisers and norms of PyTorch, torchvision and timm compute.

python -m tests.peers.record_regularisers     (needs the peers extra; rewrites its fixture)
"""

from pathlib import Path

import numpy as np
import timm.data
import timm.layers
import torch
import torchvision
from torchvision.transforms import v2

DRAWS = 2000


def deterministic():
    x, cotangent = torch.randn(2, 4, 3, 4) + 2, torch.randn(2, 4, 3, 4)
    scale, adaptive = torch.randn(4), torch.randn(2, 1, 1, 4)
    call, functional = torch.func.functional_call, torch.nn.functional
    cases = {
        "layer_scale": (lambda x, s: call(timm.layers.LayerScale(4), {"gamma": s}, x), scale),
        "group": (lambda x, s: functional.group_norm(x, 2, s, s), scale),
        "gemma": (lambda x, s: functional.rms_norm(x, (4,), 1 + s, 1e-6), scale),
        "adaptive": (lambda x, s: functional.layer_norm(x, (4,)) * (1 + s) + s, adaptive),
    }
    record = {"x": x, "cotangent": cotangent, "scale": scale, "adaptive": adaptive}
    for name, (fn, operand) in cases.items():
        y, pullback = torch.func.vjp(fn, x, operand)
        parts = zip(("y", "dx", "dscale"), (y, *pullback(cotangent)), strict=True)
        record |= {f"{name}.{part}": value for part, value in parts}
    return record


def dropping():
    tokens = torch.arange(8.0)[None, :, None].expand(DRAWS, 8, 1)
    record = {"tokens": timm.layers.PatchDropout(0.6, 1, ordered=True)(tokens)[..., 0].byte()}
    blocks = {
        "2d": torchvision.ops.drop_block2d(torch.ones(DRAWS, 2, 7, 6), 0.3, 3),
        "3d": torchvision.ops.drop_block3d(torch.ones(DRAWS, 2, 4, 5, 4), 0.3, 3),
        # With blocks of one pixel, timm's and torchvision's differ only in sharing the mask.
        "timm": timm.layers.drop_block_2d(torch.ones(DRAWS, 2, 7, 6), 0.3, 1),
    }
    for name, y in blocks.items():
        record[f"{name}.places"] = (y == 0).float().mean((0, 1))
        record[f"{name}.shared"] = (y == 0).all(1).float().mean()
        record[f"{name}.values"] = y.unique()
    return record


def mixing():
    """How much of image 1, and of label 1, each draw puts into example 0."""
    x, labels = torch.arange(2.0)[:, None, None, None].expand(2, 1, 12, 16), torch.arange(2)
    options = {"label_smoothing": 0, "num_classes": 2}
    mixers = {
        "mixup": v2.MixUp(alpha=0.8, num_classes=2),
        "mixup.timm": timm.data.Mixup(0.8, 0, **options),
        "cutmix": v2.CutMix(alpha=0.8, num_classes=2),
    }
    record = {}
    for name, mixer in mixers.items():
        draws = [mixer(x.clone(), labels) for _ in range(DRAWS)]
        record[f"{name}.places"] = torch.stack([y[0, 0] for y, _ in draws]).mean(0)
        record[f"{name}.labels"] = torch.stack([soft[0, 1] for _, soft in draws])
    return record


def everything():
    torch.manual_seed(0)
    np.random.seed(0)  # timm's Mixup draws from NumPy.
    record = deterministic() | dropping() | mixing()
    return {name: value.detach().numpy() for name, value in record.items()}


if __name__ == "__main__":
    np.savez_compressed(Path(__file__).parents[1] / "fixtures/regularisers.npz", **everything())
