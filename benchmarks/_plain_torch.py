"""The plain models in PyTorch, on the same weights, skipping as PyTorch does best.

A batch gate is an `if`. A subset is gathered, and added back with `index_add`, as in DINOv2.
Attention is fused, with one projection for queries, keys and values. Images are channels last.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional as F

from benchmarks._plain_models import ResNet, Transformer
from benchmarks._plain_steps import LEARNING_RATE, MOMENTUM, Model
from benchmarks._torch_peers import DEVICE, finish

Layer = Callable[[torch.Tensor], torch.Tensor]
# add(index of the gate, branch, x) -> x + gate * branch(x)
Add = Callable[[int, Layer, torch.Tensor], torch.Tensor]
Network = Callable[[torch.Tensor, Add], torch.Tensor]


class _Layers:
    """Makes layers from Flax's arrays. They keep float32 weights, and compute in `x`'s dtype."""

    def __init__(self) -> None:
        self.weights: list[torch.Tensor] = []

    def weight(self, array: np.ndarray) -> torch.Tensor:
        value = torch.tensor(np.ascontiguousarray(array), device=DEVICE)
        if value.ndim == 4:
            value = value.contiguous(memory_format=torch.channels_last)
        self.weights.append(value.requires_grad_())
        return value

    def dense(self, *parts: Any) -> Layer:
        """Several are joined into one, with their outputs side by side."""
        kernels = [part["kernel"].reshape(-1, part["bias"].size).T for part in parts]
        kernel = self.weight(np.concatenate(kernels))
        bias = self.weight(np.concatenate([part["bias"].ravel() for part in parts]))
        return lambda x: F.linear(x, kernel.to(x.dtype), bias.to(x.dtype))

    def convolution(self, own: Any, stride: int, padding: int) -> Layer:
        kernel = self.weight(own["kernel"].transpose(3, 2, 0, 1))
        biases = [self.weight(own["bias"])] if "bias" in own else []
        return lambda x: F.conv2d(
            x, *(w.to(x.dtype) for w in (kernel, *biases)), stride=stride, padding=padding
        )

    def batch_norm(self, own: Any) -> Layer:
        scale, bias = self.weight(own["scale"]), self.weight(own["bias"])
        mean, var = (torch.zeros(len(scale), device=DEVICE) for _ in range(2))
        return lambda x: F.batch_norm(x, mean, var, scale, bias, training=True)

    def layer_norm(self, own: Any) -> Layer:
        scale, bias = self.weight(own["scale"]), self.weight(own["bias"])
        return lambda x: F.layer_norm(x, x.shape[-1:], scale.to(x.dtype), bias.to(x.dtype), 1e-6)


def _resnet(model: ResNet, params: Any, make: _Layers) -> Network:
    def conv_norm(index: int) -> Layer:
        own = params[f"Conv_{index}"]
        inputs, outputs = own["kernel"].shape[2:]
        convolution = make.convolution(own, 2 if outputs == 2 * inputs else 1, 1)
        norm = make.batch_norm(params[f"BatchNorm_{index}"])
        return lambda x: norm(convolution(x))

    def block(index: int) -> Layer:
        first, second = conv_norm(2 * index + 1), conv_norm(2 * index + 2)
        return lambda x: second(F.relu(first(x), inplace=True))

    stem, head = conv_norm(0), make.dense(params["Dense_0"])
    branches = [block(index) for index in range(3 * model.blocks)]

    def network(x: torch.Tensor, add: Add) -> torch.Tensor:
        x = F.relu(stem(x), inplace=True)
        gates = itertools.count()
        for index, branch in enumerate(branches):
            if index and index % model.blocks == 0:
                shortcut = F.pad(F.avg_pool2d(x, 2), (0, 0, 0, 0, 0, x.shape[1]))
                total = branch(x) + shortcut.contiguous(memory_format=torch.channels_last)
            else:
                total = add(next(gates), branch, x)
            # After a dropped branch, the stream has been through a ReLU already.
            x = x if total is x else F.relu(total, inplace=True)
        return head(x.mean((2, 3)))

    return network


def _transformer(model: Transformer, params: Any, make: _Layers) -> Network:
    def attention(own: Any) -> Layer:
        norm, out = make.layer_norm(own["LayerNorm_0"]), make.dense(own["attention"]["out"])
        qkv = make.dense(*(own["attention"][name] for name in ("query", "key", "value")))

        def branch(x: torch.Tensor) -> torch.Tensor:
            parts = qkv(norm(x)).reshape(*x.shape[:2], 3, model.heads, -1).unbind(2)
            mixed = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts))
            return out(mixed.transpose(1, 2).reshape(x.shape))

        return branch

    def feed_forward(own: Any) -> Layer:
        norm = make.layer_norm(own["LayerNorm_1"])
        up, down = make.dense(own["Dense_0"]), make.dense(own["Dense_1"])
        return lambda x: down(F.gelu(up(norm(x)), approximate="tanh"))

    embed = make.convolution(params["Conv_0"], model.patch, 0)
    positions = make.weight(params["positions"])
    norm, head = make.layer_norm(params["LayerNorm_0"]), make.dense(params["Dense_0"])
    layers = [params[f"layer_{index}"] for index in range(model.depth)]
    branches = [part(own) for own in layers for part in (attention, feed_forward)]

    def network(x: torch.Tensor, add: Add) -> torch.Tensor:
        x = embed(x).flatten(2).transpose(1, 2) + positions.to(x.dtype)
        for index, branch in enumerate(branches):
            x = add(index, branch, x)
        return head(norm(x).mean(1))

    return network


def _adder(gates: np.ndarray, rates: np.ndarray) -> Add:
    """For one draw of the gates, whose kept rows are put on the device ahead of time."""
    rows = [torch.tensor(np.flatnonzero(gate), device=DEVICE) for gate in gates]

    def add(index: int, branch: Layer, x: torch.Tensor) -> torch.Tensor:
        scale, kept = 1 / (1 - float(rates[index])), rows[index]
        if not len(kept):
            return x
        if len(kept) == gates[index].size:
            return x.add(branch(x), alpha=scale)
        return x.index_add(0, kept, branch(x.index_select(0, kept)), alpha=scale)

    return add


def trainer(
    model: Model, params: Any, batch: Any, rates: np.ndarray, draws: Sequence[np.ndarray]
) -> tuple[Callable[[], None], tuple[float, float]]:
    """A function that trains on each draw in turn, and the first's loss and gradient norm."""
    torch.backends.cudnn.benchmark = True
    make = _Layers()
    if isinstance(model, ResNet):
        network = _resnet(model, params, make)
    else:
        network = _transformer(model, params, make)
    images = torch.tensor(batch[0].astype(np.float32), device=DEVICE).permute(0, 3, 1, 2)
    images = images.to(getattr(torch, jax.numpy.dtype(model.dtype).name))
    labels = torch.tensor(batch[1], device=DEVICE).long()
    optimizer = torch.optim.SGD(make.weights, LEARNING_RATE, MOMENTUM, fused=True)
    for weight in make.weights:  # The fused optimiser needs all of its buffers, or none.
        optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    adders = itertools.cycle([_adder(gates, rates) for gates in draws])

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(network(images, next(adders)).float(), labels)
        loss.backward()
        optimizer.step()
        return loss

    def run() -> None:
        finish(step())

    loss = step().item()
    squares = [w.grad.square().sum().item() for w in make.weights if w.grad is not None]
    return run, (loss, sum(squares) ** 0.5)
