"""What defines a run. The field names are flags, and part of the stored format."""

import dataclasses
import math
from typing import Any, Literal

import tyro

from jaxreg import Execution, Scaling, Schedule, StackMode
from jaxreg._core import checks
from jaxreg.data import Dataset, _sources
from jaxreg.data._reading import RULES, Channels, Decimal, Options, Task, flag
from jaxreg.models._network import Norm

# `Settings` with no None left in place of a default, which the types of its fields cannot say.
Resolved = Any
_MODEL_DEFAULTS: dict[str, dict[str, object]] = {
    "resnet": {"depth": 20, "width": 16, "norm": "batch", "optimizer": "sgd"},
    "mlp": {"depth": 8, "width": 128, "norm": "layer", "optimizer": "adamw"},
    "transformer": {"depth": 4, "width": 96, "norm": "layer", "optimizer": "adamw"},
}
_OPTIMIZER_DEFAULTS = {
    "sgd": {"learning_rate": 0.1, "weight_decay": 5e-4},
    "adamw": {"learning_rate": 2e-3, "weight_decay": 0.05},
}
# Most series are short and noisy, and a larger or longer run falls behind its own linear fit.
_FORECAST_DEFAULTS = {"depth": 4, "width": 32, "epochs": 5}
_OPTIONS = {"zero_init": True, "drop_downsampling": False, "decay_all": False}
# Runs of format 1 had no such settings, and behaved like this.
FORMAT_1_OPTIONS = {"zero_init": False, "drop_downsampling": True, "decay_all": True}


