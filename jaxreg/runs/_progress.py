"""What a run's checkpoint holds besides arrays."""

import dataclasses
from pathlib import Path
from typing import Any, Self


@dataclasses.dataclass
class Progress:
    """Finished epochs, and sums over the current one."""

    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    loss: float = 0.0
    active_depth: float = 0.0
    seconds: float = 0.0

    @classmethod
    def from_info(cls, info: Any, folder: Path) -> Self:
        match info:
            case {
                "history": list(history),
                "loss": float(loss),
                "active_depth": float(active_depth),
                "seconds": float(seconds),
            }:
                return cls(history, loss, active_depth, seconds)
        raise ValueError(
            f"The newest checkpoint in {folder} is damaged: it lacks the run's metrics. Move it "
            "away to use the one before."
        )
