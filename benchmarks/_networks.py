"""Training steps of the reference networks and of their peers, from one set of weights."""

import functools
from contextlib import nullcontext
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks import _flax_peers
from benchmarks._branches import normal
from benchmarks._timing import Contender, check_agreement, stepping
from jaxreg.models import ResNet, Transformer
from jaxreg.training import from_nnx, init_state, make_train_step

LEARNING_RATE = 1e-3
OPTIMIZER = optax.sgd(LEARNING_RATE, 0.9)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def objective(model: Any, batch: Any, gates: Any = None) -> jax.Array:
    return cross_entropy(model(batch[0], gates=gates), batch[1])


def _flax_norm(kind: str, features: int, dtype: Any, rngs: nnx.Rngs) -> nnx.Module:
    return nnx.BatchNorm(features, momentum=0.9, rngs=rngs)


class Workload:
    """A network on 32x32 colour images: "resnet", or "transformer" with ViT-Tiny's sizes."""

    def __init__(self, name: str, depth: int, batch_size: int, *, flax_norms: bool = False) -> None:
        self.name, self.depth, self.flax_norms = name, depth, flax_norms
        self.batch = (normal(batch_size, 32, 32, 3), jnp.arange(batch_size) % 10)

    def _build(self, **gating: Any) -> Any:
        rngs = nnx.Rngs(jax.random.key(0, impl="unsafe_rbg"))
        # A branch that starts at zero would hide a peer's error from `check`.
        options = {"depth": self.depth, "zero_init": False, "rngs": rngs, **gating}
        if self.name == "transformer":
            return Transformer((32, 32, 3), 10, **options)
        with (
            mock.patch("jaxreg.models._resnet.make_norm", _flax_norm)
            if self.flax_norms
            else nullcontext()
        ):
            return ResNet(3, 10, drop_downsampling=True, **options)

    @functools.cached_property
    def _arrays(self) -> Any:
        return jax.jit(lambda: from_nnx(self._build(), objective)[1:])()

    def abstract_model(self, **gating: Any) -> Any:
        return nnx.eval_shape(lambda: self._build(**gating))

    def jaxreg_step(self, **gating: Any) -> tuple[Any, Any]:
        loss_fn = from_nnx(self.abstract_model(**gating), objective)[0]
        state = init_state(jax.random.key(0), self._arrays[0], OPTIMIZER, self._arrays[1])
        return make_train_step(loss_fn, OPTIMIZER), state

    def abstract_step(self, **gating: Any) -> tuple[Any, Any]:
        """A step and the shapes of its state, to compile a network too deep to hold."""
        loss_fn, params, model_state = from_nnx(self.abstract_model(**gating), objective)
        state = jax.eval_shape(
            lambda *arrays: init_state(jax.random.key(0), arrays[0], OPTIMIZER, arrays[1]),
            params,
            model_state,
        )
        return make_train_step(loss_fn, OPTIMIZER), state

    def jaxreg(self, **gating: Any) -> Contender:
        return stepping(*self.jaxreg_step(**gating), self.batch)

    def _peer_arrays(self, scan: bool = False) -> list[Any]:
        """Weights and statistics as plain dicts, with `blocks` in a list unless scanned."""
        trees = [nnx.to_pure_dict(state) for state in jax.device_get(self._arrays)]
        for tree in filter(None, trees):
            stacks = list(tree.pop("stacks").values()) if "stacks" in tree else [tree.pop("stack")]
            blocks = [block for stack in stacks for block in _unstacked(stack)]
            tree["blocks"] = stacks[0]["blocks"] if scan else blocks
        return jax.tree.map(jnp.array, trees)

    def _flax_loss(self, weights: Any, stats: Any, batch: Any, factors: Any, remat: str) -> Any:
        logits, stats = getattr(_flax_peers, self.name)(
            weights, stats, batch[0], factors, remat=_flax_peers.REMAT[remat]
        )
        return cross_entropy(logits, batch[1]), stats

    def flax_step(self, *, scan: bool, remat: str, **gating: Any) -> tuple[Any, Any]:
        model = self.abstract_model(**gating)
        survival = 1 - np.array(model.rates, np.float32)[:, None]
        shape = (len(survival), 1 if model.mode == "batch" else len(self.batch[1]))

        def step(state: Any, batch: Any) -> Any:
            weights, stats, opt_state, key = state
            key, gate_key = jax.random.split(key)
            factors = jax.random.bernoulli(gate_key, survival, shape) / survival
            gradient = jax.value_and_grad(self._flax_loss, has_aux=True)
            (loss, stats), grads = gradient(weights, stats, batch, factors, remat)
            updates, opt_state = OPTIMIZER.update(grads, opt_state)
            return (optax.apply_updates(weights, updates), stats, opt_state, key), loss

        weights, stats = self._peer_arrays(scan)
        return jax.jit(step, donate_argnums=0), (
            weights,
            stats,
            OPTIMIZER.init(weights),
            jax.random.key(0),
        )

    def flax_variants(self, **gating: Any) -> dict[str, Contender]:
        return {
            "Flax masked" + ", scan" * scan + remat: stepping(
                *self.flax_step(scan=scan, remat=remat, **gating), self.batch
            )
            for scan in self._scans()
            for remat in _flax_peers.REMAT
        }

    def _scans(self) -> tuple[bool, ...]:
        return (False,) if self.name == "resnet" else (False, True)

    def torch(self, style: str, **gating: Any) -> Any:
        from benchmarks._torch_peers import Peer

        return Peer(
            self.name, *self._peer_arrays(), self.batch, self.abstract_model(**gating).rates, style
        )

    def check(self, *, with_torch: bool) -> None:
        """With the same gates, all must give the same loss and gradient norm."""
        rates = np.array(self.abstract_model().rates)
        gates = np.arange(len(rates)) % 3 != 1
        rows = np.repeat(gates[:, None], len(self.batch[1]), 1)

        def score(loss_fn: Any, weights: Any, *args: Any) -> Any:
            # On a CPU, the default is already float32, and is what the kernels are timed with.
            with jax.default_matmul_precision(
                None if jax.default_backend() == "cpu" else "highest"
            ):
                (loss, _), grads = jax.jit(jax.value_and_grad(loss_fn, has_aux=True))(
                    weights, *args
                )
            return loss, np.sqrt(
                sum(np.square(g).sum() for g in jax.device_get(jax.tree.leaves(grads)))
            )

        def ours(gates: Any, **gating: Any) -> Any:
            loss_fn = from_nnx(
                self.abstract_model(**gating), functools.partial(objective, gates=gates)
            )[0]
            return score(loss_fn, *self._arrays, jax.random.key(0), self.batch)

        def flax(gates: Any, scan: bool) -> Any:
            loss_fn = functools.partial(self._flax_loss, remat=", remat" * scan)
            factors = gates.reshape(len(rates), -1) / (1 - rates[:, None])
            return score(loss_fn, *self._peer_arrays(scan), self.batch, factors)

        results = {
            "jaxreg": ours(gates),
            **{f"Flax, scan={s}": flax(gates, s) for s in self._scans()},
        }
        for style in ("masked", "if") if with_torch else ():
            results[f"PyTorch {style}"] = self.torch(style).loss_and_gradient_norm(gates)
        check_agreement(results, 2e-3)
        if self.name == "transformer":
            rows = np.random.default_rng(0).random(rows.shape) > 0.4
            skipping = ours(rows, mode="row", execution="skip")
            check_agreement({"jaxreg row skip": skipping, "Flax": flax(rows, True)}, 2e-3)


def _unstacked(stack: Any) -> list[Any]:
    if "blocks" not in stack:
        return [stack]
    leaves, tree = jax.tree.flatten(stack["blocks"])
    return [tree.unflatten(own) for own in zip(*leaves, strict=True)]
