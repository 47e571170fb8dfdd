"""The reference networks in PyTorch, on the same weights."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional as F

from benchmarks._timing import Contender

DEVICE = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def tensor(array: Any, grad: bool = False) -> torch.Tensor:
    return torch.tensor(np.asarray(array), device=DEVICE).requires_grad_(grad)


def _weight(path: Any, array: Any) -> torch.Tensor:
    """In PyTorch's axis order. Convolutions are stored channels last, which is its fastest."""
    value = tensor(array)
    if value.ndim == 4:
        value = value.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    elif path[-1].key == "kernel":
        value = value.T.contiguous()
    return value.requires_grad_()


def finish(result: Any) -> Any:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return result


def _dense(weights: Any, x: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weights["kernel"], weights["bias"])


def _conv_norm(weights: Any, stats: Any, x: torch.Tensor) -> torch.Tensor:
    kernel, norm, stats = weights["conv"]["kernel"], weights["norm"], stats["norm"]
    x = F.conv2d(x, kernel, stride=2 if len(kernel) == 2 * x.shape[1] else 1, padding=1)
    return F.batch_norm(x, stats["mean"], stats["var"], norm["scale"], norm["bias"], training=True)


def _resnet_branch(weights: Any, stats: Any, x: torch.Tensor) -> torch.Tensor:
    x = F.relu(_conv_norm(weights["first"], stats["first"], x))
    return _conv_norm(weights["second"], stats["second"], x)


def resnet(weights: Any, stats: Any, x: torch.Tensor, add: Callable[..., Any]) -> torch.Tensor:
    x = F.relu(_conv_norm(weights["stem"], stats["stem"], x))
    for index, (own, own_stats) in enumerate(zip(weights["blocks"], stats["blocks"], strict=True)):
        shortcut = x
        if len(own["first"]["conv"]["kernel"]) != x.shape[1]:
            shortcut = F.pad(F.avg_pool2d(x, 2), (0, 0, 0, 0, 0, x.shape[1]))
        x = F.relu(add(index, shortcut, _resnet_branch, own, own_stats, x))
    return _dense(weights["head"], x.mean((2, 3)))


def _layer_norm(weights: Any, x: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x, x.shape[-1:], weights["scale"], weights["bias"], 1e-6)


def _attention(weights: Any, x: torch.Tensor) -> torch.Tensor:
    qkv = _dense(weights["qkv"], _layer_norm(weights["norm"], x))
    q, k, v = qkv.reshape(*x.shape[:2], 3, 3, -1).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(q, k, v)
    return _dense(weights["out"], mixed.transpose(1, 2).reshape(x.shape))


def _feed_forward(weights: Any, x: torch.Tensor) -> torch.Tensor:
    hidden = F.gelu(_dense(weights["up"], _layer_norm(weights["norm"], x)), approximate="tanh")
    return _dense(weights["down"], hidden)


def transformer(weights: Any, stats: Any, x: torch.Tensor, add: Callable[..., Any]) -> torch.Tensor:
    x = F.conv2d(x, weights["embed"]["kernel"], weights["embed"]["bias"], stride=4)
    x = x.flatten(2).transpose(1, 2) + weights["positions"]
    for index, own in enumerate(weights["blocks"]):
        x = add(2 * index, x, _attention, own["attention"], x)
        x = add(2 * index + 1, x, _feed_forward, own["feed_forward"], x)
    return _dense(weights["head"], _layer_norm(weights["norm"], x).mean(1))


