import json
import shutil

import jax
import numpy as np
import optax
import pytest

from jaxreg.cli import main
from jaxreg.cli._train import Flags, parse_with_recipe
from jaxreg.data import load
from jaxreg.runs import _folder, load_model
from jaxreg.runs._learner import build_model, build_optimizer
from jaxreg.runs._settings import Settings
from tests.cli.common import TINY, jaxreg, metrics
from tests.helpers import ROOT, assert_close

FIXTURE = ROOT / "tests/fixtures/run-format-1"
OLD_OPTIONS = (False, True, True)


def options(settings):
    return tuple(settings[name] for name in ("zero_init", "drop_downsampling", "decay_all"))


def test_trains_reports_and_reloads(tmp_path, capsys):
    out = tmp_path / "[bold]run"
    command = [
        "train",
        *TINY,
        "--epochs",
        4,
        "--learning-rate",
        0.02,
        "--select",
        "best",
        "--out",
        out,
    ]
    text = jaxreg(capsys, *command)
    assert all(word in text for word in ("Device:", "gap", "active depth", "[bold]run"))
    lines, summary = metrics(out), json.loads((out / "summary.json").read_text())
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4] and (out / "curves.png").exists()
    assert np.mean([line["active_depth"] for line in lines]) == pytest.approx(1.25, abs=0.2)
    assert summary["val_accuracy"] == max(line["val_accuracy"] for line in lines)

    # 360 examples leave a short last batch, and all of them count.
    x, y = load("digits").test.take(slice(None))
    logits = load_model(out)(x[..., 0])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    assert summary["test_accuracy"] > 0.85
    assert_close(
        [summary["test_accuracy"], summary["test_loss"]], [(logits.argmax(1) == y).mean(), loss]
    )
    assert_close(json.loads(jaxreg(capsys, "evaluate", out, "--json"))["test_loss"], loss)

    assert "Resuming" in jaxreg(capsys, *command) and metrics(out) == lines
    assert "--rate was 0.5, now 0.2" in jaxreg(capsys, *command, "--rate", 0.2, status=1)
    with _folder.locked(out, "run.json"):
        assert "in use" in jaxreg(capsys, *command, status=1)
    (out / "run.json").write_text('{"format": 5}')
    assert "newer" in jaxreg(capsys, *command, status=1)
    assert metrics(out) == lines


@pytest.mark.parametrize(
    "flags",
    [
        "--recipe huang2016 --data digits --depth 8 --width 2",
        "--model transformer --depth 1 --width 6 --dtype bfloat16 --mode subset --accumulate 2",
        "--model mlp --width 4 --norm none --mode row --execution skip --schedule uniform",
    ],
)
def test_other_models(flags, capsys):
    assert "Test accuracy" in jaxreg(
        capsys, "train", *flags.split(), "--epochs", 1, "--train-size", 256
    )


def test_the_recipe_is_the_papers():
    settings = parse_with_recipe(Flags, "train", ["--recipe", "huang2016"]).settings.resolved(
        load("digits")
    )
    assert (settings.data, settings.depth, settings.batch_size, settings.epochs) == (
        "cifar10",
        110,
        128,
        500,
    )
    assert (settings.mode, settings.scaling, settings.schedule, settings.rate) == (
        "batch",
        "original",
        "huang",
        0.5,
    )
    assert options(vars(settings)) == OLD_OPTIONS
    optimizer, sizes = build_optimizer(settings, 4), []
    state = optimizer.init(1.0)
    for _ in range(4):
        update, state = optimizer.update(0.0, state, 1.0)
        sizes.append(-update / 1e-4)
    assert_close(sizes, [0.1 * 1.9, 0.1 * 2.71, 0.01 * 3.439, 0.001 * 4.0951])


def test_own_data_with_string_labels(tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(200, 3)) * [1, 1000, 0] + 5000
    y, path = np.where(x[:, 0] > 5000, "high", "low"), tmp_path / "own.npz"
    np.savez(path, x_train=x[:160], y_train=y[:160], x_test=x[160:], y_test=y[160:])
    command = [
        "train",
        "--data",
        path,
        "--width",
        8,
        "--epochs",
        10,
        "--batch-size",
        16,
        "--learning-rate",
        0.02,
        "--out",
        tmp_path / "run",
    ]
    jaxreg(capsys, *command)
    model = load_model(tmp_path / "run")
    assert (np.array(model.classes)[model(x).argmax(1)] == y).mean() > 0.9
    assert "--image-shape" in jaxreg(capsys, "train", "--data", path, "--model", "resnet", status=1)
    np.savez(path, x_train=x[:160] + 1, y_train=y[:160], x_test=x[160:], y_test=y[160:])
    assert "data differs" in jaxreg(capsys, *command, status=1)
    assert "has changed" in jaxreg(capsys, "evaluate", tmp_path / "run", status=1)


