"""One training run: epochs, evaluation, checkpoints, signals and resumption."""

import contextlib
import dataclasses
import functools
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxreg._core.files import write_json
from jaxreg._core.placement import on_first_host, place_state
from jaxreg.data import Dataset
from jaxreg.data._dataset import Moments
from jaxreg.data._sources import NAMED
from jaxreg.runs import _folder, _linear
from jaxreg.runs._folder import Progress, Record
from jaxreg.runs._learner import Learner, Metrics, Stored, falling_rate
from jaxreg.runs._predictors import GAP_EXAMPLES, metric_for
from jaxreg.runs._settings import Settings
from jaxreg.training import Checkpoints, shuffled_batches, train

# Hosts must stop at the same step, and asking each other costs a round trip.
_STEPS_BETWEEN_POLLS = 8
# A comparison goes through all its variants for each seed.
_learner = functools.lru_cache(maxsize=64)(Learner)


def data_mesh() -> Mesh | None:
    return Mesh(np.array(jax.devices()), ("data",)) if jax.device_count() > 1 else None


def _largest(value: int) -> int:
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


class Interrupted(InterruptedError):
    """A signal stopped the run between two steps."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


class StopRequest:
    """Holds SIGTERM and Ctrl-C back until the run can save. A second one acts at once."""

    def __init__(self) -> None:
        self._received = 0
        self.agreed = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            self._received = number
            signal.signal(number, signal.SIG_DFL)

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
        # Where calls nest, a signal that has come once is not held back again.
        previous = {n: signal.signal(n, note) for n in numbers if n != self._received}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def agree(self) -> bool:
        """Whether any host has had a signal. Every host must call it."""
        self.agreed = _largest(self._received)
        return bool(self.agreed)

    def poll(self, step: int) -> bool:
        due = jax.process_count() == 1 or step % _STEPS_BETWEEN_POLLS == 0
        return self.agree() if due else bool(self.agreed)


class Run:
    """Trains as `settings` say. With a `folder` it saves there, and resumes from there."""

    def __init__(self, settings: Settings, data: Dataset, folder: Path | None = None) -> None:
        _folder.check_local(folder)
        self.settings = settings.resolved(data)
        self.data, self.folder, self.mesh = data, folder, data_mesh()
        size, parts = self.settings.batch_size, jax.device_count() * settings.accumulate
        if size % parts:
            raise ValueError(
                f"--batch-size {size} does not split into {settings.accumulate} micro-batches on "
                f"each of {jax.device_count()} devices. Use a multiple of {parts}, up to the "
                f"{len(data.train)} training examples."
            )
        inputs = math.prod(data.input_shape)
        if not data.classes and inputs > _linear.MAX_INPUTS:
            raise ValueError(
                f"An example has {inputs} inputs, but regression takes at most "
                f"{_linear.MAX_INPUTS}. Use fewer --features or a shorter --window."
            )
        self.metric = metric_for(data.classes)
        self.steps_per_epoch = len(data.train) // size
        self.total_steps = self.steps_per_epoch * self.settings.epochs
        unseeded = dataclasses.replace(self.settings, seed=0)
        self.learner = _learner(
            unseeded, data.input_shape, data.classes, self.total_steps, self.mesh
        )
        self.progress = Progress()
        self._checkpoints: Checkpoints | None = None

    def execute(
        self,
        *,
        checkpoint_every: int | None = None,
        on_start: Callable[[int], object] = lambda step: None,
        on_step: Callable[[int], object] = lambda step: None,
        on_epoch: Callable[[Record], object] = lambda line: None,
        stop: StopRequest | None = None,
    ) -> Record:
        """Runs to the end, and returns the summary. `stop` may have had its signal already."""
        stop = stop or StopRequest()
        with contextlib.ExitStack() as stack:
            stored = self._open(stack)
            step = int(stored.step)
            on_start(step)
            stack.enter_context(stop.listening())
            if stop.agree():
                raise self._interrupted(step, stop.agreed)
            while step < self.total_steps:
                periods = (self.steps_per_epoch, checkpoint_every or self.total_steps)
                end = min((step // period + 1) * period for period in periods)
                stored = self.train(stored, range(step, end), stop, on_step)
                advanced, step = int(stored.step) > step, int(stored.step)
                ends_epoch = advanced and step % self.steps_per_epoch == 0
                if ends_epoch:
                    stored = self._end_epoch(stored)
                if advanced and self._checkpoints:
                    info = dataclasses.asdict(self.progress) | {"description": self.description}
                    self._checkpoints.save(stored, info)
                if ends_epoch:
                    self._write(_folder.write_metrics, self.progress.history)
                    on_epoch(self.progress.history[-1])
                if stop.agreed:
                    raise self._interrupted(step, stop.agreed)
            summary = self._summary(stored)
            self._write(lambda folder: write_json(folder / "summary.json", summary))
        # A signal after the last step must still stop a caller that has more runs to start.
        if stop.agree():
            raise self._interrupted(step, stop.agreed)
        return summary

    def _interrupted(self, step: int, signal_number: int) -> Interrupted:
        advice = "Repeat the command to resume." if self.folder else "Use --out to save."
        return Interrupted(f"Stopped after step {step}. {advice}", signal_number)

    def _write(self, write: Callable[..., object], *args: object) -> None:
        if self.folder:
            on_first_host(lambda: write(self.folder, *args))

    def _open(self, stack: contextlib.ExitStack) -> Stored:
        """Claims the folder, and returns its newest checkpoint or else the initial state."""
        self._write(lambda folder: stack.enter_context(_folder.locked(folder, "run.json")))
        self._write(self._claim)
        seed = np.uint32(self.settings.seed)
        stored = self.learner.initial(seed, *self._normalisation, self._linear_fit)
        stored = place_state(stored, self.mesh) if self.mesh else stored
        if self.folder:
            self._checkpoints = stack.enter_context(Checkpoints(self.folder / "checkpoints"))
            stored, info = self._checkpoints.restore(stored)
            resumes = int(stored.step) > 0
            self.progress = Progress.from_info(info, self.folder) if resumes else Progress()
            # The checkpoint is the record. A kill may have come before the log caught up with it.
            self._write(self._catch_up_log, resumes)
        return stored

    def _claim(self, folder: Path) -> None:
        # The checkpoints' copy must say which format the run began in.
        self.description = _folder.claim(folder, self.description)

    def _catch_up_log(self, folder: Path, resumes: bool) -> None:
        has_log = (folder / "metrics.jsonl").exists()
        if has_log and not resumes:
            raise ValueError(f"{folder} has results but no checkpoint to resume. Change --out.")
        if has_log or self.progress.history:
            _folder.write_metrics(folder, self.progress.history)

    @functools.cached_property
    def _normalisation(self) -> Moments:
        return self.data.normalisation()

    @functools.cached_property
    def _linear_fit(self) -> _linear.LinearFit | None:
        data = self.data
        is_small = math.prod(data.input_shape) <= _linear.MAX_INPUTS
        is_wanted = not data.classes or (data.is_ordered and is_small)
        return _linear.fit(data, self._normalisation) if is_wanted else None

    @functools.cached_property
    def references(self) -> dict[str, dict[str, float]]:
        """The scores of simple methods, for a forecast or a regression."""
        if (linear := self._linear_fit) is None:
            return {}
        return _linear.references(self.data, self._normalisation, linear, self.metric.name)

    @functools.cached_property
    def description(self) -> Record:
        """What run.json holds."""
        source = self.settings.data
        source = source if source in NAMED else str(Path(source).expanduser().resolve())
        return {
            "format": _folder.FORMAT,
            "settings": dataclasses.asdict(self.settings) | {"data": source},
            "input_shape": self.data.input_shape,
            "classes": self.data.classes,
            "table": self.data.table and dataclasses.asdict(self.data.table),
            "fingerprint": self.data.fingerprint(),
        }

    def train(
        self, stored: Stored, steps: range, stop: StopRequest, on_step: Callable[[int], object]
    ) -> Stored:
        split, settings = self.data.train, self.settings
        order = shuffled_batches(
            len(split), settings.batch_size, seed=settings.seed, start=steps[0]
        )
        wanted = itertools.takewhile(lambda step: not stop.poll(step), steps)
        batches = (split.take(rows) for _, rows in zip(wanted, order, strict=False))

        def record(step: int, metrics: Metrics) -> None:
            self.progress.loss += float(metrics["loss"])
            self.progress.active_depth += float(metrics["active_depth"])
            on_step(step)

        start = time.perf_counter() - self.learner.compile_seconds
        falling = functools.partial(falling_rate, settings, self.total_steps)
        schedule = None if settings.rate_decay == "none" else falling
        state = train(self.learner.step, stored.state, batches, record, schedule=schedule)
        self.progress.seconds += time.perf_counter() - self.learner.compile_seconds - start
        return Stored(*state, stored.best)

    def _end_epoch(self, stored: Stored) -> Stored:
        weights, done = (stored.params, stored.model_state), self.progress
        val_loss, val_score = self.learner.evaluate(weights, self.data.val)
        if not math.isfinite(val_loss + val_score):
            raise FloatingPointError(
                f"The validation loss is {val_loss} at step {int(stored.step)}."
            )
        _, train_score = self.learner.evaluate(weights, self.data.train.sample(GAP_EXAMPLES))
        line = {
            "epoch": len(done.history) + 1,
            "train_loss": done.loss / self.steps_per_epoch,
            "val_loss": val_loss,
            f"train_{self.metric.name}": train_score,
            f"val_{self.metric.name}": val_score,
            "gap": self.metric.gap(train_score, val_score),
            "active_depth": done.active_depth / self.steps_per_epoch,
            "seconds": done.seconds,
        }
        self.progress = Progress([*done.history, line])
        if self.settings.select == "best" and self._selected_epoch() is line:
            return stored._replace(best=jax.tree.map(jnp.copy, weights))
        return stored

    def _selected_epoch(self) -> Record:
        return self.progress.history[-1] if self.settings.select == "last" else self.best_epoch()

    def best_epoch(self) -> Record:
        history = self.progress.history
        return max(history, key=lambda line: self.metric.merit(line[f"val_{self.metric.name}"]))

    def _summary(self, stored: Stored) -> Record:
        test_loss, test_score = self.learner.evaluate(stored.selected, self.data.test)
        metric = self.metric.name
        if not math.isfinite(test_score):
            raise FloatingPointError(f"The test {self.metric.label} is {test_score}.")
        names = ("epoch", f"train_{metric}", "val_loss", f"val_{metric}", "gap")
        return {
            "settings": dataclasses.asdict(self.settings),
            f"test_{metric}": test_score,
            "test_loss": test_loss if math.isfinite(test_loss) else None,
            **{name: self._selected_epoch()[name] for name in names},
            **({"references": self.references} if self.references else {}),
            "seconds": sum(line["seconds"] for line in self.progress.history),
            "examples": {name: len(getattr(self.data, name)) for name in ("train", "val", "test")},
            "devices": describe_devices(),
        }


def describe_devices() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
