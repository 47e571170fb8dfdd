"""What defines a run. The field names are flags, and part of the stored format."""

import dataclasses
import math
from typing import Any, Literal

from jaxreg._functional import checks, stack_checks
from jaxreg._functional.checks import Execution, Scaling, Schedule
from jaxreg._functional.stack_checks import StackMode
from jaxreg.data import Dataset, load
from jaxreg.data._inputs import Channels
from jaxreg.models._network import Norm

_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "resnet": {"depth": 20, "width": 16, "norm": "batch", "optimizer": "sgd"},
    "mlp": {"depth": 8, "width": 128, "norm": "layer", "optimizer": "adamw"},
    "transformer": {"depth": 4, "width": 96, "norm": "layer", "optimizer": "adamw"},
}
_OPTIMIZER_DEFAULTS = {
    "sgd": {"learning_rate": 0.1, "weight_decay": 5e-4},
    "adamw": {"learning_rate": 2e-3, "weight_decay": 0.05},
}
_OPTIONS = {"zero_init": True, "drop_downsampling": False, "decay_all": False}
# Runs of format 1 had no such settings, and behaved like this.
FORMAT_1_OPTIONS = {"zero_init": False, "drop_downsampling": True, "decay_all": True}


@dataclasses.dataclass(frozen=True)
class Settings:
    data: str = "digits"
    """digits, fashion-mnist, cifar10, cifar100, an .npz file, an IDX folder, or a CIFAR archive
    or folder."""
    recipe: Literal["huang2016"] | None = None
    """Start from the settings of the 2016 paper. Other flags override them."""
    model: Literal["resnet", "mlp", "transformer"] | None = None
    """If None, resnet for images and mlp for flat features."""
    depth: int | None = None
    """If None, 20 for resnet (any 6n+2), 8 blocks for mlp and 4 layers for transformer."""
    width: int | None = None
    """If None, 16 for resnet, 128 for mlp and 96 for transformer."""
    rate: float = 0.5
    """The drop probability that the schedule rises towards. 0 is constant depth."""
    schedule: Schedule = "huang"
    """How the rate grows with depth."""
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
    """If None, 20 with up to 10,000 training examples and 5 with more."""
    augment: Literal["none", "shift-flip"] | None = None
    """Shifts of up to 4 pixels and mirroring. If None, on for CIFAR only."""
    select: Literal["last", "best"] = "last"
    """Test the last epoch, or the one with the best validation accuracy."""
    seed: int = 0
    """Sets the initial weights, the order of the data and the gates."""
    train_size: int | None = None
    """Train on only this many examples, the same for every seed."""
    channels: Channels = "auto"
    """Where the channel axis of your images is."""
    image_shape: tuple[int, ...] | None = None
    """The shape of one image, if they were saved flat."""
    max_gb: float = 8.0
    """Refuse data that would take more memory than this."""

    def check(self) -> None:
        """Refuses bad values before any data is read."""
        stack_checks.options(mode=self.mode, scaling=self.scaling, execution=self.execution)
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
        names = ("data", "channels", "image_shape", "max_gb", "train_size")
        return Settings(**{name: getattr(self, name) for name in names})

    def load_data(self) -> Dataset:
        data = load(
            self.data, channels=self.channels, image_shape=self.image_shape, max_gb=self.max_gb
        )
        return dataclasses.replace(
            data, train=data.train.sample(self.train_size or len(data.train))
        )

    def resolved(self, data: Dataset) -> "Settings":
        """With each default that depends on the model or the data filled in."""
        is_image = len(data.input_shape) == 3
        model = self.model or ("resnet" if is_image else "mlp")
        defaults = {
            "model": model,
            "epochs": 20 if len(data.train) <= 10_000 else 5,
            "augment": "shift-flip" if data.is_cifar else "none",
            **_OPTIONS,
            **_MODEL_DEFAULTS[model],
            **_OPTIMIZER_DEFAULTS[self.optimizer or _MODEL_DEFAULTS[model]["optimizer"]],
        }
        if not is_image and (model != "mlp" or self.augment == "shift-flip"):
            needy = "--augment shift-flip" if model == "mlp" else f"--model {model}"
            raise ValueError(
                f"{needy} needs images, but {self.data} has {data.input_shape[0]} flat features. "
                "Give --image-shape HEIGHT WIDTH [CHANNELS], or use --model mlp."
            )
        batch_size = min(self.batch_size, len(data.train))
        return dataclasses.replace(self.filled(defaults), batch_size=batch_size)

    def filled(self, defaults: dict[str, Any]) -> "Settings":
        """With `defaults` in place of the settings that are None."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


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
