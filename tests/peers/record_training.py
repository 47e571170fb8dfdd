"""Records what PyTorch's optimisers do with dropped blocks, and what `update_bn` measures.

python -m tests.peers.record_training     (needs torch; rewrites tests/fixtures/peers-training.npz)
"""

from pathlib import Path

import numpy as np
import torch

GATES = np.array([[1, 0, 1], [0, 0, 1], [1, 1, 0], [0, 0, 0], [1, 1, 1], [0, 1, 0]], bool)


def optimizers():
    """Three blocks, whose scales start at zero and whose first unit is dead."""
    start = {"w": torch.randn(3, 4, 4), "b": torch.randn(3, 4), "scale": torch.zeros(3, 4)}
    start["b"][:, 0] = -100
    record = {"gates": GATES, "x": torch.randn(5, 4), **start}
    makers = {
        "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),
        "nesterov": lambda p: torch.optim.SGD(
            p, 0.1, momentum=0.9, weight_decay=0.1, nesterov=True
        ),
        "adamw": lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1),
        "adamw_one_count": lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1),
    }
    for name, make in makers.items():
        blocks = [{k: v[i].clone().requires_grad_() for k, v in start.items()} for i in range(3)]
        optimizer, history = make([p for block in blocks for p in block.values()]), []
        for step, gates in enumerate(GATES):
            optimizer.zero_grad()
            x = record["x"].clone().requires_grad_()
            for gate, p in zip(gates, blocks, strict=True):
                x = x + p["scale"] * torch.relu(x @ p["w"] + p["b"]) if gate else x
            x.square().mean().backward()
            if name == "adamw_one_count":
                count_every_step(optimizer, step)
            optimizer.step()
            history.append({k: torch.stack([p[k] for p in blocks]).detach() for k in start})
        record |= {f"{name}.{k}": torch.stack([p[k] for p in history]) for k in start}
    return record


def count_every_step(adam, step):
    for p in adam.param_groups[0]["params"]:
        state = adam.state[p]
        state["step"] = torch.tensor(float(step))
        for moment in ("exp_avg", "exp_avg_sq"):
            state.setdefault(moment, torch.zeros_like(p))


def update_bn():
    linear, first, second = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
    model, batches = (
        torch.nn.Sequential(first, linear, torch.nn.ReLU(), second),
        torch.randn(4, 6, 3),
    )
    model(batches[0] * 9)  # Statistics to forget.
    torch.optim.swa_utils.update_bn(list(batches + 2), model)
    return {
        "batches": batches + 2,
        "kernel": linear.weight.detach().T,
        "bias": linear.bias.detach(),
        "stats": np.array(
            [[n.running_mean.numpy(), n.running_var.numpy()] for n in (first, second)]
        ),
    }


def small():
    torch.manual_seed(0)
    record = optimizers() | update_bn()
    return {name: v.numpy() if torch.is_tensor(v) else v for name, v in record.items()}


if __name__ == "__main__":
    np.savez_compressed(Path(__file__).parents[1] / "fixtures/peers-training.npz", **small())