@dataclasses.dataclass(frozen=True)
class Settings:
    data: str = "digits"
    """digits, fashion-mnist, cifar10, cifar100, a .csv, .parquet or .npz file, a folder with a
    folder of images for each class, an IDX folder, or a CIFAR archive or folder."""
    target: str | None = None
    """The column of a table to predict."""
    time: str | None = None
    """The column that orders a table's rows. With --window, the target is forecast."""
    window: int | None = None
    """The number of rows from which the next row's target is forecast."""
    recipe: Literal["huang2016"] | None = None
    """Start from the settings of the 2016 paper. Other flags override them."""
    model: Literal["resnet", "mlp", "transformer"] | None = None
    """If None, resnet for images and mlp otherwise."""
    depth: int | None = None
    """If None, 20 for resnet (any 6n+2), 8 blocks for mlp and 4 layers for transformer. A
    forecast gets 4."""
    width: int | None = None
    """If None, 16 for resnet, 128 for mlp and 96 for transformer. A forecast gets 32."""
    rate: float = 0.5
    """The drop probability that the schedule rises towards. 0 is constant depth."""
    schedule: Schedule = "huang"
    """How the rate grows with depth."""
    rate_decay: Literal["none", "linear"] = "none"
    """With linear, the rate falls from --rate at the first step to 0 at the last."""
    mode: StackMode = "batch"
    """One gate for the batch, one for each example, a subset of the examples of fixed size, or a
    fixed number of the layers."""
    scaling: Scaling = "inverted"
    """Scale kept branches in training (inverted), at inference (original) or never."""
    execution: Execution = "auto"
    """Skip dropped work, or run it and mask it."""
    zero_init: bool | None = None
    """Start each branch at zero, so that the network begins as its shortcuts. If None, true."""
    drop_downsampling: bool | None = None
    """Gate the resnet's blocks that change shape too. If None, false."""
    norm: Norm | None = None
    """If None, batch for resnet and layer otherwise."""
    dropout: float = 0.0
    """The dropout rate inside each branch."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype of activations. Parameters stay float32."""
    optimizer: Literal["sgd", "adamw"] | None = None
    """If None, sgd with Nesterov momentum 0.9 for resnet, and adamw otherwise."""
    learning_rate: float | None = None
    """The peak. If None, 0.1 for sgd and 0.002 for adamw."""
    lr_schedule: Literal["cosine", "steps"] = "cosine"
    """A warm-up and cosine decay, or division by ten at a half and at three quarters."""
    weight_decay: float | None = None
    """If None, 0.0005 for sgd and 0.05 for adamw."""
    decay_all: bool | None = None
    """Apply weight decay to norms and biases too. If None, false."""
    batch_size: int = 64
    """Examples for each update, over all devices."""
    accumulate: int = 1
    """Micro-batches for each update."""
    epochs: int | None = None
    """If None, 20 with up to 10,000 training examples and 5 with more or for a forecast."""
    augment: Literal["none", "shift-flip"] | None = None
    """Shifts of up to 4 pixels and mirroring. If None, on for CIFAR only."""
    select: Literal["last", "best"] = "last"
    """Test the last epoch, or the one with the best validation score."""
    seed: int = 0
    """Sets the initial weights, the order of the data and the gates."""
    train_size: int | None = None
    """Train on only this many examples, the same for every seed. Of a series, the latest."""
    task: Task = "auto"
    """Whether the labels are classes or quantities."""
    val_from: str | None = None
    """The time at which validation starts, such as 2012-01-01. If None, it gets a tenth."""
    test_from: str | None = None
    """The time at which the test split starts. If None, it gets the last fifth of the rows."""
    features: tuple[str, ...] = ()
    """The only columns to use as inputs. A forecast always has the target's past too."""
    ignore: tuple[str, ...] = ()
    """Columns not to use as inputs."""
    categorical: tuple[str, ...] = ()
    """Columns whose values are categories, whatever they look like."""
    delimiter: str | None = None
    """What separates the cells of a CSV file. If None, it is detected."""
    decimal: Decimal = "auto"
    """The decimal mark, for a file that leaves it open."""
    date_format: str = "auto"
    """The spelling of the dates, such as %d/%m/%Y, for a file that leaves it open, or number."""
    encoding: str = "utf-8"
    """The encoding of a CSV file, such as windows-1252 or utf-16."""
    sequences: bool = False
    """The arrays hold (examples, steps, features), with the examples in order of time."""
    channels: Channels = "auto"
    """Where the channel axis of your images is."""
    image_shape: tuple[int, ...] | None = None
    """The shape of one image, if they were saved flat, or the size to bring image files to."""
    max_gb: float = 8.0
    """Refuse data that would take more memory than this."""
    rules: tyro.conf.Suppress[int] = RULES

    def check(self) -> None:
        """Refuses bad values before any data is read."""
        if self.mode == "subset" and self.execution == "mask":
            raise ValueError(
                "--execution mask cannot serve --mode subset, which computes only the chosen "
                "examples. Use --execution skip, or --mode row to mask."
            )
        if self.rate_decay != "none" and self.scaling == "original":
            raise ValueError(
                "--scaling original multiplies by one fixed chance at inference, which a rate with "
                "--rate-decay does not have. Use --scaling inverted."
            )
        checks.fraction("--rate", self.rate)
        checks.fraction("--dropout", self.dropout)
        for name in ("depth", "width", "batch_size", "accumulate", "epochs", "train_size"):
            if getattr(self, name) is not None:
                checks.count(flag(name), getattr(self, name))
        for name in ("learning_rate", "weight_decay", "max_gb"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < math.inf:
                raise ValueError(f"{flag(name)} {value} must be finite and not negative.")
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"--seed {self.seed} must be from 0 to {2**32 - 1}.")

    def for_data(self) -> "Settings":
        """Only the settings that `load_data` reads, so that variants can share their data."""
        return Settings(self.data, train_size=self.train_size, **vars(self.reading()))

    def reading(self) -> Options:
        return Options(**{f.name: getattr(self, f.name) for f in dataclasses.fields(Options)})

    def load_data(self) -> Dataset:
        data = _sources.read(self.data, self.reading())
        reduced = data.train.latest if data.is_ordered else data.train.sample
        return dataclasses.replace(data, train=reduced(self.train_size or len(data.train)))

    def resolved(self, data: Dataset) -> Resolved:
        """With each default that depends on the model or the data filled in."""
        is_image = len(data.input_shape) == 3
        model = self.model or ("resnet" if is_image else "mlp")
        self._check_inputs(model, data)
        defaults = {
            "model": model,
            "epochs": 20 if len(data.train) <= 10_000 else 5,
            "augment": "shift-flip" if data.is_cifar else "none",
            **_OPTIONS,
            **_MODEL_DEFAULTS[model],
            **_OPTIMIZER_DEFAULTS[self.optimizer or str(_MODEL_DEFAULTS[model]["optimizer"])],
            **(_FORECAST_DEFAULTS if data.is_ordered and not data.classes else {}),
        }
        batch_size = min(self.batch_size, len(data.train))
        return dataclasses.replace(self.filled(defaults), batch_size=batch_size)

    def _check_inputs(self, model: str, data: Dataset) -> None:
        fits = model == "mlp" or (model == "transformer" and data.is_ordered)
        if len(data.input_shape) == 3 or (fits and self.augment != "shift-flip"):
            return
        needy = "--augment shift-flip" if fits else f"--model {model}"
        kind = "sequences" if data.is_ordered else f"{data.input_shape[0]} flat features"
        advice = "Leave it out" if fits else "Use --model mlp"
        if not (data.is_ordered or data.table):
            advice += ", or give --image-shape HEIGHT WIDTH [CHANNELS]"
        raise ValueError(f"{needy} needs images, but {self.data} has {kind}. {advice}.")

    def filled(self, defaults: dict[str, Any]) -> "Settings":
        """With `defaults` in place of the settings that are None."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)


RECIPES = {
    "huang2016": Settings(
        data="cifar10",
        recipe="huang2016",
        model="resnet",
        depth=110,
        scaling="original",
        zero_init=False,
        drop_downsampling=True,
        learning_rate=0.1,
        lr_schedule="steps",
        weight_decay=1e-4,
        decay_all=True,
        batch_size=128,
        epochs=500,
        augment="shift-flip",
        select="best",
    )
}
