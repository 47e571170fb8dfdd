"""Training, comparing and predicting on tables and image folders."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from jaxreg.cli import main
from jaxreg.cli._predict import _as_text, _line
from jaxreg.runs import load_inputs, load_model
from tests.cli.common import jaxreg, metrics
from tests.helpers import ROOT, assert_close

RANDOM = np.random.default_rng(0)
DAYS = np.datetime64("2020-01-01") + np.arange(200).astype("timedelta64[D]")
PRICES = (5000 + 100 * np.sin(np.arange(200) / 2) + RANDOM.normal(0, 10, 200)).round(2)
SMALL = ["--model", "mlp", "--depth", "1", "--width", "4", "--epochs", "2"]
FORECAST = ["--target", "price", "--time", "day", "--window", "3", *SMALL]


def write_prices(path, prices=PRICES):
    rows = "".join(f"{day},{price}\n" for day, price in zip(DAYS, prices, strict=True))
    path.write_text("day,price\n" + rows)
    return path


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("jaxreg.cli._train.save_plot", lambda *args: None)


def test_a_forecast_from_training_to_the_next_value(tmp_path, capsys):
    data, run = write_prices(tmp_path / "prices.csv"), tmp_path / "run"
    text = jaxreg(capsys, "train", "--data", data, *FORECAST, "--out", run)
    assert all(words in text for words in ("last value", "linear fit", "test from 2020-06-09"))
    summary = json.loads((run / "summary.json").read_text())
    windows = np.lib.stride_tricks.sliding_window_view(PRICES, 3)
    design = np.c_[windows, np.ones(198)]
    linear = design @ np.linalg.lstsq(design[:137], PRICES[3:140])[0]
    for name, guess, error in (("last value", windows[:, -1], 1e-4), ("linear fit", linear, 0.02)):
        mse = np.mean((guess[157:-1] - PRICES[160:]) ** 2)
        assert summary["references"][name]["test_mse"] == pytest.approx(mse, rel=error)
    assert summary["test_mse"] == pytest.approx(mse, rel=0.02)

    text = jaxreg(capsys, "predict", run, "--data", data, "--out", tmp_path / "next.csv")
    rows, model = read(tmp_path / "next.csv"), load_model(run)
    forecasts = np.array([float(row["prediction"]) for row in rows])
    assert f"The next price, after 2020-07-18: {rows[-1]['prediction']}" in text
    assert_close(forecasts, nnx.jit(lambda m, x: m(x))(model, load_inputs(run, data)))
    mse = np.mean((forecasts[157:-1] - PRICES[160:]) ** 2)
    assert summary["test_mse"] == pytest.approx(mse, rel=1e-3)
    assert "other than predictions" in jaxreg(
        capsys, "predict", run, "--data", data, "--out", data, status=1
    )

    # Validation and test rows, however changed, leave every weight and statistic as it was.
    write_prices(data, np.r_[PRICES[:140], -3 * PRICES[140:]])
    jaxreg(capsys, "train", "--data", data, *FORECAST, "--out", tmp_path / "other")
    weights = [nnx.state(m, nnx.Not(nnx.RngState)) for m in (model, load_model(tmp_path / "other"))]
    jax.tree.map(np.testing.assert_array_equal, *weights)
    assert model.network.head.kernel[...].any() and metrics(run) != metrics(tmp_path / "other")

    # These variants share the step that is already compiled.
    variants = ["--seeds", 2, "--variants", "rate=0.5", "zero-init=true", "--out", tmp_path / "c"]
    text = jaxreg(capsys, "compare", "--data", write_prices(data), *FORECAST, *variants)
    assert "Lower mse is better" in text and "Against last value, that is better" in text
    report = json.loads((tmp_path / "c/comparison.json").read_text())
    assert report["variants"]["rate=0.5"]["runs"][0]["test_mse"] == summary["test_mse"]


def test_image_folders_from_training_to_predictions(tmp_path, capsys):
    data, run = tmp_path / "images", tmp_path / "run"
    for label, shade in (("=dark", 50), ("007", 200)):
        (data / label).mkdir(parents=True)
        for index in range(10):
            Image.new("L", (3 + index, 5), shade + index).save(data / label / f"{index}.png")
    flags = ["--learning-rate", 0.1, "--batch-size", 4, "--rate", 0]
    jaxreg(capsys, "train", "--data", data, *SMALL, *flags, "--out", run)
    jaxreg(capsys, "predict", run, "--data", data, "--out", tmp_path / "classes.csv")
    rows = read(tmp_path / "classes.csv")
    assert [row["prediction"] for row in rows] == ["'007"] * 10 + ["'=dark"] * 10
    assert rows[10]["file"] == "'=dark/0.png" and 0.5 < float(rows[10]["probability"]) <= 1
    np.savez(tmp_path / "test.npz", x_test=load_inputs(run, data), y_test=["007"] * 20)
    scores = json.loads(jaxreg(capsys, "evaluate", run, "--data", tmp_path / "test.npz", "--json"))
    assert scores["test_accuracy"] == 0.5 and "val_accuracy" not in scores


def test_names_stay_text_in_a_spreadsheet():
    for name in ("=1+1", "+x", "-x", "@x", " =x", "\tx", "'x", "007", "1e5", "3-4", "1.10"):
        assert _as_text(name) == f"'{name}"
    for name in ("Jan-20", "MAR1", "2 Sept", "TRUE", "(5)", "12:30 PM", "$5", "#N/A", "5%"):
        assert _as_text(name) == f"'{name}"
    for name in ("cat", "a=b", "0", "42", "1.png", -1, "May", "3rd", "A1", "trueish"):
        assert _as_text(name) == name


def test_no_piece_of_a_name_becomes_a_formula_where_semicolons_separate():
    assert _line(map(_as_text, [1, "a;=2+2", 'b\t"c"', "d e"])) == '1,"a;=2+2","b\t""c""",d e'
    assert _as_text("a;=2+2;b") == "a;'=2+2;b"


