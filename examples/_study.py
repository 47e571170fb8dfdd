"""What the two studies share: the training loop, the clock, tuning, and the final test."""

import dataclasses
import functools
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxreg.analysis import Comparison, compare


class Net(NamedTuple):
    """All that a compiled step depends on."""

    depth: int
    mode: str = "batch"
    rate: float = 0.0
    dropout: float = 0.0

    def __str__(self) -> str:
        gates = f" {self.mode}={self.rate}" if self.rate else ""
        return f"depth={self.depth}{gates}" + (f" dropout={self.dropout}" if self.dropout else "")


class Trial(NamedTuple):
    net: Net
    steps: int
    learning_rate: float

    def __str__(self) -> str:
        return f"{self.net} steps={self.steps} lr={self.learning_rate}"


def optimizer(learning_rate: float) -> optax.GradientTransformation:
    return optax.adamw(learning_rate, b2=0.99, weight_decay=0.1)


@dataclasses.dataclass
class Study:
    """A task, and the folder for its results. `state` is whatever a model holds beside `params`."""

    init: Callable[[Net, np.random.Generator], tuple[Any, Any]]  # -> params, state
    loss: Callable[..., tuple[jax.Array, Any]]  # params, state, key, batch, net -> loss, state
    batches: Callable[[np.random.Generator], Iterator[Any]]
    score: Callable[[Any, Any, Net, str], dict[str, float]]  # params, state, net, split
    scoring: dict[str, Any]  # Arguments of `compare`.
    out: Path
    step_seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        # The learning rate is traced, so trials that share a `Net` share a compiled step.
        @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
        def step(net: Net, carry: Any, batch: Any, learning_rate: float) -> Any:
            params, state, moments, key = carry
            key, own = jax.random.split(key)
            grads, state = jax.grad(self.loss, has_aux=True)(params, state, own, batch, net)
            updates, moments = optimizer(learning_rate).update(grads, moments, params)
            return optax.apply_updates(params, updates), state, moments, key

        self.step = step

    def training(self, trial: Trial, seed: int) -> Iterator[Any]:
        """Yields after each step. The rate rises for a tenth of the run, then falls to zero."""
        weights, order = np.random.default_rng(seed).spawn(2)
        params, state = jax.device_put(self.init(trial.net, weights))
        carry = params, state, optimizer(0.0).init(params), jax.random.key(seed)
        for index, batch in enumerate(itertools.islice(self.batches(order), trial.steps)):
            done = (index + 0.5) / trial.steps
            rate = trial.learning_rate * min(done / 0.1, (1 - done) / 0.9)
            carry = self.step(trial.net, carry, batch, rate)
            yield jax.block_until_ready(carry[:2])

    def time_steps(self, nets: list[Net], rounds: int = 15, steps: int = 10) -> None:
        """Times the networks in turn, once for a folder. The machine should be idle."""
        path = self.out / "step_seconds.json"
        if not path.exists():
            runs = {str(n): self.training(Trial(n, 1 + rounds * steps, 1e-3), 0) for n in nets}
            times: dict[str, list[float]] = {name: [] for name in runs}
            for run in runs.values():
                next(run)  # Compiles.
            for _, (name, run) in itertools.product(range(rounds), runs.items()):
                start = time.perf_counter()
                list(itertools.islice(run, steps))
                times[name].append((time.perf_counter() - start) / steps)
            self.out.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(times))
        for name, seconds in json.loads(path.read_text()).items():
            low, self.step_seconds[name], high = np.percentile(seconds, [25, 50, 75])
            median = 1e3 * self.step_seconds[name]
            print(
                f"{name:30}{median:5.1f} ms a step, quartiles {1e3 * low:.1f} to {1e3 * high:.1f}"
            )

    def seconds(self, trial: Trial) -> float:
        return trial.steps * self.step_seconds[str(trial.net)]

    def like(self, trial: Trial, net: Net, share: float) -> Trial:
        """`net` at the learning rate of `trial`, for `share` of its time."""
        steps = int(share * self.seconds(trial) / self.step_seconds[str(net)])
        return Trial(net, max(steps, 1), trial.learning_rate)

    def tune(self, name: str, trials: Iterable[Trial], seeds: Iterable[int]) -> Trial:
        """The best of the trials on validation data. No test score is computed."""
        named = {str(trial): trial for trial in trials}
        result = self._compare(named, seeds, "tuning", ["train", "val"])
        print(f"\nTuning: {name}\n{result}", flush=True)
        return named[result.chosen]

    def test(self, variants: dict[str, Trial], seeds: int) -> Comparison:
        """Trains afresh, with seeds that tuning did not use."""
        print("", *(f"{name}: {trial}" for name, trial in variants.items()), sep="\n")
        result = self._compare(variants, range(seeds), "test", ["train", "val", "test"])
        print(f"\n{result}")
        return result

    def _compare(
        self, trials: dict[str, Trial], seeds: Iterable[int], folder: str, splits: list[str]
    ) -> Comparison:
        @functools.cache  # Two names may stand for one trial.
        def run(trial: Trial, seed: int) -> dict[str, float]:
            *_, (params, state) = self.training(trial, seed)
            return {"seconds": self.seconds(trial)} | {
                f"{split}_{name}": value
                for split in splits
                for name, value in self.score(params, state, trial.net, split).items()
            }

        return compare(run, trials, seeds=seeds, out=self.out / folder, **self.scoring)
