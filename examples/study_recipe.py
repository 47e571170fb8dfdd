"""Sets the recipe of deit_recipe.py beside the same model without it.

    python -m examples.study_recipe fashion-mnist --out runs/recipe  # Tunes on validation data.
    python -m examples.study_recipe fashion-mnist --out runs/recipe --test
    python -m examples.study_recipe fashion-mnist --clock            # On an idle machine.

Repeat a command to resume it.
"""

import functools
import itertools
import time
from pathlib import Path

import jax
import numpy as np
import tyro

from examples.deit_recipe import BATCH, EXAMPLES, accuracy, build, fit
from jaxreg.analysis import compare
from jaxreg.data import Split, load
from jaxreg.training import shuffled_batches

DEPTH, LENGTHS, LEARNING_RATES = 4, (1500, 4500), (0.003, 0.01)
NAMES = {"plain": False, "recipe": True}


def time_steps(train: Split, rounds: int = 30, steps: int = 20) -> None:
    """The two take turns through a whole schedule, since the recipe's drop rate falls."""
    runs = [list(build(recipe, 0.003, rounds * steps, DEPTH, 0)[1:]) for recipe in NAMES.values()]
    batches = map(train.take, shuffled_batches(len(train), BATCH, seed=0))
    seconds = np.zeros((1 + rounds, len(runs)))
    for row in seconds:
        chunk = list(itertools.islice(batches, steps))
        for index, (step, state) in enumerate(runs):
            start = time.perf_counter()
            for batch in chunk:
                state, _ = step(state, batch)
            runs[index][1] = jax.block_until_ready(state)
            row[index] = (time.perf_counter() - start) / steps
    plain, recipe = seconds[1:].T  # The first round compiles.
    low, median, high = np.percentile(recipe / plain, [25, 50, 75])
    print(f"A plain step takes {1e3 * np.median(plain):.1f} ms.")
    print(f"The recipe's takes {median:.2f} of that, with quartiles {low:.2f} to {high:.2f}.")


def main(
    data: str, /, out: Path = Path("runs/recipe"), test: bool = False, clock: bool = False
) -> None:
    """Each side gets the same trials. Only --test scores the test images."""
    dataset = load(data)
    train = dataset.train.sample(EXAMPLES)
    if clock:
        return time_steps(train)

    def run(setting: tuple[bool, float, int], seed: int, **splits: Split) -> dict[str, float]:
        model = fit(train, *setting, DEPTH, seed)
        return {f"{name}_accuracy": accuracy(model, split) for name, split in splits.items()}

    tuning = functools.partial(run, train=train, val=dataset.val)
    race = functools.partial(
        compare,
        metric="accuracy",
        higher_is_better=True,
        percent=True,
        measures={"train_accuracy": ".1%"},
    )
    best = {}
    for name, recipe in NAMES.items():
        grid = itertools.product(LEARNING_RATES, LENGTHS)
        trials = {f"{name} lr={rate} steps={steps}": (recipe, rate, steps) for rate, steps in grid}
        print(result := race(tuning, trials, seeds=[100], out=out / "tuning"), flush=True)
        best[result.chosen] = trials[result.chosen]
    if test:
        print(race(functools.partial(tuning, test=dataset.test), best, seeds=3, out=out / "test"))


if __name__ == "__main__":
    tyro.cli(main)
