"""What a comparison found."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from jaxreg.analysis._comparison_plot import save_plot
from jaxreg.analysis._comparison_table import describe
from jaxreg.analysis._paired import Scoring
from jaxreg.analysis._results import Result


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. It prints as a table of at most 80 columns.

    Attributes:
      seeds: The seeds of each variant.
      baseline: The name of the first variant.
      chosen: The variant with the best mean validation score, or None if all diverged.
      variants: A dict for each name. It has the `"runs"` in seed order, the number that
        `"diverged"`, and a `"verdict"`, such as `"better"`, `"worse"` or `"within noise"`. Unless
        a run diverged, it also has an interval for each score, each measure, `"seconds"`, and the
        test score's `"difference"` from the baseline. An interval is a dict of `"mean"` and, with
        two seeds or more, `"low"` and `"high"`.
      references: The scores of each reference, with the chosen variant's `"difference"` from it
        and the `"verdict"` on that variant.

    Example:
      >>> from jaxreg.analysis import compare
      >>> result = compare(lambda width, seed: (width, width + seed), [1, 3], higher_is_better=True)
      >>> result.variants[result.chosen]["difference"]
      {'mean': 2.0, 'low': 2.0, 'high': 2.0}
    """

    seeds: list[int]
    baseline: str
    chosen: str | None
    variants: dict[str, dict[str, Any]]
    references: dict[str, dict[str, Any]]
    _scoring: Scoring

    def as_dict(self) -> dict[str, Any]:
        """The attributes, `metric` and `higher_is_better`, ready for `json.dumps`."""
        fields = dataclasses.asdict(self)
        scoring = fields.pop("_scoring")
        return {name: scoring[name] for name in ("metric", "higher_is_better")} | fields

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves a figure of the scores, the times and the measures. It needs matplotlib.

        Args:
          path: The file to write, such as `"comparison.png"`.
        """
        save_plot(path, self.variants, self.references, self._scoring)

    def __repr__(self) -> str:
        return describe(self.variants, self.references, self.chosen, self._scoring)


def summarise(
    results: Mapping[str, list[Result]],
    references: Mapping[str, Result],
    seeds: list[int],
    scoring: Scoring,
) -> Comparison:
    variants = scoring.summarise(results)
    chosen, fixed = scoring.choose(variants), dict(references)
    if chosen is not None and scoring.test in variants[chosen]:
        for name, scores in references.items():
            fixed[name] = scores | scoring.change(results[chosen], scores[scoring.test], len(fixed))
    return Comparison(seeds, next(iter(variants)), chosen, variants, fixed, scoring)