def test_a_non_finite_loss_keeps_the_last_checkpoint(tmp_path, capsys):
    flags = ["--optimizer", "sgd", "--norm", "none", "--learning-rate", 50, "--checkpoint-every", 1]
    error = jaxreg(capsys, "train", *TINY, *flags, "--out", tmp_path, status=1)
    assert "step" in error and not (tmp_path / "summary.json").exists()
    assert all(
        np.isfinite(leaf).all() for leaf in jax.tree.leaves(load_model(tmp_path).network.head)
    )


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("train --rate 2", "--rate"),
        ("train --epochs 0", "--epochs"),
        ("train --depth 9", "6n+2"),
        ("train --accumulate 5", "--batch-size"),
        ("train --learning-rate nan", "--learning-rate"),
        ("train --mode subset --execution mask", "subset"),
        ("train --rate-decay linear --scaling original", "--scaling inverted"),
        ("train --data nowhere", "nowhere"),
        ("train --process-id 1", "--coordinator"),
        ("evaluate nowhere", "run.json"),
        ("fly", "not a command"),
    ],
)
def test_bad_flags_get_one_line(args, cause, capsys):
    assert main(args.split()) != 0
    error = capsys.readouterr().err
    assert cause in error and error.count("\n") == 1


def test_a_folder_with_other_files_is_left_alone(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_text("mine")
    assert "not empty" in jaxreg(capsys, "train", *TINY, "--out", tmp_path, status=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_format_1_loads_and_resumes(tmp_path, capsys):
    """The fixture is an interrupted run. It must never be made again: see its README."""
    run = shutil.copytree(FIXTURE, tmp_path / "run")
    recorded = metrics(run)
    scores = json.loads(jaxreg(capsys, "evaluate", run, "--json"))
    assert_close(scores["val_loss"], recorded[-1]["val_loss"], 1e-4)
    assert "Resuming" in jaxreg(capsys, "train", *TINY, "--epochs", 3, "--out", run)
    assert len(recorded) < len(metrics(run)) == 3 and metrics(run)[: len(recorded)] == recorded
    # It goes on as it began, also from a new checkpoint's copy of run.json.
    assert options(json.loads((run / "summary.json").read_text())["settings"]) == OLD_OPTIONS
    (run / "run.json").write_text("")
    command = ["train", *TINY, "--epochs", 3, "--out", run]
    assert "Resuming" in jaxreg(capsys, *command)
    assert "--zero-init was False" in jaxreg(capsys, *command, "--zero-init", "true", status=1)


def test_an_old_comparison_trains_its_missing_seeds_as_it_began(tmp_path, capsys, monkeypatch):
    seen = []

    def execute(run, *args):
        seen.append(options(vars(run.settings)))
        run.folder.mkdir(parents=True)
        raise FloatingPointError("The loss is nan.")

    monkeypatch.setattr("jaxreg.cli._compare.execute", execute)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    shutil.copytree(FIXTURE, tmp_path / "old/rate-0.5/seed-0")
    (tmp_path / "old/variants.json").write_text("{}")
    flags = [*TINY, "--seeds", 2, "--variants", "rate=0", "decay-all=FALSE zero_init=false"]
    for folder in ("old", "new"):
        jaxreg(capsys, "compare", *flags, "--out", tmp_path / folder)
    assert set(seen[:4]) == {OLD_OPTIONS, (False, True, False)}
    assert set(seen[4:]) == {(True, False, False), (False, False, False)}


def test_new_runs_start_at_zero_keep_downsampling_and_spare_biases():
    settings = Settings(depth=8, width=2, lr_schedule="steps").resolved(load("digits"))
    network = jax.jit(lambda key: build_model(settings, (8, 8, 1), (0, 1), key))(
        jax.random.key(0, impl="unsafe_rbg")
    ).network
    assert network.rates[1:] == (0, 0) and not network.stacks[0].blocks.second.norm.scale[...].any()
    params, optimizer = (
        {"kernel": np.ones((2, 2)), "bias": np.ones((2, 2))},
        build_optimizer(settings, 4),
    )
    updates, _ = optimizer.update(
        jax.tree.map(np.zeros_like, params), optimizer.init(params), params
    )
    assert updates["kernel"].all() and not updates["bias"].any()


def test_a_falling_rate_reaches_zero_and_a_resumed_run_repeats_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxreg.cli._train.save_plot", lambda *args: None)
    flags = "--model mlp --depth 2 --width 4 --mode subset --schedule uniform --rate 0.15"
    flags += " --rate-decay linear --epochs 4 --train-size 200 --batch-size 200"
    command = ["train", *flags.split(), "--out", tmp_path]
    jaxreg(capsys, *command)
    whole = metrics(tmp_path)
    assert_close([line["active_depth"] for line in whole], [1.7, 1.8, 1.9, 2], 0.01)
    shutil.rmtree(tmp_path / "checkpoints/4")
    assert "Resuming at step 3" in jaxreg(capsys, *command) and metrics(tmp_path) == whole
    assert "was linear, now none" in jaxreg(capsys, *command, "--rate-decay", "none", status=1)