class Peer:
    """`style` is "masked" (times a random factor), "if" (Python skips), or "compiled" (masked)."""

    def __init__(
        self, name: str, weights: Any, stats: Any, batch: Any, rates: Any, style: str
    ) -> None:
        self.forward = {"resnet": resnet, "transformer": transformer}[name]
        self.weights, self.stats = (
            jax.tree.map_with_path(_weight, weights),
            jax.tree.map(tensor, stats),
        )
        self.x, self.y = tensor(batch[0]).permute(0, 3, 1, 2), tensor(batch[1]).long()
        self.rates, self.style = rates, style

    def _loss(self, gates: Any) -> torch.Tensor:
        def add(index: int, shortcut: torch.Tensor, branch: Any, *args: Any) -> torch.Tensor:
            rate = self.rates[index]
            if self.style == "if":
                return (
                    shortcut.add(branch(*args), alpha=1 / (1 - rate)) if gates[index] else shortcut
                )
            if gates is None:
                return shortcut + (torch.rand((), device=DEVICE) >= rate) / (1 - rate) * branch(
                    *args
                )
            return shortcut + float(gates[index]) / (1 - rate) * branch(*args)

        return F.cross_entropy(self.forward(self.weights, self.stats, self.x, add), self.y)

    def loss_and_gradient_norm(self, gates: Any) -> tuple[float, float]:
        loss = self._loss(gates)
        grads = torch.autograd.grad(loss, jax.tree.leaves(self.weights), allow_unused=True)
        return loss.item(), sum(g.square().sum().item() for g in grads if g is not None) ** 0.5

    def contender(self, learning_rate: float, draw: Callable[[], Any] | None = None) -> Contender:
        """With the style "if", `draw()` gives each step's gates. By default, independent ones."""
        optimizer = torch.optim.SGD(jax.tree.leaves(self.weights), learning_rate, 0.9, foreach=True)
        loss = torch.compile(self._loss) if self.style == "compiled" else self._loss
        random = np.random.default_rng(0)
        draw = draw or (lambda: random.random(len(self.rates)) >= self.rates)

        def run() -> None:
            optimizer.zero_grad()
            loss(draw() if self.style == "if" else None).backward()
            finish(optimizer.step())

        run()
        return Contender(run)


def _both_ways(fn: Callable[..., Any], inputs: list[Any], cotangent: Any, back: Any) -> Contender:
    def run() -> Any:
        y = fn(*inputs)
        results = finish((y.detach(), *torch.autograd.grad(y, inputs, cotangent)))
        return [back(value) for value in results]

    return Contender(run)


def layer(name: str, arrays: Any, cotangent: Any, *, rate: float, groups: int) -> dict[str, Any]:
    """Forward and backward of one layer, in each memory layout. Results are in JAX's axis order."""
    mean, var = (torch.zeros(arrays[0].shape[-1], device=DEVICE) for _ in range(2))
    fn = {
        "dropout": lambda x: F.dropout(x, rate),
        "batch": lambda x, *affine: F.batch_norm(x, mean, var, *affine, training=True),
        "group": lambda x, *affine: F.group_norm(x, groups, *affine, 1e-6),
        "layer": lambda x, *affine: F.layer_norm(x, x.shape[-1:], *affine, 1e-6),
        "rms": lambda x, scale: F.rms_norm(x, x.shape[-1:], scale, 1e-6),
    }[name]

    def in_layout(layout: Any) -> Contender:
        def image(array: Any) -> torch.Tensor:
            value = tensor(array)
            if value.ndim == 4:
                value = value.permute(0, 3, 1, 2).contiguous(memory_format=layout)
            return value

        inputs = [image(array).requires_grad_() for array in arrays]
        return _both_ways(
            fn, inputs, image(cotangent), lambda v: v.permute(0, 2, 3, 1) if v.ndim == 4 else v
        )

    contenders = {"PyTorch": in_layout(torch.channels_last)}
    if arrays[0].ndim == 4:
        contenders["PyTorch, channels first"] = in_layout(torch.contiguous_format)
    return contenders


def convolution(x: Any, w: Any, cotangent: Any, stride: int) -> Contender:
    """Forward and both gradients, channels last. Results are in PyTorch's axis order."""
    w = tensor(w).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    x, cotangent = (tensor(array).permute(0, 3, 1, 2) for array in (x, cotangent))
    return _both_ways(
        lambda x, w: F.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2),
        [x.requires_grad_(), w.requires_grad_()],
        cotangent,
        lambda value: value,
    )
