"""The studies in examples/: that their models learn, and that their protocols are fair."""

import json

import numpy as np
import pytest

from examples import _study, study_images, study_recipe, study_small_batch, study_text
from examples._study import Net, Study, Trial


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("jaxreg.analysis.Comparison.plot", lambda *_: None)


def test_the_decoder_learns_and_cannot_see_ahead(tmp_path):
    # A digit repeats in training, while later text is noise that only a leak could predict.
    rng = np.random.default_rng(0)
    text = np.append(np.repeat(rng.integers(10, size=7500), 4), rng.integers(10, size=60_000))
    (tmp_path / "text").write_text("".join(map(str, text)))
    study, net = study_text.make_study(tmp_path / "text", tmp_path), Net(2, "fixed-depth", 0.5)
    *_, weights = study.training(Trial(net, 60, 0.02), 0)
    train, val = (study.score(*weights, net, split)["loss"] for split in ("train", "val"))
    assert train < 1.5 and val > np.log(10)


def test_the_resnet_learns(tmp_path):
    labels = np.arange(100) % 10
    images = np.zeros((100, 28, 28), np.uint8) + np.uint8(255 * (labels > 4))[:, None, None]
    y = labels // 5
    np.savez(tmp_path / "data.npz", x_train=images, y_train=y, x_test=images, y_test=y)
    study, net = study_images.make_study(str(tmp_path / "data.npz"), tmp_path), Net(2, "row", 0.5)
    *_, weights = study.training(Trial(net, 20, 0.02), 0)
    assert study.score(*weights, net, "val")["accuracy"] == 1


@pytest.mark.parametrize("script", [study_text, study_images])
def test_tuning_is_even_and_blind_to_test_data(script, tmp_path, monkeypatch):
    clock, scored = [0.0], []

    def training(self, trial, seed):
        for _ in range(trial.steps):
            clock[0] += trial.net.depth * (1 - trial.net.rate / 2)
            yield trial, seed

    def score(trial, seed, net, split):
        scored.append((trial, seed, split))
        return {"score": trial.steps}

    study = Study(None, None, None, score, {"higher_is_better": True}, tmp_path)
    monkeypatch.setattr(_study.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(Study, "training", training)
    monkeypatch.setattr(script, "make_study", lambda *_: study)
    script.main("", tmp_path)
    trials, tuning_seeds, splits = map(set, zip(*scored, strict=True))
    dense = max(trial.net for trial in trials)._replace(mode="batch", rate=0)
    assert splits == {"train", "val"}
    assert sum(t.net == dense for t in trials) == sum(t.net.rate > 0 for t in trials) == 12
    scored.clear()
    script.main("", tmp_path, test=True, seeds=2)
    assert scored and tuning_seeds.isdisjoint(seed for _, seed, _ in scored)
    variants = json.loads((tmp_path / "test/comparison.json").read_text())["variants"]
    share = variants["half depth"]["seconds"]["mean"] / variants["no gates"]["seconds"]["mean"]
    assert share == pytest.approx(0.75, abs=0.01)


def test_the_recipe_and_the_plain_model_get_the_same_trials(tmp_path, monkeypatch):
    y = np.arange(30) % 2
    x = np.ones((30, 28, 28), np.uint8) * np.uint8(y)[:, None, None]
    splits = {"train": slice(15), "val": slice(15, 25), "test": slice(25, 30)}
    arrays = {f"{n}_{s}": a[rows] for s, rows in splits.items() for n, a in (("x", x), ("y", y))}
    np.savez(tmp_path / "data.npz", **arrays)
    scored = []

    def accuracy(model, split):
        scored.append((*model, len(split)))
        return model[1] + model[2] / 1e4

    monkeypatch.setattr(study_recipe, "fit", lambda train, *setting: setting)
    monkeypatch.setattr(study_recipe, "accuracy", accuracy)
    study_recipe.main(str(tmp_path / "data.npz"), tmp_path)
    plain, recipe = ({row[1:] for row in scored if row[0] == side} for side in (False, True))
    assert plain == recipe and {row[-1] for row in scored} == {15, 10}
    scored.clear()
    study_recipe.main(str(tmp_path / "data.npz"), tmp_path, test=True)
    best = max(study_recipe.LEARNING_RATES), max(study_recipe.LENGTHS)
    assert {row[1:3] for row in scored} == {best} and {row[-1] for row in scored} == {15, 10, 5}


def test_the_small_batch_network_learns_with_renormalisation():
    labels = np.arange(200) % 2
    images = np.random.default_rng(0).normal(labels[:, None, None, None], 0.1, (200, 28, 28, 1))
    images = images.astype(np.float32)
    model = study_small_batch.fit(images, labels, study_small_batch.Trial("renorm", 2, 0.01), 0)
    assert study_small_batch.accuracy(model, "renorm", images, labels) == 1


def test_the_norms_get_the_same_trials_and_tuning_reads_no_test_image(tmp_path, monkeypatch):
    sizes = {"train": 15, "val": 10, "test": 5}
    arrays = {f"y_{split}": np.arange(size) % 2 for split, size in sizes.items()}
    arrays |= {f"x_{split}": np.ones((size, 28, 28), np.uint8) for split, size in sizes.items()}
    np.savez(tmp_path / "data.npz", **arrays)
    scored = []

    def accuracy(model, norm, images, labels):
        scored.append((*model, len(labels)))
        return model[0].learning_rate

    monkeypatch.setattr(study_small_batch, "fit", lambda images, labels, *setting: setting)
    monkeypatch.setattr(study_small_batch, "accuracy", accuracy)
    study_small_batch.main(str(tmp_path / "data.npz"), tmp_path)
    trials, tuning_seeds, scored_sizes = map(set, zip(*scored, strict=True))
    assert len(trials) == 4 * len(study_small_batch.LEARNING_RATES) and scored_sizes == {10}
    scored.clear()
    study_small_batch.main(str(tmp_path / "data.npz"), tmp_path, test=True, seeds=2)
    trials, seeds, scored_sizes = map(set, zip(*scored, strict=True))
    assert {trial.learning_rate for trial in trials} == {max(study_small_batch.LEARNING_RATES)}
    assert seeds.isdisjoint(tuning_seeds) and scored_sizes == {10, 5}
