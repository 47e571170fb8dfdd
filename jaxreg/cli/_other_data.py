"""The flags with which `evaluate` and `predict` read data that a run was not trained on."""

import dataclasses

from jaxreg.data._options import Decimal
from jaxreg.runs._settings import Settings


@dataclasses.dataclass(frozen=True)
class Reading:
    delimiter: str | None = None
    """What separates the cells of a CSV file. If None, as in training."""
    decimal: Decimal | None = None
    """The decimal mark of a CSV file. If None, as in training."""
    date_format: str | None = None
    """The spelling of a table's dates, or auto. If None, as in training."""
    max_gb: float | None = None
    """Refuse data that would take more memory than this. If None, as in training."""

    def applied_to(self, settings: Settings) -> Settings:
        given = {name: value for name, value in vars(self).items() if value is not None}
        settings = dataclasses.replace(settings, **given)
        settings.check()
        return settings
