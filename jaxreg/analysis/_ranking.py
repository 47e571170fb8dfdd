"""Which residual branches a trained model can do without, by its own loss."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from jaxreg._core import checks
from jaxreg._core.types import PyTree
from jaxreg._depth.gate import streams
from jaxreg._depth.gate.options import GateOptions
from jaxreg._depth.model import drawing
from jaxreg._depth.model.model import Division, Model
from jaxreg._depth.model.rewrite import Runner
from jaxreg._depth.model.table import FoundResidual, Group, Residuals, Table, Where, check_choice
from jaxreg._depth.model.weights import identity
from jaxreg._jax import jaxpr as ops
from jaxreg._jax.backend import using_cpu_path
from jaxreg._jax.tracing import TreeDef

Loss = Callable[[PyTree], jax.typing.ArrayLike]


def rank_residuals(
    loss: Loss,
    batches: Iterable[PyTree],
    *,
    remove: int,
    where: Where = None,
    group: Group = None,
) -> "Ranking":
    """Finds the residual branches whose removal raises the loss least, for `prune_residuals`.

    It scores the model without each group of branches. Then it removes the cheapest, scores the
    others again, and so on. With `n` groups, that takes at most `1 + n * remove` passes over the
    batches. Nothing is scaled. The loss is compiled once for each shape of batch, and the weights
    are not copied. A terminal or a notebook shows a progress bar.

    Args:
      loss: `loss(batch) -> a scalar`, where less is better. It closes over the model's weights,
        runs the model as at inference, and has no Python side effects.
      batches: A finite iterable of arrays, or of pytrees of arrays. It is read once, and held.
        Each batch counts alike in the mean.
      remove: How many groups the search removes.
      where, group: As in `jaxreg.gate_residuals`. With `group=2`, a transformer's attention and
        MLP go together. By default each branch is ranked by itself.

    Returns:
      A `Ranking`, which prints as a table.

    Example:
      >>> import jax.numpy as jnp, jaxreg.analysis
      >>> def loss(x):
      ...     for weight in (1.0, 0.01, 0.5):
      ...         x = x + x @ jnp.full((1, 1), weight)
      ...     return jnp.sum((x - 3) ** 2)
      >>> jaxreg.analysis.rank_residuals(loss, [jnp.ones(1)], remove=2).order
      (1, 2)
    """
    if not callable(loss):
        raise TypeError(f"loss is a {type(loss).__name__}, but must be a function of a batch.")
    check_choice(where, group)
    remove = checks.count("remove", remove)
    scorer = Scorer(loss, _checked_batches(batches), where, group)
    count = len(scorer.names)
    if remove > count:
        raise ValueError(
            f"remove={remove} is more than the model's {count} groups of residuals. "
            "analysis.find_residuals lists them."
        )
    console, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    is_hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(*columns, console=console, transient=True, disable=is_hidden) as bar:
        task = bar.add_task("Ranking", total=1 + sum(range(count, count - remove, -1)))

        def without(removed: Sequence[int]) -> float:
            score = scorer(~np.isin(range(count), removed))
            bar.advance(task)
            return score

        return _search(without, scorer.names, remove)


def _search(
    without: Callable[[Sequence[int]], float], names: Sequence[str], remove: int
) -> "Ranking":
    whole = without([])
    if not np.isfinite(whole):
        raise ValueError(
            f"loss is {whole} for the whole model, so nothing can be ranked by it. Look for the "
            "batch on which it is not finite."
        )
    order: list[int] = []
    rounds: list[dict[int, float]] = []
    for _ in range(remove):
        scores = {i: without([*order, i]) for i in range(len(names)) if i not in order}
        order.append(min(scores, key=lambda i: _cost(scores[i])))
        rounds.append(scores)
    losses = tuple(scores[i] for scores, i in zip(rounds, order, strict=True))
    return Ranking(whole, tuple(rounds[0].values()), tuple(order), losses, tuple(names))


def _cost(loss: float) -> tuple[bool, float]:
    """What is not finite comes last, and a NaN last of all."""
    return bool(np.isnan(loss)), loss if np.isfinite(loss) else np.inf


def _checked_batches(batches: Iterable[PyTree]) -> list[PyTree]:
    if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches is a {type(batches).__name__}, but must be an iterable of batches. "
            "For one batch, pass [batch]."
        )
    listed = list(batches)
    if not listed:
        raise ValueError("batches is empty. Pass at least one, and no iterator that is used up.")
    return listed


class Scorer:
    """The mean loss for any choice of groups. The gates are an argument of one compiled program.

    Attributes:
      names: Where each group is in the model.
    """

    def __init__(self, loss: Loss, batches: Sequence[PyTree], where: Where, group: Group) -> None:
        self._loss, self._batches = loss, batches
        self._programs: dict[Hashable, Callable[[np.ndarray, PyTree], jax.Array]] = {}
        first = streams.checked("batch", batches[0])
        table = Table(self._model(first), holders=[loss])
        division = table.checked_division(where, group)
        self._groups, self._steps = division.groups, [steps for _, steps in table.model.residuals]
        self.names = _names(Residuals(table, division))
        self._programs[_type(first)] = self._compiled(division, first)

    def __call__(self, kept: np.ndarray) -> float:
        losses = []
        for given in self._batches:
            batch = streams.checked("batch", given)
            if _type(batch) not in self._programs:
                self._programs[_type(batch)] = self._compiled(self._division(batch), batch)
            losses.append(self._programs[_type(batch)](kept, batch))
        return sum(map(float, losses)) / len(losses)

    def _model(self, batch: PyTree) -> Model:
        return Model(lambda batch, _: (_scalar(self._loss(batch)), None), batch, None)

    def _division(self, batch: PyTree) -> Division:
        """`where` is asked only once, since it may answer otherwise at another shape."""
        model = self._model(batch)
        if [steps for _, steps in model.residuals] != self._steps:
            raise ValueError(
                f"loss has other residuals on a batch of shape {jax.tree.map(jnp.shape, batch)} "
                "than on the first batch. Pass batches that take the same way through the model."
            )
        return Division(model, self._groups)

    def _compiled(
        self, division: Division, batch: PyTree
    ) -> Callable[[np.ndarray, PyTree], jax.Array]:
        options = GateOptions(mode="batch", deterministic=False, scaling="none", remat=False)
        rates = drawing.rates_for(len(self.names), 0.5, "uniform")  # They scale nothing.

        def gated(kept: jax.Array, batch: PyTree) -> jax.Array:
            gates = drawing.for_each_sum(options.gates(None, batch, rates, kept), division.gates)
            return Runner(division, options)(jax.tree.leaves(batch), gates)[0]

        # The rewrites for a CPU earn their keep in a backward pass, and would slow this down.
        with using_cpu_path("off"):
            traced = jax.make_jaxpr(gated)(np.ones(len(self.names), bool), batch)
        # `jit` would copy the weights that the loss closes over into the program, as constants.
        jaxpr, consts = ops.opened(traced)
        program = jax.jit(lambda consts, *args: jax.core.eval_jaxpr(jaxpr, consts, *args)[0])
        distinct = {identity(const): const for const in consts}
        placed = {key: jnp.asarray(const) for key, const in distinct.items()}
        weights = [placed[identity(const)] for const in consts]
        return lambda kept, batch: program(weights, kept, *jax.tree.leaves(batch))


def _type(batch: PyTree) -> tuple[TreeDef, tuple[object, ...]]:
    leaves, tree = jax.tree.flatten(batch)
    return tree, tuple(map(jax.typeof, leaves))


def _scalar(value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int):
        raise TypeError(
            f"loss returns a {type(value).__name__}, but must return one scalar. Return the loss "
            "alone."
        )
    if jnp.shape(value):
        raise ValueError(
            f"loss returns an array of shape {jnp.shape(value)}, but must return a scalar. "
            "Take its mean."
        )
    return jnp.asarray(value)


def _names(residuals: Sequence[FoundResidual]) -> list[str]:
    """For each group, the path that its residuals share, or else the line of the first."""
    groups: dict[int, list[FoundResidual]] = {}
    for found in residuals:
        groups.setdefault(found.gate, []).append(found)
    names = []
    for first, *others in groups.values():
        levels = zip(*(found.path.split("/") for found in (first, *others)), strict=False)
        path = [own[0] for own in itertools.takewhile(lambda own: len(set(own)) == 1, levels)]
        steps = "".join(f" (step {step})" for step in first.steps)
        names.append(("/".join(path) or os.path.basename(first.source)) + steps)
    return names


@dataclasses.dataclass(frozen=True, repr=False)
class Ranking:
    """What `rank_residuals` found. Groups are numbered from 0, in the order of execution.

    Attributes:
      whole: The loss of the whole model.
      alone: The loss without each group alone.
      order: The groups that the search removed, first to last.
      losses: The loss after each of those removals.
      names: Where each group is in the model.

    Example:
      >>> from jaxreg.analysis import Ranking
      >>> ranking = Ranking(1.0, (3.0, 1.1, 1.5), (1, 2), (1.1, 1.8), ("a", "b", "c"))
      >>> ranking.keep(1).tolist()
      [True, False, True]
    """

    whole: float
    alone: tuple[float, ...]
    order: tuple[int, ...]
    losses: tuple[float, ...]
    names: tuple[str, ...]

    def keep(self, remove: int) -> np.ndarray:
        """Which groups are left, for `jaxreg.prune_residuals`.

        Args:
          remove: How many to remove, up to as many as the search did.

        Returns:
          One Boolean for each group, False for the first `remove` of `order`.
        """
        if checks.count("remove", remove, minimum=0) > len(self.order):
            raise ValueError(
                f"remove={remove} is more than the {len(self.order)} groups that the search "
                f"removed. Rank again with remove={remove}."
            )
        return ~np.isin(range(len(self.alone)), self.order[:remove])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves a figure of the loss without each group, and as they go. It needs matplotlib.

        Args:
          path: The file to write, such as `"ranking.png"`.
        """
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(9, 3.4), layout="constrained")
        each, removed = figure.subplots(1, 2)
        alone, groups = np.array(self.alone), np.arange(len(self.alone))
        kept, is_finite = self.keep(len(self.order)), np.isfinite(alone)
        for chosen, colour, label in ((kept, "C0", "kept"), (~kept, "C1", "removed")):
            shown = chosen & is_finite
            each.vlines(groups[shown], self.whole, alone[shown], color=colour, linewidth=1)
            each.plot(groups[shown], alone[shown], "o", color=colour, label=label)
        if not is_finite.all():
            top, edge = np.ones(len(alone))[~is_finite], each.get_xaxis_transform()
            style = {"transform": edge, "clip_on": False, "label": "not finite"}
            each.plot(groups[~is_finite], top, "xC3", **style)
        each.set(xlabel="group", ylabel="loss without it alone", xlim=(-1, len(alone)))
        removed.plot([self.whole, *self.losses], "o-C1")
        for count, point in enumerate(zip(self.order, self.losses, strict=True), 1):
            index, loss = point
            removed.annotate(
                str(index), (count, loss), (-5, 5), textcoords="offset points", ha="right"
            )
        removed.set(xlabel="groups removed, each point with the latest", ylabel="loss")
        removed.margins(y=0.12)
        each.axhline(self.whole, color="0.5", linewidth=1, label="whole model")
        removed.axhline(self.whole, color="0.5", linewidth=1)
        for axes in (each, removed):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.legend(loc="outside upper left", ncols=4, frameon=False)
        figure.savefig(path, dpi=120)

    def __repr__(self) -> str:
        others = set(range(len(self.alone))) - set(self.order)
        ranked = [*self.order, *sorted(others, key=lambda i: (_cost(self.alone[i]), i))]
        rows = [("group", "loss without it", "removed", "loss by then", "module")]
        for place, i in enumerate(ranked):
            turn = ("", "") if i in others else (str(place + 1), f"{self.losses[place]:#.4g}")
            rows.append((str(i), f"{self.alone[i]:#.4g}", *turn, self.names[i]))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([f"Loss of the whole model: {self.whole:#.4g}", *lines])