def test_the_command_line_names_flags(tmp_path, capsys):
    data = write_prices(tmp_path / "prices.csv")
    assert "with --target" in jaxreg(capsys, "train", "--data", data, status=1)
    error = jaxreg(capsys, "train", "--data", data, *FORECAST, "--model", "resnet", status=1)
    assert "has sequences" in error


def test_format_2_loads_and_resumes(tmp_path, capsys):
    """The fixture is an interrupted run. It must never be made again: see its README."""
    run = shutil.copytree(ROOT / "tests/fixtures/run-format-2", tmp_path / "run")
    data, recorded = ROOT / "tests/fixtures/run-format-2.csv", metrics(run)
    scores = json.loads(jaxreg(capsys, "evaluate", run, "--data", data, "--json"))
    assert_close(scores["val_mse"], recorded[-1]["val_mse"], 1e-4)
    flags = [*FORECAST, "--epochs", 3, "--batch-size", 16, "--data", data, "--out", run]
    assert "Resuming at step 4" in jaxreg(capsys, "train", *flags)
    assert len(metrics(run)) == 3 and metrics(run)[:2] == recorded
    assert "--window was 3, now 2" in jaxreg(capsys, "train", *flags, "--window", 2, status=1)
    assert json.loads((run / "summary.json").read_text())["settings"]["rules"] == 2
    assert json.loads((run / "run.json").read_text())["format"] == 2

    # Its first rows are no test split.
    first = tmp_path / "first.csv"
    first.write_text("\n".join(data.read_text().splitlines()[:12]))
    assert json.loads(jaxreg(capsys, "evaluate", run, "--data", first, "--json")).keys() == {
        "step",
        "earlier_loss",
        "earlier_mse",
    }

    # It has no medians, so a gap with no earlier value gets the mean of training.
    gap = tmp_path / "gap.csv"
    gap.write_text("day,price,weather\n2021-01-01,,\n2021-01-02,5,wet\n2021-01-03,6,\n")
    with pytest.warns(UserWarning, match="1 in 'price', 2 in 'weather'"):
        x = load_inputs(run, gap)
    assert x.tolist() == [[[load_model(run).mean[0], 0, 0], [5, 0, 1], [6, 0, 1]]]


