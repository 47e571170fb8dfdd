import json
import shutil
import signal

import pytest
from scipy import stats

from jaxreg.runs._comparison import compare
from jaxreg.runs._run import Run
from tests.cli.common import TINY, jaxreg


def runs(test, val=0.9, gap=(0.0, 0.001, -0.001)):
    return [
        {
            "test_accuracy": t,
            "val_accuracy": val,
            "gap": g,
            "seconds": 1.0,
            "examples": {"test": 10_000},
        }
        for t, g in zip(test, gap, strict=True)
    ]


def test_the_interval_is_the_paired_t_interval():
    base, other = [0.80, 0.85, 0.90], [0.82, 0.871, 0.919]
    entry = compare({"a": runs(base), "b": runs(other)})["variants"]["b"]
    low, high = stats.ttest_rel(other, base).confidence_interval()
    assert [entry["difference"]["low"], entry["difference"]["high"]] == pytest.approx([low, high])
    assert entry["verdict"] == "better"


def test_the_choice_ignores_test_data_and_noise_is_called_noise():
    base = runs([0.8, 0.81, 0.82])
    report = compare(
        {"a": base, "b": runs([0.9, 0.8, 0.85], val=0.8), "c": [{"diverged": "nan"}, *base[1:]]}
    )
    assert report["chosen"] == "a" and report["baseline_overfits"] is False
    assert [entry["verdict"] for entry in report["variants"].values()] == [
        "baseline",
        "within noise",
        "diverged in 1 of 3",
    ]
    assert compare({"a": runs([0.8] * 3, gap=[0.1, 0.11, 0.12]), "b": base})["baseline_overfits"]


def test_compares_and_resumes(tmp_path, capsys):
    variants = ["rate=0", "optimizer=sgd norm=none learning-rate=1e6"]
    command = [
        "compare",
        *TINY,
        "--epochs",
        1,
        "--seeds",
        2,
        "--out",
        tmp_path,
        "--variants",
        *variants,
    ]
    text = jaxreg(capsys, *command)
    assert (
        "Chosen on validation data: rate=0" in text and "overfit" in text and "The loss is" in text
    )
    assert (tmp_path / "comparison.png").exists()
    before = json.loads((tmp_path / "comparison.json").read_text())["variants"]["rate=0"]
    shutil.rmtree(next(tmp_path.glob("rate-0-*/seed-1")))
    jaxreg(capsys, *command)
    after = json.loads((tmp_path / "comparison.json").read_text())["variants"]["rate=0"]
    assert (
        after["runs"][0] == before["runs"][0] and after["test_accuracy"] == before["test_accuracy"]
    )
    assert "--epochs was 1" in jaxreg(capsys, *command, "--epochs", 2, status=1)


@pytest.mark.parametrize(
    ("vary", "cause"),
    [("speed=1,2", "speed"), ("rate=0.1", "two or more"), ("norm=batch,big", "big")],
)
def test_bad_variants(vary, cause, capsys):
    assert cause in jaxreg(capsys, "compare", "--vary", vary, status=2)


def test_a_signal_outlives_a_run_that_diverges(tmp_path, monkeypatch, capsys):
    def diverge(*args):
        signal.raise_signal(signal.SIGTERM)
        raise FloatingPointError("The loss is nan at step 1.")

    monkeypatch.setattr(Run, "train", diverge)
    error = jaxreg(capsys, "compare", *TINY, "--out", tmp_path, status=128 + signal.SIGTERM)
    assert "Stopped after rate=0, seed 0" in error
    assert [path.parent.name for path in tmp_path.glob("*/*/diverged.json")] == ["seed-0"]