def test_format_3_loads_predicts_and_resumes(tmp_path, capsys):
    """The fixture is an interrupted run. It must never be made again: see its README."""
    run = shutil.copytree(ROOT / "tests/fixtures/run-format-3", tmp_path / "run")
    data, recorded = ROOT / "tests/fixtures/run-format-3.csv", metrics(run)
    assert main(["evaluate", str(run), "--data", str(data), "--json"]) == 0
    scores, notes = capsys.readouterr()
    assert_close(json.loads(scores)["val_loss"], recorded[-1]["val_loss"], 1e-4)
    assert "no 'größe': 1 of 49" in notes and "6 in 'km'" in notes

    # Alone, 150.000 could be 150. Excel needs the mark to read the accents of the classes.
    new, out = tmp_path / "new.csv", tmp_path / "classes.csv"
    new.write_text("km\n150.000\nNA\n")
    for _ in range(2):
        jaxreg(capsys, "predict", run, "--data", new, "--out", out)
    assert out.read_bytes().startswith(b"\xef\xbb\xbfrow,prediction")
    median = json.loads((run / "run.json").read_text())["table"]["fills"]["km"]
    with pytest.warns(UserWarning, match="1 in 'km'"):
        assert load_inputs(run, new).tolist() == [[150_000, 0], [median, 1]]

    flags = [*SMALL, "--epochs", 3, "--batch-size", 16, "--rate-decay", "linear"]
    flags += ["--target", "größe", "--encoding", "windows-1252"]
    text = jaxreg(capsys, "train", *flags, "--data", data, "--out", run)
    assert "Resuming at step 4" in text and "2 classes: 'groß', 'mäßig'" in text
    assert len(metrics(run)) == 3 and metrics(run)[:2] == recorded
    assert json.loads((run / "summary.json").read_text())["settings"]["rules"] == 3
    assert json.loads((run / "run.json").read_text())["format"] == 3

    # A large table that is not what the run learnt from, as when its cells had been mixed up.
    header, *rows = data.read_bytes().splitlines()
    large, small = tmp_path / "large.csv", tmp_path / "small.csv"
    large.write_bytes(b"\n".join([header + b";" * 2600, *rows[::-1]]))
    small.write_bytes(b"\n".join([header, *rows[::-1]]))
    stored = json.loads((run / "run.json").read_text())
    for path, cause in ((small, "has changed since"), (large, "scrambled data")):
        stored["settings"]["data"] = str(path)
        (run / "run.json").write_text(json.dumps(stored))
        assert main(["evaluate", str(run)]) == 1 and cause in capsys.readouterr().err
    for command, status in ((["evaluate", run], 0), (["train", *flags, "--out", run], 1)):
        assert main(list(map(str, [*command, "--data", large]))) == status
        assert "Train again" in capsys.readouterr().err


def test_format_4_loads_predicts_and_resumes(tmp_path, capsys):
    """The fixture is an interrupted run. It must never be made again: see its README."""
    run = shutil.copytree(ROOT / "tests/fixtures/run-format-4", tmp_path / "run")
    data, recorded = ROOT / "tests/fixtures/run-format-4.parquet", metrics(run)
    flags = [*SMALL, "--epochs", 3, "--batch-size", 16, "--target", "y"]
    assert "Resuming at step 4" in jaxreg(capsys, "train", *flags, "--data", data, "--out", run)
    assert len(metrics(run)) == 3 and metrics(run)[:2] == recorded

    # Each row of a large table gets its own prediction.
    random, new, out = np.random.default_rng(0), tmp_path / "new.csv", tmp_path / "out.csv"
    numbers, codes = random.integers(-9, 9, (25_000, 5)), random.integers(3, size=25_000)
    cells = np.c_[numbers[:, :2], np.array(["001", "01", "1"])[codes], numbers[:, 2:]]
    new.write_text("\n".join(["a,b,c,d,e,f", *map(",".join, cells.tolist())]))
    model = load_model(run)
    logits = np.asarray(model(np.c_[numbers[:, :2], np.eye(3)[codes], numbers[:, 2:]]))
    jaxreg(capsys, "predict", run, "--data", new, "--out", out)
    rows, is_clear = read(out), np.abs(logits[:, 0] - logits[:, 1]) > 1e-4
    found = np.array([model.classes.index(row["prediction"]) for row in rows])
    assert (found == logits.argmax(1))[is_clear].all() and set(found) == {0, 1}
    chances = [float(row["probability"]) for row in rows]
    np.testing.assert_allclose(chances, jax.nn.softmax(logits).max(1), atol=1e-4)

    # The file has the classes as they are, and the terminal gets no escape code.
    assert model.classes == ("a;=2+2", "b\x1b[2J")
    printed = jaxreg(capsys, "predict", run, "--data", data)
    assert '"a;=2+2"' in printed and r"b\x1b[2J" in printed and "\x1b" not in printed
    moved = run.rename(tmp_path / "\x1b[2J")
    assert r"\x1b[2J at step 6" in jaxreg(capsys, "evaluate", moved, "--data", data)
    assert r"\x1b[2J" in jaxreg(capsys, "evaluate", moved / "missing", status=1)
